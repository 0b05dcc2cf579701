//! Parses enough of a packet to find its connection, and builds the packets that smoltcp does not. It does no I/O.

use std::net::{IpAddr, SocketAddr};

use smoltcp::{
    phy::ChecksumCapabilities,
    wire::{IpProtocol, IpRepr, TCP_HEADER_LEN, TcpPacket, TcpSeqNumber, UDP_HEADER_LEN, UdpPacket, UdpRepr},
};
use vpc_protocol::{
    access::{ICMP, TCP, UDP},
    ip::{ACK, ICMPV6, IpPacket, RST, SYN, TcpHeader},
};

const HOP_LIMIT: u8 = 64;
const ICMP_HEADER_BYTES: usize = 8;

/// The address pair that identifies a connection or a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ends {
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

#[derive(Debug, PartialEq)]
pub enum Packet<'a> {
    Tcp {
        ends: Ends,
        opens: bool,
    },
    Udp {
        ends: Ends,
        payload: &'a [u8],
    },
    /// The remote end of this UDP flow is closed.
    PortUnreachable(Ends),
    Ping,
    Fragment,
    Other,
}

impl<'a> Packet<'a> {
    /// Checksums are not verified: WireGuard has authenticated every byte.
    pub fn parse(bytes: &'a [u8]) -> Self {
        IpPacket::parse(bytes).and_then(Self::inside).unwrap_or(Self::Other)
    }

    /// Parses a UDP datagram that was reassembled from fragments.
    pub fn udp(source: IpAddr, destination: IpAddr, payload: &'a [u8]) -> Self {
        let ip = IpPacket { source, destination, protocol: UDP, fragment: None, has_options: false, payload };
        Self::inside(ip).unwrap_or(Self::Other)
    }

    fn inside(ip: IpPacket<'a>) -> Option<Self> {
        match (ip.protocol, ip.payload) {
            // smoltcp does not read past IPv6 extension headers.
            _ if ip.has_options && ip.source.is_ipv6() => None,
            _ if ip.fragment.is_some() => Some(Self::Fragment),
            (TCP, payload) => {
                let header = TcpHeader::parse(payload).filter(|header| header.length.is_some())?;
                Some(Self::Tcp { ends: Ends::of(&ip)?, opens: header.opens() && header.flags & RST == 0 })
            }
            (UDP, payload) => {
                Some(Self::Udp { ends: Ends::of(&ip)?, payload: UdpPacket::new_checked(payload).ok()?.payload() })
            }
            (ICMP, [8, 0, ..]) | (ICMPV6, [128, 0, ..]) => Some(Self::Ping),
            (ICMP, [3, 3, ..]) | (ICMPV6, [1, 4, ..]) => {
                let quoted = IpPacket::parse(ip.payload.get(ICMP_HEADER_BYTES..)?)?;
                let Ends { local: remote, remote: local } = Ends::of(&quoted)?;
                // A member may report only its own ports as unreachable.
                (quoted.protocol == UDP && remote.ip() == ip.source)
                    .then_some(Self::PortUnreachable(Ends { local, remote }))
            }
            _ => None,
        }
    }
}

impl Ends {
    /// Returns the ends as the packet's receiver sees them.
    fn of(ip: &IpPacket) -> Option<Self> {
        let port = |at| ip.transport_field(at).filter(|port| *port != 0);
        Some(Self { local: (ip.destination, port(2)?).into(), remote: (ip.source, port(0)?).into() })
    }
}

/// The fields of a TCP header that loss recovery needs.
#[derive(Clone, Copy)]
pub struct Segment {
    pub sequence: TcpSeqNumber,
    /// SYN and FIN each count as one byte.
    pub length: usize,
    pub ack: Option<TcpSeqNumber>,
    pub window: u16,
    pub is_syn: bool,
}

impl Segment {
    /// Returns `None` for a malformed segment or a reset.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let header = TcpHeader::parse(IpPacket::parse(bytes)?.transport()?)?;
        (header.length.is_some() && header.flags & RST == 0).then(|| Self {
            sequence: TcpSeqNumber(header.sequence.cast_signed()),
            length: header.sequence_length() as usize,
            ack: (header.flags & ACK != 0).then_some(TcpSeqNumber(header.ack.cast_signed())),
            window: header.window,
            is_syn: header.flags & SYN != 0,
        })
    }
}

/// A synthetic ACK that appears to come from the peer. It never leaves this process, and has no TCP checksum.
pub struct Ack {
    pub sequence: TcpSeqNumber,
    pub number: TcpSeqNumber,
    pub window: u16,
}

impl Ack {
    /// Builds the packet. The array is sized for IPv6, so an IPv4 packet is followed by padding.
    pub fn packet(&self, Ends { local, remote }: Ends) -> [u8; 40 + TCP_HEADER_LEN] {
        let mut bytes = [0; _];
        let ip = IpRepr::new(remote.ip().into(), local.ip().into(), IpProtocol::Tcp, TCP_HEADER_LEN, HOP_LIMIT);
        ip.emit(&mut bytes[..], &ChecksumCapabilities::default());
        let mut header = TcpPacket::new_unchecked(&mut bytes[ip.header_len()..]);
        header.set_src_port(remote.port());
        header.set_dst_port(local.port());
        header.set_seq_number(self.sequence);
        header.set_ack_number(self.number);
        header.set_header_len(TCP_HEADER_LEN as u8);
        header.set_ack(true);
        header.set_window_len(self.window);
        bytes
    }
}

/// A UDP packet that is yet to be written.
pub struct Datagram<'a> {
    ip: IpRepr,
    udp: UdpRepr,
    payload: &'a [u8],
}

impl<'a> Datagram<'a> {
    pub fn new(Ends { local, remote }: Ends, payload: &'a [u8]) -> Self {
        let length = UDP_HEADER_LEN + payload.len();
        let ip = IpRepr::new(local.ip().into(), remote.ip().into(), IpProtocol::Udp, length, HOP_LIMIT);
        Self { ip, udp: UdpRepr { src_port: local.port(), dst_port: remote.port() }, payload }
    }

    pub fn size(&self) -> usize {
        self.ip.buffer_len()
    }

    /// Returns whether the size fits the IP length field, which in IPv6 excludes the header.
    pub fn fits_ip(&self) -> bool {
        let counted = if let IpRepr::Ipv4(_) = self.ip { self.size() } else { self.ip.payload_len() };
        counted <= u16::MAX.into()
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.size()];
        self.write(&mut bytes);
        bytes
    }

    pub fn write(&self, buffer: &mut [u8]) {
        let (Self { ip, udp, payload }, checksums) = (self, ChecksumCapabilities::default());
        ip.emit(&mut *buffer, &checksums);
        let mut packet = UdpPacket::new_unchecked(&mut buffer[ip.header_len()..]);
        let fill = |room: &mut [u8]| room.copy_from_slice(payload);
        udp.emit(&mut packet, &ip.src_addr(), &ip.dst_addr(), payload.len(), fill, &checksums);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_datagram_reads_back_in_both_families_and_no_part_of_one_does() {
        for (local, remote) in [("198.19.0.2:1", "198.19.0.3:2"), ("[fd00::2]:1", "[fd00::3]:2")] {
            let (local, remote) = (local.parse().unwrap(), remote.parse().unwrap());
            let bytes = Datagram::new(Ends { local, remote }, b"hello").to_vec();
            let ends = Ends { local: remote, remote: local };
            assert_eq!(Packet::parse(&bytes), Packet::Udp { ends, payload: b"hello" });
            assert!((0..bytes.len()).all(|length| Packet::parse(&bytes[..length]) == Packet::Other));
        }
    }
}
