//! Runs the controllers for as long as this replica holds the leader Lease.

use std::{pin::pin, sync::Arc};

use prometheus::IntGauge;
use tokio::sync::watch;
use vpc_k8s::{Cluster, controller, events::Events, leader::Elector};
use vpc_runtime::{admin::Readiness, tasks::Tasks};

use super::{
    Context, NAME, Options,
    authority::{self, HighestGeneration},
    caches::Caches,
    clock::ObservedClock,
    devices,
    discovery::Discovery,
    identity_providers::Monitor,
    liveness, network, policy, presence, proxy, renumbering, repair, service, sweeper,
    tls_secrets::TlsSecrets,
    tunnel_node, users,
};

pub const ELECTION: &str = "the leader election";

pub struct Replica {
    pub options: Options,
    pub cluster: Cluster,
    pub caches: Caches,
    pub events: Events,
    pub tls_secrets: Arc<TlsSecrets>,
    pub discovery: Option<Arc<Discovery>>,
    pub identity: String,
    pub readiness: Readiness,
    pub leading: IntGauge,
}

impl Replica {
    /// Runs until `stop` resolves or a task fails. `tasks` are those that run whether or not the replica leads.
    pub async fn lead_when_elected(self, mut tasks: Tasks, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let Self { options, cluster, caches, events, tls_secrets, discovery, identity, readiness, leading } = self;
        let mut stop = pin!(stop);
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
}

fn start_term(cluster: &Cluster, context: Arc<Context>) -> Tasks {
    let mut term = Tasks::default();
    let probed = cluster.within(&context.options.namespace);
    term.spawn("the clock", context.clock.clone().follow(probed, NAME));
    let (attempted, first_attempt) = watch::channel(false);
    term.spawn("certificates", authority::keep(context.clone(), attempted));
    term.spawn("the sweeper", sweeper::run(context.clone()));
    let monitor = Arc::new(Monitor::default());
    term.spawn("identity providers", monitor.clone().run(context.caches.networks.clone()));
    term.spawn("users", users::keep(context.caches.clone()));
    let networks = controller::run(cluster.clone(), network::NetworkReconciler::new(context.clone(), monitor));
    term.spawn("networks", after(first_attempt.clone(), networks));
    let tunnel_nodes = controller::run(cluster.clone(), tunnel_node::TunnelNodeReconciler::new(context.clone()));
    term.spawn("devices", after(first_attempt.clone(), devices::keep(cluster.clone(), context.clone())));
    term.spawn("TunnelNodes", after(first_attempt.clone(), tunnel_nodes));
    let proxies = controller::run(cluster.clone(), proxy::ProxyReconciler::new(context.clone(), cluster));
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
