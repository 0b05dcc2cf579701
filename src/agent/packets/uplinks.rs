//! The packet path's side of the connections to relays. It does no I/O.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use vpc_protocol::{
    binder::{Binder, Datagram},
    datagram::Header,
    path_monitor::{Health, Pace},
};
use vpc_transport::spool::Spool;

use super::DropReason;

/// A relay must have delivered no data for this long to count as stalled.
const SILENT_FOR: Duration = Duration::from_millis(75);

/// Identifies one connection to a relay. It is unique for the life of the process.
pub type LinkId = u64;

/// The results of the UDP probes to one relay.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Udp {
    pub health: Health,
    /// The relay has stopped answering for a moment, during which another has answered.
    pub is_stalled: bool,
    pub round_trip: Option<Duration>,
    /// This changes whenever our address does.
    pub moves: u32,
}

/// All that a packet thread needs in order to use the relays. Only the first thread probes them.
#[derive(Clone, Default)]
pub struct Relaying {
    /// Datagrams must carry this ID, which is that of our session at the relay in use.
    pub session: Option<u32>,
    carriers: Vec<(u32, Carrier)>,
    /// Any connected relay may deliver datagrams, so that none is lost while the others learn of a switch.
    senders: Vec<(SocketAddr, u32)>,
    has_delivered: Arc<AtomicBool>,
}

/// How datagrams get to one relay.
#[derive(Clone)]
pub enum Carrier {
    Udp(SocketAddr),
    WebSocket(Arc<Spool>),
}

impl Relaying {
    pub fn uses_websocket(&self) -> bool {
        matches!(self.session.and_then(|session| self.carrier(session)), Some(Carrier::WebSocket(_)))
    }

    pub fn is_relay(&self, from: SocketAddr, session: u32) -> bool {
        self.senders.contains(&(from, session))
    }

    /// Records that a relay has delivered data, on whichever thread.
    pub fn note_data(&self, session: u32) {
        // Reading first keeps the threads from writing to one cache line for every datagram.
        if self.session == Some(session) && !self.has_delivered.load(Relaxed) {
            self.has_delivered.store(true, Relaxed);
        }
    }

    pub fn carrier(&self, session: u32) -> Option<&Carrier> {
        self.carriers.iter().find(|(known, _)| *known == session).map(|(_, carrier)| carrier)
    }
}

#[derive(Default)]
pub struct Uplinks {
    uplinks: Vec<Uplink>,
    in_use: Option<LinkId>,
    /// Whether the relay in use has delivered data since the last look, and when it was last found to have.
    has_delivered: Arc<AtomicBool>,
    last_data: Option<Instant>,
}

struct Uplink {
    id: LinkId,
    binder: Binder,
    /// If this is set, datagrams go over the relay's WebSocket.
    spool: Option<Arc<Spool>>,
    is_stalled: bool,
}

impl Uplinks {
    pub fn add(&mut self, id: LinkId, binder: Binder) {
        // A vector would start with room for four, and a gateway has one of these for each device.
        self.uplinks.reserve_exact(1);
        self.uplinks.push(Uplink { id, binder, spool: None, is_stalled: false });
    }

    pub fn remove(&mut self, id: LinkId) {
        self.uplinks.retain(|uplink| uplink.id != id);
        self.in_use.take_if(|used| *used == id);
    }

    pub fn switch_to(&mut self, id: LinkId) {
        self.in_use = Some(id);
    }

    pub fn carry(&mut self, id: LinkId, spool: Option<Arc<Spool>>) {
        if let Some(uplink) = self.uplinks.iter_mut().find(|uplink| uplink.id == id) {
            uplink.spool = spool;
        }
    }

    pub fn relaying(&self) -> Relaying {
        let carrier = |Uplink { binder, spool, .. }: &Uplink| {
            Some((binder.session, spool.clone().map(Carrier::WebSocket).or(binder.relay().map(Carrier::Udp))?))
        };
        let binders = self.uplinks.iter().map(|uplink| &uplink.binder);
        Relaying {
            session: self.used().map(|uplink| uplink.binder.session),
            has_delivered: self.has_delivered.clone(),
            carriers: self.uplinks.iter().filter_map(carrier).collect(),
            senders: binders
                .flat_map(|binder| binder.candidates().iter().map(|from| (*from, binder.session)))
                .collect(),
        }
    }

    /// Handles a relay's reply to a probe, and queues the answer if it needs one. Returns whether the relay's UDP address
    /// has changed.
    pub fn take_reply(
        &mut self,
        from: SocketAddr,
        header: Header,
        datagram: &[u8],
        now: Instant,
        probes: &mut Vec<(SocketAddr, Datagram)>,
    ) -> Result<bool, DropReason> {
        let sender = self.uplinks.iter_mut().find(|uplink| uplink.binder.expects(from, header.session));
        let Uplink { binder, is_stalled, .. } = sender.ok_or(DropReason::NotFromRelay)?;
        let before = binder.relay();
        probes.extend(binder.receive(from, datagram, now).map(|answer| (from, answer)));
        *is_stalled &= binder.monitor().stalled_since(now).is_some();
        Ok(binder.relay() != before)
    }

    /// Queues the probes that are due. While the relay in use is late, the others are probed as urgently, so that one has
    /// proved itself by the time that it is needed.
    pub fn probe(&mut self, now: Instant, is_busy: bool, probes: &mut Vec<(SocketAddr, Datagram)>) {
        let is_late = self
            .used()
            .is_some_and(|used| used.binder.health() == Health::Works && used.binder.monitor().is_overdue(now));
        for Uplink { id, binder, .. } in &mut self.uplinks {
            let pace = if is_busy && (is_late || self.in_use == Some(*id)) { Pace::Urgent } else { Pace::Idle };
            probes.extend(binder.probes(now, pace));
        }
    }

    /// Marks the relay in use as stalled if it has been silent while another has answered. If none answers, the fault is
    /// more likely our own. A relay that is merely overloaded still delivers data.
    pub fn detect_stall(&mut self, now: Instant) {
        if self.has_delivered.swap(false, Relaxed) {
            self.last_data = Some(now);
        }
        let since = self.used().and_then(|used| used.binder.monitor().stalled_since(now));
        let Some(since) = since.filter(|_| self.last_data.is_none_or(|last| now - last >= SILENT_FOR)) else { return };
        let has_standby = self.uplinks.iter().any(|uplink| uplink.binder.has_worked_since(since));
        for uplink in self.uplinks.iter_mut().filter(|uplink| self.in_use == Some(uplink.id)) {
            uplink.is_stalled |= has_standby;
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.uplinks.iter().any(|uplink| uplink.binder.monitor().is_waiting())
    }

    pub fn report(&self) -> impl Iterator<Item = (LinkId, Udp)> {
        self.uplinks.iter().map(|&Uplink { id, ref binder, is_stalled, .. }| {
            (id, Udp { health: binder.health(), is_stalled, round_trip: binder.round_trip(), moves: binder.moves() })
        })
    }

    fn used(&self) -> Option<&Uplink> {
        self.uplinks.iter().find(|uplink| self.in_use == Some(uplink.id))
    }
}
