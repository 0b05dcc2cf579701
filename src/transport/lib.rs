//! Carries the protocol over sockets: the WebSocket for control messages, and the UDP port for datagrams.

pub mod channel;
pub mod connect;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod https;
pub mod https_proxy;
pub mod pending;
pub mod reach;
pub mod spool;
pub mod udp_metrics;
