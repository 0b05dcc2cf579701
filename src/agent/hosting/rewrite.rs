//! Changes a packet's addresses and ports, and keeps its checksums right. It does no I/O.

use std::net::IpAddr;

use smoltcp::wire::checksum;
use vpc_protocol::{
    access::{ICMP, SCTP, TCP, UDP},
    ip::{ICMPV6, IpPacket},
};

use crate::packets::inner::Tuple;

const ICMP_HEADER_BYTES: usize = 8;

/// Gives the packet this tuple. A later fragment gets only the addresses. It may be the start of a packet, as ICMP
/// quotes it.
pub fn set_tuple(packet: &mut [u8], to: Tuple) -> Option<()> {
    let ip = IpPacket::parse(packet)?;
    let (start, protocol, has_ports) = (packet.len() - ip.payload.len(), ip.protocol, ip.transport().is_some());
    let is_whole = ip.fragment.is_none();
    let mut change = set_addresses(packet, to.source.ip(), to.destination.ip());
    let transport = Some(&mut packet[start..]).filter(|transport| has_ports && transport.len() >= 4)?;
    let ports = (u32::from(to.source.port()) << 16 | u32::from(to.destination.port())).to_be_bytes();
    let (has_other_ports, sctp_error) =
        (transport[..4] != ports, (protocol == SCTP && is_whole).then(|| sctp_error(transport)));
    change = checksum::combine(&[change, replace(&mut transport[..4], &ports)]);
    match protocol {
        TCP => adjust(transport, 16, change),
        // In UDP, 0 means that there is no checksum.
        UDP if transport.get(6..8) != Some(&[0, 0]) => adjust(transport, 6, change),
        SCTP if has_other_ports && sctp_error == Some(Some(0)) => {
            transport[8..12].fill(0);
            let sum = crc32c::crc32c(transport);
            transport[8..12].copy_from_slice(&sum.to_le_bytes());
            Some(())
        }
        _ => Some(()),
    }
}

/// Makes an ICMP error one about the flow that has this tuple in the error's own direction.
pub fn set_tuple_of_error(packet: &mut [u8], to: Tuple) -> Option<()> {
    let ip = IpPacket::parse(packet).filter(|ip| ip.fragment.is_none())?;
    let (start, protocol) = (packet.len() - ip.payload.len(), ip.protocol);
    set_addresses(packet, to.source.ip(), to.destination.ip());
    let message = &mut packet[start..];
    set_tuple(message.get_mut(ICMP_HEADER_BYTES..)?, to.reversed());
    message[2..4].fill(0);
    let (source, destination) = (to.source.ip().into(), to.destination.ip().into());
    let pseudo_header = checksum::pseudo_header(&source, &destination, ICMPV6.into(), message.len() as u32);
    let sum = checksum::combine(&[checksum::data(message), if protocol == ICMP { 0 } else { pseudo_header }]);
    message[2..4].copy_from_slice(&(!sum).to_be_bytes());
    Some(())
}

/// Returns what the change adds to a checksum. The addresses must be of the packet's family.
fn set_addresses(packet: &mut [u8], source: IpAddr, destination: IpAddr) -> u16 {
    match (source, destination) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let change = replace(&mut packet[12..20], [source.octets(), destination.octets()].as_flattened());
            adjust(packet, 10, change);
            change
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            replace(&mut packet[8..40], [source.octets(), destination.octets()].as_flattened())
        }
        _ => 0,
    }
}

/// Overwrites a field, and returns what that adds to a checksum, as in RFC 1624.
fn replace(field: &mut [u8], new: &[u8]) -> u16 {
    let change = checksum::combine(&[!checksum::data(field), checksum::data(new)]);
    field.copy_from_slice(new);
    change
}

fn adjust(bytes: &mut [u8], at: usize, change: u16) -> Option<()> {
    let field = bytes.get_mut(at..)?.first_chunk_mut()?;
    let sum = !checksum::combine(&[!u16::from_be_bytes(*field), change]);
    *field = if sum == 0 { u16::MAX } else { sum }.to_be_bytes();
    Some(())
}

/// Returns 0 if the checksum is right. A damaged packet must not get a valid one.
fn sctp_error(packet: &[u8]) -> Option<u32> {
    let stored = u32::from_le_bytes(*packet.get(8..)?.first_chunk()?);
    let sum = [&packet[..8], &[0; 4], &packet[12..]].into_iter().fold(0, crc32c::crc32c_append);
    Some(stored ^ sum)
}
