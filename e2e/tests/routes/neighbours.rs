//! Tests what non-members can reach through a member, a router and a node on their LAN.

use std::{
    fs,
    io::ErrorKind,
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream},
    time::Duration,
};

use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::harness::{
    api::{Kind, SERVICE},
    bridge::ALLOW_NETWORKS,
    host::Host,
    internet::GLANCE,
    lan::{self, Lan},
    process::{Process, run},
    sandbox::scratch,
    site::{KUBE_NODE, add_address},
    traffic,
    wait::{self, TIMEOUT},
    world::{DATAPLANE, RELAY_ADDRESS, World},
};

fn seen(from: &Host, to: IpAddr) -> Result<IpAddr, ErrorKind> {
    lan::source_seen(from, (to, 80), GLANCE)
}

fn route_through(lan: &Lan, ranges: [&str; 2]) {
    for (range, router) in ranges.into_iter().zip(lan.addresses(1)) {
        lan.server.ip(&format!("route add {range} via {router}"));
    }
}

const OVERLAY: [&str; 2] = ["fd61:706f:7879::/48", "198.19.0.0/16"];

pub fn a_neighbour_reaches_no_overlay_address_and_calls_members_only_without_masquerading() {
    let (world, _manager, _relay) = World::running();
    let (red, [router, client]) = (world.network("red", json!({})), ["router", "client"].map(Host::new));
    let office = Lan::new(1, &[&router]);
    route_through(&office, OVERLAY);
    [&router, &client].into_iter().for_each(|host| lan::tell_source(host, 80));
    let _client = red.join(&client, &["--accept-routes"]);
    let clients = world.addresses_of("client");

    for flags in [vec![], vec!["--route".to_owned(), office.ranges()]] {
        let mut agent = red.join(&router, &flags.iter().map(String::as_str).collect::<Vec<_>>());
        router.nft("flush ruleset");
        let inbox = traffic::udp_socket(&router, (Ipv6Addr::UNSPECIFIED, 7000));
        for (family, own) in world.addresses_of("router").into_iter().enumerate() {
            let (neighbour, beside) = (office.addresses(100)[family], office.addresses(1)[family]);
            wait::until_eq(Ok(clients[family]), || seen(&client, own));
            wait::until_eq(Ok(neighbour), || seen(&office.server, beside));
            // The allowed datagram is sent last, so it arrives first only if the others never arrive.
            add_address(&office.server, "lo", clients[family]);
            for (from, to, text) in
                [(neighbour, own, "in"), (clients[family], beside, "forged"), (neighbour, beside, "lan")]
            {
                traffic::udp_socket(&office.server, (from, 0)).send_to(text.as_bytes(), (to, 7000)).unwrap();
            }
            assert_eq!(traffic::receive(&inbox), ("lan".to_owned(), neighbour));
            office.server.ip(&format!("address del {} dev lo", ipnet::IpNet::from(clients[family])));
            if !flags.is_empty() {
                wait::until_eq(Ok(beside), || seen(&client, neighbour));
                let called = lan::source_seen(&office.server, (clients[family], 80), TIMEOUT);
                assert_eq!(called, Err(ErrorKind::ConnectionRefused));
            }
        }
        let flows = router.enter(|| fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").unwrap());
        assert_eq!(flows.trim() == "0", flags.is_empty(), "only a router makes its host track connections");
        agent.process.terminate();
    }

    let mut router_agent = red.join(&router, &["--route", &office.ranges(), "--no-masquerade"]);
    for (neighbour, member) in office.addresses(100).into_iter().zip(clients) {
        wait::until_eq(Ok(member), || seen(&client, neighbour));
        wait::until_eq(Ok(neighbour), || seen(&office.server, member));
    }

    // A port that Docker publishes on the overlay address works for members and for the host itself.
    router_agent.process.terminate();
    let _router = red.join(&router, &[]);
    let (container, own) = (Host::container(&router, "container"), world.addresses_of("router")[1]);
    lan::tell_source(&container, 80);
    for chain in ["in", "own"] {
        router.nft(&format!("add rule ip docker {chain} ip daddr {own} tcp dport 8080 dnat to 172.17.0.2:80"));
    }
    for caller in [&client, &router] {
        wait::until("the container", || lan::source_seen(caller, (own, 8080), GLANCE).is_ok());
    }
    assert_eq!(lan::source_seen(&office.server, (own, 8080), GLANCE), Err(ErrorKind::TimedOut));
}

pub fn a_router_forwards_only_for_its_routes_and_restores_the_setting_unless_others_need_it() {
    let (world, _manager, _relay) = World::running();
    let (red, [router, client]) = (world.network("red", json!({})), ["router", "client"].map(Host::new));
    let (office, guests) = (Lan::new(1, &[&router]), Lan::new(2, &[&router]));
    route_through(&office, ["fd10:2::/64", "10.2.0.0/24"]);
    route_through(&guests, ["fd10:1::/64", "10.1.0.0/24"]);
    let settings = || {
        let read = |setting| fs::read_to_string(format!("/proc/sys/net/{setting}")).unwrap().trim().to_owned();
        router.enter(|| ["ipv4/ip_forward", "ipv6/conf/all/forwarding", "ipv6/conf/eth0/accept_ra"].map(read))
    };
    let (before, _client) = (settings(), red.join(&client, &["--accept-routes"]));
    assert_eq!(before, ["0", "0", "1"]);
    let start = || {
        let agent = red.join(&router, &["--route", &office.ranges()]);
        for (server, beside) in office.addresses(100).into_iter().zip(office.addresses(1)) {
            wait::until_eq(Ok(beside), || seen(&client, server));
        }
        agent
    };
    let is_confined =
        || office.addresses(100).map(|server| seen(&guests.server, server)) == [Err(ErrorKind::TimedOut); 2];

    let mut agent = start();
    router.nft("flush ruleset");
    assert!(is_confined());
    agent.process.terminate();
    assert_eq!((settings(), router.nft("list tables")), (before.clone(), String::new()));

    start().process.kill();
    assert!(is_confined(), "a crash opens nothing");
    red.join(&router, &[]).process.terminate();
    assert_eq!(settings()[..2], before[..2]);

    // Docker starts after the agent, and enables IP forwarding as it always does.
    agent = start();
    let container = Host::container(&router, "container");
    let works = || wait::until_eq(Ok(office.addresses(1)[1]), || seen(&container, office.addresses(100)[1]));
    works();
    assert_eq!(seen(&guests.server, office.addresses(100)[0]), Err(ErrorKind::TimedOut), "IPv6 is still confined");
    agent.process.terminate();
    assert_eq!(settings()[..2], ["1", "0"]);
    works();
    router.set("ipv6/conf/all/forwarding", "1");
    for (server, guest) in office.addresses(100).into_iter().zip(guests.addresses(100)) {
        wait::until_eq(Ok(guest), || seen(&guests.server, server));
    }
}

pub fn a_node_admits_its_own_pods_and_host_and_no_other_machine_and_their_connections_outlast_it() {
    let (world, _manager, _relay) = World::bridging();
    let (red, [node, outsider, vm]) = (world.network("red", json!({})), ["node", "outsider", "vm"].map(Host::new));
    let _vm = red.join(&vm, &["--label=app=web"]);
    lan::tell_source(&vm, 80);
    world.patch(Kind::v1("", "Namespace"), "default", json!({"metadata": {"annotations": {ALLOW_NETWORKS: "red"}}}));
    let service = json!({
        "networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}},
        "ports": [{"port": 80}], "publish": {"namespace": "default", "name": "web"},
    });
    world.create(SERVICE, "web", json!({"spec": service}));
    world.create(
        KUBE_NODE,
        "node-a",
        json!({"status": {"addresses": [{"type": "InternalIP", "address": node.address}]}}),
    );
    let mut command = node.command(DATAPLANE);
    command.env("KUBECONFIG", &world.cluster.kubeconfig).args([
        "node",
        "--node-name=node-a",
        "--name=node",
        "--network=red",
    ]);
    command.args(["--relay", RELAY_ADDRESS, "--token-file", &red.token_file, "--ca-file", &red.ca_file]);
    command.args(["--admin-addr=:6084", "--takeover-timeout=5m", "--state-dir"]).arg(scratch().join("node"));
    let mut proxy = Process::start("node", &mut command);
    let (member, own) = (world.addresses_of("vm")[1], world.addresses_of("node")[1]);
    let pod = Host::container(&node, "pod");
    // This is how EKS routes a pod whose address is on a secondary interface, bypassing the main table.
    node.ip(&format!("route add default via {} table 2", outsider.address));
    node.ip("rule add from 172.17.0.2 lookup 2 priority 1536");
    let all_reach_the_member =
        || [&node, &pod].into_iter().for_each(|caller| wait::until_eq(Ok(own), || seen(caller, member)));
    all_reach_the_member();

    outsider.ip(&format!("route add 198.19.0.0/16 via {}", node.address));
    lan::tell_source(&pod, 80);
    outsider.ip(&format!("route add 172.17.0.0/24 via {}", node.address));
    wait::until("the node to forward for the outsider", || seen(&outsider, [172, 17, 0, 2].into()).is_ok());
    assert_eq!(seen(&outsider, member), Err(ErrorKind::TimedOut));

    // In an upgrade, the next process waits to take over from the running one. After a crash, it finds none running.
    let mut open = [&node, &pod].map(|caller| caller.enter(|| TcpStream::connect((member, 80)).unwrap()));
    let mut connections_go_on = || open.iter_mut().for_each(|open| assert_eq!(lan::ask(open, TIMEOUT).unwrap(), own));
    let mut next = Process::start("node", &mut command);
    next.wait_for_log("to take over from it");
    connections_go_on();
    proxy.terminate();
    connections_go_on();
    next.kill();
    let begun_meanwhile = pod.enter(|| Socket::new(Domain::IPV4, Type::STREAM, None).unwrap());
    begun_meanwhile.connect_timeout(&SocketAddr::new(member, 80).into(), Duration::from_millis(1)).unwrap_err();
    proxy = Process::start("node", &mut command);
    connections_go_on();
    assert_eq!(lan::ask(&mut begun_meanwhile.into(), TIMEOUT).unwrap(), own);
    all_reach_the_member();

    // While no process runs, what pods send to members does not take the default route.
    node.ip(&format!("route add default via {}", outsider.address));
    add_address(&outsider, "lo", member);
    lan::tell_source(&outsider, 80);
    proxy.terminate();
    assert_eq!(seen(&node, member), Err(ErrorKind::TimedOut));
    run(node.command(DATAPLANE).args(["node", "--cleanup"]));
    assert!(!node.ip("link").contains("vpc") && !node.nft("list tables").contains("vpc"));
    wait::until_eq(Ok(node.address.into()), || seen(&node, member));
}
