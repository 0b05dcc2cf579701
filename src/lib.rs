//! The command lines of `vpc-manager`, `vpc-dataplane` and `kubectl-vpc`. The programs are the product: all that is
//! public here is how to start them. Their code is in the crates beside this file, which `Cargo.toml` lists in order.

#[cfg(all(test, target_os = "linux"))]
mod generated;
#[cfg(all(test, target_os = "linux"))]
mod layers;
#[cfg(not(target_os = "linux"))]
mod needs_linux;

use std::process::ExitCode;

use clap::Parser;
#[cfg(target_os = "linux")]
use vpc_agent::clean_up;
use vpc_command_line::{output, variables};
use vpc_runtime::logging;

#[cfg(not(target_os = "linux"))]
use self::needs_linux::{
    self as vpc_device_gateway, self as vpc_gateway, self as vpc_manager, self as vpc_node, self as vpc_relay, clean_up,
};

/// Keeps networks, services, relays, TunnelNodes and Proxies in order. It reaches Kubernetes through KUBECONFIG, or from its pod.
#[derive(Parser)]
#[command(name = "vpc-manager", version)]
struct Manager {
    #[command(subcommand)]
    command: Option<ManagerCommand>,
    #[command(flatten)]
    options: vpc_manager::Options,
    #[command(flatten)]
    logging: logging::Options,
}

#[derive(clap::Subcommand)]
enum ManagerCommand {
    /// After uninstalling, let TunnelNodes and Proxies be deleted without a manager
    RemoveFinalizers,
}

/// Carries the traffic of vpc-operator's networks.
#[derive(Parser)]
#[command(name = "vpc-dataplane", version)]
struct Dataplane {
    #[command(subcommand)]
    role: Role,
    #[command(flatten)]
    logging: logging::Options,
}

#[derive(clap::Subcommand)]
enum Role {
    /// Admit members and forward their encrypted packets
    Relay(vpc_relay::Options),
    /// Join this host to a network
    Agent(Box<vpc_agent::Options>),
    /// Log in again, for an agent that has joined with a link; a running agent takes the new login at once
    Login(vpc_agent::login::Options),
    /// Stop the agent that has logged in, delete its tokens, and revoke them at the identity provider
    Logout(vpc_agent::login::Place),
    /// Show the addresses, relays, peers and routes of the agent on this host; exits with 1 unless it is ready
    Status(vpc_agent::inspect::StatusOptions),
    /// Measure the path from the agent on this host to another member; exits with 1 if nothing is answered
    Ping(vpc_agent::inspect::PingOptions),
    /// Remove the routes and rules that a crashed agent has left to keep traffic from leaking
    Cleanup(vpc_agent::CleanupOptions),
    /// Ask a running role whether it is ready, and print what it waits for
    Ready(vpc_runtime::probe::Options),
    /// Serve Kubernetes Services on this node, beside kube-proxy or in its place, and let its pods reach published ones
    Node(vpc_node::Options),
    /// Carry members' connections to the Kubernetes Services that VPCServices refer to
    Gateway(vpc_gateway::Options),
    /// End the WireGuard sessions of VPCDevices, and be a member of its network for each
    DeviceGateway(vpc_device_gateway::Options),
}

/// Runs `vpc-manager` with this process's arguments.
pub fn manager_main() -> ExitCode {
    let Manager { command, options, logging } = variables::parse();
    match command {
        None => vpc_runtime::run(&logging, vpc_manager::run(options)),
        Some(ManagerCommand::RemoveFinalizers) => vpc_runtime::run(&logging, vpc_manager::remove_finalizers()),
    }
}

/// Runs `vpc-dataplane` with this process's arguments.
pub fn dataplane_main() -> ExitCode {
    let Dataplane { role, logging } = variables::parse();
    match role {
        Role::Relay(options) => vpc_runtime::run(&logging, vpc_relay::run(options)),
        Role::Agent(options) => vpc_runtime::run(&logging, vpc_agent::run(options.completed())),
        Role::Login(options) => output::run(vpc_agent::login::run(options)),
        Role::Logout(options) => output::run(vpc_agent::login::log_out(options)),
        Role::Status(options) => output::run(vpc_agent::inspect::status(options)),
        Role::Ping(options) => output::run(vpc_agent::inspect::ping(options)),
        Role::Cleanup(options) => vpc_runtime::run(&logging, clean_up(&options.network)),
        Role::Ready(options) => vpc_runtime::probe::run(&options),
        Role::Node(options) => vpc_runtime::run(&logging, vpc_node::run(options)),
        Role::Gateway(options) => vpc_runtime::run(&logging, vpc_gateway::run(options)),
        Role::DeviceGateway(options) => vpc_runtime::run(&logging, vpc_device_gateway::run(options)),
    }
}

/// Runs `kubectl-vpc` with this process's arguments.
pub fn plugin_main() -> ExitCode {
    vpc_cli::main()
}
