//! Tests what happens when somebody edits the objects that the manager and the relays write.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::discovery::{ENDPOINTS, OF_THE_SERVICE};
use crate::harness::{
    api::{
        CLAIM, Kind, LEADER_LEASE, LEASE, NAMESPACES, NETWORK, NODE, PROXY, RELAY, SECRET, SERVICE, SLICE, TUNNEL,
        items, text,
    },
    bridge::ALLOW_NETWORKS,
    host::{GATEWAY, Host},
    member::Member,
    site::{KUBE_SERVICE, KUBE_SLICE},
    wait,
    world::World,
};

const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
const SERVICE_NAME: &str = "kubernetes.io/service-name";
const OUR_SERVICE: &str = "vpc.apoxy.dev/service";
const KUBE_ENDPOINTS: Kind = Kind::v1("", "Endpoints").within("default");
const MANAGER_FLAGS: [&str; 3] = ["--bridge=on", "--endpoint-service=vpc-relay", "--claim-quarantine=1s"];

/// One object: the first of its kind with this name, or with these labels.
#[derive(Clone, Copy)]
struct Target(Kind, &'static str);

const MEMBERS: Target = Target(SLICE, "endpointslice.kubernetes.io/managed-by=vpc-manager.vpc.apoxy.dev");
const BACKENDS: Target = Target(SLICE, "endpointslice.kubernetes.io/managed-by=backends.vpc.apoxy.dev");
const PUBLISHED_SLICE: Target = Target(KUBE_SLICE, "kubernetes.io/service-name=web");
const PUBLISHED: Target = Target(KUBE_SERVICE, "web");
const DISCOVERY_SLICE: Target = Target(SLICE, OF_THE_SERVICE);
const MEMBERS_TUNNEL: Target = Target(TUNNEL, "app=web");
const RELAYS_LEASE: Target = Target(LEASE, "relay-relay-1");

impl Target {
    fn name(self, world: &World) -> String {
        if self.1.contains('=') { world.names(self.0, self.1).remove(0) } else { self.1.to_owned() }
    }

    fn edit(self, world: &World, patch: &Value) {
        match patch.get("status") {
            Some(status) => world.patch_status(self.0, &self.name(world), status.clone()),
            None => world.patch(self.0, &self.name(world), patch.clone()),
        }
    }
}

fn labels(labels: Value) -> Value {
    json!({"metadata": {"labels": labels}})
}

/// Returns one line for each object, without the fields that change when it is renewed or recreated.
fn everything(world: &World) -> BTreeSet<String> {
    let kinds = [NETWORK, SERVICE, NODE, PROXY, RELAY, LEASE, TUNNEL, CLAIM, SECRET, SLICE, ENDPOINTS];
    let kinds = kinds.into_iter().chain([KUBE_SERVICE, KUBE_SLICE, KUBE_ENDPOINTS]);
    let mut lines = BTreeSet::new();
    for mut object in kinds.flat_map(|kind| world.list(kind, "")) {
        let metadata = object["metadata"].take();
        let name = text(&metadata["name"]);
        let is_random = object.get("addressType").is_some() && metadata["labels"].get(OUR_SERVICE).is_some();
        let kept = ["labels", "annotations", "ownerReferences", "finalizers"].map(|field| &metadata[field]);
        for (part, field) in [("spec", "renewTime"), ("spec", "acquireTime"), ("spec", "namedSince")] {
            if let Some(time) = object.get_mut(part).and_then(|part| part.get_mut(field)) {
                *time = json!("some time");
            }
        }
        if object["spec"].get("holder").is_some() {
            object["spec"]["renewTime"] = Value::Null;
        }
        let conditions = object.pointer_mut("/status/conditions").and_then(Value::as_array_mut);
        for condition in conditions.into_iter().flatten() {
            (condition["lastTransitionTime"], condition["observedGeneration"]) = (Value::Null, Value::Null);
        }
        let line = json!([if is_random { "" } else { &name }, kept, object]).to_string();
        // A duplicate is an orphan too, so it gets a line of its own.
        if !lines.insert(line.clone()) {
            lines.insert(format!("another {line}"));
        }
    }
    lines
}

#[track_caller]
fn wait_for_repair(world: &World, settled: &BTreeSet<String>, after: &str) {
    wait::until_eq((after, Vec::new()), || {
        (after, everything(world).symmetric_difference(settled).cloned().collect::<Vec<_>>())
    });
}

/// Returns the edits to test. The edits in one row are made together, each to a different object.
fn table(claim: &'static str) -> Vec<Vec<(Target, Value)>> {
    let no_labels = labels(Value::Null);
    let no_owner = json!({"metadata": {"ownerReferences": null}});
    let nothing = json!({"metadata": {"labels": null, "ownerReferences": null}});
    let nameless = json!({"metadata": {"labels": {OUR_SERVICE: null}, "ownerReferences": null}});
    let each =
        |targets: &[Target], patch: &Value| targets.iter().map(|target| (*target, patch.clone())).collect::<Vec<_>>();
    let owned = [MEMBERS, BACKENDS, PUBLISHED_SLICE, PUBLISHED, DISCOVERY_SLICE, Target(ENDPOINTS, "vpc-relay")];
    let secrets = ["vpc-ca", "vpc-trust", "vpc-relay-tls", "vpc-xds-tls", "vpc-signing-keys", "vpc-network-red"];
    let secrets = secrets.into_iter().chain(["vpc-node-vm", "vpc-proxy-door"]).map(|name| Target(SECRET, name));
    let unowned: Vec<_> = secrets.chain([MEMBERS_TUNNEL, Target(CLAIM, claim), Target(CLAIM, "network-1")]).collect();
    let with_status = [(SERVICE, "web"), (NODE, "vm"), (PROXY, "door"), (RELAY, "relay-1")];
    let wrong_condition = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    let wrong_ca = json!({"stringData": {"ca.crt": "wrong"}});
    vec![
        [each(&owned, &no_labels), each(&unowned, &no_labels)].concat(),
        each(&owned, &no_owner),
        each(&owned, &nothing),
        each(&owned[..4], &nameless),
        each(&[MEMBERS, BACKENDS, PUBLISHED_SLICE, DISCOVERY_SLICE], &labels(json!({MANAGED_BY: "somebody"}))),
        each(&[MEMBERS, BACKENDS, PUBLISHED_SLICE, DISCOVERY_SLICE], &labels(json!({SERVICE_NAME: "other"}))),
        each(&[MEMBERS, BACKENDS, PUBLISHED_SLICE, DISCOVERY_SLICE], &json!({"endpoints": [], "ports": []})),
        vec![
            (MEMBERS, labels(json!({"vpc.apoxy.dev/network": "blue"}))),
            (BACKENDS, labels(json!({MANAGED_BY: "vpc-manager.vpc.apoxy.dev"}))),
            (PUBLISHED_SLICE, labels(json!({MANAGED_BY: "vpc-manager.vpc.apoxy.dev"}))),
            (PUBLISHED, json!({"spec": {"externalIPs": ["192.0.2.99"], "internalTrafficPolicy": "Local"}})),
            (Target(ENDPOINTS, "vpc-relay"), json!({"subsets": null})),
            (Target(RELAY, "relay-1"), json!({"spec": {"addresses": ["192.0.2.99:1"], "networkSelector": {}}})),
            (RELAYS_LEASE, json!({"metadata": {"annotations": null}, "spec": {"leaseDurationSeconds": 9999}})),
            (Target(CLAIM, claim), json!({"spec": {"names": ["other.member"]}})),
            (Target(SECRET, "vpc-trust"), wrong_ca.clone()),
            (Target(SECRET, "vpc-network-red"), wrong_ca),
            (Target(SECRET, "vpc-proxy-door"), json!({"metadata": {"annotations": null}, "data": {"run.sh": null}})),
            (Target(NODE, "vm"), json!({"metadata": {"finalizers": null}})),
            (Target(PROXY, "door"), json!({"metadata": {"finalizers": null}})),
        ],
        vec![
            (MEMBERS_TUNNEL, json!({"metadata": {"labels": {"vpc.apoxy.dev/role": "gateway"}}, "spec": {"zone": "z"}})),
            (RELAYS_LEASE, json!({"spec": {"holderIdentity": "somebody"}})),
        ],
        vec![(MEMBERS_TUNNEL, labels(json!({"vpc.apoxy.dev/relay": "other"})))],
        vec![(MEMBERS_TUNNEL, json!({"status": {"addresses": null, "ready": false}}))],
        vec![(Target(NETWORK, "red"), json!({"status": {"domain": "wrong.example"}}))],
        each(&with_status.map(|(kind, name)| Target(kind, name)), &wrong_condition),
    ]
}

pub fn each_is_undone_and_leaves_no_orphan_also_if_no_manager_ran_at_the_time() {
    let world = World::start_at(GATEWAY);
    world.grant_bridging("endpointslices");
    let mut manager = world.manager(&MANAGER_FLAGS);
    let flags = ["--endpoint-reconciler=lease", "--endpoint-ip=192.0.2.1", "--lease-renew-interval=1s"];
    let relay = world.relay("relay-1", &flags);
    let red = world.network("red", json!({}));
    let (member, _udp) = Member::up_with(&red, "vm", 1, &json!({"labels": {"app": "web"}}));
    world.patch(NAMESPACES, "default", json!({"metadata": {"annotations": {ALLOW_NETWORKS: "red"}}}));
    let spec = json!({
        "networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}},
        "ports": [{"port": 80}], "publish": {"namespace": "default", "name": "web"},
    });
    world.create(SERVICE, "web", json!({"spec": spec}));
    world.stand_in_service("red", &Host::new("backend"));
    world.service_ref("db", "red", json!({"namespace": "default", "name": "db", "port": "sql"}));
    world.create(PROXY, "door", json!({}));
    world.node("vm", "red", json!({}));
    // This Secret belongs to a user, but has a name like those of the manager's Secrets.
    world.create(SECRET, "vpc-proxy-certificate", json!({}));
    world.wait_for_event("door", "NoReplicas");
    world.wait_for_condition(SERVICE, "web", "Ready", "True/EndpointsAvailable");
    world.wait_for_condition(SERVICE, "db", "Ready", "False/NoGateway");
    wait::until("the relay to be listed", || {
        super::discovery::listed(&world)[1].len() == 1
            && items(&world.get(NODE, "vm")["status"]["addresses"]).len() == 1
    });
    let settled = everything(&world);

    for row in table(format!("network-1-index-{}", member.index).leak()) {
        row.iter().for_each(|(target, patch)| target.edit(&world, patch));
        wait_for_repair(
            &world,
            &settled,
            &json!(row.iter().map(|(it, patch)| (it.1, patch)).collect::<Vec<_>>()).to_string(),
        );
    }
    assert_eq!(relay.metric(r#"vpc_relay_joins_total{result="Admitted"}"#), 1);
    assert_eq!(relay.metric("vpc_relay_members"), 1);

    // Kubernetes' controllers create these objects when a Service gets a selector.
    let theirs = json!({SERVICE_NAME: "web", MANAGED_BY: "endpointslice-controller.k8s.io"});
    PUBLISHED.edit(&world, &json!({"spec": {"selector": {"app": "other"}}}));
    world.create(KUBE_ENDPOINTS, "web", json!({}));
    world.create(KUBE_SLICE, "web-x7k2p", json!({"metadata": {"labels": theirs}, "addressType": "IPv4"}));
    wait_for_repair(&world, &settled, "a selector");

    world.network("gone", json!({}));
    manager.process.terminate();
    let (gone, presence) = (Target(SECRET, "vpc-network-gone"), "vpc-manager-0123456789abcdef");
    for target in [MEMBERS, BACKENDS, PUBLISHED_SLICE, PUBLISHED, DISCOVERY_SLICE, Target(CLAIM, "network-1"), gone] {
        target.edit(&world, &labels(Value::Null));
    }
    world.delete(NETWORK, "gone");
    world.create(LEADER_LEASE, presence, json!({}));
    let manager = world.manager(&MANAGER_FLAGS);
    wait_for_repair(&world, &settled, "edits with no manager");
    // The unlabelled Lease only has to be watched. Another test covers the 15 s wait for its removal.
    assert_eq!(
        manager.metric(r#"vpc_watch_objects{kind="Lease",state="readable"}"#),
        3,
        "a Lease with no label is lost"
    );
}
