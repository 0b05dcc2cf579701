//! Builds the Endpoints and EndpointSlices of the Service through which relays are discovered. The manager creates them
//! and the relays fill them in. This module does no I/O.

use std::net::IpAddr;

use k8s_openapi::{
    api::{
        core::v1::{EndpointAddress, EndpointPort, EndpointSubset, Endpoints, Service, ServicePort},
        discovery::v1::{self, Endpoint, EndpointConditions, EndpointSlice},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::ResourceExt;
use vpc_types::transport::Family;

/// This label selects the service proxy that handles a Service and its slices.
pub const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
pub const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
/// This `managed-by` value differs from that of membership slices, so their watches never see discovery slices.
const RELAYS: &str = "vpc-relay.vpc.apoxy.dev";
const SKIP_MIRROR: &str = "endpointslice.kubernetes.io/skip-mirror";
/// These controllers leave their slices behind when a Service loses its selector, and kube-proxy keeps using them.
pub const KUBERNETES_CONTROLLERS: [&str; 2] =
    ["endpointslice-controller.k8s.io", "endpointslicemirroring-controller.k8s.io"];

pub fn slice_name(service: &str, family: Family) -> String {
    format!("{service}-{}", family.name()).to_lowercase()
}

/// Returns whether the Service has a selector, in which case Kubernetes' own controllers manage its endpoints.
pub fn has_selector(service: &Service) -> bool {
    service.spec.as_ref().and_then(|spec| spec.selector.as_ref()).is_some_and(|selector| !selector.is_empty())
}

/// Returns the first port's target port, which relays must listen on, and all ports that have that target.
pub fn ports_of(service: &Service) -> Option<(u16, Vec<EndpointPort>)> {
    let target = |port: &ServicePort| match port.target_port {
        Some(IntOrString::Int(number)) => Some(number),
        Some(IntOrString::String(_)) => None,
        None => Some(port.port),
    };
    let ports = service.spec.as_ref()?.ports.as_ref()?;
    let number = target(ports.first()?)?;
    let ports = ports.iter().filter(|port| target(port) == Some(number)).cloned();
    let ports = ports.map(|ServicePort { name, protocol, app_protocol, .. }| EndpointPort {
        name,
        protocol,
        app_protocol,
        port: number,
    });
    Some((number.try_into().ok()?, ports.collect()))
}

pub fn addresses_in(endpoints: &Endpoints) -> Vec<IpAddr> {
    let addresses = endpoints.subsets.iter().flatten().flat_map(|subset| subset.addresses.iter().flatten());
    addresses.filter_map(|address| address.ip.parse().ok()).collect()
}

/// Adds the label that stops Kubernetes from mirroring the Endpoints into slices of its own.
pub fn unmirrored(mut endpoints: Endpoints) -> Endpoints {
    endpoints.labels_mut().insert(SKIP_MIRROR.to_owned(), "true".to_owned());
    endpoints
}

/// Puts the addresses in one subset. With no addresses there is no subset, since the API rejects an empty one.
pub fn filled(endpoints: Endpoints, addresses: &[IpAddr], ports: Vec<EndpointPort>) -> Endpoints {
    let mut texts: Vec<_> = addresses.iter().map(IpAddr::to_string).collect();
    texts.sort();
    texts.dedup();
    let listed = texts.into_iter().map(|ip| EndpointAddress { ip, ..EndpointAddress::default() }).collect();
    let subset = EndpointSubset { addresses: Some(listed), not_ready_addresses: None, ports: Some(ports) };
    Endpoints { subsets: (!addresses.is_empty()).then(|| vec![subset]), ..unmirrored(endpoints) }
}

/// Returns `slice` updated to mirror the addresses of one family in `endpoints`.
pub fn mirrored(mut slice: EndpointSlice, endpoints: &Endpoints, family: Family) -> EndpointSlice {
    let subset = endpoints.subsets.iter().flatten().next().cloned().unwrap_or_default();
    let with =
        |addresses: Option<Vec<EndpointAddress>>, ready| addresses.into_iter().flatten().map(move |a| (a, ready));
    slice.endpoints = with(subset.addresses, true)
        .chain(with(subset.not_ready_addresses, false))
        .filter(|(address, _)| address.ip.parse().is_ok_and(|ip| Family::of(ip) == family))
        .map(|(EndpointAddress { ip, node_name, target_ref, .. }, ready)| Endpoint {
            addresses: vec![ip],
            conditions: Some(EndpointConditions { ready: Some(ready), ..EndpointConditions::default() }),
            node_name,
            target_ref,
            ..Endpoint::default()
        })
        .collect();
    let port = |EndpointPort { name, port, protocol, app_protocol }| v1::EndpointPort {
        // The API server stores a missing port name as an empty string.
        name: Some(name.unwrap_or_default()),
        port: Some(port),
        protocol,
        app_protocol,
    };
    slice.ports = subset.ports.map(|ports| ports.into_iter().map(port).collect());
    slice.address_type = family.name().to_owned();
    slice.labels_mut().insert(SERVICE_NAME.to_owned(), endpoints.name_any());
    slice.labels_mut().insert(MANAGED_BY.to_owned(), RELAYS.to_owned());
    slice
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn each_family_gets_its_own_addresses_with_their_readiness_and_the_ports() {
        let endpoints: Endpoints = from_value(json!({"metadata": {"name": "s"}, "subsets": [{
            "addresses": [{"ip": "10.0.0.1", "nodeName": "n"}, {"ip": "fd00::1"}],
            "notReadyAddresses": [{"ip": "fd00::2", "targetRef": {"name": "p"}}],
            "ports": [{"port": 6081, "protocol": "TCP"}],
        }]}))
        .unwrap();
        let [four, six] = Family::BOTH.map(|family| json!(mirrored(EndpointSlice::default(), &endpoints, family)));
        assert_eq!(
            four["endpoints"],
            json!([{"addresses": ["10.0.0.1"], "conditions": {"ready": true}, "nodeName": "n"}])
        );
        assert_eq!(six["endpoints"][0]["addresses"], json!(["fd00::1"]));
        assert_eq!(
            six["endpoints"][1],
            json!({"addresses": ["fd00::2"], "conditions": {"ready": false}, "targetRef": {"name": "p"}})
        );
        assert_eq!(six["addressType"], "IPv6");
        assert_eq!(six["ports"], json!([{"name": "", "port": 6081, "protocol": "TCP"}]));
    }
}
