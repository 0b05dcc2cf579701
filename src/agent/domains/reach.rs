//! Decides which addresses a routed name may lead to. Whoever controls the name's DNS chooses them. It does no I/O.

use std::net::IpAddr;

use ipnet::IpNet;
use vpc_types::{
    address::Ranges,
    scope::{EXIT_RESOLVERS, is_private},
    synthetic,
    transport::Family,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reach {
    /// The ranges of the router's grant.
    pub allowed_routes: Vec<IpNet>,
    /// The ranges that the host reaches without a gateway.
    pub on_link: Vec<IpNet>,
    pub host_addresses: Vec<IpAddr>,
    /// The ranges of all networks that the host has joined.
    pub overlays: Vec<IpNet>,
}

impl Reach {
    /// Returns whether the host has an address with which to reach this family.
    pub fn has(&self, family: Family) -> bool {
        let is_link_local = |own: &IpAddr| matches!(own, IpAddr::V6(own) if own.is_unicast_link_local());
        self.host_addresses.iter().any(|own| family.has(*own) && !own.is_loopback() && !is_link_local(own))
    }

    /// Returns why the address is refused, if it is.
    pub fn refusal(&self, ranges: Ranges, address: IpAddr) -> Option<&'static str> {
        let within = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
        // Linux takes 0.0.0.0/8 for this host or this link.
        let is_this_network = matches!(address, IpAddr::V4(address) if address.octets()[0] == 0);
        let is_ours = within(&self.overlays) || synthetic::contains(address) || EXIT_RESOLVERS.contains(&address);
        if !ranges.is_routable(address) || is_ours || is_this_network {
            Some("is an address of the overlay, of loopback or of a link, which is never routed")
        } else if self.host_addresses.contains(&address) {
            Some("is this host's own, which is never routed")
        } else if (is_private(address) || within(&self.on_link)) && !within(&self.allowed_routes) {
            Some("is private or on one of this host's links: add its range to the credential's allowedRoutes")
        } else {
            (!self.has(Family::of(address))).then_some("is of a family in which this host has no address")
        }
    }
}

#[cfg(test)]
mod tests {
    use vpc_types::address::testing::ranges;

    use super::*;

    #[test]
    fn a_name_leads_to_the_internet_and_to_granted_ranges_and_no_grant_opens_the_rest() {
        let nets = |texts: &[&str]| Vec::from_iter(texts.iter().map(|text| text.parse().unwrap()));
        let reach = Reach {
            allowed_routes: nets(&["10.1.0.0/16", "127.0.0.0/8", "169.254.0.0/16", "198.18.0.0/15", "fd00::/8"]),
            on_link: nets(&["192.0.2.0/24"]),
            host_addresses: vec![[10, 1, 0, 1].into(), "2001:db8::1".parse().unwrap()],
            overlays: nets(&["198.18.0.0/16"]),
        };
        let is_allowed = |text: &str| reach.refusal(ranges("198.19.0.0/16"), text.parse().unwrap()).is_none();
        for allowed in ["203.0.113.1", "10.1.0.2", "2001:db8:9::1", "fd10::1"] {
            assert!(is_allowed(allowed), "{allowed}");
        }
        let refused = "10.2.0.1 100.64.0.1 192.0.2.9 10.1.0.1 127.0.0.1 169.254.169.254 198.19.0.2 198.18.0.2 0.0.0.0 0.1.2.3 \
            224.0.0.1 248.0.0.2 255.255.255.255 ::1 fe80::1 ::ffff:10.2.0.1 fd61:706f:7879:0:200::2";
        for refused in refused.split_whitespace() {
            assert!(!is_allowed(refused), "{refused}");
        }
    }
}
