//! Tests the chart on a cluster with real pods.

mod audit;
mod bridging;
mod devices;
mod getting_started;
mod https;
mod limits;
mod metrics;
mod moves;
mod nodes;

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use serde_json::{Value, json};

pub use self::{
    audit::the_log_alone_says_which_person_pod_and_device_connected_to_the_database,
    bridging::a_deployment_joins_a_network_and_a_member_the_cluster_with_no_sidecar,
    devices::a_device_runs_its_printed_file_through_an_upgrade_a_restore_and_the_loss_of_its_gateways_node,
    getting_started::the_getting_started_page_works_as_written,
    https::a_managed_proxy_serves_https_through_rollouts_names_its_callers_and_keeps_to_policy,
    moves::machines_outlive_the_move_of_both_relays_and_a_draining_one_waits_for_a_slow_successor,
    nodes::no_request_fails_in_a_drain_an_upgrade_or_a_rollout_nor_from_three_seconds_after_a_nodes_loss,
};
use super::discovery;
use crate::harness::{
    api::{
        CRD, EVENT, Kind, NAMESPACE, NAMESPACES, NETWORK, NODE, PROXY, RELAY, SECRET, SERVICE, SLICE, TUNNEL, items,
        text,
    },
    host::Host,
    pods::{APP_IMAGE, NODE_NAME, OUTSIDE_NAME, POD, Pods, is_ready},
    process::{run, try_run},
    sandbox::{repository, scratch},
    traffic, wait,
    world::{Credential, Role},
};

const CHART: &str = "charts/vpc-operator";
const DEMO: &str = "vpc-demo";
const WEB: &str = "http://web.demo.vpc.internal:8080/";

pub fn injected_pods_and_outside_machines_reach_each_other_in_both_modes() {
    let pods = Pods::start();
    for namespace in [NAMESPACE, "strict"] {
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        pods.create(NAMESPACES, namespace, json!({"metadata": {"labels": labels}}));
    }
    helm(&pods, "install", CHART, "relay.expose.type=NodePort");
    pods.cluster.kubectl(&["apply", "-f", "examples/"]);
    let mut accounts = pods.get(NETWORK, "demo")["spec"]["serviceAccounts"].take();
    accounts[0]["allowedLabels"]["app"].as_array_mut().unwrap().push(json!("slow"));
    accounts
        .as_array_mut()
        .unwrap()
        .push(json!({"namespace": "strict", "name": "default", "labels": {"app": "strict"}}));
    pods.patch(NETWORK, "demo", json!({"spec": {"serviceAccounts": accounts}}));
    // The sidecar must keep the limits that it is given after its injection.
    let limits = json!([{"type": "Container", "max": {"memory": "1Gi"}, "defaultRequest": {"memory": "16Mi"}}]);
    pods.create(Kind::v1("", "LimitRange").within("strict"), "limits", json!({"spec": {"limits": limits}}));
    create_pod(&pods, "strict", "server", restricted_server());
    create_pod(&pods, "default", "stranger", member(json!({})));
    pods.cluster.helm(&["test", "vpc-operator", "-n", NAMESPACE]).unwrap();

    // Each relay gets one machine, so every pod has a machine that it reaches only through both relays.
    let machines = [0, 1].map(|number| {
        let relay = pods.get(RELAY, &format!("vpc-relay-{number}"));
        outside(&pods, &format!("vm-{number}"), &text(&relay["spec"]["addresses"][0]))
    });
    for app in ["strict", "vm-0", "vm-1"] {
        pods.service(app, "demo", app);
    }
    let [web, client, userspace_client] = ["web", "client", "userspace-client"].map(|app| ready_pod(&pods, app));
    let pages = [
        (WEB.to_owned(), web.as_str()),
        (format!("http://{web}.{DEMO}.pod.demo.vpc.internal:8080/"), &web),
        ("http://web:8080/".to_owned(), &web),
        ("http://strict.demo.vpc.internal:8080/".to_owned(), "server"),
        ("http://vm-0.demo.vpc.internal/".to_owned(), "vm-0"),
        ("http://vm-1.demo.vpc.internal/".to_owned(), "vm-1"),
    ];
    for (url, server) in &pages {
        let page = Ok(format!("hello from {server}\n"));
        for pod in [&client, &userspace_client] {
            wait::until_eq(page.clone(), || curl(&pods, pod, url));
        }
        machines.iter().for_each(|(host, _)| wait::until_eq(page.clone(), || host.fetch(url)));
    }
    let labels = &pods.tunnel_of(&web)["metadata"]["labels"];
    assert!(labels["app"] == "web" && labels["pod-template-hash"].is_null(), "{labels}");

    other_names_resolve_as_before(&pods, [&client, &userspace_client]);
    a_sidecar_shows_its_status_and_pings(&pods, [&client, &userspace_client]);
    a_userspace_sidecar_serves_every_container_and_opens_no_loopback_port(&pods, &machines[0].0);
    a_job_has_the_network_at_once_and_completes(&pods);
    a_killed_sidecar_returns_with_its_address(&pods);
    a_pod_is_an_endpoint_from_its_readiness_to_its_deletion(&pods, [&client, &userspace_client]);
    let relay = text(&pods.get(RELAY, "vpc-relay-0")["spec"]["addresses"][0]);
    limits::sidecars_pass_quotas_keep_the_class_and_carry_traffic(&pods, &machines[0].0, &relay);
    a_stranger_is_kept_out_and_told_why(&pods);
    a_relay_can_read_no_credential(&pods);
    the_node_proxy_serves_a_labelled_service(&pods, &client);
    metrics::every_role_is_scraped_and_every_named_metric_exists(&pods);
}

fn other_names_resolve_as_before(pods: &Pods, clients: [&str; 2]) {
    pods.cluster.kubectl(&["-n", DEMO, "expose", "deployment/web", "--name=plain", "--port=8080"]);
    let outside = format!("http://{OUTSIDE_NAME}:1/");
    for client in clients {
        for host in ["plain", "plain.vpc-demo", "plain.vpc-demo.svc.cluster.local"] {
            wait::until(host, || curl(pods, client, &format!("http://{host}:8080/")).is_ok());
        }
        assert!(!curl(pods, client, &outside).unwrap_err().contains("resolve"));
    }
    // No DNS server answers at this address, and the cluster's names must resolve anyway.
    pods.patch(NETWORK, "demo", json!({"spec": {"dns": {"servers": ["127.0.0.1:1"], "ndots": 9}}}));
    wait::until("the new servers", || curl(pods, clients[0], &outside).unwrap_err().contains("resolve"));
    curl(pods, clients[0], "http://plain:8080/").unwrap();
    pods.patch(NETWORK, "demo", json!({"spec": {"dns": {"servers": null, "ndots": null}}}));
}

fn a_sidecar_shows_its_status_and_pings(pods: &Pods, clients: [&str; 2]) {
    for pod in clients {
        let ask = |words: &[&str]| pods.exec(DEMO, pod, "vpc-agent", &[&["vpc-dataplane"], words].concat()).unwrap();
        assert!(ask(&["ping", "vm-0", "--count=2", "--interval=10ms"]).contains("✓ vm-0.member"));
        assert!(ask(&["status"]).contains(&format!("✓ {pod} in network demo")));
    }
}

fn a_userspace_sidecar_serves_every_container_and_opens_no_loopback_port(pods: &Pods, machine: &Host) {
    // The container runs as root, and the sidecar does not.
    let serve = "cd /tmp && echo up > index.html && httpd -p 127.0.0.1:8081 && exec httpd -f -v -p 0.0.0.0:8080";
    let ports = [8080, 8081].map(|port| json!({"containerPort": port}));
    let mut pod = member(json!({"containers": [{
        "name": "curl", "image": APP_IMAGE, "command": ["sh", "-c", serve], "ports": ports, "securityContext": {"runAsUser": 0},
    }]}));
    pod["metadata"]["annotations"] =
        json!({"vpc.apoxy.dev/mode": "userspace", "vpc.apoxy.dev/forward": "2000=vm-0.demo.vpc.internal:80"});
    create_pod(pods, DEMO, "local", pod);
    pods.wait_until_ready(DEMO, "local");
    let fetch = |port| machine.fetch(&format!("http://local.{DEMO}.pod.demo.vpc.internal:{port}/"));
    wait::until_eq(Ok("up\n".to_owned()), || fetch(8080));
    let own = text(&pods.get(POD.within(DEMO), "local")["status"]["podIP"]);
    wait::until("the pod's address in the app's log", || pods.logs(DEMO, "local", "curl").unwrap().contains(&own));
    assert_eq!(curl(pods, "local", "http://127.0.0.1:8081/").unwrap(), "up\n");
    assert!(fetch(8081).unwrap_err().contains("(7)"));
    wait::until_eq(Ok("hello from vm-0\n".to_owned()), || curl(pods, "local", "http://127.0.0.1:2000/"));
    pods.delete(POD.within(DEMO), "local");
}

fn a_job_has_the_network_at_once_and_completes(pods: &Pods) {
    const JOB: Kind = Kind::v1("batch", "Job").within(DEMO);
    for mode in ["tun", "userspace"] {
        let fetch = |name| json!([{"name": name, "image": APP_IMAGE, "command": ["curl", "-fsS", "-m", "20", WEB]}]);
        let mut template =
            member(json!({"restartPolicy": "Never", "initContainers": fetch("first"), "containers": fetch("app")}));
        template["metadata"]["annotations"] = json!({"vpc.apoxy.dev/mode": mode});
        pods.create(JOB, mode, json!({"spec": {"backoffLimit": 0, "template": template}}));
    }
    for mode in ["tun", "userspace"] {
        wait::until("the Job to complete", || {
            let status = pods.get(JOB, mode)["status"].take();
            assert!(status["failed"].is_null(), "{status}");
            status["completionTime"].is_string()
        });
    }
    wait::until_eq(0, || pods.names(TUNNEL, "").iter().filter(|name| name.starts_with("tun-")).count());
}

fn a_killed_sidecar_returns_with_its_address(pods: &Pods) {
    create_pod(pods, DEMO, "shared", member(json!({"shareProcessNamespace": true})));
    pods.wait_until_ready(DEMO, "shared");
    let before = pods.addresses_of("shared");
    let tunnels = || pods.names(TUNNEL, "tunnel.apoxy.dev/name=shared");
    let old = wait::until_some("a Tunnel at each relay", || Some(tunnels()).filter(|names| names.len() == 2));
    pods.exec(DEMO, "shared", "curl", &["sh", "-c", "kill -9 $(pidof vpc-dataplane)"]).unwrap();
    wait::until("the old Tunnels to go", || tunnels().iter().all(|name| !old.contains(name)));
    assert_eq!(pods.addresses_of("shared"), before);
    for url in [WEB, "http://plain:8080/"] {
        wait::until(url, || curl(pods, "shared", url).is_ok());
    }
}

fn a_pod_is_an_endpoint_from_its_readiness_to_its_deletion(pods: &Pods, clients: [&str; 2]) {
    let selection = json!({"matchLabels": {"app": "slow"}});
    let spec =
        json!({"networkRef": {"name": "demo"}, "selector": selection, "ports": [{"port": 80, "targetPort": 8080}]});
    pods.create(SERVICE, "slow", json!({"spec": spec}));
    let mut pod = member(json!({"terminationGracePeriodSeconds": 600, "containers": [{
        "name": "app", "image": APP_IMAGE, "command": ["httpd", "-f", "-p", "8080", "-h", "/tmp"],
        "readinessProbe": {"httpGet": {"port": 8080}, "periodSeconds": 1},
        "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", "until [ -e /tmp/done ]; do sleep 0.1; done"]}}},
    }]}));
    pod["metadata"]["labels"]["app"] = json!("slow");
    create_pod(pods, DEMO, "slow", pod);
    let endpoint =
        || pods.list(SLICE, "vpc.apoxy.dev/service=slow").pop().map(|mut slice| slice["endpoints"][0].take());
    let expect = |ready: bool, serving: bool, terminating: bool| {
        let conditions = json!({"ready": ready, "serving": serving, "terminating": terminating});
        wait::until_eq(Some(conditions), || endpoint().map(|mut endpoint| endpoint["conditions"].take()));
    };
    expect(false, false, false);
    assert_eq!(endpoint().unwrap()["nodeName"], NODE_NAME);
    wait::until("the app", || pods.exec(DEMO, "slow", "app", &["sh", "-c", "echo up > /tmp/index.html"]).is_ok());
    expect(true, true, false);
    pods.delete(POD.within(DEMO), "slow");
    expect(false, true, true);
    for client in clients {
        wait::until_eq(Ok("up\n".to_owned()), || curl(pods, client, "http://slow.demo.vpc.internal/"));
    }
    pods.exec(DEMO, "slow", "app", &["touch", "/tmp/done"]).ok();
    wait::until("the pod to go", || !pods.exists(POD.within(DEMO), "slow"));
}

fn a_stranger_is_kept_out_and_told_why(pods: &Pods) {
    const WHY: &str = "ServiceAccount default/default may not join network demo: add it to";
    let says_why = |event: &Value| event["regarding"]["name"] == "stranger" && text(&event["note"]).contains(WHY);
    wait::until("the reason in an Event", || pods.list(EVENT, "").iter().any(says_why));
    assert!(pods.logs("default", "stranger", "vpc-agent").unwrap().contains(WHY));
    assert_eq!(pods.get(POD.within("default"), "stranger")["status"]["phase"], "Pending");
    assert!(pods.names(TUNNEL, "tunnel.apoxy.dev/name=stranger").is_empty());

    let mut unknown = member(json!({}));
    unknown["metadata"]["annotations"] = json!({"vpc.apoxy.dev/mode": "kernel"});
    assert!(
        pods.try_create(POD.within(DEMO), "bad", unknown).unwrap_err().to_string().contains("write tun or userspace")
    );
    let refusal = pods.try_create(POD.within("strict"), "tun", member(json!({}))).unwrap_err().to_string();
    assert!(refusal.contains("PodSecurity") && refusal.contains("NET_ADMIN"), "{refusal}");
}

fn the_node_proxy_serves_a_labelled_service(pods: &Pods, client: &str) {
    pods.patch(
        NAMESPACES,
        NAMESPACE,
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "privileged"}}}),
    );
    helm(
        pods,
        "upgrade",
        CHART,
        "relay.expose.type=NodePort,node.enabled=true,node.podCIDRs={10.244.0.0/16},node.networks={absent}",
    );
    let label = "--labels=service.kubernetes.io/service-proxy-name=vpc-operator";
    pods.cluster.kubectl(&["-n", DEMO, "expose", "deployment/web", "--name=ours", "--port=8080", label]);
    wait::until("the labelled Service", || curl(pods, client, "http://ours:8080/").is_ok());
}

fn a_relay_can_read_no_credential(pods: &Pods) {
    let secrets = pods.names(SECRET, "");
    assert!(
        ["vpc-ca", "vpc-signing-keys", "vpc-network-demo", "vpc-webhook-tls"]
            .iter()
            .all(|s| secrets.contains(&s.to_string()))
    );
    let as_relay = |arguments: &[&str]| {
        let account = "--as=system:serviceaccount:vpc-system:vpc-relay";
        try_run(&mut pods.cluster.kubectl_command(&[&[account, "-n", NAMESPACE], arguments].concat()))
    };
    let listable =
        |name: &&String| as_relay(&["get", "secrets", &format!("--field-selector=metadata.name={name}")]).is_ok();
    assert_eq!(secrets.iter().filter(listable).collect::<Vec<_>>(), ["vpc-relay-tls"]);
    for arguments in
        [&["get", "secrets"][..], &["get", "secret/vpc-ca"], &["get", "pods"], &["create", "token", "vpc-manager"]]
    {
        assert!(as_relay(arguments).unwrap_err().contains("forbidden"), "{arguments:?}");
    }
    assert!(!as_relay(&["get", "vpcnetworks", "-o=json"]).unwrap().contains(&pods.credential("demo").token));
}

pub fn an_upgrade_keeps_everything_an_uninstall_blocks_nothing_and_a_reinstall_finds_it_all() {
    let pods = Pods::start();
    let (earlier, crd) = (scratch().join("chart"), "vpcnetworks.vpc.apoxy.dev");
    run(Command::new("cp").arg("-r").arg(repository().join(CHART)).arg(&earlier));
    let template = earlier.join(format!("templates/crds/{crd}.yaml"));
    fs::write(&template, fs::read_to_string(&template).unwrap().replace("vpcnet\n", "oldnet\n")).unwrap();
    give_the_relays_service_a_selector(&earlier);
    let short_name = || pods.get(CRD, crd)["spec"]["names"]["shortNames"][0].take();
    // The upgrade must replace this manager on the only node, where it holds the host ports.
    let on_host = "manager.hostNetwork=true,manager.replicas=1";
    helm(
        &pods,
        "install",
        earlier.to_str().unwrap(),
        &format!("relay.expose.type=HostPort,relay.replicas=1,{on_host}"),
    );
    assert_eq!(short_name(), "oldnet");
    let node = pods.nodes[0].host.address;
    assert_eq!(pods.get(RELAY, "vpc-relay-0")["spec"]["addresses"], json!([format!("{node}:6081")]));

    pods.cluster.kubectl(&["apply", "-f", "examples/"]);
    for name in ["kept", "doomed"] {
        pods.node(name, "demo", json!({}));
        pods.create(PROXY, name, json!({}));
        pods.wait_for_condition(PROXY, name, "Ready", "False/NoReplicas");
    }
    let (laptop, _agent) = outside(&pods, "laptop", &format!("{node}:6081,{node}:30681"));
    let [web, client, _] = ["web", "client", "userspace-client"].map(|app| ready_pod(&pods, app));
    let works = || {
        let page = Ok(format!("hello from {web}\n"));
        wait::until_eq(page.clone(), || laptop.fetch(WEB));
        wait::until_eq(page, || curl(&pods, &client, WEB));
    };
    let kept = || {
        let secrets = pods.list(SECRET, "vpc.apoxy.dev/backup").into_iter();
        let secrets = secrets.filter(|secret| !text(&secret["metadata"]["name"]).ends_with("-doomed"));
        let addresses: BTreeSet<_> =
            pods.list(TUNNEL, "").iter().map(|t| t["status"]["addresses"].to_string()).collect();
        let network = pods.get(NETWORK, "demo")["status"].take();
        json!([secrets.map(|mut secret| secret["data"].take()).collect::<Vec<_>>(), addresses, network])
    };
    works();
    let before = kept();
    assert_eq!(items(&before[1]).len(), 4);

    assert!(pods.names(SLICE, discovery::OF_THE_SERVICE).iter().all(|name| !name.contains("ipv4")));
    let exposed = "relay.expose.type=NodePort,relay.expose.firstNodePort=30681,logFormat=json";
    helm(&pods, "upgrade", CHART, &format!("{exposed},{on_host}"));
    let webhook = pods.list(SLICE, "kubernetes.io/service-name=vpc-manager").remove(0);
    assert_eq!(webhook["endpoints"][0]["addresses"], json!([pods.nodes[0].host.address]));
    assert_eq!(short_name(), "vpcnet");
    works();
    wait::until_eq(before.clone(), kept);
    the_relays_service_lists_their_pods_and_nothing_else(&pods);
    create_pod(&pods, "default", "after-the-upgrade", member(json!({})));

    pods.cluster.kubectl(&["-n", NAMESPACE, "scale", "deployment/vpc-manager", "--replicas=0"]);
    wait::until("the managers to go", || {
        pods.names(POD.within(NAMESPACE), "app.kubernetes.io/component=manager").is_empty()
    });
    assert!(pods.try_create(POD.within(DEMO), "waits", member(json!({}))).is_err());
    create_pod(&pods, DEMO, "unlabelled", json!({"spec": member(json!({}))["spec"]}));
    create_pod(&pods, "kube-system", "exempt", member(json!({})));
    pods.cluster.kubectl(&["-n", NAMESPACE, "scale", "deployment/vpc-manager", "--replicas=1"]);
    pods.cluster.kubectl(&["-n", NAMESPACE, "rollout", "status", "deployment/vpc-manager", "--timeout=90s"]);

    pods.cluster.helm(&["uninstall", "vpc-operator", "-n", NAMESPACE, "--timeout=2m"]).unwrap();
    pods.cluster.kubectl(&["delete", "tunnelnode/doomed", "proxy/doomed", "--timeout=60s"]);
    create_pod(&pods, DEMO, "without-a-webhook", member(json!({})));
    wait::until_eq(Vec::<String>::new(), || pods.names(POD.within(NAMESPACE), ""));
    assert!(pods.exists(SERVICE, "web"));
    wait::until_eq([Vec::<String>::new(), Vec::new()], || discovery::listed(&pods));

    helm(&pods, "install", CHART, exposed);
    works();
    wait::until_eq(before, kept);
    wait::until_eq(1, || items(&pods.get(NODE, "kept")["metadata"]["finalizers"]).len());
    wait::until("the deleted ones' Secrets to go", || {
        pods.names(SECRET, "").iter().all(|name| !name.ends_with("-doomed"))
    });
}

/// Makes the chart look like those from before the relays wrote their own endpoints.
fn give_the_relays_service_a_selector(chart: &Path) {
    let policy = "  ipFamilyPolicy: PreferDualStack\n";
    for (file, old, new) in [
        ("relay/services.yaml", policy, format!("{policy}  selector: {{app.kubernetes.io/component: relay}}\n")),
        ("relay/statefulset.yaml", "- --endpoint-reconciler=lease", String::new()),
        ("manager/deployment.yaml", "- --endpoint-service=vpc-relay", String::new()),
    ] {
        let path = chart.join("templates").join(file);
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(old, &new)).unwrap();
    }
}

fn the_relays_service_lists_their_pods_and_nothing_else(pods: &Pods) {
    wait::until_eq(discovery::SLICES, || pods.names(SLICE, discovery::OF_THE_SERVICE));
    let relays = pods.list(POD.within(NAMESPACE), "app.kubernetes.io/component=relay");
    let mut addresses: Vec<_> = relays.iter().map(|pod| text(&pod["status"]["podIP"])).collect();
    addresses.sort();
    wait::until_eq([addresses.clone(), addresses], || discovery::listed(pods));
}

fn helm(pods: &Pods, verb: &str, chart: &str, values: &str) {
    let mut arguments = vec![verb, "vpc-operator", chart, "-n", NAMESPACE, "--wait", "--timeout=3m", "--set", values];
    arguments.extend((verb == "install").then_some("--create-namespace"));
    pods.cluster.helm(&arguments).unwrap();
}

/// Starts a machine outside the cluster that serves pages and has its name as its `app` label.
fn outside(pods: &Pods, name: &str, relays: &str) -> (Host, Role) {
    let (host, credential): (_, Credential) = (Host::new(name), pods.credential("demo"));
    traffic::serve_pages(&host);
    let agent = credential.join(&host, &["--relay", relays, "--label", &format!("app={name}")]);
    (host, agent)
}

/// Returns a pod with the network's label, and with `changes` merged into its spec.
fn member(changes: Value) -> Value {
    let mut spec = json!({"containers": [{"name": "curl", "image": APP_IMAGE}]});
    json_patch::merge(&mut spec, &changes);
    json!({"metadata": {"labels": {"vpc.apoxy.dev/network": "demo"}}, "spec": spec})
}

fn restricted_server() -> Value {
    let mut pod = member(json!({
        "securityContext": {"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": "httpd", "image": APP_IMAGE, "ports": [{"containerPort": 8080}],
            "command": ["sh", "-c", "cd /tmp && echo hello from server > index.html && exec httpd -f -p 8080"],
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        }],
    }));
    pod["metadata"]["annotations"] = json!({"vpc.apoxy.dev/mode": "userspace"});
    pod
}

/// Retries, because a new namespace gets its ServiceAccount, and kube-proxy learns of a new manager, after a delay.
#[track_caller]
fn create_pod(pods: &Pods, namespace: &'static str, name: &str, pod: Value) {
    wait::until_eq(Ok(()), || pods.try_create(POD.within(namespace), name, pod.clone()).map_err(|e| e.to_string()));
}

fn ready_pod(pods: &Pods, app: &str) -> String {
    let ready = || pods.list(POD.within(DEMO), &format!("app={app}")).into_iter().find(is_ready);
    text(&wait::until_some(&format!("a ready pod of {app}"), ready)["metadata"]["name"])
}

fn curl(pods: &Pods, pod: &str, url: &str) -> Result<String, String> {
    pods.exec(DEMO, pod, "curl", &["curl", "-fsS", "-m", "10", url])
}
