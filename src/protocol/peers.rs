//! The messages with which members find and test the paths between them. It does no I/O.
//!
//! Each message is an IPv6 packet with "no next header" inside their WireGuard session, which authenticates it. A
//! member that does not support these messages passes them to its kernel, which drops them.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::datagram::{BASE_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES, OVERHEAD_BYTES};

/// Every path is probed with these sizes: the base datagram, half of one, and a third, which fits IPv4's minimum of 576
/// bytes. A message names one of them by its index, and spells any larger size out.
pub const SIZES: [usize; 3] = [BASE_DATAGRAM_BYTES, 672, 456];
const LARGER: u8 = SIZES.len() as u8;
pub const MAX_CANDIDATES: usize = 8;

/// The size of the datagram that holds a Ping or a Pong.
pub const PING_BYTES: usize = OVERHEAD_BYTES + IPV6_HEADER_BYTES + 5;

const IPV6_HEADER_BYTES: usize = 40;
const NO_NEXT_HEADER: u8 = 59;

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// Lists the addresses at which the sender might be reached directly.
    Offer {
        candidates: Vec<SocketAddr>,
        wants_reply: bool,
    },
    /// Asks for a `Pong` on the path that it arrived by.
    Ping {
        stamp: u32,
    },
    Pong {
        stamp: u32,
    },
    /// Probes the MTU of the path in use. It is padded to fill a datagram of this size.
    Size {
        round: u8,
        bytes: usize,
    },
    SizeSeen {
        round: u8,
        bytes: usize,
    },
}

pub fn is_message(packet: &[u8]) -> bool {
    packet.len() >= IPV6_HEADER_BYTES && packet[0] >> 4 == 6 && packet[6] == NO_NEXT_HEADER
}

impl Message {
    pub fn to_packet(&self, source: Ipv6Addr, destination: Ipv6Addr) -> Vec<u8> {
        let mut packet =
            [&[0x60, 0, 0, 0, 0, 0, NO_NEXT_HEADER, 1][..], &source.octets(), &destination.octets()].concat();
        match *self {
            Self::Offer { ref candidates, wants_reply } => {
                packet.extend([1, wants_reply.into()]);
                for candidate in candidates {
                    let address = match candidate.ip() {
                        IpAddr::V4(address) => address.to_ipv6_mapped(),
                        IpAddr::V6(address) => address,
                    };
                    packet.extend(address.octets().into_iter().chain(candidate.port().to_be_bytes()));
                }
            }
            Self::Ping { stamp } => packet.extend([2].into_iter().chain(stamp.to_be_bytes())),
            Self::Pong { stamp } => packet.extend([3].into_iter().chain(stamp.to_be_bytes())),
            Self::Size { round, bytes } => {
                packet.extend([4, round].into_iter().chain(write_size(bytes)));
                packet.resize(bytes - OVERHEAD_BYTES, 0);
            }
            Self::SizeSeen { round, bytes } => packet.extend([5, round].into_iter().chain(write_size(bytes))),
        }
        let length = (packet.len() - IPV6_HEADER_BYTES) as u16;
        packet[4..6].copy_from_slice(&length.to_be_bytes());
        packet
    }

    /// Returns `None` for a malformed message, and for a type that a later version adds.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        Some(match *packet.get(IPV6_HEADER_BYTES..)? {
            [1, wants_reply, ref rest @ ..] => {
                let candidate = |&[ref address @ .., high, low]: &[u8; 18]| {
                    SocketAddr::new(Ipv6Addr::from(*address).to_canonical(), u16::from_be_bytes([high, low]))
                };
                let candidates = rest.as_chunks().0.iter().take(MAX_CANDIDATES).map(candidate).collect();
                Self::Offer { candidates, wants_reply: wants_reply != 0 }
            }
            [2, a, b, c, d, ..] => Self::Ping { stamp: u32::from_be_bytes([a, b, c, d]) },
            [3, a, b, c, d, ..] => Self::Pong { stamp: u32::from_be_bytes([a, b, c, d]) },
            [4, round, ref size @ ..] => Self::Size { round, bytes: read_size(size)? },
            [5, round, ref size @ ..] => Self::SizeSeen { round, bytes: read_size(size)? },
            _ => return None,
        })
    }
}

fn write_size(bytes: usize) -> Vec<u8> {
    match SIZES.iter().position(|size| *size == bytes) {
        Some(class) => vec![class as u8],
        None => [&[LARGER][..], &(bytes as u16).to_be_bytes()].concat(),
    }
}

fn read_size(field: &[u8]) -> Option<usize> {
    match *field {
        [LARGER, high, low, ..] => Some(u16::from_be_bytes([high, low]).into())
            .filter(|bytes| (BASE_DATAGRAM_BYTES + 1..=MAX_DATAGRAM_BYTES).contains(bytes)),
        [class, ..] => SIZES.get(usize::from(class)).copied(),
        [] => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_message_reads_back_and_no_part_of_one_panics() {
        let candidates = ["192.0.2.1:7", "[2001:db8::1]:65535"].map(|text| text.parse().unwrap()).to_vec();
        for message in [
            Message::Offer { candidates, wants_reply: true },
            Message::Ping { stamp: 1 << 31 },
            Message::Pong { stamp: 2 },
            Message::Size { round: 9, bytes: SIZES[0] },
            Message::Size { round: 9, bytes: 1472 },
            Message::SizeSeen { round: 9, bytes: SIZES[2] },
            Message::SizeSeen { round: 9, bytes: MAX_DATAGRAM_BYTES },
        ] {
            let packet = message.to_packet(Ipv6Addr::LOCALHOST, Ipv6Addr::LOCALHOST);
            assert!(is_message(&packet));
            (0..packet.len()).for_each(|length| drop(Message::parse(&packet[..length])));
            assert_eq!(Message::parse(&packet), Some(message));
        }
    }
}
