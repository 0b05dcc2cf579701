//! Fuzz checks for the input that a peer or a stranger can send to an agent.

use std::{
    net::{IpAddr, SocketAddr},
    sync::LazyLock,
    time::Instant,
};

use vpc_auth::proof::PrivateKey;
use vpc_protocol::{
    access::{Access, ICMP, PortRange, Rule, TCP, UDP},
    datagram::{HEADER_BYTES, Header, MAX_DATAGRAM_BYTES, Type},
    ip::{self, ACK, ICMPV6, SYN},
};
use vpc_types::{
    fuzz::{Target, from_parts, index, parts, ranges},
    key::PublicKey,
};

use super::{
    DropReason,
    dispatch::{Dispatch, Thread},
    engine::{Engine, Introduction},
    firewall::{Firewall, LocalPolicy, Refused},
    flows::Direction,
    inner::{self, Body, Tuple},
    output::Output,
    reassembly::{self, DatagramBuffer, Reassembly},
    refusal,
};

pub const TARGETS: &[Target] = &[
    Target { name: "pieces", check: joining, examples: || vec![from_parts([b"\x11\0\x07cd", b"\x01\0\x07ab"])] },
    Target { name: "firewall", check: firewall, examples: inner_packets },
    Target { name: "datagram_at_agent", check: from_a_stranger, examples: direct_datagrams },
];

/// Checks that a reassembled datagram consists of its own pieces in order, and that no input blocks later datagrams.
fn joining(input: &[u8]) -> bool {
    let (mut pieces, mut whole, mut has_joined) = (Reassembly::default(), [0; size_of::<DatagramBuffer>()], false);
    let mut seen: Vec<([u8; 3], &[u8])> = Vec::new();
    for (label, piece) in parts(input).take(32).filter_map(<[u8]>::split_first_chunk) {
        seen.push((*label, piece));
        let Some(length) = pieces.add(*label, piece, &mut whole) else { continue };
        let (last, id) = (usize::from(label[0] & 15), u16::from_be_bytes([label[1], label[2]]));
        let ends = (0..=last).fold(vec![0], |starts, number| {
            let own = seen.iter().filter(|(label, _)| *label == reassembly::label(number, last, id));
            let follow = own.flat_map(|(_, piece)| {
                starts.iter().filter(|at| whole[**at..length].starts_with(piece)).map(|at| at + piece.len())
            });
            follow.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
        });
        assert!(ends.contains(&length));
        has_joined = true;
    }
    let id = (0..).find(|id: &u16| seen.iter().all(|(label, _)| label[1..] != id.to_be_bytes())).unwrap();
    let lengths = [1, 0].map(|number| pieces.add(reassembly::label(number, 1, id), &[number as u8], &mut whole));
    assert_eq!((lengths, &whole[..2]), ([None, Some(2)], &[0, 1][..]));
    has_joined
}

fn local_policy() -> LocalPolicy {
    LocalPolicy::default()
}

fn inner_packets() -> Vec<Vec<u8>> {
    let [ipv6, ipv4] =
        [0, 1].map(|family| [3, 2].map(|at| ranges().prefixes_of(index(at)).nth(family).unwrap().addr()));
    let packets = |[from, to]: [IpAddr; 2]| {
        let tuple = |port| Tuple { source: (from, 40_000).into(), destination: (to, port).into(), protocol: TCP };
        let (icmp, echo, error) = if to.is_ipv4() { (ICMP, 8, 3) } else { (ICMPV6, 128, 1) };
        let quote = [&[error, 3, 0, 0, 0, 0, 0, 0][..], &refusal::tcp(tuple(80).reversed(), 1, 1, ACK)].concat();
        let syn = refusal::tcp(tuple(80), 1, 0, SYN);
        let mut fragment = syn.clone();
        if to.is_ipv4() {
            fragment[6] = 0x20;
        } else {
            fragment[6] = 0;
            fragment.splice(40..40, [44, 0, 1, 4, 0, 0, 0, 0, TCP, 0, 0, 1, 0, 0, 0, 9]);
        }
        [
            from_parts([syn, refusal::tcp(tuple(81), 1, 1, ACK), refusal::assemble(from, to, icmp, &quote, 2)]),
            from_parts([
                fragment,
                refusal::assemble(from, to, UDP, &[9, 9, 0, 80, 0, 8, 0, 0], 6),
                refusal::assemble(from, to, icmp, &[echo, 0, 0, 0, 0, 1, 0, 1], 2),
            ]),
        ]
    };
    [ipv6, ipv4].into_iter().flat_map(packets).collect()
}

/// Checks that only TCP port 80 is reachable when only it is allowed, and that no refusal triggers another.
fn firewall(input: &[u8]) -> bool {
    let (mut firewall, now, mut has_passed) = (Firewall::new(local_policy()), Instant::now(), false);
    let inbound = vec![Rule { domain: None, to: None, ports: Some(PortRange { protocol: TCP, first: 80, last: 80 }) }];
    let access = Some(Access { inbound, outbound: Vec::new() });
    firewall.admit_peer(ranges(), index(3), PublicKey([3; 32]), String::new(), access, |_| {});
    for packet in parts(input) {
        match firewall.check(ranges(), index(3), Direction::In, packet, now) {
            Ok(_) => {
                let inner = inner::parse(packet).unwrap();
                let is_open = (inner.tuple.protocol, inner.tuple.destination.port()) == (TCP, 80);
                assert!(is_open || inner.body == Body::LaterFragment && has_passed);
                has_passed = true;
            }
            Err(Refused(_, Some(answer))) => {
                assert_eq!(ip::addresses(&answer), ip::addresses(packet).map(|(from, to)| (to, from)));
                assert_eq!(inner::parse(&answer).and_then(|inner| refusal::of(&answer, inner)), None);
            }
            Err(Refused(_, None)) => {}
        }
    }
    has_passed
}

fn direct_datagrams() -> Vec<Vec<u8>> {
    let datagram = |(kind, length, fragment)| {
        let mut datagram = vec![0; HEADER_BYTES + length];
        Header { source: index(3), fragment, ..Header::new(Type::Direct, index(2), 0) }.write(&mut datagram);
        datagram[HEADER_BYTES] = kind;
        datagram
    };
    let whole = [(1, 148), (2, 92), (3, 64), (4, 32), (4, 200)].map(|(kind, length)| vec![(kind, length, [0; 3])]);
    let cut = vec![(4, 200, reassembly::label(0, 1, 1)), (0, 1, reassembly::label(1, 1, 1))];
    whole.into_iter().chain([cut]).map(|datagrams| from_parts(datagrams.into_iter().map(datagram))).collect()
}

/// Checks that direct datagrams forged in a known peer's name make the agent send nothing, and never reach its host.
fn from_a_stranger(input: &[u8]) -> bool {
    static KEYS: LazyLock<(PrivateKey, PublicKey)> =
        LazyLock::new(|| (PrivateKey([2; 32].into()), PrivateKey([3; 32].into()).public()));
    let (mut engine, mut output, now) = (
        Engine::new(KEYS.0.clone(), local_policy(), Dispatch::new(Thread::ONLY, Default::default()), Instant::now()),
        Output::new(false),
        Instant::now(),
    );
    engine.set_address(ranges(), index(2));
    engine.set_candidates(Vec::new(), now);
    engine.add_peer(index(3), Introduction { key: KEYS.1, name: String::new(), access: None }, now, &mut output);
    let (stranger, mut is_read) = (SocketAddr::from(([192, 0, 2, 9], 9)), false);
    // More datagrams would put WireGuard under load, and it would then answer a handshake with a (shorter) cookie.
    for datagram in parts(input).take(8) {
        let Some(header) = Header::parse(datagram).filter(|_| datagram.len() <= MAX_DATAGRAM_BYTES) else { continue };
        let outcome = engine.receive(header, Some(stranger), &datagram[HEADER_BYTES..], now, &mut output);
        is_read |= outcome.is_err_and(|reason| ![DropReason::Malformed, DropReason::UnknownPeer].contains(&reason));
        assert_eq!(output.datagrams.drain().count(), 0);
        assert!(output.packets.is_empty() && output.requests.is_empty());
    }
    is_read
}
