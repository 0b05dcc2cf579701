//! A watch that keeps no objects, for kinds that are too many to cache. It spans namespaces.

use std::{collections::HashMap, future::ready, sync::Arc};

use futures::{StreamExt, TryStreamExt};
use kube::{
    Resource, ResourceExt,
    core::DeserializeGuard,
    runtime::watcher::{self, Event},
};

use super::{
    Cluster,
    cache::Watch,
    objects::{Kind, Stored},
};
use crate::process::logging::Complaints;

/// Objects go by `namespace/name`.
pub enum Update<T> {
    /// All that there is, at the start and after a gap in the watch.
    Listed(HashMap<Arc<str>, T>),
    Changed(Arc<str>, Option<T>),
}

impl<K: Kind> Watch<K> {
    /// Written as for kubectl --selector.
    pub fn selected(mut self, selector: &str) -> Self {
        self.config = self.config.labels(selector);
        self
    }

    /// An object that cannot be read, or that `reduce` declines, counts as absent.
    pub async fn digest<T>(
        self,
        cluster: Cluster,
        reduce: impl Fn(K) -> Option<T>,
        mut deliver: impl FnMut(Update<T>),
    ) -> anyhow::Result<()> {
        let (topic, mut complaints, mut listed) = (K::plural(&()), Complaints::default(), HashMap::new());
        cluster.readiness.wait(&topic, "the first list");
        let mut read = |object: Stored<K>| {
            let key = key_of(&object);
            let readable = object.0.inspect_err(|invalid| {
                complaints.raise(&format!("{} {key} cannot be read ({invalid}): correct or delete it", K::kind(&())));
            });
            (key, readable.ok().and_then(&reduce))
        };
        let handle = |event| match event {
            Event::Init => listed.clear(),
            Event::InitApply(object) => {
                let (key, value) = read(object);
                listed.extend(value.map(|value| (key, value)));
            }
            Event::InitDone => {
                deliver(Update::Listed(std::mem::take(&mut listed)));
                cluster.readiness.done(&topic);
            }
            Event::Apply(object) => {
                let (key, value) = read(object);
                deliver(Update::Changed(key, value));
            }
            Event::Delete(object) => deliver(Update::Changed(key_of(&object), None)),
        };
        // The guard copies each object twice, so it takes over only once an object has needed it.
        let plain = watcher::watcher(self.objects.api.clone(), self.config.clone()).map_ok(guard);
        let plain = plain.take_while(|event| ready(!event.as_ref().is_err_and(is_unreadable)));
        self.drive(&cluster, plain.chain(watcher::watcher(self.objects.guarded.clone(), self.config.clone())), handle)
            .await
    }
}

fn key_of(object: &impl Resource) -> Arc<str> {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any()).into()
}

fn guard<K>(event: Event<K>) -> Event<Stored<K>> {
    match event {
        Event::Init => Event::Init,
        Event::InitApply(object) => Event::InitApply(DeserializeGuard(Ok(object))),
        Event::InitDone => Event::InitDone,
        Event::Apply(object) => Event::Apply(DeserializeGuard(Ok(object))),
        Event::Delete(object) => Event::Delete(DeserializeGuard(Ok(object))),
    }
}

fn is_unreadable(error: &watcher::Error) -> bool {
    use watcher::Error::{InitialListFailed, WatchFailed};
    matches!(error, InitialListFailed(kube::Error::SerdeError(_)) | WatchFailed(kube::Error::SerdeError(_)))
}
