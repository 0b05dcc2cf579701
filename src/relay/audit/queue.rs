//! The events that wait to be written. Flows and refusals, which anybody can cause, never crowd out the others.
//! It does no I/O.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// This is room for some 15,000 members to leave or join at once.
const MAX_BYTES: usize = 8 << 20;
/// Flows have this much besides.
const MAX_FLOW_BYTES: usize = 16 << 20;
/// This limit is for each of the two kinds of refusal.
const REFUSALS_PER_SECOND: u32 = 100;
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    /// The caller has shown no valid credential.
    StrangersRefusal,
    Refusal,
    Membership,
    Flow,
}

pub type Notification = Box<dyn FnOnce() + Send>;

pub struct Taken {
    pub lines: Vec<Arc<str>>,
    /// At most once a second, this counts the events that have been dropped since the last time.
    pub dropped: u64,
    pub when_written: Vec<Notification>,
}

#[derive(Default)]
pub struct Queue {
    lines: Vec<Arc<str>>,
    /// Each belongs to at least one of the lines.
    when_written: Vec<Notification>,
    bytes: usize,
    flow_bytes: usize,
    /// For each kind of refusal, when its current second began, and how many it has had.
    refusals: [Option<(Instant, u32)>; 2],
    dropped: u64,
    last_gap: Option<Instant>,
    pub is_writing: bool,
}

impl Queue {
    /// Returns whether there was room.
    pub fn push(&mut self, priority: Priority, line: impl FnOnce() -> Arc<str>, now: Instant) -> bool {
        let has_room = match self.refusals.get_mut(priority as usize) {
            None if priority == Priority::Flow => self.flow_bytes < MAX_FLOW_BYTES,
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
            *if priority == Priority::Flow { &mut self.flow_bytes } else { &mut self.bytes } += line.len();
            self.lines.push(line);
        } else {
            self.dropped += 1;
        }
        has_room
    }

    pub fn when_written(&mut self, notification: Notification) {
        self.when_written.push(notification);
    }

    pub fn note_dropped(&mut self, count: u64) {
        self.dropped += count;
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn take(&mut self, now: Instant) -> Taken {
        let is_due = self.dropped > 0 && self.last_gap.is_none_or(|last| now - last >= SECOND);
        self.last_gap = if is_due { Some(now) } else { self.last_gap };
        (self.bytes, self.flow_bytes) = (0, 0);
        let dropped = if is_due { std::mem::take(&mut self.dropped) } else { 0 };
        Taken { lines: std::mem::take(&mut self.lines), dropped, when_written: std::mem::take(&mut self.when_written) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_strangers_or_flows_leaves_room_for_the_rest_and_every_drop_is_counted() {
        let (mut queue, start) = (Queue::default(), Instant::now());
        let mut offer = |priority, count, seconds| {
            (0..count).filter(|_| queue.push(priority, || "x".repeat(1024).into(), start + SECOND * seconds)).count()
        };
        assert_eq!([offer(Priority::StrangersRefusal, 1000, 0), offer(Priority::Refusal, 50, 0)], [100, 50]);
        assert_eq!(offer(Priority::Flow, 20_000, 0), 16_384);
        let flood: usize = (1..100).map(|second| offer(Priority::StrangersRefusal, 1000, second)).sum();
        assert_eq!([150 + flood, offer(Priority::Membership, 10_000, 100)], [2048, 6144]);
        let Taken { lines, dropped, .. } = queue.take(start);
        assert_eq!((lines.len(), lines.len() as u64 + dropped), (8192 + 16_384, 130_050));
    }
}
