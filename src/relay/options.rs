//! The relay's command-line flags.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use vpc_api::selector::Selector;
use vpc_command_line::flags::{self, ListenAddr, parse_duration, parse_interval};
use vpc_types::names::{HostPort, parse_dns_label, parse_dns_name};

use super::{objects::endpoints, peer_proxy};

/// A relay has at most this many addresses of each kind, as the Relay's schema requires.
pub const MAX_ADDRESSES: usize = 16;

#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// The name of this relay's Relay; each relay needs its own
    #[arg(long, env = "VPC_NAME", value_parser = parse_dns_label)]
    pub name: String,
    /// Where members reach this very relay, over TCP and UDP; may be repeated
    #[arg(long, env = "VPC_ADVERTISE", num_args = 1.., value_delimiter = ',', value_name = "HOST:PORT")]
    #[arg(required_unless_present_any = ["advertise_service", "advertise_node", "internal_ip"])]
    pub advertise: Vec<HostPort>,
    /// Also advertise the address of this Service, which leads to this relay alone
    #[arg(long, env = "VPC_ADVERTISE_SERVICE", value_name = "NAME", value_parser = parse_dns_label)]
    pub advertise_service: Option<String>,
    /// Also advertise this Node's external address, or else its internal one: with the Service's node port, or else --listen's port
    #[arg(long, env = "VPC_ADVERTISE_NODE", value_name = "NAME", value_parser = parse_dns_name)]
    pub advertise_node: Option<String>,
    /// A TCP port that leads to any relay from every node, such as the discovery Service's node port
    #[arg(long, env = "VPC_SHARED_PORT", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub shared_port: Option<u16>,
    /// Where pods and other relays reach it, such as its pod's address; may be repeated
    #[arg(long, env = "VPC_INTERNAL_IP", num_args = 1.., value_delimiter = ',', value_name = "IP")]
    internal_ip: Vec<IpAddr>,
    /// For TCP and UDP alike
    #[arg(long, env = "VPC_LISTEN", default_value = ":6081", value_name = "ADDR")]
    pub listen: ListenAddr,
    /// The manager's namespace
    #[arg(long, env = "VPC_NAMESPACE", default_value = "vpc-system", value_parser = parse_dns_label)]
    pub namespace: String,
    /// Serve only the VPCNetworks with these labels, written as for kubectl --selector
    #[arg(long, env = "VPC_NETWORK_SELECTOR", value_name = "SELECTOR")]
    pub network_selector: Option<Selector>,
    /// Serves /livez, /readyz and /metrics
    #[arg(long, env = "VPC_ADMIN_ADDR", value_name = "ADDR")]
    pub admin_addr: Option<ListenAddr>,
    /// The manager's --relay-lease-namespace [default: --namespace]
    #[arg(long, env = "VPC_LEASE_NAMESPACE", value_name = "NAMESPACE", value_parser = parse_dns_label)]
    pub lease_namespace: Option<String>,
    /// Keep it to half of the manager's --relay-lease-duration or less
    #[arg(long, env = "VPC_LEASE_RENEW_INTERVAL", default_value = "20s", value_name = "DURATION", value_parser = parse_interval)]
    pub lease_renew_interval: Duration,
    /// How many addresses one credential may hold, those in quarantine included
    #[arg(long, env = "VPC_MAX_CLAIMS_PER_CREDENTIAL", default_value_t = 16_384, value_name = "COUNT")]
    pub max_claims_per_credential: usize,
    /// How often a connected pod's token is reviewed, to learn that the pod or its ServiceAccount is gone
    #[arg(long, env = "VPC_TOKEN_REVIEW_INTERVAL", default_value = "1m", value_name = "DURATION", value_parser = parse_interval)]
    pub token_review_interval: Duration,
    /// On SIGTERM, how long members may take to move to other relays
    #[arg(long, env = "VPC_DRAIN_TIMEOUT", default_value = "15s", value_name = "DURATION", value_parser = parse_duration)]
    pub drain_timeout: Duration,
    /// How many threads forward packets [default: one for each core, up to 8]
    #[arg(long, env = "VPC_THREADS", value_name = "COUNT", value_parser = flags::parse_threads)]
    pub threads: Option<usize>,
    /// Turn off UDP GSO and GRO
    #[arg(long, env = "VPC_NO_UDP_OFFLOAD")]
    pub no_udp_offload: bool,
    #[command(flatten)]
    pub(super) peering: peer_proxy::Options,
    #[command(flatten)]
    pub(super) endpoints: endpoints::Options,
}

impl Options {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let longest = self.advertise.len().max(self.internal_ip.len());
        anyhow::ensure!(
            longest <= MAX_ADDRESSES,
            "--advertise and --internal-ip take at most {MAX_ADDRESSES} addresses"
        );
        self.endpoints.check()
    }

    pub(super) fn internal_addresses(&self) -> Vec<HostPort> {
        self.internal_ip.iter().map(|ip| SocketAddr::new(*ip, self.listen.port()).into()).collect()
    }
}
