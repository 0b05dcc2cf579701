//! The limits on connections and flows, which hold for the stacks of all threads together.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::userspace::inbound_ports::InboundPorts;

/// Each direction has its own limits, so that members cannot use up what local programs need.
pub const MAX_CONNECTIONS: usize = 1024;
pub const MAX_FLOWS: usize = 2048;
/// smoltcp cannot grow a buffer, so this many connections get large ones and the rest get small ones.
const MAX_LARGE_BUFFERS: usize = 64;

/// Dropping a place frees it.
pub type Place = OwnedSemaphorePermit;

#[derive(Clone)]
pub struct Limit(Arc<Semaphore>);

#[derive(Clone)]
pub struct Places {
    pub inbound_connections: Limit,
    pub outbound_connections: Limit,
    pub inbound_flows: Limit,
    pub outbound_flows: Limit,
    pub large_buffers: Limit,
}

impl Limit {
    pub fn take(&self) -> Option<Place> {
        self.0.clone().try_acquire_owned().ok()
    }
}

impl Places {
    /// Returns room for this many of each, all with small buffers.
    pub fn few(count: usize) -> Self {
        let [inbound_connections, outbound_connections, inbound_flows, outbound_flows, large_buffers] =
            [count, count, count, count, 0].map(|count| Limit(Arc::new(Semaphore::new(count))));
        Self { inbound_connections, outbound_connections, inbound_flows, outbound_flows, large_buffers }
    }

    pub fn new(inbound_ports: &InboundPorts) -> Self {
        let limit = |count| Limit(Arc::new(Semaphore::new(count)));
        Self {
            inbound_connections: limit(inbound_ports.capacity(MAX_CONNECTIONS)),
            outbound_connections: limit(inbound_ports.capacity(MAX_CONNECTIONS)),
            inbound_flows: limit(inbound_ports.capacity(MAX_FLOWS)),
            outbound_flows: limit(MAX_FLOWS),
            large_buffers: limit(MAX_LARGE_BUFFERS),
        }
    }
}
