//! Gives IPv4 addresses, as they become free, to connected members that joined while the IPv4 range was exhausted.
//!
//! The manager claims a new address index for the member. Its relays see the claim and make it rejoin, and the sweeper
//! frees the old claim. Relays do not make these claims, because all their waiting members would race for each address.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;
use tokio::sync::Notify;
use vpc_api::{
    claim::{AddressClaim, AddressClaimSpec, MEMBER_HOLDER, claim_name},
    network::VPCNetwork,
    tunnel::Tunnel,
};
use vpc_k8s::{
    cache_task,
    index::Key,
    objects::{Readable, Result},
};
use vpc_types::{
    address::{Ranges, rotated},
    key::seed_of,
};

use super::caches::Caches;

/// The pause between passes, which are costly because each lists all claims.
const PAUSE: Duration = Duration::from_secs(1);

pub async fn keep(caches: Caches) -> anyhow::Result<()> {
    let changed = Arc::new(Notify::new());
    let (on_free, on_join) = (changed.clone(), changed.clone());
    let _subscriptions = [
        caches.claims.subscribe(move |change| {
            if change.new.is_none() {
                on_free.notify_one();
            }
        }),
        caches.tunnels.subscribe(move |change| {
            let has_one_family =
                |tunnel: &Tunnel| tunnel.status.as_ref().filter(|it| it.addresses.len() == 1).map(drop);
            if change.alters(has_one_family) {
                on_join.notify_one();
            }
        }),
    ];
    let pass = async || {
        for network in caches.networks.all() {
            if let Some(ranges) = network.readable().and_then(VPCNetwork::ranges) {
                renumber(&caches, &network.name_any(), ranges).await?;
            }
        }
        Ok(())
    };
    cache_task::on_each_change(&changed, PAUSE, pass).await
}

/// Claims free IPv4 addresses for a network's waiting members, starting with the one that has waited longest.
async fn renumber(caches: &Caches, network: &str, ranges: Ranges) -> Result<()> {
    let claims = &caches.claims;
    let is_waiting = |AddressClaim { spec: AddressClaimSpec { holder, index, .. }, .. }: &AddressClaim| {
        index.is_some_and(|index| ranges.ipv4_of(index).is_none())
            && (holder.kind.as_str(), holder.network.as_deref()) == (MEMBER_HOLDER, Some(network))
            && caches.tunnels.count(&Key::Holder(holder.clone())) > 0
            && !claims.is_revoked(holder)
            && claims.dual_stack_index_of(holder, ranges).is_none()
    };
    let without_ipv4 = claims.indexes_in(ranges).filter(|index| ranges.ipv4_of(*index).is_none());
    let mut waiting =
        Vec::from_iter(without_ipv4.filter_map(|index| claims.get(&claim_name(ranges.prefix.id(), Some(index)))));
    waiting.retain(|claim| claim.readable().is_some_and(is_waiting));
    waiting.sort_by_key(|claim| claim.creation_timestamp());
    for old in waiting.iter().filter_map(|claim| claim.readable()) {
        if claims.is_ipv4_exhausted(ranges) {
            break;
        }
        let at = |index| {
            let claim = AddressClaim::on(old.spec.network_id, Some(index), old.spec.holder.clone(), None);
            AddressClaim { spec: AddressClaimSpec { index: Some(index), ..old.spec.clone() }, ..claim }
        };
        if is_waiting(old) {
            let indexes = rotated(ranges.dual_stack_indexes(), seed_of(old.spec.holder.name.as_bytes()));
            claims.allocate(indexes.map(at)).await?;
        }
    }
    Ok(())
}
