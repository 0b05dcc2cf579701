//! Keeps a link to every other relay, to learn its members and to send datagrams to them. Where the direct link fails,
//! it opens a transit link through a relay that still reaches the other.
//!
//! It takes events and the time, gives back actions and its next deadline, and does no I/O except logging. The API is
//! used only to find the relays to dial. A working link is kept even if its Relay object is deleted.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    time::{Duration, Instant},
};

use vpc_api::relay::Unreachable;
use vpc_protocol::{
    binder::Datagram,
    link::{Announcement, MAX_TRANSIT_RELAYS, Reach},
};

use super::{
    link::{Link, Opened, Tables},
    outage::LinkState,
    peer::{CONNECT_TIMEOUT, ConnectionId, Peer, Slot, TRANSIT_AFTER, UDP_TIMEOUT},
};

const MAX_RELAYS: usize = 256;
const TICK: Duration = Duration::from_millis(35);
/// A relay must be out of reach for this long before that is logged or members are told, so that its restart causes
/// neither.
const REPORT_AFTER: Duration = Duration::from_secs(3);

pub enum Event {
    /// The other Relay objects, each with its addresses.
    Listed(BTreeMap<String, Vec<String>>),
    Opened(ConnectionId, Box<Opened>),
    Announced(ConnectionId, Box<Announcement>),
    Failed(ConnectionId, anyhow::Error),
}

pub enum Action {
    Dial(ConnectionId, Dial),
    /// Ends a dial or a connection.
    Close(ConnectionId),
    Probe(SocketAddr, Datagram),
}

pub struct Dial {
    pub relay: String,
    pub addresses: Vec<String>,
    pub transit_to: Option<String>,
}

/// The state of the direct links.
pub struct Status {
    /// Each other relay, and whether it answers over UDP.
    pub relays: Vec<(String, bool)>,
    pub outages: Vec<Unreachable>,
}

pub struct Links {
    name: String,
    tables: Tables,
    peers: BTreeMap<String, Peer>,
    actions: VecDeque<Action>,
    last_id: ConnectionId,
    next_tick: Instant,
}

impl Links {
    pub fn new(name: &str, tables: Tables, now: Instant) -> Self {
        Self {
            name: name.to_owned(),
            tables,
            peers: BTreeMap::new(),
            actions: VecDeque::new(),
            last_id: 0,
            next_tick: now,
        }
    }

    pub fn handle(&mut self, event: Event, now: Instant) {
        match event {
            Event::Listed(relays) => self.set_listed(relays, now),
            Event::Opened(id, opened) => {
                let is_doubtful =
                    self.peers.values().any(|peer| peer.direct.holds(id) && now - peer.last_direct >= REPORT_AFTER);
                if let Some(slot) = slot_of(&mut self.peers, id) {
                    slot.link = Some(Link::open(*opened, is_doubtful, &self.tables, now));
                }
            }
            Event::Announced(id, announcement) => {
                let link = slot_of(&mut self.peers, id).and_then(|slot| slot.link.as_mut());
                if let Some(Err(problem)) = link.map(|link| link.learn(*announcement, &self.tables, now)) {
                    self.close(id, &problem, now);
                }
            }
            Event::Failed(id, problem) => self.close(id, &problem, now),
        }
    }

    pub fn deadline(&self) -> Instant {
        self.next_tick
    }

    /// Probes, closes and dials as is due. Returns the new status if anything was due.
    pub fn poll(&mut self, now: Instant) -> Option<Status> {
        if now < self.next_tick {
            return None;
        }
        self.next_tick = now + TICK;
        self.probe(now);
        for (id, problem) in Vec::from_iter(self.peers.values().flat_map(|peer| peer.failures(now))) {
            self.close(id, &problem, now);
        }
        self.peers.retain(|_, peer| {
            peer.addresses.is_some() || peer.direct.connection.is_some() || peer.transit.connection.is_some()
        });
        self.dial(now);
        self.publish_reach(now);
        let outage = |(name, peer): (&String, &Peer)| {
            Some(Unreachable { cause: peer.outage.cause()?.to_owned(), name: name.clone() })
        };
        Some(Status {
            relays: self.peers.iter().map(|(name, peer)| (name.clone(), peer.direct.working().is_some())).collect(),
            outages: self.peers.iter().filter_map(outage).collect(),
        })
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn set_listed(&mut self, mut relays: BTreeMap<String, Vec<String>>, now: Instant) {
        relays.remove(&self.name);
        for name in relays.keys() {
            if self.peers.len() < MAX_RELAYS && !self.peers.contains_key(name) {
                self.peers.insert(name.clone(), Peer::new(now));
            }
        }
        for (name, peer) in &mut self.peers {
            if std::mem::replace(&mut peer.addresses, relays.remove(name)) != peer.addresses {
                peer.direct.not_before = now;
            }
        }
    }

    fn probe(&mut self, now: Instant) {
        for (name, peer) in &mut self.peers {
            for Slot { link, through, .. } in [&mut peer.direct, &mut peer.transit] {
                let Some(link) = link else { continue };
                self.actions
                    .extend(link.probe(&self.tables, now).into_iter().map(|(to, probe)| Action::Probe(to, probe)));
                if link.works_since.is_none() {
                    continue;
                }
                peer.last_reached = now;
                if std::mem::take(&mut link.is_new) {
                    match through.is_empty() {
                        true => tracing::info!("linked to relay {name}"),
                        false => tracing::info!("linked to relay {name} through {}", through.join(" and ")),
                    }
                }
            }
            if peer.direct.working().is_some() {
                (peer.state, peer.last_direct) = (LinkState::Works, now);
            } else if peer.direct.link.is_some() {
                peer.state = LinkState::NoUdp;
            }
            peer.outage.update(&peer.state, now);
        }
    }

    fn dial(&mut self, now: Instant) {
        let mut dials = Vec::new();
        for (name, peer) in &self.peers {
            let Some(addresses) = &peer.addresses else { continue };
            if peer.direct.is_due(now) {
                dials.push((name.clone(), Vec::new(), addresses.clone()));
            }
            if peer.transit.is_due(now) && now - peer.last_direct >= TRANSIT_AFTER {
                dials
                    .extend(self.shortest_chain(name).map(|(through, address)| (name.clone(), through, vec![address])));
            }
        }
        for (name, through, addresses) in dials {
            let Some(peer) = self.peers.get_mut(&name) else { continue };
            let (slot, dial) = match through.first() {
                None => (&mut peer.direct, Dial { relay: name, addresses, transit_to: None }),
                Some(first) => (&mut peer.transit, Dial { relay: first.clone(), addresses, transit_to: Some(name) }),
            };
            self.last_id += 1;
            (slot.connection, slot.through) = (Some((self.last_id, now)), through);
            self.actions.push_back(Action::Dial(self.last_id, dial));
        }
    }

    /// Returns the relays through which `target` is offered, nearest first, and the address of the nearest.
    fn shortest_chain(&self, target: &str) -> Option<(Vec<String>, String)> {
        let is_usable = |offer: &&Reach| {
            offer.relay == target && offer.through.len() < MAX_TRANSIT_RELAYS && !offer.through.contains(&self.name)
        };
        let chains = self.peers.iter().filter_map(|(name, peer)| {
            let link = peer.direct.working()?;
            let offer = link.offers.iter().find(is_usable)?;
            Some(([std::slice::from_ref(name), &offer.through].concat(), link.address.clone()))
        });
        chains.min_by_key(|(through, _)| through.len())
    }

    fn publish_reach(&self, now: Instant) {
        let reached = self.peers.iter().filter_map(|(name, peer)| {
            let (slot, link) =
                [&peer.direct, &peer.transit].into_iter().find_map(|slot| Some((slot, slot.working()?)))?;
            Some((Reach { relay: name.clone(), through: slot.through.clone() }, link.id))
        });
        let unreachable = self.peers.iter().filter(|(_, peer)| now - peer.last_reached >= REPORT_AFTER);
        self.tables.roster.lock().set_reach(reached.collect(), unreachable.map(|(name, _)| name.clone()).collect());
    }

    fn close(&mut self, id: ConnectionId, problem: &anyhow::Error, now: Instant) {
        let Some((name, peer)) =
            self.peers.iter_mut().find(|(_, peer)| peer.direct.holds(id) || peer.transit.holds(id))
        else {
            return;
        };
        let is_direct = peer.direct.holds(id);
        let slot = if is_direct { &mut peer.direct } else { &mut peer.transit };
        let has_lasted =
            slot.connection.take().is_some_and(|(_, started)| now - started > CONNECT_TIMEOUT + UDP_TIMEOUT);
        if has_lasted {
            slot.backoff.reset();
        }
        slot.not_before = now + slot.backoff.next_delay();
        let was_open = slot.link.take().map(|link| link.close(&self.tables, now)).is_some();
        self.actions.push_back(Action::Close(id));
        if !is_direct {
            return;
        }
        if !was_open || peer.state == LinkState::Works {
            peer.state = LinkState::NoConnection(problem.to_string());
        }
        if has_lasted {
            peer.log_once.clear();
        } else if now - peer.last_direct > REPORT_AFTER {
            let addresses = peer.addresses.as_ref().filter(|addresses| !was_open && !addresses.is_empty());
            let cure = addresses.map(|all| format!(": allow TCP and UDP to {}", all.join(" or "))).unwrap_or_default();
            let who = if peer.transit.working().is_some() {
                "is reached only through other relays"
            } else {
                "and its members cannot be reached"
            };
            peer.log_once.raise(&format!("relay {name} {who}: {problem:#}{cure}"));
        }
    }
}

fn slot_of(peers: &mut BTreeMap<String, Peer>, id: ConnectionId) -> Option<&mut Slot> {
    peers.values_mut().flat_map(|peer| [&mut peer.direct, &mut peer.transit]).find(|slot| slot.holds(id))
}
