//! All that one packet thread decides. It takes packets, datagrams, commands and the time, and does no I/O.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use vpc_auth::proof::PrivateKey;
use vpc_platform::packets::coalesce::WriteBatch;
use vpc_protocol::{
    binder::Datagram,
    control::MAX_PEERS,
    datagram::{HEADER_BYTES, Header, MAX_DATAGRAM_BYTES, Type},
    frame,
};
use vpc_types::{address::Index, occupancy::Occupancy};

use super::{
    command::Command,
    counters::Counters,
    dispatch::{Dispatch, Handover, SharedRouters, Thread},
    drop_reason::DropReason,
    engine::{Engine, Sealed},
    firewall::LocalPolicy,
    flows::Direction,
    inner::Tuple,
    output::{Buffers, Destination, NextHop, Output, Request},
    uplinks::{Carrier, LinkId, Relaying, Udp, Uplinks},
};

pub const TICK: Duration = Duration::from_millis(250);
/// This applies while there is no peer, when only the relays need an occasional probe.
const SLOW_TICK: Duration = Duration::from_secs(1);
/// This applies while there is traffic or an unanswered probe, so that a broken path is detected in time.
const FAST_TICK: Duration = Duration::from_millis(25);
/// A thread stays busy for this long after its last packet, which covers TCP's pauses while a path is broken.
const BUSY: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Settings {
    pub key: PrivateKey,
    pub local_policy: LocalPolicy,
    pub counters: Counters,
    pub routers: SharedRouters,
}

pub struct Datapath {
    engine: Engine,
    output: Output,
    counters: Counters,
    /// Only the first thread probes the relays.
    uplinks: Option<Uplinks>,
    probes: Vec<(SocketAddr, Datagram)>,
    reported: Vec<(LinkId, Udp)>,
    relaying: Relaying,
    has_new_relaying: bool,
    last_packet: Option<Instant>,
    last_probe: Instant,
    last_tick: Instant,
}

impl Buffers {
    pub fn with_offload() -> Self {
        Self(Default::default(), WriteBatch::new(true))
    }
}

impl Drop for Datapath {
    /// The gauges may be shared with members that go on.
    fn drop(&mut self) {
        self.counters.set_peers((0, 0), false);
    }
}

impl Datapath {
    pub fn new(settings: Settings, has_offload: bool, thread: Thread, now: Instant) -> Self {
        let Settings { key, local_policy, counters, routers } = settings;
        Self {
            engine: Engine::new(key, local_policy, Dispatch::new(thread, routers), now),
            output: Output::new(has_offload),
            counters,
            uplinks: (thread.number == 0).then(Uplinks::default),
            probes: Vec::new(),
            reported: Vec::new(),
            relaying: Relaying::default(),
            has_new_relaying: false,
            last_packet: None,
            last_probe: now,
            last_tick: now,
        }
    }

    /// Returns when `poll` is next due. Any input may bring that forward.
    pub fn deadline(&self) -> Instant {
        let is_waiting = self.uplinks.as_ref().is_some_and(Uplinks::is_waiting);
        self.last_probe
            + if self.is_busy(self.last_probe) || is_waiting {
                FAST_TICK
            } else if self.engine.is_alone() {
                SLOW_TICK
            } else {
                TICK
            }
    }

    /// Runs the timers that are due.
    pub fn poll(&mut self, now: Instant) {
        self.release(now);
        if now >= self.deadline() {
            self.last_probe = now;
            self.engine.probe(now, &mut self.output);
            self.probe_relays(now);
            self.uplinks.iter_mut().for_each(|uplinks| uplinks.detect_stall(now));
        }
        if now - self.last_tick >= TICK {
            self.last_tick = now;
            self.counters.dropped(DropReason::UnknownPeer, self.engine.tick(now, &mut self.output));
            self.counters.set_peers(self.engine.peer_count(), self.relaying.uses_websocket());
        }
    }

    pub fn handle_command(&mut self, command: Command, now: Instant) {
        // The command may change what is allowed, so the next packet must not rely on an earlier one's check.
        self.output.packets.close();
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
            Command::Use { id } => self.change_uplinks(now, |uplinks| uplinks.switch_to(id)),
            Command::Carry { id, spool } => self.change_uplinks(now, |uplinks| uplinks.carry(id, spool)),
            Command::Frame(mut frame) => frame::datagrams_in(&mut frame).for_each(|one| self.receive(None, one, now)),
            Command::Candidates(candidates) => self.engine.set_candidates(candidates, now),
            Command::Peer { index, introduction, detour } => {
                self.output.detours.remove(&index);
                self.output.detours.extend(detour.map(|session| (index, session)));
                let dropped = self.engine.add_peer(index, *introduction, now, &mut self.output);
                dropped.into_iter().for_each(|reason| self.counters.dropped(reason, 1));
            }
            Command::PeerGone(index) => {
                self.output.detours.remove(&index);
                self.counters.dropped(DropReason::UnknownPeer, self.engine.remove_peer(index));
            }
            Command::PeerDenied(index) => {
                self.output.detours.remove(&index);
                self.counters.dropped(DropReason::Denied, self.engine.deny_peer(index, now, &mut self.output));
            }
            Command::DenyAll => {
                self.output.detours.clear();
                self.engine.deny_all(&mut self.output);
            }
            Command::EndFlowLog => self.engine.end_flow_log(now, &mut self.output),
            Command::Recheck(index) => self.engine.recheck(index, now, &mut self.output),
            Command::Routers(offers) => self.engine.set_routers(&offers),
            Command::Published { open, withdrawn } => self.engine.publish(*open, &withdrawn, &mut self.output),
            Command::OnLink(ranges) => self.engine.set_on_link(ranges, &mut self.output),
            Command::QueryStatus(query, asker) => {
                // The caller may have read the clock before the query was made.
                let (uses_websocket, now) = (self.relaying.uses_websocket(), now.max(query.since));
                asker.send(self.engine.engine_status(query, uses_websocket, now, &mut self.output)).ok();
            }
        }
    }

    /// Handles a packet from the host, unless another thread must. `asked` is from the last such `Handover`, or 0.
    pub fn seal(&mut self, packet: &mut [u8], asked: usize, now: Instant) -> Option<Handover> {
        match self.engine.seal(packet, asked, now, &mut self.output) {
            Ok(Sealed::ForAnother(handover)) => return Some(handover),
            Ok(Sealed::Sent(packets)) => self.count(Direction::Out, packets, packet.len(), now),
            Err(reason) => self.counters.dropped(reason, 1),
        }
        None
    }

    /// Handles one datagram. `from` is `None` if it came over a WebSocket.
    pub fn receive(&mut self, from: Option<SocketAddr>, datagram: &[u8], now: Instant) {
        let result = self.take_datagram(from, datagram, now);
        self.count_received(result, now);
        self.release(now);
    }

    fn release(&mut self, now: Instant) {
        while self.engine.has_waiting()
            && let Some(result) = self.engine.release(now, &mut self.output)
        {
            self.count_received(result, now);
        }
    }

    fn count_received(&mut self, result: Result<usize, DropReason>, now: Instant) {
        match result {
            Ok(bytes) => self.count(Direction::In, (bytes > 0).into(), bytes, now),
            Err(reason) => self.counters.dropped(reason, 1),
        }
    }

    /// Passes the datagrams for the UDP socket to `send`, in runs of one size. `send` returns how many were lost.
    pub fn send_datagrams(&mut self, mut send: impl FnMut(SocketAddr, &[u8], usize) -> usize) {
        self.counters.flush();
        self.probes.drain(..).for_each(|(to, probe)| _ = send(to, &probe, probe.len()));
        for (Destination { next_hop, probe, .. }, run, size) in self.output.datagrams.drain() {
            let (lost, reason) = match next_hop {
                NextHop::Peer(to) => (send(to, run, size), DropReason::SendFailed),
                NextHop::Relay(session) => match self.relaying.carrier(session) {
                    Some(Carrier::Udp(to)) => (send(*to, run, size), DropReason::SendFailed),
                    Some(Carrier::WebSocket(spool)) => {
                        (run.chunks(size).filter(|datagram| !spool.push(datagram)).count(), DropReason::QueueFull)
                    }
                    None => (run.len().div_ceil(size), DropReason::NoRelay),
                },
            };
            // A probe is meant to fail if it is too large for the link.
            self.counters.dropped(reason, if probe.is_none() { lost } else { 0 });
        }
    }

    /// Passes the packets for the host to `write`, which must drain the batch and return how many the host refused.
    pub fn write_packets(&mut self, write: impl FnOnce(&mut WriteBatch) -> usize) {
        self.counters.flush();
        self.counters.dropped(DropReason::DeviceRefused, write(&mut self.output.packets));
    }

    /// Exchanges the output's buffers, which must be empty, with these.
    pub fn swap_buffers(&mut self, Buffers(datagrams, packets): &mut Buffers) {
        std::mem::swap(&mut self.output.datagrams, datagrams);
        std::mem::swap(&mut self.output.packets, packets);
    }

    /// Adds a packet for the host that has not come from a peer.
    pub fn deliver(&mut self, packet: &[u8]) {
        self.output.packets.push(packet);
    }

    /// Returns whether there is a flow with the member that has the destination. The tuple is as the host sends it.
    pub fn tracks(&self, tuple: Tuple) -> bool {
        self.engine.tracks(tuple)
    }

    pub fn take_requests(&mut self) -> impl Iterator<Item = Request> {
        self.output.requests.drain(..)
    }

    /// Returns the results of the probes to the relays, if they have changed.
    pub fn take_report(&mut self) -> Option<Vec<(LinkId, Udp)>> {
        let uplinks = self.uplinks.as_ref().filter(|uplinks| !uplinks.report().eq(self.reported.iter().copied()))?;
        self.reported = uplinks.report().collect();
        Some(self.reported.clone())
    }

    pub fn occupancy(&self) -> impl Iterator<Item = Occupancy> {
        let detours = Occupancy::of("detours", self.output.detours.len(), MAX_PEERS);
        self.engine.occupancy().chain([detours])
    }

    /// Returns what the other threads must be told with `set_relaying`, if it has changed.
    pub(super) fn take_relaying(&mut self) -> Option<Relaying> {
        std::mem::take(&mut self.has_new_relaying).then(|| self.relaying.clone())
    }

    pub(super) fn set_relaying(&mut self, relaying: Relaying, now: Instant) {
        let old = std::mem::replace(&mut self.relaying, relaying);
        self.output.session = self.relaying.session.unwrap_or(0);
        if old.session != self.relaying.session {
            self.engine.is_cut_off = self.relaying.session.is_none();
        }
        if (old.session, old.uses_websocket()) != (self.relaying.session, self.relaying.uses_websocket()) {
            self.engine.reconsider_routes(now);
        }
    }

    pub(super) fn probes_relays(&self) -> bool {
        self.uplinks.is_some()
    }

    /// Returns whether the host's packets must stay in the device's queue for now.
    pub(super) fn awaits_services(&self) -> bool {
        self.engine.awaits_services
    }

    /// Returns the routers that other threads should ping.
    pub(super) fn take_pings(&mut self) -> impl Iterator<Item = Index> {
        self.output.pings.drain(..)
    }

    pub(super) fn ping(&mut self, router: Index, now: Instant) {
        self.engine.ping(router, now, &mut self.output);
    }

    pub fn has_many_datagrams(&self) -> bool {
        self.output.datagrams.is_worth_sending()
    }

    pub fn has_many_packets(&self) -> bool {
        self.output.packets.is_full()
    }

    pub(super) fn last_packet(&self) -> Option<Instant> {
        self.last_packet
    }

    /// Records that another thread has traffic, during which the relays are probed more often.
    pub(super) fn note_traffic(&mut self, now: Instant) {
        self.last_packet = Some(now);
    }

    pub fn count_drops(&self, reason: DropReason, count: usize) {
        self.counters.dropped(reason, count);
    }

    fn is_busy(&self, now: Instant) -> bool {
        self.last_packet.is_some_and(|last| now - last < BUSY)
    }

    fn count(&mut self, direction: Direction, packets: usize, bytes: usize, now: Instant) {
        if packets > 0 {
            self.last_packet = Some(now);
            self.counters.count(direction, packets, bytes);
        }
    }

    fn change_uplinks(&mut self, now: Instant, change: impl FnOnce(&mut Uplinks)) {
        let Some(uplinks) = &mut self.uplinks else { return };
        change(uplinks);
        let relaying = uplinks.relaying();
        self.set_relaying(relaying, now);
        self.has_new_relaying = true;
    }

    fn take_datagram(&mut self, from: Option<SocketAddr>, datagram: &[u8], now: Instant) -> Result<usize, DropReason> {
        let header =
            Header::parse(datagram).filter(|_| datagram.len() <= MAX_DATAGRAM_BYTES).ok_or(DropReason::Malformed)?;
        let direct = match (header.kind, from) {
            (Type::Direct, Some(_)) => from,
            (Type::Data, None) => None,
            (Type::Data, Some(from)) if self.relaying.is_relay(from, header.session) => {
                self.relaying.note_data(header.session);
                None
            }
            (Type::Data, Some(_)) => return Err(DropReason::NotFromRelay),
            (_, None) => return Err(DropReason::Malformed),
            (_, Some(from)) => {
                let uplinks = self.uplinks.as_mut().ok_or(DropReason::NotFromRelay)?;
                if uplinks.take_reply(from, header, datagram, now, &mut self.probes)? {
                    self.change_uplinks(now, |_| {});
                }
                return Ok(0);
            }
        };
        self.engine.receive(header, direct, &datagram[HEADER_BYTES..], now, &mut self.output)
    }

    fn probe_relays(&mut self, now: Instant) {
        let is_busy = self.is_busy(now);
        self.uplinks.iter_mut().for_each(|uplinks| uplinks.probe(now, is_busy, &mut self.probes));
    }
}
