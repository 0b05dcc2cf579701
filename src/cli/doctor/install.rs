//! Checks that the CRDs are installed and have every field that this release knows.

use futures::future::join_all;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Definition;
use kube::ResourceExt;
use serde_json::{Value, json};
use vpc_api::{definitions, network::VPCNetwork};
use vpc_k8s::{Cluster, objects::ApiError};

use super::{Check, Topic};

const TOPIC: Topic = Topic("CRDs");
const CURE: &str = "install or upgrade the chart, or run `kubectl apply -f crds/` from this release";

/// Returns an error if the API server is unreachable, in which case no other check can run either.
pub async fn check(cluster: &Cluster) -> Result<Vec<Check>, ApiError> {
    if let Err(error @ ApiError::Unreachable(_)) = cluster.all::<VPCNetwork>().try_listing().await {
        return Err(error);
    }
    let (wanted, installed) = (definitions(), cluster.all::<Definition>());
    let look = async |wanted: &Definition| {
        let found = installed.get(&wanted.name_any()).await?.and_then(|found| found.0.ok());
        Ok(flaw(wanted, found.as_ref()).map(|flaw| TOPIC.failed(format!("{} {flaw}", wanted.name_any()), CURE)))
    };
    let flaws: Result<Vec<_>, ApiError> =
        join_all(wanted.iter().map(look)).await.into_iter().filter_map(Result::transpose).collect();
    Ok(match flaws {
        Ok(flaws) if flaws.is_empty() => vec![TOPIC.passed(format!("all {} are installed and current", wanted.len()))],
        Ok(flaws) => flaws,
        Err(error) => vec![TOPIC.unchecked("them", &error)],
    })
}

fn flaw(wanted: &Definition, found: Option<&Definition>) -> Option<String> {
    let Some(found) = found else { return Some("is not installed".to_owned()) };
    let wanted = wanted.spec.versions.first()?;
    let Some(served) = found.spec.versions.iter().find(|version| version.name == wanted.name && version.served) else {
        return Some(format!("does not serve {}", wanted.name));
    };
    let mut conditions = found.status.iter().flat_map(|status| status.conditions.iter().flatten());
    if found.metadata.deletion_timestamp.is_some()
        || !conditions.any(|it| it.type_ == "Established" && it.status == "True")
    {
        return Some("is being deleted, or is not established".to_owned());
    }
    let [wanted, served] = [wanted, served].map(|version| json!(version.schema)["openAPIV3Schema"].take());
    missing_field(&wanted, &served).map(|path| format!("is of an older release: the API server would drop {path}"))
}

fn missing_field(wanted: &Value, found: &Value) -> Option<String> {
    if let Some(item) = wanted.get("items") {
        return missing_field(item, &found["items"]);
    }
    wanted["properties"].as_object()?.iter().find_map(|(name, field)| match found["properties"].get(name) {
        Some(found) => missing_field(field, found).map(|path| format!("{name}.{path}")),
        None => (found["x-kubernetes-preserve-unknown-fields"] != true).then(|| name.clone()),
    })
}
