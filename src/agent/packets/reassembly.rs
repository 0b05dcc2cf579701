//! Reassembles datagrams that the sender has split to fit the path MTU. It does no I/O.

use vpc_protocol::datagram::{MTU, WIREGUARD_BYTES};

pub type DatagramBuffer = [u8; MTU + WIREGUARD_BYTES];

/// A datagram's pieces are sent together, so few datagrams are incomplete at once. A newer one evicts an older one.
const SLOTS: usize = 8;

/// Returns the header's `fragment` field for piece `number` of the pieces `0..=last`.
pub fn label(number: usize, last: usize, id: u16) -> [u8; 3] {
    let [high, low] = id.to_be_bytes();
    [(number << 4 | last) as u8, high, low]
}

/// The incomplete datagrams from one peer. It allocates nothing until it is first used.
#[derive(Default)]
pub struct Reassembly(Vec<Slot>);

#[derive(Default)]
struct Slot {
    id: u16,
    /// An empty piece has not arrived yet.
    pieces: Vec<Vec<u8>>,
}

impl Reassembly {
    /// Adds a piece. If that completes the datagram, writes it to `whole` and returns its length.
    pub fn add(&mut self, [position, high, low]: [u8; 3], piece: &[u8], whole: &mut DatagramBuffer) -> Option<usize> {
        let (number, count) = (usize::from(position >> 4), usize::from(position & 15) + 1);
        let id = u16::from_be_bytes([high, low]);
        self.0.resize_with(SLOTS, Slot::default);
        let slot = &mut self.0[usize::from(id) % SLOTS];
        if slot.id != id || slot.pieces.len() != count {
            slot.id = id;
            slot.pieces.resize_with(count, Vec::new);
            slot.pieces.iter_mut().for_each(Vec::clear);
        }
        let held: usize = slot.pieces.iter().map(Vec::len).sum();
        let place =
            slot.pieces.get_mut(number).filter(|place| place.is_empty() && held + piece.len() <= whole.len())?;
        place.extend_from_slice(piece);
        if slot.pieces.iter().any(Vec::is_empty) {
            return None;
        }
        Some(slot.pieces.iter_mut().fold(0, |length, piece| {
            let end = length + piece.len();
            whole[length..end].copy_from_slice(piece);
            piece.clear();
            end
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_join_in_any_order_and_strays_repeats_and_excess_join_nothing() {
        let (mut pieces, mut whole) = (Reassembly::default(), [0; size_of::<DatagramBuffer>()]);
        let mut add = |number, last, id, piece: &[u8]| pieces.add(label(number, last, id), piece, &mut whole);
        assert_eq!([add(0, 2, 1, b"lost"), add(2, 2, 9, b"c"), add(2, 2, 9, b"x"), add(3, 2, 9, b"x")], [None; 4]);
        assert_eq!([add(0, 1, 2, &[0; 1000]), add(1, 1, 2, &[0; 1000]), add(0, 2, 9, b"a")], [None; 3]);
        assert_eq!(add(1, 2, 9, b"b"), Some(3));
        assert_eq!(whole[..3], *b"abc");
    }
}
