//! One packet thread's loop. It moves packets between the device, the socket, the other threads and its `Datapath`.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use anyhow::{Context, bail};
use tokio::sync::{mpsc, watch};
use vpc_platform::packets::{
    Deleted, ReadError,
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
    shards::{Handoff, Origin, Shards},
    uplinks::Relaying,
};

/// The device is read at most this many times before the socket has its turn.
const READ_BUDGET: usize = 64;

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
        let (mut datagrams, mut reported_traffic) = (ReceiveBatch::default(), None);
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
                self.read_device(&mut device, now)?;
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
                Origin::Host => self.seal(packet, now),
                Origin::Network(from) => self.receive(from, packet, device, now),
            }
        }
        self.flush_packets(device);
        self.flush_datagrams();
    }

    fn read_device(&mut self, device: &mut impl Device, now: Instant) -> anyhow::Result<()> {
        for _ in 0..READ_BUDGET {
            match device.read() {
                Ok(packets) => packets.for_each(|packet| self.seal(packet, now)),
                Err(ReadError::Empty) => break,
                Err(ReadError::Gone(name)) => bail!(Deleted(name)),
                Err(ReadError::BadPacket) => self.datapath.count_drops(DropReason::Malformed, 1),
            }
            if self.datapath.has_many_datagrams() {
                self.flush_datagrams();
            }
        }
        Ok(())
    }

    fn seal(&mut self, packet: &[u8], now: Instant) {
        if self.shards.is_alone()
            || !self.datapath.addressee(packet).is_some_and(|peer| self.shards.hand_over(peer, Origin::Host, packet))
        {
            self.datapath.seal(packet, now);
        }
    }

    fn read_socket(&mut self, device: &mut impl Device, batch: &mut ReceiveBatch, now: Instant) -> anyhow::Result<()> {
        device.receive_datagrams(batch).context("cannot receive UDP")?;
        for (from, run, size) in batch.runs() {
            run.chunks(size).for_each(|datagram| self.receive(Some(from.remote), datagram, device, now));
        }
        self.flush_packets(device);
        Ok(())
    }

    fn receive(&mut self, from: Option<SocketAddr>, datagram: &[u8], device: &mut impl Device, now: Instant) {
        if self.shards.is_alone()
            || !sender_of(datagram).is_some_and(|peer| self.shards.hand_over(peer, Origin::Network(from), datagram))
        {
            self.datapath.receive(from, datagram, now);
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
