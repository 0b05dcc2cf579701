//! The addresses that a router gives out for the names that it routes. None of them exists on the internet.
//!
//! Each router's block follows from its index, so nothing is allocated, and its clients route the block before they ask.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::{
    address::{Index, Ranges},
    transport::Family,
};

/// The IPv4 range is the upper half of class E, since some clusters use the lower. The IPv6 one is within RFC 6666's.
pub const POOLS: [IpNet; 2] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(248, 0, 0, 0)), 5),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0x100, 0, 0, 0, 0, 1, 0xf800, 0)), 101),
];
const BLOCK_BITS: u8 = 11;
const RESOLVER: u16 = 1;
/// A name has two addresses in each family, so that a client can fall back from one server to another.
pub const ADDRESSES_PER_NAME: u16 = 2;
/// This leaves out the block's first two addresses, and its last two, of which one may be the broadcast address.
pub const MAX_NAMES: u16 = (1 << BLOCK_BITS) / ADDRESSES_PER_NAME - 2;

/// One router's addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block(u16);

impl Block {
    /// The network's ID shifts the blocks, so that those of a host's several networks rarely meet.
    pub fn of(ranges: Ranges, router: Index) -> Self {
        Self(router.get().wrapping_add(ranges.prefix.id().wrapping_mul(40_503)) as u16)
    }

    pub fn range(self, family: Family) -> IpNet {
        let first = self.at(family, 0);
        IpNet::new_assert(first, IpNet::from(first).max_prefix_len() - BLOCK_BITS)
    }

    #[inline]
    pub fn contains(self, address: IpAddr) -> bool {
        self.range(Family::of(address)).contains(&address)
    }

    /// Returns the address at which the router answers DNS queries.
    pub fn resolver(self, family: Family) -> IpAddr {
        self.at(family, RESOLVER)
    }

    /// Returns the addresses of the name that has this number.
    pub fn addresses(self, family: Family, name: u16) -> impl Iterator<Item = IpAddr> {
        (0..ADDRESSES_PER_NAME).map(move |nth| self.at(family, (name + 1) * ADDRESSES_PER_NAME + nth))
    }

    fn at(self, family: Family, offset: u16) -> IpAddr {
        let number = u32::from(self.0) << BLOCK_BITS | u32::from(offset);
        match pool(family).network() {
            IpAddr::V4(first) => Ipv4Addr::from_bits(first.to_bits() | number).into(),
            IpAddr::V6(first) => Ipv6Addr::from_bits(first.to_bits() | u128::from(number)).into(),
        }
    }
}

pub fn pool(family: Family) -> IpNet {
    POOLS[usize::from(family == Family::V6)]
}

pub fn contains(range: impl Into<IpNet>) -> bool {
    let range = range.into();
    POOLS.iter().any(|pool| pool.contains(&range))
}

pub fn is_resolver(address: IpAddr) -> bool {
    contains(address) && offset_of(address) == RESOLVER
}

/// Returns the number of the name that an address of a block stands for.
pub fn name_at(address: IpAddr) -> Option<u16> {
    (offset_of(address) / ADDRESSES_PER_NAME).checked_sub(1)
}

fn offset_of(address: IpAddr) -> u16 {
    let last = match address {
        IpAddr::V4(address) => address.to_bits() as u16,
        IpAddr::V6(address) => address.to_bits() as u16,
    };
    last % (1 << BLOCK_BITS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::testing::ranges;

    #[test]
    fn every_address_of_the_last_block_is_routable_and_leads_back_to_its_name() {
        for (family, name) in Family::BOTH.into_iter().flat_map(|family| (0..MAX_NAMES).map(move |name| (family, name)))
        {
            for address in Block(u16::MAX).addresses(family, name) {
                assert!(ranges("198.19.0.0/16").is_routable(address) && contains(address) && !is_resolver(address));
                assert_eq!(
                    (name_at(address), Block(u16::MAX).contains(address), Block(0).contains(address)),
                    (Some(name), true, false)
                );
            }
        }
    }
}
