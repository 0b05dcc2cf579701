//! Provides access to the Kubernetes API: calls, watch caches, controllers, leader election and address claims.

pub mod backends;
pub mod cache;
pub mod cache_task;
pub mod claims;
pub mod client;
pub mod controller;
pub mod digest;
pub mod discovery;
mod entry;
pub mod events;
pub mod index;
pub mod leader;
mod list_watch;
pub mod objects;
pub mod secrets;
pub mod sessions;
pub mod slices;

use std::time::Duration;

use kube::Client;
use tokio::sync::watch;
use vpc_platform::process;
use vpc_runtime::{admin::Readiness, metrics::Metrics};

use self::{cache::WatchMetrics, client::Access, controller::ControllerMetrics};

/// The watch timeout is short enough to detect a dead connection soon and to stay under load balancers' idle limits.
const WATCH_SECONDS: u32 = 50;

/// A client for one cluster, with the readiness state and metrics that its watches and controllers update.
#[derive(Clone)]
pub struct Cluster {
    client: Client,
    readiness: Readiness,
    watches: WatchMetrics,
    controllers: ControllerMetrics,
    /// A change makes every controller reconcile all its objects again.
    resync: watch::Sender<()>,
}

impl Cluster {
    pub async fn connect(metrics: &Metrics, readiness: &Readiness) -> anyhow::Result<Self> {
        Self::connect_to(None, metrics, readiness).await
    }

    /// Connects like `connect`. If `server` is given, it replaces the configured address but no other setting.
    pub async fn connect_to(
        server: Option<hyper::Uri>,
        metrics: &Metrics,
        readiness: &Readiness,
    ) -> anyhow::Result<Self> {
        const NO_ACCESS: &str = "no access to Kubernetes: set KUBECONFIG, or run in a pod with a ServiceAccount";
        let connect = async { Self::with_access(Access::find(None, None).await?.at(server), metrics, readiness) };
        connect.await.map_err(|error| anyhow::anyhow!("{NO_ACCESS} ({error:#})"))
    }

    pub fn with_access(access: Access, metrics: &Metrics, readiness: &Readiness) -> anyhow::Result<Self> {
        Ok(Self::with_client(access.client(Duration::from_secs(u64::from(WATCH_SECONDS) + 15))?, metrics, readiness))
    }

    pub fn with_client(client: Client, metrics: &Metrics, readiness: &Readiness) -> Self {
        Self {
            client,
            readiness: readiness.clone(),
            watches: WatchMetrics::new(metrics),
            controllers: ControllerMetrics::new(metrics),
            resync: watch::Sender::new(()),
        }
    }
}

/// Returns an ID that is unique to this process, even among earlier processes on the same host.
pub fn process_identity() -> String {
    format!("{}_{}", process::host_name().unwrap_or_default(), random_suffix())
}

/// Returns ten random hex digits for making a name unique.
pub fn random_suffix() -> String {
    format!("{:010x}", fastrand::u64(..1 << 40))
}
