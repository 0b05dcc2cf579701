//! Accepts connections, and bounds those that have not yet shown a credential.

use std::{net::IpAddr, sync::Arc, time::Duration};

use tokio::{
    net::TcpListener,
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
};

use super::{
    Shared, front,
    peering::Peering,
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
    sources: Arc<Tally<IpAddr>>,
    ticket: Option<Ticket<IpAddr>>,
}

impl Pending {
    /// For another relay, whose connections are those of many callers.
    pub fn excuse_source(&mut self) {
        self.ticket = None;
    }

    /// Counts it against `caller`. Returns whether that is within its limit.
    pub fn charge_to(&mut self, caller: IpAddr) -> bool {
        self.ticket = self.sources.take(source_of(caller), MAX_PENDING_PER_SOURCE);
        self.ticket.is_some()
    }
}

pub async fn serve(listener: TcpListener, shared: Arc<Shared>, peering: Arc<Peering>) -> anyhow::Result<()> {
    shared.feed.identity.clone().wait_for(Option::is_some).await?;
    let (places, sources) = (Arc::new(Semaphore::new(MAX_PENDING)), Arc::new(Tally::default()));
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
        let mut pending = Pending { _place: place, sources: sources.clone(), ticket: None };
        if connections.len() < MAX_CONNECTIONS && pending.charge_to(remote.ip()) {
            connections.spawn(front::serve(shared.clone(), peering.clone(), stream, remote, pending));
        } else {
            shared.joins.with_label_values(&["Overloaded"]).inc();
        }
    }
}

fn source_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
        address => address,
    }
}
