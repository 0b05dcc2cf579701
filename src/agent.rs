//! `vpc-dataplane agent`: puts this host on one network.

mod dial;
mod dns;
mod drain;
mod health;
mod host;
mod https_proxy;
mod member;
mod mode;
mod options;
mod overlap;
mod packets;
mod pod;
mod relays;
mod services;
mod state;
mod userspace;

use tokio::sync::watch;

pub use options::Options;

use self::{
    dial::Credentials, drain::Drain, member::Member, mode::Mode, relays::Relays, services::feed::Feed, state::State,
};
use crate::{
    balancer::{Balancer, Locality},
    process::{
        admin::{self, Readiness},
        metrics::Metrics,
        tasks::{self, Tasks, unless},
    },
    wire::control::MemberState,
};

pub async fn run(options: Options) -> anyhow::Result<()> {
    let stop = tasks::termination()?;
    let declared = options.declared()?;
    // Read now only so that a wrong path fails at once.
    Credentials::read(&options, None)?;
    let mode = Mode::open(&options)?;
    let state = State::open(&options.state_dir()?)?;

    let (metrics, readiness, mut tasks) = (Metrics::default(), Readiness::waiting_for(member::TOPIC), Tasks::default());
    admin::serve_both(&mut tasks, options.admin_addr, &readiness, &metrics)?;
    let balancer = mode.balancer(&metrics, &mut tasks)?;
    let (resolver, questions) = dns::Resolver::new(balancer.as_ref().map(Balancer::status), &metrics);
    let (zone, node) = (declared.zone.clone().unwrap_or_default(), declared.node_name.clone().unwrap_or_default());
    let here = Locality { zone, node, ..Locality::default() };
    balancer.as_ref().inspect(|balancer| balancer.update(|catalog| catalog.set_locality(here.clone())));
    resolver.zone().here = here;
    let (host, packets) = mode.start(&options, state.key.clone(), &resolver, &metrics, &mut tasks)?;

    let standing = watch::Sender::new(MemberState { ready: options.health_check.is_none(), terminating: false });
    if let Some(check) = options.health_check.clone() {
        tasks.spawn("the health check", check.run(options.health_check_interval, standing.clone()));
    }
    let drain = Drain {
        state: standing.clone(),
        resolver: resolver.clone(),
        inbound: host.inbound(),
        received_packets: packets.received.clone(),
    };
    let drain = drain.run(options.drain_timeout);
    let member = Member {
        connected: metrics.gauge("agent_connected", "1 while the agent is a member and its packets get through."),
        services: Feed::new(resolver.clone(), balancer.clone()),
        standing: standing.subscribe(),
        memory: Default::default(),
        options,
        declared,
        state,
        host,
        packets,
        resolver,
        questions,
        readiness,
    };
    tasks.spawn("the connections", Relays::new(member, &metrics).run());

    let leave = async {
        stop.await;
        if let Ok(second_signal) = tasks::termination() {
            unless(second_signal, drain).await;
        }
    };
    let failure = unless(leave, tasks.failure()).await;
    // Dropping the tasks undoes what they have set up on the host.
    tasks.stop().await;
    if let Some(Err(error)) = balancer.as_ref().map(Balancer::remove) {
        tracing::warn!("cannot remove the services' rules: {error:#}");
    }
    failure.map_or(Ok(()), Err)
}
