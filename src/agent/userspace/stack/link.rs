//! Wraps smoltcp's interface, with in-memory packet buffers as its device.

use std::{num::NonZeroUsize, time::Duration};

use smoltcp::{
    iface::{Config, Context, Interface, SocketSet},
    phy::{self, Checksum, DeviceCapabilities, Medium, PacketMeta},
    time::Instant,
    wire::{HardwareAddress, IpCidr},
};
use vpc_auth::random_bytes;
use vpc_platform::packets::superpacket::{self, Layout};
use vpc_protocol::{access::TCP, datagram::MTU, ip::SYN};

use crate::userspace::own_addresses::OwnAddresses;

const MAX_QUEUED_PACKETS: usize = 2048;

pub struct StackInterface {
    interface: Interface,
    /// This is `None` in tests, which advance `now` themselves.
    started: Option<std::time::Instant>,
    pub now: Instant,
    pub outbox: Outbox,
}

/// Packets for members, stored back to back in one buffer.
#[derive(Default)]
pub struct Outbox {
    /// The buffer never shrinks, so it is not allocated or zeroed again.
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl StackInterface {
    pub fn new() -> Self {
        let (mut config, mut outbox) = (Config::new(HardwareAddress::Ip), Outbox::default());
        config.random_seed = u64::from_ne_bytes(random_bytes());
        let interface = Interface::new(config, &mut Wire { incoming: None, outbox: &mut outbox }, Instant::ZERO);
        Self { interface, started: Some(std::time::Instant::now()), now: Instant::ZERO, outbox }
    }

    pub fn set_addresses(&mut self, OwnAddresses { ranges, index }: OwnAddresses) {
        let ipv4 = ranges.ipv4_of(index).map(|address| IpCidr::new(address.into(), ranges.ipv4.prefix_len()));
        let ipv6 = IpCidr::new(ranges.ipv6_of(index).into(), ranges.prefix.net().prefix_len());
        self.interface.update_ip_addrs(|addresses| {
            addresses.clear();
            addresses.extend(ipv4.into_iter().chain([ipv6]).filter(|cidr| cidr.address().is_unicast()));
        });
        // The link has no neighbour discovery, so any address works as the next hop.
        let routes = self.interface.routes_mut();
        ranges.ipv4_of(index).map(|own| routes.add_default_ipv4_route(own));
        routes.add_default_ipv6_route(ranges.ipv6_of(index)).ok();
    }

    /// Updates `now` from the monotonic clock. smoltcp's own clock is the wall clock, which may jump.
    pub fn read_clock(&mut self) {
        self.now = self.started.map_or(self.now, |started| Instant::ZERO + started.elapsed().into());
    }

    #[cfg(test)]
    pub fn stop_clock(&mut self) {
        self.started = None;
    }

    pub fn until(&self, due: Instant) -> Duration {
        (due.max(self.now) - self.now).into()
    }

    pub fn context(&mut self) -> &mut Context {
        self.interface.context()
    }

    /// Passes a packet to smoltcp, and returns its immediate reply, if any.
    pub fn deliver(&mut self, packet: &[u8], sockets: &mut SocketSet) -> Option<&[u8]> {
        let start = self.outbox.used();
        self.interface.poll_ingress_single(
            self.now,
            &mut Wire { incoming: Some(packet), outbox: &mut self.outbox },
            sockets,
        );
        self.outbox.since(start)
    }

    /// Answers as a host without a matching socket would: with a reset, a port unreachable or an echo reply.
    pub fn answer(&mut self, packet: &[u8]) {
        self.deliver(packet, &mut SocketSet::new(Vec::new()));
    }

    /// Queues and returns the sockets' next packet, if there is one and the outbox is not full.
    pub fn send_one(&mut self, sockets: &mut SocketSet) -> Option<&[u8]> {
        let start = self.outbox.used();
        let mut wire = Wire { incoming: None, outbox: &mut self.outbox };
        self.interface.poll_egress(self.now, &mut wire, sockets);
        self.outbox.since(start)
    }

    pub fn next_due(&mut self, sockets: &SocketSet) -> Option<Instant> {
        self.interface.poll_at(self.now, sockets)
    }
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn clear(&mut self) {
        self.ends.clear();
    }

    pub fn is_full(&self) -> bool {
        self.len() >= MAX_QUEUED_PACKETS
    }

    pub fn for_each(&mut self, mut each: impl FnMut(&mut [u8])) {
        self.ends.iter().fold(0, |start, &end| {
            each(&mut self.bytes[start..end]);
            end
        });
    }

    /// Queues the last packet once more.
    pub fn repeat_last(&mut self) {
        let last = self.ends.iter().rev().nth(1).copied().unwrap_or(0)..self.used();
        if self.push(last.len(), |_| {}).1 {
            self.bytes.copy_within(last.clone(), last.end);
        }
    }

    pub fn used(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    fn since(&self, start: usize) -> Option<&[u8]> {
        Some(&self.bytes[start..self.used()]).filter(|bytes| !bytes.is_empty())
    }

    /// Queues all of the packets or none, and returns whether they were queued.
    pub fn push_all(&mut self, packets: &[Vec<u8>]) -> bool {
        self.len() + packets.len() <= MAX_QUEUED_PACKETS
            && packets.iter().all(|packet| self.push(packet.len(), |room| room.copy_from_slice(packet)).1)
    }

    /// Lets `write` fill a packet. Returns its result, and whether the packet was queued or dropped at the limit.
    pub fn push<R>(&mut self, size: usize, write: impl FnOnce(&mut [u8]) -> R) -> (R, bool) {
        let start = self.used();
        if self.bytes.len() < start + size {
            self.bytes.resize(start + size, 0);
        }
        let has_room = self.len() < MAX_QUEUED_PACKETS;
        self.ends.extend(has_room.then_some(start + size));
        (write(&mut self.bytes[start..][..size]), has_room)
    }
}

struct Wire<'a> {
    incoming: Option<&'a [u8]>,
    outbox: &'a mut Outbox,
}

struct Incoming<'a>(&'a [u8]);

struct Outgoing<'a>(&'a mut Outbox, PacketMeta);

impl phy::Device for Wire<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        Some((Incoming(self.incoming.take()?), Outgoing(self.outbox, PacketMeta::default())))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        (!self.outbox.is_full()).then_some(Outgoing(self.outbox, PacketMeta::default()))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        // smoltcp holds even an offloaded IPv6 packet to this size, so `Outgoing` enforces the real MTU.
        capabilities.max_transmission_unit = superpacket::MAX_BYTES;
        // WireGuard has authenticated the packets that arrive, and `Outgoing` sums those that need it.
        capabilities.checksum.tcp = Checksum::None;
        capabilities.segmentation.tcpv4 = NonZeroUsize::new(superpacket::MAX_BYTES);
        capabilities.segmentation.tcpv6 = NonZeroUsize::new(superpacket::MAX_BYTES);
        capabilities
    }
}

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, size: usize, write: F) -> R {
        let finish = |packet: &mut [u8]| {
            let result = write(packet);
            if let Some(start) = superpacket::plain_tcp_start(packet) {
                finish_tcp(packet, start, self.1.segmentation_offload_size.map(|size| size.get().into()));
            }
            result
        };
        self.0.push(size, finish).0
    }

    fn set_meta(&mut self, meta: PacketMeta) {
        self.1 = meta;
    }
}

/// Makes the packet a superpacket if it needs several segments, and otherwise completes it.
fn finish_tcp(packet: &mut [u8], start: usize, peers_mss: Option<usize>) {
    let headers = start + usize::from(packet[start + 12] >> 4) * 4;
    let segment_bytes = peers_mss.unwrap_or(usize::MAX).min(MTU - headers);
    let layout = Layout::new(packet, TCP, start, segment_bytes).filter(|_| packet.len() > headers + segment_bytes);
    if layout.is_some_and(|layout| layout.mark(packet)) {
        return;
    }
    // smoltcp puts its MSS first among a SYN's options.
    if let (true, [2, 4, mss @ ..]) = (packet[start + 13] & SYN != 0, &mut packet[start + 20..headers]) {
        mss[..2].copy_from_slice(&((MTU - start - 20) as u16).to_be_bytes());
    }
    superpacket::fill_tcp_checksum(packet);
}
