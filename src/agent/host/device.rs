//! Configures the TUN device, its addresses, and the routes for the network's own ranges.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, bail};
use ipnet::IpNet;
use vpc_platform::{
    dns::resolver,
    linux::{
        network::{
            netlink::{self, Netlink},
            topology::Topology,
        },
        tun::TunInterface,
    },
};
use vpc_protocol::{control::Families, datagram::MTU};
use vpc_types::address::{Index, Ranges};

use super::overlap;

/// The ranges and index that a relay has assigned to this member, and that relay's own addresses.
pub struct Assignment {
    pub ranges: Ranges,
    pub index: Index,
    pub relays: Vec<IpAddr>,
}

/// The device's range and addresses in one address family.
#[derive(Clone, Copy, PartialEq)]
pub struct Attachment {
    pub range: IpNet,
    pub address: IpAddr,
    pub dns: Option<IpAddr>,
}

/// The families that can be attached, and why the others cannot.
pub struct Plan {
    pub wanted: Vec<Attachment>,
    reasons: Vec<String>,
    overlaps: bool,
}

pub struct Outcome {
    pub families: Families,
    /// Why a family is left out.
    pub shortfall: Option<String>,
    /// Whether the family is left out because the host already uses its range.
    pub overlaps: bool,
}

pub struct Device {
    pub link: TunInterface,
    pub netlink: Netlink,
    /// The metric of the unreachable routes that block the network's ranges after a crash.
    pub metric: u32,
    pub serves_dns: bool,
    pub attached: Vec<Attachment>,
}

impl Device {
    pub async fn plan(&self, Assignment { ranges, index, relays }: &Assignment) -> anyhow::Result<Plan> {
        let mut topology = Topology::read(&self.netlink).await?;
        topology.overlays.retain(|(_, device)| *device != self.link.index);
        let attachment = |range, address, dns| Attachment { range, address, dns: self.serves_dns.then_some(dns) };
        let ipv4 = ranges.ipv4_of(*index).zip(ranges.ipv4_of(Index::DNS));
        let ipv4 = ipv4.map(|(address, dns)| attachment(ranges.ipv4.into(), address.into(), IpAddr::from(dns)));
        let ipv6 =
            attachment(ranges.prefix.net().into(), ranges.ipv6_of(*index).into(), ranges.ipv6_of(Index::DNS).into());

        let mut plan = Plan { wanted: Vec::new(), reasons: Vec::new(), overlaps: false };
        plan.reasons.extend(ipv4.is_none().then(|| format!("the network's ipv4CIDR {} is used up", ranges.ipv4)));
        let resolvers: Vec<_> = resolver::upstreams().iter().map(SocketAddr::ip).collect();
        for attachment in ipv4.into_iter().chain([ipv6]) {
            // Our own DNS address is no conflict, since the host may already have been pointed at us.
            let others: Vec<_> =
                resolvers.iter().copied().filter(|resolver| Some(*resolver) != attachment.dns).collect();
            // A range that is already attached stays, even if the host has since moved to a LAN that overlaps it.
            let is_new = self.attached.iter().all(|known| known.range != attachment.range);
            match overlap::obstacle(attachment.range, &topology, relays, &others).filter(|_| is_new) {
                Some(obstacle) => {
                    plan.reasons.push(format!("the network's range {} overlaps {obstacle}", attachment.range));
                    plan.overlaps = true;
                }
                None => plan.wanted.push(attachment),
            }
        }
        Ok(plan)
    }

    pub async fn detach_all_but(&mut self, wanted: &[Attachment]) {
        for stale in Vec::from_iter(self.attached.extract_if(.., |known| !wanted.contains(known))) {
            self.remove(stale).await;
        }
    }

    /// Carries out the plan. It leaves existing attachments alone, so connections survive a reconnect.
    pub async fn attach(&mut self, Plan { wanted, mut reasons, mut overlaps }: Plan) -> anyhow::Result<Outcome> {
        for attachment in Vec::from_iter(wanted.into_iter().filter(|wanted| !self.attached.contains(wanted))) {
            // This can fail if another agent has taken the same range since the plan was made.
            let Err(error) = self.add(attachment).await else {
                self.attached.push(attachment);
                continue;
            };
            self.remove(attachment).await;
            let is_taken = netlink::is_present(&error);
            overlaps |= is_taken;
            let cause = if is_taken { "another device has that route" } else { "that family may be turned off" };
            reasons.push(format!("{} cannot be set up on {} ({error}): {cause}", attachment.range, self.link.name));
        }
        self.attached.sort_by_key(|attachment| attachment.range);
        let is_attached = |range| self.attached.iter().any(|attachment| attachment.range == range);
        self.netlink.remove_unreachable(|range, metric| metric == self.metric && !is_attached(range)).await?;

        let has = |ipv4| self.attached.iter().any(|attachment| attachment.range.addr().is_ipv4() == ipv4);
        let families = Families { ipv4: has(true), ipv6: has(false) };
        let shortfall = match (families.ipv4, families.ipv6) {
            (false, false) => bail!("no address can be used: {}", reasons.join("; ")),
            (true, true) => None,
            (ipv4, _) => Some(format!("running {}-only: {}", if ipv4 { "IPv4" } else { "IPv6" }, reasons.join("; "))),
        };
        Ok(Outcome { families, shortfall, overlaps })
    }

    /// Restores the device's settings. Returns the attachments that are now complete, and an error if any is not.
    pub async fn repair(&self) -> (Vec<Attachment>, anyhow::Result<()>) {
        let name = &self.link.name;
        let mut outcome =
            self.netlink.set_link(&self.link, MTU).await.with_context(|| format!("cannot bring {name} up"));
        let mut whole = Vec::new();
        for attachment in &self.attached {
            let restored = self.restore(*attachment).await;
            whole.extend(restored.is_ok().then_some(*attachment));
            let cure =
                || format!("cannot put {} back on {name}; see that its family is not turned off", attachment.address);
            outcome = outcome.and(restored.with_context(cure));
        }
        (whole, outcome)
    }

    async fn restore(&self, Attachment { range, address, dns }: Attachment) -> anyhow::Result<()> {
        self.netlink.add_unreachable(range, self.metric).await?;
        // Network managers turn IPv6 off on links that they have no profile for, so we turn it on again. If it is off
        // for the whole host, that is deliberate.
        let switch = |name: &str| format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6");
        let is_off = |name| fs::read_to_string(switch(name)).is_ok_and(|value| value.trim() != "0");
        if address.is_ipv6() && is_off(&self.link.name) && !is_off("all") {
            fs::write(switch(&self.link.name), "0")?;
        }
        for address in [address].into_iter().chain(dns) {
            self.netlink.add_address(self.link.index, address).await?;
        }
        self.netlink.restore_route(self.link.index, range, address).await
    }

    async fn add(&self, Attachment { range, address, dns }: Attachment) -> anyhow::Result<()> {
        for address in [address].into_iter().chain(dns) {
            self.netlink.add_address(self.link.index, address).await?;
        }
        self.netlink.add_route(self.link.index, range, address).await?;
        self.netlink.add_unreachable(range, self.metric).await
    }

    /// Removes the attachment's route and addresses, any of which may already be missing.
    async fn remove(&self, Attachment { range, address, dns }: Attachment) {
        self.netlink.remove_route(self.link.index, range).await;
        for address in dns.into_iter().chain([address]) {
            self.netlink.remove_address(self.link.index, address).await.ok();
        }
    }
}
