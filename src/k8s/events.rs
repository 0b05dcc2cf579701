//! Publishes Kubernetes Events about the operator's resources.

use std::{sync::Arc, time::Duration};

use kube::{
    Resource,
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use parking_lot::Mutex;
use vpc_api::condition::{self, Condition, READY};
use vpc_runtime::logging::LogOnce;

use super::{
    Cluster,
    objects::{Kind, Stored},
};

const TIMEOUT: Duration = Duration::from_secs(2);
/// The API server accepts notes of at most 1,024 bytes.
const MAX_NOTE_BYTES: usize = 1000;

/// Publishes Kubernetes Events and logs them. Publishing is best effort, so it never fails the caller.
#[derive(Clone)]
pub struct Events {
    recorder: Recorder,
    log_once: Arc<Mutex<LogOnce>>,
}

impl Events {
    pub fn new(cluster: &Cluster, component: &str, instance: &str) -> Self {
        let reporter = Reporter { controller: component.to_owned(), instance: Some(instance.to_owned()) };
        Self { recorder: Recorder::new(cluster.client.clone(), reporter), log_once: Arc::default() }
    }

    pub async fn normal<K: Kind>(&self, object: &Stored<K>, reason: &str, note: &str) {
        self.publish(object, EventType::Normal, reason, note).await;
    }

    pub async fn warning<K: Kind>(&self, object: &Stored<K>, reason: &str, note: &str) {
        self.publish(object, EventType::Warning, reason, note).await;
    }

    /// Publishes an Event if the reason of the Ready condition has changed.
    pub async fn readiness<K: Kind>(&self, object: &Stored<K>, old: &[Condition], new: &[Condition]) {
        if let Some(ready) = condition::find(new, READY)
            && condition::find(old, READY).is_none_or(|was| was.reason != ready.reason)
        {
            let kind = if ready.holds() { EventType::Normal } else { EventType::Warning };
            self.publish(object, kind, &ready.reason, &ready.message).await;
        }
    }

    /// Returns the parsed object, or publishes a warning that says why it cannot be parsed.
    pub async fn readable<'a, K: Kind>(&self, object: &'a Stored<K>) -> Option<&'a K> {
        if let Err(invalid) = &object.0 {
            self.warning(object, "Unreadable", &format!("cannot be read ({invalid}): correct or delete it")).await;
        }
        object.0.as_ref().ok()
    }

    async fn publish<K: Kind>(&self, object: &Stored<K>, type_: EventType, reason: &str, note: &str) {
        let note = &note[..note.floor_char_boundary(MAX_NOTE_BYTES)];
        let reference = object.object_ref(&());
        tracing::info!(kind = reference.kind, name = reference.name, reason, "{note}");
        let event = Event {
            type_,
            reason: reason.to_owned(),
            note: Some(note.to_owned()),
            action: "Reconcile".to_owned(),
            secondary: None,
        };
        if let Ok(Err(kube::Error::Api(status))) =
            tokio::time::timeout(TIMEOUT, self.recorder.publish(&event, &reference)).await
            && status.is_forbidden()
        {
            let problem =
                "no permission to write events.events.k8s.io: grant it, as the roles in charts/vpc-operator do";
            self.log_once.lock().raise(problem);
        }
    }
}
