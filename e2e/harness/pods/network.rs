//! The pods' bridges, the routes between them, and the cluster's DNS.

use std::{
    fs,
    net::{Ipv4Addr, UdpSocket},
    os::unix::fs::symlink,
    path::Path,
    time::Duration,
};

use hickory_proto::{
    op::{Message, Query},
    rr::{Name, RecordType},
};
use serde_json::json;

use super::{skip, start_program};
use crate::harness::{
    api::{Kind, SLICE},
    cluster::Cluster,
    host::{self, GATEWAY, Host},
    process::Process,
    sandbox::{self, tool},
    traffic, wait,
};

/// The only name outside the cluster that the cluster's DNS resolves. It resolves to `GATEWAY`.
pub const OUTSIDE_NAME: &str = "outside.example";
pub const DNS_SERVICE: &str = "10.96.0.10";
pub const CNI_PLUGINS: &str = "/run/cni-plugins";
pub const CNI_CONFIG: &str = "/run/cni-config";
pub const POD_RANGE: &str = "10.244.0.0/16";

const DNS_PORT: u16 = 1053;

/// Sets up the nodes' routing. Traffic between pods keeps its source address, and other pod traffic is masqueraded.
pub fn connect(nodes: &[Host]) {
    for node in nodes {
        let route = format!("route add {} via {}", range_of(node.address), node.address);
        host::ip(&route);
        nodes.iter().filter(|other| other.address != node.address).for_each(|other| drop(other.ip(&route)));
        // The node's own packets to a Service need some route before kube-proxy's rules see them.
        node.ip(&format!("route add default via {GATEWAY}"));
        node.set("ipv4/ip_forward", "1");
        // Without this setting, a reply from a pod on the same bridge would not be translated back to its Service's
        // address.
        if node.enter(|| fs::write("/proc/sys/net/bridge/bridge-nf-call-iptables", "1")).is_err() {
            skip("pods need netfilter on bridges: run `sudo modprobe br_netfilter`");
        }
        // A bridge without a fixed MAC address takes one from a port, and changes it when that port's pod is deleted.
        node.ip("link add cni0 address 02:00:00:00:01:01 type bridge");
        node.nft(&format!(
            "table ip pods {{ chain out {{
                type nat hook postrouting priority 100; ip saddr {} ip daddr != {POD_RANGE} masquerade;
            }}; }}",
            range_of(node.address)
        ));
    }
}

fn range_of(node: Ipv4Addr) -> String {
    format!("10.244.{}.0/24", node.octets()[3])
}

/// Installs the CNI plugins and their configuration on the node that has this address.
pub fn install_cni(node: Ipv4Addr) {
    [CNI_PLUGINS, CNI_CONFIG].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    for plugin in ["bridge", "host-local", "loopback", "portmap"] {
        symlink(tool(&format!("cni-{plugin}")), Path::new(CNI_PLUGINS).join(plugin)).unwrap();
    }
    let config = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [
        {
            "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
            "ipam": {"type": "host-local", "ranges": [[{"subnet": range_of(node)}]]},
        },
        {"type": "portmap", "capabilities": {"portMappings": true}},
    ]});
    fs::write(Path::new(CNI_CONFIG).join("pods.conflist"), config.to_string()).unwrap();
}

/// Returns whether the node can resolve a name through the DNS Service, which also shows that kube-proxy works.
pub fn resolves(node: &Host) -> bool {
    let mut query = Message::query();
    query.add_query(Query::query(Name::from_ascii("kubernetes.default.svc.cluster.local.").unwrap(), RecordType::A));
    let (socket, mut reply) = (node.enter(|| UdpSocket::bind((node.address, 0)).unwrap()), [0; 512]);
    socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    let length = socket.send_to(&query.to_vec().unwrap(), (DNS_SERVICE, 53)).and_then(|_| socket.recv(&mut reply));
    length.is_ok_and(|length| traffic::outcome(&Message::from_vec(&reply[..length]).unwrap()).is_ok())
}

/// Starts CoreDNS behind the usual Service. It runs with the control plane, which saves an image and a pod start.
pub fn start_dns(cluster: &Cluster) -> Process {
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
    // The API server creates the namespace and the Service IP range shortly after it starts.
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
