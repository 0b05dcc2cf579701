//! The WireGuard session with one peer, around boringtun's protocol core.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use boringtun::noise::{Tunn, TunnResult, errors::WireGuardError};
use vpc_auth::{proof::PrivateKey, random_bytes};
use vpc_platform::packets::{Class, coalesce::Received, superpacket::Layout};
use vpc_protocol::{
    datagram::{BASE_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES, MTU, OVERHEAD_BYTES, WIREGUARD_BYTES},
    peers::Message,
};
use vpc_types::{
    address::{Index, Ranges},
    key::PublicKey,
};

use super::{
    DropReason,
    output::{Content, Output, Request},
    overtaking::Overtaking,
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
    pub overtaking: Overtaking,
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
            overtaking: Overtaking::default(),
            index,
            tunnel,
            waiting: false,
            last_initiation: None,
            attempts: 0,
        }
    }

    /// Sends a packet from the host, and returns how many packets that took. It overwrites a superpacket.
    pub fn send(&mut self, packet: &mut [u8], class: Class, now: Instant, output: &mut Output) -> usize {
        self.route.size.want(OVERHEAD_BYTES + packet.len());
        let class = if self.route.size.has_been_wide { class } else { Class::Small };
        let (limit, mut count) = (self.route.size.limit(), 0);
        let Some(layout) = Layout::of_superpacket(packet) else {
            self.seal(packet, class, now, output);
            return 1;
        };
        // Only a peer that has answered a larger probe knows superpackets, and boringtun queues only ordinary packets.
        let takes_superpackets = limit > BASE_DATAGRAM_BYTES && self.has_session();
        let seal = |part: &mut [u8]| {
            self.seal(part, class, now, output);
            count += 1;
        };
        if takes_superpackets {
            layout.cut(packet, limit - OVERHEAD_BYTES, seal)
        } else {
            layout.segment(packet, seal)
        }
        count
    }

    #[inline]
    pub fn seal(&mut self, packet: &[u8], class: Class, now: Instant, output: &mut Output) {
        self.last_used = now;
        self.silence.sent(now);
        self.tail.sent(packet, self.silence.duration(now));
        if self.route.holds(packet, now) {
            return;
        }
        let room = (packet.len() + WIREGUARD_BYTES).max(HANDSHAKE_BYTES);
        let sent = output.send_as(self.index, self.route.send_path(), Content::Packet(class), room, |buffer| {
            self.tunnel.encapsulate(packet, buffer)
        });
        if sent.is_none_or(|kind| !is_data(kind)) {
            self.waiting = true;
            self.last_initiation = sent.map(|_| now).or(self.last_initiation);
        }
    }

    /// Decrypts a datagram into the output's packets. Under load, WireGuard binds its handshake cookie to
    /// `cookie_address`.
    pub fn open(
        &mut self,
        cookie_address: IpAddr,
        datagram: &[u8],
        output: &mut Output,
    ) -> Result<Option<Received>, DropReason> {
        let mut reply = Ok(Vec::new());
        let packet = output.packets.receive(self.index, |room| {
            match self.tunnel.decapsulate(Some(cookie_address), datagram, room) {
                TunnResult::WriteToTunnelV4(packet, _) | TunnResult::WriteToTunnelV6(packet, _) => {
                    return Some(packet.len());
                }
                TunnResult::WriteToNetwork(message) => reply = Ok(message.to_vec()),
                TunnResult::Done => {}
                TunnResult::Err(error) => reply = Err(reason_for(&error)),
            }
            None
        });
        let reply = reply?;
        if self.silence.heard() {
            output.requests.push(Request::Answers(self.index));
        }
        if !reply.is_empty() {
            output.send(self.index, self.route.send_path(), reply.len(), |buffer| {
                buffer.copy_from_slice(&reply);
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
        std::mem::take(&mut self.route.released)
            .iter_mut()
            .for_each(|packet| _ = self.send(packet, Class::Small, now, output));
    }

    /// Sends and drains `messages`. They are never fragmented, since some of them probe the path MTU.
    pub fn tell(&mut self, messages: &mut Outgoing, ranges: Ranges, output: &mut Output) {
        for (direct, message) in messages.drain(..) {
            let packet = message.to_packet(ranges.ipv6_of(output.own), ranges.ipv6_of(self.index));
            let (send_path, room) =
                (SendPath { direct, limit: MAX_DATAGRAM_BYTES }, (packet.len() + WIREGUARD_BYTES).max(HANDSHAKE_BYTES));
            let content = if let Message::Size { bytes, .. } = message {
                Content::Probe(bytes)
            } else {
                Content::Packet(Class::Small)
            };
            output.send_as(self.index, send_path, content, room, |buffer| self.tunnel.encapsulate(&packet, buffer));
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

fn reason_for(error: &WireGuardError) -> DropReason {
    use WireGuardError::{DuplicateCounter, InvalidCounter, NoCurrentSession, WrongIndex, WrongTai64nTimestamp};
    match error {
        // A peer whose clock has gone back cannot start a session, since WireGuard takes its handshake for a replay. It
        // can still answer ours.
        NoCurrentSession | WrongIndex | WrongTai64nTimestamp => DropReason::NoSession,
        DuplicateCounter | InvalidCounter => DropReason::Replayed,
        _ => DropReason::Undecryptable,
    }
}

fn is_data(message_type: u8) -> bool {
    message_type == 4
}
