//! Runs `vpc-dataplane node`, which proxies Kubernetes Services and connects the node's pods to published services.

#![cfg(target_os = "linux")]

mod conntrack;
mod feed;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod health;
mod health_ports;
mod locality;
mod networks;
mod objects;
mod options;
mod own_node;
mod takeover;

use std::pin::pin;

pub use options::Options;
use tokio::{sync::watch, task::JoinSet};
use vpc_agent::Leave;
use vpc_k8s::{Cluster, events::Events};
use vpc_platform::linux::interfaces;
use vpc_runtime::{
    admin::{self, Readiness},
    metrics::Metrics,
    tasks::{self, Tasks, unless},
};
use vpc_service_proxy::{Balancer, Config, Profile, Status};

use self::{health::Health, own_node::Known};

const TABLE: &str = "vpc-node";
const RULES: &str = "the rules";

pub async fn run(options: Options) -> anyhow::Result<()> {
    if options.cleanup {
        vpc_service_proxy::remove_tables(TABLE, &interfaces::families())?;
        vpc_agent::remove_node_devices(&[]).await?;
        vpc_agent::unblock_ranges().await?;
        tracing::info!("the nftables tables {TABLE} are gone");
        return Ok(());
    }
    let members = options.networks.members(&options.node_name)?;
    let stop = pin!(tasks::termination()?);
    let (mut tasks, mut networks, leave) = (Tasks::default(), JoinSet::new(), watch::Sender::new(None));
    // The nftables rules stay in place on exit, so that a restart drops no connection.
    let result =
        unless(stop, serve(options, members, &mut tasks, &mut networks, leave.subscribe())).await.unwrap_or(Ok(()));
    leave.send_replace(Some(Leave::AtOnce));
    networks.join_all().await;
    result
}

async fn serve(
    options: Options,
    members: Vec<vpc_agent::Config>,
    tasks: &mut Tasks,
    networks: &mut JoinSet<()>,
    leave: watch::Receiver<Option<Leave>>,
) -> anyhow::Result<()> {
    let (metrics, readiness) = (Metrics::default(), Readiness::waiting_for(RULES));
    let profile = Profile::Node { masquerade_all: options.masquerade_all };
    let balancer = Balancer::start(
        &Config { table: TABLE.to_owned(), families: interfaces::families(), profile },
        &metrics,
        tasks,
    )?;

    let facts = watch::Sender::<Known>::default();
    let cluster = Cluster::connect_to(options.api_server.clone(), &metrics, &readiness).await?;
    feed::start(&cluster, options.services, &balancer, tasks);
    let service_ranges = feed::service_ranges(&cluster, options.services, tasks);
    own_node::watch(&cluster, &options.node_name, facts.clone(), tasks);
    if options.check {
        readiness.done(RULES);
        return takeover::wait_for_lists(&readiness, facts.subscribe()).await;
    }

    // The running balancer cannot disturb the previous process, because it programs nothing until its locality is set.
    for address in options.admin_addr.into_iter().chain(options.health_addr()) {
        takeover::wait_for_turn(address, options.takeover_timeout).await;
    }
    let health = Health::new(balancer.status(), facts.subscribe(), &metrics);
    if let Some(address) = options.health_addr() {
        admin::serve(tasks, "--health-addr", address, health.routes())?;
    }
    if let Some(address) = options.admin_addr {
        let others = admin::health_routes(readiness.clone()).merge(admin::metrics_routes(metrics.clone()));
        admin::serve(tasks, "--admin-addr", address, health.routes().fallback_service(others))?;
    }

    let (locality, events) = (watch::Sender::default(), Events::new(&cluster, "vpc-node", &options.node_name));
    networks.spawn(networks::keep(
        (options.networks.clone(), members),
        options.node_name.clone(),
        (locality.subscribe(), balancer.clone()),
        cluster.clone(),
        metrics,
        events.clone(),
        leave,
    ));
    tasks.spawn(
        "health check ports",
        health_ports::serve(balancer.health_checks(), locality.subscribe(), health, events),
    );
    tasks.spawn(RULES, report(balancer.status(), readiness, options.tune_conntrack));
    tasks.spawn("the Node", locality::follow(options, facts.subscribe(), service_ranges, locality, balancer));
    Err(tasks.failure().await)
}

async fn report(mut status: watch::Receiver<Status>, readiness: Readiness, tune_conntrack: bool) -> anyhow::Result<()> {
    let mut is_first = true;
    loop {
        status.changed().await?;
        let problem = status.borrow_and_update().values().find_map(|table| table.problem.clone());
        if let Some(problem) = problem {
            readiness.wait(RULES, &problem);
            continue;
        }
        readiness.done(RULES);
        if std::mem::take(&mut is_first) {
            tracing::info!("the Services are programmed, in the nftables tables {TABLE}");
            // The conntrack sysctls exist only after a rule has loaded the kernel module.
            if tune_conntrack {
                conntrack::tune();
            }
        }
    }
}
