//! Defines the overlay's addresses, names, labels and keys. It does no I/O and does not depend on Kubernetes.

pub mod address;
pub mod closed_port;
pub mod credential;
pub mod domain;
#[cfg(any(test, fuzzing, feature = "testing"))]
pub mod fuzz;
pub mod join_link;
pub mod key;
pub mod labels;
pub mod names;
pub mod occupancy;
pub mod probe;
pub mod scope;
pub mod synthetic;
pub mod transport;
