//! Services and their slices, as members are told of them. Pure.

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort, EndpointSlice};

use crate::{
    api::service::{Port, Service},
    cluster::{
        objects::{Readable, Stored},
        slices,
    },
    wire::services as wire,
};

/// Kubernetes' default.
const AFFINITY_SECONDS: u32 = 3 * 3600;

/// A service that has been granted its hostname, and its network.
pub fn published(service: &Stored<Service>) -> Option<(&str, wire::Service)> {
    let service = service.readable().filter(|service| service.holds_hostname() && !service.is_terminating())?;
    let port = |port: &Port| wire::Port { name: port.name(), protocol: port.protocol.clone(), port: port.port };
    let described = wire::Service {
        hostname: service.hostname().to_owned(),
        vips: service.vips().filter(|_| !service.spec.ports.is_empty()).collect(),
        ports: service.spec.ports.iter().map(port).collect(),
        affinity_seconds: service.has_affinity().then_some(AFFINITY_SECONDS),
    };
    Some((service.network(), described))
}

pub fn describe(service: String, slice: &EndpointSlice) -> wire::Slice {
    let port = |port: &EndpointPort| {
        Some(wire::Port {
            name: port.name.clone()?,
            protocol: port.protocol.clone()?,
            port: port.port?.try_into().ok()?,
        })
    };
    let endpoint = |endpoint: &Endpoint| {
        let ((serving, terminating), hints) =
            (slices::standing_of(endpoint), endpoint.hints.clone().unwrap_or_default());
        Some(wire::Endpoint {
            address: slices::address_of(endpoint)?,
            serving,
            terminating,
            for_zones: hints.for_zones.into_iter().flatten().map(|zone| zone.name).collect(),
            for_nodes: hints.for_nodes.into_iter().flatten().map(|node| node.name).collect(),
        })
    };
    let ports = slice.ports.iter().flatten().filter_map(port).collect();
    wire::Slice { service, ports, endpoints: slice.endpoints.iter().filter_map(endpoint).collect() }
}
