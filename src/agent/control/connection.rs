//! The state of one joined connection to a relay.

use std::{net::SocketAddr, time::Instant};

use vpc_types::address::{Index, Ranges};

use super::Answer;
use super::events::Joined;
use crate::packets::{LinkId, Udp};

pub struct Connection {
    pub id: LinkId,
    pub joined: Joined,
    pub udp: Udp,
    pub is_draining: bool,
    pub(super) opened: Instant,
    /// The source address of our UDP packets, as the relay sees it.
    pub(super) observed: Option<SocketAddr>,
    /// The relays that this one has no way to.
    pub(super) unreachable: Vec<String>,
    /// Whether the relay has been told that our packets get through.
    pub(super) is_up: bool,
    /// How late the relay's answer on its WebSocket is.
    pub(super) answer: Answer,
    /// When our address last changed, or the host last woke from sleep. Either can cut a connection without a sign.
    pub(super) disturbed: Option<Instant>,
    pub(super) uses_websocket: bool,
    /// Whether the relay leads to members whom the relay in use cannot reach, and sends us updates for that reason.
    pub(super) is_detour: bool,
    /// Whether the WebSocket is checked continuously, because we depend on it for data.
    pub(super) is_carrier: bool,
    /// When the connection became both unused and due to be closed.
    pub(super) spare_since: Option<Instant>,
}

impl Connection {
    pub(super) fn new(id: LinkId, joined: Joined, now: Instant) -> Self {
        Self {
            id,
            joined,
            udp: Udp::default(),
            is_draining: false,
            opened: now,
            observed: None,
            unreachable: Vec::new(),
            is_up: false,
            answer: Answer::Timely,
            disturbed: None,
            uses_websocket: false,
            is_detour: false,
            is_carrier: false,
            spare_since: None,
        }
    }

    pub fn relay(&self) -> &str {
        &self.joined.admitted.relay
    }

    pub fn address(&self) -> (Ranges, Index) {
        (self.joined.admitted.welcome.ranges, self.joined.admitted.welcome.index)
    }

    /// Returns whether this connection leads to the members of `relay`.
    pub(super) fn covers(&self, relay: &str) -> bool {
        !self.unreachable.iter().any(|name| name == relay)
    }

    /// Returns whether no chain of links joins the two relays, so that each has members that the other cannot reach.
    pub(super) fn is_apart_from(&self, other: &Self) -> bool {
        !self.covers(other.relay()) || !other.covers(self.relay())
    }
}
