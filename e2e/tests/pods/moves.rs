//! Tests the README's installation when both relays change nodes in a rollout on Kubernetes 1.33.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use serde_json::json;

use super::{CHART, helm};
use crate::{
    harness::{
        api::{NAMESPACE, RELAY, SLICE},
        host::Host,
        plugin::path_with_programs,
        pods::{POD, Pods},
        process::{Process, run},
        sandbox::{repository, scratch},
        traffic, wait,
    },
    tests::moves::dialled,
};

/// A delay longer than both the shortened drain and the time that the kubelet takes to find a pod unready.
const SLOW_START: Duration = Duration::from_secs(3);

pub fn machines_outlive_the_move_of_both_relays_and_a_draining_one_waits_for_a_slow_successor() {
    let pods = Pods::with_nodes(2);
    let [old, new] = [0, 1].map(|number| &pods.nodes[number].host);
    pods.cluster.kubectl(&["cordon", &new.name]);
    helm(&pods, "install", &chart_for_1_33(), "relay.expose.type=NodePort,manager.replicas=1,relay.minReadySeconds=60");
    let own_addresses = |node: &Host| [30061, 30062].map(|port| format!("{}:{port}", node.address));
    pods.network("red", json!({}));
    for relay in ["vpc-relay-0", "vpc-relay-1"] {
        pods.wait_for_condition(RELAY, relay, "Ready", "True/LeaseRenewed");
    }
    let invitation = pods.cluster.plugin("join red --name machines --max-agents 5").expect(0, &[]).output;
    let command = invitation.lines().find_map(|line| line.trim().strip_prefix("sudo ")).unwrap();

    let [client, server, asleep, restarted, late] = ["client", "server", "asleep", "restarted", "late"].map(Host::new);
    let [client_agent, _server, _asleep, mut stopped] = [&client, &server, &asleep, &restarted].map(|host| {
        let agent = start(host, command);
        wait::until_eq(own_addresses(old), || dialled(host));
        agent
    });
    stopped.terminate();
    cut_off(&asleep, &format!("{{ {}, {} }}", old.address, new.address), "30060-30062");
    // These blocks imitate a load balancer that is slow to add the new pod.
    cut_off(&client, &format!("{{ {}, {} }}", old.address, new.address), "30060");
    cut_off(&client, &new.address.to_string(), "30062");
    traffic::serve_pages(&server);
    let page = SocketAddr::new(pods.addresses_of("server")[1], 80);
    let request = || client.enter(|| TcpStream::connect_timeout(&page, Duration::from_secs(2)).map(drop));
    wait::until("a first connection", || request().is_ok());

    pods.cluster.kubectl(&["cordon", &old.name]);
    pods.cluster.kubectl(&["uncordon", &new.name]);
    pods.cluster.kubectl(&["-n", NAMESPACE, "rollout", "restart", "statefulset/vpc-relay"]);
    let last = || pods.get(POD.within(NAMESPACE), "vpc-relay-0");
    let (uid, mut draining_since) = (last()["metadata"]["uid"].take(), None);
    wait::until("the last relay to drain for a while", || {
        request().expect("a connection has failed in the rollout");
        thread::sleep(Duration::from_millis(20));
        let is_draining = last()["metadata"]["deletionTimestamp"].is_string();
        draining_since = draining_since.or(is_draining.then(Instant::now));
        draining_since.is_some_and(|since| since.elapsed() > SLOW_START)
    });
    assert_eq!(last()["metadata"]["uid"], uid);
    let endpoint = pods.list(SLICE, "kubernetes.io/service-name=vpc-relay-0").remove(0)["endpoints"][0].take();
    assert_eq!(endpoint["conditions"], json!({"ready": true, "serving": true, "terminating": true}));
    assert_eq!(dialled(&client), own_addresses(old)[..1], "the draining relay has passed it on");
    client.nft("delete table inet cut");
    wait::until_eq(own_addresses(new), || {
        request().expect("a connection has failed in the rollout");
        dialled(&client)
    });
    assert_eq!(client_agent.lines_with("joined network").len(), 1, "it has been without a relay");

    // None of these agents has learned of the new node.
    asleep.nft("delete table inet cut");
    let _agents = [&restarted, &late].map(|host| start(host, command));
    for host in [&asleep, &restarted, &late] {
        wait::until_eq(own_addresses(new), || dialled(host));
        wait::until_eq(Ok("hello from server\n".to_owned()), || host.fetch(&format!("http://{page}/")));
    }
}

/// Returns a copy of the chart that acts as on Kubernetes 1.33, whose controller ignores `minReadySeconds`. The drain
/// and the readiness probe also get 1 s instead of 15 s.
fn chart_for_1_33() -> String {
    let chart = scratch().join("chart");
    run(Command::new("cp").arg("-r").arg(repository().join(CHART)).arg(&chart));
    let path = chart.join("templates/relay/statefulset.yaml");
    let mut template = fs::read_to_string(&path).unwrap();
    let quick = r#"{{- $_ := mergeOverwrite $probes.readinessProbe (dict "periodSeconds" 1 "failureThreshold" 1) }}"#;
    for (old, new) in [
        ("  minReadySeconds: {{ .Values.relay.minReadySeconds }}\n", String::new()),
        ("$drainSeconds := add 15", "$drainSeconds := add 1".to_owned()),
        ("{{- toYaml $probes", format!("{quick}{{{{- toYaml $probes")),
    ] {
        assert!(template.contains(old), "the template no longer has {old}");
        template = template.replace(old, &new);
    }
    fs::write(path, template).unwrap();
    chart.display().to_string()
}

/// Runs the command that `join` has printed. All of the agent's traffic is relayed.
fn start(host: &Host, command: &str) -> Process {
    let mut shell = host.command("sh");
    shell.env("PATH", path_with_programs()).env("VPC_NAME", &host.name).env("VPC_NO_DIRECT", "true");
    shell.env("VPC_STATE_DIR", scratch().join(format!("state-{}", host.name)));
    Process::start(&host.name, shell.args(["-c", &format!(r#"cd "$0" && exec {command}"#)]).arg(scratch()))
}

/// Blocks `ports` on `nodes`, both in nftables syntax. TCP is reset, so that no relay waits for this host.
fn cut_off(host: &Host, nodes: &str, ports: &str) {
    host.nft(&format!(
        "table inet cut {{
            chain in {{
                type filter hook input priority 0;
                ip saddr {nodes} tcp sport {ports} reject with tcp reset;
                ip saddr {nodes} udp sport {ports} drop;
            }}
        }}"
    ));
}
