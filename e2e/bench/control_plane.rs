//! Measures the time from a member's change to its EndpointSlice update, and compares it with a plain API write and
//! with Kubernetes' EndpointSlice controller.

use std::{
    collections::HashMap,
    net::{Ipv4Addr, Ipv6Addr},
    ops::Range,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{median, setting, usage, verdict};
use crate::harness::{
    api::{CLAIM, Kind, NETWORK, SERVICE, SLICE, TUNNEL, items, text},
    pods::POD,
    process::Process,
    sandbox::tool,
    site::{KUBE_NODE, KUBE_SERVICE, KUBE_SLICE},
    wait::{self, TIMEOUT},
    world::{Role, World},
};

const MEMBERS_PER_SERVICE: usize = 10;
const MEMBERS_PER_NETWORK: usize = 100;
const SINGLE_CHANGES: usize = 60;
/// The pause before each change, which lets the previous change's other effects finish.
const REST: Duration = Duration::from_millis(60);
/// The benchmark's Tunnels have no Relay, so a long grace period keeps the manager from deleting them.
const MANAGER_FLAGS: &[&str] = &["--relay-grace-period=24h"];

/// The resources that a controller under test reads and writes, and the status patch that marks a member not ready.
struct Subject {
    members: Kind,
    slices: Kind,
    not_ready: Value,
}

fn name(member: usize) -> String {
    format!("m{member}")
}

fn address(member: usize) -> String {
    Ipv4Addr::from_bits(0x0a40_0000 + member as u32).to_string()
}

fn app(member: usize) -> String {
    format!("s{}", member / MEMBERS_PER_SERVICE)
}

/// Creates Tunnels and AddressClaims as a relay would, along with their networks and services.
fn add_tunnels(world: &World, manager: &Role, members: Range<usize>) {
    let network = |member: usize| format!("n{}", member / MEMBERS_PER_NETWORK);
    let tunnel = |member: usize| {
        let labels = json!({
            "app": app(member), "vpc.apoxy.dev/network": network(member), "vpc.apoxy.dev/relay": "absent",
            "vpc.apoxy.dev/agent-instance": format!("{member:032x}"), "tunnel.apoxy.dev/name": name(member),
        });
        let spec = json!({
            "networkRef": {"name": network(member)}, "relayRef": {"name": "absent"}, "publicKey": format!("{member:043}="),
            "identity": {"kind": "NetworkToken", "issuer": network(member), "name": name(member)},
        });
        let addresses = [format!("fd00:{member:x}::/96"), format!("{}/32", address(member))];
        (
            name(member),
            json!({"metadata": {"labels": labels}, "spec": spec, "status": {"addresses": addresses, "stateGeneration": 1}}),
        )
    };
    let service = |member| {
        (
            app(member),
            json!({"spec": {"networkRef": {"name": network(member)}, "selector": {"matchLabels": {"app": app(member)}}}}),
        )
    };
    world.create_all(NETWORK, members.clone().step_by(MEMBERS_PER_NETWORK).map(|member| (network(member), json!({}))));
    world.create_all(TUNNEL, members.clone().map(tunnel));
    for first in members.clone().step_by(MEMBERS_PER_NETWORK) {
        add_claims(world, &network(first), first..first + MEMBERS_PER_NETWORK);
    }
    world.create_all(SERVICE, members.clone().step_by(MEMBERS_PER_SERVICE).map(service));
    manager
        .wait_for_metric(r#"vpc_objects{kind="VPCService",state="ready"}"#, (members.end / MEMBERS_PER_SERVICE) as u64);
    usage::wait_until_idle(manager.process.id());
}

fn add_claims(world: &World, network: &str, members: Range<usize>) {
    let range = text(&world.wait_for_condition(NETWORK, network, "Ready", "True/Provisioned")["status"]["overlayCIDR"]);
    let id = (range.trim_end_matches("/72").parse::<Ipv6Addr>().unwrap().to_bits() >> 56) as u32 % (1 << 24);
    let claim = |member: usize| {
        let holder = json!({"kind": "Member", "name": format!("{member:032x}"), "network": network});
        let (index, labels) = (member + 1000, json!({"vpc.apoxy.dev/backup": "true"}));
        let spec = json!({"networkID": id, "index": index, "holder": holder});
        (format!("network-{id}-index-{index}"), json!({"metadata": {"labels": labels}, "spec": spec}))
    };
    world.create_all(CLAIM, members.map(claim));
}

fn start_kubernetes(world: &World, count: usize) -> Process {
    let pod = |member| {
        let status =
            json!({"phase": "Running", "podIP": address(member), "conditions": [{"type": "Ready", "status": "True"}]});
        let spec = json!({"nodeName": "node", "automountServiceAccountToken": false, "containers": [{"name": "a", "image": "a"}]});
        (name(member), json!({"metadata": {"labels": {"app": app(member)}}, "spec": spec, "status": status}))
    };
    let service = |member| {
        (app(member), json!({"spec": {"clusterIP": "None", "selector": {"app": app(member)}, "ports": [{"port": 80}]}}))
    };
    world.create(Kind::v1("", "ServiceAccount").within("default"), "default", json!({}));
    world.create(KUBE_NODE, "node", json!({}));
    world.create_all(POD.within("default"), (0..count).map(pod));
    world.create_all(KUBE_SERVICE, (0..count).step_by(MEMBERS_PER_SERVICE).map(service));
    let mut command = Command::new(tool("kube-controller-manager"));
    command.args([
        "--kubeconfig",
        &world.cluster.kubeconfig,
        "--leader-elect=false",
        "--secure-port=0",
        "--controllers=endpointslice-controller",
    ]);
    let (slices, process) = (world.watch(KUBE_SLICE), Process::start("kube-controller-manager", &mut command));
    (0..count / MEMBERS_PER_SERVICE).for_each(|_| _ = slices.recv_timeout(TIMEOUT).unwrap());
    usage::wait_until_idle(process.id());
    process
}

impl Subject {
    /// Returns the milliseconds from sending each change until a watch shows its member as not ready.
    fn latencies(&self, world: &World, batches: impl Iterator<Item = Vec<usize>>) -> Vec<f64> {
        let (events, mut latencies) = (world.watch(self.slices), Vec::new());
        for members in batches {
            thread::sleep(REST);
            let patches: Vec<_> = members.iter().map(|member| (name(*member), self.not_ready.clone())).collect();
            let sent = world.patch_statuses(self.members, &patches);
            let mut waiting: HashMap<_, _> = members.into_iter().map(address).zip(sent).collect();
            while !waiting.is_empty() {
                let (seen, slice) = events.recv_timeout(TIMEOUT).unwrap();
                let changed =
                    items(&slice["endpoints"]).iter().filter(|endpoint| endpoint["conditions"]["ready"] == false);
                let sent = changed.filter_map(|endpoint| waiting.remove(&text(&endpoint["addresses"][0])));
                latencies.extend(sent.map(|sent| (seen - sent).as_secs_f64() * 1e3));
            }
        }
        latencies
    }

    /// Returns the median latency of changing the member at index `place` in each of the last services, one at a time.
    fn single(&self, world: &World, count: usize, place: usize) -> f64 {
        let members = (place..count).step_by(MEMBERS_PER_SERVICE).rev().take(SINGLE_CHANGES);
        median(self.latencies(world, members.map(|member| vec![member])))
    }

    /// Returns the median and 99th percentile latency when one member of every service changes at once.
    fn burst(&self, world: &World, count: usize) -> [f64; 2] {
        let mut latencies = self.latencies(world, [(2..count).step_by(MEMBERS_PER_SERVICE).collect()].into_iter());
        latencies.sort_by(f64::total_cmp);
        [50, 99].map(|percent| latencies[latencies.len() * percent / 100])
    }
}

/// Returns the median time from a status write to its own watch event, for a Tunnel that no service selects.
fn bare_write(world: &World, name: &str) -> f64 {
    world.create(TUNNEL, name, json!({"spec": {"networkRef": {"name": "none"}, "relayRef": {"name": "absent"}}}));
    let events = world.watch(TUNNEL);
    let write = |number| {
        thread::sleep(REST);
        let sent = world.patch_statuses(TUNNEL, &[(name.to_owned(), json!({"stateGeneration": number}))])[0];
        (events.recv_timeout(TIMEOUT).unwrap().0 - sent).as_secs_f64() * 1e3
    };
    median((0..SINGLE_CHANGES).map(write).collect())
}

pub fn run() {
    let (world, count) = (World::start(), setting("BENCH_TUNNELS", 10_000));
    let ours = Subject { members: TUNNEL, slices: SLICE, not_ready: json!({"ready": false}) };
    let mut manager = world.manager(MANAGER_FLAGS);
    add_tunnels(&world, &manager, 0..count / 10);
    let small = ours.single(&world, count / 10, 0);
    add_tunnels(&world, &manager, count / 10..count);
    let (bare, single, burst) = (bare_write(&world, "bare"), ours.single(&world, count, 1), ours.burst(&world, count));
    usage::wait_until_idle(manager.process.id());
    let (running, heap) = (usage::peak_megabytes(manager.process.id()), manager.process.heap_bytes() as f64 / 1e6);

    manager.process.terminate();
    let (calls, started) = (world.cluster.calls().len(), Instant::now());
    manager = world.manager(MANAGER_FLAGS);
    let ready = started.elapsed().as_secs_f64();
    let reconciled = r#"vpc_reconciles_total{controller="vpcservice",result="success"}"#;
    wait::until("every service to be reconciled", || {
        manager.metric(reconciled) >= (count / MEMBERS_PER_SERVICE) as u64
    });
    usage::wait_until_idle(manager.process.id());
    let writes =
        world.cluster.calls().iter().skip(calls).filter(|call| call.is_write() && call.resource != "leases").count();
    let memory = running.max(usage::peak_megabytes(manager.process.id()));
    manager.process.terminate();

    println!(
        "\n{count} Tunnels, {} services and {} networks",
        count / MEMBERS_PER_SERVICE,
        count / MEMBERS_PER_NETWORK
    );
    println!(
        "One change: {single:.1} ms, {:.2} times a bare write of {bare:.1} ms; the target is 3: {}",
        single / bare,
        verdict(single <= 3.0 * bare)
    );
    println!(
        "At a tenth of the size: {small:.1} ms, so the larger takes {:.2} times that; the target is 1.5: {}",
        single / small,
        verdict(single <= 1.5 * small)
    );
    println!(
        "The manager's peak memory: {memory:.0} MB, with a heap of {heap:.0}; the target is 56: {}",
        verdict(memory <= 56.0)
    );
    println!(
        "On a restart it is ready in {ready:.1} s and writes {writes} objects; the target is 5 and none: {}",
        verdict(ready <= 5.0 && writes == 0)
    );

    let _controller = start_kubernetes(&world, count);
    let theirs = Subject {
        members: POD.within("default"),
        slices: KUBE_SLICE,
        not_ready: json!({"conditions": [{"type": "Ready", "status": "False"}]}),
    };
    let (their_single, their_burst) = (theirs.single(&world, count, 1), theirs.burst(&world, count));
    println!(
        "Kubernetes' controller, one change: {their_single:.1} ms; the target is to be ahead: {}",
        verdict(single < their_single)
    );
    println!(
        "A burst of {}, median and 99th percentile: {burst:.0?} ms, and Kubernetes' {their_burst:.0?}; the target is to be ahead: {}",
        count / MEMBERS_PER_SERVICE,
        verdict(burst[0] < their_burst[0] && burst[1] < their_burst[1])
    );
}

/// Measures how the time of a change and the manager's memory grow with ten times the Tunnels.
pub fn run_large() {
    let (world, count) = (World::start(), setting("BENCH_LARGE_TUNNELS", 100_000));
    let ours = Subject { members: TUNNEL, slices: SLICE, not_ready: json!({"ready": false}) };
    let (manager, tenth) = (world.manager(MANAGER_FLAGS), count / 10);
    let measure = |size, name| {
        (ours.single(&world, size, 0), bare_write(&world, name), usage::peak_megabytes(manager.process.id()))
    };
    add_tunnels(&world, &manager, 0..tenth);
    let (small, small_bare, small_memory) = measure(tenth, "bare-1");
    (1..10).for_each(|part| add_tunnels(&world, &manager, part * tenth..(part + 1) * tenth));
    let (large, large_bare, memory) = measure(count, "bare-2");
    println!("\nA bare write takes {small_bare:.1} ms at {tenth} Tunnels, and {large_bare:.1} ms at {count}");
    println!(
        "One change: {small:.1} ms and {large:.1} ms, or {:.2} times; the target is 1.5: {}",
        large / small,
        verdict(large <= 1.5 * small)
    );
    println!(
        "The manager's peak memory: {small_memory:.0} MB and {memory:.0} MB, or {:.1} times; the target is 10: {}",
        memory / small_memory,
        verdict(memory <= 10.0 * small_memory)
    );
}
