//! Turns inner packets into encrypted datagrams and back. It does no I/O, and allocates nothing for a known peer.

pub mod status;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use boringtun::noise::{Packet, Tunn};
use ipnet::IpNet;
use vpc_auth::proof::PrivateKey;
use vpc_platform::packets::{Class, coalesce::Received, superpacket::Layout};
use vpc_protocol::{
    access::Access,
    control::MAX_PEERS,
    datagram::{BULK, Header, MTU, Type, WHOLE},
    ip,
    peers::{self, Message},
};
use vpc_types::{
    address::{Index, Ranges},
    key::PublicKey,
    occupancy::Occupancy,
    synthetic::Block,
};

use super::{
    DropReason,
    dispatch::{Addressee, Dispatch, Handover},
    firewall::{Firewall, LocalPolicy, Published, Refused},
    flows::Direction,
    inner::{self, Body, Inner, Tuple},
    lookups::{Lookup, Lookups},
    output::{Output, Request},
    peer::Peer,
    peer_map::{self, PeerMap},
    reassembly::DatagramBuffer,
    refusal,
    route::Outgoing,
    routers::Offer,
};

const IDLE_LIMIT: Duration = Duration::from_secs(300);
/// A peer that has left with connections open is looked up this often, in case it has been revoked since.
const ABSENT_LOOKUP_INTERVAL: Duration = Duration::from_secs(10);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(2);

pub struct Engine {
    key: PrivateKey,
    address: Option<(Ranges, Index)>,
    peers: PeerMap<Box<Peer>>,
    /// These peers have datagrams that wait in their `Overtaking`.
    with_waiting: BTreeSet<Index>,
    lookups: Lookups,
    dispatch: Dispatch,
    firewall: Firewall,
    next_expiry: Instant,
    next_absent_lookup: Instant,
    /// Peers might reach this agent at these addresses. `None` turns direct paths off.
    candidates: Option<Vec<SocketAddr>>,
    /// This is set while no relay is in use. Lookups are then impossible, so only known peers can be reached.
    pub is_cut_off: bool,
    /// This pauses traffic until a node knows its published ports. It takes over connections from the previous process,
    /// and would otherwise reset them.
    pub awaits_services: bool,
}

/// A peer's key, name and access rules, as the relay reports them.
pub struct Introduction {
    pub key: PublicKey,
    pub name: String,
    /// This is `None` in an open network.
    pub access: Option<Access>,
}

/// What has become of a packet from the host.
#[derive(Debug, PartialEq)]
pub enum Sealed {
    /// It has been sent, or waits to be, as this many packets.
    Sent(usize),
    ForAnother(Handover),
}

impl Engine {
    pub fn new(key: PrivateKey, local_policy: LocalPolicy, dispatch: Dispatch, now: Instant) -> Self {
        Self {
            key,
            awaits_services: local_policy.published.is_some(),
            address: None,
            peers: peer_map::new(),
            with_waiting: BTreeSet::new(),
            lookups: Lookups::default(),
            dispatch,
            firewall: Firewall::new(local_policy),
            next_expiry: now,
            next_absent_lookup: now,
            candidates: None,
            is_cut_off: false,
        }
    }

    /// Returns the number of peers, and how many of them are reached directly.
    pub fn peer_count(&self) -> (usize, usize) {
        (self.peers.len(), self.peers.values().filter(|peer| peer.route.send_path().direct.is_some()).count())
    }

    pub fn occupancy(&self) -> impl Iterator<Item = Occupancy> {
        let peers = Occupancy::of("peers", self.peers.len(), MAX_PEERS);
        [peers].into_iter().chain(self.lookups.occupancy()).chain(self.firewall.occupancy())
    }

    pub fn tracks(&self, tuple: Tuple) -> bool {
        let peer = self.address.and_then(|(ranges, _)| ranges.owner_of(tuple.destination.ip()));
        peer.is_some_and(|peer| self.firewall.tracks(peer, tuple))
    }

    pub fn is_alone(&self) -> bool {
        self.peers.is_empty() && self.lookups.is_empty()
    }

    pub fn set_candidates(&mut self, candidates: Vec<SocketAddr>, now: Instant) {
        self.candidates = Some(candidates);
        self.reconsider_routes(now);
    }

    pub fn reconsider_routes(&mut self, now: Instant) {
        self.peers.values_mut().for_each(|peer| peer.route.reconsider(now));
    }

    /// Discovers and monitors the paths to the peers.
    pub fn probe(&mut self, now: Instant, output: &mut Output) {
        let Some((ranges, _)) = self.address else { return };
        let mut messages = Outgoing::new();
        for peer in self.peers.values_mut() {
            peer.check_silence(ranges, now, output);
            peer.route.end_failed_trial(now);
            peer.release(now, output);
            // Without a session the peer may have forgotten us, and it learns of us again only through a relay.
            if !peer.has_session() {
                peer.route.leave_direct(now);
                continue;
            }
            peer.route.tick(now, now - peer.last_used, self.candidates.as_deref(), &mut messages);
            peer.tell(&mut messages, ranges, output);
        }
        let (own, others) = self.dispatch.probe(now);
        own.into_iter().for_each(|router| self.ping(router, now, output));
        output.pings.extend(others);
    }

    /// Pings a peer on the path in use. For an unknown peer, the first calls only start the lookup and the handshake.
    pub fn ping(&mut self, index: Index, now: Instant, output: &mut Output) {
        match (self.address, self.peers.get_mut(&index)) {
            (Some((ranges, _)), Some(peer)) => peer.ping(ranges, now, output),
            _ => drop(self.lookups.start(index, now, output)),
        }
    }

    /// Pings a peer and reports its next answer, even if it was already reported as answering.
    pub fn recheck(&mut self, index: Index, now: Instant, output: &mut Output) {
        self.peers.entry(index).and_modify(|peer| peer.silence.doubt());
        self.ping(index, now, output);
    }

    pub fn set_routers(&mut self, offers: &[Offer]) {
        self.dispatch.set_routers(offers, self.address.map_or(Index::NONE, |(_, own)| own));
    }

    pub fn publish(&mut self, open: Published, withdrawn: &Published, output: &mut Output) {
        if let Some((ranges, _)) = self.address {
            self.awaits_services = false;
            self.firewall.publish(ranges, open, withdrawn, |reset| output.packets.push(reset));
        }
    }

    pub fn set_on_link(&mut self, on_link: Vec<IpNet>, output: &mut Output) {
        self.firewall.set_on_link(self.address.map(|(ranges, _)| ranges), on_link, |reset| output.packets.push(reset));
    }

    pub fn set_address(&mut self, ranges: Ranges, index: Index) {
        self.address = Some((ranges, index));
    }

    /// Checks and encrypts a packet from the host, and overwrites it if it is a superpacket. `asked` is from the
    /// `Handover` that brought the packet here, or 0.
    pub fn seal(
        &mut self,
        packet: &mut [u8],
        asked: usize,
        now: Instant,
        output: &mut Output,
    ) -> Result<Sealed, DropReason> {
        let (ranges, own) = self.address.ok_or(DropReason::NoRelay)?;
        let (_, destination) = ip::addresses(packet).ok_or(DropReason::Malformed)?;
        // The kernel sends multicast on every new link, which is not worth counting as a drop.
        if destination.is_multicast() {
            return Ok(Sealed::Sent(0));
        }
        let continues = |inner: &Inner| matches!(inner.body, Body::Tcp(segment) if !segment.opens());
        let carries = || {
            let (firewall, tuple) = (&self.firewall, inner::parse(packet).filter(continues)?.tuple);
            Some(move |router| firewall.tracks(router, tuple))
        };
        match self.dispatch.addressee(ranges, destination, asked, carries, now) {
            Some(Addressee::Other(handover)) => Ok(Sealed::ForAnother(handover)),
            Some(Addressee::Own(index)) if index != own => self.seal_for(index, packet, now, output).map(Sealed::Sent),
            _ => {
                let refused = inner::parse(packet).filter(|_| ranges.is_routable(destination));
                refused.and_then(|inner| refusal::of(packet, inner)).inspect(|answer| output.packets.push(answer));
                Err(DropReason::NoRoute)
            }
        }
    }

    /// Checks a packet for one of this thread's peers, and returns as how many packets it is sent. One check covers all
    /// the segments of a superpacket.
    fn seal_for(
        &mut self,
        index: Index,
        packet: &mut [u8],
        now: Instant,
        output: &mut Output,
    ) -> Result<usize, DropReason> {
        let (ranges, own) = self.address.ok_or(DropReason::NoRelay)?;
        let ((source, _), layout) =
            (ip::addresses(packet).ok_or(DropReason::Malformed)?, Layout::of_superpacket(packet));
        if packet.len() > MTU && layout.is_none() {
            return Err(DropReason::TooLarge);
        }
        if !is_ours(ranges, own, &self.firewall.local_policy, source) {
            return Err(DropReason::ForgedSource);
        }
        if ends_with_own_ping(packet, own) {
            return Err(DropReason::OwnDatagram);
        }
        match (self.peers.get_mut(&index), layout) {
            (Some(peer), _) => match self.firewall.check(ranges, index, Direction::Out, packet, now) {
                Ok(class) => Ok(peer.send(packet, class, now, output)),
                Err(Refused(reason, answer)) => {
                    answer.inspect(|answer| output.packets.push(answer));
                    Err(reason)
                }
            },
            (None, _) if self.is_cut_off => Err(DropReason::NoRelay),
            (None, None) => self.lookups.hold(index, packet, now, output).map(|()| 1),
            (None, Some(layout)) => {
                let mut held = Ok(0);
                layout.segment(packet, |segment| {
                    held = held.and_then(|count| self.lookups.hold(index, segment, now, output).map(|()| count + 1));
                });
                held
            }
        }
    }

    /// Handles the body of a datagram, and returns the length of the inner packet, or 0 if there is none. `direct` is
    /// the sender's address, or `None` if a relay delivered the datagram and so vouches for its source.
    pub fn receive(
        &mut self,
        header: Header,
        direct: Option<SocketAddr>,
        body: &[u8],
        now: Instant,
        output: &mut Output,
    ) -> Result<usize, DropReason> {
        let is_whole = [WHOLE, BULK].contains(&header.fragment);
        let Some(peer) = self.peers.get_mut(&header.source).filter(|_| direct.is_none() || self.candidates.is_some())
        else {
            return match direct {
                // Anybody can send to our port, so a direct datagram starts no lookup.
                Some(_) => Err(DropReason::UnknownPeer),
                None if is_whole => self.open(header.source, None, Class::Small, body, now, output),
                None => self
                    .lookups
                    .start_as(Request::LookupCaller, header.source, now, output)
                    .and(Err(DropReason::NoSession)),
            };
        };
        if is_whole {
            let class = if header.fragment == BULK { Class::Bulk } else { Class::Small };
            if peer.overtaking.holds(direct, class, body, now) {
                self.with_waiting.insert(header.source);
                return Ok(0);
            }
            return self.open(header.source, direct, class, body, now, output);
        }
        let mut whole = [0; size_of::<DatagramBuffer>()];
        let length = peer.pieces.add(header.fragment, body, &mut whole);
        length.map_or(Ok(0), |length| self.open(header.source, direct, Class::Small, &whole[..length], now, output))
    }

    /// Opens the next datagram that has waited for its peer's bulk flows, if one is due. It returns what `receive` does.
    pub fn release(&mut self, now: Instant, output: &mut Output) -> Option<Result<usize, DropReason>> {
        self.with_waiting.retain(|index| self.peers.get(index).is_some_and(|peer| peer.overtaking.is_waiting()));
        let due = |index: &Index| Some((*index, self.peers.get_mut(index)?.overtaking.release(now)?));
        let (sender, (direct, class, datagram)) = self.with_waiting.iter().find_map(due)?;
        Some(self.open(sender, direct, class, &datagram, now, output))
    }

    pub fn has_waiting(&self) -> bool {
        !self.with_waiting.is_empty()
    }

    fn open(
        &mut self,
        sender: Index,
        direct: Option<SocketAddr>,
        class: Class,
        datagram: &[u8],
        now: Instant,
        output: &mut Output,
    ) -> Result<usize, DropReason> {
        let (ranges, own) = self.address.filter(|_| !self.awaits_services).ok_or(DropReason::NoRelay)?;
        let message = Tunn::parse_incoming_packet(datagram).map_err(|_| DropReason::Malformed)?;
        let Some(peer) = self.peers.get_mut(&sender) else {
            let lookup = self.lookups.start_as(Request::LookupCaller, sender, now, output)?;
            let Packet::HandshakeInit(_) = message else { return Err(DropReason::NoSession) };
            lookup.initiation = Some(datagram.to_vec());
            return Ok(0);
        };
        let silence = peer.silence.duration(now);
        let opened = peer.open(ranges.ipv6_of(sender).into(), datagram, output);
        // The peer has a session that we have lost, and would take 15 s to notice. Anybody can forge a direct datagram,
        // so only a relayed one starts a handshake. A peer whose probes fail soon falls back to the relay.
        if opened == Err(DropReason::NoSession) && direct.is_none() {
            peer.initiate(now, output);
        }
        if class == Class::Bulk && opened.is_ok() {
            peer.overtaking.note_bulk(datagram, now);
        }
        let length = match opened? {
            None => return Ok(0),
            Some(Received::Joined(length)) => {
                self.firewall.count_continuation(length);
                return Ok(length);
            }
            Some(Received::Reserved(length)) => length,
        };
        self.dispatch.hear(sender, now);
        let packet = &output.packets.reserve()[..length];
        let (source, destination) = ip::addresses(packet).ok_or(DropReason::Malformed)?;
        // An ICMP error comes from an intermediate hop, so it is checked by the destination that it quotes.
        let about =
            || inner::parse(packet).filter(|inner| inner.body == Body::Error).map(|error| error.tuple.source.ip());
        let is_routed = |address| ranges.is_routable(address) && self.dispatch.accepts(sender, address);
        if ranges.owner_of(source) != Some(sender)
            && !is_routed(source)
            && !(ranges.is_routable(source) && about().is_some_and(is_routed))
        {
            return Err(DropReason::ForgedSource);
        }
        // Without this check, a peer could reach this host's other networks through it.
        if !is_ours(ranges, own, &self.firewall.local_policy, destination) {
            return Err(DropReason::NotForUs);
        }
        let is_message = peers::is_message(packet);
        let repeated = peer.tail.heard(is_message, silence);
        if is_message {
            let (mut message, mut replies) = (Message::parse(packet).ok_or(DropReason::Malformed)?, Outgoing::new());
            if let Message::Offer { candidates, .. } = &mut message {
                // A path to an overlay address would send the tunnel through itself.
                candidates.retain(|candidate| !ranges.contains(candidate.ip()));
            }
            let from = direct.filter(|from| !ranges.contains(from.ip()));
            peer.route.receive(message, from, now, self.candidates.as_deref(), &mut replies);
            peer.tell(&mut replies, ranges, output);
            peer.release(now, output);
            repeated.and_then(|mut segment| self.seal_for(sender, &mut segment, now, output).ok());
            return Ok(0);
        }
        if length > MTU && Layout::of_superpacket(packet).is_none() {
            return Err(DropReason::TooLarge);
        }
        peer.last_used = now;
        match self.firewall.check(ranges, sender, Direction::In, packet, now) {
            Ok(class) => output.packets.commit(length, Some(sender), class),
            Err(Refused(reason, answer)) => {
                answer.inspect(|answer| peer.seal(answer, Class::Small, now, output));
                return Err(reason);
            }
        }
        Ok(length)
    }

    /// Adds a peer, or updates a known peer's access. Returns a reason for each waiting packet that was dropped.
    pub fn add_peer(
        &mut self,
        index: Index,
        introduction: Introduction,
        now: Instant,
        output: &mut Output,
    ) -> Vec<DropReason> {
        let (Introduction { key, name, access }, lookup) = (introduction, self.lookups.end(index));
        let Some((ranges, _)) =
            self.address.filter(|_| self.peers.len() < MAX_PEERS || self.peers.contains_key(&index))
        else {
            output.requests.push(Request::Forget(index));
            return Vec::new();
        };
        self.firewall.admit_peer(ranges, index, key, name, access, |reset| output.packets.push(reset));
        if self.peers.get(&index).is_none_or(|peer| peer.key != key) {
            self.peers.insert(index, Box::new(Peer::new(&self.key, index, key, now)));
        }
        let Some(Lookup { mut packets, initiation, .. }) = lookup else { return Vec::new() };
        if let Some(initiation) = &initiation {
            self.open(index, None, Class::Small, initiation, now, output).ok();
        }
        // If no packet or initiation was waiting, the peer has sent data for a session that we do not have.
        if let Some(peer) = self.peers.get_mut(&index).filter(|_| initiation.is_none() && packets.is_empty()) {
            peer.initiate(now, output);
        }
        packets.iter_mut().filter_map(|packet| self.seal_for(index, packet, now, output).err()).collect()
    }

    /// Removes a peer, and returns how many packets were waiting for its lookup.
    pub fn remove_peer(&mut self, index: Index) -> usize {
        self.peers.remove(&index);
        self.lookups.end(index).map_or(0, |lookup| lookup.packets.len())
    }

    /// Works like `remove_peer`, but also resets the peer's connections and refuses the waiting packets at once.
    pub fn deny_peer(&mut self, index: Index, now: Instant, output: &mut Output) -> usize {
        self.peers.remove(&index);
        self.firewall.deny_peer(index, |reset| output.packets.push(reset));
        let waiting = self.lookups.end(index).map(|lookup| lookup.packets).unwrap_or_default();
        waiting
            .iter()
            .filter_map(|packet| self.firewall.refuse(index, packet, now))
            .for_each(|answer| output.packets.push(&answer));
        waiting.len()
    }

    /// Removes every peer and resets its connections, including those of peers that had only disconnected.
    pub fn deny_all(&mut self, output: &mut Output) {
        self.peers.clear();
        self.firewall.deny_all(|reset| output.packets.push(reset));
    }

    /// Runs the timers. Returns how many packets were dropped because their lookup timed out.
    pub fn tick(&mut self, now: Instant, output: &mut Output) -> usize {
        self.peers.values_mut().for_each(|peer| peer.tick(now, output));
        if now >= self.next_expiry {
            self.next_expiry = now + EXPIRY_INTERVAL;
            self.firewall.expire(now, |index| self.peers.contains_key(&index));
            self.review_peers(now, output);
        }
        self.announce_reports(output);
        self.lookups.expire(now)
    }

    pub fn end_flow_log(&mut self, now: Instant, output: &mut Output) {
        self.firewall.report_flows(true, now);
        self.announce_reports(output);
    }

    fn announce_reports(&self, output: &mut Output) {
        output.requests.extend(self.firewall.local_policy.flow_reports.has_waiting().then_some(Request::ReportFlows));
    }

    /// Forgets idle peers, and looks up absent ones that still have connections. The relay reports a revocation only
    /// for a peer that we follow, so a peer with an open connection is never forgotten.
    fn review_peers(&mut self, now: Instant, output: &mut Output) {
        let connected: BTreeSet<_> = self.firewall.connected_peers().collect();
        let is_idle = |peer: &Peer| now.duration_since(peer.last_used) >= IDLE_LIMIT;
        let idle = self.peers.extract_if(|index, peer| is_idle(peer) && !connected.contains(index));
        output.requests.extend(idle.map(|(index, _)| Request::Forget(index)));
        if now >= self.next_absent_lookup && !self.is_cut_off {
            self.next_absent_lookup = now + ABSENT_LOOKUP_INTERVAL;
            for index in connected.into_iter().filter(|index| !self.peers.contains_key(index)) {
                self.lookups.start(index, now, output).ok();
            }
        }
    }
}

/// Returns whether the packet is one of our direct pings, wrapped by a tunnel that runs over ours. Unlike a `Trial`,
/// this also detects a loop through a third member, but it misses tunnels that encrypt. TCP is exempt, since a
/// transferred file may contain any bytes.
fn ends_with_own_ping(packet: &[u8], own: Index) -> bool {
    let header = packet.len().checked_sub(peers::PING_BYTES).and_then(|start| Header::parse(&packet[start..]));
    header.is_some_and(|header| header == Header { source: own, ..Header::new(Type::Direct, header.destination, 0) })
        && inner::parse(packet).is_some_and(|inner| inner.body == Body::Datagram)
}

/// Returns whether the address belongs to this member or to a range that it routes.
fn is_ours(ranges: Ranges, own: Index, local_policy: &LocalPolicy, address: IpAddr) -> bool {
    ranges.owner_of(address) == Some(own)
        || local_policy.routes.iter().any(|route| route.contains(&address)) && ranges.is_routable(address)
        || local_policy.domain_router.is_some() && Block::of(ranges, own).contains(address)
}
