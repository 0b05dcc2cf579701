//! Reads the configuration of the host's DNS resolver.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::Path,
};

use super::resolv_conf;
use crate::text_file;

/// The address at which systemd-resolved listens.
pub const RESOLVED_STUB: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
/// The file that lists systemd-resolved's upstream servers.
pub const RESOLVED_UPSTREAMS: &str = "/run/systemd/resolve/resolv.conf";

/// Returns whether programs that read /etc/resolv.conf go through systemd-resolved.
pub fn asks_resolved() -> bool {
    listed_in(resolv_conf::PATH).iter().any(|server| server.ip() == RESOLVED_STUB)
}

/// Returns the host's DNS servers, except the agents' stub. If the host uses systemd-resolved, these are its upstream
/// servers, because systemd-resolved itself forwards queries to the agent.
pub fn upstreams() -> Vec<SocketAddr> {
    let mut servers = listed_in(if asks_resolved() { RESOLVED_UPSTREAMS } else { resolv_conf::PATH });
    servers.retain(|server| *server != resolv_conf::STUB);
    servers
}

/// Returns the servers that the C library queries, in order.
pub fn nameservers() -> Vec<SocketAddr> {
    resolv_conf::active_nameservers(&read(resolv_conf::PATH))
}

/// Returns the C library's search domains, followed by those of systemd-resolved if the host uses it.
pub fn search_domains() -> Vec<String> {
    let mut domains = resolv_conf::search_domains(&read(resolv_conf::PATH));
    let of_resolved =
        resolv_conf::search_domains(&if asks_resolved() { read(RESOLVED_UPSTREAMS) } else { String::new() });
    domains.extend(Vec::from_iter(of_resolved.into_iter().filter(|domain| !domains.contains(domain))));
    domains
}

fn read(path: &str) -> String {
    text_file::read_lossy(Path::new(path)).unwrap_or_default()
}

fn listed_in(path: &str) -> Vec<SocketAddr> {
    resolv_conf::nameservers(&read(path))
}
