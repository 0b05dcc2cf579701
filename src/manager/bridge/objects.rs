//! Reduced Pod and Node types with only the fields that bridging reads. Whole objects would take too much memory.

use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1 as core;
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize};
use vpc_api::bridge::READINESS_GATE;

#[derive(Clone, Debug, Deserialize, Serialize, Resource)]
#[resource(inherit = core::Pod)]
pub struct Pod {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: PodSpec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    readiness_gates: Vec<core::PodReadinessGate>,
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
struct Container {
    ports: Vec<core::ContainerPort>,
}

#[derive(Clone, Debug, Deserialize, Serialize, Resource)]
#[resource(inherit = core::Node)]
pub struct Node {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: NodeSpec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub taints: Vec<core::Taint>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
    addresses: Vec<core::NodeAddress>,
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<core::PodIP>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readiness {
    Ready,
    /// The node has stopped reporting, but its pods may still be running.
    Unknown,
    NotReady,
}

impl Status {
    fn find(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.r#type == kind)
    }

    fn holds(&self, kind: &str) -> bool {
        self.find(kind).is_some_and(|condition| condition.status == "True")
    }
}

impl Pod {
    pub fn trim(&mut self) {
        let gates = &self.spec.readiness_gates;
        self.status.conditions.retain(|condition| {
            condition.r#type == "ContainersReady" || gates.iter().any(|gate| gate.condition_type == condition.r#type)
        });
        (self.metadata.annotations, self.metadata.owner_references) = (None, None);
        if !self.waits_for_our_gate() {
            self.metadata.labels = None;
        }
        if !self.spec.host_network {
            (self.spec.containers, self.spec.init_containers) = Default::default();
        }
    }

    /// Returns the pod's IP addresses. A finished pod has none, since those that it lists may have been reused.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let is_finished = ["Succeeded", "Failed"].contains(&self.status.phase.as_str());
        self.status.pod_ips.iter().filter(|_| !is_finished).filter_map(|entry| entry.ip.parse().ok()).collect()
    }

    /// Returns whether the address and port belong to this pod. A hostNetwork pod shares the node's address, so it owns
    /// only the ports that it declares.
    pub fn owns(&self, at: SocketAddr, protocol: &str) -> bool {
        let mut declared = self.spec.containers.iter().chain(&self.spec.init_containers).flat_map(|one| &one.ports);
        let is_it = |port: &core::ContainerPort| {
            port.container_port == i32::from(at.port()) && port.protocol.as_deref().unwrap_or("TCP") == protocol
        };
        self.addresses().contains(&at.ip()) && (!self.spec.host_network || declared.any(is_it))
    }

    pub fn containers_are_ready(&self) -> bool {
        self.status.holds("ContainersReady")
    }

    pub fn has_our_gate(&self) -> bool {
        self.gates().any(|gate| gate == READINESS_GATE)
    }

    pub fn waits_for_our_gate(&self) -> bool {
        self.has_our_gate() && !self.status.holds(READINESS_GATE)
    }

    pub fn waits_for_another_gate(&self) -> bool {
        self.gates().any(|gate| gate != READINESS_GATE && !self.status.holds(gate))
    }

    /// Returns the message of the condition for our readiness gate.
    pub fn gate_message(&self) -> Option<&str> {
        self.status.find(READINESS_GATE).map(|condition| condition.message.as_str())
    }

    fn gates(&self) -> impl Iterator<Item = &str> {
        self.spec.readiness_gates.iter().map(|gate| gate.condition_type.as_str())
    }
}

impl Node {
    pub fn readiness(&self) -> Readiness {
        match self.status.find("Ready").map(|condition| condition.status.as_str()) {
            Some("True") => Readiness::Ready,
            Some("Unknown") => Readiness::Unknown,
            _ => Readiness::NotReady,
        }
    }

    /// Returns the node's IP addresses, with the internal ones first.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let of_type = |kind| self.status.addresses.iter().filter(move |address| address.type_ == kind);
        of_type("InternalIP").chain(of_type("ExternalIP")).filter_map(|address| address.address.parse().ok())
    }

    /// Returns whether the two nodes are equal in every field that affects the choice of backends.
    pub fn resembles(&self, other: &Self) -> bool {
        (&self.metadata.labels, &self.spec, self.readiness(), &self.status.addresses)
            == (&other.metadata.labels, &other.spec, other.readiness(), &other.status.addresses)
    }
}
