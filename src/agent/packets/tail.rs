//! Keeps the last TCP segment that a silent peer was sent, to send it again once a path is back. It does no I/O.
//!
//! A sender whose window has filled sends nothing until its retransmission timer runs out, 200 ms after its last segment.
//! Repeating that segment draws an acknowledgement at once, from which TCP learns what else was lost.

use std::time::Duration;

use vpc_protocol::{
    access::TCP,
    ip::{IpPacket, TcpHeader},
};

/// A segment is copied only this far into a silence, so a flowing stream pays nothing. If the sender stops sooner, its
/// own timer is early enough.
const KEEP_AFTER: Duration = Duration::from_millis(10);
/// No change of relay ends a shorter silence.
const REPEAT_AFTER: Duration = Duration::from_millis(75);

#[derive(Default)]
pub struct Tail(Option<Vec<u8>>);

impl Tail {
    /// `silence` is for how long the peer has not answered.
    pub fn sent(&mut self, packet: &[u8], silence: Duration) {
        if silence >= KEEP_AFTER && needs_acknowledgement(packet) {
            packet.clone_into(self.0.get_or_insert_default());
        }
    }

    /// Handles the end of a silence. Returns the segment to repeat, unless it is TCP itself that has been answered.
    pub fn heard(&mut self, is_path_message: bool, silence: Duration) -> Option<Vec<u8>> {
        self.0.take().filter(|_| is_path_message && silence >= REPEAT_AFTER)
    }
}

fn needs_acknowledgement(packet: &[u8]) -> bool {
    let segment = IpPacket::parse(packet).filter(|ip| ip.protocol == TCP && ip.fragment.is_none());
    segment.and_then(|ip| TcpHeader::parse(ip.payload)).is_some_and(|header| header.sequence_length() > 0)
}

#[cfg(test)]
mod tests {
    use vpc_protocol::access::UDP;

    use super::*;

    fn packet(protocol: u8, data: &[u8]) -> Vec<u8> {
        let (mut ip, mut transport) = ([0; 20], [0; 20]);
        (ip[0], ip[3], ip[9], transport[12]) = (0x45, 40 + data.len() as u8, protocol, 0x50);
        [&ip, &transport, data].concat()
    }

    #[test]
    fn only_the_last_tcp_data_of_a_long_silence_is_repeated_and_only_once() {
        let repeated = |is_path_message, millis| {
            let (mut tail, silence) = (Tail::default(), Duration::from_millis(millis));
            let sent = [packet(TCP, b"first"), packet(TCP, b"last"), packet(TCP, b""), packet(UDP, b"other")];
            sent.iter().for_each(|packet| tail.sent(packet, silence));
            [(); 2].map(|()| tail.heard(is_path_message, silence))
        };
        assert_eq!(repeated(true, 120), [Some(packet(TCP, b"last")), None]);
        assert_eq!([repeated(true, 50), repeated(false, 120)], [[None, None], [None, None]]);
    }
}
