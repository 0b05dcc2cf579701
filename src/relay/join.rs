//! Accepts connections, authenticates agents and gives them their addresses.

pub mod addresses;
pub mod admission;
pub mod connection;
pub mod devices;
pub mod disclosure;
pub mod handshake;
pub mod identity;
pub mod listener;
pub mod logins;
pub mod pods;
mod trail;
pub mod tunnel_nodes;
