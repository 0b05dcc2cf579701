//! Tests closed networks and VPCPolicies.

use std::{
    io::{ErrorKind, Read},
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream},
    time::Instant,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{
    api::{NETWORK, POLICY, SERVICE, TUNNEL, text},
    fleet::Fleet,
    host::Host,
    lan::{self, Lan},
    member::Member,
    rogue::{self, Rogue, UDP},
    traffic,
    wait::{self, TIMEOUT},
    world::{Credential, Role, World},
};

const DENIED: &str = r#"vpc_agent_dropped_packets_total{reason="denied"}"#;
const REFUSED: Result<(), ErrorKind> = Err(ErrorKind::ConnectionRefused);

fn allow(world: &World, name: &str, from: Value, to: Value) {
    let spec = json!({"networkRef": {"name": "red"}, "from": [{"selector": {"matchLabels": from}}], "to": to});
    world.create(POLICY, name, json!({"spec": spec}));
}

fn token_grant() -> Value {
    let labels = json!({"app": ["api"], "role": ["dev"], "env": ["staging", "production"]});
    json!({"allowedLabels": labels, "allowedRoutes": ["10.0.0.0/8", "fd10::/16"]})
}

fn connect(host: &Host, to: impl Into<SocketAddr>) -> Result<(), ErrorKind> {
    lan::source_seen(host, to, TIMEOUT).map(drop)
}

fn send_datagram(host: &Host, to: SocketAddr, bytes: usize) -> Result<(), ErrorKind> {
    let socket = traffic::udp_socket(host, (Ipv6Addr::UNSPECIFIED, 0));
    socket
        .connect(to)
        .and_then(|()| socket.send(&vec![0; bytes]))
        .and_then(|_| socket.recv(&mut [0; 64]))
        .map(drop)
        .map_err(|e| e.kind())
}

/// Starts a member that listens on ports 22 and 80.
fn server(credential: &Credential, name: &str, flags: &[&str]) -> (Host, Role) {
    let host = Host::new(name);
    [22, 80].into_iter().for_each(|port| lan::tell_source(&host, port));
    if name == "over-tcp" {
        host.block("udp", "6081");
    }
    let mut command = credential.agent_command(&host);
    command.env("VPC_NO_DIRECT", if ["direct", "laptop"].contains(&name) { "false" } else { "true" }).args(flags);
    let agent = Role::with_admin_address(&format!("agent-{name}"), &mut command, host.address.into()).ready();
    (host, agent)
}

fn vips(world: &World, service: &str) -> [IpAddr; 2] {
    serde_json::from_value(
        world.wait_for_condition(SERVICE, service, "Ready", "True/EndpointsAvailable")["status"]["vips"].take(),
    )
    .unwrap()
}

pub fn the_receiver_enforces_it_on_every_path_in_both_modes_and_at_routers_and_gateways() {
    let (world, _manager, relay) = World::bridging();
    let red = world.network("red", json!({"defaultAction": "Deny", "networkToken": token_grant()}));
    let web = json!([{"port": 80}, {"port": 80, "protocol": "UDP"}]);
    let targets = json!([
        {"selector": {"matchLabels": {"app": "api"}}, "ports": web}, {"service": "sql"},
        {"cidr": "10.1.0.0/24", "ports": web}, {"cidr": "fd10:1::/64", "ports": web},
    ]);
    allow(&world, "developers", json!({"role": "dev"}), targets);

    let modes: [(_, &[&str]); 4] =
        [("relayed", &[]), ("direct", &[]), ("over-tcp", &[]), ("userspace", &["--userspace", "--expose=22,80"])];
    let servers = modes.map(|(name, flags)| server(&red, name, &[flags, &["--label=app=api"]].concat()));
    let (laptop, agent) = server(&red, "laptop", &["--label=role=dev", "--accept-routes"]);
    let (router, gateway, backend) = (Host::new("router"), Host::new("gateway"), Host::new("backend"));
    let lan = Lan::new(1, &[&router]);
    let _router = red.join(&router, &["--route", &lan.ranges()]);
    lan::tell_source(&backend, 80);
    world.stand_in_service("red", &backend);
    ["sql", "secret"]
        .into_iter()
        .for_each(|name| world.service_ref(name, "red", json!({"namespace": "default", "name": "db", "port": "sql"})));
    let _gateway = world.gateway(&gateway);
    let (sql, secret) = (vips(&world, "sql"), vips(&world, "secret"));

    let mut places: Vec<_> =
        servers.iter().map(|(host, _)| (host.name.as_str(), world.addresses_of(&host.name))).collect();
    places.push(("router", lan.addresses(100).into()));
    agent.process.wait_for_log("fd10:1::/64 is reached through the network");
    for (name, address) in
        places.iter().flat_map(|(name, addresses)| addresses.iter().map(move |address| (name, *address)))
    {
        wait::until_eq(Ok(()), || connect(&laptop, (address, 80)));
        assert_eq!(connect(&laptop, (address, 22)), REFUSED, "{name} {address}");
        let bytes = if *name == "userspace" { 100 } else { 4000 };
        assert_eq!(
            [80, 22].map(|port| send_datagram(&laptop, (address, port).into(), bytes)),
            [Ok(()), REFUSED],
            "{name} {address}"
        );
    }
    for (sql, secret) in sql.into_iter().zip(secret) {
        wait::until_eq(Ok(()), || connect(&laptop, (sql, 5432)));
        assert_eq!(connect(&laptop, (secret, 5432)), REFUSED);
    }
    assert_eq!(connect(&laptop, (world.addresses_of("router")[1], 22)), REFUSED, "a cidr does not cover its router");
    assert_eq!(connect(&servers[0].0, (world.addresses_of("laptop")[1], 80)), REFUSED, "a policy works one way");
    assert_eq!(connect(&servers[0].0, (places[1].1[1], 80)), REFUSED);
    relay.process.wait_for_log(r#"from="relayed.member" to="direct.member""#);
    agent.process.wait_for_log(r#"from="laptop" to="over-tcp.member""#);
    for ((_, agent), path) in servers.iter().zip(["relayed", "direct", "websocket"]) {
        agent.wait_for_metric(&format!(r#"vpc_agent_paths{{path="{path}"}}"#), 1);
    }

    let rogue = Rogue::join(&world, &red, "role", "dev");
    let gateway_port = |name| world.get(SERVICE, name)["status"]["ports"][0]["targetPort"].as_u64().unwrap() as u16;
    let ports = |name: &str| if name == "gateway" { ["sql", "secret"].map(gateway_port) } else { [80, 22] };
    places.push(("gateway", world.addresses_of("gateway")));
    for (name, addresses) in &places {
        let mut session = rogue.session(&world, name).established();
        if *name == "direct" {
            session.go_direct(&servers[1].0);
        }
        for address in addresses {
            assert_eq!(
                ports(name).map(|port| session.send_syn(&rogue.syn((*address, port).into()))),
                ["accepted", "refused"],
                "{name} {address}"
            );
        }
    }
    for (host, agent) in &servers {
        assert!(agent.metric(DENIED) >= 2, "{}", host.name);
        agent.process.wait_for_log(&format!(r#"from="rogue.member" to="{}""#, host.name));
    }
    headers_and_fragments_hide_nothing(&world, &rogue, &servers[0]);
}

fn headers_and_fragments_hide_nothing(world: &World, rogue: &Rogue, (host, agent): &(Host, Role)) {
    let (mut session, addresses) = (rogue.session(world, &host.name).established(), world.addresses_of(&host.name));
    for kind in [0, 60] {
        let send_syn = |port| session.send_syn(&rogue::behind_extension(rogue.syn((addresses[0], port).into()), kind));
        assert_eq!([80, 22].map(send_syn), ["accepted", "refused"]);
    }
    allow(
        world,
        "logs",
        json!({"role": "dev"}),
        json!([{"selector": {}, "ports": [{"port": 514, "protocol": "UDP"}]}]),
    );
    let [open, closed] = [514, 515].map(|port| traffic::udp_socket(host, (Ipv6Addr::UNSPECIFIED, port)));
    [&open, &closed].into_iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    for address in &addresses {
        let datagram =
            |port: u16| rogue.packet(*address, UDP, &[&[9, 9][..], &port.to_be_bytes(), &[0, 40], &[0; 34]].concat());
        while open.recv(&mut [0; 64]).is_ok() {}
        wait::until("fragments to arrive whole", || {
            [515, 514]
                .into_iter()
                .flat_map(|port| rogue::fragments(&datagram(port), 16))
                .for_each(|part| session.send(&part));
            open.recv_from(&mut [0; 64])
                .is_ok_and(|(length, from)| (length, from.ip().to_canonical().is_ipv4()) == (32, address.is_ipv4()))
        });
    }
    assert!(closed.recv(&mut [0; 64]).is_err());

    let (lines, denied) = (agent.process.lines_with("denied").len(), agent.metric(DENIED));
    let started = Instant::now();
    wait::until("a flood to be counted", || {
        (0..50).for_each(|_| session.send(&rogue.syn((addresses[1], 22).into())));
        agent.metric(DENIED) > denied + 500
    });
    assert!(agent.process.lines_with("denied").len() - lines <= 21 + started.elapsed().as_secs() as usize);
}

pub fn a_change_ends_the_flows_that_it_no_longer_allows_with_no_manager_and_across_relays() {
    let world = World::start();
    let (manager, mut fleet) = (world.manager(&[]), Fleet::start(&world, 2));
    let red = world.network("red", json!({"networkToken": token_grant()}));
    let (api_host, api_agent) = server(&red, "api", &["--label=app=api", "--relay=192.0.2.1:6082"]);
    let (laptop, agent) = server(&red, "laptop", &["--label=role=dev"]);
    let (phone, phone_agent) = server(&red, "phone", &["--label=role=dev", "--userspace"]);
    let mut agents = [api_agent, agent, phone_agent];
    fleet.settle(&agents);
    let api = world.addresses_of("api");
    let open = |port| {
        let mut stream = laptop.enter(|| TcpStream::connect_timeout(&(api[1], port).into(), TIMEOUT).unwrap());
        lan::ask(&mut stream, TIMEOUT).unwrap();
        stream
    };
    let is_reset =
        |mut idle: TcpStream| idle.read(&mut [0]).map_err(|error| error.kind()) == Err(ErrorKind::ConnectionReset);
    let through_proxy = |port| lan::through_proxy(&phone, (api[1], port)).is_some();
    let (mut kept, ended) = (open(80), open(22));
    let (mut old, _) = Member::up(&red, "old", 1);

    manager.process.signal(Signal::SIGSTOP);
    allow(
        &world,
        "web",
        json!({"role": "dev"}),
        json!([{"selector": {"matchLabels": {"app": "api"}}, "ports": [{"port": 79, "endPort": 81}]}]),
    );
    world.patch(NETWORK, "red", json!({"spec": {"defaultAction": "Deny"}}));
    assert!(is_reset(ended));
    assert!(text(&old.expect("refused")["message"]).contains("needs the capability policy"));
    lan::ask(&mut kept, TIMEOUT).unwrap();
    assert_eq!([80, 22].map(through_proxy), [true, false]);
    manager.process.signal(Signal::SIGCONT);
    wait::until_eq(json!(["peer-removal", "policy"]), || {
        world.get(NETWORK, "red")["status"]["requiredCapabilities"].take()
    });

    for number in [1, 2] {
        fleet.kill(number);
        lan::ask(&mut kept, TIMEOUT).unwrap();
        fleet.start_again(number);
        fleet.settle(&agents);
    }
    agents[0].process.kill();
    agents[0] = red.start_agent(&api_host, &["--label=app=api"]).ready();
    lan::ask(&mut kept, TIMEOUT).unwrap();
    fleet.settle(&agents);

    allow(&world, "ssh", json!({"on-call": "yes"}), json!([{"selector": {}, "ports": [{"port": 22}]}]));
    let label = |value: Value| {
        let tunnels = wait::until_some("two Tunnels", || {
            Some(world.names(TUNNEL, "tunnel.apoxy.dev/name=laptop")).filter(|names| names.len() == 2)
        });
        tunnels.iter().for_each(|name| world.patch(TUNNEL, name, json!({"metadata": {"labels": {"on-call": value}}})));
    };
    label(json!("yes"));
    wait::until_eq(Ok(()), || connect(&laptop, (api[0], 22)));
    let by_label = open(22);
    label(Value::Null);
    assert!(is_reset(by_label));

    world.delete(POLICY, "web");
    assert!(is_reset(kept));
    wait::until_eq(0, || agents[1].metric("vpc_agent_peers"));
    world.patch(NETWORK, "red", json!({"spec": {"defaultAction": "Allow"}}));
    wait::until_eq(Ok(()), || connect(&laptop, (api[1], 22)));
    wait::until_eq(json!(["peer-removal"]), || world.get(NETWORK, "red")["status"]["requiredCapabilities"].take());
}

pub fn a_member_learns_only_of_those_that_a_policy_joins_it_to_and_conditions_say_what_is_amiss() {
    let (world, _manager, relay) = World::running();
    allow(&world, "staging", json!({"role": "dev"}), json!([{"service": "staging", "ports": [{"port": 8000}]}]));
    let expect = |kind, expected| _ = world.wait_for_condition(POLICY, "staging", kind, expected);
    expect("Ready", "False/NetworkNotFound");
    let red = world.network("red", json!({}));
    expect("Ready", "False/NetworkOpen");
    expect("ResolvedRefs", "False/ServiceNotFound");
    expect("LabelsTrusted", "False/TokenHoldersChooseLabels");
    world.patch(NETWORK, "red", json!({"spec": {"defaultAction": "Deny", "networkToken": token_grant()}}));
    for name in ["staging", "production"] {
        let ports = json!([{"port": 8000, "targetPort": 80}, {"port": 22}]);
        world.create(SERVICE, name, json!({"spec": {"networkRef": {"name": "red"}, "selector": {"matchLabels": {"env": name}}, "ports": ports}}));
    }
    expect("Ready", "True/Enforced");
    expect("ResolvedRefs", "True/Resolved");
    expect("Matched", "False/MatchesNobody");

    let servers = ["staging", "production"]
        .map(|name| server(&red, &format!("{name}-1"), &[&format!("--label=env={name}"), "--route=10.9.0.0/16"]));
    let laptop = Host::new("laptop");
    let _agent = red.join(&laptop, &["--label=role=dev"]);
    expect("Matched", "True/MembersMatch");
    let (staging, _) = (vips(&world, "staging"), vips(&world, "production"));
    wait::until_eq(Ok(()), || connect(&laptop, (staging[1], 8000)));
    assert_eq!(connect(&laptop, (staging[1], 22)), REFUSED);
    let knows = |host, name: &str| traffic::resolve(host, &format!("{name}.red.vpc.internal")).is_ok();
    let names = ["staging", "staging-1.member", "laptop.member", "production", "production-1.member"];
    assert_eq!(names.map(|name| knows(&laptop, name)), [true, true, true, false, false]);
    assert_eq!(servers.each_ref().map(|(host, _)| knows(host, "laptop.member")), [true, false]);

    let mut spy = Member::connect(&red, "spy", 1);
    json_patch::merge(
        &mut spy.request,
        &json!({"labels": {"role": "dev"}, "capabilities": ["peer-removal", "policy"], "usesRouters": true}),
    );
    spy.join().unwrap();
    let [known, hidden] = ["staging-1", "production-1"].map(|name| world.addresses_of(name));
    let mut heard = String::new();
    let mut hear_until = |spy: &mut Member, kind: &str| {
        std::iter::repeat_with(|| spy.next())
            .inspect(|message| heard += &message.to_string())
            .find(|message| message["type"] == kind)
            .unwrap()
    };
    hear_until(&mut spy, "synced");
    spy.send(json!({"type": "lookup", "index": rogue::index_of(hidden[1])}));
    assert_eq!(hear_until(&mut spy, "peerGone")["denied"], true);
    world.delete(SERVICE, "production");
    world.delete(SERVICE, "staging");
    hear_until(&mut spy, "serviceGone");
    assert!(heard.contains(&format!("\"{}\"", known[1])), "{heard}");
    for secret in ["production", &format!("\"{}\"", hidden[1]), "10.9.0.0"] {
        assert!(!heard.contains(secret), "{secret} in {heard}");
    }

    // A member that no policy allows gets no answer to a handshake, even if it knows the server's key.
    let rogue = Rogue::join(&world, &red, "role", "dev");
    rogue.session(&world, "production-1").initiate();
    relay.process.wait_for_log(r#"from="production-1.member" to="rogue.member""#);
    assert_eq!(servers[1].1.metric("vpc_agent_peers"), 0);

    expect("LabelsTrusted", "True/LabelsGranted");
    for (target, why) in [
        (json!({"service": "a", "cidr": "10.0.0.0/8"}), "exactly one of"),
        (json!({"cidr": "10.0.0.1/8"}), "no host bits"),
        (json!({"selector": {}, "ports": [{"port": 90, "endPort": 80}]}), "endPort"),
        (json!({"selector": {}, "ports": []}), "at least 1"),
    ] {
        let spec = json!({"networkRef": {"name": "red"}, "from": [{"selector": {}}], "to": [target]});
        let refusal = world.try_create(POLICY, "bad", json!({"spec": spec})).unwrap_err().to_string();
        assert!(refusal.contains(why), "{refusal}");
    }
}
