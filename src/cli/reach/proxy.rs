//! Judges the routes of a managed Proxy, whose port is open to whoever may use any one of them. It does no I/O.

use std::collections::BTreeSet;

use kube::ResourceExt;
use vpc_api::proxy::Route;
use vpc_command_line::output::list;
use vpc_policy::{PolicySet, Profile};
use vpc_protocol::envoy::backend_id;
use vpc_types::{domain::DomainPattern, labels};

use super::target::Destination;
use crate::{member::MemberSummary, snapshot::Snapshot};

/// If `pod` is a Proxy's and refuses some routes for this host, says so, and whether that is all of them.
pub fn closed_routes(
    snapshot: &Snapshot,
    policy_set: &PolicySet,
    from: &Profile,
    pod: &MemberSummary,
    to: &Destination,
) -> Option<(String, bool)> {
    let name = labels::proxy_of(pod.labels())?;
    let proxy = snapshot.proxies.iter().flatten().find(|proxy| proxy.name_any() == name)?;
    let routes = &proxy.spec.listeners.iter().find(|listener| listener.port == to.port)?.routes;
    let host = to.host.trim_end_matches('.').to_ascii_lowercase();
    let is_for_host = |route: &&Route| {
        route.host.as_ref().is_none_or(|own| own.parse::<DomainPattern>().is_ok_and(|own| own.covers(&host)))
    };
    let allowed = policy_set.backends_for(from, name);
    let (open, closed): (Vec<_>, Vec<_>) = routes
        .iter()
        .filter(is_for_host)
        .partition(|route| allowed.contains(&(backend_id(&route.service.name, route.service.port), true)));
    let closed =
        BTreeSet::from_iter(closed.iter().map(|route| format!("{}:{}", route.service.name, route.service.port)));
    let refusal = format!(
        "Proxy {name} refuses its requests for the service {}, which no VPCPolicy lets it reach",
        list(&closed)
    );
    (!closed.is_empty()).then_some((refusal, open.is_empty()))
}
