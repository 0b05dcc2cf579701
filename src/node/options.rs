//! Defines and parses the flags of `vpc-dataplane node`.

use std::time::Duration;

use anyhow::{Context, ensure};
use hyper::Uri;
use ipnet::IpNet;
use vpc_command_line::flags::{ListenAddr, parse_duration};
use vpc_types::names::is_dns_name;

/// The port on which cloud load balancers check a node's health.
const HEALTH_PORT: u16 = 10256;
const MAX_INTERFACE_NAME: usize = 15;

#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// The name of this host's Node
    #[arg(long, env = "VPC_NODE_NAME", value_name = "NAME", value_parser = parse_node_name)]
    #[arg(required_unless_present = "cleanup", default_value_if("cleanup", "true", "none"), required = false)]
    pub node_name: String,
    /// Which Services to serve
    #[arg(long, env = "VPC_SERVICES", default_value = "labelled")]
    pub services: Services,
    /// The API server's own address, for when nothing serves the Service `kubernetes` yet
    #[arg(long, env = "VPC_API_SERVER", value_name = "URL", value_parser = parse_server)]
    pub api_server: Option<Uri>,
    /// Serves /livez, /healthz, /readyz and /metrics
    #[arg(long, env = "VPC_ADMIN_ADDR", value_name = "ADDR")]
    pub admin_addr: Option<ListenAddr>,
    /// Serves /livez and /healthz, for load balancers [default: :10256 with --services all]
    #[arg(long, env = "VPC_HEALTH_ADDR", value_name = "ADDR")]
    health_addr: Option<ListenAddr>,
    /// If the last process still holds --admin-addr, how long to wait for it to end; nothing on the host changes before
    #[arg(long, env = "VPC_TAKEOVER_TIMEOUT", default_value = "0s", value_name = "DURATION", value_parser = parse_duration)]
    pub takeover_timeout: Duration,
    /// Packets from this range are from pods; may be repeated
    #[arg(long, env = "VPC_POD_CIDR", value_name = "CIDR", value_delimiter = ',', value_parser = parse_range, group = "pods")]
    pub pod_cidr: Vec<IpNet>,
    /// Packets from the Node's spec.podCIDRs are from pods
    #[arg(long, env = "VPC_POD_CIDR_FROM_NODE", group = "pods")]
    pub pod_cidr_from_node: bool,
    /// Packets from this interface are from pods; a final * matches any ending
    #[arg(long, env = "VPC_POD_INTERFACE", value_name = "NAME", value_parser = parse_interface, group = "pods")]
    pub pod_interface: Option<String>,
    /// Masquerade all traffic to cluster IPs, also that of pods
    #[arg(long, env = "VPC_MASQUERADE_ALL")]
    pub masquerade_all: bool,
    /// Serve node ports on this host's addresses in this range; may be repeated [default: the Node's primary addresses]
    #[arg(long, env = "VPC_NODE_PORT_CIDR", value_name = "CIDR", value_delimiter = ',', value_parser = parse_range)]
    pub node_port_cidr: Vec<IpNet>,
    /// Set the whole host's conntrack limits and timeouts as kube-proxy does
    #[arg(long, env = "VPC_TUNE_CONNTRACK")]
    pub tune_conntrack: bool,
    /// Remove the rules, and exit
    #[arg(long, env = "VPC_CLEANUP")]
    pub cleanup: bool,
    /// Check the flags and that the API server lists all that is needed, change nothing, and exit
    #[arg(long, env = "VPC_CHECK", conflicts_with = "cleanup")]
    pub check: bool,
    #[command(flatten)]
    pub networks: super::networks::Options,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum Services {
    /// Those labelled service.kubernetes.io/service-proxy-name=vpc-operator, beside kube-proxy
    Labelled,
    /// Also those without that label, in place of kube-proxy
    All,
}

impl Options {
    /// Returns the address for health checks. There is no default beside kube-proxy, which holds the usual port.
    pub(super) fn health_addr(&self) -> Option<ListenAddr> {
        self.health_addr.or((self.services == Services::All).then_some(ListenAddr::Everywhere(HEALTH_PORT)))
    }
}

/// Parses a node name and converts it to lower case, as the kubelet does with its host name.
pub(super) fn parse_node_name(text: &str) -> anyhow::Result<String> {
    let name = text.trim().to_ascii_lowercase();
    ensure!(is_dns_name(&name), "expected a name as `kubectl get nodes` shows it");
    Ok(name)
}

pub(super) fn parse_server(text: &str) -> anyhow::Result<Uri> {
    let url = text.parse::<Uri>().ok().filter(|url| url.scheme_str() == Some("https") && url.host() != Some(""));
    url.context("expected https://HOST:PORT")
}

pub(super) fn parse_range(text: &str) -> anyhow::Result<IpNet> {
    text.trim().parse().ok().as_ref().map(IpNet::trunc).context("expected a range such as 10.244.0.0/16")
}

pub(super) fn parse_interface(text: &str) -> anyhow::Result<String> {
    let name = text.strip_suffix('*').unwrap_or(text);
    let is_name =
        (1..=MAX_INTERFACE_NAME).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_graphic() && c != b'*');
    ensure!(is_name, "expected an interface's name, such as cni0, or a prefix, such as cali*");
    Ok(text.to_owned())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        options: Options,
    }

    fn parse(flags: &str) -> Result<Options, String> {
        let parsed = Command::try_parse_from(["node"].into_iter().chain(flags.split_whitespace()));
        parsed.map(|command| command.options).map_err(|error| error.to_string())
    }

    #[test]
    fn the_health_port_is_taken_only_in_place_of_kube_proxy() {
        assert_eq!(parse("--node-name a").unwrap().health_addr(), None);
        assert_eq!(parse("--node-name a --services all").unwrap().health_addr(), Some(ListenAddr::Everywhere(10256)));
        assert_eq!(parse("--node-name a --health-addr :9").unwrap().health_addr(), Some(ListenAddr::Everywhere(9)));
    }

    #[test]
    fn bad_flags_are_refused_with_what_is_expected() {
        assert!(parse("--cleanup").unwrap().cleanup);
        assert_eq!(parse("--node-name Node-1.Example").unwrap().node_name, "node-1.example");
        for (flags, complaint) in [
            ("", "--node-name"),
            ("--node-name a,b", "kubectl get nodes"),
            ("--node-name a --api-server 10.0.0.1:6443", "https://"),
            ("--node-name a --api-server http://10.0.0.1", "https://"),
            ("--node-name a --pod-cidr 10.0.0.1", "a range"),
            ("--node-name a --pod-interface *", "an interface"),
            ("--node-name a --pod-interface sixteen-letters-x", "an interface"),
            ("--node-name a --pod-interface cni0 --pod-cidr-from-node", "cannot be used with"),
        ] {
            assert!(parse(flags).unwrap_err().contains(complaint), "{flags}: {}", parse(flags).unwrap_err());
        }
    }
}
