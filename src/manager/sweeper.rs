//! Deletes AddressClaims and credential Secrets whose holder has been gone for the quarantine period. It also releases
//! the names of absent members that another member has taken over.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use kube::{Resource, ResourceExt};
use serde_json::json;
use vpc_api::{
    claim::{AGENT_HOLDER, AddressClaim, DEVICE_HOLDER, MEMBER_HOLDER, NETWORK_HOLDER, REPLICA_HOLDER, SERVICE_HOLDER},
    device::VPCDevice,
    proxy::Proxy,
    service::VPCService,
    tunnel_node::TunnelNode,
};
use vpc_k8s::{
    cache::Cache,
    index::Key,
    objects::{ApiError, Kind, Only, Readable, Stored},
    secrets::Owner,
};
use vpc_runtime::logging::LogOnce;
use vpc_types::address::base_address;

use super::{Context, caches::Caches, credential, devices, presence};

/// A member that returns within this time gets its name back from a member that has used it meanwhile.
const NAME_GRACE: Duration = Duration::from_secs(60);

pub async fn run(context: Arc<Context>) -> anyhow::Result<()> {
    let caches = &context.caches;
    let quarantine = context.options.claim_quarantine;
    let interval = (quarantine / 4).min(Duration::from_secs(30));
    let (mut claims, mut credentials) = (Quarantine::new(quarantine), Quarantine::new(quarantine));
    let mut names = Quarantine::new(quarantine.min(NAME_GRACE));
    loop {
        pass_names_on(&context, &mut names).await;
        claims
            .sweep(&context, &caches.claims, |claim| claim.readable().is_some_and(|claim| is_abandoned(caches, claim)))
            .await;
        credentials
            .sweep(&context, &caches.secrets, |secret| {
                credential::is_ours(secret) && has_no_owner(caches, &secret.name_any())
            })
            .await;
        tokio::time::sleep(interval).await;
    }
}

/// Clears `namedSince` on the claim of each absent member whose name a connected member uses, so that the absent member
/// loses its priority for that name.
async fn pass_names_on(context: &Context, waiting: &mut Quarantine) {
    let Caches { claims, tunnels, .. } = &context.caches;
    let is_connected = |claim: &AddressClaim| tunnels.count(&Key::Holder(claim.spec.holder.clone())) > 0;
    let mut in_use = HashSet::new();
    for claim in claims.iter() {
        let Some(AddressClaim { spec, .. }) = claim.readable().filter(|claim| is_connected(claim)) else { continue };
        in_use.extend(spec.names.iter().map(|name| (spec.network_id, name.clone())));
    }
    let is_replaced = |claim: &Stored<AddressClaim>| {
        claim.readable().is_some_and(|claim @ AddressClaim { spec, .. }| {
            spec.named_since.is_some()
                && !is_connected(claim)
                && spec.names.iter().any(|name| in_use.contains(&(spec.network_id, name.clone())))
        })
    };
    for claim in waiting.due(context, claims, is_replaced) {
        waiting.report(claims.patch(claim.meta(), json!({"spec": {"namedSince": null}})).await.map(drop));
    }
}

/// Deletes the Leases of managers that have stopped. Each renewal changes the Lease's version, which restarts its wait.
pub async fn expire_managers(context: Arc<Context>) -> anyhow::Result<()> {
    let mut leases = Quarantine::new(presence::DURATION);
    loop {
        leases.sweep(&context, &context.caches.managers, |lease| presence::is_lease_name(&lease.name_any())).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Returns whether the claim's holder no longer needs it. A claim with an unknown kind of holder is never abandoned.
pub fn is_abandoned(caches: &Caches, claim: &AddressClaim) -> bool {
    let holder = &claim.spec.holder;
    // A network with no ID in its status, as after a restore, is about to adopt its existing claim.
    let may_use_id = |name: &str| {
        let network = caches.networks.get(name);
        network
            .is_some_and(|network| network.readable().and_then(|n| n.id()).is_none_or(|id| id == claim.spec.network_id))
    };
    match holder.kind.as_str() {
        NETWORK_HOLDER => !may_use_id(&holder.name),
        MEMBER_HOLDER if claim.spec.revoked => {
            holder.network.as_deref().is_none_or(|network| caches.networks.get(network).is_none())
        }
        MEMBER_HOLDER => {
            let is_connected = caches.tunnels.count(&Key::Holder(holder.clone())) > 0
                && holder.network.as_deref().is_some_and(may_use_id);
            is_surplus(caches, claim) || !is_connected && !is_enrolment(caches, claim)
        }
        SERVICE_HOLDER => {
            let has_other_use =
                |service: &VPCService| !service.wants_vips() || Some(service.network()) != holder.network.as_deref();
            !holder.network.as_deref().is_some_and(may_use_id)
                || caches.services.get(&holder.name).is_none_or(|service| service.readable().is_some_and(has_other_use))
        }
        DEVICE_HOLDER => {
            let has_other = |device: &VPCDevice| {
                let network = caches.networks.get(device.network()).and_then(|network| network.readable()?.ranges());
                let used = network.and_then(|ranges| devices::listed_index(device, ranges));
                Some(device.network()) != holder.network.as_deref() || used.is_some() && used != claim.spec.index
            };
            !holder.network.as_deref().is_some_and(may_use_id)
                || caches.devices.get(&holder.name).is_none_or(|device| device.readable().is_some_and(has_other))
        }
        // While the TunnelNode exists, its own controller frees these claims.
        AGENT_HOLDER => holder.owner(AGENT_HOLDER).is_none_or(|node| caches.tunnel_nodes.get(node).is_none()),
        REPLICA_HOLDER => {
            let is_unlisted = |proxy: &Proxy| {
                proxy.replicas().iter().all(|replica| Some(replica.name.as_str()) != holder.entry_name())
            };
            holder
                .owner(REPLICA_HOLDER)
                .and_then(|proxy| caches.proxies.get(proxy))
                .is_none_or(|proxy| proxy.readable().is_some_and(is_unlisted))
        }
        _ => false,
    }
}

/// Returns whether this is a second claim that its member does not use. Two relays that admit a new key at the same
/// time can each claim an address for it.
fn is_surplus(caches: &Caches, claim: &AddressClaim) -> bool {
    let (holder, key) = (&claim.spec.holder, Key::Holder(claim.spec.holder.clone()));
    if caches.claims.count(&key) < 2 {
        return false;
    }
    let network = holder.network.as_deref().and_then(|name| caches.networks.get(name));
    let ranges = network.and_then(|network| network.readable()?.ranges());
    let Some(ranges) = ranges.filter(|ranges| ranges.prefix.id() == claim.spec.network_id) else { return false };
    let tunnels = caches.tunnels.by(&key);
    let addresses = tunnels.iter().filter_map(|tunnel| tunnel.readable()?.status.as_ref()?.addresses.first());
    let used: Vec<_> = addresses.map(|text| ranges.owner_of(base_address(text)?)).collect();
    !used.is_empty() && used.iter().all(|index| index.is_some() && *index != claim.spec.index)
}

/// Returns whether the claim enrols its member in an existing TunnelNode. It checks the TunnelNode's Secret, which
/// survives a lost status. A key that lost the race for one of the `maxAgents` places is not enrolled.
fn is_enrolment(caches: &Caches, claim: &AddressClaim) -> bool {
    let (Some(id), holder) = (&claim.spec.credential, &claim.spec.holder) else { return false };
    let has_place = |node: &TunnelNode| {
        node.network().is_none_or(|network| Some(network) == holder.network.as_deref())
            && node.spec.max_agents.map(i64::from).is_none_or(|max| {
                // Counting reads no claim, and nearly always settles it.
                caches.claims.count(&Key::Credential(id.clone())) as i64 <= max
                    || (caches.claims.enrolled_before(id, holder) as i64) < max
            })
    };
    let secrets = caches.secrets.by(&Key::Credential(id.clone()));
    let mut tunnel_nodes =
        secrets.iter().filter_map(|secret| caches.tunnel_nodes.get(Owner::of(&secret.name_any())?.1));
    tunnel_nodes.any(|node| node.readable().is_none_or(has_place))
}

fn has_no_owner(caches: &Caches, secret: &str) -> bool {
    match Owner::of(secret) {
        Some((Owner::Network | Owner::NetworkAuthority, name)) => caches.networks.get(name).is_none(),
        Some((Owner::TunnelNode, name)) => caches.tunnel_nodes.get(name).is_none(),
        Some((Owner::Proxy, name)) => caches.proxies.get(name).is_none(),
        None => false,
    }
}

/// Tracks how long each object has been abandoned. It is keyed by UID and version, so any change restarts the wait.
struct Quarantine {
    length: Duration,
    since: HashMap<(Option<String>, Option<String>), Duration>,
    log_once: LogOnce,
}

impl Quarantine {
    fn new(length: Duration) -> Self {
        Self { length, since: HashMap::new(), log_once: LogOnce::default() }
    }

    async fn sweep<K: Kind>(&mut self, context: &Context, cache: &Cache<K>, abandoned: impl Fn(&Stored<K>) -> bool) {
        for object in self.due(context, cache, &abandoned) {
            // The check is repeated, because the earlier deletes took time.
            if abandoned(&object) {
                let deleted = cache.delete(object.meta(), Only::ThisVersion).await;
                self.report(
                    deleted.inspect(|()| tracing::debug!(kind = &*K::kind(&()), name = object.name_any(), "freed")),
                );
            }
        }
    }

    /// Returns the objects that have been abandoned for the whole quarantine period.
    fn due<K: Kind>(
        &mut self,
        context: &Context,
        cache: &Cache<K>,
        abandoned: impl Fn(&Stored<K>) -> bool,
    ) -> Vec<Arc<Stored<K>>> {
        let (now, earlier) = (context.clock.now(), std::mem::take(&mut self.since));
        let due = cache.iter().filter(|object| abandoned(object)).filter(|object| {
            // The key includes the UID, because a restored etcd can reuse a version for another object.
            let version = (object.uid(), object.resource_version());
            let since = earlier.get(&version).copied().unwrap_or(now);
            self.since.insert(version, since);
            now.saturating_sub(since) >= self.length
        });
        due.collect()
    }

    fn report(&mut self, outcome: Result<(), ApiError>) {
        match outcome {
            Ok(()) | Err(ApiError::Stale) => {}
            Err(error) => self.log_once.raise(&error.to_string()),
        }
    }
}
