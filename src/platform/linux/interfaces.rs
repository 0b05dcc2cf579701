//! Lists the host's addresses and address families.

use std::{collections::BTreeMap, io, net::IpAddr};

use ipnet::IpNet;
use nix::{
    ifaddrs::getifaddrs,
    net::if_::{InterfaceFlags, if_nametoindex},
    sys::socket::SockaddrStorage,
};
use vpc_types::transport::Family;

use super::tun;

/// Returns the addresses of all interfaces, whether they are up or not.
pub fn all_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(getifaddrs()?.filter_map(|entry| ip_of(entry.address?)).collect())
}

pub fn index_of(name: &str) -> io::Result<u32> {
    Ok(if_nametoindex(name)?)
}

/// Returns the addresses of the interfaces that are up, except agents' TUN devices, with their prefix lengths.
pub fn ranges() -> Vec<IpNet> {
    let entries = getifaddrs().into_iter().flatten();
    let usable = entries
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP) && !tun::is_device_name(&entry.interface_name));
    usable.filter_map(|entry| IpNet::with_netmask(ip_of(entry.address?)?, ip_of(entry.netmask?)?).ok()).collect()
}

/// Returns the lowest address of each agent's device, which is its network's DNS address.
pub fn dns_addresses() -> Vec<IpAddr> {
    let mut lowest = BTreeMap::new();
    for entry in getifaddrs().into_iter().flatten().filter(|entry| tun::is_device_name(&entry.interface_name)) {
        let Some(address) = entry.address.and_then(ip_of) else { continue };
        lowest.entry(entry.interface_name).and_modify(|known| *known = address.min(*known)).or_insert(address);
    }
    let is_link_local = |address: &IpAddr| matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    let mut addresses: Vec<_> = lowest.into_values().filter(|address| !is_link_local(address)).collect();
    addresses.sort();
    addresses
}

/// Returns the address families that this kernel supports. Some kernels have no IPv6.
pub fn families() -> Vec<Family> {
    [Family::V4].into_iter().chain(std::path::Path::new("/proc/net/if_inet6").exists().then_some(Family::V6)).collect()
}

fn ip_of(address: SockaddrStorage) -> Option<IpAddr> {
    address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}
