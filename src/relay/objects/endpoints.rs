//! Keeps the discovery Service's Endpoints and EndpointSlices in sync with the live relays.

mod adapter;
mod leases;
mod master_count;
mod options;
mod reconciler;

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, Notify},
    time::timeout,
};
use vpc_k8s::{Cluster, objects::ApiError};
use vpc_runtime::{logging::LogOnce, metrics::Metrics, retry::Backoff, tasks::Tasks};

pub use self::options::Options;
use self::{
    options::Mode,
    reconciler::{Presence, Reconciler},
};
use crate::Shared;

const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(20);
/// If the API is down, leaving the Service delays the members' move by at most this long.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

/// A handle on the reconciler. The lock keeps a round from overlapping with `leave`. With `None`, a round does nothing.
pub struct Endpoints(Mutex<Option<Reconciler>>);

impl Endpoints {
    pub fn start(shared: &Arc<Shared>, cluster: &Cluster, metrics: &Metrics, tasks: &mut Tasks) -> Arc<Self> {
        let skipped = metrics.gauge("relay_endpoints_skipped", "Relays left out of the Service for their port.");
        let errors = metrics.counter("relay_endpoint_errors_total", "Failed rounds of the endpoint reconciler.");
        if shared.options.endpoints.mode == Mode::None {
            return Arc::new(Self(Mutex::default()));
        }
        let interval = (shared.options.lease_renew_interval / 2).min(LONGEST_INTERVAL);
        let endpoints = Arc::new(Self(Mutex::new(Some(Reconciler::new(shared, cluster, interval, skipped)))));
        tasks.spawn("the endpoint reconciler", endpoints.clone().keep(shared.clone(), interval, errors));
        endpoints
    }

    /// Stops the rounds, removes this relay from the Service, and destroys the reconciler. A second call does nothing.
    pub async fn leave(&self) {
        let leave = async {
            let Some(mut reconciler) = self.0.lock().await.take() else { return Ok(()) };
            let mut backoff = Backoff::new(FIRST_RETRY, Duration::from_millis(200));
            loop {
                match reconciler.round(Presence::Out).await {
                    Err(ApiError::Stale) => backoff.wait().await,
                    result => return result.map_err(|error| error.to_string()),
                }
            }
        };
        if let Err(problem) = timeout(LEAVE_TIMEOUT, leave).await.unwrap_or(Err("the API is too slow".to_owned())) {
            tracing::warn!("could not leave the discovery Service: {problem}");
        }
    }

    async fn keep(
        self: Arc<Self>,
        shared: Arc<Shared>,
        interval: Duration,
        errors: prometheus::IntCounter,
    ) -> anyhow::Result<()> {
        let changed = Arc::new(Notify::new());
        let notify = changed.clone();
        let _subscription = shared.registration.leases.subscribe(move |change| {
            if leases::is_more_than_a_renewal(change) {
                notify.notify_one();
            }
        });
        let mut backoff = Backoff::new(FIRST_RETRY, interval.min(Duration::from_secs(2)));
        let (mut identity, mut log_once, mut failures) = (shared.feed.identity.clone(), LogOnce::default(), 0);
        loop {
            // Until the relay can accept connections, a round removes any entry that an earlier process left behind.
            let is_ready = identity.borrow_and_update().is_some() && !*shared.draining.borrow();
            let result = match self.0.lock().await.as_mut() {
                Some(reconciler) => reconciler.round(if is_ready { Presence::In } else { Presence::Out }).await,
                None => Ok(()),
            };
            match result {
                Ok(()) => {
                    backoff.reset();
                    log_once.clear();
                    failures = 0;
                    tokio::select! {
                        _ = timeout(interval, changed.notified()) => {}
                        Ok(()) = identity.changed() => {}
                    }
                }
                Err(ApiError::Stale) => backoff.wait().await,
                Err(error) => {
                    errors.inc();
                    failures += 1;
                    // The first failures are not logged, because on a new installation the manager is still creating
                    // the objects.
                    if failures > 6 {
                        log_once.raise(&format!("cannot keep the discovery Service: {error}"));
                    }
                    backoff.wait().await;
                }
            }
        }
    }
}
