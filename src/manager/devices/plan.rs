//! Computes a VPCDevice's status. It does no I/O.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use vpc_api::{
    condition::{CONFIG_CURRENT, CONNECTED, Condition, NO_GATEWAY, Problem, READY, RESOLVED_REFS, STABLE_ENDPOINT},
    device::{DeviceConfig, MAX_ALLOWED_IPS, VPCDevice, VPCDeviceStatus},
    network::VPCNetwork,
};
use vpc_auth::proof::PrivateKey;
use vpc_command_line::output::list;
use vpc_policy::PolicySet;
use vpc_types::{
    address::{Index, Ranges, base_address, is_default},
    key::PublicKey,
    names::{DEVICE_SUBDOMAIN, HostPort, is_short_for},
    transport::Family,
};

use super::{
    endpoint::Endpoints,
    routes::{self, Router},
};

/// A message names at most this many ranges.
const MAX_NAMED: usize = 8;

/// What holds for all devices of a network.
pub struct NetworkFacts {
    /// The inner `None` stands for a network that cannot be read.
    pub network: Option<Option<VPCNetwork>>,
    pub gateway_key: Option<(PublicKey, PrivateKey)>,
    pub has_gateway: bool,
    pub endpoints: Endpoints,
    pub routers: Vec<Router>,
    pub policy_set: PolicySet,
}

pub struct Facts {
    pub key_problem: Option<Problem>,
    pub index: Option<Index>,
    /// Whether the device answers its gateway, or `None` if it has no Tunnel.
    pub answers: Option<bool>,
    pub now: Timestamp,
}

impl NetworkFacts {
    pub fn ranges(&self) -> Option<Ranges> {
        self.readable()?.ranges()
    }

    /// Returns whether the network exists, but what a device needs of it or of the gateways is not known just now.
    pub fn is_unknown(&self) -> bool {
        self.network.is_some() && (self.ranges().is_none() || self.gateway_key.is_none())
    }

    fn readable(&self) -> Option<&VPCNetwork> {
        self.network.as_ref()?.as_ref()
    }
}

/// Returns the index that the device's status has, if it is of these ranges.
pub fn listed_index(device: &VPCDevice, ranges: Ranges) -> Option<Index> {
    ranges.owner_of(base_address(device.status.as_ref()?.addresses.first()?)?)
}

pub fn status(device: &VPCDevice, shared: &NetworkFacts, facts: Facts) -> VPCDeviceStatus {
    let (name, network) = (device.name_any(), device.network());
    let unready = |ready| VPCDeviceStatus { conditions: vec![ready], ..VPCDeviceStatus::default() };
    let refused = |(reason, message): Problem| Condition::new(READY, false, reason, message);
    if shared.network.is_none() {
        return unready(Condition::network_not_found(READY, network));
    }
    let domain = shared.readable().and_then(|network| network.status.as_ref()?.domain.as_ref());
    let Some((ranges, domain)) = shared.ranges().zip(domain) else {
        return unready(refused(("NetworkNotReady", format!("see `kubectl describe vpcnetwork {network}`"))));
    };
    let Some((gateway_key, private_key)) = &shared.gateway_key else {
        return unready(refused((
            "NoGatewayKey",
            "the Secret vpc-device-gateway is not usable: see the manager's log".into(),
        )));
    };
    let Some(index) = facts.index else {
        return unready(refused(
            facts.key_problem.unwrap_or(("NoAddress", "the network has no free address".to_owned())),
        ));
    };
    let own = Vec::from_iter(ranges.prefixes_of(index).map(|prefix| prefix.network()));
    let mut status = VPCDeviceStatus {
        addresses: own.iter().map(ToString::to_string).collect(),
        dns_name: Some(format!("{name}.{DEVICE_SUBDOMAIN}.{domain}")),
        ..VPCDeviceStatus::default()
    };
    if let Some(problem) = facts.key_problem {
        return VPCDeviceStatus { conditions: vec![refused(problem)], ..status };
    }
    status.public_key = Some(device.spec.public_key.clone());
    status.member_key = Some(private_key.of_device(network, &name).public().to_string());

    let endpoint = endpoint_of(device, &shared.endpoints);
    let is_closed = shared.readable().is_some_and(VPCNetwork::is_closed);
    let viewer = is_closed.then(|| (&shared.policy_set, shared.policy_set.profile(&device.member_labels(), &[])));
    let usable = routes::usable(&shared.routers, viewer);
    let ranges_for = |endpoint: Option<&HostPort>| match device.spec.exit_node {
        Some(_) => Family::BOTH.map(Family::everything).into(),
        None => {
            // With the dialled address among them, wg-quick would route the tunnel through itself.
            let dialled = endpoint.and_then(|endpoint| endpoint.parts().0.parse::<IpAddr>().ok()).map(IpNet::from);
            let excluded = device.spec.excluded_routes.iter().filter_map(|range| range.parse().ok());
            routes::allowed_ips(
                ranges,
                usable.iter().map(|(_, route)| *route),
                &Vec::from_iter(excluded.chain(dialled)),
            )
        }
    };
    let listed = |ranges: &[IpNet]| ranges.iter().take(MAX_ALLOWED_IPS).map(ToString::to_string).collect();
    let allowed_ips = ranges_for(endpoint.as_ref().ok());
    let resolver = own.last().filter(|own| own.is_ipv4()).and(ranges.ipv4_of(Index::DNS));
    status.config = endpoint.as_ref().ok().map(|endpoint| DeviceConfig {
        addresses: own.iter().rev().map(|address| IpNet::from(*address).to_string()).collect(),
        dns: vec![resolver.map_or(ranges.ipv6_of(Index::DNS).to_string(), |it| it.to_string()), domain.clone()],
        gateway_key: gateway_key.to_string(),
        endpoint: endpoint.to_string(),
        allowed_ips: listed(&allowed_ips),
    });

    let expired = || ("Expired", "the device has expired: extend its spec.expiresAt, or remove it".to_owned());
    let no_gateway = || {
        (
            NO_GATEWAY,
            "no device gateway is connected: set the chart's devices.enabled, or see the gateways' log".to_owned(),
        )
    };
    let problem = (device.has_expired(facts.now).then(expired))
        .or(endpoint.as_ref().err().cloned())
        .or((!shared.has_gateway).then(no_gateway));
    status.conditions =
        vec![Condition::unless(problem, READY, ("Accepted", "it may connect")), connected(facts.answers)];
    if let Some((config, endpoint)) = status.config.as_ref().zip(endpoint.ok()) {
        let fine = ("Stable", "it is not known to depend on one node or relay");
        status.conditions.push(Condition::unless(shared.endpoints.weakness(&endpoint), STABLE_ENDPOINT, fine));
        let printed = device.printed_config();
        let former = printed.as_ref().and_then(|printed| printed.endpoint.parse().ok()).filter(|former| {
            *former != endpoint && device.spec.endpoint.is_none() && shared.endpoints.is_on_node_port(former)
        });
        status.conditions.push(match former {
            None => config_current(&name, printed.as_ref(), config),
            Some(former) => {
                let (endpoint, allowed_ips) = (former.to_string(), listed(&ranges_for(Some(&former))));
                let doubt = format!(
                    "its file dials {former}, where no relay runs now: if that node is gone, run `kubectl vpc device config {name}`"
                );
                Some(config_current(&name, printed.as_ref(), &DeviceConfig { endpoint, allowed_ips, ..config.clone() }))
                    .filter(|current| !current.holds())
                    .unwrap_or_else(|| Condition::unknown(CONFIG_CURRENT, "NodeNotChecked", doubt))
            }
        });
    }
    let too_many = || {
        (
            "TooManyRoutes",
            format!("its file has only {MAX_ALLOWED_IPS} of {} ranges: merge the routers' routes", allowed_ips.len()),
        )
    };
    let problem = exit_problem(device, domain, &usable).or((allowed_ips.len() > MAX_ALLOWED_IPS).then(too_many));
    status.conditions.push(Condition::unless(problem, RESOLVED_REFS, ("Resolved", "its routes can be used")));
    status
}

/// Returns the address for the device's next file.
fn endpoint_of(device: &VPCDevice, endpoints: &Endpoints) -> Result<HostPort, Problem> {
    if let Some(given) = &device.spec.endpoint {
        return given.parse().map_err(|error| ("NoEndpoint", format!("spec.endpoint is not valid: {error}")));
    }
    endpoints
        .choose(device.printed_config().as_ref().or(device.config()).map(|config| config.endpoint.as_str()))
        .cloned()
}

fn connected(answers: Option<bool>) -> Condition {
    match answers {
        Some(true) => Condition::new(CONNECTED, true, "Connected", "a gateway has a session with it"),
        Some(false) => Condition::new(CONNECTED, false, "Silent", "it has stopped answering its gateway"),
        None => {
            Condition::new(CONNECTED, false, "NotConnected", "no gateway has a session with it: turn its tunnel on")
        }
    }
}

fn exit_problem(device: &VPCDevice, domain: &str, usable: &[(&Router, IpNet)]) -> Option<Problem> {
    let wanted = device.spec.exit_node.as_ref()?;
    let exits = usable.iter().filter(|(_, route)| is_default(*route)).map(|(router, _)| &router.names);
    let named = exits.filter(|names| names.iter().any(|name| is_short_for(wanted, name, domain)));
    match &Vec::from_iter(BTreeSet::from_iter(named.filter_map(|names| names.last())))[..] {
        [_] => None,
        [] => {
            let cure = "it needs --route 0.0.0.0/0, and in a closed network a policy with a cidr";
            Some(("NoExitNode", format!("there is no exit node {wanted}, so other traffic is stopped: {cure}")))
        }
        several => Some((
            "AmbiguousExitNode",
            format!("{wanted} fits {}: give one in spec.exitNode", list(several.iter().take(MAX_NAMED))),
        )),
    }
}

fn config_current(name: &str, printed: Option<&DeviceConfig>, wanted: &DeviceConfig) -> Condition {
    let command = format!("`kubectl vpc device config {name}`");
    let Some(printed) = printed else {
        return Condition::unknown(CONFIG_CURRENT, "NotPrinted", format!("no file has been printed: run {command}"));
    };
    let only_in = |one: &DeviceConfig, other: &DeviceConfig| {
        list(one.allowed_ips.iter().filter(|range| !other.allowed_ips.contains(range)).take(MAX_NAMED))
    };
    let (reason, difference) = match (only_in(wanted, printed), only_in(printed, wanted)) {
        _ if printed.gateway_key != wanted.gateway_key => {
            ("GatewayKeyChanged", "has the gateways' former key".to_owned())
        }
        _ if (&printed.addresses, &printed.dns) != (&wanted.addresses, &wanted.dns) => {
            ("AddressesChanged", "has other addresses or DNS settings".to_owned())
        }
        _ if printed.endpoint != wanted.endpoint => {
            ("EndpointChanged", format!("dials {}, and not {}", printed.endpoint, wanted.endpoint))
        }
        (added, _) if !added.is_empty() => ("RoutesChanged", format!("lacks {added}")),
        (_, removed) if !removed.is_empty() => ("RoutesChanged", format!("has {removed}, which it cannot use")),
        _ => return Condition::new(CONFIG_CURRENT, true, "Current", "the file that was last printed is up to date"),
    };
    Condition::new(CONFIG_CURRENT, false, reason, format!("its file {difference}: import the one from {command}"))
}
