//! Works out which ranges a device must send into its tunnel. It does no I/O.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use vpc_api::tunnel::Tunnel;
use vpc_policy::{PolicySet, Profile};
use vpc_types::{
    address::{Ranges, is_default},
    labels::Labels,
    scope::is_too_wide,
};

/// What has gone counts for this long, so that the restart of a router or a gateway does not rewrite every device.
const LINGER: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Router {
    /// The router's names, relative to the network's domain.
    pub names: Vec<String>,
    pub labels: Labels,
    pub routes: Vec<IpNet>,
}

impl Router {
    pub fn of(tunnel: &Tunnel) -> Option<Self> {
        let routes = Vec::from_iter(tunnel.status.as_ref()?.advertised_routes.iter().filter_map(|it| it.parse().ok()));
        (!routes.is_empty()).then(|| Self { names: tunnel.dns_names(), labels: tunnel.policy_labels(), routes })
    }
}

/// The items that are there now, or were until lately, each with the time since which it is missing.
pub struct Recent<T>(BTreeMap<T, Option<Instant>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Clone + Ord> Recent<T> {
    /// Returns the items that count, and after how long one of them will cease to.
    pub fn update(&mut self, present: impl IntoIterator<Item = T>, now: Instant) -> (Vec<T>, Option<Duration>) {
        self.0.values_mut().for_each(|missing| _ = missing.get_or_insert(now));
        self.0.extend(present.into_iter().map(|item| (item, None)));
        self.0.retain(|_, missing| missing.is_none_or(|since| now - since < LINGER));
        (self.0.keys().cloned().collect(), self.0.values().flatten().map(|since| LINGER - (now - *since)).min())
    }
}

/// Returns each route that a member may use, with its router. `viewer` is `None` in an open network.
pub fn usable<'a>(routers: &'a [Router], viewer: Option<(&PolicySet, Profile)>) -> Vec<(&'a Router, IpNet)> {
    let of_router = |router: &'a Router| {
        let profiles = viewer.as_ref().map(|(set, own)| (own, set.profile(&router.labels, &router.routes)));
        let may_use = move |route: &&IpNet| profiles.as_ref().is_none_or(|(own, other)| own.may_use(other, **route));
        router.routes.iter().filter(may_use).map(move |route| (router, *route))
    };
    routers.iter().flat_map(of_router).collect()
}

/// Returns the network's ranges, and then the subnets. Those leave out the address that the device dials, since wg-quick
/// would route the tunnel through itself.
pub fn allowed_ips(ranges: Ranges, routes: impl Iterator<Item = IpNet>, endpoint: Option<IpAddr>) -> Vec<IpNet> {
    let subnets = IpNet::aggregate(&routes.filter(|route| !is_default(*route) && !is_too_wide(*route)).collect());
    let holes = Vec::from_iter(endpoint.map(IpNet::from));
    let subnets = subnets.into_iter().flat_map(|subnet| vpc_policy::without(subnet, &holes));
    [ranges.ipv4.into(), ranges.prefix.net().into()].into_iter().chain(subnets).collect()
}

#[cfg(test)]
mod tests {
    use vpc_command_line::output::list;

    use super::*;

    #[test]
    fn a_file_has_merged_subnets_without_the_dialled_address_a_default_route_or_a_wide_public_one() {
        let ranges = vpc_types::address::testing::ranges("198.19.0.0/16");
        let routes = ["10.0.0.0/31", "10.0.0.2/31", "0.0.0.0/0", "200.0.0.0/5", "10.1.0.0/25", "10.1.0.128/25"];
        let allowed = allowed_ips(ranges, routes.into_iter().map(|it| it.parse().unwrap()), "10.0.0.1".parse().ok());
        assert_eq!(list(&allowed[2..]), "10.0.0.0/32, 10.0.0.2/31, 10.1.0.0/24");
    }

    #[test]
    fn what_has_gone_counts_until_it_has_been_missing_for_a_while() {
        let (mut recent, start) = (Recent::default(), Instant::now());
        assert_eq!(recent.update([1, 2], start), (vec![1, 2], None));
        assert_eq!(recent.update([1], start + LINGER), (vec![1, 2], Some(LINGER)));
        assert_eq!(recent.update([1], start + 2 * LINGER), (vec![1], None));
    }
}
