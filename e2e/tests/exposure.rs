//! Tests the ports that the chart gives to relays.

use std::{net::Ipv4Addr, process::Command};

use serde_json::{Value, json};

use crate::harness::{
    api::{Kind, NAMESPACE, items},
    cluster::{Cluster, Layout},
    process::run,
    sandbox::tool,
};

const SERVICE: Kind = Kind::v1("", "Service").within(NAMESPACE);

pub fn relays_get_lasting_node_ports_and_on_k3s_distinct_ports_and_keep_those_that_work() {
    let version = run(Command::new(tool("kube-apiserver")).arg("--version"));
    let flags = vec![format!("--version={}+k3s1", version.split_whitespace().last().unwrap())];
    let cluster = Cluster::start_with(Layout { flags, ..Layout::at(Ipv4Addr::LOCALHOST) });
    let try_apply = |values: &str| {
        let upgrade = ["upgrade", "--install", "vpc-operator", "charts/vpc-operator", "--create-namespace"];
        cluster.helm(&[&upgrade[..], &["-n", NAMESPACE, "--set", values]].concat())
    };
    let apply = |values: &str| drop(try_apply(values).unwrap());
    // This returns the port of the shared Service and of each relay's Service. All protocols must use one number.
    let numbers = |field: &str| {
        json!(["vpc-relay", "vpc-relay-0", "vpc-relay-1"].map(|name| {
            let ports = cluster.api.get(SERVICE, name)["spec"]["ports"].take();
            assert!(items(&ports).iter().all(|port| port[field] == ports[0][field]), "{ports}");
            ports[0][field].clone()
        }))
    };

    apply("relay.expose.type=NodePort,relay.expose.firstNodePort=0,relay.expose.sharedNodePort=0");
    let mut picked = numbers("nodePort");
    assert!(picked[0].is_null() && picked[1].as_u64() > Some(30085), "{picked}");
    apply("relay.expose.type=NodePort");
    picked[0] = json!(30060);
    assert_eq!(numbers("nodePort"), picked);
    cluster.helm(&["uninstall", "vpc-operator", "-n", NAMESPACE, "--no-hooks"]).unwrap();
    apply("relay.expose.type=NodePort");
    assert_eq!(numbers("nodePort"), json!([30060, 30061, 30062]));
    let clash = try_apply("relay.expose.type=NodePort,relay.expose.firstNodePort=30059").unwrap_err();
    assert!(clash.contains("vpc-relay-1 has the node port 30060") && clash.contains("sharedNodePort"), "{clash}");

    apply("relay.expose.type=LoadBalancer");
    assert_eq!((numbers("port"), &numbers("nodePort")[0]), (json!([6081, 6081, 6082]), &json!(30060)));

    // ServiceLB has created no DaemonSet, so another controller serves the Services, and either numbering works.
    apply("relay.expose.type=LoadBalancer");
    assert_eq!(numbers("port"), json!([6081, 6081, 6082]), "ports that work have changed");
    apply("relay.expose.type=LoadBalancer,relay.expose.distinctPorts=false");
    apply("relay.expose.type=LoadBalancer");
    assert_eq!((numbers("port"), &numbers("nodePort")[0]), (json!([6081, 6081, 6081]), &Value::Null));

    let labels = json!({"svccontroller.k3s.cattle.io/svcname": "vpc-relay-0"});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "lb", "image": "lb"}]}});
    let daemons =
        json!({"metadata": {"labels": labels}, "spec": {"selector": {"matchLabels": labels}, "template": pod}});
    cluster.api.create(Kind::v1("apps", "DaemonSet").within("kube-system"), "svclb-vpc-relay-0", daemons);
    apply("relay.expose.type=LoadBalancer");
    assert_eq!(numbers("port"), json!([6081, 6081, 6082]));
}
