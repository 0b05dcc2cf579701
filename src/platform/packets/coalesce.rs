//! Joins consecutive TCP segments and superpackets into one write to the device. It does no I/O.
//!
//! tun-rs can do this too, but it allocates for every packet.

use std::ops::Range;

use vpc_protocol::{
    access::TCP,
    datagram::MAX_DATAGRAM_BYTES,
    ip::{ACK, PSH},
};
use vpc_types::address::Index;

use super::Class;
use super::superpacket::{self, Layout, plain_tcp_start, pseudo_header_sum};
use crate::system::checksum;

/// The size of `struct virtio_net_hdr`.
const VIRTIO_NET_HDR_LEN: usize = 10;
const LARGEST_PACKET: usize = 65_535;
/// The size of an IPv6 header and the largest TCP header.
const MAX_HEADER_BYTES: usize = 100;

/// A batch of packets to be written to the device. The default one has no buffer, and only holds another's place.
#[derive(Default)]
pub struct WriteBatch {
    offload: bool,
    trusts_checksums: bool,
    next: Box<[u8]>,
    /// The buffer never shrinks, so it is not allocated or zeroed again.
    bytes: Vec<u8>,
    used: usize,
    frames: Vec<(Range<usize>, Class)>,
    /// The last frame, as long as more may be joined to it.
    open: Option<OpenFrame>,
}

struct OpenFrame {
    /// The offset of the joined packet in `WriteBatch::bytes`.
    start: usize,
    first: Segment,
    next_sequence: u32,
    /// The peer from which more parts of this superpacket need no check.
    checked_for: Option<Index>,
}

/// A superpacket, or a TCP segment with data, valid checksums and no IP options.
#[derive(Clone, Copy)]
struct Segment {
    layout: Layout,
    is_superpacket: bool,
    payload: usize,
    sequence: u32,
    flags: u8,
}

/// What has become of the packet that `WriteBatch::receive` was given.
#[derive(PartialEq)]
pub enum Received {
    /// The packet, of this length, is part of the batch now.
    Joined(usize),
    /// The packet, of this length, is at the start of `reserve`. It needs a `commit`.
    Reserved(usize),
}

impl WriteBatch {
    /// With `offload`, each frame starts with a virtio header. Without it, superpackets are segmented.
    pub fn new(offload: bool) -> Self {
        let next = vec![0; MAX_DATAGRAM_BYTES].into();
        Self { offload, next, ..Self::default() }
    }

    /// Returns a batch with offload for the packets of a WireGuard session. Their tags show that they arrived as they
    /// were sent, so their checksums are not verified, as Linux's own WireGuard does not.
    pub fn for_wireguard() -> Self {
        Self { trusts_checksums: true, ..Self::new(true) }
    }

    /// Returns a buffer for the next packet, large enough for any datagram. `commit` adds the packet to the batch.
    pub fn reserve(&mut self) -> &mut [u8] {
        &mut self.next
    }

    pub fn push(&mut self, packet: &[u8]) {
        self.next[..packet.len()].copy_from_slice(packet);
        self.commit(packet.len(), None, Class::Small);
    }

    /// Lets `decrypt` write a peer's packet and return its length. If the packet only continues one that was committed
    /// as checked for this peer, any check would give the same result, so it is joined where it lies.
    #[inline]
    pub fn receive(&mut self, peer: Index, decrypt: impl FnOnce(&mut [u8]) -> Option<usize>) -> Option<Received> {
        let open = self.open.as_ref().filter(|open| open.checked_for == Some(peer));
        // The packet's headers lie over the end of the frame for a moment, which must not reach the frame's own.
        let Some(open) = open.filter(|open| self.used - open.start >= 2 * open.first.layout.headers) else {
            return decrypt(&mut self.next).map(Received::Reserved);
        };
        let (headers, mut covered) = (open.first.layout.headers, [0; MAX_HEADER_BYTES]);
        let at = self.used - headers;
        grow(&mut self.bytes, at + MAX_DATAGRAM_BYTES);
        let (before, room) = self.bytes.split_at_mut(at);
        covered[..headers].copy_from_slice(&room[..headers]);
        let length = decrypt(&mut room[..MAX_DATAGRAM_BYTES]);
        let packet = &room[..length.unwrap_or(0)];
        let joined = Segment::of_superpacket(packet)
            .filter(|segment| open.takes(&before[open.start..], self.used - open.start, *segment, packet));
        if joined.is_none() {
            self.next[..packet.len()].copy_from_slice(packet);
        }
        room[..headers].copy_from_slice(&covered[..headers]);
        let Some(segment) = joined else { return length.map(Received::Reserved) };
        self.used += segment.payload;
        self.note_joined(segment);
        length.map(Received::Joined)
    }

    /// Adds the reserved packet. `checked_for` names the peer that it came from, if it has passed every check.
    pub fn commit(&mut self, size: usize, checked_for: Option<Index>, class: Class) {
        let packet = &mut self.next[..size];
        if !self.offload {
            let mut add =
                |packet: &mut [u8]| self.frames.push((append(&mut self.bytes, &mut self.used, packet), class));
            return match Layout::of_superpacket(packet) {
                Some(layout) => layout.segment(packet, add),
                None => add(packet),
            };
        }
        let segment = Segment::of_superpacket(packet).or_else(|| Segment::of_ordinary(packet, self.trusts_checksums));
        if let (Some(segment), Some(open)) = (segment, &self.open)
            && open.takes(&self.bytes[open.start..], self.used - open.start, segment, packet)
        {
            append(&mut self.bytes, &mut self.used, &packet[segment.layout.headers..]);
            return self.note_joined(segment);
        }
        self.close();
        let virtio = append(&mut self.bytes, &mut self.used, &[0; VIRTIO_NET_HDR_LEN]);
        append(&mut self.bytes, &mut self.used, &self.next[..size]);
        self.frames.push((virtio.start..self.used, class));
        self.open = segment.map(|first| OpenFrame {
            start: virtio.end,
            first,
            next_sequence: first.sequence.wrapping_add(first.payload as u32),
            checked_for: checked_for.filter(|_| first.is_superpacket),
        });
        if segment.is_some_and(|first| first.flags != ACK) {
            self.close();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Returns whether the batch should be written now, while it is still in the CPU cache.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.open.is_none() && self.used >= LARGEST_PACKET / 2 || self.used >= 2 * LARGEST_PACKET
    }

    /// Empties the batch, calling `write` once for each frame.
    pub fn drain(&mut self, mut write: impl FnMut(&[u8])) {
        self.drain_classes(|frame, _| write(frame));
    }

    /// Works like `drain`, and gives each frame's class too.
    pub fn drain_classes(&mut self, mut write: impl FnMut(&[u8], Class)) {
        self.close();
        self.frames.drain(..).for_each(|(frame, class)| write(&self.bytes[frame], class));
        self.used = 0;
    }

    /// Works like `drain`, but leaves out the virtio headers. A joined packet then has no valid TCP checksum.
    pub fn drain_packets(&mut self, mut write: impl FnMut(&[u8])) {
        let start = if self.offload { VIRTIO_NET_HDR_LEN } else { 0 };
        self.drain(|frame| write(&frame[start..]));
    }

    /// Works like `drain_packets`, with offload. A packet that stands for several segments comes with their layout.
    pub fn drain_joined(&mut self, mut each: impl FnMut(&mut [u8], Option<Layout>)) {
        self.close();
        for (frame, _) in self.frames.drain(..) {
            let (virtio, packet) = self.bytes[frame].split_at_mut(VIRTIO_NET_HDR_LEN);
            let field = |at: usize| usize::from(u16::from_ne_bytes([virtio[at], virtio[at + 1]]));
            let layout = Layout { protocol: TCP, headers: field(2), segment_bytes: field(4), transport: field(6) };
            each(packet, (virtio[0] != 0).then_some(layout));
        }
        self.used = 0;
    }

    /// Finishes the open frame by updating its headers to cover all that was joined. Nothing more joins it.
    pub fn close(&mut self) {
        let (Some(OpenFrame { start, first, .. }), Some((frame, _))) = (self.open.take(), self.frames.last_mut())
        else {
            return;
        };
        if frame.end == self.used && !first.is_superpacket {
            return;
        }
        frame.end = self.used;
        let (virtio, packet) = self.bytes[frame.clone()].split_at_mut(start - frame.start);
        let Layout { transport, headers, segment_bytes, .. } = first.layout;
        superpacket::set_length(packet);
        // The kernel completes the checksum, if it ever needs it.
        first.layout.leave_checksum_to_device(packet);
        const NEEDS_CHECKSUM: u8 = 1;
        virtio[..2].copy_from_slice(&[NEEDS_CHECKSUM, if transport == 20 { 1 } else { 4 }]);
        for (field, value) in virtio[2..].chunks_mut(2).zip([headers, segment_bytes, transport, 16]) {
            field.copy_from_slice(&(value as u16).to_ne_bytes());
        }
    }

    #[inline]
    fn note_joined(&mut self, segment: Segment) {
        let Some(open) = &mut self.open else { return };
        open.next_sequence = open.next_sequence.wrapping_add(segment.payload as u32);
        self.bytes[open.start + segment.layout.transport + 13] |= segment.flags;
        if segment.flags != ACK || segment.payload < open.first.payload {
            self.close();
        }
    }
}

#[inline]
fn grow(bytes: &mut Vec<u8>, length: usize) {
    if bytes.len() < length {
        bytes.resize(length, 0);
    }
}

fn append(bytes: &mut Vec<u8>, used: &mut usize, more: &[u8]) -> Range<usize> {
    let range = *used..*used + more.len();
    grow(bytes, range.end);
    bytes[range.clone()].copy_from_slice(more);
    *used = range.end;
    range
}

impl OpenFrame {
    /// `joined` starts with the frame's headers, and `length` is that of its packet so far.
    #[inline]
    fn takes(&self, joined: &[u8], length: usize, segment: Segment, packet: &[u8]) -> bool {
        let (first, Layout { transport: tcp, headers, .. }) = (self.first, self.first.layout);
        let same = |range: Range<usize>| joined[range.clone()] == packet[range];
        // The IP and TCP headers must match, except for lengths, the IPv4 ID, the sequence number, flags and checksums.
        (segment.layout.transport, segment.layout.headers, segment.sequence) == (tcp, headers, self.next_sequence)
            && segment.flags & !PSH == ACK
            && segment.is_superpacket == first.is_superpacket
            && if first.is_superpacket { segment.layout == first.layout } else { segment.payload <= first.payload }
            && length + segment.payload <= LARGEST_PACKET
            && if tcp == 20 { same(0..2) && same(6..10) && same(12..24) } else { same(0..4) && same(6..44) }
            && same(tcp + 8..tcp + 13)
            && same(tcp + 14..tcp + 16)
            && same(tcp + 18..headers)
    }
}

impl Segment {
    #[inline]
    fn of_superpacket(packet: &[u8]) -> Option<Self> {
        Layout::of_superpacket(packet).map(|layout| Self::new(packet, layout, true))
    }

    fn of_ordinary(packet: &[u8], trusts_checksum: bool) -> Option<Self> {
        const DONT_FRAGMENT: u8 = 0x40;
        let tcp = plain_tcp_start(packet)?;
        let payload = packet.len().checked_sub(tcp + usize::from(packet[tcp + 12] >> 4) * 4)?;
        let segment = Self::new(packet, Layout::new(packet, TCP, tcp, payload)?, false);
        let has_plain_header = segment.flags & !PSH == ACK && packet[tcp + 12] & 0x0f == 0;
        let has_plain_ip = || tcp == 40 || packet[6] == DONT_FRAGMENT && checksum(&packet[..20], 0) == 0xffff;
        // Joining replaces the checksum, so it is verified first. Otherwise a corrupt segment would become valid.
        let is_intact = || checksum(&packet[tcp..], pseudo_header_sum(packet, TCP, tcp).into()) == 0xffff;
        (has_plain_header && has_plain_ip() && (trusts_checksum || is_intact())).then_some(segment)
    }

    #[inline]
    fn new(packet: &[u8], layout: Layout, is_superpacket: bool) -> Self {
        let tcp = &packet[layout.transport..][..20];
        let sequence = u32::from_be_bytes([tcp[4], tcp[5], tcp[6], tcp[7]]);
        Self { layout, is_superpacket, payload: packet.len() - layout.headers, sequence, flags: tcp[13] }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use tun_rs::VirtioNetHdr;
    use vpc_protocol::ip::FIN;
    use vpc_types::address::testing::index;

    use super::{
        super::superpacket::tests::{split_by_tun_rs, tcp as segment},
        *,
    };

    fn commit(batch: &mut WriteBatch, packets: &[Vec<u8>]) {
        packets.iter().for_each(|packet| batch.push(packet));
    }

    /// Returns the parts of a superpacket with segments of 1,000 bytes, as a path with this limit carries them.
    fn parts(ipv6: bool, sequence: u32, payload: usize, flags: u8, limit: usize) -> Vec<Vec<u8>> {
        let (mut packet, mut parts) = (segment(ipv6, 1, sequence, payload, flags), Vec::new());
        let layout = Layout::new(&packet, TCP, if ipv6 { 40 } else { 20 }, 1000).unwrap();
        assert!(layout.mark(&mut packet));
        layout.cut(&mut packet, limit, |part| parts.push(part.to_vec()));
        parts
    }

    /// Passes the packet in as the engine does, and returns whether it was joined with no check.
    fn receive(batch: &mut WriteBatch, peer: u32, packet: &[u8]) -> bool {
        let decrypt = |room: &mut [u8]| {
            room[..packet.len()].copy_from_slice(packet);
            Some(packet.len())
        };
        let Some(Received::Reserved(length)) = batch.receive(index(peer), decrypt) else { return true };
        assert!(batch.reserve()[..length] == *packet);
        batch.commit(length, Some(index(peer)), Class::Bulk);
        false
    }

    #[test]
    fn a_superpacket_reaches_the_host_as_its_own_segments_whatever_the_path_cut_it_to() {
        for (ipv6, limit) in [(false, 1281), (true, 1424), (false, 8924), (true, 8924)] {
            let (mut batch, mut segments) = (WriteBatch::new(true), Vec::new());
            let parts = parts(ipv6, 7, 50_000, ACK | PSH, limit);
            assert!(parts.iter().all(|part| part.len() <= limit) && parts[0].len() == limit);
            let unchecked = parts.iter().filter(|part| {
                // A datagram that fails to decrypt leaves garbage behind.
                assert!(
                    batch
                        .receive(index(2), |room| {
                            room.fill(0xee);
                            None
                        })
                        .is_none()
                );
                receive(&mut batch, 2, part)
            });
            assert_eq!(unchecked.count(), parts.len() - 1);
            batch.drain(|frame| {
                segments.push(split_by_tun_rs(VirtioNetHdr::decode(frame).unwrap(), &frame[VIRTIO_NET_HDR_LEN..]));
            });
            let tcp = if ipv6 { 40 } else { 20 };
            let expected = (0..50).map(|n| segment(ipv6, 1, 7 + n * 1000, 1000, if n == 49 { ACK | PSH } else { ACK }));
            assert!(
                segments.len() == 1
                    && segments[0].iter().map(|it| it[tcp..].to_vec()).eq(expected.map(|it| it[tcp..].to_vec()))
            );
        }
    }

    #[test]
    fn only_the_same_peers_next_part_of_the_same_flow_goes_unchecked() {
        let [first, second] = parts(false, 0, 2760, ACK, 1424).try_into().unwrap();
        let is_unchecked = |peer, packet: &[u8]| {
            let mut batch = WriteBatch::new(true);
            !receive(&mut batch, 2, &first) && receive(&mut batch, peer, packet)
        };
        assert!(is_unchecked(2, &second) && !is_unchecked(3, &second));
        // These are the protocol, the fragment offset, the addresses, the ports, the sequence number and the flags.
        for at in [9, 7, 15, 19, 21, 23, 27, 33] {
            let mut other = second.clone();
            other[at] ^= 1;
            assert!(!is_unchecked(2, &other), "{at}");
        }
    }

    #[test]
    fn a_device_without_offload_gets_segments_with_checksums() {
        let (mut batch, mut segments) = (WriteBatch::new(false), Vec::new());
        commit(&mut batch, &parts(true, 0, 2500, ACK | FIN, 8924));
        batch.drain(|packet| segments.push(packet.to_vec()));
        let expected = [(0, 1000, ACK), (1000, 1000, ACK), (2000, 500, ACK | FIN)];
        assert!(segments == expected.map(|(sequence, payload, flags)| segment(true, 1, sequence, payload, flags)));
    }

    /// Returns how many writes the packets need, after checking that tun-rs splits those into the same packets again.
    fn writes_for(packets: &[Vec<u8>]) -> usize {
        let (mut batch, mut writes, mut cut) = (WriteBatch::new(true), 0, Vec::new());
        commit(&mut batch, packets);
        batch.drain(|frame| {
            writes += 1;
            let (header, packet) = (VirtioNetHdr::decode(frame).unwrap(), &frame[VIRTIO_NET_HDR_LEN..]);
            cut.extend(if header.gso_type == 0 { vec![packet.to_vec()] } else { split_by_tun_rs(header, packet) });
        });
        // Splitting assigns new IPv4 IDs.
        let without_id = |packet: &Vec<u8>| match packet.first() {
            Some(0x45) if packet.len() >= 20 => [&packet[..4], &packet[6..10], &packet[12..]].concat(),
            _ => packet.clone(),
        };
        assert!(cut.iter().map(without_id).eq(packets.iter().map(without_id)));
        writes
    }

    #[test]
    fn a_flow_becomes_one_write_per_64_kib_without_allocating() {
        for ipv6 in [false, true] {
            let flow: Vec<_> =
                (0..100).map(|n| segment(ipv6, 1, (u32::MAX - 5000).wrapping_add(n * 1000), 1000, ACK)).collect();
            assert_eq!(writes_for(&flow), 2);
            let mut batch = WriteBatch::new(true);
            let mut round = || {
                commit(&mut batch, &flow);
                batch.drain(|_| {});
            };
            round();
            assert_eq!(allocation_counter::measure(round).count_total, 0);
        }
    }

    #[test]
    fn any_mix_of_flows_gaps_flags_and_damage_comes_out_as_it_went_in() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut sequence = 0;
        let mut packet = |_| {
            let mut rarely = || random.u8(..12) == 0;
            let (payload, port, ipv6) = (
                if rarely() {
                    333
                } else if rarely() {
                    0
                } else {
                    1000
                },
                rarely().into(),
                rarely(),
            );
            let flags = if rarely() {
                ACK | PSH
            } else if rarely() {
                ACK | 1
            } else {
                ACK
            };
            let mut packet = segment(ipv6, port, sequence, payload, flags);
            sequence += payload as u32 + u32::from(rarely());
            if rarely() {
                let at = random.usize(..packet.len().min(80));
                packet[at] ^= random.u8(1..);
            } else if rarely() {
                packet.truncate(random.usize(1..44));
            }
            packet
        };
        let packets: Vec<_> = (0..5000).map(&mut packet).filter(|it| Layout::of_superpacket(it).is_none()).collect();
        assert!(writes_for(&packets) < 4500);
    }
}
