//! The thread that programs the kernel, and the handle through which it receives changes.
//!
//! A sync starts as soon as there is a change. Changes that arrive meanwhile go into the next sync, so bursts coalesce.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Instant, SystemTime},
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;
use vpc_runtime::{metrics::Metrics, tasks::Tasks};

use super::{
    metrics::{FeedMetrics, TableMetrics, set_to_now},
    programmer::Programmer,
};
use crate::{
    Catalog, Config, Family, HealthCheck, Name,
    catalog::Changes,
    status::{Status, TableStatus},
};

pub type HealthChecks = BTreeMap<(Name, Family), HealthCheck>;

#[derive(Clone)]
pub struct Balancer(Arc<Shared>);

struct Shared {
    inbox: Mutex<Inbox>,
    wake: Condvar,
    /// One programmer for each family. The list is empty once the tables have been removed.
    programmers: Mutex<Vec<Programmer>>,
    status: watch::Sender<Status>,
    health_checks: watch::Sender<HealthChecks>,
    metrics: FeedMetrics,
}

#[derive(Default)]
struct Inbox {
    catalog: Catalog,
    queued_since: Option<Instant>,
}

impl Balancer {
    /// Starts the sync thread. The rules outlive the process, unless `remove` is called.
    pub fn start(config: &Config, metrics: &Metrics, tasks: &mut Tasks) -> anyhow::Result<Self> {
        let tables = config.families.iter().zip(TableMetrics::for_each(&config.families, metrics));
        let shared = Arc::new(Shared {
            inbox: Mutex::default(),
            wake: Condvar::new(),
            programmers: Mutex::new(
                tables.map(|(family, metrics)| Programmer::new(config, *family, metrics)).collect(),
            ),
            status: watch::Sender::new(
                config.families.iter().map(|family| (*family, TableStatus::default())).collect(),
            ),
            health_checks: watch::Sender::default(),
            metrics: FeedMetrics::new(metrics),
        });
        let balancer = Self(shared.clone());
        tasks.spawn_thread("balancer", move || shared.run())?;
        Ok(balancer)
    }

    /// Edits the catalog without waiting for the kernel. All changes that `edit` makes go into one transaction.
    pub fn update(&self, edit: impl FnOnce(&mut Catalog)) {
        let (mut inbox, metrics) = (self.0.inbox.lock(), &self.0.metrics);
        edit(&mut inbox.catalog);
        metrics.service_changes.inc_by(std::mem::take(&mut inbox.catalog.service_changes));
        metrics.slice_changes.inc_by(std::mem::take(&mut inbox.catalog.slice_changes));
        self.0.count_pending(&inbox.catalog);
        if inbox.catalog.has_work() {
            let since = *inbox.queued_since.get_or_insert_with(Instant::now);
            self.0.status.send_if_modified(|status| {
                for (family, table) in status {
                    table.behind_since.get_or_insert(since);
                    set_to_now(&metrics.last_queued.with_label_values(&[family.name()]));
                }
                false
            });
            self.0.wake.notify_one();
        }
    }

    /// Subscribes to the tables' status. The value is always current, but receivers are notified only after a sync or a
    /// failure. Borrow it only briefly.
    pub fn status(&self) -> watch::Receiver<Status> {
        self.0.status.subscribe()
    }

    /// Subscribes to the health checks. The value is always current, but receivers are notified only when ports change.
    pub fn health_checks(&self) -> watch::Receiver<HealthChecks> {
        self.0.health_checks.subscribe()
    }

    /// Stops programming and deletes the tables. It blocks until any running sync has finished.
    pub fn remove(&self) -> anyhow::Result<()> {
        let mut programmers = std::mem::take(&mut *self.0.programmers.lock());
        let results: Vec<_> = programmers.iter_mut().map(Programmer::remove).collect();
        results.into_iter().collect()
    }
}

impl Shared {
    fn run(&self) -> anyhow::Result<()> {
        let mut next_tick = None;
        loop {
            let (changes, was_queued) = self.wait_for_work(next_tick);
            let mut programmers = self.programmers.lock();
            if let Some(changes) = changes {
                for programmer in programmers.iter_mut() {
                    let changed = programmer.apply(&changes);
                    self.publish_health_checks(programmer.family(), changed);
                }
            } else if next_tick.is_none() {
                continue;
            }
            programmers.iter_mut().for_each(Programmer::maintain);
            self.publish_status(&programmers, was_queued);
            next_tick = programmers.iter().map(|programmer| programmer.next_tick).min();
        }
    }

    /// Waits for changes, at most until `until`. Also returns whether any change was queued, even one since undone.
    fn wait_for_work(&self, until: Option<Instant>) -> (Option<Changes>, bool) {
        let mut inbox = self.inbox.lock();
        let is_idle = |inbox: &mut Inbox| inbox.queued_since.is_none();
        match until {
            Some(until) => drop(self.wake.wait_while_until(&mut inbox, is_idle, until)),
            None => self.wake.wait_while(&mut inbox, is_idle),
        }
        let changes = inbox.catalog.take();
        self.count_pending(&inbox.catalog);
        (changes, inbox.queued_since.take().is_some())
    }

    fn count_pending(&self, catalog: &Catalog) {
        let (services, slices) = catalog.pending();
        self.metrics.services_pending.set(services as i64);
        self.metrics.slices_pending.set(slices as i64);
    }

    fn publish_status(&self, programmers: &[Programmer], was_queued: bool) {
        let inbox = self.inbox.lock();
        self.status.send_if_modified(|status| {
            let mut modified = false;
            for programmer in programmers {
                let table = status.entry(programmer.family()).or_default();
                if !was_queued && table.problem == programmer.problem {
                    continue;
                }
                (table.problem, modified) = (programmer.problem.clone(), true);
                if table.problem.is_some() {
                    table.behind_since.get_or_insert_with(Instant::now);
                } else {
                    (table.updated, table.behind_since) = (Some(SystemTime::now()), inbox.queued_since);
                }
            }
            modified
        });
    }

    fn publish_health_checks(&self, family: Family, changed: Vec<(Name, Option<HealthCheck>)>) {
        self.health_checks.send_if_modified(|checks| {
            let mut ports_changed = false;
            for (service, new) in changed {
                let old = match new {
                    Some(new) => checks.insert((service, family), new),
                    None => checks.remove(&(service, family)),
                };
                ports_changed |= old.map(|old| old.port) != new.map(|new| new.port);
            }
            ports_changed
        });
    }
}
