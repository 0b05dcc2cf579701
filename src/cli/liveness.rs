//! Reads the Leases to tell whether a manager leads and which relays run. Conditions cannot show this, because only a
//! running manager updates them.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::ResourceExt;
use tokio::time::{Instant, sleep};
use vpc_api::lease::{RelayLease, relay_of};
use vpc_k8s::{Cluster, objects::Result};

use super::session::MANAGER;

/// This is three times the leader's renewal interval.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(6);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Liveness {
    /// A manager leads, so conditions are current.
    #[default]
    Led,
    Unled {
        cause: String,
        cure: String,
        /// The relays that still renew their Lease, or `None` if the user cannot read the Leases.
        running_relays: Option<BTreeSet<String>>,
    },
    /// The leader's Lease cannot be read, for the given reason.
    Unknown(String),
}

pub enum Leader {
    Leads(String),
    /// No manager leads, for the given reason.
    Absent(String),
}

/// The evidence required that the leader is alive. The local clock may be wrong, so an old timestamp alone never shows
/// that the leader is dead.
#[derive(Clone, Copy, PartialEq)]
pub enum Proof {
    /// The Lease must be seen to change.
    Renewal,
    /// A recent timestamp is also accepted, which avoids waiting for a renewal.
    Timestamp,
}

/// Returns the liveness, and the leader's state for `doctor`. It waits up to `RENEWAL_TIMEOUT` for proof of a leader.
pub async fn observe(cluster: &Cluster, namespace: &str, proof: Proof) -> (Liveness, Result<Leader>) {
    let (leader, first) = tokio::join!(leader(cluster, namespace, proof), relay_leases(cluster, namespace));
    let liveness = match &leader {
        Ok(Leader::Leads(_)) => Liveness::Led,
        Ok(Leader::Absent(cause)) => Liveness::Unled {
            cause: cause.clone(),
            cure: manager_cure(namespace),
            running_relays: running_relays(cluster, namespace, first).await.ok(),
        },
        Err(error) => Liveness::Unknown(error.to_string()),
    };
    (liveness, leader)
}

pub fn manager_cure(namespace: &str) -> String {
    format!(
        "see the manager's log, with the chart `kubectl -n {namespace} logs deployment/{MANAGER}`, or pass -n if it runs in another namespace"
    )
}

async fn leader(cluster: &Cluster, namespace: &str, proof: Proof) -> Result<Leader> {
    let (deadline, mut first) = (Instant::now() + RENEWAL_TIMEOUT, None);
    loop {
        let Some(lease) = cluster.within::<Lease>(namespace).get(MANAGER).await? else {
            return Ok(Leader::Absent(format!("no manager has ever led: there is no Lease {namespace}/{MANAGER}")));
        };
        let LeaseSpec { holder_identity, renew_time, .. } = lease.0.ok().and_then(|it| it.spec).unwrap_or_default();
        let is_renewed = *first.get_or_insert(renew_time.clone()) != renew_time
            || proof == Proof::Timestamp && is_within(&renew_time, RENEWAL_TIMEOUT);
        match holder_identity.filter(|holder| !holder.is_empty()) {
            Some(holder) if is_renewed => return Ok(Leader::Leads(holder)),
            _ if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
            Some(holder) => {
                let cause = format!("{holder} has stopped renewing its Lease, and no other manager leads");
                return Ok(Leader::Absent(cause));
            }
            None => return Ok(Leader::Absent("no manager leads".to_owned())),
        }
    }
}

/// Returns the names of the running relays. Relays renew too rarely to wait for, so a Lease that has not changed since
/// `first` is judged by its timestamp.
async fn running_relays(
    cluster: &Cluster,
    namespace: &str,
    first: Result<Vec<RelayLease>>,
) -> Result<BTreeSet<String>> {
    let (first, leases) = (first?, relay_leases(cluster, namespace).await?);
    let is_alive = |lease: &&RelayLease| {
        let is_as_before = |old: &RelayLease| old.uid() == lease.uid() && old.spec == lease.spec;
        let is_current = !first.iter().any(is_as_before) || is_within(&lease.spec.renew_time, lease.spec.duration());
        is_current && !lease.is_holder_dead()
    };
    Ok(leases.iter().filter(is_alive).filter_map(|lease| relay_of(&lease.name_any()).map(str::to_owned)).collect())
}

/// Lists the relays' Leases in all namespaces if permitted, since relays may run in a different one than the manager.
async fn relay_leases(cluster: &Cluster, namespace: &str) -> Result<Vec<RelayLease>> {
    let leases = match cluster.everywhere::<RelayLease>().list().await {
        Ok(leases) => leases,
        Err(_) => cluster.within(namespace).list().await?,
    };
    Ok(leases.into_iter().filter_map(|lease| lease.0.ok()).collect())
}

fn is_within(time: &Option<MicroTime>, limit: Duration) -> bool {
    time.as_ref().is_some_and(|time| time.0.duration_until(Timestamp::now()).unsigned_abs() <= limit)
}
