//! The pods' bridge, kube-proxy and the cluster's DNS.

use std::{fs, net::UdpSocket, os::unix::fs::symlink, path::Path, time::Duration};

use hickory_proto::{
    op::{Message, Query},
    rr::{Name, RecordType},
};
use serde_json::json;

use super::{NODE_NAME, skip, start_program};
use crate::harness::{
    api::{Kind, SLICE},
    cluster::Cluster,
    host::{self, GATEWAY},
    process::Process,
    sandbox::{self, tool},
    traffic, wait,
};

/// Stands for the names beyond the cluster: its DNS answers with `GATEWAY`. No other such name exists.
pub const OUTSIDE_NAME: &str = "outside.example";
pub const DNS_SERVICE: &str = "10.96.0.10";
pub const CNI_PLUGINS: &str = "/run/cni-plugins";
pub const CNI_CONFIG: &str = "/run/cni-config";

const POD_RANGE: &str = "10.244.0.0/24";
const SERVICE_RANGE: &str = "10.96.0.0/24";
const DNS_PORT: u16 = 1053;

pub fn prepare() {
    // Without it, an answer from a pod on the same bridge would not get its Service's address back.
    if fs::write("/proc/sys/net/bridge/bridge-nf-call-iptables", "1").is_err() {
        skip("pods need netfilter on bridges: run `sudo modprobe br_netfilter`");
    }
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
    // The node's own packets to a Service need some route before kube-proxy's rules see them.
    host::ip(&format!("route add {SERVICE_RANGE} dev bridge0"));

    [CNI_PLUGINS, CNI_CONFIG].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    for plugin in ["bridge", "host-local", "loopback", "portmap"] {
        symlink(tool(&format!("cni-{plugin}")), Path::new(CNI_PLUGINS).join(plugin)).unwrap();
    }
    let config = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [
        {
            "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true, "ipMasq": true,
            "ipam": {"type": "host-local", "ranges": [[{"subnet": POD_RANGE}]]},
        },
        {"type": "portmap", "capabilities": {"portMappings": true}},
    ]});
    fs::write(Path::new(CNI_CONFIG).join("pods.conflist"), config.to_string()).unwrap();
    // A bridge that is left to choose takes a port's address, and changes it when that pod goes.
    host::ip("link add cni0 address 02:00:00:00:01:01 type bridge");
}

pub fn start(cluster: &Cluster) -> [Process; 2] {
    [start_dns(cluster), start_kube_proxy(cluster)]
}

/// Through its Service, so kube-proxy works too.
pub fn resolves() -> bool {
    let mut query = Message::query();
    query.add_query(Query::query(Name::from_ascii("kubernetes.default.svc.cluster.local.").unwrap(), RecordType::A));
    let (socket, mut reply) = (UdpSocket::bind((GATEWAY, 0)).unwrap(), [0; 512]);
    socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    let length = socket.send_to(&query.to_vec().unwrap(), (DNS_SERVICE, 53)).and_then(|_| socket.recv(&mut reply));
    length.is_ok_and(|length| traffic::outcome(&Message::from_vec(&reply[..length]).unwrap()).is_ok())
}

fn start_kube_proxy(cluster: &Cluster) -> Process {
    let config = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": cluster.kubeconfig},
        "hostnameOverride": NODE_NAME, "clusterCIDR": POD_RANGE, "oomScoreAdj": 0,
        "mode": "nftables", "nftables": {"minSyncPeriod": "50ms"},
        // The size of the table is the host's, and 0 leaves it alone.
        "conntrack": {"maxPerCore": 0},
    });
    start_program("kube-proxy", &["--config", &sandbox::write("kube-proxy.json", config.to_string())])
}

/// CoreDNS runs on the node, which saves an image and a pod's start, behind the usual Service.
fn start_dns(cluster: &Cluster) -> Process {
    let kubeconfig = &cluster.kubeconfig;
    let config = format!(
        r#"
cluster.local:{DNS_PORT} {{
    bind {GATEWAY}
    kubernetes {{
        kubeconfig "{kubeconfig}" e2e
        pods insecure
    }}
}}
{OUTSIDE_NAME}:{DNS_PORT} {{
    bind {GATEWAY}
    hosts /dev/null {{
        {GATEWAY} {OUTSIDE_NAME}
    }}
}}
.:{DNS_PORT} {{
    bind {GATEWAY}
    template ANY ANY {{
        rcode NXDOMAIN
    }}
}}
"#
    );
    let process = start_program("coredns", &["-conf", &sandbox::write("Corefile", config)]);

    let ports = |port| ["UDP", "TCP"].map(|kind| json!({"name": kind.to_lowercase(), "protocol": kind, "port": port}));
    let service = json!({"spec": {"clusterIP": DNS_SERVICE, "ports": ports(53)}});
    // The API server makes the namespace and the range of Services shortly after it starts.
    wait::until("the Service kube-dns", || {
        cluster.api.try_create(Kind::v1("", "Service").within("kube-system"), "kube-dns", service.clone()).is_ok()
    });
    let slice = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": "kube-dns"}},
        "addressType": "IPv4", "endpoints": [{"addresses": [GATEWAY]}], "ports": ports(DNS_PORT),
    });
    cluster.api.create(SLICE.within("kube-system"), "kube-dns", slice);
    process
}
