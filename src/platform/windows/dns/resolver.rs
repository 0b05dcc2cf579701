//! Reads the configuration of the host's DNS resolver.

use std::net::{IpAddr, SocketAddr};

use ipconfig::OperStatus;

/// Returns the DNS servers of the adapters that are up.
pub fn upstreams() -> Vec<SocketAddr> {
    // Windows lists fec0:0:0:ffff::1 to ::3 for an adapter that has no IPv6 server.
    let is_placeholder = |server: &IpAddr| matches!(server, IpAddr::V6(server) if server.segments()[0] == 0xfec0);
    let adapters = ipconfig::get_adapters().unwrap_or_default();
    let up = adapters.iter().filter(|adapter| adapter.oper_status() == OperStatus::IfOperStatusUp);
    let servers = up.flat_map(|adapter| adapter.dns_servers()).filter(|server| !is_placeholder(server));
    servers.map(|server| SocketAddr::new(*server, 53)).collect()
}

pub fn nameservers() -> Vec<SocketAddr> {
    upstreams()
}

pub fn search_domains() -> Vec<String> {
    let (listed, own) = (ipconfig::computer::get_search_list(), ipconfig::computer::get_domain());
    let all = listed.unwrap_or_default().into_iter().chain(own.ok().flatten());
    all.map(|domain| domain.trim_end_matches('.').to_ascii_lowercase()).filter(|domain| !domain.is_empty()).collect()
}
