//! Defines the VPCPolicy resource, which allows connections in a network that denies by default.

use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};

use super::{
    common::{NameRef, names_a_network, rule},
    condition::Condition,
    selector::Selector,
};

/// Who may open connections, and to what.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "vpc.apoxy.dev",
    version = "v1alpha1",
    kind = "VPCPolicy",
    status = "VPCPolicyStatus",
    shortname = "vpcpol",
    category = "vpc",
    doc = "Allows connections in a network whose defaultAction is Deny. Policies only add to each other.",
    selectable = ".spec.networkRef.name",
    printcolumn(name = "Network", type_ = "string", json_path = ".spec.networkRef.name"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Matched", type_ = "string", json_path = ".status.conditions[?(@.type==\"Matched\")].status"),
    printcolumn(
        name = "Labels Trusted",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"LabelsTrusted\")].status"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct VPCPolicySpec {
    /// The VPCNetwork that it applies in. It need not exist yet.
    #[x_kube(validation = names_a_network())]
    pub network_ref: NameRef,
    /// The members that may open connections. Any entry will do.
    #[schemars(length(min = 1, max = 16))]
    pub from: Vec<Source>,
    /// What they may reach.
    #[schemars(length(min = 1, max = 16))]
    pub to: Vec<Target>,
}

/// A set of members that may open connections.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct Source {
    /// Selects members by the labels of their Tunnels. An empty one selects them all.
    #[schemars(transform = few_expressions)]
    pub selector: Selector,
}

/// The members, service, address range or names that connections may go to, and on which ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = rule(
    "[has(self.selector), has(self.service), has(self.cidr), has(self.domain)].exists_one(given, given)",
    "give exactly one of selector, service, cidr and domain"
))]
pub struct Target {
    /// Members, by the labels of their Tunnels. An empty one selects them all, but for gateways.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(transform = few_expressions)]
    pub selector: Option<Selector>,
    /// The name of a VPCService in the same network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub service: Option<String>,
    /// Addresses behind routers and exit nodes. 0.0.0.0/0 and ::/0 mean only public addresses, through exit nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 49))]
    #[x_kube(validation = rule(
        "isCIDR(self) && cidr(self) == cidr(self).masked()",
        "must be a CIDR with no host bits set, such as 10.1.0.0/16"
    ))]
    pub cidr: Option<String>,
    /// Names that routers carry with --route-domain, such as db.example.com, or *.example.com for all below that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = super::grant::DOMAIN_PATTERN))]
    pub domain: Option<String>,
    /// Absent means every port and protocol. For a service with ports, these are the ones that clients connect to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64))]
    pub ports: Vec<Ports>,
}

/// One port, a range of ports, or all of a protocol.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = rule(
    "!has(self.endPort) || has(self.port) && self.endPort >= self.port",
    "endPort needs a port, and must not be below it"
))]
#[x_kube(validation = rule("self.protocol != 'ICMP' || !has(self.port)", "ICMP has no ports"))]
pub struct Ports {
    /// The port, or the first of a range. Absent means every port of the protocol.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 65535))]
    pub port: Option<u16>,
    /// The last port of the range.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 65535))]
    pub end_port: Option<u16>,
    /// TCP, UDP, SCTP, or ICMP for ping in either family.
    #[serde(default = "super::service::tcp")]
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule("self in ['TCP', 'UDP', 'SCTP', 'ICMP']", "must be TCP, UDP, SCTP or ICMP"))]
    pub protocol: String,
}

/// Whether it does what it says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct VPCPolicyStatus {
    /// Ready, ResolvedRefs, Matched and LabelsTrusted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

/// Limits a selector to 8 expressions. With more in each of 16 selectors, the CEL rules would exceed the API server's
/// cost budget.
fn few_expressions(selector: &mut schemars::Schema) {
    if let Some(most) = selector.pointer_mut("/properties/matchExpressions/maxItems") {
        *most = 8.into();
    }
}

impl VPCPolicy {
    /// Returns the name of the VPCNetwork that the policy applies in.
    pub fn network(&self) -> &str {
        &self.spec.network_ref.name
    }
}
