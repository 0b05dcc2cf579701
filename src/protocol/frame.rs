//! Packs datagrams into a WebSocket's binary frames. Each datagram is prefixed with its length in two bytes.

pub fn append(frame: &mut Vec<u8>, datagram: &[u8]) {
    frame.extend((datagram.len() as u16).to_be_bytes());
    frame.extend_from_slice(datagram);
}

/// Iterates over the datagrams in a frame, and stops at the first one that is truncated or empty.
pub fn datagrams_in(mut frame: &mut [u8]) -> impl Iterator<Item = &mut [u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = std::mem::take(&mut frame).split_first_chunk_mut()?;
        let datagram;
        (datagram, frame) = rest.split_at_mut_checked(u16::from_be_bytes(*length).into())?;
        Some(datagram).filter(|datagram| !datagram.is_empty())
    })
}
