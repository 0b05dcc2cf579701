//! Wraps the API calls for one kind. Each call has a timeout, and its errors say how to fix the problem.

use std::{fmt::Debug, time::Duration};

use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope, api::core::v1::Pod};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions},
    core::DeserializeGuard,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Cluster, client::retry};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

pub trait Kind:
    Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

impl<K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static> Kind for K {}

/// An object, or only its metadata if it cannot be parsed as its kind.
pub type Stored<K> = DeserializeGuard<K>;

pub trait Readable<K> {
    fn readable(&self) -> Option<&K>;
}

impl<K> Readable<K> for Stored<K> {
    fn readable(&self) -> Option<&K> {
        self.0.as_ref().ok()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    /// Another client wrote first. This is routine: the caller should read again and retry.
    #[error("the object changed in the meantime")]
    Stale,
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Refused(String),
}

impl ApiError {
    pub fn is_stale(error: &anyhow::Error) -> bool {
        matches!(error.downcast_ref(), Some(Self::Stale))
    }
}

pub type Result<T> = std::result::Result<T, ApiError>;

/// The precondition of a delete.
#[derive(Clone, Copy)]
pub enum Only {
    /// The UID must match, so a later object of the same name is not deleted.
    ThisObject,
    /// The UID and the resourceVersion must match, so an object that changed since it was read is not deleted.
    ThisVersion,
}

#[derive(Clone)]
pub struct Objects<K> {
    pub(super) api: Api<K>,
    pub(super) guarded: Api<Stored<K>>,
    /// Builds a handle for one namespace. It is set only by `Cluster::across`.
    narrow: Option<fn(Client, &str) -> Self>,
}

impl Cluster {
    pub fn all<K: Kind + Resource<Scope = ClusterResourceScope>>(&self) -> Objects<K> {
        self.everywhere()
    }

    /// Returns a handle for the whole cluster. For a namespaced kind it supports only lists and `Watch::digest`.
    pub fn everywhere<K: Kind>(&self) -> Objects<K> {
        Objects { api: Api::all(self.client.clone()), guarded: Api::all(self.client.clone()), narrow: None }
    }

    /// Returns a handle for all namespaces, whose cache is keyed by `namespace/name`.
    pub fn across<K: Kind + Resource<Scope = NamespaceResourceScope>>(&self) -> Objects<K> {
        Objects { narrow: Some(within), ..self.everywhere() }
    }

    pub fn within<K: Kind + Resource<Scope = NamespaceResourceScope>>(&self, namespace: &str) -> Objects<K> {
        within(self.client.clone(), namespace)
    }
}

fn within<K: Kind + Resource<Scope = NamespaceResourceScope>>(client: Client, namespace: &str) -> Objects<K> {
    Objects {
        api: Api::namespaced(client.clone(), namespace),
        guarded: Api::namespaced(client, namespace),
        narrow: None,
    }
}

impl Objects<Pod> {
    /// Gets `path` from a pod's HTTPS port, through the API server.
    pub async fn get_from(&self, pod: &str, port: u16, path: &str, (name, value): (&str, &str)) -> Result<String> {
        let request = hyper::Request::get(format!("{}/https:{pod}:{port}/proxy{path}", self.api.resource_url()));
        let request = request.header(name, value).body(Vec::new()).map_err(kube::Error::HttpError);
        self.call("get the proxy of", async { self.api.clone().into_client().request_text(request?).await }).await
    }
}

impl<K: Kind> Objects<K> {
    /// Returns the object's key in a cache.
    pub(super) fn key_of(&self, meta: &ObjectMeta) -> String {
        if self.narrow.is_some() { key_of(meta) } else { name_of(meta).to_owned() }
    }

    /// Returns a handle for calls on this object, narrowed to its namespace if necessary.
    pub(super) fn at(&self, meta: &ObjectMeta) -> Self {
        match self.narrow.zip(meta.namespace.as_ref()) {
            Some((narrow, namespace)) => narrow(self.api.clone().into_client(), namespace),
            None => self.clone(),
        }
    }

    /// Tests whether listing works, while fetching at most one object.
    pub async fn try_listing(&self) -> Result<()> {
        self.call("list", self.guarded.list(&ListParams::default().limit(1))).await.map(drop)
    }

    pub async fn get(&self, name: &str) -> Result<Option<Stored<K>>> {
        self.call("get", self.guarded.get_opt(name)).await
    }

    pub async fn list(&self) -> Result<Vec<Stored<K>>> {
        self.list_those(&ListParams::default()).await
    }

    pub async fn list_those(&self, wanted: &ListParams) -> Result<Vec<Stored<K>>> {
        Ok(self.call("list", self.guarded.list(wanted)).await?.items)
    }

    pub async fn create(&self, object: &K) -> Result<K> {
        self.call("create", self.api.create(&PostParams::default(), object)).await
    }

    pub async fn replace(&self, object: &K) -> Result<K> {
        self.call("update", self.api.replace(&object.name_any(), &PostParams::default(), object)).await
    }

    /// Merges `patch` if the object is unchanged since `read`. Unlike `replace`, this keeps fields that this release
    /// does not know.
    pub async fn patch(&self, read: &ObjectMeta, patch: Value) -> Result<Stored<K>> {
        self.patch_as(Patch::Merge, read, patch).await
    }

    /// Merges `patch` even if the object has changed since `read`. Only the UID must match.
    pub async fn patch_any_version(&self, read: &ObjectMeta, mut patch: Value) -> Result<Stored<K>> {
        patch["metadata"]["uid"] = json!(read.uid);
        self.call("patch", self.guarded.patch(name_of(read), &PatchParams::default(), &Patch::Merge(patch))).await
    }

    /// Creates or changes the object by server-side apply, and takes over any field of it that somebody else has set.
    pub async fn apply(&self, manifest: &Value) -> Result<Stored<K>> {
        let (name, params) = (manifest["metadata"]["name"].as_str(), PatchParams::apply("vpc-manager").force());
        self.call("patch", self.guarded.patch(name.unwrap_or_default(), &params, &Patch::Apply(manifest))).await
    }

    pub(super) async fn patch_as(
        &self,
        kind: fn(Value) -> Patch<Value>,
        read: &ObjectMeta,
        mut patch: Value,
    ) -> Result<Stored<K>> {
        patch["metadata"]["resourceVersion"] = json!(read.resource_version);
        self.call("patch", self.guarded.patch(name_of(read), &PatchParams::default(), &kind(patch))).await
    }

    pub async fn replace_status(&self, read: &ObjectMeta, status: &impl Serialize) -> Result<Stored<K>> {
        let body = json!({
            "apiVersion": K::api_version(&()),
            "kind": K::kind(&()),
            "metadata": {"name": read.name, "resourceVersion": read.resource_version},
            "status": status,
        });
        let params = PostParams::default();
        self.call("update the status of", self.guarded.replace_subresource("status", name_of(read), &params, &body))
            .await
    }

    /// Sets one status condition and keeps the others. This works only for Kubernetes' built-in kinds.
    pub async fn set_condition(&self, read: &ObjectMeta, condition: Value) -> Result<Stored<K>> {
        let patch = Patch::Strategic(json!({"metadata": {"uid": read.uid}, "status": {"conditions": [condition]}}));
        self.call("patch the status of", self.guarded.patch_status(name_of(read), &PatchParams::default(), &patch))
            .await
    }

    /// Deletes the object. It also succeeds if the object is already gone.
    pub async fn delete(&self, read: &ObjectMeta, only: Only) -> Result<()> {
        let resource_version = read.resource_version.clone().filter(|_| matches!(only, Only::ThisVersion));
        let params = DeleteParams::default().preconditions(Preconditions { uid: read.uid.clone(), resource_version });
        let delete = async {
            match self.guarded.delete(name_of(read), &params).await {
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
                result => result.map(drop),
            }
        };
        self.call("delete", delete).await
    }

    async fn call<T>(&self, verb: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        match retry::within(CALL_TIMEOUT, request).await {
            Some(result) => result.map_err(|error| self.explain(verb, &error)),
            None => Err(unreachable_because("no answer within 10s")),
        }
    }

    pub(super) fn explain(&self, verb: &str, error: &kube::Error) -> ApiError {
        let kube::Error::Api(status) = error else {
            let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
            return unreachable_because(&causes.last().map(ToString::to_string).unwrap_or_default());
        };
        let resource = format!("{}.{}", K::plural(&()), K::group(&()));
        let resource = resource.trim_end_matches('.');
        let namespace = self.api.namespace().unwrap_or_default();
        let subject = status.details.as_ref().filter(|details| !details.name.is_empty());
        ApiError::Refused(match status.code {
            404 if subject.is_some_and(|subject| subject.kind == "namespaces") => format!(
                "namespace {namespace} does not exist: run `kubectl create namespace {namespace}`, or name another"
            ),
            404 if subject.is_none() => format!("the CRD {resource} is not installed: run `kubectl apply -f crds/`"),
            404 | 409 => return ApiError::Stale,
            401 => "the API server rejects our credentials: check KUBECONFIG or the ServiceAccount".to_owned(),
            403 if status.message.contains(" cannot ") => {
                let place = if namespace.is_empty() { String::new() } else { format!(" in namespace {namespace}") };
                format!("no permission to {verb} {resource}{place}: grant it, as the roles in charts/vpc-operator do")
            }
            429 | 500.. => return unreachable_because(&status.message),
            // The object's name is removed so that one cause gives one message, which the log can deduplicate.
            _ => {
                let name = subject.map_or_else(String::new, |subject| format!(" \"{}\"", subject.name));
                format!("cannot {verb} {resource}: {}", status.message.replace(&name, ""))
            }
        })
    }
}

fn unreachable_because(cause: &str) -> ApiError {
    ApiError::Unreachable(format!(
        "the Kubernetes API is unavailable ({cause}): check the API server and the way to it"
    ))
}

pub fn name_of(meta: &ObjectMeta) -> &str {
    meta.name.as_deref().unwrap_or_default()
}

pub fn key_of(meta: &ObjectMeta) -> String {
    format!("{}/{}", meta.namespace.as_deref().unwrap_or_default(), name_of(meta))
}

pub fn named(name: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() }
}
