//! Converts services, slices and relays to the form in which members receive them. It does no I/O.

use std::sync::Arc;

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort, EndpointSlice};
use kube::ResourceExt;
use vpc_api::{
    relay::Relay,
    service::{ResolvedPort, VPCService},
};
use vpc_k8s::{
    objects::{Readable, Stored},
    slices,
};
use vpc_protocol::{control::RelayInfo, services as wire};
use vpc_types::{key::seed_of, labels::Labels};

/// The session affinity timeout, which is Kubernetes' default.
const AFFINITY_SECONDS: u32 = 3 * 3600;

/// This limit and the next keep the list of relays within one message.
const MAX_RELAYS: usize = 24;
const MAX_ADDRESSES: usize = 8;
/// At most this many of a relay's addresses are shared ones, which allows one for each family.
const MAX_SHARED: usize = 2;

/// Returns the relays that a member may use. If there are more than `MAX_RELAYS`, each member gets its own subset.
pub fn relays_for(member: u64, relays: &[Arc<Stored<Relay>>], network_labels: &Labels) -> Vec<RelayInfo> {
    let open = relays.iter().filter_map(|relay| relay.readable()).filter(|relay| relay.is_open_to(network_labels));
    let mut listed: Vec<_> = open.map(describe_relay).collect();
    listed.sort_by_cached_key(|relay| seed_of(format!("{member} {}", relay.name).as_bytes()));
    listed.truncate(MAX_RELAYS);
    listed
}

pub fn describe_relay(relay: &Relay) -> RelayInfo {
    let addresses = relay.spec.internal_addresses.iter().take(MAX_ADDRESSES / 2).chain(&relay.spec.addresses);
    let shared_addresses: Vec<_> = relay.spec.shared_addresses.iter().take(MAX_SHARED).cloned().collect();
    let addresses = addresses.take(MAX_ADDRESSES - shared_addresses.len()).cloned().collect();
    RelayInfo { name: relay.name_any(), addresses, shared_addresses }
}

/// Returns a service's network and description, if the service has been granted a hostname.
pub fn published(service: &Stored<VPCService>) -> Option<(&str, wire::Service)> {
    let service = service.readable().filter(|service| !service.is_terminating())?;
    // A service with virtual IPs stays published under its old hostname until the manager grants the new one.
    let hostname = service.granted_hostname().filter(|_| service.holds_hostname() || service.wants_vips())?;
    let port = |ResolvedPort { name, protocol, port, .. }| wire::Port { name, protocol, port };
    let described = wire::Service {
        hostname: hostname.to_owned(),
        vips: service.vips().filter(|_| service.wants_vips()).collect(),
        ports: service.ports().into_iter().map(port).collect(),
        published: service.is_published(),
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
            (slices::conditions_of(endpoint), endpoint.hints.clone().unwrap_or_default());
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn virtual_ips_stay_published_through_a_change_of_hostname_but_not_of_network() {
        let hostname = |network: &str, ports| {
            let spec = json!({"networkRef": {"name": network}, "hostname": "new", "ports": ports});
            let status = json!({"dnsName": "old.red.vpc.internal", "vips": ["198.19.0.9"]});
            let service = from_value(json!({"metadata": {"name": "web"}, "spec": spec, "status": status})).unwrap();
            published(&service).map(|(_, service)| service.hostname)
        };
        assert_eq!(hostname("red", json!([{"port": 80}])).as_deref(), Some("old"));
        assert_eq!([hostname("blue", json!([{"port": 80}])), hostname("red", json!([]))], [None, None]);
    }
}
