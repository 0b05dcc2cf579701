//! Remembers relays' past addresses across restarts, since any of them may lead to a relay again. It does no I/O.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use vpc_protocol::control::RelayInfo;
use vpc_types::names::HostPort;

/// Addresses are dialled 250 ms apart, so with this many the last dial starts before the first one times out.
const MAX_ADDRESSES: usize = 32;

/// The remembered addresses, with the most recently listed first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Learned {
    addresses: Vec<String>,
}

impl Learned {
    /// Adds the relays' addresses, and returns whether any is new. If there are too many to keep, each relay gets an
    /// equal share.
    pub fn add(&mut self, relays: &[RelayInfo]) -> bool {
        let lists: Vec<Vec<_>> =
            relays.iter().map(|relay| relay.shared_addresses.iter().chain(&relay.addresses).collect()).collect();
        let listed = (0..MAX_ADDRESSES).flat_map(|turn| lists.iter().filter_map(move |list| list.get(turn).copied()));
        let addresses: Vec<_> = usable(listed.chain(&self.addresses)).iter().map(HostPort::to_string).collect();
        let has_new = addresses.iter().any(|address| !self.addresses.contains(address));
        self.addresses = addresses;
        has_new
    }

    pub fn addresses(&self) -> Vec<HostPort> {
        usable(self.addresses.iter())
    }
}

fn usable<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<HostPort> {
    let mut seen = HashSet::new();
    let addresses = texts.filter_map(|text| text.parse::<HostPort>().ok());
    addresses.filter(|address| seen.insert(address.clone())).take(MAX_ADDRESSES).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_node(node: usize) -> RelayInfo {
        let addresses = vec![format!("pod-{node}:6081"), format!("node-{node}:30061")];
        RelayInfo { name: "r".into(), addresses, shared_addresses: vec![format!("node-{node}:30060")] }
    }

    fn texts(learned: &Learned) -> Vec<String> {
        learned.addresses().iter().map(HostPort::to_string).collect()
    }

    #[test]
    fn former_addresses_stay_behind_the_current_ones_until_there_are_too_many() {
        let mut learned = Learned::default();
        assert!(learned.add(&[on_node(1)]) && learned.add(&[on_node(2)]));
        assert!(!learned.add(&[]) && !learned.add(&[on_node(1)]), "nothing needs writing");
        let expected = ["node-1:30060", "pod-1:6081", "node-1:30061", "node-2:30060", "pod-2:6081", "node-2:30061"];
        assert_eq!(texts(&learned), expected);

        assert!(learned.add(&Vec::from_iter((3..27).map(on_node))));
        let kept = texts(&learned);
        assert_eq!(kept.len(), MAX_ADDRESSES);
        assert!((3..27).all(|node| kept.contains(&format!("node-{node}:30060"))), "{kept:?}");
    }

    #[test]
    fn what_is_no_address_in_a_stored_list_is_left_out() {
        let learned = serde_json::from_str(r#"{"addresses": ["", "a:1", "no port", "A:1"], "later": 1}"#).unwrap();
        assert_eq!(texts(&learned), ["a:1"]);
    }
}
