//! The command-line options of `vpc-manager`.

use std::time::Duration;

use anyhow::Context;
use serde_json::Value;
use vpc_command_line::flags::{ListenAddr, parse_duration, parse_interval, parse_lifetime};
use vpc_types::{
    address::Overlay,
    names::{HostPort, parse_dns_label, parse_dns_name, parse_zone},
};

use super::injector::Template;

#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// Where Secrets, EndpointSlices and the leader Lease are kept
    #[arg(long, env = "VPC_NAMESPACE", default_value = "vpc-system", value_parser = parse_dns_label)]
    pub namespace: String,
    /// Serves /metrics
    #[arg(long, env = "VPC_METRICS_ADDR", default_value = ":8080", value_name = "ADDR")]
    pub metrics_addr: ListenAddr,
    /// Serves /livez and /readyz
    #[arg(long, env = "VPC_HEALTH_ADDR", default_value = ":8081", value_name = "ADDR")]
    pub health_addr: ListenAddr,
    /// Serves /.well-known/jwks.json
    #[arg(long, env = "VPC_JWKS_ADDR", default_value = ":8444", value_name = "ADDR")]
    pub jwks_addr: ListenAddr,
    /// Serves xDS to Proxies' Envoys
    #[arg(long, env = "VPC_XDS_ADDR", default_value = ":18000", value_name = "ADDR")]
    pub xds_addr: ListenAddr,
    /// Where Envoys reach the managers, for their bootstrap files; may be repeated [default: vpc-manager.NAMESPACE.svc:18000]
    #[arg(long, env = "VPC_XDS_ADVERTISE", num_args = 1.., value_delimiter = ',', value_name = "HOST:PORT")]
    xds_advertise: Vec<HostPort>,
    /// Turns on the webhook, which gives labelled pods an agent from this image
    #[arg(long, env = "VPC_SIDECAR_IMAGE", value_name = "IMAGE")]
    sidecar_image: Option<String>,
    /// What injected agents dial; may be repeated [default: vpc-relay.NAMESPACE.svc:6081]
    #[arg(long, env = "VPC_SIDECAR_RELAY", num_args = 1.., value_delimiter = ',', value_name = "HOST:PORT")]
    sidecar_relay: Vec<HostPort>,
    /// A JSON merge patch for the injected container, such as {"imagePullPolicy":"Always"}
    #[arg(long, env = "VPC_SIDECAR_PATCH", default_value = "{}", value_name = "JSON", value_parser = parse_patch)]
    sidecar_patch: Value,
    /// Make TUN-mode sidecars privileged, for runtimes that deny /dev/net/tun to other containers
    #[arg(long, env = "VPC_SIDECAR_PRIVILEGED")]
    sidecar_privileged: bool,
    /// Run the Envoys of Proxies that have the provider kubernetes. JSON with merge patches for `envoy` and `agent`, which must give images, and for the `pod`, and with `envoyArgs`
    #[arg(long, env = "VPC_PROXY_TEMPLATE", value_name = "JSON")]
    pub proxy_template: Option<crate::proxy::PodTemplate>,
    /// Create the Endpoints and EndpointSlices of this Service, which has no selector, for the relays to fill
    #[arg(long, env = "VPC_ENDPOINT_SERVICE", value_name = "NAME", value_parser = parse_dns_label)]
    pub endpoint_service: Option<String>,
    /// The DaemonSet of `vpc-dataplane node`, in --namespace, which gets a condition while pods' packets bypass it
    #[arg(long, env = "VPC_NODE_DAEMON_SET", value_name = "NAME", value_parser = parse_dns_name)]
    pub node_daemon_set: Option<String>,
    /// Whether to act on VPCServices' serviceRef and publish, which takes rights in every namespace
    #[arg(long, env = "VPC_BRIDGE", default_value = "auto")]
    pub bridge: Bridging,
    /// The ServiceAccount, in --namespace, whose pods are the gateways
    #[arg(long, env = "VPC_GATEWAY_ACCOUNT", default_value = "vpc-gateway", value_name = "NAME", value_parser = parse_dns_name)]
    pub gateway_account: String,
    /// What devices dial: an address that leads to the relays over UDP, and outlives any node
    #[arg(long, env = "VPC_DEVICE_ENDPOINT", value_name = "HOST:PORT")]
    pub device_endpoint: Option<HostPort>,
    /// Without --device-endpoint, devices dial this Service, in --namespace: its load balancer, or its node port for UDP
    #[arg(long, env = "VPC_DEVICE_SERVICE", value_name = "NAME", value_parser = parse_dns_label)]
    pub device_service: Option<String>,
    /// Where a serviceRef's pods are read from
    #[arg(long, env = "VPC_BACKEND_SOURCE", default_value = "endpointslices")]
    pub backend_source: BackendSource,
    /// Serves the webhook
    #[arg(long, env = "VPC_WEBHOOK_ADDR", default_value = ":9443", value_name = "ADDR")]
    pub webhook_addr: ListenAddr,
    /// The IPv6 /48 that new networks are cut from
    #[arg(long, env = "VPC_OVERLAY_PREFIX", default_value = "fd61:706f:7879::/48", value_name = "CIDR")]
    pub overlay_prefix: Overlay,
    /// A service is named HOSTNAME.NETWORK.ZONE
    #[arg(long, env = "VPC_DNS_ZONE", default_value = "vpc.internal", value_name = "ZONE", value_parser = parse_zone)]
    pub dns_zone: String,
    /// Where the relays' Leases are [default: --namespace]
    #[arg(long, env = "VPC_RELAY_LEASE_NAMESPACE", value_name = "NAMESPACE", value_parser = parse_dns_label)]
    pub relay_lease_namespace: Option<String>,
    /// A relay that is silent for this long is not ready
    #[arg(long, env = "VPC_RELAY_LEASE_DURATION", default_value = "40s", value_name = "DURATION", value_parser = parse_interval)]
    pub relay_lease_duration: Duration,
    /// After this much more, its Relay, Tunnels and Lease are deleted. Also how long a TunnelNode lists an agent that has left
    #[arg(long, env = "VPC_RELAY_GRACE_PERIOD", default_value = "60s", value_name = "DURATION", value_parser = parse_duration)]
    pub relay_grace_period: Duration,
    /// How often each relay's silence is checked
    #[arg(long, env = "VPC_RELAY_LEASE_CHECK_INTERVAL", default_value = "10s", value_name = "DURATION", value_parser = parse_interval)]
    pub relay_lease_check_interval: Duration,
    /// How long an address or a network ID stays reserved after its holder has gone
    #[arg(long, env = "VPC_CLAIM_QUARANTINE", default_value = "10m", value_name = "DURATION", value_parser = parse_interval)]
    pub claim_quarantine: Duration,
    /// A TunnelNode's token lasts twice this long, and is reissued when this much is left
    #[arg(long, env = "VPC_TOKEN_REFRESH_THRESHOLD", default_value = "24h", value_name = "DURATION", value_parser = parse_lifetime)]
    pub token_refresh_threshold: Duration,
    /// How long one key signs TunnelNodes' tokens
    #[arg(long, env = "VPC_SIGNING_KEY_LIFETIME", default_value = "720h", value_name = "DURATION", value_parser = parse_lifetime)]
    pub signing_key_lifetime: Duration,
    /// The lifetime of the certificates of the relays, the xDS server and Proxies' hosts
    #[arg(long, env = "VPC_CERTIFICATE_LIFETIME", default_value = "2160h", value_name = "DURATION", value_parser = parse_lifetime)]
    pub certificate_lifetime: Duration,
    /// The lifetime of a CA. An agent must connect at least once in a quarter of it
    #[arg(long, env = "VPC_CA_LIFETIME", default_value = "87600h", value_name = "DURATION", value_parser = parse_lifetime)]
    pub ca_lifetime: Duration,
    /// Also put each token in its owner's status, where all who may view the object can read it
    #[arg(long, env = "VPC_CREDENTIALS_IN_STATUS")]
    pub credentials_in_status: bool,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum Bridging {
    /// On if this manager may list namespaces when it starts
    Auto,
    On,
    Off,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
#[value(rename_all = "lower")]
pub enum BackendSource {
    EndpointSlices,
    Endpoints,
}

fn parse_patch(text: &str) -> anyhow::Result<Value> {
    let patch: Value = serde_json::from_str(text).context("expected JSON")?;
    anyhow::ensure!(patch.is_object(), "expected a JSON object with fields of a container");
    Ok(patch)
}

impl Options {
    /// Returns the DNS name of the managers' Service.
    pub(super) fn service_name(&self) -> String {
        format!("vpc-manager.{}.svc", self.namespace)
    }

    pub(super) fn sidecar(&self) -> Option<Template> {
        let (patch, privileged) = (self.sidecar_patch.clone(), self.sidecar_privileged);
        Some(Template { image: self.sidecar_image.clone()?, relays: self.sidecar_relays(), patch, privileged })
    }

    pub(super) fn sidecar_relays(&self) -> Vec<String> {
        let mut relays: Vec<_> = self.sidecar_relay.iter().map(HostPort::to_string).collect();
        relays.extend(relays.is_empty().then(|| format!("vpc-relay.{}.svc:6081", self.namespace)));
        relays
    }

    pub(super) fn xds_addresses(&self) -> Vec<HostPort> {
        let in_cluster = || format!("{}:18000", self.service_name()).parse().into_iter().collect();
        if self.xds_advertise.is_empty() { in_cluster() } else { self.xds_advertise.clone() }
    }

    /// Returns the lifetime of a TunnelNode's token, in seconds.
    pub(super) fn token_lifetime(&self) -> i64 {
        2 * self.token_refresh_threshold.as_secs() as i64
    }

    pub(super) fn lease_namespace(&self) -> &str {
        self.relay_lease_namespace.as_ref().unwrap_or(&self.namespace)
    }

    /// Returns how often the API server is probed. A shorter outage can go unnoticed, so the interval is well below the
    /// relays' Lease duration.
    pub(super) fn probe_interval(&self) -> Duration {
        (self.relay_lease_duration / 8).clamp(Duration::from_millis(50), Duration::from_secs(2))
    }
}
