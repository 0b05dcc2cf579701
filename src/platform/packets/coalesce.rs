//! Joins consecutive TCP segments into one write to the TUN device. It does no I/O.
//!
//! tun-rs can do this too, but it allocates for every packet.

use std::ops::Range;

use vpc_protocol::{
    access::TCP,
    ip::{ACK, IpPacket, PSH, TcpHeader},
};

use crate::system::checksum;

/// The size of `struct virtio_net_hdr`.
const VIRTIO_NET_HDR_LEN: usize = 10;
const LARGEST_PACKET: usize = 65_535;

/// A batch of packets to be written to the TUN device.
pub struct WriteBatch {
    offload: bool,
    next: Box<[u8]>,
    bytes: Vec<u8>,
    frames: Vec<Range<usize>>,
    /// The last frame, as long as more segments may be joined to it.
    open: Option<JoinedSegments>,
}

struct JoinedSegments {
    /// The offset of the joined packet in `WriteBatch::bytes`.
    start: usize,
    first: JoinableSegment,
    next_sequence: u32,
}

/// A TCP segment that may be joined to others. It has data, valid checksums, no IP options and no flags but ACK and
/// PSH.
#[derive(Clone, Copy)]
struct JoinableSegment {
    tcp_start: usize,
    headers: usize,
    payload: usize,
    sequence: u32,
    pushed: bool,
}

impl WriteBatch {
    /// With `offload`, each frame starts with a virtio header.
    pub fn new(offload: bool) -> Self {
        Self { offload, next: vec![0; LARGEST_PACKET].into(), bytes: Vec::new(), frames: Vec::new(), open: None }
    }

    /// Returns a buffer for the next packet, large enough for any datagram. `commit` adds the packet to the batch.
    pub fn reserve(&mut self) -> &mut [u8] {
        &mut self.next
    }

    pub fn push(&mut self, packet: &[u8]) {
        self.next[..packet.len()].copy_from_slice(packet);
        self.commit(packet.len());
    }

    pub fn commit(&mut self, size: usize) {
        let segment = self.offload.then(|| JoinableSegment::parse(&self.next[..size])).flatten();
        if let (Some(segment), Some(joined_run)) = (segment, &mut self.open)
            && joined_run.takes(&self.bytes[joined_run.start..], segment, &self.next[..size])
        {
            self.bytes.extend_from_slice(&self.next[segment.headers..size]);
            joined_run.next_sequence = joined_run.next_sequence.wrapping_add(segment.payload as u32);
            if segment.pushed {
                self.bytes[joined_run.start + segment.tcp_start + 13] |= PSH;
            }
            if segment.pushed || segment.payload < joined_run.first.payload {
                self.close();
            }
            return;
        }
        self.close();
        let frame = self.bytes.len();
        let start = frame + if self.offload { VIRTIO_NET_HDR_LEN } else { 0 };
        self.bytes.resize(start, 0);
        self.bytes.extend_from_slice(&self.next[..size]);
        self.frames.push(frame..self.bytes.len());
        self.open = segment.filter(|first| !first.pushed).map(|first| JoinedSegments {
            start,
            first,
            next_sequence: first.sequence.wrapping_add(first.payload as u32),
        });
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Returns whether the batch should be written now, while it is still in the CPU cache.
    pub fn is_full(&self) -> bool {
        self.open.is_none() && self.bytes.len() >= LARGEST_PACKET / 2 || self.bytes.len() >= 2 * LARGEST_PACKET
    }

    /// Empties the batch, calling `write` once for each frame.
    pub fn drain(&mut self, mut write: impl FnMut(&[u8])) {
        self.close();
        self.frames.drain(..).for_each(|frame| write(&self.bytes[frame]));
        self.bytes.clear();
    }

    /// Finishes the open frame by updating its headers to cover all joined segments.
    fn close(&mut self) {
        let (Some(JoinedSegments { start, first, .. }), Some(frame)) = (self.open.take(), self.frames.last_mut())
        else {
            return;
        };
        if frame.end == self.bytes.len() {
            return;
        }
        frame.end = self.bytes.len();
        let (virtio, packet) = self.bytes[frame.start..].split_at_mut(start - frame.start);
        let (length, is_ipv4) = (packet.len() as u16, first.tcp_start == 20);
        let put = |packet: &mut [u8], at: usize, value: u16| packet[at..at + 2].copy_from_slice(&value.to_be_bytes());
        if is_ipv4 {
            put(packet, 2, length);
            put(packet, 10, 0);
            put(packet, 10, !checksum(&packet[..20], 0));
        } else {
            put(packet, 4, length - 40);
        }
        // The kernel completes the checksum from this pseudo-header sum, if it ever needs it.
        put(packet, first.tcp_start + 16, pseudo_header_sum(packet, first.tcp_start));
        const NEEDS_CHECKSUM: u8 = 1;
        virtio[..2].copy_from_slice(&[NEEDS_CHECKSUM, if is_ipv4 { 1 } else { 4 }]);
        for (field, value) in virtio[2..].chunks_mut(2).zip([first.headers, first.payload, first.tcp_start, 16]) {
            field.copy_from_slice(&(value as u16).to_ne_bytes());
        }
    }
}

impl JoinedSegments {
    fn takes(&self, joined: &[u8], segment: JoinableSegment, packet: &[u8]) -> bool {
        let JoinableSegment { tcp_start: tcp, headers, payload, .. } = self.first;
        // The IP and TCP headers must match, except for lengths, the IPv4 ID, the sequence number, flags and checksums.
        let ip = if tcp == 20 { [0..2, 6..10, 12..20] } else { [0..4, 6..8, 8..40] };
        let same = ip.into_iter().chain([tcp..tcp + 4, tcp + 8..tcp + 13, tcp + 14..tcp + 16, tcp + 18..headers]);
        (segment.tcp_start, segment.headers, segment.sequence) == (tcp, headers, self.next_sequence)
            && segment.payload <= payload
            && joined.len() + segment.payload <= LARGEST_PACKET
            && same.into_iter().all(|range| joined[range.clone()] == packet[range])
    }
}

impl JoinableSegment {
    fn parse(packet: &[u8]) -> Option<Self> {
        const DONT_FRAGMENT: [u8; 2] = [0x40, 0];
        let ip = IpPacket::parse(packet).filter(|ip| ip.protocol == TCP && !ip.has_options && ip.fragment.is_none())?;
        let (tcp_start, tcp) = (packet.len() - ip.payload.len(), TcpHeader::parse(ip.payload)?);
        let has_plain_ip = ip.source.is_ipv6() || packet[6..8] == DONT_FRAGMENT && checksum(&packet[..20], 0) == 0xffff;
        // Joining replaces the checksum, so it is verified first. Otherwise a corrupt segment would become valid.
        let is_intact = || checksum(ip.payload, pseudo_header_sum(packet, tcp_start).into()) == 0xffff;
        (has_plain_ip && tcp.payload > 0 && tcp.flags & !PSH == ACK && is_intact()).then_some(Self {
            tcp_start,
            headers: tcp_start + usize::from(tcp.length?),
            payload: tcp.payload as usize,
            sequence: tcp.sequence,
            pushed: tcp.flags & PSH != 0,
        })
    }
}

fn pseudo_header_sum(packet: &[u8], tcp_start: usize) -> u16 {
    let addresses = if tcp_start == 20 { 12..20 } else { 8..40 };
    checksum(&packet[addresses], u64::from(TCP) + (packet.len() - tcp_start) as u64)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use tun_rs::{VirtioNetHdr, gso_split};

    use super::*;

    fn segment(ipv6: bool, port: u8, sequence: u32, payload: usize, flags: u8) -> Vec<u8> {
        let mut tcp =
            [&[0, port, 0, 80][..], &sequence.to_be_bytes(), &[0, 0, 0, 9, 0x60, flags, 1, 0, 0, 0, 0, 0, 1, 1, 1, 1]]
                .concat();
        tcp.extend((0..payload as u32).map(|n| sequence.wrapping_add(n) as u8));
        let mut packet = if ipv6 {
            [&[0x60, 0, 0, 0][..], &(tcp.len() as u16).to_be_bytes(), &[TCP, 64], &[0xfd; 32]].concat()
        } else {
            [&[0x45, 0][..], &(tcp.len() as u16 + 20).to_be_bytes(), &[0, 0, 0x40, 0, 64, TCP, 0, 0], &[10; 8]].concat()
        };
        let tcp_start = packet.len();
        if !ipv6 {
            let sum = !checksum(&packet, 0);
            packet[10..12].copy_from_slice(&sum.to_be_bytes());
        }
        packet.extend(tcp);
        let sum = !checksum(&packet[tcp_start..], pseudo_header_sum(&packet, tcp_start).into());
        packet[tcp_start + 16..][..2].copy_from_slice(&sum.to_be_bytes());
        packet
    }

    fn commit(batch: &mut WriteBatch, packets: &[Vec<u8>]) {
        for packet in packets {
            batch.reserve()[..packet.len()].copy_from_slice(packet);
            batch.commit(packet.len());
        }
    }

    /// Returns how many writes the packets need, after checking that tun-rs splits those into the same packets again.
    fn writes_for(packets: &[Vec<u8>]) -> usize {
        let (mut batch, mut writes, mut cut) = (WriteBatch::new(true), 0, Vec::new());
        commit(&mut batch, packets);
        batch.drain(|frame| {
            writes += 1;
            let (header, mut packet) = (VirtioNetHdr::decode(frame).unwrap(), frame[VIRTIO_NET_HDR_LEN..].to_vec());
            if header.gso_type == 0 {
                return cut.push(packet);
            }
            let (mut slots, mut sizes) = (vec![vec![0; 2000]; 200], [0; 200]);
            let count = gso_split(&mut packet, header, &mut slots, &mut sizes, 0, header.gso_type == 4).unwrap();
            cut.extend(slots.iter().zip(sizes).take(count).map(|(slot, size)| slot[..size].to_vec()));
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
        let packets: Vec<_> = (0..5000).map(&mut packet).collect();
        assert!(writes_for(&packets) < 4500);
    }
}
