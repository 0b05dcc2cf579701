//! Tests devices against the chart on two nodes.

use std::thread;

use serde_json::{Value, json};

use super::{CHART, create_pod, helm, member, metrics};
use crate::{
    harness::{
        api::{DEVICE, NAMESPACE, NAMESPACES, NETWORK, RELAY, text},
        conversation::Conversation,
        device::{SESSIONS, setting},
        host,
        pods::{APP_IMAGE, Node, POD, Pods, is_ready},
        sandbox, wait,
        world::http_get,
    },
    tests::devices::{ECHO, RECOVERY_LIMIT, Stage, access, it_roams, membership, strangers},
};

const VALUES: &str = "relay.expose.type=NodePort,relay.minReadySeconds=0,manager.replicas=1,devices.enabled=true";
const GATEWAYS: &str = "app.kubernetes.io/component=device-gateway";

pub fn a_device_runs_its_printed_file_through_an_upgrade_a_restore_and_the_loss_of_its_gateways_node() {
    let mut pods = Pods::with_nodes(2);
    let restricted = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    pods.create(NAMESPACES, NAMESPACE, json!({"metadata": {"labels": restricted}}));
    helm(&pods, "install", CHART, &format!("{VALUES},devices.enabled=false"));
    let enable = ["--reset-then-reuse-values", "--set=devices.enabled=true", "--wait"];
    pods.cluster.helm(&[&["upgrade", "vpc-operator", CHART, "-n", NAMESPACE][..], &enable].concat()).unwrap();
    // The former manager does not know the devices' Service, and would put one relay's address into the file.
    wait::until_eq(1, || pods.list(POD.within(NAMESPACE), "app.kubernetes.io/component=manager").len());
    let relay = pods.wait_for_condition(RELAY, "vpc-relay-0", "Ready", "True/LeaseRenewed");
    let stage = Stage::set(&pods.cluster, &text(&relay["spec"]["sharedAddresses"][0]));
    pods.wait_for_condition(DEVICE, "phone", "StableEndpoint", "False/NodeAddress");
    it_reaches_a_pod(&pods, &stage);
    membership::check(&stage);
    a_relay_that_cannot_be_dialled_is_asked_through_the_api_server(&stage);
    metrics::devices_are_scraped(&pods);

    let handshakes = |result: &str| {
        let series = format!(r#"vpc_device_gateway_handshakes_total{{result="{result}"}}"#);
        pods.list(POD.within(NAMESPACE), GATEWAYS).iter().map(|pod| metric(pod, &series)).sum()
    };
    strangers::flood(&stage, handshakes, || stage.wait_until_it_works());
    access::check(&stage, || {});
    let file = pods.cluster.add_device("phone --network red");
    stage.phone().wg_quick_up(&file);
    stage.wait_until_it_works();

    let converse = || Conversation::start(stage.phone(), &stage.db, stage.db_address());
    let conversation = converse();
    let recovers = |what: &str, conversation: &Conversation| {
        pods.assert_within(RECOVERY_LIMIT, what, || stage.wait_until_it_works());
        conversation.wait_for_rounds(3);
    };
    thread::scope(|scope| {
        let upgrade = scope.spawn(|| {
            helm(&pods, "upgrade", CHART, &format!("{VALUES},logFormat=json"));
            pods.cluster.kubectl(&["-n", NAMESPACE, "rollout", "status", "statefulset/vpc-relay", "--timeout=120s"]);
        });
        while !upgrade.is_finished() {
            recovers("a pause in an upgrade", &conversation);
        }
    });
    it_roams(&stage);
    // A relay that starts before the objects are back refuses the server's agent, which then ends its connections.
    drop(conversation);
    back_up_and_restore(&pods);
    pods.assert_within(RECOVERY_LIMIT, "a restore", || stage.wait_until_it_works());
    let conversation = converse();
    pods.wait_for_condition(DEVICE, "phone", "ConfigCurrent", "True/Current");

    // The node that the file names must stay, as the condition StableEndpoint says.
    let is_dialled = |node: &Node| setting(&file, "Endpoint") == format!("{}:30059", node.host.address);
    let lost = pods.nodes.iter().position(|node| !is_dialled(node)).unwrap();
    wait::until("the other node's gateway to have the device", || {
        let Some(holder) = holder(&pods) else { return false };
        let is_there = holder["spec"]["nodeName"] == pods.nodes[lost].host.name;
        if !is_there {
            pods.delete(POD.within(NAMESPACE), &text(&holder["metadata"]["name"]));
        }
        is_there
    });
    recovers("the deletion of a gateway's pod", &conversation);
    let (own, db) = (pods.addresses_of_device("phone")[1], stage.db_address());
    let Stage { net, db: _db, _agent, .. } = stage;
    pods.nodes[lost].power_off();
    pods.assert_within(RECOVERY_LIMIT, "a node's loss", || wait::until_eq(Some(own), || net.laptop.echo(db, ECHO)));
    conversation.wait_for_rounds(3);
}

fn it_reaches_a_pod(pods: &Pods, stage: &Stage) {
    pods.patch(NETWORK, "red", json!({"spec": {"serviceAccounts": [{"namespace": "default"}]}}));
    let serve = "cd /tmp && echo hello from web > index.html && exec httpd -f -p 8080";
    let mut pod = member(json!({"containers": [{"name": "app", "image": APP_IMAGE, "command": ["sh", "-c", serve]}]}));
    pod["metadata"]["labels"]["vpc.apoxy.dev/network"] = json!("red");
    create_pod(pods, "default", "web", pod);
    wait::until_eq(Ok("hello from web\n".to_owned()), || stage.phone().fetch("http://web.default.pod:8080/"));
    let from_pod =
        || pods.exec("default", "web", "app", &["curl", "-fsS", "-m", "10", "http://phone.device.red.vpc.internal/"]);
    wait::until_eq(Ok("hello from laptop\n".to_owned()), from_pod);
    pods.cluster.kubectl(&["delete", "pod/web", "--grace-period=1", "--wait=false"]);
}

fn a_relay_that_cannot_be_dialled_is_asked_through_the_api_server(stage: &Stage) {
    host::nft("table ip wall { chain out { type filter hook output priority 0; tcp dport 30061-30062 reject; }; }");
    stage.cluster.plugin("device list").expect(0, &["phone.device … last handshake 20"]);
    host::nft("delete table ip wall");
}

/// Follows the manual, with an installation that has lost everything in between.
fn back_up_and_restore(pods: &Pods) {
    const RESOURCES: &str = "vpcnet,vpcsvc,vpcpol,vpcnode,vpcproxy,vpcdev";
    let kubectl = |line: &str| pods.cluster.kubectl(&Vec::from_iter(line.split(' ')));
    let state = sandbox::write(
        "state.yaml",
        kubectl("-n vpc-system get secrets,vpcclaim,vpcusers -l vpc.apoxy.dev/backup -o yaml"),
    );
    let resources = sandbox::write("resources.yaml", kubectl(&format!("get {RESOURCES} -o yaml")));
    pods.cluster.helm(&["uninstall", "vpc-operator", "-n", NAMESPACE, "--timeout=2m"]).unwrap();
    kubectl("-n vpc-system delete pods --all --grace-period=1");
    kubectl(&format!("-n vpc-system delete secrets,vpcclaim,tunnels,relays,{RESOURCES} --all"));
    let install = ["install", "vpc-operator", CHART, "-n", NAMESPACE, "--set", VALUES, "--set=manager.replicas=0"];
    pods.cluster.helm(&install).unwrap();
    kubectl(&format!("create -f {state} -f {resources}"));
    helm(pods, "upgrade", CHART, VALUES);
}

/// Returns the gateway's pod that has the device, unless that is changing.
fn holder(pods: &Pods) -> Option<Value> {
    let mut gateways = pods.list(POD.within(NAMESPACE), GATEWAYS);
    let is_settled = gateways.len() == 2
        && gateways.iter().all(|pod| is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null());
    gateways.retain(|pod| is_settled && metric(pod, SESSIONS) == 1);
    gateways.pop().filter(|_| gateways.is_empty())
}

fn metric(pod: &Value, series: &str) -> u64 {
    let metrics = http_get(&format!("{}:8080", text(&pod["status"]["podIP"])), "/metrics").unwrap_or_default();
    metrics.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok()).unwrap_or(0)
}
