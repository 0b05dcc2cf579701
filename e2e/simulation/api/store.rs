//! The objects of the in-memory API server, with Kubernetes' rules for versions, status and finalizers.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Value, json};

/// A resource's path, such as `api/v1/secrets`, with a namespace and a name. The latter two may be empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub resource: String,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone)]
pub struct Change {
    pub version: u64,
    pub key: Key,
    pub old: Option<Arc<Value>>,
    pub new: Option<Arc<Value>>,
}

/// A response, or the status code of a refusal.
pub type Answer = Result<Arc<Value>, u16>;

#[derive(Clone, Default)]
pub struct Store {
    objects: BTreeMap<Key, Arc<Value>>,
    /// Every change, in order. A change's version is its position plus one.
    pub history: Vec<Change>,
}

impl Key {
    pub fn covers(&self, other: &Self) -> bool {
        self.resource == other.resource && (self.namespace.is_empty() || self.namespace == other.namespace)
    }
}

impl Store {
    pub fn version(&self) -> u64 {
        self.history.len() as u64
    }

    pub fn get(&self, key: &Key) -> Answer {
        self.objects.get(key).cloned().ok_or(404)
    }

    pub fn list(&self, scope: &Key) -> impl Iterator<Item = &Arc<Value>> {
        self.objects.range(scope.clone()..).take_while(|(key, _)| scope.covers(key)).map(|(_, object)| object)
    }

    pub fn create(&mut self, scope: &Key, mut object: Value, now: &str) -> Answer {
        // A restored store repeats its versions, but never a UID.
        let (uid, metadata) = (format!("{:032x}", fastrand::u128(..)), &mut object["metadata"]);
        let generated = || format!("{}{}", metadata["generateName"].as_str().unwrap_or_default(), &uid[..5]);
        let key = Key { name: metadata["name"].as_str().map_or_else(generated, str::to_owned), ..scope.clone() };
        if self.objects.contains_key(&key) {
            return Err(409);
        }
        let namespace = Some(&key.namespace).filter(|namespace| !namespace.is_empty());
        json_patch::merge(
            metadata,
            &json!({"name": key.name, "namespace": namespace, "uid": uid, "creationTimestamp": now, "generation": 1}),
        );
        set_field(&mut object, "status", Value::Null);
        Ok(self.commit(key, object, true))
    }

    /// Replaces the object's status, or all but its status.
    pub fn update(&mut self, key: &Key, mut new: Value, is_status: bool) -> Answer {
        let old = self.get(key)?;
        check_preconditions(&old, &new["metadata"])?;
        if is_status {
            let status = new["status"].take();
            new = Value::clone(&old);
            set_field(&mut new, "status", status);
        } else {
            set_field(&mut new, "status", old["status"].clone());
            for field in ["uid", "namespace", "resourceVersion", "creationTimestamp", "deletionTimestamp"] {
                set_field(&mut new["metadata"], field, old["metadata"][field].clone());
            }
            let generation =
                old["metadata"]["generation"].as_u64().unwrap_or(1) + u64::from(new["spec"] != old["spec"]);
            new["metadata"]["generation"] = json!(generation);
        }
        let stays = new["metadata"]["deletionTimestamp"].is_null() || has_finalizers(&new);
        Ok(if new == *old { old } else { self.commit(key.clone(), new, stays) })
    }

    pub fn patch(&mut self, key: &Key, patch: &Value, is_status: bool) -> Answer {
        let mut object = Value::clone(&*self.get(key)?);
        json_patch::merge(&mut object, patch);
        self.update(key, object, is_status)
    }

    pub fn delete(&mut self, key: &Key, preconditions: &Value, now: &str) -> Answer {
        let old = self.get(key)?;
        check_preconditions(&old, preconditions)?;
        if !old["metadata"]["deletionTimestamp"].is_null() {
            return Ok(old);
        }
        let mut object = Value::clone(&old);
        object["metadata"]["deletionTimestamp"] = json!(now);
        Ok(self.commit(key.clone(), object, has_finalizers(&old)))
    }

    fn commit(&mut self, key: Key, mut object: Value, stays: bool) -> Arc<Value> {
        let version = self.version() + 1;
        object["metadata"]["resourceVersion"] = json!(version.to_string());
        let object = Arc::new(object);
        let old = if stays { self.objects.insert(key.clone(), object.clone()) } else { self.objects.remove(&key) };
        self.history.push(Change { version, key, old, new: stays.then(|| object.clone()) });
        object
    }
}

fn check_preconditions(object: &Value, wanted: &Value) -> Result<(), u16> {
    let holds = |field: &&str| wanted[field].is_null() || wanted[field] == object["metadata"][field];
    ["uid", "resourceVersion"].iter().all(holds).then_some(()).ok_or(409)
}

fn has_finalizers(object: &Value) -> bool {
    object["metadata"]["finalizers"].as_array().is_some_and(|finalizers| !finalizers.is_empty())
}

/// Sets a field, or removes it if the value is null.
fn set_field(object: &mut Value, field: &str, value: Value) {
    match value {
        Value::Null => drop(object.as_object_mut().and_then(|fields| fields.remove(field))),
        value => object[field] = value,
    }
}
