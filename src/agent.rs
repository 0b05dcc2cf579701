//! `vpc-dataplane agent`: puts this host on one network.

mod dial;
mod dns;
mod host;
mod options;
mod overlap;
mod packets;
mod session;
mod state;

use std::time::{Duration, Instant};

pub use options::Options;

use self::{
    dial::Credentials,
    host::Host,
    session::{Agent, NoUdp},
    state::State,
};
use crate::{
    io::tun::Tun,
    process::{
        admin::{self, Readiness},
        logging::Complaints,
        metrics::Metrics,
        retry::Backoff,
        tasks::{self, Tasks, unless},
    },
    wire::{control::Refusal, datagram::MTU},
};

const RECONNECT: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
/// A connection that ends sooner than this counts as one more failure.
const STABLE_AFTER: Duration = Duration::from_secs(10);

pub async fn run(options: Options) -> anyhow::Result<()> {
    let stop = tasks::termination()?;
    let declared = options.declared()?;
    // Read now only so that a wrong path fails at once.
    Credentials::read(&options, None)?;
    let tun = Tun::open(MTU, !options.no_tun_offload)?;
    let state = State::open(&options.state_dir()?)?;

    let (metrics, readiness, mut tasks) =
        (Metrics::default(), Readiness::waiting_for(session::TOPIC), Tasks::default());
    admin::serve_both(&mut tasks, options.admin_addr, &readiness, &metrics)?;
    let (resolver, questions) = dns::Resolver::new(&metrics);
    let host = Host::new(tun.link.clone(), options.dns_addr, resolver.clone(), &mut tasks)?;
    let packets = packets::start(tun, state.key.clone(), !options.no_udp_offload, &metrics, &mut tasks)?;
    let connected = metrics.gauge("agent_connected", "1 while the agent is a member and its packets get through.");
    let peers = Default::default();
    let agent = Agent { options, declared, state, host, packets, resolver, questions, readiness, connected, peers };
    tasks.spawn("the connection", stay_connected(agent));
    unless(stop, tasks.failure()).await.map_or(Ok(()), Err)
}

/// One path serves the first connection and every later one. Only a problem on this host ends it.
async fn stay_connected(mut agent: Agent) -> anyhow::Result<()> {
    let (mut backoff, mut complaints) = (RECONNECT, Complaints::default());
    loop {
        // Always from the top of the list, so that members given the same list meet at the same relay.
        for relay in agent.options.relay.clone() {
            let (problem, usable) = match dial::join(&relay, &agent.options, &agent.declared, &agent.state).await {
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
