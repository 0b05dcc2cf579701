//! Gives `make dev` an identity provider that the person's own browser can reach.
//!
//! Its address is the same on the machine, in the sandbox and on the host `newcomer`: each has a forwarder on loopback.

use std::{
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::unix::net::{UnixListener, UnixStream},
    path::PathBuf,
};

use serde_json::json;

use super::{entrances, forward::forward};
use crate::harness::{
    api::NETWORK,
    host::{GATEWAY, Host},
    identity_provider::IdentityProvider,
    sandbox,
    world::World,
};

const PORT: u16 = 18443;

fn socket_file() -> PathBuf {
    entrances().join("provider.sock")
}

/// Runs outside the sandbox.
pub fn forward_from_machine() {
    match TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)) {
        Ok(listener) => forward(move || Ok(listener.accept()?.0), || UnixStream::connect(socket_file())),
        Err(error) => {
            println!("Your browser cannot reach the identity provider, since port {PORT} is taken ({error}).")
        }
    }
}

/// Starts the provider and adds it to the network `demo`.
pub fn set_up(world: &World) -> Result<(IdentityProvider, Host), String> {
    sandbox::find_tool("identity-provider").or(Err("it needs Node.js 20.18 or later, with npm"))?;
    std::fs::remove_file(socket_file()).ok();
    let from_machine =
        UnixListener::bind(socket_file()).map_err(|error| format!("{}: {error}", socket_file().display()))?;
    let (provider, newcomer) = (IdentityProvider::start_at("localhost", PORT), Host::new("newcomer"));
    let from_newcomer = newcomer.enter(|| TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)).unwrap());
    forward(move || Ok(from_machine.accept()?.0), || TcpStream::connect((GATEWAY, PORT)));
    forward(move || Ok(from_newcomer.accept()?.0), || TcpStream::connect((GATEWAY, PORT)));
    world.patch(NETWORK, "demo", json!({"spec": {"identityProviders": [provider.entry(json!({}))]}}));
    world.wait_for_condition(NETWORK, "demo", "ProvidersReady", "True/KeysFetched");
    Ok((provider, newcomer))
}
