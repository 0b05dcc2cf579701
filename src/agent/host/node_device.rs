//! Manages a node's TUN devices. They outlive its process with their addresses, routes and rules, since the kernel
//! forgets every masqueraded connection when its address is removed.

use std::net::IpAddr;

use anyhow::Context;
use ipnet::IpNet;
use vpc_platform::linux::{
    filter::nftables,
    interfaces,
    network::{netlink::Netlink, routing, topology::Topology},
    tun::TunInterface,
};

use super::{Attachment, NO_FILTER};

/// The kernel numbers other agents' devices from 0, so their names never collide with a node's.
const PREFIX: &str = "vpc9";
const DIGITS: usize = 8;

pub fn node_device(network: &str) -> String {
    format!("{PREFIX}{:0DIGITS$}", routing::table_id(network) & 0xff_ffff)
}

pub(super) fn table_of(device: &str) -> String {
    format!("{device}-node")
}

/// Returns the addresses and ranges that an earlier process has set up on the device.
pub(super) async fn attachments(link: &TunInterface, netlink: &Netlink) -> anyhow::Result<Vec<Attachment>> {
    let (topology, addresses) = (Topology::read(netlink).await?, netlink.addresses_of(link.index).await?);
    let attachment = |(range, _): &(IpNet, u32)| {
        let address: IpAddr = *addresses.iter().find(|address| range.contains(*address))?;
        Some(Attachment { range: *range, address, dns: None })
    };
    Ok(topology.overlays.iter().filter(|(_, device)| *device == link.index).filter_map(attachment).collect())
}

/// Removes the node's devices for all networks except `kept`.
pub async fn remove_node_devices(kept: &[String]) -> anyhow::Result<()> {
    let (netlink, kept): (_, Vec<_>) = (Netlink::open()?, kept.iter().map(|network| node_device(network)).collect());
    let is_nodes = |name: &str| name.strip_prefix(PREFIX).is_some_and(|number| number.len() == DIGITS);
    for device in Topology::read(&netlink).await?.tunnels.iter().filter(|name| is_nodes(name) && !kept.contains(name)) {
        netlink.remove_link(device).await.with_context(|| format!("cannot remove the device {device}"))?;
        for family in interfaces::families() {
            nftables::Table::new(family, &table_of(device)).delete().context(NO_FILTER)?;
        }
    }
    Ok(())
}
