//! Connects to the server behind an exposed port. It avoids a loopback source address, which many servers trust.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use vpc_platform::{interfaces, packets::udp::receive_from, ports, socket_options};
use vpc_types::transport::{Family, Protocol};

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// The set of servers that an exposed port leads to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    /// The port leads to servers that other machines can reach too. Declaring a container's port opens no more.
    OwnAddress,
    /// The port also leads to servers that listen only on loopback.
    Loopback,
    /// This is like `Loopback`, but the source is loopback if the host has no other address in the server's family.
    LoopbackFromAnySource,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Attempt {
    from: IpAddr,
    to: SocketAddr,
}

/// Lists the address pairs to try. Loopback is the first destination, or another user could take a loopback server's
/// clients by listening on the host's own address.
fn attempts(own: &[IpAddr], reach: Reach, port: u16) -> Vec<Attempt> {
    let is_usable = |address: &IpAddr| match address {
        IpAddr::V4(address) => !address.is_loopback(),
        IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
    };
    let (mut to_loopback, mut to_own, mut from_loopback) = (Vec::new(), Vec::new(), Vec::new());
    let attempt = |from, to| Attempt { from, to: SocketAddr::new(to, port) };
    for loopback in LOOPBACK {
        match own.iter().copied().find(|own| is_usable(own) && own.is_ipv4() == loopback.is_ipv4()) {
            Some(own) => {
                to_loopback.push(attempt(own, loopback));
                to_own.push(attempt(own, own));
            }
            None => from_loopback.push(attempt(loopback, loopback)),
        }
    }
    match reach {
        Reach::OwnAddress => to_own,
        Reach::Loopback => [to_loopback, to_own].concat(),
        Reach::LoopbackFromAnySource => [to_loopback, to_own, from_loopback].concat(),
    }
}

/// Lists the address pairs for a system on which only loopback reaches loopback, and a refusal is slow or silent. Those
/// with a known listener come first. Loopback is the source only if the server listens nowhere else.
fn attempts_by_listeners(own: &[IpAddr], reach: Reach, port: u16, listeners: &[SocketAddr]) -> Vec<Attempt> {
    let mut all = attempts(own, Reach::OwnAddress, port);
    if reach == Reach::LoopbackFromAnySource {
        all.extend(LOOPBACK.map(|from| Attempt { from, to: (from, port).into() }));
    }
    let listens_at = |address: IpAddr| listeners.iter().any(|listener| *listener == (address, port).into());
    all.sort_by_key(|Attempt { to, .. }| {
        let has_wildcard = listens_at(Family::of(to.ip()).everything().addr());
        match (to.ip().is_loopback(), listens_at(to.ip())) {
            (true, true) if !has_wildcard => 0,
            (false, is_exact) if is_exact || has_wildcard => 1,
            (false, _) => 2,
            (true, _) => 3,
        }
    });
    all
}

fn attempts_here(protocol: Protocol, reach: Reach, port: u16) -> Vec<Attempt> {
    let own = interfaces::addresses();
    if socket_options::CAN_TRY_LOCAL_ADDRESSES {
        attempts(&own, reach, port)
    } else {
        attempts_by_listeners(&own, reach, port, &ports::listeners(protocol))
    }
}

pub async fn connect(port: u16, reach: Reach) -> io::Result<TcpStream> {
    let mut failure = None;
    for Attempt { from, to } in attempts_here(Protocol::Tcp, reach, port) {
        // Loopback is the source only after refusals. A member could provoke other errors, such as port exhaustion, in
        // order to appear as loopback.
        if from.is_loopback() && failure.is_some() {
            break;
        }
        let connected = async {
            let socket = if from.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket_options::choose_port_late(&socket);
            socket.bind((from, 0).into())?;
            socket.connect(to).await
        };
        match connected.await {
            Ok(stream) => return Ok(stream),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused || from.is_loopback() => {}
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    Err(failure.unwrap_or_else(|| ErrorKind::ConnectionRefused.into()))
}

/// A UDP flow to an exposed port. Its first datagram is used to find the server's address.
pub struct LocalFlow {
    socket: UdpSocket,
    attempt: Attempt,
    untried: std::vec::IntoIter<Attempt>,
}

impl LocalFlow {
    pub async fn open(port: u16, reach: Reach) -> io::Result<Self> {
        Self::open_next(attempts_here(Protocol::Udp, reach, port).into_iter()).await
    }

    /// Opens a socket for the next attempt. It is left unconnected, because a server on the wildcard address replies
    /// from the address that we send from.
    async fn open_next(mut untried: std::vec::IntoIter<Attempt>) -> io::Result<Self> {
        let attempt = untried.next().ok_or(ErrorKind::ConnectionRefused)?;
        let socket = UdpSocket::bind((attempt.from, 0)).await?;
        socket_options::report_icmp_errors(&socket)?;
        Ok(Self { socket, attempt, untried })
    }

    pub async fn send(&mut self, payload: &[u8]) -> io::Result<()> {
        loop {
            self.socket.send_to(payload, self.attempt.to).await?;
            let untried = std::mem::take(&mut self.untried);
            // Within one host, an ICMP refusal has already arrived when `send_to` returns.
            if untried.len() == 0 || self.socket.take_error()?.is_none() {
                return Ok(());
            }
            *self = Self::open_next(untried).await?;
        }
    }

    pub async fn receive(&self) -> io::Result<Vec<u8>> {
        let Attempt { from, to } = self.attempt;
        loop {
            let (datagram, sender) = receive_from(&self.socket).await?;
            if sender.port() == to.port() && [from, to.ip()].contains(&sender.ip()) {
                return Ok(datagram);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(own: &[&str], reach: Reach) -> String {
        let own: Vec<_> = own.iter().map(|address| address.parse().unwrap()).collect();
        let pairs = attempts(&own, reach, 80).into_iter().map(|Attempt { from, to }| format!("{from}>{}", to.ip()));
        pairs.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn by_listeners_loopback_comes_first_only_for_a_server_that_listens_nowhere_else() {
        let own = ["127.0.0.1", "10.0.0.2", "fd00::2"].map(|address| address.parse().unwrap());
        for (listeners, reach, expected) in [
            (&["127.0.0.1:80"][..], Reach::LoopbackFromAnySource, "127.0.0.1"),
            (&["[::1]:80", "10.0.0.2:80"], Reach::LoopbackFromAnySource, "::1"),
            (&["0.0.0.0:80", "127.0.0.1:80"], Reach::LoopbackFromAnySource, "10.0.0.2"),
            (&["[::]:80", "127.0.0.1:81"], Reach::LoopbackFromAnySource, "fd00::2"),
            (&[], Reach::LoopbackFromAnySource, "10.0.0.2"),
            (&["127.0.0.1:80"], Reach::OwnAddress, "10.0.0.2"),
        ] {
            let listeners = Vec::from_iter(listeners.iter().map(|listener| listener.parse().unwrap()));
            let Attempt { from, to } = attempts_by_listeners(&own, reach, 80, &listeners)[0];
            assert_eq!([from, to.ip()].map(|address| address.to_string()), [expected; 2], "{listeners:?}");
        }
    }

    #[test]
    fn loopback_is_the_source_only_on_a_host_that_has_no_other_in_that_family() {
        let ipv4_only = ["127.0.0.1", "10.0.0.2", "::1", "fe80::1"];
        assert_eq!(listed(&ipv4_only, Reach::OwnAddress), "10.0.0.2>10.0.0.2");
        assert_eq!(listed(&ipv4_only, Reach::Loopback), "10.0.0.2>127.0.0.1 10.0.0.2>10.0.0.2");
        assert_eq!(listed(&ipv4_only, Reach::LoopbackFromAnySource), "10.0.0.2>127.0.0.1 10.0.0.2>10.0.0.2 ::1>::1");
        let ipv6_only = listed(&["127.0.0.1", "fd00::2"], Reach::LoopbackFromAnySource);
        assert_eq!(ipv6_only, "fd00::2>::1 fd00::2>fd00::2 127.0.0.1>127.0.0.1");
        assert_eq!(listed(&["127.0.0.1", "::1"], Reach::Loopback), "");
    }
}
