//! Looks up the host's own addresses.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use ipnet::IpNet;
use vpc_types::transport::Family;

pub use super::system::interfaces::ranges;

/// Returns the addresses of the interfaces that are up, except agents' TUN devices.
pub fn addresses() -> Vec<IpAddr> {
    ranges().iter().map(IpNet::addr).collect()
}

/// Returns whether the address belongs to this host. `ip_nonlocal_bind` lets a socket bind any address, so the check
/// also connects the socket, which needs a local source.
pub fn is_local(address: IpAddr) -> bool {
    std::net::UdpSocket::bind((address, 0)).and_then(|socket| socket.connect((address, 9))).is_ok()
}

/// Returns the source address, with its scope, that this host would use for `server`, or `None` if there is no route.
pub fn source_for(server: SocketAddr) -> Option<SocketAddr> {
    let socket = UdpSocket::bind((Family::of(server.ip()).everything().addr(), 0)).ok()?;
    let mut source = socket.connect(server).and_then(|()| socket.local_addr()).ok()?;
    source.set_port(0);
    Some(source)
}
