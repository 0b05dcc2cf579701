//! Which UDP flows must go. A flow has no end of its own: while its client sends, it stays with a dead backend.

use std::collections::HashSet;

use super::{
    Protocol,
    ruleset::{Delta, Ruleset},
};
use crate::io::{conntrack::Flow, transport::Frontend};

/// The frontends that may have stale flows. They stay here until a clean-up has succeeded.
#[derive(Default)]
pub struct Suspects(HashSet<Frontend>);

impl Suspects {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, frontends: impl IntoIterator<Item = Frontend>) {
        self.0.extend(frontends.into_iter().filter(|frontend| frontend.protocol == Protocol::Udp));
    }

    /// A frontend that only gains endpoints has nothing to clean up.
    pub fn note(&mut self, delta: &Delta) {
        let suspect = delta.routes.iter().filter(|route| match (&route.old, &route.new) {
            (Some(old), Some(new)) => old.pool.serving.iter().any(|was| new.pool.serving.binary_search(was).is_err()),
            _ => true,
        });
        self.add(suspect.map(|route| route.frontend));
    }

    pub fn is_stale(&self, flow: Flow, ruleset: &Ruleset) -> bool {
        let frontend = Frontend::udp(flow.destination);
        self.0.contains(&frontend)
            && match ruleset.route(&frontend) {
                Some(route) => route.pool.serving.binary_search(&flow.backend).is_err(),
                // What is no longer a frontend may be a real host's address.
                None => flow.backend != flow.destination,
            }
    }
}
