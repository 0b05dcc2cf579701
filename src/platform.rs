//! Does packet I/O and manages the host's network settings. All Linux-specific code is here.

pub mod dns;
pub mod filter;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod network;
pub mod packets;
pub mod ports;
pub mod program;
pub mod text_file;
