//! Removes the host settings that outlive an agent's process, whichever process has made them.

use anyhow::{Context, ensure};
use ipnet::IpNet;
use vpc_platform::{
    dns::resolv_conf,
    linux::{
        filter::nftables,
        interfaces,
        network::{
            forwarding::{self, Forwarding},
            netlink::Netlink,
            routing::{self, Table},
            topology::Topology,
        },
        sockets,
    },
};
use vpc_types::transport::{Family, Protocol};

use super::{NO_FILTER, NO_ROUTING, dns, filter::CONFINE, firewall, node_device::node_device, table::is_in_use};

/// All routers on a host share this table.
pub(super) const FORWARDING_TABLE: &str = "vpc-forwarding";
/// No host joins this many networks.
const MAX_DEVICES: usize = 256;

/// Removes what a crashed agent of this network has left.
pub async fn clean_up(network: &str) -> anyhow::Result<()> {
    let netlink = Netlink::open()?;
    let left = Table::of(network, netlink.clone()).entries().await?;
    let topology = Topology::read(&netlink).await?;
    ensure!(
        !is_in_use(&left) && !is_attached(network, &topology, &netlink.unreachable_ranges().await?),
        "an agent of network {network} is running: stop it, and it cleans up itself"
    );
    remove_routes(network, &netlink).await?;
    remove_service_tables(&topology)?;
    for family in interfaces::families() {
        release_forwarding(family, &mut Forwarding::new(family), &topology, "")?;
        firewall::close(family, network).await?;
    }
    dns::remove_leftovers(network).await;
    resolv_conf::undo_takeover(&sockets::listeners(Protocol::Udp)).context("cannot restore /etc/resolv.conf")?;
    let blocks = netlink.remove_unreachable(|_, owner| owner == routing::table_id(network)).await?;
    if left.is_empty() && blocks == 0 {
        tracing::warn!("no agent of network {network} has left any route here: check --network");
    } else {
        tracing::info!("the routes and rules of network {network} are gone");
    }
    Ok(())
}

/// Returns whether an agent's device has a range that only this network blocks. A node's device does not count, since
/// it outlives its process.
fn is_attached(network: &str, host: &Topology, blocks: &[(IpNet, u32)]) -> bool {
    let (own, of_node) = (routing::table_id(network), interfaces::index_of(node_device(network).as_str()).ok());
    host.overlays.iter().filter(|(_, device)| Some(*device) != of_node).any(|(range, _)| {
        let owners = blocks.iter().filter(|(blocked, owner)| blocked == range && routing::is_agents(*owner));
        owners.map(|(_, owner)| *owner).eq([own])
    })
}

/// Removes the tables for virtual IPs whose device is gone. They are named after it, and not after their network.
fn remove_service_tables(host: &Topology) -> anyhow::Result<()> {
    for name in (0..MAX_DEVICES).map(|number| format!("vpc{number}")).filter(|name| !host.tunnels.contains(name)) {
        let mut families = interfaces::families();
        families.retain(|family| nftables::Table::new(*family, &name).is_active().unwrap_or(false));
        vpc_service_proxy::remove_tables(&name, &families)?;
    }
    Ok(())
}

/// Removes the unreachable routes that a node leaves behind for the ranges of networks that are no longer attached.
pub async fn unblock_ranges() -> anyhow::Result<()> {
    let netlink = Netlink::open()?;
    let attached = Topology::read(&netlink).await?.overlays;
    let is_stale = |range, owner| routing::is_agents(owner) && attached.iter().all(|(used, _)| *used != range);
    netlink.remove_unreachable(is_stale).await.map(drop)
}

pub(super) async fn remove_routes(network: &str, netlink: &Netlink) -> anyhow::Result<()> {
    for family in interfaces::families() {
        nftables::Table::new(family, &routes_table(network)).delete().context(NO_FILTER)?;
    }
    // Any other agent that needs this sysctl sets it again when it sees the routing rules change.
    forwarding::restore_source_validation();
    Table::of(network, netlink.clone()).remove().await.context(NO_ROUTING)
}

/// Restores the host's forwarding setting, unless the agent of a device other than `own` also routes this family.
pub(super) fn release_forwarding(
    family: Family,
    forwarding: &mut Forwarding,
    host: &Topology,
    own: &str,
) -> anyhow::Result<()> {
    for device in host.tunnels.iter().filter(|device| *device != own) {
        if nftables::Table::new(family, &live_table(device)).contents()?.chains.iter().any(|name| name == CONFINE) {
            return Ok(());
        }
    }
    forwarding.restore().context("cannot turn forwarding off again")?;
    Ok(nftables::Table::new(family, FORWARDING_TABLE).delete()?)
}

pub(super) fn live_table(device: &str) -> String {
    format!("{device}-host")
}

pub(super) fn routes_table(network: &str) -> String {
    format!("vpc-routes-{network}")
}
