//! Implements `vpc-manager remove-finalizers`. After an uninstall, no manager is left to remove the finalizers.

use std::time::Duration;

use anyhow::Context;
use k8s_openapi::ClusterResourceScope;
use kube::{Resource, ResourceExt};
use vpc_api::{proxy, tunnel_node};
use vpc_k8s::{
    Cluster,
    objects::{ApiError, Kind},
};
use vpc_runtime::{admin::Readiness, logging::LogOnce, metrics::Metrics, retry::Backoff, tasks::Tasks};

/// The overall timeout, which is below the five minutes that Helm waits for a hook.
const TIMEOUT: Duration = Duration::from_secs(120);

pub async fn remove_finalizers() -> anyhow::Result<()> {
    let cluster = Cluster::connect(&Metrics::default(), &Readiness::waiting_for("nothing")).await?;
    let both = async {
        remove::<tunnel_node::TunnelNode>(&cluster, tunnel_node::FINALIZER).await;
        remove::<proxy::Proxy>(&cluster, proxy::FINALIZER).await;
    };
    tokio::time::timeout(TIMEOUT, both).await.ok().context("gave up for the reason above: some finalizers remain")
}

/// Removes `finalizer` from every object of one kind. It retries every error, because the Helm hook's RBAC rights are
/// new and may take a moment to apply.
async fn remove<K: Kind + Resource<Scope = ClusterResourceScope>>(cluster: &Cluster, finalizer: &str) {
    let mut tasks = Tasks::default();
    let cache = cluster.all::<K>().watch().start(cluster, &mut tasks).await;
    let (mut backoff, mut log_once) =
        (Backoff::new(Duration::from_millis(50), Duration::from_secs(2)), LogOnce::default());
    for name in cache.all().iter().map(|object| object.name_any()) {
        while let Some(object) = cache.get(&name) {
            match cache.set_finalizer(&object, finalizer, false).await {
                Ok(_) => break,
                Err(ApiError::Stale) => {}
                Err(error) => log_once.raise(&error.to_string()),
            }
            backoff.wait().await;
        }
    }
    tracing::info!("no {} has the finalizer {finalizer} any more", K::kind(&()));
}
