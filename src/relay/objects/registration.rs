//! Maintains this relay's Lease and Relay objects, and recreates them if they are lost.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use kube::Resource;
use serde_json::json;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use vpc_api::{
    lease::{LeaseSpec, RelayLease, SUSPICION, lease_name},
    relay::{Relay, RelaySpec, Unreachable},
    selector::Selector,
};
use vpc_k8s::{
    Cluster,
    cache::Cache,
    objects::{ApiError, Only, Readable, Result},
};
use vpc_runtime::{admin::Readiness, logging::LogOnce, retry::Backoff, tasks::Tasks};

use super::own_addresses::OwnAddresses;
use crate::{Options, members::feed::Feed};

pub const TOPIC: &str = "registration";

/// This timeout is well within a pod's usual grace period of 30 s. The manager deletes whatever is left over.
const WITHDRAW_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Registration {
    name: String,
    network_selector: Option<Selector>,
    own_addresses: watch::Receiver<OwnAddresses>,
    draining: watch::Receiver<bool>,
    has_device_gateway: watch::Receiver<bool>,
    identity: String,
    interval: Duration,
    /// The relays that this one has been unable to link to for a while, sorted by name.
    pub outages: watch::Sender<Vec<Unreachable>>,
    pub leases: Arc<Cache<RelayLease>>,
    pub relays: Arc<Cache<Relay>>,
    holds_lease: watch::Sender<bool>,
}

#[derive(Default)]
struct Progress {
    renewed: Option<Instant>,
    /// The time at which we acquired the Lease, as the Lease records it.
    acquired: Option<MicroTime>,
    /// If another process has taken the Lease, this holds its last renewal time, and when we first saw that renewal.
    usurped: Option<(Option<MicroTime>, Instant)>,
}

impl Registration {
    pub async fn start(
        cluster: &Cluster,
        options: &Options,
        feed: &Feed,
        own_addresses: watch::Receiver<OwnAddresses>,
        draining: watch::Receiver<bool>,
        readiness: &Readiness,
        tasks: &mut Tasks,
    ) -> Arc<Self> {
        let namespace = options.lease_namespace.as_ref().unwrap_or(&options.namespace);
        let has_device_gateway = feed.gateways.lock().has_any.subscribe();
        let registration = Arc::new(Self {
            name: options.name.clone(),
            network_selector: options.network_selector.clone(),
            own_addresses,
            draining,
            has_device_gateway,
            outages: watch::Sender::default(),
            identity: vpc_k8s::process_identity(),
            interval: options.lease_renew_interval,
            leases: cluster.within(namespace).watch().start(cluster, tasks).await,
            relays: feed.relays.clone(),
            holds_lease: watch::Sender::new(true),
        });
        tasks.spawn(TOPIC, registration.clone().keep(readiness.clone()));
        registration
    }

    /// Returns false while a newer process runs under our name. We then write nothing, or the two would undo each
    /// other's writes.
    pub fn owns_name(&self) -> bool {
        *self.holds_lease.borrow()
    }

    pub fn follow_name(&self) -> watch::Receiver<bool> {
        self.holds_lease.subscribe()
    }

    /// Deletes the Tunnels, the Relay and the Lease. The Lease goes last, because its loss makes the manager delete the
    /// others.
    pub async fn withdraw(&self, delete_tunnels: impl Future<Output = Result<()>>) {
        let withdraw = async {
            let lease = self.leases.api.get(&lease_name(&self.name)).await?;
            let Some(lease) = lease.filter(|lease| lease.readable().is_some_and(|lease| self.is_ours(lease))) else {
                return Ok(());
            };
            delete_tunnels.await?;
            if let Some(relay) = self.relays.get(&self.name) {
                self.relays.api.delete(relay.meta(), Only::ThisObject).await?;
            }
            self.leases.api.delete(lease.meta(), Only::ThisVersion).await
        };
        if !matches!(timeout(WITHDRAW_TIMEOUT, withdraw).await, Ok(Ok(()))) {
            tracing::warn!("could not remove this relay's objects; the manager collects them when its Lease runs out");
        }
    }

    async fn keep(self: Arc<Self>, readiness: Readiness) -> anyhow::Result<()> {
        let changed = Arc::new(Notify::new());
        let _subscriptions = [self.leases.notify(&changed), self.relays.notify(&changed)];
        let (mut moved, mut draining) = (self.own_addresses.clone(), self.draining.clone());
        let (mut outages, mut gateways) = (self.outages.subscribe(), self.has_device_gateway.clone());
        let longest = self.interval.min(Duration::from_secs(4));
        let mut backoff = Backoff::new(longest / 32, longest);
        let (mut progress, mut log_once, mut registered) = (Progress::default(), LogOnce::default(), false);
        loop {
            match self.ensure(&mut progress).await {
                Ok(()) => {
                    registered = true;
                    readiness.done(TOPIC);
                    backoff.reset();
                    log_once.clear();
                    let since = progress.renewed.map_or(Duration::ZERO, |renewed| renewed.elapsed());
                    tokio::select! {
                        () = sleep(self.interval.saturating_sub(since)) => {}
                        () = changed.notified() => {}
                        Ok(()) = moved.changed() => {}
                        Ok(()) = draining.changed() => {}
                        Ok(()) = outages.changed() => {}
                        Ok(()) = gateways.changed() => {}
                    }
                }
                Err(ApiError::Stale) => backoff.wait().await,
                Err(error) => {
                    log_once.raise(&error.to_string());
                    // Once registered, a relay stays ready, because it can forward without the API.
                    if !registered || !self.owns_name() {
                        readiness.wait(TOPIC, &error.to_string());
                    }
                    backoff.wait().await;
                }
            }
        }
    }

    /// Writes the Lease and then the Relay. In the other order, the manager might mistake a new Relay for one whose
    /// Lease was deleted.
    async fn ensure(&self, progress: &mut Progress) -> Result<()> {
        self.ensure_lease(progress).await?;
        let OwnAddresses { external, internal, shared } = self.own_addresses.borrow().clone();
        let network_selector = self.network_selector.clone();
        let spec = RelaySpec {
            addresses: external,
            internal_addresses: internal,
            shared_addresses: shared,
            network_selector,
            draining: *self.draining.borrow(),
            device_gateway: *self.has_device_gateway.borrow(),
            unreachable: self.outages.borrow().clone(),
        };
        let mut wanted = Relay::new(&self.name, spec);
        match self.relays.get(&self.name) {
            None => drop(self.relays.create(&wanted).await?),
            Some(relay) if relay.readable().is_some_and(|relay| relay.spec == wanted.spec) => {}
            Some(relay) => {
                wanted.metadata = relay.meta().clone();
                self.relays.replace(&wanted).await?;
            }
        }
        Ok(())
    }

    async fn ensure_lease(&self, progress: &mut Progress) -> Result<()> {
        let name = lease_name(&self.name);
        let cached = self.leases.get(&name);
        let is_fresh = self.owns_name() && progress.renewed.is_some_and(|renewed| renewed.elapsed() < self.interval);
        let duration = i32::try_from((2 * self.interval).as_secs().max(1)).ok();
        let is_in_order = |lease: &RelayLease| {
            is_fresh
                && self.is_ours(lease)
                && lease.spec.lease_duration_seconds == duration
                && lease.suspicion().is_none()
        };
        if cached.as_ref().and_then(|lease| lease.readable()).is_some_and(is_in_order) {
            return Ok(());
        }
        // The Lease is read from the API server, because staying alive must not depend on a watch.
        let stored = self.leases.api.get(&name).await?;
        let current = stored.as_ref().and_then(Readable::readable);
        if current.is_some_and(is_in_order) {
            return Ok(());
        }
        // We yield only to a later holder. An earlier one can only come from a restore or a manual edit.
        let is_later = |lease: &RelayLease| progress.acquired.is_some() && lease.spec.acquire_time > progress.acquired;
        if let Some(lease) = current.filter(|lease| !self.is_ours(lease) && is_later(lease) && !lease.is_holder_dead())
        {
            let renewal = lease.spec.renew_time.clone();
            progress.usurped.take_if(|(seen, _)| *seen != renewal);
            if progress.usurped.get_or_insert((renewal, Instant::now())).1.elapsed() < 2 * self.interval {
                self.holds_lease.send_replace(false);
                return Err(ApiError::Refused(format!(
                    "another relay runs as {}: give each its own --name",
                    self.name
                )));
            }
        }

        let now = Timestamp::now();
        let acquire_time = match current.and_then(|lease| Some((lease, lease.spec.acquire_time.as_ref()?.0))) {
            Some((lease, acquired)) if self.is_ours(lease) => acquired,
            // Our acquire time must be later than the previous holder's, even if the two clocks differ.
            Some((_, acquired)) => now.max(acquired.checked_add(Duration::from_millis(1)).unwrap_or(now)),
            None => now,
        };
        let spec = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: duration,
            acquire_time: Some(MicroTime(acquire_time)),
            renew_time: Some(MicroTime(now)),
            lease_transitions: None,
        };
        let started = Instant::now();
        let patch = json!({"metadata": {"annotations": {SUSPICION: null}}, "spec": spec});
        match stored {
            Some(stored) => drop(self.leases.api.patch(stored.meta(), patch).await?),
            None => drop(self.leases.api.create(&RelayLease::new(&name, spec)).await?),
        }
        *progress = Progress { renewed: Some(started), acquired: Some(MicroTime(acquire_time)), usurped: None };
        self.holds_lease.send_replace(true);
        Ok(())
    }

    pub fn is_ours(&self, lease: &RelayLease) -> bool {
        lease.spec.holder_identity.as_ref() == Some(&self.identity)
    }
}
