//! Plain WireGuard between a device and a relay, and the envelope in which the relay and a gateway pass it on. It does no
//! I/O.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use vpc_types::address::Index;

use crate::datagram::{HEADER_BYTES, Header, Type, WIREGUARD_BYTES};

/// The header holds the last four bytes of an address, and the rest of an IPv6 address follows it.
const IPV6_REST_BYTES: usize = 12;

/// Identifies a gateway. It is the highest byte of each session index that the gateway gives a device, so a relay finds
/// the gateway for a message without a table, wherever the device has roamed.
pub type GatewayTag = u8;

/// Where a relay reaches a device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DevicePath {
    pub address: SocketAddr,
    /// The relay's number for the one of its own addresses that the device has dialled, or 0.
    pub local: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Envelope {
    /// The gateway's session ID at the relay.
    pub session: u32,
    pub path: DevicePath,
}

/// What anybody can read of a WireGuard message: its type, and the index that its receiver has chosen for the session.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Message {
    Initiation,
    Response(u32),
    Cookie(u32),
    Data(u32),
}

impl Message {
    /// Returns `None` unless the datagram has the type and the size of a WireGuard message.
    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<Self> {
        let word = |at: usize| Some(u32::from_le_bytes(*datagram.get(at..)?.first_chunk()?));
        match (word(0)?, datagram.len()) {
            (1, 148) => Some(Self::Initiation),
            (2, 92) => word(8).map(Self::Response),
            (3, 64) => word(4).map(Self::Cookie),
            (4, WIREGUARD_BYTES..) => word(4).map(Self::Data),
            _ => None,
        }
    }
}

pub fn tag_of(session_index: u32) -> GatewayTag {
    session_index.to_be_bytes()[0]
}

impl Envelope {
    #[inline]
    pub fn bytes(&self) -> usize {
        HEADER_BYTES + if self.path.address.is_ipv4() { 0 } else { IPV6_REST_BYTES }
    }

    /// Returns the envelope, and the message in it.
    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (header, body) = (Header::parse(datagram)?, &datagram[HEADER_BYTES..]);
        let ([a, b, c], [d, high, low]) = (header.source.to_bytes(), header.destination.to_bytes());
        let (address, message) = match header.kind {
            Type::DeviceIpv4 => (IpAddr::from([b, c, d, a]), body),
            Type::DeviceIpv6 => {
                let (mut octets, (rest, message)) = ([0; 16], body.split_at_checked(IPV6_REST_BYTES)?);
                octets[..IPV6_REST_BYTES].copy_from_slice(rest);
                octets[IPV6_REST_BYTES..].copy_from_slice(&[b, c, d, a]);
                (octets.into(), message)
            }
            _ => return None,
        };
        let path = DevicePath { address: (address, u16::from_be_bytes([high, low])).into(), local: header.hop };
        Some((Self { session: header.session, path }, message))
    }

    /// Writes the envelope's `bytes`. The address's last byte comes first, since a reader tells heavy senders apart by
    /// the source field.
    #[inline]
    pub fn write(&self, datagram: &mut [u8]) {
        let (kind, [b, c, d, a]) = match self.path.address.ip() {
            IpAddr::V4(address) => (Type::DeviceIpv4, address.octets()),
            IpAddr::V6(address) => {
                let [rest @ .., b, c, d, a] = address.octets();
                datagram[HEADER_BYTES..][..IPV6_REST_BYTES].copy_from_slice(&rest);
                (Type::DeviceIpv6, [b, c, d, a])
            }
        };
        let [high, low] = self.path.address.port().to_be_bytes();
        let header = Header::new(kind, Index::from_bytes([d, high, low]), self.session);
        Header { hop: self.path.local, source: Index::from_bytes([a, b, c]), ..header }.write(datagram);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datagram::{BASE_DATAGRAM_BYTES, MTU};

    #[test]
    fn an_envelope_keeps_its_address_and_with_ipv4_fits_every_path_that_members_use() {
        for (address, extra) in [("203.0.113.9:51820", 0), ("[2001:db8:1:2:3:4:5:6]:1", 12)] {
            let envelope = Envelope { session: 7, path: DevicePath { address: address.parse().unwrap(), local: 3 } };
            let mut datagram = vec![4; envelope.bytes() + MTU + WIREGUARD_BYTES];
            envelope.write(&mut datagram);
            assert_eq!(Envelope::parse(&datagram), Some((envelope, &[4; MTU + WIREGUARD_BYTES][..])));
            assert_eq!(datagram.len(), BASE_DATAGRAM_BYTES + extra);
        }
    }
}
