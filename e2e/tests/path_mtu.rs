//! Tests that TCP fills the datagrams that each path can carry, and survives a move to a narrower one.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
};

use serde_json::json;

use crate::harness::{
    fleet::Fleet,
    host::{self, GATEWAY, Host},
    lan::Lan,
    traffic::Transfer,
    wait,
    world::{Credential, Role, World},
};

/// Creates hosts with jumbo frames. Each datagram crosses their links alone, as on a wire.
fn jumbo_hosts<const N: usize>(names: [&str; N]) -> [Host; N] {
    host::ip("link set bridge0 mtu 9000 gso_max_segs 1");
    names.map(Host::new).map(|host| {
        host.set_mtu(9000);
        host.ip("link set eth0 gso_max_segs 1");
        host
    })
}

fn join_directly(network: &Credential, host: &Host, flags: &[&str]) -> Role {
    let mut command = network.agent_command(host);
    Role::with_admin_address(&host.name, command.env("VPC_NO_DIRECT", "false").args(flags), host.address.into()).ready()
}

/// Silently drops the host's incoming packets that match, as a path that swallows ICMP does.
fn drop_arriving(host: &Host, what: &str) {
    host.nft(&format!(
        "table inet hole {{ chain in {{ type filter hook input priority 0; iifname eth0 {what} drop; }}; }}"
    ));
}

/// Waits until the host has received 100 more UDP datagrams with a payload of this range of sizes.
#[track_caller]
fn wait_for_datagrams(host: &Host, [least, most]: [usize; 2]) {
    let rule = format!("udp length {}-{} counter", least + 8, most + 8);
    host.nft(&format!("table inet sizes {{ chain in {{ type filter hook input priority 10; {rule}; }}; }}"));
    wait::until(&format!("datagrams of {least} to {most} bytes"), || {
        let listing = host.nft("list table inet sizes");
        listing.split("packets ").nth(1).unwrap().split(' ').next().unwrap().parse::<u32>().unwrap() >= 100
    });
    host.nft("delete table inet sizes");
}

pub fn a_connection_fills_jumbo_frames_and_survives_each_narrowing_of_its_path() {
    let (world, _manager, _relay) = World::running();
    let (red, [a, b]) = (world.network("red", json!({})), jumbo_hosts(["a", "b"]));
    let agents = [&a, &b].map(|host| join_directly(&red, host, &[]));
    let transfers = [0, 1].map(|family| Transfer::start(&a, &b, world.addresses_of("b")[family]));
    wait_for_datagrams(&b, [8972, 8972]);
    wait::until("the status", || {
        a.agent_status()
            .0
            .lines()
            .any(|line| line.contains("direct to") && line.contains("TCP in datagrams of 8972 bytes"))
    });

    drop_arriving(&b, &format!("ip saddr {} meta length > 4000", a.address));
    wait_for_datagrams(&b, [3965, 3972]);
    // The direct path ends, and the relay's is narrower still.
    drop_arriving(&b, &format!("ip saddr {GATEWAY} meta length > 1450"));
    drop_arriving(&b, &format!("ip saddr {} meta l4proto udp", a.address));
    wait_for_datagrams(&b, [1415, 1422]);
    a.set_mtu(1280);
    wait_for_datagrams(&b, [672, 672]);
    transfers.into_iter().for_each(|transfer| _ = transfer.finish());
    assert_eq!(agents[1].metric(r#"vpc_agent_dropped_packets_total{reason="malformed"}"#), 0);
}

pub fn a_narrow_link_between_two_relays_sets_the_size() {
    let world = World::start();
    let (_manager, fleet) = (world.manager(&[]), Fleet::start(&world, 2));
    let (red, [a, b]) = (world.network("red", json!({})), jumbo_hosts(["a", "b"]));
    fleet.settle(&[]);
    a.block("{ tcp, udp }", "6082");
    b.block("{ tcp, udp }", "6081");
    let _agents = [red.join(&a, &[]), red.join(&b, &["--relay=192.0.2.1:6082"])];
    let transfer = Transfer::start(&a, &b, world.addresses_of("b")[0]);
    wait_for_datagrams(&b, [8972, 8972]);
    let between = "udp sport { 6081, 6082 } udp dport { 6081, 6082 }";
    host::nft(&format!(
        "table inet narrow {{ chain in {{ type filter hook input priority 0; {between} meta length > 1500 drop; }}; }}"
    ));
    wait_for_datagrams(&b, [1472, 1472]);
    transfer.finish();
}

pub fn a_router_passes_a_jumbo_paths_data_on_in_the_senders_own_segments() {
    let (world, _manager, _relay) = World::running();
    let (red, [client, fast, plain]) = (world.network("red", json!({})), jumbo_hosts(["client", "fast", "plain"]));
    let agent = join_directly(&red, &client, &["--accept-routes", "--threads=3"]);
    assert_eq!(agent.metric("vpc_packet_threads"), 3);
    for (number, router, flags) in [(1, &fast, &[][..]), (2, &plain, &["--no-tun-offload"])] {
        // The LAN carries no more than the MTU, and its server checks every checksum.
        let lan = Lan::new(number, &[router]);
        router.ip(&format!("link set lan{number} mtu 1280 gso_max_segs 1"));
        router.nft("table inet mute { chain out { type filter hook output priority 0; icmp type destination-unreachable drop; icmpv6 type packet-too-big drop; }; }");
        let _router = join_directly(&red, router, &[flags, &["--route", &lan.ranges()]].concat());
        agent.process.wait_for_log(&format!("10.{number}.0.0/24 is reached through the network"));
        let transfers = lan.addresses(100).map(|server| Transfer::start(&client, &lan.server, server));
        wait_for_datagrams(router, [8972, 8972]);
        transfers.into_iter().for_each(|transfer| _ = transfer.finish());
    }
}

pub fn userspace_mode_fills_jumbo_frames_on_each_of_its_threads() {
    let (world, _manager, _relay) = World::running();
    let (red, [app, servers @ ..]) = (world.network("red", json!({})), jumbo_hosts(["app", "s0", "s1", "s2", "s3"]));
    let _servers = servers.each_ref().map(|server| join_directly(&red, server, &[]));
    let forward = |(port, server): (u16, &Host)| {
        let either_family = world.addresses_of(&server.name)[usize::from(port % 2)];
        format!("--forward={port}={}", SocketAddr::new(either_family, 7))
    };
    let forwards = Vec::from_iter((7000..).zip(&servers).map(forward));
    let flags = Vec::from_iter(["--userspace", "--threads=3"].into_iter().chain(forwards.iter().map(String::as_str)));
    let agent = join_directly(&red, &app, &flags);
    assert_eq!(agent.metric("vpc_packet_threads"), 3);
    for (port, server) in (7000..).zip(&servers) {
        let listener = server.enter(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, 7)).unwrap());
        let mut client = app.enter(|| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap());
        client.set_read_timeout(Some(wait::TIMEOUT)).unwrap();
        thread::spawn(move || listener.accept().and_then(|(echo, _)| io::copy(&mut &echo, &mut &echo)));
        thread::scope(|scope| {
            let sizes = scope.spawn(|| [&app, server].map(|host| wait_for_datagrams(host, [8972, 8972])));
            while !sizes.is_finished() {
                let (mut sent, mut echoed) = (vec![0; 100_000], vec![0; 100_000]);
                fastrand::fill(&mut sent);
                client.write_all(&sent).and_then(|()| client.read_exact(&mut echoed)).unwrap();
                assert!(sent == echoed);
            }
        });
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
    }
}
