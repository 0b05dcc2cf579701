//! Adds the loss recovery and window growth that smoltcp's sender lacks. It does no I/O.
//!
//! smoltcp resends one segment after three duplicate ACKs, and otherwise waits at least a second. It also grows its
//! window by one segment for each ACK, however much that ACK covers. None of this is configurable, so this module
//! watches a connection's segments and steers smoltcp with synthetic ACKs. They only repeat or divide the ACKs that the
//! peer has sent.

use smoltcp::{
    time::{Duration, Instant},
    wire::TcpSeqNumber,
};
use vpc_protocol::datagram::MTU;

use super::packet::{Ack, Segment};

/// This is the payload of a full segment in IPv4, whose headers are shorter than IPv6's.
const SEGMENT_BYTES: usize = MTU - 40;
const PROBE_MARGIN: Duration = Duration::from_millis(20);
/// A receiver may delay the acknowledgement of a single segment.
const DELAYED_ACK_MARGIN: Duration = Duration::from_millis(200);
/// After this many probes without progress, smoltcp's own timer takes over and restarts from one segment.
const MAX_PROBES: u32 = 3;

#[derive(Default)]
pub struct Recovery {
    /// This is the sequence range that was sent and is not acknowledged. It is `None` before our SYN.
    flight: Option<(TcpSeqNumber, TcpSeqNumber)>,
    /// This is our last acknowledgement number, and so the peer's next sequence number.
    expected: TcpSeqNumber,
    /// This is the window that the peer last advertised. The one in its SYN is ignored, since it is not scaled.
    window: Option<u16>,
    /// This is where `flight` ended when a loss was detected (`recover` in RFC 6582).
    recovered_at: Option<TcpSeqNumber>,
    timed: Option<(TcpSeqNumber, Instant)>,
    round_trip: Option<Duration>,
    /// This is the time of the last progress or probe.
    since: Option<Instant>,
    probes: u32,
    has_gap: bool,
}

impl Recovery {
    pub fn on_sent(&mut self, segment: Segment, now: Instant) {
        self.expected = segment.ack.unwrap_or(self.expected);
        let (oldest, newest) = self.flight.get_or_insert((segment.sequence, segment.sequence));
        let end = segment.sequence + segment.length;
        if segment.length == 0 || end <= *oldest {
            return;
        }
        if end > *newest {
            *newest = end;
            self.timed.get_or_insert((end, now));
            self.since.get_or_insert(now);
        } else {
            self.timed = None;
            let is_timeout = self.probes >= MAX_PROBES;
            self.recovered_at = (!is_timeout).then(|| self.recovered_at.unwrap_or(*newest));
        }
    }

    /// Returns the ACKs to deliver before this one, so that smoltcp sees one for each segment covered (RFC 3465).
    pub fn on_received(&mut self, segment: Segment, now: Instant) -> impl Iterator<Item = Ack> + use<> {
        let (from, covered) = self.advance(segment, now).unwrap_or_default();
        let steps = if segment.window == 0 || self.has_gap { 0 } else { covered / SEGMENT_BYTES };
        let Segment { sequence, window, .. } = segment;
        (1..steps).map(move |step| Ack { sequence, number: from + step * SEGMENT_BYTES, window })
    }

    fn advance(&mut self, segment: Segment, now: Instant) -> Option<(TcpSeqNumber, usize)> {
        let (oldest, newest) = self.flight?;
        // This uses offsets, because of two sequence numbers half the range apart, each compares as less than the
        // other.
        let beyond_oldest = |number: TcpSeqNumber| number.0.wrapping_sub(oldest.0).cast_unsigned();
        let ack = segment.ack.filter(|ack| beyond_oldest(*ack) <= beyond_oldest(newest))?;
        self.window = (!segment.is_syn).then_some(segment.window).or(self.window);
        if ack == oldest {
            return None;
        }
        (self.flight, self.since, self.probes) = (Some((ack, newest)), (ack < newest).then_some(now), 0);
        if let Some((_, sent)) = self.timed.take_if(|(end, _)| *end <= ack) {
            self.round_trip = Some(self.round_trip.map_or(now - sent, |smoothed| (smoothed * 7 + (now - sent)) / 8));
        }
        // A partial acknowledgement, which stops short of `recovered_at`, reveals the next loss (RFC 6582).
        self.recovered_at = self.recovered_at.filter(|end| ack < *end);
        self.has_gap = self.recovered_at.is_some();
        Some((oldest, ack - oldest))
    }

    /// Returns when to resend the oldest segment: at once for a known gap, and otherwise when the peer falls silent.
    pub fn due(&self) -> Option<Instant> {
        let (oldest, newest) = self.flight?;
        let since = self.since.filter(|_| self.probes < MAX_PROBES && self.window != Some(0))?;
        let margin = if newest <= oldest + SEGMENT_BYTES { DELAYED_ACK_MARGIN } else { PROBE_MARGIN };
        Some(if self.has_gap { since } else { since + (self.round_trip? * 2 + margin) * (1 << self.probes) })
    }

    /// Returns ACKs that make smoltcp resend the oldest segment. They first change the window, which resets its count
    /// of duplicates.
    pub fn resend(&mut self, now: Instant) -> [Ack; 5] {
        self.probes += u32::from(!std::mem::take(&mut self.has_gap));
        self.since = Some(now);
        let (number, window) = (self.flight.unwrap_or_default().0, self.window.unwrap_or(1));
        [window.checked_add(1).unwrap_or(u16::MAX - 1), window, window, window, window].map(|window| Ack {
            sequence: self.expected,
            number,
            window,
        })
    }
}
