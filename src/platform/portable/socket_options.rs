//! Has the functions of `linux::socket_options`. Most of those options only tune, and are left out here.

use std::{io, net::UdpSocket, time::Duration};

use hyper_util::client::legacy::connect::HttpConnector;
use socket2::SockRef;
use tokio::net::TcpSocket;

pub const CAN_TRY_LOCAL_ADDRESSES: bool = false;

pub fn set_mark<'a>(_: impl Into<SockRef<'a>>, mark: Option<u32>) -> io::Result<()> {
    mark.map_or(Ok(()), |_| Err(io::ErrorKind::Unsupported.into()))
}

/// Windows allows this by default, and its option of the same name would take a port that is in use.
pub fn allow_rebinding(socket: &socket2::Socket) -> io::Result<()> {
    socket.set_reuse_address(cfg!(unix))
}

pub fn share_port(_: &socket2::Socket) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg_attr(windows, expect(unused_variables))]
pub fn limit_segments(socket: &TcpSocket, bytes: u32) {
    #[cfg(unix)]
    SockRef::from(socket).set_tcp_mss(bytes).ok();
}

pub fn limit_unacknowledged(_: &mut HttpConnector, _limit: Duration) {}

pub fn choose_port_late(_: &TcpSocket) {}

pub fn report_icmp_errors(_: &tokio::net::UdpSocket) -> io::Result<()> {
    Ok(())
}

pub(crate) fn delay_acks(_: &TcpSocket) -> io::Result<()> {
    Ok(())
}

pub(crate) fn turn_off_gro(_: &UdpSocket) {}

pub(crate) fn force_buffer_sizes(_: &UdpSocket, _bytes: usize) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn is_refusal_of_gso(_: &io::Error) -> bool {
    false
}

pub(crate) fn wait_for_room(_: &UdpSocket, _limit: Duration) -> io::Result<bool> {
    Ok(false)
}
