//! Classifies addresses as private or public, and decides which addresses a route covers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::{
    address::{is_default, overlaps},
    transport::Family,
};

/// The private ranges are those of RFC 1918, the shared address space of RFC 6598, and unique local addresses.
pub const PRIVATE: [IpNet; 5] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 0)), 8),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(172, 16, 0, 0)), 12),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(192, 168, 0, 0)), 16),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(100, 64, 0, 0)), 10),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfc00, 0, 0, 0, 0, 0, 0, 0)), 7),
];

/// The addresses to which a member sends DNS queries for its exit node. Neither is routed on the internet.
pub const EXIT_RESOLVERS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 0, 53)), IpAddr::V6(Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 0x53))];

pub fn exit_resolver(family: Family) -> IpAddr {
    EXIT_RESOLVERS[usize::from(family == Family::V6)]
}

/// Returns whether every address of the range is private.
pub fn is_private(range: impl Into<IpNet>) -> bool {
    let range = range.into();
    PRIVATE.iter().any(|private| private.contains(&range))
}

/// Returns whether no address of the range is private. A range such as 0.0.0.0/1 is neither public nor private.
pub fn is_public(range: impl Into<IpNet>) -> bool {
    let range = range.into();
    !PRIVATE.iter().any(|private| overlaps(*private, range))
}

/// Returns whether a route, a grant or a policy for `route` includes the address. A default route includes only public
/// addresses.
pub fn covers(route: IpNet, address: IpAddr) -> bool {
    route.contains(&address) && (!is_default(route) || is_public(address))
}

/// Returns whether a range is too wide for a subnet. A few such public ranges would make their router an exit node.
pub fn is_too_wide(range: IpNet) -> bool {
    !is_private(range) && range.prefix_len() < if range.addr().is_ipv4() { 8 } else { 16 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(text: &str) -> IpNet {
        text.parse().unwrap()
    }

    #[test]
    fn a_range_is_private_public_or_partly_both() {
        for text in ["10.0.0.0/8", "172.31.255.0/24", "192.168.1.1/32", "100.127.0.0/16", "fd00::/8", "fc00::/7"] {
            assert!(is_private(range(text)) && !is_public(range(text)), "{text}");
        }
        for text in ["192.0.2.0/24", "172.32.0.0/12", "100.128.0.0/9", "198.18.0.0/15", "2001:db8::/32"] {
            assert!(is_public(range(text)) && !is_private(range(text)), "{text}");
        }
        for text in ["0.0.0.0/0", "0.0.0.0/1", "10.0.0.0/7", "8000::/1"] {
            assert!(!is_public(range(text)) && !is_private(range(text)), "{text}");
        }
    }

    #[test]
    fn a_default_route_covers_only_public_addresses() {
        let covered = |route, address: &str| covers(range(route), address.parse().unwrap());
        assert!(
            covered("0.0.0.0/0", "203.0.113.1") && covered("::/0", "2001:db8::1") && covered("10.0.0.0/8", "10.0.0.1")
        );
        assert!(!covered("0.0.0.0/0", "10.0.0.1") && !covered("::/0", "fd00::1") && !covered("::/0", "203.0.113.1"));
    }
}
