//! Stores the objects of a watch cache, with the secondary index that kube-runtime's store lacks. It does no I/O.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use kube::Resource;
use vpc_api::claim::Holder;

use super::{
    entry::Entry,
    objects::{Kind, Stored},
};

/// A secondary index key for looking up objects.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Network(String),
    NetworkId(u32),
    Hostname {
        network: String,
        hostname: String,
    },
    Relay(String),
    Service(String),
    Holder(Holder),
    Credential(String),
    TunnelNode(String),
    /// Finds the VPCDevices whose spec has this public key.
    PublicKey(String),
    /// Finds the VPCSessions of the user whose VPCUser has this name.
    User(String),
    /// A pod, written as `namespace/name`.
    Pod(String),
    /// A Kubernetes Service, written as `namespace/name`.
    KubeService(String),
    Namespace(String),
    /// Finds this network's services that have a `serviceRef`.
    Bridged(String),
    /// Finds this network's services that have no IPv4 address yet.
    AwaitsIpv4(String),
    /// Finds the services that set `spec.publish`.
    Publishing,
    /// Finds the pods that wait for our readiness gate.
    Gated,
    /// Finds the gateways' Tunnels in this network.
    Gateways(String),
    /// Finds the Tunnels in this network that advertise a route.
    Routers(String),
    /// Finds the Tunnels in this network that have this label.
    Label {
        network: String,
        key: String,
        value: String,
    },
    /// Finds the AddressClaims of the entries in one object's status, such as a Proxy's replicas.
    Entries {
        kind: String,
        owner: String,
    },
}

pub type KeysOf<K> = fn(&Stored<K>) -> Vec<Key>;

pub struct Change<K> {
    pub old: Option<Arc<Stored<K>>>,
    pub new: Option<Arc<Stored<K>>>,
}

impl<K: Kind> Change<K> {
    /// Returns the old and the new object, skipping one that does not exist.
    pub fn sides(&self) -> impl Iterator<Item = &Stored<K>> {
        self.old.iter().chain(&self.new).map(Arc::as_ref)
    }

    pub fn name(&self) -> &str {
        self.sides().next().and_then(|object| object.meta().name.as_deref()).unwrap_or_default()
    }

    /// Returns whether the change alters `aspect`, which counts as `None` for a missing or unreadable object.
    pub fn alters<T: PartialEq>(&self, aspect: impl Fn(&K) -> Option<T>) -> bool {
        let [old, new] = [&self.old, &self.new].map(|side| aspect(side.as_ref()?.0.as_ref().ok()?));
        old != new
    }

    pub fn adds_or_removes(&self) -> bool {
        self.old.is_none() || self.new.is_none()
    }
}

/// A `Change` whose objects have not been read yet. A whole list's worth of read objects would undo the packing.
pub(super) struct Replacement<K> {
    pub old: Option<Entry<K>>,
    pub new: Option<Entry<K>>,
}

impl<K: Kind> Replacement<K> {
    pub fn read(&self) -> Change<K> {
        Change { old: self.old.as_ref().map(Entry::read), new: self.new.as_ref().map(Entry::read) }
    }
}

/// Stands for a `Key`, in a tenth of its memory. Its 128 bits come from a secret seed, so a collision is negligibly likely.
type Fingerprint = [u64; 2];

pub(super) struct Indexed<K> {
    objects: HashMap<Arc<str>, Entry<K>>,
    /// Each list is sorted. Most keys have one name, for which a set would take ten times the memory.
    names_by_key: HashMap<Fingerprint, Vec<Arc<str>>>,
    seed: RandomState,
    keys_of: KeysOf<K>,
}

impl<K: Kind> Indexed<K> {
    pub fn new(keys_of: KeysOf<K>) -> Self {
        Self { objects: HashMap::new(), names_by_key: HashMap::new(), seed: RandomState::new(), keys_of }
    }

    pub fn get(&self, name: &str) -> Option<&Entry<K>> {
        self.objects.get(name)
    }

    pub fn all(&self) -> impl Iterator<Item = &Entry<K>> {
        self.objects.values()
    }

    /// Returns the objects that have this key, sorted by name.
    pub fn by(&self, key: &Key) -> impl Iterator<Item = &Entry<K>> {
        self.names_by(key).iter().map(|name| &self.objects[name])
    }

    pub fn names_by(&self, key: &Key) -> &[Arc<str>] {
        self.names_by_key.get(&self.fingerprint(key)).map_or(&[], Vec::as_slice)
    }

    pub fn set(&mut self, name: &str, new: Option<Entry<K>>) -> Option<Replacement<K>> {
        match (self.objects.get(name), &new) {
            (Some(known), Some(new)) if known.is_same(new) => return None,
            (None, None) => return None,
            _ => {}
        }
        let (name, old) =
            self.objects.remove_entry(name).map_or_else(|| (name.into(), None), |(name, old)| (name, Some(old)));
        // A key that stays is left alone, since its list may hold every name.
        let [old_keys, new_keys] = [&old, &new].map(|entry| self.fingerprints_of(entry.as_ref()));
        for key in old_keys.difference(&new_keys) {
            let Some(names) = self.names_by_key.get_mut(key) else { continue };
            names.binary_search(&name).map(|place| names.remove(place)).ok();
            if names.is_empty() {
                self.names_by_key.remove(key);
            }
        }
        for key in new_keys.difference(&old_keys) {
            let names = self.names_by_key.entry(*key).or_insert_with(|| Vec::with_capacity(1));
            names.binary_search(&name).map_err(|place| names.insert(place, name.clone())).ok();
        }
        self.objects.extend(new.clone().map(|new| (name, new)));
        Some(Replacement { old, new })
    }

    /// Replaces the contents with a full list and returns the changes. An object that the list lacks counts as deleted.
    pub fn replace(&mut self, mut listed: HashMap<String, Entry<K>>) -> Vec<Replacement<K>> {
        let names: BTreeSet<String> =
            self.objects.keys().map(|name| name.to_string()).chain(listed.keys().cloned()).collect();
        names.iter().filter_map(|name| self.set(name, listed.remove(name))).collect()
    }

    /// Returns the entry that is stored already if it is the same, so that a relist needs no second copy of everything.
    pub fn share(&self, name: &str, entry: Entry<K>) -> Entry<K> {
        self.objects.get(name).filter(|known| known.is_same(&entry)).cloned().unwrap_or(entry)
    }

    fn fingerprints_of(&self, entry: Option<&Entry<K>>) -> BTreeSet<Fingerprint> {
        entry.into_iter().flat_map(|entry| (self.keys_of)(&entry.read())).map(|key| self.fingerprint(&key)).collect()
    }

    fn fingerprint(&self, key: &Key) -> Fingerprint {
        [false, true].map(|half| self.seed.hash_one((half, key)))
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;
    use vpc_api::tunnel::Tunnel;

    use super::*;
    use crate::objects::Readable;

    pub fn stored<K: Kind>(object: serde_json::Value) -> Arc<Stored<K>> {
        Arc::new(serde_json::from_value(object).unwrap())
    }

    fn tunnel(name: &str, version: &str, network: &str) -> Entry<Tunnel> {
        Entry::packed(&stored(
            json!({"metadata": {"name": name, "resourceVersion": version}, "spec": {"networkRef": {"name": network}}}),
        ))
    }

    fn by_network() -> Indexed<Tunnel> {
        Indexed::new(|tunnel| tunnel.readable().iter().map(|t| Key::Network(t.spec.network_ref.name.clone())).collect())
    }

    #[test]
    fn an_object_is_found_only_under_its_current_keys() {
        let mut index = by_network();
        index.set("a", Some(tunnel("a", "1", "red")));
        index.set("a", Some(tunnel("a", "2", "blue")));
        assert_eq!(index.names_by(&Key::Network("red".into())).len(), 0);
        assert_eq!(index.by(&Key::Network("blue".into())).count(), 1);
        index.set("a", None);
        assert!(index.names_by_key.is_empty());
    }

    #[test]
    fn a_relist_reports_what_was_missed_and_nothing_else() {
        let list =
            |tunnels: [(&str, &str); 3]| tunnels.map(|(name, v)| (name.to_owned(), tunnel(name, v, "red"))).into();
        let mut index = by_network();
        index.replace(list([("same", "1"), ("changed", "2"), ("deleted", "3")]));
        let changes = index.replace(list([("same", "1"), ("changed", "4"), ("added", "5")]));
        let changes = Vec::from_iter(changes.iter().map(Replacement::read));
        let seen: Vec<_> = changes.iter().map(|c| (c.name(), c.old.is_some(), c.new.is_some())).collect();
        assert_eq!(seen, [("added", false, true), ("changed", true, true), ("deleted", true, false)]);
    }

    #[test]
    fn a_version_that_is_given_out_again_with_other_content_is_a_change() {
        let mut index = by_network();
        index.set("a", Some(tunnel("a", "7", "red")));
        assert_eq!(index.replace([("a".to_owned(), tunnel("a", "7", "blue"))].into()).len(), 1);
        assert_eq!(index.names_by(&Key::Network("blue".into())).len(), 1);
    }
}
