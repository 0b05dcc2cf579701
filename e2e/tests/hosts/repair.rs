//! What other programs take away from an agent comes back.

use std::{env, fs, os::unix::fs::PermissionsExt};

use serde_json::json;

use crate::{
    harness::{
        api::{NODE, SERVICE},
        conversation::Conversation,
        fleet::Fleet,
        host::{GATEWAY, Host},
        internet::{EXIT_ROUTES, GLANCE, HOME, Internet, PUBLIC},
        lan::{self, Lan},
        process::try_run,
        sandbox::{self, scratch},
        wait,
        world::{Role, World},
    },
    tests::{
        dns::start_resolved,
        routes::{start, while_sending},
    },
};

/// All that an agent may have set in the kernel, and in /etc/resolv.conf.
const STATE: &str = r#"
    ip -brief link show vpc0 | tr -s ' '; ip -oneline link show vpc0 | grep -o 'mtu [0-9]*'
    ip -oneline address show vpc0 scope global | awk '{ print $4 }' | sort
    for family in -4 -6; do ip $family rule | sort; ip $family route show table all | grep -v 'fe80\|ff00' | sort; done
    nft --stateless list ruleset | sed 's/^\s*//; s/#.*//; s/:[0-9]\{5\}\|dport [0-9]\{5\}//' | sort
    cat /proc/sys/net/ipv4/ip_forward /etc/resolv.conf"#;

/// Each prints commands, any one of which takes a piece away.
const DAMAGE: [&str; 10] = [
    r#"ip -oneline address show vpc0 scope global | awk '{ print "ip address del", $4, "dev vpc0" }'"#,
    r#"for f in -4 -6; do ip $f route show table all | grep 'dev vpc0\|^unreachable\|^throw' | grep -v '^local\|^multicast\|^fe80' |
        sed "s/ pref medium//; s/ linkdown//; s/^/ip $f route del /"; done"#,
    r#"for f in -4 -6; do ip $f rule | grep '^327[0-2]' | sed "s/:.*//; s/^/ip $f rule del priority /"; done"#,
    r#"nft list tables | grep -v 'host\|counters' | sed 's/^/nft delete /; p; s/delete/flush/'; echo nft flush ruleset"#,
    r#"nft list tables | grep -v 'host\|counters' | while read -r _ table; do nft --handle list table $table |
        awk -v t="$table" '$1 == "chain" { c = $2 } /# handle/ && $1 !~ /^(table|chain|set|map)$/ {
            print "nft delete rule", t, c, "handle", $NF; if (t ~ /routes/) print "nft replace rule", t, c, "handle", $NF, "continue" }'; done"#,
    r#"nft list tables | grep routes | sed 's/^table \(.*\)/nft flush set \1 tunnelled/'"#,
    "echo ip link set vpc0 down; echo ip link set vpc0 mtu 1000; echo ip address flush dev vpc0",
    "echo 'echo 1 >/proc/sys/net/ipv6/conf/vpc0/disable_ipv6'; echo ip route flush table local dev vpc0",
    "echo 'echo nameserver 10.0.0.1 >/etc/resolv.conf'",
    "echo 'echo 0 >/proc/sys/net/ipv4/ip_forward'",
];

pub fn random_pieces_of_host_state_come_back_under_traffic_and_nothing_leaks() {
    let seed = env::var("SEED").map_or(17, |seed| seed.parse().unwrap());
    let (world, _manager, _relay) = World::running();
    let (net, mut random) = (Internet::new(), fastrand::Rng::with_seed(seed));
    let Internet { exit, laptop, .. } = &net;
    let office = Lan::new(1, &[exit]);
    let red = world.network("red", json!({"egressGateway": {"enabled": true}}));
    let web =
        json!({"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}}, "ports": [{"port": 80}]});
    world.create(SERVICE, "web", json!({"spec": web}));
    lan::tell_source(exit, 80);
    [exit, laptop].into_iter().for_each(|host| host.set_resolv_conf(&format!("nameserver {}\n", HOME[1])));
    let _router = red.join(exit, &[EXIT_ROUTES, "--route", &office.ranges(), "--label=app=web"]);
    let _laptop = red.join(laptop, &["--accept-routes", "--exit-node=exit"]);
    let vip = wait::until_some("the service", || laptop.look_up("web.red.vpc.internal"));
    let all_works = || {
        net.wait_for(exit, PUBLIC);
        for server in office.addresses(100).into_iter().chain([vip]) {
            wait::until(&format!("{server}"), || lan::source_seen(laptop, (server, 80), GLANCE).is_ok());
        }
    };
    all_works();
    let member = world.addresses_of("exit");
    let conversation = Conversation::start(laptop, exit, member[1]);
    let destinations = ["203.0.113.0/24", "10.1.0.0/24", "198.19.0.0/16"].map(|range| format!("ip daddr {range}"));
    let destinations =
        destinations.into_iter().chain(["2001:db8:9::/64", "fd00::/8"].map(|it| format!("ip6 daddr {it}")));
    net.count_leaks(&Vec::from_iter(Vec::from_iter(destinations).iter().map(String::as_str)));
    let hosts = [laptop, exit].map(|host| (host, host.shell(STATE)));

    // Datagrams are sent densely, so that even a short gap would leak one. They stop once the state is back, since on a
    // busy machine they overload the agents, and no connection would get through to show the repair.
    let with_traffic = |work: &dyn Fn()| {
        while_sending(laptop, PUBLIC, || {
            while_sending(laptop, office.addresses(100), || while_sending(laptop, [member[0], member[1]], work));
        });
    };
    for step in 0..2 * DAMAGE.len() + 4 {
        let ((host, before), kind) = (&hosts[step / DAMAGE.len() % 2], DAMAGE[step % DAMAGE.len()]);
        let commands = try_run(host.command("sh").args(["-c", kind])).unwrap_or_default();
        let Some(command) = random.choice(Vec::from_iter(commands.lines())) else { continue };
        println!("seed {seed}, step {step}, on {}: {command}", host.name);
        with_traffic(&|| {
            host.shell(command);
            wait::until_eq(before.clone(), || try_run(host.command("sh").args(["-c", STATE])).unwrap_or_default());
        });
        all_works();
    }
    with_traffic(&|| {
        laptop.ip("link delete vpc0");
        wait::until("the new device", || laptop.ip("route show table all").contains("default dev vpc0"));
    });
    all_works();
    conversation.wait_for_rounds(5);
    assert_eq!(net.leaks(), 0);
}

pub fn subnets_outlast_systemd_networkd_and_what_cannot_be_repaired_is_shown() {
    let (world, _manager, _relay) = World::running();
    let (red, [router, client]) = (world.network("red", json!({})), ["router", "client"].map(Host::new));
    let (office, _networkd) = (Lan::new(1, &[&router]), client.start_networkd());
    let _router = red.join(&router, &["--route", &office.ranges()]);
    let agent = red.join(&client, &["--accept-routes"]);
    let reaches_office = || {
        for (server, beside) in office.addresses(100).into_iter().zip(office.addresses(1)) {
            wait::until_eq(Ok(beside), || lan::source_seen(&client, (server, 80), GLANCE));
        }
    };
    reaches_office();
    client.ip("rule add priority 100 to 203.0.113.9 lookup 9");
    client.ip("link add dock0 type bridge");
    wait::until("systemd-networkd to delete the rules that it does not know", || {
        !client.ip("rule").contains("lookup 9")
    });
    reaches_office();

    client.set("ipv6/conf/all/disable_ipv6", "1");
    let is_named = |text: &str| text.contains("cannot put fd61:") && text.contains("back on vpc0");
    wait::until("/readyz", || is_named(&agent.probe("/readyz")));
    let (status, is_ready) = client.agent_status();
    assert!(is_named(&status) && !is_ready && agent.probe("/readyz").starts_with("503"), "{status}");
    client.set("ipv6/conf/all/disable_ipv6", "0");
    wait::until_eq("200 ok\n", || agent.probe("/readyz"));
    reaches_office();
}

pub fn a_resolvectl_that_hangs_holds_up_neither_failover_nor_revocation_nor_repairs() {
    let world = World::start();
    let (_manager, mut fleet) = (world.manager(&[]), Fleet::start(&world, 2));
    let (red, [laptop, vm]) = (world.network("red", json!({})), ["laptop", "vm"].map(Host::new));
    let _resolved = start_resolved(&laptop, &GATEWAY.to_string());
    let folder = scratch().join("hanging");
    fs::create_dir(&folder).unwrap();
    let program = sandbox::write("hanging/resolvectl", "#!/bin/sh\necho >>\"$0.calls\"; exec sleep 600\n");
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let calls = || fs::read(format!("{program}.calls")).map_or(0, |calls| calls.len());
    let _vm = start(&world.node("vm", "red", json!({})), &vm, &[]);
    lan::tell_source(&vm, 80);
    let address = world.addresses_of("vm")[1];

    let mut command = red.agent_command(&laptop);
    command.env("PATH", format!("{}:{}", folder.display(), env::var("PATH").unwrap()));
    let agent = Role::with_admin_address("agent-laptop", &mut command, laptop.address.into());
    let reaches_vm = || lan::source_seen(&laptop, (address, 80), GLANCE).is_ok();
    wait::until("the VM", reaches_vm);
    wait::until("the first call", || calls() > 0);
    laptop.ip("address flush dev vpc0");
    wait::until("the repair", reaches_vm);
    assert!(agent.process.lines_with("resolvectl hangs").is_empty(), "joining or the repair has waited for it");

    // With resolved's own way closed, the queries for it are intercepted.
    agent.process.wait_for_log("resolvectl hangs");
    wait::until_eq(Some(address), || laptop.look_up("vm.vm.node.red.vpc.internal"));
    wait::until_eq(2, || agent.metric("vpc_agent_relay_connections"));
    let (before, in_use) = (
        calls(),
        if laptop.agent_status().0.lines().any(|it| it.contains("relay-1") && it.contains("in use")) { 1 } else { 2 },
    );
    wait::until("the next call", || calls() > before);
    fleet.kill(in_use);
    wait::until("the other relay", reaches_vm);
    world.delete(NODE, "vm");
    wait::until_eq(0, || agent.metric("vpc_agent_peers"));
    assert_eq!(calls(), before + 1, "all of that has happened during one call");
}
