//! Measures how soon a new agent works, a second router takes over, and a policy change ends a connection.

use std::{
    io::Read,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{median, millis_since, setting, verdict};
use crate::harness::{
    api::{POLICY, SERVICE},
    host::Host,
    lan::{self, Lan},
    process::Process,
    wait::{self, TIMEOUT},
    world::World,
};

const ATTEMPT: Duration = Duration::from_millis(20);

pub fn run() {
    let ((world, _manager, _relay), rounds) = (World::running(), setting("BENCH_ROUNDS", 5));
    println!("\n{:<52}{:>12}{:>12}{:>10}", format!("In {rounds} rounds"), "Median, ms", "Longest", "Target");
    let report = |what: &str, samples: Vec<f64>, target: f64| {
        let longest = samples.iter().copied().fold(0.0, f64::max);
        println!("{what:<52}{:>12.0}{longest:>12.0}{target:>10}  {}", median(samples), verdict(longest <= target));
    };
    report("From a new agent's start to a service's reply", first_replies(&world, rounds), 300.0);
    report("From a router's death to a reply through another", takeovers(&world, 1, Signal::SIGKILL, rounds), 2000.0);
    report("The same when it freezes", takeovers(&world, 2, Signal::SIGSTOP, rounds), 2000.0);
    report("From deleting a policy to its connection's reset", revocations(&world, rounds), 2000.0);
}

/// Polls every millisecond, because the longer pauses of `wait::until` would distort the measurement.
fn eagerly(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < TIMEOUT);
        thread::sleep(Duration::from_millis(1));
    }
}

fn first_replies(world: &World, rounds: usize) -> Vec<f64> {
    let (network, server) = (world.network("start", json!({})), Host::new("server"));
    lan::tell_source(&server, 80);
    let _agent = network.join(&server, &["--label=app=web"]);
    let spec =
        json!({"networkRef": {"name": "start"}, "selector": {"matchLabels": {"app": "web"}}, "ports": [{"port": 80}]});
    world.create(SERVICE, "web", json!({"spec": spec}));
    let service = world.wait_for_condition(SERVICE, "web", "Ready", "True/EndpointsAvailable");
    let vip: Ipv4Addr = serde_json::from_value(service["status"]["vips"][1].clone()).unwrap();
    let round = |number| {
        let (host, started) = (Host::new(&format!("new-{number}")), Instant::now());
        let _agent = Process::start("agent", network.agent_command(&host).env("VPC_NO_DIRECT", "false"));
        eagerly(|| lan::source_seen(&host, (vip, 80), ATTEMPT).is_ok());
        millis_since(started)
    };
    (0..rounds).map(round).collect()
}

fn takeovers(world: &World, number: u8, signal: Signal, rounds: usize) -> Vec<f64> {
    let network = world.network(&format!("routed-{number}"), json!({}));
    let [first, second, client] = ["first", "second", "client"].map(|name| Host::new(&format!("{name}-{number}")));
    let (lan, hosts) = (Lan::new(number, &[&first, &second]), [&first, &second]);
    let start = |host: &Host| network.join(host, &["--route", &lan.ranges()]);
    let (mut routers, _client) = (hosts.map(start), network.join(&client, &["--accept-routes"]));
    let carrier = || {
        let source = lan::source_seen(&client, (lan.addresses(100)[1], 80), ATTEMPT).ok()?;
        [1, 2].into_iter().position(|router| lan.addresses(router)[1] == source)
    };
    let round = |_| {
        let (lost, started) = (wait::until_some("a router", carrier), Instant::now());
        routers[lost].process.signal(signal);
        eagerly(|| carrier() == Some(1 - lost));
        let millis = millis_since(started);
        routers[lost].process.kill();
        routers[lost] = start(hosts[lost]);
        millis
    };
    (0..rounds).map(round).collect()
}

fn revocations(world: &World, rounds: usize) -> Vec<f64> {
    let (network, [client, server]) =
        (world.network("closed", json!({"defaultAction": "Deny"})), ["a", "b"].map(Host::new));
    lan::tell_source(&server, 80);
    let _agents = [&client, &server].map(|host| network.join(host, &[]));
    let to = SocketAddr::new(world.addresses_of("b")[1], 80);
    let round = |_| {
        let everyone = json!([{"selector": {}}]);
        world.create(
            POLICY,
            "all",
            json!({"spec": {"networkRef": {"name": "closed"}, "from": everyone, "to": everyone}}),
        );
        let mut stream =
            wait::until_some("a connection", || client.enter(|| TcpStream::connect_timeout(&to, TIMEOUT).ok()));
        lan::ask(&mut stream, TIMEOUT).unwrap();
        let started = Instant::now();
        world.delete(POLICY, "all");
        assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
        millis_since(started)
    };
    (0..rounds).map(round).collect()
}
