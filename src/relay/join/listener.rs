//! Accepts the relay's TCP connections.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{net::TcpListener, task::JoinSet, time::timeout};
use vpc_platform::process;
use vpc_runtime::logging::LogOnce;
use vpc_transport::pending::Handshakes;

use super::handshake;
use crate::{Shared, peer_proxy::Peering};

/// The limit on established connections. Pending handshakes do not count, so that strangers cannot exhaust it.
pub const MAX_CONNECTIONS: usize = 50_000;
const ACCEPTS_PER_TURN: usize = 4;
const HANDSHAKES_IN_RUSH: usize = 512;
const RECHECK_IN_RUSH: Duration = Duration::from_millis(5);
const AFTER_FAILURE: Duration = Duration::from_millis(100);

pub async fn serve(listener: TcpListener, shared: Arc<Shared>, peering: Arc<Peering>) -> anyhow::Result<()> {
    shared.feed.identity.clone().wait_for(Option::is_some).await?;
    let (handshakes, mut connections, mut log_once) = (Handshakes::default(), JoinSet::new(), LogOnce::default());
    let mut turns = (0..ACCEPTS_PER_TURN).cycle();
    loop {
        // When all members return at once, they wait in the kernel's backlog. Accepted faster than they are served, their
        // handshakes would evict each other after the costly part.
        while handshakes.count() >= HANDSHAKES_IN_RUSH && shared.rush.is_on(Instant::now()) {
            tokio::time::sleep(RECHECK_IN_RUSH).await;
        }
        // Until the first of them are admitted, yielding has to keep the pace.
        if turns.next() == Some(0) {
            tokio::task::yield_now().await;
        }
        let accepted = listener.accept().await;
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((stream, remote)) if connections.len() < MAX_CONNECTIONS + handshakes.count() => {
                let pending = Arc::new(handshakes.begin(remote.ip()));
                connections.spawn(handshake::serve(shared.clone(), peering.clone(), stream, remote, pending));
            }
            Ok(_) => shared.joins.with_label_values(&["Overloaded"]).inc(),
            Err(error) => {
                log_once.raise(&format!("cannot accept a connection: {error}"));
                if process::is_out_of_files(&error) && handshakes.make_room() {
                    timeout(AFTER_FAILURE, connections.join_next()).await.ok();
                } else {
                    tokio::time::sleep(AFTER_FAILURE).await;
                }
            }
        }
    }
}
