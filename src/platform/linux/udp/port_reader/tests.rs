//! Tests `PortReader` on loopback sockets.

use std::{net::SocketAddr, time::Duration};

use vpc_protocol::datagram::{BULK, FRAGMENT_AT, Header, Type};
use vpc_types::address::testing::index;

use super::*;
use crate::{linux::poll, packets::udp::Path};

fn bind(address: &str) -> UdpSocket {
    UdpSocket::bind(address).unwrap()
}

fn open(address: &str, reader: Reader, threads: usize, offload: bool) -> (Vec<PortReader>, SocketAddr, ReadStatistics) {
    let socket = bind(address);
    let address = socket.local_addr().unwrap();
    let readers = PortReader::group(socket, reader, threads, offload).unwrap();
    let statistics = readers[0].statistics();
    (readers, address, statistics)
}

/// Reads at least `count` datagrams, and any others that are waiting.
fn read(port_reader: &mut PortReader, count: usize) -> Vec<Vec<u8>> {
    let (mut batch, mut datagrams) = (ReceiveBatch::default(), Vec::new());
    while poll::readable([port_reader.as_fd()], Duration::from_secs(if datagrams.len() < count { 10 } else { 0 }))
        .unwrap()[0]
    {
        port_reader.receive(&mut batch, false).unwrap();
        for (_, bytes, size) in batch.runs() {
            datagrams.extend(bytes.chunks(size).map(<[u8]>::to_vec));
        }
    }
    assert!(datagrams.len() >= count);
    datagrams
}

fn datagram(hop: u8, source: u32, session: u32, number: u32) -> Vec<u8> {
    let mut datagram = [[0; 16].as_slice(), &number.to_be_bytes()].concat();
    Header { hop, source: index(source), ..Header::new(Type::Data, index(9), session) }.write(&mut datagram);
    datagram
}

#[test]
fn a_run_arrives_whole_with_and_without_offloads() {
    for offload in [true, false] {
        let (mut port_readers, remote, statistics) = open("127.0.0.1:0", Reader::Agent, 1, offload);
        let run: Vec<u8> = (0..70_500).map(|n| (n / 1000) as u8).collect();
        assert_eq!(
            Socket::new(bind("127.0.0.1:0"), offload).unwrap().send(Path { remote, local: None }, &run, 1000),
            0
        );
        assert!(read(&mut port_readers[0], 71).iter().eq(run.chunks(1000)));
        assert_eq!(statistics().receive_drops, 0);
    }
}

#[test]
fn a_senders_small_flows_can_be_read_ahead_of_its_bulk_ones() {
    for reader in [Reader::Agent, Reader::Relay] {
        let ((mut port_readers, to, _), socket) = (open("127.0.0.1:0", reader, 1, false), bind("127.0.0.1:0"));
        let (small, mut bulk, mut batch) = (datagram(0, 2, 7, 0), datagram(0, 2, 7, 1), ReceiveBatch::default());
        bulk[FRAGMENT_AT..][..3].copy_from_slice(&BULK);
        [&bulk; 20].into_iter().chain([&small]).for_each(|datagram| _ = socket.send_to(datagram, to).unwrap());
        assert!(poll::readable([port_readers[0].common()], Duration::from_secs(10)).unwrap()[0]);
        port_readers[0].receive_common(&mut batch).unwrap();
        assert_eq!(Vec::from_iter(batch.runs().map(|(_, run, _)| run.to_vec())), [small]);
        assert_eq!(read(&mut port_readers[0], 20), vec![bulk; 20]);
    }
}

#[test]
fn a_flood_overflows_only_its_own_socket_and_stays_in_order() {
    // Each case has a reader, a hop, and two senders as (source, session). Both use one address, as through a relay.
    let cases = [
        (Reader::Agent, 0, [(2, 7), (3, 7)]),
        (Reader::Relay, 0, [(2, 7), (2, 8)]),
        (Reader::Relay, 1, [(2, 7), (3, 7)]),
    ];
    for (reader, hop, [heavy, light]) in cases {
        let ((mut port_readers, to, statistics), socket) = (open("127.0.0.1:0", reader, 1, false), bind("127.0.0.1:0"));
        let send = |(source, session), numbers: std::ops::Range<u32>| {
            numbers.for_each(|number| _ = socket.send_to(&datagram(hop, source, session, number), to).unwrap());
        };
        send(heavy, 0..200);
        let (port_reader, mut batch) = (&mut port_readers[0], ReceiveBatch::default());
        let taken: usize =
            (0..5).map(|_| port_reader.receive(&mut batch, true).map(|()| batch.runs().count()).unwrap()).sum();
        assert_eq!((statistics().heavy_senders, statistics().receive_drops), (1, 0));

        send(heavy, 200..30_000);
        assert!(statistics().receive_drops > 0);
        send(light, 0..1);
        let mut rest = read(port_reader, 200);
        let place = rest.iter().position(|it| *it == datagram(hop, light.0, light.1, 0)).expect("it was dropped");
        assert_eq!(place, 200 - taken);
        rest.remove(place);
        assert!(rest.iter().zip(taken as u32..).all(|(it, number)| *it == datagram(hop, heavy.0, heavy.1, number)));
    }
}

#[test]
fn threads_get_an_agents_peers_by_index_and_a_relays_senders_by_address() {
    let (mut port_readers, to, _) = open("127.0.0.1:0", Reader::Agent, 3, true);
    (0x100..0x106).for_each(|source| _ = bind("127.0.0.1:0").send_to(&datagram(0, source, 7, 0), to).unwrap());
    for (thread, port_reader) in (0..).zip(&mut port_readers) {
        assert_eq!(read(port_reader, 2), [0x100, 0x103].map(|source| datagram(0, source + thread, 7, 0)));
    }

    for address in ["127.0.0.1:0", "[::1]:0"] {
        let (mut port_readers, to, _) = open(address, Reader::Relay, 2, true);
        for (socket, number) in (0..50).map(|_| bind(address)).zip(0..) {
            (2..4).for_each(|session| _ = socket.send_to(&datagram(1, session, session, number), to).unwrap());
        }
        for port_reader in &mut port_readers {
            assert!(read(port_reader, 2).chunks(2).all(|pair| pair[0][16..] == pair[1][16..]));
        }
    }
}
