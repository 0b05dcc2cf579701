//! Defines the Tunnel resource, which records one connection of a member to a relay.

use kube::{CustomResource, KubeSchema, ResourceExt};
use serde::{Deserialize, Serialize};
use vpc_types::{
    closed_port::ClosedPort,
    credential::{DEVICE, IDENTITY_PROVIDER, NETWORK_TOKEN, SERVICE_ACCOUNT, TUNNEL_NODE},
    domain::DomainPattern,
    labels::{self, Labels},
    names::{DEVICE_SUBDOMAIN, MEMBER_SUBDOMAIN, NODE_SUBDOMAIN, POD_SUBDOMAIN, name_of_users_member, shorten},
    probe::ProbeResult,
};

use super::common::NameRef;

/// Who is connected, and where. The relay writes this.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "vpc.apoxy.dev",
    version = "v1alpha1",
    kind = "Tunnel",
    status = "TunnelStatus",
    shortname = "vpctun",
    category = "vpc",
    doc = "One connection of a member to a relay. It ends with the connection, and VPCServices select it by its labels.",
    selectable = ".spec.networkRef.name",
    selectable = ".spec.relayRef.name",
    printcolumn(name = "Network", type_ = "string", json_path = ".spec.networkRef.name"),
    printcolumn(name = "Relay", type_ = "string", json_path = ".spec.relayRef.name"),
    printcolumn(name = "Addresses", type_ = "string", json_path = ".status.addresses"),
    printcolumn(name = "User", type_ = "string", json_path = ".spec.identity.user"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct TunnelSpec {
    /// The VPCNetwork that the member joined.
    pub network_ref: NameRef,
    /// The Relay that holds the connection.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relay_ref: Option<NameRef>,
    /// The member's WireGuard public key, in base64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public_key: Option<String>,
    /// How the member was admitted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<Identity>,
    /// The member's pod, if that has the network's label. The member is ready only while the pod's containers are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_ref: Option<PodRef>,
    /// The zone that the member has declared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// The node that the member has declared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
}

/// Identifies a member's pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct PodRef {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The pod's UID.
    pub uid: String,
}

impl PodRef {
    /// Returns the pod's `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

/// The credential and the name that a member was admitted with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct Identity {
    /// The kind of credential: NetworkToken, TunnelNode, ServiceAccount, IdentityProvider or VPCDevice.
    pub kind: String,
    /// The object or the identity provider that issued the credential. A ServiceAccount is written namespace/name.
    #[serde(default)]
    pub issuer: String,
    /// The name that the member joined under, or its pod's.
    #[serde(default)]
    pub name: String,
    /// The person or job that has logged in, or the user of the member's TunnelNode.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The VPCUser of a member that has logged in.
    #[serde(rename = "userRef", default, skip_serializing_if = "Option::is_none")]
    pub user_ref: Option<NameRef>,
}

/// What the member can be reached at. Empty until its packets get through, and while the relay hears nothing from it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct TunnelStatus {
    /// The member's IPv6 /96, whose base is its address, and its IPv4 /32.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// The ranges that the member routes for the network.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub advertised_routes: Vec<String>,
    /// The names that it routes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub advertised_domains: Vec<String>,
    /// Whether its health check passes. Absent means yes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready: Option<bool>,
    /// Whether its agent is shutting down. Absent means no.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terminating: Option<bool>,
    /// Of a member's Tunnels, the one with the highest has its latest ready and terminating.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_generation: Option<i64>,
    /// A gateway has programmed its network's backend EndpointSlices up to this resourceVersion.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backends_version: Option<i64>,
    /// A hash of the slice that has that version, since a restored etcd gives versions out again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backends_digest: Option<i64>,
    /// It is a node of the cluster. It carries its pods' connections and takes none, so it is never ready.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cluster_node: bool,
    /// The target ports of its services at which it has found, for several seconds, that nothing listens.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub closed_ports: Vec<ClosedPort>,
    /// The results of the test connections that its annotations ask for, as `kubectl vpc can-reach --probe` does.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub probes: Vec<ProbeResult>,
}

impl Tunnel {
    /// Returns the member's network, from the Tunnel's label rather than its spec.
    pub fn network(&self) -> Option<&str> {
        self.labels().get(labels::NETWORK).map(String::as_str)
    }

    /// Returns the labels that policies match on. The name label is omitted for a member that joined with the network's
    /// token or an identity provider's, since any holder of such a token can take any name.
    pub fn policy_labels(&self) -> Labels {
        let has_token = self
            .spec
            .identity
            .as_ref()
            .is_some_and(|it| [NETWORK_TOKEN, IDENTITY_PROVIDER].contains(&it.kind.as_str()));
        self.labels().clone().into_iter().filter(|(key, _)| !has_token || key != labels::AGENT_NAME).collect()
    }

    /// Returns the names that the member asks for, relative to the network's domain, with its individual name first.
    pub fn dns_names(&self) -> Vec<String> {
        let Some(Identity { kind, issuer, name, user, .. }) = &self.spec.identity else { return Vec::new() };
        let name = shorten(name);
        match (kind.as_str(), issuer.split_once('/'), user) {
            _ if name.is_empty() => Vec::new(),
            (NETWORK_TOKEN, ..) => vec![format!("{name}.{MEMBER_SUBDOMAIN}")],
            (TUNNEL_NODE, ..) => {
                vec![format!("{name}.{issuer}.{NODE_SUBDOMAIN}"), format!("{issuer}.{NODE_SUBDOMAIN}")]
            }
            (SERVICE_ACCOUNT, Some((namespace, _)), _) => vec![format!("{name}.{namespace}.{POD_SUBDOMAIN}")],
            (IDENTITY_PROVIDER, _, Some(user)) => vec![name_of_users_member(&name, user)],
            (DEVICE, ..) => vec![format!("{name}.{DEVICE_SUBDOMAIN}")],
            _ => Vec::new(),
        }
    }

    /// Returns the names that the member routes.
    pub fn domains(&self) -> Vec<DomainPattern> {
        self.status.iter().flat_map(|status| &status.advertised_domains).filter_map(|it| it.parse().ok()).collect()
    }

    /// Returns the name of the Relay that holds the connection, if the spec names one.
    pub fn relay(&self) -> Option<&str> {
        self.spec.relay_ref.as_ref().map(|relay| relay.name.as_str()).filter(|name| !name.is_empty())
    }
}
