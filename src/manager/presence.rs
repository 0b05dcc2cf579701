//! Maintains a Lease for each manager that has Envoys connected. When the Lease is gone, the leader removes that
//! manager's entries from each Proxy's `status.replicas`.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Resource, ResourceExt};
use vpc_k8s::{
    cache::Cache,
    objects::{Objects, Only, Result, named},
};
use vpc_types::{key::sha256_hex, labels};

const PREFIX: &str = "vpc-manager-";
const DIGITS: usize = 16;
const LABEL: (&str, &str) = ("vpc.apoxy.dev/lease", "xds");
pub const RENEW_INTERVAL: Duration = Duration::from_secs(4);
/// A Lease expires after this much time on the `ObservedClock` without a renewal.
pub const DURATION: Duration = Duration::from_secs(15);

pub fn lease_name(manager: &str) -> String {
    format!("{PREFIX}{}", &sha256_hex(manager.as_bytes())[..DIGITS])
}

/// Recognizes these Leases by name, because a name cannot be edited as a label can.
pub fn is_lease_name(name: &str) -> bool {
    name.strip_prefix(PREFIX).is_some_and(|hash| hash.len() == DIGITS && hash.bytes().all(|b| b.is_ascii_hexdigit()))
}

pub async fn renew(leases: &Objects<Lease>, manager: &str) -> Result<()> {
    let spec = Some(LeaseSpec {
        holder_identity: Some(manager.to_owned()),
        lease_duration_seconds: Some(DURATION.as_secs() as i32),
        renew_time: Some(MicroTime(Timestamp::now())),
        ..LeaseSpec::default()
    });
    let name = lease_name(manager);
    let found = leases.get(&name).await?;
    let mut lease = Lease { metadata: found.as_ref().map_or_else(|| named(&name), |found| found.meta().clone()), spec };
    lease.labels_mut().extend(labels::from_pairs([LABEL]));
    if found.is_some() { leases.replace(&lease).await } else { leases.create(&lease).await }.map(drop)
}

/// Deletes this manager's Lease. If that fails, the Lease expires by itself.
pub async fn withdraw(leases: &Cache<Lease>, manager: &str) {
    if let Some(lease) = leases.get(&lease_name(manager)) {
        tokio::time::timeout(Duration::from_secs(2), leases.api.delete(lease.meta(), Only::ThisObject)).await.ok();
    }
}
