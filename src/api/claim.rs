//! Defines the AddressClaim resource, which reserves a network ID or an address for one holder.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};
use vpc_types::{address::Index, labels};

use super::common::rule;

/// The holder kind of a network's claim on its ID.
pub const NETWORK_HOLDER: &str = "VPCNetwork";
/// The holder kind of a member's claim on its addresses.
pub const MEMBER_HOLDER: &str = "Member";
/// The holder kind of a service's claim on its virtual IPs.
pub const SERVICE_HOLDER: &str = "VPCService";
/// The holder kind of a device's claim on its addresses.
pub const DEVICE_HOLDER: &str = "VPCDevice";
/// The holder kind of a Proxy replica's claim on an address in the system network.
pub const REPLICA_HOLDER: &str = "ProxyReplica";
/// The holder kind of a TunnelNode agent's claim on addresses in the system network.
pub const AGENT_HOLDER: &str = "TunnelNodeAgent";

/// What is claimed, and by whom.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "vpc.apoxy.dev",
    version = "v1alpha1",
    kind = "AddressClaim",
    shortname = "vpcclaim",
    category = "vpc",
    doc = "Reserves a network ID, or an index within a network, for one holder. \
           The name says what is claimed, so the API server admits only one claim on it.",
    validation = rule(
        "self.metadata.name.matches('^network-(0|[1-9][0-9]{0,7})(-index-(0|[1-9][0-9]{0,7}))?$') \
         && int(self.metadata.name.split('-')[1]) == self.spec.networkID \
         && has(self.spec.index) == self.metadata.name.contains('-index-') \
         && (!has(self.spec.index) || int(self.metadata.name.split('-')[3]) == self.spec.index)",
        "metadata.name must be network-<networkID>, or network-<networkID>-index-<index>"
    ),
    printcolumn(name = "Kind", type_ = "string", json_path = ".spec.holder.kind"),
    printcolumn(name = "Holder", type_ = "string", json_path = ".spec.holder.name"),
    printcolumn(name = "Network", type_ = "string", json_path = ".spec.holder.network"),
    printcolumn(name = "Member", type_ = "string", json_path = ".spec.names[0]"),
    printcolumn(name = "Revoked", type_ = "boolean", json_path = ".spec.revoked"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct AddressClaimSpec {
    /// The network ID that is claimed, or that the index is in.
    #[serde(rename = "networkID")]
    #[schemars(with = "i32", range(min = 0, max = 16777215))]
    pub network_id: u32,
    /// The index that is claimed: an IPv6 /96 and, within ipv4CIDR, an IPv4 address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0, max = 16777215))]
    pub index: Option<Index>,
    /// Who holds the claim. Holders go by name, so a restored claim finds its holder again.
    pub holder: Holder,
    /// The ID of the credential that the claim counts against.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credential: Option<String>,
    /// When the holder last came back for the claim. Any change restarts the quarantine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = "date-time"))]
    pub renew_time: Option<String>,
    /// The names that a member last joined under, below the network's domain.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// Since when it has asked for those names. The earliest holds a name. The manager removes this once a name has passed on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub named_since: Option<MicroTime>,
    /// Bars the member's key from the network, whatever its credential. Such a claim stays until it or the network is deleted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub revoked: bool,
}

/// The network, member, service, device, agent or replica that holds a claim.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, KubeSchema)]
pub struct Holder {
    /// VPCNetwork, Member, VPCService, VPCDevice, TunnelNodeAgent or ProxyReplica.
    pub kind: String,
    /// The name of the network, service or device, the member's vpc.apoxy.dev/agent-instance label, or else owner/entry.
    pub name: String,
    /// The network that a member, service or device is in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<String>,
}

impl Holder {
    /// Returns the holder for an entry in the status of the object `owner`, such as a Proxy's replica.
    pub fn entry(kind: &str, owner: &str, name: &str) -> Self {
        Self { kind: kind.to_owned(), name: format!("{owner}/{name}"), network: None }
    }

    /// Returns the `owner` that was given to [`Holder::entry`], if the holder is of this kind.
    pub fn owner(&self, kind: &str) -> Option<&str> {
        self.name.split_once('/').filter(|_| self.kind == kind).map(|(owner, _)| owner)
    }

    /// Returns the `name` that was given to [`Holder::entry`], or `None` if the holder is not an entry.
    pub fn entry_name(&self) -> Option<&str> {
        self.name.split_once('/').map(|(_, name)| name)
    }

    /// Returns the holder for the VPCNetwork `name`.
    pub fn network(name: &str) -> Self {
        Self { kind: NETWORK_HOLDER.to_owned(), name: name.to_owned(), network: None }
    }

    /// Returns the holder for the VPCService `name` in `network`.
    pub fn service(network: &str, name: &str) -> Self {
        Self { kind: SERVICE_HOLDER.to_owned(), name: name.to_owned(), network: Some(network.to_owned()) }
    }

    /// Returns the holder for the VPCDevice `name` in `network`.
    pub fn device(network: &str, name: &str) -> Self {
        Self { kind: DEVICE_HOLDER.to_owned(), name: name.to_owned(), network: Some(network.to_owned()) }
    }

    /// Returns the holder for the member of `network` whose `vpc.apoxy.dev/agent-instance` label is `instance`.
    pub fn member(network: &str, instance: &str) -> Self {
        Self { kind: MEMBER_HOLDER.to_owned(), name: instance.to_owned(), network: Some(network.to_owned()) }
    }
}

/// Returns the name that a claim on this network ID, or on this index within it, must have.
pub fn claim_name(network_id: u32, index: Option<Index>) -> String {
    match index {
        Some(index) => format!("network-{network_id}-index-{}", index.get()),
        None => format!("network-{network_id}"),
    }
}

impl AddressClaim {
    /// Builds a claim on a network ID or an index within it, with the required name and the backup label.
    pub fn on(network_id: u32, index: Option<Index>, holder: Holder, credential: Option<String>) -> Self {
        let spec = AddressClaimSpec {
            network_id,
            index,
            holder,
            credential,
            renew_time: None,
            names: Vec::new(),
            named_since: None,
            revoked: false,
        };
        let mut claim = Self::new(&claim_name(network_id, index), spec);
        claim.metadata.labels = Some(labels::from_pairs([(labels::BACKUP, "true")]));
        claim
    }

    /// Returns since when the holder has asked for exactly these names, if it has. If the claim records no names, its
    /// creation time is used instead.
    pub fn seniority(&self, names: &[String]) -> Option<Timestamp> {
        if self.spec.names.is_empty() {
            return self.metadata.creation_timestamp.as_ref().map(|time| time.0);
        }
        self.spec.named_since.as_ref().filter(|_| self.spec.names == names).map(|time| time.0)
    }
}
