//! Derives a service's members from Tunnels, and groups them for EndpointSlices. It does no I/O.

use std::collections::{BTreeMap, HashMap, hash_map::Entry};

use k8s_openapi::api::discovery::v1::{EndpointHints, EndpointPort, ForNode, ForZone};
use kube::{Resource, ResourceExt};
use vpc_api::{
    common::NameRef,
    service::{Endpoint, ResolvedPort, VPCService},
    tunnel::{PodRef, Tunnel},
};
use vpc_k8s::slices;
use vpc_protocol::control::MemberState;
use vpc_types::{address::base_address, closed_port::ClosedPort, labels, names::is_dns_name, transport::Family};

use super::slicing::{self, Group, Wanted};

pub type PodState<'a> = &'a (dyn Fn(&PodRef) -> MemberState + Sync);

pub struct ServiceMember {
    /// The name to show in messages.
    pub name: String,
    pub endpoint: Endpoint,
    pub serving: bool,
    pub terminating: bool,
    pub zone: Option<String>,
    pub node: Option<String>,
    /// The version of the backend slices that a gateway has acknowledged. Other members have none.
    pub backends_version: Option<i64>,
    pub backends_digest: Option<i64>,
    pub closed_ports: Vec<ClosedPort>,
}

impl ServiceMember {
    pub fn is_ready(&self) -> bool {
        self.serving && !self.terminating
    }

    pub fn address_in(&self, family: Family) -> Option<std::net::IpAddr> {
        self.endpoint.addresses.iter().filter_map(|text| base_address(text)).find(|address| family.has(*address))
    }
}

/// Merges the Tunnels into members, which are returned in the order of their first Tunnels.
pub fn members<'a>(tunnels: impl IntoIterator<Item = &'a Tunnel>, pod_state: PodState) -> Vec<ServiceMember> {
    let (mut members, mut seen) = (Vec::<ServiceMember>::new(), HashMap::new());
    // Another controller's finalizer may keep the Tunnel of a member that has left.
    let is_current = |tunnel: &&Tunnel| tunnel.relay().is_some() && tunnel.metadata.deletion_timestamp.is_none();
    for tunnel in tunnels.into_iter().filter(is_current) {
        let Some(member) = member_at(tunnel, pod_state) else { continue };
        let mut addresses = member.endpoint.addresses.clone();
        addresses.sort();
        let recency = (tunnel.status.as_ref().and_then(|status| status.state_generation), tunnel.creation_timestamp());
        // A member has a Tunnel at each of its relays. Any of them may be a dead relay's, so the newest state wins.
        match tunnel.labels().get(labels::AGENT_INSTANCE).map(|instance| seen.entry((instance, addresses))) {
            Some(Entry::Occupied(mut first)) => {
                let (place, newest): &mut (usize, _) = first.get_mut();
                if recency > *newest {
                    *newest = recency;
                    members[*place] = ServiceMember { endpoint: members[*place].endpoint.clone(), ..member };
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

fn member_at(tunnel: &Tunnel, pod_state: PodState) -> Option<ServiceMember> {
    let (spec, status) = (&tunnel.spec, tunnel.status.as_ref()?);
    let addresses: Vec<_> = status.addresses.iter().filter(|text| base_address(text).is_some()).cloned().collect();
    let pod = spec.pod_ref.as_ref().map(pod_state).unwrap_or_default();
    (!addresses.is_empty()).then(|| ServiceMember {
        name: tunnel.labels().get(labels::AGENT_NAME).cloned().unwrap_or_else(|| tunnel.name_any()),
        closed_ports: status.closed_ports.clone(),
        endpoint: Endpoint { tunnel_ref: Some(NameRef::to(&tunnel.name_any())), addresses, ..Endpoint::default() },
        serving: status.ready != Some(false) && pod.ready,
        terminating: status.terminating == Some(true) || pod.terminating,
        // The API server would refuse the whole slice if a zone or node name were malformed.
        zone: spec.zone.clone().filter(|zone| labels::parse_zone(zone).is_ok()),
        node: spec.node_name.clone().filter(|node| is_dns_name(node)),
        backends_version: status.backends_version,
        backends_digest: status.backends_digest,
    })
}

pub fn slices_for(service: &VPCService, ports: &[ResolvedPort], members: &[ServiceMember]) -> Wanted {
    Wanted {
        namespace: None,
        labels: slices::labels_for(&service.name_any(), service.network()),
        owner: service.controller_owner_ref(&()),
        groups: groups(service, ports, members),
    }
}

/// Returns one group of endpoints for each address family that has a member.
pub fn groups(service: &VPCService, ports: &[ResolvedPort], members: &[ServiceMember]) -> Vec<Group> {
    let port = |port: &ResolvedPort| EndpointPort {
        name: Some(port.name.clone()),
        port: Some(port.target_port.into()),
        protocol: Some(port.protocol.clone()),
        app_protocol: None,
    };
    let ports = Some(ports.iter().map(port).collect::<Vec<_>>()).filter(|ports| !ports.is_empty());
    let group = |family| {
        let entry = |member: &ServiceMember| {
            let address = member.address_in(family)?;
            let mut endpoint = slicing::endpoint(address, member.serving, member.terminating);
            endpoint.hints = service.spec.traffic_distribution.as_deref().and_then(|wish| hints(wish, member));
            (endpoint.zone, endpoint.node_name) = (member.zone.clone(), member.node.clone());
            Some((address, endpoint))
        };
        let endpoints: BTreeMap<_, _> = members.iter().filter_map(entry).collect();
        (!endpoints.is_empty()).then(|| Group { family, ports: ports.clone(), endpoints })
    };
    [Family::V6, Family::V4].into_iter().filter_map(group).collect()
}

/// Returns a member's topology hints. They always include its zone, which a client falls back to if its node has no
/// member.
fn hints(distribution: &str, member: &ServiceMember) -> Option<EndpointHints> {
    let node = member.node.clone().filter(|_| distribution == "PreferSameNode");
    let hints = EndpointHints {
        for_zones: member.zone.clone().map(|name| vec![ForZone { name }]),
        for_nodes: node.map(|name| vec![ForNode { name }]),
    };
    Some(hints).filter(|hints| *hints != EndpointHints::default())
}
