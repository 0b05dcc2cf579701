//! Tests `kubectl vpc why` and `doctor` on a cluster that is broken in known ways.

mod reach;
mod site;
mod table;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

pub use self::table::each_fault_of_the_table_is_named_and_all_is_green_before_and_after;
use crate::harness::{
    api::{CRD, Kind, NODE, RELAY, SECRET, SERVICE, TUNNEL, items, text},
    host, wait,
    world::{Role, World},
};

const HOSTILE: &str = "x\"]\u{1b}[2J\n<script>";

pub fn why_and_doctor_name_what_is_broken_and_its_cure() {
    let mut world = World::start();
    // The manager watches pods only if its webhook is enabled.
    let (manager, _relay) =
        (world.manager(&["--sidecar-image=unused", "--relay-grace-period=1h"]), world.relay("relay-1", &[]));
    world.network("red", json!({}));
    world.wait_for_condition(RELAY, "relay-1", "Ready", "True/LeaseRenewed");
    why_explains_each_near_miss(&world);
    why_explains_a_service_ref(&world);
    doctor_finds_each_fault(&world, manager);

    world.cluster.kubectl(&["delete", "crd", "vpcpolicies.vpc.apoxy.dev"]);
    world.cluster.kubectl(&["delete", "lease.coordination.k8s.io", "vpc-manager", "-n", "vpc-system"]);
    world
        .cluster
        .plugin("doctor")
        .expect(1, &["✗ vpcpolicies.vpc.apoxy.dev is not installed", "✗ no manager has ever led"]);
    world.cluster.plugin("status --watch").expect(2, &["the CRD vpcpolicies.vpc.apoxy.dev is not installed"]);
    world.cluster.api_server.kill();
    world.cluster.plugin("doctor").expect(1, &["✗ the Kubernetes API is unavailable", "cure: "]);
}

fn why_explains_each_near_miss(world: &World) {
    // A running relay would delete Tunnels that name it but that it has not created.
    let tunnel = |name: &str, changes: Value| {
        let mut tunnel = json!({
            "metadata": {"labels": {"app": "web", "vpc.apoxy.dev/network": "red"}},
            "spec": {"networkRef": {"name": "red"}, "relayRef": {"name": "other"}},
            "status": {"addresses": ["198.19.0.9/32"]},
        });
        json_patch::merge(&mut tunnel, &changes);
        world.create(TUNNEL, name, tunnel);
    };
    let pods = Kind::v1("", "Pod").within("default");
    world.create(Kind::v1("", "ServiceAccount").within("default"), "default", json!({}));
    world.create(pods, "starting", json!({"spec": {"containers": [{"name": "c", "image": "i"}]}}));
    world.patch(pods, "starting", json!({"metadata": {"labels": {"vpc.apoxy.dev/network": "red"}}}));
    let pod = |uid: &Value| json!({"spec": {"podRef": {"namespace": "default", "name": "starting", "uid": uid}}});

    tunnel("typo", json!({"metadata": {"labels": {"app": "wbe"}}}));
    tunnel("unlabelled", json!({"metadata": {"labels": {"app": null}}}));
    tunnel("astray", json!({"metadata": {"labels": {"vpc.apoxy.dev/network": "blue"}}}));
    tunnel("unrelated", json!({"metadata": {"labels": {"vpc.apoxy.dev/network": "blue", "app": "db"}}}));
    tunnel("unbound", json!({"status": {"addresses": []}}));
    tunnel("leaving", json!({"status": {"terminating": true}}));
    tunnel("in-pod", pod(&world.get(pods, "starting")["metadata"]["uid"]));
    tunnel("in-old-pod", pod(&json!("earlier")));
    tunnel(
        "sick",
        json!({"spec": {"identity": {"kind": "NetworkToken", "name": HOSTILE}}, "status": {"ready": false}}),
    );
    world.service("web", "red", "web");
    world.wait_for_condition(SERVICE, "web", "Ready", "False/NoEndpoints");
    let why = world.cluster.plugin("why web").expect(
        1,
        &[
            "✗ service web … NoEndpoints",
            "8 near-miss members",
            "typo … WrongLabel: it has app=wbe, and the selector wants app=web",
            "unlabelled … MissingLabel",
            "astray … WrongNetwork … blue",
            "unbound … NoAddresses",
            "leaving … Terminating",
            "in-pod … PodNotReady … default/starting",
            "in-old-pod … PodGone",
            "<script>.member … NotReady",
        ],
    );
    let status =
        world.cluster.plugin("status").expect(0, &["✗ network blue … NetworkNotFound", "✗ leaving … Terminating"]);
    let dot = world.cluster.plugin("graph --format dot").expect(0, &[r#"label="x\"]\\u{1b}[2J\\n<script>.member"#]);
    let mermaid = world.cluster.plugin("graph").expect(0, &["#60;script#62;.member"]);
    for answer in [why, status, dot, mermaid] {
        assert!(!answer.output.contains('\u{1b}') && !answer.output.contains("\n<script>"), "{answer:?}");
    }

    world.patch(TUNNEL, "typo", json!({"metadata": {"labels": {"app": "web"}}}));
    let service = world.wait_for_condition(SERVICE, "web", "Ready", "True/EndpointsAvailable");
    let listed: Vec<_> =
        items(&service["status"]["endpoints"]).iter().map(|endpoint| &endpoint["tunnelRef"]["name"]).collect();
    assert_eq!(world.cluster.plugin("why web -o json").expect(0, &[]).json()["endpoints"], json!(listed));
}

fn why_explains_a_service_ref(world: &World) {
    world.create(
        SERVICE,
        "db",
        json!({"spec": {"networkRef": {"name": "red"}, "serviceRef": {"namespace": "default", "name": "db"}}}),
    );
    let reason = wait::until_some("a condition", || {
        world.get(SERVICE, "db")["status"]["conditions"][0]["reason"].as_str().map(str::to_owned)
    });
    let why = world.cluster.plugin("why db");
    let why = why.expect(1, &[&format!("✗ service db … {reason}"), "leads to the Service default/db"]);
    assert!(!why.output.contains("gateway"), "{why:?}");
    let gateway = json!({
        "metadata": {"labels": {"vpc.apoxy.dev/role": "gateway", "vpc.apoxy.dev/network": "red"}},
        "spec": {"networkRef": {"name": "red"}, "relayRef": {"name": "other"}},
    });
    world.create(TUNNEL, "gateway-1", gateway);
    world.cluster.plugin("why db").expect(1, &["✗ gateway-1 … NoAddresses"]);
    world.cluster.plugin("why nothing").expect(2, &["there is no VPCService nothing"]);
    world.cluster.plugin("doctor").expect(1, &["✗ VPCService db: BridgingOff"]);
    world.delete(SERVICE, "db");
}

fn doctor_finds_each_fault(world: &World, mut manager: Role) {
    let as_relay = format!("doctor -n vpc-system --kubeconfig {}", world.cluster.kubeconfig_of("vpc-relay"));
    world
        .cluster
        .plugin(&as_relay)
        .expect(0, &["! some commands will fail … secrets", "! cannot check", "answers over UDP"]);

    world.create(NODE, "old", json!({"spec": {"networkRef": {"name": "red"}, "expiresAt": "2020-01-01T00:00:00Z"}}));
    manager.process.kill();
    world.create(RELAY, "dead", json!({"spec": {"addresses": ["192.0.2.1:6999"]}}));
    world.create(RELAY, "impostor", json!({"spec": {"addresses": ["127.0.0.1:6443"]}}));
    host::nft("table inet wall { chain in { type filter hook input priority 0; udp dport 6081 drop; }; }");
    world.cluster.kubectl(&["delete", "rolebinding", "vpc-relay", "-n", "vpc-system"]);
    let mut version = world.get(CRD, "vpcnetworks.vpc.apoxy.dev")["spec"]["versions"][0].take();
    version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
        .as_object_mut()
        .unwrap()
        .remove("defaultAction");
    world.patch(CRD, "vpcnetworks.vpc.apoxy.dev", json!({"spec": {"versions": [version]}}));
    let mut expired = rcgen::CertificateParams::default();
    expired.not_after = rcgen::date_time_ymd(2021, 1, 1);
    let expired = expired.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem();
    world.patch(SECRET, "vpc-xds-tls", json!({"data": {"tls.crt": BASE64_STANDARD.encode(expired)}}));

    let diagnosis = world.cluster.plugin("doctor -o json").expect(1, &[]).json();
    let with =
        |outcome: &'static str| items(&diagnosis["checks"]).iter().filter(move |check| check["outcome"] == outcome);
    for (outcome, message, cure) in [
        ("failed", "would drop spec.defaultAction", "kubectl apply -f crds/"),
        ("failed", "vpc-relay may not list/watch endpointslices", "helm upgrade"),
        ("failed", "has stopped renewing its Lease", "logs deployment/vpc-manager"),
        ("failed", "dead is not ready", "logs statefulset/vpc-relay"),
        ("failed", "dead at 192.0.2.1:6999 over TCP: Connection refused", "this TCP port"),
        ("failed", "impostor at 127.0.0.1:6443 over TCP: the TLS handshake failed", "pass TLS through"),
        ("passed", "relay-1 at 192.0.2.1:6081 answers over TCP", ""),
        ("failed", "relay-1 at 192.0.2.1:6081 over UDP: no answer", "this UDP port"),
        ("failed", "vpc-xds-tls expired at 2021-01-01", "renews it"),
        ("warning", "TunnelNode old expired", "kubectl vpc revoke old"),
    ] {
        let fits = |check: &Value| text(&check["message"]).contains(message) && text(&check["cure"]).contains(cure);
        assert!(with(outcome).any(fits), "no {message:?} in {diagnosis:#}");
    }
    assert!(with("failed").all(|check| !text(&check["cure"]).is_empty()));
}
