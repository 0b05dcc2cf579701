//! Reads and changes the host's DNS settings.

pub mod resolv_conf;
pub mod resolver;
