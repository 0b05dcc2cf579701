//! Elects a leader with a `coordination.k8s.io` Lease.
//!
//! Every write carries the version that was read, and expiry is measured on the local monotonic clock from when
//! the Lease was last seen to change, so clocks need not agree.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use vpc_runtime::logging::LogOnce;

use super::objects::{ApiError, Objects, Result, named};

#[derive(Clone, Copy)]
struct Timing {
    lease: Duration,
    /// This is shorter than `lease`, so that a leader stops before another may start.
    renew_deadline: Duration,
}

/// The normal timing is short because a lost node may have run the leader, and that node's members must still be
/// removed from their services within 10 s.
const SHORT: Timing = Timing { lease: Duration::from_secs(7), renew_deadline: Duration::from_secs(6) };
/// This is client-go's default timing, which tolerates a slow API server.
const LONG: Timing = Timing { lease: Duration::from_secs(15), renew_deadline: Duration::from_secs(10) };
/// How long `LONG` stays in use after the API server was slow or unreachable.
const CAUTION: Duration = Duration::from_secs(300);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
/// This interval bounds how long a candidate takes to notice a free Lease.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Elector {
    leases: Objects<Lease>,
    name: &'static str,
    identity: String,
    seen: Option<(LeaseSpec, Instant)>,
    renewed: Instant,
    /// The timing that the last renewal used.
    timing: Timing,
    last_trouble: Option<Instant>,
    log_once: LogOnce,
}

impl Elector {
    pub fn new(leases: Objects<Lease>, name: &'static str, identity: String) -> Self {
        Self {
            leases,
            name,
            identity,
            seen: None,
            renewed: Instant::now(),
            timing: SHORT,
            last_trouble: None,
            log_once: LogOnce::default(),
        }
    }

    /// Returns once this process leads. After each attempt it calls `report` with the error, if there was one.
    pub async fn acquire(&mut self, report: impl Fn(Option<String>)) {
        loop {
            let result = self.attempt().await;
            report(result.as_ref().err().map(ToString::to_string));
            match result {
                // Leadership starts only if enough time is left to renew the Lease.
                Ok(true) if self.renewed.elapsed() < self.timing.renew_deadline / 2 => return,
                Ok(true) => self.log_once.raise("the Kubernetes API is too slow to hold the leader Lease"),
                _ => {}
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns as soon as this process can no longer be sure that it leads.
    pub async fn hold(&mut self) {
        loop {
            let deadline = self.renewed + self.timing.renew_deadline;
            let renew = async {
                sleep(RENEW_INTERVAL).await;
                self.attempt().await
            };
            match timeout_at(deadline, renew).await {
                Err(_) => return self.last_trouble = Some(Instant::now()),
                Ok(Ok(false)) => return,
                Ok(_) => {}
            }
        }
    }

    /// Releases the Lease so that the next candidate can lead at once. If this fails, the Lease simply expires.
    pub async fn release(&self) {
        let release = async {
            let mut lease = self.read().await.ok()??;
            lease.spec.as_mut()?.holder_identity.take().filter(|holder| *holder == self.identity)?;
            self.leases.replace(&lease).await.ok()
        };
        timeout(RENEW_INTERVAL, release).await.ok();
    }

    async fn attempt(&mut self) -> Result<bool> {
        let started = Instant::now();
        let timing = if self.last_trouble.is_some_and(|time| time.elapsed() < CAUTION) { LONG } else { SHORT };
        let result = self.take_or_renew(timing).await;
        if started.elapsed() > RENEW_INTERVAL || matches!(result, Err(ApiError::Unreachable(_))) {
            self.last_trouble = Some(Instant::now());
        }
        match &result {
            Ok(true) => (self.renewed, self.timing) = (started, timing),
            Ok(false) | Err(ApiError::Stale) => {}
            Err(error) => self.log_once.raise(&error.to_string()),
        }
        result
    }

    async fn take_or_renew(&mut self, timing: Timing) -> Result<bool> {
        let found = self.read().await?;
        // If the Lease was deleted, the last spec seen still applies, because its holder may not have noticed yet. The
        // same goes if a restore rolled it back to an earlier holder, for whom nobody needs to wait.
        if let Some(spec) = found.as_ref().map(|lease| lease.spec.clone().unwrap_or_default())
            && self
                .seen
                .as_ref()
                .is_none_or(|(seen, _)| *seen != spec && seen.lease_transitions <= spec.lease_transitions)
        {
            self.seen = Some((spec, Instant::now()));
        }
        let (current, age) = self.seen.clone().map(|(spec, since)| (spec, since.elapsed())).unwrap_or_default();
        let Some(spec) = next_spec(current, age, &self.identity, MicroTime(Timestamp::now())) else { return Ok(false) };
        let spec = Some(LeaseSpec { lease_duration_seconds: Some(timing.lease.as_secs() as i32), ..spec });
        let written = match found {
            Some(lease) => self.leases.replace(&Lease { spec, ..lease }).await?,
            None => self.leases.create(&Lease { metadata: named(self.name), spec }).await?,
        };
        self.seen = written.spec.map(|spec| (spec, Instant::now()));
        Ok(true)
    }

    async fn read(&self) -> Result<Option<Lease>> {
        Ok(self.leases.get(self.name).await?.and_then(|lease| lease.0.ok()))
    }
}

/// Returns the spec to write in order to lead, or `None` if another process holds an unexpired Lease.
fn next_spec(current: LeaseSpec, unchanged_for: Duration, identity: &str, now: MicroTime) -> Option<LeaseSpec> {
    let is_short = current.lease_duration_seconds == Some(SHORT.lease.as_secs() as i32);
    let duration = if is_short { SHORT.lease } else { LONG.lease };
    match current.holder_identity.as_deref().unwrap_or_default() {
        holder if holder == identity => Some(LeaseSpec { renew_time: Some(now), ..current }),
        holder if holder.is_empty() || unchanged_for >= duration => Some(LeaseSpec {
            holder_identity: Some(identity.to_owned()),
            acquire_time: Some(now.clone()),
            renew_time: Some(now),
            lease_transitions: Some(current.lease_transitions.map_or(0, |count| count.saturating_add(1))),
            ..current
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_lease_passes_on_only_after_observed_silence_whatever_its_timestamps_say() {
        let now = || MicroTime(Timestamp::now());
        let held = next_spec(LeaseSpec::default(), Duration::ZERO, "a", MicroTime(Timestamp::UNIX_EPOCH)).unwrap();
        assert_eq!(next_spec(held.clone(), Duration::from_secs(14), "b", now()), None);
        assert_eq!(next_spec(held.clone(), Duration::ZERO, "a", now()).unwrap().acquire_time, held.acquire_time);
        let taken = next_spec(held.clone(), LONG.lease, "b", now()).unwrap();
        assert_eq!((taken.holder_identity.as_deref(), taken.lease_transitions), (Some("b"), Some(1)));
        let short = LeaseSpec { lease_duration_seconds: Some(7), ..held };
        let is_taken = |seconds| next_spec(short.clone(), Duration::from_secs(seconds), "b", now()).is_some();
        assert_eq!([6, 7].map(is_taken), [false, true]);
    }
}
