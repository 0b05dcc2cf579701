//! Defines the VPCNetwork resource, a private network that members join.

use std::collections::BTreeSet;

use anyhow::Context;
use ipnet::Ipv4Net;
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use vpc_types::address::{NetworkPrefix, Ranges};

pub use super::dns::{Dns, DnsRecord, DnsZone, NetworkTls};
use super::{
    common::{DNS_LABEL_ADVICE, SecretRef, is_dns_label, name_is_dns_label, rule},
    condition::Condition,
    grant::Grant,
    identity_provider::{IdentityProvider, ProviderStatus},
    proxy::{self, ManagedProxy},
};

/// What the network should be.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "vpc.apoxy.dev",
    version = "v1alpha1",
    kind = "VPCNetwork",
    status = "VPCNetworkStatus",
    shortname = "vpcnet",
    category = "vpc",
    doc = "A private network. Its members reach each other through encrypted tunnels, and nobody else.",
    validation = name_is_dns_label(),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "IPv6", type_ = "string", json_path = ".status.overlayCIDR"),
    printcolumn(name = "IPv4", type_ = "string", json_path = ".spec.ipv4CIDR"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct VPCNetworkSpec {
    /// The range of members' IPv4 addresses. Networks may share a range. It cannot be changed.
    #[serde(rename = "ipv4CIDR", default = "default_ipv4_cidr")]
    #[schemars(length(max = 43))]
    #[x_kube(validation = rule("self == oldSelf", "cannot be changed; create another network instead"))]
    #[x_kube(validation = rule(
        "isCIDR(self) && cidr(self) == cidr(self).masked() && cidr(self).ip().family() == 4 \
         && cidr(self).prefixLength() >= 8 && cidr(self).prefixLength() <= 30",
        "must be an IPv4 range from /8 to /30 with no host bits set, such as 198.19.0.0/16"
    ))]
    #[x_kube(validation = rule(
        "!isCIDR(self) || cidr(self).ip().isGlobalUnicast()",
        "must not be a loopback, link-local or multicast range"
    ))]
    pub ipv4_cidr: String,
    /// Joining with the network's shared token. Without labels, allowedLabels, allowedRoutes and allowedDomains, its members may declare any label and route in an open network, and none in a closed one.
    #[serde(default)]
    pub network_token: NetworkToken,
    /// The ServiceAccounts whose pods may join, and as what.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub service_accounts: Vec<Account>,
    /// The OpenID Connect providers with which people log in, and whose tokens admit jobs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
    pub identity_providers: Vec<IdentityProvider>,
    /// How members resolve names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns: Option<Dns>,
    /// The CA that issues certificates to the network's Proxies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<NetworkTls>,
    /// Allow lets every member reach every other. With Deny, they reach only what a VPCPolicy allows. Absent means Allow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule("self in ['Allow', 'Deny']", "must be Allow or Deny"))]
    pub default_action: Option<String>,
    /// Egress through a member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub egress_gateway: Option<EgressGateway>,
    /// A record of connections, on the relays' standard output.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flow_logs: Option<FlowLogs>,
}

impl Default for VPCNetworkSpec {
    fn default() -> Self {
        Self {
            ipv4_cidr: default_ipv4_cidr(),
            network_token: NetworkToken::default(),
            service_accounts: Vec::new(),
            identity_providers: Vec::new(),
            dns: None,
            tls: None,
            default_action: None,
            egress_gateway: None,
            flow_logs: None,
        }
    }
}

fn default_ipv4_cidr() -> String {
    "198.19.0.0/16".to_owned()
}

/// The settings of a network's shared token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct NetworkToken {
    /// Whether the token exists. Turning it off ends its members' traffic, and the manager deletes its Secret.
    #[serde(default = "enabled_by_default")]
    pub enabled: bool,
    /// The token's grant, if the spec sets any of its fields.
    #[serde(flatten, deserialize_with = "grant_if_set")]
    #[schemars(with = "Grant")]
    pub grant: Option<Grant>,
}

/// Returns a grant if any of its fields is present. A field that is present but empty gives a grant that allows
/// nothing.
fn grant_if_set<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Grant>, D::Error> {
    let fields = serde_json::Map::deserialize(deserializer)?;
    let is_set = ["labels", "allowedLabels", "allowedRoutes", "allowedDomains"]
        .into_iter()
        .any(|name| fields.contains_key(name));
    is_set.then(|| serde_json::from_value(fields.into()).map_err(D::Error::custom)).transpose()
}

fn enabled_by_default() -> bool {
    true
}

impl Default for NetworkToken {
    fn default() -> Self {
        Self { enabled: enabled_by_default(), grant: None }
    }
}

/// Lets the pods of a ServiceAccount join. An entry with its name comes before one for its whole namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct Account {
    /// The ServiceAccount's namespace.
    #[schemars(length(max = 63))]
    #[x_kube(validation = rule(is_dns_label("self"), format!("must be {DNS_LABEL_ADVICE}")))]
    pub namespace: String,
    /// The ServiceAccount's name. Absent or * means every one in the namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = rule(
        "self.matches('^([*]|[a-z0-9]([-a-z0-9.]*[a-z0-9])?)$')",
        "must be the name of a ServiceAccount, or * for every one in the namespace"
    ))]
    pub name: Option<String>,
    /// The labels and routes that its pods may have.
    #[serde(flatten)]
    pub grant: Grant,
}

impl Account {
    /// Returns the entry that names this ServiceAccount, or else the one for its whole namespace.
    pub fn find<'a>(accounts: &'a [Self], namespace: &str, name: &str) -> Option<&'a Self> {
        let named = |name: &str| {
            accounts.iter().find(|entry| entry.namespace == namespace && entry.name.as_deref().unwrap_or("*") == name)
        };
        named(name).or_else(|| named("*"))
    }
}

/// Whether members may offer a default route.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct EgressGateway {
    /// Whether a member may offer a default route, and a holder of the network's token any range that is not private.
    #[serde(default)]
    pub enabled: bool,
}

/// Whether connections are logged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct FlowLogs {
    /// Whether relays write a flow event for each connection that members accept or refuse.
    #[serde(default)]
    pub enabled: bool,
}

/// What the manager has provisioned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct VPCNetworkStatus {
    /// The network's IPv6 /72. Written once; a value that is already here is adopted.
    #[serde(rename = "overlayCIDR", default, skip_serializing_if = "Option::is_none")]
    pub overlay_cidr: Option<String>,
    /// The DNS domain of the network's services and members.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    /// What relays and agents must be able to do in order to serve or join the network.
    #[serde(rename = "requiredCapabilities", default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub required_capabilities: BTreeSet<String>,
    /// The ServiceAccount whose pods may join as gateways, as namespace/name, while a VPCService has a serviceRef.
    #[serde(rename = "gatewayAccount", default, skip_serializing_if = "Option::is_none")]
    pub gateway_account: Option<String>,
    /// The Proxies that the manager runs in this network.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub proxies: Vec<ManagedProxy>,
    /// The certificates of the network's CA, in PEM, once spec.tls or a Proxy has asked for one.
    #[serde(rename = "caBundle", default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<String>,
    /// The network's token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials: Option<Credentials>,
    /// The identity providers' keys, and whether they answer.
    #[serde(rename = "identityProviders", default, skip_serializing_if = "Vec::is_empty")]
    pub identity_providers: Vec<ProviderStatus>,
    /// Ready, IPv4Available and, with identity providers, ProvidersReady.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

/// The ID of a credential, and where to find its token.
#[derive(Clone, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Credentials {
    /// The Secret that holds the keys token and ca.crt. Deleting it revokes the credential, and a new one is made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretRef>,
    /// Names the credential: the token's SHA-256, or for a TunnelNode an ID that all its tokens carry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The token itself, only when the manager runs with --credentials-in-status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Credentials").field("secret_ref", &self.secret_ref).finish_non_exhaustive()
    }
}

impl VPCNetwork {
    /// Returns whether connections are logged.
    pub fn has_flow_logs(&self) -> bool {
        self.spec.flow_logs.as_ref().is_some_and(|flow_logs| flow_logs.enabled)
    }

    /// Returns whether the network denies by default. An unknown action from a later release counts as `Deny`.
    pub fn is_closed(&self) -> bool {
        self.spec.default_action.as_deref().is_some_and(|action| action != "Allow")
    }

    /// Returns the grant of the network's token. `None` means that any label and any route is allowed.
    pub fn token_grant(&self) -> Option<Grant> {
        self.spec.network_token.grant.clone().or_else(|| self.is_closed().then(Grant::default))
    }

    /// Returns whether `egressGateway` is enabled, so that a member may offer a default route.
    pub fn allows_egress(&self) -> bool {
        self.spec.egress_gateway.as_ref().is_some_and(|gateway| gateway.enabled)
    }

    /// Returns the DNS records of the managed Proxies, and then those of the spec, which win.
    pub fn records(&self) -> Vec<DnsRecord> {
        let of_proxy = |ManagedProxy { name, hosts, .. }: &ManagedProxy| {
            let service = Some(proxy::service_name(name));
            Vec::from_iter(hosts.iter().map(|host| DnsRecord {
                name: host.clone(),
                service: service.clone(),
                addresses: Vec::new(),
            }))
        };
        self.proxies()
            .iter()
            .flat_map(of_proxy)
            .chain(self.spec.dns.iter().flat_map(|dns| &dns.records).cloned())
            .collect()
    }

    /// Returns the Proxies that the manager runs in this network.
    pub fn proxies(&self) -> &[ManagedProxy] {
        self.status.as_ref().map_or(&[], |status| &status.proxies)
    }

    /// Returns what the status says about the identity providers.
    pub fn provider_statuses(&self) -> &[ProviderStatus] {
        self.status.as_ref().map_or(&[], |status| &status.identity_providers)
    }

    /// Returns the IPv6 /72 from the status, if there is one.
    pub fn prefix(&self) -> Option<anyhow::Result<NetworkPrefix>> {
        let text = self.status.as_ref()?.overlay_cidr.as_deref().filter(|text| !text.is_empty())?;
        Some(text.parse())
    }

    /// Returns the network ID, if the status has a valid /72.
    pub fn id(&self) -> Option<u32> {
        self.prefix()?.ok().map(NetworkPrefix::id)
    }

    /// Returns the IPv6 and IPv4 ranges, if the status has a /72 and both are valid.
    pub fn ranges(&self) -> Option<Ranges> {
        Some(Ranges { prefix: self.prefix()?.ok()?, ipv4: self.ipv4_range().ok()? })
    }

    /// Parses `spec.ipv4CIDR` and clears its host bits. Fails unless it is an IPv4 range from /8 to /30.
    pub fn ipv4_range(&self) -> anyhow::Result<Ipv4Net> {
        let text = &self.spec.ipv4_cidr;
        let range = text.parse::<Ipv4Net>().ok().filter(|net| (8..=30).contains(&net.prefix_len()));
        range
            .map(|net| net.trunc())
            .with_context(|| format!("spec.ipv4CIDR {text:?} is not an IPv4 range from /8 to /30"))
    }
}
