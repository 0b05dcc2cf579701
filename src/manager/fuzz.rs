//! Fuzz targets for the input that the manager receives from the webhook's callers and from Envoys.

use serde_json::{Value, json};
use vpc_types::fuzz::{Target, texts};

use super::{
    injector::Template,
    xds::subscriptions::{backend_of, cluster_name},
};

const PODS: &[&str] = &[
    r#"{"spec":{"containers":[{"name":"a"}]}}"#,
    r#"{"metadata":{"annotations":{"vpc.apoxy.dev/mode":"userspace","vpc.apoxy.dev/forward":"1=a:2, 3=b:4/udp"}},
        "spec":{"containers":[{"name":"a","env":[{"name":"b"}],"ports":[{"containerPort":80}]}],"volumes":[]}}"#,
    r#"{"metadata":{"annotations":{"vpc.apoxy.dev/cpu-request":"1.5","vpc.apoxy.dev/exit-node":"a"}},
        "spec":{"containers":[{"name":"a","resources":{"limits":{"cpu":"2","memory":"1Gi"}}}]}}"#,
];

pub const TARGETS: &[Target] = &[
    Target { name: "sidecar", check: pod, examples: || texts(PODS) },
    Target { name: "cluster_name", check: cluster, examples: || texts(&["vpcservice/web/80"]) },
];

fn cluster(input: &[u8]) -> bool {
    let Some(backend) = backend_of(&String::from_utf8_lossy(input)) else { return false };
    assert_eq!(backend_of(&cluster_name(&backend)), Some(backend));
    true
}

/// Fuzzes sidecar injection. Text mutation seldom changes a value's type, so parts of the pod are also replaced by a
/// number.
fn pod(input: &[u8]) -> bool {
    let Ok(pod) = serde_json::from_slice::<Value>(input) else { return false };
    for place in ["", "/metadata", "/metadata/annotations", "/spec", "/spec/containers", "/spec/containers/0"] {
        let mut odd = pod.clone();
        if odd.pointer_mut(place).map(|value| *value = json!(1)).is_some() {
            inject(&odd);
        }
    }
    inject(&pod)
}

/// Checks that the agent becomes the first init container, and that a second injection changes nothing.
fn inject(pod: &Value) -> bool {
    let template = Template { image: "i".into(), relays: vec!["r:1".into()], patch: json!({}), privileged: false };
    let Ok((once, _)) = template.inject(pod, "red", "pem", &[]) else { return false };
    assert_eq!(once["spec"]["initContainers"][0]["name"], "vpc-agent");
    assert_eq!(template.inject(&once, "red", "pem", &[]).unwrap().0, once);
    true
}

#[test]
fn every_parser_keeps_its_properties() {
    vpc_types::fuzz::run_seeded(TARGETS);
}
