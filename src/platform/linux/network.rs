//! Reads and changes the host's interfaces, addresses, routes and forwarding.

pub mod forwarding;
pub mod netlink;
pub mod routing;
pub mod topology;
