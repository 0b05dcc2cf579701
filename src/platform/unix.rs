//! Files, processes and DNS settings on Linux and macOS.

pub mod browser;
pub mod dns;
pub mod files;
pub mod local_socket;
pub mod process;
