//! Proves our UDP address to the relay, and keeps it alive through NAT. Pure.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::datagram::{BINDING_BYTES, Binding, Cookie, Type};
use crate::auth::proof::MacKey;

/// Also how soon a NAT's new mapping is noticed.
const KEEPALIVE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(400);
/// After this many unanswered probes, the relay's other addresses are tried too.
const DOUBT_AFTER: u32 = 3;
const LOST_AFTER: u32 = 20;

pub type Datagram = [u8; BINDING_BYTES];

pub struct Binder {
    session: u32,
    key: MacKey,
    candidates: Vec<SocketAddr>,
    relay: Option<SocketAddr>,
    counter: u64,
    /// Replies to counters up to this one are late, or replayed.
    answered: u64,
    unanswered: u32,
    next_probe: Instant,
}

impl Binder {
    pub fn new(session: u32, key: MacKey, candidates: Vec<SocketAddr>, now: Instant) -> Self {
        Self { session, key, candidates, relay: None, counter: 0, answered: 0, unanswered: 0, next_probe: now }
    }

    /// Where data goes: the last address that worked.
    pub fn relay(&self) -> Option<SocketAddr> {
        self.relay
    }

    pub fn confirmed_session(&self) -> Option<u32> {
        (self.relay.is_some() && self.unanswered < LOST_AFTER).then_some(self.session)
    }

    pub fn expects(&self, from: SocketAddr, session: u32) -> bool {
        session == self.session && self.candidates.contains(&from)
    }

    pub fn probes(&mut self, now: Instant) -> Vec<(SocketAddr, Datagram)> {
        if now < self.next_probe {
            return Vec::new();
        }
        let targets = self
            .relay
            .filter(|_| self.unanswered < DOUBT_AFTER)
            .map_or_else(|| self.candidates.clone(), |relay| vec![relay]);
        self.unanswered = self.unanswered.saturating_add(1);
        self.next_probe = now + RETRY;
        targets.into_iter().map(|target| (target, self.bind(Cookie::default()))).collect()
    }

    /// Returns what to send back, if anything. The first address to answer wins.
    pub fn receive(&mut self, from: SocketAddr, datagram: &[u8], now: Instant) -> Option<Datagram> {
        let reply = Binding::open(datagram, &self.key).filter(|reply| reply.counter > self.answered)?;
        match reply.kind {
            Type::Challenge => {
                self.answered = self.counter;
                Some(self.bind(reply.cookie))
            }
            Type::Bound => {
                (self.answered, self.unanswered) = (self.counter, 0);
                self.relay = Some(from);
                self.next_probe = now + KEEPALIVE;
                None
            }
            Type::Bind | Type::Data => None,
        }
    }

    fn bind(&mut self, cookie: Cookie) -> Datagram {
        self.counter += 1;
        Binding { kind: Type::Bind, session: self.session, counter: self.counter, cookie }.seal(&self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_address_to_answer_wins_until_it_falls_silent_and_replays_do_not_revive_it() {
        let key = MacKey::new(&[1; 32]);
        let reply =
            |kind, to: &Datagram| Binding { kind, cookie: [5; 16], ..Binding::open(to, &key).unwrap() }.seal(&key);
        let [slow, fast] = [1, 2].map(|host| SocketAddr::from(([192, 0, 2, host], 6081)));
        let mut now = Instant::now();
        let mut binder = Binder::new(7, key.clone(), vec![slow, fast], now);

        let probes = binder.probes(now);
        let second = binder.receive(fast, &reply(Type::Challenge, &probes[1].1), now).unwrap();
        assert_eq!(Binding::open(&second, &key).unwrap().cookie, [5; 16]);
        assert_eq!(binder.receive(slow, &reply(Type::Challenge, &probes[0].1), now), None);
        assert_eq!(binder.confirmed_session(), None);
        binder.receive(fast, &reply(Type::Bound, &second), now);
        assert_eq!((binder.relay(), binder.confirmed_session()), (Some(fast), Some(7)));
        assert!(binder.probes(now + RETRY).is_empty());

        let rounds: Vec<_> = (0..LOST_AFTER)
            .map(|_| {
                now += KEEPALIVE;
                binder.receive(fast, &reply(Type::Bound, &second), now);
                binder.probes(now).len()
            })
            .collect();
        assert_eq!(rounds[..5], [1, 1, 1, 2, 2]);
        assert_eq!((binder.relay(), binder.confirmed_session()), (Some(fast), None));
    }
}
