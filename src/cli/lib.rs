//! Implements `kubectl vpc`. Most commands read a `Snapshot` of the cluster and build their report from it without I/O.

mod activity;
mod ca;
mod complete;
mod connect;
mod device;
mod doctor;
mod flows;
mod graph;
mod invite;
mod join;
mod liveness;
mod member;
mod observer;
mod problem;
mod reach;
mod revoke;
mod session;
mod snapshot;
mod status;
mod terms;
mod ui;
mod users;
mod why;

use std::{env, process::ExitCode};

use clap::Parser;
use vpc_command_line::output;
use vpc_runtime::logging;
use vpc_types::names::{parse_dns_label, parse_dns_name};

use self::session::Session;

/// Shows, joins and diagnoses vpc-operator's networks. It exits with 0 for yes, 1 for no, and 2 if it could not do its work.
#[derive(Parser)]
#[command(name = "kubectl-vpc", bin_name = "kubectl vpc", version)]
pub struct Plugin {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    access: session::Options,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show networks, services, members, devices, policies, Proxies, TunnelNodes and relays, and why any is not ready
    Status(status::Options),
    /// Print the link with which people log in to a network, and jobs join it; it holds no secret
    Invite(invite::Options),
    /// List the people and jobs that have logged in, their machines, and when each was last seen
    Users(users::Options),
    /// Make a bounded TunnelNode, save its credential, and print what to run on the other machine
    Join(join::Options),
    /// Join a network from this machine until Ctrl-C, with a TunnelNode that is then deleted
    Connect(connect::Options),
    /// Add, list and remove phones, routers and other devices that join with the stock WireGuard app
    #[command(subcommand)]
    Device(device::Command),
    /// Print the certificate of the CA that signs for a network's Proxies, for browsers and `curl --cacert`
    Ca {
        /// A VPCNetwork
        #[arg(value_parser = parse_dns_label)]
        network: String,
    },
    /// Say why members are not endpoints of a service; exits with 1 unless it is ready
    Why {
        /// A VPCService
        #[arg(value_parser = parse_dns_name)]
        service: String,
    },
    /// Say whether a member or a pod may open a connection, and by which policy; exits with 1 if not
    CanReach(reach::Options),
    /// Check CRDs, permissions, the leader, pods and their placement, relays, services, Proxies and expiry; exits with 1 if a check fails
    Doctor,
    /// Show recent connections and denials, merged from all relays; the network needs spec.flowLogs.enabled
    Flows(flows::Options),
    /// Open a live, read-only console in the browser, served on loopback with your kubeconfig's rights
    Ui(ui::Options),
    /// Print the topology as Mermaid or DOT
    Graph(graph::Options),
    /// Replace a network's token, which disconnects the members that joined with it
    Rotate {
        /// A VPCNetwork
        #[arg(value_parser = parse_dns_label)]
        network: String,
    },
    /// Delete a TunnelNode, which disconnects its agents for good, with --member bar one member's key, or with --user end a person's sessions
    Revoke(revoke::Options),
    /// Print a shell's completions for `kubectl-vpc`. For `kubectl vpc`, put a link to it named `kubectl_complete-vpc` on PATH
    Completion {
        /// The shell to print them for
        shell: clap_complete::Shell,
    },
}

pub fn main() -> ExitCode {
    if complete::is_asked_by_kubectl() {
        let words = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
        return output::run(complete::answer_kubectl(words));
    }
    let Plugin { command, access } = vpc_command_line::variables::parse();
    logging::init_warnings();
    output::run(async {
        let session = Session::open(&access);
        match command {
            Command::Status(options) => status::run(&session.await?, &options).await,
            Command::Invite(options) => invite::run(&session.await?, options).await,
            Command::Users(options) => users::run(&session.await?, &options).await,
            Command::Join(options) => join::run(&session.await?, options).await,
            Command::Connect(options) => connect::run(&session.await?, options).await,
            Command::Device(command) => device::run(&session.await?, command).await,
            Command::Ca { network } => ca::run(&session.await?, &network).await,
            Command::Why { service } => why::run(&session.await?, &service).await,
            Command::CanReach(options) => reach::run(&session.await?, &options).await,
            Command::Doctor => doctor::run(&session.await?).await,
            Command::Flows(options) => flows::run(&session.await?, &options).await,
            Command::Ui(options) => ui::run(&session.await?, &options).await,
            Command::Graph(options) => graph::run(&session.await?, &options).await,
            Command::Rotate { network } => revoke::rotate(&session.await?, &network).await,
            Command::Revoke(options) => revoke::run(&session.await?, &options).await,
            Command::Completion { shell } => complete::print_script(shell),
        }
    })
}
