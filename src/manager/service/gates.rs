//! Opens the pod readiness gate `vpc.apoxy.dev/registered` once the gateways have the pod as a backend.
//!
//! Only an existing VPCService holds a pod back, so deleting one cannot leave the pod stuck. An open gate never closes
//! again, because losing the gateways must not take the pod away from clients inside the cluster.

pub mod unbridged;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::sync::Notify;
use vpc_api::{bridge::READINESS_GATE, condition, service::VPCService};
use vpc_k8s::{
    backends, cache_task,
    index::Key,
    objects::{Readable, Result, key_of},
};
use vpc_types::labels;

use super::bridged;
use crate::{
    bridge::{Bridge, objects::Pod, resolve},
    caches::Caches,
};

const PAUSE: Duration = Duration::from_millis(50);
const PARALLEL_WRITES: usize = 16;

pub async fn keep(caches: Caches, bridge: Arc<Bridge>) -> anyhow::Result<()> {
    let changed = Arc::new(Notify::new());
    let _subscriptions = [
        bridge.pods.notify(&changed),
        bridge.services.notify(&changed),
        bridge.slices.notify(&changed),
        bridge.backends.notify(&changed),
        caches.services.notify(&changed),
        caches.tunnels.notify(&changed),
    ];
    let _endpoints = bridge.endpoints.as_ref().map(|endpoints| endpoints.notify(&changed));
    cache_task::on_each_change(&changed, PAUSE, || settle_all(&caches, &bridge)).await
}

async fn settle_all(caches: &Caches, bridge: &Bridge) -> Result<()> {
    let pods: Vec<_> = bridge.pods.by(&Key::Gated).iter().filter_map(|pod| pod.readable().cloned()).collect();
    let outcomes = stream::iter(pods).map(|pod| settle(caches, bridge, pod)).buffer_unordered(PARALLEL_WRITES);
    outcomes.collect::<Vec<_>>().await.into_iter().collect()
}

async fn settle(caches: &Caches, bridge: &Bridge, pod: Pod) -> Result<()> {
    let stored = caches.services.by(&Key::Namespace(pod.namespace().unwrap_or_default()));
    let services: Vec<_> =
        stored.iter().filter_map(|service| service.readable()).filter(|s| leads_to(bridge, s, &pod)).collect();
    let (status, reason, message) = match services.iter().find_map(|service| obstacle(caches, bridge, service, &pod)) {
        Some(why) => ("False", "NotRegistered", why),
        None if services.is_empty() => ("True", "NotReferenced", "no VPCService leads to this pod".to_owned()),
        None => ("True", "Registered", "the gateways have this pod as a backend".to_owned()),
    };
    if status == "True" || pod.gate_message() != Some(&message) {
        bridge.pods.set_condition(&pod.metadata, gate_condition(status, reason, &message)).await?;
    }
    Ok(())
}

fn gate_condition(status: &str, reason: &str, message: &str) -> Value {
    let time = condition::timestamp();
    json!({"type": READINESS_GATE, "status": status, "reason": reason, "message": message, "lastTransitionTime": time})
}

/// Returns whether the pod is, or will be, a backend of the service. A new pod is in no slice yet, so the Service's
/// selector decides.
fn leads_to(bridge: &Bridge, service: &VPCService, pod: &Pod) -> bool {
    let Some(wanted) = service.spec.service_ref.as_ref().filter(|wanted| !wanted.targets_nodes()) else { return false };
    let Ok(referent) = bridge.referent(wanted, service.network()) else { return false };
    let protocol = service.spec.ports.first().map(|port| port.protocol.as_str());
    let Ok(port) = resolve::find_port(&referent, wanted, protocol) else { return false };
    let key = Some(key_of(&pod.metadata));
    let lists_it = |slice: &&&EndpointSlice| {
        slice.endpoints.iter().any(|one| resolve::pod_named_by(one, &wanted.namespace) == key)
    };
    let has_port = bridge.with_slices(&wanted.key(), |slices| {
        slices.iter().filter(lists_it).map(|slice| resolve::target_ports(slice, port).next().is_some()).max()
    });
    let selector =
        referent.spec.as_ref().and_then(|spec| spec.selector.as_ref()).filter(|selector| !selector.is_empty());
    has_port.flatten().unwrap_or_else(|| selector.is_some_and(|selector| labels::contains(pod.labels(), selector)))
}

fn obstacle(caches: &Caches, bridge: &Bridge, service: &VPCService, pod: &Pod) -> Option<String> {
    let (name, network) = (service.name_any(), service.network());
    let is_it = |target: &k8s_openapi::api::core::v1::ObjectReference| target.uid == pod.metadata.uid;
    let slices = bridge.backends.by(&Key::Service(name.clone()));
    let mut slices = slices.iter().filter_map(|slice| slice.readable());
    let listing = slices.find(|slice| slice.endpoints.iter().any(|one| one.target_ref.as_ref().is_some_and(is_it)));
    let mut gateways = bridged::gateways(caches, bridge, network);
    gateways.retain(|gateway| gateway.is_ready());
    Some(match listing.and_then(backends::version_of) {
        None if pod.waits_for_another_gate() => {
            format!("VPCService {name} takes this pod once its other readiness gates have opened")
        }
        None if !pod.containers_are_ready() => {
            format!("VPCService {name} takes this pod once its containers are ready")
        }
        None => format!("VPCService {name} does not have this pod as a backend yet: see its conditions"),
        Some(_) if gateways.is_empty() => format!("no gateway is in VPCNetwork {network}, for VPCService {name}"),
        version if gateways.iter().all(|gateway| gateway.backends_version >= version) => return None,
        Some(_) => format!("a gateway has yet to acknowledge this pod, for VPCService {name}"),
    })
}
