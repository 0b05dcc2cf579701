//! Stands in for `linux` on macOS and Windows, with only what userspace mode needs.

pub mod interfaces;
pub mod socket_options;
pub mod socket_owner;
pub mod sockets;

use std::{io, net::UdpSocket};

use prometheus::core::Collector;
use smoltcp::wire::checksum;

pub use self::interfaces::follow_routes;
use super::packets::inputs::{self, Inputs};

/// Returns the collector of this process's CPU time, memory and open files, on a system that has one.
pub fn process_metrics() -> Option<Box<dyn Collector>> {
    None
}

pub fn fastest_inputs(socket: UdpSocket, _threads: usize, _offload: bool) -> io::Result<Vec<Box<dyn Inputs>>> {
    Ok(vec![inputs::portable(socket)?])
}

/// Adds `bytes` to an Internet checksum, and does not complement the result.
pub fn checksum(bytes: &[u8], sum: u64) -> u16 {
    let [a, b, c, d] = [0, 16, 32, 48].map(|shift| (sum >> shift) as u16);
    checksum::combine(&[checksum::data(bytes), a, b, c, d])
}
