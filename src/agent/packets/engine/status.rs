//! Snapshots of the engine's state for `vpc-dataplane status` and `ping`.

use std::time::{Duration, Instant};

use ipnet::IpNet;
use vpc_protocol::datagram::MAX_DATAGRAM_BYTES;
use vpc_types::address::{Index, Ranges};

use super::{
    super::{InFlight, route::SendPath},
    Engine, Output, Peer,
};

/// Each thread lists at most this many peers, because its packets wait while it answers.
const MAX_LISTED_PEERS: usize = 1000;

#[derive(Clone, Copy)]
pub struct StatusQuery {
    /// `None` selects all known peers.
    pub peer: Option<Index>,
    pub sends_pings: bool,
    /// Only pings sent from this time on count for the round-trip time.
    pub since: Instant,
}

#[derive(Default)]
pub struct EngineStatus {
    pub address: Option<(Ranges, Index)>,
    pub peers: Vec<PeerStatus>,
    pub peer_count: usize,
    /// Each entry holds a range, its router, and the router's name if it is a known peer.
    pub routes: Vec<(IpNet, Index, String)>,
    pub uses_websocket: bool,
    /// Some of the host's packets wait for a peer's key or for a handshake.
    pub holds_packets: bool,
    /// This is counted only in a query for all peers.
    pub in_flight: InFlight,
}

pub struct PeerStatus {
    pub index: Index,
    pub name: String,
    pub send_path: SendPath,
    pub has_session: bool,
    pub round_trip: Option<Duration>,
}

impl EngineStatus {
    pub fn extend(&mut self, part: Self) {
        self.address = self.address.or(part.address);
        self.peers.extend(part.peers);
        self.peer_count += part.peer_count;
        self.routes.extend(part.routes);
        self.uses_websocket |= part.uses_websocket;
        self.holds_packets |= part.holds_packets;
        self.in_flight += part.in_flight;
    }
}

impl Engine {
    pub fn engine_status(
        &mut self,
        query: StatusQuery,
        uses_websocket: bool,
        now: Instant,
        output: &mut Output,
    ) -> EngineStatus {
        let Some((ranges, _)) = self.address else { return EngineStatus::default() };
        let listed: Vec<_> = match query.peer {
            Some(index) => vec![index],
            None => self.peers.keys().copied().take(MAX_LISTED_PEERS).collect(),
        };
        for index in listed.iter().filter(|_| query.sends_pings) {
            match self.peers.get_mut(index) {
                peer if query.peer.is_some() => {
                    // The answer shows the path's size, which is otherwise sought only for bulk traffic.
                    peer.into_iter().for_each(|peer| peer.route.size.want(MAX_DATAGRAM_BYTES));
                    self.ping(*index, now, output);
                }
                // This ping leaves `last_used` alone, so that a status query does not keep an idle peer from expiring.
                Some(peer) if peer.has_session() => {
                    peer.tell(&mut vec![(peer.route.send_path().direct, peer.route.ping(now))], ranges, output);
                }
                _ => {}
            }
        }
        let name = |index| self.firewall.name_of(index).to_owned();
        let sighting = |index, peer: &Peer| {
            let fresh = peer.route.echo.filter(|echo| echo.heard >= query.since + echo.round_trip);
            let (send_path, round_trip) = (peer.route.send_path(), fresh.map(|echo| echo.round_trip));
            PeerStatus { index, name: name(index), send_path, has_session: peer.has_session(), round_trip }
        };
        let mut in_flight = InFlight::default();
        for index in self.peers.keys().filter(|_| query.peer.is_none()) {
            in_flight += self.firewall.in_flight(*index, now);
        }
        EngineStatus {
            in_flight,
            address: self.address,
            peers: listed.into_iter().filter_map(|index| Some(sighting(index, self.peers.get(&index)?))).collect(),
            peer_count: self.peers.len(),
            routes: self.dispatch.choices().into_iter().map(|(range, router)| (range, router, name(router))).collect(),
            uses_websocket,
            holds_packets: self.lookups.held() > 0 || self.peers.values().any(|peer| peer.waiting),
        }
    }
}
