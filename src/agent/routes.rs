//! Tracks the network's routers, and selects the routes that this member accepts. It does no I/O except logging.

mod exit;
pub mod map;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use ipnet::IpNet;
use vpc_protocol::{control::MAX_ROUTES, services::Router};
use vpc_types::{
    address::{Index, Ranges, is_default, overlaps},
    domain::DomainPattern,
    key::seed_of,
    scope::is_too_wide,
    synthetic::{self, Block},
    transport::Family,
};

pub use self::exit::ExitChoice;
use super::packets::Offer;

const MAX_ROUTERS: usize = 4096;
const MAX_DOMAINS: usize = 16_384;

/// The routing that the command-line flags ask for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteOptions {
    pub subnets: bool,
    pub exit_node: Option<String>,
    /// The ranges that this member routes itself.
    pub own: Vec<IpNet>,
    /// The names that this member routes itself.
    pub domains: Vec<DomainPattern>,
    /// The public ranges of the pod's cluster, or `None` outside a pod.
    pub cluster: Option<Vec<IpNet>>,
}

#[derive(Default)]
pub struct Routers(BTreeMap<Index, Router>);

impl RouteOptions {
    pub fn uses_routers(&self) -> bool {
        self.subnets || self.exit_node.is_some()
    }

    pub fn is_router(&self) -> bool {
        !self.own.is_empty() || !self.domains.is_empty()
    }

    pub fn is_exit_node(&self) -> bool {
        self.own.iter().any(|own| is_default(*own))
    }
}

impl Routers {
    pub fn set(&mut self, index: Index, router: Option<Router>) -> anyhow::Result<()> {
        self.0.remove(&index);
        ensure!(self.0.len() < MAX_ROUTERS, "the network has more than {MAX_ROUTERS} routers");
        self.0.extend(router.map(|router| (index, router)));
        Ok(())
    }

    /// Returns these routers, and those of `others` that they lack.
    pub fn with<'a>(&'a self, others: impl Iterator<Item = &'a Self>) -> Self {
        Self(others.chain([self]).flat_map(|routers| routers.0.clone()).collect())
    }

    /// Returns the offers that `--accept-routes` accepts.
    pub fn subnets(&self, options: &RouteOptions, ranges: Ranges) -> Vec<Offer> {
        let is_foreign = |range: IpNet| {
            !options.own.iter().any(|own| !is_default(*own) && own.contains(&range))
                && !ranges.reserved().into_iter().any(|reserved| overlaps(reserved, range))
        };
        let blocks = self.0.iter().filter(|(_, router)| !router.domains.is_empty()).flat_map(|(index, router)| {
            let offer = |family| Offer {
                range: Block::of(ranges, *index).range(family),
                router: *index,
                is_ready: router.ready,
            };
            Family::BOTH.map(offer)
        });
        // A longer prefix would take a router's names from it.
        let is_free = |offer: &Offer| {
            !synthetic::contains(offer.range) || !blocks.clone().any(|it| it.range.contains(&offer.range))
        };
        let all = self.offers().filter(is_free).chain(blocks.clone());
        all.filter(|offer| options.subnets && !is_too_wide(offer.range) && is_foreign(offer.range)).collect()
    }

    /// Returns the names that `--accept-routes` accepts, each with its routers. Ready ones come first, and `seed` spreads
    /// members over them.
    pub fn domains(&self, options: &RouteOptions, seed: u64) -> BTreeMap<DomainPattern, Vec<Index>> {
        let mut routers =
            Vec::from_iter(self.0.iter().filter(|(_, router)| options.subnets && !router.domains.is_empty()));
        routers.sort_by_cached_key(|(index, router)| (!router.ready, seed_of(&index.to_bytes()) ^ seed));
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for (index, domain) in
            routers.into_iter().flat_map(|(index, router)| router.domains.iter().map(move |it| (index, it)))
        {
            if !options.domains.iter().any(|own| own.covers(domain.as_str())) && all.len() < MAX_DOMAINS {
                all.entry(domain.clone()).or_default().push(*index);
            }
        }
        all
    }

    /// Returns the public ranges that are rejected as too wide. A few of them together would make their router an exit
    /// node that nobody has chosen.
    pub fn too_wide(&self) -> impl Iterator<Item = IpNet> {
        self.offers().map(|offer| offer.range).filter(|range| is_too_wide(*range) && !is_default(*range))
    }

    fn offers(&self) -> impl Iterator<Item = Offer> {
        self.0.iter().flat_map(|(index, router)| {
            let ranges = router.routes.iter().take(MAX_ROUTES).map(IpNet::trunc);
            ranges.map(|range| Offer { range, router: *index, is_ready: router.ready })
        })
    }
}

pub fn log_changes(before: &BTreeSet<IpNet>, now: &BTreeSet<IpNet>) {
    let is_subnet = |range: &&IpNet| !synthetic::contains(**range);
    before.difference(now).filter(is_subnet).for_each(|range| tracing::info!("no router is left for {range}"));
    now.difference(before).filter(is_subnet).for_each(|range| tracing::info!("{range} is reached through the network"));
}

#[cfg(test)]
mod tests {
    use vpc_types::address::testing::{index, ranges};

    use super::*;

    pub fn router(names: &[&str], routes: &[&str]) -> Option<Router> {
        let routes = routes.iter().map(|route| route.parse().unwrap()).collect();
        Some(Router {
            domains: Vec::new(),
            names: names.iter().map(|name| (*name).to_owned()).collect(),
            routes,
            ready: true,
        })
    }

    #[test]
    fn subnets_are_opt_in_and_exclude_the_overlay_our_own_and_wide_public_ranges() {
        let mut routers = Routers::default();
        let left = ["0.0.0.0/0", "0.0.0.0/1", "8.0.0.0/7", "10.0.0.0/7", "2000::/3", "2002::/15", "198.19.1.0/24"];
        routers.set(index(3), router(&[], &left)).unwrap();
        routers.set(index(4), router(&[], &["10.1.0.0/16", "8.0.0.0/8", "2001::/16", "fc00::/8"])).unwrap();
        let taken = |subnets, own: &[&str]| {
            let own = own.iter().map(|own| own.parse().unwrap()).collect();
            let offers =
                routers.subnets(&RouteOptions { subnets, own, ..RouteOptions::default() }, ranges("198.19.0.0/16"));
            offers.iter().map(|offer| offer.range.to_string()).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(taken(false, &[]), "");
        assert_eq!(taken(true, &[]), "10.1.0.0/16 8.0.0.0/8 2001::/16 fc00::/8");
        assert_eq!(taken(true, &["10.0.0.0/8", "::/0"]), "8.0.0.0/8 2001::/16 fc00::/8");
        assert_eq!(routers.too_wide().count(), 5);
    }
}
