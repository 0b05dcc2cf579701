//! Checks whether a network's range can be routed on this host without taking over addresses in use. It does no I/O.

use std::net::IpAddr;

use ipnet::IpNet;
use vpc_platform::{
    linux::network::topology::Topology,
    routes::{Origin, Route},
};
use vpc_types::{address::overlaps, scope::is_private};

use crate::routes::map::is_own_link;

/// Returns what conflicts with `range`, if anything does. A route that the LAN may have advertised does not count, or
/// else the LAN could turn the overlay off and take its traffic.
pub fn obstacle(range: IpNet, host: &Topology, relays: &[IpAddr], resolvers: &[IpAddr]) -> Option<String> {
    // Shorter routes are catch-alls, such as a VPN's two halves of the default route or fd00::/8.
    let shortest = if range.addr().is_ipv4() { 8 } else { 64 };
    let is_hosts = |route: &&Route| {
        let is_for_one_address = route.range.prefix_len() == route.range.max_prefix_len();
        is_own_link(route) || route.origin == Origin::Configured && !is_for_one_address
    };
    let routes = host.routes.iter().filter(is_hosts).map(|route| route.range);
    let used = routes.chain(host.overlays.iter().map(|(range, _)| *range));
    let used = used.chain(host.addresses().map(|own| own.addr().into()));
    let taken = used.filter(|used| used.prefix_len() >= shortest && overlaps(*used, range));
    let inside = |what: &str, addresses: &[IpAddr]| {
        addresses.iter().find(|address| range.contains(*address)).map(|address| format!("the {what} {address}"))
    };
    // A pod can detect its cluster's range only by its resolver's address. Other ranges, such as the default ones, skip
    // this check, since no resolver is in them by chance.
    let resolvers = if range.addr().is_ipv4() && is_private(range) { resolvers } else { &[] };
    let route = taken.min_by_key(IpNet::prefix_len).map(|route| {
        let is_of_network = host.overlays.iter().any(|(range, _)| *range == route);
        format!("{} {route}", if is_of_network { "another network's range" } else { "this host's route" })
    });
    route.or_else(|| inside("relay", relays)).or_else(|| inside("resolver", resolvers))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(range: &str, origin: Origin) -> Route {
        Route::new(range.parse().unwrap(), origin, 2)
    }

    #[test]
    fn the_hosts_own_ranges_relays_and_resolvers_are_obstacles_and_what_the_lan_hands_out_is_not() {
        let (range, host) = ("10.1.0.0/16".parse().unwrap(), Topology::default());
        let by_route = |text, origin| {
            obstacle(range, &Topology { routes: vec![route(text, origin)], ..Topology::default() }, &[], &[])
        };
        assert_eq!(by_route("10.1.2.0/24", Origin::Link).unwrap(), "this host's route 10.1.2.0/24");
        assert!(by_route("10.0.0.0/8", Origin::Configured).is_some());
        for text in ["0.0.0.0/1", "10.2.0.0/16", "::/0", "10.1.0.5/32"] {
            assert_eq!(by_route(text, Origin::Configured), None, "{text}");
        }
        assert_eq!(by_route("10.1.2.0/24", Origin::Advertised), None);
        let inside = ["10.1.0.9".parse().unwrap(), "198.19.0.9".parse().unwrap()];
        assert_eq!(obstacle(range, &host, &inside, &[]).unwrap(), "the relay 10.1.0.9");
        assert_eq!(obstacle(range, &host, &[], &inside).unwrap(), "the resolver 10.1.0.9");
        assert_eq!(obstacle("198.19.0.0/16".parse().unwrap(), &host, &[], &inside), None);
    }
}
