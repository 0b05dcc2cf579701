//! Defines the custom resources, one file per kind. Doc comments on their fields become the descriptions in `crds/`.

#![warn(missing_docs)]
#![expect(clippy::duplicated_attributes, reason = "clippy takes two printer columns of one type for a repeat")]

pub mod bridge;
pub mod claim;
pub mod common;
pub mod condition;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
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

pub use self::{
    claim::AddressClaim, lease::RelayLease, network::VPCNetwork, policy::VPCPolicy, proxy::Proxy, relay::Relay,
    service::VPCService, tunnel::Tunnel, tunnel_node::TunnelNode,
};

/// Returns the CRDs of all kinds.
pub fn definitions() -> Vec<CustomResourceDefinition> {
    vec![
        VPCNetwork::crd(),
        VPCService::crd(),
        VPCPolicy::crd(),
        Relay::crd(),
        Tunnel::crd(),
        AddressClaim::crd(),
        RelayLease::crd(),
        TunnelNode::crd(),
        Proxy::crd(),
    ]
}
