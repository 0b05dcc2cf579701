//! Decides when to probe a path, and when to declare it broken. It does no I/O.

use std::time::{Duration, Instant};

const BUSY_INTERVAL: Duration = Duration::from_millis(100);
/// This interval is well within the time for which a NAT keeps a mapping.
const IDLE_INTERVAL: Duration = Duration::from_secs(2);
/// A path fails after this long plus three round trips without a reply. A failover then finishes before TCP's second
/// retransmission at 600 ms.
const TIMEOUT: Duration = Duration::from_millis(300);
/// A path fails only after this many unanswered probes, so that a process that was itself frozen does not blame it.
const PROBES_TO_FAIL: u32 = 3;
/// After this many unanswered probes, a path is probed only every `BROKEN_INTERVAL`.
const EAGER_PROBES: u32 = 20;
const BROKEN_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Health {
    #[default]
    Unknown,
    Works,
    Fails,
}

#[derive(Default)]
pub struct PathMonitor {
    health: Health,
    last_probe: Option<Instant>,
    /// The send time of the first unanswered probe, and the number of unanswered probes.
    unanswered: Option<(Instant, u32)>,
    usual: Duration,
    shortest: Option<Duration>,
}

impl PathMonitor {
    pub fn health(&self) -> Health {
        self.health
    }

    /// Returns whether an unanswered probe may soon fail the path, in which case the caller should poll again soon.
    pub fn is_waiting(&self) -> bool {
        self.unanswered.is_some() && self.health != Health::Fails
    }

    /// Returns the minimum round trip time. Unlike the smoothed one, it does not grow with load.
    pub fn shortest_round_trip(&self) -> Option<Duration> {
        self.shortest
    }

    /// Updates the path's health, and returns whether a probe is due. If so, the caller must send one.
    pub fn is_due(&mut self, now: Instant, is_busy: bool) -> bool {
        let interval = match self.unanswered {
            Some((since, count)) => {
                if count >= PROBES_TO_FAIL && now - since >= TIMEOUT + 3 * self.usual {
                    self.health = Health::Fails;
                }
                if count < EAGER_PROBES { BUSY_INTERVAL } else { BROKEN_INTERVAL }
            }
            None if is_busy => BUSY_INTERVAL,
            None => IDLE_INTERVAL,
        };
        let is_due = self.last_probe.is_none_or(|last| now - last >= interval);
        if is_due {
            self.last_probe = Some(now);
            let (_, count) = self.unanswered.get_or_insert((now, 0));
            *count = count.saturating_add(1);
        }
        is_due
    }

    pub fn answered(&mut self, round_trip: Duration) {
        // The sample is capped, so that one late reply does not delay the detection of the next failure.
        let round_trip = round_trip.min(IDLE_INTERVAL);
        self.usual = self.shortest.map_or(round_trip, |_| (self.usual * 7 + round_trip) / 8);
        self.shortest = Some(self.shortest.map_or(round_trip, |shortest| shortest.min(round_trip)));
        (self.health, self.unanswered) = (Health::Works, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns after how many milliseconds a path is declared broken if it answers once and then falls silent.
    fn time_to_fail(round_trip: u64, is_busy: bool, step: usize) -> u64 {
        let (start, mut path_monitor) = (Instant::now(), PathMonitor::default());
        path_monitor.is_due(start, is_busy);
        path_monitor.answered(Duration::from_millis(round_trip));
        let fails = |millis: &u64| {
            path_monitor.is_due(start + Duration::from_millis(*millis), is_busy);
            path_monitor.health() == Health::Fails
        };
        (0..).step_by(step).find(fails).unwrap()
    }

    #[test]
    fn a_busy_path_fails_sooner_than_an_idle_or_a_long_one_and_a_freeze_is_no_failure() {
        assert_eq!(
            [time_to_fail(0, true, 25), time_to_fail(200, true, 25), time_to_fail(0, false, 25)],
            [400, 1000, 2300]
        );
        assert_eq!(time_to_fail(0, true, 60_000), 240_000);
    }
}
