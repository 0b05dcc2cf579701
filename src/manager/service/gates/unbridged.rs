//! Opens every pod's readiness gate at once when bridging is off, because no gateway will ever register the pod.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use kube::api::ObjectMeta;
use parking_lot::Mutex;
use tokio::sync::Notify;
use vpc_k8s::{
    Cluster, cache_task,
    digest::Update,
    objects::{ApiError, Result, named},
};
use vpc_runtime::logging::LogOnce;

use super::{PARALLEL_WRITES, PAUSE, gate_condition};
use crate::bridge::objects::Pod;

const RIGHTS_INTERVAL: Duration = Duration::from_secs(60);

/// Opens the gates as pods appear. No selector can match a readiness gate, so this watches all pods, but stores only
/// the names of those that are waiting.
pub async fn keep(cluster: Cluster) -> anyhow::Result<()> {
    wait_for_rights(&cluster).await;
    let (changed, waiting) = (Notify::new(), Mutex::new(HashMap::<Arc<str>, ObjectMeta>::new()));
    let reduce = |pod: Pod| {
        let waits = pod.waits_for_our_gate();
        let ObjectMeta { name, namespace, uid, .. } = pod.metadata;
        waits.then(|| ObjectMeta { namespace, uid, ..named(&name.unwrap_or_default()) })
    };
    let deliver = |update| {
        match update {
            Update::Listed(all) => *waiting.lock() = all,
            Update::Changed(key, Some(pod)) => drop(waiting.lock().insert(key, pod)),
            Update::Changed(key, None) => return drop(waiting.lock().remove(&key)),
        }
        changed.notify_one();
    };
    let open_all = || open_all(&cluster, waiting.lock().values().cloned().collect());
    tokio::select! {
        ended = cluster.everywhere().watch().digest(cluster.clone().without_readiness(), reduce, deliver) => ended,
        ended = cache_task::on_each_change(&changed, PAUSE, open_all) => ended,
    }
}

/// Waits for the right to list pods, which an installation that uses no readiness gates may withhold.
async fn wait_for_rights(cluster: &Cluster) {
    let mut log_once = LogOnce::default();
    while let Err(ApiError::Refused(why)) = cluster.everywhere::<Pod>().try_listing().await {
        if log_once.is_new(&why) {
            tracing::info!("pods' readiness gates stay closed ({why})");
        }
        tokio::time::sleep(RIGHTS_INTERVAL).await;
    }
}

async fn open_all(cluster: &Cluster, pods: Vec<ObjectMeta>) -> Result<()> {
    let outcomes = stream::iter(pods).map(|pod| open(cluster, pod)).buffer_unordered(PARALLEL_WRITES);
    outcomes.collect::<Vec<_>>().await.into_iter().collect()
}

async fn open(cluster: &Cluster, pod: ObjectMeta) -> Result<()> {
    let condition = gate_condition("True", "BridgingOff", "bridging is switched off, so no gateway leads to this pod");
    cluster.within::<Pod>(pod.namespace.as_deref().unwrap_or_default()).set_condition(&pod, condition).await.map(drop)
}
