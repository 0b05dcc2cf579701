//! `vpc-dataplane agent`: puts this host on one network.

mod dial;
mod dns;
mod drain;
mod health;
mod host;
mod mode;
mod options;
mod overlap;
mod packets;
mod pod;
mod services;
mod session;
mod state;
mod userspace;

use std::time::{Duration, Instant};

use prometheus::IntCounterVec;
use tokio::sync::watch;

pub use options::Options;

use self::{
    dial::Credentials,
    drain::Drain,
    mode::Mode,
    services::feed::Feed,
    session::{Agent, NoUdp},
    state::State,
};
use crate::{
    balancer::{Balancer, Locality},
    process::{
        admin::{self, Readiness},
        logging::Complaints,
        metrics::Metrics,
        retry::Backoff,
        tasks::{self, Tasks, unless},
    },
    wire::control::{MemberState, Refusal},
};

const RECONNECT: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
/// A connection that ends sooner than this counts as one more failure.
const STABLE_AFTER: Duration = Duration::from_secs(10);

pub async fn run(options: Options) -> anyhow::Result<()> {
    let stop = tasks::termination()?;
    let declared = options.declared()?;
    // Read now only so that a wrong path fails at once.
    Credentials::read(&options, None)?;
    let mode = Mode::open(&options)?;
    let state = State::open(&options.state_dir()?)?;

    let (metrics, readiness, mut tasks) =
        (Metrics::default(), Readiness::waiting_for(session::TOPIC), Tasks::default());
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
    let agent = Agent {
        connected: metrics.gauge("agent_connected", "1 while the agent is a member and its packets get through."),
        services: Feed::new(resolver.clone(), balancer.clone()),
        standing: standing.subscribe(),
        peers: Default::default(),
        options,
        declared,
        state,
        host,
        packets,
        resolver,
        questions,
        readiness,
    };
    tasks.spawn("the connection", stay_connected(agent, join_counters(&metrics)));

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

fn join_counters(metrics: &Metrics) -> IntCounterVec {
    let joins = metrics.counters("agent_joins_total", "Attempts to join, by their result.", &["result"]);
    for result in ["Admitted", "Unreachable", "BadCredential", "NotAllowed", "UnknownNetwork", "LimitReached"] {
        joins.with_label_values(&[result]);
    }
    joins
}

fn join_result<T>(joined: &anyhow::Result<T>) -> String {
    match joined.as_ref().map_err(anyhow::Error::downcast_ref::<Refusal>) {
        Ok(_) => "Admitted".to_owned(),
        Err(Some(refusal)) => format!("{:?}", refusal.reason),
        Err(None) => "Unreachable".to_owned(),
    }
}

/// One path serves the first connection and every later one. Only a problem on this host ends it.
async fn stay_connected(mut agent: Agent, joins: IntCounterVec) -> anyhow::Result<()> {
    let (mut backoff, mut complaints) = (RECONNECT, Complaints::default());
    loop {
        for relay in agent.options.relay.clone() {
            let joined = dial::join(&relay, &agent.options, &agent.declared, &agent.state).await;
            joins.with_label_values(&[join_result(&joined)]).inc();
            let (problem, usable) = match joined {
                Ok(connection) => {
                    let started = Instant::now();
                    let problem = agent.attend(connection).await?;
                    let usable = !problem.is::<NoUdp>();
                    if usable && started.elapsed() >= STABLE_AFTER {
                        backoff.reset();
                        complaints.clear();
                    }
                    (problem.context(format!("lost relay {relay}")), usable)
                }
                Err(problem) => (problem.context(format!("cannot join through {relay}")), false),
            };
            if problem.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.reason.ends_membership()) {
                agent.drop_network().await;
            }
            let problem = format!("{problem:#}");
            complaints.raise(&problem);
            agent.readiness.wait(session::TOPIC, &problem);
            if usable {
                break;
            }
        }
        backoff.wait().await;
    }
}
