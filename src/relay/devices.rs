//! Serves device gateways, and tells observers what those have seen of their devices.

pub mod gateways;
pub mod link;
