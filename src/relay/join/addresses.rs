//! Finds or claims a member's index, which determines its overlay addresses.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use tokio::{sync::Semaphore, time::timeout};
use vpc_api::claim::{AddressClaim, Holder};
use vpc_k8s::{
    claims::Claims,
    index::Key,
    objects::{Readable, Stored},
};
use vpc_protocol::control::{Reason, Refusal};
use vpc_runtime::{in_progress::InProgress, logging::LogOnce};
use vpc_types::{address::Index, key::PublicKey};

use super::admission::{Admission, Issuer};
use crate::members::revocation;

/// This limit protects the API server when all members reconnect at once.
const PARALLEL_CALLS: usize = 32;
/// A pod may hold this many addresses, though it needs only one. Without a limit, it could exhaust its network's range.
const MAX_PER_POD: usize = 8;
/// A returning member waits at most this long for the API server to renew its claim.
const RENEW_TIMEOUT: Duration = Duration::from_secs(2);
/// This timeout is shorter than the time after which an agent gives up on a silent relay.
const ALLOCATE_TIMEOUT: Duration = Duration::from_secs(12);

pub struct Addresses {
    claims: Arc<Claims>,
    max_per_credential: usize,
    calls: Semaphore,
    allocating: InProgress<String>,
    log_once: parking_lot::Mutex<LogOnce>,
}

/// The index and the name seniority that a member's AddressClaim records.
#[derive(Clone, Copy)]
pub struct Claimed {
    pub index: Index,
    pub named_since: Timestamp,
}

pub fn claim_for(admission: &Admission, Claimed { index, named_since }: Claimed) -> AddressClaim {
    let mut claim = AddressClaim::on(
        admission.ranges.prefix.id(),
        Some(index),
        holder(admission),
        Some(admission.token_id.clone()),
    );
    (claim.spec.names, claim.spec.named_since) = (admission.dns_names(), Some(MicroTime(named_since)));
    claim
}

/// Refuses a key that is revoked, or that is not among the first `max_agents` keys to enrol with its TunnelNode.
pub fn check_enrolment(claims: &Claims, admission: &Admission, max_agents: Option<usize>) -> Result<(), Refusal> {
    if claims.is_revoked(&holder(admission)) {
        return Err(revocation::key_revoked());
    }
    let (Some(max), Some(node)) = (max_agents, admission.tunnel_node()) else { return Ok(()) };
    if claims.enrolled_before(&admission.token_id, &holder(admission)) < max {
        return Ok(());
    }
    let cure = "raise its spec.maxAgents, or run `kubectl vpc revoke --member` for one that is gone for good";
    Err(Reason::LimitReached.because(format!("TunnelNode {node} has enrolled its limit of {max} agents: {cure}")))
}

fn holder(admission: &Admission) -> Holder {
    match admission.device() {
        Some(device) => Holder::device(&admission.network, device),
        None => Holder::member(&admission.network, &admission.key.instance()),
    }
}

impl Addresses {
    pub fn new(claims: Arc<Claims>, max_per_credential: usize) -> Self {
        let calls = Semaphore::new(PARALLEL_CALLS);
        Self { claims, max_per_credential, calls, allocating: InProgress::default(), log_once: Default::default() }
    }

    /// Returns the IDs of the credentials with which a key has joined this network. For a TunnelNode's credential, this
    /// record is the key's enrolment.
    pub fn credentials_of(&self, network: &str, key: PublicKey) -> Vec<String> {
        let held = self.claims.held_by(&Holder::member(network, &key.instance()));
        held.into_iter().filter_map(|claim| claim.spec.credential).collect()
    }

    /// In a rush, a cached claim is trusted as it is when the API fails. The Tunnel controller checks it later.
    pub async fn index_for(
        &self,
        admission: &Admission,
        max_agents: Option<usize>,
        is_rush: bool,
    ) -> Result<Claimed, Refusal> {
        check_enrolment(&self.claims, admission, max_agents)?;
        if admission.device().is_some() {
            // The manager claims a device's addresses, since its file needs them before it first connects.
            let unclaimed = || Reason::Unavailable.because("the device has no address: see that vpc-manager runs");
            return Ok(Claimed { index: self.held(admission).ok_or_else(unclaimed)?, named_since: Timestamp::now() });
        }
        let is_enrolled = admission.tunnel_node().is_some()
            && self.credentials_of(&admission.network, admission.key).contains(&admission.token_id);
        // Without this check, a key that has just lost its enrolment could enrol again with its old token.
        let is_token_outdated = |counted| self.claims.has_lost_enrolment(&admission.token_id, counted);
        let has_barred = || admission.tunnel_node().is_some() && self.claims.has_barred_enrolment(&admission.token_id);
        if !is_enrolled && (admission.enrolments.as_ref().is_some_and(is_token_outdated) || has_barred()) {
            let cure = "copy the new one from the TunnelNode's Secret, once vpc-manager has written it";
            return Err(
                Reason::Unavailable.because(format!("an enrolment has ended, so the token is being replaced: {cure}"))
            );
        }
        let index = match self.held(admission) {
            Some(index) if is_rush || self.reclaim(admission, index, is_enrolled).await => index,
            Some(_) if is_enrolled => return Err(revocation::enrolment_deleted()),
            _ => {
                let claimed = self.allocate(admission).await?;
                // Another relay may have just claimed an index for this key. If so, the cache shows that claim by now.
                self.held(admission).unwrap_or(claimed)
            }
        };
        // The limit is checked again, because another key may have enrolled at the same moment.
        check_enrolment(&self.claims, admission, max_agents)
            .map(|()| Claimed { index, named_since: self.named_since(admission) })
    }

    /// Returns the time since which the member has asked for its names. It restarts when the member changes its name.
    fn named_since(&self, admission: &Admission) -> Timestamp {
        let (held, names) = (self.claims.held_by(&holder(admission)), admission.dns_names());
        held.iter().filter_map(|claim| claim.seniority(&names)).min().unwrap_or_else(Timestamp::now)
    }

    /// Returns the index that the key already holds. If it holds several, every relay picks the same one: the oldest,
    /// preferring those with an IPv4 address.
    pub fn held(&self, admission: &Admission) -> Option<Index> {
        let held = self.claims.held_by(&holder(admission));
        // A claim from before the network was recreated may lie outside its new IPv4 range.
        let fits = |claim: &&AddressClaim| {
            claim.spec.index.is_some_and(|index| admission.ranges.ipv4_of(index).is_some())
                || claim.spec.credential.as_ref() == Some(&admission.token_id)
        };
        let indexes = held.iter().filter(fits).filter(|claim| claim.spec.network_id == admission.ranges.prefix.id());
        indexes.filter_map(|claim| claim.spec.index).min_by_key(|index| admission.ranges.ipv4_of(*index).is_none())
    }

    /// Renews a cached claim, and returns whether the member may keep it. A deleted enrolment is not recreated. If the
    /// API fails, the cache is trusted, so that an outage does not lock out members that had an address.
    async fn reclaim(&self, admission: &Admission, index: Index, is_enrolled: bool) -> bool {
        let wanted = claim_for(admission, Claimed { index, named_since: self.named_since(admission) });
        let renew = async {
            let _call = self.calls.acquire().await;
            if is_enrolled { self.claims.renew(&wanted).await } else { self.claims.acquire(&wanted).await }
        };
        !matches!(timeout(RENEW_TIMEOUT, renew).await, Ok(Ok(false)))
    }

    async fn allocate(&self, admission: &Admission) -> Result<Index, Refusal> {
        let is_pod = matches!(admission.issuer, Issuer::Account(..));
        let limit = if is_pod { MAX_PER_POD.min(self.max_per_credential) } else { self.max_per_credential };
        let credential = Key::Credential(admission.token_id.clone());
        // The pod of a gateway or a node joins many networks, so only its claims in this network count.
        let is_here = |claim: &&Arc<Stored<AddressClaim>>| {
            claim.readable().is_some_and(|claim| claim.spec.network_id == admission.ranges.prefix.id())
        };
        let held = if is_pod {
            self.claims.by(&credential).iter().filter(is_here).count()
        } else {
            self.claims.count(&credential)
        };
        let _ticket = self.allocating.take(format!("{} {}", admission.network, admission.token_id), limit.saturating_sub(held)).ok_or_else(|| {
            let cure = if is_pod { "keep the agent's --state-dir" } else { "raise the relay's --max-claims-per-credential" };
            Reason::LimitReached.because(format!(
                "this credential holds its limit of {limit} addresses: wait for unused ones to leave quarantine, or {cure}"
            ))
        })?;
        let allocate = async {
            let _call = self.calls.acquire().await;
            let (indexes, named_since) =
                (admission.ranges.probe_order(admission.key.seed()), self.named_since(admission));
            self.claims.allocate(indexes.map(|index| claim_for(admission, Claimed { index, named_since }))).await
        };
        match timeout(ALLOCATE_TIMEOUT, allocate).await {
            Ok(Ok(claim)) => claim
                .and_then(|claim| claim.spec.index)
                .ok_or_else(|| Reason::LimitReached.because("the network has no free address")),
            failure => {
                let cause = failure
                    .ok()
                    .and_then(Result::err)
                    .map_or("the Kubernetes API is too slow".to_owned(), |error| error.to_string());
                self.log_once.lock().raise(&format!("cannot claim an address: {cause}"));
                Err(Reason::Unavailable
                    .because("the relay cannot claim an address from the Kubernetes API: see the relay's log"))
            }
        }
    }
}
