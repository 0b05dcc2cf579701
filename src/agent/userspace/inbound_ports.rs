//! The ports that members may connect to, and where each leads. It does no I/O.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
};

use tokio::sync::watch;
use vpc_types::key::seed_of;

use super::flags::{Exposed, Protocol};

/// A connection tries at most this many backends, which is about as many as fit into the connect timeout.
const MAX_ATTEMPTS: usize = 32;

#[derive(Clone)]
pub enum InboundPorts {
    /// Each port leads to the same port on this host.
    Exposed(Exposed),
    Gateway(watch::Receiver<Pools>),
    /// Each TCP port leads to the listener that a managed Proxy's Envoy has for it.
    Envoy(std::sync::Arc<super::envoy::Callers>),
}

pub type Pools = HashMap<(Protocol, u16), Pool>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pool {
    pub ready: Vec<SocketAddr>,
    /// These backends are terminating but still serving.
    pub draining: Vec<SocketAddr>,
    /// The backends that are pods, each as `namespace/name`.
    pub pods: HashMap<IpAddr, String>,
    pub has_affinity: bool,
}

impl InboundPorts {
    pub fn has(&self, protocol: Protocol, port: u16) -> bool {
        match self {
            Self::Exposed(exposed) => exposed.contains_key(&(protocol, port)),
            Self::Gateway(pools) => pools.borrow().contains_key(&(protocol, port)),
            Self::Envoy(_) => protocol == Protocol::Tcp,
        }
    }

    /// Returns the limit on inbound TCP connections or UDP flows. It is higher for a member that serves a whole network.
    pub fn capacity(&self, of_a_host: usize) -> usize {
        if matches!(self, Self::Exposed(_)) { of_a_host } else { 16_384 }
    }
}

impl Pool {
    /// Returns the backends to try, in order. With affinity, every gateway computes the same order for a client.
    pub fn order(&self, client: IpAddr) -> Vec<SocketAddr> {
        let mut order = Vec::new();
        for group in [&self.ready, &self.draining] {
            let (room, mut backends) = (MAX_ATTEMPTS - order.len(), group.clone());
            if self.has_affinity {
                backends.sort_by_cached_key(|backend| seed_of(format!("{client} {backend}").as_bytes()));
            } else {
                fastrand::shuffle(&mut backends);
            }
            order.extend(backends.into_iter().take(room));
        }
        order
    }

    pub fn serves(&self, backend: SocketAddr) -> bool {
        self.ready.contains(&backend) || self.draining.contains(&backend)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn ready_backends_come_first_and_affinity_keeps_a_client_with_one() {
        let at = |port| SocketAddr::from(([10, 0, 0, 1], port));
        for (has_affinity, firsts) in [(false, 3), (true, 1)] {
            let pool = Pool { ready: [1, 2, 3].map(at).into(), draining: vec![at(4)], has_affinity, ..Pool::default() };
            let orders: Vec<_> = (0..200).map(|_| pool.order([198, 19, 0, 2].into())).collect();
            assert!(orders.iter().all(|order| order.len() == 4 && order[3] == at(4)));
            assert_eq!(orders.iter().map(|order| order[0]).collect::<HashSet<_>>().len(), firsts);
        }
    }
}
