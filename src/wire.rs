//! The protocol between agents and relays, as `docs/protocol.md` specifies it.

pub mod binder;
pub mod channel;
pub mod control;
pub mod datagram;
