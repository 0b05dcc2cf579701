//! The VPCService controller, which maintains a service's hostname, endpoints and EndpointSlices.

mod bridged;
pub mod gates;
mod listening;
mod members;
mod plan;
mod publish;
mod slicing;
mod triggers;
mod vips;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::join_all;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use vpc_api::{
    condition::{self, Conditioned, PUBLISHED},
    service::{VPCService, VPCServiceStatus},
};
use vpc_k8s::{
    cache::{Cache, Subscription},
    controller::{Next, Queue, Reconciler},
    index::Key,
    objects::{self, ApiError, Only, Readable, Stored},
    random_suffix,
};
use vpc_types::names::shorten;

use self::{
    members::ServiceMember,
    plan::{Bridged, Facts},
    slicing::{Wanted, Write},
};
use super::{Context, caches::hostname_key, credential};

/// The interval at which an unsettled service is reconciled again: one whose pods may yet become ready, or whose
/// published Service was refused. No watch reports, for example, that a quota has been raised.
const RECHECK: Duration = Duration::from_secs(5);
const HOSTNAME_LOCKS: usize = 64;

pub struct ServiceReconciler {
    context: Arc<Context>,
    status_written: Mutex<HashMap<String, Instant>>,
    /// A lock is held from choosing a hostname's holder until the cache shows the choice, so only one is chosen.
    hostname_locks: [tokio::sync::Mutex<()>; HOSTNAME_LOCKS],
    hasher: RandomState,
    /// This lock does the same for the choice of a port on the gateways.
    port_lock: tokio::sync::Mutex<()>,
    /// The services that some gateway has yet to acknowledge.
    await_gateways: Mutex<HashSet<String>>,
}

impl Reconciler for ServiceReconciler {
    type Primary = VPCService;
    const NAME: &str = "vpcservice";

    fn subscribe(self: &Arc<Self>, queue: &Queue<VPCService>) -> Vec<Subscription> {
        let of_cluster = self.context.caches.bridge.iter().flat_map(|bridge| self.follow_cluster(bridge, queue));
        self.follow_members(queue).into_iter().chain(of_cluster).collect()
    }

    async fn reconcile(&self, name: &str) -> anyhow::Result<Next> {
        let Context { caches, options, events, .. } = &*self.context;
        let Some(stored) = caches.services.get(name) else {
            self.forget(name).await?;
            return Ok(Next::AwaitChange);
        };
        let Some(service) = events.readable(&stored).await else { return Ok(Next::AwaitChange) };
        if service.is_terminating() {
            // Foreground deletion waits for the slices to be deleted, so they must not be re-created.
            return Ok(Next::AwaitChange);
        }

        let (vips, refusal) = credential::or_else(self.ensure_vips(service).await, || None)?;
        let hostname = hostname_key(service);
        let lock = &self.hostname_locks[self.hasher.hash_one(&hostname) as usize % HOSTNAME_LOCKS];
        let _choosing = if service.holds_hostname() { None } else { Some(lock.lock().await) };
        let (gateway_port, _choosing_port) = self.gateway_port(service).await;
        let followed = service
            .spec
            .service_ref
            .as_ref()
            .map(|wanted| bridged::follow(caches.bridge.as_deref(), service, wanted, gateway_port));
        let (bridged, backends) = followed.unzip();
        let ports = bridged.as_ref().map_or_else(|| service.ports(), |bridged| bridged.ports.clone());

        // Slices are written before the status, because traffic follows them and Ready must not be set early.
        let has_network = caches.networks.get(service.network()).is_some();
        let mut written = self.write_backends(name, backends.filter(|_| has_network).unwrap_or_default()).await;
        let members = has_network.then(|| self.members(service, bridged.as_ref()));
        if let Some(members) = members.as_ref().filter(|_| written.is_ok()) {
            let existing = caches.slices.by(&Key::Service(name.to_owned()));
            written =
                write_slices(&caches.slices, name, members::slices_for(service, &ports, members), &existing).await;
        }
        if let Err(ApiError::Stale | ApiError::Unreachable(_)) = written {
            return Ok(written.map(|()| Next::AwaitChange)?);
        }
        let published = publish::ensure(caches, service, &ports, members.as_deref()).await;
        let before = || condition::find(service.conditions(), PUBLISHED).cloned();
        let contenders = caches.services.by(&hostname);
        let facts = Facts {
            members: members.as_deref(),
            bridged: bridged.as_ref(),
            contenders: contenders.iter().filter_map(|service| service.readable()).collect(),
            zone: &options.dns_zone,
            slices_refused: written.is_err(),
            vips,
            published: published.as_ref().map_or_else(|_| before(), Clone::clone),
            bypassed: service.spec.publish.as_ref().and_then(|_| caches.cilium.as_ref()?.for_published()),
        };
        let next = self.write_status(&stored, service, &plan::status(service, &facts, &condition::timestamp())).await?;
        written?;
        refusal?;
        let is_unsettled = published?.is_some_and(|published| published.reason == publish::REFUSED)
            || bridged.is_some_and(|bridged| bridged.may_become_ready);
        Ok(if is_unsettled && matches!(next, Next::AwaitChange) { Next::After(RECHECK) } else { next })
    }
}

async fn write_slices(
    cache: &Cache<EndpointSlice>,
    name: &str,
    wanted: Wanted,
    existing: &[Arc<Stored<EndpointSlice>>],
) -> objects::Result<()> {
    let existing: Vec<_> = existing.iter().filter_map(|slice| slice.readable()).collect();
    let (mut by_family, mut stale) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for write in slicing::plan(wanted, &existing) {
        match &write {
            Write::Create(slice) | Write::Replace(slice) => {
                by_family.entry(slice.address_type.clone()).or_default().push(write)
            }
            Write::Delete(_) => stale.push(write),
        }
    }
    // No endpoint moves between address families, so the families are written concurrently.
    let outcomes = join_all(by_family.into_values().map(|writes| write_in_order(cache, name, writes))).await;
    outcomes.into_iter().collect::<objects::Result<()>>()?;
    write_in_order(cache, name, stale).await
}

async fn write_in_order(cache: &Cache<EndpointSlice>, name: &str, writes: Vec<Write<'_>>) -> objects::Result<()> {
    for write in writes {
        match write {
            Write::Create(mut slice) => {
                slice.metadata.name = Some(format!("{}-{}", shorten(name), random_suffix()));
                cache.create(&slice).await?;
            }
            Write::Replace(slice) => drop(cache.replace(&slice).await?),
            Write::Delete(slice) => cache.delete(slice.meta(), Only::ThisVersion).await?,
        }
    }
    Ok(())
}

impl ServiceReconciler {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            context,
            status_written: Mutex::default(),
            hostname_locks: std::array::from_fn(|_| tokio::sync::Mutex::default()),
            hasher: RandomState::new(),
            port_lock: tokio::sync::Mutex::default(),
            await_gateways: Mutex::default(),
        })
    }

    fn members(&self, service: &VPCService, bridged: Option<&Bridged>) -> Vec<ServiceMember> {
        let (caches, name) = (&self.context.caches, service.name_any());
        // The service is added before the Tunnels are read, so that an acknowledgement in between is not missed.
        self.await_gateways.lock().insert(name.clone());
        let (members, awaits) = match (bridged, &caches.bridge) {
            (Some(Bridged { problem: None, .. }), Some(bridge)) => {
                let (mut gateways, key) =
                    (bridged::gateways(caches, bridge, service.network()), Key::Service(name.clone()));
                let awaits = bridged::keep_informed(&mut gateways, &bridge.backends.by(&key), &caches.slices.by(&key));
                (gateways, awaits)
            }
            (None, _) if plan::selector_problem(service).is_none() => {
                let keys = service.spec.selector.iter().map(|selector| caches.key_for(service.network(), selector));
                let candidates = keys.flat_map(|key| caches.tunnels.iter_by(&key));
                let tunnels = Vec::from_iter(candidates.filter(|tunnel| service.selects(tunnel.labels())));
                let selected = tunnels.iter().filter_map(|tunnel| tunnel.readable());
                (
                    members::members(selected, &|pod| {
                        caches.pods.as_ref().map(|pods| pods.state(pod)).unwrap_or_default()
                    }),
                    false,
                )
            }
            _ => (Vec::new(), false),
        };
        if !awaits {
            self.await_gateways.lock().remove(&name);
        }
        members
    }

    /// Returns the service's port on the gateways. A newly chosen port comes with a guard for `port_lock`, to be held
    /// until the status is written.
    async fn gateway_port(&self, service: &VPCService) -> (Option<u16>, Option<tokio::sync::MutexGuard<'_, ()>>) {
        if service.spec.service_ref.is_none() {
            return (None, None);
        }
        let others = || self.context.caches.services.by(&Key::Bridged(service.network().to_owned()));
        if let Some(port) = bridged::kept_port(service, &others()) {
            return (Some(port), None);
        }
        let choosing = self.port_lock.lock().await;
        (bridged::free_port(service, &others()), Some(choosing))
    }

    /// Claims and returns the service's virtual IPs. `None` means that those in the status should be kept.
    async fn ensure_vips(&self, service: &VPCService) -> objects::Result<Option<Vec<String>>> {
        let caches = &self.context.caches;
        match caches.networks.get(service.network()).and_then(|network| network.readable()?.ranges()) {
            _ if !service.wants_vips() => Ok(Some(Vec::new())),
            Some(ranges) => vips::ensure(&caches.claims, service, ranges).await.map(Some),
            None => Ok(None),
        }
    }

    async fn write_backends(&self, name: &str, wanted: Wanted) -> objects::Result<()> {
        let Some(bridge) = &self.context.caches.bridge else { return Ok(()) };
        write_slices(&bridge.backends, name, wanted, &bridge.backends.by(&Key::Service(name.to_owned()))).await
    }

    async fn forget(&self, name: &str) -> objects::Result<()> {
        let caches = &self.context.caches;
        self.status_written.lock().remove(name);
        self.await_gateways.lock().remove(name);
        for slice in caches.slices.by(&Key::Service(name.to_owned())) {
            caches.slices.delete(slice.meta(), Only::ThisObject).await?;
        }
        if let Some(bridge) = &caches.bridge {
            publish::withdraw(bridge, name).await?;
        }
        self.write_backends(name, Wanted::default()).await
    }

    async fn write_status(
        &self,
        stored: &Stored<VPCService>,
        service: &VPCService,
        status: &VPCServiceStatus,
    ) -> anyhow::Result<Next> {
        let (name, blank) = (service.name_any(), VPCServiceStatus::default());
        let current = service.status.as_ref().unwrap_or(&blank);
        if current == status {
            return Ok(Next::AwaitChange);
        }
        let since_last = self.status_written.lock().get(&name).map(Instant::elapsed);
        let wait = since_last.map(|since_last| plan::status_gap(current, status).saturating_sub(since_last));
        if let Some(wait) = wait.filter(|wait| !wait.is_zero()) {
            return Ok(Next::After(wait));
        }
        self.context.caches.services.replace_status(service.meta(), status).await?;
        self.status_written.lock().insert(name, Instant::now());
        self.context.events.readiness(stored, &current.conditions, &status.conditions).await;
        Ok(Next::AwaitChange)
    }
}
