//! Defines the VPCUser resource, which records a person or a job that has joined through an identity provider.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};
use vpc_types::{key::sha256_hex, labels};

/// The most machines that a VPCUser's status lists.
pub const MAX_LISTED_MACHINES: usize = 32;

/// Who the user is, and whether they are revoked.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "vpc.apoxy.dev",
    version = "v1alpha1",
    kind = "VPCUser",
    status = "VPCUserStatus",
    category = "vpc",
    doc = "A person or a job that has joined through an identity provider. The manager makes it, and names it by a hash of \
           the issuer and the subject.",
    printcolumn(name = "User", type_ = "string", json_path = ".spec.name"),
    printcolumn(name = "Issuer", type_ = "string", json_path = ".spec.issuer"),
    printcolumn(name = "Revoked", type_ = "date", json_path = ".spec.revokedAt"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct VPCUserSpec {
    /// The user's identity.
    #[serde(flatten)]
    pub user: User,
    /// In every network, only a token whose auth_time is later than this admits the user. Removing it lifts the bar.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revoked_at: Option<Time>,
}

/// A user of an identity provider.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct User {
    /// The provider's issuer.
    pub issuer: String,
    /// The sub claim. Together with the issuer it identifies the user.
    pub subject: String,
    /// The value of the provider's usernameClaim, or else the subject. It may change.
    pub name: String,
}

/// Where the user has joined from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct VPCUserStatus {
    /// Up to 32 machines, the one that was seen last first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub machines: Vec<Machine>,
}

/// One key with which a user has joined a network.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    /// The name that the member joined under.
    pub name: String,
    /// The VPCNetwork that it joined.
    pub network: String,
    /// The member's vpc.apoxy.dev/agent-instance label.
    pub key_hash: String,
    /// When it last left. While it is connected, a time when it joined or renewed.
    pub last_seen: Time,
}

impl User {
    /// Returns the name of the user's VPCUser.
    pub fn id(&self) -> String {
        // An issuer is a URL, and so has no space.
        format!("user-{}", &sha256_hex(format!("{} {}", self.issuer, self.subject).as_bytes())[..32])
    }
}

impl VPCUser {
    /// Builds a user's record, with the required name and the backup label.
    pub fn of(user: User, revoked_at: Option<Time>) -> Self {
        let mut record = Self::new(&user.id(), VPCUserSpec { user, revoked_at });
        record.metadata.labels = Some(labels::from_pairs([(labels::BACKUP, "true")]));
        record
    }

    /// Returns the machines in the status.
    pub fn machines(&self) -> &[Machine] {
        self.status.as_ref().map_or(&[], |status| &status.machines)
    }
}

/// Returns whether two names of users are the same. The case of an email address does not matter.
pub fn is_same_name(one: &str, other: &str) -> bool {
    one == other || one.contains('@') && one.eq_ignore_ascii_case(other)
}
