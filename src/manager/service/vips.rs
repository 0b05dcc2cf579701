//! A service's virtual IPs: one index of its network, claimed in its name.

use kube::ResourceExt;

use crate::{
    api::{
        claim::{Claim, Holder},
        service::Service,
    },
    cluster::{
        claims::{Claims, is_held_by},
        objects::Result,
    },
    overlay::{address::Ranges, key::seed_of},
};

/// Prefers the index in the status, then one that the service has claimed. It writes only if it must, and gives
/// nothing if the network is full.
pub async fn ensure(claims: &Claims, service: &Service, ranges: Ranges) -> Result<Vec<String>> {
    let holder = Holder::service(service.network(), &service.name_any());
    let on = |index| Claim::on(ranges.prefix.id(), Some(index), holder.clone(), None);
    let listed = service.vips().find(|vip| vip.is_ipv6()).and_then(|vip| ranges.owner_of(vip));
    let is_ours = |index: &_| claims.get(&on(*index).name_any()).is_some_and(|claim| is_held_by(&claim, &holder));
    let index = match listed.filter(is_ours) {
        Some(index) => Some(index),
        None => {
            let held = claims.held_by(&holder).into_iter().filter(|claim| claim.spec.network_id == ranges.prefix.id());
            let known = listed.into_iter().chain(held.filter_map(|claim| claim.spec.index));
            let candidates = known.chain(ranges.probe_order(seed_of(holder.name.as_bytes())));
            claims.allocate(candidates.map(on)).await?.and_then(|claim| claim.spec.index)
        }
    };
    Ok(index.into_iter().flat_map(|index| ranges.prefixes_of(index)).map(|vip| vip.network().to_string()).collect())
}
