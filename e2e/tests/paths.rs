//! Tests the paths between two members: direct, through a relay, and over the WebSocket.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{IpAddr, TcpListener, TcpStream},
    os::unix::net::UnixStream,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::Duration,
};

use boringtun::x25519::{PublicKey, StaticSecret};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    api::{NODE, TUNNEL},
    fleet::Fleet,
    host::{self, GATEWAY, Host},
    process::Process,
    sandbox::tool,
    traffic::{self, Transfer},
    wait,
    world::{Credential, Role, World},
};

const RELAYED_BYTES: &str = r#"vpc_relay_sent_bytes_total{path="member"}"#;
const DIRECT: [(&str, &str); 1] = [("VPC_NO_DIRECT", "false")];

fn join(credential: &Credential, host: &Host, variables: &[(&str, &str)]) -> Role {
    let mut command = credential.agent_command(host);
    let name = format!("agent-{}", host.name);
    let agent = Role::with_admin_address(&name, command.envs(variables.iter().copied()), host.address.into());
    agent.process.wait_for_log("joined network");
    agent
}

#[track_caller]
fn wait_for_path(host: &Host, agent: &Role, path: &str) {
    let series = format!(r#"vpc_agent_paths{{path="{path}"}}"#);
    wait::until(&format!("a {path} path"), || host.enter(|| agent.metric(&series)) == 1);
}

/// Returns how many bytes the relay sends while the transfer advances by 8 MiB.
fn relayed_bytes(relay: &Role, transfer: &Transfer) -> u64 {
    let before = relay.metric(RELAYED_BYTES);
    transfer.wait_for_progress();
    relay.metric(RELAYED_BYTES) - before
}

fn drop_forwarded(router: &Host, what: &str) {
    router
        .nft(&format!("table inet wall {{ chain through {{ type filter hook forward priority 0; {what} drop; }}; }}"));
}

pub fn behind_port_preserving_nats_members_go_direct_and_fall_back_when_that_fails() {
    let (world, _manager, relay) = World::running();
    let (red, routers) = (world.network("red", json!({})), ["router-a", "router-b"].map(Host::new));
    let [a, b] = [(0, "a"), (1, "b")].map(|(side, name)| Host::behind_nat(&routers[side], name, "masquerade"));
    let agents = [&a, &b].map(|host| join(&red, host, &DIRECT));
    let transfer = Transfer::start(&a, &b, world.addresses_of("b")[0]);
    let wait_for_both = |path| [&a, &b].into_iter().zip(&agents).for_each(|(host, it)| wait_for_path(host, it, path));
    wait_for_both("direct");
    wait::until("the relay to be left out", || relayed_bytes(&relay, &transfer) < 1 << 16);

    drop_forwarded(&routers[0], &format!("ip daddr {}", routers[1].address));
    wait_for_both("relayed");
    assert!(relayed_bytes(&relay, &transfer) > 4 << 20);
    routers[0].nft("delete table inet wall");
    wait_for_both("direct");
    transfer.finish();
}

pub fn behind_port_randomising_nats_members_stay_relayed_and_work() {
    let (world, _manager, relay) = World::running();
    let (red, routers) = (world.network("red", json!({})), ["router-a", "router-b"].map(Host::new));
    let [a, b] = [(0, "a"), (1, "b")].map(|(side, name)| Host::behind(&routers[side], name));
    let peer = routers[1].address;
    routers[0].nft(&format!(
        "table ip tries {{ chain through {{ type filter hook forward priority 0; ip daddr {peer} counter; }}; }}"
    ));
    let agents = [&a, &b].map(|host| join(&red, host, &DIRECT));
    let transfer = Transfer::start(&a, &b, world.addresses_of("b")[1]);
    wait::until("attempts to go direct", || !routers[0].nft("list table ip tries").contains("packets 0 "));
    (0..3).for_each(|_| assert!(relayed_bytes(&relay, &transfer) > 4 << 20));
    wait_for_path(&a, &agents[0], "relayed");
    transfer.finish();
}

pub fn revoking_a_member_ends_its_direct_traffic_within_two_seconds() {
    let (world, _manager, _relay) = World::running();
    let (red, [kept, revoked]) = (world.network("red", json!({})), ["kept", "revoked"].map(Host::new));
    let second = world.numbered_relay(2);
    kept.block("{ tcp, udp }", "6082");
    let agents = [join(&red, &kept, &DIRECT), join(&world.node("laptop", "red", json!({})), &revoked, &DIRECT)];
    let [from, to] = ["revoked", "kept"].map(|name| world.addresses_of(name)[1]);
    let (sender, receiver) = (traffic::udp_socket(&revoked, (from, 0)), traffic::udp_socket(&kept, (to, 7)));
    // Each datagram holds its number, which tells whether it was sent before or after any other event.
    let [sent, newest_arrival] = [(); 2].map(|()| Arc::new(AtomicU64::new(0)));
    let (counter, record) = (sent.clone(), newest_arrival.clone());
    thread::spawn(move || {
        loop {
            sender.send_to(&counter.fetch_add(1, SeqCst).to_be_bytes(), (to, 7)).ok();
            thread::sleep(Duration::from_millis(10));
        }
    });
    thread::spawn(move || {
        let mut number = [0; 8];
        while receiver.recv(&mut number).is_ok() {
            record.fetch_max(u64::from_be_bytes(number), SeqCst);
        }
    });
    wait_for_path(&kept, &agents[0], "direct");
    wait_for_path(&revoked, &agents[1], "direct");

    wait::until_eq(3, || {
        world.list(TUNNEL, "").iter().filter(|tunnel| tunnel["status"]["addresses"].is_array()).count()
    });

    // Neither the member nor its other relay learns of the revocation, so the member keeps sending as if it ignored it.
    revoked.block("{ tcp, udp }", "6081-6082");
    second.process.signal(Signal::SIGSTOP);
    let at_cut = sent.load(SeqCst);
    wait::until("packets without the relay", || newest_arrival.load(SeqCst) >= at_cut);
    world.delete(NODE, "laptop");
    world.assert_within(Duration::from_secs(2), "the revocation", || {
        wait::until_eq(0, || agents[0].metric(r#"vpc_agent_paths{path="direct"}"#));
    });
    let at_revocation = sent.load(SeqCst);
    wait::until("more datagrams to be sent", || sent.load(SeqCst) >= at_revocation + 100);
    assert!(newest_arrival.load(SeqCst) < at_revocation, "a datagram has arrived after the revocation");
}

pub fn with_udp_blocked_data_goes_over_the_websocket_and_returns_to_udp() {
    let (world, _manager, relay) = World::running();
    let (red, [a, b]) = (world.network("red", json!({})), ["a", "b"].map(Host::new));
    a.block("udp", "6081");
    let agents = [&a, &b].map(|host| red.join(host, &[]));
    agents[0].process.wait_for_log("no answer over UDP from relay relay-1 at 192.0.2.1:6081");
    let transfers = [(&a, &b), (&b, &a)].map(|(from, to)| Transfer::start(from, to, world.addresses_of(&to.name)[1]));
    transfers.iter().for_each(Transfer::wait_for_progress);
    wait_for_path(&a, &agents[0], "websocket");
    assert!(relay.metric(r#"vpc_relay_sent_bytes_total{path="websocket"}"#) > 8 << 20);

    a.nft("flush ruleset");
    wait_for_path(&a, &agents[0], "relayed");
    transfers.iter().for_each(Transfer::wait_for_progress);
    a.block("udp", "6081");
    wait_for_path(&a, &agents[0], "websocket");
    transfers.into_iter().for_each(|transfer| _ = transfer.finish());
}

/// Starts a proxy that serves CONNECT to clients that authenticate as `user:secret`.
fn start_https_proxy() -> (String, mpsc::Receiver<String>) {
    let listener = TcpListener::bind((GATEWAY, 0)).unwrap();
    let (address, (connected, targets)) = (listener.local_addr().unwrap().to_string(), mpsc::channel());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            if !head.contains(&"Proxy-Authorization: Basic dXNlcjpzZWNyZXQ=".to_owned()) {
                client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n").ok();
                continue;
            }
            let target = head[0].split(' ').nth(1).unwrap();
            let server = TcpStream::connect(target).unwrap();
            connected.send(target.to_owned()).ok();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    (address, targets)
}

pub fn a_member_that_can_reach_only_an_https_proxy_joins_and_sends_through_it() {
    let (world, _manager, _relay) = World::running();
    let (red, [a, b]) = (world.network("red", json!({})), ["a", "b"].map(Host::new));
    let (_b, (proxy, _)) = (red.join(&b, &[]), start_https_proxy());
    a.block("{ tcp, udp }", "6081");

    let mut command = red.agent_command(&a);
    command.env("HTTPS_PROXY", format!("http://user:misspelt@{proxy}")).env("NO_PROXY", "");
    let mut refused = Role::with_admin_address("refused", &mut command, a.address.into());
    refused.process.wait_for_log("it answers 407 to CONNECT 192.0.2.1:6081");
    refused.process.terminate();
    assert!(!refused.process.log().contains("misspelt"));

    let agent = join(&red, &a, &[("HTTPS_PROXY", &format!("http://user:secret@{proxy}")), ("NO_PROXY", "")]);
    let transfer = Transfer::start(&a, &b, world.addresses_of("b")[0]);
    wait_for_path(&a, &agent, "websocket");
    transfer.finish();
}

pub fn the_survey_of_relays_goes_through_the_https_proxy_too() {
    let world = World::start();
    let (_manager, fleet) = (world.manager(&[]), Fleet::start(&world, 3));
    let (red, host, (proxy, targets)) = (world.network("red", json!({})), Host::new("a"), start_https_proxy());
    fleet.settle(&[]);
    host.nft("table inet watch { chain out { type filter hook output priority 0; tcp dport 6081-6083 counter; }; }");
    let _agent = join(&red, &host, &[("HTTPS_PROXY", &format!("http://user:secret@{proxy}")), ("NO_PROXY", "")]);
    // The agent joins only two relays, so only its latency survey connects to all three.
    let mut reached = std::collections::HashSet::new();
    wait::until("the survey", || {
        reached.extend(targets.try_iter());
        reached.len() == 3
    });
    assert!(host.nft("list table inet watch").contains("packets 0 "));
}

pub fn a_path_with_a_small_mtu_and_no_icmp_works_and_may_shrink_in_use() {
    let (world, _manager, _relay) = World::running();
    let (red, [router, b]) = (world.network("red", json!({})), ["router", "b"].map(Host::new));
    let a = Host::behind(&router, "a");
    // Without this limit, a batch of small packets crosses a virtual link as one large packet.
    a.ip("link set eth0 gso_max_segs 1");
    host::ip("link set bridge0 gso_max_segs 1");
    drop_forwarded(&router, "meta length > 1000");
    let _agents = [&a, &b].map(|host| join(&red, host, &[]));
    let transfers = [(&a, &b), (&b, &a)].map(|(from, to)| Transfer::start(from, to, world.addresses_of(&to.name)[0]));
    transfers.iter().for_each(Transfer::wait_for_progress);
    drop_forwarded(&router, "meta length > 576");
    transfers.into_iter().for_each(|transfer| _ = transfer.finish());
}

pub fn an_agent_whose_address_changes_carries_on() {
    let (world, _manager, _relay) = World::running();
    let (red, [a, b, c]) = (world.network("red", json!({})), ["a", "b", "c"].map(Host::new));
    let agents = [join(&red, &a, &DIRECT), join(&red, &b, &DIRECT), join(&red, &c, &[])];
    let address = world.addresses_of("a")[1];
    let [direct, relayed] = [&b, &c].map(|peer| Transfer::start(peer, &a, address));
    wait_for_path(&b, &agents[1], "direct");

    a.ip(&format!("address delete {}/24 dev eth0", a.address));
    a.ip("address add 192.0.2.200/24 dev eth0");
    relayed.finish();
    direct.wait_for_progress();
    wait_for_path(&b, &agents[1], "direct");
    direct.finish();
    let others = world.addresses_of("c");
    wait::until_eq(Ok(vec![others[1]]), || traffic::resolve(&a, "c.member.red.vpc.internal"));
}

pub fn on_a_link_with_an_mtu_of_1280_datagrams_are_only_halved() {
    let (world, _manager, _relay) = World::running();
    let (red, [a, b]) = (world.network("red", json!({})), ["a", "b"].map(Host::new));
    a.ip("link set eth0 mtu 1280");
    let agents = [&a, &b].map(|host| join(&red, host, &DIRECT));
    let transfer = Transfer::start(&a, &b, world.addresses_of("b")[1]);
    wait::until("halves", || a.agent_status().0.contains("in pieces of 672 bytes"));
    transfer.finish();
    assert!(agents[0].metric("vpc_udp_gso_segments") > 1);
}

/// Starts one end of a WireGuard link between two hosts. `side` (0 or 1) selects its key and its address.
fn start_wireguard(host: &Host, side: u8, endpoint: IpAddr) -> Process {
    host.empty_run();
    let process = Process::start("wireguard-go", host.command(tool("wireguard-go")).args(["-f", "wg0"]));
    let hex = |bytes: [u8; 32]| bytes.map(|byte| format!("{byte:02x}")).concat();
    let (own, other) = ([0x48 + 8 * side; 32], PublicKey::from(&StaticSecret::from([0x50 - 8 * side; 32])).to_bytes());
    let socket = format!("/proc/{}/root/run/wireguard/wg0.sock", host.process_id());
    let mut control = wait::until_some("wireguard-go's socket", || UnixStream::connect(&socket).ok());
    let peer = format!("public_key={}\nendpoint={endpoint}:51820\nallowed_ip=0.0.0.0/0", hex(other));
    write!(control, "set=1\nprivate_key={}\nlisten_port=51820\n{peer}\n\n", hex(own)).unwrap();
    assert_eq!(BufReader::new(control).lines().next().unwrap().unwrap(), "errno=0");
    host.ip(&format!("address add 10.201.0.{}/24 dev wg0", side + 1));
    host.ip("link set wg0 mtu 1200 up");
    process
}

pub fn a_path_never_leads_through_a_vxlan_or_a_wireguard_link_that_runs_over_the_tunnel() {
    let (world, _manager, _relay) = World::running();
    let (red, routers) = (world.network("red", json!({})), ["router-a", "router-b"].map(Host::new));
    let hosts = [(0, "a"), (1, "b")].map(|(side, name)| Host::behind_nat(&routers[side], name, "masquerade"));
    drop_forwarded(&routers[0], &format!("ip daddr {}", routers[1].address));
    let agents = hosts.each_ref().map(|host| join(&red, host, &DIRECT));
    let members = ["a", "b"].map(|name| world.addresses_of(name)[1]);
    let _links = [0, 1].map(|side| {
        let (host, own, other) = (&hosts[side], members[side], members[1 - side]);
        host.ip(&format!("link add cluster up mtu 1230 type vxlan id 1 local {own} remote {other} dstport 4789"));
        host.ip(&format!("address add 10.200.0.{}/24 dev cluster", side + 1));
        start_wireguard(host, side as u8, other)
    });
    hosts[0].nft(
        "table ip tries { chain out { type filter hook output priority 0; oifname wg0 udp length 464 counter; }; }",
    );
    let [a, b] = &hosts;
    let transfers = [[10, 200, 0, 2], [10, 201, 0, 2]].map(|address| Transfer::start(a, b, address.into()));
    let paths = || [0, 1].map(|side| hosts[side].enter(|| agents[side].metric(r#"vpc_agent_paths{path="direct"}"#)));
    wait::until("both links to have been tried, and the second again", || {
        assert_eq!(paths(), [0, 0]);
        let tries = a.nft("list table ip tries");
        a.enter(|| agents[0].metric(r#"vpc_agent_dropped_packets_total{reason="own_datagram"}"#)) > 0
            && !["packets 0 ", "packets 1 "].iter().any(|few| tries.contains(few))
    });
    transfers.iter().for_each(Transfer::wait_for_progress);
    assert_eq!(paths(), [0, 0]);

    routers[0].nft("delete table inet wall");
    wait::until("the real path", || a.agent_status().0.contains(&format!("direct to {}", routers[1].address)));
    transfers.into_iter().for_each(|transfer| _ = transfer.finish());
}
