//! Renders the objects that run a managed Proxy. It does no I/O.

use std::str::FromStr;

use anyhow::{Context, ensure};
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};
use vpc_api::proxy::{self, Proxy};
use vpc_k8s::secrets::{self, IDENTITY_KEY, Owner, TRUST};
use vpc_types::labels;

use super::bootstrap::{self, BOOTSTRAP, SCRIPT, XDS_TRUST};
use crate::xds::MANAGED;

const DEFAULT_REPLICAS: i32 = 2;
const ADMIN_PORT: u16 = 6082;
/// The user of the agent's image. Envoy's image would start as root.
const NONROOT: u32 = 65532;

/// What the chart decides about the pods. The values are JSON merge patches.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PodTemplate {
    envoy: Value,
    agent: Value,
    #[serde(default)]
    pod: serde_json::Map<String, Value>,
    #[serde(default)]
    envoy_args: Vec<String>,
}

impl FromStr for PodTemplate {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let template: Self = serde_json::from_str(text).context("expected JSON with envoy and agent")?;
        ensure!(
            template.envoy["image"].is_string() && template.agent["image"].is_string(),
            "envoy and agent need an image"
        );
        Ok(template)
    }
}

pub struct Manifests<'a> {
    pub proxy: &'a Proxy,
    pub template: &'a PodTemplate,
    pub relays: Vec<String>,
    /// This changes with all that Envoy reads only when it starts.
    pub start_digest: u64,
    /// The namespaced objects belong to this, so that they go when the chart does.
    pub owner: Option<Value>,
}

pub fn metadata(name: &str, proxy: &str) -> Value {
    let (managed_by, manager) = secrets::MANAGED;
    json!({"name": name, "labels": {managed_by: manager, labels::PROXY: proxy}})
}

impl Manifests<'_> {
    pub fn service(&self) -> Value {
        let name = self.proxy.name_any();
        let ports = Vec::from_iter(self.proxy.spec.listeners.iter().map(|listener| json!({"port": listener.port})));
        json!({
            "apiVersion": "vpc.apoxy.dev/v1alpha1",
            "kind": "VPCService",
            "metadata": metadata(&proxy::service_name(&name), &name),
            "spec": {"networkRef": self.proxy.spec.network_ref, "selector": self.selector(), "ports": ports},
        })
    }

    pub fn account(&self) -> Value {
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": self.metadata(), "automountServiceAccountToken": false})
    }

    pub fn budget(&self) -> Value {
        let spec =
            json!({"selector": self.selector(), "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"});
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": self.metadata(), "spec": spec})
    }

    pub fn deployment(&self) -> Value {
        let spec = json!({
            "replicas": self.proxy.spec.replicas.unwrap_or(DEFAULT_REPLICAS),
            "selector": self.selector(),
            // Members must learn of a new pod before an old one goes.
            "minReadySeconds": 2,
            "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "template": self.pod(),
        });
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": self.metadata(), "spec": spec})
    }

    fn name(&self) -> String {
        Owner::Proxy.secret_name(&self.proxy.name_any())
    }

    fn metadata(&self) -> Value {
        let mut metadata = metadata(&self.name(), &self.proxy.name_any());
        self.owner.as_ref().inspect(|owner| metadata["ownerReferences"] = json!([owner]));
        metadata
    }

    fn selector(&self) -> Value {
        json!({"matchLabels": {labels::PROXY: self.proxy.name_any()}})
    }

    fn pod(&self) -> Value {
        let of_secret = |keys: &[&str]| {
            let items = Vec::from_iter(keys.iter().map(|key| json!({"key": key, "path": key})));
            json!({"name": self.name(), "items": items})
        };
        let token = json!({"path": "token", "audience": vpc_protocol::control::AUDIENCE, "expirationSeconds": 3600});
        let credential = json!([{"serviceAccountToken": token}, {"secret": {"name": TRUST}}, {"secret": of_secret(&[IDENTITY_KEY])}]);
        // Zones go by anti-affinity, since the scheduler skips every spread constraint on a node that lacks the label of one.
        let peers = |key| json!({"topologyKey": key, "labelSelector": self.selector(), "matchLabelKeys": ["pod-template-hash"]});
        let apart = [("kubernetes.io/hostname", 100), (labels::ZONE, 50)]
            .map(|(key, weight)| json!({"weight": weight, "podAffinityTerm": peers(key)}));
        let mut pod = json!({
            "metadata": {
                "labels": {labels::PROXY: self.proxy.name_any(), labels::NETWORK: self.proxy.network()},
                "annotations": {"vpc.apoxy.dev/start-digest": format!("{:016x}", self.start_digest)},
            },
            "spec": {
                "serviceAccountName": self.name(),
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": self.drain_seconds() + 10,
                "securityContext": {"runAsNonRoot": true, "runAsUser": NONROOT, "seccompProfile": {"type": "RuntimeDefault"}},
                "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": apart}},
                "containers": [restricted(self.envoy(), &self.template.envoy), restricted(self.agent(), &self.template.agent)],
                "volumes": [
                    {"name": "envoy", "projected": {"sources": [{"secret": of_secret(&[BOOTSTRAP, SCRIPT, XDS_TRUST])}]}},
                    {"name": "credential", "projected": {"sources": credential}},
                    {"name": "state", "emptyDir": {"medium": "Memory", "sizeLimit": "4Mi"}},
                ],
            },
        });
        json_patch::merge(&mut pod, &self.template.pod.clone().into());
        pod
    }

    fn envoy(&self) -> Value {
        // Without a manager it must not turn ready with no listener, and replace a pod that works.
        let patient = json!({"initial_fetch_timeout": "0s"});
        let mut overlay = json!({"node": {"metadata": {MANAGED: true}}, "dynamic_resources": {"cds_config": patient, "lds_config": patient}});
        // Envoy warns without a limit. The sidecar's is lower.
        overlay["overload_manager"] = json!({"resource_monitors": [{
            "name": "envoy.resource_monitors.global_downstream_max_connections",
            "typed_config": {
                "@type": "type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig",
                "max_active_downstream_connections": 32_768,
            },
        }]});
        let own = ["--config-yaml".to_owned(), overlay.to_string()];
        json!({
            "name": "envoy",
            "command": ["bash", format!("/run/vpc/envoy/{SCRIPT}")],
            "args": own.iter().chain(&self.template.envoy_args).collect::<Vec<_>>(),
            "volumeMounts": [{"name": "envoy", "mountPath": "/run/vpc/envoy", "readOnly": true}],
        })
    }

    /// The agent is an ordinary container, so that it starts to drain when Envoy does.
    fn agent(&self) -> Value {
        let probe = |path, period| json!({"httpGet": {"path": path, "port": ADMIN_PORT}, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": 6});
        json!({
            "name": "vpc-agent",
            "command": ["vpc-dataplane", "agent"],
            "args": [
                "--userspace",
                format!("--network={}", self.proxy.network().unwrap_or_default()),
                format!("--relay={}", self.relays.join(",")),
                "--token-file=/run/vpc/credential/token",
                "--ca-file=/run/vpc/credential/ca.crt",
                format!("--envoy-identity-key=/run/vpc/credential/{IDENTITY_KEY}"),
                "--state-dir=/run/vpc/state",
                format!("--admin-addr=:{ADMIN_PORT}"),
                "--health-check=http://127.0.0.1:9901/ready",
                "--health-check-interval=1s",
                format!("--drain-timeout={}s", self.drain_seconds() + 2),
            ],
            "ports": [{"name": "vpc-metrics", "containerPort": ADMIN_PORT}],
            "readinessProbe": probe("/readyz", 1),
            "livenessProbe": probe("/livez", 10),
            "volumeMounts": [
                {"name": "credential", "mountPath": "/run/vpc/credential", "readOnly": true},
                {"name": "state", "mountPath": "/run/vpc/state"},
            ],
        })
    }

    fn drain_seconds(&self) -> u128 {
        bootstrap::seconds(&self.proxy.spec.shutdown.drain_timeout)
    }
}

fn restricted(mut container: Value, patch: &Value) -> Value {
    container["terminationMessagePolicy"] = json!("FallbackToLogsOnError");
    container["securityContext"] =
        json!({"readOnlyRootFilesystem": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    json_patch::merge(&mut container, patch);
    container
}
