//! The names outside its own domain that a network resolves: records, zones, and the names that routers carry. It does no
//! I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::{Duration, Instant},
};

use vpc_protocol::control::Record;
use vpc_types::{
    address::Index,
    domain::{DomainPattern, parents},
};

/// A name that has lost its last router fails for this long, so that a restart lets no connection go around the router.
const LOST_NAMES_STAY: Duration = Duration::from_secs(600);
const MAX_LOST_NAMES: usize = 4096;

/// The keys of records and routes are patterns.
#[derive(Default)]
pub struct Overrides {
    pub records: BTreeMap<String, Record>,
    pub zones: BTreeMap<String, Vec<SocketAddr>>,
    routes: BTreeMap<String, Route>,
}

struct Route {
    /// The routers, in the order in which to ask them.
    routers: Vec<Index>,
    lost_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Override<'a> {
    Record(&'a Record),
    Zone { domain: &'a str, servers: &'a [SocketAddr] },
    Route { pattern: &'a str, routers: &'a [Index] },
}

impl Overrides {
    pub fn is_empty(&self) -> bool {
        self.records.is_empty() && self.zones.is_empty() && self.routes.is_empty()
    }

    /// Returns the longest match, with the length of the name or domain that it is for.
    pub fn find(&self, name: &str) -> Option<(usize, Override<'_>)> {
        if self.is_empty() {
            return None;
        }
        let wildcards = parents(name).map(|parent| (parent, format!("*.{parent}")));
        [(name, name.to_owned())].into_iter().chain(wildcards).find_map(|(domain, pattern)| {
            let route = || {
                let (pattern, Route { routers, .. }) = self.routes.get_key_value(&pattern)?;
                Some(Override::Route { pattern, routers })
            };
            let found =
                self.records.get(&pattern).map(Override::Record).or_else(route).or_else(|| self.zone_at(domain));
            found.map(|found| (domain.len(), found))
        })
    }

    /// Returns the longest zone that has the name.
    pub fn zone_of(&self, name: &str) -> Option<Override<'_>> {
        [name].into_iter().chain(parents(name)).find_map(|domain| self.zone_at(domain))
    }

    fn zone_at(&self, domain: &str) -> Option<Override<'_>> {
        self.zones.get_key_value(domain).map(|(domain, servers)| Override::Zone { domain, servers })
    }

    /// A pattern that is not offered any more, or has no router, counts as lost.
    pub fn set_routes(&mut self, offered: BTreeMap<DomainPattern, Vec<Index>>) {
        self.routes.values_mut().for_each(|route| route.routers.clear());
        self.routes
            .extend(offered.into_iter().map(|(pattern, routers)| (pattern.into(), Route { routers, lost_at: None })));
        let mut room = MAX_LOST_NAMES;
        self.routes
            .retain(|_, route| !route.routers.is_empty() || room.checked_sub(1).map(|left| room = left).is_some());
    }

    pub fn expire(&mut self, now: Instant) {
        self.routes
            .retain(|_, route| !route.routers.is_empty() || now - *route.lost_at.get_or_insert(now) < LOST_NAMES_STAY);
    }

    /// Returns each routed pattern with its routers, of which a lost one has none.
    pub fn routes(&self) -> impl Iterator<Item = (&str, &[Index])> {
        self.routes.iter().map(|(pattern, route)| (pattern.as_str(), &route.routers[..]))
    }

    /// Returns at most `limit` domains that cover all these names, if that can be done by replacing some with their parents.
    pub fn covering_domains(&self, limit: usize) -> BTreeSet<&str> {
        let patterns = self.records.keys().chain(self.zones.keys()).chain(self.routes.keys());
        let mut domains = BTreeSet::from_iter(patterns.map(|pattern| pattern.trim_start_matches("*.")));
        loop {
            let all = domains.clone();
            domains.retain(|domain| !parents(domain).any(|parent| all.contains(parent)));
            let deepest = domains.iter().map(|domain| parents(domain).count()).max().unwrap_or(0);
            if domains.len() <= limit || deepest == 0 {
                return domains;
            }
            let shorten =
                |domain| parents(domain).next().filter(|_| parents(domain).count() == deepest).unwrap_or(domain);
            domains = domains.into_iter().map(shorten).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use vpc_types::address::testing::index;

    use super::*;

    fn overrides(records: &[&str], zones: &[&str], routes: &[&str]) -> Overrides {
        let record =
            |name: &&str| (name.to_string(), Record { name: name.parse().unwrap(), service: None, addresses: vec![] });
        let zones = zones.iter().map(|domain| (domain.to_string(), Vec::new())).collect();
        let mut all = Overrides { records: records.iter().map(record).collect(), zones, routes: BTreeMap::new() };
        all.set_routes(routes.iter().map(|pattern| (pattern.parse().unwrap(), vec![index(2)])).collect());
        all
    }

    fn winner(all: &Overrides, name: &str) -> String {
        match all.find(name).map(|(_, found)| found) {
            Some(Override::Record(record)) => format!("record {}", record.name),
            Some(Override::Zone { domain, .. }) => format!("zone {domain}"),
            Some(Override::Route { pattern, routers }) => format!("route {pattern} {}", routers.len()),
            None => String::new(),
        }
    }

    #[test]
    fn the_longest_match_wins_and_then_a_record_and_then_a_route() {
        let all = overrides(&["*.b.a", "x.c.b.a"], &["a", "b.a", "c.b.a"], &["*.b.a", "*.c.b.a", "y.b.a"]);
        for (name, expected) in [
            ("a", "zone a"),
            ("xb.a", "zone a"),
            ("b.a", "zone b.a"),
            ("x.z.b.a", "record *.b.a"),
            ("y.b.a", "route y.b.a 1"),
            ("c.b.a", "zone c.b.a"),
            ("x.c.b.a", "record x.c.b.a"),
            ("y.x.c.b.a", "route *.c.b.a 1"),
            ("aa", ""),
        ] {
            assert_eq!(winner(&all, name), expected, "{name}");
        }
    }

    #[test]
    fn a_name_without_a_router_fails_for_a_while_and_many_names_are_covered_by_their_parents() {
        let start = Instant::now();
        let mut all = overrides(&["a.x.test", "b.x.test", "*.c.b.x.test"], &["corp"], &["db.test"]);
        assert_eq!(Vec::from_iter(all.covering_domains(9)), ["a.x.test", "b.x.test", "corp", "db.test"]);
        assert_eq!(Vec::from_iter(all.covering_domains(3)), ["corp", "db.test", "x.test"]);
        all.set_routes(BTreeMap::new());
        all.expire(start);
        assert_eq!(winner(&all, "db.test"), "route db.test 0");
        all.expire(start + LOST_NAMES_STAY);
        assert_eq!(winner(&all, "db.test"), "");
    }
}
