//! Keeps the kernel's nftables rules and tracked flows in step with the catalog.

pub mod flows;
pub mod layout;
pub mod metrics;
pub mod plan;
pub mod programmer;
pub mod ruleset;
pub mod sync;
