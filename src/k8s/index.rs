//! Stores the objects of a watch cache, with the secondary index that kube-runtime's store lacks. It does no I/O.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use kube::{Resource, ResourceExt};
use vpc_api::claim::Holder;

use super::objects::{Kind, Stored};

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

pub struct Indexed<K> {
    objects: HashMap<Arc<str>, Arc<Stored<K>>>,
    /// Each list is sorted. Most keys have one name, for which a set would take ten times the memory.
    names_by_key: HashMap<Key, Vec<Arc<str>>>,
    keys_of: KeysOf<K>,
}

impl<K: Kind> Indexed<K> {
    pub fn new(keys_of: KeysOf<K>) -> Self {
        Self { objects: HashMap::new(), names_by_key: HashMap::new(), keys_of }
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Stored<K>>> {
        self.objects.get(name)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Stored<K>>> {
        self.objects.values()
    }

    /// Returns the objects that have this key, sorted by name.
    pub fn by(&self, key: &Key) -> impl Iterator<Item = &Arc<Stored<K>>> {
        self.names_by_key.get(key).into_iter().flatten().map(|name| &self.objects[name])
    }

    pub fn count(&self, key: &Key) -> usize {
        self.names_by_key.get(key).map_or(0, Vec::len)
    }

    pub fn set(&mut self, name: &str, new: Option<Arc<Stored<K>>>) -> Option<Change<K>> {
        // The content is compared too, because a restored etcd reuses resource versions.
        let version = |object: &Arc<Stored<K>>| (object.uid(), object.resource_version());
        let content = |object: &Arc<Stored<K>>| object.0.as_ref().ok().and_then(|it| serde_json::to_value(it).ok());
        let known = self.objects.get(name);
        if known.map(version) == new.as_ref().map(version) && known.map(content) == new.as_ref().map(content) {
            return None;
        }
        let old = self.objects.remove(name);
        let place = |names: &[Arc<str>]| names.binary_search_by(|listed| (**listed).cmp(name));
        for key in old.iter().flat_map(|old| (self.keys_of)(old)) {
            let Some(names) = self.names_by_key.get_mut(&key) else { continue };
            place(names).map(|place| names.remove(place)).ok();
            if names.is_empty() {
                self.names_by_key.remove(&key);
            }
        }
        if let Some(new) = &new {
            let name = Arc::<str>::from(name);
            for key in (self.keys_of)(new) {
                let names = self.names_by_key.entry(key).or_insert_with(|| Vec::with_capacity(1));
                place(names).map_err(|place| names.insert(place, name.clone())).ok();
            }
            self.objects.insert(name, new.clone());
        }
        Some(Change { old, new })
    }

    /// Replaces the contents with a full list and returns the changes. An object that the list lacks counts as deleted.
    pub fn replace(&mut self, mut listed: HashMap<String, Arc<Stored<K>>>) -> Vec<Change<K>> {
        let names: BTreeSet<String> =
            self.objects.keys().map(|name| name.to_string()).chain(listed.keys().cloned()).collect();
        names.iter().filter_map(|name| self.set(name, listed.remove(name))).collect()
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

    fn tunnel(name: &str, version: &str, network: &str) -> Arc<Stored<Tunnel>> {
        stored(
            json!({"metadata": {"name": name, "resourceVersion": version}, "spec": {"networkRef": {"name": network}}}),
        )
    }

    fn by_network() -> Indexed<Tunnel> {
        Indexed::new(|tunnel| tunnel.readable().iter().map(|t| Key::Network(t.spec.network_ref.name.clone())).collect())
    }

    #[test]
    fn an_object_is_found_only_under_its_current_keys() {
        let mut index = by_network();
        index.set("a", Some(tunnel("a", "1", "red")));
        index.set("a", Some(tunnel("a", "2", "blue")));
        assert_eq!(index.count(&Key::Network("red".into())), 0);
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
        let seen: Vec<_> = changes.iter().map(|c| (c.name(), c.old.is_some(), c.new.is_some())).collect();
        assert_eq!(seen, [("added", false, true), ("changed", true, true), ("deleted", true, false)]);
    }

    #[test]
    fn a_version_that_is_given_out_again_with_other_content_is_a_change() {
        let mut index = by_network();
        index.set("a", Some(tunnel("a", "7", "red")));
        assert_eq!(index.replace([("a".to_owned(), tunnel("a", "7", "blue"))].into()).len(), 1);
        assert_eq!(index.count(&Key::Network("blue".into())), 1);
    }
}
