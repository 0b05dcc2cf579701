//! Looks up addresses for the agent itself, in cases where the C library would ask the wrong servers.

use std::net::IpAddr;

use futures::future::join;
use hickory_proto::{op::ResponseCode, rr::RecordType};
use vpc_platform::dns::resolver;

use super::{
    Resolver,
    message::{Request, Transport},
    upstream::Upstream,
    zone::Servers,
};

impl Resolver {
    /// Resolves a relay's or a proxy's name at the host's servers. The queries bypass our DNS interception, and also
    /// the tunnel if there is a `mark`.
    pub async fn look_up_outside(&self, host: &str, mark: Option<u32>) -> Vec<IpAddr> {
        let mark = mark.or_else(|| self.zone().mark_for_host_servers());
        let suffixes = if host.ends_with('.') { Vec::new() } else { resolver::search_domains() };
        let expanded = suffixes.iter().map(|suffix| format!("{host}.{suffix}"));
        for name in [host.trim_end_matches('.').to_owned()].into_iter().chain(expanded).collect::<Vec<_>>() {
            match self.look_up(&name, self.upstreams.of_host(mark)).await {
                Some(addresses) if addresses.is_empty() => {}
                found => return found.unwrap_or_default(),
            }
        }
        Vec::new()
    }

    /// Resolves a name at the servers that this member's DNS settings select for it.
    pub async fn look_up_as_member(&self, name: &str) -> Option<Vec<IpAddr>> {
        let servers = self.zone_servers(name);
        let (is_hosts, servers) = (servers == Servers::OfHost, self.servers_for(servers));
        let found = if is_hosts && servers.is_empty() { Some(Vec::new()) } else { self.look_up(name, servers).await };
        if found.is_none() {
            self.note_failure(name);
        }
        found
    }

    /// Returns `None` if no server answers, and an empty list if the name has no address.
    async fn look_up(&self, name: &str, servers: Vec<Upstream>) -> Option<Vec<IpAddr>> {
        let found = match self.look_up_with_lifetimes(name, servers).await {
            [Some(ipv4), Some(ipv6)] => [ipv4, ipv6].concat(),
            [ipv4, ipv6] => ipv4.or(ipv6).filter(|addresses| !addresses.is_empty())?,
        };
        Some(found.into_iter().map(|(address, _)| address).collect())
    }

    /// Returns the answers for IPv4 and IPv6, in which each address has the seconds for which it holds.
    pub(super) async fn look_up_with_lifetimes(
        &self,
        name: &str,
        servers: Vec<Upstream>,
    ) -> [Option<Vec<(IpAddr, u32)>>; 2] {
        let ask = async |kind| {
            for transport in [Transport::Udp, Transport::Tcp] {
                let request = Request::new(name, kind, transport)?;
                let reply = self.upstreams.ask(&request, servers.clone(), ResponseCode::ServFail).await.ok()?;
                if !reply.metadata.truncation {
                    let seconds = reply.answers.iter().map(|record| record.ttl).min().unwrap_or_default();
                    let addresses = reply.answers.iter().filter_map(|record| record.data.ip_addr());
                    return Some(Vec::from_iter(addresses.map(|address| (address, seconds))));
                }
            }
            None
        };
        join(ask(RecordType::A), ask(RecordType::AAAA)).await.into()
    }
}
