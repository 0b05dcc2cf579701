//! Gives `make dev` a console that the person's own browser can reach.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::unix::net::{UnixListener, UnixStream},
    path::PathBuf,
};

use serde_json::json;

use super::{entrances, forward::forward};
use crate::harness::{api::NETWORK, process::Process, world::World};

/// The console has this port inside the sandbox, where it is always free.
const PORT: u16 = 6090;
/// This tells the sandbox which port leads there from the machine.
pub const OUTER_PORT: &str = "DEV_CONSOLE_PORT";

fn socket_file() -> PathBuf {
    entrances().join("console.sock")
}

/// Runs outside the sandbox, and returns the port.
pub fn forward_from_machine() -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    forward(move || Ok(listener.accept()?.0), || UnixStream::connect(socket_file()));
    port
}

/// Turns flow logs on, starts the console, and returns it with its URL on the machine.
pub fn set_up(world: &World) -> Result<(Process, String), String> {
    world.patch(NETWORK, "demo", json!({"spec": {"flowLogs": {"enabled": true}}}));
    fs::remove_file(socket_file()).ok();
    let from_machine =
        UnixListener::bind(socket_file()).map_err(|error| format!("{}: {error}", socket_file().display()))?;
    forward(move || Ok(from_machine.accept()?.0), || TcpStream::connect((Ipv4Addr::LOCALHOST, PORT)));
    let console =
        Process::start("console", &mut world.cluster.plugin_command(&format!("ui --no-browser --port={PORT}")));
    let outer = std::env::var(OUTER_PORT).map_err(|error| error.to_string())?;
    let url = console.wait_for_log("http://").replace(&format!(":{PORT}/"), &format!(":{outer}/"));
    Ok((console, url))
}
