//! All code that is specific to an operating system.
//!
//! The public modules have the same interface everywhere, except for `linux`, which exists only there. Behind them,
//! `unix` and `windows` hold files, processes and DNS settings. `linux` holds the fast packet I/O and all that TUN mode
//! needs, and `portable` holds the plain substitutes for macOS and Windows.

#[cfg(all(target_os = "linux", any(test, fuzzing)))]
pub mod fuzz;
pub mod hosts_file;
pub mod interfaces;
#[cfg(target_os = "linux")]
pub mod linux;
pub mod marks;
pub mod packets;
#[cfg(not(target_os = "linux"))]
mod portable;
pub mod ports;
pub mod routes;
pub mod text_file;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(target_os = "linux")]
use self::linux as system;
#[cfg(not(target_os = "linux"))]
use self::portable as system;
pub use self::system::{process_metrics, socket_options};
#[cfg(unix)]
pub use self::unix::{browser, dns, files, local_socket, process};
#[cfg(windows)]
pub use self::windows::{browser, dns, files, local_socket, process};

/// Whether TUN mode, and the roles other than the agent, exist on this system.
pub const IS_LINUX: bool = cfg!(target_os = "linux");
