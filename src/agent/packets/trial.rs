//! Tests whether a direct path that answers loops through our own tunnel. It does no I/O.
//!
//! The routing table cannot show that, since the address may be on a VXLAN, a WireGuard link or a program's tunnel that
//! runs over our device. But any such tunnel makes a datagram slightly larger and hands it back to us. So one probe of
//! a known size is sent, and packets from the host that could be that probe are held back. An answer then proves that
//! the probe took a path outside our tunnel.

use std::{
    net::SocketAddr,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use vpc_protocol::peers::SIZES;

/// The probe has this size, because it fits every path and few packets are near it.
pub const PROBE_BYTES: usize = SIZES[2];
/// A wrapped probe gains anything from the smallest IP and UDP headers to several layers of encapsulation.
const WRAPPED_PROBE: RangeInclusive<usize> = PROBE_BYTES + 28..=PROBE_BYTES + 320;
/// A packet may be held for twice the path's round-trip time plus this.
const SLACK: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_secs(2);
const MAX_HELD: usize = 256;

pub struct Trial {
    pub address: SocketAddr,
    pub round: u8,
    pub round_trip: Duration,
    pub held: Vec<Vec<u8>>,
    deadline: Instant,
}

impl Trial {
    pub fn new(address: SocketAddr, round: u8, round_trip: Duration, now: Instant) -> Self {
        let deadline = now + (4 * (round_trip + SLACK)).min(LONGEST);
        Self { address, round, round_trip, held: Vec::new(), deadline }
    }

    /// Returns whether the packet might be the probe and must not be sent. Beyond `MAX_HELD`, such a packet is dropped.
    pub fn hold(&mut self, packet: &[u8], now: Instant) -> bool {
        let may_be_probe = WRAPPED_PROBE.contains(&packet.len());
        if may_be_probe && self.held.len() < MAX_HELD {
            self.deadline = self.deadline.min(now + 2 * self.round_trip + SLACK);
            self.held.push(packet.to_vec());
        }
        may_be_probe
    }

    pub fn has_failed(&self, now: Instant) -> bool {
        now >= self.deadline || self.held.len() == MAX_HELD
    }
}
