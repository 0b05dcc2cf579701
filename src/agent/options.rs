//! The agent's command-line flags, and their conversion to a `Config`.

use std::{
    env,
    ffi::OsString,
    net::IpAddr,
    path::{self, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::error::ErrorKind;
use ipnet::IpNet;
use vpc_command_line::{
    flags::{ListenAddr, parse_duration, parse_interval, parse_threads},
    variables,
};
use vpc_platform::IS_LINUX;
use vpc_protocol::control::MAX_ROUTES;
use vpc_runtime::logging;
use vpc_types::{
    address::{is_default, parse_route},
    domain::DomainPattern,
    join_link::JoinLink,
    labels,
    names::{HostPort, parse_dns_label, parse_dns_name},
};

use super::{
    config::{self, Config, CredentialFiles, Declared, HostDnsMode, ModeConfig, TokenFile},
    health::Check,
    link::{self, Start},
    login::Flow,
    pod,
    routes::RouteOptions,
    userspace,
};

#[derive(clap::Args, Debug)]
pub struct Options {
    /// The link from `kubectl vpc invite`, in place of --network, --relay and --ca-file. Without --token-file it logs you in. Later starts repeat this one's flags
    #[arg(long, env = "VPC_JOIN", value_name = "LINK", conflicts_with = "ca_file")]
    join: Option<JoinLink>,
    /// How to log in [default: in the browser, if this session has one]
    #[arg(long, env = "VPC_LOGIN_WITH", value_name = "WAY")]
    login_with: Option<Flow>,
    /// Whether the flags include an earlier start's.
    #[arg(skip)]
    is_repeated: bool,
    /// The VPCNetwork to join
    #[arg(long, env = "VPC_NETWORK", value_parser = parse_dns_label)]
    network: Option<String>,
    /// A relay, or a load balancer in front of some, from which the others are learned; several are tried in order
    #[arg(long, env = "VPC_RELAY", num_args = 1.., value_delimiter = ',', value_name = "HOST:PORT")]
    relay: Vec<HostPort>,
    /// Holds the key token of the network's or a TunnelNode's Secret, a pod's projected token, or an identity provider's; read again for every connection
    #[arg(long, env = "VPC_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Holds the key ca.crt of the same Secret
    #[arg(long, env = "VPC_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// This member is NAME.member.NETWORK.vpc.internal [default: the host name]
    #[arg(long, env = "VPC_NAME", value_parser = parse_dns_label)]
    name: Option<String>,
    /// A label for VPCServices to select; may be repeated
    #[arg(long, env = "VPC_LABEL", value_delimiter = ',', value_name = "KEY=VALUE", value_parser = labels::parse_pair)]
    label: Vec<(String, String)>,
    /// With a pod's token: its labels from the downward API, of which it gets those that the network allows
    #[arg(long, env = "VPC_POD_LABELS_FILE", value_name = "FILE")]
    pod_labels_file: Option<PathBuf>,
    /// Route this range for the network, or with 0.0.0.0/0 or ::/0 be an exit node; may be repeated
    #[arg(long, env = "VPC_ROUTE", value_delimiter = ',', value_name = "CIDR", value_parser = parse_route)]
    route: Vec<IpNet>,
    /// Resolve this name for the network, and carry its connections; *.example.com covers all below that; may be repeated
    #[arg(long, env = "VPC_ROUTE_DOMAIN", value_delimiter = ',', value_name = "NAME")]
    route_domain: Vec<DomainPattern>,
    /// With --route: hosts there see the client's own address, need a route back to it, and may call members
    #[arg(long, env = "VPC_NO_MASQUERADE", requires = "route")]
    no_masquerade: bool,
    /// Reach the ranges and names that other members route
    #[arg(long, env = "VPC_ACCEPT_ROUTES")]
    accept_routes: bool,
    /// Send all traffic for public addresses, and all DNS queries, through the member of this name, and none while that is lost
    #[arg(long, env = "VPC_EXIT_NODE", value_name = "NAME", value_parser = parse_dns_name)]
    exit_node: Option<String>,
    /// In a pod with --exit-node: a public range of its cluster's Services or pods, which stays outside; may be repeated
    #[arg(long, env = "VPC_CLUSTER_CIDR", value_delimiter = ',', value_name = "CIDR", value_parser = parse_route)]
    cluster_cidr: Vec<IpNet>,
    /// For services that prefer nearby members [default: the pod's label topology.kubernetes.io/zone]
    #[arg(long, env = "VPC_ZONE", value_parser = labels::parse_zone)]
    zone: Option<String>,
    /// For services that prefer members on the client's node
    #[arg(long, env = "VPC_NODE_NAME", value_name = "NAME", value_parser = parse_dns_name)]
    node_name: Option<String>,
    /// This member gets a service's connections only while tcp://HOST:PORT connects, or http://HOST:PORT/PATH answers 2xx or 3xx
    #[arg(long, env = "VPC_HEALTH_CHECK", value_name = "URL")]
    health_check: Option<Check>,
    /// From one health check to the next. Two failures in a row make the member not ready
    #[arg(long, env = "VPC_HEALTH_CHECK_INTERVAL", default_value = "2s", value_name = "DURATION", value_parser = parse_interval)]
    health_check_interval: Duration,
    /// On SIGTERM, how long connections from other members may take to finish
    #[arg(long, env = "VPC_DRAIN_TIMEOUT", default_value = "30s", value_name = "DURATION", value_parser = parse_duration)]
    drain_timeout: Duration,
    /// Keeps this member's key, and so its address [default: /var/lib/vpc-operator/NETWORK for root, else under ~/.local/state, or %LOCALAPPDATA% on Windows]
    #[arg(long, env = "VPC_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Serves DNS over UDP and TCP [default: port 53 of the network's DNS address, such as 198.19.0.1]
    #[arg(long, env = "VPC_DNS_ADDR", value_name = "ADDR")]
    dns_addr: Option<ListenAddr>,
    /// For containers: be the only nameserver in /etc/resolv.conf while running
    #[arg(long, env = "VPC_EDIT_RESOLV_CONF", conflicts_with = "enabled")]
    edit_resolv_conf: bool,
    /// Leave this host's DNS settings alone; your own resolver then forwards the network's domain to the agent
    #[arg(long, env = "VPC_NO_HOST_DNS", conflicts_with = "edit_resolv_conf")]
    no_host_dns: bool,
    /// Serves /livez, /readyz and /metrics
    #[arg(long, env = "VPC_ADMIN_ADDR", value_name = "ADDR")]
    pub(super) admin_addr: Option<ListenAddr>,
    /// Always go through a relay, and show this host's addresses to no other member
    #[arg(long, env = "VPC_NO_DIRECT")]
    no_direct: bool,
    /// How many threads move packets, each for its share of the peers [default: one for each core, up to 4]
    #[arg(long, env = "VPC_THREADS", value_name = "COUNT", value_parser = parse_threads, conflicts_with = "portable_io")]
    threads: Option<usize>,
    /// Turn off the TUN device's checksum and segmentation offloads
    #[arg(long, env = "VPC_NO_TUN_OFFLOAD")]
    no_tun_offload: bool,
    /// Turn off UDP GSO and GRO
    #[arg(long, env = "VPC_NO_UDP_OFFLOAD")]
    no_udp_offload: bool,
    #[command(flatten)]
    userspace: userspace::Flags,
}

#[derive(clap::Args)]
pub struct CleanupOptions {
    /// The VPCNetwork that the agent had joined
    #[arg(long, env = "VPC_NETWORK", value_parser = parse_dns_label)]
    pub network: String,
}

/// An earlier start's flags followed by this one's, which override them.
#[derive(clap::Parser)]
#[command(name = "vpc-dataplane agent", args_override_self = true)]
struct Repeated {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    _logging: logging::Options,
}

fn typed_flags() -> impl Iterator<Item = OsString> {
    env::args_os().skip_while(|word| word != "agent").skip(1)
}

impl Options {
    /// Adds the flags of the last start with --join, if these do not say what to join. Like clap, it ends the process if
    /// something is missing.
    pub fn completed(self) -> Self {
        let given = [
            ("--network", self.network.is_some()),
            ("--relay", !self.relay.is_empty()),
            ("--token-file", self.token_file.is_some()),
            ("--ca-file", self.ca_file.is_some()),
        ];
        let missing = Vec::from_iter(given.iter().filter(|(_, is_given)| !is_given).map(|(flag, _)| *flag)).join(", ");
        if self.join.is_some() || missing.is_empty() {
            return self;
        }
        let earlier = self.ca_file.is_none().then(|| link::find(self.state_dir.as_deref(), self.network.as_deref()));
        let problem = match earlier.transpose().map(Option::flatten) {
            Ok(Some((state_dir, earlier))) => {
                let flags = earlier.flags.into_iter().map(OsString::from).chain(typed_flags());
                let settled = [format!("--join={}", earlier.link).into(), "--state-dir".into(), state_dir.into()];
                let words = ["agent".into()].into_iter().chain(flags).chain(settled).collect();
                return Self { is_repeated: true, ..variables::parse_from::<Repeated>(words).options };
            }
            Ok(None) => format!("pass --join with the link from `kubectl vpc invite`, or else the required {missing}"),
            Err(error) => format!("{error:#}"),
        };
        clap::Error::raw(ErrorKind::MissingRequiredArgument, problem + "\n").exit()
    }

    pub(super) fn start_with_link(&self) -> anyhow::Result<Option<Start>> {
        let Some(link) = self.join.clone() else { return Ok(None) };
        let mut flags = Vec::from_iter(typed_flags().map(|word| word.to_string_lossy().into_owned()));
        // A later start may be in another working directory.
        for (flag, file) in [("--token-file", &self.token_file), ("--pod-labels-file", &self.pod_labels_file)] {
            flags.extend(file.as_ref().map(path::absolute).transpose()?.map(|it| format!("{flag}={}", it.display())));
        }
        Ok(Some(Start { link, flags: (!self.is_repeated).then_some(flags), flow: self.login_with }))
    }

    /// Returns the network, the relays and the credential, from the link or from their own flags.
    fn destination(&self) -> anyhow::Result<(String, Vec<HostPort>, CredentialFiles)> {
        let (token, pod_labels) = (self.token_file.clone().map(TokenFile::Given), self.pod_labels_file.clone());
        let Some(link) = &self.join else {
            let given = self.network.clone().zip(token).zip(self.ca_file.clone());
            let ((network, token), ca) = given.context("pass --join, or --network, --token-file and --ca-file")?;
            return Ok((network, self.relay.clone(), CredentialFiles { token, ca, pod_labels }));
        };
        if let Some(other) = self.network.as_ref().filter(|network| **network != link.network) {
            anyhow::bail!("--join is for network {}, and --network says {other}: leave one out", link.network);
        }
        let state_dir = config::state_dir(self.state_dir.clone(), &link.network)?;
        let ca = state_dir.join(link::CA_FILE);
        let files = CredentialFiles { token: token.unwrap_or(TokenFile::Login(state_dir)), ca, pod_labels };
        Ok((link.network.clone(), [&self.relay[..], &link.relays].concat(), files))
    }

    pub(super) fn into_config(self) -> anyhow::Result<Config> {
        self.check_system()?;
        let (network, relays, credential_files) = self.destination()?;
        let declared = Declared::new(self.name.as_deref(), &self.label)?;
        let (routing, mode) = (self.routing()?, self.mode()?);
        let zone = self.zone.or(pod::labels(self.pod_labels_file.as_deref())?.remove(labels::ZONE));
        Ok(Config {
            network,
            relays,
            credential_files,
            declared: Declared { zone: zone.filter(|zone| !zone.is_empty()), node_name: self.node_name, ..declared },
            mode,
            state_dir: self.state_dir,
            routing,
            masquerades: !self.no_masquerade,
            health_check: self.health_check.map(|check| (check, self.health_check_interval)),
            drain_timeout: self.drain_timeout,
            dns_addr: self.dns_addr,
            host_dns: match (self.edit_resolv_conf, self.no_host_dns) {
                (true, _) => HostDnsMode::SoleServer,
                (false, true) => HostDnsMode::Untouched,
                (false, false) => HostDnsMode::Register,
            },
            allows_direct_paths: !self.no_direct,
            udp_offload: !self.no_udp_offload,
            threads: self.threads,
        })
    }

    fn check_system(&self) -> anyhow::Result<()> {
        let for_linux = [
            ("--route", !self.route.is_empty()),
            ("--route-domain", !self.route_domain.is_empty()),
            ("--edit-resolv-conf", self.edit_resolv_conf),
            ("--threads", self.threads.is_some()),
            ("--no-tun-offload", self.no_tun_offload),
        ];
        for (flag, is_given) in for_linux {
            ensure!(
                IS_LINUX || !is_given,
                "{flag} needs Linux: on this system the agent runs only with --userspace, and without {flag}"
            );
        }
        Ok(())
    }

    fn mode(&self) -> anyhow::Result<ModeConfig> {
        // All containers of a pod count as one member, whichever users they run as.
        if let Some(config) = self.userspace.config(self.pod_labels_file.is_some())? {
            ensure!(self.route.is_empty(), "--route needs a TUN device: leave out either it or --userspace");
            ensure!(
                self.route_domain.is_empty(),
                "--route-domain needs a TUN device: leave out either it or --userspace"
            );
            ensure!(!self.no_tun_offload, "--no-tun-offload needs a TUN device: leave out either it or --userspace");
            return Ok(ModeConfig::Userspace(config));
        }
        ensure!(IS_LINUX, "a TUN device needs Linux: add --userspace");
        Ok(ModeConfig::Tun { offload: !self.no_tun_offload })
    }

    fn routing(&self) -> anyhow::Result<RouteOptions> {
        ensure!(self.route.len() <= MAX_ROUTES, "--route takes at most {MAX_ROUTES} ranges");
        ensure!(self.route_domain.len() <= MAX_ROUTES, "--route-domain takes at most {MAX_ROUTES} names");
        ensure!(
            self.exit_node.is_none() || self.route_domain.is_empty(),
            "a router for names cannot use an exit node: leave out either --exit-node or --route-domain"
        );
        ensure!(
            self.exit_node.is_none() || !self.route.iter().any(|route| is_default(*route)),
            "an exit node cannot use one: leave out either --exit-node or the default --route"
        );
        let api_server = std::env::var("KUBERNETES_SERVICE_HOST").ok().and_then(|text| text.parse::<IpAddr>().ok());
        let is_in_pod = self.pod_labels_file.is_some() || api_server.is_some() || !self.cluster_cidr.is_empty();
        let cluster = is_in_pod.then(|| self.cluster_cidr.iter().copied().chain(api_server.map(IpNet::from)).collect());
        Ok(RouteOptions {
            subnets: self.accept_routes,
            exit_node: self.exit_node.clone(),
            own: self.route.clone(),
            domains: self.route_domain.clone(),
            cluster,
        })
    }
}
