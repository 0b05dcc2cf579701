//! Moves members to other relays without interrupting them, at shutdown or when another relay takes this one's name.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use vpc_k8s::objects::Readable;
use vpc_protocol::control::{Reason, Refusal};

use super::{Shared, members::mailbox::Topic, objects::endpoints::Endpoints};

/// The drain waits this long for a Relay object's change to spread, so that members still move if the API is down.
const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Drains the relay. It first withdraws from discovery so that no new members come, and then asks its members to move.
pub async fn run(shared: &Shared, draining: watch::Sender<bool>, endpoints: Arc<Endpoints>) {
    draining.send_replace(true);
    let own = || shared.registration.relays.get(&shared.options.name);
    let is_announced = || own().is_none_or(|relay| relay.readable().is_none_or(|relay| relay.spec.draining));
    if shared.registration.owns_name() {
        _ = tokio::join!(timeout(ANNOUNCE_TIMEOUT, until(is_announced)), endpoints.leave());
    }
    ask_members_to_move(shared).await;
}

/// Removes all members whenever a newer process takes this relay's name. The other relays link to that process, so
/// members that stayed here would be cut off and have no Tunnel.
pub async fn follow_displacement(shared: Arc<Shared>) -> anyhow::Result<()> {
    let mut owns_name = shared.registration.follow_name();
    loop {
        owns_name.wait_for(|owns| !owns).await?;
        // The wait lets members learn the newer relay's addresses. An agent dials those only after it has left here.
        tokio::join!(ask_members_to_move(&shared), sleep(ANNOUNCE_TIMEOUT));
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

async fn ask_members_to_move(shared: &Shared) {
    shared.roster.lock().everyone().for_each(|member| member.mailbox.post(Topic::Drain));
    if timeout(shared.options.drain_timeout, until(|| !can_anybody_move(shared))).await.is_err() {
        tracing::warn!("--drain-timeout is over, with {} members still here", shared.roster.lock().len());
    }
}

/// Returns whether another relay serves the network of any member here. If none does, waiting is pointless.
fn can_anybody_move(shared: &Shared) -> bool {
    let relays = shared.registration.relays.all();
    let others = relays.iter().filter_map(|relay| relay.readable());
    let others = others.filter(|relay| relay.metadata.name.as_ref() != Some(&shared.options.name));
    shared.roster.lock().occupied().any(|config| others.clone().any(|relay| relay.offers_to_serve(&config.labels)))
}

async fn until(holds: impl Fn() -> bool) {
    while !holds() {
        sleep(POLL_INTERVAL).await;
    }
}
