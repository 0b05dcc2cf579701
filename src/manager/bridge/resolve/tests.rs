//! Tests how Service ports resolve to pods and nodes.

use serde_json::{Value, from_value, json};
use vpc_api::bridge::READINESS_GATE;

use super::*;

fn merged<T: serde::de::DeserializeOwned>(mut base: Value, changes: &Value) -> T {
    json_patch::merge(&mut base, changes);
    from_value(base).unwrap()
}

fn reference(changes: Value) -> ServiceRef {
    merged(json!({"namespace": "shop", "name": "db", "port": "sql"}), &changes)
}

fn service(spec: Value) -> Service {
    let ports = json!([{"name": "sql", "port": 5432, "targetPort": 6000, "nodePort": 30001}]);
    merged(json!({"spec": {"type": "NodePort", "ports": ports}}), &json!({"spec": spec}))
}

fn endpoint(pod: &str, changes: Value) -> Value {
    let address = format!("10.0.0.{}", pod.as_bytes()[0]);
    merged(
        json!({"addresses": [address], "conditions": {"ready": false}, "targetRef": {"kind": "Pod", "name": pod}}),
        &changes,
    )
}

fn slice(endpoints: Vec<Value>) -> EndpointSlice {
    from_value(json!({"addressType": "IPv4", "ports": [{"name": "sql", "port": 6000}], "endpoints": endpoints}))
        .unwrap()
}

/// Builds a pod from the markers in its name: `-starting`, `-gated` (our gate), `-held` (another gate), `-done`,
/// `-host` (hostNetwork), `-declared` (declares the target port) and `@node`.
fn pod(key: &str) -> Option<Pod> {
    let (namespace, name) = key.split_once('/').filter(|(_, name)| !name.contains("missing"))?;
    let gates =
        [("-gated", READINESS_GATE), ("-held", "example.com/warm")].into_iter().filter(|(mark, _)| name.contains(mark));
    let spec = json!({
        "nodeName": name.split_once('@').map_or("ready", |(_, node)| node),
        "hostNetwork": name.contains("-host"),
        "containers": [{"ports": [{"containerPort": if name.contains("-declared") { 6000 } else { 80 }}]}],
        "readinessGates": gates.map(|(_, gate)| json!({"conditionType": gate})).collect::<Vec<_>>(),
    });
    let ready = if name.contains("-starting") { "False" } else { "True" };
    let status = json!({
        "conditions": [{"type": "ContainersReady", "status": ready}],
        "phase": if name.contains("-done") { "Succeeded" } else { "Running" },
        "podIPs": [{"ip": format!("10.0.0.{}", name.as_bytes()[0])}, {"ip": "fd00::1"}],
    });
    from_value(json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec, "status": status})).ok()
}

fn resolve(service: &Service, wanted: &ServiceRef, slices: &[EndpointSlice]) -> Resolution {
    let readiness = |node: &str| match node {
        "ready" => Some(Readiness::Ready),
        "silent" => Some(Readiness::Unknown),
        "broken" => Some(Readiness::NotReady),
        _ => None,
    };
    pods(service, find_port(service, wanted, None).unwrap(), wanted, &slices.iter().collect::<Vec<_>>(), pod, readiness)
}

fn names(backends: &[Backend]) -> Vec<&str> {
    backends.iter().map(|backend| backend.target.name.as_str()).collect()
}

#[test]
fn each_kind_of_pod_endpoint_has_its_outcome() {
    let ready = |value: Value| json!({"conditions": {"ready": value}});
    let terminating = json!({"conditions": {"terminating": true, "serving": true}});
    for (name, changes, expected) in [
        ("a", json!({"targetRef": null, "conditions": null}), "skip"),
        ("a", json!({"targetRef": {"kind": "Node"}, "conditions": null}), "skip"),
        ("a", json!({"addresses": [], "conditions": null}), "skip"),
        ("missing", ready(json!(true)), "may become ready"),
        ("a", json!({"targetRef": {"namespace": "shop"}}), "ready"),
        ("a", json!({"targetRef": {"namespace": "bank"}, "conditions": null}), "skip"),
        ("a", json!({"addresses": ["10.0.0.1"], "conditions": null}), "skip"),
        ("a-done", ready(json!(true)), "skip"),
        ("a-host", ready(json!(true)), "skip"),
        ("a-host-declared", ready(json!(true)), "ready"),
        ("a-starting@gone", ready(json!(true)), "ready"),
        ("a-starting@gone", ready(Value::Null), "ready"),
        ("a-starting", json!({}), "skip"),
        ("a-starting-gated", json!({}), "may become ready"),
        ("a@gone", json!({}), "skip"),
        ("a-gated", json!({}), "ready"),
        ("a", json!({}), "ready"),
        ("a", terminating.clone(), "draining"),
        ("a", json!({"conditions": {"terminating": true, "serving": false}}), "skip"),
        ("a@silent", json!({}), "unknown"),
        ("a@silent", terminating, "unknown"),
        ("a@broken", json!({}), "skip"),
        ("a-held", json!({}), "skip"),
        ("a-held-gated", json!({}), "may become ready"),
    ] {
        let slices = [slice(vec![endpoint(name, changes.clone())])];
        let [closed, open] =
            [false, true].map(|open| resolve(&service(json!({})), &reference(json!({"failOpen": open})), &slices));
        let outcome = match (closed.backends.len(), open.backends.len(), open.draining.len(), open.may_become_ready) {
            (0, 0, 0, false) => "skip",
            (0, 0, 0, true) => "may become ready",
            (1, 1, 0, false) => "ready",
            (0, 1, 0, false) => "unknown",
            (0, 0, 1, false) => "draining",
            other => panic!("{name} {changes}: {other:?}"),
        };
        assert_eq!(outcome, expected, "{name} {changes}");
    }
}

#[test]
fn unknown_pods_stand_in_by_default_and_are_never_mixed_with_ready_ones() {
    let found = |pods: &[&str]| {
        let slices = [slice(pods.iter().map(|pod| endpoint(pod, json!({}))).collect())];
        names(&resolve(&service(json!({})), &reference(json!({})), &slices).backends).join(" ")
    };
    assert_eq!([found(&["a@silent", "b"]), found(&["a@silent"]), found(&[])], ["b", "a@silent", ""]);
}

#[test]
fn a_pod_in_several_slices_is_one_backend_in_the_services_own_family() {
    let ipv6 =
        EndpointSlice { address_type: "IPv6".into(), ..slice(vec![endpoint("a", json!({"addresses": ["fd00::1"]}))]) };
    let slices = [slice(vec![endpoint("a", json!({}))]), slice(vec![endpoint("a", json!({}))]), ipv6];
    for (family, address) in [("IPv4", "10.0.0.97:6000"), ("IPv6", "[fd00::1]:6000")] {
        let backends = resolve(&service(json!({"ipFamilies": [family]})), &reference(json!({})), &slices).backends;
        assert_eq!(backends.iter().map(|backend| backend.at.to_string()).collect::<Vec<_>>(), [address]);
    }
}

#[test]
fn a_slice_that_another_service_owns_gives_no_backend() {
    let mut service = service(json!({}));
    service.metadata.uid = Some("ours".into());
    for (uid, count) in [("ours", 1), ("theirs", 0)] {
        let mut slice = slice(vec![endpoint("a", json!({}))]);
        let owners = json!([{"apiVersion": "v1", "kind": "Service", "name": "db", "uid": uid}]);
        slice.metadata.owner_references = from_value(owners).unwrap();
        assert_eq!(resolve(&service, &reference(json!({})), &[slice]).backends.len(), count);
    }
}

#[test]
fn a_named_port_takes_its_own_slice_ports_and_an_unnamed_one_all() {
    let mut both = slice(vec![endpoint("a", json!({"addresses": ["10.0.0.97", "10.0.0.2"]}))]);
    both.ports = from_value(json!([{"name": "sql", "port": 6000}, {"name": "admin", "port": 7000}])).unwrap();
    let found = |name: Value| {
        let service = service(json!({"ports": [{"name": name, "port": 5432}]}));
        let backends = resolve(&service, &reference(json!({"port": 5432})), std::slice::from_ref(&both)).backends;
        backends.iter().map(|backend| backend.at.to_string()).collect::<Vec<_>>()
    };
    assert_eq!(found(json!("sql")), ["10.0.0.97:6000"]);
    assert_eq!(found(Value::Null), ["10.0.0.97:6000", "10.0.0.97:7000"]);
}

#[test]
fn a_port_is_found_by_name_or_number_and_never_by_its_target() {
    let ports = json!([
        {"name": "sql", "port": 5432, "targetPort": 6000}, {"name": "tcp", "port": 53},
        {"name": "udp", "port": 53, "protocol": "UDP"}, {"name": "sctp", "port": 9, "protocol": "SCTP"},
    ]);
    let several = service(json!({"ports": ports}));
    let find = |service, port: Value, protocol| match find_port(service, &reference(json!({"port": port})), protocol) {
        Ok(port) => port.name.clone().unwrap(),
        Err((reason, _)) => reason.to_owned(),
    };
    for (port, protocol, expected) in [
        (json!("sql"), None, "sql"),
        (json!(5432), None, "sql"),
        (json!(6000), None, "BackendNotFound"),
        (json!("5432"), None, "BackendNotFound"),
        (Value::Null, None, "BackendNotFound"),
        (json!(53), None, "tcp"),
        (json!(53), Some("UDP"), "udp"),
        (json!("sql"), Some("UDP"), "BackendUnusable"),
        (json!(9), None, "BackendUnusable"),
    ] {
        assert_eq!(find(&several, port.clone(), protocol), expected, "{port}");
    }
    assert_eq!(find(&service(json!({})), Value::Null, None), "sql");
}

#[test]
fn each_subset_of_an_endpoints_object_acts_as_a_slice() {
    let address =
        |pod: &str| json!({"ip": format!("10.0.0.{}", pod.as_bytes()[0]), "targetRef": {"kind": "Pod", "name": pod}});
    let endpoints = from_value(json!({"subsets": [
        {"ports": [{"name": "sql", "port": 1}], "addresses": [address("a-starting")], "notReadyAddresses": [address("b-starting")]},
        {"ports": [{"name": "sql", "port": 2}], "notReadyAddresses": [address("c-gated")]},
    ]}));
    let backends = resolve(&service(json!({})), &reference(json!({})), &as_slices(&endpoints.unwrap())).backends;
    assert_eq!((names(&backends), backends[1].at.port()), (vec!["a-starting", "c-gated"], 2));
}

fn node(name: &str, changes: Value) -> Node {
    let addresses = json!([
        {"type": "ExternalIP", "address": "192.0.2.1"}, {"type": "InternalIP", "address": format!("10.1.0.{}", name.as_bytes()[0])},
    ]);
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}], "addresses": addresses});
    merged(json!({"metadata": {"name": name}, "status": status}), &changes)
}

fn on_nodes(spec: Value, wanted: Value, all: &[Node]) -> Result<Vec<Backend>, &'static str> {
    let (service, wanted) = (service(spec), reference(wanted));
    let resolution = nodes(&service, find_port(&service, &wanted, None).unwrap(), &wanted, all.iter());
    resolution.map(|resolution| resolution.backends).map_err(|(reason, _)| reason)
}

#[test]
fn nodes_are_taken_by_the_default_selector_the_users_and_their_suitability() {
    let label = |key: &str, value: &str| json!({"metadata": {"labels": {key: value}}});
    let taint = |key: &str, effect: &str| json!({"spec": {"taints": [{"key": key, "effect": effect}]}});
    let mut cases = vec![
        (json!({}), true),
        (label("eks.amazonaws.com/compute-type", "fargate"), false),
        (label("eks.amazonaws.com/compute-type", "ec2"), true),
        (label("node-role.kubernetes.io/control-plane", ""), true),
        (label("pool", "batch"), false),
        (json!({"spec": {"unschedulable": true}}), true),
        (taint("ToBeDeletedByClusterAutoscaler", "PreferNoSchedule"), false),
        (taint("karpenter.sh/disrupted", "NoSchedule"), false),
        (taint("karpenter.sh/disrupted", "NoExecute"), true),
        (json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}), false),
        (json!({"status": {"conditions": []}}), false),
        (json!({"status": {"addresses": []}}), false),
    ];
    cases.extend(EXCLUDING_LABELS.map(|key| (label(key, ""), false)));
    let selector =
        json!({"nodeSelector": {"matchExpressions": [{"key": "pool", "operator": "NotIn", "values": ["batch"]}]}});
    for (changes, is_taken) in cases {
        let backends = on_nodes(json!({}), selector.clone(), &[node("a", changes.clone())]).unwrap();
        let found: Vec<_> = backends.iter().map(|backend| backend.at.to_string()).collect();
        assert_eq!(found, Vec::from_iter(is_taken.then_some("10.1.0.97:30001")), "{changes}");
    }
}

#[test]
fn silent_nodes_count_only_when_no_node_is_ready_and_it_fails_open() {
    let all =
        [node("a", json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}})), node("b", json!({}))];
    let found = |open: bool, all| names(&on_nodes(json!({}), json!({"failOpen": open}), all).unwrap()).join(" ");
    assert_eq!([found(true, &all), found(true, &all[..1]), found(false, &all[..1])], ["b", "a", ""]);
}

#[test]
fn a_node_with_a_strange_provider_id_has_no_instance_and_still_serves() {
    let cases = [
        ("aws:///us-west-2a/i-0abc", Some("i-0abc")),
        ("eks-hybrid:///us-west-2/cluster/mi-0abc", Some("hybrid-mi-0abc")),
        ("eks-hybrid:///us-west-2/cluster/i-0abc", None),
        ("gce://project/zone/name", None),
        ("aws:///us-west-2a/", None),
        ("", None),
    ];
    let all: Vec<_> = ('a'..)
        .zip(cases)
        .map(|(name, (id, _))| node(&name.to_string(), json!({"spec": {"providerID": id}})))
        .collect();
    let backends = on_nodes(json!({}), json!({}), &all).unwrap();
    assert_eq!(
        backends.iter().map(|backend| backend.instance_id.as_deref()).collect::<Vec<_>>(),
        cases.map(|(_, id)| id)
    );
}

#[test]
fn node_ports_need_a_service_that_has_them() {
    let outcome = |spec| on_nodes(spec, json!({}), &[node("a", json!({}))]).map(|backends| backends.len());
    assert_eq!(outcome(json!({"type": "LoadBalancer"})), Ok(1));
    assert_eq!(outcome(json!({"type": "ClusterIP"})), Err("BackendUnusable"));
    for node_port in [json!(0), Value::Null] {
        let ports = json!([{"name": "sql", "port": 1, "nodePort": node_port}]);
        assert_eq!(outcome(json!({"type": "LoadBalancer", "ports": ports})), Err("BackendUnusable"));
    }
}
