//! The host's own addresses.

use std::net::IpAddr;

use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};

/// Without those of our own devices, through which a direct path would be a tunnel in a tunnel.
pub fn addresses() -> Vec<IpAddr> {
    let entries = getifaddrs().into_iter().flatten();
    let usable = entries
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP) && !entry.interface_name.starts_with("vpc"));
    let address = |address: nix::sys::socket::SockaddrStorage| {
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    usable.filter_map(|entry| address(entry.address?)).collect()
}
