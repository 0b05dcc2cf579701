//! The hosts, the paths between them, and the queue of all that is yet to happen.

pub mod nat;
pub mod streams;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use fastrand::Rng;

use self::{
    nat::{Nat, NatKind},
    streams::{End, Streams},
};
use crate::{
    system::{self, Clocks},
    trace,
};

pub type HostId = usize;

/// Every host's program listens on this port.
pub const PORT: u16 = 6081;
const IP_AND_UDP_BYTES: usize = 28;
/// The clocks start at these readings, so that a program may subtract from them.
const UPTIME: Duration = Duration::from_secs(1_000_000);
const START_OF_2030: Duration = Duration::from_secs(1_893_456_000);

/// The faults of one host's link. Each applies in both directions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Impairment {
    pub loss: f64,
    pub duplication: f64,
    pub delay: Duration,
    /// Each datagram is delayed by up to this much more, which also reorders them.
    pub jitter: Duration,
    pub mtu: Option<usize>,
    pub blocks_udp: bool,
}

pub struct Host {
    pub name: String,
    pub nat: Nat,
    /// The delay of the host's link when nothing is wrong with it.
    pub distance: Duration,
    pub impairment: Impairment,
    /// The host is off or asleep.
    pub is_off: bool,
    pub time_asleep: Duration,
    pub clock_error: i64,
    address: Ipv4Addr,
    /// This changes with the host's address or NAT, which silently breaks its TCP connections.
    attachment: u32,
}

pub enum Event {
    Datagram {
        from: SocketAddr,
        to: SocketAddr,
        bytes: Vec<u8>,
    },
    /// One end of a stream sends what it has queued.
    Transmit(End),
    Wake(HostId),
    Traffic(usize),
}

pub struct Network {
    pub now: Duration,
    pub hosts: Vec<Host>,
    /// Nothing passes from the first host to the second.
    pub partitions: BTreeSet<(HostId, HostId)>,
    pub udp_partitions: BTreeSet<(HostId, HostId)>,
    streams: Streams,
    by_address: BTreeMap<Ipv4Addr, HostId>,
    addresses_given: u32,
    queue: BTreeMap<(Duration, u64), Event>,
    events_queued: u64,
    random: Rng,
}

impl Host {
    pub fn endpoint(&self) -> SocketAddr {
        (self.address, PORT).into()
    }

    /// Returns the address on the host's own interface. No other host reaches it if there is a NAT.
    pub fn local_address(&self) -> IpAddr {
        let [_, _, high, low] = self.address.octets();
        if self.nat.is_absent() { self.address.into() } else { [192, 168, high, low].into() }
    }
}

impl Network {
    pub fn new(random: Rng) -> Self {
        let (hosts, partitions, streams, by_address, queue) = Default::default();
        Self {
            now: Duration::ZERO,
            hosts,
            partitions,
            udp_partitions: BTreeSet::new(),
            streams,
            by_address,
            addresses_given: 0,
            queue,
            events_queued: 0,
            random,
        }
    }

    pub fn add_host(&mut self, name: String, distance: Duration) -> HostId {
        self.hosts.push(Host {
            name,
            nat: Nat::new(NatKind::None, Duration::ZERO, 0),
            distance,
            impairment: Impairment::default(),
            is_off: false,
            time_asleep: Duration::ZERO,
            clock_error: 0,
            address: Ipv4Addr::UNSPECIFIED,
            attachment: 0,
        });
        self.roam(self.hosts.len() - 1);
        self.hosts.len() - 1
    }

    /// Gives the host a new address.
    pub fn roam(&mut self, id: HostId) {
        self.addresses_given += 1;
        let host = &mut self.hosts[id];
        self.by_address.remove(&host.address);
        (host.address, host.attachment) =
            (Ipv4Addr::from_bits(0xcb00_0000 + self.addresses_given), host.attachment + 1);
        self.by_address.insert(host.address, id);
    }

    /// Puts the host behind a NAT that has no mapping yet.
    pub fn replace_nat(&mut self, id: HostId, kind: NatKind, timeout: Duration) {
        self.hosts[id].nat = Nat::new(kind, timeout, self.random.u16(1024..));
        self.hosts[id].attachment += 1;
    }

    /// Sets the clocks and the name in the trace, for code that runs on this host.
    pub fn enter(&self, id: HostId) {
        let Host { name, time_asleep, clock_error, .. } = &self.hosts[id];
        let wall = Duration::from_secs(START_OF_2030.as_secs().saturating_add_signed(*clock_error)) + self.now;
        system::set_clocks(Clocks { monotonic: UPTIME + self.now - *time_asleep, since_boot: UPTIME + self.now, wall });
        trace::enter(name, self.now);
    }

    /// Returns the time of day on a correct clock, as the time since 1970.
    pub fn time_of_day(&self) -> Duration {
        START_OF_2030 + self.now
    }

    pub fn schedule(&mut self, at: Duration, event: Event) {
        self.events_queued += 1;
        self.queue.insert((at.max(self.now), self.events_queued), event);
    }

    /// Advances to the next event and returns it, or else advances to `until`.
    pub fn next_event(&mut self, until: Duration) -> Option<Event> {
        let next = self.queue.first_entry().filter(|entry| entry.key().0 <= until).map(|entry| entry.remove_entry());
        self.now = next.as_ref().map_or(until, |((at, _), _)| *at).max(self.now);
        next.map(|(_, event)| event)
    }

    pub fn host_at(&self, address: SocketAddr) -> Option<HostId> {
        let IpAddr::V4(address) = address.ip() else { return None };
        self.by_address.get(&address).copied()
    }

    pub fn passes(&self, from: HostId, to: HostId) -> bool {
        !self.hosts[from].is_off && !self.hosts[to].is_off && !self.partitions.contains(&(from, to))
    }

    pub fn send_datagram(&mut self, sender: HostId, to: SocketAddr, bytes: &[u8]) {
        let host = &mut self.hosts[sender];
        let from = SocketAddr::from((host.address, host.nat.map(PORT, to, self.now)));
        let Some(receiver) = self.host_at(to).filter(|receiver| self.passes(sender, *receiver)) else { return };
        let [near, far] = [sender, receiver].map(|id| self.hosts[id].impairment);
        let stops =
            |link: Impairment| link.blocks_udp || link.mtu.is_some_and(|mtu| bytes.len() + IP_AND_UDP_BYTES > mtu);
        if stops(near)
            || stops(far)
            || self.udp_partitions.contains(&(sender, receiver))
            || self.loses(sender, receiver)
        {
            return;
        }
        for _ in 0..=usize::from(self.random.f64() < near.duplication + far.duplication) {
            let arrival = self.now + self.delay(sender, receiver);
            self.schedule(arrival, Event::Datagram { from, to, bytes: bytes.to_vec() });
        }
    }

    /// Returns the host that takes a datagram which has reached the address `to`.
    pub fn receiver_of(&self, from: SocketAddr, to: SocketAddr) -> Option<HostId> {
        self.host_at(to)
            .filter(|id| !self.hosts[*id].is_off && self.hosts[*id].nat.admits(PORT, from, to.port(), self.now))
    }

    /// Returns how long one packet takes.
    pub fn delay(&mut self, from: HostId, to: HostId) -> Duration {
        let (near, far) = (&self.hosts[from], &self.hosts[to]);
        let jitter = (near.impairment.jitter + far.impairment.jitter).mul_f64(self.random.f64());
        near.distance + near.impairment.delay + far.distance + far.impairment.delay + jitter
    }

    fn loses(&mut self, from: HostId, to: HostId) -> bool {
        self.random.f64() < self.hosts[from].impairment.loss + self.hosts[to].impairment.loss
    }
}
