//! The code behind `vpc-manager`, `vpc-dataplane` and `kubectl-vpc`. The programs are the product: all that is public
//! here is how to start them.
//!
//! Each module uses only the ones listed before it: `types`, `api`, `command_line`, `runtime`, `auth`, `k8s`, `protocol`,
//! `policy`, `platform`, `service_proxy`, and then the roles and `cli`. Of those, `gateway` and `node` build on `agent`, and
//! no other uses another.

mod agent;
mod api;
mod auth;
mod cli;
mod command_line;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[cfg(any(test, fuzzing))]
mod fuzz_target;
mod gateway;
mod k8s;
mod manager;
mod node;
mod platform;
mod policy;
mod protocol;
#[cfg(test)]
mod reference;
mod relay;
mod runtime;
mod service_proxy;
mod transport;
mod types;

use std::process::ExitCode;

use clap::Parser;

/// Keeps networks, services, relays, TunnelNodes and Proxies in order. It reaches Kubernetes through KUBECONFIG, or from its pod.
#[derive(Parser)]
#[command(name = "vpc-manager", version)]
struct Manager {
    #[command(subcommand)]
    command: Option<ManagerCommand>,
    #[command(flatten)]
    options: manager::Options,
    #[command(flatten)]
    logging: runtime::logging::Options,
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
    logging: runtime::logging::Options,
}

#[derive(clap::Subcommand)]
enum Role {
    /// Admit members and forward their encrypted packets
    Relay(relay::Options),
    /// Join this host to a network
    Agent(agent::Options),
    /// Show the addresses, relays, peers and routes of the agent on this host; exits with 1 unless it is ready
    Status(agent::inspect::StatusOptions),
    /// Measure the path from the agent on this host to another member; exits with 1 if nothing is answered
    Ping(agent::inspect::PingOptions),
    /// Remove the routes and rules that a crashed agent has left to keep traffic from leaking
    Cleanup(agent::CleanupOptions),
    /// Ask a running role whether it is ready, and print what it waits for
    Ready(runtime::probe::Options),
    /// Serve Kubernetes Services on this node, beside kube-proxy or in its place, and let its pods reach published ones
    Node(node::Options),
    /// Carry members' connections to the Kubernetes Services that VPCServices refer to
    Gateway(gateway::Options),
}

/// Runs `vpc-manager` with this process's arguments.
pub fn manager_main() -> ExitCode {
    let Manager { command, options, logging } = command_line::variables::parse();
    match command {
        None => runtime::run(&logging, manager::run(options)),
        Some(ManagerCommand::RemoveFinalizers) => runtime::run(&logging, manager::remove_finalizers()),
    }
}

/// Runs `vpc-dataplane` with this process's arguments.
pub fn dataplane_main() -> ExitCode {
    let Dataplane { role, logging } = command_line::variables::parse();
    match role {
        Role::Relay(options) => runtime::run(&logging, relay::run(options)),
        Role::Agent(options) => runtime::run(&logging, agent::run(options)),
        Role::Status(options) => command_line::output::run(agent::inspect::status(options)),
        Role::Ping(options) => command_line::output::run(agent::inspect::ping(options)),
        Role::Cleanup(options) => runtime::run(&logging, agent::clean_up(&options.network)),
        Role::Ready(options) => runtime::probe::run(&options),
        Role::Node(options) => runtime::run(&logging, node::run(options)),
        Role::Gateway(options) => runtime::run(&logging, gateway::run(options)),
    }
}

/// Runs `kubectl-vpc` with this process's arguments.
pub fn plugin_main() -> ExitCode {
    cli::main()
}
