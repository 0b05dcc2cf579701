//! The header of every UDP datagram, and the messages that bind an agent's UDP address. It does no I/O.

use vpc_auth::proof::{MacKey, TAG_BYTES};
use vpc_types::address::Index;

pub const HEADER_BYTES: usize = 16;
/// These are the offsets of the header fields that identify a datagram's sender.
pub const TYPE_AT: usize = 1;
pub const HOP_AT: usize = 2;
pub const FRAGMENT_AT: usize = 3;
pub const SOURCE_AT: usize = 6;
pub const SESSION_AT: usize = 12;
/// The size of the largest packet that a host sends or receives, which is the minimum MTU of IPv6. Only a superpacket,
/// which stands for several TCP segments, is larger.
pub const MTU: usize = 1280;
pub const WIREGUARD_BYTES: usize = 32;
/// A datagram is this much larger than the packet in it.
pub const OVERHEAD_BYTES: usize = HEADER_BYTES + WIREGUARD_BYTES;
/// A path is taken to carry datagrams of this size until probes show otherwise.
pub const BASE_DATAGRAM_BYTES: usize = OVERHEAD_BYTES + MTU;
/// This fills a jumbo frame of 9,000 bytes over IPv4.
pub const MAX_DATAGRAM_BYTES: usize = 8972;
pub const BINDING_BYTES: usize = HEADER_BYTES + 8 + 2 * TAG_BYTES;
/// An Echo is a header plus 8 bytes of the sender's choice. That is too few to reflect another protocol's message at a
/// spoofed source address.
pub const ECHO_BYTES: usize = HEADER_BYTES + 8;

/// The `fragment` field of a whole datagram.
pub const WHOLE: [u8; 3] = [0; 3];
/// The `fragment` field of a whole datagram from a bulk flow, which others may overtake. It reads as the only piece of a
/// datagram, so a receiver need not know it.
pub const BULK: [u8; 3] = [0, 0, 1];

/// The first byte in protocol version 1. Its top bit distinguishes it from plain WireGuard, so both can share a socket.
const VERSION: u8 = 0x81;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    /// A WireGuard datagram follows.
    Data = 1,
    Bind = 2,
    Challenge = 3,
    Bound = 4,
    /// Like `Data`, but sent straight from member to member. Only WireGuard authenticates its source.
    Direct = 5,
    /// Asks whether a relay's UDP port is open. It needs no authentication.
    Echo = 6,
    /// The reply to `Echo`, with the same payload. It is never answered, so a spoofed datagram cannot start a loop
    /// between two relays.
    Echoed = 7,
    /// An [envelope](crate::envelope) with a message from or for a device that has an IPv4 address.
    DeviceIpv4 = 8,
    DeviceIpv6 = 9,
}

impl Type {
    /// The types in the order of their numbers.
    const ALL: [Self; 9] = [
        Self::Data,
        Self::Bind,
        Self::Challenge,
        Self::Bound,
        Self::Direct,
        Self::Echo,
        Self::Echoed,
        Self::DeviceIpv4,
        Self::DeviceIpv6,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub kind: Type,
    /// This is 0 from an agent. Between relays it is 1, or the label of a transit link.
    pub hop: u8,
    /// The fragment's position and its datagram's ID, or `WHOLE` or `BULK`. Relays forward it unchanged.
    pub fragment: [u8; 3],
    /// The sender's index. A relay overwrites whatever an agent puts here.
    pub source: Index,
    pub destination: Index,
    /// The session ID of the sending agent on the way to the relay, and of the receiving agent on the way from it.
    pub session: u32,
}

impl Header {
    pub fn new(kind: Type, destination: Index, session: u32) -> Self {
        Self { kind, hop: 0, fragment: WHOLE, source: Index::NONE, destination, session }
    }

    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<Self> {
        let &[VERSION, kind, hop, f0, f1, f2, s0, s1, s2, d0, d1, d2, ref session @ ..] =
            datagram.first_chunk::<HEADER_BYTES>()?
        else {
            return None;
        };
        Some(Self {
            kind: *Type::ALL.get(usize::from(kind).checked_sub(1)?)?,
            hop,
            fragment: [f0, f1, f2],
            source: Index::from_bytes([s0, s1, s2]),
            destination: Index::from_bytes([d0, d1, d2]),
            session: u32::from_be_bytes(*session),
        })
    }

    #[inline]
    pub fn write(&self, datagram: &mut [u8]) {
        datagram[..3].copy_from_slice(&[VERSION, self.kind as u8, self.hop]);
        datagram[3..6].copy_from_slice(&self.fragment);
        datagram[6..9].copy_from_slice(&self.source.to_bytes());
        datagram[9..12].copy_from_slice(&self.destination.to_bytes());
        datagram[12..HEADER_BYTES].copy_from_slice(&self.session.to_be_bytes());
    }
}

pub type Cookie = [u8; TAG_BYTES];

/// A Bind, Challenge or Bound message. All three have the same size, so a reply is never larger than its request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Binding {
    pub kind: Type,
    pub session: u32,
    /// The counter grows with every Bind, and the reply echoes it.
    pub counter: u64,
    pub cookie: Cookie,
}

impl Binding {
    const SIGNED_BYTES: usize = BINDING_BYTES - TAG_BYTES;

    pub fn seal(&self, key: &MacKey) -> [u8; BINDING_BYTES] {
        let mut datagram = [0; BINDING_BYTES];
        let (signed, tag) = datagram.split_at_mut(Self::SIGNED_BYTES);
        Header::new(self.kind, Index::NONE, self.session).write(signed);
        signed[HEADER_BYTES..][..8].copy_from_slice(&self.counter.to_be_bytes());
        signed[HEADER_BYTES + 8..].copy_from_slice(&self.cookie);
        tag.copy_from_slice(&key.tag(signed));
        datagram
    }

    pub fn open(datagram: &[u8], key: &MacKey) -> Option<Self> {
        let (signed, _) =
            datagram.split_at_checked(Self::SIGNED_BYTES).filter(|(signed, tag)| key.verify(signed, tag))?;
        let Header { kind, session, .. } = Header::parse(signed)?;
        let (counter, cookie) = signed[HEADER_BYTES..].split_first_chunk()?;
        Some(Self { kind, session, counter: u64::from_be_bytes(*counter), cookie: cookie.try_into().ok()? })
    }
}

#[cfg(test)]
mod tests {
    use vpc_types::address::testing::index;

    use super::*;

    #[test]
    fn the_header_has_the_specified_layout() {
        let bytes = [0x81, 1, 0, 0x12, 0, 9, 0, 0, 5, 1, 2, 3, 0xaa, 0xbb, 0xcc, 0xdd];
        let header =
            Header { fragment: [0x12, 0, 9], source: index(5), ..Header::new(Type::Data, index(0x010203), 0xaabbccdd) };
        assert_eq!(Header::parse(&bytes), Some(header));
        let mut written = [0; HEADER_BYTES];
        header.write(&mut written);
        assert_eq!(written, bytes);
        assert_eq!(Header::parse(&bytes[..15]), None);
        assert_eq!(Header::parse(&[0x82; 16]), None);
    }

    #[test]
    fn a_binding_message_opens_only_whole_and_under_its_key() {
        let key = MacKey::new(&[1; 32]);
        let message = Binding { kind: Type::Bind, session: 7, counter: 9, cookie: [3; 16] };
        let sealed = message.seal(&key);
        assert_eq!(Binding::open(&sealed, &key), Some(message));
        assert_eq!(Binding::open(&sealed, &MacKey::new(&[2; 32])), None);
        for position in 0..sealed.len() {
            let mut altered = sealed;
            altered[position] ^= 1;
            assert_eq!(Binding::open(&altered, &key), None);
            assert_eq!(Binding::open(&sealed[..position], &key), None);
        }
    }
}
