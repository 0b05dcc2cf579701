//! A node: containerd, the kubelet and kube-proxy, in mount, PID and cgroup namespaces of their own.

use std::{
    env,
    fs::{self, File},
    net::{Ipv4Addr, UdpSocket},
    path::PathBuf,
};

use nix::{
    sys::wait::{self, WaitStatus},
    unistd::Pid,
};
use serde_json::json;

use super::{APP_IMAGE, NODE, POD_RANGE, cgroups, isolation, network, program};
use crate::harness::{
    cluster::Cluster,
    host::{self, Host},
    process::Process,
    sandbox,
};

/// The flag that makes this program run as a node's first process.
pub const AS_NODE: &str = "--as-node";
pub(super) const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";

pub struct Node {
    pub host: Host,
    first_process: Process,
}

impl Node {
    pub(super) fn start(host: Host, cluster: &Cluster) -> Self {
        // The kubelet would register the Node, but kube-proxy polls for the Node's address only once a second.
        let status = json!({"addresses": [{"type": "InternalIP", "address": host.address}]});
        cluster.api.create(NODE, &host.name, json!({"status": status}));
        let mut command = host.command("unshare");
        command.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]).arg(env::current_exe().unwrap());
        command.args([AS_NODE, &host.name, &host.address.to_string(), &cluster.kubeconfig]);
        Self { first_process: Process::start(&host.name, &mut command), host }
    }

    /// Simulates a power failure, so nothing on the node shuts down cleanly or notifies its peers.
    pub fn power_off(&mut self) {
        self.host.ip("link set eth0 down");
        self.first_process.kill();
    }

    /// Opens the network namespace of the pod that has this address.
    pub fn network_of(&self, pod: Ipv4Addr) -> File {
        let mut all =
            fs::read_dir(self.file("/run/netns")).unwrap().filter_map(|entry| File::open(entry.ok()?.path()).ok());
        all.find(|network| host::enter(network, || UdpSocket::bind((pod, 0)).is_ok())).expect("a pod with that address")
    }

    pub(super) fn is_running(&mut self) -> bool {
        self.first_process.is_running()
    }

    /// Returns the path at which the sandbox can reach one of the node's files.
    pub(super) fn file(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.first_process.id()).into()
    }
}

/// Runs the node's programs, and returns when one of them exits.
pub fn run(name: &str, address: Ipv4Addr, kubeconfig: &str) {
    assert_eq!(std::process::id(), 1, "{AS_NODE} is only for the harness, which runs it in new namespaces");
    cgroups::confine_node(name);
    isolation::hide_state_folders();
    isolation::shield_kernel(name);
    network::install_cni(address);
    let start = |tool: &str, config: String, flags: &[&str]| {
        let config = sandbox::write(&format!("{name}-{tool}.conf"), config);
        Process::start(&format!("{name}-{tool}"), program(tool).args(["--config", &config]).args(flags))
    };
    let kubelet_flags = ["--kubeconfig", kubeconfig, "--hostname-override", name, "--node-ip", &address.to_string()];
    let programs = [
        start("containerd", containerd_config(), &[]),
        start("kubelet", kubelet_config(), &kubelet_flags),
        start("kube-proxy", kube_proxy_config(name, kubeconfig), &[]),
    ];
    // Container shims are reparented to this process, so their exits must be ignored.
    let is_program = |pid: Pid| programs.iter().any(|program| program.id() == pid.as_raw() as u32);
    while !wait::wait().as_ref().ok().and_then(WaitStatus::pid).is_none_or(is_program) {}
}

fn containerd_config() -> String {
    format!(
        r#"
version = 2
# The first would load a kernel module, and the second writes to /opt.
disabled_plugins = ["io.containerd.snapshotter.v1.aufs", "io.containerd.internal.v1.opt"]
[debug]
level = "warn"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{APP_IMAGE}"
restrict_oom_score_adj = true
# Its profile would stay in the host's kernel.
disable_apparmor = true
cni = {{ bin_dir = "{}", conf_dir = "{}" }}
"#,
        network::CNI_PLUGINS,
        network::CNI_CONFIG,
    )
}

fn kubelet_config() -> String {
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{CONTAINERD_SOCKET}"),
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [network::DNS_SERVICE], "clusterDomain": "cluster.local", "resolvConf": "",
        "cgroupDriver": "cgroupfs", "failSwapOn": false, "oomScoreAdj": 0,
        "protectKernelDefaults": true, "makeIPTablesUtilChains": false,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        // There is no registry from which to pull a garbage-collected image again.
        "imageGCHighThresholdPercent": 100, "evictionHard": {"memory.available": "0%"},
        // This sets how soon a changed Secret or ConfigMap appears in its volume.
        "syncFrequency": "3s",
    });
    config.to_string()
}

fn kube_proxy_config(node: &str, kubeconfig: &str) -> String {
    let config = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": kubeconfig},
        "hostnameOverride": node, "clusterCIDR": POD_RANGE, "oomScoreAdj": 0,
        "mode": "nftables", "nftables": {"minSyncPeriod": "50ms"},
        // The conntrack table's size is a host-wide setting, and 0 leaves it unchanged.
        "conntrack": {"maxPerCore": 0},
    });
    config.to_string()
}
