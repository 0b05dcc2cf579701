//! Runs work that depends on whole caches, and so needs no controller with a per-object queue.

use std::time::Duration;

use tokio::sync::Notify;
use vpc_runtime::{logging::LogOnce, retry::Backoff};

use super::objects::{ApiError, Result};

/// Runs `work` now and after each change, but no sooner than `pause` after the last run. A failure is retried.
pub async fn on_each_change<F: Future<Output = Result<()>>>(
    changed: &Notify,
    pause: Duration,
    mut work: impl FnMut() -> F,
) -> anyhow::Result<()> {
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(4));
    let mut log_once = LogOnce::default();
    loop {
        match work().await {
            Ok(()) => {
                backoff.reset();
                tokio::time::sleep(pause).await;
                changed.notified().await;
                continue;
            }
            Err(ApiError::Stale) => {}
            Err(error) => log_once.raise(&error.to_string()),
        }
        backoff.wait().await;
    }
}
