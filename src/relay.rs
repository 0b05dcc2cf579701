//! `vpc-dataplane relay`: admits members, keeps their Tunnels, streams them their network and forwards their packets.

mod addresses;
mod admission;
mod connection;
mod feed;
mod forwarder;
mod listener;
mod mailbox;
mod nodes;
mod options;
mod registration;
mod roster;
mod switch;
mod tally;
mod tunnels;

use std::{pin::pin, sync::Arc};

use anyhow::Context;
pub use options::Options;
use parking_lot::Mutex;

use self::{
    addresses::Addresses, feed::Feed, registration::Registration, roster::Roster, switch::Switch, tunnels::TunnelKeeper,
};
use crate::{
    cluster::{Cluster, claims, controller},
    io::udp::Socket,
    overlay::labels,
    process::{
        admin::{self, Readiness},
        metrics::Metrics,
        tasks::{self, Tasks, unless},
    },
};

/// What every connection shares.
struct Shared {
    options: Options,
    roster: Arc<Mutex<Roster>>,
    feed: Feed,
    addresses: Addresses,
    keeper: Arc<TunnelKeeper>,
    registration: Arc<Registration>,
    joins: prometheus::IntCounterVec,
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
    let (registration, keeper) = started?;
    if let Some(error) = unless(stop, tasks.failure()).await {
        return Err(error);
    }
    tasks.stop().await;
    registration.withdraw(keeper.delete_all()).await;
    Ok(())
}

async fn start(
    options: Options,
    metrics: &Metrics,
    readiness: &Readiness,
    tasks: &mut Tasks,
) -> anyhow::Result<(Arc<Registration>, Arc<TunnelKeeper>)> {
    let cannot_listen = || format!("cannot listen on {}; choose another --listen", options.listen);
    let tcp = options.listen.tcp().with_context(cannot_listen)?;
    let udp = Socket::new(options.listen.udp().with_context(cannot_listen)?, !options.no_udp_offload, metrics)?;
    let switch = Arc::new(Mutex::new(Switch::default()));
    tasks.spawn_thread("forwarder", forwarder::new(udp, switch.clone(), metrics))?;

    let roster = Arc::new(Mutex::new(Roster::new(switch)));
    let (members, counted) = (metrics.gauge("relay_members", "Connected members."), roster.clone());
    metrics.on_scrape(move || members.set(counted.lock().len() as i64));

    let cluster = Cluster::connect(metrics, readiness).await?;
    let feed = Feed::start(&cluster, &options, &roster, readiness, tasks).await;
    let claims = claims::watch(&cluster, tasks).await;
    let tunnels = cluster.all().watch().labelled(labels::RELAY, &options.name).start(&cluster, tasks).await;
    let registration = Registration::start(&cluster, &options, readiness, tasks).await;
    let keeper = TunnelKeeper::new(
        &options.name,
        roster.clone(),
        tunnels,
        claims.clone(),
        feed.nodes.clone(),
        registration.clone(),
    );
    tasks.spawn("Tunnels", controller::run(cluster, keeper.clone()));

    tracing::info!("relay {} listens on {}, over TCP and UDP", options.name, options.listen);
    let shared = Shared {
        addresses: Addresses::new(claims, options.max_claims_per_credential),
        joins: metrics.counters("relay_joins_total", "Joins, by their result.", &["result"]),
        keeper: keeper.clone(),
        registration: registration.clone(),
        options,
        roster,
        feed,
    };
    tasks.spawn("the listener", listener::serve(tcp, Arc::new(shared)));
    Ok((registration, keeper))
}
