//! containerd and the kubelet.

use serde_json::json;

use super::{APP_IMAGE, NODE, NODE_NAME, network, start_program};
use crate::harness::{cluster::Cluster, host::GATEWAY, process::Process, sandbox};

pub const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";

pub fn start_containerd() -> Process {
    let config = format!(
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
    );
    start_program("containerd", &["--config", &sandbox::write("containerd.toml", config)])
}

pub fn start_kubelet(cluster: &Cluster) -> Process {
    // The kubelet would register it, but kube-proxy looks for its address only once a second.
    let status = json!({"addresses": [{"type": "InternalIP", "address": GATEWAY}]});
    cluster.api.create(NODE, NODE_NAME, json!({"status": status}));
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{CONTAINERD_SOCKET}"),
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [network::DNS_SERVICE], "clusterDomain": "cluster.local", "resolvConf": "",
        "cgroupDriver": "cgroupfs", "failSwapOn": false, "oomScoreAdj": 0,
        "protectKernelDefaults": true, "makeIPTablesUtilChains": false,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        // There is no registry to fetch a collected image from again.
        "imageGCHighThresholdPercent": 100, "evictionHard": {"memory.available": "0%"},
        // How soon a changed Secret or ConfigMap shows in its volume.
        "syncFrequency": "3s",
    });
    let config = sandbox::write("kubelet.json", config.to_string());
    let address = format!("--node-ip={GATEWAY}");
    start_program(
        "kubelet",
        &["--config", &config, "--kubeconfig", &cluster.kubeconfig, "--hostname-override", NODE_NAME, &address],
    )
}
