//! The command-line flags of the discovery Service's endpoint reconciler.

use std::{net::IpAddr, num::NonZeroU8};

use anyhow::{Context, ensure};
use vpc_types::{names::parse_dns_label, transport::Family};

#[derive(clap::Args, Clone, Debug)]
#[group(id = "endpoints")]
pub struct Options {
    /// How this relay keeps the discovery Service's Endpoints and EndpointSlices
    #[arg(long = "endpoint-reconciler", env = "VPC_ENDPOINT_RECONCILER", default_value = "none", value_name = "TYPE")]
    pub(super) mode: Mode,
    /// This relay's address in that Service; at most one of each family
    #[arg(long = "endpoint-ip", env = "VPC_ENDPOINT_IP", num_args = 1.., value_delimiter = ',', value_name = "IP", value_parser = parse_ip)]
    pub(super) ips: Vec<IpAddr>,
    /// That Service, in --namespace: the manager's --endpoint-service
    #[arg(long = "endpoint-service", env = "VPC_ENDPOINT_SERVICE", default_value = "vpc-relay", value_name = "NAME", value_parser = parse_dns_label)]
    pub(super) service: String,
    /// For master-count: how many relays there are meant to be
    #[arg(long = "endpoint-count", env = "VPC_ENDPOINT_COUNT", value_name = "COUNT")]
    pub(super) count: Option<NonZeroU8>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// List the relays whose Leases are alive
    Lease,
    /// List this relay, and displace others beyond --endpoint-count
    MasterCount,
    /// Leave the Service alone
    None,
}

impl Options {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            self.mode == Mode::None || !self.ips.is_empty(),
            "--endpoint-reconciler needs this relay's address: pass --endpoint-ip"
        );
        ensure!(
            self.mode != Mode::MasterCount || self.count.is_some(),
            "master-count needs the number of relays: pass --endpoint-count"
        );
        let count = |family| self.ips.iter().filter(|ip| Family::of(**ip) == family).count();
        ensure!(
            Family::BOTH.map(count).iter().all(|count| *count <= 1),
            "--endpoint-ip takes one address of each family"
        );
        Ok(())
    }
}

fn parse_ip(text: &str) -> anyhow::Result<IpAddr> {
    let ip = text.parse::<IpAddr>().ok().context("expected an IP address, without a port")?.to_canonical();
    ensure!(is_allowed(&ip), "Kubernetes takes no loopback, link-local, multicast or unspecified address");
    Ok(ip)
}

pub fn is_allowed(ip: &IpAddr) -> bool {
    let is_odd = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.to_ipv4_mapped().is_some(),
    };
    !(is_odd || ip.is_loopback() || ip.is_multicast() || ip.is_unspecified())
}
