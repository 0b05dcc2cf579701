//! An untyped JSON client for the Kubernetes API, with administrator rights. It avoids the product's own types, so
//! renaming a field in the product fails the tests.

use std::{sync::mpsc, time::Instant};

use futures::{StreamExt, stream};
use kube::{
    Api, Client, Config,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, WatchEvent},
    config::Kubeconfig,
};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::wait;

pub const NAMESPACE: &str = "vpc-system";

#[derive(Clone, Copy)]
pub struct Kind {
    group: &'static str,
    version: &'static str,
    name: &'static str,
    namespace: Option<&'static str>,
}

pub const NETWORK: Kind = Kind::ours("VPCNetwork");
pub const SERVICE: Kind = Kind::ours("VPCService");
pub const POLICY: Kind = Kind::ours("VPCPolicy");
pub const RELAY: Kind = Kind::ours("Relay");
pub const TUNNEL: Kind = Kind::ours("Tunnel");
pub const CLAIM: Kind = Kind::ours("AddressClaim");
pub const USER: Kind = Kind::ours("VPCUser");
pub const SESSION: Kind = Kind::ours("VPCSession");
pub const DEVICE: Kind = Kind::ours("VPCDevice");
pub const NODE: Kind = Kind { group: "core.apoxy.dev", version: "v1alpha", name: "TunnelNode", namespace: None };
pub const PROXY: Kind = Kind { version: "v1alpha2", name: "Proxy", ..NODE };
pub const LEASE: Kind = Kind::v1("coordination.apoxy.dev", "Lease").within(NAMESPACE);
pub const LEADER_LEASE: Kind = Kind::v1("coordination.k8s.io", "Lease").within(NAMESPACE);
pub const SECRET: Kind = Kind::v1("", "Secret").within(NAMESPACE);
pub const SLICE: Kind = Kind::v1("discovery.k8s.io", "EndpointSlice").within(NAMESPACE);
pub const NAMESPACES: Kind = Kind::v1("", "Namespace");
pub const EVENT: Kind = Kind::v1("events.k8s.io", "Event").within("default");
pub const CRD: Kind = Kind::v1("apiextensions.k8s.io", "CustomResourceDefinition");

impl Kind {
    const fn ours(name: &'static str) -> Self {
        Self { group: "vpc.apoxy.dev", version: "v1alpha1", name, namespace: None }
    }

    pub const fn v1(group: &'static str, name: &'static str) -> Self {
        Self { group, version: "v1", name, namespace: None }
    }

    pub const fn within(self, namespace: &'static str) -> Self {
        Self { namespace: Some(namespace), ..self }
    }

    fn resource(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(self.group, self.version, self.name))
    }

    /// Returns `body` with this kind and `name` filled in.
    pub fn manifest(self, name: &str, mut body: Value) -> Value {
        body["apiVersion"] = json!(self.resource().api_version);
        body["kind"] = json!(self.name);
        body["metadata"]["name"] = json!(name);
        body
    }
}

pub struct Admin {
    runtime: Runtime,
    client: Client,
}

impl Admin {
    pub fn new(kubeconfig: &str) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let client = runtime.block_on(async {
            let config =
                Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig).unwrap(), &Default::default()).await;
            Client::try_from(config.unwrap()).unwrap()
        });
        Self { runtime, client }
    }

    pub fn is_ready(&self) -> bool {
        let request = kube::core::Request::new("").get("readyz", &Default::default()).unwrap();
        self.runtime.block_on(self.client.request_text(request)).is_ok()
    }

    /// Returns the object, or `Value::Null` if it does not exist.
    pub fn get(&self, kind: Kind, name: &str) -> Value {
        json!(self.runtime.block_on(self.api(kind).get_opt(name)).unwrap())
    }

    pub fn exists(&self, kind: Kind, name: &str) -> bool {
        !self.get(kind, name).is_null()
    }

    pub fn list(&self, kind: Kind, selector: &str) -> Vec<Value> {
        let list = self.runtime.block_on(self.api(kind).list(&ListParams::default().labels(selector))).unwrap();
        list.items.iter().map(|object| json!(object)).collect()
    }

    /// Returns `None` if the request fails, as it may while the API server restarts.
    pub fn try_list(&self, kind: Kind) -> Option<Vec<Value>> {
        let list = self.runtime.block_on(self.api(kind).list(&ListParams::default())).ok()?;
        Some(list.items.iter().map(|object| json!(object)).collect())
    }

    /// Applies `spec` to the object, or deletes the object if `spec` is `None`. Retries until that succeeds.
    #[track_caller]
    pub fn apply_with_retry(&self, kind: Kind, name: &str, spec: Option<&Value>) {
        let api = self.api(kind);
        let attempt = async || match spec {
            Some(spec) => {
                let manifest = Patch::Apply(kind.manifest(name, json!({"spec": spec})));
                api.patch(name, &PatchParams::apply("e2e").force(), &manifest).await.map(|_| true)
            }
            None => {
                api.delete(name, &Default::default()).await.ok();
                let named = ListParams::default().fields(&format!("metadata.name={name}"));
                api.list(&named).await.map(|list| list.items.is_empty())
            }
        };
        wait::until_eq(Ok(true), || self.runtime.block_on(attempt()).map_err(|error| error.to_string()));
    }

    pub fn names(&self, kind: Kind, selector: &str) -> Vec<String> {
        self.list(kind, selector).iter().map(|object| text(&object["metadata"]["name"])).collect()
    }

    /// Creates the object, and also writes its status if `body` has one.
    #[track_caller]
    pub fn create(&self, kind: Kind, name: &str, body: Value) {
        self.try_create(kind, name, body).unwrap();
    }

    pub fn try_create(&self, kind: Kind, name: &str, body: Value) -> kube::Result<()> {
        self.runtime.block_on(self.create_with_status(kind, name.to_owned(), body))
    }

    pub fn create_all(&self, kind: Kind, objects: impl Iterator<Item = (String, Value)>) {
        let create = async |(name, body)| self.create_with_status(kind, name, body).await.unwrap();
        self.runtime.block_on(stream::iter(objects).for_each_concurrent(16, create));
    }

    #[track_caller]
    pub fn patch(&self, kind: Kind, name: &str, patch: Value) {
        self.runtime.block_on(self.api(kind).patch(name, &PatchParams::default(), &Patch::Merge(patch))).unwrap();
    }

    #[track_caller]
    pub fn patch_status(&self, kind: Kind, name: &str, status: Value) {
        let patch = Patch::Merge(json!({"status": status}));
        self.runtime.block_on(self.api(kind).patch_status(name, &PatchParams::default(), &patch)).unwrap();
    }

    #[track_caller]
    pub fn delete(&self, kind: Kind, name: &str) {
        self.runtime.block_on(self.api(kind).delete(name, &Default::default())).unwrap();
    }

    /// Sends the status patches, 16 at a time, and returns the time when each was sent.
    pub fn patch_statuses(&self, kind: Kind, patches: &[(String, Value)]) -> Vec<Instant> {
        let (api, params) = (self.api(kind), PatchParams::default());
        let send = async |(name, status): &(String, Value)| {
            let sent = Instant::now();
            api.patch_status(name, &params, &Patch::Merge(json!({"status": status}))).await.map(|_| sent).unwrap()
        };
        self.runtime.block_on(stream::iter(patches).map(send).buffered(16).collect())
    }

    /// Streams every later version of each object, with the time when it was received.
    pub fn watch(&self, kind: Kind) -> mpsc::Receiver<(Instant, Value)> {
        let (api, (seen, events)) = (self.api(kind), mpsc::channel());
        let version = self
            .runtime
            .block_on(api.list(&ListParams::default().limit(1)))
            .unwrap()
            .metadata
            .resource_version
            .unwrap();
        let mut watch = self.runtime.block_on(api.watch(&Default::default(), &version)).unwrap().boxed();
        self.runtime.spawn(async move {
            while let Some(Ok(event)) = watch.next().await {
                if let WatchEvent::Added(object) | WatchEvent::Modified(object) = event
                    && seen.send((Instant::now(), json!(object))).is_err()
                {
                    return;
                }
            }
        });
        events
    }

    /// Applies a strategic merge patch, which merges lists by key and so keeps other writers' conditions.
    #[track_caller]
    pub fn merge_status(&self, kind: Kind, name: &str, patch: Value) {
        self.runtime
            .block_on(self.api(kind).patch_status(name, &PatchParams::default(), &Patch::Strategic(patch)))
            .unwrap();
    }

    /// Recreates every object of a kind as a backup tool does, with a new UID and no status.
    pub fn restore(&self, kind: Kind) {
        for mut object in self.list(kind, "") {
            let name = text(&object["metadata"]["name"]);
            self.delete(kind, &name);
            (object["metadata"]["uid"], object["metadata"]["resourceVersion"]) = (Value::Null, Value::Null);
            object.as_object_mut().unwrap().remove("status");
            self.create(kind, &name, object);
        }
    }

    /// Waits for a condition, written as `True/Reason`, at the object's current generation. Returns the object.
    #[track_caller]
    pub fn wait_for_condition(&self, kind: Kind, name: &str, condition_type: &str, expected: &str) -> Value {
        let mut object = Value::Null;
        wait::until_eq(expected, || {
            object = self.get(kind, name);
            condition(&object, condition_type)
        });
        object
    }

    #[track_caller]
    pub fn wait_for_event(&self, about: &str, reason: &str) {
        let matches = |event: &Value| event["regarding"]["name"] == about && event["reason"] == reason;
        wait::until(&format!("the Event {reason} about {about}"), || self.list(EVENT, "").iter().any(matches));
    }

    /// Removes the CRD's validation and stores `body`, as an earlier or later release might have stored it.
    pub fn create_unchecked(&self, kind: Kind, name: &str, body: Value) {
        let crd = format!("{}.{}", kind.resource().plural, kind.group);
        let mut version = self.get(CRD, &crd)["spec"]["versions"][0].take();
        version["schema"]["openAPIV3Schema"] = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        version["selectableFields"] = json!([]);
        self.patch(CRD, &crd, json!({"spec": {"versions": [version]}}));
        wait::until("the CRD to change", || self.try_create(kind, name, body.clone()).is_ok());
    }

    async fn create_with_status(&self, kind: Kind, name: String, body: Value) -> kube::Result<()> {
        let api = self.api(kind);
        api.create(&Default::default(), &serde_json::from_value(kind.manifest(&name, body.clone())).unwrap()).await?;
        if let Some(status) = body.get("status") {
            api.patch_status(&name, &PatchParams::default(), &Patch::Merge(json!({"status": status}))).await?;
        }
        Ok(())
    }

    fn api(&self, kind: Kind) -> Api<DynamicObject> {
        match kind.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &kind.resource()),
            None => Api::all_with(self.client.clone(), &kind.resource()),
        }
    }
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Returns the condition as `True/Reason`, or an empty string if it is missing or from an earlier generation.
pub fn condition(object: &Value, kind: &str) -> String {
    let current = |c: &&Value| c["type"] == kind && c["observedGeneration"] == object["metadata"]["generation"];
    let found = items(&object["status"]["conditions"]).iter().find(current);
    found.map(|condition| format!("{}/{}", text(&condition["status"]), text(&condition["reason"]))).unwrap_or_default()
}
