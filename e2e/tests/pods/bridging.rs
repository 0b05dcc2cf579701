//! Tests `serviceRef` and `publish` without any sidecar.

use std::{collections::BTreeSet, io::ErrorKind, net::IpAddr};

use serde_json::json;

use super::{CHART, create_pod, helm};
use crate::harness::{
    api::{Kind, NAMESPACE, NAMESPACES, RELAY, SERVICE, items, text},
    bridge::{ALLOW_NETWORKS, GATE},
    host::Host,
    lan,
    pods::{APP_IMAGE, NODE_NAME, POD, Pods},
    process::try_run,
    site::KUBE_SERVICE,
    traffic,
    wait::{self, TIMEOUT},
    world::Credential,
};

const DEPLOYMENT: Kind = Kind::v1("apps", "Deployment").within("default");

pub fn a_deployment_joins_a_network_and_a_member_the_cluster_with_no_sidecar() {
    let pods = Pods::start();
    let values =
        "relay.expose.type=HostPort,relay.replicas=1,manager.replicas=1,sidecar.enabled=false,bridge.enabled=true";
    helm(
        &pods,
        "install",
        CHART,
        &format!("{values},node.enabled=true,node.networks={{red,clash}},node.podCIDRs={{10.244.0.0/16}}"),
    );
    let nodes = json!({"serviceAccounts": [{"namespace": NAMESPACE, "name": "vpc-node"}]});
    let (red, relay) =
        (pods.network("red", nodes.clone()), text(&pods.get(RELAY, "vpc-relay-0")["spec"]["addresses"][0]));
    let laptop = Host::new("laptop");
    // The laptop's own network uses the same ranges as the cluster's pods and Services.
    ["10.244.0.0/16", "10.96.0.0/16"]
        .into_iter()
        .for_each(|range| _ = laptop.ip(&format!("route add {range} dev eth0")));
    let _agent = red.join(&laptop, &["--relay", &relay]);

    a_deployment_is_reached_and_nothing_else(&pods, &laptop);
    a_plain_pod_reaches_what_is_published(&pods, &red, &relay);

    pods.network("clash", nodes);
    pods.wait_for_event(NODE_NAME, "NetworkOverlap");
}

fn a_deployment_is_reached_and_nothing_else(pods: &Pods, laptop: &Host) {
    let serve = "cd /tmp && hostname > index.html && httpd -p 9090 && exec httpd -f -p 8080";
    let template = json!({"metadata": {"labels": {"app": "db"}}, "spec": {"readinessGates": [{"conditionType": GATE}], "containers": [{
        "name": "app", "image": APP_IMAGE, "command": ["sh", "-c", serve], "ports": [{"name": "http", "containerPort": 8080}],
        "readinessProbe": {"httpGet": {"port": 8080}, "periodSeconds": 1},
        // BusyBox does not finish open requests when it is stopped.
        "lifecycle": {"preStop": {"sleep": {"seconds": 2}}},
    }]}});
    let ports =
        json!([{"name": "web", "port": 80, "targetPort": "http"}, {"name": "admin", "port": 90, "targetPort": 9090}]);
    let spec = json!({"type": "NodePort", "selector": {"app": "db"}, "ports": ports});
    pods.create(KUBE_SERVICE, "db", json!({"metadata": {"annotations": {ALLOW_NETWORKS: "red"}}, "spec": spec}));
    pods.service_ref("db", "red", json!({"namespace": "default", "name": "db", "port": "web"}));
    pods.service_ref(
        "nodes",
        "red",
        json!({"namespace": "default", "name": "db", "port": 80, "targetType": "NodePort"}),
    );
    let strategy = json!({"rollingUpdate": {"maxUnavailable": 0}});
    let spec =
        json!({"replicas": 2, "strategy": strategy, "selector": {"matchLabels": {"app": "db"}}, "template": template});
    pods.create(DEPLOYMENT, "db", json!({"spec": spec}));
    pods.cluster.kubectl(&["rollout", "status", "deployment/db", "--timeout=120s"]);

    let backends = pods.list(POD.within("default"), "app=db");
    let names: BTreeSet<_> = backends.iter().map(|pod| text(&pod["metadata"]["name"])).collect();
    let gate = items(&backends[0]["status"]["conditions"]).iter().find(|condition| condition["type"] == GATE).unwrap();
    assert_eq!(gate["reason"], "Registered");
    for (service, family) in [("db", "-4"), ("db", "-6"), ("nodes", "-4")] {
        wait::until_eq(Ok(names.clone()), || servers(laptop, service, family));
    }
    assert_eq!(
        pods.get(SERVICE, "nodes")["status"]["endpoints"][0]["targetRef"],
        json!({"kind": "Node", "name": NODE_NAME})
    );

    let gateway = pods.addresses_of(&pods.names(POD.within(NAMESPACE), "app.kubernetes.io/component=gateway")[0])[1];
    let vip = traffic::resolve(laptop, "db.red.vpc.internal").unwrap()[0];
    for closed in [(vip, 90), (vip, 8080), (vip, 9090), (gateway, 80), (gateway, 8080)] {
        assert_eq!(lan::source_seen(laptop, closed, TIMEOUT), Err(ErrorKind::ConnectionRefused), "{closed:?}");
    }
    let pod: IpAddr = text(&backends[0]["status"]["podIP"]).parse().unwrap();
    assert!(laptop.ip(&format!("route get {pod}")).contains("dev eth0"));
}

fn a_plain_pod_reaches_what_is_published(pods: &Pods, red: &Credential, relay: &str) {
    let vm = Host::new("vm");
    traffic::serve_pages(&vm);
    lan::tell_source(&vm, 22);
    let _agent = red.join(&vm, &["--relay", relay, "--label=app=vm"]);
    pods.patch(NAMESPACES, "default", json!({"metadata": {"annotations": {ALLOW_NETWORKS: "red"}}}));
    for name in ["stock", "ours"] {
        let spec = json!({
            "networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "vm"}},
            "ports": [{"port": 8000, "targetPort": 80}], "publish": {"namespace": "default", "name": name},
        });
        pods.create(SERVICE, name, json!({"spec": spec}));
        pods.wait_for_condition(SERVICE, name, "Published", "True/ServiceCreated");
    }
    pods.patch(
        KUBE_SERVICE,
        "ours",
        json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "vpc-operator"}}}),
    );
    create_pod(pods, "default", "plain", json!({"spec": {"containers": [{"name": "curl", "image": APP_IMAGE}]}}));
    let curl = |url: &str| pods.exec("default", "plain", "curl", &["curl", "-fsS", "--connect-timeout", "1", url]);
    let page = Ok("hello from vm\n".to_owned());
    for url in ["http://stock:8000/", "http://ours:8000/"] {
        wait::until_eq(page.clone(), || curl(url));
    }

    let (member, node) =
        (pods.addresses_of("vm")[1], pods.names(POD.within(NAMESPACE), "app.kubernetes.io/component=node").remove(0));
    assert!(curl(&format!("http://{member}:22/")).unwrap_err().contains("(28)"));
    assert_eq!(lan::source_seen(&vm, (pods.addresses_of(&node)[1], 10250), TIMEOUT), Err(ErrorKind::ConnectionRefused));
    assert_eq!(curl(&format!("http://{member}/")), page);
    ["stock", "ours"].into_iter().for_each(|name| pods.delete(SERVICE, name));
    wait::until("the member to be out of reach", || curl(&format!("http://{member}/")).is_err());
}

/// Returns the servers that answer 20 requests, each sent on a new connection.
fn servers(host: &Host, service: &str, family: &str) -> Result<BTreeSet<String>, String> {
    let mut curl = host.command("curl");
    curl.args(["--disable", "-fsS", "--fail-early", "-m", "10", family]);
    try_run(curl.arg(format!("http://{service}.red.vpc.internal/?[1-20]")))
        .map(|pages| pages.lines().map(str::to_owned).collect())
}
