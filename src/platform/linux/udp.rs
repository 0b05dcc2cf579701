//! Spreads a UDP port over several sockets, so that threads share it and one sender cannot fill it.

mod lanes;
pub mod port_reader;
pub mod steering;
