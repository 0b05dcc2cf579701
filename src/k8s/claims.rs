//! Allocates all network IDs and addresses. An AddressClaim is named after what it claims, so creating it is the atomic
//! step that allocates it.

use std::collections::HashSet;

use chrono::{SecondsFormat, Utc};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Resource, ResourceExt};
use serde_json::json;
use vpc_api::{
    claim::{AddressClaim, Holder},
    tunnel_node::Enrolments,
};
use vpc_types::{
    address::{Index, Ranges},
    labels::{self, Labels},
};

use super::{
    Cluster,
    cache::{Cache, Watch},
    index::Key,
    objects::{ApiError, Readable, Result, Stored},
};

/// Limits the races that one allocation may lose. Each loss means that another holder got an address, so it is harmless
/// to give up and retry later.
const MAX_RACES: usize = 32;

pub type Claims = Cache<AddressClaim>;

pub fn watch(cluster: &Cluster) -> Watch<AddressClaim> {
    cluster.all().watch().indexed(keys).trimmed(drop_labels)
}

/// Drops the labels, which would take a third of a claim's memory. Only the backup label matters, so `None` records
/// that it is present, and an empty map that it is missing.
fn drop_labels(claim: &mut AddressClaim) {
    let has_label = claim.labels().get(labels::BACKUP).is_some_and(|value| value == "true");
    claim.metadata.labels = (!has_label).then(Labels::new);
}

/// This is valid only for a claim from the cache, whose labels `drop_labels` has replaced.
pub fn lacks_backup_label(claim: &AddressClaim) -> bool {
    claim.metadata.labels.is_some()
}

fn keys(claim: &Stored<AddressClaim>) -> Vec<Key> {
    let Some(AddressClaim { spec, .. }) = claim.readable() else { return Vec::new() };
    let in_network = spec.index.map(|_| Key::NetworkId(spec.network_id));
    let kind = &spec.holder.kind;
    let entries = spec.holder.owner(kind).map(|owner| Key::Entries { kind: kind.clone(), owner: owner.to_owned() });
    let credential = spec.credential.clone().map(Key::Credential);
    [Some(Key::Holder(spec.holder.clone())), in_network, credential, entries].into_iter().flatten().collect()
}

impl Claims {
    /// Returns the holder's claims, oldest first, so that every process picks the same one.
    pub fn held_by(&self, holder: &Holder) -> Vec<AddressClaim> {
        let mut held: Vec<_> =
            self.by(&Key::Holder(holder.clone())).iter().filter_map(|c| c.readable().cloned()).collect();
        held.sort_by_key(ResourceExt::creation_timestamp);
        held
    }

    pub fn is_revoked(&self, holder: &Holder) -> bool {
        self.held_by(holder).iter().any(|claim| claim.spec.revoked)
    }

    /// Counts the unrevoked keys that enrolled under `credential` no later than `until`, or returns `None` for zero.
    pub fn enrolments(&self, credential: &str, until: Option<&Time>) -> Option<Enrolments> {
        let claims = self.by(&Key::Credential(credential.to_owned()));
        let claims = claims.iter().filter_map(|claim| claim.readable()).filter(|claim| !claim.spec.revoked);
        let (holders, times): (HashSet<_>, Vec<_>) = claims
            .filter_map(|claim| Some((&claim.spec.holder, claim.metadata.creation_timestamp.as_ref()?)))
            .filter(|(_, made)| until.is_none_or(|until| *made <= until))
            .unzip();
        Some(Enrolments { count: holders.len() as i64, newest: times.into_iter().max()?.clone() })
    }

    /// Returns whether one of the `counted` enrolments has ended. It compares state, so a missed event does not matter.
    pub fn has_lost_enrolment(&self, credential: &str, counted: &Enrolments) -> bool {
        self.enrolments(credential, Some(&counted.newest)).map_or(0, |left| left.count) < counted.count
    }

    /// Returns whether a revoked key is still enrolled under `credential`, which means that the token must be replaced.
    pub fn has_barred_enrolment(&self, credential: &str) -> bool {
        let enrolled = self.by(&Key::Credential(credential.to_owned()));
        enrolled.iter().filter_map(|claim| claim.readable()).any(|claim| claim.spec.revoked)
    }

    /// Counts the keys in `holder`'s network that enrolled under `credential` before it. Every process computes the
    /// same order.
    pub fn enrolled_before(&self, credential: &str, holder: &Holder) -> usize {
        let mut enrolled = self.by(&Key::Credential(credential.to_owned()));
        enrolled.sort_by_key(|claim| claim.creation_timestamp());
        let claims = enrolled.iter().filter_map(|claim| claim.readable()).filter(|claim| !claim.spec.revoked);
        claims
            .map(|claim| &claim.spec.holder)
            .filter(|other| other.network == holder.network)
            .take_while(|other| *other != holder)
            .collect::<HashSet<_>>()
            .len()
    }

    /// Counts the network's claimed IPv4 addresses.
    pub fn dual_stack_count(&self, ranges: Ranges) -> usize {
        self.indexes_in(ranges).filter(|index| ranges.dual_stack_indexes().contains(&index.get())).count()
    }

    /// Returns the network's claimed indexes. They are taken from the claims' names, so no claim is read.
    pub fn indexes_in(&self, ranges: Ranges) -> impl Iterator<Item = Index> + use<> {
        let names = self.names_by(&Key::NetworkId(ranges.prefix.id()));
        names.into_iter().filter_map(|name| name.rsplit_once('-')?.1.parse::<u32>().ok()?.try_into().ok())
    }

    pub fn is_ipv4_exhausted(&self, ranges: Ranges) -> bool {
        let capacity = ranges.dual_stack_indexes().len();
        self.count(&Key::NetworkId(ranges.prefix.id())) >= capacity && self.dual_stack_count(ranges) >= capacity
    }

    /// Returns the holder's oldest index in this network that has an IPv4 address.
    pub fn dual_stack_index_of(&self, holder: &Holder, ranges: Ranges) -> Option<Index> {
        let held = self.held_by(holder).into_iter().filter(|claim| claim.spec.network_id == ranges.prefix.id());
        held.filter_map(|claim| claim.spec.index).find(|index| ranges.ipv4_of(*index).is_some())
    }

    /// Claims the first free candidate, or returns `None` if none is free.
    pub async fn allocate(&self, candidates: impl Iterator<Item = AddressClaim>) -> Result<Option<AddressClaim>> {
        let free = candidates.filter(|candidate| {
            let taken = self.get(&candidate.name_any());
            taken.is_none_or(|taken| is_held_by(&taken, &candidate.spec.holder))
        });
        for (races, candidate) in free.enumerate() {
            if races == MAX_RACES {
                return Err(ApiError::Stale);
            }
            if self.acquire(&candidate).await? {
                return Ok(Some(candidate));
            }
        }
        Ok(None)
    }

    /// Creates the claim, or renews it if its holder already has it. Returns `false` if another holder has it.
    pub async fn acquire(&self, wanted: &AddressClaim) -> Result<bool> {
        if self.renew_cached(wanted).await? {
            return Ok(true);
        }
        match self.create(wanted).await {
            Err(ApiError::Stale) => self.renew_stored(wanted).await?.ok_or(ApiError::Stale),
            result => result.map(|_| true),
        }
    }

    /// Renews the claim without ever creating it. Returns `false` if it is gone or another holder has it.
    pub async fn renew(&self, wanted: &AddressClaim) -> Result<bool> {
        Ok(self.renew_cached(wanted).await? || self.renew_stored(wanted).await? == Some(true))
    }

    async fn renew_cached(&self, wanted: &AddressClaim) -> Result<bool> {
        let cached = self.get(&wanted.name_any()).filter(|cached| is_held_by(cached, &wanted.spec.holder));
        let Some(cached) = cached else { return Ok(false) };
        match self.assign(&cached, wanted).await {
            Err(ApiError::Stale) => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Renews the claim as read from the API server, or returns `None` if it does not exist.
    async fn renew_stored(&self, wanted: &AddressClaim) -> Result<Option<bool>> {
        let Some(existing) = self.api.get(&wanted.name_any()).await? else { return Ok(None) };
        if !is_held_by(&existing, &wanted.spec.holder) {
            return Ok(Some(false));
        }
        self.assign(&existing, wanted).await.map(|()| Some(true))
    }

    /// Updates the claim from `wanted`, unless it is revoked. This changes its resourceVersion, so the manager cannot
    /// delete it after having just found it abandoned.
    pub async fn assign(&self, existing: &Stored<AddressClaim>, wanted: &AddressClaim) -> Result<()> {
        if existing.readable().is_some_and(|claim| claim.spec.revoked) {
            return Ok(());
        }
        let renew_time = Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true);
        let mut spec =
            json!({"holder": wanted.spec.holder, "credential": wanted.spec.credential, "renewTime": renew_time});
        // If another relay has already recorded the same names, its `namedSince` is kept.
        let is_recorded =
            |claim: &AddressClaim| claim.spec.names == wanted.spec.names && claim.spec.named_since.is_some();
        if !wanted.spec.names.is_empty() && !existing.readable().is_some_and(is_recorded) {
            (spec["names"], spec["namedSince"]) = (json!(wanted.spec.names), json!(wanted.spec.named_since));
        }
        let patch = json!({"metadata": {"labels": wanted.labels()}, "spec": spec});
        self.patch(existing.meta(), patch).await.map(drop)
    }
}

pub fn is_held_by(claim: &Stored<AddressClaim>, holder: &Holder) -> bool {
    claim.readable().is_some_and(|claim| claim.spec.holder == *holder)
}
