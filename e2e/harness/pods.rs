//! A cluster that runs pods. The sandbox has the control plane, and each node is a `Host`. Any other `Host` is a
//! machine outside the cluster: it reaches node ports and host ports, and has no route to pods or Services.

pub mod cgroups;
mod images;
pub mod isolation;
mod network;
pub mod node;
mod report;

use std::{ops::Deref, process::Command, thread};

use serde_json::Value;

use super::{
    api::{Admin, Kind, items},
    cluster::{Cluster, Layout},
    host::{self, GATEWAY, Host},
    process::{Process, try_run},
    sandbox::{scratch, skip, tool},
    wait,
};

pub use images::{APP_IMAGE, ENVOY_IMAGE};
pub use network::{OUTSIDE_NAME, POD_RANGE};
pub use node::Node;

pub const POD: Kind = Kind::v1("", "Pod");
/// The first node's name.
pub const NODE_NAME: &str = "node-1";

const NODE: Kind = Kind::v1("", "Node");
const TOOLS: &str = "kube-controller-manager kube-scheduler kubelet kube-proxy coredns containerd \
    containerd-shim-runc-v2 ctr runc iptables nft busybox cni-bridge cni-host-local cni-loopback cni-portmap";

pub struct Pods {
    pub cluster: Cluster,
    pub nodes: Vec<Node>,
    _programs: Vec<Process>,
}

impl Deref for Pods {
    type Target = Admin;

    fn deref(&self) -> &Admin {
        &self.cluster.api
    }
}

impl Pods {
    /// Starts a cluster with one node.
    pub fn start() -> Self {
        Self::with_nodes(1)
    }

    /// Starts a cluster with nothing installed. A scenario must call this first, because it changes the mounts and
    /// cgroups that later programs see.
    pub fn with_nodes(count: u8) -> Self {
        isolation::require_root();
        TOOLS.split_whitespace().for_each(|name| drop(tool(name)));
        cgroups::confine();
        isolation::hide_state_folders();
        host::make_bridge();
        let hosts: Vec<_> = (1..=count).map(|number| Host::new(&format!("node-{number}"))).collect();
        network::connect(&hosts);

        let archives = thread::spawn(images::build);
        let cluster = Cluster::start_with(layout());
        let mut nodes: Vec<_> = hosts.into_iter().map(|host| Node::start(host, &cluster)).collect();
        report::on_panic(&cluster, &nodes);
        let mut programs = Vec::from(start_controllers(&cluster));
        programs.push(network::start_dns(&cluster));
        images::load(&archives.join().unwrap(), &nodes);

        let mut wait_for = |what, holds: &dyn Fn(&Node) -> bool| {
            wait::until(what, || {
                let is_running = programs.iter_mut().all(Process::is_running) && nodes.iter_mut().all(Node::is_running);
                assert!(is_running, "a program of the cluster has ended");
                nodes.iter().all(holds)
            });
        };
        wait_for("the nodes", &|node| is_ready(&cluster.api.get(NODE, &node.host.name)));
        wait_for("the controllers", &|_| {
            cluster.api.exists(Kind::v1("", "ServiceAccount").within("default"), "default")
        });
        wait_for("the cluster's DNS", &|node| network::resolves(&node.host));
        Self { cluster, nodes, _programs: programs }
    }

    pub fn load_envoy(&self) {
        images::load(&[images::build_envoy()], &self.nodes);
    }

    pub fn exec(&self, namespace: &str, pod: &str, container: &str, command: &[&str]) -> Result<String, String> {
        let mut kubectl = self.cluster.kubectl_command(&["exec", "-n", namespace, pod, "-c", container, "--"]);
        try_run(kubectl.args(command))
    }

    /// Returns the container's log, or an error if the container has not started yet.
    pub fn logs(&self, namespace: &str, pod: &str, container: &str) -> Result<String, String> {
        try_run(&mut self.cluster.kubectl_command(&["logs", "-n", namespace, pod, "-c", container]))
    }

    /// Waits until the pod is ready, and returns it.
    #[track_caller]
    pub fn wait_until_ready(&self, namespace: &'static str, pod: &str) -> Value {
        wait::until_some(&format!("the pod {namespace}/{pod} to be ready"), || {
            Some(self.get(POD.within(namespace), pod)).filter(is_ready)
        })
    }
}

/// Returns whether a Pod or a Node is ready.
pub fn is_ready(object: &Value) -> bool {
    items(&object["status"]["conditions"]).iter().any(|c| c["type"] == "Ready" && c["status"] == "True")
}

fn layout() -> Layout {
    let flags = [
        "--endpoint-reconciler-type=lease",
        // The control plane has a route to pods, and none to Services.
        "--enable-aggregator-routing",
        "--kubelet-preferred-address-types=InternalIP",
        // With the node lifecycle controller off, nothing would remove this taint.
        "--disable-admission-plugins=TaintNodesByCondition",
    ];
    Layout { flags: flags.map(String::from).into(), ..Layout::at(GATEWAY) }
}

fn start_controllers(cluster: &Cluster) -> [Process; 2] {
    let common = ["--kubeconfig", &cluster.kubeconfig, "--leader-elect=false", "--secure-port=0"];
    let own = [
        // The node lifecycle controller would evict pods from a node that is merely slow.
        "--controllers=*,-node-lifecycle-controller",
        "--root-ca-file=api.crt",
        "--service-account-private-key-file=api.key",
        "--flex-volume-plugin-dir=/var/lib/kubelet/volume-plugins",
        "--kube-api-qps=200",
        "--kube-api-burst=400",
    ];
    [start_program("kube-controller-manager", &[&common[..], &own].concat()), start_program("kube-scheduler", &common)]
}

fn start_program(name: &str, arguments: &[&str]) -> Process {
    Process::start(name, program(name).args(arguments))
}

fn program(name: &str) -> Command {
    let mut command = Command::new(tool(name));
    // Temporary files stay in the sandbox. All are Go programs, which start sooner if they collect garbage less often.
    command.current_dir(scratch()).env("TMPDIR", scratch()).env_remove("XDG_RUNTIME_DIR").env("GOGC", "400");
    command
}
