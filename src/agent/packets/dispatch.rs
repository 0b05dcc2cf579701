//! Chooses the peer, and so the thread, for a packet from the host. It does no I/O.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Instant};

use ipnet::IpNet;
use parking_lot::Mutex;
use vpc_types::address::{Index, Ranges};

use super::routers::{Offer, Routers};

/// One packet thread's place among all of them.
#[derive(Clone, Copy)]
pub struct Thread {
    pub number: usize,
    pub count: usize,
}

/// All threads share one choice of routers, since each hears from only some of them. Traffic between members
/// takes no lock, and a superpacket takes it no more often than one packet does.
#[derive(Clone, Default)]
pub struct SharedRouters(Arc<Mutex<Routers>>);

pub struct Dispatch {
    thread: Thread,
    routers: SharedRouters,
    /// The members that offer a range. It spares traffic with other members the lock.
    offering: BTreeSet<Index>,
}

#[derive(Debug, PartialEq)]
pub enum Addressee {
    Own(Index),
    Other(Handover),
}

/// The thread that must handle a packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Handover {
    pub thread: usize,
    /// The number of threads that have found the packet in none of their routers' connections.
    pub asked: usize,
}

impl Thread {
    pub const ONLY: Self = Self { number: 0, count: 1 };

    pub fn owns(self, peer: Index) -> bool {
        owner_of(peer, self.count) == self.number
    }
}

/// Returns the thread that owns a peer, as the socket filter computes it. Relays' replies have no source, so they go to
/// the first thread.
pub fn owner_of(peer: Index, threads: usize) -> usize {
    usize::from(peer.to_bytes()[2]) % threads
}

impl Dispatch {
    pub fn new(thread: Thread, routers: SharedRouters) -> Self {
        Self { thread, routers, offering: BTreeSet::new() }
    }

    pub fn set_routers(&mut self, offers: &[Offer], own: Index) {
        self.offering = offers.iter().map(|offer| offer.router).collect();
        // Only one thread replaces the offers, since another might still be at an older list.
        if self.thread.number == 0 {
            self.routers.0.lock().replace(offers, own);
        }
    }

    /// Returns `None` if there is no route. `carries` gives a test of whether the packet belongs to a connection with
    /// one of this thread's peers, or `None` for a packet that can belong to no connection.
    pub fn addressee<Carries: Fn(Index) -> bool>(
        &self,
        ranges: Ranges,
        destination: IpAddr,
        asked: usize,
        carries: impl FnOnce() -> Option<Carries>,
        now: Instant,
    ) -> Option<Addressee> {
        let at = |peer| match owner_of(peer, self.thread.count) {
            thread if thread == self.thread.number => Addressee::Own(peer),
            thread => Addressee::Other(Handover { thread, asked: self.thread.count }),
        };
        if let Some(member) = ranges.owner_of(destination) {
            return Some(at(member));
        }
        let mut routers = ranges.is_routable(destination).then(|| self.routers.0.lock())?;
        let chosen = routers.choose(destination, now)?;
        let Some(carries) = routers.former(destination).next().and_then(|_| carries()) else {
            return Some(at(chosen));
        };
        // A connection stays with the router that it began on, and only that router's thread knows of it.
        if let Some(router) = routers.former(destination).chain([chosen]).find(|router| carries(*router)) {
            return Some(Addressee::Own(router));
        }
        let (Thread { number, count }, asked) = (self.thread, asked + 1);
        Some(if asked < count {
            Addressee::Other(Handover { thread: (number + 1) % count, asked })
        } else {
            at(chosen)
        })
    }

    pub fn accepts(&self, router: Index, source: IpAddr) -> bool {
        self.routers.0.lock().accepts(router, source)
    }

    pub fn hear(&self, peer: Index, now: Instant) {
        if self.offering.contains(&peer) {
            self.routers.0.lock().hear(peer, now);
        }
    }

    /// Fails over from silent routers. Returns the routers to ping: this thread's, and the others.
    pub fn probe(&self, now: Instant) -> (Vec<Index>, Vec<Index>) {
        self.routers.0.lock().probe(now).into_iter().partition(|router| self.thread.owns(*router))
    }

    /// Returns the ranges for which one of this thread's peers is the chosen router.
    pub fn choices(&self) -> Vec<(IpNet, Index)> {
        self.routers.0.lock().choices().filter(|(_, router)| self.thread.owns(*router)).collect()
    }
}

#[cfg(test)]
mod tests {
    use vpc_types::address::testing::{index, ranges};

    use super::*;

    #[test]
    fn a_connection_finds_its_router_from_any_thread_and_a_new_one_takes_the_chosen_router() {
        let routers = SharedRouters::default();
        let mut threads = [0, 1, 2].map(|number| Dispatch::new(Thread { number, count: 3 }, routers.clone()));
        let offers = [(4, false), (5, true)].map(|(at, is_ready)| Offer {
            range: "10.1.0.0/24".parse().unwrap(),
            router: index(at),
            is_ready,
        });
        threads.iter_mut().for_each(|thread| thread.set_routers(&offers, index(2)));
        for (start, carrier, expected) in (0..3).flat_map(|start| [(start, 4, 4), (start, 5, 5), (start, 0, 5)]) {
            let (mut at, to) = (Handover { thread: start, asked: 0 }, "10.1.0.9".parse().unwrap());
            let found = (0..4).find_map(|_| {
                let dispatch = &threads[at.thread];
                let carries = || Some(|router| router == index(carrier) && dispatch.thread.owns(router));
                match dispatch.addressee(ranges("198.19.0.0/16"), to, at.asked, carries, Instant::now()).unwrap() {
                    Addressee::Own(router) => return Some((router, dispatch.thread.owns(router))),
                    Addressee::Other(next) => at = next,
                }
                None
            });
            assert_eq!(found, Some((index(expected), true)), "from thread {start}, carried by {carrier}");
        }
    }
}
