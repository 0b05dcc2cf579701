//! The `vpc-manager` process. Every replica watches the API server, and only the leader runs the controllers.

#![cfg(target_os = "linux")]

mod authority;
mod bridge;
mod caches;
mod cilium;
mod clock;
mod credential;
mod devices;
mod discovery;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gauges;
mod https;
mod identity_providers;
mod injector;
mod leadership;
mod liveness;
mod network;
mod options;
mod pods;
mod policy;
mod presence;
mod proxy;
mod renumbering;
mod repair;
mod service;
mod sweeper;
mod system;
mod tls_secrets;
mod tunnel_node;
mod uninstall;
mod users;
mod xds;

use std::{pin::pin, sync::Arc};

pub use options::Options;
use prometheus::IntGauge;
pub use uninstall::remove_finalizers;
use vpc_k8s::{Cluster, events::Events};
use vpc_runtime::{
    admin::{self, Readiness},
    metrics::Metrics,
    tasks::{self, Tasks, unless},
};

use self::{
    authority::HighestGeneration,
    caches::Caches,
    clock::ObservedClock,
    discovery::Discovery,
    injector::trust,
    leadership::{ELECTION, Replica},
    tls_secrets::TlsSecrets,
};

const NAME: &str = "vpc-manager";

/// The state that the controllers share during one term of leadership.
struct Context {
    options: Options,
    caches: Caches,
    events: Events,
    clock: ObservedClock,
    tls_secrets: Arc<TlsSecrets>,
    highest_generation: Arc<HighestGeneration>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let mut stop = pin!(tasks::termination()?);
    let (metrics, readiness, mut tasks) = (Metrics::default(), Readiness::waiting_for(ELECTION), Tasks::default());
    admin::serve(&mut tasks, "--health-addr", options.health_addr, admin::health_routes(readiness.clone()))?;
    admin::serve(&mut tasks, "--metrics-addr", options.metrics_addr, admin::metrics_routes(metrics.clone()))?;
    let leading = leader_gauge(&metrics);

    let cluster = Cluster::connect(&metrics, &readiness).await?;
    let Some(caches) = unless(&mut stop, Caches::start(&cluster, &options, &mut tasks)).await else { return Ok(()) };
    gauges::export(&metrics, caches.clone());
    admin::serve(&mut tasks, "--jwks-addr", options.jwks_addr, authority::jwks_routes(caches.secrets.clone()))?;
    let identity = vpc_k8s::process_identity();
    let events = Events::new(&cluster, NAME, &identity);
    let tls_secrets = TlsSecrets::new(cluster.clone());
    xds::start(&options, &caches, &tls_secrets, &identity, &metrics, &mut tasks)?;
    injector::start(&options, &caches, &metrics, &mut tasks)?;
    if options.sidecar().is_some() {
        readiness.wait(trust::TOPIC, "the leader has not made it yet");
        let watch = cluster.all().watch().named(trust::CONFIGURATION).start(&cluster, &mut tasks);
        let Some(configurations) = unless(&mut stop, watch).await else { return Ok(()) };
        tasks.spawn(trust::TOPIC, trust::keep(configurations, caches.secrets.clone(), readiness.clone()));
    }
    let mut discovery = None;
    if let Some(name) = &options.endpoint_service {
        let start = Discovery::start(&cluster, &options.namespace, name, &mut tasks);
        let Some(started) = unless(&mut stop, start).await else { return Ok(()) };
        discovery = Some(started);
    }
    let replica = Replica { options, cluster, caches, events, tls_secrets, discovery, identity, readiness, leading };
    replica.lead_when_elected(tasks, stop).await
}

/// Runs only the watches, the election and the controllers, which need no socket. It is what the simulator runs.
pub async fn run_controllers(options: Options, cluster: Cluster, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let (mut tasks, identity) = (Tasks::default(), vpc_k8s::process_identity());
    let replica = Replica {
        caches: Caches::start(&cluster, &options, &mut tasks).await,
        events: Events::new(&cluster, NAME, &identity),
        tls_secrets: TlsSecrets::new(cluster.clone()),
        discovery: None,
        readiness: Readiness::waiting_for(ELECTION),
        leading: leader_gauge(&Metrics::default()),
        options,
        cluster,
        identity,
    };
    replica.lead_when_elected(tasks, stop).await
}

fn leader_gauge(metrics: &Metrics) -> IntGauge {
    metrics.gauge("manager_leader", "1 while this replica runs the controllers.")
}
