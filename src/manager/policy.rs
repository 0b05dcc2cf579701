//! Maintains the conditions of VPCPolicies. Relays and agents enforce policies without the manager.

mod plan;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use vpc_api::{
    condition::{self, Conditioned},
    policy::VPCPolicyStatus,
    selector::Selector,
    tunnel::Tunnel,
};
use vpc_k8s::{
    cache::{Cache, Subscription},
    cache_task,
    index::Key,
    objects::{ApiError, Kind, Readable, Result, Stored},
};

use self::plan::Facts;
use super::{Context, caches::Caches};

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

/// Returns the network's routers, its gateways, and for each selector one Tunnel that it selects, if there is any. The
/// conditions depend on no other Tunnel.
fn examples<'a>(
    caches: &Caches,
    network: &str,
    selectors: impl Iterator<Item = &'a Selector>,
) -> Vec<Arc<Stored<Tunnel>>> {
    let mut by_key = HashMap::<Key, Vec<&Selector>>::new();
    selectors.for_each(|selector| by_key.entry(caches.key_for(network, selector)).or_default().push(selector));
    let mut found = [Key::Routers, Key::Gateways].map(|key| caches.tunnels.by(&key(network.to_owned()))).concat();
    for (key, mut unmatched) in by_key {
        for tunnel in caches.tunnels.iter_by(&key) {
            let (before, Some(labels)) = (unmatched.len(), tunnel.readable().map(Tunnel::policy_labels)) else {
                continue;
            };
            unmatched.retain(|selector| !(selector.matches(tunnel.labels()) && vpc_policy::selects(selector, &labels)));
            found.extend((unmatched.len() < before).then_some(tunnel));
            if unmatched.is_empty() {
                break;
            }
        }
    }
    found
}

async fn settle(context: &Context, name: &str) -> Result<()> {
    let (caches, key) = (&context.caches, Key::Network(name.to_owned()));
    if caches.policies.count(&key) == 0 {
        return Ok(());
    }
    let (network, services, policies) = (caches.networks.get(name), caches.services.by(&key), caches.policies.by(&key));
    let of_services = services.iter().filter_map(|service| service.readable()?.spec.selector.as_ref());
    let of_policies = policies.iter().filter_map(|policy| policy.readable()).flat_map(|policy| {
        let targets = policy.spec.to.iter().filter_map(|target| target.selector.as_ref());
        policy.spec.from.iter().map(|source| &source.selector).chain(targets)
    });
    let tunnels = examples(caches, name, of_services.chain(of_policies));
    let tunnel_nodes = caches.tunnel_nodes.by(&key);
    let facts = Facts {
        tunnel_nodes: tunnel_nodes.iter().filter_map(|node| node.readable()).collect(),
        network: network.as_ref().and_then(|network| network.readable()),
        services: services.iter().filter_map(|service| service.readable()).collect(),
        tunnels: tunnels.iter().filter_map(|tunnel| tunnel.readable()).collect(),
    };
    let mut outcome = Ok(());
    for stored in &policies {
        let Some(policy) = stored.readable() else { continue };
        let (old, generation) = (policy.conditions(), policy.metadata.generation);
        let status = VPCPolicyStatus {
            conditions: condition::merge(old, plan::conditions(policy, &facts), generation, &condition::timestamp()),
        };
        if status.conditions != old {
            match caches.policies.replace_status(policy.meta(), &status).await {
                Ok(_) => context.events.readiness(stored, old, &status.conditions).await,
                Err(error @ ApiError::Unreachable(_)) => return Err(error),
                Err(error) => outcome = Err(error),
            }
        }
        tokio::task::consume_budget().await;
    }
    outcome
}
