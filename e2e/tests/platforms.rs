//! Tests what managed clusters and CNI plugins do to an installation, by imitating them on a real API server.

use serde_json::{Value, json};

use crate::harness::{
    api::{Kind, NAMESPACE, NAMESPACES, SERVICE, condition, items, text},
    bridge::ALLOW_NETWORKS,
    cluster::{Cluster, Layout},
    host::{self, GATEWAY},
    pods::POD,
    sandbox, wait,
    world::start_manager,
};

const DAEMON_SET: Kind = Kind::v1("apps", "DaemonSet").within(NAMESPACE);
const EVERY_ROLE: &str = "--set=bridge.enabled=true,node.enabled=true,relay.priorityClassName=system-cluster-critical";

/// The configuration from Kubernetes' page on resource quotas. GKE's API servers have an equivalent one.
const LIMITED_CLASSES: &str = "
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: ResourceQuota
    configuration:
      apiVersion: apiserver.config.k8s.io/v1
      kind: ResourceQuotaConfiguration
      limitedResources:
        - resource: pods
          matchScopes: [{scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}]
";

pub fn it_installs_and_upgrades_on_gke_and_aks_and_says_what_cilium_breaks() {
    host::make_bridge();
    let flags = vec![format!("--admission-control-config-file={}", sandbox::write("admission.yaml", LIMITED_CLASSES))];
    let cluster = Cluster::start_with(Layout { flags, ..Layout::at(GATEWAY) });
    let helm = |values: &str| {
        let release = ["upgrade", "--install", "vpc-operator", "charts/vpc-operator", "--create-namespace"];
        cluster.helm(&[&release[..], &["-n", NAMESPACE, EVERY_ROLE, values]].concat()).unwrap();
    };
    helm("--set=logLevel=info");
    cluster.wait_for_crds();
    let admit = |namespace, mut pod: Value| {
        cluster.api.try_create(Kind::v1("", "ServiceAccount").within(namespace), "default", json!({})).ok();
        pod["spec"]["containers"] = json!([{"name": "a", "image": "a"}]);
        let name = format!("pod-{}", fastrand::u32(..));
        cluster.api.try_create(POD.within(namespace), &name, pod).map_err(|error| error.to_string())
    };
    let node_class = cluster.api.get(DAEMON_SET, "vpc-node")["spec"]["template"]["spec"]["priorityClassName"].take();
    for class in [node_class, json!("system-cluster-critical")] {
        let pod = json!({"spec": {"priorityClassName": class}});
        assert!(admit("default", pod.clone()).unwrap_err().contains("insufficient quota"));
        wait::until_eq(Ok(()), || admit(NAMESPACE, pod.clone()));
    }

    // AKS's admissions enforcer should leave this webhook alone, but may have edited it before the annotation was set.
    let webhooks = Kind::v1("admissionregistration.k8s.io", "MutatingWebhookConfiguration");
    let mut found = cluster.api.get(webhooks, "vpc-sidecar");
    assert_eq!(found["metadata"]["annotations"]["admissions.enforcer/disabled"], "true");
    let expressions = &mut found["webhooks"][0]["namespaceSelector"]["matchExpressions"];
    let added = json!({"key": "kubernetes.azure.com/managedby", "operator": "NotIn", "values": ["aks"]});
    *expressions = items(expressions).iter().cloned().chain([added]).collect();
    let edited = sandbox::write("edited.json", found.to_string());
    cluster.kubectl(&["replace", "--field-manager=admissionsenforcer", "-f", &edited]);
    cluster.api.create(NAMESPACES, "spared", json!({}));
    helm("--set=sidecar.excludedNamespaces={spared}");
    // No manager serves the webhook, so only a pod that is exempt from it is admitted.
    let labelled = || json!({"metadata": {"labels": {"vpc.apoxy.dev/network": "red"}}});
    for namespace in ["spared", "kube-system", NAMESPACE] {
        wait::until_eq(Ok(()), || admit(namespace, labelled()));
    }
    assert!(admit("default", labelled()).unwrap_err().contains("sidecar.vpc.apoxy.dev"));

    ciliums_host_routing_shows_for_as_long_as_it_is_on(&cluster);
}

fn ciliums_host_routing_shows_for_as_long_as_it_is_on(cluster: &Cluster) {
    const CONDITION: &str = "ReachableFromPods";
    let api = &cluster.api;
    let flags = ["--bridge=on", "--node-daemon-set=vpc-node"];
    let _manager = start_manager(&cluster.kubeconfig_of("vpc-manager"), &flags).ready();
    let settings = |namespace| Kind::v1("", "ConfigMap").within(namespace);
    let bypassing = json!({"data": {"kube-proxy-replacement": "true", "enable-bpf-masquerade": "true"}});
    api.create(settings("default"), "cilium-config", bypassing.clone());
    api.network("red", json!({}));
    api.patch(NAMESPACES, "default", json!({"metadata": {"annotations": {ALLOW_NETWORKS: "red"}}}));
    let spec = json!({
        "networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}},
        "ports": [{"port": 80}], "publish": {"namespace": "default", "name": "web"},
    });
    api.create(SERVICE, "web", json!({"spec": spec}));
    let service = api.wait_for_condition(SERVICE, "web", "Published", "True/ServiceCreated");
    assert_eq!(condition(&service, CONDITION), "", "a tenant's ConfigMap counts for nothing");

    let messages = || {
        [api.get(SERVICE, "web"), api.get(DAEMON_SET, "vpc-node")].map(|object| {
            let found = items(&object["status"]["conditions"]).iter().find(|one| one["type"] == CONDITION);
            found.map(|found| format!("{}: {}", text(&found["status"]), text(&found["message"])))
        })
    };
    api.create(settings("kube-system"), "cilium-config", bypassing);
    wait::until("the conditions", || messages().iter().all(Option::is_some));
    for message in messages().into_iter().flatten() {
        let parts = ["False: ", "kube-system/cilium-config", "pods cannot reach", "bpf.hostLegacyRouting=true"];
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
    api.patch(settings("kube-system"), "cilium-config", json!({"data": {"enable-host-legacy-routing": "true"}}));
    wait::until_eq([None, None], messages);
}
