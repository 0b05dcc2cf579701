//! Computes a VPCService's status. It does no I/O.

use std::time::Duration;

use kube::ResourceExt;
use vpc_api::{
    condition::{self, Condition, FIELDS_IGNORED, NO_GATEWAY, Problem, READY, RECONCILED},
    service::{Endpoint, MAX_LISTED_ENDPOINTS, ResolvedPort, VPCService, VPCServiceStatus},
};

use super::{listening, members::ServiceMember};

/// The delay between status writes, per listed endpoint. A write costs the API server about 0.06 ms per endpoint, so
/// this limits one service to 3% of a core.
const GAP_PER_ENDPOINT: Duration = Duration::from_millis(2);

pub struct Facts<'a> {
    /// This is `None` if the network does not exist. The status then keeps its endpoints.
    pub members: Option<&'a [ServiceMember]>,
    /// This is set for a service with a `serviceRef`. Its `members` are then the gateways.
    pub bridged: Option<&'a Bridged>,
    /// The services that want the same hostname in the same network.
    pub contenders: Vec<&'a VPCService>,
    pub zone: &'a str,
    pub slices_refused: bool,
    /// `None` keeps the virtual IPs that are in the status.
    pub vips: Option<Vec<String>>,
    pub published: Option<Condition>,
    /// The condition that reports that Cilium bypasses netfilter. It is separate from `published`, which must stay true
    /// for the nodes to open the ports to their own hosts.
    pub bypassed: Option<Condition>,
}

/// The result of resolving a `serviceRef`.
#[derive(Default)]
pub struct Bridged {
    pub problem: Option<Problem>,
    pub ports: Vec<ResolvedPort>,
    /// The ready pods or nodes.
    pub backends: Vec<Endpoint>,
    pub may_become_ready: bool,
}

pub fn status(service: &VPCService, facts: &Facts, now: &str) -> VPCServiceStatus {
    let current = service.status.clone().unwrap_or_default();
    let rival = holder(&facts.contenders).map(ResourceExt::name_any).filter(|holder| *holder != service.name_any());
    let vips = facts.vips.clone().unwrap_or_else(|| current.vips.clone());
    let failure = failure(service, facts, &vips, rival.as_deref());
    let (source, has_one) = match facts.bridged {
        Some(_) => ("the endpoints follow the Service", "at least one backend and one gateway are ready"),
        None => ("the endpoints follow the selector", "at least one member matches the selector"),
    };
    let mut conditions = vec![
        Condition::unless(failure.clone().or_else(|| shortage(facts)), READY, ("EndpointsAvailable", has_one)),
        Condition::unless(failure, RECONCILED, ("EndpointsComputed", source)),
    ];
    let ports = facts.bridged.map_or_else(|| service.ports(), |bridged| bridged.ports.clone());
    let backends = facts.bridged.map(|bridged| bridged.backends.len());
    conditions.extend(listening::condition(&ports, facts.members.unwrap_or_default(), backends));
    conditions.extend(facts.published.clone());
    conditions.extend(facts.bypassed.clone());
    if !service.wants_vips() && (service.has_affinity() || service.spec.traffic_distribution.is_some()) {
        let message = "spec.sessionAffinity and spec.trafficDistribution act only with spec.ports";
        conditions.push(Condition::new(FIELDS_IGNORED, true, "NoPorts", message));
    }
    let ready: Option<Vec<_>> = facts.members.map(|members| match facts.bridged {
        Some(bridged) => bridged.backends.iter().collect(),
        None => members.iter().filter(|member| member.is_ready()).map(|member| &member.endpoint).collect(),
    });
    let (endpoints, count) = match ready {
        Some(ready) => (ready.iter().take(MAX_LISTED_ENDPOINTS).copied().cloned().collect(), ready.len() as i64),
        None => (current.endpoints.clone(), current.endpoint_count.unwrap_or(current.endpoints.len() as i64)),
    };
    VPCServiceStatus {
        dns_name: rival.is_none().then(|| format!("{}.{}.{}", service.hostname(), service.network(), facts.zone)),
        vips,
        ports: facts.bridged.map(|bridged| bridged.ports.clone()).unwrap_or_default(),
        endpoints,
        endpoint_count: Some(count),
        conditions: condition::merge(&current.conditions, conditions, service.metadata.generation, now),
    }
}

/// Returns the problem that keeps the service from being reconciled.
fn failure(service: &VPCService, facts: &Facts, vips: &[String], rival: Option<&str>) -> Option<Problem> {
    let (network, hostname) = (service.network(), service.hostname());
    let of_source = match facts.bridged {
        Some(bridged) => bridged.problem.clone(),
        None => selector_problem(service).map(|problem| ("InvalidSelector", format!("spec.selector: {problem}"))),
    };
    if facts.members.is_none() {
        Some(("NetworkNotFound", format!("VPCNetwork {network} does not exist")))
    } else if of_source.is_some() {
        of_source
    } else if facts.slices_refused {
        Some(("SlicesRefused", "the API server refuses the service's EndpointSlices: see the manager's log".to_owned()))
    } else if vips.is_empty() && service.wants_vips() {
        Some((
            "NoVIP",
            format!("VPCNetwork {network} is not ready, or no address can be claimed: see the manager's log"),
        ))
    } else {
        let cure = "set another spec.hostname";
        rival.map(|rival| ("HostnameConflict", format!("VPCService {rival} holds the hostname {hostname}: {cure}")))
    }
}

/// Returns the problem that keeps a reconciled service from being ready.
fn shortage(facts: &Facts) -> Option<Problem> {
    let members = facts.members.unwrap_or_default();
    let (reason, message) = match facts.bridged {
        Some(bridged) if bridged.backends.is_empty() && bridged.may_become_ready => {
            ("NoEndpoints", "the Service has no ready backend, but some of its pods may yet become ready")
        }
        Some(bridged) if bridged.backends.is_empty() => ("NoEndpoints", "the Service has no ready backend"),
        _ if members.iter().any(ServiceMember::is_ready) => return None,
        Some(_) => (NO_GATEWAY, "no gateway serves it: see the pods of the Deployment vpc-gateway"),
        None if members.is_empty() => ("NoEndpoints", "no connected member matches the selector"),
        None => ("NoEndpoints", "members match the selector, but none is ready"),
    };
    Some((reason, message.to_owned()))
}

/// Returns the minimum time between two status writes. Only a change to the endpoints alone is delayed.
pub fn status_gap(current: &VPCServiceStatus, next: &VPCServiceStatus) -> Duration {
    let only_endpoints_differ = (&current.conditions, &current.dns_name, &current.vips, &current.ports)
        == (&next.conditions, &next.dns_name, &next.vips, &next.ports);
    if only_endpoints_differ { GAP_PER_ENDPOINT * next.endpoints.len() as u32 } else { Duration::ZERO }
}

/// Returns the service that gets the hostname. The current holder keeps it, and a free one goes to the oldest service.
fn holder<'a>(contenders: &[&'a VPCService]) -> Option<&'a VPCService> {
    contenders
        .iter()
        .copied()
        .min_by_key(|service| (!service.holds_hostname(), service.creation_timestamp(), service.name_any()))
}

pub fn selector_problem(service: &VPCService) -> Option<String> {
    match &service.spec.selector {
        Some(selector) if !selector.is_empty() => selector.check().err().map(|error| error.to_string()),
        _ => Some("give matchLabels or matchExpressions".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};
    use vpc_api::tunnel::Tunnel;
    use vpc_protocol::control::MemberState;
    use vpc_types::labels;

    use super::*;
    use crate::service::members::members;

    fn service(name: &str, created: &str, status: Value) -> VPCService {
        let spec =
            json!({"networkRef": {"name": "red"}, "hostname": "web", "selector": {"matchLabels": {"app": "web"}}});
        let metadata = json!({"name": name, "uid": name, "creationTimestamp": format!("{created}-01-01T00:00:00Z")});
        from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
    }

    fn tunnel(name: &str, instance: &str, addresses: &[&str]) -> Tunnel {
        from_value(json!({
            "metadata": {"name": name, "labels": {"app": "web", labels::AGENT_INSTANCE: instance}},
            "spec": {"networkRef": {"name": "red"}, "relayRef": {"name": "r"}},
            "status": {"addresses": addresses},
        }))
        .unwrap()
    }

    fn plan_with(service: &VPCService, contenders: &[&VPCService], tunnels: &[Tunnel], now: &str) -> VPCServiceStatus {
        let members = members(tunnels, &|_| MemberState::default());
        let facts = Facts {
            members: Some(&members),
            bridged: None,
            contenders: contenders.to_vec(),
            zone: "z",
            slices_refused: false,
            vips: None,
            published: None,
            bypassed: None,
        };
        status(service, &facts, now)
    }

    #[test]
    fn tunnels_of_one_member_are_one_endpoint_and_unusable_addresses_none() {
        let tunnels = [
            tunnel("a", "one", &["10.0.0.2/32", "fd00::/96"]),
            tunnel("b", "one", &["fd00::/96", "10.0.0.2/32"]),
            tunnel("c", "two", &["nonsense", "10.0.0.3"]),
            tunnel("d", "three", &["nonsense"]),
        ];
        let endpoints = plan_with(&service("s", "2020", Value::Null), &[], &tunnels, "t").endpoints;
        assert_eq!(
            endpoints.iter().map(|e| e.tunnel_ref.as_ref().unwrap().name.as_str()).collect::<Vec<_>>(),
            ["a", "c"]
        );
        assert_eq!(endpoints[1].addresses, ["10.0.0.3"]);
    }

    #[test]
    fn a_members_latest_state_or_else_its_newest_tunnel_says_whether_it_is_ready() {
        let at = |name, year, terminating| {
            let mut tunnel = tunnel(name, "one", &["10.0.0.2"]);
            tunnel.metadata.creation_timestamp = from_value(json!(format!("{year}-01-01T00:00:00Z"))).unwrap();
            tunnel.status.as_mut().unwrap().terminating = Some(terminating);
            tunnel
        };
        let ready =
            |tunnels: [Tunnel; 2]| plan_with(&service("s", "2020", Value::Null), &[], &tunnels, "t").endpoint_count;
        assert_eq!(ready([at("a", 2020, true), at("b", 2021, false)]), Some(1));
        assert_eq!(ready([at("a", 2021, true), at("b", 2020, false)]), Some(0));
        let mut informed = at("a", 2020, true);
        informed.status.as_mut().unwrap().state_generation = Some(1);
        assert_eq!(ready([informed, at("b", 2021, false)]), Some(0));
    }

    #[test]
    fn status_lists_a_thousand_counts_all_and_settles() {
        let tunnels: Vec<_> = (0..1200).map(|n| tunnel(&format!("t{n:04}"), &n.to_string(), &["10.0.0.2"])).collect();
        let mut service = service("s", "2020", Value::Null);
        let status = plan_with(&service, &[], &tunnels, "t1");
        assert_eq!((status.endpoints.len(), status.endpoint_count), (1000, Some(1200)));
        assert_eq!(status_gap(&VPCServiceStatus::default(), &status), Duration::ZERO);
        service.status = Some(status.clone());
        assert_eq!(plan_with(&service, &[], &tunnels, "t2"), status);
        assert_eq!(status_gap(&status, &plan_with(&service, &[], &tunnels[1..], "t2")), Duration::from_secs(2));
    }

    #[test]
    fn a_hostname_stays_with_its_holder_and_a_free_one_goes_to_the_oldest() {
        let (old, young) = (service("z-old", "2020", Value::Null), service("young", "2021", Value::Null));
        let holding = service("young", "2021", json!({"dnsName": "web.red.another.zone"}));
        let name = |service, contenders: [&VPCService; 2]| plan_with(service, &contenders, &[], "t").dns_name;
        assert_eq!(name(&old, [&old, &young]).as_deref(), Some("web.red.z"));
        assert_eq!(name(&young, [&old, &young]), None);
        assert_eq!(name(&old, [&old, &holding]), None);
    }
}
