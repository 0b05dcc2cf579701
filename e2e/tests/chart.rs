//! Tests the chart's text, and the objects that its values produce on an API server. The `pods` module runs it.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{
    api::{Kind, NAMESPACE, RELAY},
    process::try_run,
    sandbox::{self, repository, tool},
    wait,
    world::{DATAPLANE, World},
};

const EVERYTHING: &str =
    "monitoring.podMonitors.enabled=true,monitoring.alerts.enabled=true,monitoring.dashboard.enabled=true";

fn render(flags: &[&str]) -> Result<String, String> {
    let mut helm = Command::new(tool("helm"));
    helm.current_dir(repository()).args(["template", "vpc-operator", "charts/vpc-operator", "--kube-version=1.34.0"]);
    try_run(helm.args(["--namespace", NAMESPACE]).args(flags))
}

pub fn it_renders_the_same_bytes_twice_and_names_a_bad_value() {
    let flags = ["--set", EVERYTHING, "--values=charts/vpc-operator/examples/eks.yaml"];
    assert_eq!(render(&flags).unwrap(), render(&flags).unwrap());
    let on_eks = render(&flags).unwrap();
    for drain in ["{name: VPC_DRAIN_TIMEOUT, value: 195s}", "terminationGracePeriodSeconds: 210"] {
        assert!(on_eks.contains(drain), "a relay does not wait for its successor's load balancer: no {drain}");
    }
    assert!(!on_eks.contains("port: 6082") && !on_eks.contains("nodePort"), "only k3s needs those");
    let all_roles =
        render(&["--set=bridge.enabled=true,node.enabled=true,node.networks={red},devices.enabled=true"]).unwrap();
    assert_eq!(
        all_roles.matches("emptyDir:").count(),
        all_roles.matches("emptyDir: {medium: Memory").count(),
        "one on disk keeps Cluster Autoscaler from removing a node"
    );
    for (value, named) in [
        ("relay.expose.type=Ingress", "/relay/expose/type"),
        ("relay.replica=3", "replica"),
        ("manager.replicas=-1", "/manager/replicas"),
        ("relay.expose.addresses={no-port}", "/relay/expose/addresses"),
        ("relay.expose.type=HostPort,relay.expose.port=443", "/relay/expose/port"),
        ("manager.hostPorts.webhook=443", "/manager/hostPorts/webhook"),
        ("node.services=all", "/node/apiServer"),
        ("devices.endpoint=no-port", "/devices/endpoint"),
        ("image.repository=", "/image/repository"),
        ("logLevel=loud", "/logLevel"),
    ] {
        let error = render(&["--set", value]).unwrap_err();
        assert!(error.contains(named), "{value}: {error}");
    }
}

pub fn the_api_server_takes_each_set_of_values_and_a_relay_follows_its_load_balancer() {
    let world = World::start();
    let placement = json!({
        "priorityClassName": "high", "nodeSelector": {"pool": "edge"}, "podLabels": {"a": "b"}, "podAnnotations": {"c": "d"},
        "tolerations": [{"operator": "Exists"}], "affinity": {"nodeAffinity": {}}, "extraArgs": ["--log-level=debug"],
        "topologySpreadConstraints": [{"topologyKey": "rack", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}],
    });
    let image = json!({"digest": format!("sha256:{:064}", 0), "pullSecrets": ["registry"]});
    let mut values = json!({"image": image, "manager": placement, "relay": placement, "sidecar": {"enabled": false}});
    values["devices"] = placement;
    values["devices"]["enabled"] = json!(true);
    let values = format!("--values={}", sandbox::write("values.json", values.to_string()));
    for flags in [
        &values,
        "--set=node.enabled=true,node.services=all,node.apiServer=https://10.0.0.1:6443,node.tuneConntrack=true",
        "--set=relay.expose.type=HostPort,devices.enabled=true,sidecar.privileged=true,monitoring.dashboard.enabled=true",
        "--set=relay.expose.type=NodePort,relay.expose.addresses={$(POD_NAME).example.com:6081}",
        "--values=charts/vpc-operator/examples/gke.yaml",
        "--values=charts/vpc-operator/examples/eks.yaml",
    ] {
        let manifests = sandbox::write("manifests.yaml", render(&[flags, "--skip-tests"]).unwrap());
        world.cluster.kubectl(&["apply", "--server-side", "--force-conflicts", "--dry-run=server", "-f", &manifests]);
    }

    let upgrade = ["upgrade", "vpc-operator", "charts/vpc-operator", "-n", NAMESPACE];
    world
        .cluster
        .helm(&[&upgrade[..], &["--set=relay.expose.type=LoadBalancer,relay.expose.port=443"]].concat())
        .unwrap();
    let _manager = world.manager(&[]);
    let relay = world.relay("vpc-relay-1", &["--advertise-service=vpc-relay-1", "--internal-ip=10.0.0.1,fd00::1"]);
    relay.process.wait_for_log("has no load balancer address yet");
    let balance = |ingress: Value| {
        let service = Kind::v1("", "Service").within(NAMESPACE);
        world.patch_status(service, "vpc-relay-1", json!({"loadBalancer": {"ingress": [ingress]}}));
    };
    for (ingress, address) in
        [(json!({"ip": "192.0.2.7"}), "192.0.2.7:443"), (json!({"hostname": "lb.test"}), "lb.test:443")]
    {
        balance(ingress);
        let spec =
            json!({"addresses": ["192.0.2.1:6081", address], "internalAddresses": ["10.0.0.1:6081", "[fd00::1]:6081"]});
        wait::until_eq(spec, || world.get(RELAY, "vpc-relay-1")["spec"].take());
    }

    let ready = Command::new(DATAPLANE).args(["ready", "127.0.0.1:1"]).output().unwrap();
    assert!(!ready.status.success() && ready.stdout.starts_with(b"cannot ask 127.0.0.1:1"));
}
