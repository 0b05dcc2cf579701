//! Computes the frontends of one service in one address family, and the endpoints behind them.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use vpc_types::transport::Frontend;

use crate::{
    Family, Locality, Name, Port, Protocol, Service,
    catalog::ServiceState,
    endpoints::{self, Backend, is_usable},
    selection::{Policies, Selection, matching, select},
};

#[derive(Default)]
pub struct Plan {
    pub routes: Vec<(Frontend, Arc<Route>)>,
    pub health_check: Option<HealthCheck>,
    /// The numbers of ports whose Local policy finds endpoints only on other nodes, as `[internal, external]`.
    pub stranded: [i64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HealthCheck {
    pub port: u16,
    /// The number of ready endpoint addresses on this node.
    pub local_ready: usize,
}

/// Describes how one frontend is served.
#[derive(Debug, PartialEq)]
pub struct Route {
    pub origin: Origin,
    /// Whether the traffic policy for this origin is Local.
    pub is_local: bool,
    /// The sources that may connect. `None` allows all sources.
    pub allowed_sources: Option<Vec<IpNet>>,
    pub pool: Arc<Pool>,
}

/// The kind of a frontend's address. If two services claim one frontend, the earlier variant wins, so an external IP
/// cannot take over a cluster IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalIp,
}

/// The endpoints and settings that all frontends of one service port share.
#[derive(Debug, PartialEq)]
pub struct Pool {
    pub service: Name,
    pub port_name: String,
    pub protocol: Protocol,
    pub selection: Selection,
    pub affinity: Option<Duration>,
    /// The endpoints that are serving but get no new connections, sorted.
    unselected: Vec<SocketAddr>,
    /// The endpoints that may be on this node, and so may receive their own packets (hairpin traffic).
    pub nearby: Vec<IpAddr>,
}

impl Pool {
    /// Returns the endpoints that existing flows may keep using.
    pub fn serving(&self) -> impl Iterator<Item = SocketAddr> {
        self.lists().into_iter().flatten().copied()
    }

    pub fn serves(&self, backend: SocketAddr) -> bool {
        self.lists().iter().any(|list| list.binary_search(&backend).is_ok())
    }

    fn lists(&self) -> [&[SocketAddr]; 3] {
        [&self.selection.cluster, &self.selection.local, &self.unselected]
    }
}

pub fn plan(state: &ServiceState, family: Family, here: &Locality) -> Plan {
    let mut plan = Plan::default();
    let in_family = |address: &IpAddr| family.has(*address) && is_usable(*address);
    let Some(service) = state.service.as_deref().filter(|service| service.cluster_ips.iter().any(in_family)) else {
        return plan;
    };
    let allowed_sources = allowed_sources(service, family, here);
    let mut local_ready = HashSet::new();
    for port in &service.ports {
        let frontends: Vec<_> = frontends(service, port, here).filter(|(_, at)| in_family(&at.address)).collect();
        let is_external = port.node_port.is_some() || frontends.iter().any(|(origin, _)| *origin != Origin::ClusterIp);
        let policies =
            Policies { internal_local: service.internal_local, external_local: service.external_local, is_external };
        let backends = endpoints::of_port(state.slices.iter().map(Arc::as_ref), port, family, &here.node);
        local_ready.extend(matching(&backends, |one| one.ready && one.is_on(&here.node)).iter().map(SocketAddr::ip));

        let selection = select(&backends, policies, here);
        if selection.has_any && selection.local.is_empty() {
            plan.stranded[0] += i64::from(service.internal_local);
            plan.stranded[1] += i64::from(service.external_local && is_external);
        }
        let mut unselected = matching(&backends, |one| one.serving || one.ready);
        unselected
            .retain(|at| [&selection.cluster, &selection.local].iter().all(|list| list.binary_search(at).is_err()));
        unselected.shrink_to_fit();
        let pool = Arc::new(Pool {
            service: state.name.clone(),
            port_name: port.name.clone(),
            protocol: port.protocol,
            selection,
            affinity: service.affinity.filter(|timeout| timeout.as_millis() > 0),
            unselected,
            nearby: nearby(&backends, here),
        });
        plan.routes.extend(frontends.into_iter().map(|(origin, frontend)| {
            let is_local = if origin == Origin::ClusterIp { service.internal_local } else { service.external_local };
            let allowed_sources = allowed_sources.clone().filter(|_| origin == Origin::LoadBalancer);
            (frontend, Arc::new(Route { origin, is_local, allowed_sources, pool: pool.clone() }))
        }));
    }
    plan.health_check = service.health_check_port.map(|port| HealthCheck { port, local_ready: local_ready.len() });
    plan
}

fn frontends<'a>(
    service: &'a Service,
    port: &'a Port,
    here: &'a Locality,
) -> impl Iterator<Item = (Origin, Frontend)> + 'a {
    let origins = [
        (Origin::ClusterIp, &service.cluster_ips, port.port),
        (Origin::NodePort, &here.node_port_addresses, port.node_port.unwrap_or(0)),
        (Origin::LoadBalancer, &service.load_balancer_ips, port.port),
        (Origin::ExternalIp, &service.external_ips, port.port),
    ];
    origins.into_iter().filter(|(_, _, number)| *number != 0).flat_map(move |(origin, addresses, number)| {
        addresses.iter().map(move |&address| (origin, Frontend { address, protocol: port.protocol, port: number }))
    })
}

/// Returns the allowed source ranges in this family, or `None` if all sources are allowed. A list that has only ranges
/// of the other family allows no source in this one.
fn allowed_sources(service: &Service, family: Family, here: &Locality) -> Option<Vec<IpNet>> {
    let mut ranges: Vec<_> = service.source_ranges.as_ref()?.iter().map(IpNet::trunc).collect();
    // If the load balancer's address is assigned to the node, the node's own packets have it as their source.
    if ranges.iter().any(|range| family.has(range.addr()) && here.node_addresses.iter().any(|own| range.contains(own)))
    {
        ranges.extend(service.load_balancer_ips.iter().copied().map(IpNet::from));
    }
    ranges.retain(|range| family.has(range.addr()));
    ranges.sort();
    ranges.dedup();
    ranges.iter().all(|range| range.prefix_len() > 0).then_some(ranges)
}

fn nearby(backends: &[Backend], here: &Locality) -> Vec<IpAddr> {
    matching(backends, |one| one.node.is_none() || one.is_on(&here.node)).iter().map(SocketAddr::ip).collect()
}
