//! Shows the firewall's flows to the flow log.

use std::time::Instant;

use vpc_types::address::Index;

use super::{Firewall, PeerState};
use crate::packets::{
    flow_log::OtherEnd,
    flows::Direction,
    inner::{Inner, Tuple},
};

/// The last packet that was let in. The later parts of a superpacket join it without a check, and are counted here.
pub struct Continued {
    peer: Index,
    tuple: Tuple,
    headers: usize,
    payload: usize,
}

impl Continued {
    pub fn new(peer: Index, Inner { tuple, bytes, payload, .. }: Inner) -> Self {
        Self { peer, tuple, headers: bytes - payload, payload: 0 }
    }
}

impl Firewall {
    #[inline]
    pub fn count_continuation(&mut self, length: usize) {
        if let Some(continued) = &mut self.continued {
            continued.payload += length.saturating_sub(continued.headers);
        }
    }

    #[inline]
    pub(super) fn settle_continuation(&mut self) {
        if let Some(Continued { peer, tuple, payload: payload @ 1.., .. }) = &mut self.continued
            && let Some(peer_state) = self.peer_states.get_mut(peer)
        {
            peer_state.flows.count(Direction::In, *tuple, std::mem::take(payload));
        }
    }

    /// Reports the flows that are due, or ends the record of each if the agent is leaving.
    pub fn report_flows(&mut self, is_leaving: bool, now: Instant) {
        let is_logged = self.flow_log.reports.is_enabled();
        if !std::mem::replace(&mut self.has_logged, is_logged) && !is_logged {
            return;
        }
        self.settle_continuation();
        self.flow_log.begin_sweep(now);
        for (&index, PeerState { key, flows, .. }) in &mut self.peer_states {
            let peer = OtherEnd { index, key: Some(*key) };
            match is_logged {
                true => flows.sight_all(is_leaving, now, |flow| self.flow_log.review(peer, flow, now)),
                false => flows.stop_logging(),
            }
        }
        self.continued.take_if(|_| !is_logged);
    }

    /// Ends the records of a peer whose address has passed to another key.
    pub(super) fn end_flows_of(&mut self, index: Index) {
        self.settle_continuation();
        if let Some(PeerState { key, flows, .. }) = self.peer_states.get_mut(&index) {
            let peer = OtherEnd { index, key: Some(*key) };
            flows.remove_all();
            flows.sight_removed(|flow| {
                let last_seen = flow.last_seen;
                self.flow_log.review(peer, flow, last_seen);
            });
        }
    }
}
