//! Tests of two stacks with a simulated network and clock.

use std::{pin::pin, task::Waker};

use futures::FutureExt;
use tokio::io::ReadBuf;
use vpc_platform::packets::{coalesce::WriteBatch, superpacket::Layout};
use vpc_runtime::metrics::Metrics;

use super::{super::local_server::Reach, places::MAX_CONNECTIONS, *};
use crate::{packets::Counters, userspace::own_addresses::tests::own_addresses};

const ROUND_TRIP: Duration = Duration::from_millis(10);

/// A function that returns whether a packet is lost, and may also change the packet.
type Fault = Box<dyn FnMut(&mut [u8]) -> bool>;

struct Pair {
    stacks: [Stack; 2],
    arrivals: Arrivals,
    batch: Outbox,
    wire: WriteBatch,
    round_trips: u32,
    loses: Fault,
}

impl Pair {
    fn new() -> Self {
        let [(client, _), (server, arrivals)] = [2, 3].map(|at| {
            let metrics = Metrics::default();
            let ports = InboundPorts::Exposed([((Protocol::Tcp, 80), Reach::Loopback)].into());
            let (stack, arrivals) = Stack::new(
                ports.clone(),
                Places::new(&ports),
                ConnectionMetrics::new(&metrics, Counters::new(&metrics).drops),
            );
            stack.set_addresses(own_addresses(at));
            stack.0.lock().link.stop_clock();
            (stack, arrivals)
        });
        let (batch, wire) = (Outbox::default(), WriteBatch::new(true));
        Self { stacks: [client, server], arrivals, batch, wire, round_trips: 0, loses: Box::new(|_| false) }
    }

    fn round_trip(&mut self) {
        for side in 0..2 {
            let mut turns = 0..10_000;
            while self.stacks[side].until_due().is_zero() {
                turns.next().expect("the stack comes to rest");
                self.stacks[side].transmit(&mut self.batch);
                let mut send = |packet: &mut [u8]| {
                    let copy = &mut self.wire.reserve()[..packet.len()];
                    copy.copy_from_slice(packet);
                    if !(self.loses)(copy) {
                        self.wire.commit(packet.len(), None, Default::default());
                    }
                };
                self.batch.for_each(|packet| match Layout::of_superpacket(packet) {
                    Some(layout) => layout.cut(packet, 1424, &mut send),
                    None => send(packet),
                });
            }
            self.pass(ROUND_TRIP / 2);
            self.wire.drain_packets(|packet| self.stacks[1 - side].receive(packet));
        }
        self.round_trips += 1;
    }

    fn pass(&self, time: Duration) {
        self.stacks.iter().for_each(|stack| stack.0.lock().link.now += time.into());
    }

    fn connect(&mut self) -> io::Result<[OverlayStream; 2]> {
        let client = self.stacks[0].clone();
        let mut connecting = pin!(client.connect("198.19.0.3:80".parse().unwrap()));
        connecting.as_mut().now_or_never().transpose()?;
        self.round_trip();
        let Some(Some(Arrival::Tcp(syn))) = self.arrivals.next().now_or_never() else { panic!("no SYN has arrived") };
        let mut accepting = pin!(syn.accept());
        assert!(accepting.as_mut().now_or_never().is_none());
        (0..2).for_each(|_| self.round_trip());
        Ok([connecting.now_or_never().unwrap()?, accepting.now_or_never().unwrap()?])
    }

    /// Sends `bytes` from one stream to the other, and returns how many round trips it took.
    fn transfer(&mut self, [from, to]: [&OverlayStream; 2], mut bytes: &[u8], room: &mut [u8]) -> u32 {
        let (started, mut received, context) = (self.round_trips, ReadBuf::new(room), &mut idle());
        while received.remaining() > 0 {
            if let Poll::Ready(sent) = from.poll_write(context, bytes) {
                bytes = &bytes[sent.unwrap()..];
            }
            self.round_trip();
            assert!(!matches!(to.poll_read(context, &mut received), Poll::Ready(Err(_))));
            assert!(self.round_trips - started < 100_000, "it is stuck");
        }
        self.round_trips - started
    }

    fn checked_transfer(&mut self, streams: [&OverlayStream; 2], size: usize) -> u32 {
        let (mut sent, mut received) = (vec![0; size], vec![0; size]);
        fastrand::fill(&mut sent);
        let round_trips = self.transfer(streams, &sent, &mut received);
        assert!(sent == received);
        round_trips
    }
}

fn idle() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

#[test]
fn the_window_doubles_with_each_round_trip_and_then_no_packet_allocates() {
    let mut pair = Pair::new();
    let [client, server] = pair.connect().unwrap();
    let round_trips = pair.checked_transfer([&client, &server], 1 << 20);
    assert!(round_trips <= 12, "{round_trips}");
    let (sent, mut received) = (vec![7; 4 << 20], vec![0; 4 << 20]);
    let mut transfer = || _ = pair.transfer([&client, &server], &sent, &mut received);
    transfer();
    // A buffer may still double for a larger batch, while 3,000 packets pass.
    assert!(allocation_counter::measure(transfer).count_total < 10);
}

#[test]
fn losses_cost_round_trips_and_not_seconds_even_after_a_half_close() {
    for seed in 0..10 {
        let (mut pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(seed));
        let [client, server] = pair.connect().unwrap();
        client.shutdown().unwrap();
        pair.round_trip();
        pair.loses = Box::new(move |_| random.u8(..100) < 2);
        // Reno's model gives 100 round trips at this rate of loss, and each of smoltcp's timeouts adds as many.
        let round_trips = pair.checked_transfer([&server, &client], 1 << 20);
        assert!(round_trips < 300, "{round_trips} with seed {seed}");
    }
}

#[test]
fn what_was_sent_before_a_close_waits_for_a_slow_reader() {
    let mut pair = Pair::new();
    let [client, server] = pair.connect().unwrap();
    client.shutdown().unwrap();
    pair.round_trip();
    assert!(matches!(server.poll_write(&mut idle(), &[7; 100_000]), Poll::Ready(Ok(100_000))));
    server.shutdown().unwrap();
    drop(server);
    for _ in 0..60 {
        pair.round_trip();
        pair.pass(Duration::from_millis(500));
    }
    let mut room = vec![0; 200_000];
    let mut received = ReadBuf::new(&mut room);
    assert!((0..2).all(|_| matches!(client.poll_read(&mut idle(), &mut received), Poll::Ready(Ok(())))));
    assert_eq!(received.filled().len(), 100_000);
    assert_eq!(pair.stacks[1].until_due(), Duration::MAX, "the server has forgotten it");
}

#[test]
fn an_outbound_connection_is_unfinished_only_until_its_bytes_and_its_end_are_acknowledged() {
    let mut pair = Pair::new();
    let [client, _server] = pair.connect().unwrap();
    assert_eq!(pair.stacks.each_ref().map(|stack| stack.unfinished().open), [0, 1]);
    let mut expect = |open, closing| {
        assert_eq!(pair.stacks[0].unfinished(), Unfinished { open, closing });
        (0..2).for_each(|_| pair.round_trip());
        assert_eq!(pair.stacks[0].unfinished(), Unfinished { open: 0, closing: 0 });
    };
    assert!(client.poll_write(&mut idle(), b"last words").is_ready());
    expect(1, 0);
    client.shutdown().unwrap();
    expect(0, 1);
}

#[test]
fn an_idle_connection_lasts_until_its_peer_is_silent_or_its_address_is_gone() {
    let is_reset = |stream: &OverlayStream| {
        matches!(stream.poll_read(&mut idle(), &mut ReadBuf::new(&mut [0])), Poll::Ready(Err(_)))
    };
    let mut pair = Pair::new();
    let [client, _server] = pair.connect().unwrap();
    for is_cut in [false, true] {
        pair.loses = Box::new(move |_| is_cut);
        for _ in 0..600 {
            pair.pass(Duration::from_secs(1));
            pair.round_trip();
        }
        assert_eq!(is_reset(&client), is_cut);
    }
    let mut pair = Pair::new();
    let [client, _server] = pair.connect().unwrap();
    for (at, is_gone) in [(2, false), (4, true)] {
        pair.stacks[0].set_addresses(own_addresses(at));
        pair.round_trip();
        assert_eq!(is_reset(&client), is_gone);
    }
}

#[test]
fn the_table_is_bounded_and_its_places_come_back() {
    let mut pair = Pair::new();
    for _ in 0..2 {
        let open: Vec<_> = (0..MAX_CONNECTIONS).map(|_| pair.connect().unwrap()).collect();
        assert_eq!(pair.connect().err().map(|error| error.kind()), Some(io::ErrorKind::QuotaExceeded));
        assert!(pair.stacks[1].0.lock().places.inbound_connections.take().is_none());
        drop(open);
        pair.round_trip();
    }
}

/// A panic would end the agent, and smoltcp has some in its arithmetic on sequence numbers.
#[test]
fn damaged_segments_cause_no_panic_and_no_busy_loop() {
    let mut room = vec![0; 20_000];
    for seed in 0..1000 {
        let (mut pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(seed));
        let mut faults = random.fork();
        pair.loses = Box::new(move |packet| {
            // This flips a bit in the TCP header, between the sequence number and the options.
            if faults.u8(..10) == 0 {
                packet[faults.usize(24..packet.len().min(52))] ^= 1 << faults.u8(..8);
            }
            faults.u8(..20) == 0
        });
        let client = pair.stacks[0].clone();
        let mut opening = vec![async move { client.connect("198.19.0.3:80".parse().unwrap()).await }.boxed()];
        let mut streams = Vec::new();
        for _ in 0..40 {
            if let Some(Some(Arrival::Tcp(syn))) = pair.arrivals.next().now_or_never() {
                opening.push(syn.accept().boxed());
            }
            opening.retain_mut(|stream| stream.now_or_never().map(|stream| streams.extend(stream)).is_none());
            for stream in &streams {
                match random.u8(..40) {
                    0 => _ = stream.shutdown(),
                    1..20 => _ = stream.poll_write(&mut idle(), &room[..random.usize(..room.len())]),
                    _ => _ = stream.poll_read(&mut idle(), &mut ReadBuf::new(&mut room)),
                }
            }
            pair.pass(Duration::from_millis(1 << random.u8(..12)));
            pair.round_trip();
        }
    }
}
