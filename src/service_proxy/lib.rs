//! The service proxy's engine, which turns services and their endpoints into nftables rules. It does not depend on
//! Kubernetes.
//!
//! A feed, which is any source of services, starts a [`Balancer`] and edits its [`Catalog`]. On a host without
//! nftables, [`candidates`] and a [`Picker`] make the same choice for each connection.

// Without nftables, the code that tracks the catalog's changes has no caller.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

mod catalog;
mod endpoints;
#[cfg(target_os = "linux")]
mod kernel;
mod model;
mod picker;
mod selection;
mod silent;
mod status;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod tracker;
#[cfg(not(target_os = "linux"))]
mod without_kernel;

pub use vpc_types::transport::{Family, Protocol};

#[cfg(target_os = "linux")]
pub use self::kernel::{
    plan::HealthCheck,
    programmer::remove_tables,
    sync::{Balancer, HealthChecks},
};
#[cfg(not(target_os = "linux"))]
pub use self::without_kernel::Balancer;
pub use self::{
    catalog::Catalog,
    model::{Config, Endpoint, Locality, Name, PodSources, Port, Profile, Service, Slice, SlicePort},
    picker::{Picker, candidates},
    silent::Silent,
    status::{Status, TableStatus},
};
