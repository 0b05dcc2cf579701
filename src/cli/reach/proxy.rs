//! Judges the routes of a managed Proxy, whose port is open to whoever may use any one of them. It does no I/O.

use kube::ResourceExt;
use vpc_api::proxy::{Backend, Route};
use vpc_policy::{PolicySet, Profile};
use vpc_protocol::envoy::backend_id;
use vpc_types::{domain::DomainPattern, labels};

use super::target::Destination;
use crate::{
    member::MemberSummary,
    problem::{Health, Problem},
    snapshot::Snapshot,
};

/// If `pod` is a Proxy's, returns the problem of each route for this host that has one, and whether no route works. `viewer`
/// is `None` in an open network.
pub fn problems(
    snapshot: &Snapshot,
    viewer: Option<(&PolicySet, &Profile)>,
    pod: &MemberSummary,
    to: &Destination,
) -> Option<(Vec<Problem>, bool)> {
    let name = labels::proxy_of(pod.labels())?;
    let proxy = snapshot.proxies.iter().flatten().find(|proxy| proxy.name_any() == name)?;
    let listener = proxy.spec.listeners.iter().find(|listener| listener.port == to.port)?;
    let host = to.host.trim_end_matches('.').to_ascii_lowercase();
    let is_for_host = |route: &&Route| {
        route.host.as_ref().is_none_or(|own| own.parse::<DomainPattern>().is_ok_and(|own| own.covers(&host)))
    };
    let backends = Vec::from_iter(
        listener.service.iter().chain(listener.routes.iter().filter(is_for_host).map(|route| &route.service)),
    );
    if backends.is_empty() {
        return Some((vec![Problem::new("NoRoute", format!("Proxy {name} has no route for the host {host}"))], true));
    }
    let allowed = viewer.map(|(policy_set, from)| policy_set.backends_for(from, name));
    let problem = |Backend { name: service, port }: &Backend| {
        let is_allowed = allowed.as_ref().is_none_or(|allowed| allowed.contains(&(backend_id(service, *port), true)));
        let (reason, what) =
            match snapshot.services_of(&pod.network).find(|it| it.name_any() == *service).map(Health::of) {
                None => ("ServiceNotFound", "does not exist".to_owned()),
                Some(_) if !is_allowed => ("NoPolicy", "no VPCPolicy lets this member reach".to_owned()),
                Some(health) if !health.ready => {
                    ("NoEndpoints", format!("is not ready: see `kubectl vpc why {service}`"))
                }
                Some(_) => return None,
            };
        Some(Problem::new(reason, format!("Proxy {name} leads to the service {service}:{port}, which {what}")))
    };
    let problems = Vec::from_iter(backends.iter().copied().filter_map(problem));
    let is_all = problems.len() == backends.len();
    Some((problems, is_all))
}
