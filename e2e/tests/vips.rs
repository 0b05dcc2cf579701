//! Tests services with ports: virtual IPs, readiness and draining.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{
    api::{CLAIM, SERVICE, SLICE, items, text},
    host::Host,
    process::{run, try_run},
    sandbox::tool,
    strays, traffic, wait,
    world::{Credential, Role, World},
};

const URL: &str = "http://web.red.vpc.internal:8000/";

/// Creates a service that maps TCP port 8000 to 80, and UDP port 7000 to 7.
fn create_service(world: &World) -> [IpAddr; 2] {
    let ports =
        json!([{"port": 8000, "targetPort": 80}, {"name": "echo", "port": 7000, "targetPort": 7, "protocol": "UDP"}]);
    let spec = json!({"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}}, "ports": ports});
    world.create(SERVICE, "web", json!({"spec": spec}));
    vips(world)
}

fn vips(world: &World) -> [IpAddr; 2] {
    wait::until_some("the VIPs", || serde_json::from_value(world.get(SERVICE, "web")["status"]["vips"].take()).ok())
}

fn backend(red: &Credential, name: &str, flags: &[&str]) -> (Host, Role) {
    let host = Host::new(name);
    traffic::serve_pages(&host);
    let (socket, name) = (traffic::udp_socket(&host, (Ipv6Addr::UNSPECIFIED, 7)), name.to_owned());
    thread::spawn(move || {
        loop {
            socket.recv_from(&mut [0; 64]).and_then(|(_, client)| socket.send_to(name.as_bytes(), client)).ok();
        }
    });
    let agent = red.join(&host, &[&["--label=app=web"], flags].concat());
    (host, agent)
}

/// Returns the servers that answer 40 requests, each sent on a new connection.
fn servers(host: &Host, flags: &[&str]) -> Result<Vec<String>, String> {
    let mut curl = host.command("curl");
    curl.args(["--disable", "-fsS", "--fail-early", "-m", "10", "-H", "Connection: close"])
        .args(flags)
        .arg(format!("{URL}[1-40]"));
    let pages = try_run(&mut curl)?;
    Ok(pages.lines().map(|page| page.replace("hello from ", "")).collect::<BTreeSet<_>>().into_iter().collect())
}

fn named(names: &[&str]) -> Result<Vec<String>, String> {
    Ok(names.iter().map(|name| (*name).to_owned()).collect())
}

pub fn they_last_and_balance_by_affinity_zone_and_node_in_both_modes() {
    let world = World::start();
    let (_manager, _relay) = (world.manager(&["--claim-quarantine=3s"]), world.relay("relay-1", &[]));
    let red = world.network("red", json!({}));
    let [ipv6, ipv4] = create_service(&world);
    let (client, laptop) = (Host::new("client"), Host::new("laptop"));
    let place = ["--zone=east", "--node-name=n2"];
    let mut agent = red.join(&client, &place);
    let _userspace = red.start_agent(&laptop, &[&place[..], &["--userspace"]].concat()).ready();
    assert_eq!(traffic::resolve(&client, "web.red.vpc.internal"), Ok(vec![ipv4]));
    let refusal =
        |port| client.enter(|| TcpStream::connect_timeout(&(ipv4, port).into(), wait::TIMEOUT).unwrap_err().kind());
    assert_eq!(
        [8000, 8001].map(refusal),
        [std::io::ErrorKind::ConnectionRefused; 2],
        "with no member, or no such port"
    );

    let backends = [("a", "east", "n1"), ("b", "east", "n2"), ("c", "west", "n3")]
        .map(|(name, zone, node)| backend(&red, name, &["--zone", zone, "--node-name", node]));
    let ways: [(&Host, &[&str]); 3] =
        [(&client, &["-4"]), (&client, &["-6"]), (&laptop, &["-x", "socks5h://127.0.0.1:1080"])];
    let expect =
        |names: &[&str]| ways.iter().for_each(|(host, flags)| wait::until_eq(named(names), || servers(host, flags)));
    expect(&["a", "b", "c"]);
    wait::until_eq(named(&["a", "b", "c"]), || servers(&backends[0].0, &[]));
    let fetch = || assert!(client.fetch(URL).unwrap().starts_with("hello"));
    strays::disturb(&[&client, &backends[0].0, &backends[1].0, &backends[2].0], &[80, 8000], [fetch]);
    let set = |spec: Value| world.patch(SERVICE, "web", json!({"spec": spec}));
    set(json!({"trafficDistribution": "PreferSameZone"}));
    expect(&["a", "b"]);
    set(json!({"trafficDistribution": "PreferSameNode"}));
    expect(&["b"]);
    set(json!({"trafficDistribution": null}));
    expect(&["a", "b", "c"]);
    set(json!({"sessionAffinity": "ClientIP"}));
    ways.iter().for_each(|(host, flags)| wait::until_eq(Ok(1), || servers(host, flags).map(|names| names.len())));

    let tables = || run(client.command(tool("nft")).args(["list", "tables"]));
    client.nft("flush ruleset");
    wait::until_eq("table ip vpc0-host\ntable ip6 vpc0-host\ntable ip vpc0\ntable ip6 vpc0\n", tables);
    agent.process.terminate();
    assert_eq!(tables(), "");

    let claim = || world.list(CLAIM, "").into_iter().find(|claim| claim["spec"]["holder"]["kind"] == "VPCService");
    world.restore(SERVICE);
    assert_eq!(vips(&world), [ipv6, ipv4]);
    world.delete(CLAIM, &text(&claim().unwrap()["metadata"]["name"]));
    wait::until_some("the claim to return", claim);
    set(json!({"ports": null}));
    let without = world.wait_for_condition(SERVICE, "web", "FieldsIgnored", "True/NoPorts");
    assert!(without["status"]["vips"].is_null());
    wait::until_eq(Ok(3), || traffic::resolve(&backends[0].0, "web.red.vpc.internal").map(|members| members.len()));
    wait::until("the VIPs to be freed", || claim().is_none());
}

pub fn a_member_is_ready_by_its_health_check_and_a_udp_flow_leaves_one_that_goes() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let [_, vip] = create_service(&world);
    let (client, laptop) = (Host::new("client"), Host::new("laptop"));
    let _clients = [
        red.join(&client, &[]),
        red.start_agent(&laptop, &["--userspace", "--forward=7000=web.red.vpc.internal:7000/udp"]).ready(),
    ];
    let (checked, checked_agent) =
        backend(&red, "checked", &["--health-check=tcp://127.0.0.1:81", "--health-check-interval=50ms"]);
    checked_agent.process.wait_for_log("not ready: the health check at 127.0.0.1:81 fails");
    assert_eq!(world.tunnel_of("checked")["status"]["ready"], false);
    let conditions =
        || world.list(SLICE, "vpc.apoxy.dev/service=web").pop().map(|mut s| s["endpoints"][0]["conditions"].take());
    wait::until_eq(Some(json!({"ready": false, "serving": false, "terminating": false})), conditions);
    assert!(client.fetch(URL).is_err() && items(&world.get(SERVICE, "web")["status"]["endpoints"]).is_empty());

    let health = checked.enter(|| TcpListener::bind("127.0.0.1:81").unwrap());
    let flows =
        [(&client, SocketAddr::new(vip, 7000)), (&laptop, "127.0.0.1:7000".parse().unwrap())].map(|(host, to)| {
            let socket = traffic::udp_socket(host, ([0, 0, 0, 0], 0));
            socket.connect(to).unwrap();
            socket.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
            socket
        });
    let expect = |name: &str| {
        for flow in &flows {
            let mut reply = [0; 64];
            wait::until(name, || {
                flow.send(b"?").and_then(|_| flow.recv(&mut reply)).is_ok_and(|n| reply[..n] == *name.as_bytes())
            });
        }
    };
    expect("checked");
    let (_spare, mut spare_agent) = backend(&red, "spare", &["--health-check=http://127.0.0.1/"]);
    wait::until_eq(named(&["checked", "spare"]), || servers(&client, &[]));
    drop(health);
    expect("spare");
    let _health = checked.enter(|| TcpListener::bind("127.0.0.1:81").unwrap());
    spare_agent.process.kill();
    expect("checked");
}

pub fn a_rolling_restart_under_load_fails_no_request_and_open_connections_finish() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    create_service(&world);
    let (client, laptop) = (Host::new("client"), Host::new("laptop"));
    let _clients = [red.join(&client, &[]), red.start_agent(&laptop, &["--userspace"]).ready()];
    let flags: [&[&str]; 3] = [&[], &[], &["--userspace", "--expose=80"]];
    let mut backends: Vec<_> = ["a", "b", "c"]
        .into_iter()
        .zip(flags)
        .map(|(name, flags)| {
            let (host, flags) = (Host::new(name), [&["--label=app=web"], flags].concat());
            traffic::serve_pages(&host);
            (red.start_agent(&host, &flags).ready(), host, flags)
        })
        .collect();
    let ways: [(&Host, &[&str]); 2] = [(&client, &[]), (&laptop, &["-x", "socks5h://127.0.0.1:1080"])];
    let all_serve =
        || ways.iter().for_each(|(host, flags)| wait::until_eq(named(&["a", "b", "c"]), || servers(host, flags)));
    all_serve();

    let (stop, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        for (host, flags) in ways {
            let (stop, rounds) = (&stop, &rounds);
            scope.spawn(move || {
                while !stop.load(Ordering::Relaxed) {
                    servers(host, flags).unwrap();
                    rounds.fetch_add(1, Ordering::Relaxed);
                }
            });
        }
        for (agent, host, flags) in &mut backends {
            agent.process.terminate();
            *agent = red.start_agent(host, flags).ready();
            all_serve();
        }
        stop.store(true, Ordering::Relaxed);
    });
    assert!(rounds.into_inner() >= 3);

    for (agent, host, _) in &mut backends[1..] {
        let address = world.addresses_of(&host.name)[1];
        let mut slow = client.enter(|| TcpStream::connect((address, 80)).unwrap());
        slow.write_all(b"GET / HTTP/1.0\r\n").unwrap();
        agent.process.signal(Signal::SIGTERM);
        agent.process.wait_for_log("for 1 connections to end");
        assert_eq!(world.tunnel_of(&host.name)["status"]["terminating"], true);
        let mut page = String::new();
        slow.write_all(b"\r\n").and_then(|()| slow.read_to_string(&mut page)).unwrap();
        assert!(page.ends_with(&format!("hello from {}\n", host.name)));
        drop(slow);
        assert!(agent.process.exit_status().success());
    }

    // The last backend keeps serving while it terminates, until the drain timeout.
    let (agent, host, flags) = &mut backends[0];
    agent.process.terminate();
    *agent = red.start_agent(host, &[&flags[..], &["--drain-timeout=8s"]].concat()).ready();
    let held = host.enter(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, 22)).unwrap());
    let address = world.addresses_of("a")[0];
    let _ends = (client.enter(|| TcpStream::connect((address, 22)).unwrap()), held.accept().unwrap());
    wait::until_eq(named(&["a"]), || servers(&client, &[]));
    agent.process.signal(Signal::SIGTERM);
    agent.process.wait_for_log("for 1 connections to end");
    assert_eq!(client.fetch(URL).unwrap(), "hello from a\n");
    agent.process.wait_for_log("--drain-timeout is over, with 1 connections still open");
}
