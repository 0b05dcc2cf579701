//! One packet thread's loop. It moves packets between the device, the socket, the other threads and its `Datapath`.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use anyhow::{Context, bail};
use tokio::sync::{mpsc, watch};
use vpc_platform::packets::{
    Class, Deleted, ReadError,
    inputs::Waker,
    udp::{Path, ReceiveBatch, Socket},
};
use vpc_protocol::{
    datagram::{Header, MAX_DATAGRAM_BYTES, Type},
    frame,
};
use vpc_types::address::Index;

use super::{
    Command, Device, DropReason, LinkId, Request, Udp,
    datapath::{Datapath, TICK},
    dispatch::{Handover, owner_of},
    shards::{Handoff, Origin, Shards},
    uplinks::Relaying,
};

/// A queue of the device is read at most this many times before the other inputs have their turn.
const READS_PER_TURN: usize = 64;
/// A turn also ends after this many bytes. Long turns let the ACKs of a bulk flow go in batches.
const TURN_BYTES: usize = 480_000;
/// Small flows are served after this many bytes of a bulk flow's turn, which is about one superpacket.
const SLICE_BYTES: usize = 48_000;

pub struct Worker {
    pub socket: Arc<Socket>,
    pub waker: Waker,
    pub inbox: mpsc::Receiver<Command>,
    pub outbox: mpsc::Sender<Request>,
    pub shards: Shards,
    pub udp: watch::Sender<Vec<(LinkId, Udp)>>,
    pub relaying: watch::Sender<Relaying>,
    pub relaying_updates: watch::Receiver<Relaying>,
    pub datapath: Datapath,
}

impl Worker {
    pub fn run(mut self, mut device: impl Device) -> anyhow::Result<()> {
        let (mut datagrams, mut reported_traffic) = (<[ReceiveBatch; 2]>::default(), None);
        while !self.inbox.is_closed() {
            let limit = self.datapath.deadline().saturating_duration_since(Instant::now());
            let ready = device.wait(!self.datapath.awaits_services(), limit)?;
            let now = Instant::now();
            if ready.waker {
                self.drain_queues(&mut device, now);
            }
            if ready.socket {
                self.read_socket(&mut device, &mut datagrams, now)?;
            }
            if ready.device {
                self.read_device(&mut device, Class::Small, TURN_BYTES, now)?;
            }
            if ready.bulk_device {
                self.read_bulk_device(&mut device, &mut datagrams[1], now)?;
            }
            self.datapath.poll(now);
            if self.datapath.last_packet() == Some(now) && reported_traffic.is_none_or(|last| now - last >= TICK) {
                reported_traffic = Some(now);
                self.shards.report_traffic();
            }
            self.flush_packets(&mut device);
            self.flush();
        }
        Ok(())
    }

    /// Handles only the commands and handoffs that are already queued, so that a busy sender cannot starve other work.
    fn drain_queues(&mut self, device: &mut impl Device, now: Instant) {
        self.waker.clear();
        if !self.datapath.probes_relays() && self.relaying_updates.has_changed().unwrap_or(false) {
            self.datapath.set_relaying(self.relaying_updates.borrow_and_update().clone(), now);
        }
        for _ in 0..self.inbox.len() {
            match self.inbox.try_recv() {
                Ok(Command::Frame(frame)) => self.unpack(Handoff { origin: Origin::Network(None), frame }, device, now),
                Ok(command) => self.datapath.handle_command(command, now),
                Err(_) => break,
            }
            self.share_relaying();
        }
        for _ in 0..self.shards.handoffs.len() {
            let Ok(handoff) = self.shards.handoffs.try_recv() else { break };
            self.unpack(handoff, device, now);
        }
    }

    fn unpack(&mut self, Handoff { origin, mut frame }: Handoff, device: &mut impl Device, now: Instant) {
        if frame.is_empty() {
            self.datapath.note_traffic(now);
        }
        for packet in frame::datagrams_in(&mut frame) {
            match origin {
                Origin::Host(asked) => self.seal(packet, asked, now),
                Origin::Pings => {
                    packet.first_chunk().into_iter().for_each(|it| self.datapath.ping(Index::from_bytes(*it), now))
                }
                Origin::Network(from) => self.receive(from, packet, device, now),
            }
        }
        self.flush_packets(device);
        self.flush_datagrams();
    }

    /// Reads one of the device's queues, until it is empty or has given `budget` bytes. Returns how many it gave.
    fn read_device(
        &mut self,
        device: &mut impl Device,
        class: Class,
        budget: usize,
        now: Instant,
    ) -> anyhow::Result<usize> {
        let mut bytes = 0;
        for _ in 0..READS_PER_TURN {
            let seal = |packet: &mut [u8]| {
                bytes += packet.len();
                self.seal(packet, 0, now);
            };
            match device.read(class, seal) {
                Ok(()) => {}
                Err(ReadError::Empty) => break,
                Err(ReadError::Gone(name)) => bail!(Deleted(name)),
                Err(ReadError::BadPacket) => self.datapath.count_drops(DropReason::Malformed, 1),
            }
            if self.datapath.has_many_datagrams() {
                self.flush_datagrams();
            }
            if bytes >= budget {
                break;
            }
        }
        Ok(bytes)
    }

    fn read_bulk_device(
        &mut self,
        device: &mut impl Device,
        spare: &mut ReceiveBatch,
        now: Instant,
    ) -> anyhow::Result<()> {
        for _ in 0..TURN_BYTES / SLICE_BYTES {
            if self.read_device(device, Class::Bulk, SLICE_BYTES, now)? < SLICE_BYTES {
                break;
            }
            self.serve_small_flows(device, spare, now)?;
        }
        Ok(())
    }

    /// Lets the small flows through in the middle of a bulk flow's turn.
    fn serve_small_flows(
        &mut self,
        device: &mut impl Device,
        spare: &mut ReceiveBatch,
        now: Instant,
    ) -> anyhow::Result<()> {
        let ready = device.small_flows()?;
        if ready.socket {
            device.receive_datagrams(true, spare).context("cannot receive UDP")?;
            spare.runs().for_each(|(from, run, size)| self.receive_run(from, run, size, device, now));
            self.flush_packets(device);
        }
        if ready.device && !self.datapath.awaits_services() {
            self.read_device(device, Class::Small, SLICE_BYTES, now)?;
        }
        if ready.socket || ready.device {
            self.flush_datagrams();
        }
        Ok(())
    }

    fn seal(&mut self, packet: &mut [u8], asked: usize, now: Instant) {
        if let Some(Handover { thread, asked }) = self.datapath.seal(packet, asked, now) {
            self.shards.hand_over(thread, Origin::Host(asked), packet);
        }
    }

    fn read_socket(
        &mut self,
        device: &mut impl Device,
        [batch, spare]: &mut [ReceiveBatch; 2],
        now: Instant,
    ) -> anyhow::Result<()> {
        device.receive_datagrams(false, batch).context("cannot receive UDP")?;
        let (may_be_interrupted, mut bytes) = (batch.may_be_interrupted, 0);
        for (from, run, size) in batch.runs() {
            if may_be_interrupted && bytes >= SLICE_BYTES {
                bytes = 0;
                self.serve_small_flows(device, spare, now)?;
            }
            self.receive_run(from, run, size, device, now);
            bytes += run.len();
        }
        self.flush_packets(device);
        Ok(())
    }

    fn receive_run(&mut self, from: Path, run: &[u8], size: usize, device: &mut impl Device, now: Instant) {
        run.chunks(size).for_each(|datagram| self.receive(Some(from.remote), datagram, device, now));
    }

    fn receive(&mut self, from: Option<SocketAddr>, datagram: &[u8], device: &mut impl Device, now: Instant) {
        let thread = self.shards.thread();
        match (thread.count > 1).then(|| sender_of(datagram)).flatten().filter(|peer| !thread.owns(*peer)) {
            Some(peer) => self.shards.hand_over(owner_of(peer, thread.count), Origin::Network(from), datagram),
            None => self.datapath.receive(from, datagram, now),
        }
        if self.datapath.has_many_packets() {
            self.flush_packets(device);
        }
    }

    fn share_relaying(&mut self) {
        if let Some(relaying) = self.datapath.take_relaying() {
            self.relaying.send_replace(relaying);
            self.shards.wake_all();
        }
    }

    fn flush(&mut self) {
        self.share_relaying();
        self.flush_datagrams();
        for router in self.datapath.take_pings() {
            self.shards.hand_over(owner_of(router, self.shards.thread().count), Origin::Pings, &router.to_bytes());
        }
        self.shards.flush();
        self.datapath.count_drops(DropReason::QueueFull, std::mem::take(&mut self.shards.lost));
        for request in self.datapath.take_requests() {
            // A lookup that is lost here times out and is made again.
            self.outbox.try_send(request).ok();
        }
        if let Some(report) = self.datapath.take_report() {
            self.udp.send_replace(report);
        }
    }

    fn flush_datagrams(&mut self) {
        self.datapath.send_datagrams(|remote, run, size| self.socket.send(Path { remote, local: None }, run, size));
    }

    fn flush_packets(&mut self, device: &mut impl Device) {
        self.datapath.write_packets(|packets| device.write(packets));
    }
}

/// Returns the peer that sent a datagram, or `Index::NONE` for a relay's own.
fn sender_of(datagram: &[u8]) -> Option<Index> {
    let header = Header::parse(datagram).filter(|_| datagram.len() <= MAX_DATAGRAM_BYTES)?;
    Some(if matches!(header.kind, Type::Data | Type::Direct) { header.source } else { Index::NONE })
}
