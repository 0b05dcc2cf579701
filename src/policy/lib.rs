//! Compiles VPCPolicies into firewall rules between members. It does no I/O.
//!
//! Each member is matched against all policies once, which gives its `Profile`. The connections that one member may
//! open to another follow from their two profiles, and agents see only the resulting rules.

mod proxies;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, ensure};
use ipnet::IpNet;
use kube::ResourceExt;
use vpc_api::{
    policy::{Ports, Target, VPCPolicy, VPCPolicySpec},
    proxy::ManagedProxy,
    selector::Selector,
    service::{ResolvedPort, VPCService},
};
use vpc_protocol::access::{MAX_RULES, PortRange, Rule, protocol_number};
use vpc_types::{
    address::{is_default, overlaps, parse_route},
    domain::DomainPattern,
    labels::{AGENT_NAME, Labels, is_gateway, proxy_of},
    scope::{PRIVATE, is_private},
    synthetic,
};

/// The compiled policies of one network.
pub struct PolicySet {
    policies: Vec<Compiled>,
}

#[derive(Default)]
struct Compiled {
    name: String,
    from: Vec<Selector>,
    /// The Proxy whose pods are its source.
    from_proxy: Option<String>,
    /// The backends that it covers, each as its Proxy and its ID. The policy of a Proxy's pods has all of them.
    backends: Vec<(String, u64)>,
    to: Vec<(PeerMatch, Arc<[Rule]>)>,
    services: Vec<String>,
}

enum PeerMatch {
    Members(Selector),
    Gateways,
    RoutersOf(IpNet),
    RoutersOfNames(DomainPattern),
    Proxy(String),
}

impl PeerMatch {
    fn serving(service: &VPCService) -> Option<Self> {
        match service.spec.service_ref {
            Some(_) => Some(Self::Gateways),
            None => service.spec.selector.clone().filter(|selector| !selector.is_empty()).map(Self::Members),
        }
    }
}

/// The policies that match one member as a source (`opens`) and as a destination (`takes`). A policy is identified by
/// its index in the `PolicySet`.
#[derive(Debug, Default)]
pub struct Profile {
    opens: Vec<bool>,
    takes: Vec<(usize, Arc<[Rule]>)>,
    /// The member's routes that contain public addresses, excluding default routes.
    public_subnets: Vec<IpNet>,
    /// What each policy allows of the names that the member routes.
    domains: Vec<(usize, DomainPattern)>,
}

impl PolicySet {
    /// Compiles the policies. An invalid policy is skipped, so it allows nothing.
    pub fn new<'a>(
        policies: impl IntoIterator<Item = &'a VPCPolicy>,
        service: impl Fn(&str) -> Option<&'a VPCService>,
    ) -> Self {
        Self::with_proxies(policies, service, &[])
    }

    /// Works like `new`, and adds what the network's managed Proxies need.
    pub fn with_proxies<'a>(
        policies: impl IntoIterator<Item = &'a VPCPolicy>,
        service: impl Fn(&str) -> Option<&'a VPCService>,
        managed: &[ManagedProxy],
    ) -> Self {
        let compile = |policy: &VPCPolicy| {
            let mut compiled = Compiled {
                name: policy.name_any(),
                from: policy.spec.from.iter().map(|source| source.selector.clone()).collect(),
                to: policy.spec.to.iter().filter_map(|target| compile_target(target, &service)).collect(),
                services: policy.spec.to.iter().filter_map(|target| target.service.clone()).collect(),
                ..Compiled::default()
            };
            managed.iter().for_each(|proxy| proxies::extend(&mut compiled, &policy.spec.to, proxy, &service));
            compiled
        };
        let written = policies.into_iter().filter(|policy| check(&policy.spec).is_ok()).map(compile);
        Self { policies: written.chain(managed.iter().map(|proxy| proxies::of_pods(proxy, &service))).collect() }
    }

    /// Returns the ID of each of the Proxy's backends, and whether a member may reach it.
    pub fn backends_for(&self, from: &Profile, proxy: &str) -> Vec<(u64, bool)> {
        let mut all = BTreeMap::new();
        for (policy, opens) in self.policies.iter().zip(&from.opens) {
            for (_, id) in policy.backends.iter().filter(|(name, _)| name == proxy) {
                *all.entry(*id).or_default() |= *opens && policy.from_proxy.is_none();
            }
        }
        all.into_iter().collect()
    }

    /// Returns the names of the policies that let a member reach one of a Proxy's backends.
    pub fn grantors_of_backend(&self, from: &Profile, proxy: &str, id: u64) -> Vec<&str> {
        let grants = |(policy, opens): &(&Compiled, &bool)| {
            **opens && policy.backends.iter().any(|backend| (backend.0.as_str(), backend.1) == (proxy, id))
        };
        self.policies.iter().zip(&from.opens).filter(grants).map(|(policy, _)| policy.name.as_str()).collect()
    }

    /// Matches a member against every policy. A gateway is never a source, and is a destination only for services with
    /// a `serviceRef`.
    pub fn profile(&self, labels: &Labels, routes: &[IpNet]) -> Profile {
        self.profile_with_domains(labels, routes, &[])
    }

    pub fn profile_with_domains(&self, labels: &Labels, routes: &[IpNet], domains: &[DomainPattern]) -> Profile {
        let is_gateway = is_gateway(labels);
        let matches = |selector: &Selector| selects(selector, labels);
        let is_meant = |whom: &PeerMatch| match whom {
            PeerMatch::Members(selector) => matches(selector),
            PeerMatch::Gateways => is_gateway,
            PeerMatch::Proxy(name) => proxy_of(labels) == Some(name),
            PeerMatch::RoutersOf(range) => routes.iter().any(|route| applies_to(*range, *route)),
            PeerMatch::RoutersOfNames(allowed) => domains.iter().any(|routed| allowed.intersection(routed).is_some()),
        };
        let public_subnets = routes.iter().copied().filter(|route| !is_default(*route) && !is_private(*route));
        let mut profile = Profile { public_subnets: public_subnets.collect(), ..Profile::default() };
        for (place, policy) in self.policies.iter().enumerate() {
            let is_its_pod = policy.from_proxy.as_deref().is_some_and(|name| proxy_of(labels) == Some(name));
            profile.opens.push(is_its_pod || policy.from.iter().any(matches));
            for (whom, _) in &policy.to {
                let PeerMatch::RoutersOfNames(allowed) = whom else { continue };
                profile
                    .domains
                    .extend(domains.iter().filter_map(|routed| Some((place, allowed.intersection(routed)?.clone()))));
            }
            profile
                .takes
                .extend(policy.to.iter().filter(|(whom, _)| is_meant(whom)).map(|(_, rules)| (place, rules.clone())));
        }
        profile
    }

    /// Returns whether a policy has this member as a source and names `service` as a destination.
    pub fn names_service(&self, from: &Profile, service: &str) -> bool {
        self.policies
            .iter()
            .zip(&from.opens)
            .any(|(policy, opens)| *opens && policy.services.iter().any(|name| name == service))
    }

    /// Returns the names of the policies that give `from` a rule towards `to` for which `holds` is true.
    pub fn grantors<'a>(
        &'a self,
        from: &'a Profile,
        to: &'a Profile,
        holds: impl Fn(&Rule) -> bool + 'a,
    ) -> impl Iterator<Item = &'a str> {
        from.grants_at(to)
            .filter(move |(_, rules)| rules.iter().flat_map(|rule| to.enforced(*rule)).any(|rule| holds(&rule)))
            .map(|(place, _)| self.policies[*place].name.as_str())
    }
}

impl Profile {
    /// Returns the rules for connections from this member to `other`, sorted and with adjacent port ranges merged.
    pub fn rules_at(&self, other: &Self) -> Vec<Rule> {
        let mut rules: Vec<_> = self.grants_at(other).flat_map(|(_, rules)| rules.iter().copied()).collect();
        rules.sort_unstable();
        rules.dedup_by(|next, kept| {
            (kept.to, kept.domain) == (next.to, next.domain)
                && match (&mut kept.ports, next.ports) {
                    (None, _) => true,
                    (Some(kept), Some(next))
                        if kept.protocol == next.protocol && next.first <= kept.last.saturating_add(1) =>
                    {
                        kept.last = kept.last.max(next.last);
                        true
                    }
                    _ => false,
                }
        });
        rules
    }

    /// Returns the rules that this member enforces on connections from `other`. Unlike `rules_at`, the result can
    /// reveal subnets that `other` is not allowed to know about.
    pub fn rules_for(&self, other: &Self) -> Vec<Rule> {
        other.rules_at(self).into_iter().flat_map(|rule| self.enforced(rule)).take(MAX_RULES).collect()
    }

    /// Splits a rule for a default route so that it excludes the subnets that the exit node itself advertises.
    fn enforced(&self, rule: Rule) -> Vec<Rule> {
        match rule.to.filter(|to| is_default(*to) && self.public_subnets.iter().any(|subnet| to.contains(subnet))) {
            Some(default) => {
                let rest = without(default, &[&self.public_subnets[..], &PRIVATE].concat());
                rest.into_iter().map(|range| Rule { to: Some(range), ..rule }).collect()
            }
            None => vec![rule],
        }
    }

    /// Returns whether this member may be told that `router` advertises `route`.
    pub fn may_use(&self, router: &Self, route: IpNet) -> bool {
        self.has_rule_at(router, |rule| rule.domain.is_none() && rule.to.is_some_and(|cidr| applies_to(cidr, route)))
    }

    /// Returns the names that this member may reach through `router`.
    pub fn domains_at(&self, router: &Self) -> BTreeSet<DomainPattern> {
        let allowed = router.domains.iter().filter(|(place, _)| self.opens.get(*place) == Some(&true));
        allowed.map(|(_, domain)| domain.clone()).collect()
    }

    pub fn has_rule_at(&self, other: &Self, holds: impl Fn(&Rule) -> bool) -> bool {
        self.grants_at(other).any(|(_, rules)| rules.iter().any(&holds))
    }

    /// Returns whether either member may connect to the other.
    pub fn knows(&self, other: &Self) -> bool {
        self.has_rule_at(other, |_| true) || other.has_rule_at(self, |_| true)
    }

    fn grants_at<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a (usize, Arc<[Rule]>)> {
        other.takes.iter().filter(|(place, _)| self.opens.get(*place) == Some(&true))
    }
}

/// Returns whether a policy's selector matches the member with these labels.
///
/// A member that joined with the network's token has no name label here. No selector on names matches it, not even a
/// negative one such as `NotIn`.
pub fn selects(selector: &Selector, labels: &Labels) -> bool {
    let lacks_name = || !labels.contains_key(AGENT_NAME) && keys_of(selector).any(|key| key == AGENT_NAME);
    !is_gateway(labels) && proxy_of(labels).is_none() && selector.matches(labels) && !lacks_name()
}

pub fn keys_of(selector: &Selector) -> impl Iterator<Item = &str> {
    selector.match_labels.keys().chain(selector.match_expressions.iter().map(|term| &term.key)).map(String::as_str)
}

/// Returns whether a policy's `cidr` applies to a member's route. A default route covers only public addresses, and a
/// default `cidr` matches only exit nodes.
pub fn applies_to(cidr: IpNet, route: IpNet) -> bool {
    match (is_default(cidr), is_default(route)) {
        (true, _) => cidr == route,
        (false, true) => route.contains(&cidr) && !is_private(cidr),
        (false, false) => overlaps(cidr, route),
    }
}

/// Returns the fewest ranges that cover `range` except for the addresses in `holes`.
pub fn without(range: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    let holes: Vec<_> = holes.iter().copied().filter(|hole| overlaps(*hole, range)).collect();
    if holes.is_empty() {
        return vec![range];
    }
    if holes.iter().any(|hole| hole.contains(&range)) {
        return Vec::new();
    }
    range.subnets(range.prefix_len() + 1).into_iter().flatten().flat_map(|half| without(half, &holes)).collect()
}

/// Validates a policy. The API server makes the same checks, unless the installed CRD is from another release.
pub fn check(policy: &VPCPolicySpec) -> anyhow::Result<()> {
    policy.from.iter().try_for_each(|source| source.selector.check())?;
    for Target { selector, service, cidr, domain, ports } in &policy.to {
        let given = [selector.is_some(), service.is_some(), cidr.is_some(), domain.is_some()]
            .into_iter()
            .filter(|given| *given)
            .count();
        ensure!(given == 1, "each entry of spec.to needs exactly one of selector, service, cidr and domain");
        selector.iter().try_for_each(Selector::check)?;
        cidr.as_deref().map(parse_route).transpose()?;
        domain.as_deref().map(str::parse::<DomainPattern>).transpose()?;
        for listed in ports {
            range_of(listed).with_context(|| format!("{listed:?} is no range of TCP, UDP or SCTP ports, nor ICMP"))?;
        }
    }
    Ok(())
}

/// Returns whether a policy's port entry covers a service's port.
pub fn lists(listed: &Ports, port: &ResolvedPort) -> bool {
    range_of(listed)
        .zip(protocol_number(&port.protocol))
        .is_some_and(|(range, protocol)| range.contains(protocol, port.port))
}

fn range_of(listed: &Ports) -> Option<PortRange> {
    let (first, last) = match (listed.port, listed.end_port) {
        (None, None) => (0, u16::MAX),
        (first, last) => (first?, last.or(first)?),
    };
    Some(PortRange { protocol: protocol_number(&listed.protocol)?, first, last }).filter(|_| first <= last)
}

fn compile_target<'a>(
    target: &Target,
    service: impl Fn(&str) -> Option<&'a VPCService>,
) -> Option<(PeerMatch, Arc<[Rule]>)> {
    let as_listed = |to| -> Arc<[Rule]> {
        let ranges = target.ports.iter().filter_map(range_of).map(Some);
        ranges.chain(target.ports.is_empty().then_some(None)).map(|ports| Rule { to, domain: None, ports }).collect()
    };
    if let Some(selector) = &target.selector {
        return Some((PeerMatch::Members(selector.clone()), as_listed(None)));
    }
    if let Some(range) = target.cidr.as_deref().and_then(|cidr| parse_route(cidr).ok()) {
        return Some((PeerMatch::RoutersOf(range), as_listed(Some(range))));
    }
    if let Some(pattern) = target.domain.as_deref().and_then(|domain| domain.parse::<DomainPattern>().ok()) {
        let rules = synthetic::POOLS.map(|pool| as_listed(Some(pool)).to_vec()).concat();
        let rules = rules.into_iter().map(|rule| Rule { domain: Some(pattern.digest()), ..rule }).collect();
        return Some((PeerMatch::RoutersOfNames(pattern), rules));
    }
    let service = service(target.service.as_ref()?)?;
    let whom = PeerMatch::serving(service)?;
    if !service.wants_vips() {
        return Some((whom, as_listed(None)));
    }
    // The client translates the service's virtual IP itself, so packets arrive at the target port.
    let rule = |port: ResolvedPort| {
        let ports =
            PortRange { protocol: protocol_number(&port.protocol)?, first: port.target_port, last: port.target_port };
        let is_listed = target.ports.is_empty() || target.ports.iter().any(|listed| lists(listed, &port));
        is_listed.then_some(Rule { to: None, domain: None, ports: Some(ports) })
    };
    Some((whom, service.ports().into_iter().filter_map(rule).collect()))
}
