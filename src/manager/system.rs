//! Allocates addresses in the system network (ID 0) for TunnelNodes' agents and Proxies' replicas.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    ops::Range,
};

use anyhow::Context;
use ipnet::Ipv4Net;
use kube::{Resource, ResourceExt};
use vpc_api::claim::{AddressClaim, Holder};
use vpc_k8s::{
    claims::{Claims, is_held_by},
    index::Key,
    objects::{Only, Readable, Result},
};
use vpc_types::{
    address::{ID_LIMIT, Index, Overlay, Ranges, rotated},
    key::seed_of,
};

/// Returns the agents' address ranges. Each index below 65,536 stands for a /96 in the overlay's first /80, and for an
/// IPv4 address in the shared range of RFC 6598.
pub fn agent_ranges(overlay: Overlay) -> Ranges {
    Ranges { prefix: overlay.network(0), ipv4: Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 16) }
}

/// The replicas' indexes, which lie above the agents'. Each stands for a /128 in the overlay's first /96, which no
/// agent gets.
pub const REPLICA_INDEXES: Range<u32> = 1 << 16..ID_LIMIT;

pub fn replica_address(overlay: Overlay, index: Index) -> Ipv6Addr {
    (overlay.network(0).net().network().to_bits() + u128::from(index.get())).into()
}

pub fn replica_index(overlay: Overlay, address: &str) -> Option<Index> {
    let offset =
        address.parse::<Ipv6Addr>().ok()?.to_bits().checked_sub(overlay.network(0).net().network().to_bits())?;
    u32::try_from(offset).ok().filter(|index| REPLICA_INDEXES.contains(index))?.try_into().ok()
}

/// Returns an index that is claimed for `holder`. It prefers `listed`, the index in the status, then one that the
/// holder has already claimed, and writes a claim only if needed.
pub async fn claim(claims: &Claims, holder: Holder, listed: Option<Index>, pool: Range<u32>) -> anyhow::Result<Index> {
    let on = |index| AddressClaim::on(0, Some(index), holder.clone(), None);
    if let Some(index) =
        listed.filter(|index| claims.get(&on(*index).name_any()).is_some_and(|claim| is_held_by(&claim, &holder)))
    {
        return Ok(index);
    }
    let held = claims.held_by(&holder).into_iter().filter_map(|claim| claim.spec.index);
    let candidates = listed.into_iter().chain(held).chain(rotated(pool, seed_of(holder.name.as_bytes())));
    claims
        .allocate(candidates.map(on))
        .await?
        .and_then(|claim| claim.spec.index)
        .context("the system network has no free address")
}

/// Frees the addresses of the status entries of `owner` for whose name `is_gone` returns true.
pub async fn release(claims: &Claims, kind: &str, owner: &str, is_gone: impl Fn(&str) -> bool) -> Result<()> {
    for claim in claims.by(&Key::Entries { kind: kind.to_owned(), owner: owner.to_owned() }) {
        if claim.readable().and_then(|claim| claim.spec.holder.entry_name()).is_some_and(&is_gone) {
            claims.delete(claim.meta(), Only::ThisVersion).await?;
        }
    }
    Ok(())
}
