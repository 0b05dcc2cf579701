//! A clock that stops while the API server is unreachable or this process is frozen. Timeouts use it because, during
//! such a gap, nobody could renew a Lease or the manager could not see the renewal.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use vpc_k8s::objects::Objects;

/// A successful probe advances the clock by at most the probe interval plus this much, however late it returns.
const SLACK: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct ObservedClock {
    interval: Duration,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    confirmed: Duration,
    last_contact: Option<Instant>,
}

impl ObservedClock {
    pub fn new(interval: Duration) -> Self {
        Self { interval, state: Arc::default() }
    }

    /// Returns the observed time. It may step back by up to one interval when a probe fails.
    pub fn now(&self) -> Duration {
        let state = self.state.lock();
        state.confirmed + state.last_contact.map_or(Duration::ZERO, |contact| contact.elapsed().min(self.interval))
    }

    /// Advances the clock by periodically reading a Lease, a request that the API server cannot answer without etcd.
    pub async fn follow(self, leases: Objects<Lease>, name: &str) -> anyhow::Result<()> {
        loop {
            self.record(leases.get(name).await.is_ok());
            sleep(self.interval).await;
        }
    }

    fn record(&self, in_contact: bool) {
        let mut state = self.state.lock();
        let gap = state.last_contact.map(|contact| contact.elapsed());
        state.confirmed += gap.filter(|_| in_contact).unwrap_or_default().min(self.interval + SLACK);
        state.last_contact = in_contact.then(Instant::now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_outage_counts_for_nothing_and_a_freeze_for_one_probe() {
        let clock = ObservedClock::new(Duration::from_secs(1));
        // The probes simulate two good seconds, an outage, a good second, a freeze and another good second.
        let probes =
            [(0, true), (1, true), (1, true), (1, false), (1, false), (1, true), (1, true), (90, true), (1, true)];
        for (seconds, in_contact) in probes {
            sleep(Duration::from_secs(seconds)).await;
            clock.record(in_contact);
        }
        assert_eq!(clock.now(), Duration::from_millis(5500));
        sleep(Duration::from_secs(90)).await;
        assert_eq!(clock.now(), Duration::from_millis(6500));
    }
}
