//! The flags of userspace mode. Pure.

use std::{collections::HashSet, net::Ipv4Addr, str::FromStr};

use anyhow::{Context, bail, ensure};

use super::destination::Destination;
use crate::{overlay::names::HostPort, process::flags::ListenAddr};

const PROXY_PORT: u16 = 1080;

#[derive(clap::Args, Clone, Debug)]
pub struct Flags {
    /// Use no TUN device and no capability: programs reach the network through a proxy and forwarded ports
    #[arg(long = "userspace", env = "VPC_USERSPACE")]
    pub enabled: bool,
    /// With --userspace: serves the SOCKS5 and HTTP proxy [default: 127.0.0.1:1080]
    #[arg(long, env = "VPC_SOCKS_ADDR", value_name = "ADDR")]
    socks_addr: Option<ListenAddr>,
    /// With --userspace: carries a local port to a name or address; may be repeated
    #[arg(long, env = "VPC_FORWARD", value_delimiter = ',', value_name = "[ADDR:]PORT=NAME:PORT[/udp]")]
    pub(super) forward: Vec<Forward>,
    /// With --userspace: lets members reach this port on loopback; may be repeated
    #[arg(long, env = "VPC_EXPOSE", value_delimiter = ',', value_name = "PORT[/tcp|/udp]")]
    expose: Vec<Exposure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
}

pub type Exposed = HashSet<(Protocol, u16)>;

#[derive(Clone, Debug, PartialEq)]
pub struct Forward {
    pub local: ListenAddr,
    pub to: Destination,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Exposure {
    port: u16,
    only: Option<Protocol>,
}

impl Flags {
    pub fn check(&self) -> anyhow::Result<()> {
        let given = [
            ("--socks-addr", self.socks_addr.is_some()),
            ("--forward", !self.forward.is_empty()),
            ("--expose", !self.expose.is_empty()),
        ];
        for (flag, is_given) in given {
            ensure!(self.enabled || !is_given, "{flag} works only in userspace mode: add --userspace, or leave it out");
        }
        Ok(())
    }

    pub(super) fn proxy(&self) -> ListenAddr {
        self.socks_addr.unwrap_or(on_loopback(PROXY_PORT))
    }

    pub(super) fn exposed(&self) -> Exposed {
        let both = |protocol| {
            let exposures =
                self.expose.iter().filter(move |exposure| exposure.only.is_none_or(|only| only == protocol));
            exposures.map(move |exposure| (protocol, exposure.port))
        };
        [Protocol::Tcp, Protocol::Udp].into_iter().flat_map(both).collect()
    }
}

impl FromStr for Forward {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        const FORM: &str = "expected [ADDR:]PORT=NAME:PORT[/udp], such as 5432=db.demo.vpc.internal:5432";
        let (local, rest) = text.trim().split_once('=').context(FORM)?;
        let (to, protocol) = split_protocol(rest)?;
        let local = local.parse().map(on_loopback).or_else(|_| local.parse()).ok().context(FORM)?;
        let to: HostPort = to.parse().ok().context(FORM)?;
        let (host, port) = to.parts();
        let to = Destination::new(host, port).context(FORM)?;
        Ok(Self { local, to, protocol: protocol.unwrap_or(Protocol::Tcp) })
    }
}

impl FromStr for Exposure {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (port, only) = split_protocol(text.trim())?;
        let port = port.parse().ok().filter(|port| *port != 0);
        Ok(Self { port: port.context("expected a port from 1 to 65535, such as 8080 or 53/udp")?, only })
    }
}

fn split_protocol(text: &str) -> anyhow::Result<(&str, Option<Protocol>)> {
    let Some((rest, protocol)) = text.split_once('/') else { return Ok((text, None)) };
    match protocol.to_ascii_lowercase().as_str() {
        "tcp" => Ok((rest, Some(Protocol::Tcp))),
        "udp" => Ok((rest, Some(Protocol::Udp))),
        _ => bail!("only /tcp or /udp may follow the port"),
    }
}

fn on_loopback(port: u16) -> ListenAddr {
    ListenAddr::At((Ipv4Addr::LOCALHOST, port).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forward_is_tcp_on_loopback_unless_it_says_otherwise() {
        let read = |text: &str| text.parse().map(|f: Forward| format!("{} {} {:?}", f.local, f.to, f.protocol));
        assert_eq!(read("80=Web:8080").unwrap(), "127.0.0.1:80 web:8080 Tcp");
        assert_eq!(read("[::1]:53=[fd00::2]:53/udp").unwrap(), "[::1]:53 [fd00::2]:53 Udp");
        for text in ["", "80", "80=web", "80=web:0", "70000=web:80", "web:80=web:80", "80=web:80/sctp", "80=a b:80"] {
            assert!(read(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_bare_port_is_exposed_for_both_protocols() {
        let expose = ["80", "53/udp", "22/TCP"].map(|text| text.parse().unwrap()).to_vec();
        let flags = Flags { enabled: false, socks_addr: None, forward: Vec::new(), expose };
        let expected = [(Protocol::Tcp, 80), (Protocol::Udp, 80), (Protocol::Udp, 53), (Protocol::Tcp, 22)];
        assert_eq!(flags.exposed(), expected.into());
        assert!(flags.check().is_err());
        for text in ["", "0", "65536", "http", "80/", "80-90"] {
            assert!(text.parse::<Exposure>().is_err(), "{text}");
        }
    }
}
