//! Defines the backend EndpointSlices, which list the pods or nodes behind a `serviceRef`. The manager writes them and
//! the gateways read them. Relays do not watch them, so no member learns a cluster address.

use std::sync::Arc;

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::{Resource, ResourceExt};
use serde_json::json;
use vpc_runtime::tasks::Tasks;
use vpc_types::{
    key::seed_of,
    labels::{self, Labels},
};

use super::{Cluster, cache::Cache, discovery::MANAGED_BY, slices};

pub const MANAGER: &str = "backends.vpc.apoxy.dev";
const PORT: &str = "vpc.apoxy.dev/gateway-port";
const PROTOCOL: &str = "vpc.apoxy.dev/protocol";
const AFFINITY: &str = "vpc.apoxy.dev/session-affinity";

/// The port on which gateways accept a service's connections, and whether they use session affinity.
#[derive(Clone, Debug, PartialEq)]
pub struct GatewayPort {
    pub protocol: String,
    pub port: u16,
    pub has_affinity: bool,
}

pub async fn watch(cluster: &Cluster, namespace: &str, tasks: &mut Tasks) -> Arc<Cache<EndpointSlice>> {
    slices::watch_those_of(MANAGER, cluster, namespace).start(cluster, tasks).await
}

pub fn labels_for(service: &str, network: &str, front: &GatewayPort) -> Labels {
    let affinity = if front.has_affinity { "ClientIP" } else { "None" };
    let own =
        [(MANAGED_BY, MANAGER), (PORT, &front.port.to_string()), (PROTOCOL, &front.protocol), (AFFINITY, affinity)];
    slices::labels_for(service, network).into_iter().chain(labels::from_pairs(own)).collect()
}

pub fn front_of(slice: &EndpointSlice) -> Option<GatewayPort> {
    let label = |key| slice.labels().get(key);
    Some(GatewayPort {
        protocol: label(PROTOCOL)?.clone(),
        port: label(PORT)?.parse().ok()?,
        has_affinity: label(AFFINITY)? == "ClientIP",
    })
}

/// Hashes a slice to distinguish two with the same resourceVersion, which a restored etcd can reuse. The hash has 53
/// bits so that a JSON number holds it exactly.
pub fn digest_of(slice: &EndpointSlice) -> i64 {
    let identify = |endpoint: &Endpoint| json!([endpoint.addresses, endpoint.target_ref.as_ref().map(|it| &it.uid)]);
    let endpoints: Vec<_> = slice.endpoints.iter().map(identify).collect();
    (seed_of(json!([slice.metadata.uid, endpoints]).to_string().as_bytes()) >> 11) as i64
}

/// Returns the resourceVersion as a number. A watch delivers versions in order, so a watcher that has seen one version
/// has seen all earlier ones.
pub fn version_of(slice: &impl Resource) -> Option<i64> {
    slice.meta().resource_version.as_ref()?.parse().ok()
}
