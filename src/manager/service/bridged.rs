//! Resolves a VPCService's `serviceRef` to backends and gateways.
//!
//! The gateways are the service's members, and all listen on one port that the manager chooses for the service. Clients
//! balance over gateways as over any members, so a connection stays with the gateway that holds its state.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc};

use k8s_openapi::api::{
    core::v1::ObjectReference,
    discovery::v1::{EndpointPort, EndpointSlice},
};
use kube::{Resource, ResourceExt};
use vpc_api::{
    bridge::ServiceRef,
    service::{Endpoint, Port, VPCService},
};
use vpc_k8s::{
    backends::{self, GatewayPort},
    index::Key,
    objects::{Readable, Stored},
    slices,
};
use vpc_protocol::control::MemberState;
use vpc_types::{credential::SERVICE_ACCOUNT, key::seed_of, transport::Family};

use super::{
    members::{self, ServiceMember},
    plan::Bridged,
    slicing::{self, Group, Wanted},
};
use crate::{
    bridge::{
        self, Bridge,
        resolve::{Backend, Resolution},
    },
    caches::Caches,
};

const GATEWAY_PORTS: RangeInclusive<u16> = 1024..=u16::MAX;

/// Returns the gateway port in the service's status, unless an older service of the network has the same port.
pub fn kept_port(service: &VPCService, others: &[Arc<Stored<VPCService>>]) -> Option<u16> {
    let rank = |service: &VPCService| (service.creation_timestamp(), service.name_any());
    let port = gateway_port(service)?;
    let mut others = others.iter().filter_map(|other| other.readable());
    (!others.any(|other| gateway_port(other) == Some(port) && rank(other) < rank(service))).then_some(port)
}

/// Returns an unused gateway port. The search starts at a hash of the service's name, so that a restored service gets
/// the same port and a freed port is rarely reused at once.
pub fn free_port(service: &VPCService, others: &[Arc<Stored<VPCService>>]) -> Option<u16> {
    let taken: std::collections::HashSet<_> =
        others.iter().filter_map(|other| gateway_port(other.readable()?)).collect();
    let start = seed_of(service.name_any().as_bytes()) as usize % GATEWAY_PORTS.len();
    GATEWAY_PORTS.cycle().skip(start).take(GATEWAY_PORTS.len()).find(|port| !taken.contains(port))
}

fn gateway_port(service: &VPCService) -> Option<u16> {
    Some(service.status.as_ref()?.ports.first()?.target_port)
}

/// Resolves the `serviceRef`. Returns the result for the status, and the desired backend EndpointSlices.
pub fn follow(
    bridge: Option<&Bridge>,
    service: &VPCService,
    wanted: &ServiceRef,
    gateway_port: Option<u16>,
) -> (Bridged, Wanted) {
    let full =
        || ("BackendUnusable", "the network has more services with a serviceRef than a gateway has ports".to_owned());
    let resolved = bridge.ok_or_else(bridge::switched_off).and_then(|bridge| bridge.resolve(service, wanted));
    match resolved.and_then(|resolution| Ok((resolution, gateway_port.ok_or_else(full)?))) {
        Ok((resolution, gateway_port)) => {
            let own =
                || Port { name: None, port: resolution.port, target_port: None, protocol: resolution.protocol.clone() };
            let port =
                Port { target_port: Some(gateway_port), ..service.spec.ports.first().cloned().unwrap_or_else(own) };
            let bridged = Bridged {
                problem: None,
                ports: vec![port.resolved()],
                backends: resolution.backends.iter().map(listed).collect(),
                may_become_ready: resolution.may_become_ready,
            };
            (bridged, backend_slices(service, &resolution, gateway_port))
        }
        // The service keeps its port, so that clients are refused instead of timing out.
        Err(problem) => {
            (Bridged { problem: Some(problem), ports: service.ports(), ..Bridged::default() }, Wanted::default())
        }
    }
}

fn listed(backend: &Backend) -> Endpoint {
    Endpoint {
        tunnel_ref: None,
        addresses: vec![backend.at.ip().to_string()],
        target_ref: Some(backend.target.clone()),
        port: Some(backend.at.port()),
        instance_id: backend.instance_id.clone(),
    }
}

/// Returns the desired backend slices. There is always at least one, because it makes the gateways join the network.
fn backend_slices(service: &VPCService, resolution: &Resolution, gateway_port: u16) -> Wanted {
    let mut by_port = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (backends, terminating) in [(&resolution.draining, true), (&resolution.backends, false)] {
        for Backend { target, at, uid, .. } in backends {
            let mut endpoint = slicing::endpoint(at.ip(), true, terminating);
            endpoint.target_ref = Some(ObjectReference {
                kind: Some(target.kind.clone()),
                namespace: target.namespace.clone(),
                name: Some(target.name.clone()),
                uid: uid.clone(),
                ..ObjectReference::default()
            });
            by_port.entry((Family::of(at.ip()), at.port())).or_default().insert(at.ip(), endpoint);
        }
    }
    let protocol = &resolution.protocol;
    let group = |((family, port), endpoints): ((Family, u16), _)| {
        let port = EndpointPort {
            name: Some(String::new()),
            port: Some(port.into()),
            protocol: Some(protocol.clone()),
            app_protocol: None,
        };
        Group { family, ports: Some(vec![port]), endpoints }
    };
    let mut groups: Vec<_> = by_port.into_iter().map(group).collect();
    if groups.is_empty() {
        groups.push(Group { family: Family::V4, ports: None, endpoints: BTreeMap::new() });
    }
    let front = GatewayPort { protocol: protocol.clone(), port: gateway_port, has_affinity: service.has_affinity() };
    let labels = backends::labels_for(&service.name_any(), service.network(), &front);
    Wanted { namespace: None, labels, owner: service.controller_owner_ref(&()), groups }
}

/// Returns the network's gateways. They are identified by the ServiceAccount that they joined with.
pub fn gateways(caches: &Caches, bridge: &Bridge, network: &str) -> Vec<ServiceMember> {
    let stored = caches.tunnels.by(&Key::Gateways(network.to_owned()));
    let tunnels = stored.iter().filter_map(|tunnel| tunnel.readable()).filter(|tunnel| {
        tunnel
            .spec
            .identity
            .as_ref()
            .is_some_and(|who| who.kind == SERVICE_ACCOUNT && who.issuer == bridge.gateway_account)
    });
    let mut gateways = members::members(tunnels, &|_| MemberState::default());
    let slices = bridge.backends.by(&Key::Network(network.to_owned()));
    for gateway in &mut gateways {
        // A version that no slice has now is ignored. It may predate an etcd restore, and so exceed all new versions.
        let is_acknowledged = |slice: &EndpointSlice| {
            backends::version_of(slice) == gateway.backends_version
                && gateway.backends_digest.is_none_or(|digest| digest == backends::digest_of(slice))
        };
        if !slices.iter().filter_map(|slice| slice.readable()).any(is_acknowledged) {
            gateway.backends_version = None;
        }
    }
    gateways
}

/// Removes the gateways that have not acknowledged the service yet, because they would refuse its clients. Gateways
/// that are already `listed` stay. Returns whether any were removed.
pub fn keep_informed(
    gateways: &mut Vec<ServiceMember>,
    backends: &[Arc<Stored<EndpointSlice>>],
    listed: &[Arc<Stored<EndpointSlice>>],
) -> bool {
    let first = backends.iter().filter_map(|slice| backends::version_of(slice.as_ref())).min();
    let listed: Vec<_> = listed.iter().filter_map(|slice| slice.readable()).flat_map(slices::addresses_of).collect();
    let before = gateways.len();
    gateways.retain(|gateway| {
        first.is_some() && gateway.backends_version >= first
            || [Family::V6, Family::V4]
                .into_iter()
                .filter_map(|family| gateway.address_in(family))
                .any(|at| listed.contains(&at))
    });
    gateways.len() < before
}
