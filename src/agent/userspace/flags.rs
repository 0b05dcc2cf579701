//! The settings of userspace mode, and the command-line flags that give them.

use std::{collections::HashMap, str::FromStr};

use anyhow::ensure;
pub use vpc_command_line::ports::{Forward, Protocol};
use vpc_command_line::{
    flags::ListenAddr,
    ports::{Exposure, on_loopback},
};

use super::local_server::Reach;

const PROXY_PORT: u16 = 1080;

#[derive(clap::Args, Debug, Default)]
pub struct Flags {
    /// Use no TUN device and no capability: programs reach the network through a proxy and forwarded ports
    #[arg(long = "userspace", env = "VPC_USERSPACE")]
    enabled: bool,
    /// With --userspace: serves the SOCKS5 and HTTP proxy to every user [default: 127.0.0.1:1080 for this user only; none with --forward or --expose]
    #[arg(long, env = "VPC_SOCKS_ADDR", value_name = "ADDR")]
    socks_addr: Option<ListenAddr>,
    /// With --userspace: carries a local port to a name or address, for this user only unless ADDR is given; may be repeated
    #[arg(long, env = "VPC_FORWARD", value_delimiter = ',', value_name = "[ADDR:]PORT=NAME:PORT[/udp]")]
    forward: Vec<ForwardFlag>,
    /// With --userspace: lets members reach this port of this host; may be repeated
    #[arg(long, env = "VPC_EXPOSE", value_delimiter = ',', value_name = "PORT[/tcp|/udp]")]
    expose: Vec<Exposure>,
    /// As --expose, but not to a server that listens only on loopback; for a pod's declared ports
    #[arg(long, env = "VPC_EXPOSE_DECLARED", value_delimiter = ',', value_name = "PORT[/tcp|/udp]")]
    expose_declared: Vec<Exposure>,
    /// With --userspace: be the sidecar of a managed Proxy's Envoy, and sign callers' identities with this key; the manager sets it
    #[arg(long, env = "VPC_ENVOY_IDENTITY_KEY", value_name = "FILE", conflicts_with_all = ["socks_addr", "forward", "expose", "expose_declared"])]
    envoy_identity_key: Option<std::path::PathBuf>,
    /// With --userspace: use the packet loop of macOS and Windows, which needs no BPF and has no offloads
    #[arg(long, env = "VPC_PORTABLE_IO")]
    portable_io: bool,
}

#[derive(Clone, Debug)]
pub(super) struct ForwardFlag {
    pub forward: Forward,
    /// This is set if the flag names a listen address, in which case the port serves every user.
    pub has_address: bool,
}

impl FromStr for ForwardFlag {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let has_address = text.split('=').next().is_some_and(|local| local.contains(':'));
        Ok(Self { forward: text.parse()?, has_address })
    }
}

pub type Exposed = HashMap<(Protocol, u16), Reach>;

#[derive(Clone, Default)]
pub struct Config {
    pub(super) proxy: Option<ListenAddr>,
    /// Whether the user has chosen the proxy's address, in which case it serves every user.
    pub(super) has_proxy_address: bool,
    pub(super) forwards: Vec<ForwardFlag>,
    pub(super) exposed: Exposed,
    pub(super) is_sidecar: bool,
    pub(super) has_portable_io: bool,
    /// This is set for the sidecar of a managed Proxy.
    pub envoy_identity_key: Option<std::path::PathBuf>,
}

impl Flags {
    /// Returns `None` without `--userspace`.
    pub fn config(&self, is_sidecar: bool) -> anyhow::Result<Option<Config>> {
        let given = [
            ("--socks-addr", self.socks_addr.is_some()),
            ("--forward", !self.forward.is_empty()),
            ("--expose", !self.expose.is_empty()),
            ("--expose-declared", !self.expose_declared.is_empty()),
            ("--portable-io", self.portable_io),
            ("--envoy-identity-key", self.envoy_identity_key.is_some()),
        ];
        for (flag, is_given) in given {
            ensure!(self.enabled || !is_given, "{flag} works only in userspace mode: add --userspace, or leave it out");
        }
        Ok(self.enabled.then(|| Config {
            proxy: self.proxy(),
            has_proxy_address: self.socks_addr.is_some(),
            forwards: self.forward.clone(),
            exposed: self.exposed(is_sidecar),
            is_sidecar,
            has_portable_io: self.portable_io,
            envoy_identity_key: self.envoy_identity_key.clone(),
        }))
    }

    fn proxy(&self) -> Option<ListenAddr> {
        let has_ports = !(self.forward.is_empty() && self.expose.is_empty() && self.expose_declared.is_empty());
        self.socks_addr.or((!has_ports && self.envoy_identity_key.is_none()).then_some(on_loopback(PROXY_PORT)))
    }

    fn exposed(&self, is_sidecar: bool) -> Exposed {
        let named = if is_sidecar { Reach::Loopback } else { Reach::LoopbackFromAnySource };
        let mut exposed = Exposed::new();
        for (exposures, reach) in [(&self.expose_declared, Reach::OwnAddress), (&self.expose, named)] {
            for Exposure { port, only } in exposures {
                let protocols = only.map_or(vec![Protocol::Tcp, Protocol::Udp], |only| vec![only]);
                exposed.extend(protocols.into_iter().map(|protocol| ((protocol, *port), reach)));
            }
        }
        exposed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_only_forwarded_or_exposed_ports_there_is_no_proxy() {
        let forwarding = Flags { forward: vec!["80=[fd00::2]:80".parse().unwrap()], ..Flags::default() };
        let exposing = Flags { expose: vec!["80".parse().unwrap()], ..Flags::default() };
        assert_eq!([&forwarding, &exposing].map(Flags::proxy), [None; 2]);
        assert!(!forwarding.forward[0].has_address && ":80=web:80".parse::<ForwardFlag>().unwrap().has_address);
        assert_eq!(Flags::default().proxy(), Some(on_loopback(1080)));
        assert_eq!(Flags { socks_addr: Some(on_loopback(9)), ..exposing }.proxy(), Some(on_loopback(9)));
    }

    #[test]
    fn a_bare_port_is_exposed_for_both_protocols() {
        let expose = ["80", "53/udp", "22/TCP"].map(|text| text.parse().unwrap()).to_vec();
        let flags = Flags { expose, ..Flags::default() };
        let expected = [(Protocol::Tcp, 80), (Protocol::Udp, 80), (Protocol::Udp, 53), (Protocol::Tcp, 22)];
        assert_eq!(flags.exposed(true), expected.map(|port| (port, Reach::Loopback)).into());
        assert!(flags.config(false).is_err());
        for text in ["", "0", "65536", "http", "80/", "80-90"] {
            assert!(text.parse::<Exposure>().is_err(), "{text}");
        }
    }
}
