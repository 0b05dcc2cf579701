//! Defines the service proxy's metrics, which are those of kube-proxy under our prefix.

use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec};
use vpc_runtime::metrics::Metrics;

use crate::Family;

const BY_FAMILY: &[&str] = &["ip_family"];

pub struct FeedMetrics {
    pub service_changes: IntCounter,
    pub slice_changes: IntCounter,
    pub services_pending: IntGauge,
    pub slices_pending: IntGauge,
    pub last_queued: IntGaugeVec,
}

impl FeedMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            service_changes: metrics.counter(&rules("service_changes_total"), "Changes to services."),
            slice_changes: metrics.counter(&rules("endpoint_changes_total"), "Changes to slices of endpoints."),
            services_pending: metrics
                .gauge(&rules("service_changes_pending"), "Changed services that wait for a sync."),
            slices_pending: metrics.gauge(&rules("endpoint_changes_pending"), "Changed slices that wait for a sync."),
            last_queued: metrics.gauges(
                &rules("last_queued_timestamp_seconds"),
                "When a sync was last asked for.",
                BY_FAMILY,
            ),
        }
    }
}

pub struct TableMetrics {
    pub any_sync: Histogram,
    pub full_sync: Histogram,
    pub partial_sync: Histogram,
    pub programming: Histogram,
    pub flow_cleanup: Histogram,
    pub last_sync: IntGauge,
    pub stranded: [IntGauge; 2],
    pub sync_failures: IntCounter,
    pub cleanup_failures: IntCounter,
    pub restores: IntCounter,
    pub deleted_flows: IntCounter,
}

impl TableMetrics {
    pub fn for_each(families: &[Family], metrics: &Metrics) -> Vec<Self> {
        let doubling: Vec<_> = (0..15).map(|power| 0.001 * f64::from(1 << power)).collect();
        let seconds = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30)).map(f64::from);
        let latencies: Vec<_> = [0.25, 0.5].into_iter().chain(seconds).collect();
        let histograms: [HistogramVec; 5] = [
            ("sync_proxy_rules", "How long a sync took.", &doubling),
            ("sync_full_proxy_rules", "How long a sync of the whole table took.", &doubling),
            ("sync_partial_proxy_rules", "How long a sync of only the changes took.", &doubling),
            ("network_programming", "From the cause of an endpoint change to its rules.", &latencies),
            ("conntrack_reconciler_sync", "How long a clean-up of UDP flows took.", &doubling),
        ]
        .map(|(name, help, buckets)| {
            metrics.histograms_with(&format!("{name}_duration_seconds"), help, BY_FAMILY, buckets)
        });
        let counters: [IntCounterVec; 4] = [
            (rules("nftables_sync_failures_total"), "Syncs that failed."),
            (rules("nftables_cleanup_failures_total"), "Failures to delete unused chains."),
            (rules("nftables_restores_total"), "Times that the table was found flushed or deleted."),
            ("conntrack_reconciler_deleted_entries_total".to_owned(), "Stale UDP flows that were deleted."),
        ]
        .map(|(name, help)| metrics.counters(&name, help, BY_FAMILY));
        let last_sync = metrics.gauges(&rules("last_timestamp_seconds"), "When a sync last succeeded.", BY_FAMILY);
        let stranded = metrics.gauges(
            &rules("no_local_endpoints_total"),
            "Ports with a Local policy whose endpoints are all on other nodes.",
            &["ip_family", "traffic_policy"],
        );
        let of = |family: &Family| {
            let label = [family.name()];
            let [any_sync, full_sync, partial_sync, programming, flow_cleanup] =
                histograms.each_ref().map(|all| all.with_label_values(&label));
            let [sync_failures, cleanup_failures, restores, deleted_flows] =
                counters.each_ref().map(|all| all.with_label_values(&label));
            Self {
                any_sync,
                full_sync,
                partial_sync,
                programming,
                flow_cleanup,
                last_sync: last_sync.with_label_values(&label),
                stranded: ["internal", "external"].map(|policy| stranded.with_label_values(&[family.name(), policy])),
                sync_failures,
                cleanup_failures,
                restores,
                deleted_flows,
            }
        };
        families.iter().map(of).collect()
    }
}

fn rules(name: &str) -> String {
    format!("sync_proxy_rules_{name}")
}

pub fn set_to_now(gauge: &IntGauge) {
    gauge.set(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64);
}
