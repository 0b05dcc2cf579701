//! Holds what the agent knows of its network's names. It does no I/O. Names here are lower-case and have no final dot.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
use vpc_command_line::output::list;
use vpc_platform::marks::{BYPASS_MARK, PASSED_ON_MARK};
use vpc_protocol::control::{DnsZone, Families, Record, Settings};
use vpc_service_proxy::Locality;
use vpc_types::{
    address::Ranges,
    domain::parents,
    names::{MEMBER_SUBDOMAINS, is_dns_name},
    scope::{EXIT_RESOLVERS, covers},
    synthetic::Block,
    transport::Family,
};

use super::{
    overrides::{Override, Overrides},
    reverse,
    upstream::{Path, Upstream},
};
use crate::{
    domains::DomainRouter,
    routes::map::{Decision, RouteMap},
    services::Services,
};

/// systemd-resolved takes 256 domains for a link, and the others need room too.
const MAX_OVERRIDE_DOMAINS: usize = 160;

pub struct Zone {
    /// The network's domain, which is empty until the relay has sent it.
    pub domain: String,
    pub search: Vec<String>,
    servers: Vec<SocketAddr>,
    ndots: usize,
    pub overrides: Overrides,
    /// This is set if this member routes names.
    pub domain_router: Option<Arc<DomainRouter>>,
    /// The search domains of a host that keeps its own servers.
    pub host_search: Vec<String>,
    /// The domains that systemd-resolved routes to us, if it is in use.
    pub resolved_domains: Vec<String>,
    pub ranges: Option<Ranges>,
    /// The families that this host routes to the network. An address of another family would lead somewhere else.
    pub families: Families,
    /// This is `None` until the first snapshot arrives.
    pub services: Option<Services>,
    /// Whether the relay, and so the network, can be reached.
    pub connected: bool,
    /// A pod's search domains. Only the cluster's DNS knows their names, whatever the network's settings say.
    pub host_domains: Vec<String>,
    /// The network's name, if the agent is the only DNS server that programs have. It is used while the domain is
    /// unknown.
    pub sole_server_for: Option<String>,
    /// This member's addresses.
    pub own: Vec<IpAddr>,
    /// This member's topology zone and node.
    pub here: Locality,
    pub routes: RouteMap,
    /// Why the exit node or a subnet is unreachable.
    pub route_problems: Vec<String>,
    /// Whether the stack in this process leads into the tunnel, and the host's sockets never do.
    pub is_userspace: bool,
    /// A description, for `status`, of how the host's queries reach us.
    pub host_dns: Option<String>,
}

/// The servers that may be asked for a name outside the zone.
#[derive(Debug, PartialEq)]
pub enum Servers {
    OfHost,
    /// Only these may be asked, even if the list is empty.
    Only(Vec<Upstream>),
}

#[derive(Debug, PartialEq)]
pub enum Found {
    /// The name exists, perhaps with no address.
    Addresses(Vec<IpAddr>),
    Missing,
    /// The relay must be asked for this name, which is relative to the domain.
    AtRelay(String),
    /// It is the reverse name of this address in the network.
    Reverse(IpAddr),
    /// The answer is not known until a relay is connected and has sent the network's state.
    Unknown,
    Outside,
}

impl Default for Zone {
    fn default() -> Self {
        let families = Families { ipv4: false, ipv6: false };
        Self {
            domain: String::new(),
            search: Vec::new(),
            servers: Vec::new(),
            ndots: 1,
            overrides: Overrides::default(),
            domain_router: None,
            host_search: Vec::new(),
            resolved_domains: Vec::new(),
            families,
            services: None,
            connected: false,
            ranges: None,
            host_domains: Vec::new(),
            sole_server_for: None,
            own: Vec::new(),
            here: Locality::default(),
            routes: RouteMap::default(),
            route_problems: Vec::new(),
            is_userspace: false,
            host_dns: None,
        }
    }
}

impl Zone {
    /// Takes the network's DNS settings. Invalid values are left out, since the settings are passed on to other
    /// programs.
    pub fn configure(&mut self, settings: &Settings) {
        let name =
            |text: &String| Some(text.trim_end_matches('.').to_ascii_lowercase()).filter(|name| is_dns_name(name));
        let server = |text: &String| text.parse().ok().or_else(|| Some(SocketAddr::new(text.parse().ok()?, 53)));
        self.domain = name(&settings.domain).unwrap_or_default();
        self.search = settings.search_domains.iter().filter_map(name).collect();
        self.servers = settings.servers.iter().filter_map(server).collect();
        self.ndots = settings.ndots.into();
        let zone = |zone: &DnsZone| Some((name(&zone.domain)?, zone.servers.iter().filter_map(server).collect()));
        self.overrides.zones = settings.zones.iter().filter_map(zone).collect();
        self.overrides.records =
            settings.records.iter().map(|record| (record.name.to_string(), record.clone())).collect();
    }

    pub fn find(&self, name: &str) -> Found {
        let Some((_, zone)) = self.domain.split_once('.') else {
            let is_hosts = self.host_domains.iter().any(|domain| below(name, domain).is_some());
            let cannot_be_ours = |network: &String| is_hosts || name.split('.').all(|label| label != network);
            return if self.sole_server_for.as_ref().is_some_and(cannot_be_ours) {
                Found::Outside
            } else {
                Found::Unknown
            };
        };
        if let Some(found) = reverse::range_of(name).and_then(|range| self.find_reverse(range)) {
            return found;
        }
        match self.override_of(name) {
            Some(Override::Record(record)) => return self.find_record(record),
            Some(_) => return Found::Outside,
            None if self.is_override_with_suffix(name) => return Found::Missing,
            None => {}
        }
        match (below(name, &self.domain), &self.services) {
            // Other networks' names do not exist here, and are not sent to any upstream server.
            (None, _) if below(name, zone).is_some_and(|relative| !relative.is_empty()) => Found::Missing,
            (None, _) if self.has_suffix_appended(name, zone) => Found::Missing,
            (None, _) if name != zone => Found::Outside,
            (None | Some(""), _) => Found::Addresses(Vec::new()),
            (Some(_), None) => Found::Unknown,
            (Some(relative), _) if is_member_name(relative) => {
                if self.connected {
                    Found::AtRelay(relative.to_owned())
                } else {
                    Found::Unknown
                }
            }
            (Some(hostname), Some(services)) => {
                let parent = || MEMBER_SUBDOMAINS.contains(&hostname).then(Vec::new);
                services.addresses(hostname).or_else(parent).map_or(Found::Missing, Found::Addresses)
            }
        }
    }

    /// Returns the record, zone or route for a name, unless the network's own domain or a pod's cluster is a longer match.
    pub fn override_of(&self, name: &str) -> Option<Override<'_>> {
        let (length, found) = self.overrides.find(name).filter(|_| !is_in_cluster(name, &self.host_domains))?;
        let own = [self.domain.as_str()].into_iter().chain(parents(&self.domain).next());
        own.filter(|domain| below(name, domain).is_some()).all(|domain| length > domain.len()).then_some(found)
    }

    fn find_record(&self, Record { service, addresses, .. }: &Record) -> Found {
        match (service, &self.services) {
            (None, _) if addresses.is_empty() => Found::Missing,
            (None, _) => Found::Addresses(addresses.clone()),
            (Some(_), None) => Found::Unknown,
            (Some(name), Some(services)) => services.addresses_of(name).map_or(Found::Missing, Found::Addresses),
        }
    }

    /// Works like `has_suffix_appended` for overrides. In a cluster, a zone of one label may be a namespace too.
    fn is_override_with_suffix(&self, name: &str) -> bool {
        let suffixes = self.search.iter().chain(&self.host_domains).chain(&self.host_search);
        let is_in_cluster = is_in_cluster(name, &self.host_domains);
        suffixes.filter_map(|suffix| below(name, suffix)).any(|stem| {
            match (parents(stem).count(), self.override_of(stem)) {
                (0, _) | (_, None) => false,
                (1, _) => !is_in_cluster,
                (2, Some(Override::Zone { domain, .. })) => !is_in_cluster || domain.contains('.'),
                _ => true,
            }
        })
    }

    /// Returns whether this is one of the zone's names with a search domain appended, as a client tries after it gets
    /// no answer.
    fn has_suffix_appended(&self, name: &str, zone: &str) -> bool {
        let mut stems = self.search.iter().chain(&self.host_domains).filter_map(|suffix| below(name, suffix));
        // With a one-label zone such as `vpc`, an unrelated name may contain that label, so the whole domain must
        // match.
        let inner = if zone.contains('.') { zone } else { &self.domain };
        format!(".{name}").contains(&format!(".{inner}."))
            || stems.any(|stem| below(stem, zone).is_some_and(|relative| relative.contains('.')))
    }

    fn find_reverse(&self, range: IpNet) -> Option<Found> {
        let ranges = self.ranges?;
        // If IPv4 was not attached, that range belongs to the host's own network.
        let is_left_out = range.addr().is_ipv4() && !self.own.is_empty() && !self.families.ipv4;
        ranges.reserved().iter().find(|reserved| reserved.contains(&range) && !is_left_out)?;
        Some(match range.addr() {
            _ if range.prefix_len() < range.max_prefix_len() => Found::Addresses(Vec::new()),
            address if ranges.owner_of(address).is_some() => Found::Reverse(address),
            _ => Found::Missing,
        })
    }

    /// Returns whether this network must resolve the name, on a host that resolves other names elsewhere.
    pub fn claims(&self, name: &str, is_local: impl Fn(IpAddr) -> bool) -> bool {
        let is_in_domain = || format!(".{name}.").contains(&format!(".{}.", self.domain));
        let is_reverse = || reverse::range_of(name).is_some_and(|range| self.find_reverse(range).is_some());
        // If one of the network's servers runs on this host, it may be the client, and its query would loop for ever.
        let runs_here = |server: &SocketAddr| {
            let behind = self.services.iter().flat_map(|services| services.endpoints_behind(server.ip()));
            behind.chain([server.ip()]).any(&is_local)
        };
        let is_for_servers = || self.is_searched(name) && !self.servers.iter().any(runs_here);
        let is_overridden = || match self.override_of(name) {
            Some(Override::Zone { servers, .. }) => !servers.iter().any(runs_here),
            found => found.is_some() || self.is_override_with_suffix(name),
        };
        !self.domain.is_empty()
            && (is_in_domain() && self.find(name) != Found::Outside
                || is_reverse()
                || is_for_servers()
                || is_overridden())
    }

    /// Returns whether the name is another network's. Only a zone under `.internal` counts, since any other may also
    /// hold unrelated names.
    pub fn is_of_another_network(&self, name: &str) -> bool {
        let zone = self.domain.split_once('.').map(|(_, zone)| zone).filter(|zone| zone.ends_with(".internal"));
        zone.is_some_and(|zone| below(name, zone).is_some_and(|relative| relative.contains('.')))
    }

    /// Returns the domains that systemd-resolved must route to us. `host_search` holds the host's own search domains.
    pub fn routing_domains(&self, host_search: &[String]) -> Vec<String> {
        let foreign = host_search.iter().filter(|suffix| is_dns_name(suffix) && **suffix != self.domain);
        let overridden = self.overrides.covering_domains(MAX_OVERRIDE_DOMAINS / (1 + foreign.clone().count()));
        let own = [self.domain.as_str()].into_iter().chain(overridden.iter().copied().filter(|it| *it != self.domain));
        let with_suffixes = |domain| foreign.clone().map(move |suffix| format!("{domain}.{suffix}"));
        let appended = own.clone().flat_map(with_suffixes).filter(|name| is_dns_name(name));
        let ranges = self.ranges.into_iter().flat_map(|ranges| [IpNet::V4(ranges.ipv4), ranges.prefix.net().into()]);
        let reverse = ranges.filter(|range| self.families.has(range.addr())).flat_map(reverse::zones_of);
        let everything = self.routes.has_exit().then(|| ".".to_owned());
        // A link's own domain would otherwise be the longer match.
        let within = foreign
            .clone()
            .filter(|suffix| self.override_of(suffix).is_some() && !overridden.contains(suffix.as_str()))
            .cloned();
        own.clone().map(str::to_owned).chain(within).chain(appended).chain(reverse).chain(everything).collect()
    }

    /// Selects the upstream servers for a name. The choice ignores whether we are connected, or else an outage would
    /// leak the network's names to the host's servers.
    pub fn servers(&self, name: &str) -> Servers {
        if let Some(found) = self.override_of(name) {
            return Servers::Only(self.servers_of(found));
        }
        // systemd-resolved sends us all of a domain that covers an override, and the rest of it is still the host's.
        let is_hosts =
            || self.resolved_domains.iter().any(|domain| below(name, domain).is_some()) && !self.is_searched(name);
        if self.is_clusters(name) || (self.servers.is_empty() || is_hosts()) && !self.routes.has_exit() {
            return Servers::OfHost;
        }
        // The exit node queries those of the network's servers that we cannot reach through the tunnel.
        let exit = EXIT_RESOLVERS.into_iter().filter(|_| self.routes.has_exit()).map(|address| (address, 53).into());
        let usable = self.servers.iter().copied().chain(exit).filter_map(|address| self.path_to(address));
        let is_allowed = |server: &Upstream| !self.routes.has_exit() || matches!(server.path, Path::Tunnel { .. });
        Servers::Only(usable.filter(is_allowed).collect())
    }

    /// Returns the servers of a zone or a route that can be reached through the network. An address that this host reaches
    /// in another way may be somebody else's, unless this member is its router.
    fn servers_of(&self, found: Override) -> Vec<Upstream> {
        let addresses = match (found, self.ranges) {
            (Override::Zone { servers, .. }, _) => servers.to_vec(),
            (Override::Route { routers, .. }, Some(ranges)) => {
                let resolvers =
                    |family| routers.iter().map(move |it| (Block::of(ranges, *it).resolver(family), 53).into());
                Family::BOTH.into_iter().flat_map(resolvers).collect()
            }
            _ => Vec::new(),
        };
        let is_routed_here = |server: IpAddr| self.routes.options.own.iter().any(|own| covers(*own, server));
        let is_allowed =
            |server: &Upstream| matches!(server.path, Path::Tunnel { .. }) || is_routed_here(server.address.ip());
        addresses.into_iter().filter_map(|address| self.path_to(address)).filter(is_allowed).collect()
    }

    /// Says why a name of a zone or a route has got no answer.
    pub fn explain_failure(&self, name: &str) -> Option<String> {
        let found = self.override_of(name)?;
        let (names, cause) = match (found, self.servers_of(found).is_empty()) {
            (Override::Record(_), _) => return None,
            (Override::Route { pattern, routers: [] }, _) => {
                (pattern, "no router carries them now, or no policy allows them".to_owned())
            }
            (Override::Route { pattern, .. }, _) => {
                (pattern, "their routers give no answer: see their logs".to_owned())
            }
            (Override::Zone { domain, servers }, has_no_route) => {
                let (problem, cure) = match has_no_route {
                    false => {
                        ("fail, or are closed to this member", "in a closed network, a policy must allow their port")
                    }
                    true if !self.routes.options.subnets => {
                        ("are not reached through the network", "pass --accept-routes")
                    }
                    true => (
                        "are not reached through the network",
                        "they need a router, a range that this host does not use, and in a closed network a policy",
                    ),
                };
                (domain, format!("their servers {} {problem}: {cure}", list(servers)))
            }
        };
        Some(format!("the names of {names} do not resolve, since {cause}"))
    }

    /// Returns the servers that a router asks for one of its names.
    pub fn servers_for_routed(&self, name: &str) -> Servers {
        self.overrides
            .zone_of(name)
            .map_or_else(|| self.servers_for_clients(), |zone| Servers::Only(self.servers_of(zone)))
    }

    /// Returns whether the name is for the cluster's DNS. The kubelet adds the node's search domains to the cluster's.
    /// A client tries every name under those too, and the cluster's DNS would forward it, so only a single label counts
    /// under them.
    pub fn is_clusters(&self, name: &str) -> bool {
        is_in_cluster(name, &self.host_domains)
            || self.host_domains.iter().any(|domain| below(name, domain).is_some_and(|stem| !stem.contains('.')))
    }

    /// Returns the servers that an exit node asks for its clients. A server inside the network is left out, since a
    /// client must reach it with its own permissions.
    pub fn servers_for_clients(&self) -> Servers {
        let outside = self.servers.iter().filter_map(|address| self.path_to(*address));
        let outside = outside.filter(|server| matches!(server.path, Path::Host { .. }));
        if self.servers.is_empty() { Servers::OfHost } else { Servers::Only(outside.collect()) }
    }

    /// Returns whether a packet from this address can only have come through the tunnel, or from this host.
    pub fn is_authenticated(&self, source: IpAddr) -> bool {
        !self.is_userspace && self.families.has(source) && self.ranges.is_some_and(|ranges| ranges.contains(source))
    }

    /// Returns the mark that keeps the packet filter from redirecting our own queries back to us. Userspace mode is not
    /// allowed to set a mark, and needs none.
    pub fn mark_for_host_servers(&self) -> Option<u32> {
        (!self.is_userspace).then_some(if self.routes.has_exit() { BYPASS_MARK } else { PASSED_ON_MARK })
    }

    pub fn is_searched(&self, name: &str) -> bool {
        self.search.iter().any(|domain| below(name, domain).is_some())
    }

    fn path_to(&self, address: SocketAddr) -> Option<Upstream> {
        let (server, ranges) = (address.ip().to_canonical(), self.ranges?);
        let is_in_overlay = ranges.reserved().iter().any(|range| range.contains(&server));
        let path = match if is_in_overlay { Decision::Tunnel } else { self.routes.decide(server) } {
            Decision::Tunnel => {
                let mut usable = self.own.iter().filter(|own| self.families.has(**own));
                Path::Tunnel { source: *usable.find(|own| own.is_ipv4() == server.is_ipv4())? }
            }
            Decision::Host => Path::Host { mark: (!self.is_userspace).then_some(PASSED_ON_MARK) },
            Decision::Refuse => return None,
        };
        Some(Upstream { address: (server, address.port()).into(), path })
    }

    /// Returns the names to try before `name` itself.
    pub fn search_candidates(&self, name: &str) -> Vec<String> {
        // A client that applies the search domains itself must not get them twice.
        let expanded = self.search.iter().chain(&self.host_domains).any(|domain| below(name, domain).is_some());
        if name.is_empty() || expanded || name.matches('.').count() >= self.ndots || self.find(name) != Found::Outside {
            return Vec::new();
        }
        self.search.iter().map(|domain| format!("{name}.{domain}")).collect()
    }

    /// Returns the search candidates for a host that keeps its own servers. A name with a dot may be public, so it must
    /// neither be sent to the network's servers nor depend on them.
    pub fn shared_search_candidates(&self, name: &str) -> Vec<String> {
        let is_in_zone = |candidate: &String| self.services.is_some() && self.find(candidate) != Found::Outside;
        self.search_candidates(name).into_iter().filter(|it| !name.contains('.') || is_in_zone(it)).collect()
    }
}

/// Returns whether the name is in the domain of a cluster, which a pod's search domains reveal.
pub fn is_in_cluster(name: &str, search_domains: &[String]) -> bool {
    search_domains.iter().filter_map(|domain| domain.strip_prefix("svc.")).any(|domain| below(name, domain).is_some())
}

/// Only members' names go to the relay. Otherwise a search domain would show it every name that the host looks up.
fn is_member_name(relative: &str) -> bool {
    relative.rsplit_once('.').is_some_and(|(_, subdomain)| MEMBER_SUBDOMAINS.contains(&subdomain))
}

fn below<'a>(name: &'a str, domain: &str) -> Option<&'a str> {
    let head = name.strip_suffix(domain)?;
    if head.is_empty() { Some(head) } else { head.strip_suffix('.') }
}

#[cfg(test)]
mod tests {
    use vpc_service_proxy::{Endpoint, Service};
    use vpc_types::address::testing::ranges;

    use super::*;
    use crate::services::tests::with;

    const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(198, 19, 0, 2));

    fn zone(ndots: u8) -> Zone {
        let search_domains = ["red.vpc.internal", "Corp.Example.", "--not a name"].map(String::from).to_vec();
        let (ranges, families) = (Some(ranges("198.19.0.0/16")), Families { ipv4: true, ipv6: true });
        let mut zone = Zone { connected: true, ranges, families, own: vec![ADDRESS], ..Zone::default() };
        zone.configure(&Settings { domain: "red.vpc.internal".into(), search_domains, ndots, ..Settings::default() });
        zone.services = Some(with(Service::default(), vec![Endpoint::ready(ADDRESS)]));
        zone
    }

    #[test]
    fn each_name_is_ours_the_relays_nobodys_or_outside() {
        let mut zone = zone(1);
        assert_eq!(zone.find("web.red.vpc.internal"), Found::Addresses(vec![ADDRESS]));
        assert_eq!(zone.find("db.member.red.vpc.internal"), Found::AtRelay("db.member".into()));
        for name in ["vpc.internal", "red.vpc.internal", "member.red.vpc.internal"] {
            assert_eq!(zone.find(name), Found::Addresses(vec![]), "{name}");
        }
        for name in
            ["shop.red.vpc.internal", "web.blue.vpc.internal", "web.bored.vpc.internal", "example.com.red.vpc.internal"]
        {
            assert_eq!(zone.find(name), Found::Missing, "{name}");
        }
        assert_eq!(zone.find("web.red.myvpc.internal"), Found::Outside);
        zone.connected = false;
        assert_eq!(zone.find("db.member.red.vpc.internal"), Found::Unknown);
        zone.services = None;
        assert_eq!(zone.find("web.red.vpc.internal"), Found::Unknown);
    }

    #[test]
    fn the_zones_names_with_a_suffix_and_its_reverse_names_are_never_outside() {
        let mut zone = zone(1);
        for name in ["web.red.vpc.internal.lan", "web.blue.vpc.internal.svc.cluster.local", "1.0.19.198.in-addr.arpa"] {
            assert_eq!(zone.find(name), Found::Missing, "{name}");
        }
        assert_eq!(zone.find("2.0.19.198.in-addr.arpa"), Found::Reverse(ADDRESS));
        assert_eq!(zone.find("0.19.198.in-addr.arpa"), Found::Addresses(vec![]));
        assert_eq!(zone.find("2.0.20.198.in-addr.arpa"), Found::Outside);
        let routed = zone.routing_domains(&["lan".into()]);
        assert_eq!(routed[..3], ["red.vpc.internal", "red.vpc.internal.lan", "19.198.in-addr.arpa"]);
        zone.domain = "red.vpc".into();
        let found = ["web.red.vpc.lan", "web.blue.vpc.corp.example", "docs.vpc.example"].map(|name| zone.find(name));
        assert_eq!(found, [Found::Missing, Found::Missing, Found::Outside]);
    }

    #[test]
    fn names_for_the_networks_servers_or_an_exit_node_never_go_to_the_hosts() {
        let mut zone = Zone { connected: false, host_domains: vec!["cluster.local".into()], ..zone(1) };
        let asked = |zone: &Zone, name| match zone.servers(name) {
            Servers::OfHost => "host".to_owned(),
            Servers::Only(servers) => Vec::from_iter(servers.iter().map(|one| one.address.ip().to_string())).join(" "),
        };
        assert_eq!(asked(&zone, "example.com"), "host");
        zone.servers = ["198.19.0.9:53", "10.1.0.2:53"].map(|server| server.parse().unwrap()).into();
        assert_eq!([asked(&zone, "example.com"), asked(&zone, "db.cluster.local")], ["198.19.0.9 10.1.0.2", "host"]);
        zone.host_domains = ["svc.cluster.local", "cluster.local", "ec2.internal"].map(String::from).into();
        let names = ["db.shop.svc.cluster.local", "ip-10-0-0-1.ec2.internal", "example.com.ec2.internal"];
        assert_eq!(names.map(|name| asked(&zone, name) == "host"), [true, true, false]);
        zone.routes.options.exit_node = Some("edge".into());
        zone.routes.set_offered(["0.0.0.0/0".parse().unwrap()].into());
        assert_eq!(asked(&zone, "example.com"), "198.19.0.9 192.0.0.53");
        zone.families.ipv4 = false;
        assert_eq!(asked(&zone, "example.com"), "");
    }

    #[test]
    fn it_claims_its_own_names_and_its_search_domains_and_no_other_networks() {
        let zone = zone(1);
        for name in [
            "red.vpc.internal",
            "a.red.vpc.internal",
            "a.red.vpc.internal.lan",
            "a.corp.example",
            "2.0.19.198.in-addr.arpa",
        ] {
            assert!(zone.claims(name, |_| false), "{name}");
        }
        for name in
            ["a.blue.vpc.internal", "a.bored.vpc.internal", "vpc.internal", "example.com", "2.0.20.198.in-addr.arpa"]
        {
            assert!(!zone.claims(name, |_| false), "{name}");
        }
    }

    #[test]
    fn a_restarted_sidecar_passes_other_names_on_before_it_has_joined() {
        let host_domains = vec!["cluster.local".into()];
        let zone = Zone { sole_server_for: Some("red".into()), host_domains, ..Zone::default() };
        let found = ["db.red.svc.cluster.local", "example.com", "web.red.vpc.internal"].map(|name| zone.find(name));
        assert_eq!(found, [Found::Outside, Found::Outside, Found::Unknown]);
    }

    #[test]
    fn search_domains_apply_to_names_with_fewer_dots_than_ndots() {
        assert_eq!(zone(1).search_candidates("web"), ["web.red.vpc.internal", "web.corp.example"]);
        assert_eq!(zone(2).search_candidates("db.member").len(), 2);
        for (ndots, name) in [(1, "db.member"), (0, "web"), (5, "web.corp.example"), (5, "web.blue.vpc.internal")] {
            assert!(zone(ndots).search_candidates(name).is_empty(), "{name}");
        }
    }
}
