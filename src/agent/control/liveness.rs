//! Decides when to ping a relay on its WebSocket, and when it counts as slow. It does no I/O.
//!
//! Each connection's own task runs one, so that a busy control loop cannot make a relay look slow.

use std::time::{Duration, Instant};

use vpc_protocol::control::PING_INTERVAL;

/// A check is overdue after this long.
pub const CHECK_TIMEOUT: Duration = Duration::from_secs(4);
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
    reported: Answer,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Ping,
    Report(Answer),
}

/// How late the answer to the last check is.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Answer {
    #[default]
    Timely,
    Slow,
    Overdue,
}

impl Liveness {
    pub fn new(now: Instant) -> Self {
        let (is_doubted, is_carrier, reported) = Default::default();
        Self {
            next_ping: now,
            asked: None,
            not_before: now,
            last_answer: Duration::ZERO,
            is_doubted,
            is_carrier,
            reported,
        }
    }

    /// Asks for a check. TCP reports no error when a relay vanishes or our address changes.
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

    /// Returns the next thing to do. It must be called until it returns `None`.
    pub fn poll(&mut self, now: Instant) -> Option<Verdict> {
        let answer = match self.asked.map(|asked| now - asked) {
            Some(waited) if waited >= CHECK_TIMEOUT => Answer::Overdue,
            Some(waited) if waited >= self.patience() => Answer::Slow,
            _ => Answer::Timely,
        };
        if std::mem::replace(&mut self.reported, answer) != answer {
            return Some(Verdict::Report(answer));
        }
        if self.next_check().is_some_and(|due| now >= due) {
            (self.asked, self.is_doubted) = (Some(now), false);
        } else if now < self.next_ping {
            return None;
        }
        self.next_ping = now + PING_INTERVAL;
        Some(Verdict::Ping)
    }

    pub fn deadline(&self) -> Instant {
        let limit = self.asked.and_then(|asked| match self.reported {
            Answer::Timely => Some(asked + self.patience()),
            Answer::Slow => Some(asked + CHECK_TIMEOUT),
            Answer::Overdue => None,
        });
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
    fn a_doubted_relay_is_pinged_and_reported_as_slow_and_then_overdue_unless_it_answers() {
        let start = Instant::now();
        let mut liveness = Liveness::new(start);
        let next = |liveness: &mut Liveness| {
            let due = liveness.deadline();
            ((due - start).as_millis(), liveness.poll(due))
        };
        liveness.doubt();
        assert_eq!(next(&mut liveness), (0, Some(Verdict::Ping)));
        assert_eq!(next(&mut liveness), (400, Some(Verdict::Report(Answer::Slow))));
        assert!(liveness.heard(start + Duration::from_millis(500)));
        assert_eq!(liveness.poll(start + Duration::from_millis(500)), Some(Verdict::Report(Answer::Timely)));
        assert_eq!(liveness.deadline(), start + PING_INTERVAL);
        liveness.set_carrier(true);
        assert_eq!(next(&mut liveness), (1000, Some(Verdict::Ping)));
        assert_eq!(next(&mut liveness), (2400, Some(Verdict::Report(Answer::Slow))));
        assert_eq!(next(&mut liveness), (5000, Some(Verdict::Report(Answer::Overdue))));
    }
}
