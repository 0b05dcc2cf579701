//! Measures throughput, round-trip time and small-packet rate between two hosts, through each kind of tunnel.

mod load;
mod peers;

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use serde_json::json;

use self::load::Figures;
use super::{median, setting, usage, verdict};
use crate::harness::{
    api::{NETWORK, POLICY},
    host::Host,
    wait,
    world::{Credential, Role, World},
};

const POLICIES: usize = 1000;

/// A network path under test. The client sends to `to`, where `load::serve` listens.
struct NetworkPath {
    name: &'static str,
    client: Host,
    to: SocketAddr,
    agents: Vec<Role>,
    _server: Host,
}

fn hosts(name: &str) -> [Host; 2] {
    let pair = ["client", "server"].map(|side| Host::new(&format!("{name}-{side}")));
    load::serve(&pair[1]);
    pair
}

fn ours(world: &World, network: &Credential, name: &'static str, is_direct: bool, flags: [&[&str]; 2]) -> NetworkPath {
    let [client, server] = hosts(name);
    let start = |host: &Host, flags: &[&str]| {
        let mut command = network.agent_command(host);
        command.env("VPC_NO_DIRECT", (!is_direct).to_string()).args(flags);
        Role::with_admin_address(&host.name, &mut command, host.address.into()).ready()
    };
    let receiver = start(&server, flags[1]);
    let mut to = SocketAddr::new(world.addresses_of(&server.name)[1], load::PORT);
    let forwards = format!("--forward={0}={to},{0}={to}/udp", load::PORT);
    let is_userspace = flags[0].contains(&"--userspace");
    let sender = start(&client, &[flags[0], is_userspace.then_some(forwards.as_str()).as_slice()].concat());
    if is_userspace {
        to.set_ip([127, 0, 0, 1].into());
    }
    let path = format!(r#"vpc_agent_paths{{path="{}"}}"#, if is_direct { "direct" } else { "relayed" });
    wait::until("the path", || {
        load::answers(&client, to) && [&sender, &receiver].iter().all(|agent| agent.metric(&path) == 1)
    });
    NetworkPath { name, client, to, agents: vec![sender, receiver], _server: server }
}

/// Creates policies with distinct selectors and ports. All match both members, which is the agents' worst case.
fn write_policies(world: &World) {
    let policy = |number: usize| {
        let selector = |app: &str| json!({"matchLabels": {"app": app}, "matchExpressions": [{"key": format!("not-{number}"), "operator": "DoesNotExist"}]});
        let port = if number == 0 { load::PORT.into() } else { 2 * number };
        let to = json!({"selector": selector("server"), "ports": [{"port": port}, {"port": port, "protocol": "UDP"}]});
        (
            format!("policy-{number}"),
            json!({"spec": {"networkRef": {"name": "closed"}, "from": [{"selector": selector("client")}], "to": [to]}}),
        )
    };
    world.create_all(POLICY, (0..POLICIES).map(policy));
    let token = json!({"allowedLabels": {"app": ["client", "server"]}});
    world.create(NETWORK, "closed", json!({"spec": {"defaultAction": "Deny", "networkToken": token}}));
}

pub fn run() {
    let (world, manager, _relay) = World::running();
    let (rounds, time) = (setting("BENCH_ROUNDS", 5), Duration::from_millis(setting("BENCH_MILLIS", 1500) as u64));
    write_policies(&world);
    let (open, closed) = (world.network("open", json!({})), world.credential("closed"));
    let (mut others, expose) = (Vec::new(), format!("--expose={}", load::PORT));
    let mut through = |name, start: fn([&Host; 2]) -> (std::net::IpAddr, Vec<_>)| {
        let [client, server] = hosts(name);
        let (address, processes) = start([&client, &server]);
        others.extend(processes);
        wait::until(name, || load::answers(&client, (address, load::PORT).into()));
        NetworkPath { name, client, to: (address, load::PORT).into(), agents: Vec::new(), _server: server }
    };
    let ways = [
        through("veth", |[_, server]| (server.address.into(), Vec::new())),
        through("gotatun", peers::gotatun),
        through("nebula", peers::nebula),
        ours(&world, &open, "direct", true, [&[], &[]]),
        ours(&world, &closed, "policies", true, [&["--label=app=client"], &["--label=app=server"]]),
        ours(&world, &open, "relayed", false, [&[], &[]]),
        ours(&world, &open, "userspace", true, [&["--userspace"], &["--userspace", &expose]]),
    ];
    wait::until("the policies' conditions", || {
        manager.metric(r#"vpc_objects{kind="VPCPolicy",state="ready"}"#) == POLICIES as u64
    });
    usage::wait_until_idle(manager.process.id());

    let only = std::env::var("BENCH_WAYS").unwrap_or_default();
    let mut samples = BTreeMap::<_, Vec<Figures>>::new();
    for way in (0..rounds).flat_map(|_| &ways).filter(|way| only.is_empty() || only.contains(way.name)) {
        samples.entry(way.name).or_default().push(load::measure(&way.client, way.to, time));
    }
    let of = |name: &str, figure: fn(&Figures) -> f64| {
        samples.get(name).map_or(f64::NAN, |all| median(all.iter().map(figure).collect()))
    };
    println!("\nThe median of {rounds} rounds, beside {}", peers::versions());
    println!("{:<12}{:>10}{:>18}{:>22}{:>18}", "", "Gbit/s", "Round trip, us", "Under load, us", "64 B, 1000/s");
    for NetworkPath { name, .. } in &ways {
        let [speed, idle, loaded, small] = FIGURES.map(|figure| of(name, figure));
        println!("{name:<12}{speed:>10.2}{idle:>18.0}{loaded:>22.0}{small:>18.0}");
    }
    let [speed, idle, loaded, small] = FIGURES;
    let ratio = |name, figure| of(name, figure) / of("gotatun", figure);
    for (what, ratio, least) in [
        ("Direct throughput", ratio("direct", speed), 5.0),
        ("Relayed throughput", ratio("relayed", speed), 4.0),
        ("Userspace throughput", ratio("userspace", speed), 1.0),
        ("Idle round trips", 1.0 / ratio("direct", idle), 1.0),
        ("Round trips under load", 1.0 / ratio("direct", loaded), 1.0),
        ("Small packets", ratio("direct", small), 1.0),
    ] {
        println!("{what}: {ratio:.2} times as fast as gotatun; the target is {least}: {}", verdict(ratio >= least));
    }
    let memory = ways[3].agents.iter().map(|agent| usage::peak_megabytes(agent.process.id())).fold(0.0, f64::max);
    println!("An agent's peak memory: {memory:.1} MB; the target is 20: {}", verdict(memory <= 20.0));
    policy_cost(&ways[3], &ways[4], 4 * rounds, time / 3);
}

const FIGURES: [fn(&Figures) -> f64; 4] = [|f| f.gigabits, |f| f.idle_micros, |f| f.loaded_micros, |f| f.kilopackets];

/// Measures the throughput cost of policies over many short pairs of runs, because noise between runs exceeds it.
fn policy_cost(open: &NetworkPath, closed: &NetworkPath, pairs: usize, time: Duration) {
    let speed = |way: &NetworkPath| load::stream(&way.client, way.to, time, || {}).0;
    let pair = |number: usize| {
        if number.is_multiple_of(2) { speed(closed) / speed(open) } else { 1.0 / (speed(open) / speed(closed)) }
    };
    let cost = 100.0 * (1.0 - median((0..pairs).map(pair).collect()));
    println!(
        "{POLICIES} policies cost {cost:.1}% of throughput, over {pairs} pairs of runs; the target is 5: {}",
        verdict(cost < 5.0)
    );
}
