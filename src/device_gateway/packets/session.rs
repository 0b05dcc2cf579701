//! The WireGuard session with one device, around boringtun's protocol core. It does no I/O.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use boringtun::noise::{Tunn, TunnResult};
use vpc_platform::packets::udp::SendBatch;
use vpc_protocol::{
    datagram::{MTU, WIREGUARD_BYTES},
    devices::{Activity, Device},
    envelope::Envelope,
};

use super::relays::Way;
use crate::meters::DeviceMeters;

pub const TICK: Duration = Duration::from_millis(250);
const HANDSHAKE_BYTES: usize = 148;
const RESPONSE: u8 = 2;
const DATA: u8 = 4;
/// WireGuard itself uses no key for longer than this.
const SILENCE_LIMIT: Duration = Duration::from_secs(180);
/// This allows for four attempts at a handshake.
const UNCONFIRMED_LIMIT: Duration = Duration::from_secs(20);
/// A device answers any packet within 10 s, if only with a keepalive.
const ANSWER_OVERDUE: Duration = Duration::from_secs(13);
/// A file has the device send a keepalive every 25 s.
const KEEPALIVE_OVERDUE: Duration = Duration::from_secs(60);
/// WireGuard takes no more initiations from one peer than this allows.
const INITIATION_INTERVAL: Duration = Duration::from_millis(20);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Where a session's messages go: the batch, and the relay's address with the envelope, if there is a relay.
pub struct Outlet<'a> {
    pub batch: &'a mut SendBatch<(SocketAddr, Envelope)>,
    pub to: Option<(SocketAddr, Envelope)>,
}

pub struct Session {
    pub device: Arc<Device>,
    pub way: Way,
    tunnel: Box<Tunn>,
    /// The index in our last response. The first data under it completes the handshake.
    awaited_index: Option<u32>,
    /// This is `None` until a handshake is complete. An initiation alone may be a replay.
    meters: Option<DeviceMeters>,
    activity: Activity,
    /// What the relays and the metrics were last told, and when.
    reported: ((i64, u64, u64), Option<Way>, Instant),
    last_heard: Instant,
    unanswered_since: Option<Instant>,
    last_initiation: Option<Instant>,
}

/// What an authentic message has brought.
pub struct Opened {
    /// The length of its packet, if it has one.
    pub packet: Option<usize>,
    pub completes_handshake: bool,
}

impl Outlet<'_> {
    /// Queues the message that `write` makes, if it makes one, and returns its length.
    #[inline]
    pub fn send(&mut self, room: usize, write: impl FnOnce(&mut [u8]) -> TunnResult<'_>) -> Option<usize> {
        let to @ (_, envelope) = self.to?;
        let datagram = self.batch.reserve(envelope.bytes() + room.max(HANDSHAKE_BYTES));
        let TunnResult::WriteToNetwork(message) = write(&mut datagram[envelope.bytes()..]) else { return None };
        let length = message.len();
        envelope.write(datagram);
        self.batch.commit(envelope.bytes() + length, to);
        Some(length)
    }

    pub fn send_copy(&mut self, message: &[u8]) {
        self.send(message.len(), |room| {
            room[..message.len()].copy_from_slice(message);
            TunnResult::WriteToNetwork(&mut room[..message.len()])
        });
    }
}

impl Session {
    pub fn new(device: Arc<Device>, way: Way, tunnel: Tunn, now: Instant) -> Self {
        Self {
            activity: Activity { name: device.name.clone(), ..Activity::default() },
            device,
            way,
            tunnel: Box::new(tunnel),
            awaited_index: None,
            meters: None,
            reported: ((0, 0, 0), None, now),
            last_heard: now,
            unanswered_since: None,
            last_initiation: None,
        }
    }

    pub fn is_confirmed(&self) -> bool {
        self.meters.is_some()
    }

    pub fn has_ended(&self, now: Instant) -> bool {
        now - self.last_heard >= if self.is_confirmed() { SILENCE_LIMIT } else { UNCONFIRMED_LIMIT }
    }

    pub fn answers(&self, now: Instant) -> bool {
        now - self.last_heard < KEEPALIVE_OVERDUE
            && self.unanswered_since.is_none_or(|since| now - since < ANSWER_OVERDUE)
    }

    pub fn initiate(&mut self, outlet: &mut Outlet) {
        outlet.send(HANDSHAKE_BYTES, |room| self.tunnel.format_handshake_initiation(room, true));
    }

    /// Answers an initiation, and returns whether it was a sound one.
    pub fn respond(&mut self, initiation: &[u8], outlet: &mut Outlet, now: Instant) -> bool {
        let mut room = [0; HANDSHAKE_BYTES];
        if self.last_initiation.is_some_and(|last| now - last < INITIATION_INTERVAL) {
            return false;
        }
        let TunnResult::WriteToNetwork(response) = self.tunnel.decapsulate(None, initiation, &mut room) else {
            return false;
        };
        self.awaited_index = response[4..].first_chunk().map(|index| u32::from_le_bytes(*index));
        self.last_initiation = Some(now);
        outlet.send_copy(response);
        true
    }

    /// Opens any other message into `room`, which must be no shorter. Returns `None` unless it proves that the device has
    /// just sent it. What it calls for is left to `confirm`.
    #[inline]
    pub fn open(&mut self, index: u32, message: &[u8], room: &mut [u8], now: Instant) -> Option<Opened> {
        let packet = match (self.tunnel.decapsulate(None, message, room), message[0]) {
            (TunnResult::WriteToTunnelV4(packet, _) | TunnResult::WriteToTunnelV6(packet, _), _) => Some(packet.len()),
            (TunnResult::Done, DATA) | (TunnResult::WriteToNetwork(_), RESPONSE) => None,
            _ => return None,
        };
        (self.last_heard, self.unanswered_since) = (now, None);
        self.activity.sent_bytes += packet.unwrap_or(0) as u64;
        let completes_handshake =
            message[0] == RESPONSE || self.awaited_index.take_if(|it| *it == index).is_some() || !self.is_confirmed();
        Some(Opened { packet, completes_handshake })
    }

    /// Records a complete handshake. It sends the packets that have waited for one, and a keepalive, without which a
    /// device that has responded may not use the new keys.
    pub fn confirm(&mut self, unix_time: i64, meters: impl FnOnce() -> DeviceMeters, outlet: &mut Outlet) {
        self.activity.last_handshake = unix_time;
        self.meters.get_or_insert_with(meters).last_handshake.set(unix_time);
        outlet.send(WIREGUARD_BYTES, |room| self.tunnel.encapsulate(&[], room));
        // Given an empty datagram, boringtun returns its next queued packet.
        while outlet.send(MTU + WIREGUARD_BYTES, |room| self.tunnel.decapsulate(None, &[], room)).is_some() {}
    }

    /// Sends a packet of at most `MTU` bytes.
    #[inline]
    pub fn seal(&mut self, packet: &[u8], outlet: &mut Outlet, now: Instant) {
        self.unanswered_since.get_or_insert(now);
        self.activity.received_bytes += packet.len() as u64;
        outlet.send(packet.len() + WIREGUARD_BYTES, |room| self.tunnel.encapsulate(packet, room));
    }

    pub fn tick(&mut self, outlet: &mut Outlet) {
        outlet.send(HANDSHAKE_BYTES, |room| self.tunnel.update_timers(room));
    }

    /// Returns whether the relays should hear of the session now. A new way is urgent, and more bytes are not.
    pub fn has_news(&self, now: Instant) -> bool {
        let (figures, way, at) = &self.reported;
        self.is_confirmed()
            && (way.as_ref() != Some(&self.way) || *figures != self.figures() && now - *at >= REPORT_INTERVAL)
    }

    pub fn has_unreported_handshake(&self) -> bool {
        self.reported.0.0 != self.activity.last_handshake
    }

    /// Brings the metrics up to date, and returns what to tell the relays.
    pub fn report(&mut self, now: Instant) -> &Activity {
        let new = (self.figures(), Some(self.way.clone()), now);
        let ((_, sent, received), ..) = std::mem::replace(&mut self.reported, new);
        if let Some(meters) = &self.meters {
            meters.sent_bytes.inc_by(self.activity.sent_bytes - sent);
            meters.received_bytes.inc_by(self.activity.received_bytes - received);
        }
        &self.activity
    }

    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    fn figures(&self) -> (i64, u64, u64) {
        (self.activity.last_handshake, self.activity.sent_bytes, self.activity.received_bytes)
    }
}
