//! Tracks the relays that this one has been unable to link to for a while, so that its Relay object can list them.

use std::{convert::Infallible, time::Duration};

use tokio::{sync::watch, time::timeout};
use vpc_api::relay::Unreachable;

/// An outage is listed only after this long, so that a restart or a few lost datagrams cause no API write.
const DEBOUNCE: Duration = Duration::from_secs(5);
const MAX_CAUSE_BYTES: usize = 300;

/// The unreachable relays, sorted by name.
pub type Outages = watch::Sender<Vec<Unreachable>>;

#[derive(Clone, PartialEq)]
pub enum LinkState {
    Works,
    /// The control connection cannot be opened. The string gives the cause.
    NoConnection(String),
    NoUdp,
}

/// A guard that removes a relay's entry from the list when it is dropped.
struct Entry<'a> {
    outages: &'a Outages,
    relay: &'a str,
}

/// Keeps one relay's entry in `outages` up to date, until the future is dropped.
pub async fn report(outages: &Outages, relay: &str, source: &watch::Sender<LinkState>) -> Infallible {
    // The waits below cannot fail, because the sender is borrowed here and so outlives them.
    let (entry, mut state) = (Entry { outages, relay }, source.subscribe());
    loop {
        let recovered = timeout(DEBOUNCE, async { drop(state.wait_for(|state| *state == LinkState::Works).await) });
        let shown = if recovered.await.is_ok() { LinkState::Works } else { state.borrow().clone() };
        entry.set(match &shown {
            LinkState::Works => None,
            LinkState::NoConnection(cause) => Some(&cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)]),
            LinkState::NoUdp => Some("no answer over UDP"),
        });
        // The error text varies between attempts, so only a change in the kind of state counts.
        let kind = std::mem::discriminant(&shown);
        drop(state.wait_for(|state| std::mem::discriminant(state) != kind).await);
    }
}

impl Entry<'_> {
    fn set(&self, cause: Option<&str>) {
        self.outages.send_if_modified(|all| {
            let before = all.clone();
            all.retain(|entry| entry.name != self.relay);
            all.extend(cause.map(|cause| Unreachable { name: self.relay.to_owned(), cause: cause.to_owned() }));
            all.sort_by(|a, b| a.name.cmp(&b.name));
            *all != before
        });
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.set(None);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_lasting_outage_is_listed_and_a_new_wording_changes_nothing() {
        let (outages, state) = (Outages::default(), watch::Sender::new(LinkState::Works));
        let steps = async {
            let failed = |cause: &str| LinkState::NoConnection(cause.into());
            for (next, seconds, expected) in [
                (LinkState::NoUdp, 4, None),
                (LinkState::Works, 9, None),
                (failed("refused"), 6, Some("refused")),
                (failed("no answer"), 60, Some("refused")),
                (LinkState::NoUdp, 6, Some("no answer over UDP")),
                (LinkState::Works, 1, None),
                (failed("refused"), 6, Some("refused")),
            ] {
                state.send_replace(next);
                sleep(Duration::from_secs(seconds)).await;
                assert_eq!(outages.borrow().first().map(|entry| entry.cause.as_str()), expected);
            }
        };
        tokio::select! {
            never = report(&outages, "b", &state) => match never {},
            () = steps => {}
        }
        assert!(outages.borrow().is_empty());
    }
}
