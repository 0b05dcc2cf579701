//! Decides when a broken link has lasted long enough for the Relay object to list it. It does no I/O.

use std::{
    mem::discriminant,
    time::{Duration, Instant},
};

/// An outage is listed only after this long, so that a restart or a few lost datagrams cause no API write.
const DEBOUNCE: Duration = Duration::from_secs(5);
const MAX_CAUSE_BYTES: usize = 300;

#[derive(Clone, Default, PartialEq)]
pub enum LinkState {
    #[default]
    Works,
    /// The control connection cannot be opened. The string gives the cause.
    NoConnection(String),
    NoUdp,
}

#[derive(Default)]
pub struct Outage {
    shown: LinkState,
    differs_since: Option<Instant>,
}

impl Outage {
    pub fn update(&mut self, state: &LinkState, now: Instant) {
        // The error text varies between attempts, so only a change in the kind of state counts.
        if discriminant(state) != discriminant(&self.shown) {
            self.differs_since.get_or_insert(now);
        }
        if self.differs_since.take_if(|since| *state == LinkState::Works || now - *since >= DEBOUNCE).is_some() {
            self.shown = state.clone();
        }
    }

    pub fn cause(&self) -> Option<&str> {
        match &self.shown {
            LinkState::Works => None,
            LinkState::NoConnection(cause) => Some(&cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)]),
            LinkState::NoUdp => Some("no answer over UDP"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lasting_outage_is_listed_and_a_new_wording_changes_nothing() {
        let (mut outage, mut now) = (Outage::default(), Instant::now());
        let failed = |cause: &str| LinkState::NoConnection(cause.into());
        for (state, seconds, expected) in [
            (LinkState::NoUdp, 4, None),
            (LinkState::Works, 9, None),
            (failed("refused"), 6, Some("refused")),
            (failed("no answer"), 60, Some("refused")),
            (LinkState::NoUdp, 6, Some("no answer over UDP")),
            (LinkState::Works, 1, None),
            (failed("refused"), 6, Some("refused")),
        ] {
            outage.update(&state, now);
            now += Duration::from_secs(seconds);
            outage.update(&state, now);
            assert_eq!(outage.cause(), expected);
        }
    }
}
