//! Lists a kind and watches it, and lists again after every gap.
//!
//! kube-runtime's watcher resumes from the last `resourceVersion` instead. That is unsafe after etcd is restored: the
//! API server accepts the now invalid version without an error and skips every change up to it.

use std::{fmt::Debug, pin::pin, time::Duration};

use futures::TryStreamExt;
use kube::{
    Api, Resource, ResourceExt,
    api::{ListParams, WatchEvent, WatchParams},
    core::DeserializeGuard,
    runtime::watcher::Event,
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};
use vpc_runtime::{logging::LogOnce, retry::Backoff};

use super::{
    Cluster, WATCH_SECONDS,
    cache::Watch,
    objects::{Kind, Stored},
};

/// A page is parsed whole, with its `managedFields`, which takes over 10 kB for each object.
const PAGE_SIZE: u32 = 250;
const WATCH_TIME: Duration = Duration::from_secs(WATCH_SECONDS as u64);
/// A watch is resumed only if it ends within this margin of its timeout. An etcd restore causes a longer outage.
const TOLERANCE: Duration = Duration::from_secs(3);
/// A watch that lasts this long counts as healthy, which resets the backoff and the logged errors.
const SETTLED: Duration = Duration::from_secs(2);

/// The reason that changes may have been missed.
enum Gap {
    /// The watch was cut off, went silent or expired. The next list will show whether anything is wrong.
    Interrupted,
    /// A request failed. The string is its verb, `list` or `watch`.
    Failed(&'static str, kube::Error),
}

impl<K: Kind> Watch<K> {
    /// Passes every event to `handle`. It logs errors and retries with backoff, so it never returns.
    pub(super) async fn drive(
        &self,
        cluster: &Cluster,
        mut handle: impl FnMut(Event<Stored<K>>),
    ) -> anyhow::Result<()> {
        let errors = cluster.watch_errors::<K>();
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(4));
        let (mut log_once, mut is_synced, mut is_guarded) = (LogOnce::default(), false, false);
        loop {
            let mut listed_at = None;
            let mut pass_on = |event| {
                if matches!(event, Event::InitDone) {
                    listed_at = Some(Instant::now());
                    cluster.watch_lists::<K>().inc();
                }
                handle(event);
            };
            // `DeserializeGuard` copies each object twice, so it is used only after an object has failed to parse.
            let Err(gap) = if is_guarded {
                follow(&self.objects.guarded, &self.selectors, |object| object, &mut pass_on).await
            } else {
                follow(&self.objects.api, &self.selectors, |object| DeserializeGuard(Ok(object)), &mut pass_on).await
            };
            is_synced |= listed_at.is_some();
            if listed_at.is_some_and(|listed_at| listed_at.elapsed() >= SETTLED) {
                backoff.reset();
                log_once.clear();
            }
            match gap {
                Gap::Interrupted => {}
                Gap::Failed(_, kube::Error::SerdeError(_)) if !is_guarded => {
                    is_guarded = true;
                    continue;
                }
                Gap::Failed(verb, error) => {
                    errors.inc();
                    let problem = self.objects.explain(verb, &error).to_string();
                    log_once.raise(&problem);
                    if !is_synced {
                        cluster.readiness.wait(&K::plural(&()), &problem);
                    }
                }
            }
            backoff.wait().await;
        }
    }
}

/// Lists once, and then starts one watch after another for as long as each ends at its timeout.
async fn follow<T: Resource + Clone + Debug + DeserializeOwned, K>(
    api: &Api<T>,
    selectors: &ListParams,
    store: fn(T) -> K,
    handle: &mut impl FnMut(Event<K>),
) -> Result<std::convert::Infallible, Gap> {
    handle(Event::Init);
    let mut params = selectors.clone().limit(PAGE_SIZE);
    let mut version = loop {
        let page = api.list(&params).await.map_err(|error| Gap::Failed("list", error))?;
        page.items.into_iter().for_each(|object| handle(Event::InitApply(store(object))));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            break page.metadata.resource_version.unwrap_or_default();
        }
    };
    handle(Event::InitDone);

    let ListParams { label_selector, field_selector, .. } = params;
    let params = WatchParams { label_selector, field_selector, ..WatchParams::default().timeout(WATCH_SECONDS) };
    loop {
        let started = Instant::now();
        let watch = async {
            let events = api.watch(&params, &version).await.map_err(|error| Gap::Failed("watch", error))?;
            // A slow start means that the client waited and retried, and etcd may have been restored meanwhile.
            if started.elapsed() > TOLERANCE {
                return Err(Gap::Interrupted);
            }
            let mut events = pin!(events.map_err(|error| match error {
                kube::Error::Api(_) | kube::Error::SerdeError(_) => Gap::Failed("watch", error),
                _ => Gap::Interrupted,
            }));
            let mut latest = None;
            while let Some(event) = events.try_next().await? {
                match event {
                    WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                        latest = object.resource_version();
                        handle(Event::Apply(store(object)));
                    }
                    WatchEvent::Deleted(object) => {
                        latest = object.resource_version();
                        handle(Event::Delete(store(object)));
                    }
                    WatchEvent::Bookmark(bookmark) => latest = Some(bookmark.metadata.resource_version),
                    WatchEvent::Error(status) if status.code == 410 => return Err(Gap::Interrupted),
                    WatchEvent::Error(status) => return Err(Gap::Failed("watch", kube::Error::Api(status.boxed()))),
                }
            }
            Ok(latest)
        };
        let latest = timeout(WATCH_TIME + TOLERANCE, watch).await.unwrap_or(Err(Gap::Interrupted))?;
        // The client reports a lost connection as a normal end of stream, so only the duration distinguishes them.
        if started.elapsed().abs_diff(WATCH_TIME) > TOLERANCE {
            return Err(Gap::Interrupted);
        }
        version = latest.unwrap_or(version);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use axum::{Router, body::Body, http::Uri};
    use futures::FutureExt;
    use k8s_openapi::api::core::v1::ConfigMap;
    use parking_lot::Mutex;
    use serde_json::json;

    use super::*;

    /// Returns the versions that the watches start from, up to the first gap. The server accepts each watch after
    /// `delay`, and ends it after the next entry of `seconds`.
    async fn versions_watched(delay: u64, seconds: &'static [u64]) -> Vec<String> {
        let watched = Arc::new(Mutex::new(Vec::new()));
        let log = watched.clone();
        let answer = move |uri: Uri| async move {
            let version = uri.query().unwrap().split('&').find_map(|pair| pair.strip_prefix("resourceVersion="));
            let Some(version) = version else {
                return Body::from(json!({"metadata": {"resourceVersion": "0"}, "items": []}).to_string());
            };
            log.lock().push(version.to_owned());
            let count = log.lock().len();
            tokio::time::sleep(Duration::from_secs(delay)).await;
            let event = json!({"type": "ADDED", "object": {"metadata": {"resourceVersion": count.to_string()}}});
            let end = tokio::time::sleep(Duration::from_secs(seconds[count - 1]));
            Body::from_stream(end.map(move |()| anyhow::Ok(event.to_string())).into_stream())
        };
        let api = Api::<ConfigMap>::all(kube::Client::new(Router::new().fallback(answer), "default"));
        let Err(gap) = follow(&api, &ListParams::default(), drop, &mut drop).await;
        assert!(matches!(gap, Gap::Interrupted));
        watched.lock().clone()
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_is_resumed_only_if_it_ends_on_time() {
        assert_eq!(versions_watched(0, &[50, 51, 20]).await, ["0", "1", "2"]);
        assert_eq!(versions_watched(0, &[50, 3600]).await, ["0", "1"]);
        assert_eq!(versions_watched(10, &[40, 1]).await, ["0"]);
    }
}
