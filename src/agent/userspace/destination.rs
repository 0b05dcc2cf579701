//! Resolves a program's destination to the addresses to try. Every connection and flow is routed here.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use vpc_types::names::HostPort;

use super::{
    flags::Protocol,
    metrics::{Cause, Direction, Failure},
    names,
    own_addresses::{NextHop, OwnAddresses},
};
use crate::{
    dns::{
        Resolver,
        zone::{Found, Zone},
    },
    routes::map::{Decision, RouteMap},
};

const MAX_CANDIDATES: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Address(SocketAddr),
    /// The name is in lower case. If it ends with a dot, no search domain applies.
    Name(String, u16),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub address: SocketAddr,
    pub next_hop: NextHop,
    /// This is the service's virtual IP, if the address was picked as one of its endpoints.
    pub vip: Option<IpAddr>,
}

impl Destination {
    /// Returns `None` unless `host` is an IP address or a plain name. With looser syntax, the host's resolver might
    /// read a string as a name in the network's zone when we do not.
    pub fn new(host: &str, port: u16) -> Option<Self> {
        let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let name = host.strip_suffix('.').unwrap_or(host);
        match bare.parse() {
            _ if port == 0 => None,
            Ok(address) => Some(Self::Address(SocketAddr::new(address, port))),
            Err(_) if name.len() <= 253 && name.split('.').all(is_label) => {
                Some(Self::Name(host.to_ascii_lowercase(), port))
            }
            Err(_) => None,
        }
    }

    /// Returns the addresses to try, in order. The list is never empty.
    pub async fn candidates(
        &self,
        protocol: Protocol,
        own_addresses: Option<OwnAddresses>,
        resolver: &Resolver,
    ) -> Result<Vec<Candidate>, Failure> {
        let (addresses, port) = match self {
            Self::Address(address) => (vec![address.ip()], address.port()),
            Self::Name(name, port) if name == "localhost" && own_addresses.is_none() => {
                (vec![Ipv4Addr::LOCALHOST.into()], *port)
            }
            Self::Name(name, port) => (resolve(name, resolver).await?, *port),
        };
        let picked = own_addresses
            .and_then(|own_addresses| pick(&addresses, port, protocol, own_addresses, &mut resolver.zone()));
        let chosen = picked
            .map_or_else(|| choose(addresses, port, own_addresses), |picked| picked.map(|candidate| vec![candidate]));
        through_routers(chosen?, own_addresses, &resolver.zone().routes)
    }
}

fn through_routers(
    mut candidates: Vec<Candidate>,
    own_addresses: Option<OwnAddresses>,
    routes: &RouteMap,
) -> Result<Vec<Candidate>, Failure> {
    let Some(own_addresses) = own_addresses else { return Ok(candidates) };
    candidates.retain_mut(|Candidate { address, next_hop, .. }| match routes.decide(address.ip()) {
        _ if *next_hop != NextHop::Direct => true,
        Decision::Host => true,
        Decision::Tunnel => {
            *next_hop = NextHop::Overlay;
            own_addresses.address_like(address.ip()).is_some()
        }
        Decision::Refuse => false,
    });
    let stopped = || Direction::Outbound.failed(Cause::Unreachable, "no router or exit node carries that address now");
    Some(candidates).filter(|candidates| !candidates.is_empty()).ok_or_else(stopped)
}

/// Picks an endpoint if `addresses` are a service's VIPs, and otherwise returns `None`. IPv4 is tried first, so that
/// affinity holds for a name.
fn pick(
    addresses: &[IpAddr],
    port: u16,
    protocol: Protocol,
    own_addresses: OwnAddresses,
    zone: &mut Zone,
) -> Option<Result<Candidate, Failure>> {
    let Zone { services: Some(services), here, .. } = zone else { return None };
    let mut vips: Vec<_> = addresses.iter().map(IpAddr::to_canonical).filter(|vip| services.is_vip(*vip)).collect();
    vips.sort();
    let protocol =
        if protocol == Protocol::Tcp { vpc_service_proxy::Protocol::Tcp } else { vpc_service_proxy::Protocol::Udp };
    let picked = vips.iter().find_map(|vip| {
        let address = services.pick((*vip, port).into(), protocol, here)?;
        Some(Candidate {
            address,
            next_hop: own_addresses.next_hop_to(address.ip()).filter(|next_hop| *next_hop != NextHop::Direct)?,
            vip: Some(*vip),
        })
    });
    let refusal = || Direction::Outbound.failed(Cause::Refused, "the service has no such port, or no ready member");
    (!vips.is_empty()).then(|| picked.ok_or_else(refusal))
}

impl From<&HostPort> for Destination {
    fn from(address: &HostPort) -> Self {
        let (host, port) = address.parts();
        host.parse().map_or_else(|_| Self::Name(host.to_owned(), port), |ip| Self::Address(SocketAddr::new(ip, port)))
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name, port) => write!(f, "{name}:{port}"),
        }
    }
}

impl Candidate {
    pub fn direction(self) -> Direction {
        if self.next_hop == NextHop::Direct { Direction::Direct } else { Direction::Outbound }
    }
}

/// Orders the addresses. Members are shuffled, each with its IPv4 address first, and others keep the resolver's order.
fn choose(addresses: Vec<IpAddr>, port: u16, own_addresses: Option<OwnAddresses>) -> Result<Vec<Candidate>, Failure> {
    let candidate = |address: IpAddr| {
        // Until the first join, only loopback is known to be outside the network.
        let next_hop = own_addresses.map_or(address.is_loopback().then_some(NextHop::Direct), |own_addresses| {
            own_addresses.next_hop_to(address)
        })?;
        Some(Candidate { address: (address, port).into(), next_hop, vip: None })
    };
    let mut candidates: Vec<_> = addresses.iter().map(IpAddr::to_canonical).filter_map(candidate).collect();
    let order = RandomState::new();
    candidates.sort_by_cached_key(|Candidate { address, .. }| {
        Some((order.hash_one(own_addresses?.ranges.owner_of(address.ip())?), address.is_ipv6()))
    });
    candidates.truncate(MAX_CANDIDATES);
    match own_addresses {
        _ if !candidates.is_empty() => Ok(candidates),
        Some(_) => {
            Err(Direction::Outbound.failed(Cause::Unreachable, "no member of this network can be reached there"))
        }
        None => Err(not_joined()),
    }
}

async fn resolve(name: &str, resolver: &Resolver) -> Result<Vec<IpAddr>, Failure> {
    let is_searched = !name.ends_with('.') && name != "localhost";
    let mut expansions = if is_searched { resolver.zone().search_candidates(name) } else { Vec::new() };
    let mut overridden = if is_searched { names::overridden_expansions(name, resolver) } else { Vec::new() };
    if !name.contains('.') {
        expansions.append(&mut overridden);
    }
    for expanded in expansions {
        match resolve_exactly(&format!("{expanded}."), resolver).await {
            Err(failure) if failure.cause == Cause::Unresolved => {}
            // The search stops at a failing server or an empty service, or it could find an unrelated host with the
            // same short name.
            found => return found,
        }
    }
    let mut found = resolve_exactly(name, resolver).await;
    for expanded in overridden {
        if found.as_ref().is_err_and(|failure| failure.cause == Cause::Unresolved) {
            found = resolve_exactly(&format!("{expanded}."), resolver).await;
        }
    }
    found
}

async fn resolve_exactly(name: &str, resolver: &Resolver) -> Result<Vec<IpAddr>, Failure> {
    let missing = || Direction::Outbound.failed(Cause::Unresolved, "the network has no such name");
    let found = resolver.zone().find(name.trim_end_matches('.'));
    match found {
        Found::Addresses(addresses) if addresses.is_empty() => {
            Err(Direction::Outbound.failed(Cause::Unreachable, "the name has no member that is ready"))
        }
        Found::Addresses(addresses) => Ok(addresses),
        Found::Missing | Found::Reverse(_) => Err(missing()),
        Found::Unknown => Err(not_joined()),
        Found::AtRelay(relative) => {
            let addresses = resolver.ask_relay(relative).await.ok_or_else(not_joined)?.addresses;
            if addresses.is_empty() { Err(missing()) } else { Ok(addresses) }
        }
        Found::Outside => names::resolve(name, resolver).await,
    }
}

pub fn not_joined() -> Failure {
    Direction::Outbound.failed(Cause::Unreachable, "the agent is not connected to its network: see its log")
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::userspace::own_addresses::tests::own_addresses;

    fn chosen(addresses: &[&str], own_addresses: Option<OwnAddresses>) -> Vec<Candidate> {
        choose(addresses.iter().map(|address| address.parse().unwrap()).collect(), 80, own_addresses)
            .unwrap_or_default()
    }

    #[test]
    fn only_addresses_and_plain_names_are_destinations() {
        let read = |host| Destination::new(host, 80).map(|destination| destination.to_string());
        assert_eq!(["[::1]", "::1", "My_Host."].map(read).map(Option::unwrap), ["[::1]:80", "[::1]:80", "my_host.:80"]);
        for host in ["", ".", "web.vpc.internal..", "web.vpc.internal\0", r"web.vpc.interna\108", "a b", "[web]"] {
            assert_eq!(read(host), None, "{host:?}");
        }
    }

    #[test]
    fn a_mapped_address_is_routed_as_ipv4_and_before_the_first_join_only_loopback_is() {
        assert_eq!(chosen(&["::ffff:198.19.0.3"], Some(own_addresses(2)))[0].next_hop, NextHop::Overlay);
        assert_eq!(chosen(&["198.19.0.3", "192.0.2.1"], None), []);
        assert_eq!(chosen(&["127.0.0.1"], None)[0].next_hop, NextHop::Direct);
    }

    #[test]
    fn every_member_gets_to_be_first_and_the_hosts_order_is_kept() {
        let first = |_| chosen(&["198.19.0.2", "198.19.0.3", "198.19.0.4"], Some(own_addresses(2)))[0].address;
        assert_eq!((0..200).map(first).collect::<HashSet<_>>().len(), 3);
        assert!(chosen(&["2001:db8::1", "192.0.2.1"], Some(own_addresses(2)))[0].address.is_ipv6());
    }
}
