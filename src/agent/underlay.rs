//! Resolves and connects to relays, proxies and identity providers, always outside the agent's own tunnel.

use std::{collections::BTreeSet, io, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use futures::future::{Either, join_all, select};
use parking_lot::Mutex;
use tokio::{net::TcpStream, time::timeout};
use vpc_platform::marks::BYPASS_MARK;
use vpc_transport::{connect, https_proxy, reach::Connector};

use super::{
    Config,
    dns::Resolver,
    state::{KnownAddresses, State},
};

/// Once one of the two lookup methods has an answer, the other gets this much longer.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(250);
/// This limits the lookups at startup, which delay the setup of the host's routes.
const FIRST_LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_KNOWN_NAMES: usize = 256;

#[derive(Clone)]
pub struct Underlay {
    mark: Option<u32>,
    resolver: Resolver,
    /// The last resolved addresses, kept only when an exit node is used. A DNS forwarder on this host, such as dnsmasq,
    /// then cannot answer while the tunnel is down.
    known: Option<Arc<Mutex<KnownAddresses>>>,
}

/// Returns the mark that lets the agent's own sockets bypass the tunnel, if the host has routes into it.
pub fn mark_for(config: &Config) -> Option<u32> {
    (config.routing.uses_routers() && !config.is_userspace()).then_some(BYPASS_MARK)
}

impl Underlay {
    /// With an exit node, this resolves the relays' names. It must run before the host's default route is blocked.
    pub async fn start(config: &Config, resolver: &Resolver, state: &State) -> Self {
        let mark = mark_for(config);
        let known = mark.and(config.routing.exit_node.as_ref()).map(|_| Arc::new(Mutex::new(state.relay_addresses())));
        let underlay = Self { mark, resolver: resolver.clone(), known };
        let proxies =
            config.relays.iter().filter_map(https_proxy::for_address).map(|proxy| https_proxy::host_of(&proxy));
        let names = config.relays.iter().map(ToString::to_string).chain(proxies).filter(|_| underlay.known.is_some());
        let names: Vec<_> = names.map(|name| [name]).collect();
        let lookups: Vec<_> = names.iter().map(|name| underlay.resolve(name)).collect();
        timeout(FIRST_LOOKUP_TIMEOUT, join_all(lookups)).await.ok();
        underlay
    }

    /// Returns the underlay of a process that has no route into any tunnel.
    pub fn of_host(resolver: Resolver) -> Self {
        Self { mark: None, resolver, known: None }
    }

    pub fn known(&self) -> Option<KnownAddresses> {
        Some(self.known.as_ref()?.lock().clone()).filter(|known| !known.is_empty())
    }

    /// Resolves these `host:port` names. If none resolves, returns the last known result for the same list.
    pub async fn resolve(&self, names: &[impl AsRef<str>]) -> Vec<SocketAddr> {
        let (found, names) = (self.find(names).await, Vec::from_iter(names.iter().map(AsRef::as_ref)));
        let has_name = names.iter().any(|name| name.parse::<SocketAddr>().is_err());
        let Some(mut known) = self.known.as_ref().filter(|_| has_name).map(|known| known.lock()) else { return found };
        let key = names.join(",");
        if found.is_empty() {
            return known.get(&key).cloned().unwrap_or_default();
        }
        if known.len() >= MAX_KNOWN_NAMES && !known.contains_key(&key) {
            known.pop_first();
        }
        known.insert(key, Vec::from_iter(BTreeSet::from_iter(found.iter().copied())));
        found
    }

    /// The C library knows /etc/hosts, but its queries may depend on the tunnel, which may be down. So this also asks
    /// the host's DNS servers from our own sockets.
    async fn find(&self, names: &[impl AsRef<str>]) -> Vec<SocketAddr> {
        let (by_library, by_ourselves) = (pin!(connect::resolve(names)), pin!(self.ask_servers(names)));
        if self.mark.is_none() {
            let found = by_library.await;
            return if found.is_empty() { by_ourselves.await } else { found };
        }
        let (mut addresses, others) = match select(by_library, by_ourselves).await {
            Either::Left((found, rest)) => (found.clone(), finish(rest, &found).await),
            Either::Right((found, rest)) => (finish(rest, &found).await, found),
        };
        let new: Vec<_> = others.into_iter().filter(|address| !addresses.contains(address)).collect();
        addresses.extend(new);
        addresses.truncate(connect::MAX_ADDRESSES);
        addresses
    }

    async fn ask_servers(&self, names: &[impl AsRef<str>]) -> Vec<SocketAddr> {
        let named = names.iter().map(AsRef::as_ref).filter(|name| name.parse::<SocketAddr>().is_err());
        let parts = named.filter_map(|name| name.rsplit_once(':')).take(connect::MAX_ADDRESSES);
        let ask = async |(host, port): (&str, &str)| {
            let (addresses, port) =
                (self.resolver.look_up_outside(host, self.mark).await, port.parse().unwrap_or_default());
            addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect::<Vec<_>>()
        };
        join_all(parts.map(ask).collect::<Vec<_>>()).await.concat()
    }
}

impl Connector for Underlay {
    async fn look_up(&self, name: &str) -> Vec<SocketAddr> {
        self.resolve(&[name]).await
    }

    async fn connect(&self, addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
        connect::tcp(addresses, self.mark).await
    }
}

async fn finish(rest: impl Future<Output = Vec<SocketAddr>>, found: &[SocketAddr]) -> Vec<SocketAddr> {
    if found.is_empty() { rest.await } else { timeout(STRAGGLER_TIMEOUT, rest).await.unwrap_or_default() }
}
