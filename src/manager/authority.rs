//! Keeps the certificate authority, and the relays' certificate fresh.

use std::{sync::Arc, time::Duration};

use anyhow::Context as _;
use k8s_openapi::api::core::v1::Secret;
use time::OffsetDateTime;
use tokio::sync::Notify;

use super::Context;
use crate::{
    auth::certificates::{self, Pair},
    cluster::{
        cache::Cache,
        objects::{ApiError, Stored},
        secrets::{self, AUTHORITY, CA_CERT, CA_KEY, RELAY_CERTIFICATE, TLS_CERT, TLS_KEY},
    },
    process::{logging::Complaints, metrics::Metrics, retry::Backoff},
};

const RECHECK: Duration = Duration::from_secs(3600);

/// `attempted` hears when the first attempt is over.
pub async fn keep(context: Arc<Context>, attempted: Arc<Notify>) -> anyhow::Result<()> {
    let secrets = &context.caches.secrets;
    let changed = Arc::new(Notify::new());
    let notify = changed.clone();
    let _subscription = secrets.subscribe(move |change| {
        if [AUTHORITY, RELAY_CERTIFICATE].contains(&change.name()) {
            notify.notify_one();
        }
    });
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
    let mut complaints = Complaints::default();
    loop {
        let result = ensure(secrets).await;
        attempted.notify_one();
        match &result {
            Ok(()) => backoff.reset(),
            Err(error) if ApiError::is_stale(error) => {}
            Err(error) => complaints.raise(&format!("{error:#}")),
        }
        let wait = if result.is_ok() { RECHECK } else { backoff.next_delay() };
        tokio::time::timeout(wait, changed.notified()).await.ok();
    }
}

async fn ensure(secrets: &Cache<Secret>) -> anyhow::Result<()> {
    let now = OffsetDateTime::now_utc();
    // A damaged authority is never replaced: that would lock out every agent that is offline.
    let damaged = || format!("Secret {AUTHORITY} is damaged: restore it, or delete it to start a new authority");
    let stored = secrets.get_or_fetch(AUTHORITY).await?;
    let authority = match &stored {
        Some(stored) => read_pair(stored, CA_CERT, CA_KEY).with_context(damaged)?,
        None => Pair::new_authority(now)?,
    };
    secrets.ensure(AUTHORITY, stored, &[(CA_CERT, &authority.certificate), (CA_KEY, &authority.key)]).await?;

    let stored = secrets.get_or_fetch(RELAY_CERTIFICATE).await?;
    let pair = match stored.as_ref().and_then(|stored| read_pair(stored, TLS_CERT, TLS_KEY)) {
        Some(pair) if pair.is_current(&authority, now) => pair,
        _ => authority.issue_for_relays(now).with_context(damaged)?,
    };
    let entries = [(TLS_CERT, pair.certificate.as_str()), (TLS_KEY, &pair.key), (CA_CERT, &authority.certificate)];
    secrets.ensure(RELAY_CERTIFICATE, stored, &entries).await?;
    Ok(())
}

fn read_pair(secret: &Stored<Secret>, certificate: &str, key: &str) -> Option<Pair> {
    Some(Pair { certificate: secrets::text(secret, certificate)? + "\n", key: secrets::text(secret, key)? + "\n" })
}

/// What agents should trust, once there is an authority.
pub fn bundle(secrets: &Cache<Secret>) -> Option<String> {
    let bundle = secrets::text(&*secrets.get(AUTHORITY)?, CA_CERT)?;
    certificates::expiry(&bundle).map(|_| bundle + "\n")
}

pub fn export_expiry(metrics: &Metrics, secrets: Arc<Cache<Secret>>) {
    let expiry =
        metrics.gauges("certificate_expiry_timestamp_seconds", "When a certificate expires.", &["certificate"]);
    metrics.on_scrape(move || {
        for (label, name, key) in [("ca", AUTHORITY, CA_CERT), ("relay", RELAY_CERTIFICATE, TLS_CERT)] {
            match secrets.get(name).and_then(|secret| certificates::expiry(&secrets::text(&secret, key)?)) {
                Some(seconds) => expiry.with_label_values(&[label]).set(seconds),
                None => drop(expiry.remove_label_values(&[label])),
            }
        }
    });
}
