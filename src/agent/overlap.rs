//! Whether a network's range can be routed on this host without taking something over. Pure.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::overlay::address::overlaps;

/// What stands in the way of routing `range`, if anything does.
pub fn obstacle(range: IpNet, routes: &[IpNet], relays: &[IpAddr], resolvers: &[IpAddr]) -> Option<String> {
    // Shorter routes are catch-alls, such as a VPN's two halves of the default route or fd00::/8.
    let shortest = if range.addr().is_ipv4() { 8 } else { 64 };
    let taken = routes.iter().filter(|route| route.prefix_len() >= shortest && overlaps(**route, range));
    let inside = |what: &str, addresses: &[IpAddr]| {
        addresses.iter().find(|address| range.contains(*address)).map(|address| format!("the {what} {address}"))
    };
    let route = taken.min_by_key(|route| route.prefix_len()).map(|route| format!("this host's route {route}"));
    route.or_else(|| inside("relay", relays)).or_else(|| inside("resolver", resolvers))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_ranges_relays_and_resolvers_are_obstacles_and_catch_alls_are_not() {
        let range = "10.1.0.0/16".parse().unwrap();
        let by_route = |route: &str| obstacle(range, &[route.parse().unwrap()], &[], &[]);
        assert_eq!(by_route("10.1.2.0/24").unwrap(), "this host's route 10.1.2.0/24");
        assert!(by_route("10.0.0.0/8").is_some());
        assert_eq!(["0.0.0.0/1", "10.2.0.0/16", "::/0"].map(by_route), [None, None, None]);
        let inside = ["10.1.0.9".parse().unwrap()];
        assert_eq!(obstacle(range, &[], &inside, &[]).unwrap(), "the relay 10.1.0.9");
        assert_eq!(obstacle(range, &[], &[], &inside).unwrap(), "the resolver 10.1.0.9");
    }
}
