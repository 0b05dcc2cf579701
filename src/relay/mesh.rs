//! Links this relay to the other relays, and detects their failures.

pub mod failure_detector;
pub mod inbound;
mod link;
mod links;
mod outage;
pub mod outbound;
mod peer;
