//! One packet thread's loop.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use tokio::sync::{mpsc, watch};
use vpc_platform::packets::{
    Deleted, ReadError,
    inputs::Waker,
    udp::{Path, ReceiveBatch, Socket},
};
use vpc_protocol::{
    datagram::{HEADER_BYTES, Header, MAX_DATAGRAM_BYTES, Type},
    frame,
};
use vpc_types::address::Index;

use super::{
    Command, Counters, Device, DropReason, LinkId, Request, Udp,
    engine::Engine,
    flows::Direction,
    output::Output,
    shards::{Handoff, Origin, Shards},
    uplinks::{Relaying, Uplinks},
};

const TICK: Duration = Duration::from_millis(250);
/// This applies while there is no peer, when only the relays need an occasional probe.
const SLOW_TICK: Duration = Duration::from_secs(1);
/// This applies while there is traffic or an unanswered probe, so that a broken path is detected in time.
const FAST_TICK: Duration = Duration::from_millis(25);
/// A thread stays busy for this long after its last packet, which covers TCP's pauses while a path is broken.
const BUSY: Duration = Duration::from_secs(2);
/// The device is read at most this many times before the socket has its turn.
const READ_BUDGET: usize = 64;

pub struct Worker {
    pub socket: Arc<Socket>,
    pub waker: Waker,
    pub inbox: mpsc::Receiver<Command>,
    pub outbox: mpsc::Sender<Request>,
    pub shards: Shards,
    /// Only the first thread has a prober.
    pub prober: Option<Prober>,
    pub relaying_updates: watch::Receiver<Relaying>,
    pub relaying: Relaying,
    pub engine: Engine,
    pub output: Output,
    pub counters: Counters,
    pub last_packet: Option<Instant>,
}

pub struct Prober {
    uplinks: Uplinks,
    udp: watch::Sender<Vec<(LinkId, Udp)>>,
    relaying_updates: watch::Sender<Relaying>,
}

impl Prober {
    pub fn new(udp: watch::Sender<Vec<(LinkId, Udp)>>, relaying_updates: watch::Sender<Relaying>) -> Self {
        Self { uplinks: Uplinks::default(), udp, relaying_updates }
    }
}

impl Worker {
    pub fn run(mut self, mut device: impl Device) -> anyhow::Result<()> {
        let mut datagrams = ReceiveBatch::default();
        let (mut last_tick, mut last_probe) = (Instant::now(), Instant::now());
        while !self.inbox.is_closed() {
            let is_waiting = self.prober.as_ref().is_some_and(|prober| prober.uplinks.is_waiting());
            let pause = if self.is_busy(last_probe) || is_waiting {
                FAST_TICK
            } else if self.engine.is_alone() {
                SLOW_TICK
            } else {
                TICK
            };
            let limit = pause.saturating_sub(last_probe.elapsed());
            // While the engine awaits services, the host's packets stay in the device's queue.
            let ready = device.wait(!self.engine.awaits_services, limit)?;
            let now = Instant::now();
            let was_busy = self.is_busy(now);
            if ready.waker {
                self.drain_queues(&mut device, now);
            }
            if ready.socket {
                self.read_socket(&mut device, &mut datagrams, now)?;
            }
            if ready.device {
                self.read_device(&mut device, now)?;
            }
            if now - last_probe >= pause {
                last_probe = now;
                self.engine.probe(now, &mut self.output);
                self.probe_relays(now);
            }
            if !was_busy && self.is_busy(now) || now - last_tick >= TICK && self.last_packet > Some(last_tick) {
                self.shards.report_traffic();
            }
            if now - last_tick >= TICK {
                last_tick = now;
                self.counters.dropped(DropReason::UnknownPeer, self.engine.tick(now, &mut self.output));
                self.counters.set_peers(self.engine.peer_count(), self.relaying.uses_websocket());
            }
            self.flush_packets(&mut device);
            self.flush();
        }
        Ok(())
    }

    fn is_busy(&self, now: Instant) -> bool {
        self.last_packet.is_some_and(|last| now - last < BUSY)
    }

    /// Handles only the commands and handoffs that are already queued, so that a busy sender cannot starve other work.
    fn drain_queues(&mut self, device: &mut impl Device, now: Instant) {
        self.waker.clear();
        self.follow_relays(now);
        for _ in 0..self.inbox.len() {
            let Ok(command) = self.inbox.try_recv() else { break };
            self.handle_command(command, device, now);
        }
        for _ in 0..self.shards.handoffs.len() {
            let Ok(handoff) = self.shards.handoffs.try_recv() else { break };
            self.unpack(handoff, device, now);
        }
    }

    fn handle_command(&mut self, command: Command, device: &mut impl Device, now: Instant) {
        match command {
            Command::Address { ranges, index } => {
                self.engine.set_address(ranges, index);
                self.output.own = index;
            }
            Command::Connect { id, binder } => {
                self.change_uplinks(now, |uplinks| uplinks.add(id, *binder));
                self.probe_relays(now);
            }
            Command::Disconnect { id } => self.change_uplinks(now, |uplinks| uplinks.remove(id)),
            Command::Use { id, spool } => self.change_uplinks(now, |uplinks| uplinks.switch_to(id, spool)),
            Command::Frame(frame) => self.unpack(Handoff { origin: Origin::Network(None), frame }, device, now),
            Command::Candidates(candidates) => self.engine.set_candidates(candidates, now),
            Command::Peer { index, introduction } => {
                let dropped = self.engine.add_peer(index, introduction, now, &mut self.output);
                dropped.into_iter().for_each(|reason| self.counters.dropped(reason, 1));
            }
            Command::PeerGone(index) => self.counters.dropped(DropReason::UnknownPeer, self.engine.remove_peer(index)),
            Command::PeerDenied(index) => {
                self.counters.dropped(DropReason::Denied, self.engine.deny_peer(index, now, &mut self.output))
            }
            Command::DenyAll => self.engine.deny_all(&mut self.output),
            Command::Recheck(index) => self.engine.recheck(index, now, &mut self.output),
            Command::Routers(offers) => self.engine.set_routers(&offers),
            Command::Published { open, withdrawn } => self.engine.publish(open, &withdrawn, &mut self.output),
            Command::OnLink(ranges) => self.engine.set_on_link(ranges, &mut self.output),
            // The clock is read again, since `now` may be from before the query was made.
            Command::QueryStatus(query, asker) => {
                let uses_websocket = self.relaying.uses_websocket();
                asker.send(self.engine.engine_status(query, uses_websocket, Instant::now(), &mut self.output)).ok();
            }
        }
    }

    fn unpack(&mut self, Handoff { origin, mut frame }: Handoff, device: &mut impl Device, now: Instant) {
        if frame.is_empty() {
            self.last_packet = Some(now);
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

    fn change_uplinks(&mut self, now: Instant, change: impl FnOnce(&mut Uplinks)) {
        let Some(Prober { uplinks, relaying_updates, .. }) = &mut self.prober else { return };
        change(uplinks);
        relaying_updates.send_replace(uplinks.relaying());
        self.shards.wake_all();
        self.follow_relays(now);
    }

    fn follow_relays(&mut self, now: Instant) {
        if !self.relaying_updates.has_changed().unwrap_or(false) {
            return;
        }
        // The queued datagrams carry the old session ID, so they are sent before the switch.
        self.flush_datagrams();
        let old = std::mem::replace(&mut self.relaying, self.relaying_updates.borrow_and_update().clone());
        self.output.session = self.relaying.session.unwrap_or(0);
        if old.session != self.relaying.session {
            self.engine.is_cut_off = self.relaying.session.is_none();
        }
        if (old.session, old.uses_websocket()) != (self.relaying.session, self.relaying.uses_websocket()) {
            self.engine.reconsider_routes(now);
        }
    }

    fn read_device(&mut self, device: &mut impl Device, now: Instant) -> anyhow::Result<()> {
        for _ in 0..READ_BUDGET {
            match device.read() {
                Ok(packets) => packets.for_each(|packet| self.seal(packet, now)),
                Err(ReadError::Empty) => break,
                Err(ReadError::Gone(name)) => bail!(Deleted(name)),
                Err(ReadError::BadPacket) => self.counters.dropped(DropReason::Malformed, 1),
            }
            if self.output.datagrams.is_worth_sending() {
                self.flush_datagrams();
            }
        }
        Ok(())
    }

    fn seal(&mut self, packet: &[u8], now: Instant) {
        if !self.shards.is_alone()
            && self.engine.addressee(packet).is_some_and(|peer| self.shards.hand_over(peer, Origin::Host, packet))
        {
            return;
        }
        let result = self.engine.seal(packet, now, &mut self.output);
        if result.is_ok_and(|length| length > 0) {
            self.last_packet = Some(now);
        }
        self.counters.count(Direction::Out, result);
    }

    fn read_socket(&mut self, device: &mut impl Device, batch: &mut ReceiveBatch, now: Instant) -> anyhow::Result<()> {
        device.receive_datagrams(batch).context("cannot receive UDP")?;
        for (from, run, size) in batch.runs() {
            run.chunks(size).for_each(|datagram| self.receive(Some(from.remote), datagram, device, now));
        }
        self.flush_packets(device);
        Ok(())
    }

    /// Handles one datagram. `from` is `None` if it came over a WebSocket.
    fn receive(&mut self, from: Option<SocketAddr>, datagram: &[u8], device: &mut impl Device, now: Instant) {
        let result = self.take_datagram(from, datagram, now);
        if result.is_ok_and(|length| length > 0) {
            self.last_packet = Some(now);
        }
        self.counters.count(Direction::In, result);
        if self.output.packets.is_full() {
            self.flush_packets(device);
        }
    }

    fn take_datagram(&mut self, from: Option<SocketAddr>, datagram: &[u8], now: Instant) -> Result<usize, DropReason> {
        let header =
            Header::parse(datagram).filter(|_| datagram.len() <= MAX_DATAGRAM_BYTES).ok_or(DropReason::Malformed)?;
        let is_data = matches!(header.kind, Type::Data | Type::Direct);
        if self.shards.hand_over(if is_data { header.source } else { Index::NONE }, Origin::Network(from), datagram) {
            return Ok(0);
        }
        let direct = match (header.kind, from) {
            (Type::Direct, Some(_)) => from,
            (Type::Data, None) => None,
            (Type::Data, Some(from)) if self.relaying.is_relay(from, header.session) => None,
            (Type::Data, Some(_)) => return Err(DropReason::NotFromRelay),
            (_, None) => return Err(DropReason::Malformed),
            (_, Some(from)) => return self.take_reply(from, header, datagram, now).map(|()| 0),
        };
        self.engine.receive(header, direct, &datagram[HEADER_BYTES..], now, &mut self.output)
    }

    fn take_reply(
        &mut self,
        from: SocketAddr,
        header: Header,
        datagram: &[u8],
        now: Instant,
    ) -> Result<(), DropReason> {
        let uplinks = &mut self.prober.as_mut().ok_or(DropReason::NotFromRelay)?.uplinks;
        if let Some(reply) = uplinks.sender_of(from, header)?.receive(from, datagram, now) {
            self.socket.send(Path { remote: from, local: None }, &reply, reply.len());
        }
        self.probe_relays(now);
        Ok(())
    }

    fn probe_relays(&mut self, now: Instant) {
        let is_busy = self.is_busy(now);
        let Some(Prober { uplinks, udp, .. }) = &mut self.prober else { return };
        uplinks.probe(&self.socket, now, is_busy);
        if !uplinks.report().eq(udp.borrow().iter().copied()) {
            udp.send_replace(uplinks.report().collect());
        }
        if uplinks.has_moved_from(&self.relaying) {
            self.change_uplinks(now, |_| {});
        }
    }

    fn flush(&mut self) {
        self.flush_datagrams();
        self.shards.flush();
        self.counters.dropped(DropReason::QueueFull, std::mem::take(&mut self.shards.lost));
        for request in self.output.requests.drain(..) {
            // A lookup that is lost here times out and is made again.
            self.outbox.try_send(request).ok();
        }
    }

    fn flush_datagrams(&mut self) {
        self.counters.flush();
        for (direct, run, size) in self.output.datagrams.drain() {
            let (lost, reason) = match direct {
                Some(remote) => (self.socket.send(Path { remote, local: None }, run, size), DropReason::SendFailed),
                None => self.relaying.send(&self.socket, run, size),
            };
            self.counters.dropped(reason, lost);
        }
    }

    fn flush_packets(&mut self, device: &mut impl Device) {
        self.counters.flush();
        self.counters.dropped(DropReason::DeviceRefused, device.write(&mut self.output.packets));
    }
}
