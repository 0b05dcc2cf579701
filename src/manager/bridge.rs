//! Watches the cluster's Services, pods and nodes for bridging, which connects Kubernetes Services and VPCServices.

pub mod objects;
pub mod resolve;

use std::{borrow::Cow, sync::Arc, time::Duration};

use k8s_openapi::{
    api::{
        core::v1::{Endpoints, Namespace, Service as KubeService},
        discovery::v1::EndpointSlice,
    },
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{Resource, ResourceExt};
use vpc_api::{
    bridge::{ServiceRef, check_opt_in, keep_opt_in},
    condition::Problem,
    service::VPCService,
};
use vpc_k8s::{
    Cluster, backends,
    cache::Cache,
    discovery::SERVICE_NAME,
    index::Key,
    objects::{ApiError, Kind, Readable, Stored},
    secrets::MANAGED,
    slices,
};
use vpc_runtime::{logging::LogOnce, retry::Backoff, tasks::Tasks};
use vpc_types::labels;

use self::{
    objects::{Node, Pod},
    resolve::Resolution,
};
use super::{
    Options,
    options::{BackendSource, Bridging},
};

pub const PUBLISHER: &str = "publisher.vpc.apoxy.dev";

pub struct Bridge {
    pub cluster: Cluster,
    /// The gateways' ServiceAccount, as `namespace/name`.
    pub gateway_account: String,
    pub services: Arc<Cache<KubeService>>,
    pub slices: Arc<Cache<EndpointSlice>>,
    /// With `--backend-source=endpoints`, backends are read from these objects instead of from EndpointSlices.
    pub endpoints: Option<Arc<Cache<Endpoints>>>,
    pub pods: Arc<Cache<Pod>>,
    pub nodes: Arc<Cache<Node>>,
    pub namespaces: Arc<Cache<Namespace>>,
    pub backends: Arc<Cache<EndpointSlice>>,
}

pub fn switched_off() -> Problem {
    ("BridgingOff", "bridging is switched off: set the chart's bridge.enabled".to_owned())
}

impl Bridge {
    pub async fn start(cluster: &Cluster, options: &Options, tasks: &mut Tasks) -> Option<Arc<Self>> {
        if options.bridge == Bridging::Off || options.bridge == Bridging::Auto && !has_rights(cluster).await {
            return None;
        }
        let mut endpoints = None;
        if options.backend_source == BackendSource::Endpoints {
            endpoints = Some(cluster.across().watch().trimmed(slim).start(cluster, tasks).await);
        }
        // The watch has no label selector, because it would then lose one of our slices if its labels were edited.
        let slices = cluster.across().watch().indexed(slice_keys).trimmed(|slice: &mut EndpointSlice| {
            if !slice.labels().contains_key(SERVICE_NAME) {
                slice.endpoints = Vec::new();
            }
        });
        Some(Arc::new(Self {
            cluster: cluster.clone(),
            gateway_account: format!("{}/{}", options.namespace, options.gateway_account),
            namespaces: cluster.all().watch().trimmed(slim).start(cluster, tasks).await,
            services: cluster.across().watch().indexed(service_keys).trimmed(slim).start(cluster, tasks).await,
            slices: slices.start(cluster, tasks).await,
            endpoints,
            pods: cluster.across().watch().indexed(pod_keys).trimmed(Pod::trim).start(cluster, tasks).await,
            nodes: cluster.all().watch().trimmed(slim).start(cluster, tasks).await,
            backends: backends::watch(cluster, &options.namespace, tasks).await,
        }))
    }

    /// Returns the referenced Service, if it exists and has opted in to `network`.
    pub fn referent(&self, wanted: &ServiceRef, network: &str) -> Result<KubeService, Problem> {
        let what = format!("Service {}", wanted.key());
        let found = self.services.get(&wanted.key()).and_then(|service| service.readable().cloned());
        let service = found.ok_or_else(|| resolve::not_found(format!("{what} does not exist")))?;
        check_opt_in(&what, &service.metadata, network).map_err(|why| ("NotAllowed", why))?;
        Ok(service)
    }

    /// Calls `read` with the Service's EndpointSlices. Returns `None` if backends are read from Endpoints and the
    /// Service has no such object.
    pub fn with_slices<T>(&self, key: &str, read: impl FnOnce(&[&EndpointSlice]) -> T) -> Option<T> {
        let stored = self.slices.by(&Key::KubeService(key.to_owned()));
        let slices: Vec<Cow<EndpointSlice>> = match &self.endpoints {
            Some(endpoints) => {
                resolve::as_slices(endpoints.get(key)?.readable()?).into_iter().map(Cow::Owned).collect()
            }
            None => stored.iter().filter_map(|slice| slice.readable()).map(Cow::Borrowed).collect(),
        };
        Some(read(&slices.iter().map(AsRef::as_ref).collect::<Vec<_>>()))
    }

    pub fn resolve(&self, service: &VPCService, wanted: &ServiceRef) -> Result<Resolution, Problem> {
        let referent = self.referent(wanted, service.network())?;
        let protocol = service.spec.ports.first().map(|port| port.protocol.as_str());
        let port = resolve::find_port(&referent, wanted, protocol)?;
        if wanted.targets_nodes() {
            let nodes = self.nodes.all();
            return resolve::nodes(&referent, port, wanted, nodes.iter().filter_map(|node| node.readable()));
        }
        let pod = |key: &str| self.pods.get(key)?.readable().cloned();
        let readiness = |node: &str| Some(self.nodes.get(node)?.readable()?.readiness());
        self.with_slices(&wanted.key(), |slices| resolve::pods(&referent, port, wanted, slices, pod, readiness))
            .ok_or_else(|| resolve::not_found(format!("Endpoints {} do not exist", wanted.key())))
    }
}

async fn has_rights(cluster: &Cluster) -> bool {
    let (mut backoff, mut log_once) =
        (Backoff::new(Duration::from_millis(200), Duration::from_secs(4)), LogOnce::default());
    loop {
        // Only bridging needs the right to list namespaces, so that right shows whether bridging was installed.
        match cluster.all::<Namespace>().try_listing().await {
            Ok(()) => return true,
            Err(ApiError::Refused(why)) => {
                tracing::info!("bridging is off ({why})");
                return false;
            }
            Err(error) => log_once.raise(&error.to_string()),
        }
        backoff.wait().await;
    }
}

/// Returns the name of the VPCService that a Kubernetes Service was created for.
pub fn publisher_of(service: &Stored<KubeService>) -> Option<String> {
    slices::service_of(service).filter(|_| has_managed_label(service))
}

/// Returns whether `found` was created for `service`. A Service that names no VPCService may have lost some metadata
/// while no manager ran, so its managed-by label or its owner reference is then enough.
pub fn was_made_for(found: &Stored<KubeService>, service: &VPCService) -> bool {
    let is_owner =
        |owner: &OwnerReference| owner.controller == Some(true) && Some(&owner.uid) == service.meta().uid.as_ref();
    match publisher_of(found) {
        Some(publisher) => publisher == service.name_any(),
        None => has_managed_label(found) || found.owner_references().iter().any(is_owner),
    }
}

fn has_managed_label(service: &Stored<KubeService>) -> bool {
    labels::contains(service.labels(), &labels::from_pairs([MANAGED]))
}

pub fn is_published_slice(slice: &Stored<EndpointSlice>) -> bool {
    slices::manager_of(slice) == PUBLISHER
}

pub fn kube_service_of(slice: &Stored<EndpointSlice>) -> Option<String> {
    Some(format!("{}/{}", slice.namespace()?, slice.labels().get(SERVICE_NAME)?))
}

fn service_keys(service: &Stored<KubeService>) -> Vec<Key> {
    publisher_of(service).map(Key::Service).into_iter().collect()
}

fn slice_keys(slice: &Stored<EndpointSlice>) -> Vec<Key> {
    let publisher = slices::service_of(slice).filter(|_| is_published_slice(slice));
    kube_service_of(slice).map(Key::KubeService).into_iter().chain(publisher.map(Key::Service)).collect()
}

fn pod_keys(pod: &Stored<Pod>) -> Vec<Key> {
    pod.readable().filter(|pod| pod.waits_for_our_gate()).map(|_| Key::Gated).into_iter().collect()
}

fn slim<K: Kind>(object: &mut K) {
    keep_opt_in(object.meta_mut());
}
