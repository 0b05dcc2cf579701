//! Watches a kind across namespaces without storing its objects, for kinds that have too many objects to cache.

use std::{collections::HashMap, sync::Arc};

use kube::{Resource, runtime::watcher::Event};
use vpc_runtime::{admin::Readiness, logging::LogOnce};

use super::{
    Cluster,
    cache::Watch,
    objects::{Kind, Stored, key_of},
};

/// An update from the watch. Objects are keyed by `namespace/name`.
pub enum Update<T> {
    /// The full set of objects, which is sent at the start and after a gap in the watch.
    Listed(HashMap<Arc<str>, T>),
    Changed(Arc<str>, Option<T>),
}

impl Cluster {
    /// Returns a handle whose watches do not affect the process's readiness.
    pub fn without_readiness(self) -> Self {
        Self { readiness: Readiness::waiting_for("nothing"), ..self }
    }
}

impl<K: Kind> Watch<K> {
    /// Restricts the watch with a label selector in the syntax of `kubectl --selector`.
    pub fn selected(mut self, selector: &str) -> Self {
        self.selectors = self.selectors.labels(selector);
        self
    }

    /// Runs the watch and delivers each object as reduced by `reduce`. An object counts as absent if it cannot be
    /// parsed or `reduce` returns `None`.
    pub async fn digest<T>(
        self,
        cluster: Cluster,
        reduce: impl Fn(K) -> Option<T>,
        mut deliver: impl FnMut(Update<T>),
    ) -> anyhow::Result<()> {
        let (topic, mut log_once, mut listed) = (K::plural(&()), LogOnce::default(), HashMap::new());
        cluster.readiness.wait(&topic, "the first list");
        let mut read = |object: Stored<K>| {
            let key: Arc<str> = key_of(object.meta()).into();
            let readable = object.0.inspect_err(|invalid| {
                log_once.raise(&format!("{} {key} cannot be read ({invalid}): correct or delete it", K::kind(&())));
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
            Event::Delete(object) => deliver(Update::Changed(key_of(object.meta()).into(), None)),
        };
        self.drive(&cluster, handle).await
    }
}

#[cfg(test)]
mod tests {
    use axum::{Router, http::Uri};
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;
    use vpc_runtime::{admin::Readiness, metrics::Metrics};

    use super::*;

    /// Mocks the API server, because a real one validates its built-in kinds and would never serve a malformed object.
    async fn answer(uri: Uri) -> String {
        let object = |namespace, data| json!({"metadata": {"namespace": namespace, "name": "x", "resourceVersion": "1"}, "data": data});
        let (query, good, bad) = (uri.query().unwrap_or_default(), || json!({}), || json!(7));
        if query.contains("watch=true") {
            let event = |object| json!({"type": "MODIFIED", "object": object});
            format!("{}\n{}\n", event(object("a", bad())), event(object("b", good())))
        } else if query.contains("continue=") {
            json!({"metadata": {"resourceVersion": "1"}, "items": [object("b", bad()), object("c", good())]})
                .to_string()
        } else {
            json!({"metadata": {"resourceVersion": "1", "continue": "more"}, "items": [object("a", good())]})
                .to_string()
        }
    }

    #[tokio::test]
    async fn an_unreadable_object_affects_only_itself_and_a_list_comes_whole() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        tokio::spawn(async { axum::serve(listener, Router::new().fallback(answer)).await });
        let cluster =
            Cluster::with_client(config.try_into().unwrap(), &Metrics::default(), &Readiness::waiting_for("the test"));
        let (sender, mut updates) = tokio::sync::mpsc::channel(3);
        let deliver = move |update| {
            let text = match update {
                Update::Listed(all) => format!("{:?}", std::collections::BTreeSet::from_iter(all.into_keys())),
                Update::Changed(key, value) => format!("{key} {value:?}"),
            };
            sender.try_send(text).ok();
        };
        tokio::spawn(cluster.everywhere::<ConfigMap>().watch().digest(cluster, |_| Some(1), deliver));
        for expected in [r#"{"a/x", "c/x"}"#, "a/x None", "b/x Some(1)"] {
            assert_eq!(updates.recv().await.unwrap(), expected);
        }
    }
}
