//! Decides whether an address outside the overlay goes through the tunnel, uses the host's routes, or is refused. It
//! does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::successors,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use vpc_platform::routes::{Origin, Route};
use vpc_types::{
    address::is_default,
    scope::{EXIT_RESOLVERS, PRIVATE, is_private},
    synthetic,
    transport::Family,
};

use super::RouteOptions;

/// Subnets that have lost their routers count towards this limit, and are forgotten when it is exceeded.
const MAX_SUBNETS: usize = 16_384;

/// The loopback, link-local, multicast and broadcast ranges.
const NEVER_ROUTED: [IpNet; 7] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(169, 254, 0, 0)), 16),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(224, 0, 0, 0)), 4),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::BROADCAST), 32),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::LOCALHOST), 128),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0)), 8),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    Tunnel,
    Host,
    Refuse,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteMap {
    pub options: RouteOptions,
    /// The ranges that have a router, default routes included.
    offered: BTreeSet<IpNet>,
    /// Every subnet that has been accepted, whether or not it still has a router.
    subnets: BTreeSet<IpNet>,
    /// For each range that the host routes, the origin of the route that the kernel prefers.
    host_routes: BTreeMap<IpNet, Origin>,
    links: BTreeSet<IpNet>,
}

impl RouteMap {
    pub fn new(options: RouteOptions) -> Self {
        Self { options, ..Self::default() }
    }

    pub fn has_exit(&self) -> bool {
        self.options.exit_node.is_some()
    }

    pub fn offered(&self) -> &BTreeSet<IpNet> {
        &self.offered
    }

    pub fn subnets(&self) -> &BTreeSet<IpNet> {
        &self.subnets
    }

    /// Returns the subnets that are refused because they have no router.
    pub fn lost(&self) -> impl Iterator<Item = IpNet> {
        self.subnets
            .iter()
            .copied()
            .filter(|subnet| !synthetic::contains(*subnet) && self.decide(*subnet) == Decision::Refuse)
    }

    pub fn set_offered(&mut self, offered: BTreeSet<IpNet>) {
        self.offered = offered;
        self.remember(Vec::from_iter(self.offered.iter().copied().filter(|range| !is_default(*range))));
    }

    /// Adds accepted subnets. Traffic to such a subnet is refused while it has no router.
    pub fn remember(&mut self, subnets: impl IntoIterator<Item = IpNet>) {
        self.subnets.extend(subnets);
        let excess = self.subnets.len().saturating_sub(MAX_SUBNETS);
        self.subnets.extract_if(.., |range| !self.offered.contains(range)).take(excess).for_each(drop);
    }

    pub fn set_host_routes<'a>(&mut self, routes: impl IntoIterator<Item = &'a Route>) {
        let mut routes: Vec<_> = routes.into_iter().filter(|route| !route.is_catch_all()).collect();
        routes.sort_by_key(|route| std::cmp::Reverse(route.metric));
        let links = routes.iter().filter(|route| is_own_link(route));
        self.links = links.map(|route| route.range).collect();
        let origin = |route: &Route| match route.origin {
            Origin::Link if !is_own_link(route) => Origin::Advertised,
            origin => origin,
        };
        self.host_routes = routes.iter().map(|route| (route.range, origin(route))).collect();
    }

    /// Decides for an address or a range. A range's decision excludes any narrower range in `boundaries`.
    pub fn decide(&self, range: impl Into<IpNet>) -> Decision {
        let range = range.into();
        let wider = || successors(Some(range), IpNet::supernet);
        let within = |ranges: &[IpNet]| ranges.iter().any(|wide| !is_default(*wide) && wide.contains(&range));
        let default = Family::of(range.addr()).everything();
        let through_exit = if self.offered.contains(&default) { Decision::Tunnel } else { Decision::Refuse };
        if self.has_exit() && EXIT_RESOLVERS.iter().any(|resolver| range == IpNet::from(*resolver)) {
            return through_exit;
        }
        let cluster = self.options.cluster.as_deref();
        if within(&NEVER_ROUTED) || within(&self.options.own) || wider().any(|wide| self.links.contains(&wide)) {
            return Decision::Host;
        }
        let host_route = wider().find_map(|wide| self.host_routes.get_key_value(&wide));
        let may_stay_outside = !self.has_exit() || is_private(range) || cluster.is_some();
        if may_stay_outside && host_route.is_some_and(|(_, origin)| *origin == Origin::Configured) {
            return Decision::Host;
        }
        if wider().any(|wide| wide != default && self.offered.contains(&wide)) {
            return Decision::Tunnel;
        }
        let has_lost_its_router = wider().any(|wide| self.subnets.contains(&wide));
        let stays_with_host = match cluster {
            _ if !self.has_exit() => true,
            // A pod reaches its cluster by its default route, and is not told the cluster's private ranges.
            Some(public_ranges) => is_private(range) || within(public_ranges),
            None => host_route.is_some_and(|(route, _)| is_private(*route)),
        };
        if stays_with_host && !has_lost_its_router {
            Decision::Host
        } else if is_private(range) {
            Decision::Refuse
        } else {
            through_exit
        }
    }

    /// Returns a table for longest-prefix matching. Addresses that it does not cover use the host's routes.
    pub fn table(&self, family: Family) -> BTreeMap<IpNet, Decision> {
        let mut table = BTreeMap::new();
        // A range sorts before those within it.
        for range in self.boundaries().filter(|range| family.has(range.addr())).collect::<BTreeSet<_>>() {
            let inherited = successors(range.supernet(), IpNet::supernet).find_map(|wide| table.get(&wide).copied());
            let decision = self.decide(range);
            if decision != inherited.unwrap_or(Decision::Host) {
                table.insert(range, decision);
            }
        }
        table
    }

    /// Returns the addresses that must not leave outside the tunnel, as half-open intervals. An end of `None` means the
    /// end of the address space.
    pub fn intervals(&self, family: Family) -> Vec<(IpAddr, Option<IpAddr>)> {
        let table = self.table(family);
        let edges = table.keys().flat_map(|range| [Some(range.network()), successor(range.broadcast())]);
        let mut intervals = Vec::<(IpAddr, Option<IpAddr>)>::new();
        for edge in edges.flatten().collect::<BTreeSet<_>>() {
            let open = intervals.last_mut().filter(|(_, end)| end.is_none());
            match (open, self.decide(edge) == Decision::Host) {
                (Some((_, end)), true) => *end = Some(edge),
                (None, false) => intervals.push((edge, None)),
                _ => {}
            }
        }
        intervals
    }

    /// Returns a route of the host's that takes precedence over part of this subnet, if there is one.
    pub fn overlap(&self, subnet: IpNet) -> Option<IpNet> {
        let wider = successors(Some(subnet), IpNet::supernet).filter(|wide| self.host_routes.contains_key(wide));
        let narrower = self.host_routes.range(subnet..).map(|(range, _)| *range);
        let shared = |route: &IpNet| if subnet.contains(route) { *route } else { subnet };
        wider
            .chain(narrower.take_while(|range| subnet.contains(range)))
            .find(|route| self.decide(shared(route)) == Decision::Host)
    }

    fn boundaries(&self) -> impl Iterator<Item = IpNet> {
        let fixed = [Family::V4, Family::V6].map(Family::everything).into_iter().chain(PRIVATE).chain(NEVER_ROUTED);
        let given = self.options.own.iter().chain(self.options.cluster.iter().flatten());
        let learned = self.subnets.iter().chain(self.host_routes.keys());
        fixed.chain(EXIT_RESOLVERS.map(IpNet::from)).chain(given.chain(learned).copied())
    }
}

/// Returns whether the route is for a link of the host's. A DHCP server chooses the netmask too, so a public range
/// counts only if it is no larger than a LAN.
pub fn is_own_link(route: &Route) -> bool {
    let shortest = if route.range.addr().is_ipv4() { 16 } else { 64 };
    route.origin == Origin::Link && (is_private(route.range) || route.range.prefix_len() >= shortest)
}

fn successor(address: IpAddr) -> Option<IpAddr> {
    match address {
        IpAddr::V4(address) => Some(Ipv4Addr::from_bits(address.to_bits().checked_add(1)?).into()),
        IpAddr::V6(address) => Some(Ipv6Addr::from_bits(address.to_bits().checked_add(1)?).into()),
    }
}

#[cfg(test)]
mod tests {
    use Decision::{Host, Refuse, Tunnel};
    use Origin::{Advertised, Configured, Link};

    use super::*;

    fn route(range: &str, origin: Origin) -> Route {
        Route::new(range.parse().unwrap(), origin, 2)
    }

    fn map(has_exit: bool, offered: &[&str], host: &[(&str, Origin)]) -> RouteMap {
        let exit_node = has_exit.then(|| "edge".to_owned());
        let mut map = RouteMap::new(RouteOptions { subnets: true, exit_node, ..RouteOptions::default() });
        map.set_offered(offered.iter().map(|range| range.parse().unwrap()).collect());
        map.set_host_routes(&host.iter().map(|(range, origin)| route(range, *origin)).collect::<Vec<_>>());
        map
    }

    #[track_caller]
    fn expect(map: &RouteMap, cases: &[(&str, Decision)]) {
        for (address, expected) in cases {
            assert_eq!(map.decide(address.parse::<IpAddr>().unwrap()), *expected, "{address}");
        }
    }

    #[test]
    fn over_a_subnet_links_and_configured_routes_win_and_advertised_ones_do_not() {
        let host = [
            ("0.0.0.0/1", Configured),
            ("10.1.1.0/24", Link),
            ("10.1.1.1/32", Advertised),
            ("10.1.2.0/24", Configured),
            ("10.1.2.7/32", Advertised),
            ("10.1.3.0/24", Advertised),
            ("192.0.0.0/2", Link),
        ];
        let map = map(false, &["10.1.0.0/16", "203.0.113.0/24"], &host);
        expect(&map, &[("10.1.0.1", Tunnel), ("10.1.1.1", Host), ("10.1.2.1", Host), ("10.1.2.7", Tunnel)]);
        expect(&map, &[("10.1.3.1", Tunnel), ("203.0.113.1", Tunnel), ("10.2.0.1", Host), ("8.8.8.8", Host)]);
        assert_eq!(map.overlap("10.1.0.0/16".parse().unwrap()), "10.1.1.0/24".parse().ok());
        assert_eq!(map.overlap("203.0.113.0/24".parse().unwrap()), None);
    }

    #[test]
    fn with_an_exit_node_only_a_lan_sized_link_takes_a_public_address_outside() {
        let host = [
            ("192.0.0.0/2", Advertised),
            ("8.8.8.8/32", Configured),
            ("9.0.0.0/8", Link),
            ("192.0.0.0/16", Link),
            ("10.5.0.0/16", Advertised),
            ("2001:db8::/32", Link),
        ];
        let map = map(true, &["0.0.0.0/0"], &host);
        expect(&map, &[("203.0.113.1", Tunnel), ("8.8.8.8", Tunnel), ("9.9.9.9", Tunnel), ("192.0.2.1", Host)]);
        expect(&map, &[("10.5.0.1", Host), ("10.6.0.1", Refuse), ("192.168.0.1", Refuse), ("2001:db8::1", Refuse)]);
        expect(&map, &[("169.254.169.254", Host), ("ff02::1", Host), ("192.0.0.53", Tunnel)]);
    }

    #[test]
    fn a_pod_keeps_its_cluster() {
        let mut map = map(true, &["0.0.0.0/0", "10.1.0.0/16"], &[("11.244.0.0/16", Configured)]);
        map.options.cluster = Some(vec!["34.118.224.0/20".parse().unwrap()]);
        expect(&map, &[("10.96.0.1", Host), ("11.244.3.1", Host), ("34.118.224.10", Host)]);
        expect(&map, &[("10.1.0.1", Tunnel), ("34.118.0.1", Tunnel)]);
    }

    #[test]
    fn a_subnet_without_a_router_takes_the_next_wider_one_or_is_refused() {
        let subnets = ["10.1.0.0/24", "172.16.0.0/24", "203.0.113.0/24"];
        let lost = |has_exit, left: &[&str]| {
            let mut map = map(has_exit, &subnets, &[("172.16.0.0/25", Advertised)]);
            map.set_offered(left.iter().map(|range| range.parse().unwrap()).collect());
            map
        };
        expect(&lost(false, &["10.0.0.0/8"]), &[("10.1.0.1", Tunnel), ("172.16.0.1", Refuse), ("203.0.113.1", Refuse)]);
        expect(&lost(true, &["0.0.0.0/0"]), &[("10.1.0.1", Refuse), ("172.16.0.1", Refuse), ("203.0.113.1", Tunnel)]);
    }

    #[test]
    fn the_table_and_the_intervals_agree_with_the_decision_for_any_address() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut address = || {
            let first = [0, 10, 11, 172, 192, 255][random.usize(..6)];
            (IpAddr::from([first, [0, 16, 168, 255][random.usize(..4)], random.u8(..2), 255]), random.u8(2..=32))
        };
        for round in 0..300 {
            let mut ranges = [(); 10].map(|()| address()).map(|(at, length)| IpNet::new_assert(at, length).trunc());
            ranges[0] = Family::V4.everything();
            let texts = ranges.map(|range| range.to_string());
            let host: Vec<_> =
                texts[4..].iter().map(String::as_str).zip([Link, Configured, Advertised].repeat(2)).collect();
            let mut map = map(round % 2 == 0, &[&texts[1], &texts[2]], &host);
            map.set_offered([ranges[usize::from(round % 4 != 0)], ranges[1], ranges[3]].into());
            let (table, intervals) = (map.table(Family::V4), map.intervals(Family::V4));
            for (address, _) in [(); 50].map(|()| address()) {
                let listed = table.iter().rfind(|(range, _)| range.contains(&address));
                assert_eq!(listed.map_or(Host, |(_, decision)| *decision), map.decide(address), "{address} {map:?}");
                let is_inside =
                    intervals.iter().any(|(first, end)| *first <= address && end.is_none_or(|end| address < end));
                assert_eq!(is_inside, map.decide(address) != Host, "{address} {map:?}");
            }
        }
    }
}
