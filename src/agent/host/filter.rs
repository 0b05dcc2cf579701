//! Builds the agent's nftables chains for one address family. It does no I/O.

use std::net::{IpAddr, SocketAddr};

use vpc_platform::{
    linux::{
        filter::nftables::{
            managed::Definition,
            terms::{Data, Element, Field, Hook, Rule, Shape, Step, Type, Value, Verdict, drop_stray_resets},
        },
        network::{forwarding::Others, topology::Topology},
        sockets::Ports,
        tun,
    },
    marks::{BYPASS_MARK, PASSED_ON_MARK, QUERY_MARK},
};
use vpc_types::{
    scope::exit_resolver,
    transport::{Family, Protocol},
};

use super::{Attachment, firewall};
use crate::domains::{NameTable, Reach};
use crate::routes::map::RouteMap;
use vpc_types::scope::PRIVATE;

/// This priority runs after connection tracking, and before any address is translated.
const BEFORE_DNAT: i32 = -150;
/// This runs before other programs' NAT chains, since only the first translation of a connection applies.
const DNAT: i32 = -101;
/// This runs before the redirect of another agent that uses an exit node, which does not know this network's names.
const INTERCEPT: i32 = DNAT - 1;
const AFTER_DNAT: i32 = -50;
const SRCNAT: i32 = 99;
const FILTER: i32 = 0;
/// This runs before the firewall counters, so that our own drops are not blamed on the host's firewall.
const BEFORE_COUNTING: i32 = firewall::FIRST - 1;

const DNS_PORT: u16 = 53;
const DNS_OVER_TLS_PORT: u16 = 853;
const TRANSPORTS: [Protocol; 2] = [Protocol::Tcp, Protocol::Udp];

/// The set of destinations that must not leave outside the tunnel.
const TUNNELLED: &str = "tunnelled";
const NAMES: &str = "names";
const LISTENING: &str = "listening";
const CONNECTED: &str = "connected";

/// The chain that only a router has.
pub const CONFINE: &str = "confine";

const ACCEPT: Step = Step::Then(Verdict::Accept);
const DROP: Step = Step::Then(Verdict::Drop);

pub struct Filter<'a> {
    pub family: Family,
    pub device: &'a str,
    pub attachment: Option<Attachment>,
    pub topology: &'a Topology,
}

impl Filter<'_> {
    /// Keeps overlay addresses off other interfaces. Linux accepts a packet for any of its addresses on any interface,
    /// which would bypass WireGuard.
    pub fn guard_overlay(&self, tracks_connections: bool, table: &mut Definition) {
        let (mut arriving, mut leaving) = (Vec::new(), Vec::new());
        if let Some(Attachment { range, address, dns }) = self.attachment {
            arriving.extend([self.device, "lo"].map(|name| vec![from(name), ACCEPT]));
            arriving.push(vec![Step::From(range), DROP]);
            // This accepts a container's reply when the host has connected to a port published on its overlay address.
            arriving.push(vec![Step::IsReply, Step::Translated, ACCEPT]);
            arriving.extend([address].into_iter().chain(dns).map(|own| vec![Step::To(own.into()), DROP]));

            leaving.extend([self.device, "lo"].map(|name| vec![to(name), ACCEPT]));
            leaving.push(vec![Step::To(range), Step::FromHost(true), DROP]);
            leaving.push(vec![Step::IsReply, Step::OriginallyTo(address.into()), DROP]);
            leaving.push(vec![Step::Translated, ACCEPT]);
            leaving.push(vec![Step::From(address.into()), DROP]);
        }
        // Without connection tracking there is no NAT either, so the remaining, stricter rules are enough.
        let needs_tracking = |step: &Step| matches!(step, Step::IsReply | Step::Translated);
        for rules in [&mut arriving, &mut leaving].into_iter().filter(|_| !tracks_connections) {
            rules.retain(|rule| !rule.iter().any(needs_tracking));
        }
        table.chains.push(("overlay-in", Hook::FilterPrerouting(BEFORE_DNAT), arriving));
        table.chains.push(("overlay-out", Hook::FilterPostrouting(FILTER), leaving));
    }

    /// Stops traffic for the tunnel from leaving by another interface. Routing alone would fail open, since other
    /// programs delete routing rules that they do not know. `ports` holds the host's ports at startup, whose
    /// connections the kernel may not have tracked from their first packet.
    pub fn guard_routes(&self, map: &RouteMap, ports: &Ports, table: &mut Definition) {
        let element = |set, key, data| Element { set, key, data };
        for (first, end) in map.intervals(self.family) {
            table.elements.push(element(TUNNELLED, vec![Value::Address(first)], None));
            table
                .elements
                .extend(end.map(|end| element(TUNNELLED, vec![Value::Address(end)], Some(Data::IntervalEnd))));
        }
        table.sets.push((TUNNELLED, Shape::Intervals));
        for (set, listed) in [(LISTENING, &ports.listening), (CONNECTED, &ports.connected)] {
            let key = |(protocol, port): &(Protocol, u16)| vec![Value::Protocol(*protocol), Value::Port(*port)];
            table.sets.push((set, Shape::Set(&[Type::Protocol, Type::Port])));
            table.elements.extend(listed.iter().map(|port| element(set, key(port), None)));
        }

        let is_tunnelled = || Step::In(vec![Field::Destination], TUNNELLED.to_owned());
        let from_port = |set: &str| Step::In(vec![Field::Protocol, Field::SourcePort], set.to_owned());
        let own = |stops: &[Rule], spared: Option<Rule>| {
            let stop = |tests: Rule| stops.iter().map(move |stop| [tests.clone(), stop.clone()].concat());
            let mut rules: Vec<_> = interfaces_inside().map(|name| vec![to(&name), ACCEPT]).collect();
            rules.push(vec![Step::HasMark(BYPASS_MARK), ACCEPT]);
            rules.extend((self.family == Family::V6).then(|| vec![Step::NeighbourDiscovery, ACCEPT]));
            rules.extend(stop(vec![is_tunnelled(), from_port(CONNECTED)]));
            rules.push(vec![Step::IsReply, ACCEPT]);
            rules.push(vec![from_port(LISTENING), Step::Acknowledges, ACCEPT]);
            rules.extend(spared);
            for port in [DNS_PORT, DNS_OVER_TLS_PORT].into_iter().filter(|_| map.has_exit()) {
                rules.extend(to_port(port, &[]).into_iter().flat_map(stop));
            }
            rules.extend(stop(vec![is_tunnelled()]));
            rules
        };
        // Only the output hook can reject at once, and only postrouting sees where a translated packet goes. A
        // connection in the tunnel is not reset, since it resumes once the routing rules are back.
        let refusals = [vec![Step::Is(Protocol::Tcp), Step::Reset], vec![Step::Reject]];
        let refusing = own(&refusals, Some(vec![Step::Acknowledges, ACCEPT]));
        let refusing = [vec![Step::Translated, ACCEPT]].into_iter().chain(refusing);
        let dropping = [vec![Step::FromHost(false), ACCEPT]].into_iter().chain(own(&[vec![DROP]], None));
        let forwarded = interfaces_inside().map(|name| vec![to(&name), ACCEPT]).chain(self.accept_bridged());
        let mut forwarded: Vec<_> =
            forwarded.chain([vec![Step::IsReply, ACCEPT], vec![is_tunnelled(), DROP]]).collect();
        if map.has_exit() {
            // Members may query a DNS server in a subnet that we route, and anybody may query one in a container.
            forwarded.extend(tun::device_patterns().map(|name| vec![from(&name), ACCEPT]));
            for (uplink, port) in
                self.default_interfaces().flat_map(|name| [(name, DNS_PORT), (name, DNS_OVER_TLS_PORT)])
            {
                forwarded.extend(to_port(port, &[to(uplink), DROP]));
            }
        }
        // A container answers an outside connection from its own address, which no routing rule exempts, so its replies
        // get the bypass mark. The client's packets need the mark too, for reverse-path filtering.
        let published = interfaces_inside().map(|name| vec![from(&name), ACCEPT]);
        let mut published: Vec<_> =
            published.chain(self.attachment.map(|own| vec![Step::OriginallyTo(own.range), ACCEPT])).collect();
        let mark = |tests: &[Step]| [tests, &[Step::Translated, Step::SetMark(BYPASS_MARK)]].concat();
        published.push(mark(&[Step::IsReply, is_tunnelled()]));
        published.push(mark(&[Step::In(vec![Field::Source], TUNNELLED.to_owned())]));
        table.chains.extend([
            ("routes-refuse", Hook::FilterOutput(FILTER), refusing.collect()),
            ("routes-out", Hook::FilterPostrouting(FILTER), dropping.collect()),
            ("routes-forward", Hook::Forward(FILTER), forwarded),
            ("routes-published", Hook::FilterPrerouting(AFTER_DNAT), published),
        ]);
    }

    /// On a host that uses an exit node, this redirects the host's queries to the agent's `server`, and its containers'
    /// queries to the exit node. `resolvers` holds the host's servers, except those in the network.
    pub fn redirect_dns(&self, server: Option<SocketAddr>, resolvers: &[IpAddr], table: &mut Definition) {
        let (mut own, mut forwarded) = (Vec::new(), Vec::new());
        if let Some(server) = server {
            own.extend([BYPASS_MARK, QUERY_MARK].map(|mark| vec![Step::HasMark(mark), ACCEPT]));
            own.push(vec![to("lo"), ACCEPT]);
            forwarded.extend(interfaces_inside().map(|name| vec![from(&name), ACCEPT]));
            for resolver in resolvers.iter().filter(|resolver| self.family.has(**resolver)) {
                let is_for_it = || Step::To((*resolver).into());
                own.extend(to_port(DNS_PORT, &[is_for_it(), Step::Dnat(server)]));
                forwarded.extend(to_port(
                    DNS_PORT,
                    &[is_for_it(), Step::Dnat((exit_resolver(self.family), DNS_PORT).into())],
                ));
            }
            own.extend(interfaces_inside().map(|name| vec![to(&name), ACCEPT]));
            own.extend(to_port(DNS_PORT, &[Step::Dnat(server)]));
        }
        table.chains.push(("dns-out", Hook::Output(DNAT), own));
        table.chains.push(("dns-forward", Hook::Prerouting(DNAT), forwarded));
    }

    /// Redirects the host's own queries for each server to our listener for it, and blocks others from that listener.
    pub fn intercept_dns(&self, intercepted: &[(SocketAddr, SocketAddr)], table: &mut Definition) {
        let (mut own, mut arriving) = (Vec::new(), Vec::new());
        for (server, listener) in intercepted.iter().filter(|(server, _)| self.family.has(server.ip())) {
            own.extend(to_port(DNS_PORT, &[Step::To(server.ip().into()), Step::Dnat(*listener)]));
            arriving.extend(to_port(listener.port(), &[Step::To(listener.ip().into()), Step::IsNew, DROP]));
        }
        // The chains are added only if needed, since a NAT chain makes the kernel track connections.
        if !own.is_empty() {
            own.splice(..0, [BYPASS_MARK, QUERY_MARK, PASSED_ON_MARK].map(|mark| vec![Step::HasMark(mark), ACCEPT]));
            arriving.insert(0, vec![from("lo"), ACCEPT]);
            table.chains.push(("dns-host", Hook::Output(INTERCEPT), own));
            table.chains.push(("dns-guard", Hook::FilterPrerouting(BEFORE_DNAT), arriving));
        }
    }

    /// On an exit node, this redirects the clients' queries to the agent's `server`.
    pub fn serve_dns(&self, server: Option<SocketAddr>, table: &mut Definition) {
        let rules = server.into_iter().flat_map(|server| {
            to_port(DNS_PORT, &[from(self.device), Step::To(exit_resolver(self.family).into()), Step::Dnat(server)])
        });
        table.chains.push(("dns-in", Hook::Prerouting(DNAT), rules.collect()));
    }

    /// Translates the synthetic addresses of a router for names, and redirects its clients' queries to `server`.
    pub fn route_names(&self, names: &NameTable, server: Option<SocketAddr>, table: &mut Definition) {
        let Some(block) = names.block() else { return };
        let (range, translations) = (block.range(self.family), names.translations(self.family).into_iter());
        let element =
            |(from, to)| Element { set: NAMES, key: vec![Value::Address(from)], data: Some(Data::Address(to)) };
        table.sets.push((NAMES, Shape::Addresses));
        table.elements.extend(translations.map(element));
        let rule = |steps: &[Step]| [&[from(self.device), Step::OriginallyTo(range)], steps].concat();
        let queries = server.into_iter().flat_map(|server| {
            to_port(DNS_PORT, &[from(self.device), Step::To(block.resolver(self.family).into()), Step::Dnat(server)])
        });
        let translate = queries.chain([rule(&[Step::DnatAddressByMap(NAMES.to_owned())])]);
        // An open connection keeps its translation, so these rules end those that a narrower grant forbids.
        let mut forward = vec![
            rule(&[Step::To(range), Step::Is(Protocol::Tcp), Step::Reset]),
            rule(&[Step::To(range), Step::Reject]),
        ];
        let Reach { allowed_routes, on_link, .. } = names.reach();
        for (ranges, verdict) in [(&allowed_routes[..], ACCEPT), (&PRIVATE, Step::Reject), (on_link, Step::Reject)] {
            let of_family = ranges.iter().filter(|range| self.family.has(range.addr()));
            forward.extend(of_family.map(|range| rule(&[Step::To(*range), verdict.clone()])));
        }
        table.chains.extend([
            ("translate", Hook::Prerouting(DNAT), translate.collect()),
            ("forward", Hook::Forward(BEFORE_COUNTING), forward),
            ("masquerade", Hook::Postrouting(SRCNAT), vec![rule(&[Step::Masquerade])]),
        ]);
    }

    /// Adds a router's forwarding and masquerading chains.
    pub fn forward_to_subnets(&self, masquerades: bool, table: &mut Definition) {
        let rule = masquerades.then(|| vec![from(self.device), Step::Masquerade]);
        table.chains.push(("masquerade", Hook::Postrouting(SRCNAT), rule.into_iter().collect()));
        table.chains.push(("forward", Hook::Forward(BEFORE_COUNTING), self.isolate().collect()));
    }

    /// Adds a node's forwarding and masquerading chains. `admit` holds the rules that accept its pods' packets.
    pub fn forward_to_members(&self, admit: Vec<Rule>, table: &mut Definition) {
        let into_network = admit.into_iter().chain([vec![DROP]]);
        let into_network = into_network.map(|rule| [to(self.device)].into_iter().chain(rule).collect());
        table.chains.push(("masquerade", Hook::Postrouting(SRCNAT), vec![vec![to(self.device), Step::Masquerade]]));
        table.chains.push(("forward", Hook::Forward(FILTER), self.isolate().chain(into_network).collect()));
    }

    /// Drops invalid TCP resets, which would end translated connections. A router needs this, and so does a host whose
    /// queries are redirected.
    pub fn guard_translations(&self, table: &mut Definition) {
        table.chains.push(("resets-in", Hook::FilterPrerouting(FILTER), vec![drop_stray_resets()]));
        table.chains.push(("resets-out", Hook::FilterOutput(FILTER), vec![drop_stray_resets()]));
    }

    /// While forwarding is on only for agents, this drops other traffic that the host would not have forwarded before.
    pub fn confine_forwarding(&self, others: &Others, table: &mut Definition) {
        let mut rules = Vec::new();
        if let Others::From(interfaces) = others {
            rules.extend(tun::device_patterns().flat_map(|name| [vec![from(&name), ACCEPT], vec![to(&name), ACCEPT]]));
            rules.extend(interfaces.iter().map(|name| vec![from(name), ACCEPT]));
            rules.extend(self.accept_bridged().chain([vec![DROP]]));
        }
        table.chains.push((CONFINE, Hook::Forward(FILTER), rules));
    }

    /// Returns rules that drop forwarding between this network and the host's other networks, in both directions.
    fn isolate(&self) -> impl Iterator<Item = Rule> {
        let both_ways =
            |other: String| [vec![from(self.device), to(&other), DROP], vec![from(&other), to(self.device), DROP]];
        tun::device_patterns().flat_map(both_ways)
    }

    /// With `br_netfilter`, frames that a bridge only switches pass the forward hook too.
    fn accept_bridged(&self) -> impl Iterator<Item = Rule> {
        let bridges = self.topology.interfaces.iter().filter(|interface| interface.is_bridge);
        bridges.map(|bridge| vec![from(&bridge.name), to(&bridge.name), ACCEPT])
    }

    fn default_interfaces(&self) -> impl Iterator<Item = &str> {
        let defaults = || self.topology.routes.iter().filter(|route| route.is_catch_all());
        let has_default = move |index| defaults().any(|route| route.interfaces.contains(&index));
        self.topology.interfaces.iter().filter(move |one| has_default(one.index)).map(|one| one.name.as_str())
    }
}

/// Returns loopback and the devices of all agents. Other agents' count, since their networks' routes take precedence.
fn interfaces_inside() -> impl Iterator<Item = String> {
    tun::device_patterns().chain(["lo".to_owned()])
}

fn to_port(port: u16, rest: &[Step]) -> [Rule; 2] {
    TRANSPORTS.map(|protocol| [&[Step::Is(protocol), Step::ToPort(port)], rest].concat())
}

fn from(interface: &str) -> Step {
    Step::FromInterface(interface.to_owned())
}

fn to(interface: &str) -> Step {
    Step::ToInterface(interface.to_owned())
}
