//! Sets the webhook's `caBundle`, so that the API server trusts it. The Helm chart omits that field so that its output
//! is the same every time.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration as Configuration, core::v1::Secret},
};
use kube::Resource;
use serde_json::json;
use tokio::sync::Notify;
use vpc_k8s::{
    cache::Cache,
    objects::{ApiError, Readable},
    secrets::WEBHOOK_CERTIFICATE,
};
use vpc_runtime::{admin::Readiness, logging::LogOnce, retry::Backoff};

use crate::authority;

pub const CONFIGURATION: &str = "vpc-sidecar";
pub const TOPIC: &str = "the webhook's certificate";

/// Keeps `caBundle` up to date. Every replica runs this, so that each knows when its webhook can be called. They do not
/// conflict, because they all write the same value.
pub async fn keep(
    configurations: Arc<Cache<Configuration>>,
    secrets: Arc<Cache<Secret>>,
    readiness: Readiness,
) -> anyhow::Result<()> {
    let changed = Arc::new(Notify::new());
    let _subscriptions = [configurations.notify(&changed), secrets.notify(&changed)];
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
    let (mut log_once, mut has_worked) = (LogOnce::default(), false);
    loop {
        match ensure(&configurations, &secrets).await {
            Ok(is_trusted) => {
                has_worked |= is_trusted;
                if is_trusted {
                    readiness.done(TOPIC);
                }
                changed.notified().await;
            }
            Err(ApiError::Stale) => backoff.wait().await,
            Err(error) => {
                log_once.raise(&error.to_string());
                if !has_worked {
                    readiness.wait(TOPIC, &error.to_string());
                }
                tokio::time::timeout(backoff.next_delay(), changed.notified()).await.ok();
            }
        }
    }
}

/// Updates `caBundle` where it differs. Returns `false` if there is no certificate yet.
async fn ensure(configurations: &Cache<Configuration>, secrets: &Cache<Secret>) -> Result<bool, ApiError> {
    let Some(bundle) = authority::bundle_in(secrets, WEBHOOK_CERTIFICATE) else {
        return Ok(false);
    };
    // If the configuration is missing, no pod gets a sidecar, but the manager can still be ready.
    let Some(stored) = configurations.get(CONFIGURATION) else { return Ok(true) };
    let bundle = Some(ByteString(bundle.into_bytes()));
    let webhooks = stored.readable().and_then(|configuration| configuration.webhooks.as_deref()).unwrap_or_default();
    let outdated = webhooks.iter().filter(|webhook| webhook.client_config.ca_bundle != bundle);
    let changes: Vec<_> =
        outdated.map(|webhook| json!({"name": webhook.name, "clientConfig": {"caBundle": bundle}})).collect();
    if !changes.is_empty() {
        configurations.patch_by_key(stored.meta(), json!({"webhooks": changes})).await?;
    }
    Ok(true)
}
