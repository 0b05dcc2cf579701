//! Parses the flag values that several roles share.

use std::{
    fmt, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, ensure};
use jiff::{SignedDuration, Span, SpanRelativeTo};
use socket2::{Domain, Socket, Type};
use vpc_platform::socket_options;

/// This limit keeps arithmetic on durations and instants from overflowing.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub fn parse_duration(text: &str) -> anyhow::Result<Duration> {
    // As in Go, only zero needs no unit.
    let with_days = |span: Span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok();
    let parsed = if text == "0" { Some(SignedDuration::ZERO) } else { text.parse().ok().and_then(with_days) };
    let parsed = parsed.and_then(|parsed| Duration::try_from(parsed).ok());
    parsed
        .filter(|parsed| *parsed <= LONGEST)
        .context("expected a duration such as 40s, 1m30s or 3d, of at most ten years")
}

pub fn parse_interval(text: &str) -> anyhow::Result<Duration> {
    let interval = parse_duration(text)?;
    ensure!(interval >= Duration::from_millis(10), "must be at least 10ms");
    Ok(interval)
}

/// Parses a duration of at least 1 s, because certificates and tokens count in whole seconds.
pub fn parse_lifetime(text: &str) -> anyhow::Result<Duration> {
    let lifetime = parse_duration(text)?;
    ensure!(lifetime >= Duration::from_secs(1), "must be at least 1s");
    Ok(lifetime)
}

pub fn parse_threads(text: &str) -> anyhow::Result<usize> {
    text.parse().ok().filter(|count| (1..=64).contains(count)).context("expected a number from 1 to 64")
}

/// Returns the number of cores that this process may use, up to `most`.
pub fn default_threads(most: usize) -> usize {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().min(most))
}

/// A listen address, written as `IP:PORT`, or as `:PORT` for all IPv4 and IPv6 addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ListenAddr {
    Everywhere(u16),
    At(SocketAddr),
}

impl ListenAddr {
    pub fn port(self) -> u16 {
        match self {
            Self::Everywhere(port) => port,
            Self::At(address) => address.port(),
        }
    }

    pub fn tcp(self) -> io::Result<tokio::net::TcpListener> {
        let socket = self.bind(Type::STREAM)?;
        socket.listen(4096)?;
        tokio::net::TcpListener::from_std(socket.into())
    }

    pub fn udp(self) -> io::Result<std::net::UdpSocket> {
        self.bind(Type::DGRAM).map(Into::into)
    }

    fn bind(self, kind: Type) -> io::Result<Socket> {
        let open = |address: SocketAddr| Socket::new(Domain::for_address(address), kind, None).map(|s| (s, address));
        let (socket, address) = match self {
            Self::At(address) => open(address)?,
            // Some kernels have no IPv6 at all.
            Self::Everywhere(port) => {
                open((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|_| open((Ipv4Addr::UNSPECIFIED, port).into()))?
            }
        };
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        if kind == Type::STREAM {
            socket_options::allow_rebinding(&socket)?;
        }
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        Ok(socket)
    }
}

impl FromStr for ListenAddr {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let parsed = match text.rsplit_once(':') {
            Some(("", port)) => port.parse().ok().map(Self::Everywhere),
            Some(("localhost", port)) => port.parse().ok().map(|port| Self::At((Ipv4Addr::LOCALHOST, port).into())),
            _ => text.parse().ok().map(Self::At),
        };
        parsed.context("expected :PORT or IP:PORT")
    }
}

impl fmt::Display for ListenAddr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Everywhere(port) => write!(f, ":{port}"),
            Self::At(address) => address.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_written_as_in_go() {
        assert_eq!(parse_duration("1m30s").unwrap(), Duration::from_secs(90));
        assert_eq!(parse_duration("250ms").unwrap(), Duration::from_millis(250));
        assert_eq!(
            ["0", "1.5h", "3us", "1d1s"].map(|text| parse_duration(text).unwrap().as_secs()),
            [0, 5400, 0, 86_401]
        );
        for text in ["", "40", "1 month", "-1s", "soon", "999999h", "1e400s", "99999999999999999999999h"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
        assert!(parse_interval("0s").is_err());
    }

    #[test]
    fn a_listen_address_may_leave_out_the_host() {
        assert_eq!(":80".parse::<ListenAddr>().unwrap(), ListenAddr::Everywhere(80));
        assert_eq!("[::1]:80".parse::<ListenAddr>().unwrap().to_string(), "[::1]:80");
        assert!("80".parse::<ListenAddr>().is_err());
    }
}
