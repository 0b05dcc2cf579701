//! Tracks this process's claim to its key, against any other process that has a copy of the key. It does no I/O.

use std::time::{Duration, SystemTime};

use vpc_protocol::control::{Instance, Reason};

/// After this long without a relay, the claim lapses, and a process that has taken the key meanwhile keeps it.
const LAPSE: Duration = Duration::from_secs(60);

pub struct KeyOwnership {
    instance: Instance,
    /// This uses the wall clock, which keeps running while the host sleeps.
    last_connected: SystemTime,
}

impl KeyOwnership {
    pub fn new(id: u32, now: SystemTime) -> Self {
        Self { instance: Instance { id, held_since: None, is_patient: false }, last_connected: now }
    }

    /// Drops the claim if it has lapsed, and returns the `Instance` to send in the next join.
    pub fn review(&mut self, is_connected: bool, now: SystemTime) -> Instance {
        if now.duration_since(self.last_connected).is_ok_and(|absence| absence >= LAPSE) {
            // A device's claim is negative, since the newest one wins there. Dropping it would raise its priority.
            self.instance.held_since.take_if(|since| *since >= 0);
        }
        if is_connected {
            self.last_connected = now;
        }
        self.instance
    }

    pub fn admitted(&mut self, held_since: Option<i64>, now: SystemTime) {
        self.instance.held_since = self.instance.held_since.into_iter().chain(held_since).min();
        (self.instance.is_patient, self.last_connected) = (false, now);
    }

    /// Records a refusal. Returns whether this process has taken a new ID, in which case its connections must end.
    pub fn refused(&mut self, reason: Reason, fresh_id: u32) -> bool {
        let Instance { id, held_since, is_patient } = &mut self.instance;
        match reason {
            Reason::Duplicate => (*held_since, *is_patient) = (None, true),
            // We always disconnect before we redial a relay, so another process must have our ID, such as a VM's clone.
            Reason::Replaced => (*id, *held_since) = (fresh_id, held_since.map(|since| since - 1)),
            _ => {}
        }
        reason == Reason::Replaced
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_outlasts_a_short_outage_and_beats_a_snapshot_of_itself() {
        let at = |second| SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        let mut key_ownership = KeyOwnership::new(9, at(0));
        [7, 8].into_iter().for_each(|stamp| key_ownership.admitted(Some(stamp), at(0)));
        let snapshot = key_ownership.review(true, at(50));
        assert_eq!(key_ownership.review(false, at(109)).held_since, Some(7));
        assert!(key_ownership.refused(Reason::Replaced, 10) && key_ownership.review(false, at(109)).precedes(snapshot));
        assert_eq!(key_ownership.review(true, at(110)).held_since, None, "it has slept");
        key_ownership.admitted(Some(-7), at(110));
        assert_eq!(key_ownership.review(false, at(999)).held_since, Some(-7));
    }
}
