//! One object in a watch cache, either as it is or packed. It does no I/O.

use std::sync::Arc;

use kube::{ResourceExt, core::DeserializeGuard};

use super::objects::{Kind, Readable, Stored};

/// Kubernetes' Rust types take three to six times as much memory as an object's JSON: empty fields count in full, and
/// each string and map is an allocation of its own. So the numerous kinds are kept as JSON, and parsed when read.
pub enum Entry<K> {
    Whole(Arc<Stored<K>>),
    Packed(Arc<[u8]>),
}

impl<K> Clone for Entry<K> {
    fn clone(&self) -> Self {
        match self {
            Self::Whole(object) => Self::Whole(object.clone()),
            Self::Packed(json) => Self::Packed(json.clone()),
        }
    }
}

impl<K: Kind> Entry<K> {
    pub fn whole(object: &Stored<K>) -> Self {
        // Cloning drops spare capacity, and avoids the heap fragmentation that parsing leaves behind.
        Self::Whole(Arc::new(object.clone()))
    }

    /// An object that would not read back stays whole.
    pub fn packed(object: &Stored<K>) -> Self {
        let json = object.readable().and_then(|object| serde_json::to_vec(object).ok());
        let json = json.filter(|json| serde_json::from_slice::<K>(json).is_ok());
        json.map_or_else(|| Self::whole(object), |json| Self::Packed(json.into()))
    }

    pub fn read(&self) -> Arc<Stored<K>> {
        match self {
            Self::Whole(object) => object.clone(),
            Self::Packed(json) => {
                Arc::new(DeserializeGuard(Ok(serde_json::from_slice(json).expect("it has read back"))))
            }
        }
    }

    /// The content is compared too, because a restored etcd reuses resource versions.
    pub fn is_same(&self, other: &Self) -> bool {
        let version = |object: &Stored<K>| (object.uid(), object.resource_version());
        let content = |object: &Stored<K>| object.readable().and_then(|it| serde_json::to_value(it).ok());
        match (self, other) {
            (Self::Whole(a), Self::Whole(b)) => version(a) == version(b) && content(a) == content(b),
            (Self::Packed(a), Self::Packed(b)) => a == b,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use vpc_api::tunnel::Tunnel;

    use super::*;

    #[test]
    fn a_packed_object_reads_back_the_same_and_an_unreadable_one_keeps_its_metadata() {
        let metadata = json!({"name": "a", "uid": "1", "creationTimestamp": "2026-01-02T03:04:05Z", "labels": {}});
        for spec in [json!({"networkRef": {"name": "red"}}), json!({"networkRef": 7})] {
            let object =
                json!({"metadata": metadata, "spec": spec, "status": {"addresses": ["fd00::/96"], "ready": false}});
            let object: Stored<Tunnel> = serde_json::from_value(object).unwrap();
            let entry = Entry::packed(&object);
            assert_eq!(matches!(entry, Entry::Packed(_)), object.0.is_ok());
            assert_eq!(format!("{:?}", entry.read()), format!("{object:?}"));
        }
    }
}
