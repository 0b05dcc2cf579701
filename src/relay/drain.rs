//! Shutting down without being noticed.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{Shared, endpoints::Endpoints, mailbox::Topic};
use crate::cluster::objects::Readable;

/// Members move all the same if the API is down.
const ANNOUNCE_PATIENCE: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// First nobody new comes, and then those that are here go.
pub async fn run(shared: &Shared, draining: watch::Sender<bool>, endpoints: Arc<Endpoints>) {
    draining.send_replace(true);
    let own = || shared.registration.relays.get(&shared.options.name);
    let is_announced = || own().is_none_or(|relay| relay.readable().is_none_or(|relay| relay.spec.draining));
    if shared.registration.owns_name() {
        _ = tokio::join!(timeout(ANNOUNCE_PATIENCE, until(is_announced)), endpoints.leave());
    }
    shared.roster.lock().everyone().for_each(|member| member.mailbox.post(Topic::Drain));
    if timeout(shared.options.drain_timeout, until(|| !can_anybody_move(shared))).await.is_err() {
        tracing::warn!("--drain-timeout is over, with {} members still here", shared.roster.lock().len());
    }
}

/// There is no use in waiting for members whose network no other relay serves.
fn can_anybody_move(shared: &Shared) -> bool {
    let relays = shared.registration.relays.all();
    let others = relays.iter().filter_map(|relay| relay.readable());
    let others = others.filter(|relay| relay.metadata.name.as_ref() != Some(&shared.options.name));
    shared.roster.lock().occupied().any(|terms| others.clone().any(|relay| relay.offers_to_serve(&terms.labels)))
}

async fn until(holds: impl Fn() -> bool) {
    while !holds() {
        sleep(POLL_INTERVAL).await;
    }
}
