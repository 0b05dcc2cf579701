//! Helpers for testing bridging without a kubelet. Pods exist only as API objects, and hosts act as their containers.

use serde_json::{Value, json};

use super::{
    api::{Admin, Kind, NAMESPACE, SECRET, SERVICE, items, text},
    host::{GATEWAY, Host},
    pods::POD,
    sandbox::{self, scratch},
    site::{KUBE_NODE, KUBE_SERVICE, KUBE_SLICE},
    wait,
    world::{Credential, DATAPLANE, RELAY_ADDRESS, Role, World, program, secret_text},
};

pub const ALLOW_NETWORKS: &str = "vpc.apoxy.dev/allow-networks";
pub const GATE: &str = "vpc.apoxy.dev/registered";

impl World {
    /// Grants the chart's RBAC rules for bridging, then starts a manager that detects them, and `relay-1`.
    pub fn bridging() -> (Self, Role, Role) {
        let world = Self::start_at(GATEWAY);
        world.grant_bridging("endpointslices");
        let (manager, relay) = (world.manager(&["--bridge=auto"]), world.relay("relay-1", &[]));
        (world, manager, relay)
    }

    pub fn grant_bridging(&self, source: &str) {
        let values = format!("--set=bridge.enabled=true,bridge.backendSource={source}");
        self.cluster.helm(&["upgrade", "vpc-operator", "charts/vpc-operator", "-n", NAMESPACE, &values]).unwrap();
        let may = ["auth", "can-i", "list", "namespaces", "--as=system:serviceaccount:vpc-system:vpc-manager"];
        wait::until("the manager's new rights", || {
            self.cluster.kubectl_command(&may).output().unwrap().status.success()
        });
    }

    /// Starts `vpc-dataplane node` on the host. It joins with the network's token.
    pub fn node_member(&self, host: &Host, network: &Credential) -> Role {
        let values = "--set=bridge.enabled=true,node.enabled=true";
        self.cluster.helm(&["upgrade", "vpc-operator", "charts/vpc-operator", "-n", NAMESPACE, values]).unwrap();
        self.create(
            KUBE_NODE,
            &host.name,
            json!({"status": {"addresses": [{"type": "InternalIP", "address": host.address}]}}),
        );
        self.restart_node_member(host, network)
    }

    pub fn restart_node_member(&self, host: &Host, network: &Credential) -> Role {
        let mut command = host.command(program(DATAPLANE));
        command.env("KUBECONFIG", self.cluster.kubeconfig_of("vpc-node"));
        command.args(["node", "--node-name", &host.name, "--name", &host.name, "--network", &network.network]);
        command.args(["--relay", RELAY_ADDRESS, "--token-file", &network.token_file, "--ca-file", &network.ca_file]);
        command.arg("--state-dir").arg(scratch().join(&host.name));
        Role::with_admin_address(&host.name, &mut command, host.address.into())
    }

    /// Starts a gateway with the token of a pod that uses the chart's ServiceAccount and is named after the host.
    pub fn gateway(&self, host: &Host) -> Role {
        let spec = json!({"serviceAccountName": "vpc-gateway", "containers": [{"name": "a", "image": "a"}]});
        self.create(POD.within(NAMESPACE), &host.name, json!({"spec": spec}));
        let bound = ["--audience=vpc.apoxy.dev", "--bound-object-kind=Pod", "--bound-object-name", &host.name];
        let token = self.cluster.kubectl(&[&["create", "token", "vpc-gateway", "-n", NAMESPACE][..], &bound].concat());
        let trust = wait::until_some("the CA", || Some(self.get(SECRET, "vpc-trust")).filter(Value::is_object));
        let mut command = host.command(program(DATAPLANE));
        command.env("KUBECONFIG", self.cluster.kubeconfig_of("vpc-gateway")).args([
            "gateway",
            "--relay",
            RELAY_ADDRESS,
        ]);
        command.args(["--token-file", &sandbox::write(&format!("{}.token", host.name), token)]);
        command.args(["--ca-file", &sandbox::write("trust.crt", secret_text(&trust, "ca.crt"))]);
        command.arg("--state-dir").arg(scratch().join(&host.name));
        Role::with_admin_address(&host.name, &mut command, host.address.into()).ready()
    }
}

impl Admin {
    /// Creates a Pod object with the label `app=db` and ready containers, and merges `changes` into its spec.
    pub fn stand_in_pod(&self, namespace: &'static str, name: &str, address: &str, changes: Value) {
        self.try_create(Kind::v1("", "ServiceAccount").within(namespace), "default", json!({})).ok();
        let mut spec = json!({"nodeName": "node-a", "containers": [{"name": "a", "image": "a"}]});
        json_patch::merge(&mut spec, &changes);
        self.create(POD.within(namespace), name, json!({"metadata": {"labels": {"app": "db"}}, "spec": spec}));
        let conditions = json!([{"type": "ContainersReady", "status": "True"}]);
        let status = json!({"conditions": conditions, "podIP": address, "podIPs": [{"ip": address}]});
        self.merge_status(POD.within(namespace), name, json!({"status": status}));
    }

    /// Creates the Service `db`. Its ports `sql` (TCP 5432) and `stats` (UDP 8125) map to port 80 of the pod `db-0`,
    /// which has the address of `host`.
    pub fn stand_in_service(&self, networks: &str, host: &Host) {
        let ports = |[sql, stats]: [u16; 2]| json!([{"name": "sql", "port": sql}, {"name": "stats", "port": stats, "protocol": "UDP"}]);
        let service = json!({"metadata": {"annotations": {ALLOW_NETWORKS: networks}}, "spec": {"selector": {"app": "db"}, "ports": ports([5432, 8125])}});
        self.create(KUBE_SERVICE, "db", service);
        self.stand_in_pod("default", "db-0", &host.address.to_string(), json!({}));
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "db"}}, "addressType": "IPv4", "ports": ports([80, 80]),
            "endpoints": [{"addresses": [host.address], "targetRef": {"kind": "Pod", "name": "db-0"}}],
        });
        self.create(KUBE_SLICE, "db", slice);
    }

    /// Adds a pod with a readiness gate to the Service `db`. Returns once the manager has set the gate to `False` and
    /// the EndpointSlice lists the pod.
    pub fn add_gated_pod(&self, name: &str, address: &str) {
        self.stand_in_pod("default", name, address, json!({"readinessGates": [{"conditionType": GATE}]}));
        wait::until("the pod to be held", || self.gate_of(name).starts_with("False"));
        let mut endpoints = items(&self.get(KUBE_SLICE, "db")["endpoints"]).to_vec();
        endpoints.push(
            json!({"addresses": [address], "conditions": {"ready": false}, "targetRef": {"kind": "Pod", "name": name}}),
        );
        self.patch(KUBE_SLICE, "db", json!({"endpoints": endpoints}));
    }

    /// Returns the condition of the pod's readiness gate as `status: message`.
    pub fn gate_of(&self, pod: &str) -> String {
        let pod = self.get(POD.within("default"), pod);
        let found = items(&pod["status"]["conditions"]).iter().find(|condition| condition["type"] == GATE);
        found
            .map(|condition| format!("{}: {}", text(&condition["status"]), text(&condition["message"])))
            .unwrap_or_default()
    }

    pub fn service_ref(&self, name: &str, network: &str, reference: Value) {
        self.create(SERVICE, name, json!({"spec": {"networkRef": {"name": network}, "serviceRef": reference}}));
    }
}
