//! Carries the protocol over sockets: the WebSocket for control messages, and the UDP port for datagrams.

pub mod channel;
pub mod connect;
pub mod pending;
pub mod spool;
pub mod udp_metrics;
