//! Resolves the arguments of `can-reach` to members, services and addresses. It does no I/O.

use std::{fmt, net::IpAddr, str::FromStr};

use anyhow::{Context, bail};
use kube::ResourceExt;
use vpc_api::{network::DnsRecord, service::VPCService};
use vpc_command_line::output::list;
use vpc_protocol::access::{ICMP, protocol_name, protocol_number};
use vpc_types::domain::{DomainPattern, is_within};

use crate::{member::MemberSummary, snapshot::Snapshot};

const DEFAULT_ZONE: &str = "vpc.internal";
const MAX_SUGGESTIONS: usize = 8;

/// The `TO:PORT` argument, with the host not yet resolved.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub host: String,
    pub protocol: u8,
    /// The port is zero for ICMP.
    pub port: u16,
}

pub enum Target<'a> {
    Member(&'a MemberSummary),
    Service(&'a VPCService),
    /// An address that belongs to neither a member nor a service.
    Address(IpAddr),
    /// A name that a member routes.
    Routed(String),
}

impl Destination {
    pub fn port_text(&self) -> String {
        let protocol = protocol_name(self.protocol).unwrap_or_default();
        if self.protocol == ICMP { protocol.to_owned() } else { format!("{}/{protocol}", self.port) }
    }
}

impl FromStr for Destination {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            let host = host
                .strip_prefix('[')
                .map_or(Some(host).filter(|host| !host.contains(':')), |host| host.strip_suffix(']'))?;
            let (port, protocol) = match port.split_once('/').unwrap_or((port, "TCP")) {
                _ if port.eq_ignore_ascii_case("icmp") => (0, ICMP),
                (port, protocol) => (
                    port.parse().ok().filter(|port| *port != 0)?,
                    protocol_number(&protocol.to_ascii_uppercase()).filter(|protocol| *protocol != ICMP)?,
                ),
            };
            (!host.is_empty()).then(|| Self { host: host.to_owned(), protocol, port })
        };
        parse().context("expected TO:PORT, such as web:80, 10.1.0.2:53/udp, [fd00::1]:443 or db.member:icmp")
    }
}

impl<'a> Target<'a> {
    /// Resolves `word` in `network` first, and then in the other networks. An address is resolved only in `network`,
    /// because networks may use the same addresses.
    pub fn find(snapshot: &'a Snapshot, word: &str, network: &str) -> anyhow::Result<Self> {
        let address = word.parse::<IpAddr>().ok();
        let is_service = |service: &&VPCService| {
            relative(snapshot, word, service.network()) == service.hostname()
                || service.name_any() == word
                || service.vips().any(|vip| Some(vip) == address)
        };
        for scope in [Some(network)].into_iter().chain(address.is_none().then_some(None)) {
            let services =
                snapshot.services.iter().filter(|service| scope.is_none_or(|scope| service.network() == scope));
            // If several services ask for one hostname, DNS answers with the one that was granted it.
            if let Some(service) = services
                .filter(is_service)
                .min_by_key(|service| (service.name_any() != word, !service.holds_hostname()))
            {
                return Ok(Self::Service(service));
            }
            if let Some(member) = member_named(snapshot, word, scope)? {
                return Ok(Self::Member(member));
            }
        }
        address.map_or_else(|| Self::of_other_name(snapshot, word, network), |address| Ok(Self::Address(address)))
    }

    /// Finds the longest match among the network's records and the names that its members route.
    fn of_other_name(snapshot: &'a Snapshot, word: &str, network: &str) -> anyhow::Result<Self> {
        let (name, own) = (word.trim_end_matches('.').to_ascii_lowercase(), snapshot.network(network)?);
        let records = own.records();
        let records = records.iter().filter_map(|record| Some((record.name.parse().ok()?, Some(record))));
        let routed = snapshot.members_of(network).flat_map(|member| &member.domains).map(|it| (it.clone(), None));
        let matches = routed.chain(records).filter(|(pattern, _): &(DomainPattern, _)| pattern.covers(&name));
        let mut zones =
            own.spec.dns.iter().flat_map(|dns| &dns.zones).filter_map(|zone| zone.domain.parse::<DomainPattern>().ok());
        match matches.max_by_key(|(pattern, _)| (!pattern.is_wildcard(), pattern.base().len())) {
            Some((_, None)) => Ok(Self::Routed(name)),
            Some((_, Some(DnsRecord { service: Some(service), .. }))) => {
                let found = snapshot.services.iter().find(|it| it.network() == network && it.name_any() == *service);
                found
                    .map(Self::Service)
                    .with_context(|| format!("the record {name} is for VPCService {service}, which does not exist"))
            }
            Some((_, Some(DnsRecord { addresses, .. }))) => {
                let address = addresses
                    .first()
                    .and_then(|text| text.parse::<IpAddr>().ok())
                    .context("the record has no address")?;
                Self::find(snapshot, &address.to_string(), network)
            }
            None => match zones.find(|zone| is_within(&name, zone.as_str())) {
                Some(zone) => bail!("only the servers of the zone {zone} know {name}: give its address"),
                None => bail!(
                    "no service or connected member is named {word}, and no record or router has it: see `kubectl vpc status`"
                ),
            },
        }
    }

    pub fn network(&self) -> Option<&str> {
        match self {
            Self::Member(member) => Some(&member.network),
            Self::Service(service) => Some(service.network()),
            Self::Address(_) | Self::Routed(_) => None,
        }
    }
}

impl fmt::Display for Target<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Member(member) => member.name.fmt(f),
            Self::Service(service) => write!(f, "service {}", service.name_any()),
            Self::Address(address) => address.fmt(f),
            Self::Routed(name) => name.fmt(f),
        }
    }
}

pub fn find_member<'a>(snapshot: &'a Snapshot, word: &str, network: Option<&str>) -> anyhow::Result<&'a MemberSummary> {
    member_named(snapshot, word, network)?
        .with_context(|| format!("no device or connected member is named {word}: see `kubectl vpc status`"))
}

fn member_named<'a>(
    snapshot: &'a Snapshot,
    word: &str,
    network: Option<&str>,
) -> anyhow::Result<Option<&'a MemberSummary>> {
    let is_meant = |member: &&MemberSummary| {
        network.is_none_or(|network| member.network == network)
            && member.goes_by(&relative(snapshot, word, &member.network))
    };
    let mut found: Vec<_> = snapshot.members.iter().filter(is_meant).collect();
    if found.is_empty() {
        found.extend(snapshot.absent.iter().filter(is_meant));
    }
    if found.len() > 1 {
        let describe = |member: &&MemberSummary| {
            format!("{} in {} with Tunnel {}", member.name, member.network, member.tunnels[0].name_any())
        };
        bail!(
            "{word} fits several members ({}): give a whole name or a Tunnel's, or pass --network",
            list(found.iter().take(MAX_SUGGESTIONS).map(describe))
        );
    }
    Ok(found.first().copied())
}

/// Returns `word` in lower case and without the network's domain.
fn relative(snapshot: &Snapshot, word: &str, network: &str) -> String {
    let word = word.trim_end_matches('.').to_ascii_lowercase();
    let domain = snapshot.network(network).ok().and_then(|network| network.status.as_ref()?.domain.clone());
    let suffix = format!(".{}", domain.unwrap_or_else(|| format!("{network}.{DEFAULT_ZONE}")));
    word.strip_suffix(&suffix).unwrap_or(&word).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_needs_a_host_and_a_port_or_icmp() {
        let read = |text: &str| text.parse().map(|to: Destination| format!("{} {}", to.host, to.port_text()));
        assert_eq!(
            ["web:80", "[fd00::1]:53/Udp", "a.member:ICMP"].map(|text| read(text).unwrap()),
            ["web 80/TCP", "fd00::1 53/UDP", "a.member ICMP"]
        );
        for text in
            ["web", "web:", ":80", "web:0", "web:65536", "web:80/icmp", "web:80/gre", "fd00::1:80", "[fd00::1:80"]
        {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
