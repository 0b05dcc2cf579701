//! Decides the steps of a drain. It takes the time, and does no I/O.

use std::time::{Duration, Instant};

/// The drain waits this long for a Relay object's change to spread, so that members still move if the API is down.
pub const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Drain {
    timeout: Duration,
    started: Instant,
    asked: Option<Instant>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    WaitUntil(Instant),
    AskMembersToMove,
    /// The drain is over, because nobody is left who could move or because its time has run out.
    End {
        has_timed_out: bool,
    },
}

impl Drain {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self { timeout, started: now, asked: None }
    }

    /// Members are asked only once the relay is known to be draining, since they might otherwise come straight back.
    pub fn step(&mut self, is_announced: bool, can_anybody_move: bool, now: Instant) -> Step {
        match self.asked {
            None if is_announced || now - self.started >= ANNOUNCE_TIMEOUT => {
                self.asked = Some(now);
                Step::AskMembersToMove
            }
            Some(asked) if !can_anybody_move || now - asked >= self.timeout => {
                Step::End { has_timed_out: can_anybody_move }
            }
            _ => Step::WaitUntil(now + POLL_INTERVAL),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_asked_without_the_api_too_and_get_the_whole_timeout() {
        let start = Instant::now();
        let mut drain = Drain::new(Duration::from_secs(15), start);
        let mut step = |seconds, can_move| drain.step(false, can_move, start + Duration::from_secs(seconds));
        assert!(matches!(step(1, false), Step::WaitUntil(_)));
        assert_eq!(step(2, true), Step::AskMembersToMove);
        assert!(matches!(step(16, true), Step::WaitUntil(_)));
        assert_eq!([step(16, false), step(17, true)], [false, true].map(|has_timed_out| Step::End { has_timed_out }));
    }
}
