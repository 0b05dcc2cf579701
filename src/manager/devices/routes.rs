//! Works out which ranges a device must send into its tunnel. It does no I/O.

use ipnet::IpNet;
use vpc_api::tunnel::Tunnel;
use vpc_policy::{PolicySet, Profile};
use vpc_types::{
    address::{Ranges, is_default},
    domain::DomainPattern,
    labels::Labels,
    scope::is_too_wide,
    synthetic,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Router {
    /// The router's names, relative to the network's domain.
    pub names: Vec<String>,
    pub labels: Labels,
    pub routes: Vec<IpNet>,
    pub domains: Vec<DomainPattern>,
}

impl Router {
    pub fn of(tunnel: &Tunnel) -> Option<Self> {
        let routes = Vec::from_iter(tunnel.status.as_ref()?.advertised_routes.iter().filter_map(|it| it.parse().ok()));
        let domains = tunnel.domains();
        let is_router = !routes.is_empty() || !domains.is_empty();
        is_router.then(|| Self { names: tunnel.dns_names(), labels: tunnel.policy_labels(), routes, domains })
    }
}

/// Returns each route that a member may use, with its router. `viewer` is `None` in an open network.
pub fn usable<'a>(routers: &'a [Router], viewer: Option<(&PolicySet, Profile)>) -> Vec<(&'a Router, IpNet)> {
    let of_router = |router: &'a Router| {
        let profiles = viewer
            .as_ref()
            .map(|(set, own)| (own, set.profile_with_domains(&router.labels, &router.routes, &router.domains)));
        // The whole pools are listed, so that another router for names needs no new file.
        let has_names =
            profiles.as_ref().map_or(!router.domains.is_empty(), |(own, other)| !own.domains_at(other).is_empty());
        let pools = synthetic::POOLS.into_iter().filter(move |_| has_names);
        let may_use = move |route: &&IpNet| profiles.as_ref().is_none_or(|(own, other)| own.may_use(other, **route));
        router.routes.iter().filter(may_use).copied().chain(pools).map(move |route| (router, route))
    };
    routers.iter().flat_map(of_router).collect()
}

/// Returns the network's ranges, and then the subnets. Those leave out the `holes`.
pub fn allowed_ips(ranges: Ranges, routes: impl Iterator<Item = IpNet>, holes: &[IpNet]) -> Vec<IpNet> {
    let subnets = IpNet::aggregate(
        &routes.filter(|route| !is_default(*route) && (!is_too_wide(*route) || synthetic::contains(*route))).collect(),
    );
    let subnets = subnets.into_iter().flat_map(|subnet| vpc_policy::without(subnet, holes));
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
        let allowed =
            allowed_ips(ranges, routes.into_iter().map(|it| it.parse().unwrap()), &["10.0.0.1/32".parse().unwrap()]);
        assert_eq!(list(&allowed[2..]), "10.0.0.0/32, 10.0.0.2/31, 10.1.0.0/24");
    }
}
