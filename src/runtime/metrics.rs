//! Holds the process's Prometheus registry. Every metric created here gets the prefix `vpc_`.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
    core::Collector, proto::MetricFamily,
};
use vpc_platform::process_metrics;

type Refresh = Box<dyn Fn() + Send>;

#[derive(Clone)]
pub struct Metrics(Arc<Inner>);

struct Inner {
    registry: Registry,
    refreshes: Mutex<Vec<Refresh>>,
    children: Mutex<Vec<Weak<Inner>>>,
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self::around(Registry::new());
        if let Some(collector) = process_metrics() {
            metrics.0.registry.register(collector).expect("the registry is empty");
        }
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

    /// Registers `refresh` to run before each scrape. Values that it reads from live state cannot drift.
    pub fn on_scrape(&self, refresh: impl Fn() + Send + 'static) {
        self.0.refreshes.lock().push(Box::new(refresh));
    }

    /// Returns a child registry for one of several instances of a component. Its series get the label, and disappear
    /// when it is dropped.
    pub fn labelled(&self, label: &str, value: &str) -> Self {
        let labels = [(label.to_owned(), value.to_owned())].into();
        self.adopt(Registry::new_custom(None, Some(labels)).expect("the label is valid"))
    }

    /// Returns a child registry for a component that may restart. Its series disappear when it is dropped.
    pub fn part(&self) -> Self {
        self.adopt(Registry::new())
    }

    fn adopt(&self, registry: Registry) -> Self {
        let (child, mut children) = (Self::around(registry), self.0.children.lock());
        children.retain(|child| child.strong_count() > 0);
        children.push(Arc::downgrade(&child.0));
        child
    }

    pub fn render(&self) -> String {
        let children: Vec<_> = self.0.children.lock().iter().filter_map(Weak::upgrade).collect();
        let mut families = BTreeMap::<String, MetricFamily>::new();
        for part in children.iter().chain([&self.0]) {
            part.refreshes.lock().iter().for_each(|refresh| refresh());
            for mut family in part.registry.gather() {
                match families.entry(family.name().to_owned()) {
                    Entry::Occupied(mut known) => known.get_mut().mut_metric().append(family.mut_metric()),
                    Entry::Vacant(place) => drop(place.insert(family)),
                }
            }
        }
        TextEncoder::new().encode_to_string(&families.into_values().collect::<Vec<_>>()).unwrap_or_default()
    }

    fn around(registry: Registry) -> Self {
        Self(Arc::new(Inner { registry, refreshes: Mutex::default(), children: Mutex::default() }))
    }

    fn register<C: Collector + Clone + 'static>(&self, metric: prometheus::Result<C>) -> C {
        let metric = metric.expect("metric names are valid");
        self.0.registry.register(Box::new(metric.clone())).expect("metric names are distinct");
        metric
    }
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("vpc")
}
