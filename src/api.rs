//! Defines the custom resources, one file per kind. Doc comments on their fields become the descriptions in `crds/`.

#![expect(clippy::duplicated_attributes, reason = "clippy takes two printer columns of one type for a repeat")]

pub mod bridge;
pub mod claim;
pub mod common;
pub mod condition;
#[cfg(test)]
pub mod generated;
pub mod grant;
pub mod lease;
pub mod network;
pub mod policy;
pub mod proxy;
pub mod relay;
pub mod selector;
pub mod service;
pub mod tunnel;
pub mod tunnel_node;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

/// Returns the CRDs of all kinds.
pub fn definitions() -> Vec<CustomResourceDefinition> {
    vec![
        network::VPCNetwork::crd(),
        service::VPCService::crd(),
        policy::VPCPolicy::crd(),
        relay::Relay::crd(),
        tunnel::Tunnel::crd(),
        claim::AddressClaim::crd(),
        lease::RelayLease::crd(),
        tunnel_node::TunnelNode::crd(),
        proxy::Proxy::crd(),
    ]
}
