//! The events that wait to be written. Refusals, which anybody can cause, never crowd out the others. It does no I/O.

use std::time::{Duration, Instant};

/// This is room for some 15,000 members to leave or join at once.
const MAX_BYTES: usize = 8 << 20;
/// This limit is for each of the two kinds of refusal.
const REFUSALS_PER_SECOND: u32 = 100;
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    /// The caller has shown no valid credential.
    StrangersRefusal,
    Refusal,
    Membership,
}

#[derive(Default)]
pub struct Queue {
    lines: Vec<String>,
    bytes: usize,
    /// For each kind of refusal, when its current second began, and how many it has had.
    refusals: [Option<(Instant, u32)>; 2],
    dropped: u64,
    last_gap: Option<Instant>,
    pub is_writing: bool,
}

impl Queue {
    /// Returns whether there was room.
    pub fn push(&mut self, priority: Priority, line: impl FnOnce() -> String, now: Instant) -> bool {
        let has_room = match self.refusals.get_mut(priority as usize) {
            None => self.bytes < MAX_BYTES,
            Some(window) => {
                window.take_if(|(start, _)| now - *start >= SECOND);
                let (_, count) = window.get_or_insert((now, 0));
                *count = count.saturating_add(1);
                *count <= REFUSALS_PER_SECOND && self.bytes < MAX_BYTES / 4
            }
        };
        if has_room {
            let line = line();
            self.bytes += line.len();
            self.lines.push(line);
        } else {
            self.dropped += 1;
        }
        has_room
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Returns the lines and, at most once a second, how many have been dropped since the last such report.
    pub fn take(&mut self, now: Instant) -> (Vec<String>, u64) {
        let is_due = self.dropped > 0 && self.last_gap.is_none_or(|last| now - last >= SECOND);
        self.last_gap = if is_due { Some(now) } else { self.last_gap };
        self.bytes = 0;
        (std::mem::take(&mut self.lines), if is_due { std::mem::take(&mut self.dropped) } else { 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_strangers_leaves_room_for_the_rest_and_every_drop_is_counted() {
        let (mut queue, start) = (Queue::default(), Instant::now());
        let mut offer = |priority, count, seconds| {
            (0..count).filter(|_| queue.push(priority, || "x".repeat(1024), start + SECOND * seconds)).count()
        };
        assert_eq!([offer(Priority::StrangersRefusal, 1000, 0), offer(Priority::Refusal, 50, 0)], [100, 50]);
        let flood: usize = (1..100).map(|second| offer(Priority::StrangersRefusal, 1000, second)).sum();
        assert_eq!([150 + flood, offer(Priority::Membership, 10_000, 100)], [2048, 6144]);
        let (lines, dropped) = queue.take(start);
        assert_eq!((lines.len(), lines.len() as u64 + dropped), (8192, 110_050));
    }
}
