//! Works out where a connection would arrive, before policies are applied. It does no I/O.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use kube::ResourceExt;
use vpc_api::{
    condition::{self, Conditioned, LISTENING, NOT_LISTENING, RESOLVED_REFS},
    device::{DeviceConfig, VPCDevice},
    network::VPCNetwork,
    service::VPCService,
};
use vpc_command_line::output::{count, list};
use vpc_protocol::access::{protocol_name, protocol_number};
use vpc_types::{address::is_default, credential::DEVICE, names::is_short_for, scope::covers, synthetic};

use super::target::{Destination, Target};
use crate::{
    member::{MemberSummary, RELAY_DOWN},
    problem::Problem,
    snapshot::Snapshot,
};

/// Limits the endpoints that are probed when a service is not reached through its virtual IPs.
const MAX_PROBED_ENDPOINTS: usize = 8;

pub struct Arrival<'a> {
    /// The members that could receive the connection (at least one). A client picks among those that it may reach.
    pub members: Vec<&'a MemberSummary>,
    /// The destination address, if the members only route to it.
    pub routed: Option<IpAddr>,
    /// The destination port when the connection reaches these members.
    pub port: u16,
    /// For a service, the port that its members, or the backends behind its gateways, listen on.
    pub target_port: Option<u16>,
    pub note: Option<String>,
}

impl<'a> Arrival<'a> {
    /// Returns an error that explains why, if there is no path to the target.
    pub fn find(
        snapshot: &'a Snapshot,
        network: &VPCNetwork,
        from: &MemberSummary,
        target: &Target<'a>,
        to: &Destination,
        is_shown: impl Fn(&MemberSummary, IpNet) -> bool,
    ) -> Result<Self, Problem> {
        if let Some(other) = target.network().filter(|other| *other != from.network) {
            return Err(Problem::new("OtherNetwork", format!("it is in network {other}, and networks are not joined")));
        }
        let has_no_address = |member: &MemberSummary| {
            let message = format!("the packets of {} do not get through yet", member.name);
            member.absence().cloned().unwrap_or_else(|| Problem::new("NoAddresses", message))
        };
        let has_no_relay = |member: &MemberSummary| {
            Problem::new(RELAY_DOWN, format!("no relay of {} runs: run `kubectl vpc doctor`", member.name))
        };
        let is_published = matches!(target, Target::Service(service) if service.is_published());
        match *target {
            _ if from.addresses.is_empty() => Err(has_no_address(from)),
            _ if from.has_no_running_relay() => Err(has_no_relay(from)),
            Target::Member(member) if member.is_node() => {
                Err(Problem::new("Node", "a node only carries its pods' connections, and takes none"))
            }
            _ if from.is_node() && !is_published => {
                Err(Problem::new("NotPublished", "a node reaches only services that have a spec.publish"))
            }
            Target::Member(member) if member.addresses.is_empty() => Err(has_no_address(member)),
            Target::Member(member) if member.has_no_running_relay() => Err(has_no_relay(member)),
            Target::Member(member) => {
                Ok(Arrival { members: vec![member], routed: None, port: to.port, target_port: None, note: None })
            }
            Target::Routed(ref name) => Ok(at_name(snapshot, from, name, to.port)),
            Target::Service(service) => at_service(snapshot, service, to),
            Target::Address(address) => at_router(snapshot, network, from, address, to.port, is_shown),
        }
    }

    /// Returns an error if the port is closed at all of the members, or a note if it is closed at only some.
    pub fn check_listening(&self, target: &Target, to: &Destination) -> Result<Option<String>, Problem> {
        let (protocol, direct) = (protocol_name(to.protocol).unwrap_or_default(), self.routed.is_none());
        let closed_at = |member: &&'a MemberSummary| Some((*member, member.closed_port(protocol, self.port)?));
        let closed: Vec<_> = self.members.iter().filter(|_| direct).filter_map(closed_at).collect();
        let Some((member, port)) = closed.first() else { return Ok(None) };
        // A gateway tries another backend when one is closed.
        let has_other_backend = matches!(target, Target::Service(service) if port.backend.is_some()
            && condition::find(service.conditions(), LISTENING).is_some_and(|it| it.reason != NOT_LISTENING));
        let message = format!("{} has found that {}", member.name, port.explain());
        if closed.len() < self.members.len() || has_other_backend {
            return Ok(Some(message));
        }
        Err(Problem::new(NOT_LISTENING, message))
    }

    /// Returns the addresses of each server to probe, IPv4 first. A node does not use virtual IPs.
    pub fn addresses(&self, from: &MemberSummary, target: &Target, to: &Destination) -> Vec<Vec<SocketAddr>> {
        let at = |mut addresses: Vec<IpAddr>, port| {
            addresses.sort();
            addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect()
        };
        match (target, to.host.parse()) {
            (_, Ok(address)) if !from.is_node() => vec![at(vec![address], to.port)],
            (Target::Service(service), _) if service.vips().next().is_some() && !from.is_node() => {
                vec![at(service.vips().collect(), to.port)]
            }
            _ => {
                let members = self.members.iter().take(MAX_PROBED_ENDPOINTS);
                members
                    .map(|member| at(self.routed.map_or(member.addresses.clone(), |it| vec![it]), self.port))
                    .collect()
            }
        }
    }
}

fn at_service<'a>(snapshot: &'a Snapshot, service: &'a VPCService, to: &Destination) -> Result<Arrival<'a>, Problem> {
    let ports = service.ports();
    let port =
        match ports.iter().find(|port| port.port == to.port && protocol_number(&port.protocol) == Some(to.protocol)) {
            Some(port) => port.target_port,
            None if ports.is_empty() => to.port,
            None => {
                let ports = list(ports.iter().map(|port| format!("{}/{}", port.port, port.protocol)));
                return Err(Problem::new("NoSuchPort", format!("the service has only {ports}")));
            }
        };
    let members: Vec<_> = snapshot.carriers_of(service).filter(|member| member.problems.is_empty()).collect();
    let lacks_backends =
        service.spec.service_ref.is_some() && service.status.as_ref().is_none_or(|status| status.endpoints.is_empty());
    if members.is_empty() || lacks_backends {
        return Err(Problem::new(
            "NoEndpoints",
            format!("nothing would answer: run `kubectl vpc why {}`", service.name_any()),
        ));
    }
    let (protocol, listed) =
        (protocol_name(to.protocol).unwrap_or_default(), service.status.iter().flat_map(|it| &it.endpoints));
    let (target_port, whom) = match listed.filter_map(|backend| backend.port).min() {
        Some(backends) => {
            (backends, format!("its backends, through port {port} of {}", count(members.len(), "gateway")))
        }
        None => (port, count(members.len(), "endpoint")),
    };
    let note = (port != 0).then(|| format!("the target port is {target_port}/{protocol}, at {whom}"));
    Ok(Arrival { members, routed: None, port, target_port: note.is_some().then_some(target_port), note })
}

fn at_name<'a>(snapshot: &'a Snapshot, from: &MemberSummary, name: &str, port: u16) -> Arrival<'a> {
    let routes_it = |member: &&MemberSummary| member.domains.iter().any(|domain| domain.covers(name));
    let members =
        Vec::from_iter(snapshot.members.iter().filter(|member| member.network == from.network).filter(routes_it));
    let whom = if from.issuer(DEVICE).is_some() { "" } else { ", for an agent with --accept-routes" };
    let routers = list(members.iter().map(|router| &router.name));
    let note =
        Some(format!("{name} is routed by {routers}{whom}, if it resolves to an address that their grant allows"));
    Arrival { members, routed: Some(synthetic::POOLS[0].network()), port, target_port: None, note }
}

fn at_router<'a>(
    snapshot: &'a Snapshot,
    network: &VPCNetwork,
    from: &MemberSummary,
    address: IpAddr,
    port: u16,
    is_shown: impl Fn(&MemberSummary, IpNet) -> bool,
) -> Result<Arrival<'a>, Problem> {
    let is_routable = network.ranges().is_some_and(|ranges| ranges.is_routable(address));
    let is_connected = |member: &&MemberSummary| !member.addresses.is_empty() && !member.has_no_running_relay();
    let routers = snapshot.members.iter().filter(|member| is_routable && member.network == network.name_any());
    let routers = routers.filter(is_connected);
    let offers = routers.clone().flat_map(|router| router.routes.iter().map(move |route| (router, route)));
    let covering = offers.filter(|(_, route)| covers(**route, address));
    // An agent uses the longest prefix among the routes that it is told about.
    let Some((_, route)) = covering.max_by_key(|(router, route)| (is_shown(router, **route), route.prefix_len()))
    else {
        return Err(Problem::new("NoRoute", "no connected member has this address, or routes it"));
    };
    let mut members: Vec<_> = routers.filter(|router| router.routes.contains(route)).collect();
    let device = snapshot.device_of(from).filter(|_| is_default(*route));
    if let Some((device, wanted)) = device.and_then(|device| Some((device, device.spec.exit_node.as_ref()?))) {
        let domain = network.status.as_ref().and_then(|status| status.domain.as_deref()).unwrap_or_default();
        members.retain(|exit| exit.tunnels[0].dns_names().iter().any(|name| is_short_for(wanted, name, domain)));
        let unresolved = condition::find(device.conditions(), RESOLVED_REFS).filter(|it| !it.holds());
        if members.is_empty() || unresolved.is_some() {
            let message = unresolved.map_or(format!("there is no exit node {wanted}"), |it| it.message.clone());
            return Err(Problem::new("NoRoute", message));
        }
    }
    let whom = match from.issuer(DEVICE) {
        Some(_) => "",
        None if is_default(*route) => ", for an agent with --exit-node",
        None => ", for an agent with --accept-routes",
    };
    let note = format!("{route} is routed by {}{whom}", list(members.iter().map(|router| &router.name)));
    Ok(Arrival { members, routed: Some(address), port, target_port: None, note: Some(note) })
}

/// Returns why a device would not send packets for this routed address into its tunnel.
pub fn missing_in_file(device: &VPCDevice, address: IpAddr) -> Option<Problem> {
    let has_it = |config: &DeviceConfig| {
        config.allowed_ips.iter().any(|range| range.parse().is_ok_and(|range: IpNet| range.contains(&address)))
    };
    let cure = match (has_it(device.config()?), device.printed_config()) {
        (false, _) => "only an exit node leads there, so set its spec.exitNode, and import a new file".to_owned(),
        (true, Some(printed)) if !has_it(&printed) => {
            format!("import the one from `kubectl vpc device config {}`", device.name_any())
        }
        (true, _) => return None,
    };
    Some(Problem::new("NotInFile", format!("the device's file does not send {address} into its tunnel: {cure}")))
}
