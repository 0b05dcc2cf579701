//! Tests sidecars in a namespace with a quota, under load, and with the annotations for routes.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread,
};

use serde_json::{Value, json};

use super::{create_pod, member};
use crate::harness::{
    api::{Kind, NAMESPACES, NETWORK, items},
    host::Host,
    internet::{PRIVATE, PUBLIC},
    pods::{APP_IMAGE, POD, Pods},
    process::try_run,
    sandbox,
    site::add_address,
    traffic, wait,
};

const METERED: &str = "metered";
const CONNECTIONS: usize = 100;
const FILE_BYTES: usize = 64 << 10;

/// Expects `machine` to be a member that has joined through `relays`.
pub fn sidecars_pass_quotas_keep_the_class_and_carry_traffic(pods: &Pods, machine: &Host, relays: &str) {
    pods.create(NAMESPACES, METERED, json!({}));
    let hard = json!({"limits.cpu": "2", "limits.memory": "2Gi", "requests.cpu": "2", "requests.memory": "2Gi"});
    pods.create(Kind::v1("", "ResourceQuota").within(METERED), "quota", json!({"spec": {"hard": hard}}));
    let mut accounts = pods.get(NETWORK, "demo")["spec"]["serviceAccounts"].take();
    accounts.as_array_mut().unwrap().push(json!({"namespace": METERED}));
    pods.patch(NETWORK, "demo", json!({"spec": {"serviceAccounts": accounts, "egressGateway": {"enabled": true}}}));

    let [edge, beyond] = ["edge", "beyond"].map(Host::new);
    [PUBLIC[1], PRIVATE[1]].into_iter().for_each(|address| add_address(&beyond, "lo", address));
    traffic::serve_pages(&beyond);
    edge.ip(&format!("route add default via {}", beyond.address));
    let grant = json!({"egressGateway": {"enabled": true}, "allowedRoutes": ["10.9.0.0/24"]});
    let _edge = pods.node("edge", "demo", grant).join(&edge, &["--relay", relays, "--route=0.0.0.0/0,10.9.0.0/24"]);

    let modes = ["tun", "userspace"];
    for mode in modes {
        let routes = json!({"vpc.apoxy.dev/accept-routes": "true", "vpc.apoxy.dev/exit-node": "edge.node"});
        create_pod(pods, METERED, mode, server(mode, routes));
    }
    a_sidecar_fits_a_limit_range_and_its_annotations(pods);
    thread::scope(|scope| {
        for mode in modes {
            scope.spawn(move || {
                let pod = pods.wait_until_ready(METERED, mode);
                assert_eq!(pod["status"]["qosClass"], "Guaranteed");
                let mut on_disk = items(&pod["spec"]["volumes"]).iter().filter_map(|volume| volume.get("emptyDir"));
                assert_eq!(on_disk.find(|folder| folder["medium"] != "Memory"), None);
                for address in [PUBLIC[1], PRIVATE[1]] {
                    let fetch =
                        || pods.exec(METERED, mode, "app", &["curl", "-fsS", "-m", "3", &format!("http://{address}/")]);
                    wait::until_eq(Ok("hello from beyond\n".to_owned()), fetch);
                }
                load(pods, machine, mode);
                let status = pods.get(POD.within(METERED), mode)["status"]["initContainerStatuses"][0].take();
                assert_eq!(status["restartCount"], 0, "{status}");
                pods.delete(POD.within(METERED), mode);
            });
        }
    });
}

fn a_sidecar_fits_a_limit_range_and_its_annotations(pods: &Pods) {
    let range = json!({"type": "Container", "max": {"cpu": "200m"}, "maxLimitRequestRatio": {"memory": "2"}});
    pods.create(Kind::v1("", "LimitRange").within(METERED), "range", json!({"spec": {"limits": [range]}}));
    let mut pod = server("tun", json!({"vpc.apoxy.dev/memory-limit": "100Mi"}));
    pod["spec"]["containers"][0]["resources"]["requests"] = json!({"cpu": "1m"});
    let manifest = sandbox::write("ranged.json", POD.manifest("ranged", pod).to_string());
    let create = [
        "create",
        "-n",
        METERED,
        "--dry-run=server",
        "-o=jsonpath={.spec.initContainers[0].resources}",
        "-f",
        &manifest,
    ];
    let expected = json!({"limits": {"cpu": "200m", "memory": "100Mi"}, "requests": {"cpu": "10m", "memory": "50Mi"}});
    wait::until_eq(Ok(expected.to_string()), || try_run(&mut pods.cluster.kubectl_command(&create)));
    let refusal =
        pods.try_create(POD.within(METERED), "bad", server("tun", json!({"vpc.apoxy.dev/cpu-limit": "lots"})));
    assert!(refusal.unwrap_err().to_string().contains("write an amount such as 500m"));
}

/// Opens all connections, and lets the sidecar's buffers fill, before it reads from any of them.
fn load(pods: &Pods, machine: &Host, pod: &str) {
    let address = pods.addresses_of(pod)[1];
    wait::until("the server", || machine.fetch(&format!("http://{address}:8080/")).is_ok());
    let open = |_| {
        let mut stream = TcpStream::connect_timeout(&(address, 8080).into(), wait::TIMEOUT).unwrap();
        stream.set_read_timeout(Some(wait::TIMEOUT)).unwrap();
        stream.write_all(b"GET /file HTTP/1.0\r\n\r\n").and_then(|()| stream.peek(&mut [0])).unwrap();
        stream
    };
    for mut stream in machine.enter(|| (0..CONNECTIONS).map(open).collect::<Vec<_>>()) {
        assert!(stream.read_to_end(&mut Vec::new()).unwrap() > FILE_BYTES);
    }
}

/// Returns a pod whose only container has limits, and therefore equal requests.
fn server(mode: &str, mut annotations: Value) -> Value {
    let serve =
        format!("cd /tmp && head -c {FILE_BYTES} /dev/zero > file && touch index.html && exec httpd -f -p 8080");
    let mut pod = member(json!({"terminationGracePeriodSeconds": 1, "containers": [{
        "name": "app", "image": APP_IMAGE, "command": ["sh", "-c", serve], "ports": [{"containerPort": 8080}],
        "resources": {"limits": {"cpu": "200m", "memory": "256Mi"}},
    }]}));
    annotations["vpc.apoxy.dev/mode"] = json!(mode);
    pod["metadata"]["annotations"] = annotations;
    pod
}
