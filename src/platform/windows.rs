//! Files, processes and DNS settings on Windows. Each module has the functions of its namesake in `unix`.

pub mod browser;
pub mod dns;
pub mod files;
pub mod local_socket;
pub mod process;
