//! Stores the network's services, as the relay has described them. It does no I/O.

pub mod feed;
mod listing;

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use vpc_command_line::ports;
use vpc_service_proxy::{Endpoint, Family, Locality, Name, Picker, Port, Protocol, Service, Silent, Slice};
use vpc_types::key::seed_of;

pub use self::listing::Listings;
use self::listing::{Entry, SharedListing};
use super::packets::Published;

#[derive(Default)]
pub struct Services {
    listing: SharedListing,
    pickers: HashMap<(Name, Family, Protocol, u16), Picker>,
    silent: Silent,
}

impl Services {
    pub fn set_service(&mut self, name: Name, described: Option<(String, Service)>) -> anyhow::Result<()> {
        let has_port =
            |protocol, port| described.as_ref().is_some_and(|(_, new)| port_of(new, protocol, port).is_some());
        self.pickers.retain(|(of, _, protocol, port), _| *of != name || has_port(*protocol, *port));
        self.listing.set_service(name, described.map(|(hostname, service)| Entry { hostname, service }))
    }

    pub fn set_published(&mut self, name: &str, is_published: bool) {
        self.listing.set_published(name, is_published);
    }

    /// Returns the endpoints of each published service. Unready ones are included, since the cluster's own proxy
    /// chooses among them.
    pub fn published(&self) -> HashMap<Name, Published> {
        let targets = |slice: &Slice| {
            let ports = slice.ports.iter().map(|port| (port.protocol as u8, port.port));
            Vec::from_iter(ports.flat_map(|port| slice.endpoints.iter().map(move |endpoint| (endpoint.address, port))))
        };
        self.listing
            .published
            .iter()
            .map(|name| (name.clone(), self.slices(name).flat_map(targets).collect()))
            .collect()
    }

    pub fn set_slice(&mut self, name: Name, slice: Option<Slice>) -> anyhow::Result<()> {
        self.listing.set_slice(name, slice)
    }

    pub fn hostname_at(&self, vip: IpAddr) -> Option<String> {
        Some(self.listing.entries.get(self.listing.by_vip.get(&vip)?)?.hostname.clone())
    }

    /// Returns the service's VIPs. If it has none, returns its ready members, or else those that still serve while they
    /// terminate.
    pub fn addresses(&self, hostname: &str) -> Option<Vec<IpAddr>> {
        self.addresses_of(self.listing.by_hostname.get(hostname)?)
    }

    /// Works like `addresses`, but takes the VPCService's name.
    pub fn addresses_of(&self, name: &str) -> Option<Vec<IpAddr>> {
        let members = |counts: fn(&Endpoint) -> bool| -> Vec<_> {
            let slices = self.answering(name);
            let endpoints = slices.iter().flat_map(|slice| &slice.endpoints).filter(|endpoint| counts(endpoint));
            endpoints.map(|endpoint| endpoint.address).collect::<BTreeSet<_>>().into_iter().collect()
        };
        let filled = |addresses: Vec<IpAddr>| Some(addresses).filter(|addresses| !addresses.is_empty());
        let vips = filled(self.listing.entries.get(name)?.service.cluster_ips.clone());
        vips.or_else(|| filled(members(|endpoint| endpoint.ready)))
            .or_else(|| Some(members(|endpoint| endpoint.serving)))
    }

    /// Returns the addresses of the service's ready members.
    pub fn ready_members(&self, name: &str) -> Vec<IpAddr> {
        let slices = self.listing.entries.contains_key(name).then(|| self.answering(name));
        let endpoints = slices.iter().flatten().flat_map(|slice| &slice.endpoints);
        endpoints.filter(|endpoint| endpoint.ready).map(|endpoint| endpoint.address).collect()
    }

    pub fn is_vip(&self, address: IpAddr) -> bool {
        self.listing.by_vip.contains_key(&address)
    }

    /// Picks the endpoint for a new connection from this host to a VIP. `None` means that the connection is refused.
    pub fn pick(&mut self, to: SocketAddr, protocol: Protocol, here: &Locality) -> Option<SocketAddr> {
        self.pick_among(to, protocol, here, |_, _| {})
    }

    /// Works like `pick`, but any process that knows the same endpoints picks the same one for this source.
    pub fn pick_for(
        &mut self,
        source: SocketAddr,
        to: SocketAddr,
        protocol: Protocol,
        here: &Locality,
    ) -> Option<SocketAddr> {
        self.pick_among(to, protocol, here, |candidates, has_affinity| {
            let port = if has_affinity { 0 } else { source.port() };
            let seed = seed_of(format!("{} {port}", source.ip()).as_bytes());
            let weight = |endpoint: &SocketAddr| {
                let address = match endpoint.ip() {
                    IpAddr::V4(address) => address.to_bits().into(),
                    IpAddr::V6(address) => (address.to_bits() >> 32) as u64,
                };
                fastrand::Rng::with_seed(seed ^ address).u64(..)
            };
            *candidates = Vec::from_iter(candidates.iter().copied().max_by_key(weight));
        })
    }

    /// `narrow` may shorten the candidates, unless the client's affinity decides. It is told whether there is affinity.
    fn pick_among(
        &mut self,
        to: SocketAddr,
        protocol: Protocol,
        here: &Locality,
        narrow: impl FnOnce(&mut Vec<SocketAddr>, bool),
    ) -> Option<SocketAddr> {
        let (name, family) = (self.listing.by_vip.get(&to.ip())?, Family::of(to.ip()));
        let service = &self.listing.entries.get(name)?.service;
        let (port, affinity, now) = (port_of(service, protocol, to.port())?, service.affinity, Instant::now());
        let mut candidates =
            vpc_service_proxy::candidates(self.answering(name).iter().map(Cow::as_ref), port, family, here);
        let picker = self.pickers.entry((name.clone(), family, protocol, to.port())).or_default();
        // This host is the only client, so the VIP can stand in for the client's address as the affinity key.
        if !picker.keeps(to.ip(), &candidates, now) {
            narrow(&mut candidates, affinity.is_some());
        }
        picker.pick(&candidates, to.ip(), affinity, now)
    }

    /// Returns whether an existing flow to `vip` may keep using `endpoint`.
    pub fn serves(&self, vip: IpAddr, endpoint: SocketAddr) -> bool {
        let lists = |slice: &Slice| {
            slice.ports.iter().any(|port| port.port == endpoint.port())
                && slice.endpoints.iter().any(|listed| listed.address == endpoint.ip() && listed.serving)
        };
        self.listing.by_vip.get(&vip).is_some_and(|name| self.answering(name).iter().map(Cow::as_ref).any(lists))
    }

    /// Returns the VIPs and ports whose TCP connections may lead to `endpoint`.
    pub fn vips_before(&self, endpoint: SocketAddr) -> impl Iterator<Item = SocketAddr> {
        let of_slice = move |slice: &Slice| {
            let target = slice.ports.iter().filter(|it| it.protocol == Protocol::Tcp && it.port == endpoint.port());
            let target = target.filter(|_| slice.endpoints.iter().any(|listed| listed.address == endpoint.ip()));
            let Some(Entry { service, .. }) = self.listing.entries.get(&slice.service) else { return Vec::new() };
            let vip = service.cluster_ips.iter().find(|vip| vip.is_ipv4() == endpoint.is_ipv4());
            let ports = target.flat_map(|target| service.ports.iter().filter(|port| port.name == target.name));
            ports.filter_map(|port| Some(SocketAddr::new(*vip?, port.port))).collect()
        };
        self.listing.slices_of.values().flat_map(HashMap::values).flat_map(of_slice)
    }

    pub fn endpoints_behind(&self, vip: IpAddr) -> impl Iterator<Item = IpAddr> {
        let slices = self.listing.by_vip.get(&vip).into_iter().flat_map(|name| self.slices(name));
        slices.flat_map(|slice| &slice.endpoints).map(|endpoint| endpoint.address)
    }

    pub fn endpoint_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.endpoints().map(|endpoint| endpoint.address)
    }

    /// Returns every endpoint, in any slice, that has one of `addresses`.
    pub fn endpoints_at<'a>(&'a self, addresses: &'a [IpAddr]) -> impl Iterator<Item = &'a Endpoint> {
        self.endpoints().filter(|endpoint| addresses.contains(&endpoint.address))
    }

    /// Returns the TCP and UDP ports at which one of `addresses` is a ready endpoint.
    pub fn target_ports_at(&self, addresses: &[IpAddr]) -> HashSet<(ports::Protocol, u16)> {
        let is_ours = |endpoint: &Endpoint| endpoint.ready && addresses.contains(&endpoint.address);
        let slices = self.listing.slices_of.values().flat_map(HashMap::values);
        let slices = slices.filter(|slice| !slice.ports.is_empty() && slice.endpoints.iter().any(is_ours));
        let ports = slices.flat_map(|slice| &slice.ports).filter_map(|port| match port.protocol {
            Protocol::Tcp => Some((ports::Protocol::Tcp, port.port)),
            Protocol::Udp => Some((ports::Protocol::Udp, port.port)),
            Protocol::Sctp => None,
        });
        ports.collect()
    }

    fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.listing.slices_of.values().flat_map(HashMap::values).flat_map(|slice| &slice.endpoints)
    }

    fn answering(&self, service: &str) -> Vec<Cow<'_, Slice>> {
        self.silent.leave_out(self.slices(service))
    }

    fn slices(&self, service: &str) -> impl Iterator<Item = &Slice> + Clone {
        self.listing.slices_of.get(service).into_iter().flat_map(HashMap::values)
    }
}

fn port_of(service: &Service, protocol: Protocol, number: u16) -> Option<&Port> {
    service.ports.iter().find(|port| port.protocol == protocol && port.port == number)
}

/// Returns the targets whose service or port is no longer published. An endpoint that has merely left its service is
/// not included.
pub fn withdrawn(before: &HashMap<Name, Published>, now: &HashMap<Name, Published>) -> Published {
    let of_service = |(name, targets): (&Name, &Published)| {
        let ports: Option<BTreeSet<_>> = now.get(name).map(|left| left.iter().map(|(_, port)| *port).collect());
        let is_kept = |port| ports.as_ref().is_some_and(|ports| ports.is_empty() || ports.contains(&port));
        Vec::from_iter(targets.iter().copied().filter(|(_, port)| !is_kept(*port)))
    };
    before.iter().flat_map(of_service).collect()
}

#[cfg(test)]
pub mod tests {
    use std::time::Duration;

    use vpc_service_proxy::SlicePort;

    use super::*;

    pub fn address(last: u8) -> IpAddr {
        [198, 19, 0, last].into()
    }

    /// Builds a service named `shop`, with the hostname `web`.
    pub fn with(service: Service, endpoints: Vec<Endpoint>) -> Services {
        let ports = vec![SlicePort { name: "http".into(), protocol: Protocol::Tcp, port: 8080 }];
        let mut services = Services::default();
        services.set_service("shop".into(), Some(("web".into(), service))).unwrap();
        services.set_slice("shop-1".into(), Some(Slice { service: "shop".into(), ports, endpoints })).unwrap();
        services
    }

    #[test]
    fn a_hostname_that_has_passed_on_survives_its_old_holders_removal() {
        let mut services = with(Service::default(), vec![Endpoint::ready(address(2))]);
        services.set_service("heir".into(), Some(("web".into(), Service::default()))).unwrap();
        services.set_service("shop".into(), None).unwrap();
        assert_eq!(services.addresses("web"), Some(vec![]));
        services.set_slice("shop-1".into(), None).unwrap();
        assert!(services.listing.slices_of.is_empty());
    }

    #[test]
    fn only_the_listed_ports_of_a_published_service_are_open() {
        let endpoints = || vec![Endpoint::ready(address(2))];
        let mut services = with(Service::default(), endpoints());
        assert_eq!(services.published().into_values().flatten().collect::<Published>(), Published::new());
        services.set_published("shop", true);
        assert_eq!(
            services.published().into_values().flatten().collect::<Published>(),
            [(address(2), (6, 8080))].into()
        );
        let without_ports = Slice { service: "shop".into(), ports: Vec::new(), endpoints: endpoints() };
        services.set_slice("shop-1".into(), Some(without_ports)).unwrap();
        assert_eq!(services.published().into_values().flatten().collect::<Published>(), Published::new());
    }

    #[test]
    fn a_name_without_vips_gives_terminating_members_only_when_none_is_ready() {
        let leaving = Endpoint { ready: false, terminating: true, ..Endpoint::ready(address(3)) };
        let broken = Endpoint { ready: false, serving: false, ..Endpoint::ready(address(4)) };
        let named = |endpoints| with(Service::default(), endpoints).addresses("web").unwrap();
        assert_eq!(named(vec![Endpoint::ready(address(2)), leaving.clone(), broken.clone()]), [address(2)]);
        assert_eq!(named(vec![leaving, broken]), [address(3)]);
    }

    #[test]
    fn a_vip_leads_to_the_target_port_and_with_affinity_to_one_member() {
        let ports = vec![Port { name: "http".into(), protocol: Protocol::Tcp, port: 80, node_port: None }];
        for (affinity, members) in [(None, 2), (Some(Duration::from_secs(60)), 1)] {
            let service =
                Service { cluster_ips: vec![address(9)], ports: ports.clone(), affinity, ..Service::default() };
            let mut services = with(service, [2, 3].map(address).map(Endpoint::ready).into());
            let mut pick = |port| services.pick((address(9), port).into(), Protocol::Tcp, &Locality::default());
            let picked: BTreeSet<_> = (0..100).map(|_| pick(80).unwrap()).collect();
            assert_eq!((picked.len(), picked.first().unwrap().port(), pick(81)), (members, 8080, None));
            assert_eq!(services.addresses("web").unwrap(), [address(9)]);
        }
    }
}
