//! Defines the VPCService resource, which gives one DNS name to a set of members or to a Kubernetes Service.

use std::net::IpAddr;

use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};
use vpc_types::labels::{Labels, PROXY, is_gateway, proxy_of};

use super::{
    bridge::{Publish, ServiceRef, TargetRef},
    common::{DNS_LABEL_ADVICE, NameRef, is_dns_label, names_a_network, rule},
    condition::{self, Condition, Conditioned, PUBLISHED},
    selector::Selector,
};

/// This limit keeps the status small and quick to write. The EndpointSlices still list every member.
pub const MAX_LISTED_ENDPOINTS: usize = 1000;

/// Which members the service stands for, and under which name.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "vpc.apoxy.dev",
    version = "v1alpha1",
    kind = "VPCService",
    status = "VPCServiceStatus",
    shortname = "vpcsvc",
    category = "vpc",
    doc = "One DNS name for the members of a network that match a selector, or for a Kubernetes Service.",
    selectable = ".spec.networkRef.name",
    validation = rule(
        format!("has(self.spec.hostname) && size(self.spec.hostname) > 0 || {}", is_dns_label("self.metadata.name")),
        format!("without spec.hostname, metadata.name is the hostname and must be {DNS_LABEL_ADVICE}")
    ),
    printcolumn(name = "Network", type_ = "string", json_path = ".spec.networkRef.name"),
    printcolumn(name = "DNS Name", type_ = "string", json_path = ".status.dnsName"),
    printcolumn(name = "VIPs", type_ = "string", json_path = ".status.vips"),
    printcolumn(name = "Endpoints", type_ = "integer", json_path = ".status.endpointCount"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Listening", type_ = "string", json_path = ".status.conditions[?(@.type==\"Listening\")].status"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(validation = rule("has(self.selector) || has(self.serviceRef)", "selector is required, or else serviceRef").field_path(".selector"))]
#[x_kube(validation = rule("!has(self.selector) || !has(self.serviceRef)", "give selector or serviceRef, not both").field_path(".serviceRef"))]
#[x_kube(validation = rule(
    "!has(self.serviceRef) || !has(self.ports) || size(self.ports) <= 1 && self.ports.all(p, !has(p.targetPort))",
    "with serviceRef, give at most one port, and no targetPort"
).field_path(".ports"))]
#[serde(rename_all = "camelCase")]
pub struct VPCServiceSpec {
    /// The VPCNetwork that the service is in. It need not exist yet.
    #[x_kube(validation = names_a_network())]
    pub network_ref: NameRef,
    /// The first label of the service's DNS name. Absent means the object's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = rule(format!("size(self) == 0 || {}", is_dns_label("self")), format!("must be {DNS_LABEL_ADVICE}")))]
    pub hostname: Option<String>,
    /// Selects members by the labels of their Tunnels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = rule(
        "has(self.matchLabels) && size(self.matchLabels) > 0 || has(self.matchExpressions) && size(self.matchExpressions) > 0",
        "must not be empty: give matchLabels or matchExpressions"
    ))]
    pub selector: Option<Selector>,
    /// In place of selector: a Kubernetes Service, which members reach through the gateways.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_ref: Option<ServiceRef>,
    /// Keeps a Kubernetes Service through which ordinary pods reach this one, at its ports and no others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub publish: Option<Publish>,
    /// What the members speak: kubernetes.io/h2c or grpc. A Proxy then uses HTTP/2 to them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = rule("self in ['', 'kubernetes.io/h2c', 'grpc']", "must be kubernetes.io/h2c or grpc"))]
    pub app_protocol: Option<String>,
    /// With ports, the service gets virtual IPs, and each connection to one goes to a ready member.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["port".into(), "protocol".into()]))]
    #[x_kube(validation = rule(
        "self.all(p, !has(p.name) || self.exists_one(q, has(q.name) && q.name == p.name))",
        "each port needs a name of its own, or none"
    ))]
    #[x_kube(validation = rule(
        "self.all(p, !has(p.name) || !p.name.matches('^(tcp|udp|sctp)-[0-9]{1,5}$') \
         || (int(p.name.split('-')[1]) == p.port && p.name.startsWith(p.protocol.lowerAscii())))",
        "a name such as tcp-80 is kept for that protocol and port"
    ))]
    pub ports: Vec<Port>,
    /// ClientIP sends a client's connections to one member, until it has made none for three hours. Absent means None.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule("self in ['None', 'ClientIP']", "must be None or ClientIP"))]
    pub session_affinity: Option<String>,
    /// PreferSameZone, also written PreferClose, or PreferSameNode: clients use the members near them while one is ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule(
        "self in ['PreferClose', 'PreferSameZone', 'PreferSameNode']",
        "must be PreferSameZone, PreferSameNode or PreferClose"
    ))]
    pub traffic_distribution: Option<String>,
}

/// One port of the virtual IPs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    /// Names the port in the service's EndpointSlices. Absent means one such as tcp-80.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule(is_dns_label("self"), format!("must be {DNS_LABEL_ADVICE}")))]
    pub name: Option<String>,
    /// The port that clients connect to.
    #[schemars(with = "i32", range(min = 1, max = 65535))]
    pub port: u16,
    /// The port that members listen on. Absent means the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 65535))]
    pub target_port: Option<u16>,
    /// TCP, UDP or SCTP.
    #[serde(default = "tcp")]
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule("self in ['TCP', 'UDP', 'SCTP']", "must be TCP, UDP or SCTP"))]
    pub protocol: String,
}

pub(super) fn tcp() -> String {
    "TCP".to_owned()
}

impl Port {
    /// Returns the port with its default name and target port filled in.
    pub fn resolved(&self) -> ResolvedPort {
        ResolvedPort {
            name: self.name.clone().unwrap_or_else(|| format!("{}-{}", self.protocol.to_ascii_lowercase(), self.port)),
            port: self.port,
            target_port: self.target_port.unwrap_or(self.port),
            protocol: self.protocol.clone(),
        }
    }
}

/// The service's name and members.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct VPCServiceStatus {
    /// The name that members resolve. Absent while another service holds the hostname.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_name: Option<String>,
    /// With spec.ports or spec.serviceRef: the IPv6 address that the name resolves to and, while the network has any, an IPv4 one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vips: Vec<String>,
    /// With spec.serviceRef: the port of the virtual IPs. Its targetPort is where the gateways listen.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<ResolvedPort>,
    /// The first 1,000 ready members, pods or nodes by name. The service's EndpointSlices hold them all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<Endpoint>,
    /// How many members, pods or nodes are ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint_count: Option<i64>,
    /// Ready, Reconciled, Listening, Published, ReachableFromPods and FieldsIgnored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

/// A port with nothing left to a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResolvedPort {
    /// Its name in the service's EndpointSlices.
    pub name: String,
    /// The port that clients connect to.
    #[schemars(with = "i32")]
    pub port: u16,
    /// The port that it leads to.
    #[schemars(with = "i32")]
    pub target_port: u16,
    /// TCP, UDP or SCTP.
    pub protocol: String,
}

/// One member, pod or node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    /// A member's Tunnel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel_ref: Option<NameRef>,
    /// Its addresses. A prefix stands for its base address.
    #[serde(default)]
    pub addresses: Vec<String>,
    /// With spec.serviceRef: the pod or node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_ref: Option<TargetRef>,
    /// With spec.serviceRef: where it listens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>")]
    pub port: Option<u16>,
    /// A node's EC2 instance, if its providerID names one.
    #[serde(rename = "instanceID", default, skip_serializing_if = "Option::is_none")]
    pub instance_id: Option<String>,
}

impl VPCService {
    /// Returns the name of the VPCNetwork that the service is in.
    pub fn network(&self) -> &str {
        &self.spec.network_ref.name
    }

    /// Returns the requested hostname: `spec.hostname`, or the object's name if that is absent or empty.
    pub fn hostname(&self) -> &str {
        let explicit = self.spec.hostname.as_deref().filter(|hostname| !hostname.is_empty());
        explicit.or(self.metadata.name.as_deref()).unwrap_or_default()
    }

    /// Returns the virtual IPs in the status, skipping any that cannot be parsed.
    pub fn vips(&self) -> impl Iterator<Item = IpAddr> {
        self.status.iter().flat_map(|status| &status.vips).filter_map(|vip| vip.parse().ok())
    }

    /// Returns whether the service should have virtual IPs, because it has `ports` or a `serviceRef`.
    pub fn wants_vips(&self) -> bool {
        !self.spec.ports.is_empty() || self.spec.service_ref.is_some()
    }

    /// Returns the ports of the virtual IPs. With a `serviceRef`, they are known only once the status has them.
    pub fn ports(&self) -> Vec<ResolvedPort> {
        match &self.spec.service_ref {
            Some(_) => self.status.iter().flat_map(|status| status.ports.clone()).collect(),
            None => self.spec.ports.iter().map(Port::resolved).collect(),
        }
    }

    /// Returns whether the selector matches. It never matches a gateway, whose ports lead to other services' backends.
    pub fn selects(&self, labels: &Labels) -> bool {
        // The pods of a Proxy belong only to a service that names that Proxy.
        let is_meant = |selector: &Selector| proxy_of(labels).is_none() || selector.match_labels.contains_key(PROXY);
        self.spec.selector.as_ref().is_some_and(|selector| selector.matches(labels) && is_meant(selector))
            && !is_gateway(labels)
    }

    /// Returns whether the spec has `publish`, and the condition [`PUBLISHED`] is true.
    pub fn is_published(&self) -> bool {
        self.spec.publish.is_some() && condition::find(self.conditions(), PUBLISHED).is_some_and(Condition::holds)
    }

    /// Returns whether `sessionAffinity` is `ClientIP`.
    pub fn has_affinity(&self) -> bool {
        self.spec.session_affinity.as_deref() == Some("ClientIP")
    }

    /// Returns whether the object has been deleted but is still held by a finalizer.
    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Returns whether the manager has granted the hostname that the spec currently asks for.
    pub fn holds_hostname(&self) -> bool {
        self.granted_hostname() == Some(self.hostname())
    }

    /// Returns the hostname that the manager last granted, if that was in the network that the spec currently names.
    pub fn granted_hostname(&self) -> Option<&str> {
        let mut labels = self.status.as_ref()?.dns_name.as_deref()?.split('.');
        labels.next().filter(|_| labels.next() == Some(self.network()))
    }
}
