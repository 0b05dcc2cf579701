//! Decides which conntrack entries are stale. Unless it is deleted, a UDP flow stays with a dead backend as long as its
//! client keeps sending, and so does a TCP connection as long as its client retransmits the SYN.

use std::collections::HashSet;

use vpc_platform::linux::filter::conntrack::Flow;
use vpc_types::transport::Frontend;

use super::ruleset::{Delta, Ruleset};
use crate::Protocol;

/// The frontends that may have stale flows. They stay in the set until a cleanup has succeeded.
pub struct Suspects {
    pub protocol: Protocol,
    frontends: HashSet<Frontend>,
}

impl Suspects {
    pub fn of(protocol: Protocol) -> Self {
        Self { protocol, frontends: HashSet::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.frontends.is_empty()
    }

    pub fn add(&mut self, frontends: impl IntoIterator<Item = Frontend>) {
        self.frontends.extend(frontends.into_iter().filter(|frontend| frontend.protocol == self.protocol));
    }

    /// Adds the frontends that changed in `delta`, except existing ones that lost no endpoint.
    pub fn note(&mut self, delta: &Delta) {
        let suspect = delta.routes.iter().filter(|route| match (&route.old, &route.new) {
            (Some(old), Some(new)) => old.pool.serving().any(|was| !new.pool.serves(was)),
            _ => true,
        });
        self.add(suspect.map(|route| route.frontend));
    }

    pub fn is_stale(&self, flow: Flow, ruleset: &Ruleset) -> bool {
        let frontend = Frontend { protocol: self.protocol, ..Frontend::udp(flow.destination) };
        self.frontends.contains(&frontend)
            && match ruleset.route(&frontend) {
                Some(route) => !route.pool.serves(flow.backend),
                // A former frontend's address may now belong to a real host, so only translated flows are stale.
                None => flow.backend != flow.destination,
            }
    }
}
