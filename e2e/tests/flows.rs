//! Tests flow logs, and `kubectl vpc flows`.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    net::{IpAddr, Ipv4Addr, TcpStream},
    process::Command,
    time::Duration,
};

use serde_json::{Value, json};

use crate::harness::{
    api::{NETWORK, POLICY, SERVICE},
    audit_log::events_in,
    host::{GATEWAY, Host},
    lan::{self, Lan},
    member::Member,
    process::{Process, run},
    sandbox::scratch,
    traffic::{self, Transfer},
    wait,
    world::{Credential, DATAPLANE, RELAY_ADDRESS, Role, World},
};

const START_LIMIT: Duration = Duration::from_secs(10);
const GLANCE: Duration = Duration::from_secs(1);

fn closed_network(world: &World) -> Credential {
    let token = json!({"allowedLabels": {"app": ["client", "db", "other"]}});
    world.network("red", json!({"defaultAction": "Deny", "networkToken": token, "flowLogs": {"enabled": true}}))
}

fn allow(world: &World, name: &str, to: Value) {
    let from = json!([{"selector": {"matchLabels": {"app": "client"}}}]);
    world.create(POLICY, name, json!({"spec": {"networkRef": {"name": "red"}, "from": from, "to": [to]}}));
}

fn join_directly(network: &Credential, host: &Host, flags: &[&str]) -> Role {
    let mut command = network.agent_command(host);
    Role::with_admin_address(&host.name, command.env_remove("VPC_NO_DIRECT").args(flags), host.address.into()).ready()
}

fn wait_for_direct_path(agent: &Role, host: &Host, to: (IpAddr, u16)) {
    let is_direct = || agent.metric(r#"vpc_agent_paths{path="direct"}"#) == 1;
    wait::until("a direct path", || lan::source_seen(host, to, GLANCE).is_ok() && is_direct());
}

pub fn they_name_both_ends_the_policy_and_the_real_destination_and_the_plugin_finds_them() {
    let (world, _manager, relay) = World::bridging();
    let red = closed_network(&world);
    let [client, db, other, router, gateway, pod] =
        ["client", "db", "other", "router", "gateway", "pod"].map(Host::new);
    let lan = Lan::new(1, &[&router]);
    let spec = json!({"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "db"}}});
    world.create(SERVICE, "db", json!({"spec": spec}));
    allow(&world, "to-db", json!({"service": "db", "ports": [{"port": 1024, "endPort": 65535}]}));
    allow(&world, "to-lan", json!({"cidr": "10.1.0.0/24"}));
    world.stand_in_service("red", &pod);
    for name in ["sql", "stats"] {
        world.service_ref(name, "red", json!({"namespace": "default", "name": "db", "port": name}));
        allow(&world, &format!("to-{name}"), json!({"service": name}));
    }
    [(&db, 5432), (&db, 22), (&pod, 80)].into_iter().for_each(|(host, port)| lan::tell_source(host, port));
    let mut server = join_directly(&world.node("db", "red", json!({"labels": {"app": "db"}})), &db, &[]);
    let agent = join_directly(&red, &client, &["--name=admin", "--label=app=client", "--accept-routes"]);
    let [own, address] = ["admin", "db"].map(|name| world.addresses_of(name)[1]);
    wait_for_direct_path(&agent, &client, (address, 5432));
    let mut follower = Process::start("flows", &mut world.cluster.plugin_command("flows --follow --denied"));

    let transfer = Transfer::start(&client, &db, address);
    let is_transfer = |event: &Value| event["to"]["port"] != 5432;
    let mut start = Value::Null;
    world.assert_within(START_LIMIT, "a connection's first event", || {
        start = wait::until_some("its start", || relay.events(json!({"phase": "start"})).into_iter().find(is_transfer));
    });
    let sent = transfer.finish() as u64;
    let end = relay.event(json!({
        "event": "flow", "id": start["id"], "phase": "end", "verdict": "allowed", "policies": ["to-db"], "services": ["db"],
        "network": "red", "protocol": "TCP", "verified": true, "bytes": {"received": 0},
        "from": {"address": own, "identity": {"credential": {"kind": "NetworkToken"}}, "unverified": {"name": "admin.member"}},
        "to": {"address": address, "identity": {"credential": {"kind": "TunnelNode", "name": "db"}}, "labels": {"app": "db"}},
        "reporter": {"role": "receiver", "key": world.tunnel_of("db")["spec"]["publicKey"]},
    }));
    assert_eq!(end["from"]["identity"]["key"], world.tunnel_of("admin")["spec"]["publicKey"]);
    // Retransmissions count too.
    assert!((sent..sent * 3 / 2).contains(&end["bytes"]["sent"].as_u64().unwrap()), "{sent} bytes, and {end}");

    lan::source_seen(&client, (address, 22), GLANCE).unwrap_err();
    relay.event(json!({"verdict": "denied", "to": {"port": 22}, "reporter": {"role": "sender"}, "verified": false}));
    let _other = red.join(&other, &["--label=app=other"]);
    lan::source_seen(&other, (address, 5432), GLANCE).unwrap_err();
    let from_other = json!({"labels": {"app": "other"}});
    relay.event(
        json!({"verdict": "denied", "phase": "lookup", "from": from_other, "services": ["db"], "verified": true}),
    );
    relay.event(json!({"verdict": "denied", "phase": "attempt", "from": from_other, "to": {"port": 5432}}));

    let edge = world.node("edge", "red", json!({"allowedRoutes": ["10.1.0.0/24"]}));
    let (mut router_agent, _gateway) = (edge.join(&router, &["--route=10.1.0.0/24"]), world.gateway(&gateway));
    let behind = lan.addresses(100)[1];
    wait::until("the subnet", || lan::source_seen(&client, (behind, 22), GLANCE).is_ok());
    let [sql, stats] = ["sql", "stats"].map(|name| {
        wait::until_some(name, || traffic::resolve(&client, &format!("{name}.red.vpc.internal")).ok()?.pop())
    });
    wait::until("the gateway", || {
        lan::source_seen(&client, (sql, 5432), GLANCE).is_ok() && client.echo(stats, 8125).is_some()
    });
    relay.event(json!({
        "from": {"address": own}, "to": {"address": behind, "port": 22, "identity": null}, "policies": ["to-lan"],
        "via": [{"identity": {"credential": {"name": "edge"}}}],
    }));
    for (name, protocol) in [("sql", "TCP"), ("stats", "UDP")] {
        relay.event(json!({
            "from": {"address": own}, "to": {"address": pod.address, "port": 80, "pod": "default/db-0"}, "protocol": protocol,
            "services": [name], "policies": [format!("to-{name}")], "via": [{"identity": {"pod": "vpc-system/gateway"}}],
        }));
    }

    let line =
        format!("allowed … \"admin\" at {own} → service db (TunnelNode db) … 5432/TCP … by to-db … ended, sent 1 B");
    let to_db = world.cluster.plugin("flows --from admin --to db.red.vpc.internal:5432").expect(0, &[&line]).output;
    let mut events = to_db.lines().filter(|line| line.contains('→'));
    assert!(events.all(|line| line.contains("5432/TCP") && line.contains("admin")), "{to_db}");
    let printed = world.cluster.plugin("flows -o json").expect(0, &[]).output;
    assert!(events_in(&printed).any(|event| event["id"] == end["id"] && event["bytes"] == end["bytes"]), "{printed}");
    world.cluster.plugin("flows --from nobody").expect(0, &["no recent flow matches"]);
    follower.wait_for_log("no policy joins them");
    assert!(follower.is_running() && !follower.log().contains("allowed"), "{}", follower.log());

    // A server that stops at once still reports its last connection, and one that cannot leaves a gap.
    let last = client.enter(|| TcpStream::connect((address, 5432)).unwrap()).local_addr().unwrap().port();
    server.process.terminate();
    assert_eq!(relay.events(json!({"phase": "end", "from": {"port": last}, "to": {"port": 5432}})).len(), 1);
    router_agent.process.kill();
    let gap = relay.event(json!({"event": "gap"}));
    assert_eq!(gap["member"]["identity"]["credential"]["name"], "edge", "only a killed member leaves a gap: {gap}");
}

pub fn they_are_off_by_default_wait_through_a_relays_loss_and_cannot_be_forged() {
    let (world, _manager, mut relay) = World::running();
    let (red, [client, db]) = (world.network("red", json!({})), ["client", "db"].map(Host::new));
    lan::tell_source(&db, 5432);
    let [agent, server] = [&client, &db].map(|host| join_directly(&red, host, &[]));
    let ([own, address], connect) = (["client", "db"].map(|name| world.addresses_of(name)[1]), |to| {
        let mut stream = client.enter(|| TcpStream::connect((to, 5432)).unwrap());
        lan::ask(&mut stream, wait::TIMEOUT).unwrap();
        let from = json!({"port": stream.local_addr().unwrap().port(), "unverified": {"name": "client.member"}});
        (stream, from)
    });
    wait_for_direct_path(&agent, &client, (address, 5432));
    wait_for_direct_path(&server, &client, (address, 5432));
    let (_lasting, from) = connect(address);
    world.cluster.plugin("flows").expect(0, &["flow logs are off: kubectl patch vpcnetwork red"]);
    assert_eq!(relay.events(json!({"event": "flow"})), [Value::Null; 0]);
    world.patch(NETWORK, "red", json!({"spec": {"flowLogs": {"enabled": true}}}));
    relay.event(json!({"phase": "start", "from": from, "policies": []}));
    let follower = Process::start("flows", &mut world.cluster.plugin_command("flows --follow"));
    follower.wait_for_log("started");

    relay.process.kill();
    wait::until_eq(0, || server.metric("vpc_agent_relay_connections"));
    let during = [(); 20].map(|()| connect(address).1);
    let relay = world.relay("relay-1", &[]);
    assert!(relay.event(json!({"event": "gap"}))["message"].to_string().contains("has not stopped cleanly"));
    follower.wait_for_log("relay relay-1 has restarted");
    for from in during {
        relay.event(json!({"phase": "end", "from": from, "bytes": {"sent": 1}, "verified": true}));
    }

    // This implementation of the protocol does not say that it reports, as an earlier release would not.
    let (mut forger, _udp) = Member::up(&red, "forger", 9);
    relay.event(json!({"event": "gap", "member": {"unverified": {"name": "forger.member"}}, "dropped": null}));
    let (IpAddr::V4(victim), forgers) = (own, world.addresses_of("forger")[1]) else { panic!() };
    let report = |destination: IpAddr| {
        json!({
            "id": 1, "phase": "end", "inbound": true, "peer": victim.to_bits() & 0xffff, "key": world.tunnel_of("client")["spec"]["publicKey"],
            "protocol": 6, "source": format!("{own}:1"), "destination": format!("{destination}:666"),
            "sent": 0, "received": 0, "ageMillis": 0, "idleMillis": 0,
        })
    };
    forger.send(json!({"type": "flows", "number": 7, "reports": [report(address), report(forgers)]}));
    assert_eq!(forger.expect("flowsWritten")["number"], 7);
    let [stamped] = &relay.events(json!({"to": {"port": 666}}))[..] else { panic!("{}", relay.process.log()) };
    assert_eq!(
        [&stamped["to"]["address"], &stamped["reporter"]["key"]],
        [&json!(forgers), &forger.request["publicKey"]]
    );
    assert_eq!(relay.metric("vpc_relay_flow_reports_discarded_total"), 1);
    let asked = run(Command::new("curl").args(["--disable", "-sk", &format!("https://{RELAY_ADDRESS}/v1/flows")]));
    assert!(asked.contains("only observers may ask this"), "{asked}");
}

pub fn a_reader_that_stalls_holds_no_traffic_up_and_a_gap_counts_what_is_lost() {
    const DENIALS: &str = r#"vpc_agent_dropped_packets_total{reason="denied"}"#;
    let (world, pipe) = (World::start(), scratch().join("output"));
    run(Command::new("mkfifo").arg(&pipe));
    let output = File::options().read(true).write(true).open(&pipe).unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec "$@" >"$0""#]).arg(&pipe).args([
        DATAPLANE,
        "relay",
        "--name=relay-1",
        "--advertise",
        RELAY_ADDRESS,
    ]);
    command.env("KUBECONFIG", world.cluster.kubeconfig_of("vpc-relay"));
    let (_manager, _relay) =
        (world.manager(&[]), Role::with_admin_address("relay-1", &mut command, GATEWAY.into()).ready());
    let (red, [client, db]) = (closed_network(&world), ["client", "db"].map(Host::new));
    allow(&world, "to-db", json!({"selector": {"matchLabels": {"app": "db"}}, "ports": [{"protocol": "TCP"}]}));
    let (agent, _server) = (red.join(&client, &["--label=app=client"]), red.join(&db, &["--label=app=db"]));
    let address = world.addresses_of("db")[1];
    let calls = world.cluster.calls().len();
    let (transfer, socket) =
        (Transfer::start(&client, &db, address), traffic::udp_socket(&client, (Ipv4Addr::UNSPECIFIED, 0)));
    // Each port is another denial. An agent keeps a third of 98,304, and some more are on their way.
    // A busy host drops some datagrams before the agent sees them, so the agent's own count is what the log must match.
    let mut ports = (1..=u16::MAX).cycle();
    for goal in (250..=40_000).step_by(250) {
        wait::until("the denials", || {
            let missing = u64::saturating_sub(goal, agent.metric(DENIALS)) as usize;
            ports.by_ref().take(missing).for_each(|port| _ = socket.send_to(b"?", (address, port)).unwrap());
            missing == 0
        });
    }
    transfer.finish();
    let refused = agent.metric(DENIALS);
    let (mut lines, mut denials, mut dropped) = (BufReader::new(output).lines(), 0, 0);
    let reader = std::thread::spawn(move || {
        while denials + dropped < refused {
            let line = lines.next().unwrap().unwrap();
            denials += u64::from(line.contains(r#""verdict":"denied""#));
            if line.contains(r#""event":"gap""#) {
                let gap: Value = serde_json::from_str(&line).unwrap();
                assert_eq!([&gap["member"]["labels"]["app"], &gap["peer"]["labels"]["app"]], ["client", "db"]);
                dropped += gap["dropped"].as_u64().unwrap();
            }
        }
        (denials, dropped)
    });
    wait::until("every denial to be written or counted", || reader.is_finished());
    let (denials, dropped) = reader.join().unwrap();
    assert!(dropped > 0 && denials + dropped <= agent.metric(DENIALS), "{denials} and {dropped} of {refused}");
    let writes =
        world.cluster.calls().split_off(calls).into_iter().filter(|call| call.is_write() && call.resource != "leases");
    let writes = Vec::from_iter(writes.map(|call| call.resource));
    assert!(writes.len() < 10, "flows must stay out of the API: {writes:?}");
}
