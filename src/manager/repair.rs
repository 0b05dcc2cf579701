//! Undoes edits that hide an object from its reconciler or from backups, and that no reconciler would therefore notice.

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;
use vpc_api::claim::AddressClaim;
use vpc_k8s::{
    backends,
    cache::Cache,
    cache_task, claims,
    index::Change,
    objects::{Kind, Only, Readable, Result, Stored, key_of},
    slices,
};
use vpc_types::labels;

use super::{Context, bridge};

/// An object as it is now, and as it was before the edits if the manager saw that.
#[derive(Clone)]
struct Damaged<K> {
    now: Arc<Stored<K>>,
    before: Option<Arc<Stored<K>>>,
}

/// Deletes our EndpointSlices that no longer identify their VPCService. The service controller creates new ones.
pub async fn slices(context: Arc<Context>) -> anyhow::Result<()> {
    let caches = &context.caches;
    let cache = caches.bridge.as_ref().map_or(&caches.slices, |bridge| &bridge.slices);
    let (namespace, is_bridging) = (context.options.namespace.clone(), caches.bridge.is_some());
    let is_stray = move |Damaged { now, before }: &Damaged<EndpointSlice>| {
        (is_ours(now) || before.as_deref().is_some_and(is_ours)) && !is_in_use(now, &namespace, is_bridging)
    };
    keep(cache, is_stray, |stray| async move { cache.delete(stray.now.meta(), Only::ThisVersion).await }).await
}

/// Restores the labels and the owner reference that identify a published Service.
pub async fn published_services(bridge: Arc<bridge::Bridge>) -> anyhow::Result<()> {
    let (cache, is_published) = (&bridge.services, |service: &Stored<_>| bridge::publisher_of(service).is_some());
    let is_hidden = move |it: &Damaged<_>| it.before.as_deref().is_some_and(is_published) && !is_published(&it.now);
    keep(cache, is_hidden, |Damaged { now, before }| async move {
        let before = before.as_ref().unwrap_or(&now).meta();
        let patch = json!({"metadata": {"labels": before.labels, "ownerReferences": before.owner_references}});
        cache.patch(now.meta(), patch).await.map(drop)
    })
    .await
}

pub async fn claims(cache: Arc<Cache<AddressClaim>>) -> anyhow::Result<()> {
    let cache = &*cache;
    let is_unlabelled = |claim: &Damaged<AddressClaim>| claim.now.readable().is_some_and(claims::lacks_backup_label);
    keep(cache, is_unlabelled, |claim| async move {
        cache.patch(claim.now.meta(), json!({"metadata": {"labels": {labels::BACKUP: "true"}}})).await.map(drop)
    })
    .await
}

/// Calls `repair` for each damaged object, until that succeeds or the object changes.
async fn keep<K: Kind, F: Future<Output = Result<()>>>(
    cache: &Cache<K>,
    is_damaged: impl Fn(&Damaged<K>) -> bool + Send + Sync + 'static,
    repair: impl Fn(Damaged<K>) -> F,
) -> anyhow::Result<()> {
    let (changed, pending) = (Arc::new(Notify::new()), Arc::new(Mutex::new(HashMap::<String, Damaged<K>>::new())));
    let (notify, noted) = (changed.clone(), pending.clone());
    let _subscription = cache.subscribe(move |Change { old, new }| {
        let mut noted = noted.lock();
        let earlier = old.as_ref().and_then(|old| noted.remove(&key_of(old.meta())));
        let Some(now) = new.clone() else { return };
        let before = earlier.and_then(|earlier| earlier.before).or(old.clone()).filter(|old| old.uid() == now.uid());
        let object = Damaged { now, before };
        if is_damaged(&object) {
            noted.insert(key_of(object.now.meta()), object);
            notify.notify_one();
        }
    });
    let (pending, repair) = (&pending, &repair);
    let pass = move || async move {
        let (all, mut outcome) = (pending.lock().values().cloned().collect::<Vec<_>>(), Ok(()));
        for object in all {
            outcome = outcome.and(repair(object).await);
        }
        outcome
    };
    // The pause limits the write rate if another controller or a webhook keeps repeating its edit.
    cache_task::on_each_change(&changed, Duration::from_millis(200), pass).await
}

/// Returns whether the manager created the slice. The slice must have a name of the generated form, and still name
/// either its VPCService or one of our controllers.
fn is_ours(slice: &Stored<EndpointSlice>) -> bool {
    let is_suffix = |text: &str| text.len() == 10 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_marked = slices::service_of(slice).is_some()
        || [slices::MANAGER, backends::MANAGER, bridge::PUBLISHER].contains(&slices::manager_of(slice));
    is_marked && slice.name_any().rsplit_once('-').is_some_and(|(_, suffix)| is_suffix(suffix))
}

/// Returns whether the service controller can still find the slice.
fn is_in_use(slice: &Stored<EndpointSlice>, namespace: &str, is_bridging: bool) -> bool {
    let is_at_home = slice.meta().namespace.as_deref() == Some(namespace);
    slices::service_of(slice).is_some()
        && match slices::manager_of(slice) {
            slices::MANAGER => is_at_home,
            backends::MANAGER => is_at_home && is_bridging,
            other => other == bridge::PUBLISHER,
        }
}
