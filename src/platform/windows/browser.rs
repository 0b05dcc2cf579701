//! Opens a page in the user's browser.

use std::{env, io};

use tokio::process::Command;

/// Fails in a session over SSH. `start` is not used, since the shell would interpret the URL.
pub fn open(url: &str) -> io::Result<()> {
    if env::var_os("SSH_CONNECTION").is_some() {
        return Err(io::ErrorKind::NotFound.into());
    }
    Command::new("rundll32").args(["url.dll,FileProtocolHandler", url]).spawn().map(drop)
}
