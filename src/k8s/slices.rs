//! Defines the membership EndpointSlices, which list a service's members. The manager writes them and relays read them.

use std::net::IpAddr;

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::ResourceExt;
use vpc_types::{
    labels::{self, Labels},
    names::shorten,
};

use super::{
    Cluster,
    cache::Watch,
    discovery::MANAGED_BY,
    index::Key,
    objects::{Kind, Stored},
};

pub const MAX_ENDPOINTS: usize = 100;
pub const HEADLESS: &str = "service.kubernetes.io/headless";

pub const MANAGER: &str = "vpc-manager.vpc.apoxy.dev";

pub fn watch(cluster: &Cluster, namespace: &str) -> Watch<EndpointSlice> {
    watch_those_of(MANAGER, cluster, namespace)
}

/// Watches every slice in the namespace, but indexes only the membership slices.
pub fn watch_namespace(cluster: &Cluster, namespace: &str) -> Watch<EndpointSlice> {
    let of_members = |slice: &Stored<_>| if manager_of(slice) == MANAGER { keys(slice) } else { Vec::new() };
    cluster.within(namespace).watch().indexed(of_members)
}

pub(super) fn watch_those_of(manager: &str, cluster: &Cluster, namespace: &str) -> Watch<EndpointSlice> {
    cluster.within(namespace).watch().labelled(MANAGED_BY, manager).indexed(keys)
}

fn keys(slice: &Stored<EndpointSlice>) -> Vec<Key> {
    let network = network_of(slice).map(|network| Key::Network(network.to_owned()));
    service_of(slice).map(Key::Service).into_iter().chain(network).collect()
}

pub fn manager_of(slice: &Stored<EndpointSlice>) -> &str {
    slice.labels().get(MANAGED_BY).map_or("", String::as_str)
}

pub fn network_of(slice: &Stored<EndpointSlice>) -> Option<&str> {
    slice.labels().get(labels::NETWORK).map(String::as_str)
}

/// Returns a slice's labels. kube-proxy and cluster DNS ignore the slice, because it is marked headless and has no
/// `kubernetes.io/service-name`.
pub fn labels_for(service: &str, network: &str) -> Labels {
    labels::from_pairs([
        (MANAGED_BY, MANAGER),
        (HEADLESS, ""),
        (labels::SERVICE, &shorten(service)),
        (labels::NETWORK, network),
    ])
}

/// Returns the owning VPCService's name. It prefers the owner reference, since a label cannot hold a long name.
pub fn service_of<K: Kind>(object: &Stored<K>) -> Option<String> {
    let owner = object.owner_references().iter().find(|owner| owner.kind == "VPCService");
    owner.map(|owner| &owner.name).or_else(|| object.labels().get(labels::SERVICE)).cloned()
}

pub fn addresses_of(slice: &EndpointSlice) -> impl Iterator<Item = IpAddr> {
    slice.endpoints.iter().filter_map(address_of)
}

/// Returns whether the endpoint is serving, and whether it is terminating.
pub fn conditions_of(endpoint: &Endpoint) -> (bool, bool) {
    let conditions = endpoint.conditions.clone().unwrap_or_default();
    (conditions.serving.or(conditions.ready).unwrap_or(true), conditions.terminating.unwrap_or(false))
}

pub fn address_of(endpoint: &Endpoint) -> Option<IpAddr> {
    endpoint.addresses.first()?.parse().ok()
}
