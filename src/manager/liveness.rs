//! The controller that marks relays as ready or not, and deletes dead relays' objects. It is keyed by relay name.

mod links;
mod plan;

use std::{collections::HashMap, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use kube::{Resource, ResourceExt, api::ObjectMeta};
use parking_lot::Mutex;
use vpc_api::{
    condition::{self, Condition, Conditioned, READY},
    lease::{self, RelayLease},
    relay::{Relay, RelayStatus},
    tunnel::Tunnel,
};
use vpc_k8s::{
    cache::{Snapshot, Subscription},
    controller::{Next, Queue, Reconciler},
    index::Key,
    objects::{Only, Readable, Stored},
};

use self::plan::{Heartbeat, Limits, Record, Verdict};
use super::{
    Context,
    caches::{holder_of, relays_of},
};

const PARALLEL_DELETES: usize = 16;

/// A Tunnel to delete: how many Tunnels its member has, and what identifies it.
type Doomed = (Option<usize>, ObjectMeta);

pub struct RelayLeaseWatcher {
    context: Arc<Context>,
    limits: Limits,
    records: Mutex<HashMap<String, Record>>,
}

impl Reconciler for RelayLeaseWatcher {
    type Primary = Relay;
    const NAME: &str = "relaylease";

    fn subscribe(self: &Arc<Self>, queue: &Queue<Relay>) -> Vec<Subscription> {
        let caches = &self.context.caches;
        vec![
            self.map(&caches.leases, queue, |this, change, queue| {
                if let Some(name) = lease::relay_of(change.name()) {
                    if change.new.is_none() {
                        this.records.lock().entry(name.to_owned()).or_default().lease_was_deleted();
                    }
                    queue.push(name);
                }
            }),
            self.map(&caches.relays, queue, |this, change, queue| {
                queue.push(change.name());
                if change.alters(|relay| Some(relay.is_ready())) {
                    let mut others = this.context.caches.relays.all();
                    others.retain(|other| other.readable().is_some_and(|other| !other.spec.unreachable.is_empty()));
                    queue.push_all(others);
                }
            }),
            self.map(&caches.tunnels, queue, |this, change, queue| {
                let is_new = |name: &&str| change.old.iter().flat_map(|old| relays_of(old)).all(|old| old != *name);
                let names = change.new.iter().flat_map(|new| relays_of(new)).filter(is_new);
                names.filter(|name| this.context.caches.relays.get(name).is_none()).for_each(|name| queue.push(name));
            }),
        ]
    }

    async fn reconcile(&self, name: &str) -> anyhow::Result<Next> {
        let caches = &self.context.caches;
        let relay = caches.relays.get(name);
        let tunnels = || caches.tunnels.iter_by(&Key::Relay(name.to_owned()));
        let mut lease = caches.leases.get(&lease::lease_name(name));
        if relay.is_none() && lease.is_none() && caches.tunnels.count(&Key::Relay(name.to_owned())) == 0 {
            self.records.lock().remove(name);
            return Ok(Next::AwaitChange);
        }

        let was_ready = relay.as_ref().and_then(|relay| relay.readable()?.status.as_ref()?.ready);
        let mut verdict = self.judge(name, relay.as_deref(), lease.as_deref());
        let mut doomed = Vec::new();
        let is_bad_news = match verdict {
            Verdict::Alive => false,
            Verdict::Unproven => relay.is_some() && was_ready.is_none(),
            Verdict::Silent => was_ready == Some(true),
            Verdict::Dead | Verdict::Gone => true,
        };
        if is_bad_news {
            // The Tunnels are listed before the Lease is read again, so a recovering relay's new ones are not deleted.
            doomed = tunnels().map(|tunnel| self.doomed(&tunnel)).collect();
            // The Lease is read from the API server, because the cache may be stale.
            lease = caches.leases.api.get(&lease::lease_name(name)).await?.map(Arc::new);
            verdict = self.judge(name, relay.as_deref(), lease.as_deref());
        }

        match (verdict, &relay) {
            (Verdict::Gone, _) => self.collect(name, relay.as_deref(), doomed, lease.as_deref()).await?,
            (Verdict::Dead, relay) => {
                if let Some(relay) = relay {
                    self.set_ready(relay, verdict).await?;
                }
                self.delete_tunnels(doomed).await?;
            }
            (_, None) => self.collect_orphans(name, tunnels()).await?,
            (Verdict::Unproven, Some(relay))
                if was_ready.is_some() && relay.readable().is_none_or(|relay| !relay.spec.draining) => {}
            (verdict, Some(relay)) => self.set_ready(relay, verdict).await?,
        }
        Ok(Next::After(self.context.options.relay_lease_check_interval))
    }
}

impl RelayLeaseWatcher {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        let limits =
            Limits { duration: context.options.relay_lease_duration, grace: context.options.relay_grace_period };
        Arc::new(Self { context, limits, records: Mutex::default() })
    }

    fn judge(&self, name: &str, relay: Option<&Stored<Relay>>, lease: Option<&Stored<RelayLease>>) -> Verdict {
        let heartbeat = lease.map(|lease| match lease.readable() {
            Some(lease) => lease.spec.renew_time.as_ref().map_or(Heartbeat::Never, |time| Heartbeat::At(time.0)),
            None => Heartbeat::Unreadable(lease.resource_version()),
        });
        let (relay_uid, now) = (relay.and_then(ResourceExt::uid), self.context.clock.now());
        let mut records = self.records.lock();
        let verdict =
            records.entry(name.to_owned()).or_default().judge(relay_uid, heartbeat, now, Timestamp::now(), self.limits);
        let is_dead = lease.and_then(Readable::readable).is_some_and(RelayLease::is_holder_dead);
        if is_dead && verdict != Verdict::Gone { Verdict::Dead } else { verdict }
    }

    async fn set_ready(&self, stored: &Stored<Relay>, verdict: Verdict) -> anyhow::Result<()> {
        let Some(relay) = stored.readable() else { return Ok(()) };
        let ready = verdict == Verdict::Alive && !relay.spec.draining;
        let before = relay.conditions();
        let ready_relay =
            |name: &str| self.context.caches.relays.get(name)?.readable().filter(|it| it.is_ready()).cloned();
        let linked = ready.then(|| links::condition(relay, ready_relay));
        let (reason, message) = match verdict {
            Verdict::Alive | Verdict::Unproven if relay.spec.draining => ("Draining", "the relay is shutting down"),
            Verdict::Alive => ("LeaseRenewed", "the relay renews its Lease"),
            Verdict::Unproven => ("AwaitingRenewal", "no renewal of the relay's Lease has been seen yet"),
            Verdict::Dead => {
                ("Unresponsive", "it answers neither the other relays nor through its Lease: see its pod or host")
            }
            Verdict::Silent | Verdict::Gone => ("LeaseExpired", "the relay has stopped renewing its Lease"),
        };
        let wanted = [Condition::new(READY, ready, reason, message)].into_iter().chain(linked).collect();
        let conditions = condition::merge(before, wanted, relay.metadata.generation, &condition::timestamp());
        let status = RelayStatus { ready: Some(ready), conditions };
        if relay.status.as_ref() == Some(&status) {
            return Ok(());
        }
        self.context.caches.relays.replace_status(relay.meta(), &status).await?;
        self.context.events.readiness(stored, before, &status.conditions).await;
        Ok(())
    }

    /// Deletes a dead relay's Relay, Tunnels and Lease. The Lease is deleted last, so that an interrupted cleanup is
    /// retried.
    async fn collect(
        &self,
        name: &str,
        relay: Option<&Stored<Relay>>,
        tunnels: Vec<Doomed>,
        lease: Option<&Stored<RelayLease>>,
    ) -> anyhow::Result<()> {
        let caches = &self.context.caches;
        if let Some(relay) = relay.filter(|relay| relay.meta().deletion_timestamp.is_none()) {
            caches.relays.delete(relay.meta(), Only::ThisObject).await?;
            let lease = format!("{}/{}", self.context.options.lease_namespace(), lease::lease_name(name));
            let note = format!(
                "Lease {lease} has expired or is gone, so the Relay and its {} Tunnels are deleted",
                tunnels.len()
            );
            self.context.events.warning(relay, "Collected", &note).await;
        }
        self.delete_tunnels(tunnels).await?;
        if let Some(lease) = lease {
            caches.leases.delete(lease.meta(), Only::ThisVersion).await?;
        }
        Ok(())
    }

    async fn collect_orphans(&self, name: &str, tunnels: Snapshot<Tunnel>) -> anyhow::Result<()> {
        let uids = tunnels.clone().filter_map(|tunnel| tunnel.uid());
        let now = self.context.clock.now();
        let due = self.records.lock().entry(name.to_owned()).or_default().overdue_orphans(uids, now, self.limits);
        let overdue =
            tunnels.take_while(|_| !due.is_empty()).filter(|it| it.uid().is_some_and(|uid| due.contains(&uid)));
        let tunnels = Vec::from_iter(overdue.map(|tunnel| self.doomed(&tunnel)));
        if !tunnels.is_empty() && self.context.caches.relays.api.get(name).await?.is_none() {
            tracing::info!(relay = name, "deleting {} Tunnels whose Relay does not exist", tunnels.len());
            self.delete_tunnels(tunnels).await?;
        }
        Ok(())
    }

    fn doomed(&self, tunnel: &Stored<Tunnel>) -> Doomed {
        let ObjectMeta { name, uid, resource_version, deletion_timestamp, .. } = tunnel.meta().clone();
        let siblings = holder_of(tunnel).map(|holder| self.context.caches.tunnels.count(&Key::Holder(holder)));
        (siblings, ObjectMeta { name, uid, resource_version, deletion_timestamp, ..ObjectMeta::default() })
    }

    /// Deletes the Tunnels. Those of members with no other Tunnel go first, because each is an unreachable endpoint.
    async fn delete_tunnels(&self, mut tunnels: Vec<Doomed>) -> anyhow::Result<()> {
        tunnels.sort_by_key(|(siblings, _)| *siblings);
        let delete =
            |(_, tunnel): Doomed| async move { self.context.caches.tunnels.delete(&tunnel, Only::ThisObject).await };
        Ok(stream::iter(tunnels).map(Ok).try_for_each_concurrent(PARALLEL_DELETES, delete).await?)
    }
}
