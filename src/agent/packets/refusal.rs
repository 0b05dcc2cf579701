//! Builds the TCP resets and ICMP errors that tell a sender at once that it is refused. It does no I/O.

use std::net::IpAddr;

use smoltcp::{
    phy::ChecksumCapabilities,
    wire::{IpRepr, checksum},
};
use vpc_protocol::{
    access::{ICMP, TCP},
    ip::{ACK, ICMPV6, RST},
};

use super::inner::{Body, Inner, Tuple};

/// An ICMP error quotes enough for any transport header after a few extension headers.
const QUOTED_BYTES: usize = 128;

/// Returns the refusal for a packet. Resets, errors and echo replies get none, so two firewalls cannot form a loop.
pub fn of(packet: &[u8], Inner { tuple, body, .. }: Inner) -> Option<Vec<u8>> {
    match body {
        Body::Tcp(segment) if segment.flags & RST != 0 => None,
        Body::Tcp(segment) if segment.flags & ACK != 0 => Some(reset(tuple.reversed(), segment.ack)),
        Body::Tcp(segment) => {
            Some(tcp(tuple.reversed(), 0, segment.sequence.wrapping_add(segment.sequence_length()), RST | ACK))
        }
        Body::Datagram | Body::EchoRequest => {
            // "Port unreachable" is the only ICMP error that programs treat as a refusal.
            let (protocol, header) = if tuple.source.is_ipv4() { (ICMP, [3, 3]) } else { (ICMPV6, [1, 4]) };
            let message = [&header[..], &[0; 6], &packet[..packet.len().min(QUOTED_BYTES)]].concat();
            Some(assemble(tuple.destination.ip(), tuple.source.ip(), protocol, &message, 2))
        }
        Body::EchoReply | Body::Error | Body::LaterFragment => None,
    }
}

pub fn reset(tuple: Tuple, sequence: u32) -> Vec<u8> {
    tcp(tuple, sequence, 0, RST)
}

pub fn tcp(Tuple { source, destination, .. }: Tuple, sequence: u32, ack: u32, flags: u8) -> Vec<u8> {
    let ports = [source.port().to_be_bytes(), destination.port().to_be_bytes()].concat();
    let header = [&ports[..], &sequence.to_be_bytes(), &ack.to_be_bytes(), &[5 << 4, flags], &[0; 6]].concat();
    assemble(source.ip(), destination.ip(), TCP, &header, 16)
}

/// Builds an IP packet and fills in the payload's checksum. Both addresses must be of the same family.
pub fn assemble(source: IpAddr, destination: IpAddr, protocol: u8, payload: &[u8], checksum_at: usize) -> Vec<u8> {
    let ip = IpRepr::new(source.into(), destination.into(), protocol.into(), payload.len(), 64);
    let mut packet = vec![0; ip.header_len()];
    ip.emit(&mut packet[..], &ChecksumCapabilities::default());
    let pseudo_header = checksum::pseudo_header(&ip.src_addr(), &ip.dst_addr(), protocol.into(), payload.len() as u32);
    let sum = checksum::combine(&[checksum::data(payload), if protocol == ICMP { 0 } else { pseudo_header }]);
    packet.extend(payload);
    packet[ip.header_len() + checksum_at..][..2].copy_from_slice(&(!sum).to_be_bytes());
    packet
}
