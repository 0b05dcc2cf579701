//! Derives the access to and from managed Proxies from the policies for their services, so that a Proxy opens nothing more.

use std::sync::Arc;

use vpc_api::{
    policy::Target,
    proxy::{self, Backend, ManagedProxy},
    selector::Selector,
    service::VPCService,
};
use vpc_protocol::{
    access::{PortRange, Rule, TCP},
    envoy::backend_id,
};
use vpc_types::labels::AGENT_NAME;

use super::{Compiled, PeerMatch, compile_target, keys_of};

/// Returns the policy that lets a Proxy's pods reach its backends.
pub fn of_pods<'a>(proxy: &ManagedProxy, service: impl Fn(&str) -> Option<&'a VPCService>) -> Compiled {
    let backends =
        || proxy.ports.iter().flat_map(|port| &port.backends).chain(proxy.draining.iter().map(|it| &it.backend));
    let to = |backend: &Backend| {
        let service = service(&backend.name)?;
        Some((PeerMatch::serving(service)?, only_port(target_port(service, backend))))
    };
    Compiled {
        name: format!("Proxy {}", proxy.name),
        from_proxy: Some(proxy.name.clone()),
        to: backends().filter_map(to).collect(),
        services: backends().map(|backend| backend.name.clone()).collect(),
        backends: backends().map(|backend| (proxy.name.clone(), backend_id(&backend.name, backend.port))).collect(),
        from: Vec::new(),
    }
}

/// Extends a policy to each port of the Proxy that leads to a backend which its targets cover.
pub fn extend<'a>(
    policy: &mut Compiled,
    targets: &[Target],
    proxy: &ManagedProxy,
    service: impl Fn(&str) -> Option<&'a VPCService>,
) {
    let is_covered = |backend: &&Backend| {
        let Some(served) = service(&backend.name) else { return false };
        let is_for_it = |target: &&Target| match (&target.selector, &served.spec.selector) {
            (Some(wanted), Some(own)) => served.spec.service_ref.is_none() && implies(own, wanted),
            _ => target.service.as_ref() == Some(&backend.name),
        };
        let mut compiled = targets.iter().filter(is_for_it).filter_map(|target| compile_target(target, &service));
        compiled.any(|(_, rules)| rules.iter().any(|rule| rule.allows(None, TCP, target_port(served, backend))))
    };
    // Requests that Envoy still routes there are judged as before, but no port opens for them.
    let draining = proxy.draining.iter().map(|it| &it.backend).filter(is_covered);
    policy.backends.extend(draining.map(|it| (proxy.name.clone(), backend_id(&it.name, it.port))));
    for port in &proxy.ports {
        let covered = Vec::from_iter(port.backends.iter().filter(is_covered));
        if !covered.is_empty() {
            policy.to.push((PeerMatch::Proxy(proxy.name.clone()), only_port(port.port)));
            policy.services.push(proxy::service_name(&proxy.name));
            policy.backends.extend(covered.iter().map(|it| (proxy.name.clone(), backend_id(&it.name, it.port))));
        }
    }
}

/// Returns whether a policy's selector matches every member that a service's selector could.
fn implies(own: &Selector, wanted: &Selector) -> bool {
    let mut rest = wanted.clone();
    rest.match_expressions.retain(|term| !own.match_expressions.contains(term));
    // A service also selects by a name that the member has chosen, which a policy does not.
    keys_of(wanted).all(|key| key != AGENT_NAME)
        && keys_of(&rest).all(|key| own.match_labels.contains_key(key))
        && rest.matches(&own.match_labels)
}

fn target_port(service: &VPCService, backend: &Backend) -> u16 {
    let mapped = service.ports().into_iter().find(|port| port.protocol == "TCP" && port.port == backend.port);
    mapped.map_or(backend.port, |port| port.target_port)
}

fn only_port(port: u16) -> Arc<[Rule]> {
    [Rule { to: None, domain: None, ports: Some(PortRange { protocol: TCP, first: port, last: port }) }].into()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};
    use vpc_api::policy::VPCPolicy;
    use vpc_types::labels::{self, Labels, from_pairs};

    use super::*;
    use crate::PolicySet;

    #[test]
    fn a_member_passes_a_proxy_only_to_a_service_whose_every_member_it_may_reach_at_that_port() {
        let ports = json!([{"port": 80, "targetPort": 8080}]);
        let spec = json!({"networkRef": {"name": "n"}, "selector": {"matchLabels": {"app": "wiki"}}, "ports": ports});
        let wiki = VPCService::new("wiki", from_value(spec).unwrap());
        let ports = json!([{"port": 443, "backends": [{"name": "wiki", "port": 80}]}, {"port": 22, "backends": [{"name": "db", "port": 1}]}]);
        let proxies = [from_value(json!({"name": "door", "account": "a/b", "ports": ports})).unwrap()];
        let pod = from_pairs([(labels::ROLE, labels::PROXY_ROLE), (labels::PROXY, "door")]);
        let other_than = |value| json!({"matchExpressions": [{"key": value, "operator": "NotIn", "values": ["db"]}]});
        for (to, expected) in [
            (json!({"service": "wiki"}), true),
            (json!({"service": "wiki", "ports": [{"port": 443}]}), false),
            (json!({"service": "door-proxy"}), false),
            (json!({"selector": {}}), true),
            (json!({"selector": {}, "ports": [{"port": 443}, {"port": 22}, {"port": 80}]}), false),
            (json!({"selector": {"matchLabels": {"app": "wiki"}}, "ports": [{"port": 8080}]}), true),
            (json!({"selector": {"matchLabels": {"app": "wiki", "tier": "a"}}}), false),
            (json!({"selector": other_than("app")}), true),
            (json!({"selector": other_than("tier")}), false),
        ] {
            let spec = json!({"networkRef": {"name": "n"}, "from": [{"selector": {}}], "to": [to]});
            let policy = VPCPolicy::new("p", from_value(spec).unwrap());
            let set = PolicySet::with_proxies([&policy], |name| (name == "wiki").then_some(&wiki), &proxies);
            let labels = [&Labels::new(), &pod, &from_pairs([("app", "wiki")])];
            let [member, pod, server] = labels.map(|it| set.profile(it, &[]));
            assert_eq!(member.rules_at(&pod), if expected { only_port(443).to_vec() } else { Vec::new() }, "{to}");
            let verdicts = set.backends_for(&member, "door");
            assert!(
                verdicts.contains(&(backend_id("wiki", 80), expected))
                    && verdicts.contains(&(backend_id("db", 1), false)),
                "{to}"
            );
            assert_eq!((pod.rules_at(&server), pod.rules_at(&member)), (only_port(8080).to_vec(), vec![]), "{to}");

            let draining = json!([{"backend": {"name": "wiki", "port": 80}, "until": "2026-01-01T00:00:00Z"}]);
            let leaving = [from_value(json!({"name": "door", "account": "a/b", "draining": draining})).unwrap()];
            let set = PolicySet::with_proxies([&policy], |name| (name == "wiki").then_some(&wiki), &leaving);
            let [member, pod, server] = labels.map(|it| set.profile(it, &[]));
            assert_eq!((pod.rules_at(&server), member.rules_at(&pod)), (only_port(8080).to_vec(), vec![]), "{to}");
            assert_eq!(set.backends_for(&member, "door"), [(backend_id("wiki", 80), expected)], "{to}");
        }
    }
}
