use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};

const RELAY_PREFIX: &str = "relay-";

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
    /// How long other relays wait for a renewal.
    pub fn duration(&self) -> Duration {
        Duration::from_secs(self.lease_duration_seconds.map_or(40, |seconds| seconds.max(1) as u64))
    }
}

pub fn lease_name(relay: &str) -> String {
    format!("{RELAY_PREFIX}{relay}")
}

pub fn relay_of(lease_name: &str) -> Option<&str> {
    lease_name.strip_prefix(RELAY_PREFIX)
}
