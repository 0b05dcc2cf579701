//! Tests VPCServiceReconciler on Tunnels that the tests write themselves.

use std::{net::Ipv4Addr, time::Instant};

use serde_json::{Value, json};

use crate::harness::{
    api::{EVENT, NAMESPACE, NETWORK, SERVICE, SLICE, TUNNEL, condition, items, text},
    wait,
    world::{Role, World},
};

/// Starts a manager with a long grace period, because the Tunnels here have no Relay and must not be collected.
fn start() -> (World, Role) {
    let world = World::start();
    let manager = world.manager(&["--relay-grace-period=1h"]);
    world.network("red", json!({}));
    (world, manager)
}

fn tunnel(network: &str, app: &str, addresses: &[&str]) -> Value {
    json!({
        "metadata": {"labels": {"vpc.apoxy.dev/network": network, "app": app}},
        "spec": {"networkRef": {"name": network}, "relayRef": {"name": "absent"}},
        "status": {"addresses": addresses},
    })
}

fn endpoints(world: &World, service: &str) -> Vec<String> {
    items(&world.get(SERVICE, service)["status"]["endpoints"]).iter().map(|e| text(&e["tunnelRef"]["name"])).collect()
}

fn slices(world: &World, service: &str) -> Vec<Value> {
    world.list(SLICE, &format!("vpc.apoxy.dev/service={service}"))
}

fn sliced_addresses(world: &World, service: &str) -> Vec<String> {
    let slices = slices(world, service);
    let mut addresses: Vec<_> =
        slices.iter().flat_map(|s| items(&s["endpoints"])).map(|e| text(&e["addresses"][0])).collect();
    addresses.sort();
    addresses
}

#[track_caller]
fn wait_for_row(world: &World, service: &str, members: &[&str], reconciled: &str, ready: &str) {
    let object = world.wait_for_condition(SERVICE, service, "Ready", ready);
    assert_eq!(condition(&object, "Reconciled"), reconciled);
    wait::until_eq(members, || endpoints(world, service));
}

pub fn usable_members_of_the_network_are_its_endpoints() {
    let (world, _manager) = start();
    let mut without_relay = tunnel("red", "web", &["10.0.0.5"]);
    without_relay["spec"]["relayRef"] = Value::Null;
    world.create(TUNNEL, "without-relay", without_relay);
    world.create(TUNNEL, "without-address", tunnel("red", "web", &["nonsense", "127.0.0.1"]));
    world.create(TUNNEL, "other-network", tunnel("blue", "web", &["10.0.0.6"]));
    world.create(TUNNEL, "other-app", tunnel("red", "db", &["10.0.0.7"]));
    world.service("web", "red", "web");
    wait_for_row(&world, "web", &[], "True/EndpointsComputed", "False/NoEndpoints");

    world.create(TUNNEL, "b", tunnel("red", "web", &["fd00:0:0:0:1::/96", "10.0.0.2/32"]));
    for name in ["a", "a-at-another-relay"] {
        let mut member = tunnel("red", "web", &["10.0.0.3"]);
        member["metadata"]["labels"]["vpc.apoxy.dev/agent-instance"] = json!("one");
        world.create(TUNNEL, name, member);
    }
    world.create(TUNNEL, "c", tunnel("red", "web", &["10.0.0.4"]));
    wait_for_row(&world, "web", &["a", "b", "c"], "True/EndpointsComputed", "True/EndpointsAvailable");
    let status = &world.get(SERVICE, "web")["status"];
    assert_eq!((&status["endpointCount"], &status["dnsName"]), (&json!(3), &json!("web.red.vpc.internal")));
    assert_eq!(status["endpoints"][1]["addresses"], json!(["fd00:0:0:0:1::/96", "10.0.0.2/32"]));
    assert_eq!(sliced_addresses(&world, "web"), ["10.0.0.2", "10.0.0.3", "10.0.0.4", "fd00::1:0:0:0"]);
    for slice in slices(&world, "web") {
        let labels = slice["metadata"]["labels"].as_object().unwrap();
        assert!(
            labels.contains_key("service.kubernetes.io/headless") && !labels.contains_key("kubernetes.io/service-name")
        );
    }
    world.wait_for_event("web", "EndpointsAvailable");

    slices(&world, "web").iter().for_each(|slice| world.delete(SLICE, &text(&slice["metadata"]["name"])));
    wait::until_eq(4, || sliced_addresses(&world, "web").len());
    world.delete(SERVICE, "web");
    wait::until_eq(0, || slices(&world, "web").len());
}

pub fn a_missing_network_keeps_the_endpoints_as_they_were() {
    let (world, _manager) = start();
    world.create(TUNNEL, "a", tunnel("late", "web", &["10.0.0.2"]));
    world.service("web", "late", "web");
    wait_for_row(&world, "web", &[], "False/NetworkNotFound", "False/NetworkNotFound");
    world.create(NETWORK, "late", json!({}));
    wait_for_row(&world, "web", &["a"], "True/EndpointsComputed", "True/EndpointsAvailable");

    world.delete(NETWORK, "late");
    wait_for_row(&world, "web", &["a"], "False/NetworkNotFound", "False/NetworkNotFound");
    world.patch(SERVICE, "web", json!({"spec": {"selector": {"matchLabels": {"app": "nobody"}}}}));
    wait_for_row(&world, "web", &["a"], "False/NetworkNotFound", "False/NetworkNotFound");
    assert_eq!(sliced_addresses(&world, "web"), ["10.0.0.2"]);
}

pub fn a_stored_selector_that_is_null_empty_or_malformed_clears_the_endpoints() {
    let (world, _manager) = start();
    world.create(TUNNEL, "a", tunnel("red", "web", &["10.0.0.2"]));
    world.create_unchecked(SERVICE, "web", json!({"spec": {"networkRef": {"name": "red"}}}));
    let malformed = json!({"matchExpressions": [{"key": "app", "operator": "Like"}]});
    for selector in [Value::Null, json!({"matchLabels": null}), json!({"matchLabels": {"a b": "c"}}), malformed] {
        world.patch(SERVICE, "web", json!({"spec": {"selector": {"matchLabels": {"app": "web", "a b": null}}}}));
        wait_for_row(&world, "web", &["a"], "True/EndpointsComputed", "True/EndpointsAvailable");
        world.patch(SERVICE, "web", json!({"spec": {"selector": selector}}));
        wait_for_row(&world, "web", &[], "False/InvalidSelector", "False/InvalidSelector");
        assert!(slices(&world, "web").is_empty());
    }
    world.delete(NETWORK, "red");
    wait_for_row(&world, "web", &[], "False/NetworkNotFound", "False/NetworkNotFound");
}

pub fn a_relabelled_tunnel_leaves_one_service_and_enters_another_and_wakes_no_third() {
    const RECONCILES: &str = r#"vpc_reconciles_total{controller="vpcservice",result="success"}"#;
    let (world, manager) = start();
    world.network("blue", json!({}));
    let services = [("web", "red", "web"), ("db", "red", "db"), ("blue-db", "blue", "db")];
    services.iter().for_each(|(name, network, app)| world.service(name, network, app));
    let bystanders: Vec<_> = (0..100).map(|n| format!("idle-{n}")).collect();
    bystanders.iter().for_each(|name| world.service(name, "red", "idle"));
    wait::until("all to settle", || {
        world.list(SERVICE, "").iter().all(|s| condition(s, "Ready") == "False/NoEndpoints")
    });
    let before = manager.metric(RECONCILES);

    let counts = || services.map(|(name, ..)| endpoints(&world, name).len());
    world.create(TUNNEL, "a", tunnel("red", "web", &["10.0.0.2"]));
    wait::until_eq([1, 0, 0], counts);
    world.patch(TUNNEL, "a", json!({"metadata": {"labels": {"app": "db"}}}));
    wait::until_eq([0, 1, 0], counts);
    world.patch(TUNNEL, "a", json!({"metadata": {"labels": {"vpc.apoxy.dev/network": "blue"}}}));
    wait::until_eq([0, 0, 1], counts);
    world.delete(TUNNEL, "a");
    wait::until_eq([0, 0, 0], counts);
    assert!(manager.metric(RECONCILES) - before < bystanders.len() as u64);
}

pub fn a_hostname_stays_with_its_holder() {
    let (world, mut manager) = start();
    let dns_name = |name| text(&world.get(SERVICE, name)["status"]["dnsName"]);
    world.service("older", "red", "web");
    world.service("web", "red", "web");
    wait::until_eq("web.red.vpc.internal", || dns_name("web"));
    world.patch(SERVICE, "older", json!({"spec": {"hostname": "web"}}));
    wait_for_row(&world, "older", &[], "False/HostnameConflict", "False/HostnameConflict");
    world.wait_for_event("older", "HostnameConflict");

    manager.process.terminate();
    let _manager = world.manager(&[]);
    let spec = |network| json!({"spec": {"networkRef": {"name": network}, "hostname": "web", "selector": {"matchLabels": {"a": "b"}}}});
    world.create(SERVICE, "elsewhere", spec("blue"));
    wait::until_eq("web.blue.vpc.internal", || dns_name("elsewhere"));
    assert_eq!([dns_name("web"), dns_name("older")], ["web.red.vpc.internal", ""]);
    world.delete(SERVICE, "web");
    wait_for_row(&world, "older", &[], "True/EndpointsComputed", "False/NoEndpoints");
    assert_eq!(dns_name("older"), "web.red.vpc.internal");

    // When many services ask for a name at once, exactly one gets it, and only once.
    world.network("green", json!({}));
    world.create_all(SERVICE, (0..20).rev().map(|n| (format!("rival-{n:02}"), spec("green"))));
    wait::until_eq(19, || {
        world.list(SERVICE, "").iter().filter(|s| condition(s, "Ready") == "False/HostnameConflict").count()
    });
    let granted = || {
        world
            .list(EVENT, "")
            .into_iter()
            .filter(|e| e["reason"] == "NoEndpoints" && text(&e["regarding"]["name"]).starts_with("rival-"))
            .count()
    };
    wait::until_eq(1, granted);
}

pub fn a_large_one_coalesces_its_status_and_rewrites_one_slice_per_change() {
    let (world, _manager) = start();
    let member =
        |n: u32| (format!("t-{n:04}"), tunnel("red", "web", &[&Ipv4Addr::from_bits(0x0a00_0000 + n).to_string()]));
    world.create_all(TUNNEL, (0..1050).map(member));
    world.service("web", "red", "web");
    let count = || world.get(SERVICE, "web")["status"]["endpointCount"].take();
    wait::until_eq(1050, count);
    assert_eq!(endpoints(&world, "web").len(), 1000);
    let before = slices(&world, "web");
    assert_eq!(before.len(), 11);
    assert!(before.iter().all(|slice| items(&slice["endpoints"]).len() <= 100));

    let (from, started) = (world.cluster.calls().len(), Instant::now());
    for n in 0..40 {
        world.delete(TUNNEL, &member(n).0);
        wait::until_eq(n as usize + 1, || world.cluster.writes(from, "endpointslices").len());
    }
    wait::until_eq(1010, count);
    assert_eq!(sliced_addresses(&world, "web").len(), 1010);
    assert_eq!(slices(&world, "web").iter().filter(|slice| !before.contains(slice)).count(), 1);
    // The status is written at most once every two seconds, however long this machine took.
    assert!(world.cluster.writes(from, "vpcservices/status").len() as u64 <= 1 + started.elapsed().as_secs() / 2);
}

pub fn slices_that_the_api_server_refuses_show_in_the_conditions() {
    let (world, manager) = start();
    let rule = |verbs: &str| format!(r#"[{{"op": "replace", "path": "/rules/1/verbs", "value": [{verbs}]}}]"#);
    let allow = |verbs| {
        world.cluster.kubectl(&["-n", NAMESPACE, "patch", "role", "vpc-manager", "--type=json", "-p", &rule(verbs)])
    };
    allow(r#""list", "watch""#);
    world.create(TUNNEL, "a", tunnel("red", "web", &["10.0.0.2"]));
    world.service("web", "red", "web");
    wait_for_row(&world, "web", &["a"], "False/SlicesRefused", "False/SlicesRefused");
    manager.process.wait_for_log("no permission to create endpointslices.discovery.k8s.io in namespace vpc-system");
    allow(r#""*""#);
    wait_for_row(&world, "web", &["a"], "True/EndpointsComputed", "True/EndpointsAvailable");
}

pub fn a_name_too_long_for_a_label_still_gets_slices() {
    let (world, _manager) = start();
    let name = format!("{}.{}", "a".repeat(45), "b".repeat(200));
    let spec = json!({"networkRef": {"name": "red"}, "hostname": "web", "selector": {"matchLabels": {"app": "web"}}});
    world.create(TUNNEL, "a", tunnel("red", "web", &["10.0.0.2"]));
    world.create(SERVICE, &name, json!({"spec": spec}));
    wait_for_row(&world, &name, &["a"], "True/EndpointsComputed", "True/EndpointsAvailable");
    assert_eq!(world.list(SLICE, "").len(), 1);
    world.delete(SERVICE, &name);
    wait::until_eq(0, || world.list(SLICE, "").len());
}
