//! Defines the VPCDevice resource, a member that runs only WireGuard and joins through a device gateway.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{CustomResource, KubeSchema, ResourceExt};
use serde::{Deserialize, Serialize};
use vpc_types::{
    key::PublicKey,
    labels::{self, Labels},
};

use super::{
    common::{NameRef, is_expiry, name_is_dns_label, names_a_network, rule},
    condition::Condition,
    grant::are_free_labels,
};

/// The annotation in which `kubectl vpc device` records the [`DeviceConfig`] that it has last printed, as JSON.
pub const PRINTED_CONFIG: &str = "vpc.apoxy.dev/printed-config";
/// The most ranges that a device's file lists.
pub const MAX_ALLOWED_IPS: usize = 256;

/// Which key joins which network, and as what.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "vpc.apoxy.dev",
    version = "v1alpha1",
    kind = "VPCDevice",
    status = "VPCDeviceStatus",
    shortname = "vpcdev",
    category = "vpc",
    doc = "A phone, router or other machine that joins with the stock WireGuard app, through a device gateway.",
    validation = name_is_dns_label(),
    selectable = ".spec.networkRef.name",
    printcolumn(name = "Network", type_ = "string", json_path = ".spec.networkRef.name"),
    printcolumn(name = "Addresses", type_ = "string", json_path = ".status.addresses"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Connected", type_ = "string", json_path = ".status.conditions[?(@.type==\"Connected\")].status"),
    printcolumn(name = "Current", type_ = "string", json_path = ".status.conditions[?(@.type==\"ConfigCurrent\")].status"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct VPCDeviceSpec {
    /// The VPCNetwork that it joins.
    #[x_kube(validation = names_a_network())]
    #[x_kube(validation = rule("self == oldSelf", "is immutable: remove the device, and add it to the other network"))]
    pub network_ref: NameRef,
    /// Its WireGuard public key, as `wg pubkey` prints it. No other VPCDevice may have the same. Changing it keeps the addresses.
    #[schemars(length(max = 128))]
    #[x_kube(validation = rule(
        "self.matches('^[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=$')",
        "must be a WireGuard public key: 44 characters of base64, as `wg pubkey` prints them"
    ))]
    pub public_key: String,
    /// The labels that services and policies select it by.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    #[schemars(extend("maxProperties" = 32, "additionalProperties" = {"type": "string", "maxLength": 63}))]
    #[x_kube(validation = are_free_labels())]
    pub labels: Labels,
    /// When its traffic ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = is_expiry())]
    pub expires_at: Option<Time>,
    /// The exit node that carries all its other traffic, named as for an agent's --exit-node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = rule("self.matches('^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$')", "must be a member's name, such as office or office.node"))]
    pub exit_node: Option<String>,
    /// Ranges that its file leaves out of the routers' subnets, such as the LAN that it is on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(max = 49)))]
    #[x_kube(validation = rule("self.all(route, isCIDR(route))", "each route must be a CIDR, such as 192.168.1.0/24"))]
    pub excluded_routes: Vec<String>,
    /// The host:port that it dials, in place of the one that the manager finds. It must lead to relays over UDP.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 260))]
    #[x_kube(validation = rule(
        r"self.matches('^(\\[[0-9a-fA-F:.]+\\]|[-A-Za-z0-9.]+):[0-9]{1,5}$')",
        "must be host:port, such as vpn.example.com:6081"
    ))]
    pub endpoint: Option<String>,
}

/// Its addresses and name, and what its file must hold. Nothing here changes with a handshake.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct VPCDeviceStatus {
    /// Its IPv6 address and, unless the network had none left, its IPv4 address. They last as long as the VPCDevice.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// The name that leads to it while it is connected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_name: Option<String>,
    /// The spec's key, once the manager has found it sound and in use by no other device.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public_key: Option<String>,
    /// The public key with which a gateway joins the network for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub member_key: Option<String>,
    /// What its wg-quick file must hold, besides its private key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<DeviceConfig>,
    /// Ready, Connected, ConfigCurrent, StableEndpoint and ResolvedRefs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

/// The values of a wg-quick file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeviceConfig {
    /// The interface's Address.
    pub addresses: Vec<String>,
    /// The interface's DNS: the network's resolver, and its domain to search.
    pub dns: Vec<String>,
    /// The peer's PublicKey, which all gateways share.
    pub gateway_key: String,
    /// The peer's Endpoint.
    pub endpoint: String,
    /// The peer's AllowedIPs: the network's ranges and the subnets that the device may use, or everything with an exit node.
    #[serde(rename = "allowedIPs")]
    pub allowed_ips: Vec<String>,
}

impl VPCDevice {
    /// Returns the name of the VPCNetwork that the device joins.
    pub fn network(&self) -> &str {
        &self.spec.network_ref.name
    }

    /// Returns the spec's key, unless it is malformed.
    pub fn key(&self) -> Option<PublicKey> {
        self.spec.public_key.clone().try_into().ok()
    }

    /// Returns whether the manager has accepted the spec's key.
    pub fn is_accepted(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.public_key.as_ref() == Some(&self.spec.public_key))
    }

    /// Returns the labels that the device has as a member, but for those that depend on its connection.
    pub fn member_labels(&self) -> Labels {
        let stamped = labels::from_pairs([(labels::NETWORK, self.network()), (labels::AGENT_NAME, &self.name_any())]);
        self.spec.labels.clone().into_iter().chain(stamped).collect()
    }

    /// Returns whether `spec.expiresAt` has passed.
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.spec.expires_at.as_ref().is_some_and(|time| time.0 <= now)
    }

    /// Returns what the device's file must hold, if the manager has worked that out.
    pub fn config(&self) -> Option<&DeviceConfig> {
        self.status.as_ref()?.config.as_ref()
    }

    /// Returns what the file that was last printed holds, if one was.
    pub fn printed_config(&self) -> Option<DeviceConfig> {
        serde_json::from_str(self.annotations().get(PRINTED_CONFIG)?).ok()
    }
}
