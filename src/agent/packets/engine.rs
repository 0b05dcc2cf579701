//! Inner packets to sealed datagrams and back. It does no I/O, and allocates nothing for a known peer.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use boringtun::noise::{Packet, Tunn};

use super::{
    output::{Output, Request},
    peer::Peer,
    pieces::Whole,
    route::Outgoing,
};
use crate::{
    auth::proof::PrivateKey,
    overlay::{
        address::{Index, Ranges},
        key::PublicKey,
    },
    wire::{
        control::MAX_PEERS,
        datagram::{Header, MTU},
        peers::{self, Message},
    },
};

const IDLE_LIMIT: Duration = Duration::from_secs(300);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_LOOKUPS: usize = 1024;
/// While peers are looked up: enough for a burst of new connections to one, and 2.6 MB over all.
const MAX_HELD_PER_PEER: usize = 128;
const MAX_HELD: usize = 2048;

/// Why a packet was dropped, as a metric label.
pub type Dropped = &'static str;

pub struct Engine {
    key: PrivateKey,
    address: Option<(Ranges, Index)>,
    peers: HashMap<Index, Peer>,
    lookups: HashMap<Index, Lookup>,
    held: usize,
    /// Where peers might reach us. `None` turns direct paths off.
    candidates: Option<Vec<SocketAddr>>,
    /// With no relay to ask, only known peers can be reached.
    pub is_cut_off: bool,
}

/// What waits for a peer's key.
struct Lookup {
    started: Instant,
    packets: Vec<Vec<u8>>,
    initiation: Option<Vec<u8>>,
}

impl Engine {
    pub fn new(key: PrivateKey) -> Self {
        Self {
            key,
            address: None,
            peers: HashMap::new(),
            lookups: HashMap::new(),
            held: 0,
            candidates: None,
            is_cut_off: false,
        }
    }

    /// How many peers there are, and how many of them are reached directly.
    pub fn peer_count(&self) -> (usize, usize) {
        (self.peers.len(), self.peers.values().filter(|peer| peer.route.way().direct.is_some()).count())
    }

    pub fn set_candidates(&mut self, candidates: Vec<SocketAddr>, now: Instant) {
        self.candidates = Some(candidates);
        self.reconsider_routes(now);
    }

    pub fn reconsider_routes(&mut self, now: Instant) {
        self.peers.values_mut().for_each(|peer| peer.route.reconsider(now));
    }

    /// Finds and watches the paths to the peers.
    pub fn probe(&mut self, now: Instant, output: &mut Output) {
        let Some((ranges, _)) = self.address else { return };
        let mut messages = Outgoing::new();
        for peer in self.peers.values_mut() {
            // The peer may have forgotten us, and learns of us again only through a relay.
            if !peer.has_session() {
                peer.route.leave_direct(now);
                continue;
            }
            peer.route.tick(now, now - peer.last_used, self.candidates.as_deref(), &mut messages);
            peer.tell(&mut messages, ranges, output);
        }
    }

    pub fn set_address(&mut self, ranges: Ranges, index: Index) {
        self.address = Some((ranges, index));
    }

    /// Takes a packet from the host, and returns its length.
    pub fn seal(&mut self, packet: &[u8], now: Instant, output: &mut Output) -> Result<usize, Dropped> {
        let (ranges, own) = self.address.ok_or("no_relay")?;
        let destination = Tunn::dst_address(packet).ok_or("malformed")?;
        // The kernel's own chatter on a new link is not worth counting.
        if destination.is_multicast() {
            return Ok(0);
        }
        let index = ranges.owner_of(destination).filter(|index| *index != own).ok_or("no_route")?;
        if packet.len() > MTU {
            return Err("too_large");
        }
        if let Some(peer) = self.peers.get_mut(&index) {
            peer.seal(packet, now, output);
            return Ok(packet.len());
        }
        if self.is_cut_off {
            return Err("no_relay");
        }
        let has_room = self.held < MAX_HELD;
        let lookup = self.look_up(index, now, output)?;
        if !has_room || lookup.packets.len() >= MAX_HELD_PER_PEER {
            return Err("queue_full");
        }
        lookup.packets.push(packet.to_vec());
        self.held += 1;
        Ok(packet.len())
    }

    /// Takes what follows a header, and returns the length of the packet in it, if any. `direct` is where it came
    /// from, unless a relay has brought it and so vouches for its source.
    pub fn receive(
        &mut self,
        header: Header,
        direct: Option<SocketAddr>,
        body: &[u8],
        now: Instant,
        output: &mut Output,
    ) -> Result<usize, Dropped> {
        if direct.is_none() && header.fragment == [0; 3] {
            return self.open(header.source, None, body, now, output);
        }
        let Some(peer) = self.peers.get_mut(&header.source).filter(|_| direct.is_none() || self.candidates.is_some())
        else {
            // Anybody can send to our port, so that draws no lookup.
            return Err(if direct.is_some() {
                "unknown_peer"
            } else {
                self.look_up(header.source, now, output).map(|_| "no_session")?
            });
        };
        if header.fragment == [0; 3] {
            return self.open(header.source, direct, body, now, output);
        }
        let mut whole = [0; size_of::<Whole>()];
        let length = peer.pieces.add(header.fragment, body, &mut whole);
        length.map_or(Ok(0), |length| self.open(header.source, direct, &whole[..length], now, output))
    }

    fn open(
        &mut self,
        sender: Index,
        direct: Option<SocketAddr>,
        datagram: &[u8],
        now: Instant,
        output: &mut Output,
    ) -> Result<usize, Dropped> {
        let (ranges, own) = self.address.ok_or("no_relay")?;
        let message = Tunn::parse_incoming_packet(datagram).map_err(|_| "malformed")?;
        let Some(peer) = self.peers.get_mut(&sender) else {
            let lookup = self.look_up(sender, now, output)?;
            let Packet::HandshakeInit(_) = message else { return Err("no_session") };
            lookup.initiation = Some(datagram.to_vec());
            return Ok(0);
        };
        let Some((length, source)) = peer.open(ranges.ipv6_of(sender).into(), datagram, now, output)? else {
            return Ok(0);
        };
        if ranges.owner_of(source) != Some(sender) {
            return Err("forged_source");
        }
        let packet = &output.packets.reserve()[..length];
        // Otherwise a peer could use this host as a way into its other networks.
        if Tunn::dst_address(packet).and_then(|to| ranges.owner_of(to)) != Some(own) {
            return Err("not_for_us");
        }
        if peers::is_message(packet) {
            let (mut message, mut replies) = (Message::parse(packet).ok_or("malformed")?, Outgoing::new());
            if let Message::Offer { candidates, .. } = &mut message {
                // That would be a tunnel through itself.
                candidates.retain(|candidate| !ranges.contains(candidate.ip()));
            }
            let from = direct.filter(|from| !ranges.contains(from.ip()));
            peer.route.receive(message, from, now, self.candidates.as_deref(), &mut replies);
            peer.tell(&mut replies, ranges, output);
            return Ok(0);
        }
        peer.last_used = now;
        output.packets.commit(length);
        Ok(length)
    }

    pub fn add_peer(&mut self, index: Index, key: PublicKey, now: Instant, output: &mut Output) {
        if self.peers.get(&index).is_some_and(|peer| peer.key == key) {
            return;
        }
        let lookup = self.end_lookup(index);
        if self.peers.len() >= MAX_PEERS && !self.peers.contains_key(&index) {
            return output.requests.push(Request::Forget(index));
        }
        self.peers.insert(index, Peer::new(&self.key, index, key, now));
        let Some(Lookup { packets, initiation, .. }) = lookup else { return };
        if let Some(initiation) = &initiation {
            self.open(index, None, initiation, now, output).ok();
        }
        let Some(peer) = self.peers.get_mut(&index) else { return };
        // With neither, it has sent data for a session that we do not have.
        if initiation.is_none() && packets.is_empty() {
            peer.initiate(now, output);
        }
        packets.iter().for_each(|packet| peer.seal(packet, now, output));
    }

    /// Returns how many packets were waiting for it.
    pub fn remove_peer(&mut self, index: Index) -> usize {
        self.peers.remove(&index);
        self.end_lookup(index).map_or(0, |lookup| lookup.packets.len())
    }

    /// Returns how many packets have waited in vain for a key.
    pub fn tick(&mut self, now: Instant, output: &mut Output) -> usize {
        let expired = self.lookups.extract_if(|_, lookup| now.duration_since(lookup.started) >= LOOKUP_TIMEOUT);
        let given_up: usize = expired.map(|(_, lookup)| lookup.packets.len()).sum();
        self.held -= given_up;
        let idle = self.peers.extract_if(|_, peer| now.duration_since(peer.last_used) >= IDLE_LIMIT);
        output.requests.extend(idle.map(|(index, _)| Request::Forget(index)));
        self.peers.values_mut().for_each(|peer| peer.tick(now, output));
        given_up
    }

    fn look_up(&mut self, index: Index, now: Instant, output: &mut Output) -> Result<&mut Lookup, Dropped> {
        if self.lookups.len() >= MAX_LOOKUPS && !self.lookups.contains_key(&index) {
            return Err("queue_full");
        }
        Ok(self.lookups.entry(index).or_insert_with(|| {
            output.requests.push(Request::Lookup(index));
            Lookup { started: now, packets: Vec::new(), initiation: None }
        }))
    }

    fn end_lookup(&mut self, index: Index) -> Option<Lookup> {
        self.lookups.remove(&index).inspect(|lookup| self.held -= lookup.packets.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        overlay::address::tests::{index, ranges},
        wire::datagram::HEADER_BYTES,
    };

    struct Member {
        index: Index,
        engine: Engine,
        output: Output,
        drops: Vec<Dropped>,
    }

    impl Member {
        fn new(at: u32, key: PrivateKey) -> Self {
            let mut engine = Engine::new(key);
            engine.set_address(ranges("198.19.0.0/16"), index(at));
            Self { index: index(at), engine, output: Output::new(false), drops: Vec::new() }
        }

        fn send(&mut self, packet: &[u8]) {
            self.engine.seal(packet, Instant::now(), &mut self.output).unwrap();
        }

        fn received(&mut self) -> Vec<Vec<u8>> {
            let mut packets = Vec::new();
            self.output.packets.drain(|packet| packets.push(packet.to_vec()));
            packets
        }

        /// Plays the relay, in one direction.
        fn pass_to(&mut self, other: &mut Self) {
            while let Some(Request::Lookup(index)) = self.output.requests.pop() {
                self.engine.add_peer(index, other.engine.key.public(), Instant::now(), &mut self.output);
            }
            for datagram in self.output.datagrams.drain().flat_map(|(_, run, size)| run.chunks(size)) {
                let header = Header { source: self.index, ..Header::parse(datagram).unwrap() };
                let opened =
                    other.engine.receive(header, None, &datagram[HEADER_BYTES..], Instant::now(), &mut other.output);
                other.drops.extend(opened.err());
            }
        }
    }

    fn settle(a: &mut Member, b: &mut Member) {
        for _ in 0..4 {
            a.pass_to(b);
            b.pass_to(a);
        }
    }

    fn packet(from: u8, to: u8) -> Vec<u8> {
        let mut packet = vec![0x45, 0, 5, 0, 0, 0, 0, 0, 64, 17, 0, 0, 198, 19, 0, from, 198, 19, 0, to];
        packet.resize(MTU, 7);
        packet
    }

    fn connected() -> (Member, Member) {
        let (mut a, mut b) = (Member::new(2, PrivateKey::generate()), Member::new(3, PrivateKey::generate()));
        a.send(&packet(2, 3));
        settle(&mut a, &mut b);
        assert_eq!(b.received(), [packet(2, 3)], "the first packet waits for the lookup and the handshake");
        (a, b)
    }

    #[test]
    fn two_members_that_start_at_once_lose_nothing() {
        let (mut a, mut b) = (Member::new(2, PrivateKey::generate()), Member::new(3, PrivateKey::generate()));
        a.send(&packet(2, 3));
        b.send(&packet(3, 2));
        settle(&mut a, &mut b);
        assert_eq!((a.received(), b.received()), (vec![packet(3, 2)], vec![packet(2, 3)]));
    }

    #[test]
    fn a_packet_from_or_to_another_address_is_dropped() {
        let (mut a, mut b) = connected();
        a.send(&packet(9, 3));
        a.engine.peers.get_mut(&b.index).unwrap().seal(&packet(2, 9), Instant::now(), &mut a.output);
        settle(&mut a, &mut b);
        assert!(b.received().is_empty());
        assert_eq!(b.drops, ["forged_source", "not_for_us"]);
    }

    #[test]
    fn a_restarted_peer_costs_one_packet_and_no_timeout() {
        let (mut a, b) = connected();
        let mut b = Member::new(3, b.engine.key);
        for expected in [vec![], vec![packet(2, 3)]] {
            a.send(&packet(2, 3));
            settle(&mut a, &mut b);
            assert_eq!(b.received(), expected);
        }
    }

    #[test]
    fn a_removed_peer_is_no_longer_heard_and_an_idle_one_is_forgotten() {
        let (mut a, mut b) = connected();
        b.engine.remove_peer(a.index);
        a.send(&packet(2, 3));
        a.pass_to(&mut b);
        assert!(b.received().is_empty());
        a.engine.tick(Instant::now() + IDLE_LIMIT, &mut a.output);
        assert_eq!(a.output.requests, [Request::Forget(b.index)]);
    }

    #[test]
    fn what_waits_for_lookups_is_bounded_and_expires() {
        let mut a = Member::new(2, PrivateKey::generate());
        let held =
            (0..5000).filter(|n| a.engine.seal(&packet(2, 3 + (n % 200) as u8), Instant::now(), &mut a.output).is_ok());
        assert_eq!(held.count(), MAX_HELD);
        a.engine.tick(Instant::now() + LOOKUP_TIMEOUT, &mut a.output);
        assert_eq!((a.engine.held, a.engine.lookups.len()), (0, 0));
    }

    #[test]
    fn a_known_peer_costs_no_allocation_per_packet() {
        let ((mut a, mut b), packet) = (connected(), packet(2, 3));
        let mut burst = || {
            (0..50).for_each(|_| a.send(&packet));
            a.pass_to(&mut b);
            let mut received = 0;
            b.output.packets.drain(|_| received += 1);
            assert_eq!(received, 50);
        };
        burst();
        assert_eq!(allocation_counter::measure(burst).count_total, 0);
    }
}
