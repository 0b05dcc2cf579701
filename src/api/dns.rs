//! Defines the names of a VPCNetwork: its DNS settings, and the domains of its CA.

use kube::KubeSchema;
use serde::{Deserialize, Serialize};

use super::{common::rule, grant::DOMAIN_PATTERN};

/// The DNS settings of a network's members.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct Dns {
    /// Resolvers for names outside the zone, as IP or IP:port. A host that keeps its own resolvers asks these only for the
    /// search domains. Without any, each member's own are used.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), inner(length(max = 64)))]
    #[x_kube(validation = are_servers())]
    pub servers: Vec<String>,
    /// Domains to try, in order, for a name with fewer dots than ndots.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(max = 253)))]
    #[x_kube(validation = rule(
        r"self.all(d, d.matches('^([A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?(\\.|$))+$'))",
        "each search domain must be a DNS name, such as corp.example.com"
    ))]
    pub search_domains: Vec<String>,
    /// How many dots a name needs in order to skip the search domains. Absent means 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 15))]
    pub ndots: Option<i32>,
    /// Split DNS: domains whose names go to servers of their own, through the network, and nowhere else.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["domain".into()]))]
    pub zones: Vec<DnsZone>,
    /// Names that members resolve by themselves. Among these and the zones, the longest match wins.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
    pub records: Vec<DnsRecord>,
}

/// A domain that has its own DNS servers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct DnsZone {
    /// The domain, such as acme.internal. It covers that name and all below it.
    #[schemars(length(max = 253))]
    #[x_kube(validation = rule(
        r"self.matches('^([A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?(\\.|$))+$')",
        "must be a DNS name with no wildcard, such as acme.internal"
    ))]
    pub domain: String,
    /// Its servers, as IP or IP:port, in order. Each must be a member, a virtual IP, or behind a router.
    #[schemars(length(min = 1, max = 8), inner(length(max = 64)))]
    #[x_kube(validation = are_servers())]
    pub servers: Vec<String>,
}

/// A name for a service, or for addresses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = rule("has(self.service) != has(self.addresses)", "give exactly one of service and addresses"))]
pub struct DnsRecord {
    /// The name, such as wiki.example.com, or *.dev.example.com for every name below that.
    #[schemars(length(max = 253), regex(pattern = DOMAIN_PATTERN))]
    pub name: String,
    /// The name of a VPCService in this network. The record does not exist for a member from which policy hides it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub service: Option<String>,
    /// The IPv4 and IPv6 addresses to answer with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 8), inner(length(max = 45)))]
    #[x_kube(validation = rule("self.all(a, isIP(a))", "each must be an IP address, such as 10.1.0.9"))]
    pub addresses: Vec<String>,
}

/// The settings of the CA that issues certificates to a network's Proxies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct NetworkTls {
    /// The domains, besides the network's own, for whose names the CA may issue. Clients need its new certificate for one that is added.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(max = 253)))]
    #[x_kube(validation = rule(
        r"self.all(d, d.matches('^([A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?(\\.|$))+$'))",
        "each must be a DNS name with no wildcard, such as example.com"
    ))]
    pub domains: Vec<String>,
}

fn are_servers() -> kube::core::Rule {
    rule(
        "self.all(s, isIP(s) || s.matches('^([0-9.]+|[[][0-9a-fA-F:]+[]]):[1-9][0-9]{0,4}$') \
         && isIP(s.startsWith('[') ? s.substring(1, s.indexOf(']')) : s.substring(0, s.indexOf(':'))) \
         && int(s.substring(s.lastIndexOf(':') + 1)) <= 65535)",
        "each server must be an IP address with an optional port, such as 10.0.0.2 or [fd00::2]:5353",
    )
}
