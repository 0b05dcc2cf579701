//! The agent's packet loop. It has a thread of its own, and shares no lock with the control side.

mod counters;
mod device;
mod engine;
mod peer;

use std::{
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use prometheus::IntCounter;
use tokio::sync::{mpsc, watch};

use self::engine::{Dropped, Engine, Output};
pub use self::{
    counters::{Counters, Drops},
    device::{Device, TunDevice},
    engine::Request,
};
use crate::{
    auth::proof::{MacKey, PrivateKey},
    io::{
        poll::Waker,
        tun::ReadError,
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
    pub received: IntCounter,
    /// The session whose UDP address the relay has confirmed of late.
    pub bound: watch::Receiver<Option<u32>>,
}

impl Packets {
    pub async fn send(&self, command: Command) {
        self.commands.send(command).await.ok();
        self.waker.wake();
    }
}

/// `open` runs on the loop's thread, and is given what the device must wait for besides its own packets.
pub fn start<D: Device>(
    open: impl FnOnce([BorrowedFd; 2]) -> anyhow::Result<D> + Send + 'static,
    counters: Counters,
    key: PrivateKey,
    udp_offload: bool,
    metrics: &Metrics,
    tasks: &mut Tasks,
) -> anyhow::Result<Packets> {
    let socket = ListenAddr::Everywhere(0).udp().and_then(|socket| Socket::new(socket, udp_offload, metrics));
    let (socket, waker) = (socket.context("cannot open a UDP socket")?, Arc::new(Waker::new()?));
    let (commands, inbox) = mpsc::channel(MAX_QUEUED_COMMANDS);
    let (outbox, requests) = mpsc::channel(2 * MAX_PEERS);
    let bound = watch::Sender::new(None);
    let handle = Packets {
        commands,
        waker: waker.clone(),
        requests,
        received: counters.received_packets(),
        bound: bound.subscribe(),
    };
    tasks.spawn_thread("packets", move || {
        let device = open([waker.as_fd(), socket.as_fd()])?;
        let (engine, output) = (Engine::new(key), Output::new(device.has_offload()));
        counters.tun_offload.set(device.has_offload().into());
        Loop { socket, waker, inbox, outbox, bound, engine, binder: None, output, counters }.run(device)
    })?;
    Ok(handle)
}

struct Loop {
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
    fn run(mut self, mut device: impl Device) -> anyhow::Result<()> {
        let mut datagrams = ReceiveBatch::default();
        let mut next_tick = Instant::now();
        loop {
            let sources = [self.waker.as_fd(), self.socket.as_fd()];
            let [woken, from_relay, from_host] =
                device.wait(sources, next_tick.saturating_duration_since(Instant::now()))?;
            let now = Instant::now();
            if woken {
                self.waker.clear();
                while let Ok(command) = self.inbox.try_recv() {
                    self.obey(command, now);
                }
            }
            if from_relay {
                self.read_socket(&mut device, &mut datagrams, now)?;
            }
            if from_host {
                self.read_device(&mut device, now)?;
            }
            if now >= next_tick {
                next_tick = now + TICK;
                self.counters.dropped("unknown_peer", self.engine.tick(now, &mut self.output));
                self.counters.set_peers(self.engine.peer_count());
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

    fn read_device(&mut self, device: &mut impl Device, now: Instant) -> anyhow::Result<()> {
        for _ in 0..READ_BUDGET {
            let packets = match device.read() {
                Ok(packets) => packets,
                Err(ReadError::Empty) => break,
                Err(ReadError::Gone(name)) => bail!("the device {name} was deleted"),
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

    fn read_socket(&mut self, device: &mut impl Device, batch: &mut ReceiveBatch, now: Instant) -> anyhow::Result<()> {
        for (from, run, size) in self.socket.receive(batch).context("cannot receive UDP")? {
            for datagram in run.chunks(size) {
                let result = self.take_datagram(from.remote, datagram, now);
                self.counters.count(&self.counters.received, result);
                if self.output.packets.is_full() {
                    self.flush_packets(device);
                }
            }
        }
        self.flush_packets(device);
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

    fn flush_packets(&mut self, device: &mut impl Device) {
        self.counters.dropped("device_refused", device.write(&mut self.output.packets));
    }
}
