//! Tests a router on a host whose firewall drops forwarded packets.

use std::{io::ErrorKind, net::UdpSocket, os::unix::fs::symlink};

use serde_json::json;

use crate::harness::{
    host::Host,
    internet::{EXIT_ROUTES, GLANCE, Internet, PUBLIC},
    lan::{self, Lan},
    name_server::NameServer,
    process::run,
    sandbox::{scratch, tool},
    software::DOCKER_RULES,
    traffic, wait,
    world::{DATAPLANE, Role, World},
};

fn reaches(client: &Host, office: &Lan) {
    for (server, router) in office.addresses(100).into_iter().zip(office.addresses(1)) {
        wait::until_eq(Ok(router), || lan::source_seen(client, (server, 80), GLANCE));
    }
}

pub fn a_router_works_under_dockers_rules_in_both_kinds_of_iptables_and_leaves_them_as_they_were() {
    let (world, _manager, _relay) = World::running();
    let (red, client) = (world.network("red", json!({})), Host::new("client"));
    let _client = red.join(&client, &["--accept-routes"]);
    for (number, kind) in [(1, "iptables"), (2, "iptables-legacy")] {
        let (router, folder) = (Host::new(kind), scratch().join(kind));
        let (office, guests) = (Lan::new(number, &[&router]), Lan::new(number + 10, &[&router]));
        std::fs::create_dir(&folder).unwrap();
        symlink(tool(kind), folder.join("iptables")).unwrap();
        let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
        router.empty_run();
        let iptables = |command: &str| run(router.command(tool(kind)).args(command.split(' ')));
        let start_docker = || {
            router.set("ipv4/ip_forward", "1");
            DOCKER_RULES.into_iter().for_each(|rule| drop(iptables(rule)));
        };
        let start = || {
            let mut command = red.agent_command(&router);
            command.env("PATH", &path).args(["--route", &office.ranges()]);
            Role::with_admin_address(kind, &mut command, router.address.into()).ready()
        };
        start_docker();
        let before = iptables("-S");
        let mut agent = start();
        reaches(&client, &office);
        let server = office.addresses(100)[1];
        guests.server.ip(&format!("route add {server} via {}", guests.addresses(1)[1]));
        office.server.ip(&format!("route add default via {}", office.addresses(1)[1]));
        assert_eq!(
            lan::source_seen(&guests.server, (server, 80), GLANCE),
            Err(ErrorKind::TimedOut),
            "the policy stands"
        );

        // The agent restores its rules before the firewall's reload ends, but the reloaded rules must still come first.
        ["-F", "-X"].into_iter().for_each(|command| drop(iptables(command)));
        reaches(&client, &office);
        start_docker();
        reaches(&client, &office);
        let denial = format!("DOCKER-USER -d {server} -p tcp --dport 22 -j DROP");
        iptables(&format!("-I {denial}"));
        wait::until_eq(Err(ErrorKind::TimedOut), || lan::source_seen(&client, (server, 22), GLANCE));
        reaches(&client, &office);
        iptables(&format!("-D {denial}"));
        agent.process.terminate();
        assert_eq!(iptables("-S"), before);

        agent = start();
        reaches(&client, &office);
        agent.process.kill();
        run(router.command(DATAPLANE).env("PATH", &path).args(["cleanup", "--network=red"]));
        assert_eq!(iptables("-S"), before);
    }
}

pub fn an_exit_node_works_under_ufw_and_names_any_other_firewall_that_is_in_its_way() {
    let (world, _manager, _relay) = World::running();
    let net = Internet::new();
    let Internet { exit, laptop, .. } = &net;
    let office = Lan::new(1, &[exit]);
    exit.own_file_system();
    exit.enable_ufw();
    exit.enter(|| NameServer::start(([127, 0, 0, 1], 53), "www.example.test", PUBLIC[1]));
    exit.shell("echo nameserver 127.0.0.1 >/etc/resolv.conf");
    let red = world.network("red", json!({"egressGateway": {"enabled": true}}));
    let agent = red.join(exit, &[EXIT_ROUTES, "--route", &office.ranges()]);
    let _laptop = red.join(laptop, &["--accept-routes", "--exit-node=exit"]);
    let all_works = || {
        net.wait_for(exit, PUBLIC);
        reaches(laptop, &office);
        wait::until_eq(Some(PUBLIC[1]), || laptop.look_up("www.example.test"));
    };
    all_works();
    exit.shell("ufw default reject routed && ufw reload");
    all_works();
    assert_eq!(exit.shell("ip6tables -S | grep -c vpc-operator-red"), "3\n");

    // A flow that starts while a reload has added only half of its rules gets no NAT, and would never get it later.
    let (socket, server) = (traffic::udp_socket(laptop, ([0; 4], 0)), (office.addresses(100)[1], 80));
    let answer = |socket: &UdpSocket| {
        socket.set_read_timeout(Some(GLANCE)).and_then(|()| socket.send_to(b"?", server)).unwrap();
        socket.recv(&mut [0; 64]).is_ok()
    };
    exit.nft("table ip half { chain out { type nat hook postrouting priority 0; iifname vpc0 snat to ip saddr; }; }");
    (0..3).for_each(|_| assert!(!answer(&socket)));
    exit.nft("delete table ip half");
    wait::until("the flow to get its translation", || answer(&socket));

    exit.nft("table inet own { chain through { type filter hook forward priority 5; policy drop; }; }");
    let cure = "accept `iifname vpc0` and its replies in the nftables chain `inet own through`";
    wait::until("the cure", || net.seen_at(PUBLIC[1]).is_err() && agent.probe("/readyz").contains(cure));
    assert!(exit.agent_status().0.contains(cure));
    exit.nft("add rule inet own through iifname vpc0 accept; add rule inet own through ct state established accept");
    all_works();
    wait::until_eq("200 ok\n", || agent.probe("/readyz"));

    exit.nft("add chain inet own in { type filter hook input priority 5; }; add rule inet own in iifname vpc0 drop");
    let is_named = |text: String| text.contains("DNS queries") && text.contains("`inet own in`");
    let query = |socket: &UdpSocket| socket.send_to(b"?", "192.0.0.53:53").is_ok();
    wait::until("the cure for DNS", || query(&socket) && is_named(agent.probe("/readyz")));
}
