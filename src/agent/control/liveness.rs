//! Decides when to ping a relay on its WebSocket, and when to suspect it or give it up. It does no I/O.
//!
//! Each connection's own task runs one, so that a busy control loop cannot make a relay look slow.

use std::time::{Duration, Instant};

use vpc_protocol::control::PING_INTERVAL;

/// How long a relay has to answer a check before the connection is closed.
const CHECK_TIMEOUT: Duration = Duration::from_secs(4);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The standby relay is preferred once a check takes this long plus twice the time of the last answer.
const SUSPECT_AFTER: Duration = Duration::from_millis(400);

pub struct Liveness {
    next_ping: Instant,
    /// The start of the check that awaits an answer.
    asked: Option<Instant>,
    not_before: Instant,
    last_answer: Duration,
    is_doubted: bool,
    is_carrier: bool,
    is_suspect: bool,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Ping,
    Suspect(bool),
}

impl Liveness {
    pub fn new(now: Instant) -> Self {
        let (is_doubted, is_carrier, is_suspect) = Default::default();
        Self {
            next_ping: now,
            asked: None,
            not_before: now,
            last_answer: Duration::ZERO,
            is_doubted,
            is_carrier,
            is_suspect,
        }
    }

    /// Asks for a check, which ends the connection unless the relay answers. TCP reports no error when a relay vanishes
    /// or our address changes.
    pub fn doubt(&mut self) {
        self.is_doubted = true;
    }

    /// Sets whether data goes over the WebSocket. If so, the connection is checked continuously, since UDP probes cannot
    /// reveal a dead relay.
    pub fn set_carrier(&mut self, is_carrier: bool) {
        self.is_carrier = is_carrier;
    }

    /// Records any frame from the relay. Returns whether that has ended a check, after which `poll` is due.
    pub fn heard(&mut self, now: Instant) -> bool {
        let Some(asked) = self.asked.take() else { return false };
        (self.last_answer, self.not_before) = (now - asked, now + CHECK_INTERVAL);
        true
    }

    /// Returns the next thing to do, or an error if the relay is lost. It must be called until it returns `None`.
    pub fn poll(&mut self, now: Instant) -> anyhow::Result<Option<Verdict>> {
        let waited = self.asked.map(|asked| now - asked);
        anyhow::ensure!(waited < Some(CHECK_TIMEOUT), "no answer within {CHECK_TIMEOUT:?}");
        let is_suspect = waited >= Some(self.patience());
        if std::mem::replace(&mut self.is_suspect, is_suspect) != is_suspect {
            return Ok(Some(Verdict::Suspect(is_suspect)));
        }
        if self.next_check().is_some_and(|due| now >= due) {
            (self.asked, self.is_doubted) = (Some(now), false);
        } else if now < self.next_ping {
            return Ok(None);
        }
        self.next_ping = now + PING_INTERVAL;
        Ok(Some(Verdict::Ping))
    }

    pub fn deadline(&self) -> Instant {
        let limit = self.asked.map(|asked| asked + if self.is_suspect { CHECK_TIMEOUT } else { self.patience() });
        limit.or(self.next_check()).map_or(self.next_ping, |due| due.min(self.next_ping))
    }

    fn next_check(&self) -> Option<Instant> {
        (self.asked.is_none() && (self.is_doubted || self.is_carrier)).then_some(self.not_before)
    }

    fn patience(&self) -> Duration {
        (SUSPECT_AFTER + 2 * self.last_answer).min(CHECK_TIMEOUT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubted_relay_is_pinged_suspected_and_given_up_unless_it_answers() {
        let start = Instant::now();
        let mut liveness = Liveness::new(start);
        let next = |liveness: &mut Liveness| {
            let due = liveness.deadline();
            ((due - start).as_millis(), liveness.poll(due).ok())
        };
        liveness.doubt();
        assert_eq!(next(&mut liveness), (0, Some(Some(Verdict::Ping))));
        assert_eq!(next(&mut liveness), (400, Some(Some(Verdict::Suspect(true)))));
        assert!(liveness.heard(start + Duration::from_millis(500)));
        assert_eq!(liveness.poll(start + Duration::from_millis(500)).unwrap(), Some(Verdict::Suspect(false)));
        assert_eq!(liveness.deadline(), start + PING_INTERVAL);
        liveness.set_carrier(true);
        assert_eq!(next(&mut liveness), (1000, Some(Some(Verdict::Ping))));
        assert_eq!(next(&mut liveness), (2400, Some(Some(Verdict::Suspect(true)))));
        assert_eq!(next(&mut liveness), (5000, None));
    }
}
