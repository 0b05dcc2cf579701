//! Accepts connections, and bounds those that have not yet shown a credential.

use std::{net::IpAddr, sync::Arc, time::Duration};

use tokio::{
    net::TcpListener,
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
};

use super::{
    Shared, connection,
    tally::{Tally, Ticket},
};
use crate::process::logging::Complaints;

pub const MAX_CONNECTIONS: usize = 50_000;
/// Further connections wait in the kernel's backlog.
const MAX_PENDING: usize = 1024;
/// Further connections from that address, or IPv6 /64, are closed, so that one host cannot take every place.
const MAX_PENDING_PER_SOURCE: usize = 128;

/// A place among the pending handshakes.
pub struct Pending {
    _place: OwnedSemaphorePermit,
    _ticket: Ticket<IpAddr>,
}

pub async fn serve(listener: TcpListener, shared: Arc<Shared>) -> anyhow::Result<()> {
    shared.feed.identity.clone().wait_for(Option::is_some).await?;
    let (places, sources) = (Arc::new(Semaphore::new(MAX_PENDING)), Tally::default());
    let mut connections = JoinSet::new();
    let mut complaints = Complaints::default();
    loop {
        let place = places.clone().acquire_owned().await?;
        let (stream, remote) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                complaints.raise(&format!("cannot accept a connection: {error}"));
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        while connections.try_join_next().is_some() {}
        match sources
            .take(source_of(remote.ip()), MAX_PENDING_PER_SOURCE)
            .filter(|_| connections.len() < MAX_CONNECTIONS)
        {
            Some(ticket) => {
                connections.spawn(connection::serve(
                    shared.clone(),
                    stream,
                    remote,
                    Pending { _place: place, _ticket: ticket },
                ));
            }
            None => shared.joins.with_label_values(&["Overloaded"]).inc(),
        }
    }
}

fn source_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
        address => address,
    }
}
