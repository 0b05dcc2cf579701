//! Defines the Proxy resource, which configures Envoys that lead outside traffic to a network's services.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};

use super::{
    common::{NameRef, is_dns_label, is_duration, names_a_network, rule},
    condition::Condition,
    network::Credentials,
};

/// The finalizer that keeps a deleted Proxy until the manager has cleaned up after it.
pub const FINALIZER: &str = "proxy.core.apoxy.dev/finalizer";
/// The type of the IPv6 address in the system network that the manager allocates to a replica.
pub const INTERNAL_ULA: &str = "InternalULA";
/// The type of the address that a replica gives as `external_address` in its node metadata.
pub const EXTERNAL_IP: &str = "ExternalIP";
/// The type of the address that a replica gives as `internal_address` in its node metadata, or else connects from.
pub const INTERNAL_IP: &str = "InternalIP";
/// The most replicas that one Proxy may have.
pub const MAX_REPLICAS: usize = 256;

/// What its Envoys serve.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "core.apoxy.dev",
    version = "v1alpha2",
    kind = "Proxy",
    status = "ProxyStatus",
    shortname = "vpcproxy",
    category = "vpc",
    doc = "Envoy as the front door of a network. With provider kubernetes the manager runs the Envoys. Otherwise you run each beside an agent, and the manager configures them.",
    validation = rule("size(self.metadata.name) <= 243", "metadata.name must have at most 243 characters, to name its Secret"),
    printcolumn(name = "Network", type_ = "string", json_path = ".spec.networkRef.name"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Addresses", type_ = "string", json_path = ".status.addresses"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(validation = rule(
    "has(self.provider) && self.provider in ['kubernetes', 'unmanaged'] || !has(self.telemetry) \
     || !(has(self.telemetry.accessLogs) || has(self.telemetry.contentLogs) || has(self.telemetry.tracing) \
     || has(self.telemetry.otelCollectorConfig) || has(self.telemetry.thirdPartySinks))",
    "cannot be set for the provider cloud, which is the default: set provider to kubernetes or unmanaged"
).field_path(".telemetry"))]
#[x_kube(validation = rule(
    "has(self.networkRef) || !has(self.listeners) || size(self.listeners) == 0",
    "is required with listeners"
).field_path(".networkRef"))]
#[serde(rename_all = "camelCase")]
pub struct ProxySpec {
    /// With kubernetes the manager runs the Envoys, for the network's members. With unmanaged you run them. Absent means cloud, which is like unmanaged but allows no telemetry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule("self in ['', 'cloud', 'kubernetes', 'unmanaged']", "must be cloud, kubernetes or unmanaged"))]
    pub provider: Option<String>,
    /// The VPCNetwork whose services it leads to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = names_a_network())]
    pub network_ref: Option<NameRef>,
    /// How many Envoys the manager runs, with the provider kubernetes. Absent means 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 64))]
    pub replicas: Option<i32>,
    /// The ports that its Envoys listen on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["port".into()]))]
    pub listeners: Vec<Listener>,
    /// How an Envoy that was started by the Secret's run.sh drains.
    #[serde(default)]
    pub shutdown: Shutdown,
    /// Logs and traces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub telemetry: Option<Telemetry>,
}

/// One port: TCP to a service, or HTTP by routes.
#[derive(Clone, Debug, Hash, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = rule("has(self.service) != has(self.routes)", "give either service, for TCP, or routes, for HTTP"))]
pub struct Listener {
    /// The TCP port.
    #[schemars(with = "i32", range(min = 1, max = 65535))]
    pub port: u16,
    /// The address to listen on. Absent means 0.0.0.0; :: takes both families. The Envoys that the manager runs listen only in the network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 45))]
    #[x_kube(validation = rule("isIP(self)", "must be an IP address"))]
    pub address: Option<String>,
    /// Where each TCP connection goes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<Backend>,
    /// Where HTTP requests go. A route for the request's host wins, and then the longest path prefix.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 128))]
    pub routes: Vec<Route>,
    /// Ends TLS at the Envoy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<Tls>,
}

/// Sends the HTTP requests for a host and a path prefix to a service.
#[derive(Clone, Debug, Hash, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    /// The request's host, without a port. It may start with *. and absent means any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = rule("self.matches('^([*][.])?[-a-z0-9.]+$')", "must be a lower-case host name, such as *.example.com"))]
    pub host: Option<String>,
    /// Matches whole segments: /api takes /api/v1 but not /apis. Absent means /.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = rule("self.matches('^/[^?# ]*$')", "must be a path that starts with /"))]
    pub path_prefix: Option<String>,
    /// Where such requests go.
    pub service: Backend,
}

/// One port of a VPCService that a Proxy sends traffic to.
#[derive(Clone, Debug, Hash, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, KubeSchema)]
pub struct Backend {
    /// A VPCService of the network.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// The service's port, which is the one that its members listen on unless the service maps it to another.
    #[schemars(with = "i32", range(min = 1, max = 65535))]
    pub port: u16,
}

/// The TLS settings of a listener. Without a field, the network's CA issues a certificate for each host of its routes.
#[derive(Clone, Debug, Hash, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = rule("!has(self.secretRef) || !has(self.issuerRef)", "give at most one of secretRef and issuerRef"))]
#[serde(rename_all = "camelCase")]
pub struct Tls {
    /// A Secret with tls.crt and tls.key. Its annotation vpc.apoxy.dev/allow-networks must list the network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<TlsSecret>,
    /// Has cert-manager issue one certificate for the hosts of the listener's routes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub issuer_ref: Option<IssuerRef>,
}

/// Names one of cert-manager's issuers.
#[derive(Clone, Debug, Hash, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct IssuerRef {
    /// The issuer's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// ClusterIssuer, or an external issuer's kind. Absent means an Issuer in the manager's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub kind: Option<String>,
    /// An external issuer's API group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub group: Option<String>,
}

impl Listener {
    /// Returns whether the network's CA issues its certificates.
    pub fn uses_network_ca(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.secret_ref.is_none() && tls.issuer_ref.is_none())
    }

    /// Returns its own backend, or those of its routes, including repeats.
    pub fn backends(&self) -> impl Iterator<Item = &Backend> {
        self.service.iter().chain(self.routes.iter().map(|route| &route.service))
    }
}

/// A Proxy that the manager runs, as relays need to know it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct ManagedProxy {
    /// The Proxy's name.
    pub name: String,
    /// The ServiceAccount whose pods join as this Proxy, as namespace/name.
    pub account: String,
    /// The names that lead to it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<String>,
    /// Where each of its ports leads.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<ManagedPort>,
    /// The services that no route leads to any more. Its pods may still reach them, while Envoys switch and requests finish.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub draining: Vec<DrainingBackend>,
}

/// A service that a managed Proxy is leaving.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct DrainingBackend {
    /// The service and its port.
    pub backend: Backend,
    /// When the Proxy's pods lose their access to it.
    pub until: Time,
}

/// One listener of a Proxy that the manager runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct ManagedPort {
    /// The TCP port.
    #[schemars(with = "i32")]
    pub port: u16,
    /// The services behind it.
    pub backends: Vec<Backend>,
}

/// Returns the name of the VPCService by which members find a managed Proxy.
pub fn service_name(proxy: &str) -> String {
    format!("{proxy}-proxy")
}

/// Names the Secret that holds a listener's certificate and key.
#[derive(Clone, Debug, Hash, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, KubeSchema)]
pub struct TlsSecret {
    /// The Secret's namespace.
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule(is_dns_label("self"), "must be the name of a namespace"))]
    pub namespace: String,
    /// The Secret's name.
    #[schemars(length(max = 253))]
    #[x_kube(validation = rule("self.matches('^[a-z0-9][-a-z0-9.]*$')", "must be the name of a Secret"))]
    pub name: String,
}

/// How long an Envoy drains its connections.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = rule(
    "duration(self.minimumDrainTime) <= duration(self.drainTimeout)",
    "must not be longer than drainTimeout; each is 30s by default"
).field_path(".minimumDrainTime"))]
#[serde(rename_all = "camelCase")]
pub struct Shutdown {
    /// The longest that open connections are waited for, at shutdown and when their listener changes.
    #[serde(default = "default_drain")]
    #[schemars(length(max = 32))]
    #[x_kube(validation = is_duration())]
    pub drain_timeout: String,
    /// How long it keeps serving after SIGTERM, even with no connection open.
    #[serde(default = "default_drain")]
    #[schemars(length(max = 32))]
    #[x_kube(validation = is_duration())]
    pub minimum_drain_time: String,
}

fn default_drain() -> String {
    "30s".to_owned()
}

impl Default for Shutdown {
    fn default() -> Self {
        Self { drain_timeout: default_drain(), minimum_drain_time: default_drain() }
    }
}

/// The logging and tracing settings of a Proxy. Only the access logs have an effect.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Telemetry {
    /// One line for each request or TCP connection, on Envoy's standard output.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub access_logs: Option<AccessLogs>,
    /// Accepted, and reported in the condition FieldsIgnored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content_logs: Option<Opaque>,
    /// Accepted, and reported in the condition FieldsIgnored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tracing: Option<Opaque>,
    /// Accepted, and reported in the condition FieldsIgnored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub otel_collector_config: Option<Opaque>,
    /// Accepted, and reported in the condition FieldsIgnored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub third_party_sinks: Option<Opaque>,
}

/// An object that the API server stores with any fields. This type drops them when it is read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Opaque {}

/// The format of Envoy's access logs.
#[derive(Clone, Debug, Hash, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct AccessLogs {
    /// For each field of the JSON line, an Envoy format string. Without any, lines have Envoy's default form.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub json: BTreeMap<String, String>,
}

/// Its credential, and its Envoys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct ProxyStatus {
    /// Each replica's external address, or else its internal one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// The Envoys that are connected to a manager.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<Replica>,
    /// Its token. The Secret also holds envoy.json, a bootstrap file, and run.sh, which starts Envoy with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials: Option<Credentials>,
    /// Ready, ResolvedRefs, HostsAccepted, ConfigAccepted, OnNetwork and FieldsIgnored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

/// One Envoy that is connected to a manager.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Replica {
    /// The name in its node metadata, or else its node ID.
    pub name: String,
    /// When it made its first request to this manager.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connected_at: Option<MicroTime>,
    /// The region and zone that it gave.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub locality: Option<String>,
    /// Its addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<ReplicaAddress>,
    /// The manager that it is connected to, which keeps this entry.
    #[serde(default)]
    pub manager: String,
    /// Why it has rejected its latest configuration, if it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejection: Option<String>,
    /// Whether it finds a connected agent of the Proxy's network on its host. Absent until it has reported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_network: Option<bool>,
}

/// One address of a replica.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct ReplicaAddress {
    /// ExternalIP, InternalIP or InternalULA.
    #[serde(rename = "type")]
    pub kind: String,
    /// The address.
    pub address: String,
}

impl Proxy {
    /// Returns the name of the VPCNetwork whose services the Proxy leads to, if it names one.
    pub fn network(&self) -> Option<&str> {
        self.spec.network_ref.as_ref().map(|network| network.name.as_str())
    }

    /// Returns the replicas in the status, or an empty slice if there is no status.
    pub fn replicas(&self) -> &[Replica] {
        self.status.as_ref().map_or(&[], |status| &status.replicas)
    }

    /// Returns the backend of every listener and route, including repeats.
    pub fn backends(&self) -> impl Iterator<Item = &Backend> {
        self.spec.listeners.iter().flat_map(Listener::backends)
    }

    /// Returns whether it asks the manager to run its Envoys.
    pub fn wants_pods(&self) -> bool {
        self.spec.provider.as_deref() == Some("kubernetes") && !self.spec.listeners.is_empty()
    }

    /// Returns the Secret of every listener that names one, including repeats.
    pub fn tls_secrets(&self) -> impl Iterator<Item = &TlsSecret> {
        self.spec.listeners.iter().filter_map(|listener| listener.tls.as_ref()?.secret_ref.as_ref())
    }
}

impl Replica {
    /// Returns the address of the type `kind`, such as [`EXTERNAL_IP`].
    pub fn address(&self, kind: &str) -> Option<&str> {
        self.addresses.iter().find(|address| address.kind == kind).map(|address| address.address.as_str())
    }

    /// Sets the address of the type `kind`, replacing any earlier one. Only the manager needs this.
    pub fn set_address(&mut self, kind: &str, address: &str) {
        self.addresses.retain(|old| old.kind != kind);
        self.addresses.push(ReplicaAddress { kind: kind.to_owned(), address: address.to_owned() });
    }
}
