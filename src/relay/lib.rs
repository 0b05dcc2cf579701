//! `vpc-dataplane relay` admits members, maintains their Tunnels, sends them network updates and forwards their
//! packets.

#![cfg(target_os = "linux")]

mod drain;
mod forward;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod join;
mod members;
mod mesh;
mod objects;
mod options;
mod peer_proxy;

use std::{pin::pin, sync::Arc};

use anyhow::Context;
pub use options::Options;
use parking_lot::Mutex;
use tokio::sync::watch;
use vpc_command_line::flags::default_threads;
use vpc_k8s::{Cluster, controller};
use vpc_platform::linux::udp::{port_reader::PortReader, steering::Reader};
use vpc_runtime::{
    admin::{self, Readiness},
    metrics::Metrics,
    tasks::{self, Tasks, unless},
};
use vpc_transport::udp_metrics;
use vpc_types::labels;

use self::{
    forward::{forwarder::Forwarder, switch::SharedSwitch},
    join::{addresses::Addresses, listener, pods::Pods},
    members::{feed::Feed, roster::Roster},
    mesh::{failure_detector, links::Links},
    objects::{
        endpoints::Endpoints,
        own_addresses::{self, OwnAddresses},
        registration::{self, Registration},
        tunnels::TunnelKeeper,
    },
    peer_proxy::Peering,
};

/// The state that all connections share.
struct Shared {
    options: Options,
    roster: Arc<Mutex<Roster>>,
    feed: Feed,
    addresses: Addresses,
    keeper: Arc<TunnelKeeper>,
    registration: Arc<Registration>,
    switch: Arc<SharedSwitch>,
    forwarder: Arc<Forwarder>,
    pods: Pods,
    own_addresses: watch::Receiver<OwnAddresses>,
    draining: watch::Receiver<bool>,
    joins: prometheus::IntCounterVec,
}

impl Shared {
    /// Returns both the internal and the external addresses. The relay cannot tell which side of a load balancer the
    /// other end is on, so that end tries them all.
    fn udp_addresses(&self) -> Vec<String> {
        let OwnAddresses { internal, external, .. } = &*self.own_addresses.borrow();
        [internal.as_slice(), external].concat()
    }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    options.check()?;
    let mut stop = pin!(tasks::termination()?);
    let (metrics, readiness, mut tasks) =
        (Metrics::default(), Readiness::waiting_for(registration::TOPIC), Tasks::default());
    admin::serve_both(&mut tasks, options.admin_addr, &readiness, &metrics)?;
    let (drain, draining) = watch::channel(false);
    let Some(started) = unless(&mut stop, start(options, draining, &metrics, &readiness, &mut tasks)).await else {
        return Ok(());
    };
    let (shared, endpoints) = started?;
    if let Some(error) = unless(stop, tasks.failure()).await {
        return Err(error);
    }
    readiness.wait("shutdown", "draining");
    unless(tasks::termination()?, drain::run(&shared, drain, endpoints)).await;
    tasks.stop().await;
    shared.registration.withdraw(shared.keeper.delete_all()).await;
    Ok(())
}

async fn start(
    options: Options,
    draining: watch::Receiver<bool>,
    metrics: &Metrics,
    readiness: &Readiness,
    tasks: &mut Tasks,
) -> anyhow::Result<(Arc<Shared>, Arc<Endpoints>)> {
    let cannot_listen = || format!("cannot listen on {}; choose another --listen", options.listen);
    let tcp = options.listen.tcp().with_context(cannot_listen)?;
    let (udp, threads) =
        (options.listen.udp().with_context(cannot_listen)?, options.threads.unwrap_or_else(|| default_threads(8)));
    let port_readers =
        PortReader::group(udp, Reader::Relay, threads, !options.no_udp_offload).with_context(cannot_listen)?;
    udp_metrics::export(port_readers[0].statistics(), metrics);
    let (udp, switch) = (port_readers[0].socket(), Arc::<SharedSwitch>::default());
    let forwarder = Arc::new(Forwarder::new(udp.clone(), switch.clone(), metrics));
    for port_reader in port_readers {
        let forwarder = forwarder.clone();
        tasks.spawn_thread("forwarder", move || forwarder.run(port_reader))?;
    }
    let roster = Arc::new(Mutex::new(Roster::new(&options.name, switch.clone())));
    let (members, counted) = (metrics.gauge("relay_members", "Connected members."), roster.clone());
    metrics.on_scrape(move || members.set(counted.lock().len() as i64));

    let cluster = Cluster::connect(metrics, readiness).await?;
    let relays = cluster.all().watch().start(&cluster, tasks).await;
    let feed = Feed::start(&cluster, &options, &roster, relays.clone(), metrics, readiness, tasks).await;
    let claims = feed.claims.clone();
    let tunnels = cluster.all().watch().labelled(labels::RELAY, &options.name).start(&cluster, tasks).await;
    let own_addresses = own_addresses::follow(&cluster, &options, readiness, tasks).await;
    let registration =
        Registration::start(&cluster, &options, relays, own_addresses.clone(), draining.clone(), readiness, tasks)
            .await;
    let keeper = TunnelKeeper::new(
        &options.name,
        roster.clone(),
        tunnels,
        claims.clone(),
        feed.tunnel_nodes.clone(),
        registration.clone(),
    );
    tasks.spawn("Tunnels", controller::run(cluster.clone(), keeper.clone()));

    tracing::info!("relay {} listens on {}, over TCP and UDP", options.name, options.listen);
    let joins = metrics.counters("relay_joins_total", "Joins, by their result.", &["result"]);
    for result in ["Admitted", "BadCredential", "NotAllowed", "Unavailable", "LimitReached", "Overloaded"] {
        joins.with_label_values(&[result]);
    }
    let shared = Arc::new(Shared {
        pods: Pods::new(&cluster, options.token_review_interval, metrics),
        addresses: Addresses::new(claims, options.max_claims_per_credential),

        keeper: keeper.clone(),
        registration: registration.clone(),
        options,
        roster,
        feed,
        switch,
        forwarder,
        own_addresses,
        draining,
        joins,
    });
    let links = Links::new(shared.clone(), registration.relays.clone(), udp, metrics);
    tasks.spawn("links to other relays", links.clone().run());
    tasks.spawn("the failure detector", failure_detector::run(shared.clone(), links));
    tasks.spawn("this relay's name", drain::follow_displacement(shared.clone()));
    let peering = Peering::start(&shared, &cluster, metrics, tasks);
    let endpoints = Endpoints::start(&shared, &cluster, metrics, tasks);
    tasks.spawn("the listener", listener::serve(tcp, shared.clone(), peering));
    Ok((shared, endpoints))
}
