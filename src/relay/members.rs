//! Tracks the members of each network, and sends each of them the changes that it may see.

pub mod access;
pub mod announcer;
pub mod directory;
pub mod feed;
pub mod listing;
pub mod mailbox;
pub mod member;
pub mod probes;
pub mod revocation;
pub mod roster;
pub mod session;
pub mod view;
