//! Provides a complete, working installation in which tests cause faults. Hosts run the real programs, and Pods and
//! Nodes are only API objects.

use std::net::{Ipv6Addr, TcpListener, UdpSocket};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::harness::{
    api::{Kind, NAMESPACE, NAMESPACES, PROXY, SERVICE},
    bridge::ALLOW_NETWORKS,
    envoy::Mount,
    host::{GATEWAY, Host},
    pods::POD,
    process::Process,
    sandbox,
    site::KUBE_NODE,
    world::{Credential, Role, World},
};

pub const DEPLOYMENT: Kind = Kind::v1("apps", "Deployment").within(NAMESPACE);
pub const OUR_POD: Kind = POD.within(NAMESPACE);

pub struct Site {
    pub world: World,
    pub red: Credential,
    /// The member of the service `web`, with the target port 8080.
    pub web: Host,
    /// The pod behind the services `sql` and `stats`, with the target port 80.
    pub db: Host,
    /// The host that runs Envoy.
    pub edge: Host,
    /// The member of the service `share`, which runs in userspace mode behind NAT.
    pub laptop: Host,
    pub gateways: [Host; 2],
    pub node: Host,
    /// The running programs, each under its host's name or else its own name.
    roles: Mutex<Vec<(String, Role)>>,
    servers: Mutex<Vec<(String, TcpListener, UdpSocket)>>,
    _router: Host,
    _envoy: Process,
}

impl Site {
    pub fn start() -> Self {
        sandbox::tool("envoy");
        let world = World::start_at(GATEWAY);
        let values = "--set=bridge.enabled=true,node.enabled=true";
        world.cluster.helm(&["upgrade", "vpc-operator", "charts/vpc-operator", "-n", NAMESPACE, values]).unwrap();
        let mut roles = vec![("manager".to_owned(), start_manager(&world))];
        roles.extend([1, 2].map(|number| (format!("relay-{number}"), start_relay(&world, number))));
        let red = world.network("red", json!({}));
        let [web, db, edge, router, node] = ["web", "db", "edge", "router", "node-a"].map(Host::new);
        let (gateways, laptop) = (["gateway-1", "gateway-2"].map(Host::new), Host::behind(&router, "laptop"));

        world.patch(NAMESPACES, "default", json!({"metadata": {"annotations": {ALLOW_NETWORKS: "red"}}}));
        let selecting = |app: &str, publish: Value| {
            let ports = json!([{"port": 80, "targetPort": 8080}, {"port": 53, "targetPort": 8080, "protocol": "UDP"}]);
            let selector = json!({"matchLabels": {"app": app}});
            json!({"spec": {"networkRef": {"name": "red"}, "selector": selector, "ports": ports, "publish": publish}})
        };
        world.create(SERVICE, "web", selecting("web", json!({"namespace": "default", "name": "front"})));
        world.create(SERVICE, "share", selecting("laptop", Value::Null));
        world.stand_in_service("red", &db);
        for port in ["sql", "stats"] {
            world.service_ref(port, "red", json!({"namespace": "default", "name": "db", "port": port}));
        }
        // The listener avoids `web`, because tests count its connections and Envoy health-checks a service's members.
        let listeners = json!([{"port": 7000, "service": {"name": "share", "port": 80}}]);
        world.create(PROXY, "door", json!({"spec": {"networkRef": {"name": "red"}, "listeners": listeners}}));

        for name in ["node-a", "node-b"] {
            world.create(KUBE_NODE, name, json!({}));
            // The API server taints a new Node, and no controller runs here to remove the taint.
            world.patch(KUBE_NODE, name, json!({"spec": {"taints": null}}));
            world.patch_status(KUBE_NODE, name, json!({"conditions": [{"type": "Ready", "status": "True"}]}));
        }
        let envoy = Mount::of(&world, "door", "mount").run_envoy(&edge);
        let (roles, servers) = (Mutex::new(roles), Mutex::default());
        let site =
            Self { world, red, web, db, edge, laptop, gateways, node, roles, servers, _router: router, _envoy: envoy };
        for (host, port) in [(&site.web, 8080), (&site.laptop, 8080), (&site.db, 80)] {
            site.listen(host, (Ipv6Addr::UNSPECIFIED, port).into());
        }
        site.start_node();
        site.start_agent(&site.web, &[]);
        site.start_agent(&site.edge, &[]);
        site.start_agent(&site.laptop, &["--userspace", "--expose=8080"]);
        for role in ["manager", "relay"] {
            site.place(role, 1, "node-a");
            site.place(role, 2, "node-b");
        }
        site.start_gateway(0);
        site.start_gateway(1);
        site.world.patch_status(DEPLOYMENT, "vpc-gateway", json!({"observedGeneration": 1}));
        site
    }

    pub fn start_agent(&self, host: &Host, flags: &[&str]) {
        let mut command = self.red.agent_command(host);
        command.arg(format!("--label=app={}", host.name)).args(flags);
        self.keep(&host.name, Role::with_admin_address(&host.name, &mut command, host.address.into()));
    }

    /// Starts a gateway in a new pod, on a node of its own.
    pub fn start_gateway(&self, place: usize) {
        let host = &self.gateways[place];
        self.remove_pod(&host.name);
        self.keep(&host.name, self.world.gateway(host));
        self.world.patch(OUR_POD, &host.name, json!({"metadata": {"labels": labels("gateway")}}));
        let target = json!({"kind": "Node", "name": (["node-a", "node-b"][place])});
        let binding = json!({"metadata": {"namespace": NAMESPACE}, "target": target});
        let file = sandbox::write(
            &format!("{}.json", host.name),
            Kind::v1("", "Binding").manifest(&host.name, binding).to_string(),
        );
        self.world.cluster.kubectl(&["create", "-f", &file]);
        self.set_ready(&host.name, true);
    }

    pub fn start_node(&self) {
        self.keep(&self.node.name, self.world.restart_node_member(&self.node, &self.red));
    }

    pub fn start_control_plane(&self) {
        self.keep("manager", start_manager(&self.world));
        (1..=2).for_each(|number| self.keep(&format!("relay-{number}"), start_relay(&self.world, number)));
    }

    /// Creates the object of a ready pod, such as `relay-2`, on `node`.
    pub fn place(&self, role: &str, number: usize, node: &str) {
        let (name, account) = (format!("{role}-{number}"), format!("vpc-{role}"));
        self.remove_pod(&name);
        let spec =
            json!({"nodeName": node, "serviceAccountName": account, "containers": [{"name": "a", "image": "a"}]});
        self.world.create(OUR_POD, &name, json!({"metadata": {"labels": labels(role)}, "spec": spec}));
        self.set_ready(&name, true);
    }

    pub fn set_ready(&self, pod: &str, is_ready: bool) {
        let conditions = json!([{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]);
        self.world.patch_status(OUR_POD, pod, json!({"conditions": conditions}));
    }

    pub fn remove_pod(&self, name: &str) {
        if self.world.exists(OUR_POD, name) {
            self.world.cluster.kubectl(&["-n", NAMESPACE, "delete", "pod", name, "--force", "--wait=false"]);
        }
    }

    pub fn kill(&self, name: &str) {
        self.roles.lock().retain(|(own, _)| own != name);
    }

    pub fn terminate(&self, name: &str) {
        self.roles.lock().iter_mut().filter(|(own, _)| own == name).for_each(|(_, role)| role.process.terminate());
        self.kill(name);
    }

    pub fn metric(&self, name: &str, series: &str) -> u64 {
        self.roles.lock().iter().find(|(own, _)| own == name).unwrap().1.metric(series)
    }

    /// Listens on TCP and UDP, replacing the host's earlier server. The kernel completes connections, and nothing reads
    /// from them.
    pub fn listen(&self, host: &Host, at: std::net::SocketAddr) {
        self.stop_listening(host);
        let (tcp, udp) = host.enter(|| (TcpListener::bind(at).unwrap(), UdpSocket::bind(at).unwrap()));
        tcp.set_nonblocking(true).unwrap();
        self.servers.lock().push((host.name.clone(), tcp, udp));
    }

    pub fn stop_listening(&self, host: &Host) {
        self.servers.lock().retain(|(own, ..)| *own != host.name);
    }

    /// Returns the connections that the host's server has received since the last call.
    pub fn connections_at(&self, host: &Host) -> Vec<std::net::TcpStream> {
        let servers = self.servers.lock();
        servers.iter().find(|(own, ..)| *own == host.name).unwrap().1.incoming().map_while(Result::ok).collect()
    }

    fn keep(&self, name: &str, role: Role) {
        self.roles.lock().push((name.to_owned(), role));
    }
}

fn labels(role: &str) -> Value {
    json!({"app.kubernetes.io/name": "vpc-operator", "app.kubernetes.io/component": role})
}

fn start_manager(world: &World) -> Role {
    world.manager(&[
        "--bridge=on",
        "--node-daemon-set=vpc-node",
        "--xds-addr=:18000",
        "--xds-advertise=192.0.2.1:18000",
    ])
}

fn start_relay(world: &World, number: usize) -> Role {
    let (listen, advertise) = (format!("--listen=:608{number}"), format!("--advertise=192.0.2.1:608{number}"));
    world.relay(&format!("relay-{number}"), &[&listen, &advertise, "--lease-renew-interval=2s"])
}
