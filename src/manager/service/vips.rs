//! Allocates a service's virtual IPs by claiming an address index of its network.
//!
//! A service that was created while IPv4 was exhausted later claims a second index for IPv4, so that its IPv6 address
//! never changes.

use std::net::IpAddr;

use kube::ResourceExt;
use vpc_api::{
    claim::{AddressClaim, Holder},
    service::VPCService,
};
use vpc_k8s::{
    claims::{Claims, is_held_by},
    objects::Result,
};
use vpc_types::{
    address::{Index, Ranges, rotated},
    key::seed_of,
};

/// Returns the service's virtual IPs, or none if the network is full. It prefers the indexes in the status, then those
/// that the service has already claimed, and writes a claim only if needed.
pub async fn ensure(claims: &Claims, service: &VPCService, ranges: Ranges) -> Result<Vec<String>> {
    let holder = Holder::service(service.network(), &service.name_any());
    let (seed, has_ipv4) = (seed_of(holder.name.as_bytes()), |index: &Index| ranges.ipv4_of(*index).is_some());
    let listed =
        |is_ipv4| service.vips().find(|vip| vip.is_ipv4() == is_ipv4).and_then(|vip: IpAddr| ranges.owner_of(vip));

    let held = claims.held_by(&holder).into_iter().filter(|claim| claim.spec.network_id == ranges.prefix.id());
    let mut held: Vec<_> = held.filter_map(|claim| claim.spec.index).collect();
    // Of two indexes, the one without IPv4 is the original. A restore keeps neither the status nor the claims' ages.
    held.sort_by_key(has_ipv4);
    let others = held.into_iter().chain(ranges.probe_order(seed));
    let Some(first) = claim(claims, &holder, ranges, listed(false), others).await? else { return Ok(Vec::new()) };

    let known = listed(true).or(Some(first).filter(has_ipv4)).or_else(|| claims.dual_stack_index_of(&holder, ranges));
    let mut second = None;
    if known.is_some() || !claims.is_ipv4_exhausted(ranges) {
        let others = [first].into_iter().filter(has_ipv4).chain(rotated(ranges.dual_stack_indexes(), seed));
        second = if known == Some(first) { known } else { claim(claims, &holder, ranges, known, others).await? };
    }
    let ipv4 = second.and_then(|index| ranges.ipv4_of(index)).map(|vip| vip.to_string());
    Ok([ranges.ipv6_of(first).to_string()].into_iter().chain(ipv4).collect())
}

async fn claim(
    claims: &Claims,
    holder: &Holder,
    ranges: Ranges,
    known: Option<Index>,
    others: impl Iterator<Item = Index>,
) -> Result<Option<Index>> {
    let on = |index| AddressClaim::on(ranges.prefix.id(), Some(index), holder.clone(), None);
    if known.is_some_and(|index| claims.get(&on(index).name_any()).is_some_and(|claim| is_held_by(&claim, holder))) {
        return Ok(known);
    }
    Ok(claims.allocate(known.into_iter().chain(others).map(on)).await?.and_then(|claim| claim.spec.index))
}
