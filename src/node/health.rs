//! Serves `/livez` and `/healthz` in kube-proxy's format.

use std::time::{Duration, Instant, SystemTime};

use axum::{
    Router,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::get,
};
use chrono::{DateTime, SecondsFormat, Utc};
use prometheus::IntCounterVec;
use serde_json::{Map, Value, json};
use tokio::sync::watch;
use vpc_runtime::metrics::Metrics;
use vpc_service_proxy::{Status, TableStatus};

use super::own_node::Known;

/// The proxy is unhealthy once a change has waited this long to be programmed.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Health {
    status: watch::Receiver<Status>,
    node: watch::Receiver<Known>,
    livez: IntCounterVec,
    healthz: IntCounterVec,
}

impl Health {
    pub fn new(status: watch::Receiver<Status>, node: watch::Receiver<Known>, metrics: &Metrics) -> Self {
        let [livez, healthz] = ["livez", "healthz"].map(|path| {
            let answers = metrics.counters(&format!("proxy_{path}_total"), &format!("Answers to /{path}."), &["code"]);
            for code in ["200", "503"] {
                answers.with_label_values(&[code]);
            }
            answers
        });
        Self { status, node, livez, healthz }
    }

    pub fn is_healthy(&self) -> bool {
        self.status.borrow().values().all(|table| keeps_up(table, Instant::now()))
    }

    pub fn routes(&self) -> Router {
        let (live, healthy) = (self.clone(), self.clone());
        Router::new()
            .route("/livez", get(async move || live.answer(&live.livez, None)))
            .route("/healthz", get(async move || healthy.answer(&healthy.healthz, Some(healthy.is_eligible()))))
    }

    fn is_eligible(&self) -> bool {
        self.node.borrow().as_ref().is_some_and(|facts| facts.is_eligible)
    }

    fn answer(&self, answers: &IntCounterVec, is_eligible: Option<bool>) -> Response {
        let (ok, body) = report(&self.status.borrow(), is_eligible, Instant::now(), SystemTime::now());
        let response = json_response(ok, &body);
        answers.with_label_values(&[response.status().as_str()]).inc();
        response
    }
}

pub fn json_response(ok: bool, body: &Value) -> Response {
    let code = if ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (code, [("content-type", "application/json"), ("x-content-type-options", "nosniff")], body.to_string())
        .into_response()
}

fn keeps_up(table: &TableStatus, now: Instant) -> bool {
    table.behind_since.is_none_or(|since| now.saturating_duration_since(since) < TIMEOUT)
}

fn report(status: &Status, is_eligible: Option<bool>, now: Instant, clock: SystemTime) -> (bool, Value) {
    let text = |time: Option<SystemTime>| {
        DateTime::<Utc>::from(time.unwrap_or(SystemTime::UNIX_EPOCH)).to_rfc3339_opts(SecondsFormat::AutoSi, true)
    };
    let healthy = status.values().all(|table| keeps_up(table, now));
    let ok = healthy && is_eligible != Some(false);
    let updated = if ok { Some(clock) } else { status.values().filter_map(|table| table.updated).max() };
    let of_table = |table: &TableStatus| json!({"lastUpdated": text(table.updated), "healthy": keeps_up(table, now)});
    let tables: Map<_, _> = status.iter().map(|(family, table)| (family.name().to_owned(), of_table(table))).collect();
    let mut body =
        json!({"lastUpdated": text(updated), "currentTime": text(Some(clock)), "healthy": healthy, "status": tables});
    if let Some(is_eligible) = is_eligible {
        body["nodeEligible"] = json!(is_eligible);
    }
    (ok, body)
}

#[cfg(test)]
mod tests {
    use vpc_service_proxy::Family;

    use super::*;

    #[test]
    fn a_family_is_unhealthy_once_a_change_has_waited_a_minute() {
        let (queued, epoch) = (Instant::now(), SystemTime::UNIX_EPOCH);
        let behind =
            TableStatus { updated: Some(epoch + Duration::from_secs(5)), behind_since: Some(queued), problem: None };
        let status = Status::from([(Family::V4, TableStatus::default()), (Family::V6, behind)]);
        let after = |seconds, is_eligible| {
            report(&status, is_eligible, queued + Duration::from_secs(seconds), epoch + Duration::from_secs(seconds))
        };
        let (ok, body) = after(59, None);
        assert!(ok && body["lastUpdated"] == "1970-01-01T00:00:59Z" && body.get("nodeEligible").is_none(), "{body}");
        let (ok, body) = after(59, Some(false));
        assert!(!ok && body["healthy"] == true && body["nodeEligible"] == false, "{body}");
        let (ok, body) = after(60, Some(true));
        assert!(!ok && body["lastUpdated"] == "1970-01-01T00:00:05Z", "{body}");
        assert_eq!([&body["status"]["IPv4"]["healthy"], &body["status"]["IPv6"]["healthy"]], [true, false]);
    }
}
