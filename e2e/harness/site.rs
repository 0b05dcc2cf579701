//! A Kubernetes node for service proxies to run on: its pods, another node's pod, and a client outside.
//!
//! ```text
//! pod, near ── node ── bridge ── far, outsider, the API server
//! ```

use std::{
    net::{IpAddr, SocketAddr},
    ops::Deref,
    process::Command,
};

use serde_json::{Value, json};

use super::{
    api::{Admin, Kind, NAMESPACE},
    cluster::{Cluster, Layout},
    host::{self, GATEWAY, Host},
    probe::{self, Outcome, Probe, TRANSPORTS, Transport},
    process::{Process, run},
    sandbox::{self, repository, scratch, tool},
    wait,
    world::{DATAPLANE, Role, http_get, program},
};

pub const KUBE_NODE: Kind = Kind::v1("", "Node");
pub const KUBE_SERVICE: Kind = Kind::v1("", "Service").within("default");
pub const KUBE_SLICE: Kind = Kind::v1("discovery.k8s.io", "EndpointSlice").within("default");

pub const POD_RANGES: &str = "10.244.0.0/16,fd00:244::/32";
pub const TARGET_PORT: u16 = 8080;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
}

pub const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

/// An address prefix for each IP family. Appending a host number gives an address.
#[derive(Clone, Copy, Debug)]
pub struct Net(pub &'static str, pub &'static str);

pub const LAN: Net = Net("192.0.2.", "2001:db8::");
pub const CLUSTER_IPS: Net = Net("10.96.0.", "fd00:96::");
pub const LOAD_BALANCERS: Net = Net("203.0.113.", "2001:db8:1b::");
pub const EXTERNAL_IPS: Net = Net("198.18.0.", "2001:db8:e::");
const LOCAL_PODS: Net = Net("10.244.1.", "fd00:244:1::");
const REMOTE_PODS: Net = Net("10.244.2.", "fd00:244:2::");
const NODES_OWN: Net = Net("198.51.100.", "2001:db8:f::");

impl Net {
    pub fn at(self, family: Family, number: u8) -> IpAddr {
        format!("{}{number}", [self.0, self.1][family as usize]).parse().unwrap()
    }

    pub fn both(self, number: u8) -> [IpAddr; 2] {
        FAMILIES.map(|family| self.at(family, number))
    }

    fn range(self, family: Family) -> String {
        format!("{}/{}", self.at(family, 0), [24, 64][family as usize])
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Who {
    /// A client on the node.
    Pod,
    /// An endpoint on the node.
    Near,
    /// An endpoint on another node.
    Far,
    /// The node itself, using a source address that masquerading would not choose.
    Node,
    Outsider,
    /// A second address of the `Outsider` host.
    Stranger,
}

impl Who {
    pub fn address(self, family: Family) -> IpAddr {
        match self {
            Self::Pod => LOCAL_PODS.at(family, 2),
            Self::Near => LOCAL_PODS.at(family, 3),
            Self::Far => REMOTE_PODS.at(family, 2),
            Self::Node => NODES_OWN.at(family, 1),
            Self::Outsider => LAN.at(family, 12),
            Self::Stranger => LAN.at(family, 99),
        }
    }
}

pub struct Site {
    pub cluster: Cluster,
    pub node: Host,
    pub far: Host,
    outsider: Host,
    pod: Host,
    near: Host,
    pub kubeconfig: String,
}

impl Deref for Site {
    type Target = Admin;

    fn deref(&self) -> &Admin {
        &self.cluster.api
    }
}

impl Site {
    /// Starts the cluster and the hosts. The node is registered as `node-a`, in `zone-a`.
    pub fn start(api_flags: &[&str]) -> Self {
        host::make_bridge();
        let flags = ["--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112"].iter().chain(api_flags);
        let cluster =
            Cluster::start_with(Layout { flags: flags.map(ToString::to_string).collect(), ..Layout::at(GATEWAY) });
        let [node, far, outsider] = ["node", "far", "outsider"].map(Host::new);
        let [pod, near] = ["pod", "near"].map(Host::unplugged);
        let site = Self { kubeconfig: install_account(&cluster), cluster, node, far, outsider, pod, near };
        site.wire();
        let addresses = LAN.both(10).map(|address| json!({"type": "InternalIP", "address": address}));
        let node = json!({
            "metadata": {"labels": {"topology.kubernetes.io/zone": "zone-a"}},
            "spec": {"podCIDRs": FAMILIES.map(|family| LOCAL_PODS.range(family))},
            "status": {"addresses": addresses},
        });
        site.create(KUBE_NODE, "node-a", node);
        wait::until("the first Service", || site.exists(KUBE_SERVICE, "kubernetes"));
        site
    }

    fn wire(&self) {
        let Self { node, far, outsider, .. } = self;
        let settings =
            [("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1"), ("ipv6/conf/default/accept_dad", "0")];
        let quiet = [
            "ipv4/conf/all/send_redirects",
            "ipv4/conf/eth0/send_redirects",
            "ipv4/icmp_ratemask",
            "ipv6/icmp/ratelimit",
        ];
        settings
            .into_iter()
            .chain(quiet.map(|setting| (setting, "0")))
            .for_each(|(setting, value)| node.set(setting, value));
        for (host, number) in [(node, 10), (far, 11), (outsider, 12)] {
            host.set("ipv6/conf/eth0/accept_redirects", "0");
            host.ip(&format!("address add {}/64 dev eth0 nodad", LAN.at(Family::V6, number)));
        }
        for (host, who) in [(&self.pod, Who::Pod), (&self.near, Who::Near)] {
            let link = format!("pod-{}", host.name);
            host.set("ipv6/conf/default/accept_dad", "0");
            node.ip(&format!("link add {link} up type veth peer name eth0 netns {}", host.process_id()));
            host.ip("link set eth0 up");
            for family in FAMILIES {
                let (own, gateway) = (who.address(family), LOCAL_PODS.at(family, 1));
                add_address(node, &link, gateway);
                node.ip(&format!("route add {own} dev {link}"));
                add_address(host, "eth0", own);
                host.ip(&format!("route add default via {gateway} dev eth0 onlink"));
            }
        }
        for family in FAMILIES {
            add_address(node, "lo", Who::Node.address(family));
            add_address(far, "lo", Who::Far.address(family));
            add_address(outsider, "eth0", Who::Stranger.address(family));
            for (host, via) in [(node, 11), (far, 10), (outsider, 10)] {
                host.ip(&format!("route add default via {}", LAN.at(family, via)));
            }
            // The far host answers packets that the node forwards untranslated, so they cannot look dropped or refused.
            for net in [CLUSTER_IPS, LOAD_BALANCERS, EXTERNAL_IPS] {
                far.ip(&format!("route add local {} dev lo", net.range(family)));
            }
            probe::serve(&self.near, "near", (Who::Near.address(family), TARGET_PORT).into());
            probe::serve(far, "far", (Who::Far.address(family), TARGET_PORT).into());
        }
        probe::serve(far, "untranslated", "[::]:80".parse().unwrap());
        for (who, family) in
            [Who::Pod, Who::Outsider, Who::Stranger].into_iter().flat_map(|who| FAMILIES.map(|family| (who, family)))
        {
            self.send_markers(who, family);
        }
    }

    pub fn host(&self, who: Who) -> &Host {
        match who {
            Who::Pod => &self.pod,
            Who::Near => &self.near,
            Who::Far => &self.far,
            Who::Node => &self.node,
            Who::Outsider | Who::Stranger => &self.outsider,
        }
    }

    pub fn probe(&self, who: Who, transport: Transport, to: impl Into<SocketAddr>) -> Probe {
        let to = to.into();
        Probe::new(self.host(who), who.address(family_of(to)), transport, to)
    }

    /// Probes a new connection, and returns its outcome once later marker packets are answered. It waits for no
    /// timeout.
    pub fn glance(&self, who: Who, transport: Transport, to: impl Into<SocketAddr>) -> Outcome {
        let to = to.into();
        self.probe(who, transport, to).ask_before(|| self.send_markers(who, family_of(to)))
    }

    /// Sends UDP probes through or from the node, and waits for their replies.
    pub fn send_markers(&self, who: Who, family: Family) {
        let endpoints = [(Who::Near, "near"), (Who::Far, "far")];
        // The far pod's reply to an outside client would bypass the node.
        for (endpoint, name) in
            endpoints.into_iter().take(if matches!(who, Who::Outsider | Who::Stranger) { 1 } else { 2 })
        {
            assert_eq!(self.probe(who, Transport::Udp, (endpoint.address(family), TARGET_PORT)).who(), name);
        }
    }

    /// Creates a LoadBalancer Service on port 80 of each protocol. `number` selects its addresses and its node port.
    pub fn service(&self, name: &str, number: u8, patch: Value) {
        let port = |transport| json!({"name": port_name(transport), "protocol": port_name(transport).to_uppercase(), "port": 80, "nodePort": node_port(number)});
        let mut service = json!({
            "spec": {
                "type": "LoadBalancer", "ipFamilyPolicy": "RequireDualStack", "ports": TRANSPORTS.map(port),
                "clusterIP": CLUSTER_IPS.at(Family::V4, number), "clusterIPs": CLUSTER_IPS.both(number),
                "externalIPs": EXTERNAL_IPS.both(number),
            },
            "status": {"loadBalancer": {"ingress": LOAD_BALANCERS.both(number).map(|ip| json!({"ip": ip}))}},
        });
        json_patch::merge(&mut service, &patch);
        self.create(KUBE_SERVICE, name, service);
    }

    /// Writes an EndpointSlice for each family, with the Service's labels. Each `Value` holds an endpoint's extra
    /// fields.
    pub fn endpoints(&self, service: &str, endpoints: &[(Who, Value)]) {
        let mut labels = self.get(KUBE_SERVICE, service)["metadata"]["labels"].take();
        labels["kubernetes.io/service-name"] = json!(service);
        let ports = TRANSPORTS
            .map(|one| json!({"name": port_name(one), "protocol": port_name(one).to_uppercase(), "port": TARGET_PORT}));
        for (family, kind) in FAMILIES.into_iter().zip(["IPv4", "IPv6"]) {
            let endpoint = |(who, fields): &(Who, Value)| {
                let mut endpoint = fields.clone();
                endpoint["addresses"] = json!([who.address(family)]);
                endpoint["nodeName"] = json!(if *who == Who::Far { "node-b" } else { "node-a" });
                endpoint
            };
            let endpoints: Vec<_> = endpoints.iter().map(endpoint).collect();
            let slice =
                json!({"metadata": {"labels": labels}, "addressType": kind, "ports": ports, "endpoints": endpoints});
            self.put(KUBE_SLICE, &format!("{service}-{}", kind.to_lowercase()), slice);
        }
    }

    pub fn put(&self, kind: Kind, name: &str, body: Value) {
        if self.exists(kind, name) { self.patch(kind, name, body) } else { self.create(kind, name, body) }
    }

    /// Starts `vpc-dataplane node` as `node-a`, with the chart's ServiceAccount.
    pub fn start_proxy(&self, host: &Host, flags: &[&str]) -> Role {
        let mut command = host.command(program(DATAPLANE));
        command.env("KUBECONFIG", &self.kubeconfig).args(["node", "--node-name", "node-a"]).args(flags);
        Role::with_admin_address("proxy", &mut command, host.address.into())
    }

    /// Starts `vpc-dataplane node` in place of kube-proxy, and waits until it has programmed the node.
    pub fn proxy(&self, flags: &[&str]) -> Role {
        self.start_proxy(&self.node, &[&["--services", "all"], flags].concat()).ready()
    }

    pub fn start_kube_proxy(&self, flags: &[&str]) -> Process {
        let mut command = self.node.command(tool("kube-proxy"));
        command.args(["--kubeconfig", &self.cluster.kubeconfig, "--hostname-override=node-a", "--proxy-mode=nftables"]);
        // kube-proxy's conntrack limit would apply to the whole machine.
        command.args(["--conntrack-max-per-core=0", "--conntrack-min=0", "--oom-score-adj=0"]);
        command.args(["--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0"]);
        tool("nft");
        Process::start(
            "kube-proxy",
            command.arg(format!("--metrics-bind-address={}:10249", self.node.address)).args(flags),
        )
    }

    /// Starts kube-proxy and waits until it has programmed the node.
    pub fn kube_proxy(&self, flags: &[&str]) -> Process {
        self.node.nft("flush ruleset");
        let process = self.start_kube_proxy(flags);
        wait::until("kube-proxy's first sync", || {
            let metrics = http_get(&format!("{}:10249", self.node.address), "/metrics").unwrap_or_default();
            metrics.matches("kubeproxy_sync_proxy_rules_last_timestamp_seconds{").count() == 2
        });
        process
    }
}

pub fn node_port(number: u8) -> u16 {
    30_000 + u16::from(number)
}

pub fn add_address(host: &Host, link: &str, address: IpAddr) {
    host.ip(&format!("address add {address} dev {link}{}", if address.is_ipv6() { " nodad" } else { "" }));
}

#[track_caller]
pub fn nft(host: &Host, arguments: &str) -> String {
    run(host.command(tool("nft")).args(arguments.split(' ')))
}

fn family_of(address: SocketAddr) -> Family {
    if address.is_ipv4() { Family::V4 } else { Family::V6 }
}

fn port_name(transport: Transport) -> String {
    format!("{transport:?}").to_lowercase()
}

/// Installs the chart's ServiceAccount for nodes, and returns the path of its kubeconfig.
fn install_account(cluster: &Cluster) -> String {
    let mut helm = Command::new(tool("helm"));
    helm.env("HOME", scratch()).current_dir(repository()).args([
        "template",
        "charts/vpc-operator",
        "--kube-version=1.34.0",
    ]);
    let account =
        run(helm.args(["--namespace", NAMESPACE, "--set=node.enabled=true", "--show-only=templates/node/rbac.yaml"]));
    cluster.api.create(Kind::v1("", "Namespace"), NAMESPACE, json!({}));
    cluster.kubectl(&["create", "--validate=false", "-f", &sandbox::write("account.yaml", account)]);
    cluster.kubeconfig_of("vpc-node")
}
