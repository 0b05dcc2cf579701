//! Picks endpoints in userspace as the nftables rules would, for a host that has no nftables.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use super::{
    Family, Locality, Port, Slice, endpoints,
    selection::{Policies, select},
};

/// This equals the capacity of one affinity set in the kernel. Further clients get no affinity.
const MAX_CLIENTS: usize = 65_535;

/// Returns the endpoints for new connections to `port`. If there are none, the caller should refuse the connection.
pub fn candidates<'a>(
    slices: impl IntoIterator<Item = &'a Slice>,
    port: &Port,
    family: Family,
    here: &Locality,
) -> Vec<SocketAddr> {
    select(&endpoints::of_port(slices, port, family, &here.node), Policies::default(), here).cluster
}

/// Picks an endpoint at random or by client affinity. Each port of a service needs its own picker.
#[derive(Default)]
pub struct Picker {
    random: fastrand::Rng,
    /// Each client's endpoint, and the time at which that affinity expires.
    clients: HashMap<IpAddr, (SocketAddr, Instant)>,
}

impl Picker {
    /// Returns whether the client's affinity to one of the candidates still lasts.
    pub fn keeps(&self, client: IpAddr, candidates: &[SocketAddr], now: Instant) -> bool {
        self.clients.get(&client).is_some_and(|(endpoint, until)| now < *until && candidates.contains(endpoint))
    }

    pub fn pick(
        &mut self,
        candidates: &[SocketAddr],
        client: IpAddr,
        affinity: Option<Duration>,
        now: Instant,
    ) -> Option<SocketAddr> {
        let Some(affinity) = affinity else {
            self.clients.clear();
            return self.random.choice(candidates).copied();
        };
        let is_kept = self.keeps(client, candidates, now);
        let kept = self.clients.remove(&client).filter(|_| is_kept);
        let endpoint = kept.map(|(endpoint, _)| endpoint).or_else(|| self.random.choice(candidates).copied())?;
        if self.clients.len() >= MAX_CLIENTS {
            self.clients.retain(|_, (_, until)| now < *until);
        }
        if self.clients.len() < MAX_CLIENTS {
            self.clients.insert(client, (endpoint, now + affinity));
        }
        Some(endpoint)
    }
}
