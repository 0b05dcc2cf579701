//! Translates a hosted member's connections to virtual IPs, as nftables does for an agent. It does no I/O.
//!
//! An endpoint is picked by a hash of the source, and ports are kept where they can be. So another process that takes the
//! member over arrives at the same translations, and the connections go on.

use std::{
    collections::{HashMap, VecDeque},
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use vpc_protocol::{
    access::{SCTP, TCP, UDP},
    ip::{FIN, RST},
};
use vpc_service_proxy::Protocol;

use super::rewrite;
use crate::{
    dns::Resolver,
    packets::{
        DropReason,
        inner::{self, Body, Inner, Tuple},
        refusal,
    },
};

/// The most flows of one member, both here and in its firewall.
pub const MAX_FLOWS: usize = 8192;
const MAX_FRAGMENTED: usize = 16;
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// The firewall does not see a member's flows with itself, so those end by these limits alone.
const OWN_CONNECTION_IDLE: Duration = Duration::from_secs(3 * 3600);
const OWN_FLOW_IDLE: Duration = Duration::from_secs(180);
/// A flow of datagrams checks this often that its endpoint still serves.
const RECHECK_INTERVAL: Duration = Duration::from_millis(250);
const MAX_PORTS_TRIED: u16 = 64;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Send,
    /// The packet is for the member's own machine, which is the endpoint.
    Return,
    Refuse(DropReason, Option<Vec<u8>>),
}

pub struct Translations {
    /// The flows, by their tuple as the machine opens them.
    flows: HashMap<Tuple, Flow>,
    /// The key in `flows` for the tuple of each flow's replies.
    replies: HashMap<Tuple, Tuple>,
    /// The addresses and ID of recent first fragments, each with what it has become. The newest is first.
    fragmented: VecDeque<((IpAddr, IpAddr, u32), Tuple)>,
    next_sweep: Instant,
}

struct Flow {
    translated: Tuple,
    /// The endpoint is the machine itself. It would drop a packet from its own address, so the VIP is the source.
    is_own: bool,
    is_ending: bool,
    last_seen: Instant,
    last_checked: Instant,
}

impl Translations {
    pub fn new(now: Instant) -> Self {
        let (flows, replies, fragmented) = Default::default();
        Self { flows, replies, fragmented, next_sweep: now }
    }

    /// Translates a packet from the machine. `tracks` says whether the firewall has a flow with that tuple.
    pub fn outbound(
        &mut self,
        packet: &mut [u8],
        resolver: &Resolver,
        tracks: impl Fn(Tuple) -> bool,
        now: Instant,
    ) -> Verdict {
        let Some(inner @ Inner { tuple, body, .. }) = inner::parse(packet) else { return Verdict::Send };
        let translated = match self.known(inner, now) {
            Some(translated) if !self.is_outdated(inner, resolver, now) => Ok(Some(translated)),
            _ if matches!(body, Body::LaterFragment | Body::Error) => Ok(None),
            _ => self.open(tuple, resolver, tracks, now),
        };
        match translated {
            Ok(None) => Verdict::Send,
            Ok(Some(translated)) => {
                self.apply(packet, inner, translated);
                if translated.destination.ip() == tuple.source.ip() { Verdict::Return } else { Verdict::Send }
            }
            Err(reason) => Verdict::Refuse(reason, refusal::of(packet, inner)),
        }
    }

    /// Translates a packet for the machine.
    pub fn inbound(&mut self, packet: &mut [u8], now: Instant) {
        let Some(inner) = (!self.flows.is_empty()).then(|| inner::parse(packet)).flatten() else { return };
        let translated =
            if inner.body == Body::LaterFragment { self.of_fragment(inner) } else { self.of_reply(inner, now) };
        translated.inspect(|translated| self.apply(packet, inner, *translated));
    }

    /// Forgets the flows that the firewall has forgotten.
    pub fn expire(&mut self, now: Instant, tracks: impl Fn(Tuple) -> bool) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + SWEEP_INTERVAL;
        self.flows.retain(|tuple, flow| {
            let limit = match flow {
                Flow { is_own: false, .. } => SWEEP_INTERVAL,
                Flow { is_ending: false, .. } if tuple.protocol == TCP => OWN_CONNECTION_IDLE,
                _ => OWN_FLOW_IDLE,
            };
            now - flow.last_seen < limit || tracks(flow.translated)
        });
        self.replies.retain(|_, key| self.flows.contains_key(key));
        if self.flows.is_empty() {
            *self = Self::new(self.next_sweep);
        }
    }

    fn known(&mut self, inner: Inner, now: Instant) -> Option<Tuple> {
        if inner.body == Body::LaterFragment {
            return self.of_fragment(inner);
        }
        match self.flows.get_mut(&inner.tuple) {
            Some(flow) => Some(flow.note(inner.body, now).translated),
            None => self.of_reply(inner, now),
        }
    }

    fn of_reply(&mut self, inner: Inner, now: Instant) -> Option<Tuple> {
        let key = self.replies.get(&inner.tuple)?;
        self.flows.get_mut(key)?.note(inner.body, now);
        Some(key.reversed())
    }

    fn of_fragment(&self, inner: Inner) -> Option<Tuple> {
        let id = fragment_id(inner)?;
        self.fragmented.iter().find(|(first, _)| *first == id).map(|(_, translated)| *translated)
    }

    /// Removes the packet's flow if it should start over, because its endpoint no longer serves and it has no connection.
    fn is_outdated(&mut self, Inner { tuple, body, .. }: Inner, resolver: &Resolver, now: Instant) -> bool {
        let may_move =
            matches!(body, Body::Tcp(segment) if segment.opens()) || body == Body::Datagram && tuple.protocol == UDP;
        let Some(flow) = may_move.then(|| self.flows.get_mut(&tuple)).flatten() else { return false };
        if tuple.protocol == UDP && now - flow.last_checked < RECHECK_INTERVAL {
            return false;
        }
        (flow.last_checked, flow.is_ending) = (now, false);
        let (zone, translated) = (resolver.zone(), flow.translated);
        let is_gone =
            zone.services.as_ref().is_some_and(|all| !all.serves(tuple.destination.ip(), translated.destination));
        let is_outdated = is_gone && tuple.destination != translated.destination;
        if is_outdated {
            self.flows.remove(&tuple);
            self.replies.remove(&translated.reversed());
        }
        is_outdated
    }

    /// Returns the translation of a new flow, if it needs one.
    fn open(
        &mut self,
        tuple: Tuple,
        resolver: &Resolver,
        tracks: impl Fn(Tuple) -> bool,
        now: Instant,
    ) -> Result<Option<Tuple>, DropReason> {
        let Tuple { source, destination, protocol } = tuple;
        let zone = &mut *resolver.zone();
        let endpoint = match zone.services.as_mut().filter(|services| services.is_vip(destination.ip())) {
            Some(services) => {
                let known = [(TCP, Protocol::Tcp), (UDP, Protocol::Udp), (SCTP, Protocol::Sctp)];
                let (_, protocol) =
                    known.into_iter().find(|(number, _)| *number == protocol).ok_or(DropReason::NoRoute)?;
                services.pick_for(source, destination, protocol, &zone.here).ok_or(DropReason::NoRoute)?
            }
            // A flow straight to an endpoint needs another port if a translated flow looks the same.
            None if !self.replies.is_empty() && self.replies.contains_key(&tuple.reversed()) => destination,
            None => return Ok(None),
        };
        let is_own = endpoint.ip() == source.ip();
        let with_port = |step: u16| {
            let port = source.port().wrapping_add(step).max(1);
            Tuple {
                source: SocketAddr::new(if is_own { destination.ip() } else { source.ip() }, port),
                destination: endpoint,
                protocol,
            }
        };
        let is_free = |translated: &Tuple| !self.replies.contains_key(&translated.reversed()) && !tracks(*translated);
        let translated = (0..MAX_PORTS_TRIED).map(with_port).find(is_free).filter(|_| self.flows.len() < MAX_FLOWS);
        let translated = translated.ok_or(DropReason::TooManyFlows)?;
        self.flows.insert(tuple, Flow { translated, is_own, is_ending: false, last_seen: now, last_checked: now });
        self.replies.insert(translated.reversed(), tuple);
        Ok(Some(translated))
    }

    fn apply(&mut self, packet: &mut [u8], inner: Inner, translated: Tuple) {
        if let Some(id) = fragment_id(inner).filter(|_| inner.body != Body::LaterFragment) {
            self.fragmented.truncate(MAX_FRAGMENTED - 1);
            self.fragmented.push_front((id, translated));
        }
        match inner.body {
            Body::Error => rewrite::set_tuple_of_error(packet, translated),
            _ => rewrite::set_tuple(packet, translated),
        };
    }
}

impl Flow {
    fn note(&mut self, body: Body, now: Instant) -> &Self {
        self.last_seen = now;
        self.is_ending |= matches!(body, Body::Tcp(segment) if segment.flags & (RST | FIN) != 0);
        self
    }
}

fn fragment_id(Inner { tuple, fragment, .. }: Inner) -> Option<(IpAddr, IpAddr, u32)> {
    Some((tuple.source.ip(), tuple.destination.ip(), fragment?.id))
}
