//! A service's members and status. Pure.

use std::{
    collections::{HashMap, hash_map::Entry},
    time::Duration,
};

use kube::ResourceExt;

use crate::{
    api::{
        common::NameRef,
        condition::{self, Condition, FIELDS_IGNORED, READY, RECONCILED},
        service::{Endpoint, MAX_LISTED_ENDPOINTS, Service, ServiceStatus},
        tunnel::{PodRef, Tunnel},
    },
    overlay::{address::base_address, labels, names::is_dns_name},
    wire::control::MemberState,
};

/// A status write costs the API server about 0.06 ms per endpoint, so this keeps one service to 3% of a core.
const GAP_PER_ENDPOINT: Duration = Duration::from_millis(2);

pub struct Facts<'a> {
    pub network_exists: bool,
    /// The services that want the same hostname in the same network.
    pub contenders: Vec<&'a Service>,
    /// The network's Tunnels, in order of name.
    pub tunnels: Vec<&'a Tunnel>,
    pub zone: &'a str,
    pub slices_refused: bool,
    /// `None` keeps those in the status.
    pub vips: Option<Vec<String>>,
    pub pod_state: &'a (dyn Fn(&PodRef) -> MemberState + Sync),
}

pub struct Member {
    pub endpoint: Endpoint,
    pub serving: bool,
    pub terminating: bool,
    pub zone: Option<String>,
    pub node: Option<String>,
}

impl Member {
    pub fn is_ready(&self) -> bool {
        self.serving && !self.terminating
    }
}

pub struct Plan {
    /// `None` keeps the slices as they are.
    pub members: Option<Vec<Member>>,
    pub status: ServiceStatus,
}

pub fn plan(service: &Service, facts: &Facts, now: &str) -> Plan {
    let current = service.status.clone().unwrap_or_default();
    let (network, hostname) = (service.network(), service.hostname());
    let rival = holder(&facts.contenders).map(ResourceExt::name_any).filter(|holder| *holder != service.name_any());
    let selector_problem = selector_problem(service);
    let members =
        facts.network_exists.then(|| if selector_problem.is_none() { members(service, facts) } else { vec![] });
    let vips = facts.vips.clone().unwrap_or_else(|| current.vips.clone());

    let failure = if !facts.network_exists {
        Some(("NetworkNotFound", format!("VPCNetwork {network} does not exist")))
    } else if let Some(problem) = selector_problem {
        Some(("InvalidSelector", format!("spec.selector: {problem}")))
    } else if facts.slices_refused {
        Some(("SlicesRefused", "the API server refuses the service's EndpointSlices: see the manager's log".to_owned()))
    } else if vips.is_empty() && !service.spec.ports.is_empty() {
        Some((
            "NoVIP",
            format!("VPCNetwork {network} is not ready, or no address can be claimed: see the manager's log"),
        ))
    } else {
        let cure = "set another spec.hostname";
        rival
            .as_ref()
            .map(|rival| ("HostnameConflict", format!("VPCService {rival} holds the hostname {hostname}: {cure}")))
    };
    let mut conditions = match failure {
        Some((reason, message)) => {
            [READY, RECONCILED].map(|kind| Condition::new(kind, false, reason, &message)).to_vec()
        }
        None => vec![
            if members.as_ref().is_some_and(Vec::is_empty) {
                Condition::new(READY, false, "NoEndpoints", "no connected member matches the selector")
            } else if !members.iter().flatten().any(Member::is_ready) {
                Condition::new(READY, false, "NoEndpoints", "members match the selector, but none is ready")
            } else {
                Condition::new(READY, true, "EndpointsAvailable", "at least one member matches the selector")
            },
            Condition::new(RECONCILED, true, "EndpointsComputed", "the endpoints follow the selector"),
        ],
    };
    if service.spec.ports.is_empty() && (service.has_affinity() || service.spec.traffic_distribution.is_some()) {
        let message = "spec.sessionAffinity and spec.trafficDistribution act only with spec.ports";
        conditions.push(Condition::new(FIELDS_IGNORED, true, "NoPorts", message));
    }

    let (endpoints, count) = match &members {
        Some(members) => {
            let ready = members.iter().filter(|member| member.is_ready()).map(|member| &member.endpoint);
            (ready.clone().take(MAX_LISTED_ENDPOINTS).cloned().collect(), ready.count() as i64)
        }
        None => (current.endpoints.clone(), current.endpoint_count.unwrap_or(current.endpoints.len() as i64)),
    };
    let status = ServiceStatus {
        dns_name: rival.is_none().then(|| format!("{hostname}.{network}.{}", facts.zone)),
        vips,
        endpoints,
        endpoint_count: Some(count),
        conditions: condition::merge(&current.conditions, conditions, service.metadata.generation, now),
    };
    Plan { members, status }
}

pub fn selects(service: &Service, tunnel: &Tunnel) -> bool {
    service.spec.selector.as_ref().is_some_and(|selector| selector.matches(tunnel.labels()))
}

/// The least time from one status write to the next. Only the list of endpoints ever waits.
pub fn status_gap(current: &ServiceStatus, next: &ServiceStatus) -> Duration {
    let only_endpoints_differ =
        current.conditions == next.conditions && current.dns_name == next.dns_name && current.vips == next.vips;
    if only_endpoints_differ { GAP_PER_ENDPOINT * next.endpoints.len() as u32 } else { Duration::ZERO }
}

/// Whoever has the hostname keeps it. A free one goes to the oldest.
fn holder<'a>(contenders: &[&'a Service]) -> Option<&'a Service> {
    contenders
        .iter()
        .copied()
        .min_by_key(|service| (!service.holds_hostname(), service.creation_timestamp(), service.name_any()))
}

fn selector_problem(service: &Service) -> Option<String> {
    match &service.spec.selector {
        Some(selector) if !selector.is_empty() => selector.check().err().map(|error| error.to_string()),
        _ => Some("give matchLabels or matchExpressions".to_owned()),
    }
}

fn members(service: &Service, facts: &Facts) -> Vec<Member> {
    let (mut members, mut seen) = (Vec::<Member>::new(), HashMap::new());
    for tunnel in facts.tunnels.iter().filter(|tunnel| tunnel.relay().is_some() && selects(service, tunnel)) {
        let Some(member) = member_at(tunnel, facts) else { continue };
        let mut addresses = member.endpoint.addresses.clone();
        addresses.sort();
        let recency = (tunnel.status.as_ref().and_then(|status| status.state_generation), tunnel.creation_timestamp());
        // One member has a Tunnel at each relay that it is connected to. Any of them may be a dead relay's.
        match tunnel.labels().get(labels::AGENT_INSTANCE).map(|instance| seen.entry((instance, addresses))) {
            Some(Entry::Occupied(mut first)) => {
                let (place, newest): &mut (usize, _) = first.get_mut();
                if recency > *newest {
                    *newest = recency;
                    members[*place] = Member { endpoint: members[*place].endpoint.clone(), ..member };
                }
            }
            unseen => {
                unseen.map(|entry| entry.or_insert((members.len(), recency)));
                members.push(member);
            }
        }
    }
    members
}

fn member_at(tunnel: &Tunnel, facts: &Facts) -> Option<Member> {
    let (spec, status) = (&tunnel.spec, tunnel.status.as_ref()?);
    let addresses: Vec<_> = status.addresses.iter().filter(|text| base_address(text).is_some()).cloned().collect();
    let pod = spec.pod_ref.as_ref().map(facts.pod_state).unwrap_or_default();
    (!addresses.is_empty()).then(|| Member {
        endpoint: Endpoint { tunnel_ref: NameRef::to(&tunnel.name_any()), addresses },
        serving: status.ready != Some(false) && pod.ready,
        terminating: status.terminating == Some(true) || pod.terminating,
        // The API server would refuse the whole slice for a malformed one.
        zone: spec.zone.clone().filter(|zone| labels::parse_zone(zone).is_ok()),
        node: spec.node_name.clone().filter(|node| is_dns_name(node)),
    })
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    pub fn service(name: &str, created: &str, status: Value) -> Service {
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

    fn plan_with(service: &Service, contenders: &[&Service], tunnels: &[Tunnel], now: &str) -> Plan {
        let facts = Facts {
            network_exists: true,
            contenders: contenders.to_vec(),
            tunnels: tunnels.iter().collect(),
            zone: "z",
            slices_refused: false,
            vips: None,
            pod_state: &|_| MemberState::default(),
        };
        plan(service, &facts, now)
    }

    #[test]
    fn tunnels_of_one_member_are_one_endpoint_and_unusable_addresses_none() {
        let tunnels = [
            tunnel("a", "one", &["10.0.0.2/32", "fd00::/96"]),
            tunnel("b", "one", &["fd00::/96", "10.0.0.2/32"]),
            tunnel("c", "two", &["nonsense", "10.0.0.3"]),
            tunnel("d", "three", &["nonsense"]),
        ];
        let endpoints = plan_with(&service("s", "2020", Value::Null), &[], &tunnels, "t").status.endpoints;
        assert_eq!(endpoints.iter().map(|e| e.tunnel_ref.name.as_str()).collect::<Vec<_>>(), ["a", "c"]);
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
        let ready = |tunnels: [Tunnel; 2]| {
            plan_with(&service("s", "2020", Value::Null), &[], &tunnels, "t").status.endpoint_count
        };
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
        let Plan { members, status } = plan_with(&service, &[], &tunnels, "t1");
        assert_eq!((members.unwrap().len(), status.endpoints.len(), status.endpoint_count), (1200, 1000, Some(1200)));
        assert_eq!(status_gap(&ServiceStatus::default(), &status), Duration::ZERO);
        service.status = Some(status.clone());
        assert_eq!(plan_with(&service, &[], &tunnels, "t2").status, status);
        assert_eq!(status_gap(&status, &plan_with(&service, &[], &tunnels[1..], "t2").status), Duration::from_secs(2));
    }

    #[test]
    fn a_hostname_stays_with_its_holder_and_a_free_one_goes_to_the_oldest() {
        let (old, young) = (service("z-old", "2020", Value::Null), service("young", "2021", Value::Null));
        let holding = service("young", "2021", json!({"dnsName": "web.red.another.zone"}));
        let name = |service, contenders: [&Service; 2]| plan_with(service, &contenders, &[], "t").status.dns_name;
        assert_eq!(name(&old, [&old, &young]).as_deref(), Some("web.red.z"));
        assert_eq!(name(&young, [&old, &young]), None);
        assert_eq!(name(&old, [&old, &holding]), None);
    }
}
