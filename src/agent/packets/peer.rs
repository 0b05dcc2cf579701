//! The WireGuard session with one peer, around boringtun's protocol core.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use boringtun::noise::{Tunn, TunnResult, errors::WireGuardError};
use vpc_auth::{proof::PrivateKey, random_bytes};
use vpc_protocol::datagram::{MAX_DATAGRAM_BYTES, MTU, WIREGUARD_BYTES};
use vpc_types::{
    address::{Index, Ranges},
    key::PublicKey,
};

use super::{
    DropReason,
    output::{Output, Request},
    reassembly::Reassembly,
    route::{Outgoing, Route, SendPath},
    silence::{Silence, Step},
    tail::Tail,
};

/// WireGuard's own 5 s would stall every connection whose first handshake is lost. This interval doubles up to 4 s,
/// since a reply is valid only for the last two attempts.
const HANDSHAKE_RETRY: Duration = Duration::from_secs(1);
const HANDSHAKE_BYTES: usize = 148;

pub struct Peer {
    pub key: PublicKey,
    /// Traffic and requested pings update this, but path probes do not.
    pub last_used: Instant,
    pub route: Route,
    pub pieces: Reassembly,
    pub silence: Silence,
    pub tail: Tail,
    index: Index,
    tunnel: Box<Tunn>,
    /// This is set while boringtun queues packets until there is a session.
    pub waiting: bool,
    last_initiation: Option<Instant>,
    /// This counts the handshake initiations since a session last worked.
    attempts: u32,
}

impl Peer {
    pub fn new(own: &PrivateKey, index: Index, key: PublicKey, now: Instant) -> Self {
        // The index is random, so that datagrams of a session from before a restart can be told from forgeries.
        let local_index = u32::from_ne_bytes(random_bytes()) >> 8;
        let tunnel = Box::new(Tunn::new(own.0.clone(), key.0.into(), None, None, local_index, None));
        Self {
            key,
            last_used: now,
            route: Route::new(now),
            pieces: Reassembly::default(),
            silence: Silence::default(),
            tail: Tail::default(),
            index,
            tunnel,
            waiting: false,
            last_initiation: None,
            attempts: 0,
        }
    }

    pub fn seal(&mut self, packet: &[u8], now: Instant, output: &mut Output) {
        self.last_used = now;
        self.silence.sent(now);
        self.tail.sent(packet, self.silence.duration(now));
        if self.route.holds(packet, now) {
            return;
        }
        let room = (packet.len() + WIREGUARD_BYTES).max(HANDSHAKE_BYTES);
        let sent =
            output.send(self.index, self.route.send_path(), room, |buffer| self.tunnel.encapsulate(packet, buffer));
        if sent.is_none_or(|kind| !is_data(kind)) {
            self.waiting = true;
            self.last_initiation = sent.map(|_| now).or(self.last_initiation);
        }
    }

    /// Decrypts a datagram into the output's next packet, and returns that packet's length and source. The caller
    /// commits it. Under load, WireGuard binds its handshake cookie to `cookie_address`.
    pub fn open(
        &mut self,
        cookie_address: IpAddr,
        datagram: &[u8],
        output: &mut Output,
    ) -> Result<Option<(usize, IpAddr)>, DropReason> {
        let mut reply = [0; HANDSHAKE_BYTES];
        let (packet, reply_length) =
            match self.tunnel.decapsulate(Some(cookie_address), datagram, output.packets.reserve()) {
                TunnResult::WriteToTunnelV4(packet, source) => (Some((packet.len(), source.into())), 0),
                TunnResult::WriteToTunnelV6(packet, source) => (Some((packet.len(), source.into())), 0),
                TunnResult::WriteToNetwork(message) => {
                    reply[..message.len()].copy_from_slice(message);
                    (None, message.len())
                }
                TunnResult::Done => (None, 0),
                // A peer whose clock has gone back cannot start a session, since WireGuard takes its handshake for a replay.
                // It can still answer ours.
                TunnResult::Err(
                    WireGuardError::NoCurrentSession
                    | WireGuardError::WrongIndex
                    | WireGuardError::WrongTai64nTimestamp,
                ) => {
                    return Err(DropReason::NoSession);
                }
                TunnResult::Err(WireGuardError::DuplicateCounter | WireGuardError::InvalidCounter) => {
                    return Err(DropReason::Replayed);
                }
                TunnResult::Err(_) => return Err(DropReason::Undecryptable),
            };
        if self.silence.heard() {
            output.requests.push(Request::Answers(self.index));
        }
        if reply_length > 0 {
            output.send(self.index, self.route.send_path(), reply_length, |buffer| {
                buffer.copy_from_slice(&reply[..reply_length]);
                TunnResult::WriteToNetwork(buffer)
            });
        }
        if packet.is_some() {
            self.attempts = 0;
        }
        if self.waiting && self.has_session() {
            (self.waiting, self.attempts) = (false, 0);
            // Given an empty datagram, boringtun returns its next queued packet.
            while output
                .send(self.index, self.route.send_path(), MTU + WIREGUARD_BYTES, |buffer| {
                    self.tunnel.decapsulate(None, &[], buffer)
                })
                .is_some()
            {}
        }
        Ok(packet)
    }

    pub fn has_session(&self) -> bool {
        self.tunnel.time_since_last_handshake().is_some()
    }

    /// Sends the packets that a path trial has held back.
    pub fn release(&mut self, now: Instant, output: &mut Output) {
        std::mem::take(&mut self.route.released).iter().for_each(|packet| self.seal(packet, now, output));
    }

    /// Sends and drains `messages`. They are never fragmented, since some of them probe the path MTU.
    pub fn tell(&mut self, messages: &mut Outgoing, ranges: Ranges, output: &mut Output) {
        for (direct, message) in messages.drain(..) {
            let packet = message.to_packet(ranges.ipv6_of(output.own), ranges.ipv6_of(self.index));
            let (send_path, room) =
                (SendPath { direct, limit: MAX_DATAGRAM_BYTES }, (packet.len() + WIREGUARD_BYTES).max(HANDSHAKE_BYTES));
            output.send(self.index, send_path, room, |buffer| self.tunnel.encapsulate(&packet, buffer));
        }
    }

    pub fn ping(&mut self, ranges: Ranges, now: Instant, output: &mut Output) {
        self.last_used = now;
        self.send_ping(ranges, now, output);
    }

    pub fn check_silence(&mut self, ranges: Ranges, now: Instant, output: &mut Output) {
        match self.silence.tick(now) {
            Some(Step::Ping) => self.send_ping(ranges, now, output),
            Some(Step::Report) => output.requests.push(Request::Silent(self.index)),
            None => {}
        }
    }

    fn send_ping(&mut self, ranges: Ranges, now: Instant, output: &mut Output) {
        if self.has_session() {
            self.tell(&mut vec![(self.route.send_path().direct, self.route.ping(now))], ranges, output);
        } else {
            self.initiate(now, output);
        }
    }

    pub fn initiate(&mut self, now: Instant, output: &mut Output) {
        let pause = HANDSHAKE_RETRY * (1 << (self.attempts / 2).min(2));
        if self.last_initiation.is_none_or(|last| now.duration_since(last) >= pause) {
            self.last_initiation = Some(now);
            self.attempts = self.attempts.saturating_add(1);
            output.send(self.index, self.route.send_path(), HANDSHAKE_BYTES, |buffer| {
                self.tunnel.format_handshake_initiation(buffer, true)
            });
        }
    }

    pub fn tick(&mut self, now: Instant, output: &mut Output) {
        output.send(self.index, self.route.send_path(), HANDSHAKE_BYTES, |buffer| self.tunnel.update_timers(buffer));
        self.waiting &= !self.tunnel.is_expired();
        if self.waiting {
            self.initiate(now, output);
        }
    }
}

fn is_data(message_type: u8) -> bool {
    message_type == 4
}
