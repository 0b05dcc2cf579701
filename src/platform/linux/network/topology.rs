//! Reads the host's interfaces, addresses and routes into plain values, and watches them for changes.

use std::{
    collections::{HashMap, HashSet},
    io,
    net::IpAddr,
    time::Duration,
};

use anyhow::Context;
use futures::{FutureExt, TryStreamExt};
use ipnet::IpNet;
use nix::libc;
use rtnetlink::{
    packet_route::{
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
        link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage},
        route::{RouteAttribute, RouteMessage, RouteProtocol, RouteType},
    },
    sys::{AsyncSocket, AsyncSocketExt, SocketAddr, TokioSocket, protocols::NETLINK_ROUTE},
};

use super::{
    netlink::{self, Netlink, in_time},
    routing,
};
use crate::{
    linux::tun,
    routes::{Origin, Route},
};

/// The delay that lets a burst of messages finish, as when a link comes up with its addresses and routes.
const SETTLE: Duration = Duration::from_millis(20);

/// A snapshot of the host's network. Agents' devices and their routes appear only in `overlays` and `tunnels`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    pub interfaces: Vec<Interface>,
    pub routes: Vec<Route>,
    /// The ranges of the networks that agents have attached, with their device's index.
    pub overlays: Vec<(IpNet, u32)>,
    /// The names of agents' devices.
    pub tunnels: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    /// The interface's addresses, each with its on-link prefix length.
    pub addresses: Vec<IpNet>,
    pub is_bridge: bool,
    /// Whether this is a bridge with a port that is not a veth, and so does not lead to a container.
    pub bridges_to_outside: bool,
}

impl Topology {
    pub async fn read(netlink: &Netlink) -> anyhow::Result<Self> {
        let dumps = async {
            let links: Vec<_> = in_time(netlink.0.link().get().execute().try_collect()).await?;
            let addresses: Vec<_> = in_time(netlink.0.address().get().execute().try_collect()).await?;
            anyhow::Ok(Self::of(&links, &addresses, &netlink.routes().await?))
        };
        dumps.await.context("cannot read the host's routes")
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpNet> {
        self.interfaces.iter().flat_map(|interface| interface.addresses.iter().copied())
    }

    /// Returns the ranges that the host reaches without a gateway, including its own addresses.
    pub fn on_link(&self) -> Vec<IpNet> {
        let routed = self.routes.iter().filter(|route| !route.has_gateway && !route.is_catch_all());
        IpNet::aggregate(&routed.map(|route| route.range).chain(self.addresses().map(|own| own.trunc())).collect())
    }

    fn of(links: &[LinkMessage], addresses: &[AddressMessage], routes: &[RouteMessage]) -> Self {
        let (mut topology, mut interfaces, mut leased) = (Self::default(), HashMap::new(), Vec::new());
        let outer_ports = links.iter().filter(|link| !is_of_kind(link, InfoKind::Veth));
        let outer_bridges: HashSet<_> = outer_ports.filter_map(controller_of).collect();
        for link in links {
            let (index, name) = (link.header.index, name_of(link));
            if tun::is_device_name(&name) {
                topology.tunnels.push(name);
            } else {
                let bridges_to_outside = outer_bridges.contains(&index);
                let is_bridge = is_of_kind(link, InfoKind::Bridge);
                interfaces
                    .insert(index, Interface { index, name, addresses: Vec::new(), is_bridge, bridges_to_outside });
            }
        }
        for message in addresses {
            let (Some(interface), Some(address)) = (interfaces.get_mut(&message.header.index), address_of(message))
            else {
                continue;
            };
            interface.addresses.push(address);
            if address.addr().is_ipv4() && !message.header.flags.contains(AddressHeaderFlags::Permanent) {
                leased.push(interface.index);
            }
        }
        // If the DHCP client labels its routes as DHCP, the interface's other routes are known not to come from it.
        let marked = routes.iter().filter(|route| route.header.protocol == RouteProtocol::Dhcp).filter_map(route_of);
        let marked: HashSet<_> =
            marked.filter(|route| route.range.addr().is_ipv4()).flat_map(|route| route.interfaces).collect();
        leased.retain(|interface| !marked.contains(interface));
        for message in routes.iter().filter(|route| route.header.kind == RouteType::Unicast) {
            let (table, Some(mut route)) = (netlink::table_of(message), route_of(message)) else { continue };
            let Some(first) = route.interfaces.first().filter(|_| !routing::is_agents(table)) else { continue };
            match interfaces.get(first) {
                None if route.is_in_main_table => topology.overlays.push((route.range, *first)),
                None => {}
                Some(interface) => {
                    route.origin = origin(message.header.protocol, &route, interface, leased.contains(first));
                    topology.routes.push(route);
                }
            }
        }
        topology.interfaces = interfaces.into_values().collect();
        topology.interfaces.sort_by_key(|interface| interface.index);
        topology
    }
}

/// Gives `update` the main table's routes now, and returns a task that does so after each change.
pub async fn follow_routes<F: Fn(&[Route]) + Send + Sync>(
    update: F,
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>>> {
    let (netlink, monitor) = (Netlink::open()?, Monitor::open()?);
    let read = async move || {
        let mut routes = Topology::read(&netlink).await?.routes;
        routes.retain(|route| route.is_in_main_table);
        update(&routes);
        anyhow::Ok(())
    };
    read().await?;
    Ok(async move {
        loop {
            monitor.changed_within(Duration::from_secs(60)).await;
            // A netlink dump fails if the routes change meanwhile, and that change triggers another read.
            read().await.ok();
        }
    })
}

impl Netlink {
    pub async fn addresses_of(&self, link: u32) -> anyhow::Result<Vec<IpAddr>> {
        let all: Vec<_> = in_time(self.0.address().get().set_link_index_filter(link).execute().try_collect()).await?;
        Ok(all.iter().filter_map(address_of).map(|address| address.addr()).collect())
    }
}

/// Classifies a route. dhclient's script adds routes with the protocol `boot`, like `ip route add`, so that protocol is
/// not trusted on a link that may have a DHCP lease.
fn origin(protocol: RouteProtocol, route: &Route, interface: &Interface, has_lease: bool) -> Origin {
    // A DHCPv6 address has no prefix of its own. The router advertisement supplies it.
    let holds =
        |own: &IpNet| own.trunc() == route.range || route.range.prefix_len() >= 64 && route.range.contains(&own.addr());
    match protocol {
        _ if !route.has_gateway && interface.addresses.iter().any(holds) => Origin::Link,
        // The kernel labels its routes for advertised prefixes with the protocol `kernel`.
        RouteProtocol::Kernel if route.range.addr().is_ipv6() => Origin::Advertised,
        RouteProtocol::Kernel => Origin::Link,
        RouteProtocol::Dhcp | RouteProtocol::Ra | RouteProtocol::IcmpRedirect => Origin::Advertised,
        RouteProtocol::Boot if has_lease && route.range.addr().is_ipv4() => Origin::Advertised,
        _ => Origin::Configured,
    }
}

fn route_of(message: &RouteMessage) -> Option<Route> {
    let is_gateway = |part: &RouteAttribute| matches!(part, RouteAttribute::Gateway(_) | RouteAttribute::Via(_));
    let mut route = Route {
        range: netlink::range_of(message)?,
        origin: Origin::Advertised,
        interfaces: Vec::new(),
        has_gateway: message.attributes.iter().any(is_gateway),
        metric: netlink::metric_of(message),
        is_in_main_table: netlink::table_of(message) == routing::MAIN_TABLE,
    };
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Oif(index) => route.interfaces.push(*index),
            RouteAttribute::MultiPath(hops) => {
                route.interfaces.extend(hops.iter().map(|hop| hop.interface_index));
                route.has_gateway |= hops.iter().any(|hop| hop.attributes.iter().any(is_gateway));
            }
            _ => {}
        }
    }
    Some(route)
}

/// Returns the local address. `Local` is preferred, because on a point-to-point link `Address` is the peer's.
fn address_of(message: &AddressMessage) -> Option<IpNet> {
    let find = |pick: fn(&AddressAttribute) -> Option<IpAddr>| message.attributes.iter().find_map(pick);
    let local = find(|part| if let AddressAttribute::Local(address) = part { Some(*address) } else { None });
    let other = || find(|part| if let AddressAttribute::Address(address) = part { Some(*address) } else { None });
    IpNet::new(local.or_else(other)?, message.header.prefix_len).ok()
}

fn name_of(link: &LinkMessage) -> String {
    let name = |part: &LinkAttribute| if let LinkAttribute::IfName(name) = part { Some(name.clone()) } else { None };
    link.attributes.iter().find_map(name).unwrap_or_default()
}

fn controller_of(link: &LinkMessage) -> Option<u32> {
    link.attributes
        .iter()
        .find_map(|part| if let LinkAttribute::Controller(index) = part { Some(*index) } else { None })
}

fn is_of_kind(link: &LinkMessage, kind: InfoKind) -> bool {
    let kind = LinkInfo::Kind(kind);
    link.attributes.iter().any(|part| matches!(part, LinkAttribute::LinkInfo(infos) if infos.contains(&kind)))
}

/// Reports when a link, an address, a route or a routing rule has changed.
pub struct Monitor(TokioSocket);

impl Monitor {
    pub fn open() -> io::Result<Self> {
        let groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV4_NETCONF,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
            libc::RTNLGRP_IPV6_NETCONF,
        ];
        let mut socket = TokioSocket::new(NETLINK_ROUTE)?;
        socket.socket_mut().bind(&SocketAddr::new(0, groups.iter().map(|group| 1 << (group - 1)).sum()))?;
        Ok(Self(socket))
    }

    /// Returns whether there was a change within `limit`. A receive error means that notifications were lost, so it
    /// counts as a change.
    pub async fn changed_within(&self, limit: Duration) -> bool {
        let receive = async || drop(self.0.recv(&mut &mut [0; 64][..]).await);
        let has_changed = tokio::time::timeout(limit, receive()).await.is_ok();
        if has_changed {
            tokio::time::sleep(SETTLE).await;
            // The size of the socket's buffer bounds this loop.
            while receive().now_or_never().is_some() {}
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a route in the main table, on interface 2.
    #[test]
    fn routes_that_the_lan_can_hand_out_are_told_from_links_and_configured_ones() {
        use RouteProtocol::{Bird, Boot, Dhcp, Kernel, Ra, Static};
        let addresses = ["192.168.1.5/24", "2001:db8::5/128"].map(|own| own.parse().unwrap()).to_vec();
        let interface = Interface { addresses, ..Interface::default() };
        for (protocol, range, has_gateway, has_lease, expected) in [
            (Dhcp, "192.168.1.0/24", false, true, Origin::Link),
            (Ra, "2001:db8::/64", false, true, Origin::Link),
            (Ra, "2001:db8::/32", false, true, Origin::Advertised),
            (Dhcp, "192.168.0.0/16", false, true, Origin::Advertised),
            (Dhcp, "192.168.1.0/24", true, true, Origin::Advertised),
            (Kernel, "2001:db8:1::/64", false, false, Origin::Advertised),
            (Boot, "10.1.0.0/24", true, true, Origin::Advertised),
            (Boot, "10.1.0.0/24", true, false, Origin::Configured),
            (Static, "10.1.0.0/24", true, true, Origin::Configured),
            (Bird, "10.244.1.0/26", true, true, Origin::Configured),
        ] {
            let route = Route { has_gateway, ..Route::new(range.parse().unwrap(), Origin::Link, 2) };
            assert_eq!(origin(protocol, &route, &interface, has_lease), expected, "{protocol:?} {range}");
        }
    }
}
