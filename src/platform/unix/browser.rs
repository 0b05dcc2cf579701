//! Opens a page in the user's browser.

use std::{env, io, process::Stdio};

use nix::unistd::{Uid, User, geteuid};
use tokio::process::Command;

/// Fails if this session has no browser. It does not wait for the browser, which outlives this process.
pub fn open(url: &str) -> io::Result<()> {
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let of_desktop = match cfg!(target_os = "macos") {
        true => variable("SSH_CONNECTION").is_none().then_some("open"),
        false => variable("DISPLAY").or(variable("WAYLAND_DISPLAY")).map(|_| "xdg-open"),
    };
    let chosen = variable("BROWSER");
    let program = chosen.as_deref().and_then(|list| list.split(':').next()).or(of_desktop);
    let mut command = Command::new(program.ok_or(io::ErrorKind::NotFound)?);
    command.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    // TUN mode runs under sudo. The browser must be the person's own, with their logins and without root's rights.
    if let Some(id) = variable("SUDO_UID").and_then(|id| id.parse().ok()).filter(|_| geteuid().is_root()) {
        let user = User::from_uid(Uid::from_raw(id))?.ok_or(io::ErrorKind::NotFound)?;
        command.uid(id).gid(user.gid.as_raw()).env("HOME", user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
        command.env("XDG_RUNTIME_DIR", format!("/run/user/{id}"));
        command.env("DBUS_SESSION_BUS_ADDRESS", format!("unix:path=/run/user/{id}/bus"));
    }
    command.spawn().map(drop)
}
