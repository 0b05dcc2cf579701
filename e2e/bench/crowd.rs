//! Measures one relay with thousands of real agents in userspace mode.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{setting, usage, verdict};
use crate::harness::{
    api::{TUNNEL, items, text},
    host::Host,
    process::Process,
    sandbox::scratch,
    traffic, wait,
    world::{Role, World},
};

const AGENTS_PER_HOST: usize = 100;
const PEERS: usize = 1000;
const AFTER_PAUSE: Duration = Duration::from_secs(20);

/// Returns each member's IPv4 address by member name, ignoring the Tunnels named in `old`.
fn addresses(world: &World, old: &[String]) -> BTreeMap<String, Ipv4Addr> {
    let tunnels = world
        .list(TUNNEL, "")
        .into_iter()
        .filter(|tunnel| old.binary_search(&text(&tunnel["metadata"]["name"])).is_err());
    let entry = |tunnel: serde_json::Value| {
        let address = text(items(&tunnel["status"]["addresses"]).get(1)?);
        Some((text(&tunnel["spec"]["identity"]["name"]), address.trim_end_matches("/32").parse().ok()?))
    };
    tunnels.filter_map(entry).collect()
}

pub fn run() {
    let ((world, _manager, mut relay), count) = (World::running(), setting("BENCH_AGENTS", 2000));
    let network = world.network("crowd", json!({}));
    let (mut hosts, mut agents) = (Vec::new(), Vec::new());
    for number in 0..count {
        if number % AGENTS_PER_HOST == 0 {
            relay.wait_for_metric("vpc_relay_members", number as u64);
            hosts.push(Host::new(&format!("host-{number}")));
        }
        let mut command = network.agent_command(&hosts[number / AGENTS_PER_HOST]);
        command.args(["--userspace", &format!("--socks-addr=127.0.0.1:{}", 2000 + number % AGENTS_PER_HOST)]);
        command.arg(format!("--name=m{number}")).arg("--state-dir").arg(scratch().join(format!("m{number}")));
        agents.push(Process::start("agent", &mut command));
    }
    let all = |old: &[String]| {
        wait::until_some("every agent's Tunnel", || {
            thread::sleep(Duration::from_secs(2));
            Some(addresses(&world, old)).filter(|addresses| addresses.len() == count)
        })
    };
    let (before, old) = (all(&[]), world.names(TUNNEL, ""));
    let joins = |agent: &Process| agent.lines_with("joined network").len();
    let joined: Vec<_> = agents.iter().map(joins).collect();

    relay.process.kill();
    let started = Instant::now();
    relay = world.relay("relay-1", &[]);
    for (agent, joined) in agents.iter().zip(joined) {
        wait::until("an agent to be back", || joins(agent) > joined);
    }
    let seconds = started.elapsed().as_secs_f64();
    let kept = all(&old).iter().filter(|(name, address)| before.get(*name) == Some(address)).count();
    let (recorded, memory) = (started.elapsed().as_secs_f64(), usage::peak_megabytes(relay.process.id()));
    println!("\nA relay with {count} agents is killed and started again");
    println!(
        "All are back after {seconds:.1} s, {kept} with their addresses; the target is 30: {}",
        verdict(seconds <= 30.0 && kept == count)
    );
    println!("Their new Tunnels are written after {recorded:.0} s");
    println!("The relay's peak memory: {memory:.0} MB; the target is 200: {}", verdict(memory <= 200.0));

    let hub = Host::new("hub");
    let (agent, socket) = (network.join(&hub, &[]), traffic::udp_socket(&hub, (Ipv4Addr::UNSPECIFIED, 0)));
    // Each peer replies with "port unreachable", which shows that it has a session.
    let (peers, received) = (before.values().take(PEERS), r#"vpc_agent_packets_total{direction="received"}"#);
    for (number, address) in (1..).zip(peers.clone()) {
        socket.send_to(b"?", SocketAddr::from((*address, 9))).ok();
        if number % 50 == 0 {
            agent.wait_for_metric(received, number - 25);
        }
    }
    agent.wait_for_metric("vpc_agent_peers", peers.len() as u64);
    let memory = usage::peak_megabytes(agent.process.id());
    println!(
        "An agent's peak memory with {} peers: {memory:.1} MB; the target is 40: {}",
        peers.len(),
        verdict(memory <= 40.0)
    );
    pause(&relay, count + 1);
}

/// Stops the relay for a moment, as an overloaded machine does, and checks that the agents do not make that worse.
fn pause(relay: &Role, members: usize) {
    let (admitted, datagrams) = (r#"vpc_relay_joins_total{result="Admitted"}"#, "vpc_relay_received_packets_total");
    let (time, joins, received) =
        (setting("BENCH_PAUSE_MILLIS", 2000), relay.metric(admitted), relay.metric(datagrams));
    relay.process.signal(Signal::SIGSTOP);
    thread::sleep(Duration::from_millis(time as u64));
    relay.process.signal(Signal::SIGCONT);
    thread::sleep(AFTER_PAUSE);
    relay.wait_for_metric("vpc_relay_members", members as u64);
    let (rejoined, each) = (relay.metric(admitted) - joins, (relay.metric(datagrams) - received) / members as u64);
    println!(
        "The relay pauses for {time} ms. Within {AFTER_PAUSE:?} it gets {each} datagrams from each agent, and {rejoined} join again; the target is none: {}",
        verdict(rejoined == 0)
    );
}
