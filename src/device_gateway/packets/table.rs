//! One thread's devices, each with its session and its member, and the indexes that lead to them. It does no I/O.

use std::{collections::BTreeSet, net::SocketAddr, time::Instant};

use foldhash::HashMap;
use prometheus::IntGauge;
use vpc_agent::hosting::{Address, HostedMember};
use vpc_auth::random_bytes;

use super::{MAX_SESSIONS, Slot, relays::Way, session::Session};

pub struct Entry {
    pub session: Session,
    /// The member joins once the session is confirmed.
    pub member: Option<Box<HostedMember>>,
    pub next_tick: Instant,
    /// What `Table::by_address` and `Table::timers` have of this entry.
    addresses: Vec<Address>,
    timer: Option<Instant>,
    is_counted: bool,
}

pub struct Table {
    entries: HashMap<Slot, Box<Entry>>,
    by_name: HashMap<String, Slot>,
    by_address: HashMap<Address, Vec<Slot>>,
    /// The device that has last been heard at each address.
    by_endpoint: HashMap<SocketAddr, Slot>,
    timers: BTreeSet<(Instant, Slot)>,
    connected: IntGauge,
}

impl Table {
    pub fn new(connected: IntGauge) -> Self {
        let (entries, by_name, by_address, by_endpoint, timers) = Default::default();
        Self { entries, by_name, by_address, by_endpoint, timers, connected }
    }

    /// Adds a session in a random slot, so that its indexes say nothing about the device. Returns `None` if there is no room.
    pub fn add(&mut self, session: impl FnOnce(Slot) -> Session, now: Instant) -> Option<Slot> {
        let mut slots = std::iter::repeat_with(|| Slot::from_ne_bytes(random_bytes()));
        let slot =
            (self.entries.len() < MAX_SESSIONS).then(|| slots.find(|slot| !self.entries.contains_key(slot)))??;
        let (session, addresses) = (session(slot), Vec::new());
        self.by_name.insert(session.device.name.clone(), slot);
        self.entries.insert(
            slot,
            Box::new(Entry { session, member: None, next_tick: now, addresses, timer: None, is_counted: false }),
        );
        self.update(slot, now);
        Some(slot)
    }

    pub fn remove(&mut self, slot: Slot) -> Option<Box<Entry>> {
        let entry = self.entries.remove(&slot)?;
        self.by_name.remove(&entry.session.device.name);
        unlist(&mut self.by_address, &entry.addresses, slot);
        self.forget_endpoint(entry.session.way.path.address, slot);
        entry.timer.map(|due| self.timers.remove(&(due, slot)));
        self.connected.sub(entry.is_counted.into());
        Some(entry)
    }

    #[inline]
    pub fn get(&mut self, slot: Slot) -> Option<&mut Entry> {
        self.entries.get_mut(&slot).map(Box::as_mut)
    }

    pub fn slots(&self) -> Vec<Slot> {
        self.entries.keys().copied().collect()
    }

    pub fn named(&self, device: &str) -> Option<Slot> {
        self.by_name.get(device).copied()
    }

    /// Returns the `nth` of the members that a datagram may be for.
    #[inline]
    pub fn at(&self, address: Address, nth: usize) -> Option<Slot> {
        self.by_address.get(&address)?.get(nth).copied()
    }

    pub fn has_device_at(&self, endpoint: SocketAddr) -> bool {
        self.by_endpoint.contains_key(&endpoint)
    }

    pub fn set_way(&mut self, slot: Slot, way: Way) {
        let (endpoint, Some(entry)) = (way.path.address, self.entries.get_mut(&slot)) else { return };
        let former = std::mem::replace(&mut entry.session.way, way);
        self.forget_endpoint(former.path.address, slot);
        self.by_endpoint.insert(endpoint, slot);
    }

    /// Brings the indexes and the timer up to date with the entry.
    pub fn update(&mut self, slot: Slot, now: Instant) {
        let Some(entry) = self.entries.get_mut(&slot) else { return };
        let addresses = || entry.member.iter().flat_map(|member| member.addresses());
        if !addresses().eq(entry.addresses.iter().copied()) {
            let new = Vec::from_iter(addresses());
            unlist(&mut self.by_address, &entry.addresses, slot);
            new.iter().for_each(|address| self.by_address.entry(*address).or_default().push(slot));
            entry.addresses = new;
        }
        if entry.session.is_confirmed() && !std::mem::replace(&mut entry.is_counted, true) {
            self.connected.inc();
        }
        // Letting a timer fire early is cheaper than moving it at each packet.
        let due = entry.member.iter().map(|member| member.deadline(now)).fold(entry.next_tick, Instant::min);
        if entry.timer.is_none_or(|set| due < set) {
            entry.timer.replace(due).map(|set| self.timers.remove(&(set, slot)));
            self.timers.insert((due, slot));
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    /// Returns the entries whose timers are due. `update` sets them again.
    pub fn take_due(&mut self, now: Instant) -> Vec<Slot> {
        let due = Vec::from_iter(self.timers.extract_if(..=(now, Slot::MAX), |_| true).map(|(_, slot)| slot));
        due.iter().for_each(|slot| _ = self.entries.entry(*slot).and_modify(|entry| entry.timer = None));
        due
    }

    fn forget_endpoint(&mut self, endpoint: SocketAddr, slot: Slot) {
        if self.by_endpoint.get(&endpoint) == Some(&slot) {
            self.by_endpoint.remove(&endpoint);
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.slots().into_iter().for_each(|slot| drop(self.remove(slot)));
    }
}

fn unlist(by_address: &mut HashMap<Address, Vec<Slot>>, addresses: &[Address], slot: Slot) {
    for address in addresses {
        by_address.entry(*address).or_default().retain(|listed| *listed != slot);
        if by_address[address].is_empty() {
            by_address.remove(address);
        }
    }
}
