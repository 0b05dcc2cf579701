//! Proves our UDP address to a relay, keeps its NAT mapping alive, and detects when the path fails. It does no I/O.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use vpc_auth::proof::MacKey;

use super::{
    datagram::{BINDING_BYTES, Binding, Cookie, Type},
    path_monitor::{Health, Pace, PathMonitor},
};

/// The send times of this many recent probes are kept, to measure round trip times.
const REMEMBERED: usize = 32;

pub type Datagram = [u8; BINDING_BYTES];

pub struct Binder {
    pub session: u32,
    key: MacKey,
    candidates: Vec<SocketAddr>,
    relay: Option<SocketAddr>,
    counter: u64,
    /// A reply whose counter is at or below this one is late or replayed, and is ignored.
    answered: u64,
    sent_at: [Instant; REMEMBERED],
    /// The send time of the latest probe that has been answered.
    confirmed_at: Option<Instant>,
    path_monitor: PathMonitor,
    /// The number of times that the relay has seen our address change.
    moves: u32,
}

impl Binder {
    pub fn new(session: u32, key: MacKey, candidates: Vec<SocketAddr>, now: Instant) -> Self {
        let (sent_at, path_monitor) = ([now; REMEMBERED], PathMonitor::default());
        Self {
            session,
            key,
            candidates,
            relay: None,
            counter: 0,
            answered: 0,
            sent_at,
            confirmed_at: None,
            path_monitor,
            moves: 0,
        }
    }

    /// Returns the relay's last working address, to which data is sent.
    pub fn relay(&self) -> Option<SocketAddr> {
        self.relay
    }

    pub fn health(&self) -> Health {
        self.path_monitor.health()
    }

    pub fn monitor(&self) -> &PathMonitor {
        &self.path_monitor
    }

    /// Returns whether a probe that was sent after `time` has been answered.
    pub fn has_worked_since(&self, time: Instant) -> bool {
        self.confirmed_at.is_some_and(|confirmed| confirmed > time)
    }

    pub fn round_trip(&self) -> Option<Duration> {
        self.path_monitor.shortest_round_trip()
    }

    pub fn moves(&self) -> u32 {
        self.moves
    }

    pub fn candidates(&self) -> &[SocketAddr] {
        &self.candidates
    }

    pub fn expects(&self, from: SocketAddr, session: u32) -> bool {
        session == self.session && self.candidates.contains(&from)
    }

    /// Returns the probes that are due, with their destinations. Unless the path is
    /// known to work, all of the relay's addresses are probed.
    pub fn probes(&mut self, now: Instant, pace: Pace) -> Vec<(SocketAddr, Datagram)> {
        if !self.path_monitor.is_due(now, pace) {
            return Vec::new();
        }
        let working = self.relay.filter(|_| self.health() == Health::Works);
        let targets = working.map_or_else(|| self.candidates.clone(), |relay| vec![relay]);
        targets.into_iter().map(|target| (target, self.bind(Cookie::default(), now))).collect()
    }

    /// Handles a reply from the relay, and returns the datagram to send back, if any. The first address to answer is
    /// used.
    pub fn receive(&mut self, from: SocketAddr, datagram: &[u8], now: Instant) -> Option<Datagram> {
        let reply = Binding::open(datagram, &self.key).filter(|reply| reply.counter > self.answered)?;
        match reply.kind {
            Type::Challenge => {
                self.answered = self.counter;
                self.moves = self.moves.wrapping_add(self.relay.is_some().into());
                Some(self.bind(reply.cookie, now))
            }
            Type::Bound => {
                // The reply to a probe that has been forgotten took at least as long as the oldest remembered one.
                let counter = reply.counter.max(self.counter.saturating_sub(REMEMBERED as u64 - 1));
                let sent_at = self.confirmed_at.insert(self.sent_at[counter as usize % REMEMBERED]);
                self.path_monitor.answered(now - *sent_at);
                // When several addresses are being tried, a later reply from a slower one must not replace this one.
                self.answered = if self.relay == Some(from) { reply.counter } else { self.counter };
                self.relay = Some(from);
                None
            }
            _ => None,
        }
    }

    fn bind(&mut self, cookie: Cookie, now: Instant) -> Datagram {
        self.counter += 1;
        self.sent_at[self.counter as usize % REMEMBERED] = now;
        Binding { kind: Type::Bind, session: self.session, counter: self.counter, cookie }.seal(&self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_very_late_reply_is_not_timed_from_a_recent_probe() {
        let (key, relay, start) = (MacKey::new(&[1; 32]), SocketAddr::from(([192, 0, 2, 1], 6081)), Instant::now());
        let mut binder = Binder::new(7, key.clone(), vec![relay], start);
        let probes =
            Vec::from_iter((0..=32).map(|at| binder.bind(Cookie::default(), start + Duration::from_millis(at))));
        let reply = Binding { kind: Type::Bound, ..Binding::open(&probes[0], &key).unwrap() }.seal(&key);
        binder.receive(relay, &reply, start + Duration::from_millis(32));
        assert_eq!(binder.round_trip(), Some(Duration::from_millis(31)));
    }

    #[test]
    fn the_first_address_to_answer_wins_until_it_falls_silent_and_replays_do_not_revive_it() {
        let key = MacKey::new(&[1; 32]);
        let reply =
            |kind, to: &Datagram| Binding { kind, cookie: [5; 16], ..Binding::open(to, &key).unwrap() }.seal(&key);
        let [slow, fast] = [1, 2].map(|host| SocketAddr::from(([192, 0, 2, host], 6081)));
        let mut now = Instant::now();
        let mut binder = Binder::new(7, key.clone(), vec![slow, fast], now);

        let probes = binder.probes(now, Pace::Busy);
        let second = binder.receive(fast, &reply(Type::Challenge, &probes[1].1), now).unwrap();
        assert_eq!(Binding::open(&second, &key).unwrap().cookie, [5; 16]);
        assert_eq!(binder.receive(slow, &reply(Type::Challenge, &probes[0].1), now), None);
        assert_eq!(binder.health(), Health::Unknown);
        binder.receive(fast, &reply(Type::Bound, &second), now);
        assert_eq!((binder.relay(), binder.health()), (Some(fast), Health::Works));

        let rounds = [(); 5].map(|()| {
            now += Duration::from_millis(100);
            binder.receive(fast, &reply(Type::Bound, &second), now);
            binder.probes(now, Pace::Busy).len()
        });
        assert_eq!(rounds, [1, 1, 1, 2, 2]);
        assert_eq!((binder.relay(), binder.health()), (Some(fast), Health::Fails));
    }
}
