//! Parses a program's flags, environment variables and input files, and formats its output.

pub mod flags;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod no_proxy;
pub mod output;
pub mod ports;
pub mod state_home;
pub mod variables;
