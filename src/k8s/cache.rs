//! Caches the objects of one kind from a single watch, which the whole process shares.
//!
//! Unlike kube-runtime's reflector, it gives subscribers both the old and the new object, reports deletes that it
//! discovers in a relist, and continues past an object that cannot be parsed.

use std::{
    any::Any,
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use kube::{
    Resource, ResourceExt,
    api::{ListParams, ObjectMeta, Patch},
    runtime::watcher::Event,
};
use parking_lot::{Mutex, RwLock};
use prometheus::{IntCounter, IntCounterVec, IntGaugeVec};
use serde::Serialize;
use tokio::sync::{Notify, watch};
use vpc_runtime::{metrics::Metrics, tasks::Tasks};

use super::{
    Cluster,
    entry::Entry,
    index::{Change, Indexed, Key, KeysOf, Replacement},
    objects::{Kind, Objects, Only, Result, Stored},
};

/// How long a writer waits for its write to reach the cache. After that, version preconditions still keep it safe.
const CATCH_UP: Duration = Duration::from_secs(2);

type Listener<K> = dyn Fn(&Change<K>) + Send + Sync;

/// Keeps a listener registered until it is dropped.
#[must_use]
pub struct Subscription {
    _listener: Box<dyn Any + Send + Sync>,
}

impl Subscription {
    pub fn holding(listener: impl Any + Send + Sync) -> Self {
        Self { _listener: Box::new(listener) }
    }
}

/// A builder that sets which objects to watch, and how to index and trim them.
pub struct Watch<K> {
    pub(super) objects: Objects<K>,
    pub(super) selectors: ListParams,
    keys_of: KeysOf<K>,
    trim: fn(&mut K),
    store: fn(&Stored<K>) -> Entry<K>,
}

impl<K: Kind> Objects<K> {
    pub fn watch(self) -> Watch<K> {
        Watch {
            objects: self,
            selectors: ListParams::default(),
            keys_of: |_| Vec::new(),
            trim: |_| {},
            store: Entry::whole,
        }
    }
}

impl<K: Kind> Watch<K> {
    pub fn labelled(mut self, key: &str, value: &str) -> Self {
        self.selectors = self.selectors.labels(&format!("{key}={value}"));
        self
    }

    pub fn named(mut self, name: &str) -> Self {
        self.selectors = self.selectors.fields(&format!("metadata.name={name}"));
        self
    }

    pub fn indexed(self, keys_of: KeysOf<K>) -> Self {
        Self { keys_of, ..self }
    }

    /// Sets a function that drops the unneeded parts of each object before it is cached.
    pub fn trimmed(self, trim: fn(&mut K)) -> Self {
        Self { trim, ..self }
    }

    /// Keeps the objects in a third of the memory or less. Each read then takes some microseconds for each object.
    pub fn packed(self) -> Self {
        Self { store: Entry::packed, ..self }
    }

    /// Starts the watch immediately. The future resolves after the first full list, so no caller sees a partial cache.
    pub fn start(self, cluster: &Cluster, tasks: &mut Tasks) -> impl Future<Output = Arc<Cache<K>>> + use<K> {
        let cache = Arc::new(Cache {
            api: self.objects.clone(),
            contents: RwLock::new(Indexed::new(self.keys_of)),
            listeners: Mutex::default(),
            changed: watch::Sender::new(()),
            unseen_writes: AtomicUsize::new(0),
        });
        let mut listed = cache.changed.subscribe();
        let topic = K::plural(&());
        cluster.readiness.wait(&topic, "the first list");
        tasks.spawn("a watch", self.follow(cache.clone(), cluster.clone()));
        let readiness = cluster.readiness.clone();
        async move {
            listed.changed().await.ok();
            readiness.done(&topic);
            cache
        }
    }

    async fn follow(self, cache: Arc<Cache<K>>, cluster: Cluster) -> anyhow::Result<()> {
        let mut listed = HashMap::new();
        let key = |object: &Stored<K>| self.objects.key_of(object.meta());
        let store = |event: Event<Stored<K>>| match event {
            Event::Init => listed.clear(),
            Event::InitApply(object) => {
                let (name, entry) = (key(&object), self.slim(object));
                listed.insert(name.clone(), cache.contents.read().share(&name, entry));
            }
            Event::InitDone => {
                cache.update(&cluster.watches, |contents| contents.replace(std::mem::take(&mut listed)));
                if cache.unseen_writes.swap(0, Relaxed) > 0 {
                    cluster.resync.send_replace(());
                }
            }
            Event::Apply(object) => {
                cache.update(&cluster.watches, |contents| contents.set(&key(&object), Some(self.slim(object))));
            }
            Event::Delete(object) => cache.update(&cluster.watches, |contents| contents.set(&key(&object), None)),
        };
        self.drive(&cluster, store).await
    }

    fn slim(&self, mut object: Stored<K>) -> Entry<K> {
        object.meta_mut().managed_fields = None;
        object.0.iter_mut().for_each(self.trim);
        (self.store)(&object)
    }
}

/// A watch cache. Its write methods wait until the cache shows the write, so the next decision sees the result.
pub struct Cache<K> {
    pub api: Objects<K>,
    contents: RwLock<Indexed<K>>,
    listeners: Mutex<Vec<Weak<Listener<K>>>>,
    changed: watch::Sender<()>,
    /// The writes that the watch has yet to show. If a restore undoes one, the next list shows no change either.
    unseen_writes: AtomicUsize,
}

impl<K: Kind> Cache<K> {
    pub fn get(&self, name: &str) -> Option<Arc<Stored<K>>> {
        self.contents.read().get(name).map(Entry::read)
    }

    /// Falls back to the API server on a miss, so it also finds an object that the watch's selector excludes.
    pub async fn get_or_fetch(&self, name: &str) -> Result<Option<Arc<Stored<K>>>> {
        match self.get(name) {
            Some(object) => Ok(Some(object)),
            None => Ok(self.api.get(name).await?.map(Arc::new)),
        }
    }

    pub fn all(&self) -> Vec<Arc<Stored<K>>> {
        self.iter().collect()
    }

    /// Works like `all`, but reads each object only when the iterator reaches it.
    pub fn iter(&self) -> Snapshot<K> {
        Snapshot(Vec::from_iter(self.contents.read().all().cloned()).into_iter())
    }

    /// Returns the objects that have this key, sorted by name.
    pub fn by(&self, key: &Key) -> Vec<Arc<Stored<K>>> {
        self.iter_by(key).collect()
    }

    /// Works like `by`, but reads each object only when the iterator reaches it.
    pub fn iter_by(&self, key: &Key) -> Snapshot<K> {
        Snapshot(Vec::from_iter(self.contents.read().by(key).cloned()).into_iter())
    }

    pub fn names_by(&self, key: &Key) -> Vec<Arc<str>> {
        self.contents.read().names_by(key).to_vec()
    }

    pub fn count(&self, key: &Key) -> usize {
        self.contents.read().names_by(key).len()
    }

    /// Calls `listener` for each existing object, and then after each change. The listener must not block.
    pub fn subscribe(&self, listener: impl Fn(&Change<K>) + Send + Sync + 'static) -> Subscription {
        let listener: Arc<Listener<K>> = Arc::new(listener);
        let mut listeners = self.listeners.lock();
        self.iter().for_each(|object| listener(&Change { old: None, new: Some(object) }));
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(Arc::downgrade(&listener));
        Subscription::holding(listener)
    }

    /// Wakes `changed` after each change.
    pub fn notify(&self, changed: &Arc<Notify>) -> Subscription {
        let changed = changed.clone();
        self.subscribe(move |_| changed.notify_one())
    }

    pub async fn create(&self, object: &K) -> Result<K> {
        self.write(object.meta(), self.api.at(object.meta()).create(object)).await
    }

    pub async fn replace(&self, object: &K) -> Result<K> {
        self.write(object.meta(), self.api.at(object.meta()).replace(object)).await
    }

    pub async fn patch(&self, read: &ObjectMeta, patch: serde_json::Value) -> Result<Stored<K>> {
        self.write(read, self.api.at(read).patch(read, patch)).await
    }

    pub async fn apply(&self, manifest: &serde_json::Value) -> Result<Stored<K>> {
        let read = super::objects::named(manifest["metadata"]["name"].as_str().unwrap_or_default());
        self.write(&read, self.api.apply(manifest)).await
    }

    /// Applies a strategic merge patch, which merges lists by key. This works only for Kubernetes' built-in kinds.
    pub async fn patch_by_key(&self, read: &ObjectMeta, patch: serde_json::Value) -> Result<Stored<K>> {
        self.write(read, self.api.at(read).patch_as(Patch::Strategic, read, patch)).await
    }

    pub async fn replace_status(&self, read: &ObjectMeta, status: &impl Serialize) -> Result<Stored<K>> {
        self.write(read, self.api.at(read).replace_status(read, status)).await
    }

    pub async fn set_condition(&self, read: &ObjectMeta, condition: serde_json::Value) -> Result<Stored<K>> {
        self.write(read, self.api.at(read).set_condition(read, condition)).await
    }

    pub async fn delete(&self, read: &ObjectMeta, only: Only) -> Result<()> {
        if read.deletion_timestamp.is_none() {
            self.api.at(read).delete(read, only).await?;
            self.catch_up(&self.api.key_of(read), |version| version.is_none() || *version != read.resource_version)
                .await;
        }
        Ok(())
    }

    /// Adds or removes a finalizer, and returns whether a write was needed.
    pub async fn set_finalizer(&self, object: &Stored<K>, finalizer: &str, present: bool) -> Result<bool> {
        let mut finalizers = object.finalizers().to_vec();
        if finalizers.iter().any(|listed| listed == finalizer) == present {
            return Ok(false);
        }
        finalizers.retain(|listed| listed != finalizer);
        finalizers.extend(present.then(|| finalizer.to_owned()));
        self.patch(object.meta(), serde_json::json!({"metadata": {"finalizers": finalizers}})).await.map(|_| true)
    }

    async fn write<T: Resource>(&self, read: &ObjectMeta, request: impl Future<Output = Result<T>>) -> Result<T> {
        let before = self.version_of(&self.api.key_of(read));
        let written = request.await?;
        self.catch_up(&self.api.key_of(read), |version| {
            *version != before || *version == written.meta().resource_version
        })
        .await;
        Ok(written)
    }

    async fn catch_up(&self, name: &str, is_current: impl Fn(&Option<String>) -> bool) {
        let mut changed = self.changed.subscribe();
        self.unseen_writes.fetch_add(1, Relaxed);
        if tokio::time::timeout(CATCH_UP, changed.wait_for(|()| is_current(&self.version_of(name)))).await.is_ok() {
            self.unseen_writes.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).ok();
        }
    }

    fn version_of(&self, name: &str) -> Option<String> {
        self.get(name)?.resource_version()
    }

    fn update<C>(&self, metrics: &WatchMetrics, apply: impl FnOnce(&mut Indexed<K>) -> C)
    where
        C: IntoIterator<Item = Replacement<K>>,
    {
        // The lock is held throughout, so a new subscriber's initial replay cannot interleave with a change.
        let listeners = self.listeners.lock();
        let changes = apply(&mut self.contents.write());
        for change in changes.into_iter().map(|change| change.read()) {
            metrics.record(&change);
            listeners.iter().filter_map(Weak::upgrade).for_each(|listener| listener(&change));
        }
        self.changed.send_replace(());
    }
}

/// Some of a cache's objects, as they were at one moment.
#[derive(Clone)]
pub struct Snapshot<K>(std::vec::IntoIter<Entry<K>>);

impl<K: Kind> Iterator for Snapshot<K> {
    type Item = Arc<Stored<K>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().as_ref().map(Entry::read)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl<K: Kind> ExactSizeIterator for Snapshot<K> {}

#[derive(Clone)]
pub struct WatchMetrics {
    objects: IntGaugeVec,
    errors: IntCounterVec,
    lists: IntCounterVec,
}

impl Cluster {
    pub fn watch_errors<K: Kind>(&self) -> IntCounter {
        self.watches.errors.with_label_values(&[K::kind(&())])
    }

    pub(super) fn watch_lists<K: Kind>(&self) -> IntCounter {
        self.watches.lists.with_label_values(&[K::kind(&())])
    }
}

impl WatchMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            objects: metrics.gauges("watch_objects", "Objects in the watch cache.", &["kind", "state"]),
            errors: metrics.counters("watch_errors_total", "Failed lists and watches.", &["kind"]),
            lists: metrics.counters("watch_lists_total", "Whole lists read, the first included.", &["kind"]),
        }
    }

    fn record<K: Kind>(&self, change: &Change<K>) {
        let kind = K::kind(&());
        let gauge = |object: &Stored<K>| {
            self.objects.with_label_values(&[kind.as_ref(), if object.0.is_ok() { "readable" } else { "unreadable" }])
        };
        change.old.iter().for_each(|old| gauge(old).dec());
        change.new.iter().for_each(|new| gauge(new).inc());
        if let Some(Err(invalid)) = change.new.as_ref().map(|new| &new.0)
            && change.old.as_ref().is_none_or(|old| old.0.is_ok())
        {
            tracing::warn!("{kind} {} cannot be read ({invalid}): correct or delete it", change.name());
        }
    }
}
