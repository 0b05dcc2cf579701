//! The `vpc-manager` process. Every replica watches the API server, and only the leader runs the controllers.

#![cfg(target_os = "linux")]

mod authority;
mod bridge;
mod caches;
mod cilium;
mod clock;
mod credential;
mod discovery;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gauges;
mod injector;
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
mod xds;

use std::{pin::pin, sync::Arc};

pub use options::Options;
use tokio::sync::watch;
pub use uninstall::remove_finalizers;
use vpc_k8s::{Cluster, controller, events::Events, leader::Elector};
use vpc_runtime::{
    admin::{self, Readiness},
    metrics::Metrics,
    tasks::{self, Tasks, unless},
};

use self::{
    authority::HighestGeneration, caches::Caches, clock::ObservedClock, discovery::Discovery, injector::trust,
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
    const ELECTION: &str = "the leader election";
    let mut stop = pin!(tasks::termination()?);
    let (metrics, readiness, mut tasks) = (Metrics::default(), Readiness::waiting_for(ELECTION), Tasks::default());
    admin::serve(&mut tasks, "--health-addr", options.health_addr, admin::health_routes(readiness.clone()))?;
    admin::serve(&mut tasks, "--metrics-addr", options.metrics_addr, admin::metrics_routes(metrics.clone()))?;
    let leading = metrics.gauge("manager_leader", "1 while this replica runs the controllers.");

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
    let highest_generation = HighestGeneration::follow(&caches.secrets);
    let mut elector = Elector::new(cluster.within(&options.namespace), NAME, identity.clone());

    let result = loop {
        let report = |problem: Option<String>| match problem {
            Some(problem) => readiness.wait(ELECTION, &problem),
            None => readiness.done(ELECTION),
        };
        tokio::select! {
            () = elector.acquire(report) => {}
            error = tasks.failure() => break Err(error),
            () = &mut stop => break Ok(()),
        }
        tracing::info!("leading: the controllers start");
        leading.set(1);
        let clock = ObservedClock::new(options.probe_interval());
        let context = Context {
            options: options.clone(),
            caches: caches.clone(),
            events: events.clone(),
            clock,
            tls_secrets: tls_secrets.clone(),
            highest_generation: highest_generation.clone(),
        };
        let mut term = start_term(&cluster, Arc::new(context));
        if let Some(discovery) = &discovery {
            term.spawn("the discovery Service", discovery.clone().keep());
        }
        let exit = tokio::select! {
            () = elector.hold() => None,
            error = tasks.failure() => Some(Err(error)),
            error = term.failure() => Some(Err(error)),
            () = &mut stop => Some(Ok(())),
        };
        term.stop().await;
        leading.set(0);
        if let Some(exit) = exit {
            elector.release().await;
            break exit;
        }
        tracing::warn!("could not renew the leader Lease: the controllers have stopped until it is won again");
    };
    tasks.stop().await;
    presence::withdraw(&caches.managers, &identity).await;
    result
}

fn start_term(cluster: &Cluster, context: Arc<Context>) -> Tasks {
    let mut term = Tasks::default();
    let probed = cluster.within(&context.options.namespace);
    term.spawn("the clock", context.clock.clone().follow(probed, NAME));
    let (attempted, first_attempt) = watch::channel(false);
    term.spawn("certificates", authority::keep(context.clone(), attempted));
    term.spawn("the sweeper", sweeper::run(context.clone()));
    let networks = controller::run(cluster.clone(), network::NetworkReconciler::new(context.clone()));
    term.spawn("networks", after(first_attempt.clone(), networks));
    let tunnel_nodes = controller::run(cluster.clone(), tunnel_node::TunnelNodeReconciler::new(context.clone()));
    term.spawn("TunnelNodes", after(first_attempt.clone(), tunnel_nodes));
    let proxies = controller::run(cluster.clone(), proxy::ProxyReconciler::new(context.clone()));
    term.spawn("Proxies", after(first_attempt, proxies));
    term.spawn("other managers", sweeper::expire_managers(context.clone()));
    term.spawn("services", controller::run(cluster.clone(), service::ServiceReconciler::new(context.clone())));
    if let Some(bridge) = context.caches.bridge.clone() {
        term.spawn("published Services", repair::published_services(bridge.clone()));
        term.spawn("readiness gates", service::gates::keep(context.caches.clone(), bridge));
    } else {
        term.spawn("readiness gates", service::gates::unbridged::keep(cluster.clone()));
    }
    if let Some((cilium, tunnel_nodes)) = context.caches.cilium.clone().zip(context.caches.daemon_set.clone()) {
        term.spawn("the nodes' condition", cilium.report_on(tunnel_nodes));
    }
    term.spawn("stray slices", repair::slices(context.clone()));
    term.spawn("claims' labels", repair::claims(context.caches.claims.clone()));
    term.spawn("IPv6-only members", renumbering::keep(context.caches.clone()));
    term.spawn("policies", policy::keep(context.clone()));
    term.spawn("relays", controller::run(cluster.clone(), liveness::RelayLeaseWatcher::new(context)));
    term
}

/// Runs `work` after the first attempt to create the CA. Otherwise, a new installation would briefly report every
/// credential as unavailable.
async fn after(
    mut attempted: watch::Receiver<bool>,
    work: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    attempted.wait_for(|attempted| *attempted).await?;
    work.await
}
