//! Defines the VPCService fields that link to Kubernetes Services, and the opt-in annotation that they require.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{KubeSchema, api::ObjectMeta};
use serde::{Deserialize, Serialize};

use super::{
    common::{DNS_LABEL_ADVICE, is_dns_label, rule},
    selector::Selector,
};

/// A pod with this readiness gate turns Ready once the gateways have it as a backend.
pub const READINESS_GATE: &str = "vpc.apoxy.dev/registered";
const ALLOW_NETWORKS: &str = "vpc.apoxy.dev/allow-networks";

/// One port of a Kubernetes Service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = rule(
    "!has(self.nodeSelector) || has(self.targetType) && self.targetType == 'NodePort'",
    "nodeSelector needs targetType: NodePort"
))]
pub struct ServiceRef {
    /// The Service's namespace.
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule(is_dns_label("self"), format!("must be {DNS_LABEL_ADVICE}")))]
    pub namespace: String,
    /// The Service's name. It must have the annotation vpc.apoxy.dev/allow-networks, with this network in it.
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule(is_dns_label("self"), format!("must be {DNS_LABEL_ADVICE}")))]
    pub name: String,
    /// The name or number of one of the Service's ports, never its targetPort. Absent means its only one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<IntOrString>,
    /// Pod sends to the Service's pods, and NodePort to its port on the nodes. Absent means Pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule("self in ['Pod', 'NodePort']", "must be Pod or NodePort"))]
    pub target_type: Option<String>,
    /// With NodePort: which nodes, of those that take load balancers' traffic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<Selector>,
    /// With no backend on a ready node, use those on nodes that have stopped reporting. Absent means true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fail_open: Option<bool>,
}

/// Names a Kubernetes Service for the manager to create.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct Publish {
    /// Its namespace, which must have the annotation vpc.apoxy.dev/allow-networks, with this network in it.
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule(is_dns_label("self"), format!("must be {DNS_LABEL_ADVICE}")))]
    pub namespace: String,
    /// Its name. A Service that exists already is left alone.
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule(
        "self.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')",
        format!("must start with a letter, and be {DNS_LABEL_ADVICE}")
    ))]
    pub name: String,
}

/// Names a pod or a node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, KubeSchema)]
pub struct TargetRef {
    /// Pod or Node.
    pub kind: String,
    /// A pod's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Its name.
    pub name: String,
}

impl ServiceRef {
    /// Returns the Service's `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Returns whether traffic goes to the Service's node port instead of its pods.
    pub fn targets_nodes(&self) -> bool {
        self.target_type.as_deref() == Some("NodePort")
    }

    /// Returns whether backends on nodes that have stopped reporting are used when no ready node has one.
    pub fn fails_open(&self) -> bool {
        self.fail_open.unwrap_or(true)
    }
}

impl Publish {
    /// Returns the Service's `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

/// Checks that an object's annotation allows `network`. The error calls the object `what`, and says how to opt in.
///
/// Only the manager needs this.
pub fn check_opt_in(what: &str, metadata: &ObjectMeta, network: &str) -> Result<(), String> {
    let list = metadata.annotations.as_ref().and_then(|annotations| annotations.get(ALLOW_NETWORKS));
    if list.is_some_and(|list| list.split(',').any(|listed| listed.trim() == network)) {
        return Ok(());
    }
    Err(format!("{what} has not opted in: annotate it with {ALLOW_NETWORKS}={network}"))
}

/// Drops all annotations except the opt-in, since they may be large.
///
/// Only the manager needs this.
pub fn keep_opt_in(metadata: &mut ObjectMeta) {
    metadata.annotations.iter_mut().for_each(|annotations| annotations.retain(|key, _| key == ALLOW_NETWORKS));
}
