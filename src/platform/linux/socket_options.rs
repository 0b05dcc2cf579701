//! Sets the socket options that differ between systems.

use std::{io, net::UdpSocket, os::fd::AsFd, time::Duration};

use hyper_util::client::legacy::connect::HttpConnector;
use nix::{
    libc::{EINVAL, EIO, EMSGSIZE},
    sys::socket::{setsockopt, sockopt},
};
use socket2::SockRef;
use tokio::net::TcpSocket;

use super::poll;

/// Whether a socket that is bound to one of the host's other addresses can reach a server on loopback, and learns at
/// once that a local UDP port is closed.
pub const CAN_TRY_LOCAL_ADDRESSES: bool = true;

/// Sets the firewall mark, if one is given.
pub fn set_mark<'a>(socket: impl Into<SockRef<'a>>, mark: Option<u32>) -> io::Result<()> {
    mark.map_or(Ok(()), |mark| socket.into().set_mark(mark))
}

/// Lets a listener take its port again while connections of its last process linger.
pub fn allow_rebinding(socket: &socket2::Socket) -> io::Result<()> {
    socket.set_reuse_address(true)
}

/// Lets other processes of this user bind the same address, and take a share of its clients.
pub fn share_port(socket: &socket2::Socket) -> io::Result<()> {
    socket.set_reuse_port(true)
}

/// Limits the size of TCP segments in both directions, where the system allows it.
pub fn limit_segments(socket: &TcpSocket, bytes: u32) {
    SockRef::from(socket).set_tcp_mss(bytes).ok();
}

/// Makes the connector's connections fail once data has gone unacknowledged for this long, where the system allows it.
pub fn limit_unacknowledged(connector: &mut HttpConnector, limit: Duration) {
    connector.set_tcp_user_timeout(Some(limit));
}

/// Lets `connect` choose the source port of a bound socket, since it can reuse more ports than `bind`.
pub fn choose_port_late(socket: &TcpSocket) {
    setsockopt(socket, sockopt::IpBindAddressNoPort, &true).ok();
}

/// Makes an unconnected socket report ICMP errors.
pub fn report_icmp_errors(socket: &tokio::net::UdpSocket) -> io::Result<()> {
    Ok(match socket.local_addr()?.is_ipv4() {
        true => setsockopt(socket, sockopt::Ipv4RecvErr, &true),
        false => setsockopt(socket, sockopt::Ipv6RecvErr, &true),
    }?)
}

pub(crate) fn delay_acks(socket: &TcpSocket) -> io::Result<()> {
    SockRef::from(socket).set_tcp_quickack(false)
}

pub(crate) fn turn_off_gro(socket: &UdpSocket) {
    setsockopt(socket, sockopt::UdpGroSegment, &false).ok();
}

/// Sets both buffers past the system's limit, which takes NET_ADMIN.
pub(crate) fn force_buffer_sizes(socket: &UdpSocket, bytes: usize) -> io::Result<()> {
    setsockopt(socket, sockopt::RcvBufForce, &bytes)?;
    Ok(setsockopt(socket, sockopt::SndBufForce, &bytes)?)
}

/// Returns whether a batch's datagrams may still pass one by one after this error.
pub(crate) fn is_refusal_of_gso(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(EIO | EINVAL | EMSGSIZE))
}

/// Waits at most `limit` for room in the send buffer, and returns whether there is some.
pub(crate) fn wait_for_room(socket: &UdpSocket, limit: Duration) -> io::Result<bool> {
    poll::writable(socket.as_fd(), limit)
}
