//! Decides which inner packets may pass in either direction. It does no I/O apart from logging.
//!
//! Flows are tracked in an open network too, so that closing it ends exactly those that are no longer allowed.

mod reporting;
#[cfg(test)]
mod tests;

use std::{
    collections::HashSet,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use ipnet::IpNet;
use vpc_platform::packets::Class;
use vpc_protocol::{
    access::{Access, Rule, TCP, UDP, protocol_name},
    control::MAX_PEERS,
    flows::Phase,
    ip,
};
use vpc_runtime::logging::Throttle;
use vpc_types::{
    address::{Index, Ranges, is_default},
    key::PublicKey,
    occupancy::Occupancy,
    scope::{EXIT_RESOLVERS, is_private, is_public},
    synthetic,
};

use super::{
    DropReason,
    flow_log::{FlowLog, OtherEnd},
    flows::{Admission, Direction, Flows, InFlight, Stop},
    inner::{self, Body, Inner, Tuple},
    peer_map::{self, PeerMap},
    refusal,
};
use crate::{domains::DomainRouter, flow_reports::FlowReports};

/// This limit is for all threads together. A flow takes about 150 bytes.
const MAX_FLOWS: usize = 131_072;
const MAX_FLOWS_PER_PEER: usize = 65_536;
/// Each peer may have this many flows, however many the others have.
const ASSURED_FLOWS_PER_PEER: usize = 64;

/// The addresses, each with a protocol and port, that a node's pods may reach.
pub type Published = HashSet<(IpAddr, (u8, u16))>;

/// The reason why a packet was dropped, and the reply for its sender, if any.
#[derive(Debug, PartialEq)]
pub struct Refused(pub DropReason, pub Option<Vec<u8>>);

/// This agent's name, routes and published ports, which apply to the packets of every peer.
#[derive(Clone, Default)]
pub struct LocalPolicy {
    /// The name is used only in the log.
    pub name: String,
    /// This member is a router for these ranges.
    pub routes: Vec<IpNet>,
    /// This is set if this member routes names.
    pub domain_router: Option<Arc<DomainRouter>>,
    /// The host reaches these ranges without a gateway. A default route in `routes` does not cover them.
    pub on_link: Vec<IpNet>,
    /// Hosts in the routed subnets may open flows to members if this is set, as it is without masquerading.
    pub subnets_may_call: bool,
    /// Only a node has this set. A node accepts no inbound connection.
    pub published: Option<Published>,
    /// This counts the flows of all threads together.
    pub all_flows: Arc<AtomicUsize>,
    /// This replaces `MAX_FLOWS`, where one process runs many members.
    pub max_flows: Option<usize>,
    pub flow_reports: Arc<FlowReports>,
}

pub struct Firewall {
    pub local_policy: LocalPolicy,
    /// An entry outlasts the peer's session for as long as it has flows.
    peer_states: PeerMap<PeerState>,
    /// This is the amount that this thread has added to `all_flows`.
    flows: usize,
    log: Throttle,
    flow_log: FlowLog,
    /// Whether flows have been logged since flow logs were last found off.
    has_logged: bool,
    continued: Option<reporting::Continued>,
}

struct PeerState {
    key: PublicKey,
    name: String,
    /// This is `None` in an open network.
    access: Option<Access>,
    flows: Flows,
}

impl LocalPolicy {
    fn may_open(&self, ranges: Ranges, access: Option<&Access>, direction: Direction, tuple: Tuple) -> bool {
        let (source, destination) = (tuple.source.ip(), tuple.destination);
        let is_published = |all: &Published| {
            direction == Direction::Out && all.contains(&(destination.ip(), (tuple.protocol, destination.port())))
        };
        if let Some(router) = self.domain_router.as_ref().filter(|router| router.owns(destination.ip())) {
            return direction == Direction::In && may_open_name(router, ranges, access, tuple);
        }
        let local = if direction == Direction::In { destination.ip() } else { source };
        self.is_open_at(ranges, local, direction)
            && self.published.as_ref().is_none_or(is_published)
            && self.permits(ranges, access, direction, tuple)
    }

    /// Returns whether a flow may start in this direction at this address on our side, ignoring policies.
    fn is_open_at(&self, ranges: Ranges, local: IpAddr, direction: Direction) -> bool {
        let is_in_subnet = || self.routes.iter().any(|route| !is_default(*route) && route.contains(&local));
        ranges.contains(local)
            || match direction {
                Direction::In => {
                    is_in_subnet() || self.exits_to(local) || self.domain_router.iter().any(|it| it.owns(local))
                }
                Direction::Out => is_in_subnet() && self.subnets_may_call,
            }
    }

    fn exits_to(&self, address: IpAddr) -> bool {
        self.routes.iter().any(|route| is_default(*route) && route.contains(&address))
            && (EXIT_RESOLVERS.contains(&address)
                || is_public(address) && !self.on_link.iter().any(|link| link.contains(&address)))
    }

    fn permits(&self, ranges: Ranges, access: Option<&Access>, direction: Direction, tuple: Tuple) -> bool {
        let Some(access) = access else { return true };
        let (rules, Tuple { source, destination, protocol }) =
            (if direction == Direction::In { &access.inbound } else { &access.outbound }, tuple);
        let routed = Some(destination.ip()).filter(|address| !ranges.contains(*address));
        let is_query =
            EXIT_RESOLVERS.contains(&destination.ip()) && destination.port() == 53 && [TCP, UDP].contains(&protocol);
        let allows = |rule: &Rule| match rule.to {
            // Only the router knows which name an address stands for.
            _ if rule.domain.is_some() => {
                direction == Direction::Out
                    && (is_query_for_names(tuple) || rule.allows(routed, protocol, destination.port()))
            }
            // A peer that may use an exit node for anything also needs the exit node's DNS.
            Some(range) if is_query => !is_private(range),
            Some(range) if is_default(range) && direction == Direction::In && !self.exits_to(destination.ip()) => false,
            _ => rule.allows(routed, protocol, destination.port()),
        };
        // Policies apply to members, so they allow nothing from a host behind a router.
        ranges.contains(source.ip()) && rules.iter().any(allows)
    }
}

/// Decides on a connection to one of this member's synthetic addresses. Only a rule for its name allows it.
fn may_open_name(router: &DomainRouter, ranges: Ranges, access: Option<&Access>, tuple: Tuple) -> bool {
    if is_query_for_names(tuple) {
        let patterns = access.map(|access| access.inbound.iter().filter_map(|rule| rule.domain).collect());
        router.set_client(tuple.source.ip(), patterns);
    }
    let (Tuple { source, destination, protocol }, mut table) = (tuple, router.table());
    let digests = table.use_address(destination.ip());
    let allows = |rule: &Rule| {
        let is_for_it =
            |digest| digests.contains(&digest) && rule.allows(Some(destination.ip()), protocol, destination.port());
        rule.domain.is_some_and(|digest| is_query_for_names(tuple) || is_for_it(digest))
    };
    ranges.contains(source.ip()) && access.is_none_or(|access| access.inbound.iter().any(allows))
}

fn is_query_for_names(Tuple { destination, protocol, .. }: Tuple) -> bool {
    synthetic::is_resolver(destination.ip()) && destination.port() == 53 && [TCP, UDP].contains(&protocol)
}

impl Firewall {
    pub fn new(local_policy: LocalPolicy) -> Self {
        let flow_log = FlowLog::new(local_policy.flow_reports.clone(), local_policy.domain_router.clone());
        Self {
            local_policy,
            peer_states: peer_map::new(),
            flows: 0,
            log: Throttle::default(),
            flow_log,
            has_logged: false,
            continued: None,
        }
    }

    /// Sets a peer's key and access. `to_host` gets a reset for each connection that this ends.
    pub fn admit_peer(
        &mut self,
        ranges: Ranges,
        index: Index,
        key: PublicKey,
        name: String,
        access: Option<Access>,
        mut to_host: impl FnMut(&[u8]),
    ) {
        if self.peer_states.get(&index).is_some_and(|earlier| earlier.key != key) {
            self.deny_peer(index, &mut to_host);
            self.end_flows_of(index);
        }
        let earlier = self.peer_states.remove(&index).filter(|earlier| earlier.key == key);
        let is_same = earlier.as_ref().is_some_and(|earlier| earlier.access == access);
        let mut flows = earlier.map(|earlier| earlier.flows).unwrap_or_default();
        if !is_same {
            flows.review(
                |direction, tuple| self.local_policy.may_open(ranges, access.as_ref(), direction, tuple),
                to_host,
            );
        }
        self.peer_states.insert(index, PeerState { key, name, access, flows });
    }

    pub fn deny_peer(&mut self, index: Index, to_host: impl FnMut(&[u8])) {
        if let Some(peer_state) = self.peer_states.get_mut(&index) {
            peer_state.access = Some(Access::default());
            peer_state.flows.review(|_, _| false, to_host);
        }
    }

    pub fn deny_all(&mut self, mut to_host: impl FnMut(&[u8])) {
        for index in Vec::from_iter(self.peer_states.keys().copied()) {
            self.deny_peer(index, &mut to_host);
        }
    }

    /// Replaces the published ports. TCP connections end only if their target is `withdrawn`, since an endpoint is also
    /// missing from `open` while its relay restarts.
    pub fn publish(&mut self, ranges: Ranges, open: Published, withdrawn: &Published, mut to_host: impl FnMut(&[u8])) {
        let ended: Published = withdrawn.difference(&open).copied().collect();
        for peer_state in self.peer_states.values_mut().filter(|_| !ended.is_empty()) {
            let target = |tuple: Tuple| (tuple.destination.ip(), (tuple.protocol, tuple.destination.port()));
            peer_state.flows.end(|tuple| ended.contains(&target(tuple)), &mut to_host);
        }
        self.local_policy.published = Some(open);
        for PeerState { access, flows, .. } in self.peer_states.values_mut() {
            flows.review_datagrams(|direction, tuple| {
                self.local_policy.may_open(ranges, access.as_ref(), direction, tuple)
            });
        }
    }

    /// Replaces the host's on-link ranges, and ends the flows that this forbids.
    pub fn set_on_link(&mut self, ranges: Option<Ranges>, on_link: Vec<IpNet>, mut to_host: impl FnMut(&[u8])) {
        self.local_policy.on_link = on_link;
        for (PeerState { access, flows, .. }, ranges) in self.peer_states.values_mut().zip(ranges.into_iter().cycle()) {
            flows.review(
                |direction, tuple| self.local_policy.may_open(ranges, access.as_ref(), direction, tuple),
                &mut to_host,
            );
        }
    }

    /// Checks a packet, tracks its flow, and returns the flow's class. Nothing passes for a peer whose access is unknown.
    pub fn check(
        &mut self,
        ranges: Ranges,
        peer: Index,
        direction: Direction,
        packet: &[u8],
        now: Instant,
    ) -> Result<Class, Refused> {
        self.settle_continuation();
        let PeerState { name, access, flows, key } =
            self.peer_states.get_mut(&peer).ok_or(Refused(DropReason::Denied, None))?;
        let (other_end, is_logged) = (OtherEnd { index: peer, key: Some(*key) }, self.flow_log.reports.is_enabled());
        let (local_policy, before, inner) = (&self.local_policy, flows.len(), inner::parse(packet));
        let has_room = before < ASSURED_FLOWS_PER_PEER
            || before < MAX_FLOWS_PER_PEER
                && local_policy.all_flows.load(Relaxed) < local_policy.max_flows.unwrap_or(MAX_FLOWS);
        let may_open = |direction, tuple| local_policy.may_open(ranges, access.as_ref(), direction, tuple);
        let verdict = inner
            .ok_or(Stop::Stray)
            .and_then(|inner| flows.pass(direction, inner, may_open, Admission { has_room, is_logged }, now));
        if is_logged {
            self.has_logged = true;
            flows.sight_removed(|flow| self.flow_log.review(other_end, flow, now));
            if direction == Direction::In && (verdict.is_ok() || access.is_none()) {
                self.continued = inner.map(|inner| reporting::Continued::new(peer, inner));
            }
        }
        if flows.len() > before {
            self.flows += 1;
            local_policy.all_flows.fetch_add(1, Relaxed);
        }
        let stop = match verdict {
            Ok(class) => return Ok(class),
            Err(stop) => stop,
        };
        let local = ip::addresses(packet)
            .map(|(source, destination)| if direction == Direction::In { destination } else { source });
        // A packet that shows no ports could open or feed a connection that the log would never learn of.
        let evades_log =
            is_logged && direction == Direction::In && inner.is_none_or(|inner| inner.body == Body::LaterFragment);
        if access.is_none()
            && !evades_log
            && local_policy.published.is_none()
            && local.is_some_and(|local| local_policy.is_open_at(ranges, local, direction))
        {
            if let (Stop::Full, Direction::In, Some(inner)) = (stop, direction, inner) {
                self.flow_log.note_attempt(other_end, direction, inner, Phase::Start, now);
            }
            return Ok(Class::Small);
        }
        Err(match (stop, inner) {
            (Stop::Full, _) => Refused(DropReason::TooManyFlows, None),
            // The service proxy may learn of an endpoint before we do. No refusal is sent, so the client retries.
            (Stop::Denied, Some(inner))
                if direction == Direction::Out
                    && local_policy.published.is_some()
                    && local_policy.permits(ranges, access.as_ref(), direction, inner.tuple) =>
            {
                Refused(DropReason::NotPublished, None)
            }
            (Stop::Denied | Stop::Ended, Some(inner)) => {
                let (from, to) = if direction == Direction::In {
                    (&*name, &local_policy.name)
                } else {
                    (&local_policy.name, &*name)
                };
                log(&mut self.log, from, to, inner, now);
                self.flow_log.note_attempt(other_end, direction, inner, Phase::Attempt, now);
                Refused(DropReason::Denied, refusal::of(packet, inner))
            }
            _ => Refused(DropReason::NoFlow, None),
        })
    }

    /// Logs and refuses a packet from the host to a peer whose lookup the relay denied. Returns the reply, if any.
    pub fn refuse(&mut self, peer: Index, packet: &[u8], now: Instant) -> Option<Vec<u8>> {
        let inner = inner::parse(packet)?;
        log(&mut self.log, &self.local_policy.name, "unknown", inner, now);
        self.flow_log.note_attempt(OtherEnd { index: peer, key: None }, Direction::Out, inner, Phase::Attempt, now);
        refusal::of(packet, inner)
    }

    pub fn expire(&mut self, now: Instant, is_peer: impl Fn(Index) -> bool) {
        self.peer_states.values_mut().for_each(|peer_state| peer_state.flows.expire(now));
        self.report_flows(false, now);
        self.peer_states.retain(|index, peer_state| peer_state.flows.len() > 0 || is_peer(*index));
        let left = self.peer_states.values().map(|peer_state| peer_state.flows.len()).sum();
        self.local_policy.all_flows.fetch_sub(std::mem::replace(&mut self.flows, left) - left, Relaxed);
    }

    pub fn occupancy(&self) -> [Occupancy; 2] {
        let assured = self.peer_states.len() * ASSURED_FLOWS_PER_PEER;
        [
            Occupancy::of("flows", self.flows, MAX_FLOWS + assured),
            Occupancy::of("peers' rules", self.peer_states.len(), MAX_PEERS + self.flows),
        ]
    }

    /// Returns the peers that have an open TCP connection, which a revocation would have to reset.
    pub fn connected_peers(&self) -> impl Iterator<Item = Index> {
        self.peer_states.iter().filter(|(_, peer_state)| peer_state.flows.has_connection()).map(|(index, _)| *index)
    }

    /// Returns whether there is a flow with this peer. The tuple is as this host sends it.
    pub fn tracks(&self, peer: Index, tuple: Tuple) -> bool {
        self.peer_states.get(&peer).is_some_and(|peer_state| peer_state.flows.contains(tuple))
    }

    pub fn in_flight(&self, peer: Index, now: Instant) -> InFlight {
        self.peer_states.get(&peer).map(|peer_state| peer_state.flows.in_flight(now)).unwrap_or_default()
    }

    pub fn name_of(&self, peer: Index) -> &str {
        self.peer_states.get(&peer).map_or("", |peer_state| &peer_state.name)
    }
}

fn log(throttle: &mut Throttle, from: &str, to: &str, Inner { tuple, .. }: Inner, now: Instant) {
    if let Some(unlogged) = throttle.admit(now) {
        let protocol =
            protocol_name(tuple.protocol).map_or_else(|| format!("protocol {}", tuple.protocol), str::to_owned);
        let Tuple { source, destination, .. } = tuple;
        tracing::warn!(from, to, unlogged, "denied: {protocol} from {source} to {destination}");
    }
}
