//! Decides when to probe a path, and when to declare it broken. It does no I/O.

use std::time::{Duration, Instant};

/// The relay in use is probed this often while there is traffic, and twice as often once a reply is overdue.
const URGENT_INTERVAL: Duration = Duration::from_millis(50);
const BUSY_INTERVAL: Duration = Duration::from_millis(100);
/// This interval is well within the time for which a NAT keeps a mapping.
const IDLE_INTERVAL: Duration = Duration::from_secs(2);
/// A path fails after this long plus three round trips without a reply. A failover then finishes before TCP's second
/// retransmission at 600 ms.
const TIMEOUT: Duration = Duration::from_millis(300);
/// A path has stalled after this long plus three round trips without a reply. A move to a standby then finishes before
/// TCP's first retransmission at 200 ms.
const STALL_TIMEOUT: Duration = Duration::from_millis(75);
/// A path stalls or fails only after this many unanswered probes, so that a process that was itself frozen does not blame it.
const PROBES_TO_FAIL: u32 = 3;
/// After this long without a reply, a path with traffic is probed only every `BROKEN_INTERVAL`.
const EAGER_FOR: Duration = Duration::from_secs(2);
const BROKEN_INTERVAL: Duration = Duration::from_secs(1);
/// An idle path that has worked is probed this often while a reply is missing. Nothing waits for that path, and a relay
/// that is slow with thousands of idle members must not get many times their usual probes.
const IDLE_RETRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Health {
    #[default]
    Unknown,
    Works,
    Fails,
}

/// How soon a failure of the path must be noticed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    Idle,
    Busy,
    Urgent,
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

    /// Returns whether the first probes await their reply, in which case the caller should poll again soon.
    pub fn is_waiting(&self) -> bool {
        self.unanswered.is_some() && self.health == Health::Unknown
    }

    /// Returns the minimum round trip time. Unlike the smoothed one, it does not grow with load.
    pub fn shortest_round_trip(&self) -> Option<Duration> {
        self.shortest
    }

    /// Returns whether a reply is later than the usual round trip explains.
    pub fn is_overdue(&self, now: Instant) -> bool {
        self.unanswered.is_some_and(|(since, _)| now - since >= URGENT_INTERVAL / 2 + 2 * self.usual)
    }

    /// Returns the send time of the first unanswered probe, if the path has stalled. That is too little evidence to give
    /// the path up, but enough to prefer another that has answered since.
    pub fn stalled_since(&self, now: Instant) -> Option<Instant> {
        let (since, count) = self.unanswered?;
        (count >= PROBES_TO_FAIL && now - since >= STALL_TIMEOUT + 3 * self.usual).then_some(since)
    }

    /// Updates the path's health, and returns whether a probe is due. If so, the caller must send one.
    pub fn is_due(&mut self, now: Instant, pace: Pace) -> bool {
        let is_patient = pace == Pace::Idle && self.health != Health::Unknown;
        let timeout = if is_patient { PROBES_TO_FAIL * IDLE_RETRY_INTERVAL } else { TIMEOUT } + 3 * self.usual;
        if self.unanswered.is_some_and(|(since, count)| count >= PROBES_TO_FAIL && now - since >= timeout) {
            self.health = Health::Fails;
        }
        let interval = match (self.unanswered, pace) {
            (Some((since, _)), _) if is_patient && now - since >= timeout => IDLE_INTERVAL,
            (Some(_), _) if is_patient => IDLE_RETRY_INTERVAL,
            (Some((since, _)), _) if self.health == Health::Fails && now - since >= EAGER_FOR => BROKEN_INTERVAL,
            (_, Pace::Urgent) if self.health == Health::Works && self.is_overdue(now) => URGENT_INTERVAL / 2,
            (_, Pace::Urgent) if self.health == Health::Works => URGENT_INTERVAL,
            (None, Pace::Idle) => IDLE_INTERVAL,
            _ => BUSY_INTERVAL,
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
    fn time_to_fail(round_trip: u64, pace: Pace, step: usize) -> u64 {
        let (start, mut path_monitor) = (Instant::now(), PathMonitor::default());
        path_monitor.is_due(start, pace);
        path_monitor.answered(Duration::from_millis(round_trip));
        let fails = |millis: &u64| {
            path_monitor.is_due(start + Duration::from_millis(*millis), pace);
            path_monitor.health() == Health::Fails
        };
        (0..).step_by(step).find(fails).unwrap()
    }

    #[test]
    fn a_busy_path_fails_sooner_than_an_idle_or_a_long_one_and_a_freeze_is_no_failure() {
        assert_eq!(
            [time_to_fail(0, Pace::Busy, 25), time_to_fail(200, Pace::Busy, 25), time_to_fail(0, Pace::Idle, 25)],
            [400, 1000, 3500]
        );
        assert_eq!(time_to_fail(0, Pace::Busy, 60_000), 240_000);
    }

    #[test]
    fn an_idle_path_that_falls_silent_gets_only_two_more_probes_than_usual() {
        let (start, mut path_monitor) = (Instant::now(), PathMonitor::default());
        path_monitor.answered(Duration::ZERO);
        let times = (0..10_000).step_by(25);
        let sent = times.filter(|millis| path_monitor.is_due(start + Duration::from_millis(*millis), Pace::Idle));
        assert_eq!(Vec::from_iter(sent), [0, 500, 1000, 3000, 5000, 7000, 9000]);
    }
}
