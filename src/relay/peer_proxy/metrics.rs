//! The peer proxy's metrics.

use std::{collections::HashSet, sync::Arc};

use hyper::StatusCode;
use parking_lot::Mutex;
use prometheus::{IntCounter, IntCounterVec};
use tokio::sync::Semaphore;
use vpc_api::lease::RelayLease;
use vpc_k8s::Cluster;
use vpc_runtime::metrics::Metrics;

use super::{MAX_PROXIED, document::Target};

pub const NO_ADDRESS: &str = "endpoint_resolution";
pub const TRANSPORT: &str = "proxy_transport";
pub const LIMIT: &str = "limit_reached";

/// This bounds the metrics' cardinality. Only targets that a peer lists are counted, but networks come and go.
const MAX_TARGETS: usize = 1000;
const OTHER: &str = "_other";

pub struct ProxyMetrics {
    rerouted: IntCounterVec,
    errors: IntCounterVec,
    targets: Mutex<HashSet<Target>>,
    pub unresolved: IntCounter,
    pub unfetched: IntCounter,
}

impl ProxyMetrics {
    pub fn new(metrics: &Metrics, cluster: &Cluster, proxied: Arc<Semaphore>) -> Self {
        let help = "Requests sent to other relays. Fetches of their documents have no version or network.";
        let rerouted = metrics.counters("rerouted_request_total", help, &["code", "version", "network"]);
        rerouted.with_label_values(&["200", "", ""]);
        let help = "Requests that could not be passed to another relay.";
        let errors = metrics.counters("peer_proxy_errors_total", help, &["type", "version", "network"]);
        for kind in [NO_ADDRESS, TRANSPORT, LIMIT] {
            errors.with_label_values(&[kind, "", ""]);
        }
        let help = "Failures to learn what other relays serve.";
        let sync = metrics.counters("peer_discovery_sync_errors_total", help, &["type"]);
        let [unlisted, unresolved, unfetched] =
            ["lease_list", "hostport_resolution", "fetch_discovery"].map(|kind| sync.with_label_values(&[kind]));
        let open = metrics.gauge("peer_proxy_connections", "Connections that are being passed to other relays.");
        let watch_errors = cluster.watch_errors::<RelayLease>();
        metrics.on_scrape(move || {
            unlisted.inc_by(watch_errors.get().saturating_sub(unlisted.get()));
            open.set((MAX_PROXIED - proxied.available_permits()) as i64);
        });
        Self { rerouted, errors, targets: Mutex::default(), unresolved, unfetched }
    }

    pub fn fetched(&self, code: StatusCode) {
        self.rerouted.with_label_values(&[code.as_str(), "", ""]).inc();
    }

    pub fn rerouted(&self, code: StatusCode, target: &Target) {
        self.count(&self.rerouted, code.as_str(), target);
    }

    pub fn failed(&self, kind: &str, target: &Target) {
        self.count(&self.errors, kind, target);
    }

    fn count(&self, counters: &IntCounterVec, first: &str, target: &Target) {
        let mut targets = self.targets.lock();
        if targets.len() < MAX_TARGETS {
            targets.insert(target.clone());
        }
        let labels: [&str; 3] =
            if targets.contains(target) { [first, &target.version, &target.network] } else { [first, OTHER, OTHER] };
        counters.with_label_values(&labels).inc();
    }
}
