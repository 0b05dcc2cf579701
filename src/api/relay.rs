//! Defines the Relay resource, with which a running relay registers itself.

use kube::{CustomResource, KubeSchema, core::Rule};
use serde::{Deserialize, Serialize};
use vpc_types::labels::Labels;

use super::{
    common::{name_is_dns_label, rule},
    condition::Condition,
    selector::Selector,
};

/// How to reach the relay, and whom it serves. The relay writes this.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "vpc.apoxy.dev",
    version = "v1alpha1",
    kind = "Relay",
    status = "RelayStatus",
    shortname = "vpcrelay",
    category = "vpc",
    doc = "A running relay, which admits members and forwards their encrypted packets. It registers itself.",
    validation = name_is_dns_label(),
    printcolumn(name = "Ready", type_ = "boolean", json_path = ".status.ready"),
    printcolumn(name = "Linked", type_ = "string", json_path = ".status.conditions[?(@.type==\"Linked\")].status"),
    printcolumn(name = "Addresses", type_ = "string", json_path = ".spec.addresses"),
    printcolumn(name = "Shared", type_ = "string", json_path = ".spec.sharedAddresses"),
    printcolumn(name = "Internal", type_ = "string", json_path = ".spec.internalAddresses"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct RelaySpec {
    /// Where members reach the relay, as host:port, over TCP and UDP alike.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(max = 260)))]
    #[x_kube(validation = are_addresses())]
    pub addresses: Vec<String>,
    /// The same, for pods and other relays in its cluster.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(max = 260)))]
    #[x_kube(validation = are_addresses())]
    pub internal_addresses: Vec<String>,
    /// Where members reach any of the relays over TCP, and devices over UDP, as host:port. These still work when this relay has moved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(max = 260)))]
    #[x_kube(validation = are_addresses())]
    pub shared_addresses: Vec<String>,
    /// The VPCNetworks that the relay serves. Absent means all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network_selector: Option<Selector>,
    /// The relay is shutting down. It is not ready, and its members move to others.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub draining: bool,
    /// A device gateway is connected to it, so it takes devices' packets.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub device_gateway: bool,
    /// The other relays that it has had no link to for 5 s or more.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub unreachable: Vec<Unreachable>,
}

/// Another relay that this one has no link to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct Unreachable {
    /// The other Relay.
    pub name: String,
    /// Why there is no link.
    pub cause: String,
}

impl Relay {
    /// Returns whether the manager has marked the relay ready.
    pub fn is_ready(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.ready == Some(true))
    }

    /// Returns the addresses that a machine outside the cluster can dial.
    pub fn outside_addresses(&self) -> impl Iterator<Item = &String> {
        self.spec.addresses.iter().chain(&self.spec.shared_addresses)
    }

    /// Returns whether members of a network with these labels should be sent to this relay.
    pub fn is_open_to(&self, network_labels: &Labels) -> bool {
        self.is_ready() && self.offers_to_serve(network_labels)
    }

    /// Returns whether the relay's own spec offers to serve the network. The manager may not have marked it ready yet.
    pub fn offers_to_serve(&self, network_labels: &Labels) -> bool {
        !self.spec.draining
            && self.spec.network_selector.as_ref().is_none_or(|selector| selector.matches(network_labels))
    }
}

fn are_addresses() -> Rule {
    rule(
        r"self.all(a, a.matches('^(\\[[0-9a-fA-F:.]+\\]|[-A-Za-z0-9.]+):[0-9]{1,5}$'))",
        "each address must be host:port, such as relay.example.com:6081",
    )
}

/// Whether the relay is alive. Only the manager writes this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct RelayStatus {
    /// Whether the relay keeps renewing its Lease, and is not draining.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready: Option<bool>,
    /// Ready and, while it is, Linked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}
