//! `vpc-dataplane relay` admits members, maintains their Tunnels, sends them network updates and forwards their
//! packets.

#![cfg(target_os = "linux")]

mod audit;
mod devices;
mod drain;
mod flows;
mod forward;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod join;
mod members;
mod mesh;
mod objects;
mod observers;
mod options;
mod peer_proxy;
mod rush;
mod server;
mod underlay;

use std::{pin::pin, sync::Arc};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::watch;
use vpc_command_line::flags::default_threads;
use vpc_k8s::Cluster;
use vpc_platform::linux::udp::{port_reader::PortReader, steering::Reader};
use vpc_runtime::{
    admin::{self, Readiness},
    metrics::Metrics,
    tasks::{self, Tasks, unless},
};
use vpc_transport::udp_metrics;

pub use self::{
    forward::forwarder::Forwarder,
    options::Options,
    server::Server,
    underlay::{Connecting, Underlay},
};
use self::{
    forward::switch::SharedSwitch,
    join::{addresses::Addresses, listener, pods::Pods},
    members::{feed::Feed, roster::Roster},
    objects::{
        own_addresses::OwnAddresses,
        registration::{self, Registration},
        tunnels::TunnelKeeper,
    },
    peer_proxy::Peering,
};

/// The state that all connections share.
struct Shared {
    options: Options,
    audit: Arc<audit::Audit>,
    roster: Arc<Mutex<Roster>>,
    feed: Feed,
    addresses: Addresses,
    keeper: Arc<TunnelKeeper>,
    registration: Arc<Registration>,
    switch: Arc<SharedSwitch>,
    forwarder: Arc<Forwarder>,
    pods: Pods,
    recorder: join::logins::Recorder,
    own_addresses: watch::Receiver<OwnAddresses>,
    draining: watch::Receiver<bool>,
    joins: prometheus::IntCounterVec,
    flow_meters: flows::Meters,
    rush: Arc<rush::Rush>,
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
    let Some(started) = unless(&mut stop, start(options, &metrics, &readiness, &mut tasks)).await else {
        return Ok(());
    };
    let server = started?;
    if let Some(error) = unless(stop, tasks.failure()).await {
        return Err(error);
    }
    readiness.wait("shutdown", "draining");
    unless(tasks::termination()?, server.drain()).await;
    tasks.stop().await;
    let audit = server.shared.audit.clone();
    server.withdraw().await;
    audit.flush();
    Ok(())
}

async fn start(
    options: Options,
    metrics: &Metrics,
    readiness: &Readiness,
    tasks: &mut Tasks,
) -> anyhow::Result<Server> {
    let cannot_listen = || format!("cannot listen on {}; choose another --listen", options.listen);
    let tcp = options.listen.tcp().with_context(cannot_listen)?;
    let (udp, threads) =
        (options.listen.udp().with_context(cannot_listen)?, options.threads.unwrap_or_else(|| default_threads(8)));
    let port_readers =
        PortReader::group(udp, Reader::Relay, threads, !options.no_udp_offload).with_context(cannot_listen)?;
    udp_metrics::export(port_readers[0].statistics(), metrics);
    let forwarder = Arc::new(Forwarder::new(port_readers[0].socket(), metrics));
    for port_reader in port_readers {
        let forwarder = forwarder.clone();
        tasks.spawn_thread("forwarder", move || forwarder.run(port_reader))?;
    }
    let cluster = Cluster::connect(metrics, readiness).await?;
    let server = Server::start(options, &cluster, forwarder, metrics, readiness, tasks).await;
    let shared = &server.shared;
    // The thread is not joined, since it may wait for a reader for ever.
    let audit = shared.audit.clone();
    std::thread::Builder::new().name("audit".to_owned()).spawn(move || audit.write_to(std::io::stdout()))?;
    tracing::info!("relay {} listens on {}, over TCP and UDP", shared.options.name, shared.options.listen);
    let peering = Peering::start(shared, &cluster, metrics, tasks);
    tasks.spawn("the listener", listener::serve(tcp, shared.clone(), peering));
    Ok(server)
}
