//! The custom resource types of vpc-operator, a Kubernetes VPN operator. Use them with [`kube`] to write your own
//! controllers and tools. [`definitions`] returns their CRDs.
//!
//! # Kinds
//!
//! | Kind | What it is | Written by |
//! |---|---|---|
//! | [`VPCNetwork`] | A private network | Users; the status by the manager |
//! | [`VPCService`] | A DNS name for a set of members or a Kubernetes Service | Users; the status by the manager |
//! | [`VPCPolicy`] | The connections allowed in a network that denies by default | Users; the status by the manager |
//! | [`TunnelNode`] | An identity with which machines join a network | Users; the status by the manager |
//! | [`VPCDevice`] | A phone or router that joins with the stock WireGuard app | Users; the status by the manager |
//! | [`Proxy`] | Envoys that send outside traffic to a network's services | Users; the status by the manager |
//! | [`Relay`] | A running relay | Its relay; the status by the manager |
//! | [`RelayLease`] (kind `Lease`) | A relay's heartbeat | Its relay; other relays add a [`lease::Suspicion`] |
//! | [`Tunnel`] | One connection of a member to a relay | Its relay |
//! | [`AddressClaim`] | The reservation of a network ID or an address | The manager and relays |
//! | [`VPCUser`] | A person or a job that has joined through an identity provider | The manager; `kubectl vpc revoke` |
//! | [`VPCSession`] | An identity provider's token, and the key that it is spent on | Relays |
//!
//! Each kind has its own module, and all but [`RelayLease`] are cluster-scoped. The doc comments on their fields become
//! the descriptions in the CRDs (`crds/` in the repository), so they call fields by their YAML names.
//!
//! # Choosing a Kubernetes version
//!
//! This crate enables no version feature of [`k8s_openapi`]. The final program must choose one, or the build fails.
//! A library that depends on this crate should enable one only in its `dev-dependencies`.
//!
//! ```toml
//! [dependencies]
//! k8s-openapi = { version = "0.29", features = ["v1_33"] }
//! ```
//!
//! # Example
//!
//! This program also needs `anyhow`, `tokio`, and `kube` with the features `client`, `rustls-tls` and `ring`.
//!
#![doc = concat!("```no_run\n", include_str!("examples/list_networks.rs"), "```")]
#![warn(missing_docs)]
#![expect(clippy::duplicated_attributes, reason = "clippy takes two printer columns of one type for a repeat")]

pub mod bridge;
pub mod claim;
pub mod common;
pub mod condition;
pub mod device;
mod dns;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
pub mod grant;
pub mod identity_provider;
pub mod lease;
pub mod network;
pub mod policy;
pub mod proxy;
pub mod relay;
pub mod selector;
pub mod service;
pub mod session;
pub mod tunnel;
pub mod tunnel_node;
pub mod user;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

pub use self::{
    claim::AddressClaim, device::VPCDevice, lease::RelayLease, network::VPCNetwork, policy::VPCPolicy, proxy::Proxy,
    relay::Relay, service::VPCService, session::VPCSession, tunnel::Tunnel, tunnel_node::TunnelNode, user::VPCUser,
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
        VPCUser::crd(),
        VPCSession::crd(),
        VPCDevice::crd(),
    ]
}
