//! The member's addresses in its network, and the next hop for each destination. It does no I/O.

use std::net::IpAddr;

use vpc_types::address::{Index, Ranges};

#[derive(Clone, Copy, PartialEq)]
pub struct OwnAddresses {
    pub ranges: Ranges,
    pub index: Index,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NextHop {
    /// The destination is another member.
    Overlay,
    /// The destination is a port that this member exposes.
    Hairpin,
    /// The destination is reached through the host's own network.
    Direct,
}

impl OwnAddresses {
    /// Returns this member's address in the family of `other`.
    pub fn address_like(&self, other: IpAddr) -> Option<IpAddr> {
        match other {
            IpAddr::V4(_) => self.ranges.ipv4_of(self.index).map(Into::into),
            IpAddr::V6(_) => Some(self.ranges.ipv6_of(self.index).into()),
        }
    }

    /// Returns the next hop, or `None` for a reserved address that this member cannot reach.
    pub fn next_hop_to(&self, address: IpAddr) -> Option<NextHop> {
        if !self.ranges.reserved().iter().any(|range| range.contains(&address)) {
            return Some(NextHop::Direct);
        }
        if self.address_like(address)? == address {
            return Some(NextHop::Hairpin);
        }
        (self.ranges.owner_of(address)? != self.index).then_some(NextHop::Overlay)
    }
}

#[cfg(test)]
pub mod tests {
    use vpc_types::address::testing::{index, ranges};

    use super::*;

    pub fn own_addresses(at: u32) -> OwnAddresses {
        OwnAddresses { ranges: ranges("198.19.0.0/16"), index: index(at) }
    }

    #[test]
    fn no_address_of_the_overlay_goes_to_the_hosts_network() {
        let next_hop = |address: &str| own_addresses(2).next_hop_to(address.parse().unwrap());
        assert_eq!(["198.19.0.2", "198.19.0.3"].map(next_hop), [Some(NextHop::Hairpin), Some(NextHop::Overlay)]);
        assert_eq!(["198.20.0.2", "fd00::1"].map(next_hop), [Some(NextHop::Direct); 2]);
        assert_eq!(["198.19.0.1", "198.19.255.255", "fd61:706f:7879:77::2"].map(next_hop), [None; 3]);
        assert_eq!(
            own_addresses(70_000).next_hop_to("198.19.0.3".parse().unwrap()),
            None,
            "it has no IPv4 address to send from"
        );
    }
}
