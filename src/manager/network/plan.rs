//! Computes a VPCNetwork's status from what has been provisioned for it. It does no I/O.

use kube::ResourceExt;
use vpc_api::{
    condition::{self, Condition, IPV4_AVAILABLE, READY, RESOLVED_REFS},
    network::{Credentials, VPCNetwork, VPCNetworkStatus},
    proxy::ManagedProxy,
};
use vpc_protocol::control::{PEER_REMOVAL, POLICY};
use vpc_types::address::NetworkPrefix;

use crate::identity_providers::Findings;

pub struct Facts {
    pub providers: Findings,
    pub prefix: Result<NetworkPrefix, Problem>,
    pub ipv4_exhausted: bool,
    pub gateway_account: Option<String>,
    pub credentials: Option<Credentials>,
    pub proxies: Vec<ManagedProxy>,
    pub ca_bundle: Option<String>,
    /// The names of the network's VPCServices.
    pub services: Vec<std::sync::Arc<str>>,
}

/// The reason why a network has no /72 prefix of its own.
pub enum Problem {
    Invalid(String),
    HeldBy(String),
    Exhausted,
}

pub fn status(network: &VPCNetwork, facts: Facts, zone: &str, now: &str) -> VPCNetworkStatus {
    let current = network.status.clone().unwrap_or_default();
    let name = network.name_any();
    let mut conditions = vec![ready(network, &facts), ipv4_available(facts.ipv4_exhausted)];
    conditions.extend(records_resolve(network, &facts));
    conditions.extend(facts.providers.condition);
    // Capabilities that a later release requires are kept, so that an upgrade in progress cannot open a closed network.
    let mut required = current.required_capabilities;
    required.remove(POLICY);
    required.extend([PEER_REMOVAL].into_iter().chain(network.is_closed().then_some(POLICY)).map(str::to_owned));
    VPCNetworkStatus {
        overlay_cidr: current.overlay_cidr.filter(|text| !text.is_empty()).or(facts.prefix.ok().map(String::from)),
        domain: Some(format!("{name}.{zone}")),
        required_capabilities: required,
        gateway_account: facts.gateway_account,
        credentials: facts.credentials,
        proxies: facts.proxies,
        ca_bundle: facts.ca_bundle,
        identity_providers: facts.providers.statuses,
        conditions: condition::merge(&current.conditions, conditions, network.metadata.generation, now),
    }
}

fn ready(network: &VPCNetwork, facts: &Facts) -> Condition {
    const CURE: &str = "remove status.overlayCIDR to get a free one";
    let (reason, message) = match (&facts.prefix, network.ipv4_range()) {
        (Err(Problem::Invalid(why)), ..) => ("InvalidOverlayCIDR", format!("{why}: {CURE}")),
        (Err(Problem::HeldBy(other)), ..) => ("OverlayConflict", format!("network {other} holds this ID: {CURE}")),
        (Err(Problem::Exhausted), ..) => ("OverlayExhausted", "every network ID is taken".to_owned()),
        (_, Err(error)) => ("InvalidIPv4CIDR", error.to_string()),
        _ if facts.credentials.is_none() && network.spec.network_token.enabled => {
            return Condition::credential_unavailable();
        }
        _ => return Condition::new(READY, true, "Provisioned", "members can join"),
    };
    Condition::new(READY, false, reason, message)
}

/// Returns `None` unless a record names a service.
fn records_resolve(network: &VPCNetwork, facts: &Facts) -> Option<Condition> {
    let records = network.spec.dns.iter().flat_map(|dns| &dns.records);
    let mut named = records.filter_map(|record| Some((&record.name, record.service.as_deref()?))).peekable();
    named.peek()?;
    let missing = named.find(|(_, service)| facts.services.iter().all(|own| **own != **service));
    let problem = missing.map(|(name, service)| {
        ("ServiceNotFound", format!("the record {name} is for VPCService {service}, which the network lacks"))
    });
    Some(Condition::unless(problem, RESOLVED_REFS, ("Resolved", "each record's service exists")))
}

fn ipv4_available(exhausted: bool) -> Condition {
    if exhausted {
        Condition::new(IPV4_AVAILABLE, false, "Exhausted", "spec.ipv4CIDR is used up, so new members are IPv6-only")
    } else {
        Condition::new(IPV4_AVAILABLE, true, "AddressesFree", "new members get an IPv4 address")
    }
}
