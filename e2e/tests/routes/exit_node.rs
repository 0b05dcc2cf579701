//! Tests what an exit node carries, and that no traffic bypasses it.

use std::{
    io::ErrorKind,
    net::{IpAddr, TcpStream, UdpSocket},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    api::{NETWORK, NODE},
    host::{GATEWAY, Host},
    internet::{self, EXIT_ROUTES, GLANCE, HOME, Internet, PRIVATE, PUBLIC},
    lan::{self, Lan},
    process::{Process, run, try_run},
    sandbox::{scratch, tool},
    site::add_address,
    traffic,
    wait::{self, TIMEOUT},
    world::{Credential, DATAPLANE, World},
};

const TO_SERVER: [&str; 4] =
    ["ip daddr 203.0.113.0/24", "ip6 daddr 2001:db8:9::/64", "ip daddr 10.9.0.0/24", "ip6 daddr fd09::/64"];

pub fn start(credential: &Credential, host: &Host, flags: &[&str]) -> Process {
    let mut command = credential.agent_command(host);
    let agent = Process::start(&format!("agent-{}", host.name), command.env("VPC_NO_DIRECT", "false").args(flags));
    agent.wait_for_log("joined network");
    agent
}

#[track_caller]
pub fn assert_refused(result: Result<IpAddr, ErrorKind>) {
    use ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
    assert!(matches!(result, Err(ConnectionRefused | HostUnreachable | NetworkUnreachable)), "{result:?}");
}

/// Deletes the agent's routing rules, as systemd-networkd does with rules that it does not know.
pub fn delete_rules(host: &Host) {
    for (family, priority) in
        ["-4", "-6"].into_iter().flat_map(|family| ["32700", "32701", "32702"].map(|at| (family, at)))
    {
        while try_run(host.command(tool("ip")).args([family, "rule", "del", "priority", priority])).is_ok() {}
    }
}

/// Sends datagrams to these addresses for as long as `work` runs.
pub fn while_sending(host: &Host, to: [IpAddr; 2], work: impl FnOnce()) {
    let is_done = AtomicBool::new(false);
    let socket = host.enter(|| UdpSocket::bind("[::]:0").unwrap());
    let send = || to.iter().for_each(|address| drop(socket.send_to(b"secret", (*address, 80))));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                send();
                thread::sleep(Duration::from_micros(500));
            }
        });
        work();
        send();
        is_done.store(true, Ordering::Relaxed);
    });
}

pub fn an_exit_node_carries_public_addresses_only_and_its_loss_lets_nothing_out() {
    let (world, _manager, _relay) = World::running();
    let (red, blue) = (world.network("red", json!({})), world.network("blue", json!({"ipv4CIDR": "198.18.0.0/16"})));
    let (net, [phone, other]) = (Internet::new(), ["phone", "other"].map(Host::new));
    let Internet { exit, home, laptop, server } = &net;
    net.connect(&phone);
    net.wait_for(home, PRIVATE);

    let edge = world.node("edge", "red", json!({"egressGateway": {"enabled": true}}));
    world.wait_for_condition(NODE, "edge", "FieldsIgnored", "True/EgressOff");
    let mut exit_agent = edge.start_agent(exit, &[EXIT_ROUTES]);
    exit_agent.process.wait_for_log("network red allows no default route");
    let start = || start(&red, laptop, &["--exit-node=edge"]);
    let (mut agent, _phone) = (start(), red.start_agent(&phone, &["--userspace", "--exit-node=exit"]).ready());
    agent.wait_for_log("there is no exit node edge");
    wait::until("a ready status with the problem", || {
        let (status, is_ready) = laptop.agent_status();
        is_ready && status.contains("there is no exit node edge")
    });
    net.count_leaks(&TO_SERVER);
    let proxied = |address| lan::through_proxy(&phone, (address, 80));
    let is_stopped = || net.seen_at(PUBLIC[1]) == Err(ErrorKind::HostUnreachable) && proxied(PUBLIC[1]).is_none();
    assert!(is_stopped());
    assert_refused(net.seen_at(PUBLIC[0]));

    world.patch(NETWORK, "red", json!({"spec": {"egressGateway": {"enabled": true}}}));
    let works = || {
        net.wait_for(exit, PUBLIC);
        wait::until_eq(Some(exit.address.into()), || proxied(PUBLIC[1]));
    };
    works();
    wait::until(
        "the problem to go",
        || matches!(laptop.agent_status(), (text, true) if !text.contains("no exit node")),
    );
    let ungranted = world.node("plain", "red", json!({"allowedRoutes": ["10.0.0.0/8"]}));
    ungranted.start_agent(&other, &[EXIT_ROUTES]).process.wait_for_log("a default route is not allowed");
    lan::tell_source(home, 80);
    assert_eq!(net.seen_at([10, 0, 0, 1].into()), Ok([10, 0, 0, 2].into()), "its own link stays");

    // The exit node itself reaches all of these: a private range, its links, and a link that is added later.
    let (office, late): (_, IpAddr) = (Lan::new(1, &[exit]), [198, 51, 100, 100].into());
    add_address(&office.server, "lan", late);
    exit.ip("address add 198.51.100.1/24 dev lan1");
    office.server.ip("route add 198.51.100.0/24 dev lan");
    for address in PRIVATE.into_iter().chain(office.addresses(100)).chain(internet::addresses(server)).chain([late]) {
        wait::until("the exit node's own connection", || lan::source_seen(exit, (address, 80), GLANCE).is_ok());
        if address == late {
            wait::until_eq(Err(ErrorKind::ConnectionRefused), || net.seen_at(late));
        }
        assert_refused(lan::source_seen(laptop, (address, 80), TIMEOUT));
    }
    assert_eq!(PRIVATE.map(proxied), [None; 2]);

    // The exit node gives no access to another network on its host, and hosts beyond it cannot reach members.
    let state = scratch().join("second-state");
    let blue_agents = [
        blue.start_agent(exit, &["--state-dir", state.to_str().unwrap(), "--name=exit-blue"]).ready(),
        blue.join(&other, &[]),
    ];
    [&other, laptop].into_iter().for_each(|host| lan::tell_source(host, 80));
    let stranger = world.addresses_of("other")[1];
    wait::until("the other network to work", || lan::source_seen(exit, (stranger, 80), GLANCE).is_ok());
    assert_eq!(net.seen_at(stranger), Err(ErrorKind::TimedOut));
    let forged = blue_agents[0].metric(r#"vpc_agent_dropped_packets_total{reason="forged_source"}"#);
    assert_eq!(forged, 0, "it never got that far");
    server.ip(&format!("route add 198.19.0.0/16 via {} src {}", exit.address, PUBLIC[1]));
    let called = lan::source_seen(server, (world.addresses_of("laptop")[1], 80), TIMEOUT);
    assert_eq!(called, Err(ErrorKind::ConnectionRefused));

    // A second member with the exit node's name neither shares the traffic nor takes it over.
    let namesake = Host::new("edge");
    net.connect(&namesake);
    let mut namesake_agent = red.join(&namesake, &[EXIT_ROUTES]);
    agent.wait_for_log(
        "the exit node edge is ambiguous, so other traffic is stopped: pass --exit-node with edge.member or edge.node",
    );
    wait::until_eq(Err(ErrorKind::HostUnreachable), || net.seen_at(PUBLIC[1]));
    exit_agent.process.kill();
    wait::until("traffic to stop", is_stopped);
    namesake_agent.process.terminate();
    let _exit_agent = edge.start_agent(exit, &[EXIT_ROUTES]);
    works();

    agent.kill();
    assert_eq!(net.seen_at(PUBLIC[1]), Err(ErrorKind::HostUnreachable), "a crash opens nothing");
    agent = start();
    agent.signal(Signal::SIGUSR1);
    assert!(agent.exit_status().success());
    assert_eq!(net.seen_at(PUBLIC[1]), Err(ErrorKind::HostUnreachable), "nor does a restart");
    agent = start();
    works();
    world.patch(NETWORK, "red", json!({"spec": {"egressGateway": {"enabled": false}}}));
    wait::until("traffic to stop", is_stopped);
    assert_eq!(net.leaks(), 0);
    agent.terminate();
    net.wait_for(home, PUBLIC);
    assert!(net.leaks() > 0);
}

pub fn no_lost_rule_and_no_route_from_the_lan_takes_traffic_around_an_exit_node() {
    let (world, _manager, _relay) = World::running();
    let net = Internet::new();
    let (Internet { exit, home, laptop, .. }, (red, _exit_agent)) = (&net, net.with_exit_node(&world));
    let before = (laptop.ip("rule"), laptop.ip("-6 rule"));
    let mut older = laptop.enter(|| TcpStream::connect((PUBLIC[1], 80)).unwrap());
    assert_eq!(lan::ask(&mut older, TIMEOUT).unwrap(), home.address);
    laptop.set_resolv_conf(&format!("nameserver {}\n", PUBLIC[1]));
    let mut agent = start(&red, laptop, &["--exit-node=edge.node"]);
    net.wait_for(exit, PUBLIC);
    let relay = format!("ip daddr {GATEWAY} th dport != 6081");
    net.count_leaks(&[&TO_SERVER[..], &[&relay]].concat());
    assert!(lan::ask(&mut older, GLANCE).is_err(), "a connection from before the start ends too");

    // Only the agent may reach the addresses of the relay and the resolver outside the tunnel.
    let stranger = UdpSocket::bind((GATEWAY, 7000)).unwrap();
    traffic::udp_socket(laptop, ([0; 4], 0)).send_to(b"secret", stranger.local_addr().unwrap()).unwrap();
    assert_refused(lan::source_seen(laptop, (GATEWAY, 6081), TIMEOUT));
    let bound = traffic::udp_socket(laptop, ([10, 0, 0, 2], 0));
    assert!(bound.send_to(b"secret", (PUBLIC[1], 80)).is_err(), "nor does the host's own address get out");

    while_sending(laptop, PUBLIC, || {
        for route in ["192.0.0.0/2", "203.0.113.100/32", "2000::/4", "2001:db8:9::/64"] {
            for protocol in ["dhcp", "ra", "static"] {
                let via = HOME[usize::from(route.contains('.'))];
                laptop.ip(&format!("route replace {route} via {via} proto {protocol}"));
                net.wait_for(exit, PUBLIC);
            }
        }
        laptop.ip("address add 203.1.0.2/8 dev eth0");
        // A paused agent repairs nothing, so the state before the repair lasts as long as the test needs.
        agent.signal(Signal::SIGSTOP);
        delete_rules(laptop);
        laptop.nft("flush ruleset");
        PUBLIC.into_iter().for_each(|address| assert_refused(net.seen_at(address)));
        agent.signal(Signal::SIGCONT);
        net.wait_for(exit, PUBLIC);
    });
    laptop.ip("address del 203.1.0.2/8 dev eth0");
    assert_eq!(net.leaks(), 0);

    // A specific route to a private range still applies, whatever its origin, and so does a LAN-sized link.
    PRIVATE.into_iter().for_each(|address| assert_refused(net.seen_at(address)));
    laptop.ip(&format!("route add 0.0.0.0/3 via {} proto dhcp", HOME[1]));
    laptop.ip(&format!("route add fd09::/64 via {} proto ra", HOME[0]));
    wait::until_eq(Ok(internet::addresses(home)[0]), || net.seen_at(PRIVATE[0]));
    assert_refused(net.seen_at(PRIVATE[1]));
    laptop.ip(&format!("route add 10.9.0.0/24 via {} proto dhcp", HOME[1]));
    net.wait_for(home, PRIVATE);
    lan::tell_source(home, 80);
    home.ip("address add 198.51.100.1/24 dev lan");
    laptop.ip("address add 198.51.100.2/24 dev eth0");
    wait::until_eq(Ok([198, 51, 100, 2].into()), || net.seen_at([198, 51, 100, 1].into()));

    // The filter also stays in place after a crash, until `cleanup` removes it.
    let clean_up = || try_run(laptop.command(DATAPLANE).args(["cleanup", "--network=red"]));
    assert!(clean_up().unwrap_err().contains("an agent of network red is running"));
    wait::until("the flushed table", || laptop.nft("list tables").matches("vpc-routes-red").count() == 2);
    net.count_leaks(&TO_SERVER[..2]);
    while_sending(laptop, PUBLIC, || {
        agent.kill();
        delete_rules(laptop);
        PUBLIC.into_iter().for_each(|address| assert_refused(net.seen_at(address)));
    });
    assert_eq!(net.leaks(), 0);
    clean_up().unwrap();
    net.wait_for(home, PUBLIC);
    assert_eq!((laptop.ip("rule"), laptop.ip("-6 rule")), before);
    assert_eq!(laptop.nft("list tables"), "");
    assert!(!laptop.ip("route show table all").contains("unreachable"));
}

pub fn with_an_exit_node_connections_from_outside_direct_paths_and_a_pods_cluster_work() {
    let (world, _manager, _relay) = World::running();
    let net = Internet::new();
    let (Internet { exit, home, laptop, server }, (red, _exit_agent)) = (&net, net.with_exit_node(&world));
    // The laptop is a server here, and its router lets other hosts connect to it.
    for range in ["10.0.0.0/24", "2001:db8:a::/64"] {
        let family = usize::from(range.contains('.'));
        server.ip(&format!("route add {range} via {} src {}", internet::addresses(home)[family], PUBLIC[family]));
    }
    laptop.set("ipv4/conf/all/rp_filter", "1");
    let own: [IpAddr; 2] = ["2001:db8:a::2", "10.0.0.2"].map(|text| text.parse().unwrap());
    lan::tell_source(laptop, 22);
    let mut sessions = own.map(|address| server.enter(|| TcpStream::connect((address, 22)).unwrap()));
    let mut agent = start(&red, laptop, &["--exit-node=edge"]);
    net.wait_for(exit, PUBLIC);
    lan::tell_source(laptop, 8022);
    let mut can_be_called = || {
        for ((session, own), caller) in sessions.iter_mut().zip(own).zip(PUBLIC) {
            assert_eq!(lan::ask(session, TIMEOUT).unwrap(), caller, "a session from before the start");
            assert_eq!(lan::source_seen(server, (own, 8022), TIMEOUT), Ok(caller));
            let (client, service) = (traffic::udp_socket(server, (caller, 0)), traffic::udp_socket(laptop, (own, 0)));
            client.send_to(b"question", service.local_addr().unwrap()).unwrap();
            service.send_to(b"answer", service.recv_from(&mut [0; 16]).unwrap().1).unwrap();
            assert_eq!(traffic::receive(&client), ("answer".to_owned(), own));
        }
    };
    can_be_called();

    let peer = Host::new("peer");
    let _peer_agent = start(&red, &peer, &[]);
    let state = scratch().join("state-laptop");
    wait::until("a direct path under strict reverse-path filtering", || {
        let mut ping = laptop.command(DATAPLANE);
        let ping = ping.args(["ping", "--count=1", "peer.member", "--state-dir"]).arg(&state);
        try_run(ping).is_ok_and(|report| report.contains("direct"))
    });

    // A container's port is published, and the container's outgoing connections use the exit node.
    let container = Host::container(laptop, "container");
    laptop.nft("add rule ip docker in ip daddr 10.0.0.2 tcp dport 8080 dnat to 172.17.0.2:80");
    lan::tell_source(&container, 80);
    wait::until_eq(Ok(PUBLIC[1]), || lan::source_seen(server, (own[1], 8080), GLANCE));
    wait::until_eq(Ok(exit.address.into()), || lan::source_seen(&container, (PUBLIC[1], 80), GLANCE));

    agent.kill();
    can_be_called();
    run(laptop.command(DATAPLANE).args(["cleanup", "--network=red"]));
    assert_eq!(run(laptop.command("cat").arg("/proc/sys/net/ipv4/conf/all/src_valid_mark")), "0\n");

    // A sidecar keeps using its default route for private addresses, and for the public ranges that it is given.
    let _sidecar = start(&red, laptop, &["--exit-node=edge", "--cluster-cidr=203.0.113.0/24"]);
    net.wait_for(home, PRIVATE);
    wait::until_eq(Ok(internet::addresses(exit)[0]), || net.seen_at(PUBLIC[0]));
    assert_eq!(net.seen_at(PUBLIC[1]), Ok(home.address.into()));
}
