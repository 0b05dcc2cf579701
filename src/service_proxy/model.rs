//! The service proxy's input types. IPv4 and IPv6 addresses may be mixed in any list.

use std::{net::IpAddr, sync::Arc, time::Duration};

use ipnet::IpNet;

use super::{Family, Protocol};

/// The name of a service or a slice. It may be any text that is unique within its kind.
pub type Name = Arc<str>;

#[derive(Clone, Debug)]
pub struct Config {
    /// The name of the nftables table. Each family has one table of this name.
    pub table: String,
    pub families: Vec<Family>,
    pub profile: Profile,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Profile {
    /// Serves both this host's own traffic and forwarded traffic.
    Node { masquerade_all: bool },
    /// Serves only this host's own traffic, and never masquerades. The table is created only with the first service.
    Member,
}

/// This host's place in the cluster. With `Profile::Member`, at most `node` and `zone` are set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Locality {
    /// The node's name. Both it and `zone` are empty if unknown.
    pub node: String,
    pub zone: String,
    pub node_addresses: Vec<IpAddr>,
    pub node_port_addresses: Vec<IpAddr>,
    pub pods: PodSources,
    /// Packets to an address in these ranges are dropped if no service has that address.
    pub service_ranges: Vec<IpNet>,
}

/// The way to recognize packets from pods.
#[derive(Clone, Debug, PartialEq)]
pub enum PodSources {
    /// Pods have addresses in these ranges. In a family with no range, pod traffic cannot be recognized.
    Ranges(Vec<IpNet>),
    /// Pods' packets arrive on this interface. It is a name of at most 15 bytes, or a prefix followed by `*`.
    Interface(String),
}

impl Default for PodSources {
    fn default() -> Self {
        Self::Ranges(Vec::new())
    }
}

/// A load-balanced service. A service in an overlay network needs only the first three fields.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Service {
    /// The service is served only in the families in which it has a cluster IP.
    pub cluster_ips: Vec<IpAddr>,
    pub ports: Vec<Port>,
    /// How long a client keeps its endpoint after its last new connection.
    pub affinity: Option<Duration>,
    /// Traffic to `cluster_ips` stays on this node.
    pub internal_local: bool,
    /// Traffic from outside the cluster stays on this node, and keeps its source.
    pub external_local: bool,
    pub external_ips: Vec<IpAddr>,
    pub load_balancer_ips: Vec<IpAddr>,
    /// The sources that may reach `load_balancer_ips`. `None` allows all sources.
    pub source_ranges: Option<Vec<IpNet>>,
    pub health_check_port: Option<u16>,
}

/// A service port. Its traffic goes to the slices' port of the same name and protocol.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Port {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

/// A subset of a service's endpoints.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Slice {
    pub service: Name,
    pub ports: Vec<SlicePort>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct SlicePort {
    pub name: String,
    pub protocol: Protocol,
    /// The port on which the endpoints listen.
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    pub address: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub node: Option<Box<str>>,
    /// The zones that should use this endpoint. Hints apply only if every ready endpoint has some.
    pub zone_hints: Box<[String]>,
    pub node_hints: Box<[String]>,
}

impl Endpoint {
    /// Returns a ready endpoint with no node and no hints.
    pub fn ready(address: IpAddr) -> Self {
        let (zone_hints, node_hints) = Default::default();
        Self { address, ready: true, serving: true, terminating: false, node: None, zone_hints, node_hints }
    }

    pub(super) fn is_on(&self, node: &str) -> bool {
        !node.is_empty() && self.node.as_deref() == Some(node)
    }
}
