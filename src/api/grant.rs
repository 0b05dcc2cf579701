//! Defines grants, which limit the labels and routes that a credential's members may have.

use std::collections::BTreeMap;

use anyhow::ensure;
use ipnet::IpNet;
use kube::KubeSchema;
use serde::{Deserialize, Serialize};
use vpc_types::{
    address::is_default,
    domain::DomainPattern,
    labels::{self, Labels},
    scope::is_public,
};

use super::{common::rule, selector::is_key};

/// The labels that a credential's members get, and the labels and routes they may declare. An empty one allows nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    /// Labels that its members get.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    #[schemars(extend("maxProperties" = 32, "additionalProperties" = {"type": "string", "maxLength": 63}))]
    #[x_kube(validation = are_free_labels())]
    pub labels: Labels,
    /// Labels that its members may declare: for each key the allowed values, or * for any.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 32))]
    #[x_kube(validation = rule(format!("self.all(key, {})", is_free_key()), LABELS_MESSAGE))]
    pub allowed_labels: BTreeMap<String, Vec<String>>,
    /// The ranges within which its members may declare routes. A default route allows only public ranges, and only with egressGateway.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 49)))]
    #[x_kube(validation = rule("self.all(route, isCIDR(route))", "each route must be a CIDR, such as 10.1.0.0/16"))]
    pub allowed_routes: Vec<String>,
    /// The names that its members may route with --route-domain. *.example.com allows every name below that.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 253), regex(pattern = DOMAIN_PATTERN)))]
    pub allowed_domains: Vec<String>,
}

/// For all of a network's rules, the API server's own check of label values would exceed its limit on a rule's cost.
const LABEL_VALUE: &str = r"^([^\W_]([-.\w]*[^\W_])?)?$";
/// This is a schema's pattern, since as a rule it would cost too much in a network's many grants.
pub(crate) const DOMAIN_PATTERN: &str = r"^(\*\.)?([A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?(\.|$))+$";
const LABELS_MESSAGE: &str = "must be valid labels, outside vpc.apoxy.dev and tunnel.apoxy.dev";

pub(crate) fn are_free_labels() -> kube::core::Rule {
    rule(format!("self.all(key, {} && self[key].matches(r'{LABEL_VALUE}'))", is_free_key()), LABELS_MESSAGE)
}

fn is_free_key() -> String {
    format!("{} && !key.matches('(^|[.])(vpc|tunnel)[.]apoxy[.]dev/')", is_key("key"))
}

impl Grant {
    /// Returns the member's labels, or an error if its declared labels or routes exceed the grant.
    pub fn apply(&self, declared: &Labels, routes: &[IpNet], allows_egress: bool) -> anyhow::Result<Labels> {
        labels::check_declared(&self.labels)?;
        for (key, value) in declared {
            let allowed = self.allows(key, value);
            ensure!(allowed, "the label {key}={value} is not allowed: leave it out, or add it to allowedLabels");
        }
        for route in routes {
            let allowed = self.allows_route(*route, allows_egress);
            ensure!(allowed, "the route {route} is not allowed: leave it out, or add it to allowedRoutes");
        }
        Ok(declared.clone().into_iter().chain(self.labels.clone()).collect())
    }

    /// Checks the names that a member routes, and returns the ranges beyond the internet that they may lead to.
    pub fn apply_domains(&self, domains: &[DomainPattern]) -> anyhow::Result<Vec<IpNet>> {
        let allowed = Vec::from_iter(self.allowed_domains.iter().filter_map(|text| text.parse::<DomainPattern>().ok()));
        for domain in domains {
            let is_allowed = allowed.iter().any(|allowed| allowed.covers(domain.as_str()));
            ensure!(is_allowed, "the domain {domain} is not allowed: leave it out, or add it to allowedDomains");
        }
        let ranges = self.allowed_routes.iter().filter_map(|range| range.parse::<IpNet>().ok());
        Ok(ranges.filter(|range| !is_default(*range) && !domains.is_empty()).collect())
    }

    /// Adds up grants. Where they give a label different values, the first wins.
    pub fn sum<'a>(grants: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        for Self { labels, allowed_labels, allowed_routes, allowed_domains } in grants {
            sum.labels = labels.clone().into_iter().chain(sum.labels).collect();
            for (key, values) in allowed_labels {
                sum.allowed_labels.entry(key.clone()).or_default().extend_from_slice(values);
            }
            sum.allowed_routes.extend_from_slice(allowed_routes);
            sum.allowed_domains.extend_from_slice(allowed_domains);
        }
        sum
    }

    /// Returns the subset of a pod's labels that the grant lets it declare.
    pub fn select(&self, offered: &Labels) -> Labels {
        let is_usable = |key, value| labels::reserved_domain(key).is_none() && labels::check_value(value).is_ok();
        let allowed = offered.iter().filter(|(key, value)| self.allows(key, value) && is_usable(key, value));
        allowed.map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    /// Returns whether members may give this label any value.
    pub fn allows_any_value(&self, key: &str) -> bool {
        self.allows(key, "*")
    }

    /// A range that is allowed only as part of a default route must be public and needs `allows_egress`, because such
    /// ranges add up to an exit node. The caller checks whether the network allows the default route itself.
    fn allows_route(&self, route: IpNet, allows_egress: bool) -> bool {
        let ranges = self.allowed_routes.iter().filter_map(|range| range.parse::<IpNet>().ok());
        ranges
            .filter(|range| range.contains(&route))
            .any(|range| !is_default(range) || is_default(route) || allows_egress && is_public(route))
    }

    fn allows(&self, key: &str, value: &str) -> bool {
        match self.labels.get(key) {
            Some(given) => given == value,
            None => self.allowed_labels.get(key).is_some_and(|values| values.iter().any(|v| v == value || v == "*")),
        }
    }
}

#[cfg(test)]
mod tests {
    use vpc_types::labels::from_pairs;

    use super::*;

    #[test]
    fn a_member_gets_the_given_labels_and_may_declare_only_what_is_listed() {
        let allowed = [("tier", "a"), ("note", "*"), ("app", "*")].map(|(key, value)| (key.into(), vec![value.into()]));
        let grant = Grant {
            allowed_domains: Vec::new(),
            labels: from_pairs([("app", "web")]),
            allowed_labels: allowed.into(),
            allowed_routes: vec!["10.0.0.0/8".into()],
        };
        let given =
            grant.apply(&from_pairs([("tier", "a"), ("note", "x")]), &["10.1.0.0/16".parse().unwrap()], true).unwrap();
        assert_eq!(given, from_pairs([("app", "web"), ("note", "x"), ("tier", "a")]));
        for pair in [("tier", "b"), ("app", "db"), ("other", "")] {
            assert!(grant.apply(&from_pairs([pair]), &[], true).is_err(), "{pair:?}");
        }
        assert!(grant.apply(&Labels::new(), &["10.0.0.0/7".parse().unwrap()], true).is_err());
        assert!(Grant::default().apply(&Labels::new(), &["10.0.0.0/8".parse().unwrap()], true).is_err());
    }

    #[test]
    fn a_default_route_allows_only_public_ranges_and_only_with_egress() {
        let allows = |range: &str, route: &str| {
            let grant = Grant { allowed_routes: vec![range.into()], ..Grant::default() };
            [false, true].map(|egress| grant.apply(&Labels::new(), &[route.parse().unwrap()], egress).is_ok())
        };
        for (range, route) in [("0.0.0.0/0", "10.1.0.0/16"), ("0.0.0.0/0", "0.0.0.0/1"), ("::/0", "fd00::/64")] {
            assert_eq!(allows(range, route), [false, false], "{route}");
        }
        assert_eq!([allows("0.0.0.0/0", "203.0.113.0/24"), allows("::/0", "::/1")], [[false, true]; 2]);
        assert_eq!(allows("203.0.113.0/24", "203.0.113.0/25"), [true, true]);
    }
}
