//! Splits and reassembles UDP datagrams that exceed the MTU, which smoltcp cannot do for IPv6. It does no I/O.

use std::{
    collections::{BTreeMap, VecDeque},
    net::IpAddr,
};

use smoltcp::{
    time::{Duration, Instant},
    wire::{IpProtocol, Ipv4Packet, Ipv6Packet},
};
use vpc_protocol::{
    access::UDP,
    datagram::MTU,
    ip::{IpFragment, IpPacket},
};

const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;
const IPV6_FRAGMENT_HEADER: usize = 8;
/// This is the largest size of a UDP datagram, including its header.
const MAX_BYTES: usize = 65_535;
/// This is enough for the largest datagram after a link with an MTU of 576.
const MAX_PARTS: usize = 128;
const MAX_INCOMPLETE: usize = 64;
/// This limit makes one sender's losses or flood evict only that sender's datagrams.
const MAX_INCOMPLETE_PER_SOURCE: usize = 8;
/// This is short: fragments are sent together, and an old one must not complete a later datagram with the same ID.
const LIFETIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub struct Key {
    pub source: IpAddr,
    pub destination: IpAddr,
    id: u32,
}

struct Fragment<'a> {
    key: Key,
    offset: usize,
    is_last: bool,
    bytes: &'a [u8],
}

/// The incomplete datagrams, oldest first.
#[derive(Default)]
pub struct Reassembly(VecDeque<Incomplete>);

struct Incomplete {
    key: Key,
    since: Instant,
    /// The key is the fragment's offset.
    parts: BTreeMap<usize, Vec<u8>>,
    length: Option<usize>,
}

/// Splits a packet into IP fragments. `packet` must be UDP, with no IP options or extension headers.
pub fn split(packet: &[u8], id: u32) -> Vec<Vec<u8>> {
    let is_ipv4 = packet[0] >> 4 == 4;
    let (header, datagram) = packet.split_at(if is_ipv4 { IPV4_HEADER } else { IPV6_HEADER });
    let room = (MTU - header.len() - if is_ipv4 { 0 } else { IPV6_FRAGMENT_HEADER }) / 8 * 8;
    let fragment = |(offset, part): (usize, &[u8])| {
        let has_more = offset + part.len() < datagram.len();
        if is_ipv4 {
            let mut fragment = Ipv4Packet::new_unchecked([header, part].concat());
            fragment.set_total_len((IPV4_HEADER + part.len()) as u16);
            fragment.set_ident(id as u16);
            fragment.set_dont_frag(false);
            fragment.set_more_frags(has_more);
            fragment.set_frag_offset(offset as u16);
            fragment.fill_checksum();
            return fragment.into_inner();
        }
        let (next, position) = ([IpProtocol::Udp.into(), 0], (offset as u16 | u16::from(has_more)).to_be_bytes());
        let mut fragment = Ipv6Packet::new_unchecked([header, &next, &position, &id.to_be_bytes(), part].concat());
        fragment.set_next_header(IpProtocol::Ipv6Frag);
        fragment.set_payload_len((IPV6_FRAGMENT_HEADER + part.len()) as u16);
        fragment.into_inner()
    };
    (0..).step_by(room).zip(datagram.chunks(room)).map(fragment).collect()
}

impl<'a> Fragment<'a> {
    /// Returns `None` unless the packet is a fragment of a UDP datagram.
    fn parse(packet: &'a [u8]) -> Option<Self> {
        let IpPacket { source, destination, protocol, fragment, payload: bytes, .. } = IpPacket::parse(packet)?;
        let IpFragment { id, offset, length, has_more } = fragment?;
        // The lengths differ if extension headers follow the fragment header.
        let is_sound = length > 0 && length == bytes.len() && offset + length <= MAX_BYTES;
        let key = Key { source, destination, id };
        (protocol == UDP && is_sound).then_some(Self { key, offset, is_last: !has_more, bytes })
    }

    fn end(&self) -> usize {
        self.offset + self.bytes.len()
    }
}

impl Reassembly {
    /// Returns the UDP datagram that this fragment completes. `dropped` gets the number of any discarded fragments.
    pub fn add(&mut self, packet: &[u8], now: Instant, mut dropped: impl FnMut(usize)) -> Option<(Key, Vec<u8>)> {
        while let Some(expired) = self.0.pop_front_if(|oldest| oldest.since + LIFETIME <= now) {
            dropped(expired.parts.len());
        }
        let Some(fragment) = Fragment::parse(packet) else {
            dropped(1);
            return None;
        };
        let key = fragment.key;
        let position = self.0.iter().position(|known| known.key == key).unwrap_or_else(|| {
            dropped(self.make_room(key.source));
            self.0.push_back(Incomplete { key, since: now, parts: BTreeMap::new(), length: None });
            self.0.len() - 1
        });
        if !self.0[position].take(&fragment) {
            dropped(1 + self.0.remove(position)?.parts.len());
            return None;
        }
        let Incomplete { parts, length, .. } = &self.0[position];
        length.filter(|length| parts.values().map(Vec::len).sum::<usize>() == *length)?;
        Some((key, Vec::from_iter(self.0.remove(position)?.parts.into_values()).concat()))
    }

    /// Evicts a datagram if a limit is reached, and returns how many fragments it had.
    fn make_room(&mut self, source: IpAddr) -> usize {
        let own: Vec<_> = (0..self.0.len()).filter(|position| self.0[*position].key.source == source).collect();
        let is_full = own.len() >= MAX_INCOMPLETE_PER_SOURCE || self.0.len() >= MAX_INCOMPLETE;
        let oldest = is_full.then(|| own.first().copied().unwrap_or(0));
        oldest.and_then(|position| self.0.remove(position)).map_or(0, |oldest| oldest.parts.len())
    }
}

impl Incomplete {
    /// Adds a fragment, and returns whether it fits. An overlap does not, as it could rewrite ports that policies have
    /// checked.
    fn take(&mut self, fragment: &Fragment) -> bool {
        let end_of = |(offset, part): (&usize, &Vec<u8>)| offset + part.len();
        let overlaps =
            self.parts.range(..fragment.end()).next_back().is_some_and(|last| end_of(last) > fragment.offset);
        let is_second_end = fragment.is_last && self.length.replace(fragment.end()).is_some();
        let end = self.parts.last_key_value().map_or(0, end_of).max(fragment.end());
        let fits = !overlaps
            && !is_second_end
            && self.length.is_none_or(|length| end <= length)
            && self.parts.len() < MAX_PARTS;
        if fits {
            self.parts.insert(fragment.offset, fragment.bytes.to_vec());
        }
        fits
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::packet::{Datagram, Ends},
        *,
    };

    fn packet(local: &str, remote: &str, size: usize) -> Vec<u8> {
        let payload = Vec::from_iter((0..size).map(|position| position as u8));
        Datagram::new(Ends { local: local.parse().unwrap(), remote: remote.parse().unwrap() }, &payload).to_vec()
    }

    #[test]
    fn the_largest_datagram_comes_together_in_any_order() {
        for (packet, header) in [
            (packet("198.19.0.2:1", "198.19.0.3:2", 65_507), IPV4_HEADER),
            (packet("[fd00::2]:1", "[fd00::3]:2", 65_527), IPV6_HEADER),
        ] {
            let (mut fragments, mut reassembly) = (split(&packet, 7), Reassembly::default());
            fastrand::Rng::with_seed(1).shuffle(&mut fragments);
            assert!(fragments.iter().all(|fragment| fragment.len() <= MTU));
            let joined =
                fragments.iter().filter_map(|one| reassembly.add(one, Instant::ZERO, |count| assert_eq!(count, 0)));
            assert!(joined.map(|(_, datagram)| datagram).eq([&packet[header..]]) && reassembly.0.is_empty());
        }
    }

    #[test]
    fn an_overlap_or_a_late_fragment_completes_nothing_and_a_flood_displaces_only_its_senders() {
        let of = |source, id| split(&packet(&format!("198.19.0.{source}:1"), "198.19.0.1:2", 2000), id);
        let (mut reassembly, mut dropped) = (Reassembly::default(), 0);
        let mut completes = |fragment: &[u8], second| {
            reassembly.add(fragment, Instant::from_secs(second), |count| dropped += count).is_some()
        };
        let [repeated, late, patient] = [1, 2, 3].map(|id| of(2, id));
        assert!(![0, 0, 1].into_iter().any(|position| completes(&repeated[position], 0)));
        assert!(!completes(&late[0], 0) && !completes(&late[1], 5) && !completes(&patient[0], 10));
        assert!(!(0..1000).any(|id| completes(&of(3, id)[0], 10)));
        assert!(completes(&patient[1], 10));
        assert_eq!((reassembly.0.len(), dropped), (MAX_INCOMPLETE_PER_SOURCE, 5 + 1000 - MAX_INCOMPLETE_PER_SOURCE));
    }
}
