//! Measures what flow logs cost in throughput, and whether they keep up with many new connections.

use std::{
    collections::HashSet,
    fs::File,
    io::{BufRead, BufReader},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use super::{load, median, setting, usage, verdict};
use crate::harness::{
    api::NETWORK,
    host::Host,
    wait,
    world::{Role, World},
};

const PORT: u16 = 5432;
const TARGET_RATE: usize = 10_000;
/// Connections start in bursts of this many, and overlap, as those of many clients would.
const BURST: usize = 50;
const EVENTS: &str = "vpc_relay_flow_events_total";

pub fn run() {
    let (world, manager, relay) = World::running();
    let (network, [client, server]) = (world.network("red", json!({})), ["client", "server"].map(Host::new));
    load::serve(&server);
    let agents = [&client, &server].map(|host| {
        Role::with_admin_address(
            &host.name,
            network.agent_command(host).env_remove("VPC_NO_DIRECT"),
            host.address.into(),
        )
        .ready()
    });
    let to = SocketAddr::new(world.addresses_of("server")[1], load::PORT);
    wait::until("the path", || {
        load::answers(&client, to) && agents.iter().all(|it| it.metric(r#"vpc_agent_paths{path="direct"}"#) == 1)
    });
    let set_logs = |enabled: bool| {
        world.patch(NETWORK, "red", json!({"spec": {"flowLogs": {"enabled": enabled}}}));
        [&manager, &relay].into_iter().for_each(|role| usage::wait_until_idle(role.process.id()));
    };

    // Two processes differ by more than the cost, so the same agents take turns with and without.
    let (pairs, time) =
        (4 * setting("BENCH_ROUNDS", 11), Duration::from_millis(setting("BENCH_MILLIS", 1500) as u64 / 3));
    let speed = |enabled| {
        set_logs(enabled);
        load::stream(&client, to, time, || {}).0
    };
    let pair = |number: usize| {
        if number.is_multiple_of(2) { speed(true) / speed(false) } else { 1.0 / (speed(false) / speed(true)) }
    };
    let cost = 100.0 * (1.0 - median((0..pairs).map(pair).collect()));
    println!(
        "\nFlow logs cost {cost:.1}% of throughput, over {pairs} pairs of runs; the target is 3: {}",
        verdict(cost < 3.0)
    );

    set_logs(true);
    // The pace is a little above the target, since the last burst takes its time too.
    let (pace, seconds) = (setting("BENCH_CONNECTIONS", TARGET_RATE + 200), 20);
    let (before, cpu, started) = (relay.metric(EVENTS), usage::cpu_time(relay.process.id()), Instant::now());
    let count = connect(&client, &server, SocketAddr::new(to.ip(), PORT), pace, seconds);
    let (elapsed, dropped) = (started.elapsed(), || relay.metric("vpc_relay_audit_events_dropped_total"));
    wait::until("the events", || relay.metric(EVENTS) - before + dropped() >= count as u64);
    usage::wait_until_idle(relay.process.id());
    let (share, rate) =
        ((usage::cpu_time(relay.process.id()) - cpu).div_duration_f64(elapsed), count as f64 / elapsed.as_secs_f64());
    let (logged, latest) = wait::until_some("every connection's event", || {
        Some(read_log(&relay)).filter(|(logged, _)| *logged as u64 + dropped() >= count as u64)
    });
    println!(
        "{count} connections at {rate:.0} a second: the log has {logged}, the latest {:.1} s after its start, and {} are dropped; the target is {TARGET_RATE}: {}",
        latest.as_secs_f64(),
        dropped(),
        verdict(rate >= TARGET_RATE as f64 && logged == count && latest <= Duration::from_secs(10))
    );
    let [of_relay, of_server] = [&relay, &agents[1]].map(|role| usage::peak_megabytes(role.process.id()));
    println!(
        "The relay takes {:.0}% of a core and {of_relay:.0} MB, and the receiver {of_server:.0} MB",
        100.0 * share
    );
}

/// Opens, accepts and resets connections at a steady pace, and returns how many. A reset leaves no port waiting.
fn connect(client: &Host, server: &Host, to: SocketAddr, pace: usize, seconds: usize) -> usize {
    let listener = server.enter(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)).unwrap());
    let open = |_| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        socket.connect(&to.into()).ok();
        socket
    };
    let (bursts, started) = (pace * seconds / BURST, Instant::now());
    client.enter(|| {
        for burst in 0..bursts {
            thread::sleep(
                Duration::from_secs_f64((burst * BURST) as f64 / pace as f64).saturating_sub(started.elapsed()),
            );
            let sockets = Vec::from_iter((0..BURST).map(open));
            let accepted = Vec::from_iter(sockets.iter().map(|_| listener.accept().unwrap()));
            drop(sockets);
            // A close would cross the reset, so the server resets too.
            accepted
                .iter()
                .for_each(|(stream, _)| socket2::SockRef::from(stream).set_linger(Some(Duration::ZERO)).unwrap());
        }
    });
    bursts * BURST
}

/// Returns how many connections the relay's output has, and the longest time from a start to its first event.
fn read_log(relay: &Role) -> (usize, Duration) {
    let (mut ids, mut latest) = (HashSet::new(), Duration::ZERO);
    let lines = BufReader::new(File::open(&relay.process.log).unwrap()).lines().map_while(Result::ok);
    for event in lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok()) {
        if event["to"]["port"] == PORT && ids.insert(event["id"].to_string()) {
            let [written, started] = ["time", "started"]
                .map(|field| chrono::DateTime::parse_from_rfc3339(event[field].as_str().unwrap()).unwrap());
            latest = latest.max((written - started).to_std().unwrap_or_default());
        }
    }
    (ids.len(), latest)
}
