//! Divides the connections among the packet threads, each of which has a stack of its own.
//!
//! A member's connections are in the stack of the thread that owns that member, so its data stays on one thread. A
//! routed address is assigned by its last byte instead, since its router may change.

use std::{net::IpAddr, sync::Arc};

use vpc_platform::ports::Unfinished;

use super::{
    inbound_ports::InboundPorts,
    metrics::ConnectionMetrics,
    own_addresses::OwnAddresses,
    stack::{Arrivals, Places, Stack},
};
use crate::packets::owner_of;

#[derive(Clone)]
pub struct Stacks(Arc<[Stack]>);

impl Stacks {
    pub fn new(threads: usize, inbound_ports: &InboundPorts, metrics: &ConnectionMetrics) -> (Self, Vec<Arrivals>) {
        let places = Places::new(inbound_ports);
        let stacks = (0..threads).map(|_| Stack::new(inbound_ports.clone(), places.clone(), metrics.clone()));
        let (stacks, arrivals): (Vec<_>, _) = stacks.unzip();
        (Self(stacks.into()), arrivals)
    }

    pub fn of_thread(&self, thread: usize) -> &Stack {
        &self.0[thread]
    }

    /// Returns the stack that has the connections with `remote`.
    pub fn with(&self, remote: IpAddr, own_addresses: Option<OwnAddresses>) -> &Stack {
        let thread = match (own_addresses.and_then(|own| own.ranges.owner_of(remote)), remote) {
            (Some(member), _) => owner_of(member, self.0.len()),
            (None, IpAddr::V4(routed)) => usize::from(routed.octets()[3]) % self.0.len(),
            (None, IpAddr::V6(routed)) => usize::from(routed.octets()[15]) % self.0.len(),
        };
        &self.0[thread]
    }

    pub fn own_addresses(&self) -> Option<OwnAddresses> {
        self.0[0].own_addresses()
    }

    /// The first stack is set last, so whoever sees the addresses there can use any stack.
    pub fn set_addresses(&self, own_addresses: OwnAddresses) {
        self.0.iter().rev().for_each(|stack| stack.set_addresses(own_addresses));
    }

    pub fn unfinished(&self) -> Unfinished {
        let add = |sum: Unfinished, more: Unfinished| Unfinished {
            open: sum.open + more.open,
            closing: sum.closing + more.closing,
        };
        self.0.iter().map(Stack::unfinished).fold(Unfinished { open: 0, closing: 0 }, add)
    }
}
