//! Watches this host's Node object, and extracts the fields that the proxy needs.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::sync::watch;
use vpc_k8s::{Cluster, digest::Update};
use vpc_runtime::tasks::Tasks;
use vpc_service_proxy::Family;

use super::objects::address;

const ZONE: &str = "topology.kubernetes.io/zone";
const SCALING_DOWN: &str = "ToBeDeletedByClusterAutoscaler";

/// The Node's state. It is `None` until the API server has said whether the Node exists.
pub type Known = Option<Facts>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub exists: bool,
    /// The primary address, followed by the first address of the other family.
    pub addresses: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    pub zone: String,
    /// Whether load balancers should send traffic to this node.
    pub is_eligible: bool,
}

pub fn watch(cluster: &Cluster, name: &str, facts: watch::Sender<Known>, tasks: &mut Tasks) {
    let deliver = move |update| {
        let node = match update {
            Update::Listed(nodes) => nodes.into_values().next(),
            Update::Changed(_, node) => node,
        };
        facts.send_replace(Some(node.unwrap_or_default()));
    };
    tasks.spawn(
        "a watch",
        cluster.all().watch().named(name).digest(cluster.clone(), |node| Some(Facts::of(node)), deliver),
    );
}

impl Facts {
    fn of(node: Node) -> Self {
        let zone = node.labels().get(ZONE).cloned().unwrap_or_default();
        let (spec, listed) = (node.spec.unwrap_or_default(), node.status.and_then(|status| status.addresses));
        let of_type =
            |kind| listed.iter().flatten().filter(move |one| one.type_ == kind).filter_map(|one| address(&one.address));
        let mut all = of_type("InternalIP").chain(of_type("ExternalIP"));
        let primary = all.next();
        let secondary = all.find(|other| Some(Family::of(*other)) != primary.map(Family::of));
        let is_leaving = spec.taints.iter().flatten().any(|taint| taint.key == SCALING_DOWN);
        Self {
            exists: true,
            addresses: primary.into_iter().chain(secondary).collect(),
            pod_ranges: spec.pod_cidrs.iter().flatten().filter_map(|range| range.parse().ok()).collect(),
            zone,
            is_eligible: node.metadata.deletion_timestamp.is_none() && !is_leaving,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn internal_addresses_come_first_and_each_family_has_one() {
        let listed =
            [("ExternalIP", "2001:db8::1"), ("Hostname", "a"), ("InternalIP", "10.0.0.1"), ("InternalIP", "10.0.0.2")];
        let addresses = listed.map(|(kind, address)| json!({"type": kind, "address": address}));
        let facts = Facts::of(serde_json::from_value(json!({"status": {"addresses": addresses}})).unwrap());
        assert_eq!(facts.addresses, ["10.0.0.1", "2001:db8::1"].map(|text| address(text).unwrap()));
    }

    #[test]
    fn a_node_on_its_way_out_is_not_eligible() {
        let eligible = |node| Facts::of(serde_json::from_value(node).unwrap()).is_eligible;
        assert!(eligible(json!({"spec": {"taints": [{"key": "other", "effect": "NoSchedule"}]}})));
        assert!(!eligible(json!({"spec": {"taints": [{"key": SCALING_DOWN, "effect": "NoSchedule"}]}})));
        assert!(!eligible(json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})));
    }
}
