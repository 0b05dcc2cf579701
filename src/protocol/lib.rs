//! The protocol between agents and relays, as `docs/internals/protocol.md` specifies it.

pub mod access;
pub mod audit;
pub mod binder;
pub mod control;
pub mod datagram;
pub mod devices;
pub mod envelope;
pub mod envoy;
pub mod flows;
pub mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod ip;
pub mod link;
pub mod login;
pub mod path_monitor;
pub mod peers;
pub mod presence;
pub mod services;
