//! Maintains this relay's objects in Kubernetes: its Relay, Lease, Tunnels and discovery endpoints.

pub mod endpoints;
pub mod own_addresses;
pub mod registration;
pub mod tunnels;
