//! The TCP/IP stack. It does no I/O.
//!
//! smoltcp scans all sockets of a set for every packet. So each connection has its own set, and this module dispatches
//! packets, timers and turns to send. An idle connection then costs the others nothing.

mod connection;
pub(super) mod fragments;
mod handles;
mod inbox;
mod link;
pub mod packet;
mod places;
mod recovery;
mod tcp;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    ops::RangeInclusive,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::mpsc};
use vpc_platform::ports::Unfinished;

use self::{
    fragments::Reassembly,
    handles::Notice,
    link::StackInterface,
    packet::{Datagram, Ends, Packet},
    places::Place,
    tcp::Connections,
};
pub use self::{
    handles::{Arrival, Arrivals, Flow, OverlayStream, PendingSyn},
    inbox::Inbox,
    link::Outbox,
    places::{MAX_FLOWS, Places},
};
use super::{
    flags::Protocol,
    inbound_ports::InboundPorts,
    metrics::{Cause, ConnectionMetrics, Direction},
    own_addresses::OwnAddresses,
};
use crate::packets::DropReason;

const EPHEMERAL_PORTS: RangeInclusive<u16> = 32_768..=60_999;

/// A shared handle to the stack. Other threads lock it to open a connection, and to deliver routed traffic.
#[derive(Clone)]
pub struct Stack(Arc<Mutex<State>>);

struct State {
    own_addresses: Option<OwnAddresses>,
    inbound_ports: InboundPorts,
    link: StackInterface,
    connections: Connections,
    inbound_flows: HashMap<Ends, (Arc<Inbox>, Place)>,
    outbound_flows: HashMap<Ends, (Arc<Inbox>, Place)>,
    places: Places,
    reassembly: Reassembly,
    /// This is the ID of the last datagram that was sent in fragments.
    fragment_id: u32,
    /// The channel is bounded in effect, since each notice has an entry in a table of limited size.
    notices: mpsc::UnboundedSender<Notice>,
    /// This wakes the packet loop while it waits.
    sleeper: Option<Waker>,
    runtime: Option<Handle>,
    connection_metrics: ConnectionMetrics,
}

impl Stack {
    pub fn new(inbound_ports: InboundPorts, places: Places, connection_metrics: ConnectionMetrics) -> (Self, Arrivals) {
        let (notices, noticed) = mpsc::unbounded_channel();
        let state = State {
            own_addresses: None,
            inbound_ports,
            link: StackInterface::new(),
            connections: Connections::new(places.clone()),
            places,
            inbound_flows: HashMap::new(),
            outbound_flows: HashMap::new(),
            reassembly: Reassembly::default(),
            fragment_id: fastrand::u32(..),
            notices,
            sleeper: None,
            runtime: None,
            connection_metrics,
        };
        let stack = Self(Arc::new(Mutex::new(state)));
        (stack.clone(), Arrivals::new(stack, noticed))
    }

    /// Records the runtime of the stack's thread.
    pub fn set_runtime(&self, runtime: Handle) {
        self.0.lock().runtime = Some(runtime);
    }

    pub fn own_addresses(&self) -> Option<OwnAddresses> {
        self.0.lock().own_addresses
    }

    pub fn unfinished(&self) -> Unfinished {
        self.0.lock().connections.unfinished()
    }

    /// Sets the member's addresses. Connections and flows that use a removed address fail.
    pub fn set_addresses(&self, own_addresses: OwnAddresses) {
        self.change(|state| {
            if state.own_addresses.replace(own_addresses) != Some(own_addresses) {
                state.link.set_addresses(own_addresses);
                state.connections.stir_all();
            }
        });
    }

    pub async fn connect(&self, remote: SocketAddr) -> io::Result<OverlayStream> {
        let ends = self.change(|state| {
            let ends = state.free_ends(remote, |ends| state.connections.contains(ends))?;
            state.connections.connect(ends, &mut state.link).map(|()| ends)
        })?;
        OverlayStream::established(self.clone(), ends).await
    }

    pub fn open_flow(&self, remote: SocketAddr) -> io::Result<Flow> {
        let mut state = self.0.lock();
        let is_full = || io::Error::new(io::ErrorKind::QuotaExceeded, "too many UDP flows are open");
        let (inbox, place) = (Arc::<Inbox>::default(), state.places.outbound_flows.take().ok_or_else(is_full)?);
        let ends = state.free_ends(remote, |ends| state.flow(ends).is_some())?;
        state.outbound_flows.insert(ends, (inbox.clone(), place));
        Ok(Flow::new(self.clone(), ends, inbox))
    }

    /// Processes a packet from a member.
    pub fn receive(&self, packet: &[u8]) {
        self.change(|state| {
            state.link.read_clock();
            state.receive(packet);
        });
    }

    /// Returns whether the packet belongs to one of the stack's connections or flows.
    pub fn expects(&self, packet: &[u8]) -> bool {
        let state = self.0.lock();
        match Packet::parse(packet) {
            Packet::Tcp { ends, .. } => state.connections.contains(ends),
            Packet::Udp { ends, .. } | Packet::PortUnreachable(ends) => state.flow(ends).is_some(),
            _ => false,
        }
    }

    /// Replaces the contents of `batch` with the next packets for members.
    pub fn transmit(&self, batch: &mut Outbox) {
        let state = &mut *self.0.lock();
        state.link.read_clock();
        state.connections.transmit(&mut state.link);
        batch.clear();
        std::mem::swap(batch, &mut state.link.outbox);
    }

    /// Returns how long it is until `transmit` has work, if nothing happens meanwhile.
    pub fn until_due(&self) -> Duration {
        let mut state = self.0.lock();
        if state.is_stirred() {
            return Duration::ZERO;
        }
        state.link.read_clock();
        state.connections.next_timer().map_or(Duration::MAX, |due| state.link.until(due))
    }

    /// Returns `Ready` once a task has given `transmit` work.
    pub fn poll_stirred(&self, context: &mut Context) -> Poll<()> {
        let mut state = self.0.lock();
        if state.is_stirred() {
            return Poll::Ready(());
        }
        state.sleeper = Some(context.waker().clone());
        Poll::Pending
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.lock();
        let result = change(&mut state);
        if state.is_stirred()
            && let Some(sleeper) = state.sleeper.take()
        {
            sleeper.wake();
        }
        result
    }
}

impl State {
    fn is_stirred(&self) -> bool {
        !self.link.outbox.is_empty() || self.connections.is_stirred()
    }

    fn is_ours(&self, ends: Ends) -> bool {
        self.own_addresses.and_then(|own_addresses| own_addresses.address_like(ends.local.ip()))
            == Some(ends.local.ip())
    }

    fn flow(&self, ends: Ends) -> Option<&Arc<Inbox>> {
        self.outbound_flows.get(&ends).or_else(|| self.inbound_flows.get(&ends)).map(|(inbox, _)| inbox)
    }

    fn free_ends(&self, remote: SocketAddr, is_taken: impl Fn(Ends) -> bool) -> io::Result<Ends> {
        let address = self.own_addresses.and_then(|own_addresses| own_addresses.address_like(remote.ip()));
        let address = address.ok_or(io::ErrorKind::NetworkUnreachable)?;
        // The tables hold at most a seventh of the ports, so a few random draws are enough.
        let draws = (0..64).map(|_| Ends { local: (address, fastrand::u16(EPHEMERAL_PORTS)).into(), remote });
        draws.into_iter().find(|ends| !is_taken(*ends)).ok_or(io::ErrorKind::AddrInUse.into())
    }

    fn receive(&mut self, bytes: &[u8]) {
        match Packet::parse(bytes) {
            Packet::Tcp { ends, opens } if self.is_ours(ends) => {
                if self.connections.receive(ends, bytes, &mut self.link) {
                    return;
                }
                if opens && let Some(place) = self.admit(Protocol::Tcp, ends) {
                    self.connections.hold(ends, bytes, place);
                    self.notices.send(Notice::Tcp(ends)).ok();
                } else {
                    self.link.answer(bytes);
                }
            }
            Packet::Udp { ends, payload } if self.is_ours(ends) => {
                if !self.deliver(ends, payload) {
                    self.link.answer(bytes);
                }
            }
            Packet::PortUnreachable(ends) => {
                self.outbound_flows.get(&ends).into_iter().for_each(|(inbox, _)| inbox.close())
            }
            Packet::Ping => self.link.answer(bytes),
            Packet::Fragment => self.receive_fragment(bytes),
            _ => self.connection_metrics.drops.count(DropReason::DeviceRefused, 1),
        }
    }

    fn receive_fragment(&mut self, bytes: &[u8]) {
        let dropped = |count| self.connection_metrics.drops.count(DropReason::Fragment, count);
        let Some((key, datagram)) = self.reassembly.add(bytes, self.link.now, dropped) else { return };
        match Packet::udp(key.source, key.destination, &datagram) {
            Packet::Udp { ends, payload } if self.is_ours(ends) => {
                if !self.deliver(ends, payload) {
                    // The ICMP error quotes only the headers, so an empty datagram stands in for the reassembled one.
                    self.link.answer(&Datagram::new(Ends { local: ends.remote, remote: ends.local }, &[]).to_vec());
                }
            }
            _ => self.connection_metrics.drops.count(DropReason::DeviceRefused, 1),
        }
    }

    /// Delivers a UDP payload to its flow, creating the flow if needed. Returns whether the port is open.
    fn deliver(&mut self, ends: Ends, payload: &[u8]) -> bool {
        if self.flow(ends).is_none()
            && let Some(place) = self.admit(Protocol::Udp, ends)
        {
            let inbox = Arc::<Inbox>::default();
            self.inbound_flows.insert(ends, (inbox.clone(), place));
            self.notices.send(Notice::Udp(ends, inbox)).ok();
        }
        self.flow(ends)
            .inspect(|inbox| {
                self.connection_metrics.drops.count(DropReason::QueueFull, usize::from(!inbox.push(payload)))
            })
            .is_some()
    }

    fn admit(&self, protocol: Protocol, ends: Ends) -> Option<Place> {
        let is_exposed = self.inbound_ports.has(protocol, ends.local.port());
        let limit =
            if protocol == Protocol::Tcp { &self.places.inbound_connections } else { &self.places.inbound_flows };
        let place = is_exposed.then(|| limit.take()).flatten();
        if place.is_none() {
            self.connection_metrics.failed(Direction::Inbound, if is_exposed { Cause::Limit } else { Cause::Refused });
        }
        place
    }
}
