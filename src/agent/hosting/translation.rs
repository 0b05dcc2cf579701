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
use vpc_types::address::Ranges;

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
/// A segment of an unknown connection is offered as coming from at most this many VIPs.
const MAX_GUESSES: usize = 4;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Send,
    /// The packet is for the member's own machine, which is the endpoint.
    Return,
    Refuse(DropReason, Option<Vec<u8>>),
}

pub struct Translations {
    /// Packets to and from other addresses are left alone.
    pub ranges: Option<Ranges>,
    /// The flows, by their tuple as the machine sends them. Those that need no translation are here too, so that they keep
    /// their ports.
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
        Self { ranges: None, flows, replies, fragmented, next_sweep: now }
    }

    /// Translates a packet from the machine.
    pub fn outbound(&mut self, packet: &mut [u8], resolver: &Resolver, now: Instant) -> Verdict {
        let inner = inner::parse(packet).filter(|inner| self.is_in_network(inner.tuple.destination));
        let Some(inner @ Inner { tuple, body, .. }) = inner else { return Verdict::Send };
        let translated = match self.known(inner, now) {
            Some(translated) if !self.is_outdated(inner, resolver, now) => Ok(Some(translated)),
            _ if matches!(body, Body::LaterFragment | Body::Error) => Ok(None),
            // This may be the machine's answer to a wrong guess of `inbound`, and would end the right connection.
            _ if matches!(body, Body::Tcp(segment) if segment.flags & RST != 0) => Err(DropReason::NoFlow),
            _ => self.open(tuple, resolver, now),
        };
        match translated {
            Ok(None) => Verdict::Send,
            Ok(Some(translated)) => {
                self.apply(packet, inner, translated);
                let is_returned = translated != tuple && translated.destination.ip() == tuple.source.ip();
                if is_returned { Verdict::Return } else { Verdict::Send }
            }
            Err(reason) => Verdict::Refuse(reason, refusal::of(packet, inner)),
        }
    }

    /// Translates a packet for the machine. A connection that another process has carried so far may lead to a VIP, so
    /// this returns a copy for each VIP that it could be. The machine's answer to the right one restores the flow.
    pub fn inbound(&mut self, packet: &mut [u8], resolver: &Resolver, now: Instant) -> Vec<Vec<u8>> {
        let Some(inner) = inner::parse(packet).filter(|inner| self.is_in_network(inner.tuple.source)) else {
            return Vec::new();
        };
        let translated =
            if inner.body == Body::LaterFragment { self.of_fragment(inner) } else { self.of_reply(inner, now) };
        translated.inspect(|translated| self.apply(packet, inner, *translated));
        let (None, Body::Tcp(segment)) = (translated, inner.body) else { return Vec::new() };
        let from = |source| {
            let mut copy = packet.to_vec();
            rewrite::set_tuple(&mut copy, Tuple { source, ..inner.tuple });
            copy
        };
        let zone = resolver.zone();
        let vips =
            zone.services.iter().filter(|_| !segment.opens()).flat_map(|all| all.vips_before(inner.tuple.source));
        let guesses = Vec::from_iter(vips.take(MAX_GUESSES).map(from));
        let own = inner.tuple.reversed();
        // A packet that was returned to the machine has its flow already, by the tuple of its answer.
        let is_known = self.flows.contains_key(&own) || self.replies.contains_key(&own);
        if guesses.is_empty() && self.flows.len() < MAX_FLOWS && !is_known {
            self.add(own, own, now);
        }
        guesses
    }

    fn is_in_network(&self, remote: SocketAddr) -> bool {
        self.ranges.is_some_and(|ranges| ranges.contains(remote.ip()))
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
            *self = Self { ranges: self.ranges, ..Self::new(self.next_sweep) };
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

    /// Returns the translation of a new flow, unless its protocol has no ports.
    fn open(&mut self, tuple: Tuple, resolver: &Resolver, now: Instant) -> Result<Option<Tuple>, DropReason> {
        let Tuple { source, destination, protocol } = tuple;
        let known = [(TCP, Protocol::Tcp), (UDP, Protocol::Udp), (SCTP, Protocol::Sctp)];
        let (zone, known) = (&mut *resolver.zone(), known.into_iter().find(|(number, _)| *number == protocol));
        let endpoint = match (zone.services.as_mut().filter(|services| services.is_vip(destination.ip())), known) {
            (Some(services), known) => known
                .and_then(|(_, protocol)| services.pick_for(source, destination, protocol, &zone.here))
                .ok_or(DropReason::NoRoute)?,
            (None, Some(_)) => destination,
            (None, None) => return Ok(None),
        };
        let is_own = endpoint != destination && endpoint.ip() == source.ip();
        // A flow needs another port if an earlier one looks the same to the endpoint.
        let with_port = |step: u16| {
            let port = source.port().wrapping_add(step).max(1);
            Tuple {
                source: SocketAddr::new(if is_own { destination.ip() } else { source.ip() }, port),
                destination: endpoint,
                protocol,
            }
        };
        let is_free = |translated: &Tuple| !self.replies.contains_key(&translated.reversed());
        let translated = (0..MAX_PORTS_TRIED).map(with_port).find(is_free).filter(|_| self.flows.len() < MAX_FLOWS);
        let translated = translated.ok_or(DropReason::TooManyFlows)?;
        self.add(tuple, translated, now);
        Ok(Some(translated))
    }

    fn add(&mut self, tuple: Tuple, translated: Tuple, now: Instant) {
        let is_own = translated.source.ip() != tuple.source.ip();
        self.flows.insert(tuple, Flow { translated, is_own, is_ending: false, last_seen: now, last_checked: now });
        self.replies.insert(translated.reversed(), tuple);
    }

    fn apply(&mut self, packet: &mut [u8], inner: Inner, translated: Tuple) {
        if translated == inner.tuple {
            return;
        }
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

#[cfg(test)]
mod tests {
    use smoltcp::{phy::ChecksumCapabilities, wire::*};
    use vpc_runtime::metrics::Metrics;
    use vpc_service_proxy::{Endpoint, Port, Service};
    use vpc_types::address::testing::ranges;

    use super::*;
    use crate::services::tests::{address, with};

    const OWN: u8 = 5;
    const VIP: u8 = 9;
    type End = (u8, u16);

    fn resolver(endpoints: &[u8]) -> Resolver {
        let ports =
            vec![Port { name: "http".into(), protocol: vpc_service_proxy::Protocol::Tcp, port: 80, node_port: None }];
        let service = Service { cluster_ips: vec![address(VIP)], ports, ..Service::default() };
        let resolver = Resolver::new(None, &Metrics::default()).0;
        resolver.zone().services =
            Some(with(service, endpoints.iter().map(|it| Endpoint::ready(address(*it))).collect()));
        resolver
    }

    fn packet((from, to): (u8, u8), next_header: IpProtocol, payload: &[u8]) -> Vec<u8> {
        let [src_addr, dst_addr] = [from, to].map(|last| Ipv4Address::new(198, 19, 0, last));
        let mut bytes = [&[0; 20], payload].concat();
        let header = Ipv4Repr { src_addr, dst_addr, next_header, payload_len: payload.len(), hop_limit: 64 };
        header.emit(&mut Ipv4Packet::new_unchecked(&mut bytes), &ChecksumCapabilities::default());
        bytes
    }

    /// Builds a segment with smoltcp's checksums, so that a comparison checks those too.
    fn segment(from: End, to: End, is_syn: bool) -> Vec<u8> {
        let mut tcp = TcpPacket::new_unchecked([0; 20]);
        tcp.set_src_port(from.1);
        tcp.set_dst_port(to.1);
        tcp.set_header_len(20);
        tcp.set_syn(is_syn);
        tcp.set_ack(!is_syn);
        tcp.fill_checksum(&address(from.0).into(), &address(to.0).into());
        packet((from.0, to.0), IpProtocol::Tcp, &tcp.into_inner())
    }

    fn unreachable(ends: (u8, u8), about: &[u8]) -> Vec<u8> {
        let mut icmp = Icmpv4Packet::new_unchecked([&[3, 3, 0, 0, 0, 0, 0, 0], about].concat());
        icmp.fill_checksum();
        packet(ends, IpProtocol::Icmp, &icmp.into_inner())
    }

    fn send(translations: &mut Translations, resolver: &Resolver, mut packet: Vec<u8>) -> (Verdict, Vec<u8>) {
        (translations.outbound(&mut packet, resolver, Instant::now()), packet)
    }

    fn receive(translations: &mut Translations, mut packet: Vec<u8>) -> Vec<u8> {
        translations.inbound(&mut packet, &resolver(&[2]), Instant::now());
        packet
    }

    fn table() -> Translations {
        Translations { ranges: Some(ranges("198.19.0.0/16")), ..Translations::new(Instant::now()) }
    }

    #[test]
    fn a_server_that_speaks_first_after_a_move_is_heard_and_a_wrong_guess_resets_nothing() {
        let (table, resolver) = (&mut table(), &resolver(&[2]));
        let mut from_server = segment((2, 8080), (OWN, 7), false);
        assert_eq!(table.inbound(&mut from_server, resolver, Instant::now()), [segment((VIP, 80), (OWN, 7), false)]);
        let mut reset = segment((OWN, 7), (2, 8080), false);
        reset[33] = RST;
        assert_eq!(send(table, resolver, reset.clone()).0, Verdict::Refuse(DropReason::NoFlow, None));
        assert_eq!(send(table, resolver, segment((OWN, 7), (VIP, 80), false)).1, segment((OWN, 7), (2, 8080), false));
        assert_eq!(receive(table, from_server), segment((VIP, 80), (OWN, 7), false));

        receive(table, segment((2, 8080), (OWN, 22), true));
        reset[21] = 22;
        assert_eq!(send(table, resolver, reset).0, Verdict::Send, "a closed port must still say so");
    }

    #[test]
    fn replies_and_errors_come_from_the_vip_and_a_flow_straight_to_the_endpoint_stays_apart() {
        let (table, resolver) = (&mut table(), &resolver(&[2]));
        let (original, translated) = (segment((OWN, 7), (VIP, 80), true), segment((OWN, 7), (2, 8080), true));
        assert_eq!(send(table, resolver, original.clone()), (Verdict::Send, translated.clone()));
        assert_eq!(send(table, resolver, translated.clone()).1, segment((OWN, 8), (2, 8080), true));
        assert_eq!(receive(table, segment((2, 8080), (OWN, 7), false)), segment((VIP, 80), (OWN, 7), false));
        assert_eq!(receive(table, segment((2, 8080), (OWN, 8), false)), segment((2, 8080), (OWN, 7), false));
        assert_eq!(receive(table, unreachable((2, OWN), &translated)), unreachable((VIP, OWN), &original));
        let closed = send(table, resolver, segment((OWN, 7), (VIP, 81), true)).0;
        assert!(matches!(closed, Verdict::Refuse(DropReason::NoRoute, Some(_))));
    }

    #[test]
    fn another_process_continues_each_connection_at_the_same_endpoint() {
        let sent = |endpoints: &[u8], is_syn| {
            let (table, resolver) = (&mut table(), &resolver(endpoints));
            Vec::from_iter((1..50).map(|port| send(table, resolver, segment((OWN, port), (VIP, 80), is_syn)).1[19]))
        };
        let first = sent(&[2, 3, 4], true);
        assert!([2, 3, 4].iter().all(|endpoint| first.contains(endpoint)));
        assert_eq!(sent(&[4, 2, 3], false), first);
    }

    #[test]
    fn a_machine_that_is_its_own_endpoint_is_called_from_the_vip() {
        let (table, resolver) = (&mut table(), &resolver(&[OWN]));
        let returned = |from, to, is_syn| (Verdict::Return, segment(from, to, is_syn));
        assert_eq!(send(table, resolver, segment((OWN, 7), (VIP, 80), true)), returned((VIP, 7), (OWN, 8080), true));
        assert_eq!(receive(table, segment((VIP, 7), (OWN, 8080), true)), segment((VIP, 7), (OWN, 8080), true));
        assert_eq!(send(table, resolver, segment((OWN, 8080), (VIP, 7), false)), returned((VIP, 80), (OWN, 7), false));
    }

    #[test]
    fn flows_are_bounded_and_go_once_the_firewall_has_forgotten_them() {
        let (table, resolver) = (&mut table(), &resolver(&[2]));
        let mut open = |port| send(table, resolver, segment((OWN, port), (VIP, 80), true)).0;
        assert!((1..=MAX_FLOWS as u16).all(|port| open(port) == Verdict::Send));
        assert!(matches!(open(60_000), Verdict::Refuse(DropReason::TooManyFlows, _)));
        table.expire(Instant::now() + SWEEP_INTERVAL, |tuple| tuple.source.port() == 1);
        assert_eq!((table.flows.len(), table.replies.len()), (1, 1));
    }

    #[test]
    fn no_damaged_packet_is_fatal() {
        let (table, resolver) = (&mut table(), &resolver(&[2]));
        let (opening, mut random) = (segment((OWN, 7), (VIP, 80), true), fastrand::Rng::with_seed(1));
        let reply = segment((2, 8080), (OWN, 7), false);
        let errors = [
            unreachable((2, OWN), &segment((OWN, 7), (2, 8080), true)),
            unreachable((OWN, VIP), &segment((VIP, 80), (OWN, 7), false)),
        ];
        for mut packet in [opening, reply].into_iter().chain(errors).cycle().take(50_000) {
            let (at, length) = (random.usize(..packet.len()), random.usize(20..2 * packet.len()).min(packet.len()));
            packet.truncate(length);
            packet[3] = length as u8;
            packet.get_mut(at).into_iter().for_each(|byte| *byte = random.u8(..));
            table.inbound(&mut packet.clone(), resolver, Instant::now());
            assert_eq!(send(table, resolver, packet).1.len(), length);
        }
    }
}
