//! Parses the forwarded and exposed ports in an agent's flags and a pod's annotations. It does no I/O.

use std::{net::Ipv4Addr, str::FromStr};

use anyhow::{Context, bail};
use vpc_types::{names::HostPort, transport};

use super::flags::ListenAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Forward {
    pub local: ListenAddr,
    pub to: HostPort,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Exposure {
    pub port: u16,
    pub only: Option<Protocol>,
}

impl FromStr for Forward {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        const FORM: &str = "expected [ADDR:]PORT=NAME:PORT[/udp], such as 5432=db.demo.vpc.internal:5432";
        let (local, rest) = text.trim().split_once('=').context(FORM)?;
        let (to, protocol) = split_protocol(rest)?;
        let local = local.parse().map(on_loopback).or_else(|_| local.parse()).ok().context(FORM)?;
        let to = to.parse().ok().context(FORM)?;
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

impl From<Protocol> for transport::Protocol {
    fn from(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Tcp => Self::Tcp,
            Protocol::Udp => Self::Udp,
        }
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

pub fn on_loopback(port: u16) -> ListenAddr {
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
}
