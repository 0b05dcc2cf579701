//! Tests people's logins and jobs' tokens, against a real identity provider.

mod bad_tokens;
mod dialects;
mod first_login;
mod jobs;
mod offboarding;
mod sessions;

use std::{fs, path::PathBuf, process::Command};

use serde_json::{Value, json};

pub use self::{bad_tokens::*, dialects::*, first_login::*, jobs::*, offboarding::*, sessions::*};
use crate::harness::{
    api::NETWORK,
    browser,
    host::Host,
    process::Process,
    sandbox::scratch,
    wait,
    world::{Credential, DATAPLANE, World},
};

/// Creates the network `red` with these providers, and returns its token and its link.
fn network_with(world: &World, providers: Value, mut spec: Value) -> (Credential, String) {
    spec["identityProviders"] = providers;
    let credential = world.network("red", spec);
    world.wait_for_condition(NETWORK, "red", "ProvidersReady", "True/KeysFetched");
    let invitation =
        wait::until_some("a ready relay", || Some(world.cluster.plugin("invite red")).filter(|it| it.code == 0));
    (credential, invitation.output.trim().to_owned())
}

fn set_providers(world: &World, providers: Value) {
    world.patch(NETWORK, "red", json!({"spec": {"identityProviders": providers}}));
}

fn state_of(host: &Host) -> PathBuf {
    scratch().join(format!("state-{}", host.name))
}

fn stored_login(host: &Host) -> Value {
    serde_json::from_slice(&fs::read(state_of(host).join("login.json")).unwrap()).unwrap()
}

/// Builds a command of a machine that has no browser.
fn dataplane(host: &Host, arguments: &[&str]) -> Command {
    let mut command = host.command(DATAPLANE);
    for name in ["BROWSER", "DISPLAY", "WAYLAND_DISPLAY", "SUDO_UID"] {
        command.env_remove(name);
    }
    command.env("VPC_STATE_DIR", state_of(host)).args(arguments);
    command
}

fn start_agent(host: &Host, link: &str, flags: &[&str]) -> Process {
    Process::start(&host.name, dataplane(host, &["agent", "--join", link, "--name", &host.name]).args(flags))
}

/// Logs in at the page that `process` has printed. Returns whether the provider has asked for a password.
fn log_in(process: &Process, host: &Host, user: &str) -> bool {
    let (_, has_asked) = browser::log_in_with_curl(host, process.wait_for_log("  https://").trim(), user);
    process.wait_for_log("Logged in.");
    has_asked
}

/// Starts an agent, logs in by the code flow, and waits until it has joined.
fn join_as(user: &str, host: &Host, link: &str) -> Process {
    let agent = start_agent(host, link, &["--login-with=browser"]);
    log_in(&agent, host, user);
    agent.wait_for_log("joined network red");
    agent
}

/// Runs `vpc-dataplane login`, which must ask for a password although the browser is logged in. The error is its
/// output, if the network has refused the login.
fn log_in_again(user: &str, host: &Host) -> Result<(), String> {
    let mut login = Process::start("login", &mut dataplane(host, &["login", "--login-with=browser"]));
    assert!(log_in(&login, host, user));
    let is_admitted = login.exit_status().success();
    assert_eq!(is_admitted, login.log().contains(&format!("has admitted {user}@example.com")), "{}", login.log());
    is_admitted.then_some(()).ok_or_else(|| login.log())
}

#[track_caller]
fn wait_for_status(host: &Host, is_ready: bool, words: &[&str]) {
    wait::until_eq(Ok(()), || {
        let (text, ready) = host.agent_status();
        (ready == is_ready && words.iter().all(|word| text.contains(word))).then_some(()).ok_or(text)
    });
}
