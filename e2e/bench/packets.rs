//! Measures throughput, round-trip time and small-packet rate between two hosts, through each kind of tunnel.

pub mod peers;
mod targets;

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use serde_json::json;

use self::targets::Samples;
use super::{load, median, setting, usage, verdict};
use crate::harness::{
    api::{NETWORK, POLICY},
    host::{self, Host},
    process::Process,
    wait,
    world::{Credential, Role, World},
};

const POLICIES: usize = 1000;
const JUMBO: &str = "-9000";
/// A name that ends in `JUMBO` has that MTU on its links. gotatun has no such setup, since its buffers hold 4,096 bytes.
const SETUPS: [&str; 12] = [
    "veth",
    "wireguard-go",
    "direct",
    "relayed",
    "websocket",
    "policies",
    "userspace",
    "gotatun",
    "nebula",
    "wireguard-go-9000",
    "direct-9000",
    "relayed-9000",
];

/// Two hosts with a tunnel between them. The client sends to `to`, where `load::serve` listens.
struct Setup {
    name: &'static str,
    client: Host,
    to: SocketAddr,
    agents: Vec<Role>,
    _peers: Vec<Process>,
    _server: Host,
}

impl Setup {
    fn start(world: &World, [open, closed]: [&Credential; 2], name: &'static str) -> Self {
        let (kind, mtu) = name.strip_suffix(JUMBO).map_or((name, 1500), |kind| (kind, 9000));
        let [client, server] = ["client", "server"].map(|side| Host::new(&format!("{name}-{side}")));
        let hosts = [&client, &server];
        hosts.iter().for_each(|host| host.set_mtu(mtu));
        if kind == "websocket" {
            hosts.iter().for_each(|host| host.block("udp", "6081"));
        }
        load::serve(&server);
        let expose = format!("--expose={}", load::PORT);
        let (mut agents, mut processes) = (Vec::new(), Vec::new());
        let mut ours = |network, path, flags| join(world, network, hosts, path, flags, &mut agents);
        let address = match kind {
            "veth" => server.address.into(),
            "wireguard-go" => peers::wireguard_go(hosts, mtu, &mut processes),
            "gotatun" => peers::gotatun(hosts, mtu, &mut processes),
            "nebula" => peers::nebula(hosts, &mut processes),
            "policies" => ours(closed, "direct", [&["--label=app=client"], &["--label=app=server"]]),
            "userspace" => ours(open, "direct", [&["--userspace"], &["--userspace", &expose]]),
            path => ours(open, path, [&[], &[]]),
        };
        let to = (address, load::PORT).into();
        wait::until(name, || load::answers(&client, to));
        Self { name, client, to, agents, _peers: processes, _server: server }
    }
}

/// Starts an agent on each host, and waits until both take `path`. Returns the address that the client sends to.
fn join(
    world: &World,
    network: &Credential,
    [client, server]: [&Host; 2],
    path: &str,
    flags: [&[&str]; 2],
    agents: &mut Vec<Role>,
) -> IpAddr {
    let mut start = |host: &Host, flags: &[&str]| {
        let mut command = network.agent_command(host);
        command.env("VPC_NO_DIRECT", (path != "direct").to_string()).args(flags);
        agents.push(Role::with_admin_address(&host.name, &mut command, host.address.into()).ready());
    };
    start(server, flags[1]);
    let mut to = SocketAddr::new(world.addresses_of(&server.name)[1], load::PORT);
    let forwards = format!("--forward={0}={to},{0}={to}/udp", load::PORT);
    let is_userspace = flags[0].contains(&"--userspace");
    start(client, &[flags[0], is_userspace.then_some(forwards.as_str()).as_slice()].concat());
    if is_userspace {
        to.set_ip([127, 0, 0, 1].into());
    }
    let series = format!(r#"vpc_agent_paths{{path="{path}"}}"#);
    wait::until("the path", || load::answers(client, to) && agents.iter().all(|agent| agent.metric(&series) == 1));
    to.ip()
}

/// Creates policies with distinct selectors and ports. All match both members, which is the agents' worst case.
fn write_policies(world: &World, count: usize) {
    let policy = |number: usize| {
        let selector = |app: &str| json!({"matchLabels": {"app": app}, "matchExpressions": [{"key": format!("not-{number}"), "operator": "DoesNotExist"}]});
        let port = if number == 0 { load::PORT.into() } else { 2 * number };
        let to = json!({"selector": selector("server"), "ports": [{"port": port}, {"port": port, "protocol": "UDP"}]});
        (
            format!("policy-{number}"),
            json!({"spec": {"networkRef": {"name": "closed"}, "from": [{"selector": selector("client")}], "to": [to]}}),
        )
    };
    world.create_all(POLICY, (0..count).map(policy));
    let token = json!({"allowedLabels": {"app": ["client", "server"]}});
    world.create(NETWORK, "closed", json!({"spec": {"defaultAction": "Deny", "networkToken": token}}));
}

/// Returns the setups that `BENCH_WAYS` lists, or else all that have their program.
fn chosen() -> Vec<&'static str> {
    let Ok(listed) = std::env::var("BENCH_WAYS") else {
        let has_program = |name: &&str| peers::wireguard_go_path().is_some() || !name.starts_with("wireguard-go");
        return SETUPS.into_iter().filter(has_program).collect();
    };
    let known = |name: &str| SETUPS.into_iter().find(|known| *known == name);
    listed.split(',').map(|name| known(name).unwrap_or_else(|| panic!("{name:?} is none of {SETUPS:?}"))).collect()
}

pub fn run() {
    let ((world, manager, _relay), names) = (World::running(), chosen());
    let (rounds, time) = (setting("BENCH_ROUNDS", 11), Duration::from_millis(setting("BENCH_MILLIS", 1500) as u64));
    let policies = if names.contains(&"policies") { POLICIES } else { 0 };
    write_policies(&world, policies);
    host::ip("link set bridge0 mtu 9000");
    let networks = [world.network("open", json!({})), world.credential("closed")];
    let setups = Vec::from_iter(names.iter().map(|name| Setup::start(&world, networks.each_ref(), name)));
    wait::until("the policies' conditions", || {
        manager.metric(r#"vpc_objects{kind="VPCPolicy",state="ready"}"#) == policies as u64
    });
    usage::wait_until_idle(manager.process.id());

    let mut samples = Samples::default();
    for Setup { name, client, to, .. } in (0..rounds).flat_map(|_| &setups) {
        samples.add(name, load::measure(client, *to, time));
    }
    println!("\nThe median of {rounds} turns, beside {}", peers::versions(&names));
    samples.print(&names);
    let named = |name| setups.iter().find(|setup| setup.name == name);
    let agents = ["direct", "relayed", "direct-9000", "relayed-9000"].into_iter().filter_map(named);
    let memory = agents.flat_map(|setup| &setup.agents).map(|agent| usage::peak_megabytes(agent.process.id()));
    if let Some(memory) = memory.reduce(f64::max) {
        println!("An agent's peak memory: {memory:.1} MB; the target is 14: {}", verdict(memory <= 14.0));
    }
    if let Some((open, closed)) = named("direct").zip(named("policies")) {
        policy_cost(open, closed, 2 * rounds, time / 3);
    }
}

/// Measures the throughput cost of policies over many short pairs of runs, because noise between runs exceeds it.
fn policy_cost(open: &Setup, closed: &Setup, pairs: usize, time: Duration) {
    let speed = |setup: &Setup| load::stream(&setup.client, setup.to, time, || {}).0;
    let pair = |number: usize| {
        if number.is_multiple_of(2) { speed(closed) / speed(open) } else { 1.0 / (speed(open) / speed(closed)) }
    };
    let cost = 100.0 * (1.0 - median((0..pairs).map(pair).collect()));
    println!(
        "{POLICIES} policies cost {cost:.1}% of throughput, over {pairs} pairs of runs; the target is 5: {}",
        verdict(cost < 5.0)
    );
}
