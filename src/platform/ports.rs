//! Finds out which sockets the host has, and who owns them.

pub mod port_check;

use std::net::SocketAddr;

pub use super::system::{
    socket_owner::{IS_OWNER_LOOKUP_SLOW, SocketOwners, User},
    sockets::{backlogs, listeners},
};

/// The numbers of TCP connections that have not finished yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unfinished {
    /// The number of connections that are inbound or still have bytes to deliver.
    pub open: usize,
    /// The number of other connections, which wait only for the peer to acknowledge their FIN.
    pub closing: usize,
}

/// A socket in whose kernel queues data waits.
pub struct Backlog {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// Whether the program has yet to read data, or for a listener to accept a connection.
    pub has_unread: bool,
    /// Whether the peer has yet to acknowledge data that the program wrote.
    pub has_unsent: bool,
}
