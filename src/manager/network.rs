//! VPCNetworkReconciler: the only writer of a network's ID and token.

mod credential;
mod plan;

use std::sync::Arc;

use kube::{Resource, ResourceExt};

use self::plan::{Facts, Problem};
use super::{Context, sweeper};
use crate::{
    api::{
        claim::{Claim, Holder, NETWORK_HOLDER},
        condition,
        network::Network,
    },
    cluster::{
        cache::Subscription,
        claims::is_held_by,
        controller::{Next, Queue, Reconciler},
        index::Key,
        objects::{ApiError, Readable},
        secrets,
    },
    overlay::address::{ID_LIMIT, NetworkPrefix, Ranges},
};

pub struct NetworkReconciler {
    context: Arc<Context>,
    /// Everyone wants the lowest free ID, so racing for it would only waste calls.
    allocating: tokio::sync::Mutex<()>,
}

impl Reconciler for NetworkReconciler {
    type Primary = Network;
    const NAME: &str = "vpcnetwork";

    fn subscribe(self: &Arc<Self>, queue: &Queue<Network>) -> Vec<Subscription> {
        let caches = &self.context.caches;
        vec![
            self.map(&caches.networks, queue, |this, change, queue| {
                queue.push(change.name());
                // Another network may have been waiting for the ID.
                if let Some(id) = change.old.as_ref().and_then(|old| old.readable()?.id()) {
                    queue.push_all(this.context.caches.networks.by(&Key::NetworkId(id)));
                }
            }),
            self.map(&caches.secrets, queue, |this, change, queue| match secrets::network_of(change.name()) {
                Some(network) => queue.push(network),
                None if change.name() == secrets::AUTHORITY => queue.push_all(this.context.caches.networks.all()),
                None => {}
            }),
            self.map(&caches.claims, queue, |this, change, queue| {
                for claim in change.sides().filter_map(Readable::readable) {
                    if change.adds_or_removes() || claim.spec.index.is_none() {
                        queue.push_all(this.context.caches.networks.by(&Key::NetworkId(claim.spec.network_id)));
                    }
                }
            }),
        ]
    }

    async fn reconcile(&self, name: &str) -> anyhow::Result<Next> {
        let Context { caches, options, events, .. } = &*self.context;
        let Some(stored) = caches.networks.get(name) else {
            credential::revoke_if_orphaned(&self.context, name).await?;
            return Ok(Next::AwaitChange);
        };
        let Some(network) = events.readable(&stored).await else { return Ok(Next::AwaitChange) };

        let prefix = self.ensure_prefix(network).await?;
        let (token, failure) = match credential::ensure(&self.context, &stored, network).await {
            Ok(token) => (token, None),
            Err(error @ ApiError::Refused(_)) => (credential::cached(&self.context, network), Some(error)),
            Err(error) => return Err(error.into()),
        };
        let ranges = prefix.as_ref().ok().zip(network.ipv4_range().ok()).map(|(&prefix, ipv4)| Ranges { prefix, ipv4 });
        let facts =
            Facts { prefix, ipv4_exhausted: ranges.is_some_and(|ranges| self.is_ipv4_exhausted(ranges)), token };
        let status = plan::status(network, facts, options, &condition::timestamp());
        if network.status.as_ref() != Some(&status) {
            caches.networks.replace_status(network.meta(), &status).await?;
            let before = network.status.as_ref().map_or(&[][..], |status| &status.conditions);
            events.readiness(&stored, before, &status.conditions).await;
        }
        failure.map_or(Ok(Next::AwaitChange), |error| Err(error.into()))
    }
}

impl NetworkReconciler {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context, allocating: tokio::sync::Mutex::default() })
    }

    async fn ensure_prefix(&self, network: &Network) -> anyhow::Result<Result<NetworkPrefix, Problem>> {
        let holder = Holder::network(&network.name_any());
        Ok(match network.prefix() {
            None => self.allocate(&holder).await?.ok_or(Problem::Exhausted),
            Some(Ok(prefix)) if prefix.id() == 0 => Err(Problem::Invalid("ID 0 is the system network's".to_owned())),
            Some(Ok(prefix)) => self.adopt(prefix.id(), holder).await?.map(|()| prefix),
            Some(Err(error)) => Err(Problem::Invalid(error.to_string())),
        })
    }

    async fn allocate(&self, holder: &Holder) -> anyhow::Result<Option<NetworkPrefix>> {
        let caches = &self.context.caches;
        let _turn = self.allocating.lock().await;
        let held = caches.claims.held_by(holder).into_iter().map(|claim| claim.spec.network_id);
        // An ID in some network's status is that network's, even before it has been claimed for it.
        let unused = (1..ID_LIMIT).filter(|id| caches.networks.count(&Key::NetworkId(*id)) == 0);
        let candidates = held.chain(unused).map(|id| Claim::on(id, None, holder.clone(), None));
        let won = caches.claims.allocate(candidates).await?;
        Ok(won.map(|claim| self.context.options.overlay_prefix.network(claim.spec.network_id)))
    }

    /// Makes sure that the ID in a network's status is claimed for it.
    async fn adopt(&self, id: u32, holder: Holder) -> anyhow::Result<Result<(), Problem>> {
        let caches = &self.context.caches;
        let wanted = Claim::on(id, None, holder, None);
        let Some(existing) = caches.claims.get(&wanted.name_any()) else {
            return if caches.claims.acquire(&wanted).await? { Ok(Ok(())) } else { Err(ApiError::Stale.into()) };
        };
        match existing.readable() {
            // An unreadable claim keeps others away just as well.
            None => {}
            Some(_) if is_held_by(&existing, &wanted.spec.holder) => {}
            Some(claim) if claim.spec.holder.kind == NETWORK_HOLDER && sweeper::is_abandoned(caches, claim) => {
                caches.claims.assign(&existing, &wanted).await?;
            }
            Some(claim) => return Ok(Err(Problem::HeldBy(claim.spec.holder.name.clone()))),
        }
        Ok(Ok(()))
    }

    fn is_ipv4_exhausted(&self, ranges: Ranges) -> bool {
        let (claims, key) = (&self.context.caches.claims, Key::NetworkId(ranges.prefix.id()));
        let capacity = ranges.dual_stack_indexes().len();
        let in_range = |index: u32| ranges.dual_stack_indexes().contains(&index);
        claims.count(&key) >= capacity
            && claims
                .by(&key)
                .iter()
                .filter_map(|claim| claim.readable()?.spec.index)
                .filter(|i| in_range(i.get()))
                .count()
                >= capacity
    }
}
