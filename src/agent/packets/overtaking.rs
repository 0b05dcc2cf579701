//! Keeps a small flow's datagrams from getting too far ahead of the same peer's bulk flows. It does no I/O.
//!
//! boringtun takes a datagram for a replay once one that is 1,024 later has been opened. So a datagram that overtook
//! more than that many would have them all dropped.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    time::{Duration, Instant},
};

use boringtun::noise::{Packet, Tunn};
use vpc_platform::packets::Class;

const MAX_LEAD: u64 = 960;
/// Bulk datagrams may be waiting for this long after the last was opened, since the thread itself may have been stopped.
const BULK_LINGERS: Duration = Duration::from_secs(1);
/// Waiting ends once no bulk datagram has come for this long meanwhile.
const PATIENCE: Duration = Duration::from_millis(20);
/// Beyond this many, waiting datagrams are opened whatever their lead.
const MAX_WAITING: usize = 64;

/// A WireGuard message, with its source address if it came directly.
pub type Waiting = (Option<SocketAddr>, Class, Vec<u8>);

#[derive(Default)]
pub struct Overtaking {
    /// The session and the counter of the last bulk datagram, and when it was opened.
    last_bulk: Option<((u32, u64), Instant)>,
    waiting: VecDeque<Waiting>,
    waiting_since: Option<Instant>,
}

impl Overtaking {
    pub fn note_bulk(&mut self, message: &[u8], now: Instant) {
        self.last_bulk = position(message).map(|position| (position, now));
        self.waiting_since = self.waiting_since.map(|_| now);
    }

    /// Returns whether the message has been kept for later. GRO can put even a bulk flow's in the wrong socket.
    pub fn holds(&mut self, from: Option<SocketAddr>, class: Class, message: &[u8], now: Instant) -> bool {
        let must_wait = class == Class::Small && !self.waiting.is_empty() || self.is_too_early(message, now);
        self.waiting.extend(must_wait.then(|| (from, class, message.to_vec())));
        self.waiting_since = self.waiting_since.or(must_wait.then_some(now));
        must_wait
    }

    /// Returns the next message that need wait no longer.
    pub fn release(&mut self, now: Instant) -> Option<Waiting> {
        if self.waiting_since.is_some_and(|since| now - since >= PATIENCE) {
            self.last_bulk = None;
        }
        let (.., next) = self.waiting.front()?;
        let is_due = self.waiting.len() > MAX_WAITING || !self.is_too_early(next, now);
        self.waiting_since.take_if(|_| is_due && self.waiting.len() == 1);
        is_due.then(|| self.waiting.pop_front())?
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    fn is_too_early(&self, message: &[u8], now: Instant) -> bool {
        let Some(((session, bulk), _)) = self.last_bulk.filter(|(_, opened)| now - *opened < BULK_LINGERS) else {
            return false;
        };
        position(message)
            .is_some_and(|(own_session, counter)| own_session == session && counter.saturating_sub(bulk) > MAX_LEAD)
    }
}

/// Returns the session and the counter of a data message.
fn position(message: &[u8]) -> Option<(u32, u64)> {
    let Ok(Packet::PacketData(data)) = Tunn::parse_incoming_packet(message) else { return None };
    Some((data.receiver_idx, u64::from_le_bytes(*message[8..].first_chunk()?)))
}
