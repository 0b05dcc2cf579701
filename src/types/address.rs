//! Defines the address plan. The overlay's /48 holds a /72 for each network, which holds a /96 for each member index.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::Range,
    str::FromStr,
};

use anyhow::{Context, ensure};
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

/// Network IDs and indexes both have 24 bits.
pub const ID_LIMIT: u32 = 1 << 24;

const NETWORK_SHIFT: u32 = 128 - 72;
const INDEX_SHIFT: u32 = 128 - 96;

/// The /48 from which networks' prefixes are allocated.
#[derive(Clone, Copy, Debug)]
pub struct Overlay(Ipv6Net);

impl Overlay {
    pub fn network(self, id: u32) -> NetworkPrefix {
        let base = self.0.network().to_bits() | u128::from(id) << NETWORK_SHIFT;
        NetworkPrefix(Ipv6Net::new_assert(base.into(), 72))
    }
}

impl FromStr for Overlay {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        parse_prefix(text, 48).map(Self)
    }
}

/// One network's /72.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NetworkPrefix(Ipv6Net);

impl NetworkPrefix {
    pub fn id(self) -> u32 {
        (self.0.network().to_bits() >> NETWORK_SHIFT) as u32 % ID_LIMIT
    }

    pub fn net(self) -> Ipv6Net {
        self.0
    }
}

impl FromStr for NetworkPrefix {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        parse_prefix(text, 72).map(Self)
    }
}

impl TryFrom<String> for NetworkPrefix {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        text.parse()
    }
}

impl From<NetworkPrefix> for String {
    fn from(prefix: NetworkPrefix) -> Self {
        prefix.to_string()
    }
}

impl fmt::Display for NetworkPrefix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn parse_prefix(text: &str, length: u8) -> anyhow::Result<Ipv6Net> {
    let net = text.parse::<Ipv6Net>().ok().filter(|net| net.prefix_len() == length && net.trunc() == *net);
    net.filter(|net| is_usable(net.addr().into())).with_context(|| format!("{text:?} is not a unicast IPv6 /{length}"))
}

/// A member's number within its network. It determines the member's IPv6 and IPv4 addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub struct Index(u32);

impl Index {
    pub const NONE: Self = Self(0);
    /// The index of the address at which each agent serves DNS to its own host.
    pub const DNS: Self = Self(1);
    const FIRST_MEMBER: u32 = 2;

    pub fn get(self) -> u32 {
        self.0
    }

    pub fn from_bytes([high, middle, low]: [u8; 3]) -> Self {
        Self(u32::from_be_bytes([0, high, middle, low]))
    }

    pub fn to_bytes(self) -> [u8; 3] {
        let [_, bytes @ ..] = self.0.to_be_bytes();
        bytes
    }
}

impl TryFrom<u32> for Index {
    type Error = anyhow::Error;

    fn try_from(value: u32) -> anyhow::Result<Self> {
        ensure!(value < ID_LIMIT, "index {value} does not fit in 24 bits");
        Ok(Self(value))
    }
}

/// The IPv6 and IPv4 ranges of one network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranges {
    #[serde(rename = "ipv6")]
    pub prefix: NetworkPrefix,
    pub ipv4: Ipv4Net,
}

impl Ranges {
    pub fn ipv6_of(&self, index: Index) -> Ipv6Addr {
        (self.prefix.0.network().to_bits() | u128::from(index.0) << INDEX_SHIFT).into()
    }

    pub fn ipv4_of(&self, index: Index) -> Option<Ipv4Addr> {
        (1..self.last_ipv4_index()).contains(&index.0).then(|| (self.ipv4.network().to_bits() + index.0).into())
    }

    /// Returns the IPv6 /96 that an index owns, and its IPv4 /32 if the IPv4 range is large enough.
    pub fn prefixes_of(&self, index: Index) -> impl Iterator<Item = IpNet> + use<> {
        let ipv6 = IpNet::V6(Ipv6Net::new_assert(self.ipv6_of(index), 96));
        std::iter::once(ipv6).chain(self.ipv4_of(index).map(|address| IpAddr::V4(address).into()))
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        [IpNet::V6(self.prefix.0), IpNet::V4(self.ipv4)].iter().any(|range| range.contains(&address))
    }

    /// Returns the member index that owns an address. Reserved addresses have no owner.
    pub fn owner_of(&self, address: IpAddr) -> Option<Index> {
        let index = match address {
            IpAddr::V4(address) => {
                address.to_bits().checked_sub(self.ipv4.network().to_bits()).filter(|i| *i < self.last_ipv4_index())?
            }
            IpAddr::V6(address) if self.prefix.0.contains(&address) => {
                (address.to_bits() >> INDEX_SHIFT) as u32 % ID_LIMIT
            }
            IpAddr::V6(_) => return None,
        };
        (index >= Index::FIRST_MEMBER).then_some(Index(index))
    }

    /// Returns the member indexes that also have an IPv4 address.
    pub fn dual_stack_indexes(&self) -> Range<u32> {
        Index::FIRST_MEMBER..self.last_ipv4_index().max(Index::FIRST_MEMBER)
    }

    /// Returns the member indexes in allocation order. Dual-stack ones come first, and `seed` picks each group's start.
    pub fn probe_order(&self, seed: u64) -> impl Iterator<Item = Index> + use<> {
        let dual_stack = self.dual_stack_indexes();
        let ipv6_only = dual_stack.end + 1..ID_LIMIT;
        rotated(dual_stack, seed).chain(rotated(ipv6_only, seed))
    }

    /// Returns the ranges that must never be routed elsewhere. The IPv6 one is the whole /48, including other networks.
    pub fn reserved(&self) -> [IpNet; 2] {
        [self.ipv4.into(), Ipv6Net::new_assert(self.prefix.0.network(), 48).trunc().into()]
    }

    /// Returns whether a router may carry packets for this address, regardless of what its routes cover.
    pub fn is_routable(&self, address: IpAddr) -> bool {
        is_usable(address)
            && address != Ipv4Addr::BROADCAST
            && !self.reserved().iter().any(|range| range.contains(&address))
    }

    /// Parses a route, and refuses one that overlaps the reserved ranges. A default route is allowed, because it
    /// applies only to the remaining addresses.
    pub fn check_route(&self, text: &str) -> anyhow::Result<IpNet> {
        let route = parse_route(text)?;
        for taken in self.reserved().into_iter().filter(|_| !is_default(route)) {
            ensure!(!overlaps(route, taken), "route {route} overlaps the network's own range {taken}");
        }
        Ok(route)
    }

    fn last_ipv4_index(&self) -> u32 {
        self.ipv4.hostmask().to_bits().min(ID_LIMIT - 1)
    }
}

/// Returns every index of `range` once, starting at a position that `seed` picks.
pub fn rotated(range: Range<u32>, seed: u64) -> impl Iterator<Item = Index> {
    let start = range.start + (seed % range.len().max(1) as u64) as u32;
    (start..range.end).chain(range.start..start).map(Index)
}

pub fn parse_route(text: &str) -> anyhow::Result<IpNet> {
    let route: IpNet =
        text.parse().ok().with_context(|| format!("route {text:?} is not a CIDR such as 10.1.0.0/16"))?;
    ensure!(route.trunc() == route, "route {route} has host bits set; write {}", route.trunc());
    Ok(route)
}

pub fn is_default(route: IpNet) -> bool {
    route.prefix_len() == 0
}

pub fn overlaps(a: IpNet, b: IpNet) -> bool {
    a.contains(&b) || b.contains(&a)
}

/// Parses one of a Tunnel's addresses. Returns the address itself, or the first address of a prefix.
pub fn base_address(text: &str) -> Option<IpAddr> {
    let address = text.parse().ok().or_else(|| text.parse::<IpNet>().ok().map(|net| net.network()))?;
    is_usable(address).then_some(address)
}

/// Returns whether an EndpointSlice may hold the address. The API server refuses a whole slice for one bad address.
fn is_usable(address: IpAddr) -> bool {
    let special = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local() || address.to_ipv4_mapped().is_some(),
    };
    !(special || address.is_unspecified() || address.is_loopback() || address.is_multicast())
}

/// Shorthands for the tests of all crates.
#[cfg(any(test, feature = "testing"))]
pub mod testing {
    use super::*;

    pub fn ranges(ipv4: &str) -> Ranges {
        Ranges { prefix: "fd61:706f:7879:0:100::/72".parse().unwrap(), ipv4: ipv4.parse().unwrap() }
    }

    pub fn index(value: u32) -> Index {
        value.try_into().unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::{testing::*, *};

    #[test]
    fn a_network_id_sits_in_bytes_six_to_eight() {
        let overlay: Overlay = "fd61:706f:7879::/48".parse().unwrap();
        assert_eq!(overlay.network(1).to_string(), "fd61:706f:7879:0:100::/72");
        assert_eq!(overlay.network(0xabcdef).to_string(), "fd61:706f:7879:abcd:ef00::/72");
        assert_eq!(overlay.network(0xabcdef).id(), 0xabcdef);
    }

    #[test]
    fn prefixes_of_another_shape_are_refused() {
        for text in ["fd61::/64", "fd61::1/72", "10.0.0.0/8", "fe80::/72", ""] {
            assert!(text.parse::<NetworkPrefix>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_index_gives_both_addresses_and_is_found_from_either() {
        let ranges = ranges("198.19.0.0/16");
        let prefixes: Vec<_> = ranges.prefixes_of(index(0x0102)).collect();
        assert_eq!(prefixes, ["fd61:706f:7879:0:100:102::/96".parse().unwrap(), "198.19.1.2/32".parse().unwrap()]);
        for prefix in prefixes {
            assert_eq!(ranges.owner_of(prefix.broadcast()), Some(index(0x0102)));
        }
    }

    #[test]
    fn reserved_and_foreign_addresses_have_no_owner() {
        let ranges = ranges("198.19.0.0/16");
        for text in ["198.19.0.0", "198.19.0.1", "198.19.255.255", "198.20.0.5", "10.0.0.5", "fd61:706f:7879:0:200:5::"]
        {
            assert_eq!(ranges.owner_of(text.parse().unwrap()), None, "{text}");
        }
    }

    #[test]
    fn dual_stack_indexes_are_probed_before_the_rest() {
        let ranges = ranges("10.0.0.0/29");
        let order: Vec<_> = ranges.probe_order(3).take(6).collect();
        assert_eq!(order, [5, 6, 2, 3, 4, 11].map(index));
        assert_eq!(ranges.ipv4_of(index(11)), None);
    }

    #[test]
    fn routes_may_not_touch_the_overlay() {
        let ranges = ranges("198.19.0.0/16");
        assert!(ranges.check_route("10.1.0.0/16").is_ok() && ranges.check_route("0.0.0.0/0").is_ok());
        for text in ["198.19.4.1", "fd61:706f:7879:9::1", "169.254.169.254", "127.0.0.1", "255.255.255.255"] {
            assert!(!ranges.is_routable(text.parse().unwrap()), "{text}");
        }
        for text in ["198.19.4.0/24", "198.0.0.0/8", "128.0.0.0/1", "fd61:706f:7879:9::/64", "10.1.0.1/16", "10.1.0.0"]
        {
            assert!(ranges.check_route(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_prefix_stands_for_its_base_and_special_addresses_for_nothing() {
        assert_eq!(base_address("fd00::5/96"), "fd00::".parse().ok());
        assert_eq!(base_address("10.0.0.1"), "10.0.0.1".parse().ok());
        for text in ["nonsense", "127.0.0.1", "169.254.1.1", "::ffff:10.0.0.1", "0.0.0.0/0"] {
            assert_eq!(base_address(text), None, "{text}");
        }
    }
}
