//! Moves members to other relays without interrupting them, at shutdown or when another relay takes this one's name.

mod plan;

use std::{sync::Arc, time::Instant};

use tokio::{
    sync::watch,
    time::{sleep, sleep_until},
};
use vpc_k8s::objects::Readable;
use vpc_protocol::control::{Reason, Refusal};

use self::plan::{ANNOUNCE_TIMEOUT, Drain, Step};
use super::{Shared, members::mailbox::Topic, objects::endpoints::Endpoints};

/// Drains the relay. It first withdraws from discovery so that no new members come, and then asks its members to move.
pub async fn run(shared: &Shared, draining: &watch::Sender<bool>, endpoints: Arc<Endpoints>) {
    draining.send_replace(true);
    let own = || shared.registration.relays.get(&shared.options.name);
    let is_announced = || own().is_none_or(|relay| relay.readable().is_none_or(|relay| relay.spec.draining));
    let (drain, owns_name) =
        (Drain::new(shared.options.drain_timeout, Instant::now()), shared.registration.owns_name());
    if owns_name {
        endpoints.leave().await;
    }
    move_members(shared, drain, || !owns_name || is_announced()).await;
}

/// Removes all members whenever a newer process takes this relay's name. The other relays link to that process, so
/// members that stayed here would be cut off and have no Tunnel.
pub async fn follow_displacement(shared: Arc<Shared>) -> anyhow::Result<()> {
    let mut owns_name = shared.registration.follow_name();
    loop {
        owns_name.wait_for(|owns| !owns).await?;
        // The wait lets members learn the newer relay's addresses. An agent dials those only after it has left here.
        let drain = Drain::new(shared.options.drain_timeout, Instant::now());
        tokio::join!(move_members(&shared, drain, || true), sleep(ANNOUNCE_TIMEOUT));
        let left: Vec<_> = shared.roster.lock().everyone().cloned().collect();
        left.iter().for_each(|member| shared.roster.lock().expel(member, displaced()));
        owns_name.wait_for(|owns| *owns).await?;
    }
}

pub fn check_name(shared: &Shared) -> Result<(), Refusal> {
    shared.registration.owns_name().then_some(()).ok_or_else(displaced)
}

fn displaced() -> Refusal {
    Reason::Unavailable.because("another relay has taken this one's name: see its log")
}

async fn move_members(shared: &Shared, mut drain: Drain, is_announced: impl Fn() -> bool) {
    loop {
        match drain.step(is_announced(), can_anybody_move(shared), Instant::now()) {
            Step::WaitUntil(due) => sleep_until(due.into()).await,
            Step::AskMembersToMove => {
                shared.roster.lock().everyone().for_each(|member| member.mailbox.post(Topic::Drain))
            }
            Step::End { has_timed_out: false } => return,
            Step::End { has_timed_out: true } => {
                return tracing::warn!(
                    "--drain-timeout is over, with {} members still here",
                    shared.roster.lock().len()
                );
            }
        }
    }
}

/// Returns whether another relay serves the network of any member here. If none does, waiting is pointless.
fn can_anybody_move(shared: &Shared) -> bool {
    let relays = shared.registration.relays.all();
    let others = relays.iter().filter_map(|relay| relay.readable());
    let others = others.filter(|relay| relay.metadata.name.as_ref() != Some(&shared.options.name));
    shared.roster.lock().occupied().any(|config| others.clone().any(|relay| relay.offers_to_serve(&config.labels)))
}
