//! Manages an agent's own routing table, and the policy routing rules that select it.

use std::{collections::HashSet, net::IpAddr};

use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::{
    IpVersion, RouteMessageBuilder,
    packet_route::{
        AddressFamily,
        route::{RouteAddress, RouteAttribute, RouteMessage, RouteType},
        rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
    },
};
use vpc_types::{key::seed_of, transport::Family};

use super::netlink::{self, Netlink, in_time};
use crate::{linux::interfaces, marks::BYPASS_MARK};

pub const MAIN_TABLE: u32 = 254;
pub const LOCAL_TABLE: u32 = 255;
const AGENT_TABLES: u32 = 0x7600_0000;

/// These rule priorities come just before the main table's rule, and so after the rules of other programs.
const FROM_HOST_ADDRESS: u32 = 32_700;
const WITH_SUBNETS: u32 = 32_701;
/// A table with a default route comes last, because it would shadow any table after it.
const WITH_DEFAULT: u32 = 32_702;

const THROW_METRIC: u32 = 1;
const DEVICE_METRIC: u32 = 2;
const SUBNET_METRIC: u32 = 1 << 19;
const REFUSED_METRIC: u32 = 1 << 20;

/// What a route does with its packets. If a range has several targets, the first in this order applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// The lookup continues as if this table did not exist.
    Throw,
    /// Packets go to a device. The route is deleted with the device, and the next target then applies.
    Device {
        index: u32,
        source: Option<IpAddr>,
    },
    /// The range is unreachable, and is marked so that the next agent can find the subnets that a crashed one accepted.
    Subnet,
    Unreachable,
}

pub type Entries = HashSet<(IpNet, Target)>;

#[derive(Clone)]
pub struct Table {
    netlink: Netlink,
    id: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Rule {
    From(IpAddr),
    Lookup { priority: u32, table: u32 },
}

/// Returns the ID of a network's table. It depends only on the name, so a restarted agent finds the same table.
pub fn table_id(network: &str) -> u32 {
    AGENT_TABLES | seed_of(network.as_bytes()) as u32 >> 8
}

pub fn is_agents(table: u32) -> bool {
    table >> 24 == AGENT_TABLES >> 24
}

impl Table {
    pub fn of(network: &str, netlink: Netlink) -> Self {
        Self { netlink, id: table_id(network) }
    }

    pub async fn entries(&self) -> anyhow::Result<Entries> {
        let routes = self.netlink.routes().await?;
        Ok(routes.iter().filter(|route| netlink::table_of(route) == self.id).filter_map(entry_of).collect())
    }

    /// Makes the table hold exactly `wanted`. Throw routes are added last and removed first, so that no traffic leaks
    /// past the table in between.
    pub async fn set_entries(&self, wanted: &Entries) -> anyhow::Result<()> {
        let (found, routes) = (self.entries().await?, self.netlink.0.route());
        let mut missing: Vec<_> = wanted.difference(&found).collect();
        missing.sort_by_key(|(_, target)| *target == Target::Throw);
        let mut stale: Vec<_> = found.difference(wanted).collect();
        stale.sort_by_key(|(_, target)| *target != Target::Throw);
        let mut outcome = Ok(());
        for (range, target) in missing {
            outcome = outcome.and(in_time(routes.add(self.route(*range, *target)?).replace().execute()).await);
        }
        for (range, target) in stale {
            // The route may have just been replaced, or deleted with its device.
            in_time(routes.del(self.route(*range, *target)?).execute()).await.ok();
        }
        outcome
    }

    /// Adds the rules that select this table. Packets from `host_addresses` still use the main table. That covers
    /// replies to inbound connections, and lets strict reverse-path filtering accept those connections and the agent's
    /// own datagrams.
    pub async fn enable(&self, has_default: bool, host_addresses: &[IpAddr]) -> anyhow::Result<()> {
        let priority = if has_default { WITH_DEFAULT } else { WITH_SUBNETS };
        for family in interfaces::families() {
            let exemptions = host_addresses.iter().filter(|own| family.has(**own)).map(|own| Rule::From(*own));
            let wanted: Vec<_> = exemptions.chain([Rule::Lookup { priority, table: self.id }]).collect();
            let found = self.rules(family).await?;
            for rule in wanted.iter().filter(|rule| !found.contains(rule)) {
                let mut request = self.netlink.0.rule().add();
                *request.message_mut() = rule.message(family);
                netlink::unless_present(in_time(request.execute()).await)?;
            }
            let is_stale = |rule: &&Rule| !wanted.contains(rule) && !self.is_of_another(**rule);
            self.remove_rules(family, found.iter().filter(is_stale)).await;
        }
        Ok(())
    }

    /// Removes the table and its rules, whichever process created them.
    pub async fn remove(&self) -> anyhow::Result<()> {
        for family in interfaces::families() {
            // A kernel may lack support for routing rules.
            let found = self.rules(family).await.unwrap_or_default();
            let is_shared = found.iter().any(|rule| self.is_of_another(*rule));
            let is_unused = |rule: &&Rule| match rule {
                Rule::From(_) => !is_shared,
                Rule::Lookup { table, .. } => *table == self.id,
            };
            self.remove_rules(family, found.iter().rev().filter(is_unused)).await;
        }
        self.set_entries(&Entries::new()).await
    }

    fn is_of_another(&self, rule: Rule) -> bool {
        matches!(rule, Rule::Lookup { table, .. } if table != self.id)
    }

    /// Returns the rules of all agents on this host.
    async fn rules(&self, family: Family) -> anyhow::Result<Vec<Rule>> {
        let version = if family == Family::V4 { IpVersion::V4 } else { IpVersion::V6 };
        let messages: Vec<_> = in_time(self.netlink.0.rule().get(version).execute().try_collect()).await?;
        Ok(messages.iter().filter_map(Rule::of).collect())
    }

    /// Removes the rules and ignores errors, because another agent may have removed them first.
    async fn remove_rules(&self, family: Family, rules: impl Iterator<Item = &Rule>) {
        for rule in rules.copied().collect::<Vec<_>>() {
            in_time(self.netlink.0.rule().del(rule.message(family)).execute()).await.ok();
        }
    }

    fn route(&self, range: IpNet, target: Target) -> anyhow::Result<RouteMessage> {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .table_id(self.id)
            .destination_prefix(range.addr(), range.prefix_len())?;
        Ok(match target {
            Target::Throw => route.kind(RouteType::Throw).priority(THROW_METRIC),
            Target::Device { index, source: None } => route.output_interface(index).priority(DEVICE_METRIC),
            Target::Device { index, source: Some(source) } => {
                route.output_interface(index).pref_source(source)?.priority(DEVICE_METRIC)
            }
            Target::Subnet => route.kind(RouteType::Unreachable).priority(SUBNET_METRIC),
            Target::Unreachable => route.kind(RouteType::Unreachable).priority(REFUSED_METRIC),
        }
        .build())
    }
}

fn entry_of(route: &RouteMessage) -> Option<(IpNet, Target)> {
    let target = match route.header.kind {
        RouteType::Throw => Target::Throw,
        RouteType::Unreachable if netlink::metric_of(route) == SUBNET_METRIC => Target::Subnet,
        RouteType::Unreachable => Target::Unreachable,
        _ => {
            let (mut index, mut source) = (None, None);
            for attribute in &route.attributes {
                match attribute {
                    RouteAttribute::Oif(link) => index = Some(*link),
                    RouteAttribute::PrefSource(RouteAddress::Inet(address)) => source = Some((*address).into()),
                    RouteAttribute::PrefSource(RouteAddress::Inet6(address)) => source = Some((*address).into()),
                    _ => {}
                }
            }
            Target::Device { index: index?, source }
        }
    };
    Some((netlink::range_of(route)?, target))
}

impl Rule {
    fn of(message: &RuleMessage) -> Option<Self> {
        let (mut priority, mut table, mut source) = (0, 0, None);
        for attribute in &message.attributes {
            match attribute {
                RuleAttribute::Priority(value) => priority = *value,
                RuleAttribute::Table(id) => table = *id,
                RuleAttribute::Source(address) => source = Some(*address),
                _ => {}
            }
        }
        match priority {
            FROM_HOST_ADDRESS if table == MAIN_TABLE => source.map(Self::From),
            WITH_SUBNETS | WITH_DEFAULT if is_agents(table) => Some(Self::Lookup { priority, table }),
            _ => None,
        }
    }

    fn message(self, family: Family) -> RuleMessage {
        use RuleAttribute::{FwMark, Priority, Source, Table};
        let mut rule = RuleMessage::default();
        rule.header.family = if family == Family::V4 { AddressFamily::Inet } else { AddressFamily::Inet6 };
        rule.header.action = RuleAction::ToTable;
        match self {
            Self::From(address) => {
                rule.header.src_len = IpNet::from(address).prefix_len();
                rule.attributes = vec![Priority(FROM_HOST_ADDRESS), Table(MAIN_TABLE), Source(address)];
            }
            Self::Lookup { priority, table } => {
                rule.header.flags = RuleFlags::Invert;
                rule.attributes = vec![Priority(priority), Table(table), FwMark(BYPASS_MARK)];
            }
        }
        rule
    }
}

/// Adds and deletes a dummy rule. Until a network namespace has had a custom rule, the kernel treats the IPv4 local and
/// main tables as one.
pub async fn separate_local_table(netlink: &Netlink) -> anyhow::Result<()> {
    let rule = Rule::From(std::net::Ipv4Addr::BROADCAST.into()).message(Family::V4);
    let mut request = netlink.0.rule().add();
    *request.message_mut() = rule.clone();
    netlink::unless_present(in_time(request.execute()).await)?;
    in_time(netlink.0.rule().del(rule).execute()).await.ok();
    Ok(())
}
