//! Tests two nodes under load during a drain, an upgrade, a rollout and the loss of one node.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use serde_json::json;

use super::{CHART, create_pod, helm};
use crate::harness::{
    api::{Kind, NAMESPACE, NAMESPACES, RELAY, SERVICE, TUNNEL, text},
    bridge::{ALLOW_NETWORKS, GATE},
    host::{self, Host},
    lan,
    load::{Load, Request},
    pods::{APP_IMAGE, NODE_NAME, POD, Pods},
    site::KUBE_SERVICE,
    traffic,
    wait::{self, TIMEOUT},
    world::Role,
};

const VALUES: &str = "relay.expose.type=NodePort,sidecar.enabled=false,bridge.enabled=true,node.enabled=true,\
    node.networks={red},node.podCIDRs={10.244.0.0/16}";
const DIRECT_PEERS: &str = r#"vpc_agent_paths{path="direct"}"#;
const GRACE: Duration = Duration::from_secs(3);

pub fn no_request_fails_in_a_drain_an_upgrade_or_a_rollout_nor_from_three_seconds_after_a_nodes_loss() {
    let mut pods = Pods::with_nodes(2);
    create_backends(&pods);
    helm(&pods, "install", CHART, VALUES);
    assert_spread(&pods);
    let red = pods.network("red", json!({"serviceAccounts": [{"namespace": NAMESPACE, "name": "vpc-node"}]}));
    pods.service_ref("web", "red", json!({"namespace": "default", "name": "web", "port": 80}));
    let published = publish(&pods);
    let relay = text(&pods.get(RELAY, "vpc-relay-0")["spec"]["addresses"][0]);
    let [direct, relayed, userspace, vm] = ["direct", "relayed", "userspace", "vm"].map(Host::new);
    let agents = [
        (&direct, None),
        (&relayed, Some("--no-direct")),
        (&userspace, Some("--userspace")),
        (&vm, Some("--label=app=vm")),
    ]
    .map(|(host, flag)| {
        let mut command = red.agent_command(host);
        command.env_remove("VPC_NO_DIRECT").args(["--relay", &relay]).args(flag);
        Role::with_admin_address(&host.name, &mut command, host.address.into())
    });
    traffic::serve_pages(&vm);
    lan::tell_source(&vm, 22);

    let vips = pods.wait_for_condition(SERVICE, "web", "Ready", "True/EndpointsAvailable")["status"]["vips"].take();
    let web = SocketAddr::new(text(&vips[1]).parse().unwrap(), 80);
    let address = text(&pods.wait_until_ready("default", "client")["status"]["podIP"]).parse().unwrap();
    let client = || pods.nodes[0].network_of(address);
    let loads = [
        Load::start("a member with direct paths", direct.network(), Request::Page(web)),
        Load::start("a relayed member", relayed.network(), Request::Page(web)),
        Load::start("a userspace member", userspace.network(), Request::ProxiedPage(web)),
        Load::start("a pod that calls a member", client(), Request::Page((published, 80).into())),
    ];
    let mut open = wait::until_some("the published service", || {
        host::enter(&client(), || TcpStream::connect_timeout(&(published, 22).into(), GRACE).ok())
    });
    let node_address = lan::ask(&mut open, TIMEOUT).unwrap();
    pods.cluster.kubectl(&["rollout", "status", "deployment/web", "--timeout=90s"]);
    let started = Load::wait_until_steady(&loads);
    wait::until_eq((2, 0), || (agents[0].metric(DIRECT_PEERS), agents[1].metric(DIRECT_PEERS)));

    pods.cluster.kubectl(&["drain", "node-2", "--ignore-daemonsets", "--delete-emptydir-data", "--timeout=120s"]);
    pods.cluster.kubectl(&["uncordon", "node-2"]);
    Load::assert_none_failed(&loads, started, "a drain");
    wait_for_doctor(&pods, 1, &["✗ the gateways … share a node, node-1, although node-2 has none"]);

    let started = Instant::now();
    pods.cluster.kubectl(&["rollout", "restart", "deployment/web"]);
    helm(&pods, "upgrade", CHART, &format!("{VALUES},logFormat=json"));
    for (namespace, workload) in
        [("default", "deployment/web"), (NAMESPACE, "daemonset/vpc-node"), (NAMESPACE, "statefulset/vpc-relay")]
    {
        pods.cluster.kubectl(&["-n", namespace, "rollout", "status", workload, "--timeout=120s"]);
    }
    assert_spread(&pods);
    Load::assert_none_failed(&loads, started, "an upgrade and a rollout");
    assert_eq!(lan::ask(&mut open, TIMEOUT).unwrap(), node_address);
    let mut new = host::enter(&client(), || TcpStream::connect((published, 22)).unwrap());
    assert_eq!(lan::ask(&mut new, TIMEOUT).unwrap(), node_address);

    // Each machine must have found the new relays, or it could lose its only relay with the node.
    for name in ["direct", "relayed", "userspace", "vm"] {
        wait::until_eq(2, || pods.names(TUNNEL, &format!("tunnel.apoxy.dev/name={name}")).len());
    }
    wait_for_doctor(&pods, 0, &[]);
    let lost = Instant::now();
    pods.nodes[1].power_off();
    Load::assert_none_failed(&loads, lost + GRACE, "a node's loss");
    wait_for_doctor(&pods, 1, &["✗ network red lacks 1 gateway … node-2", "✗ vpc-relay-"]);
    assert_eq!(lan::ask(&mut open, TIMEOUT).unwrap(), node_address);
}

#[track_caller]
fn wait_for_doctor(pods: &Pods, code: i32, lines: &[&str]) {
    wait::until_eq(None::<String>, || {
        let answer = pods.cluster.plugin("doctor");
        ((answer.code, answer.lacks(lines)) != (code, None)).then_some(answer.output)
    });
}

/// Waits for the old pods to go, and asserts that each role's pods are on different nodes.
#[track_caller]
fn assert_spread(pods: &Pods) {
    for role in ["manager", "relay", "gateway", "node"] {
        let replicas = wait::until_some(&format!("two pods of the {role}"), || {
            let replicas = pods.list(POD.within(NAMESPACE), &format!("app.kubernetes.io/component={role}"));
            Some(replicas).filter(|replicas| replicas.len() == 2)
        });
        let nodes: BTreeSet<_> = replicas.iter().map(|pod| text(&pod["spec"]["nodeName"])).collect();
        assert_eq!(nodes.len(), 2, "the pods of the {role} share a node");
    }
}

/// Creates an application that is configured for graceful rollouts, and a client pod on the first node.
fn create_backends(pods: &Pods) {
    let selector = json!({"matchLabels": {"app": "web"}});
    let serve = "cd /tmp && echo hello from $(hostname) > index.html && exec httpd -f -p 8080";
    let apart = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": selector, "matchLabelKeys": ["pod-template-hash"]});
    let spec = json!({
        "readinessGates": [{"conditionType": GATE}],
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]}},
        "containers": [{
            "name": "app", "image": APP_IMAGE, "command": ["sh", "-c", serve],
            "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 10},
            // Without a CPU request, the container would get no processor time on a busy machine.
            "resources": {"requests": {"cpu": "400m"}},
            // BusyBox does not finish open requests when it is stopped.
            "lifecycle": {"preStop": {"sleep": {"seconds": 8}}},
        }],
    });
    let deployment = json!({
        "replicas": 2, "strategy": {"rollingUpdate": {"maxUnavailable": 0}}, "selector": selector,
        "template": {"metadata": {"labels": {"app": "web"}}, "spec": spec},
    });
    pods.create(Kind::v1("apps", "Deployment").within("default"), "web", json!({"spec": deployment}));
    let service = json!({"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]});
    pods.create(KUBE_SERVICE, "web", json!({"metadata": {"annotations": {ALLOW_NETWORKS: "red"}}, "spec": service}));
    let client = json!({"nodeName": NODE_NAME, "containers": [{"name": "a", "image": APP_IMAGE}]});
    create_pod(pods, "default", "client", json!({"spec": client}));
}

/// Returns the cluster IP that leads to the member `vm`.
fn publish(pods: &Pods) -> IpAddr {
    pods.patch(NAMESPACES, "default", json!({"metadata": {"annotations": {ALLOW_NETWORKS: "red"}}}));
    let spec = json!({
        "networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "vm"}},
        "ports": [{"name": "http", "port": 80}, {"name": "open", "port": 22}], "publish": {"namespace": "default", "name": "vm"},
    });
    pods.create(SERVICE, "vm", json!({"spec": spec}));
    pods.wait_for_condition(SERVICE, "vm", "Published", "True/ServiceCreated");
    text(&pods.get(KUBE_SERVICE, "vm")["spec"]["clusterIP"]).parse().unwrap()
}
