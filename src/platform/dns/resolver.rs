//! Reads the configuration of the host's DNS resolver.

use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
};

use super::{resolv_conf, resolved};
use crate::platform::text_file;

/// Returns whether programs that read /etc/resolv.conf go through systemd-resolved.
pub fn asks_resolved() -> bool {
    listed_in(resolv_conf::PATH).iter().any(|server| server.ip() == resolved::STUB)
}

/// Returns the host's DNS servers, except the agents' stub. If the host uses systemd-resolved, these are its upstream
/// servers, because systemd-resolved itself forwards queries to the agent.
pub fn upstreams() -> Vec<SocketAddr> {
    let mut servers = listed_in(if asks_resolved() { resolved::UPSTREAMS } else { resolv_conf::PATH });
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
        resolv_conf::search_domains(&if asks_resolved() { read(resolved::UPSTREAMS) } else { String::new() });
    domains.extend(Vec::from_iter(of_resolved.into_iter().filter(|domain| !domains.contains(domain))));
    domains
}

pub fn in_hosts_file(name: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        words.next()?.parse().ok().filter(|_| words.any(|listed| listed.eq_ignore_ascii_case(name)))
    };
    read("/etc/hosts").lines().filter_map(address).collect()
}

fn read(path: &str) -> String {
    text_file::read_lossy(Path::new(path)).unwrap_or_default()
}

fn listed_in(path: &str) -> Vec<SocketAddr> {
    resolv_conf::nameservers(&read(path))
}
