//! The agent's packet loop. It has a thread of its own, and shares no lock with the control side.

mod engine;
mod peer;

use std::{
    net::SocketAddr,
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use prometheus::{IntCounter, IntCounterVec, IntGauge};
use tokio::sync::{mpsc, watch};

pub use self::engine::Request;
use self::engine::{Dropped, Engine, Output};
use crate::{
    auth::proof::{MacKey, PrivateKey},
    io::{
        poll::{self, Waker},
        tun::{ReadBatch, ReadError, Tun},
        udp::{Path, ReceiveBatch, Socket},
    },
    overlay::{
        address::{Index, Ranges},
        key::PublicKey,
    },
    process::{flags::ListenAddr, metrics::Metrics, tasks::Tasks},
    wire::{
        binder::Binder,
        control::MAX_PEERS,
        datagram::{HEADER_BYTES, Header, Type},
    },
};

const TICK: Duration = Duration::from_millis(250);
/// Reads from the device before the socket has its turn.
const READ_BUDGET: usize = 64;
const MAX_QUEUED_COMMANDS: usize = 1024;

pub enum Command {
    Connect {
        ranges: Ranges,
        index: Index,
        session: u32,
        key: MacKey,
        relay: Vec<SocketAddr>,
    },
    Disconnect,
    /// No key means that it is gone, or never was.
    Peer {
        index: Index,
        key: Option<PublicKey>,
    },
}

/// The control side's end of the loop.
pub struct Packets {
    commands: mpsc::Sender<Command>,
    waker: Arc<Waker>,
    pub requests: mpsc::Receiver<Request>,
    /// The session whose UDP address the relay has confirmed of late.
    pub bound: watch::Receiver<Option<u32>>,
}

impl Packets {
    pub async fn send(&self, command: Command) {
        self.commands.send(command).await.ok();
        self.waker.wake();
    }
}

pub fn start(
    tun: Tun,
    key: PrivateKey,
    udp_offload: bool,
    metrics: &Metrics,
    tasks: &mut Tasks,
) -> anyhow::Result<Packets> {
    let socket = ListenAddr::Everywhere(0).udp().and_then(|socket| Socket::new(socket, udp_offload, metrics));
    let (socket, waker) = (socket.context("cannot open a UDP socket")?, Arc::new(Waker::new()?));
    metrics.gauge("agent_tun_offload", "1 if the TUN device has segmentation offload.").set(tun.has_offload().into());
    let (commands, inbox) = mpsc::channel(MAX_QUEUED_COMMANDS);
    let (outbox, requests) = mpsc::channel(2 * MAX_PEERS);
    let bound = watch::Sender::new(None);
    let handle = Packets { commands, waker: waker.clone(), requests, bound: bound.subscribe() };
    let (engine, output, counters) = (Engine::new(key), Output::new(tun.has_offload()), Counters::new(metrics));
    let packet_loop = Loop { tun, socket, waker, inbox, outbox, bound, engine, binder: None, output, counters };
    tasks.spawn_thread("packets", move || packet_loop.run())?;
    Ok(handle)
}

struct Loop {
    tun: Tun,
    socket: Arc<Socket>,
    waker: Arc<Waker>,
    inbox: mpsc::Receiver<Command>,
    outbox: mpsc::Sender<Request>,
    bound: watch::Sender<Option<u32>>,
    engine: Engine,
    binder: Option<Binder>,
    output: Output,
    counters: Counters,
}

impl Loop {
    fn run(mut self) -> anyhow::Result<()> {
        let (mut packets, mut datagrams) = (ReadBatch::default(), ReceiveBatch::default());
        let mut next_tick = Instant::now();
        loop {
            let sources = [self.waker.as_fd(), self.socket.as_fd(), self.tun.as_fd()];
            let [woken, from_relay, from_host] =
                poll::readable(sources, next_tick.saturating_duration_since(Instant::now()))?;
            let now = Instant::now();
            if woken {
                self.waker.clear();
                while let Ok(command) = self.inbox.try_recv() {
                    self.obey(command, now);
                }
            }
            if from_relay {
                self.read_socket(&mut datagrams, now)?;
            }
            if from_host {
                self.read_device(&mut packets, now)?;
            }
            if now >= next_tick {
                next_tick = now + TICK;
                self.counters.dropped("unknown_peer", self.engine.tick(now, &mut self.output));
                self.counters.peers.set(self.engine.peer_count() as i64);
                self.keep_binding(now);
            }
            self.flush();
        }
    }

    fn obey(&mut self, command: Command, now: Instant) {
        match command {
            Command::Connect { ranges, index, session, key, relay } => {
                self.engine.set_address(ranges, index);
                self.output.session = session;
                self.binder = Some(Binder::new(session, key, relay, now));
                self.keep_binding(now);
            }
            Command::Disconnect => self.binder = None,
            Command::Peer { index, key: Some(key) } => self.engine.add_peer(index, key, now, &mut self.output),
            Command::Peer { index, key: None } => {
                let held = self.engine.remove_peer(index);
                self.counters.dropped("unknown_peer", held);
            }
        }
    }

    fn read_device(&mut self, batch: &mut ReadBatch, now: Instant) -> anyhow::Result<()> {
        for _ in 0..READ_BUDGET {
            let packets = match self.tun.read(batch) {
                Ok(packets) => packets,
                Err(ReadError::Empty) => break,
                Err(ReadError::Gone) => bail!("the device {} was deleted", self.tun.link.name),
                Err(ReadError::BadPacket) => {
                    self.counters.dropped("malformed", 1);
                    continue;
                }
            };
            for packet in packets {
                let result = if self.relay().is_some() {
                    self.engine.seal(packet, now, &mut self.output)
                } else {
                    Err("no_relay")
                };
                self.counters.count(&self.counters.sent, result);
            }
            if self.output.datagrams.is_worth_sending() {
                self.flush_datagrams();
            }
        }
        Ok(())
    }

    fn read_socket(&mut self, batch: &mut ReceiveBatch, now: Instant) -> anyhow::Result<()> {
        for (from, run, size) in self.socket.receive(batch).context("cannot receive UDP")? {
            for datagram in run.chunks(size) {
                let result = self.take_datagram(from.remote, datagram, now);
                self.counters.count(&self.counters.received, result);
                if self.output.packets.is_full() {
                    self.flush_packets();
                }
            }
        }
        self.flush_packets();
        Ok(())
    }

    fn take_datagram(&mut self, from: SocketAddr, datagram: &[u8], now: Instant) -> Result<usize, Dropped> {
        let header = Header::parse(datagram).ok_or("malformed")?;
        let binder =
            self.binder.as_mut().filter(|binder| binder.expects(from, header.session)).ok_or("not_from_relay")?;
        if header.kind != Type::Data {
            if let Some(reply) = binder.receive(from, datagram, now) {
                self.socket.send(Path { remote: from, local: None }, &reply, reply.len());
            }
            self.keep_binding(now);
            return Ok(0);
        }
        if header.fragment != [0; 3] {
            return Err("malformed");
        }
        self.engine.open(header.source, &datagram[HEADER_BYTES..], now, &mut self.output)
    }

    fn keep_binding(&mut self, now: Instant) {
        for (remote, probe) in self.binder.as_mut().map(|binder| binder.probes(now)).unwrap_or_default() {
            self.socket.send(Path { remote, local: None }, &probe, probe.len());
        }
        let confirmed = self.binder.as_ref().and_then(Binder::confirmed_session);
        self.bound.send_if_modified(|bound| std::mem::replace(bound, confirmed) != confirmed);
    }

    fn relay(&self) -> Option<SocketAddr> {
        self.binder.as_ref()?.relay()
    }

    fn flush(&mut self) {
        self.flush_datagrams();
        for request in self.output.requests.drain(..) {
            // A lookup that is lost here times out and is made again.
            self.outbox.try_send(request).ok();
        }
    }

    fn flush_datagrams(&mut self) {
        let relay = self.relay();
        for (run, size) in self.output.datagrams.drain() {
            match relay {
                Some(remote) => {
                    self.counters.dropped("send_failed", self.socket.send(Path { remote, local: None }, run, size))
                }
                None => self.counters.dropped("no_relay", run.len().div_ceil(size)),
            }
        }
    }

    fn flush_packets(&mut self) {
        self.counters.dropped("device_refused", self.tun.write(&mut self.output.packets));
    }
}

struct Counters {
    sent: Traffic,
    received: Traffic,
    drops: IntCounterVec,
    peers: IntGauge,
}

struct Traffic {
    packets: IntCounter,
    bytes: IntCounter,
}

impl Counters {
    fn new(metrics: &Metrics) -> Self {
        let packets = metrics.counters("agent_packets_total", "Inner packets.", &["direction"]);
        let bytes = metrics.counters("agent_bytes_total", "Bytes of inner packets.", &["direction"]);
        let traffic = |direction| Traffic {
            packets: packets.with_label_values(&[direction]),
            bytes: bytes.with_label_values(&[direction]),
        };
        Self {
            sent: traffic("sent"),
            received: traffic("received"),
            drops: metrics.counters("agent_dropped_packets_total", "Packets dropped, by reason.", &["reason"]),
            peers: metrics.gauge("agent_peers", "Peers that this member has talked to of late."),
        }
    }

    fn count(&self, traffic: &Traffic, result: Result<usize, Dropped>) {
        match result {
            Ok(0) => {}
            Ok(bytes) => {
                traffic.packets.inc();
                traffic.bytes.inc_by(bytes as u64);
            }
            Err(reason) => self.dropped(reason, 1),
        }
    }

    fn dropped(&self, reason: Dropped, count: usize) {
        if count > 0 {
            self.drops.with_label_values(&[reason]).inc_by(count as u64);
        }
    }
}
