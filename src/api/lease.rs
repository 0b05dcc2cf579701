//! Defines the Lease resource that relays renew as a heartbeat.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{CustomResource, KubeSchema, ResourceExt};
use serde::{Deserialize, Serialize};

const RELAY_PREFIX: &str = "relay-";
/// The annotation that holds a [`Suspicion`]. Only relays write it.
pub const SUSPICION: &str = "vpc.apoxy.dev/suspicion";

/// The fields of a coordination.k8s.io Lease.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "coordination.apoxy.dev",
    version = "v1",
    kind = "Lease",
    root = "RelayLease",
    namespaced,
    shortname = "vpclease",
    category = "vpc",
    doc = "A relay's heartbeat, named relay-<name>. \
           It has a group of its own so that a relay's rights never reach the manager's leader Lease.",
    printcolumn(name = "Holder", type_ = "string", json_path = ".spec.holderIdentity"),
    printcolumn(name = "Renewed", type_ = "date", json_path = ".spec.renewTime"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct LeaseSpec {
    /// The process that renews the Lease.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder_identity: Option<String>,
    /// For information. The manager goes by its own --relay-lease-duration.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease_duration_seconds: Option<i32>,
    /// When the holder took the Lease.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub acquire_time: Option<MicroTime>,
    /// When the holder last renewed the Lease.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renew_time: Option<MicroTime>,
    /// How often the holder has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease_transitions: Option<i32>,
}

impl LeaseSpec {
    /// Returns how long other relays wait for a renewal.
    pub fn duration(&self) -> Duration {
        Duration::from_secs(self.lease_duration_seconds.map_or(40, |seconds| seconds.max(1) as u64))
    }
}

/// Records that another relay cannot reach the Lease's holder, and asks the holder to renew at once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Suspicion {
    /// The name of the relay that wrote the suspicion.
    pub by: String,
    /// The Lease's `renewTime` when the suspicion was raised, so that any renewal ends the suspicion.
    pub renew_time: Option<MicroTime>,
    /// Whether the holder has failed to renew, and no other relay has reported that it is alive.
    pub confirmed: bool,
}

impl RelayLease {
    /// Returns the suspicion in the Lease's annotation, unless it is malformed or the Lease has been renewed since.
    pub fn suspicion(&self) -> Option<Suspicion> {
        let suspicion: Suspicion = serde_json::from_str(self.annotations().get(SUSPICION)?).ok()?;
        (suspicion.renew_time == self.spec.renew_time).then_some(suspicion)
    }

    /// Returns whether another relay has confirmed a suspicion since the last renewal. It does not check for expiry.
    pub fn is_holder_dead(&self) -> bool {
        self.suspicion().is_some_and(|suspicion| suspicion.confirmed)
    }
}

/// Returns the name of a relay's Lease, which is `relay-<name>`.
pub fn lease_name(relay: &str) -> String {
    format!("{RELAY_PREFIX}{relay}")
}

/// Returns the name of the relay that a Lease belongs to, or `None` if `lease_name` does not start with `relay-`.
pub fn relay_of(lease_name: &str) -> Option<&str> {
    lease_name.strip_prefix(RELAY_PREFIX)
}
