//! Runs a reconciler on a kube-runtime `Controller`.
//!
//! A `Controller` reconciles only what is in its store, so it never sees a deleted object. This module therefore fills
//! the store with the names that have pending work, and reconcilers read objects from the shared caches. The same code
//! can then clean up after a deleted object without a finalizer, even if no manager ran when it was deleted.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, channel::mpsc};
use kube::{
    Resource, ResourceExt,
    core::{PartialObjectMeta, PartialObjectMetaExt},
    runtime::{
        Controller,
        controller::{Action, Config},
        reflector::store::Writer,
        watcher::Event,
    },
};
use parking_lot::Mutex;
use prometheus::{HistogramVec, IntCounterVec};
use vpc_runtime::{logging::LogOnce, metrics::Metrics, retry::Backoff};

use super::{
    Cluster,
    cache::{Cache, Subscription},
    index::Change,
    objects::{ApiError, Kind, Stored, name_of, named},
};

const CONCURRENCY: u16 = 16;
/// A name takes over a kilobyte in the `Controller`, so those beyond this many wait outside it.
const MAX_TRIGGERED: usize = 256;
const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(10));

pub enum Next {
    AwaitChange,
    After(Duration),
}

pub trait Reconciler: Send + Sync + 'static {
    type Primary: Kind;
    /// The controller's name in logs and metrics.
    const NAME: &str;

    /// Subscribes to the caches, so that each change queues the names that it affects.
    fn subscribe(self: &Arc<Self>, queue: &Queue<Self::Primary>) -> Vec<Subscription>;

    /// Reconciles the named object, which may no longer exist.
    fn reconcile(&self, name: &str) -> impl Future<Output = anyhow::Result<Next>> + Send;

    /// Subscribes `mapper` to one cache. It is a helper for implementing `subscribe`.
    fn map<K: Kind>(
        self: &Arc<Self>,
        cache: &Cache<K>,
        queue: &Queue<Self::Primary>,
        mapper: fn(&Self, &Change<K>, &Queue<Self::Primary>),
    ) -> Subscription {
        let (this, queue) = (self.clone(), queue.clone());
        cache.subscribe(move |change| mapper(&this, change, &queue))
    }
}

/// A work queue that holds each name at most once, so it is bounded by the number of objects.
pub struct Queue<K: Kind>(Arc<Mutex<Work<K>>>);

struct Work<K: Kind> {
    store: Writer<PartialObjectMeta<K>>,
    triggers: mpsc::UnboundedSender<Arc<PartialObjectMeta<K>>>,
    names: HashMap<String, Progress>,
    /// The queued names that the `Controller` has not been given yet, oldest first.
    waiting: VecDeque<String>,
    triggered: usize,
    log_once: LogOnce,
}

struct Progress {
    queued: bool,
    is_triggered: bool,
    backoff: Backoff,
}

impl<K: Kind> Clone for Queue<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K: Kind> Queue<K> {
    pub fn push(&self, name: &str) {
        let work = &mut *self.0.lock();
        if !std::mem::replace(&mut work.progress(name).queued, true) {
            work.waiting.push_back(name.to_owned());
            work.trigger();
        }
    }

    pub fn push_all(&self, objects: Vec<Arc<Stored<K>>>) {
        objects.iter().for_each(|object| self.push(name_of(object.meta())));
    }

    fn begin(&self, name: &str) {
        let work = &mut *self.0.lock();
        let progress = work.progress(name);
        // A name whose own timer ran out while it waited keeps its place, so that it is never in `waiting` twice.
        if std::mem::take(&mut progress.is_triggered) {
            progress.queued = false;
            work.triggered -= 1;
            work.trigger();
        }
    }

    fn succeed(&self, name: &str, next: Next) -> Action {
        let work = &mut *self.0.lock();
        let Some(progress) = work.names.get_mut(name) else { return Action::await_change() };
        progress.backoff.reset();
        if let Next::After(delay) = next {
            return Action::requeue(delay);
        }
        if !progress.queued {
            work.names.remove(name);
            work.store.apply_watcher_event(&Event::Delete(stub(name)));
        }
        Action::await_change()
    }

    fn fail(&self, controller: &str, name: &str, error: &anyhow::Error) -> Action {
        let work = &mut *self.0.lock();
        let problem = format!("{error:#}");
        if !ApiError::is_stale(error) && work.log_once.is_new(&problem) {
            tracing::warn!(controller, name, "{problem}");
        }
        Action::requeue(work.names.get_mut(name).map_or(Duration::ZERO, |progress| progress.backoff.next_delay()))
    }
}

impl<K: Kind> Work<K> {
    fn progress(&mut self, name: &str) -> &mut Progress {
        self.names.entry(name.to_owned()).or_insert(Progress { queued: false, is_triggered: false, backoff: RETRY })
    }

    fn trigger(&mut self) {
        while self.triggered < MAX_TRIGGERED
            && let Some(name) = self.waiting.pop_front()
        {
            self.progress(&name).is_triggered = true;
            self.triggered += 1;
            self.store.apply_watcher_event(&Event::Apply(stub(&name)));
            self.triggers.unbounded_send(Arc::new(stub(&name))).ok();
        }
    }
}

fn stub<K: Kind>(name: &str) -> PartialObjectMeta<K> {
    named(name).into_response_partial()
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Failure(anyhow::Error);

pub async fn run<R: Reconciler>(cluster: Cluster, reconciler: Arc<R>) -> anyhow::Result<()> {
    let mut store = Writer::default();
    store.apply_watcher_event(&Event::InitDone);
    let reader = store.as_reader();
    let (triggers, triggered) = mpsc::unbounded();
    let queue = Queue(Arc::new(Mutex::new(Work {
        store,
        triggers,
        names: HashMap::new(),
        waiting: VecDeque::new(),
        triggered: 0,
        log_once: LogOnce::default(),
    })));
    let (subscriber, own_queue, mut resync) = (reconciler.clone(), queue.clone(), cluster.resync.subscribe());
    let subscribe = async {
        // A new subscription queues every object, and the old one ends only once the new one stands.
        let mut _subscriptions = subscriber.subscribe(&own_queue);
        while resync.changed().await.is_ok() {
            _subscriptions = subscriber.subscribe(&own_queue);
        }
    };

    let metrics = cluster.controllers;
    let [succeeded, conflicted, failed] =
        ["success", "conflict", "error"].map(|result| metrics.runs.with_label_values(&[R::NAME, result]));
    let duration = metrics.duration.with_label_values(&[R::NAME]);
    let reconcile = Controller::for_shared_stream(triggered, reader)
        .with_config(Config::default().concurrency(CONCURRENCY))
        .run(
            move |object, queue: Arc<Queue<R::Primary>>| {
                let (reconciler, succeeded, timer) = (reconciler.clone(), succeeded.clone(), duration.start_timer());
                async move {
                    let (name, _timer) = (object.name_any(), timer);
                    queue.begin(&name);
                    let next = reconciler.reconcile(&name).await.map_err(Failure)?;
                    succeeded.inc();
                    Ok(queue.succeed(&name, next))
                }
            },
            move |object, Failure(error), queue| {
                if ApiError::is_stale(error) { &conflicted } else { &failed }.inc();
                queue.fail(R::NAME, &object.name_any(), error)
            },
            Arc::new(queue),
        )
        .for_each(|_| std::future::ready(()));
    tokio::select! {
        () = subscribe => {}
        () = reconcile => {}
    }
    Ok(())
}

#[derive(Clone)]
pub struct ControllerMetrics {
    runs: IntCounterVec,
    duration: HistogramVec,
}

impl ControllerMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            runs: metrics.counters("reconciles_total", "Reconciles, by their result.", &["controller", "result"]),
            duration: metrics.histograms("reconcile_duration_seconds", "Time per reconcile.", &["controller"]),
        }
    }
}
