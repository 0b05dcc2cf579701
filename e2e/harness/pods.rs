//! A cluster that runs pods. The sandbox is its one node, at `host::GATEWAY`, so a `Host` is a machine outside the
//! cluster: it reaches node ports and host ports, and has no route to pods or Services.

pub mod cgroups;
mod images;
mod isolation;
mod network;
mod node;
mod report;

use std::{ops::Deref, process::Command, thread};

use serde_json::Value;

use super::{
    api::{Admin, Kind, items},
    cluster::{Cluster, Layout},
    host::{self, GATEWAY},
    process::{Process, try_run},
    sandbox::{self, scratch, tool},
    wait,
};

pub use images::APP_IMAGE;
pub use network::OUTSIDE_NAME;

pub const POD: Kind = Kind::v1("", "Pod");
pub const NODE_NAME: &str = "node";

const NODE: Kind = Kind::v1("", "Node");
const TOOLS: &str = "kube-controller-manager kube-scheduler kubelet kube-proxy coredns containerd \
    containerd-shim-runc-v2 ctr runc iptables nft busybox cni-bridge cni-host-local cni-loopback cni-portmap";

pub struct Pods {
    pub cluster: Cluster,
    _programs: Vec<Process>,
}

impl Deref for Pods {
    type Target = Admin;

    fn deref(&self) -> &Admin {
        &self.cluster.api
    }
}

impl Pods {
    /// With nothing installed. It must come first in its scenario, because it changes what later programs see.
    pub fn start() -> Self {
        isolation::require_root();
        TOOLS.split_whitespace().for_each(|name| drop(tool(name)));
        cgroups::confine();
        isolation::shield_host();
        host::make_bridge();
        network::prepare();

        let containerd = node::start_containerd();
        let images = thread::spawn(images::load);
        let cluster = Cluster::start_with(layout());
        report::on_panic(&cluster);
        let mut programs = vec![containerd, node::start_kubelet(&cluster)];
        programs.extend(start_controllers(&cluster));
        programs.extend(network::start(&cluster));
        images.join().unwrap();

        let mut wait_for = |what, holds: &dyn Fn() -> bool| {
            wait::until(what, || {
                assert!(programs.iter_mut().all(Process::is_running), "a program of the cluster has ended");
                holds()
            });
        };
        wait_for("the node", &|| is_ready(&cluster.api.get(NODE, NODE_NAME)));
        wait_for("the controllers", &|| {
            cluster.api.exists(Kind::v1("", "ServiceAccount").within("default"), "default")
        });
        wait_for("the cluster's DNS", &network::resolves);
        Self { cluster, _programs: programs }
    }

    pub fn exec(&self, namespace: &str, pod: &str, container: &str, command: &[&str]) -> Result<String, String> {
        let mut kubectl = self.cluster.kubectl_command(&["exec", "-n", namespace, pod, "-c", container, "--"]);
        try_run(kubectl.args(command))
    }

    /// It fails until the container has started.
    pub fn logs(&self, namespace: &str, pod: &str, container: &str) -> Result<String, String> {
        try_run(&mut self.cluster.kubectl_command(&["logs", "-n", namespace, pod, "-c", container]))
    }

    /// Returns the pod.
    #[track_caller]
    pub fn wait_until_ready(&self, namespace: &'static str, pod: &str) -> Value {
        wait::until_some(&format!("the pod {namespace}/{pod} to be ready"), || {
            Some(self.get(POD.within(namespace), pod)).filter(is_ready)
        })
    }
}

/// Of a pod or a node.
pub fn is_ready(object: &Value) -> bool {
    items(&object["status"]["conditions"]).iter().any(|c| c["type"] == "Ready" && c["status"] == "True")
}

fn layout() -> Layout {
    let flags = [
        "--endpoint-reconciler-type=lease",
        "--kubelet-preferred-address-types=InternalIP",
        // With the node lifecycle controller off, nothing would remove this taint.
        "--disable-admission-plugins=TaintNodesByCondition",
    ];
    Layout { flags: flags.map(String::from).into(), ..Layout::at(GATEWAY) }
}

fn start_controllers(cluster: &Cluster) -> [Process; 2] {
    let common = ["--kubeconfig", &cluster.kubeconfig, "--leader-elect=false", "--secure-port=0"];
    let own = [
        // It would evict pods from a node that is only slow.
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
    let mut command = Command::new(tool(name));
    // Temporary files stay in the sandbox. All are Go programs, which start sooner if they collect garbage less often.
    command.current_dir(scratch()).env("TMPDIR", scratch()).env_remove("XDG_RUNTIME_DIR").env("GOGC", "400");
    Process::start(name, command.args(arguments))
}

fn skip(reason: &str) -> ! {
    eprintln!("{reason}");
    std::process::exit(sandbox::SKIPPED)
}
