//! Superpackets: TCP packets that stand for several segments, as with segmentation offload. It does no I/O.
//!
//! Hosts keep an MTU of 1,280, and so never depend on a path's. The sending agent cuts a superpacket to the size of the
//! path, and the receiving host segments it again only if it has to forward it. A reserved bit of the TCP header marks
//! a superpacket. Its checksum field holds the segment size instead, since WireGuard's tag covers every byte.

use vpc_protocol::{
    access::{TCP, UDP},
    datagram::MTU,
    ip::{ACK, FIN, PSH},
};

use crate::system::checksum;

/// With the headers of its parts, a superpacket of this size still leaves in one UDP send.
pub const MAX_BYTES: usize = 60_000;

const MARK: u8 = 0x08;
const ECE: u8 = 0x40;
const CWR: u8 = 0x80;
/// Linux sends no smaller segments.
const MIN_SEGMENT_BYTES: usize = 8;
/// This leaves room for options and a few extension headers.
const MAX_HEADER_BYTES: usize = 256;

/// Where the parts of a TCP or UDP packet start, and the payload of each segment that it stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub protocol: u8,
    pub transport: usize,
    pub headers: usize,
    pub segment_bytes: usize,
}

impl Layout {
    /// Returns `None` unless the packet is a superpacket.
    #[inline]
    pub fn of_superpacket(packet: &[u8]) -> Option<Self> {
        let transport = plain_tcp_start(packet).filter(|start| packet[start + 12] & MARK != 0)?;
        let segment_bytes = u16::from_be_bytes([packet[transport + 16], packet[transport + 17]]).into();
        Self::new(packet, TCP, transport, segment_bytes).filter(|layout| layout.may_mark(packet))
    }

    /// Returns `None` if the packet has no such header or no payload, or if its segments would exceed the MTU.
    #[inline]
    pub fn new(packet: &[u8], protocol: u8, transport: usize, segment_bytes: usize) -> Option<Self> {
        let length = if protocol == UDP { 8 } else { usize::from(packet.get(transport + 12)? >> 4) * 4 };
        let headers = transport + length;
        let is_whole = transport >= if is_ipv4(packet) { 20 } else { 40 } && (protocol == UDP || length >= 20);
        let fits = headers <= MAX_HEADER_BYTES && segment_bytes > 0 && headers + segment_bytes <= MTU;
        (is_whole && fits && headers < packet.len()).then_some(Self { protocol, transport, headers, segment_bytes })
    }

    /// Turns the packet into a superpacket, unless its headers are too unusual for one. Returns whether it did.
    pub fn mark(self, packet: &mut [u8]) -> bool {
        let may_mark = self.may_mark(packet);
        if may_mark {
            packet[self.transport + 12] |= MARK;
            put(packet, self.transport + 16, self.segment_bytes as u16);
        }
        may_mark
    }

    #[inline]
    fn may_mark(self, packet: &[u8]) -> bool {
        plain_tcp_start(packet) == Some(self.transport)
            && packet[self.transport + 13] & !(PSH | FIN | ECE) == ACK
            && self.segment_bytes >= MIN_SEGMENT_BYTES
    }

    /// Passes `each` the ordinary packets that this one stands for. It overwrites the packet.
    pub fn segment(self, packet: &mut [u8], mut each: impl FnMut(&mut [u8])) {
        self.split(packet, self.segment_bytes, |segment| {
            self.leave_checksum_to_device(segment);
            finish_checksum(segment, self.transport, self.checksum_offset());
            each(segment);
        });
    }

    /// Passes `each` the parts of a superpacket, which are superpackets of at most `limit` bytes. It overwrites the
    /// packet. `limit` must be at least the MTU.
    #[inline]
    pub fn cut(self, packet: &mut [u8], limit: usize, each: impl FnMut(&mut [u8])) {
        self.split(packet, limit - self.headers, each);
    }

    /// Makes the packet what a device with checksum offload gets: unmarked, with the sum of the pseudo-header in place.
    pub(super) fn leave_checksum_to_device(self, packet: &mut [u8]) {
        if self.protocol == TCP {
            packet[self.transport + 12] &= !MARK;
        }
        if is_ipv4(packet) {
            put(packet, 10, 0);
            put(packet, 10, !checksum(&packet[..self.transport], 0));
        }
        put(packet, self.transport + self.checksum_offset(), pseudo_header_sum(packet, self.protocol, self.transport));
    }

    fn checksum_offset(self) -> usize {
        if self.protocol == TCP { 16 } else { 6 }
    }

    /// Each part's headers are written over the end of the part before, so no payload is copied.
    #[inline]
    fn split(self, packet: &mut [u8], step: usize, mut each: impl FnMut(&mut [u8])) {
        let (Self { transport, headers, .. }, mut original) = (self, [0; MAX_HEADER_BYTES]);
        original[..headers].copy_from_slice(&packet[..headers]);
        let (payload, id) = (packet.len() - headers, u16::from_be_bytes([original[4], original[5]]));
        for (number, offset) in (0..).zip((0..payload).step_by(step)) {
            let part = &mut packet[offset..][..headers + step.min(payload - offset)];
            part[..headers].copy_from_slice(&original[..headers]);
            set_length(part);
            if is_ipv4(part) {
                put(part, 4, id.wrapping_add(number));
            }
            if self.protocol == UDP {
                put(part, transport + 4, (part.len() - transport) as u16);
            } else {
                let sequence: &mut [u8; 4] = part[transport + 4..].first_chunk_mut().expect("the header is whole");
                *sequence = u32::from_be_bytes(*sequence).wrapping_add(offset as u32).to_be_bytes();
                let (is_first, is_last) = (offset == 0, offset + step >= payload);
                part[transport + 13] &= !(if is_first { 0 } else { CWR } | if is_last { 0 } else { PSH | FIN });
            }
            each(part);
        }
    }
}

/// Completes a checksum whose field, `offset` bytes after `start`, holds the sum of the pseudo-header.
pub(crate) fn finish_checksum(packet: &mut [u8], start: usize, offset: usize) {
    let sum = !checksum(&packet[start..], 0);
    // In UDP, 0 would mean that there is no checksum.
    put(packet, start + offset, if sum == 0 { 0xffff } else { sum });
}

/// Fills in the checksum of a TCP packet that has no IP options. It leaves any other packet alone.
pub fn fill_tcp_checksum(packet: &mut [u8]) {
    if let Some(start) = plain_tcp_start(packet) {
        put(packet, start + 16, pseudo_header_sum(packet, TCP, start));
        finish_checksum(packet, start, 16);
    }
}

/// Returns where the TCP header starts, in a packet that has one and is neither a fragment nor has IP options.
#[inline]
pub fn plain_tcp_start(packet: &[u8]) -> Option<usize> {
    let start = match *packet.first_chunk::<10>()? {
        [0x45, _, _, _, _, _, 0 | 0x40, 0, _, TCP] => 20,
        [0x60..=0x6f, _, _, _, _, _, TCP, ..] => 40,
        _ => return None,
    };
    (packet.len() >= start + 20).then_some(start)
}

pub(super) fn pseudo_header_sum(packet: &[u8], protocol: u8, transport: usize) -> u16 {
    let addresses = if is_ipv4(packet) { 12..20 } else { 8..40 };
    checksum(&packet[addresses], u64::from(protocol) + (packet.len() - transport) as u64)
}

/// Sets the IP header's length field to that of the slice.
#[inline]
pub(super) fn set_length(packet: &mut [u8]) {
    if is_ipv4(packet) { put(packet, 2, packet.len() as u16) } else { put(packet, 4, (packet.len() - 40) as u16) }
}

#[inline]
fn is_ipv4(packet: &[u8]) -> bool {
    packet.first().is_some_and(|first| first >> 4 == 4)
}

#[inline]
fn put(packet: &mut [u8], at: usize, value: u16) {
    packet[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

#[cfg(all(test, target_os = "linux"))]
pub(super) mod tests {
    use tun_rs::{VirtioNetHdr, gso_split};

    use super::*;

    /// Builds a TCP packet with valid checksums, whose bytes follow from their sequence numbers.
    pub fn tcp(ipv6: bool, port: u8, sequence: u32, payload: usize, flags: u8) -> Vec<u8> {
        let rest = [0, 0, 0, 9, 0x60, flags, 1, 0, 0, 0, 0, 0, 1, 1, 1, 1];
        let mut segment = [&[0, port, 0, 80][..], &sequence.to_be_bytes(), &rest].concat();
        segment.extend((0..payload as u32).map(|n| sequence.wrapping_add(n) as u8));
        let mut packet = in_ip(ipv6, TCP, &segment);
        fill_tcp_checksum(&mut packet);
        packet
    }

    fn in_ip(ipv6: bool, protocol: u8, payload: &[u8]) -> Vec<u8> {
        let mut packet = match ipv6 {
            true => [&[0x60, 0, 0, 0, 0, 0, protocol, 64][..], &[0xfd; 32], payload].concat(),
            false => [&[0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, protocol, 0, 0][..], &[10; 8], payload].concat(),
        };
        set_length(&mut packet);
        if !ipv6 {
            let sum = !checksum(&packet[..20], 0);
            put(&mut packet, 10, sum);
        }
        packet
    }

    /// Returns the packets that tun-rs makes of one with this virtio header.
    pub fn split_by_tun_rs(header: VirtioNetHdr, packet: &[u8]) -> Vec<Vec<u8>> {
        let (mut slots, mut sizes, ipv6) = (vec![vec![0; 2000]; 200], [0; 200], !is_ipv4(packet));
        let count = gso_split(&mut packet.to_vec(), header, &mut slots, &mut sizes, 0, ipv6).unwrap();
        slots.iter().zip(sizes).take(count).map(|(slot, size)| slot[..size].to_vec()).collect()
    }

    #[test]
    fn tcp_and_udp_are_segmented_as_another_implementation_does_it() {
        for (ipv6, protocol) in [(false, TCP), (true, TCP), (false, UDP), (true, UDP)] {
            let mut packet = match protocol {
                TCP => tcp(ipv6, 1, u32::MAX - 3000, 10_500, ACK | PSH | FIN),
                _ => in_ip(ipv6, UDP, &[7; 10_508]),
            };
            let layout = Layout::new(&packet, protocol, if ipv6 { 40 } else { 20 }, 1000).unwrap();
            let header = VirtioNetHdr {
                flags: 1,
                gso_type: if protocol == UDP { 5 } else { [1, 4][usize::from(ipv6)] },
                hdr_len: layout.headers as u16,
                gso_size: 1000,
                csum_start: layout.transport as u16,
                csum_offset: layout.checksum_offset() as u16,
            };
            let (expected, mut segments) = (split_by_tun_rs(header, &packet), Vec::new());
            assert_eq!(layout.mark(&mut packet), protocol == TCP);
            layout.segment(&mut packet, |segment| segments.push(segment.to_vec()));
            assert!(segments == expected && segments.len() == 11);
        }
    }

    #[test]
    fn a_superpacket_needs_the_mark_plain_headers_and_segments_that_fit_the_mtu() {
        let is_superpacket = |flags, segment_bytes: u16, mark| {
            let mut packet = tcp(false, 1, 0, 5000, flags);
            packet[32] |= mark;
            put(&mut packet, 36, segment_bytes);
            Layout::of_superpacket(&packet).is_some()
        };
        assert!(is_superpacket(ACK, 1236, MARK));
        let (syn, reset) = (ACK | 2, ACK | 4);
        for (flags, segment_bytes, mark) in
            [(ACK, 1236, 0), (ACK, 1237, MARK), (ACK, 7, MARK), (syn, 99, MARK), (reset, 99, MARK)]
        {
            assert!(!is_superpacket(flags, segment_bytes, mark), "{flags} {segment_bytes} {mark}");
        }
    }
}
