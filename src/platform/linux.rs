//! Linux's packet I/O, routing, packet filter and socket tables.

pub mod filter;
pub mod inputs;
pub mod interfaces;
pub mod network;
mod poll;
pub mod program;
pub mod resolv_conf_owner;
pub mod resolved;
pub mod socket_options;
pub(crate) mod socket_owner;
pub mod sockets;
pub mod tun;
pub mod udp;

use prometheus::{core::Collector, process_collector::ProcessCollector};
pub(crate) use tun_rs::checksum;

pub(crate) use self::{inputs::fastest_inputs, network::topology::follow_routes};

/// Returns the collector of this process's CPU time, memory and open files, on a system that has one.
pub fn process_metrics() -> Option<Box<dyn Collector>> {
    Some(Box::new(ProcessCollector::for_self()))
}
