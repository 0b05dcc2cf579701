//! Parses the IP and TCP headers of the packets inside the tunnel.
//!
//! A packet that the receiving kernel might interpret differently is rejected.

use std::net::IpAddr;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;
pub const ICMPV6: u8 = 58;

const MAX_EXTENSIONS: usize = 8;
const IPV4_HEADER_BYTES: usize = 20;
const IPV6_HEADER_BYTES: usize = 40;
const TCP_HEADER_BYTES: usize = 20;

#[derive(Clone, Copy, Debug)]
pub struct IpPacket<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub fragment: Option<IpFragment>,
    /// Whether there are IPv4 options, or IPv6 extension headers other than the fragment header.
    pub has_options: bool,
    /// The bytes after the last IP header.
    pub payload: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub struct IpFragment {
    /// In IPv4 this includes the protocol, since each protocol numbers its datagrams separately.
    pub id: u32,
    pub offset: usize,
    /// The number of the datagram's bytes that this fragment holds.
    pub length: usize,
    pub has_more: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TcpHeader {
    pub flags: u8,
    pub sequence: u32,
    pub ack: u32,
    pub window: u16,
    /// The length of the header with its options, or `None` if the segment does not hold a header of that length.
    pub length: Option<u8>,
    /// The number of bytes after the header.
    pub payload: u32,
}

/// Returns the source and destination addresses.
#[inline]
pub fn addresses(packet: &[u8]) -> Option<(IpAddr, IpAddr)> {
    match packet.first()? >> 4 {
        4 => Some((bytes::<4>(packet, 12)?.into(), bytes::<4>(packet, 16)?.into())),
        6 => Some((bytes::<16>(packet, 8)?.into(), bytes::<16>(packet, 24)?.into())),
        _ => None,
    }
}

impl<'a> IpPacket<'a> {
    /// Ignores the length field: boringtun has already cut the packet to it, and ICMP quotes only a packet's start.
    #[inline]
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        let (source, destination) = addresses(packet)?;
        let mut ip = Self { source, destination, protocol: 0, fragment: None, has_options: false, payload: &[] };
        if source.is_ipv4() { ip.read_ipv4(packet) } else { ip.read_ipv6(packet) }.map(|()| ip)
    }

    /// Returns the payload if it starts with the transport header, which a later fragment's does not.
    #[inline]
    pub fn transport(&self) -> Option<&'a [u8]> {
        self.fragment.is_none_or(|fragment| fragment.offset == 0).then_some(self.payload)
    }

    /// Reads a 16-bit field, such as a port, from the first eight transport bytes. Every ICMP error quotes those.
    #[inline]
    pub fn transport_field(&self, at: usize) -> Option<u16> {
        bytes(self.transport()?.get(..8)?, at).map(u16::from_be_bytes)
    }

    #[inline]
    fn read_ipv4(&mut self, packet: &'a [u8]) -> Option<()> {
        let (header, payload) = packet.split_at_checked(usize::from(packet[0] & 15) * 4)?;
        let mut options = header.get(IPV4_HEADER_BYTES..)?;
        (self.protocol, self.has_options, self.payload) = (header[9], !options.is_empty(), payload);
        while let [kind @ 1..=255, tail @ ..] = options {
            // Source routing options (131 and 137) are rejected, since they would name another destination.
            let is_allowed = |length: &&u8| **length >= 2 && ![131, 137].contains(kind);
            let length = if *kind == 1 { 1 } else { *tail.first().filter(is_allowed)? };
            options = options.get(length.into()..)?;
        }
        let field = u16::from_be_bytes([header[6], header[7]]);
        let (offset, has_more) = (usize::from(field & 0x1fff) * 8, field & 0x2000 != 0);
        let id = u32::from_be_bytes([0, header[9], header[4], header[5]]);
        self.fragment = (offset > 0 || has_more).then_some(IpFragment { id, offset, length: payload.len(), has_more });
        Some(())
    }

    #[inline]
    fn read_ipv6(&mut self, packet: &'a [u8]) -> Option<()> {
        const FRAGMENT_HEADER: u8 = 44;
        (self.protocol, self.payload) = (packet[6], &packet[IPV6_HEADER_BYTES..]);
        for _ in 0..MAX_EXTENSIONS {
            let Some(rest) = self.transport() else { return Some(()) };
            let length = match self.protocol {
                0 | 60 => (usize::from(*rest.get(1)?) + 1) * 8,
                // A routing header with segments left is rejected, since it would name another destination.
                43 => (usize::from(*rest.get(1).filter(|_| rest.get(3) == Some(&0))?) + 1) * 8,
                51 => (usize::from(*rest.get(1)?) + 2) * 4,
                FRAGMENT_HEADER => {
                    let [_, _, high, low, id @ ..] = bytes::<8>(rest, 0).filter(|_| self.fragment.is_none())?;
                    let (id, offset) = (u32::from_be_bytes(id), usize::from(u16::from_be_bytes([high, low]) & !7));
                    self.fragment = Some(IpFragment { id, offset, length: rest.len() - 8, has_more: low & 1 != 0 });
                    8
                }
                _ => return Some(()),
            };
            self.has_options |= self.protocol != FRAGMENT_HEADER;
            (self.protocol, self.payload) = (rest[0], rest.get(length..)?);
        }
        None
    }
}

impl TcpHeader {
    /// Needs only the fixed part of the header, since a first fragment may end within the options.
    #[inline]
    pub fn parse(segment: &[u8]) -> Option<Self> {
        let header: [u8; TCP_HEADER_BYTES] = bytes(segment, 0)?;
        let length = (header[12] >> 4) * 4;
        Some(Self {
            flags: header[13],
            sequence: u32::from_be_bytes(bytes(&header, 4)?),
            ack: u32::from_be_bytes(bytes(&header, 8)?),
            window: u16::from_be_bytes(bytes(&header, 14)?),
            length: (TCP_HEADER_BYTES..=segment.len()).contains(&length.into()).then_some(length),
            payload: segment.len().saturating_sub(length.into()) as u32,
        })
    }

    #[inline]
    pub fn opens(self) -> bool {
        self.flags & (SYN | ACK) == SYN
    }

    /// Returns how many sequence numbers the segment takes. SYN and FIN take one each.
    pub fn sequence_length(self) -> u32 {
        self.payload + (self.flags & (SYN | FIN)).count_ones()
    }
}

#[inline]
fn bytes<const N: usize>(packet: &[u8], at: usize) -> Option<[u8; N]> {
    packet.get(at..)?.first_chunk().copied()
}
