//! Lists the host's TCP and UDP sockets from /proc.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{BufRead, BufReader},
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
};

use vpc_types::transport::Protocol;

use crate::ports::{Backlog, Unfinished};

const SYN_SENT: u8 = 2;
const FIN_WAIT1: u8 = 4;
const FIN_WAIT2: u8 = 5;
const TIME_WAIT: u8 = 6;
const CLOSE: u8 = 7;
const LAST_ACK: u8 = 9;
const LISTEN: u8 = 10;
const CLOSING: u8 = 11;

struct Socket {
    local: SocketAddr,
    remote: SocketAddr,
    /// The number of bytes that the program has not read yet. For a listener, it counts unaccepted connections.
    unread: u32,
    /// The number of bytes that the peer has not acknowledged. A SYN or a FIN counts as one byte.
    unacknowledged: u32,
    state: u8,
    has_owner: bool,
}

fn tcp() -> Vec<Socket> {
    parse(&table("tcp"))
}

fn udp() -> Vec<Socket> {
    parse(&table("udp"))
}

/// Returns the addresses at which servers listen.
pub fn listeners(protocol: Protocol) -> Vec<SocketAddr> {
    if protocol == Protocol::Tcp { tcp_listeners() } else { udp_listeners() }
}

/// Returns the sockets in whose kernel queues data waits.
pub fn backlogs(protocol: Protocol) -> Vec<Backlog> {
    let backlog = |socket: Socket| Backlog {
        local: socket.local,
        remote: socket.remote,
        has_unread: socket.unread > 0,
        has_unsent: protocol == Protocol::Tcp && socket.is_sending(),
    };
    let all = if protocol == Protocol::Tcp { tcp() } else { udp() };
    all.into_iter().map(backlog).filter(|backlog| backlog.has_unread || backlog.has_unsent).collect()
}

/// Returns the addresses of TCP listeners. The kernel lists them first, so the host's many connections are not read.
fn tcp_listeners() -> Vec<SocketAddr> {
    let files = ["tcp", "tcp6"].into_iter().filter_map(|name| File::open(format!("/proc/self/net/{name}")).ok());
    let listeners = |file| {
        let sockets = BufReader::new(file).lines().map_while(Result::ok).filter_map(|row| Socket::parse(&row));
        sockets.take_while(|socket| socket.state == LISTEN).map(|socket| socket.local)
    };
    files.flat_map(listeners).collect()
}

fn udp_listeners() -> Vec<SocketAddr> {
    udp().into_iter().filter(|socket| socket.remote.port() == 0).map(|socket| socket.local).collect()
}

pub fn unfinished_connections(addresses: &[IpAddr]) -> Unfinished {
    count(&table("tcp"), addresses, &ephemeral_ports())
}

/// The local ports that are in use.
#[derive(Default)]
pub struct Ports {
    /// The ports on which TCP servers listen.
    pub listening: BTreeSet<(Protocol, u16)>,
    /// The ports of outbound TCP connections and connected UDP sockets to other hosts.
    pub connected: BTreeSet<(Protocol, u16)>,
}

pub fn ports() -> Ports {
    let (tcp, ephemeral) = (tcp(), ephemeral_ports());
    let listeners = tcp.iter().filter(|socket| socket.state == LISTEN);
    let listening: BTreeSet<_> = listeners.map(|socket| (Protocol::Tcp, socket.local.port())).collect();
    let all = tcp
        .into_iter()
        .map(|socket| (Protocol::Tcp, socket))
        .chain(udp().into_iter().map(|socket| (Protocol::Udp, socket)));
    let remote = all.filter(|(_, socket)| socket.remote.port() != 0 && !socket.remote.ip().is_loopback());
    let ports = remote.map(|(protocol, socket)| (protocol, socket.local.port()));
    let connected = ports.filter(|port| ephemeral.contains(&port.1) && !listening.contains(port)).collect();
    Ports { listening, connected }
}

fn ephemeral_ports() -> RangeInclusive<u16> {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut bounds = range.split_whitespace().filter_map(|bound| bound.parse().ok());
    bounds.next().unwrap_or(32_768)..=bounds.next().unwrap_or(60_999)
}

/// Counts the unfinished connections on `addresses`. A server that is shutting down may have closed its listener, so
/// any local port outside the ephemeral range also counts as inbound.
pub(crate) fn count(table: &str, addresses: &[IpAddr], ephemeral: &RangeInclusive<u16>) -> Unfinished {
    let sockets = parse(table);
    let listeners = sockets.iter().filter(|socket| socket.state == LISTEN);
    let listening: Vec<_> = listeners.map(|socket| socket.local.port()).collect();
    let is_inbound = |port| !ephemeral.contains(&port) || listening.contains(&port);
    let ours = sockets.iter().filter(|socket| socket.is_open() && addresses.contains(&socket.local.ip()));
    let (open, others): (Vec<_>, Vec<_>) =
        ours.partition(|socket| is_inbound(socket.local.port()) || socket.is_sending());
    Unfinished { open: open.len(), closing: others.iter().filter(|socket| socket.has_closed()).count() }
}

fn table(protocol: &str) -> String {
    ["", "6"]
        .map(|family| fs::read_to_string(format!("/proc/self/net/{protocol}{family}")).unwrap_or_default())
        .concat()
}

fn parse(table: &str) -> Vec<Socket> {
    table.lines().filter_map(Socket::parse).collect()
}

fn parse_address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let word = |word| u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok().map(u32::to_ne_bytes);
    let octets = address.as_bytes().chunks(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    Some((vpc_types::transport::address_from(&octets)?.to_canonical(), u16::from_str_radix(port, 16).ok()?).into())
}

impl Socket {
    fn parse(row: &str) -> Option<Self> {
        let [_, local, remote, state, queues, _, _, _, _, inode, ..] = row.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (unacknowledged, unread) = queues.split_once(':')?;
        Some(Self {
            local: parse_address(local)?,
            remote: parse_address(remote)?,
            unread: u32::from_str_radix(unread, 16).ok()?,
            unacknowledged: u32::from_str_radix(unacknowledged, 16).ok()?,
            state: u8::from_str_radix(state, 16).ok()?,
            has_owner: inode != "0",
        })
    }

    /// Returns whether the peer has yet to acknowledge data that the program wrote.
    fn is_sending(&self) -> bool {
        self.is_open() && self.unacknowledged > u32::from(self.state == SYN_SENT || self.has_closed())
    }

    fn has_closed(&self) -> bool {
        [FIN_WAIT1, LAST_ACK, CLOSING].contains(&self.state)
    }

    /// Returns whether the connection is unfinished. It is finished once the program has closed it and all of its bytes
    /// are acknowledged.
    fn is_open(&self) -> bool {
        ![LISTEN, TIME_WAIT, CLOSE].contains(&self.state) && (self.has_owner || self.state != FIN_WAIT2)
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn an_accepted_connection_counts_at_its_own_address_and_a_listener_does_not() {
        let listener = TcpListener::bind("127.83.0.7:0").unwrap();
        let own = [listener.local_addr().unwrap().ip()];
        assert_eq!(unfinished_connections(&own).open, 0);
        let _ends = (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap());
        assert_eq!([own, [[127, 83, 0, 8].into()]].map(|own| unfinished_connections(&own).open), [1, 0]);
    }

    #[test]
    fn an_outbound_connection_counts_only_while_it_has_bytes_to_deliver() {
        let own = [IpAddr::from(0x0200_13c6_u32.to_ne_bytes())];
        let counted = |(state, unacknowledged, inode)| {
            let row = format!("0: 020013C6:9C40 030013C6:0050 {state:02X} {unacknowledged:08X}:0 0:0 0 0 0 {inode}");
            let Unfinished { open, closing } = count(&row, &own, &(32_768..=60_999));
            (open, closing)
        };
        assert_eq!([(1, 1, 77), (FIN_WAIT1, 9, 0), (FIN_WAIT1, 1, 0)].map(counted), [(1, 0), (1, 0), (0, 1)]);
        assert_eq!([(1, 0, 77), (SYN_SENT, 1, 77), (FIN_WAIT2, 0, 0)].map(counted), [(0, 0); 3]);
    }
}
