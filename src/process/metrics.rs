//! One registry per process. Every name gets the prefix `vpc_`.

use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
    core::Collector, process_collector::ProcessCollector,
};

type Refresh = Box<dyn Fn() + Send>;

#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
    refreshes: Arc<Mutex<Vec<Refresh>>>,
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self { registry: Registry::new(), refreshes: Arc::default() };
        metrics.registry.register(Box::new(ProcessCollector::for_self())).expect("the registry is empty");
        let version = metrics.gauges("build_info", "The version of this program.", &["version"]);
        version.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        metrics
    }
}

impl Metrics {
    pub fn counters(&self, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
        self.register(IntCounterVec::new(options(name, help), labels))
    }

    pub fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.register(IntCounter::with_opts(options(name, help)))
    }

    pub fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> IntGaugeVec {
        self.register(IntGaugeVec::new(options(name, help), labels))
    }

    pub fn gauge(&self, name: &str, help: &str) -> IntGauge {
        self.register(IntGauge::with_opts(options(name, help)))
    }

    pub fn histograms(&self, name: &str, help: &str, labels: &[&str]) -> HistogramVec {
        self.register(HistogramVec::new(HistogramOpts::from(options(name, help)), labels))
    }

    pub fn histograms_with(&self, name: &str, help: &str, labels: &[&str], buckets: &[f64]) -> HistogramVec {
        self.register(HistogramVec::new(HistogramOpts::from(options(name, help)).buckets(buckets.to_vec()), labels))
    }

    /// Runs before each scrape, for values that are read from live state and so cannot drift.
    pub fn on_scrape(&self, refresh: impl Fn() + Send + 'static) {
        self.refreshes.lock().push(Box::new(refresh));
    }

    pub fn render(&self) -> String {
        self.refreshes.lock().iter().for_each(|refresh| refresh());
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }

    fn register<C: Collector + Clone + 'static>(&self, metric: prometheus::Result<C>) -> C {
        let metric = metric.expect("metric names are valid");
        self.registry.register(Box::new(metric.clone())).expect("metric names are distinct");
        metric
    }
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("vpc")
}
