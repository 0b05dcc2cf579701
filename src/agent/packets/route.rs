//! Chooses the path to one peer, relayed or direct, and the datagram size for it. It does no I/O.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use vpc_protocol::{
    path_monitor::{Health, Pace, PathMonitor},
    peers::{MAX_CANDIDATES, Message},
};

use super::{
    path_size::PathSize,
    trial::{PROBE_BYTES, Trial},
};

/// A direct path is probed often for this long after the last packet. After `LAPSE` it is given up.
const BUSY: Duration = Duration::from_secs(1);
const LAPSE: Duration = Duration::from_secs(30);
const PUNCHES: u8 = 10;
const PUNCH_INTERVAL: Duration = Duration::from_millis(100);
const FIRST_OFFER_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_OFFER_PAUSE: Duration = Duration::from_secs(16);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SendPath {
    /// `None` means that datagrams go through the relay.
    pub direct: Option<SocketAddr>,
    /// Superpackets are cut to fill datagrams of this size, and any larger datagram is sent in pieces.
    pub limit: usize,
}

/// The last answered ping on the path in use.
#[derive(Clone, Copy)]
pub struct Echo {
    pub heard: Instant,
    pub round_trip: Duration,
}

/// Messages to send, each directly to an address or else through the relay.
pub type Outgoing = Vec<(Option<SocketAddr>, Message)>;

pub struct Route {
    pub echo: Option<Echo>,
    pub size: PathSize,
    direct: Option<SocketAddr>,
    epoch: Instant,
    path_monitor: PathMonitor,
    candidates: Vec<SocketAddr>,
    /// This tests a candidate address that has answered a ping.
    trial: Option<Trial>,
    /// These candidates seem to lead through our own tunnel. They are not tried again until our next offer.
    rejected: Vec<SocketAddr>,
    /// A trial has held these packets from the host, and they should be sent now.
    pub released: Vec<Vec<u8>>,
    punches_left: u8,
    next_punch: Instant,
    next_offer: Instant,
    offer_pause: Duration,
    has_lapsed: bool,
}

impl Route {
    pub fn new(now: Instant) -> Self {
        Self {
            size: PathSize::new(now),
            direct: None,
            epoch: now,
            echo: None,
            path_monitor: PathMonitor::default(),
            candidates: Vec::new(),
            trial: None,
            rejected: Vec::new(),
            released: Vec::new(),
            punches_left: 0,
            next_punch: now,
            next_offer: now,
            offer_pause: FIRST_OFFER_PAUSE,
            has_lapsed: false,
        }
    }

    #[inline]
    pub fn send_path(&self) -> SendPath {
        SendPath { direct: self.direct, limit: self.size.limit() }
    }

    /// Restarts path and size discovery after a local change, such as a new address or another relay.
    pub fn reconsider(&mut self, now: Instant) {
        (self.next_offer, self.offer_pause) = (now, FIRST_OFFER_PAUSE);
        self.size.restart(now);
    }

    pub fn leave_direct(&mut self, now: Instant) {
        if self.direct.take().is_some() {
            self.reconsider(now);
        }
    }

    /// Returns whether a packet from the host is held back until the current trial ends.
    #[inline]
    pub fn holds(&mut self, packet: &[u8], now: Instant) -> bool {
        self.trial.as_mut().is_some_and(|trial| trial.hold(packet, now))
    }

    pub fn end_failed_trial(&mut self, now: Instant) {
        let Some(trial) = self.trial.take_if(|trial| trial.has_failed(now)) else { return };
        // If no packet was held, the probe was merely lost and the address may be tried again.
        if !trial.held.is_empty() && self.rejected.len() < MAX_CANDIDATES {
            self.rejected.push(trial.address);
        }
        self.released = trial.held;
        self.punches_left = self.punches_left.max(2);
    }

    /// Queues the probes and offers that are due. `own` lists our candidates, or is `None` if direct paths are off.
    pub fn tick(&mut self, now: Instant, idle: Duration, own: Option<&[SocketAddr]>, out: &mut Outgoing) {
        self.has_lapsed = idle >= LAPSE;
        if self.has_lapsed {
            return self.leave_direct(now);
        }
        if let Some(address) = self.direct {
            if self.path_monitor.is_due(now, if idle < BUSY { Pace::Busy } else { Pace::Idle }) {
                out.push((Some(address), self.ping(now)));
            }
            if self.path_monitor.health() == Health::Fails {
                self.leave_direct(now);
            }
        }
        if idle < BUSY && self.trial.is_none() {
            let sizes = self.size.probes(now);
            out.extend(sizes.into_iter().map(|bytes| (self.direct, Message::Size { round: self.size.round(), bytes })));
        }
        let Some(own) = own.filter(|_| self.direct.is_none()) else { return };
        if idle < BUSY && now >= self.next_offer {
            self.next_offer = now + self.offer_pause;
            self.offer_pause = (2 * self.offer_pause).min(LONGEST_OFFER_PAUSE);
            // The candidates that we already know may work even if no relay delivers the offer.
            self.punches_left = PUNCHES;
            self.rejected.clear();
            out.push((None, Message::Offer { candidates: own.to_vec(), wants_reply: true }));
        }
        self.punch(now, out);
    }

    /// Handles a peer's message. `from` is its source address, or `None` if it was relayed.
    pub fn receive(
        &mut self,
        message: Message,
        from: Option<SocketAddr>,
        now: Instant,
        own: Option<&[SocketAddr]>,
        out: &mut Outgoing,
    ) {
        match (message, from, own) {
            (Message::Offer { candidates, wants_reply }, _, Some(own)) => {
                self.candidates = candidates.into_iter().filter(is_worth_trying).collect();
                self.punches_left = PUNCHES;
                out.extend(
                    wants_reply.then(|| (None, Message::Offer { candidates: own.to_vec(), wants_reply: false })),
                );
                self.punch(now, out);
            }
            (Message::Ping { stamp }, Some(from), Some(_)) => {
                out.push((Some(from), Message::Pong { stamp }));
                // A NAT may have given the peer a port that the peer does not know of.
                if !self.candidates.contains(&from) {
                    self.candidates.insert(0, from);
                    self.candidates.truncate(MAX_CANDIDATES);
                }
                self.punches_left = self.punches_left.max(1);
            }
            (Message::Ping { stamp }, None, _) => out.push((None, Message::Pong { stamp })),
            (Message::Pong { stamp }, Some(from), Some(_)) if self.direct == Some(from) => {
                let round_trip = self.hear(stamp, now);
                self.path_monitor.answered(round_trip);
            }
            (Message::Pong { stamp }, Some(from), Some(_)) if self.may_try(from) => {
                // The probe has a round of its own, so that no other answer is taken for its.
                self.size.skip_round();
                self.trial = Some(Trial::new(from, self.size.round(), self.since(stamp, now), now));
                out.push((Some(from), Message::Size { round: self.size.round(), bytes: PROBE_BYTES }));
            }
            (Message::Pong { stamp }, None, _) if self.direct.is_none() => _ = self.hear(stamp, now),
            (Message::Size { round, bytes }, from, _) => out.push((from, Message::SizeSeen { round, bytes })),
            (Message::SizeSeen { round, .. }, ..) if self.trial.as_ref().is_some_and(|it| it.round == round) => {
                self.go_direct(now);
            }
            (Message::SizeSeen { round, bytes }, ..) => self.size.answered(round, bytes, now),
            _ => {}
        }
    }

    fn may_try(&self, address: SocketAddr) -> bool {
        !self.has_lapsed && self.direct.is_none() && self.trial.is_none() && !self.rejected.contains(&address)
    }

    fn go_direct(&mut self, now: Instant) {
        let Some(Trial { address, round_trip, held, .. }) = self.trial.take() else { return };
        (self.direct, self.released, self.echo) = (Some(address), held, Some(Echo { heard: now, round_trip }));
        (self.path_monitor, self.punches_left) = (PathMonitor::default(), 0);
        self.size.restart(now);
        self.path_monitor.answered(round_trip);
    }

    fn punch(&mut self, now: Instant, out: &mut Outgoing) {
        let is_searching = self.direct.is_none() && self.trial.is_none() && !self.candidates.is_empty();
        if is_searching && self.punches_left > 0 && now >= self.next_punch {
            (self.punches_left, self.next_punch) = (self.punches_left - 1, now + PUNCH_INTERVAL);
            out.extend(self.candidates.iter().map(|candidate| (Some(*candidate), self.ping(now))));
        }
    }

    pub fn ping(&self, now: Instant) -> Message {
        Message::Ping { stamp: self.stamp(now) }
    }

    fn hear(&mut self, stamp: u32, now: Instant) -> Duration {
        self.echo.insert(Echo { heard: now, round_trip: self.since(stamp, now) }).round_trip
    }

    fn since(&self, stamp: u32, now: Instant) -> Duration {
        // `now` is read once for a whole batch, so it can be slightly older than the stamp.
        Duration::from_micros((self.stamp(now).wrapping_sub(stamp) as i32).max(0) as u64)
    }

    /// Returns a timestamp in microseconds, which wraps after 71 minutes. The peer only echoes it.
    fn stamp(&self, now: Instant) -> u32 {
        (now - self.epoch).as_micros() as u32
    }
}

/// Returns whether a candidate may be probed. A peer must not direct us to host-local or link-local addresses.
pub fn is_worth_trying(candidate: &SocketAddr) -> bool {
    let is_special = match candidate.ip() {
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast() || address.octets()[0] == 0,
        IpAddr::V6(address) => address.is_unicast_link_local() || address.is_unspecified(),
    };
    !(is_special || candidate.ip().is_loopback() || candidate.ip().is_multicast() || candidate.port() == 0)
}

#[cfg(test)]
mod tests {
    use vpc_protocol::peers::SIZES;

    use super::*;

    /// Two busy routes, with a relay that always works. Size probes above `run`'s `mtu` are lost.
    struct Pair {
        routes: [Route; 2],
        now: Instant,
    }

    fn address(side: usize) -> SocketAddr {
        ([192, 0, 2, side as u8 + 1], 7).into()
    }

    impl Pair {
        fn run(&mut self, millis: u64, direct_works: bool, mtu: usize) -> [SendPath; 2] {
            for _ in 0..millis / 25 {
                self.now += Duration::from_millis(25);
                for side in 0..2 {
                    let mut out = Outgoing::new();
                    self.routes[side].size.want(SIZES[0]);
                    self.routes[side].tick(self.now, Duration::ZERO, Some(&[address(side)]), &mut out);
                    self.deliver(side, out, direct_works, mtu);
                }
            }
            self.routes.each_ref().map(Route::send_path)
        }

        fn deliver(&mut self, sender: usize, messages: Outgoing, direct_works: bool, mtu: usize) {
            for (to, message) in messages {
                let too_large = matches!(message, Message::Size { bytes, .. } if bytes > mtu);
                if !too_large && (to.is_none() || direct_works) {
                    let (mut replies, from, own) =
                        (Outgoing::new(), to.map(|_| address(sender)), [address(1 - sender)]);
                    self.routes[1 - sender].receive(message, from, self.now, Some(&own), &mut replies);
                    self.deliver(1 - sender, replies, direct_works, mtu);
                }
            }
        }
    }

    #[test]
    fn a_direct_path_is_found_left_and_found_again_and_the_size_follows_the_path() {
        let now = Instant::now();
        let mut pair = Pair { routes: [Route::new(now), Route::new(now)], now };
        let direct = |limit| [1, 0].map(|side| SendPath { direct: Some(address(side)), limit });
        assert_eq!(pair.run(200, true, 1500), direct(SIZES[0]));
        assert_eq!(pair.run(500, false, 1200), [SendPath { direct: None, limit: SIZES[1] }; 2]);
        assert_eq!(pair.run(60_000, false, 548), [SendPath { direct: None, limit: SIZES[2] }; 2]);
        assert_eq!(pair.run(17_000, true, 1500), direct(SIZES[0]));
    }

    #[test]
    fn a_late_answer_does_not_revive_an_idle_direct_path() {
        let (now, own, mut out) = (Instant::now(), [address(0)], Outgoing::new());
        let mut route = Route::new(now);
        for (idle, expected) in [(Duration::ZERO, Some(address(1))), (LAPSE, None)] {
            route.tick(now, idle, Some(&own), &mut out);
            route.receive(Message::Pong { stamp: 0 }, Some(address(1)), now, Some(&own), &mut out);
            route.receive(
                Message::SizeSeen { round: route.size.round(), bytes: PROBE_BYTES },
                None,
                now,
                Some(&own),
                &mut out,
            );
            assert_eq!(route.send_path().direct, expected);
        }
    }

    #[test]
    fn a_path_is_taken_only_if_its_probe_is_answered_while_all_that_could_be_it_is_held() {
        for is_answered_meanwhile in [true, false] {
            let (mut now, own, mut out) = (Instant::now(), [address(0)], Outgoing::new());
            let mut route = Route::new(now);
            route.receive(Message::Pong { stamp: 0 }, Some(address(1)), now, Some(&own), &mut out);
            let Some((_, Message::Size { round, bytes })) = out.pop() else { panic!("no probe") };
            assert_eq!([60, 534, 1280].map(|size| route.holds(&vec![0; size], now)), [false, true, false]);
            now += Duration::from_millis(if is_answered_meanwhile { 1 } else { 50 });
            route.end_failed_trial(now);
            route.receive(Message::SizeSeen { round, bytes }, Some(address(1)), now, Some(&own), &mut out);
            route.receive(Message::Pong { stamp: 0 }, Some(address(1)), now, Some(&own), &mut out);
            assert_eq!(
                route.send_path(),
                SendPath { direct: is_answered_meanwhile.then_some(address(1)), limit: SIZES[0] }
            );
            assert_eq!((route.released.len(), out.len()), (1, 0));
        }
    }

    #[test]
    fn a_peer_cannot_aim_us_at_local_addresses_or_at_all_if_direct_paths_are_off() {
        let listed = ["127.0.0.1:1", "169.254.1.1:80", "[ff02::1]:1", "0.0.0.0:1", "192.0.2.9:0", "192.0.2.1:7"];
        let offer = Message::Offer { candidates: listed.map(|text| text.parse().unwrap()).into(), wants_reply: false };
        for (own, expected) in [(Some(&[][..]), vec![Some(address(0))]), (None, vec![])] {
            let (now, mut out) = (Instant::now(), Outgoing::new());
            Route::new(now).receive(offer.clone(), None, now, own, &mut out);
            assert_eq!(out.into_iter().map(|(to, _)| to).collect::<Vec<_>>(), expected);
        }
    }
}
