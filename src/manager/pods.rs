//! Tracks the readiness of the pods that have a sidecar.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use vpc_api::tunnel::PodRef;
use vpc_k8s::{Cluster, cache::Subscription, digest::Update};
use vpc_protocol::control::MemberState;
use vpc_runtime::tasks::Tasks;
use vpc_types::labels;

type Listener = dyn Fn(&str) + Send + Sync;

/// The UID and state of each pod, keyed by `namespace/name`.
#[derive(Default)]
pub struct Pods {
    states: Mutex<HashMap<Arc<str>, (String, MemberState)>>,
    listener: Mutex<Option<Weak<Listener>>>,
}

impl Pods {
    /// Starts the watch, and returns once the initial list has arrived.
    pub async fn start(cluster: &Cluster, tasks: &mut Tasks) -> Arc<Self> {
        let (pods, (listed, mut first_list)) = (Arc::new(Self::default()), watch::channel(()));
        let (this, watch) = (pods.clone(), cluster.everywhere::<Pod>().watch().selected(labels::NETWORK));
        let deliver = move |update| {
            this.apply(update);
            listed.send_replace(());
        };
        tasks.spawn("a watch", watch.digest(cluster.clone(), |pod| Some((pod.uid()?, state_of(&pod))), deliver));
        first_list.changed().await.ok();
        pods
    }

    /// Returns the pod's state. A pod that no longer exists is not ready, even if its Tunnel remains.
    pub fn state(&self, pod: &PodRef) -> MemberState {
        let states = self.states.lock();
        let state = states.get(pod.key().as_str()).filter(|(uid, _)| *uid == pod.uid).map(|(_, state)| *state);
        state.unwrap_or(MemberState { ready: false, ..MemberState::default() })
    }

    /// Calls `listener` with the key of each pod that changes. It replaces any previous listener.
    pub fn subscribe(&self, listener: impl Fn(&str) + Send + Sync + 'static) -> Subscription {
        let listener: Arc<Listener> = Arc::new(listener);
        *self.listener.lock() = Some(Arc::downgrade(&listener));
        Subscription::holding(listener)
    }

    fn apply(&self, update: Update<(String, MemberState)>) {
        let mut states = self.states.lock();
        let changed: HashSet<_> = match update {
            Update::Listed(listed) => {
                let old = std::mem::replace(&mut *states, listed);
                old.keys().chain(states.keys()).filter(|key| old.get(*key) != states.get(*key)).cloned().collect()
            }
            Update::Changed(key, new) => {
                let old = states.remove(&key);
                states.extend(new.clone().map(|new| (key.clone(), new)));
                (old != new).then_some(key).into_iter().collect()
            }
        };
        drop(states);
        if let Some(listener) = self.listener.lock().as_ref().and_then(Weak::upgrade) {
            changed.iter().for_each(|key| listener(key));
        }
    }
}

/// Derives readiness from `ContainersReady`, because `Ready` may wait for a readiness gate that itself needs traffic.
fn state_of(pod: &Pod) -> MemberState {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let ready = conditions.any(|condition| condition.type_ == "ContainersReady" && condition.status == "True");
    MemberState { ready, terminating: pod.metadata.deletion_timestamp.is_some(), ..MemberState::default() }
}
