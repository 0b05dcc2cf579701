//! Defines the VPCSession resource, which spends an identity provider's token on one key.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};

use super::user::User;

/// Whose token it is, and which key has presented it. A relay writes this.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "vpc.apoxy.dev",
    version = "v1alpha1",
    kind = "VPCSession",
    doc = "Spends an identity provider's token on one key. It is named by the token's hash, so the API server admits only \
           one for each token. With it, that key can rejoin at any relay after the token has expired.",
    printcolumn(name = "User", type_ = "string", json_path = ".spec.user.name"),
    printcolumn(name = "Network", type_ = "string", json_path = ".spec.network"),
    printcolumn(name = "Member", type_ = "string", json_path = ".spec.member"),
    printcolumn(name = "Renews", type_ = "boolean", json_path = ".spec.renews"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct VPCSessionSpec {
    /// The VPCNetwork that the token was presented for.
    pub network: String,
    /// The name of the network's identity provider whose key has signed the token.
    pub provider: String,
    /// Whom the token is about.
    pub user: User,
    /// The name that the member joined under.
    pub member: String,
    /// The member's vpc.apoxy.dev/agent-instance label.
    pub key_hash: String,
    /// Whether the member has a refresh token.
    #[serde(default)]
    pub renews: bool,
    /// The token's iat claim.
    pub issued_at: Time,
    /// The token's auth_time claim, or else that of the same member's previous token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub authenticated_at: Option<Time>,
    /// When the token itself stops being valid. Until then, this record keeps it from other keys.
    pub token_expires_at: Time,
    /// The token's nonce claim, which the member's next token may repeat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nonce: Option<String>,
}
