//! VPCServiceReconciler: a service's hostname, endpoints and EndpointSlices.

mod plan;
mod slicing;
mod vips;

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Instant,
};

use kube::{Resource, ResourceExt};
use parking_lot::Mutex;

use self::{
    plan::{Facts, Member},
    slicing::Write,
};
use super::{Context, caches::hostname_key, credential};
use crate::{
    api::{
        claim::SERVICE_HOLDER,
        condition,
        network::Network,
        service::{Service, ServiceStatus},
        tunnel::Tunnel,
    },
    cluster::{
        cache::Subscription,
        controller::{Next, Queue, Reconciler},
        index::Key,
        objects::{self, ApiError, Only, Readable, Stored},
        random_suffix, slices,
    },
    overlay::names::shorten,
};

const HOSTNAME_LOCKS: usize = 64;

pub struct ServiceReconciler {
    context: Arc<Context>,
    status_written: Mutex<HashMap<String, Instant>>,
    /// Held from choosing a hostname's holder until the cache shows the choice, so that it is made once.
    hostname_locks: [tokio::sync::Mutex<()>; HOSTNAME_LOCKS],
    hasher: RandomState,
}

impl Reconciler for ServiceReconciler {
    type Primary = Service;
    const NAME: &str = "vpcservice";

    fn subscribe(self: &Arc<Self>, queue: &Queue<Service>) -> Vec<Subscription> {
        let caches = &self.context.caches;
        let mut subscriptions = vec![
            self.map(&caches.services, queue, |this, change, queue| {
                queue.push(change.name());
                for service in change.sides().filter_map(Readable::readable) {
                    queue.push_all(this.context.caches.services.by(&hostname_key(service)));
                }
            }),
            self.map(&caches.networks, queue, |this, change, queue| {
                let ranges = |side: &Option<Arc<Stored<Network>>>| side.as_ref()?.readable()?.ranges();
                if change.adds_or_removes() || ranges(&change.old) != ranges(&change.new) {
                    queue.push_all(this.context.caches.services.by(&Key::Network(change.name().to_owned())));
                }
            }),
            self.map(&caches.tunnels, queue, |this, change, queue| {
                change.sides().for_each(|tunnel| this.queue_services_of(tunnel, queue));
            }),
            self.map(&caches.claims, queue, |_, change, queue| {
                let holder = change.old.as_ref().and_then(|old| old.readable()).map(|claim| &claim.spec.holder);
                holder.filter(|holder| holder.kind == SERVICE_HOLDER).inspect(|holder| queue.push(&holder.name));
            }),
            self.map(&caches.slices, queue, |_, change, queue| {
                change.sides().filter_map(slices::service_of).for_each(|service| queue.push(&service));
            }),
        ];
        let (this, queue) = (self.clone(), queue.clone());
        subscriptions.extend(caches.pods.as_ref().map(|pods| {
            pods.subscribe(move |pod| {
                let tunnels = this.context.caches.tunnels.by(&Key::Pod(pod.to_owned()));
                tunnels.iter().for_each(|tunnel| this.queue_services_of(tunnel, &queue));
            })
        }));
        subscriptions
    }

    async fn reconcile(&self, name: &str) -> anyhow::Result<Next> {
        let Context { caches, options, events, .. } = &*self.context;
        let Some(stored) = caches.services.get(name) else {
            self.status_written.lock().remove(name);
            self.delete_slices(name).await?;
            return Ok(Next::AwaitChange);
        };
        let Some(service) = events.readable(&stored).await else { return Ok(Next::AwaitChange) };
        if service.is_terminating() {
            // A foreground delete waits for the slices to go, so they must not be made again.
            return Ok(Next::AwaitChange);
        }

        let (vips, refusal) = credential::or_else(self.ensure_vips(service).await, || None)?;
        let hostname = hostname_key(service);
        let lock = &self.hostname_locks[self.hasher.hash_one(&hostname) as usize % HOSTNAME_LOCKS];
        let _choosing = if service.holds_hostname() { None } else { Some(lock.lock().await) };
        let contenders = caches.services.by(&hostname);
        let tunnels = caches.tunnels.by(&Key::Network(service.network().to_owned()));
        let mut facts = Facts {
            slices_refused: false,
            network_exists: caches.networks.get(service.network()).is_some(),
            contenders: contenders.iter().filter_map(|service| service.readable()).collect(),
            tunnels: tunnels.iter().filter_map(|tunnel| tunnel.readable()).collect(),
            zone: &options.dns_zone,
            vips,
            pod_state: &|pod| caches.pods.as_ref().map(|pods| pods.state(pod)).unwrap_or_default(),
        };
        let plan = plan::plan(service, &facts, &condition::timestamp());
        // Slices come first, since traffic follows them, and Ready must not run ahead of them.
        if let Some(members) = &plan.members
            && let Err(error) = self.write_slices(service, members).await
        {
            if let ApiError::Refused(_) = error {
                facts.slices_refused = true;
                self.write_status(&stored, service, &plan::plan(service, &facts, &condition::timestamp()).status)
                    .await?;
            }
            return Err(error.into());
        }
        let next = self.write_status(&stored, service, &plan.status).await?;
        refusal?;
        Ok(next)
    }
}

impl ServiceReconciler {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            context,
            status_written: Mutex::default(),
            hostname_locks: std::array::from_fn(|_| tokio::sync::Mutex::default()),
            hasher: RandomState::new(),
        })
    }

    fn queue_services_of(&self, tunnel: &Stored<Tunnel>, queue: &Queue<Service>) {
        let Some((tunnel, network)) = tunnel.readable().and_then(|tunnel| Some((tunnel, tunnel.network()?))) else {
            return;
        };
        let mut services = self.context.caches.services.by(&Key::Network(network.to_owned()));
        services.retain(|service| service.readable().is_some_and(|service| plan::selects(service, tunnel)));
        queue.push_all(services);
    }

    /// `None` keeps those in the status.
    async fn ensure_vips(&self, service: &Service) -> objects::Result<Option<Vec<String>>> {
        let caches = &self.context.caches;
        match caches.networks.get(service.network()).and_then(|network| network.readable()?.ranges()) {
            _ if service.spec.ports.is_empty() => Ok(Some(Vec::new())),
            Some(ranges) => vips::ensure(&caches.claims, service, ranges).await.map(Some),
            None => Ok(None),
        }
    }

    async fn write_slices(&self, service: &Service, members: &[Member]) -> objects::Result<()> {
        let (slices, name) = (&self.context.caches.slices, service.name_any());
        let existing = slices.by(&Key::Service(name.clone()));
        let existing: Vec<_> = existing.iter().filter_map(|slice| slice.readable()).collect();
        for write in slicing::plan(service, members, &existing) {
            match write {
                Write::Create(mut slice) => {
                    slice.metadata.name = Some(format!("{}-{}", shorten(&name), random_suffix()));
                    slices.create(&slice).await?;
                }
                Write::Replace(slice) => drop(slices.replace(&slice).await?),
                Write::Delete(slice) => slices.delete(slice.meta(), Only::ThisVersion).await?,
            }
        }
        Ok(())
    }

    async fn delete_slices(&self, name: &str) -> anyhow::Result<()> {
        let slices = &self.context.caches.slices;
        for slice in slices.by(&Key::Service(name.to_owned())) {
            slices.delete(slice.meta(), Only::ThisObject).await?;
        }
        Ok(())
    }

    async fn write_status(
        &self,
        stored: &Stored<Service>,
        service: &Service,
        status: &ServiceStatus,
    ) -> anyhow::Result<Next> {
        let (name, blank) = (service.name_any(), ServiceStatus::default());
        let current = service.status.as_ref().unwrap_or(&blank);
        if current == status {
            return Ok(Next::AwaitChange);
        }
        let since_last = self.status_written.lock().get(&name).map(Instant::elapsed);
        if let Some(wait) = since_last.and_then(|since_last| plan::status_gap(current, status).checked_sub(since_last))
        {
            return Ok(Next::After(wait));
        }
        self.context.caches.services.replace_status(service.meta(), status).await?;
        self.status_written.lock().insert(name, Instant::now());
        self.context.events.readiness(stored, &current.conditions, &status.conditions).await;
        Ok(Next::AwaitChange)
    }
}
