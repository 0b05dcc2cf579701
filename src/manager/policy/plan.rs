//! Computes a VPCPolicy's conditions. It does no I/O.

use kube::ResourceExt;
use vpc_api::{
    condition::{Condition, LABELS_TRUSTED, MATCHED, Problem, READY, RESOLVED_REFS},
    network::VPCNetwork,
    policy::{Target, VPCPolicy},
    selector::Selector,
    service::VPCService,
    tunnel::Tunnel,
    tunnel_node::TunnelNode,
};
use vpc_types::{
    address::parse_route,
    domain::DomainPattern,
    labels::{self, Labels},
};

/// The policy's network and the objects that belong to it.
pub struct Facts<'a> {
    pub network: Option<&'a VPCNetwork>,
    pub tunnel_nodes: Vec<&'a TunnelNode>,
    pub services: Vec<&'a VPCService>,
    /// This need not hold every Tunnel: one for each selector, and the routers and gateways, are enough.
    pub tunnels: Vec<&'a Tunnel>,
}

pub fn conditions(policy: &VPCPolicy, facts: &Facts) -> Vec<Condition> {
    let name = policy.network();
    let missing = facts.network.is_none().then(|| ("NetworkNotFound", format!("VPCNetwork {name} does not exist")));
    let invalid =
        vpc_policy::check(&policy.spec).err().map(|error| ("InvalidPolicy", format!("it allows nothing: {error:#}")));
    let open = facts.network.filter(|network| !network.is_closed()).map(|_| {
        (
            "NetworkOpen",
            format!("it has no effect, since VPCNetwork {name} allows everything: set its spec.defaultAction to Deny"),
        )
    });
    let targets = || policy.spec.to.iter().enumerate();
    let unresolved =
        missing.clone().or_else(|| targets().find_map(|(place, target)| unresolved(place, target, name, facts)));
    vec![
        Condition::unless(missing.or(invalid).or(open), READY, ("Enforced", "members enforce it")),
        Condition::unless(unresolved, RESOLVED_REFS, ("Resolved", "all that it names exists")),
        Condition::unless(unmatched(policy, facts), MATCHED, ("MembersMatch", "each entry matches a connected member")),
        Condition::unless(
            untrusted(policy, facts),
            LABELS_TRUSTED,
            ("LabelsGranted", "no credential leaves a free choice of the labels that it relies on"),
        ),
    ]
}

fn service_of<'a>(target: &Target, facts: &Facts<'a>) -> Option<&'a VPCService> {
    let name = target.service.as_ref()?;
    facts.services.iter().copied().find(|service| service.metadata.name.as_ref() == Some(name))
}

fn unresolved(place: usize, target: &Target, network: &str, facts: &Facts) -> Option<Problem> {
    let name = target.service.as_ref()?;
    let Some(service) = service_of(target, facts) else {
        return Some(("ServiceNotFound", format!("to[{place}]: VPCNetwork {network} has no VPCService {name}")));
    };
    let ports = service.ports();
    let is_unknown = |listed| !ports.iter().any(|port| vpc_policy::lists(listed, port));
    let unknown = target.ports.iter().position(is_unknown).filter(|_| !ports.is_empty())?;
    Some((
        "PortNotFound",
        format!("to[{place}].ports[{unknown}] is no port of VPCService {name}: name its port, not its targetPort"),
    ))
}

fn unmatched(policy: &VPCPolicy, facts: &Facts) -> Option<Problem> {
    let anyone = |holds: &dyn Fn(&Labels) -> bool| facts.tunnels.iter().any(|tunnel| holds(tunnel.labels()));
    let selects = |selector: &Selector| {
        // This cheap filter avoids copying the labels of most Tunnels.
        let mut candidates = facts.tunnels.iter().filter(|tunnel| selector.matches(tunnel.labels()));
        candidates.any(|tunnel| vpc_policy::selects(selector, &tunnel.policy_labels()))
    };
    let routes = || {
        facts.tunnels.iter().filter_map(|tunnel| tunnel.status.as_ref()).flat_map(|status| &status.advertised_routes)
    };
    let is_matched = |target: &Target| match (&target.selector, service_of(target, facts), &target.cidr) {
        (Some(selector), ..) => selects(selector),
        (_, Some(service), _) if service.spec.service_ref.is_some() => anyone(&labels::is_gateway),
        (_, Some(service), _) => {
            service.spec.selector.as_ref().is_some_and(|selector| !selector.is_empty() && selects(selector))
        }
        (.., Some(cidr)) => parse_route(cidr).is_ok_and(|cidr| {
            routes().filter_map(|route| route.parse().ok()).any(|route| vpc_policy::applies_to(cidr, route))
        }),
        _ => target.domain.iter().filter_map(|domain| domain.parse::<DomainPattern>().ok()).any(|allowed| {
            facts
                .tunnels
                .iter()
                .flat_map(|tunnel| tunnel.domains())
                .any(|routed| allowed.intersection(&routed).is_some())
        }),
    };
    let from = policy.spec.from.iter().enumerate().filter(|(_, source)| !selects(&source.selector));
    let to = policy.spec.to.iter().enumerate().filter(|(_, target)| !is_matched(target));
    let entries: Vec<_> = from.map(|(n, _)| format!("from[{n}]")).chain(to.map(|(n, _)| format!("to[{n}]"))).collect();
    (!entries.is_empty())
        .then(|| ("MatchesNobody", format!("no connected member or router matches {}", entries.join(", "))))
}

fn untrusted(policy: &VPCPolicy, facts: &Facts) -> Option<Problem> {
    let network = facts.network?;
    let of_services = policy.spec.to.iter().filter_map(|target| service_of(target, facts)?.spec.selector.as_ref());
    let of_targets = policy.spec.to.iter().filter_map(|target| target.selector.as_ref());
    let selectors = policy.spec.from.iter().map(|source| &source.selector).chain(of_targets).chain(of_services);
    let mut keys = selectors.filter(|selector| !is_pinned(selector)).flat_map(vpc_policy::keys_of);
    keys.find_map(|key| who_chooses(key, network, &facts.tunnel_nodes))
}

/// Returns whether the selector identifies members by their keys, so that other labels do not matter.
fn is_pinned(selector: &Selector) -> bool {
    selector.match_labels.contains_key(labels::AGENT_INSTANCE)
        || selector.match_expressions.iter().any(|term| term.key == labels::AGENT_INSTANCE && term.operator == "In")
}

/// Returns a problem if the holders of some credential can give the label `key` any value.
fn who_chooses(key: &str, network: &VPCNetwork, tunnel_nodes: &[&TunnelNode]) -> Option<Problem> {
    let (name, token) = (network.name_any(), network.spec.network_token.enabled.then(|| network.token_grant()));
    let accounts = network.spec.service_accounts.iter().map(|account| {
        let account_name = account.name.as_deref().unwrap_or("*");
        (format!("ServiceAccount {}/{account_name}", account.namespace), &account.grant)
    });
    let rules = network.spec.identity_providers.iter().flat_map(|provider| {
        provider.rules.iter().map(|rule| (format!("identity provider {}", provider.name), &rule.grant))
    });
    let nodes = tunnel_nodes.iter().map(|node| (format!("TunnelNode {}", node.name_any()), &node.spec.grant));
    let mut others = nodes.chain(accounts).chain(rules.filter(|_| key != labels::AGENT_NAME));
    match key {
        labels::NETWORK | labels::ROLE => None,
        // Policies ignore the name of a member that joined with the network's token or an identity provider's.
        labels::AGENT_NAME | labels::RELAY | labels::AGENT_INSTANCE => {
            let by_token =
                token.filter(|_| key != labels::AGENT_NAME).map(|_| format!("the token of VPCNetwork {name}"));
            let who = others.next().map(|(who, _)| who).or(by_token)?;
            let cure = "select by a label that a grant gives";
            Some(("MembersChooseLabel", format!("whoever joins with {who} can choose the label {key}: {cure}")))
        }
        _ if token == Some(None) => {
            let cure = "close it, or give its spec.networkToken a grant";
            let message = format!("whoever has the token of VPCNetwork {name} can choose the label {key}: {cure}");
            Some(("TokenHoldersChooseLabels", message))
        }
        _ => {
            let by_token = token.iter().flatten().map(|grant| (format!("the token of VPCNetwork {name}"), grant));
            let (who, _) = by_token.chain(others).find(|(_, grant)| grant.allows_any_value(key))?;
            let cure = "list the values in its allowedLabels, in place of *";
            Some(("AnyValueAllowed", format!("whoever joins with {who} can give the label {key} any value: {cure}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn failing(network: Option<Value>, from: Value, to: Value) -> Vec<String> {
        let network: Option<VPCNetwork> =
            network.map(|spec| from_value(json!({"metadata": {"name": "red"}, "spec": spec})).unwrap());
        let spec = json!({"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}}, "ports": [{"port": 80, "targetPort": 8080}]});
        let service = from_value(json!({"metadata": {"name": "web"}, "spec": spec})).unwrap();
        let tunnel = from_value(json!({
            "metadata": {"labels": {"app": "web", labels::AGENT_INSTANCE: "k"}}, "spec": {"networkRef": {"name": "red"}},
            "status": {"advertisedRoutes": ["10.1.0.0/16"]},
        }));
        let (tunnel, spec) = (
            tunnel.unwrap(),
            json!({"networkRef": {"name": "red"}, "from": [{"selector": {"matchLabels": from}}], "to": [to]}),
        );
        let facts =
            Facts { network: network.as_ref(), tunnel_nodes: vec![], services: vec![&service], tunnels: vec![&tunnel] };
        let conditions = conditions(&VPCPolicy::new("p", from_value(spec).unwrap()), &facts);
        conditions.into_iter().filter(|condition| !condition.holds()).map(|condition| condition.reason).collect()
    }

    #[test]
    fn each_weakness_has_its_reason() {
        let with_token = || Some(json!({"defaultAction": "Deny", "networkToken": {"allowedLabels": {"app": ["*"]}}}));
        let with_pods = |values: &[&str]| {
            let accounts = json!([{"namespace": "a", "allowedLabels": {"app": values, "note": ["*"]}}]);
            Some(json!({"defaultAction": "Deny", "serviceAccounts": accounts}))
        };
        let strict = || Some(json!({"defaultAction": "Deny", "networkToken": {"enabled": false}}));
        let (all, web) = (json!({}), json!({"app": "web"}));
        let cases: [(_, _, _, &[&str]); 17] = [
            (strict(), &web, json!({"service": "web", "ports": [{"port": 80}]}), &[]),
            (None, &all, json!({"selector": {}}), &["NetworkNotFound", "NetworkNotFound"]),
            (Some(json!({})), &all, json!({"selector": {}}), &["NetworkOpen"]),
            (strict(), &all, json!({"service": "db"}), &["ServiceNotFound", "MatchesNobody"]),
            (strict(), &all, json!({"service": "web", "ports": [{"port": 8080}]}), &["PortNotFound"]),
            (strict(), &json!({"app": "db"}), json!({"selector": {}}), &["MatchesNobody"]),
            (strict(), &all, json!({"cidr": "10.1.2.0/24"}), &[]),
            (strict(), &all, json!({"cidr": "10.2.0.0/16"}), &["MatchesNobody"]),
            (strict(), &all, json!({"cidr": "nonsense"}), &["InvalidPolicy", "MatchesNobody"]),
            (with_token(), &web, json!({"selector": {}}), &["AnyValueAllowed"]),
            (Some(json!({})), &web, json!({"selector": {}}), &["NetworkOpen", "TokenHoldersChooseLabels"]),
            (with_pods(&["web"]), &web, json!({"selector": {}}), &[]),
            (with_pods(&["*"]), &web, json!({"selector": {}}), &["AnyValueAllowed"]),
            (
                with_pods(&[]),
                &json!({labels::AGENT_NAME: "a"}),
                json!({"selector": {}}),
                &["MatchesNobody", "MembersChooseLabel"],
            ),
            (strict(), &all, json!({"cidr": "0.0.0.0/0"}), &["MatchesNobody"]),
            (with_token(), &all, json!({"service": "web"}), &["AnyValueAllowed"]),
            (with_token(), &json!({"app": "web", labels::AGENT_INSTANCE: "k"}), json!({"selector": {}}), &[]),
        ];
        for (network, from, to, expected) in cases {
            assert_eq!(failing(network, from.clone(), to.clone()), expected, "{from} {to}");
        }
    }
}
