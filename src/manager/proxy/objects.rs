//! Keeps the objects that the manager makes for a Proxy as their manifests say.

use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use vpc_k8s::{
    cache::Cache,
    objects::{ApiError, Kind, Only, Readable, Result, Stored},
};
use vpc_types::{key::seed_of, labels};

/// The digest shows a change that only removes a field.
const DIGEST: &str = "vpc.apoxy.dev/digest";

pub fn proxy_of<K: Kind>(object: &Stored<K>) -> Option<&String> {
    object.labels().get(labels::PROXY)
}

/// Returns the manifest to apply, or `None` if `live` has all of it.
pub fn change<K: Kind>(live: Option<&Stored<K>>, mut manifest: Value) -> Option<Value> {
    manifest["metadata"]["annotations"][DIGEST] = json!(format!("{:016x}", seed_of(manifest.to_string().as_bytes())));
    let live = live.and_then(Readable::readable).and_then(|live| serde_json::to_value(live).ok());
    live.is_none_or(|live| !has(&live, &manifest)).then_some(manifest)
}

/// Applies the manifest, unless the name is that of somebody else's object.
pub async fn ensure<K: Kind>(cache: &Cache<K>, manifest: Value) -> Result<()> {
    let name = manifest["metadata"]["name"].as_str().unwrap_or_default();
    let live = cache.get(name);
    if live.as_deref().is_some_and(|live| proxy_of(live).is_none()) {
        return Err(ApiError::Refused(format!(
            "{} {name} exists already: delete it, or set the provider to unmanaged",
            K::kind(&())
        )));
    }
    match change(live.as_deref(), manifest) {
        Some(manifest) => cache.apply(&manifest).await.map(drop),
        None => Ok(()),
    }
}

pub async fn remove<K: Kind>(cache: &Cache<K>, name: &str, proxy: &str) -> Result<()> {
    match cache.get(name).filter(|live| proxy_of(live).is_some_and(|owner| owner == proxy)) {
        Some(live) => cache.delete(live.meta(), Only::ThisObject).await,
        None => Ok(()),
    }
}

/// Returns whether `live` has every field of `wanted`. The API server adds defaults, and leaves out what is empty.
fn has(live: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Object(fields) => fields.iter().all(|(key, value)| has(&live[key], value)),
        Value::Array(items) => {
            live.as_array().map_or(0, Vec::len) == items.len()
                && items.iter().enumerate().all(|(place, item)| has(&live[place], item))
        }
        _ => live == wanted || live.is_null() && wanted == "",
    }
}
