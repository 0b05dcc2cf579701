//! The settings of one member. An agent takes them from its flags, and a gateway or a node builds its own.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use vpc_command_line::{
    flags::{ListenAddr, default_threads},
    state_home,
};
use vpc_platform::process;
use vpc_types::{
    labels::{self, Labels},
    names::{HostPort, label_from_hostname},
};

use super::{health::Check, routes::RouteOptions, userspace};

const MAX_DEFAULT_THREADS: usize = 4;

#[derive(Clone)]
pub struct Config {
    pub network: String,
    pub relays: Vec<HostPort>,
    pub credential_files: CredentialFiles,
    pub declared: Declared,
    pub mode: ModeConfig,
    /// If this is `None`, the state is kept in this user's default place.
    pub state_dir: Option<PathBuf>,
    pub routing: RouteOptions,
    /// Whether a router hides its clients' addresses behind its own.
    pub masquerades: bool,
    /// The check, and the interval between its runs.
    pub health_check: Option<(Check, Duration)>,
    pub drain_timeout: Duration,
    pub dns_addr: Option<ListenAddr>,
    pub host_dns: HostDnsMode,
    pub allows_direct_paths: bool,
    pub udp_offload: bool,
    /// The number of packet threads. `None` gives each core one.
    pub threads: Option<usize>,
}

#[derive(Clone)]
pub struct CredentialFiles {
    pub token: TokenFile,
    pub ca: PathBuf,
    /// Only a sidecar has this file, in which the kubelet keeps its pod's labels.
    pub pod_labels: Option<PathBuf>,
}

#[derive(Clone)]
pub enum TokenFile {
    Given(PathBuf),
    /// The token is that of the login in this state directory.
    Login(PathBuf),
}

/// What the member declares about itself when it joins. The relay validates it again.
#[derive(Clone)]
pub struct Declared {
    pub name: String,
    pub labels: Labels,
    pub zone: Option<String>,
    pub node_name: Option<String>,
}

/// How programs' packets reach the member.
#[derive(Clone)]
pub enum ModeConfig {
    Tun { offload: bool },
    Userspace(userspace::Config),
}

/// What the member does to its host's DNS settings in TUN mode.
#[derive(Clone, Copy, PartialEq)]
pub enum HostDnsMode {
    /// It registers beside the host's own servers.
    Register,
    /// It becomes the only server in /etc/resolv.conf, as a container needs.
    SoleServer,
    Untouched,
}

impl Config {
    /// Returns the settings of a member that has no routes and no health check, and does not drain.
    pub fn new(
        network: &str,
        relays: Vec<HostPort>,
        credential_files: CredentialFiles,
        declared: Declared,
        mode: ModeConfig,
    ) -> Self {
        Self {
            network: network.to_owned(),
            relays,
            credential_files,
            declared,
            mode,
            state_dir: None,
            routing: RouteOptions::default(),
            masquerades: true,
            health_check: None,
            drain_timeout: Duration::ZERO,
            dns_addr: None,
            host_dns: HostDnsMode::Register,
            allows_direct_paths: true,
            udp_offload: true,
            threads: None,
        }
    }

    pub(super) fn threads(&self) -> usize {
        self.threads.unwrap_or_else(|| default_threads(MAX_DEFAULT_THREADS))
    }

    pub(super) fn is_userspace(&self) -> bool {
        matches!(self.mode, ModeConfig::Userspace(_))
    }

    /// Says how to get a new session. An exit node's client has no internet meanwhile, so it must stop first.
    pub(super) fn way_to_log_in(&self) -> String {
        let login = format!("run `vpc-dataplane login --network {}`", self.network);
        match &self.credential_files.token {
            TokenFile::Given(path) => format!("put a new token into {}", path.display()),
            TokenFile::Login(_) if self.routing.exit_node.is_some() && !self.is_userspace() => {
                format!("stop the agent, {login}, and start it again")
            }
            TokenFile::Login(_) => login,
        }
    }

    /// After a crash or a restart, an exit node's client has no internet until it has joined again.
    pub(super) fn explain_closed_routes(&self, error: anyhow::Error) -> anyhow::Error {
        if self.routing.exit_node.is_none() || self.is_userspace() {
            return error;
        }
        let cure = format!("run `vpc-dataplane cleanup --network {}` first", self.network);
        anyhow::anyhow!("{error:#}; if an earlier agent has left this host without internet, {cure}")
    }

    pub(super) fn is_sole_dns_server(&self) -> bool {
        self.host_dns == HostDnsMode::SoleServer
    }

    pub(super) fn state_dir(&self) -> anyhow::Result<PathBuf> {
        state_dir(self.state_dir.clone(), &self.network)
    }
}

pub fn state_dir(given: Option<PathBuf>, network: &str) -> anyhow::Result<PathBuf> {
    let chosen = given.or_else(|| Some(state_home::of_this_user()?.join(network)));
    chosen.context("there is no home directory to keep the key in: pass --state-dir")
}

impl Declared {
    /// Checks the values of `--name` and `--label`. The name defaults to the host's.
    pub fn new(name: Option<&str>, pairs: &[(String, String)]) -> anyhow::Result<Self> {
        let from_host = || label_from_hostname(&process::host_name()?);
        let name = name.map(str::to_owned).or_else(from_host);
        let name = name.context("the host name gives no usable name: pass --name")?;
        let mut labels = Labels::new();
        for (key, value) in pairs {
            let earlier = labels.insert(key.clone(), value.clone());
            ensure!(earlier.is_none_or(|earlier| earlier == *value), "--label {key} has two values: give one");
        }
        labels::check_declared(&labels).context("--label")?;
        Ok(Self { name, labels, zone: None, node_name: None })
    }
}

impl ModeConfig {
    /// Returns userspace mode with no proxy and no port for local programs.
    pub fn userspace() -> Self {
        Self::Userspace(userspace::Config::default())
    }
}
