use std::time::Duration;

use crate::{
    api::selector::Selector,
    overlay::names::{HostPort, parse_dns_label},
    process::flags::{ListenAddr, parse_interval},
};

const MAX_ADVERTISED: usize = 16;

#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// The name of this relay's Relay; each relay needs its own
    #[arg(long, env = "VPC_NAME", value_parser = parse_dns_label)]
    pub name: String,
    /// Where members reach this very relay, over TCP and UDP; may be repeated
    #[arg(long, env = "VPC_ADVERTISE", required = true, num_args = 1.., value_delimiter = ',', value_name = "HOST:PORT")]
    pub advertise: Vec<HostPort>,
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
    /// Turn off UDP GSO and GRO
    #[arg(long, env = "VPC_NO_UDP_OFFLOAD")]
    pub no_udp_offload: bool,
}

impl Options {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        anyhow::ensure!(self.advertise.len() <= MAX_ADVERTISED, "--advertise takes at most {MAX_ADVERTISED} addresses");
        Ok(())
    }

    pub(super) fn addresses(&self) -> Vec<String> {
        self.advertise.iter().map(HostPort::to_string).collect()
    }
}
