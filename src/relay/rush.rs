//! Notices when the members of a relay that has just started all come back at once, so that other work can wait.
//!
//! Only admitted members count, so strangers can neither start a rush nor prolong one.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// It is a rush while this many members have joined within `WINDOW`.
const JOINS: usize = 50;
const WINDOW: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(30);

pub struct Rush {
    started: Instant,
    joins: Mutex<VecDeque<Instant>>,
}

impl Rush {
    pub fn new(started: Instant) -> Self {
        Self { started, joins: Mutex::default() }
    }

    pub fn note_join(&self, now: Instant) {
        let mut joins = self.joins.lock();
        joins.truncate(JOINS - 1);
        joins.push_front(now);
    }

    pub fn is_on(&self, now: Instant) -> bool {
        now - self.started < LONGEST && self.joins.lock().get(JOINS - 1).is_some_and(|oldest| now - *oldest < WINDOW)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_joins_soon_after_the_start_are_a_rush() {
        let start = Instant::now();
        let after = |count: u32, millis| {
            let (rush, step) = (Rush::new(start), Duration::from_millis(millis));
            (1..=count).for_each(|number| rush.note_join(start + step * number));
            [Duration::ZERO, WINDOW].map(|pause| rush.is_on(start + step * count + pause))
        };
        assert_eq!(after(2000, 10), [true, false]);
        assert_eq!([after(49, 1), after(200, 100), after(3000, 10)], [[false; 2]; 3]);
    }
}
