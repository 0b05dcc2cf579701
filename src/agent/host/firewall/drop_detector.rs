//! Uses counters before and after the host's firewall to tell whether routed packets pass it. It does no I/O.

use std::time::{Duration, Instant};

/// Losses must last this long to count, since a repair may still end them.
const TIMEOUT: Duration = Duration::from_millis(900);
/// Losses are forgotten after this long, since without new packets nothing shows that the firewall still blocks them.
const MEMORY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct DropDetector {
    counts: (u64, u64),
    /// The times of the first and the last loss since a packet last passed.
    losses: Option<(Instant, Instant)>,
    last_pass: Option<Instant>,
}

impl DropDetector {
    pub fn observe(&mut self, (before, after): (u64, u64), now: Instant) {
        // The counters restart from zero when their table is rewritten.
        let known = Some(std::mem::replace(&mut self.counts, (before, after))).filter(|known| known.0 <= before);
        let (has_entered, has_passed) =
            known.map_or((before > 0, after > 0), |known| (before > known.0, after > known.1));
        if has_passed {
            (self.losses, self.last_pass) = (None, Some(now));
        } else if has_entered {
            let first = self.losses.filter(|(_, last)| now - *last < MEMORY).map_or(now, |(first, _)| first);
            self.losses = Some((first, now));
        }
    }

    /// Returns whether packets keep being lost and none passes. A rule against some destinations is no fault while
    /// others are reached.
    pub fn is_blocked(&self, now: Instant) -> bool {
        let is_lasting = |(first, last): (Instant, Instant)| last - first >= TIMEOUT && now - last < MEMORY;
        self.losses.is_some_and(is_lasting) && self.last_pass.is_none_or(|last| now - last >= 5 * TIMEOUT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lasting_losses_with_no_packet_between_them_count() {
        let (mut drop_detector, start) = (DropDetector::default(), Instant::now());
        let steps =
            [(0, (1, 0)), (1, (2, 0)), (2, (3, 1)), (3, (4, 1)), (4, (5, 1)), (8, (6, 1)), (70, (6, 1)), (71, (1, 1))];
        let blocked = steps.map(|(second, counts)| {
            let now = start + Duration::from_secs(second);
            drop_detector.observe(counts, now);
            drop_detector.is_blocked(now)
        });
        assert_eq!(blocked, [false, true, false, false, false, true, false, false]);
    }
}
