//! Detects a peer that has stopped answering, on any path. It does no I/O.

use std::time::{Duration, Instant};

/// The peer is pinged once a packet has gone unanswered for this long.
pub const SUSPECT_AFTER: Duration = Duration::from_millis(300);
/// This is longer than recovery from the loss of a relay or a direct path takes.
pub const SILENT_AFTER: Duration = Duration::from_millis(1300);
pub const PING_INTERVAL: Duration = Duration::from_millis(100);
/// A report also needs this many unanswered pings, so that a process that was itself frozen blames no peer.
const PINGS_TO_FAIL: u32 = 5;

#[derive(Default)]
pub struct Silence {
    unanswered: Option<Unanswered>,
    has_answered: bool,
}

struct Unanswered {
    since: Instant,
    next_ping: Instant,
    pings: u32,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Ping,
    Report,
}

impl Silence {
    pub fn sent(&mut self, now: Instant) {
        self.unanswered.get_or_insert_with(|| Unanswered { since: now, next_ping: now + SUSPECT_AFTER, pings: 0 });
    }

    /// Returns for how long what we have sent has gone unanswered.
    pub fn duration(&self, now: Instant) -> Duration {
        self.unanswered.as_ref().map_or(Duration::ZERO, |unanswered| now - unanswered.since)
    }

    /// Records an answer. Returns whether it is the first since the start, a report or a call to `doubt`.
    pub fn heard(&mut self) -> bool {
        self.unanswered = None;
        !std::mem::replace(&mut self.has_answered, true)
    }

    /// Makes the next call to `heard` return true.
    pub fn doubt(&mut self) {
        self.has_answered = false;
    }

    /// Returns the step that is due, if any. After a report, detection restarts with the next packet sent.
    pub fn tick(&mut self, now: Instant) -> Option<Step> {
        let unanswered = self.unanswered.as_mut().filter(|unanswered| now >= unanswered.next_ping)?;
        if unanswered.pings >= PINGS_TO_FAIL && now - unanswered.since >= SILENT_AFTER {
            *self = Self::default();
            return Some(Step::Report);
        }
        (unanswered.next_ping, unanswered.pings) = (now + PING_INTERVAL, unanswered.pings + 1);
        Some(Step::Ping)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the time of the report in milliseconds, if pings are answered from `answers_from` on.
    fn report_time(answers_from: u64, step: usize) -> Option<u64> {
        let (start, mut silence) = (Instant::now(), Silence::default());
        silence.sent(start);
        (0..100_000).step_by(step).find(|millis| {
            let step = silence.tick(start + Duration::from_millis(*millis));
            if step == Some(Step::Ping) && *millis >= answers_from {
                silence.heard();
            }
            step == Some(Step::Report)
        })
    }

    #[test]
    fn a_peer_is_reported_in_time_but_not_for_a_failover_or_for_our_own_freeze() {
        assert_eq!([0, 1000, u64::MAX].map(|from| report_time(from, 25)), [None, None, Some(1300)]);
        assert_eq!(report_time(u64::MAX, 10_000), Some(60_000));
    }
}
