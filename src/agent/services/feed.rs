//! Passes the relay's service updates to the resolver and, in TUN mode, to the service proxy.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use vpc_protocol::services as wire;
use vpc_service_proxy::{Balancer, Catalog, Endpoint, Name, Port, Protocol, Service, Silent, Slice, SlicePort};

use super::{Listings, Services};
use crate::dns::Resolver;

pub struct Feed {
    resolver: Resolver,
    balancer: Option<Balancer>,
    /// A node's service proxy. It gets its services from Kubernetes, and learns here only which endpoints do not
    /// answer.
    node_proxy: Option<Balancer>,
    silent: Silent,
    /// A snapshot that is still arriving.
    snapshot: Option<Services>,
    has_changed: bool,
    /// This is set where one process runs many members.
    pub listings: Option<Arc<Listings>>,
}

impl Feed {
    pub fn new(resolver: Resolver, balancer: Option<Balancer>, node_proxy: Option<Balancer>) -> Self {
        Self {
            resolver,
            balancer,
            node_proxy,
            silent: Silent::default(),
            snapshot: None,
            has_changed: false,
            listings: None,
        }
    }

    /// Returns whether the services in use have changed since the last call.
    pub fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    /// Records whether these addresses have stopped answering, and returns whether that changed anything. Only
    /// endpoints are recorded as silent, which bounds their number.
    pub fn set_silent(&mut self, addresses: &[IpAddr], is_silent: bool) -> bool {
        let is_endpoint =
            || self.resolver.zone().services.iter().any(|all| all.endpoints_at(addresses).next().is_some());
        if is_silent && !is_endpoint() {
            return false;
        }
        let changed: Vec<_> = addresses.iter().filter(|address| self.silent.set(**address, is_silent)).collect();
        if changed.is_empty() {
            return false;
        }
        for balancer in self.balancer.iter().chain(&self.node_proxy) {
            balancer.update(|catalog| changed.iter().for_each(|address| catalog.set_silent(**address, is_silent)));
        }
        self.resolver.zone().services.iter_mut().for_each(|services| services.silent = self.silent.clone());
        self.resolver.services_changed();
        true
    }

    /// Returns the endpoints of a slice, as the snapshot has them if one is arriving.
    pub fn addresses_in(&self, slice: &str) -> Vec<IpAddr> {
        let zone = self.resolver.zone();
        let services = self.snapshot.as_ref().or(zone.services.as_ref());
        let slice = services.and_then(|all| all.listing.slice(slice));
        slice.iter().flat_map(|slice| slice.endpoints.iter()).map(|endpoint| endpoint.address).collect()
    }

    pub fn silent(&self) -> impl Iterator<Item = IpAddr> {
        self.silent.addresses()
    }

    /// Forgets silent addresses that are no longer endpoints, so that a member that is listed again is tried again.
    pub fn forget_unlisted(&mut self) {
        let mut unlisted: HashSet<_> = self.silent().collect();
        if let Some(services) = self.resolver.zone().services.as_ref().filter(|_| !unlisted.is_empty()) {
            services.endpoint_addresses().for_each(|address| _ = unlisted.remove(&address));
        }
        self.set_silent(&Vec::from_iter(unlisted), false);
    }

    pub fn begin_snapshot(&mut self) {
        self.snapshot = Some(Services::default());
    }

    pub fn end_snapshot(&mut self) {
        if let Some(mut snapshot) = self.snapshot.take() {
            self.listings.as_ref().inspect(|listings| snapshot.listing.share(listings));
            self.replace(Some(snapshot));
        }
    }

    pub fn abandon_snapshot(&mut self) {
        self.snapshot = None;
    }

    pub fn clear(&mut self) {
        self.snapshot = None;
        self.replace(None);
    }

    pub fn set_service(&mut self, name: &str, service: Option<wire::Service>) -> anyhow::Result<()> {
        let is_published = service.as_ref().is_some_and(|service| service.published);
        let described = service.map(|service| (service.hostname.clone(), service_from(service)));
        let balanced = described.as_ref().map(|(_, service)| service.clone()).filter(is_balanced);
        self.edit(
            |catalog| catalog.set_service(name.into(), balanced),
            |services| {
                services.set_published(name, is_published);
                services.set_service(name.into(), described)
            },
        )
    }

    pub fn set_slice(&mut self, name: &str, slice: Option<wire::Slice>) -> anyhow::Result<()> {
        let slice = slice.map(slice_from);
        let balanced = slice.clone().filter(|slice| !slice.ports.is_empty());
        self.edit(
            |catalog| _ = catalog.set_slice(name.into(), balanced),
            |services| services.set_slice(name.into(), slice),
        )
    }

    /// Applies a change to the service proxy before the resolver, so that a name never resolves to a VIP whose rules
    /// have not been requested yet.
    fn edit(
        &mut self,
        rules: impl FnOnce(&mut Catalog),
        names: impl FnOnce(&mut Services) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        if let Some(snapshot) = &mut self.snapshot {
            return names(snapshot);
        }
        self.balancer.as_ref().inspect(|balancer| balancer.update(rules));
        let edited = self.resolver.zone().services.as_mut().map_or(Ok(()), names);
        self.has_changed = true;
        self.resolver.services_changed();
        edited
    }

    fn replace(&mut self, services: Option<Services>) {
        if let Some(balancer) = &self.balancer {
            let entries = services.iter().flat_map(|services| &services.listing.entries);
            let balanced = entries.map(|(name, entry)| (name.clone(), entry.service.clone()));
            let slices = services.iter().flat_map(|services| services.listing.slices_of.values()).flatten();
            let slices = slices.filter(|(_, slice)| !slice.ports.is_empty());
            let slices: HashMap<Name, _> = slices.map(|(name, slice)| (name.clone(), slice.clone())).collect();
            balancer.update(|catalog| {
                catalog.replace_services(balanced.filter(|(_, service)| is_balanced(service)).collect());
                catalog.replace_slices(slices);
            });
        }
        self.resolver.zone().services = services.map(|services| Services { silent: self.silent.clone(), ..services });
        self.has_changed = true;
        self.resolver.services_changed();
    }
}

impl Drop for Feed {
    /// Clears the silent endpoints from a node's service proxy, which outlives the membership.
    fn drop(&mut self) {
        if let Some(proxy) = &self.node_proxy {
            proxy.update(|catalog| self.silent.addresses().for_each(|address| catalog.set_silent(address, false)));
        }
    }
}

fn is_balanced(service: &Service) -> bool {
    !service.cluster_ips.is_empty()
}

/// Converts the ports, and skips any with an unknown protocol, which a later release may add.
fn ports_from(ports: Vec<wire::Port>) -> impl Iterator<Item = SlicePort> {
    let known =
        |wire::Port { name, protocol, port }| Some(SlicePort { name, protocol: protocol_named(&protocol)?, port });
    ports.into_iter().filter_map(known)
}

fn protocol_named(name: &str) -> Option<Protocol> {
    [("TCP", Protocol::Tcp), ("UDP", Protocol::Udp), ("SCTP", Protocol::Sctp)]
        .into_iter()
        .find(|(known, _)| *known == name)
        .map(|(_, protocol)| protocol)
}

fn service_from(service: wire::Service) -> Service {
    let port = |SlicePort { name, protocol, port }| Port { name, protocol, port, node_port: None };
    Service {
        cluster_ips: service.vips,
        ports: ports_from(service.ports).map(port).collect(),
        affinity: service.affinity_seconds.map(|seconds| Duration::from_secs(seconds.into())),
        ..Service::default()
    }
}

fn slice_from(slice: wire::Slice) -> Slice {
    let endpoint = |wire::Endpoint { address, serving, terminating, for_zones, for_nodes }| Endpoint {
        address,
        ready: serving && !terminating,
        serving,
        terminating,
        node: None,
        zone_hints: for_zones.into(),
        node_hints: for_nodes.into(),
    };
    let endpoints = slice.endpoints.into_iter().map(endpoint).collect();
    Slice { service: slice.service.into(), ports: ports_from(slice.ports).collect(), endpoints }
}
