//! Serves the HTTP endpoints for health probes and metrics.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Context;
use axum::{
    Router,
    http::{StatusCode, Uri},
    routing::get,
};
use parking_lot::Mutex;
use vpc_command_line::flags::ListenAddr;

use super::{metrics::Metrics, tasks::Tasks};

/// The things that the process is still waiting for, by topic. The process is ready when there are none.
#[derive(Clone)]
pub struct Readiness(Arc<Mutex<BTreeMap<String, String>>>);

impl Readiness {
    /// Starts with one pending topic, so that no probe passes before startup has registered the others.
    pub fn waiting_for(topic: &str) -> Self {
        let readiness = Self(Arc::default());
        readiness.wait(topic, "starting");
        readiness
    }

    pub fn wait(&self, topic: &str, detail: &str) {
        self.0.lock().insert(topic.to_owned(), detail.to_owned());
    }

    pub fn done(&self, topic: &str) {
        self.0.lock().remove(topic);
    }

    pub fn is_ready(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn is_waiting_for(&self, topic: &str) -> bool {
        self.0.lock().contains_key(topic)
    }

    pub fn waits(&self) -> Vec<String> {
        describe(&self.0.lock())
    }

    /// Answers `/readyz`. As on the API server, `?exclude=TOPIC` ignores a topic.
    fn report(&self, uri: &Uri) -> (StatusCode, String) {
        let mut topics = self.0.lock().clone();
        for topic in uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.strip_prefix("exclude=")) {
            topics.remove(topic);
        }
        let waits: String = describe(&topics).into_iter().map(|wait| wait + "\n").collect();
        if waits.is_empty() { (StatusCode::OK, "ok\n".to_owned()) } else { (StatusCode::SERVICE_UNAVAILABLE, waits) }
    }
}

fn describe(topics: &BTreeMap<String, String>) -> Vec<String> {
    topics.iter().map(|(topic, why)| format!("waiting for {topic}: {why}")).collect()
}

pub fn health_routes(readiness: Readiness) -> Router {
    Router::new()
        .route("/livez", get(async || "ok\n"))
        .route("/readyz", get(async move |uri: Uri| readiness.report(&uri)))
}

pub fn metrics_routes(metrics: Metrics) -> Router {
    Router::new().route("/metrics", get(async move || ([("content-type", prometheus::TEXT_FORMAT)], metrics.render())))
}

pub fn serve(tasks: &mut Tasks, flag: &'static str, address: ListenAddr, routes: Router) -> anyhow::Result<()> {
    let listener = address.tcp().with_context(|| format!("cannot listen on {address}; choose another {flag}"))?;
    tasks.spawn(flag, async { Ok(axum::serve(listener, routes).await?) });
    Ok(())
}

/// Serves health and metrics together, as the dataplane's roles do.
pub fn serve_both(
    tasks: &mut Tasks,
    address: Option<ListenAddr>,
    readiness: &Readiness,
    metrics: &Metrics,
) -> anyhow::Result<()> {
    let routes = health_routes(readiness.clone()).merge(metrics_routes(metrics.clone()));
    address.map_or(Ok(()), |address| serve(tasks, "--admin-addr", address, routes))
}
