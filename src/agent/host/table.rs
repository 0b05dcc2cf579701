//! Computes the entries of the agent's routing table. It does no I/O.

use std::net::{IpAddr, Ipv4Addr};

use vpc_platform::linux::network::{
    routing::{Entries, Target},
    topology::Topology,
};
use vpc_types::transport::Family;

use super::Attachment;
use crate::routes::map::{Decision, RouteMap};

/// Each address needs a routing rule. Replies from addresses beyond this limit are refused.
const MAX_HOST_ADDRESSES: usize = 256;
/// RFC 7600's dummy address. A route to it through the device shows that the table's agent is alive.
const MARKER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 0, 8));

/// Returns the table's routes. Each range that uses the tunnel also has an unreachable route, which stays when the
/// device is removed.
pub fn entries(map: &RouteMap, families: &[Family], device: u32, own: &[Attachment], resolvers: &[IpAddr]) -> Entries {
    let mut entries = Entries::from([(MARKER.into(), Target::Device { index: device, source: None })]);
    for &family in families {
        let source = own.iter().map(|own| own.address).find(|own| family.has(*own));
        let tunnel = source.map(|source| Target::Device { index: device, source: Some(source) });
        let mut table = map.table(family);
        let subnets = map.subnets().iter().filter(|subnet| family.has(subnet.addr()));
        table.extend(subnets.map(|subnet| (*subnet, map.decide(*subnet))));
        // A DNS query needs some route before it can be redirected.
        let unrouted =
            resolvers.iter().filter(|server| family.has(**server) && map.decide(**server) == Decision::Refuse);
        table.extend(unrouted.map(|server| ((*server).into(), Decision::Tunnel)));
        for (range, decision) in table {
            let closed = if map.subnets().contains(&range) { Target::Subnet } else { Target::Unreachable };
            let targets = match decision {
                Decision::Tunnel => [tunnel, Some(closed)],
                Decision::Refuse => [None, Some(closed)],
                Decision::Host => [Some(Target::Throw), (closed == Target::Subnet).then_some(closed)],
            };
            entries.extend(targets.into_iter().flatten().map(|target| (range, target)));
        }
    }
    entries
}

pub fn is_in_use(entries: &Entries) -> bool {
    entries.iter().any(|(_, target)| matches!(target, Target::Device { .. }))
}

/// Returns the host's addresses that can be reached from beyond its own links.
pub fn host_addresses(host: &Topology) -> Vec<IpAddr> {
    let is_link_local = |own: &IpAddr| matches!(own, IpAddr::V6(own) if own.is_unicast_link_local());
    let own = host.addresses().map(|own| own.addr());
    own.filter(|own| !own.is_loopback() && !is_link_local(own)).take(MAX_HOST_ADDRESSES).collect()
}

/// Returns those of the host's resolvers that are neither on this host nor in the network.
pub fn outside_resolvers(resolvers: &[IpAddr], map: &RouteMap, host: &Topology) -> Vec<IpAddr> {
    let is_inside = |resolver: &IpAddr| {
        let is_in_subnet = map.subnets().iter().any(|subnet| subnet.contains(resolver));
        resolver.is_loopback()
            || host.addresses().any(|own| own.addr() == *resolver)
            || host.overlays.iter().any(|(range, _)| range.contains(resolver))
            || is_in_subnet && map.decide(*resolver) == Decision::Tunnel
    };
    resolvers.iter().copied().filter(|resolver| !is_inside(resolver)).collect()
}
