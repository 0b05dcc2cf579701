//! Asks cert-manager for the certificates of listeners that have an `issuerRef`. They are polled, since the kind may not exist.

use k8s_openapi::api::core::v1::Secret;
use kube::{CustomResource, Resource, ResourceExt, api::ListParams};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vpc_api::{
    network::VPCNetwork,
    proxy::{IssuerRef, Listener, Proxy},
};
use vpc_k8s::objects::{ApiError, Objects, Only, Readable, Result, named};
use vpc_types::labels;

use super::{manifests, objects};
use crate::{caches::Caches, https, tls_secrets::Unusable};

pub const PENDING: &str = "CertificatePending";

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(
    group = "cert-manager.io",
    version = "v1",
    kind = "Certificate",
    namespaced,
    status = "Value",
    schema = "disabled"
)]
pub struct CertificateSpec {
    #[serde(flatten)]
    fields: serde_json::Map<String, Value>,
}

/// Makes and removes the Proxy's Certificates, and returns why one of its listeners has none yet.
pub async fn ensure(
    api: &Objects<Certificate>,
    caches: &Caches,
    proxy: &Proxy,
    network: &VPCNetwork,
) -> Result<Option<Unusable>> {
    let issued =
        |listener: &Listener| Some(manifest(proxy, listener, listener.tls.as_ref()?.issuer_ref.as_ref()?, network));
    let wanted = Vec::from_iter(proxy.spec.listeners.iter().filter_map(issued));
    let was_pending =
        proxy.status.iter().flat_map(|status| &status.conditions).any(|condition| condition.reason == PENDING);
    if wanted.is_empty()
        && !was_pending
        && !caches.secrets.iter().any(|secret| objects::proxy_of(&secret) == proxy.metadata.name.as_ref())
    {
        return Ok(None);
    }
    match converge(api, caches, proxy, &wanted).await {
        Err(ApiError::Refused(_)) if wanted.is_empty() => Ok(None),
        Err(ApiError::Refused(why)) if why.contains("is not installed") => {
            Ok(Some((PENDING, "tls.issuerRef needs cert-manager, which is not installed".to_owned())))
        }
        Err(ApiError::Refused(why)) => Ok(Some((PENDING, why))),
        outcome => outcome,
    }
}

/// Deletes the Secrets that have been issued for a Proxy, which cert-manager would leave behind, and first their Certificates.
pub async fn remove(api: &Objects<Certificate>, caches: &Caches, proxy: &str) -> Result<()> {
    let is_issued =
        |secret: &std::sync::Arc<_>| objects::proxy_of::<Secret>(secret).is_some_and(|owner| owner == proxy);
    for secret in
        caches.secrets.iter().filter(is_issued).filter(|secret| secret.name_any().starts_with(https::ISSUED_PREFIX))
    {
        if let Err(error @ ApiError::Unreachable(_)) = api.delete(&named(&secret.name_any()), Only::ThisObject).await {
            return Err(error);
        }
        caches.secrets.delete(secret.meta(), Only::ThisObject).await?;
    }
    Ok(())
}

async fn converge(
    api: &Objects<Certificate>,
    caches: &Caches,
    proxy: &Proxy,
    wanted: &[Value],
) -> Result<Option<Unusable>> {
    let owner = proxy.name_any();
    let live = api.list_those(&ListParams::default().labels(&format!("{}={owner}", labels::PROXY))).await?;
    for stale in
        live.iter().filter(|live| wanted.iter().all(|manifest| manifest["metadata"]["name"] != live.name_any()))
    {
        api.delete(stale.meta(), Only::ThisObject).await?;
        objects::remove(&caches.secrets, &stale.name_any(), &owner).await?;
    }
    let mut pending = None;
    for manifest in wanted.iter().filter(|manifest| manifest["spec"]["dnsNames"][0].is_string()) {
        let name = manifest["metadata"]["name"].as_str().unwrap_or_default();
        let live = live.iter().find(|live| live.name_any() == name);
        let change = objects::change(live, manifest.clone());
        let status = live.filter(|_| change.is_none()).and_then(|live| live.readable()?.status.as_ref());
        let conditions = status.and_then(|status| status["conditions"].as_array());
        let ready =
            conditions.into_iter().flatten().find(|condition| condition["type"] == "Ready").unwrap_or(&Value::Null);
        if ready["status"] != "True" || caches.secrets.get(name).is_none() {
            let why = ready["message"].as_str().unwrap_or("cert-manager has not answered");
            pending.get_or_insert((PENDING, format!("Certificate {name} is not issued yet: {why:.500}")));
        }
        if let Some(manifest) = change {
            api.apply(&manifest).await?;
        }
    }
    Ok(pending)
}

fn manifest(proxy: &Proxy, listener: &Listener, issuer: &IssuerRef, network: &VPCNetwork) -> Value {
    let name = https::issued_name(proxy, listener);
    let mut metadata = manifests::metadata(&name, &proxy.name_any());
    metadata["ownerReferences"] = json!(proxy.owner_ref(&()).as_slice());
    let spec = json!({
        "secretName": name,
        "secretTemplate": {"labels": {labels::PROXY: proxy.name_any()}},
        "dnsNames": https::certified_hosts(proxy, listener, network),
        "issuerRef": issuer,
    });
    json!({"apiVersion": "cert-manager.io/v1", "kind": "Certificate", "metadata": metadata, "spec": spec})
}
