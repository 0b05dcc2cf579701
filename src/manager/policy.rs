//! Maintains the conditions of VPCPolicies. Relays and agents enforce policies without the manager.

mod plan;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use vpc_api::{
    condition::{self, Conditioned},
    policy::VPCPolicyStatus,
};
use vpc_k8s::{
    cache::{Cache, Subscription},
    cache_task,
    index::Key,
    objects::{ApiError, Kind, Readable, Result},
};

use self::plan::Facts;
use super::Context;

/// The pause between passes. Any member can affect any policy of its network, so a burst of joins is handled in one
/// pass.
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
struct Dirty {
    networks: Arc<Mutex<BTreeSet<String>>>,
    changed: Arc<Notify>,
}

impl Dirty {
    fn follow<K: Kind>(&self, cache: &Cache<K>, network_of: fn(&K) -> Option<String>) -> Subscription {
        let this = self.clone();
        cache.subscribe(move |change| {
            this.networks.lock().extend(change.sides().filter_map(Readable::readable).filter_map(network_of));
            this.changed.notify_one();
        })
    }
}

pub async fn keep(context: Arc<Context>) -> anyhow::Result<()> {
    let (caches, dirty) = (&context.caches, Dirty::default());
    let _subscriptions = [
        dirty.follow(&caches.policies, |policy| Some(policy.network().to_owned())),
        dirty.follow(&caches.networks, |network| Some(network.name_any())),
        dirty.follow(&caches.services, |service| Some(service.network().to_owned())),
        dirty.follow(&caches.tunnel_nodes, |node| node.network().map(str::to_owned)),
        dirty.follow(&caches.tunnels, |tunnel| tunnel.network().map(str::to_owned)),
    ];
    let settle_all = || async {
        let (networks, mut outcome) = (std::mem::take(&mut *dirty.networks.lock()), Ok(()));
        for network in networks {
            if let Err(error) = settle(&context, &network).await {
                dirty.networks.lock().insert(network);
                outcome = Err(error);
            }
        }
        outcome
    };
    cache_task::on_each_change(&dirty.changed, PAUSE, settle_all).await
}

async fn settle(context: &Context, name: &str) -> Result<()> {
    let (caches, key) = (&context.caches, Key::Network(name.to_owned()));
    if caches.policies.count(&key) == 0 {
        return Ok(());
    }
    let (network, services, tunnels) = (caches.networks.get(name), caches.services.by(&key), caches.tunnels.by(&key));
    let tunnel_nodes = caches.tunnel_nodes.by(&key);
    let facts = Facts {
        tunnel_nodes: tunnel_nodes.iter().filter_map(|node| node.readable()).collect(),
        network: network.as_ref().and_then(|network| network.readable()),
        services: services.iter().filter_map(|service| service.readable()).collect(),
        tunnels: tunnels.iter().filter_map(|tunnel| tunnel.readable()).collect(),
    };
    let mut outcome = Ok(());
    for stored in caches.policies.by(&key) {
        let Some(policy) = stored.readable() else { continue };
        let (old, generation) = (policy.conditions(), policy.metadata.generation);
        let status = VPCPolicyStatus {
            conditions: condition::merge(old, plan::conditions(policy, &facts), generation, &condition::timestamp()),
        };
        if status.conditions != old {
            match caches.policies.replace_status(policy.meta(), &status).await {
                Ok(_) => context.events.readiness(&stored, old, &status.conditions).await,
                Err(error @ ApiError::Unreachable(_)) => return Err(error),
                Err(error) => outcome = Err(error),
            }
        }
        tokio::task::consume_budget().await;
    }
    outcome
}
