//! Implements `kubectl vpc status`, which shows the state of networks, their contents and the relays.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use kube::ResourceExt;
use serde::Serialize;
use vpc_api::{device::VPCDevice, proxy::Proxy, relay::Relay, service::VPCService, tunnel_node::TunnelNode};
use vpc_command_line::output::{self, Line, Mark, Report, count, list};
use vpc_types::{credential::TUNNEL_NODE, domain::DomainPattern, labels::Labels, names::parse_dns_label};

use super::{
    device::listing::DeviceEntry,
    liveness::Liveness,
    member::{MemberSummary, pairs},
    problem::{Health, Problem},
    session::Session,
    snapshot::Snapshot,
};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Options {
    /// Only this VPCNetwork, and the relays that serve it
    #[arg(value_parser = parse_dns_label)]
    network: Option<String>,
    /// Show it again after each change, until Ctrl-C
    #[arg(short, long)]
    watch: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// Whether a manager keeps the conditions below current.
    manager: Health,
    networks: Vec<Entry<NetworkDetails>>,
    tunnel_nodes_without_network: Vec<Entry<TunnelNodeDetails>>,
    /// This is `None` if the user may not list Proxies.
    proxies_without_network: Option<Vec<Entry<ProxyDetails>>>,
    /// Says why devices, or their handshakes and bytes, are left out.
    devices_problem: Option<String>,
    relays: Vec<Entry<RelayDetails>>,
    unreadable: Vec<String>,
}

#[derive(Serialize)]
struct Entry<D> {
    name: String,
    #[serde(flatten)]
    health: Health,
    #[serde(flatten)]
    details: D,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NetworkDetails {
    ranges: Vec<String>,
    /// Whether the network denies every connection that no policy allows.
    closed: bool,
    services: Vec<Entry<ServiceDetails>>,
    members: Vec<Entry<MemberDetails>>,
    devices: Vec<DeviceEntry>,
    policies: Vec<Entry<()>>,
    proxies: Vec<Entry<ProxyDetails>>,
    tunnel_nodes: Vec<Entry<TunnelNodeDetails>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ServiceDetails {
    dns_name: Option<String>,
    vips: Vec<IpAddr>,
    ports: Vec<String>,
    endpoint_count: usize,
}

#[derive(Serialize)]
struct MemberDetails {
    addresses: Vec<IpAddr>,
    labels: Labels,
    routes: Vec<IpNet>,
    domains: Vec<DomainPattern>,
    relays: Vec<String>,
    /// The node's name, if the member is a Kubernetes node.
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
}

#[derive(Serialize)]
struct ProxyDetails {
    ports: Vec<u16>,
    addresses: Vec<String>,
    /// The names by which members reach it, if the manager runs it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    names: Vec<String>,
    replicas: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TunnelNodeDetails {
    connected_agents: usize,
    expires_at: Option<String>,
}

#[derive(Serialize)]
struct RelayDetails {
    addresses: Vec<String>,
    members: usize,
}

pub async fn run(session: &Session, options: &Options) -> anyhow::Result<bool> {
    let only = options.network.as_deref();
    if !options.watch {
        let snapshot = Snapshot::read_checked(session).await?;
        only.map(|name| snapshot.network(name)).transpose()?;
        return session.print(&status(&snapshot, only)).map(|()| true);
    }
    // This read fails early on a missing CRD or permission, which a watch would retry forever.
    Snapshot::read(&session.cluster).await?;
    let (before, after) = match session.format {
        None if output::is_terminal() => (CLEAR_SCREEN, ""),
        None => ("", "\n"),
        Some(_) => ("", ""),
    };
    let mut shown = String::new();
    let show = |snapshot: Snapshot| {
        let text = output::render(&status(&snapshot, only), session.format)?;
        if std::mem::replace(&mut shown, text) == shown {
            Ok(())
        } else {
            output::write(&format!("{before}{shown}{after}"))
        }
    };
    Err(Snapshot::follow(session, show).await)
}

/// Builds the report. It includes a network that does not exist if another object refers to it.
pub fn status(snapshot: &Snapshot, only: Option<&str>) -> Status {
    let named = (snapshot.networks.iter().filter_map(|network| network.metadata.name.as_deref()))
        .chain(snapshot.services.iter().map(VPCService::network))
        .chain(snapshot.policies.iter().map(|policy| policy.network()))
        .chain(snapshot.tunnel_nodes.iter().filter_map(TunnelNode::network))
        .chain(snapshot.proxies.iter().flatten().filter_map(Proxy::network))
        .chain(snapshot.devices.iter().flatten().map(VPCDevice::network))
        .chain(snapshot.members.iter().map(|member| member.network.as_str()));
    let names: BTreeSet<_> = only.map_or_else(|| named.collect(), |name| [name].into());
    let labels = only.and_then(|name| snapshot.network(name).ok()).map(ResourceExt::labels);
    let serves = |relay: &&Relay| {
        relay.spec.network_selector.as_ref().zip(labels).is_none_or(|(selector, labels)| selector.matches(labels))
    };
    let relay = |relay: &Relay| {
        let (name, spec) = (relay.name_any(), &relay.spec);
        let shown = snapshot.members.iter().filter(|member| names.contains(member.network.as_str()));
        let members = shown.filter(|member| member.relays().contains(name.as_str())).count();
        let addresses = if spec.addresses.is_empty() { &spec.internal_addresses } else { &spec.addresses }.clone();
        Entry { name, health: snapshot.health_of(relay), details: RelayDetails { addresses, members } }
    };
    let manager = match &snapshot.liveness {
        Liveness::Led => Health::unless(Vec::new()),
        Liveness::Unled { cause, cure, .. } => {
            Health::unless(vec![Problem::new("NoManager", format!("{cause}, so conditions are out of date: {cure}"))])
        }
        Liveness::Unknown(why) => {
            let problem = Problem::new("NotChecked", format!("conditions may be out of date: {why}"));
            Health { ready: true, problems: vec![problem] }
        }
    };
    let unattached = || if only.is_none() { proxies(snapshot, None) } else { Vec::new() };
    Status {
        manager,
        devices_problem: (snapshot.devices.is_none() && snapshot.has_devices())
            .then(|| "VPCDevices are shown only as members, since they cannot be listed".to_owned())
            .or(snapshot.activities.trouble.clone()),
        proxies_without_network: snapshot.proxies.is_some().then(unattached),
        networks: names.iter().map(|name| network(snapshot, name)).collect(),
        tunnel_nodes_without_network: if only.is_none() { tunnel_nodes(snapshot, None) } else { Vec::new() },
        relays: snapshot.relays.iter().filter(serves).map(relay).collect(),
        unreadable: snapshot.unreadable.clone(),
    }
}

fn network(snapshot: &Snapshot, name: &str) -> Entry<NetworkDetails> {
    let found = snapshot.network(name).ok();
    let missing = || Health::unless(vec![Problem::new("NetworkNotFound", "there is no such VPCNetwork: create it")]);
    let mut health = found.map_or_else(missing, |network| snapshot.health_of(network));
    if found.is_some_and(|network| !snapshot.relays.iter().any(|relay| relay.is_open_to(network.labels()))) {
        health.ready = false;
        health.problems.insert(0, Problem::new("NoRelay", "no ready relay serves it: run `kubectl vpc doctor`"));
    }
    let ranges = found.and_then(|network| network.ranges());
    let details = NetworkDetails {
        ranges: ranges.iter().flat_map(|ranges| [ranges.prefix.to_string(), ranges.ipv4.to_string()]).collect(),
        closed: found.is_some_and(|network| network.is_closed()),
        services: snapshot.services_of(name).map(|one| service(snapshot, one)).collect(),
        members: snapshot.members_of(name).map(member).collect(),
        devices: (snapshot.devices.iter().flatten().filter(|device| device.network() == name))
            .map(|device| DeviceEntry::new(device, snapshot.health_of(device), &snapshot.activities))
            .collect(),
        policies: snapshot
            .policies_of(name)
            .map(|policy| Entry { name: policy.name_any(), health: snapshot.health_of(policy), details: () })
            .collect(),
        proxies: proxies(snapshot, Some(name)),
        tunnel_nodes: tunnel_nodes(snapshot, Some(name)),
    };
    Entry { name: name.to_owned(), health, details }
}

fn service(snapshot: &Snapshot, service: &VPCService) -> Entry<ServiceDetails> {
    let status = service.status.as_ref();
    let details = ServiceDetails {
        dns_name: status.and_then(|status| status.dns_name.clone()),
        vips: service.vips().collect(),
        ports: service.ports().iter().map(|port| format!("{}/{}", port.port, port.protocol)).collect(),
        endpoint_count: status.and_then(|status| status.endpoint_count?.try_into().ok()).unwrap_or(0),
    };
    Entry { name: service.name_any(), health: snapshot.health_of_service(service), details }
}

fn member(member: &MemberSummary) -> Entry<MemberDetails> {
    let details = MemberDetails {
        addresses: member.addresses.clone(),
        labels: member.own_labels(),
        routes: member.routes.clone(),
        domains: member.domains.clone(),
        relays: member.relays().into_iter().map(str::to_owned).collect(),
        node: member.tunnel_node().map(str::to_owned),
        user: member.user().map(str::to_owned),
    };
    Entry { name: member.name.clone(), health: Health::unless(member.problems.clone()), details }
}

fn proxies(snapshot: &Snapshot, network: Option<&str>) -> Vec<Entry<ProxyDetails>> {
    let entry = |proxy: &Proxy| {
        let managed =
            snapshot.networks.iter().flat_map(|network| network.proxies()).find(|it| it.name == proxy.name_any());
        let details = ProxyDetails {
            names: managed
                .iter()
                .flat_map(|it| it.hosts.iter().cloned().chain([vpc_api::proxy::service_name(&it.name)]))
                .collect(),
            ports: proxy.spec.listeners.iter().map(|listener| listener.port).collect(),
            addresses: proxy.status.iter().flat_map(|status| status.addresses.clone()).collect(),
            replicas: proxy.replicas().len(),
        };
        Entry { name: proxy.name_any(), health: snapshot.health_of(proxy), details }
    };
    snapshot.proxies.iter().flatten().filter(|proxy| proxy.network() == network).map(entry).collect()
}

fn tunnel_nodes(snapshot: &Snapshot, network: Option<&str>) -> Vec<Entry<TunnelNodeDetails>> {
    let entry = |node: &TunnelNode| {
        let name = node.name_any();
        let connected_agents =
            snapshot.members.iter().filter(|member| member.issuer(TUNNEL_NODE) == Some(&name)).count();
        let expires_at = node.spec.expires_at.as_ref().map(|time| time.0.to_string());
        Entry { name, health: snapshot.health_of(node), details: TunnelNodeDetails { connected_agents, expires_at } }
    };
    snapshot.tunnel_nodes.iter().filter(|node| node.network() == network).map(entry).collect()
}

impl Report for Status {
    fn lines(&self) -> Vec<Line> {
        let relays = self.relays.iter().map(|Entry { name, health, details }| {
            health.line(&[name, &list(&details.addresses), &count(details.members, "member")])
        });
        let unreadable = self.unreadable.iter().map(|object| Line::marked(Mark::Bad, object));
        let others = [
            self.networks.is_empty().then(|| Line::new("no VPCNetwork exists")),
            Line::section(
                "TunnelNodes without a network",
                self.tunnel_nodes_without_network.iter().map(tunnel_node_line),
            ),
            match &self.proxies_without_network {
                Some(proxies) => Line::section("Proxies without a network", proxies.iter().map(proxy_line)),
                None => Some(Line::marked(Mark::Doubtful, "Proxies are not shown, since they cannot be listed")),
            },
            self.devices_problem.as_ref().map(|problem| Line::marked(Mark::Doubtful, problem)),
            Line::section("relays", relays)
                .or_else(|| Some(Line::marked(Mark::Bad, "no relay: run `kubectl vpc doctor`"))),
            Line::section("unreadable by this release", unreadable),
        ];
        let manager = (!self.manager.problems.is_empty()).then(|| self.manager.line(&["manager"]));
        manager.into_iter().chain(self.networks.iter().map(network_line)).chain(others.into_iter().flatten()).collect()
    }
}

fn network_line(Entry { name, health, details }: &Entry<NetworkDetails>) -> Line {
    let services = details.services.iter().map(|Entry { name, health, details }| {
        let (dns_name, endpoints) =
            (details.dns_name.as_deref().unwrap_or_default(), count(details.endpoint_count, "endpoint"));
        health.line(&[name, dns_name, &list(&details.vips), &list(&details.ports), &endpoints])
    });
    let members = details.members.iter().map(|Entry { name, health, details }| {
        let (routes, relays) = (titled("routes", &details.routes), titled("via", &details.relays));
        let (node, user) = (titled("node", details.node.as_slice()), titled("user", details.user.as_slice()));
        health.line(&[
            name,
            &list(&details.addresses),
            &node,
            &user,
            &pairs(&details.labels),
            &routes,
            &titled("names", &details.domains),
            &relays,
        ])
    });
    let sections = [
        Line::section("services", services),
        Line::section("members", members),
        Line::section("devices", details.devices.iter().map(DeviceEntry::line)),
        Line::section("policies", details.policies.iter().map(|policy| policy.health.line(&[&policy.name]))),
        Line::section("Proxies", details.proxies.iter().map(proxy_line)),
        Line::section("TunnelNodes", details.tunnel_nodes.iter().map(tunnel_node_line)),
    ];
    let closed = if details.closed { "denies by default" } else { "" };
    health.line(&[&format!("network {name}"), &list(&details.ranges), closed]).with(sections.into_iter().flatten())
}

fn proxy_line(Entry { name, health, details }: &Entry<ProxyDetails>) -> Line {
    let at = list(if details.names.is_empty() { &details.addresses } else { &details.names });
    health.line(&[name, &at, &titled("ports", &details.ports), &count(details.replicas, "Envoy")])
}

fn tunnel_node_line(Entry { name, health, details }: &Entry<TunnelNodeDetails>) -> Line {
    health.line(&[name, &count(details.connected_agents, "agent"), &titled("until", details.expires_at.as_slice())])
}

fn titled(title: &str, items: &[impl ToString]) -> String {
    if items.is_empty() { String::new() } else { format!("{title} {}", list(items.iter().map(ToString::to_string))) }
}
