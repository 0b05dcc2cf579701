//! Holds the other relays' discovery documents. It does no I/O.
//!
//! Routes and the merged document are computed from them on demand, so neither can be out of date.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use serde::Serialize;

use super::{
    document::{Document, Target},
    exclusions::Exclusions,
};

pub struct Fleet {
    peers: BTreeMap<String, Peer>,
    pub exclusions: Exclusions,
}

struct Peer {
    document: Document,
    answers: bool,
}

#[derive(Debug, PartialEq)]
pub enum Route {
    Local,
    /// Some peers serve the target, but none of them has an address.
    Nowhere,
    /// Any of these peers can take the request. The list is never empty.
    OneOf(Vec<String>),
}

#[derive(Debug, Default, Serialize)]
pub struct Merged {
    versions: Vec<MergedVersion>,
}

#[derive(Debug, Serialize)]
struct MergedVersion {
    version: String,
    /// Maps each network's name to the relays that serve it.
    networks: BTreeMap<String, BTreeSet<String>>,
}

impl Fleet {
    pub fn new(grace: Duration) -> Self {
        Self { peers: BTreeMap::new(), exclusions: Exclusions::new(grace) }
    }

    pub fn learn(&mut self, document: Document) {
        self.peers.insert(document.relay.clone(), Peer { document, answers: true });
    }

    /// Marks a peer as not answering. Its document is kept, because one failure does not prove that it is gone.
    pub fn mark_unresponsive(&mut self, name: &str) {
        self.peers.get_mut(name).into_iter().for_each(|peer| peer.answers = false);
    }

    pub fn forget(&mut self, name: &str) {
        self.peers.remove(name);
    }

    /// Returns the route for a target that this relay does not serve. Peers that answer are preferred.
    pub fn route(&self, target: &Target, has_address: impl Fn(&str) -> bool, now: Instant) -> Route {
        let serves = |peer: &&Peer| peer.document.uid_of(target).is_some_and(|uid| !self.exclusions.covers(uid, now));
        let mut peers: Vec<_> = self.peers.values().filter(serves).collect();
        if peers.is_empty() {
            return Route::Local;
        }
        peers.retain(|peer| has_address(&peer.document.relay));
        if peers.iter().any(|peer| peer.answers) {
            peers.retain(|peer| peer.answers);
        }
        let names: Vec<_> = peers.iter().map(|peer| peer.document.relay.clone()).collect();
        if names.is_empty() { Route::Nowhere } else { Route::OneOf(names) }
    }

    /// Merges all documents for the networks in `covered`. Our own version comes first, and a version with none of
    /// those networks is left out.
    pub fn merge(&self, own: &Document, covered: &BTreeSet<String>, now: Instant) -> Merged {
        let mut versions: Vec<MergedVersion> = Vec::new();
        for document in [own].into_iter().chain(self.peers.values().map(|peer| &peer.document)) {
            for listed in &document.versions {
                let at = versions.iter().position(|merged| merged.version == listed.version).unwrap_or_else(|| {
                    versions.push(MergedVersion { version: listed.version.clone(), networks: BTreeMap::new() });
                    versions.len() - 1
                });
                for name in covered {
                    if listed.networks.get(name).is_some_and(|uid| !self.exclusions.covers(uid, now)) {
                        versions[at].networks.entry(name.clone()).or_default().insert(document.relay.clone());
                    }
                }
            }
        }
        versions.retain(|merged| !merged.networks.is_empty());
        Merged { versions }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const GRACE: Duration = Duration::from_secs(300);

    fn serving_red(relay: &str, uid: &str) -> Document {
        Document::ours(relay, [("red".into(), uid.into()), ("blue".into(), "other".into())].into())
    }

    fn route(fleet: &Fleet, with_address: &str, now: Instant) -> Route {
        fleet.route(&Target::of("/v1/networks/red").unwrap(), |name| with_address.contains(name), now)
    }

    fn one_of(names: &[&str]) -> Route {
        Route::OneOf(names.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn a_failed_fetch_keeps_a_peer_as_the_last_choice_and_the_last_to_leave_takes_its_networks_along() {
        let (mut fleet, now) = (Fleet::new(GRACE), Instant::now());
        let merged = |fleet: &Fleet| json!(fleet.merge(&Document::ours("me", [].into()), &["red".into()].into(), now));
        ["a", "b"].into_iter().for_each(|name| fleet.learn(serving_red(name, "1")));
        assert_eq!(route(&fleet, "ab", now), one_of(&["a", "b"]));
        fleet.mark_unresponsive("a");
        assert_eq!(
            ["ab", "a", ""].map(|with| route(&fleet, with, now)),
            [one_of(&["b"]), one_of(&["a"]), Route::Nowhere]
        );
        assert_eq!(merged(&fleet), json!({"versions": [{"version": "v1", "networks": {"red": ["a", "b"]}}]}));
        ["a", "b"].into_iter().for_each(|name| fleet.forget(name));
        assert_eq!((route(&fleet, "ab", now), merged(&fleet)), (Route::Local, json!({"versions": []})));
    }

    #[test]
    fn an_exclusion_hides_a_deleted_network_but_not_its_successor_and_alters_no_document() {
        let (mut fleet, now) = (Fleet::new(GRACE), Instant::now());
        fleet.learn(serving_red("a", "old"));
        fleet.exclusions.add("old".into(), now);
        assert_eq!(route(&fleet, "ab", now), Route::Local);
        fleet.learn(serving_red("b", "new"));
        assert_eq!(route(&fleet, "ab", now), one_of(&["b"]));
        assert_eq!(route(&fleet, "ab", now + GRACE), one_of(&["a", "b"]));
    }
}
