//! Tests RelayLeaseWatcher, mostly on Relays and Leases that the tests write themselves.

use std::time::{Duration, Instant};

use chrono::{SecondsFormat, TimeDelta, Utc};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{
    api::{LEASE, RELAY, TUNNEL},
    process::try_run,
    wait,
    world::{Role, World, start_manager, start_relay},
};

const DURATION: Duration = Duration::from_secs(3);
const WITH_GRACE: Duration = Duration::from_secs(5);
const FLAGS: [&str; 3] = ["--relay-lease-duration=3s", "--relay-grace-period=2s", "--relay-lease-check-interval=100ms"];

/// Returns once the manager is the leader, so that its clock is running.
fn start(flags: &[&str]) -> (World, Role) {
    let world = World::start();
    let manager = world.manager(flags);
    manager.wait_for_metric("vpc_manager_leader", 1);
    (world, manager)
}

fn renewed(skew_hours: i64) -> Value {
    let time = Utc::now() + TimeDelta::hours(skew_hours);
    json!({"spec": {"leaseDurationSeconds": 86400, "renewTime": time.to_rfc3339_opts(SecondsFormat::Micros, true)}})
}

fn add_tunnel(world: &World, relay: &str) {
    let spec = json!({"networkRef": {"name": "red"}, "relayRef": {"name": relay}});
    world.create(TUNNEL, relay, json!({"metadata": {"labels": {"vpc.apoxy.dev/relay": relay}}, "spec": spec}));
}

/// Creates a Relay, its Lease if one is given, and one Tunnel with the Relay's name.
fn add_relay(world: &World, name: &str, lease: Option<Value>) {
    lease.into_iter().for_each(|lease| world.create(LEASE, &format!("relay-{name}"), lease));
    world.create(RELAY, name, json!({}));
    add_tunnel(world, name);
}

fn ready(world: &World, name: &str) -> Value {
    world.get(RELAY, name)["status"]["ready"].take()
}

/// Returns whether the Relay, its Tunnel and its Lease exist.
fn remains(world: &World, name: &str) -> [bool; 3] {
    [world.exists(RELAY, name), world.exists(TUNNEL, name), world.exists(LEASE, &format!("relay-{name}"))]
}

/// Asserts that `at_least` has passed, allowing for the manager's clock to be off by one probe interval.
#[track_caller]
fn assert_waited(since: Instant, at_least: Duration) {
    assert!(since.elapsed() >= at_least - DURATION / 8, "after only {:?}", since.elapsed());
}

pub fn a_silent_relay_turns_not_ready_and_is_then_collected() {
    let (world, _manager) = start(&FLAGS);
    let started = Instant::now();
    add_relay(&world, "silent", Some(renewed(0)));
    wait::until_eq(true, || ready(&world, "silent"));
    world.wait_for_event("silent", "LeaseExpired");
    assert_waited(started, DURATION);
    wait::until_eq([false; 3], || remains(&world, "silent"));
    assert_waited(started, WITH_GRACE);

    let writes = world.cluster.calls().into_iter().filter(|call| call.is_write() && call.name.ends_with("silent"));
    let writes: Vec<_> = writes.map(|call| format!("{} {}", call.verb, call.resource)).collect();
    assert_eq!(
        writes,
        ["update relays/status", "update relays/status", "delete relays", "delete tunnels", "delete leases"]
    );
}

pub fn a_renewal_within_the_grace_period_makes_it_ready_again() {
    let (world, _manager) = start(&[FLAGS[0], FLAGS[2], "--relay-grace-period=1h"]);
    add_relay(&world, "late", Some(renewed(0)));
    add_relay(&world, "never", Some(json!({})));
    world.wait_for_condition(RELAY, "late", "Ready", "False/LeaseExpired");
    assert_eq!([ready(&world, "late"), ready(&world, "never")], [false, false]);
    assert_eq!(remains(&world, "late"), [true; 3]);
    world.patch(LEASE, "relay-late", renewed(0));
    wait::until_eq(true, || ready(&world, "late"));
}

pub fn a_deleted_lease_is_collected_at_once_and_no_other_lease_counts() {
    // These durations are far longer than any wait in a test.
    let (world, manager) = start(&["--relay-lease-duration=1h", "--relay-lease-check-interval=1h"]);
    add_relay(&world, "kept", Some(renewed(0)));
    add_relay(&world, "doomed", Some(renewed(0)));
    for (kind, name) in [(LEASE.within("default"), "relay-kept"), (LEASE, "kept"), (LEASE, "other-kept")] {
        world.create(kind, name, renewed(0));
        world.delete(kind, name);
    }
    wait::until_eq(true, || ready(&world, "doomed"));
    // A Tunnel that the manager sees only after its Relay has gone is an orphan, and gets a grace period.
    manager.wait_for_metric(r#"vpc_watch_objects{kind="Tunnel",state="readable"}"#, 2);
    world.delete(LEASE, "relay-doomed");
    wait::until_eq([false; 3], || remains(&world, "doomed"));
    assert_eq!((remains(&world, "kept"), ready(&world, "kept")), ([true; 3], json!(true)));
}

pub fn the_lease_namespace_is_an_option() {
    let world = World::start();
    let flags = [&FLAGS[..], &["--relay-lease-namespace=default"]].concat();
    let _manager = start_manager(&world.cluster.kubeconfig, &flags).ready();
    let flags = ["--lease-namespace=default", "--lease-renew-interval=200ms"];
    let _relay = start_relay(&world.cluster.kubeconfig, "real", &flags).ready();
    world.create(LEASE.within("default"), "not-a-relay", json!({}));
    add_relay(&world, "misplaced", Some(renewed(0)));
    wait::until_eq([false, false, true], || remains(&world, "misplaced"));
    assert_eq!(world.names(LEASE.within("default"), ""), ["not-a-relay", "relay-real"]);
    assert_eq!(ready(&world, "real"), true);
}

pub fn relays_without_a_lease_and_tunnels_without_a_relay_get_the_same_wait() {
    let (world, _manager) = start(&FLAGS);
    let started = Instant::now();
    add_relay(&world, "no-lease", None);
    add_relay(&world, "never-renewed", Some(json!({})));
    add_tunnel(&world, "no-relay");
    let names = ["no-lease", "never-renewed", "no-relay"];
    wait::until("the first to go", || world.list(TUNNEL, "").len() < names.len());
    assert_waited(started, WITH_GRACE);
    wait::until_eq([[false; 3]; 3], || names.map(|name| remains(&world, name)));
}

pub fn clock_skew_neither_removes_a_live_relay_nor_keeps_a_dead_one() {
    let (world, _manager) = start(&FLAGS);
    let live = [("behind", -5), ("ahead", 5)];
    for (name, skew) in live {
        add_relay(&world, name, Some(renewed(skew)));
        world.wait_for_condition(RELAY, name, "Ready", "False/AwaitingRenewal");
        world.patch(LEASE, &format!("relay-{name}"), renewed(skew));
    }
    add_relay(&world, "dead", Some(renewed(5)));
    wait::until_eq([false; 3], || {
        live.iter().for_each(|(name, skew)| world.patch(LEASE, &format!("relay-{name}"), renewed(*skew)));
        remains(&world, "dead")
    });
    for (name, _) in live {
        assert_eq!((remains(&world, name), ready(&world, name)), ([true; 3], json!(true)));
    }
}

pub fn an_api_outage_never_removes_a_live_relay() {
    let (mut world, manager) = start(&FLAGS);
    let _relay = world.relay("real", &["--lease-renew-interval=200ms"]);
    // No relay reaches this one, so only its answers through the API server show that it is alive.
    let _unreachable =
        world.relay("unreachable", &["--listen=:6082", "--advertise=192.0.2.1:9", "--lease-renew-interval=200ms"]);
    let standing = |world: &World| {
        ["real", "unreachable"].map(|name| {
            let relay = world.wait_for_condition(RELAY, name, "Ready", "True/LeaseRenewed");
            json!([relay["metadata"]["uid"], relay["status"]["conditions"][0]["lastTransitionTime"]])
        })
    };
    let before = standing(&world);
    // A relay that is really dead is collected later than the live ones would be if they were wrongly taken for dead.
    let check = |world: &World| {
        add_relay(world, "dead", None);
        wait::until_eq([false; 3], || remains(world, "dead"));
        assert_eq!(standing(world), before);
    };

    world.cluster.api_server.kill();
    wait::until_eq(0, || manager.metric("vpc_manager_leader"));
    world.cluster.restart_api_server();
    check(&world);

    // This outage is longer than the lease and its grace period, but too short for a manager to lose its leadership so
    // soon after another outage.
    world.cluster.etcd.signal(Signal::SIGSTOP);
    let stopped = Instant::now();
    let timeout = format!("--request-timeout={}s", WITH_GRACE.as_secs() + 1);
    let answer = try_run(&mut world.cluster.kubectl_command(&["get", "--raw=/api/v1/namespaces/default", &timeout]));
    assert_waited(stopped, WITH_GRACE);
    assert!(answer.is_err(), "the API server answers without etcd");
    world.cluster.etcd.signal(Signal::SIGCONT);
    check(&world);
}
