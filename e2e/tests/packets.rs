//! Tests real packets between agents.

use std::{
    io::Read,
    net::{IpAddr, UdpSocket},
    thread,
    time::Duration,
};

use hickory_proto::rr::RecordType;
use serde_json::json;
use socket2::{Domain, Protocol, Socket, Type};

use crate::harness::{
    api::{CLAIM, NETWORK, SERVICE},
    host::{self, GATEWAY_V6, Host},
    lan,
    member::Member,
    process::Process,
    traffic::{self, Over, PLAINTEXT, Transfer, resolve},
    wait,
    world::World,
};

pub fn both_families_work_with_each_offload_on_and_off() {
    let (world, _manager, _relay) = World::running();
    let _plain_relay = world.relay("plain", &["--listen=:6082", "--advertise=192.0.2.1:6082", "--no-udp-offload"]);
    let red = world.network("red", json!({}));
    let off = ["--no-tun-offload", "--no-udp-offload"];
    for (round, relay) in ["--relay=192.0.2.1:6081", "--relay=192.0.2.1:6082"].into_iter().enumerate() {
        let hosts = ["fast", "faster", "plain"].map(|name| Host::new(&format!("{name}-{round}")));
        let agents = [
            red.join(&hosts[0], &[relay]),
            red.join(&hosts[1], &[relay]),
            red.join(&hosts[2], &[relay, off[0], off[1]]),
        ];
        let offloads = agents
            .each_ref()
            .map(|agent| (agent.metric("vpc_agent_tun_offload"), agent.metric("vpc_udp_gso_segments") > 1));
        assert_eq!(offloads, [(1, true), (1, true), (0, false)]);
        let mut transfers = Vec::new();
        for (from, to) in [(0, 1), (1, 2), (2, 0)] {
            let addresses = world.addresses_of(&hosts[to].name);
            transfers.extend(addresses.into_iter().map(|address| Transfer::start(&hosts[from], &hosts[to], address)));
        }
        assert_eq!(transfers.len(), 6);
        transfers.into_iter().for_each(|transfer| _ = transfer.finish());
    }
}

pub fn members_meet_from_behind_nat_over_ipv6_and_after_moving() {
    let world = World::start();
    host::ip(&format!("address add {GATEWAY_V6}/64 dev bridge0 nodad"));
    let over_ipv6 = format!("[{GATEWAY_V6}]:6081");
    let (_manager, _relay) =
        (world.manager(&[]), world.relay("relay-1", &["--advertise", "192.0.2.1:6081", &over_ipv6]));
    let red = world.network("red", json!({}));
    let router = Host::new("router");
    let (hidden, modern) = (Host::behind(&router, "hidden"), Host::new("modern"));
    modern.ip("address flush dev eth0");
    modern.ip("address add 2001:db8::2/64 dev eth0 nodad");
    let agent = |host, flags: &[&str]| Process::start("agent", red.agent_command(host).args(flags));
    let _agents = [agent(&hidden, &[]), agent(&modern, &["--relay", "192.0.2.1:9", &over_ipv6])];
    world.tunnel_of("modern");
    let transfer = Transfer::start(&modern, &hidden, world.addresses_of("hidden")[1]);
    transfer.wait_for_progress();

    router.ip("address flush dev eth0");
    router.ip("address add 192.0.2.200/24 dev eth0");
    transfer.finish();
}

pub fn a_member_can_neither_reach_nor_name_another_network_even_at_the_same_address() {
    let (world, _manager, _relay) = World::running();
    // A /29 has five addresses, so five members of blue hold every address that a member of red can have.
    let (red, blue) = (
        world.network("red", json!({"ipv4CIDR": "198.19.0.0/29"})),
        world.network("blue", json!({"ipv4CIDR": "198.19.0.0/29"})),
    );
    world.service("web", "blue", "web");
    let (client, server) = (Host::new("red-client"), Host::new("red-server"));
    let blues: Vec<_> = (0..5).map(|n| Host::new(&format!("blue-{n}"))).collect();
    let (agent, _server) = (red.join(&client, &[]), red.join(&server, &[]));
    let _blues: Vec<_> = blues.iter().map(|host| blue.join(host, &["--label=app=web"])).collect();
    blues.iter().chain([&server]).for_each(traffic::serve_pages);
    wait::until_eq(Ok(5), || resolve(&blues[0], "web.blue.vpc.internal").map(|addresses| addresses.len()));

    let [own, shared] = ["red-client", "red-server"].map(|name| world.addresses_of(name)[1]);
    let twin = blues.iter().find(|host| world.addresses_of(&host.name)[1] == shared).unwrap();
    let stranger = blues.iter().find(|host| ![own, shared].contains(&world.addresses_of(&host.name)[1])).unwrap();
    assert_eq!(client.fetch(&format!("http://{shared}/")).unwrap(), "hello from red-server\n");
    assert_eq!(stranger.fetch(&format!("http://{shared}/")).unwrap(), format!("hello from {}\n", twin.name));

    let inbox = traffic::udp_socket(stranger, ([0_u16; 8], 7000));
    let [stranger_ipv6, stranger_ipv4] = world.addresses_of(&stranger.name).try_into().unwrap();
    client.ip("route add fd61:706f:7879::/48 dev vpc0");
    for (address, reason) in [(stranger_ipv4, "unknown_peer"), (stranger_ipv6, "no_route")] {
        traffic::udp_socket(&client, ([0_u16; 8], 0)).send_to(b"from red", (address, 7000)).unwrap();
        agent.wait_for_metric(&format!(r#"vpc_agent_dropped_packets_total{{reason="{reason}"}}"#), 1);
    }
    traffic::udp_socket(twin, ([0; 4], 0)).send_to(b"from blue", (stranger_ipv4, 7000)).unwrap();
    assert_eq!(traffic::receive(&inbox).0, "from blue");

    assert!(resolve(twin, "blue-0.member.blue.vpc.internal").is_ok());
    for name in ["web.blue", "web.red", "blue-0.member.blue", "blue-0.member.red"] {
        assert_eq!(resolve(&client, &format!("{name}.vpc.internal")), Err("NXDomain".into()), "{name}");
    }
}

pub fn a_capture_at_the_relay_holds_no_plaintext() {
    const CONTROL: &[u8] = b"sent in the clear, to end the capture and to show that it can see";
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let every_protocol = Protocol::from(i32::from(3_u16.to_be()));
    let mut tap = Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol)).unwrap();
    tap.set_read_timeout(Some(wait::TIMEOUT)).unwrap();
    let secrets = [PLAINTEXT[..12].to_vec(), red.token.clone().into_bytes()];
    let capture = thread::spawn(move || {
        let (mut frame, mut captured) = (vec![0; 1 << 17], 0);
        loop {
            let length = tap.read(&mut frame).unwrap();
            let holds = |text: &[u8]| memchr::memmem::find(&frame[..length], text).is_some();
            // The API server talks to etcd over loopback, whose frames have all-zero MAC addresses.
            if frame[..12] != [0; 12] {
                assert!(!secrets.iter().any(|secret| holds(secret)), "plaintext at the relay");
                captured += length;
            }
            if holds(CONTROL) {
                return captured;
            }
        }
    });

    let (a, b) = (Host::new("a"), Host::new("b"));
    let _agents = [red.join(&a, &[]), red.join(&b, &[])];
    let (gateway, phone) = (Host::new("gateway"), Host::new("phone"));
    let _gateway = world.device_gateway(&gateway, &["--no-direct"]);
    phone.install_wireguard();
    phone.wg_quick_up(&world.cluster.add_device("phone --network red"));
    let [ipv6, ipv4] = world.addresses_of("b").try_into().unwrap();
    let transfers = [(&a, ipv6), (&a, ipv4), (&phone, ipv4)];
    let sent: usize = transfers.into_iter().map(|(from, address)| Transfer::start(from, &b, address).finish()).sum();
    let clear = UdpSocket::bind("0.0.0.0:0").unwrap();
    wait::until("the capture to see plain text", || {
        clear.send_to(CONTROL, (a.address, 9)).is_ok() && capture.is_finished()
    });
    // A capture may miss frames on a busy machine.
    assert!(capture.join().unwrap() > sent / 10);
}

pub fn a_transfer_goes_on_while_the_manager_and_the_api_server_are_stopped() {
    let mut world = World::start();
    let (mut manager, relay) = (world.manager(&[]), world.relay("relay-1", &["--lease-renew-interval=200ms"]));
    let red = world.network("red", json!({}));
    world.service("web", "red", "web");
    let [client, server, late] = ["client", "server", "late"].map(Host::new);
    traffic::serve_pages(&server);
    let (_client, _server, mut returning) =
        (red.join(&client, &[]), red.join(&server, &["--label=app=web"]), red.join(&late, &[]));
    let address = world.addresses_of("server")[1];
    wait::until_eq(Ok(vec![address]), || resolve(&late, "web.red.vpc.internal"));
    let transfer = Transfer::start(&client, &server, address);
    transfer.wait_for_progress();

    manager.process.kill();
    world.cluster.api_server.kill();
    relay.process.wait_for_log("the Kubernetes API is unavailable");
    transfer.wait_for_progress();
    assert_eq!(relay.probe("/readyz"), "200 ok\n");
    // Even a member that restarts can rejoin, resolve a name and reach a peer that it has never talked to.
    returning.process.kill();
    let _returned = red.join(&late, &["--label=back=yes"]);
    assert_eq!(late.fetch("http://web.red.vpc.internal/").unwrap(), "hello from server\n");
    transfer.wait_for_progress();

    world.cluster.restart_api_server();
    transfer.finish();
    wait::until_eq("yes", || world.tunnel_of("late")["metadata"]["labels"]["back"].take());
}

pub fn when_ipv4_runs_out_members_and_services_are_ipv6_only_until_an_address_is_free() {
    let world = World::start();
    let (_manager, _relays) =
        (world.manager(&["--claim-quarantine=1s"]), [1, 2].map(|number| world.numbered_relay(number)));
    let red = world.network("red", json!({"ipv4CIDR": "10.9.0.0/29"}));
    world.wait_for_condition(NETWORK, "red", "IPv4Available", "True/AddressesFree");
    let [first, late, userspace] = ["first", "late", "userspace"].map(Host::new);
    let _first = red.join(&first, &[]);
    let fillers = [1, 2, 3, 4].map(|key| Member::up(&red, &format!("filler-{key}"), key));
    world.wait_for_condition(NETWORK, "red", "IPv4Available", "False/Exhausted");

    let enrolled = world.node("vm", "red", json!({"maxAgents": 1, "labels": {"app": "web"}}));
    let agent = enrolled.join(&late, &[]);
    let _userspace = red.start_agent(&userspace, &["--userspace"]).ready();
    let spec =
        json!({"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}}, "ports": [{"port": 80}]});
    world.create(SERVICE, "web", json!({"spec": spec}));
    let vips = || -> Vec<IpAddr> {
        serde_json::from_value(world.get(SERVICE, "web")["status"]["vips"].take()).unwrap_or_default()
    };
    world.wait_for_condition(SERVICE, "web", "Ready", "True/EndpointsAvailable");
    let before = vips();
    assert_eq!([world.addresses_of("late").len(), world.addresses_of("userspace").len(), before.len()], [1; 3]);
    agent.process.wait_for_log("running IPv6-only: the network's ipv4CIDR 10.9.0.0/29 is used up");
    [&first, &late].into_iter().for_each(|host| lan::tell_source(host, 80));
    let own = world.addresses_of("first");
    let seen = |from: &Host, to: IpAddr| lan::source_seen(from, (to, 80), Duration::from_secs(1));
    wait::until_eq(Ok(own[0]), || seen(&first, before[0]));

    drop(fillers);
    let [of_late, of_userspace] = ["late", "userspace"].map(|name| {
        wait::until_some("an IPv4 address", || Some(world.addresses_of(name)).filter(|addresses| addresses.len() == 2))
    });
    let after = wait::until_some("an IPv4 VIP", || Some(vips()).filter(|vips| vips.len() == 2));
    assert_eq!(after[0], before[0]);
    for family in [0, 1] {
        wait::until_eq(Ok(of_late[family]), || seen(&late, own[family]));
        wait::until_eq(Ok(own[family]), || seen(&first, after[family]));
        wait::until_eq(Some(of_userspace[family]), || lan::through_proxy(&userspace, (own[family], 80)));
    }
    let named = traffic::dns_query(&first, "10.9.0.1:53", Over::Udp, "vm.node.red.vpc.internal", RecordType::A);
    assert_eq!(traffic::outcome(&named), Ok(vec![of_late[1]]));
    // The network has one claim, the members three and the service two. The enrolment has outlived its first claim.
    wait::until_eq(6, || world.names(CLAIM, "").len());
    assert_eq!(world.files("red", "vpc-node-vm").token, enrolled.token);
    assert_eq!(world.addresses_of("late"), of_late);
}
