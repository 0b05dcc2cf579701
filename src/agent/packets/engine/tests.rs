//! Tests of engines that exchange datagrams through a simulated relay.

use vpc_protocol::datagram::HEADER_BYTES;
use vpc_types::address::testing::{index, ranges};

use super::{
    super::{
        Thread,
        lookups::{MAX_HELD, TIMEOUT},
    },
    *,
};

struct Member {
    index: Index,
    engine: Engine,
    output: Output,
    drops: Vec<DropReason>,
}

impl Member {
    fn new(at: u32, key: PrivateKey) -> Self {
        let mut engine =
            Engine::new(key, LocalPolicy::default(), Dispatch::new(Thread::ONLY, Default::default()), Instant::now());
        engine.set_address(ranges("198.19.0.0/16"), index(at));
        let mut output = Output::new(false);
        output.own = index(at);
        Self { index: index(at), engine, output, drops: Vec::new() }
    }

    fn try_send(&mut self, packet: &mut [u8]) -> Result<Sealed, DropReason> {
        self.engine.seal(packet, 0, Instant::now(), &mut self.output)
    }

    fn send(&mut self, packet: &[u8]) {
        self.try_send(&mut packet.to_vec()).unwrap();
    }

    fn received(&mut self) -> Vec<Vec<u8>> {
        let mut packets = Vec::new();
        self.output.packets.drain(|packet| packets.push(packet.to_vec()));
        packets
    }

    /// Acts as the relay: answers this member's lookups and delivers its datagrams to `other`.
    fn pass_to(&mut self, other: &mut Self) {
        for request in std::mem::take(&mut self.output.requests) {
            let (Request::Lookup(index) | Request::LookupCaller(index)) = request else { continue };
            let introduction = Introduction { key: other.engine.key.public(), name: String::new(), access: None };
            self.engine.add_peer(index, introduction, Instant::now(), &mut self.output);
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
    a.engine.peers.get_mut(&b.index).unwrap().seal(&packet(9, 3), Class::Small, Instant::now(), &mut a.output);
    a.engine.peers.get_mut(&b.index).unwrap().seal(&packet(2, 9), Class::Small, Instant::now(), &mut a.output);
    settle(&mut a, &mut b);
    assert!(b.received().is_empty());
    assert_eq!(b.drops, [DropReason::ForgedSource, DropReason::NotForUs]);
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
fn a_peer_that_does_not_answer_is_reported_and_so_is_its_return() {
    let ((mut a, mut b), start) = (connected(), Instant::now());
    a.send(&packet(2, 3));
    (0..20).for_each(|step| a.engine.probe(start + step * Duration::from_millis(100), &mut a.output));
    assert_eq!(a.output.requests, [Request::Silent(b.index)]);
    a.pass_to(&mut b);
    b.pass_to(&mut a);
    assert_eq!(a.output.requests, [Request::Answers(b.index)]);
}

#[test]
fn a_direct_ping_that_comes_back_from_the_host_is_dropped() {
    let (mut a, b) = connected();
    let (peer, ranges) = (a.engine.peers.get_mut(&b.index).unwrap(), ranges("198.19.0.0/16"));
    peer.tell(&mut vec![(Some(([192, 0, 2, 1], 7).into()), Message::Ping { stamp: 0 })], ranges, &mut a.output);
    let mut wrapped = [&packet(2, 9)[..78], a.output.datagrams.drain().next().unwrap().1].concat();
    assert_eq!(a.try_send(&mut wrapped), Err(DropReason::OwnDatagram));
}

#[test]
fn what_waits_for_lookups_is_bounded_and_expires() {
    let mut a = Member::new(2, PrivateKey::generate());
    let held = (0..5000).filter(|n| a.try_send(&mut packet(2, 3 + (n % 200) as u8)).is_ok());
    assert_eq!(held.count(), MAX_HELD);
    a.engine.tick(Instant::now() + TIMEOUT, &mut a.output);
    assert_eq!(a.engine.lookups.held(), 0);
}

fn superpacket(payload: usize) -> Vec<u8> {
    let tuple =
        inner::Tuple { source: ([198, 19, 0, 2], 9).into(), destination: ([198, 19, 0, 3], 80).into(), protocol: 6 };
    let mut packet = refusal::tcp(tuple, 1, 1, ip::ACK);
    packet.resize(40 + payload, 7);
    assert!(Layout::new(&packet, 6, 20, 1240).unwrap().mark(&mut packet));
    packet
}

#[test]
fn a_superpacket_fills_large_datagrams_only_once_the_peer_has_answered_such_a_probe() {
    let (mut a, mut b) = connected();
    for expected in [49, 7] {
        assert_eq!(a.try_send(&mut superpacket(60_000)), Ok(Sealed::Sent(expected)));
        a.engine.probe(Instant::now(), &mut a.output);
        settle(&mut a, &mut b);
        let received = b.received();
        assert!(received.iter().all(|segment| segment.len() <= MTU) && b.drops.is_empty());
        assert_eq!(received.iter().map(|segment| segment.len() - 40).sum::<usize>(), 60_000);
    }
}

#[test]
fn a_small_flow_overtakes_a_bulk_one_only_as_far_as_the_replay_window_allows() {
    for (superpackets, expected_place) in [(100, 0..=0), (300, 1100..=1200)] {
        let ((mut a, mut b), now) = (connected(), Instant::now());
        for _ in 0..4 {
            a.try_send(&mut superpacket(60_000)).unwrap();
            a.engine.probe(now, &mut a.output);
            settle(&mut a, &mut b);
        }
        b.received();
        (0..superpackets).for_each(|_| _ = a.try_send(&mut superpacket(60_000)));
        a.send(&packet(2, 3));
        let datagrams = a.output.datagrams.drain().flat_map(|(_, run, size)| run.chunks(size));
        let mut datagrams = Vec::from_iter(datagrams.map(|datagram| (Header::parse(datagram).unwrap(), datagram)));
        datagrams.sort_by_key(|(header, _)| header.fragment == BULK);
        let mut places = Vec::new();
        for (place, (header, datagram)) in datagrams.into_iter().enumerate() {
            let header = Header { source: a.index, ..header };
            b.engine.receive(header, None, &datagram[HEADER_BYTES..], now, &mut b.output).unwrap();
            b.engine.release(now, &mut b.output).transpose().unwrap();
            b.output.packets.drain(|packet| places.extend((packet[9] == 17).then_some(place)));
        }
        assert!(places.len() == 1 && expected_place.contains(&places[0]), "{places:?}");
    }
}

#[test]
fn any_other_packet_over_the_mtu_is_dropped_at_either_end() {
    let ((mut a, mut b), mut large) = (connected(), packet(2, 3));
    large.push(7);
    large[3] += 1;
    assert_eq!(a.try_send(&mut large), Err(DropReason::TooLarge));
    a.try_send(&mut superpacket(60_000)).unwrap();
    a.engine.probe(Instant::now(), &mut a.output);
    settle(&mut a, &mut b);
    a.engine.peers.get_mut(&b.index).unwrap().seal(&large, Class::Small, Instant::now(), &mut a.output);
    settle(&mut a, &mut b);
    assert_eq!(b.drops, [DropReason::TooLarge]);
}

#[test]
fn a_known_peer_costs_no_allocation_per_packet() {
    let ((mut a, mut b), mut packet) = (connected(), packet(2, 3));
    let mut burst = || {
        (0..50).for_each(|_| _ = a.try_send(&mut packet));
        a.pass_to(&mut b);
        let mut received = 0;
        b.output.packets.drain(|_| received += 1);
        assert_eq!(received, 50);
    };
    burst();
    assert_eq!(allocation_counter::measure(burst).count_total, 0);
}
