//! Reads the host's DNS settings.

pub mod resolver;
