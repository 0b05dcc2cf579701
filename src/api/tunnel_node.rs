//! Defines the TunnelNode resource, an identity with which one or more machines join a network.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};
use vpc_types::labels::Labels;

use super::{
    common::{NameRef, is_duration, is_expiry, name_is_dns_label, names_a_network},
    condition::Condition,
    grant::Grant,
    network::{Credentials, EgressGateway},
};

/// The finalizer that keeps a deleted TunnelNode until the manager has cleaned up after it.
pub const FINALIZER: &str = "apiserver.apoxy.dev/finalizer";
/// The most agents that a TunnelNode's status lists.
pub const MAX_LISTED_AGENTS: usize = 1000;

/// Returns the prefix of a TunnelNode's credential IDs, which makes a copied Secret or status invalid for any other
/// one.
///
/// Only the operator's own programs need this.
pub fn credential_prefix(node: &str) -> String {
    format!("node:{node}:")
}

/// Returns the name of the TunnelNode that a credential ID belongs to.
///
/// Only the operator's own programs need this.
pub fn node_of_credential(id: &str) -> Option<&str> {
    Some(id.strip_prefix("node:")?.split_once(':')?.0)
}

/// Where the machine may join, and as what.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "core.apoxy.dev",
    version = "v1alpha",
    kind = "TunnelNode",
    status = "TunnelNodeStatus",
    shortname = "vpcnode",
    category = "vpc",
    doc = "An identity for one machine, or a group of them. Its token enrols an agent's key, which admits it from then on.",
    validation = name_is_dns_label(),
    printcolumn(name = "Network", type_ = "string", json_path = ".spec.networkRef.name"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Connected", type_ = "string", json_path = ".status.conditions[?(@.type==\"Connected\")].status"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct TunnelNodeSpec {
    /// The VPCNetwork that its agents join. Without one, they are refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = names_a_network())]
    pub network_ref: Option<NameRef>,
    /// The labels and routes that its agents may have.
    #[serde(flatten)]
    pub grant: Grant,
    /// The person whom it is for, as Tunnels and `kubectl vpc` show. `kubectl vpc connect` sets it, and `revoke --user` finds it by this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub user: Option<String>,
    /// How many keys may be enrolled, connected or not. Revoking a key, or deleting its AddressClaim, frees its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_agents: Option<i32>,
    /// When its agents stop being admitted, enrolled ones too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = is_expiry())]
    pub expires_at: Option<Time>,
    /// Deletes the TunnelNode this long after its last agent, or its network, has gone. One that has never connected stays.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 32))]
    #[x_kube(validation = is_duration())]
    pub ttl_after_disconnect: Option<String>,
    /// Whether its agents may offer a default route, if their network allows any. Absent leaves it to allowedRoutes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub egress_gateway: Option<EgressGateway>,
}

/// Its credential, and who uses it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct TunnelNodeStatus {
    /// The ready relays that serve its network, as host:port.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// Its token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials: Option<Credentials>,
    /// A token whose iat is lower enrols nobody. It rises whenever an enrolment ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_valid_from: Option<i64>,
    /// Its enrolments, as last counted. If one of them ends, the token is replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enrolments: Option<Enrolments>,
    /// Up to 1,000 of its agents. One that has left stays for the manager's --relay-grace-period.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub agents: Vec<Agent>,
    /// Ready, Connected and FieldsIgnored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

/// A summary of the keys that are enrolled with a TunnelNode.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct Enrolments {
    /// How many keys are enrolled.
    pub count: i64,
    /// When the newest of their AddressClaims was made.
    pub newest: Time,
}

/// One agent that has joined with the TunnelNode.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Agent {
    /// The agent's name.
    pub name: String,
    /// When it connected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connected_at: Option<Time>,
    /// Its address outside the overlay, if whoever wrote the entry gave one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub private_address: Option<String>,
    /// Its first address, the base of an IPv6 /96. An entry without one gets addresses of the system network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent_address: Option<String>,
    /// Its further addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub agent_addresses: Vec<String>,
    /// The labels that it was given or has declared.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

impl TunnelNode {
    /// Returns the name of the VPCNetwork that the agents join, if the spec names one.
    pub fn network(&self) -> Option<&str> {
        self.spec.network_ref.as_ref().map(|network| network.name.as_str())
    }

    /// Returns the agents in the status, or an empty slice if there is no status.
    pub fn agents(&self) -> &[Agent] {
        self.status.as_ref().map_or(&[], |status| &status.agents)
    }
}
