//! Makes the test connections that `kubectl vpc can-reach --probe` asks for. They go only into the tunnel, obey the
//! same policies as any other connection, and carry no data.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::future::BoxFuture;
use tokio::{
    net::TcpStream,
    sync::Semaphore,
    time::{Instant, timeout},
};
use vpc_types::probe::{BUSY, CONNECTED, MAX_PROBES, NOT_ROUTED, ProbeResult, REFUSED, TIMED_OUT, UNREACHABLE};

use super::{
    dns::{Resolver, zone::Zone},
    routes::map::Decision,
};

/// This allows for a peer lookup, a WireGuard handshake with one retry, and the TCP handshake.
const TIMEOUT: Duration = Duration::from_secs(4);
const MAX_ADDRESSES: usize = 2;

/// Opens a connection through a stack in this process, and closes it.
pub type Connect = Arc<dyn Fn(SocketAddr) -> BoxFuture<'static, io::Result<()>> + Send + Sync>;

#[derive(Clone)]
pub struct Prober {
    resolver: Resolver,
    /// This is `None` in TUN mode, where the host's own sockets lead into the tunnel.
    through_stack: Option<Connect>,
    slots: Arc<Semaphore>,
}

impl Prober {
    pub fn new(resolver: Resolver, through_stack: Option<Connect>) -> Self {
        Self { resolver, through_stack, slots: Arc::new(Semaphore::new(MAX_PROBES)) }
    }

    /// Starts a probe. `reply` gets the result for the first address that connects, or else for the first that is
    /// routed.
    pub fn start(&self, id: String, mut to: Vec<SocketAddr>, reply: impl FnOnce(ProbeResult) + Send + 'static) {
        let Some(&first) = to.first() else { return };
        let untried =
            |outcome: &str| ProbeResult { id: id.clone(), outcome: outcome.into(), address: first, micros: 0 };
        let Ok(slot) = self.slots.clone().try_acquire_owned() else { return reply(untried(BUSY)) };
        to.truncate(MAX_ADDRESSES);
        to.retain(|address| is_tunnelled(&self.resolver.zone(), address.ip()));
        let (this, unrouted) = (self.clone(), untried(NOT_ROUTED));
        tokio::spawn(async move {
            let mut result = unrouted;
            for (place, address) in to.into_iter().enumerate() {
                let started = Instant::now();
                let outcome = this.connect(address).await;
                if place == 0 || outcome == CONNECTED {
                    let micros = started.elapsed().as_micros() as u32;
                    result = ProbeResult { outcome: outcome.to_owned(), address, micros, ..result };
                }
                if outcome == CONNECTED {
                    break;
                }
            }
            tracing::info!("a probe of {} that this member's Tunnel asked for: {}", result.address, result.outcome);
            drop(slot);
            reply(result);
        });
    }

    async fn connect(&self, to: SocketAddr) -> &'static str {
        let attempt = async {
            match &self.through_stack {
                Some(connect) => connect(to).await,
                None => TcpStream::connect(to).await.map(drop),
            }
        };
        match timeout(TIMEOUT, attempt).await.map_err(io::Error::from).flatten().map_err(|error| error.kind()) {
            Ok(()) => CONNECTED,
            Err(io::ErrorKind::ConnectionRefused) => REFUSED,
            Err(io::ErrorKind::TimedOut) => TIMED_OUT,
            Err(_) => UNREACHABLE,
        }
    }
}

/// Returns whether the address is routed into the tunnel. A probe must not reach the host's loopback or its LAN.
fn is_tunnelled(zone: &Zone, address: IpAddr) -> bool {
    let Some(ranges) = zone.ranges.filter(|_| zone.families.has(address) && address == address.to_canonical()) else {
        return false;
    };
    ranges.owner_of(address).is_some() || ranges.is_routable(address) && zone.routes.decide(address) == Decision::Tunnel
}

#[cfg(test)]
mod tests {
    use vpc_protocol::control::Families;
    use vpc_types::address::testing::{index, ranges};

    use super::*;

    #[test]
    fn only_addresses_that_this_host_sends_into_the_tunnel_are_probed() {
        let (mut zone, ranges) = (Zone::default(), ranges("198.19.0.0/16"));
        (zone.ranges, zone.families) = (Some(ranges), Families { ipv4: true, ipv6: true });
        let is_probed = |zone: &Zone, address: &str| is_tunnelled(zone, address.parse().unwrap());
        assert!(is_probed(&zone, "198.19.0.3") && is_tunnelled(&zone, ranges.ipv6_of(index(3)).into()));
        for address in ["127.0.0.1", "::1", "0.0.0.0", "10.0.0.1", "192.0.2.1", "::ffff:198.19.0.3"] {
            assert!(!is_probed(&zone, address), "{address}");
        }
        zone.families.ipv4 = false;
        assert!(!is_probed(&zone, "198.19.0.3"), "that range is the LAN's on this host");
    }
}
