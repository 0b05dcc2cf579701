//! Tests the manager as a process.

use std::{collections::BTreeMap, fs};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use crate::harness::{
    api::{CLAIM, EVENT, NAMESPACE, NETWORK, NODE, PROXY, RELAY, SECRET, SERVICE, TUNNEL},
    cluster::Cluster,
    host::{self, Host},
    process, sandbox, traffic, wait,
    world::{World, secret_text, start_manager, start_relay},
};

pub fn a_settled_cluster_sees_no_writes_but_lease_renewals_even_across_a_restart() {
    let world = World::start();
    let flags = ["--relay-lease-check-interval=100ms", "--claim-quarantine=2s"];
    let mut manager = world.manager(&flags);
    let _relay = world.relay("relay-1", &["--lease-renew-interval=200ms"]);
    let red = world.network("red", json!({"egressGateway": {"enabled": true}}));
    world.create(PROXY, "door", json!({}));
    world.wait_for_event("door", "NoReplicas");
    world.service("lost", "absent", "web");
    world.service("web", "red", "web");
    let (host, vm) = (Host::new("web-1"), Host::new("vm"));
    let _agents = [
        red.join(&host, &["--label=app=web", "--route=10.1.0.0/16"]),
        world.node("vm", "red", json!({"maxAgents": 1})).join(&vm, &[]),
    ];
    world.wait_for_condition(NODE, "vm", "Connected", "True/AgentsConnected");
    for (about, reason) in [
        ("red", "Provisioned"),
        ("lost", "NetworkNotFound"),
        ("web", "EndpointsAvailable"),
        ("relay-1", "LeaseRenewed"),
    ] {
        world.wait_for_event(about, reason);
    }

    let watches = || {
        let mut watches = BTreeMap::new();
        for call in world.cluster.calls().into_iter().filter(|call| call.verb == "watch" && call.code == 200) {
            *watches.entry((call.account, call.group, call.resource)).or_insert(0) += 1;
        }
        watches
    };
    // A busy API server may accept a watch well after its list has been acted on.
    wait::until_eq(29, || watches().len());
    assert!(watches().values().all(|count| *count == 1), "{:?}", watches());

    let from = world.cluster.calls().len();
    let renewals = || world.cluster.writes(from, "leases").iter().filter(|call| call.name == "vpc-manager").count();
    wait::until("three renewals by the leader", || renewals() >= 3);
    manager.process.terminate();
    let _manager = world.manager(&flags);
    wait::until("three more by the next", || renewals() >= 8);
    let others: Vec<_> =
        world.cluster.calls().into_iter().skip(from).filter(|c| c.is_write() && c.resource != "leases").collect();
    assert!(others.is_empty(), "{others:?}");
}

pub fn a_missing_crd_namespace_or_permission_is_one_line_and_heals() {
    host::make_bridge();
    let cluster = Cluster::start();
    let manager = start_manager(&cluster.kubeconfig, &[]);
    let relay = start_relay(&cluster.kubeconfig, "relay-1", &[]);
    for (role, kind) in [(&manager, "VPCNetwork"), (&relay, "Relay")] {
        role.wait_for_metric(&format!(r#"vpc_watch_errors_total{{kind="{kind}"}}"#), 3);
        let plural = format!("{}s", kind.to_lowercase());
        let log = role.process.log();
        assert!(
            log.lines().count() == 1
                && log.contains(&format!("{plural}.vpc.apoxy.dev is not installed: run `kubectl apply -f crds/`")),
            "{log}"
        );
        assert!(role.probe("/readyz").starts_with("503 ") && role.probe("/readyz").contains("is not installed"));
        assert_eq!(role.probe("/livez"), "200 ok\n");
    }

    cluster.kubectl(&["apply", "-f", "crds/"]);
    for role in [&manager, &relay] {
        role.process.wait_for_log("namespace vpc-system does not exist: run `kubectl create namespace vpc-system`");
    }
    cluster.kubectl(&["create", "namespace", NAMESPACE]);
    let (manager, _relay) = (manager.ready(), relay.ready());
    cluster.api.wait_for_condition(RELAY, "relay-1", "Ready", "True/LeaseRenewed");
    assert_eq!(manager.process.lines_with("does not exist").len(), 1);

    cluster.kubectl(&["create", "serviceaccount", "nobody", "--namespace", NAMESPACE]);
    let powerless = start_manager(&cluster.kubeconfig_of("nobody"), &[]);
    powerless.wait_for_metric(r#"vpc_watch_errors_total{kind="VPCNetwork"}"#, 3);
    let log = powerless.process.log();
    assert!(
        log.lines().count() == 1 && log.contains("no permission to list vpcnetworks.vpc.apoxy.dev: grant it"),
        "{log}"
    );

    let mut lost = start_manager("/nowhere", &[]);
    assert_eq!(lost.process.exit_status().code(), Some(1));
    assert!(lost.process.log().lines().count() == 1 && lost.process.log().contains("set KUBECONFIG"));
}

pub fn an_object_that_cannot_be_read_affects_only_itself() {
    let world = World::start();
    let labels = json!({"labels": {"vpc.apoxy.dev/network": "red", "app": "web"}});
    for kind in [NETWORK, SERVICE, RELAY, TUNNEL] {
        world.create_unchecked(
            kind,
            "broken",
            json!({"metadata": labels, "spec": {"networkRef": 7, "dns": 7, "addresses": 7}}),
        );
    }
    world.create_unchecked(CLAIM, "network-1", json!({"spec": {"networkID": "one"}}));
    let (manager, _relay) = (world.manager(&[]), world.relay("relay-1", &[]));
    let red = world.network("red", json!({}));
    assert_eq!(world.get(NETWORK, "red")["status"]["overlayCIDR"], "fd61:706f:7879:0:200::/72");
    world.service("web", "red", "web");
    let host = Host::new("web-1");
    let mut agent = red.join(&host, &["--label=app=web"]);
    let address = world.addresses_of("web-1")[1];
    wait::until_eq(Ok(vec![address]), || traffic::resolve(&host, "web.red.vpc.internal"));
    world.wait_for_event("broken", "Unreadable");
    assert_eq!(manager.metric(r#"vpc_watch_objects{kind="Tunnel",state="unreadable"}"#), 1);

    // A network that becomes unreadable keeps its token and its members.
    world.patch(NETWORK, "red", json!({"spec": {"dns": 7}}));
    world.wait_for_event("red", "Unreadable");
    agent.process.terminate();
    let _agent = red.join(&host, &[]);
    world.patch(NETWORK, "broken", json!({"spec": {"dns": null}}));
    world.wait_for_condition(NETWORK, "broken", "Ready", "True/Provisioned");
}

pub fn secrets_reach_no_log_event_or_metric() {
    let world = World::start();
    let trace = "--log-level=trace";
    let (manager, relay) =
        (world.manager(&[trace, "--credentials-in-status"]), world.relay("relay-1", &[trace, "--log-format=json"]));
    let (red, host) = (world.network("red", json!({})), Host::new("a"));
    let agent = red.join(&host, &[trace]);
    world.delete(SECRET, "vpc-network-red");
    agent.process.wait_for_log("not the current one");
    let rotated = world.credential("red");
    wait::until_eq(2, || relay.process.lines_with("joined").len());
    world.wait_for_event("red", "TokenRotated");
    assert!(relay.process.log().lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()));

    let key_line = |name, key| secret_text(&world.get(SECRET, name), key).lines().nth(2).unwrap().to_owned();
    let agent_key = fs::read_to_string(sandbox::scratch().join("state-a/private.key")).unwrap();
    let secrets =
        [red.token, rotated.token, key_line("vpc-ca", "ca.key"), key_line("vpc-relay-tls", "tls.key"), agent_key];
    let mut outputs = process::logs();
    outputs.push(("Events".into(), json!(world.list(EVENT, "")).to_string()));
    outputs.extend([&manager, &relay, &agent].map(|role| ("metrics".to_owned(), role.scrape())));
    for (place, output) in outputs {
        for secret in secrets.iter().map(|secret| secret.trim()) {
            assert!(
                !output.contains(secret) && !output.contains(&BASE64_STANDARD.encode(secret)),
                "a secret is in {place}"
            );
        }
    }
}
