//! The packet loop's metrics.

use prometheus::{IntCounter, IntCounterVec, IntGauge, local::LocalIntCounter};
use vpc_runtime::metrics::Metrics;

use super::{DropReason, flows::Direction};

#[derive(Clone)]
pub struct Counters {
    sent: Traffic,
    received: Traffic,
    /// This counts the packets that all threads have received.
    pub(super) received_packets: IntCounter,
    pub tun_offload: IntGauge,
    pub drops: Drops,
    peers: IntGauge,
    paths: [IntGauge; 3],
    /// This is the amount that this thread has added to each of `paths`.
    reported: [i64; 3],
}

/// Thread-local packet and byte counts. They are flushed in batches, so threads write no shared counter per packet.
#[derive(Clone)]
struct Traffic {
    packets: LocalIntCounter,
    bytes: LocalIntCounter,
}

#[derive(Clone)]
pub struct Drops(IntCounterVec);

impl Drops {
    pub fn count(&self, reason: DropReason, count: usize) {
        if count > 0 {
            self.0.with_label_values(&[reason.label()]).inc_by(count as u64);
        }
    }
}

impl Counters {
    pub fn new(metrics: &Metrics) -> Self {
        let packets = metrics.counters("agent_packets_total", "Inner packets.", &["direction"]);
        let bytes = metrics.counters("agent_bytes_total", "Bytes of inner packets.", &["direction"]);
        let traffic = |direction| Traffic {
            packets: packets.with_label_values(&[direction]).local(),
            bytes: bytes.with_label_values(&[direction]).local(),
        };
        let drops = metrics.counters("agent_dropped_packets_total", "Packets dropped, by reason.", &["reason"]);
        // Every series starts at 0, since a rate over a series misses the increase that makes it appear.
        for reason in DropReason::ALL {
            drops.with_label_values(&[reason.label()]);
        }
        let paths = metrics.gauges("agent_paths", "Peers, by the path that they are reached on.", &["path"]);
        Self {
            sent: traffic("sent"),
            received: traffic("received"),
            received_packets: packets.with_label_values(&["received"]),
            tun_offload: metrics.gauge("agent_tun_offload", "1 if the TUN device has segmentation offload."),
            drops: Drops(drops),
            reported: [0; 3],
            peers: metrics.gauge("agent_peers", "Peers that this member has talked to of late."),
            paths: ["direct", "relayed", "websocket"].map(|path| paths.with_label_values(&[path])),
        }
    }

    pub(super) fn count(&self, direction: Direction, packets: usize, bytes: usize) {
        let traffic = if direction == Direction::In { &self.received } else { &self.sent };
        traffic.packets.inc_by(packets as u64);
        traffic.bytes.inc_by(bytes as u64);
    }

    pub(super) fn flush(&self) {
        for traffic in [&self.sent, &self.received] {
            traffic.packets.flush();
            traffic.bytes.flush();
        }
    }

    pub(super) fn dropped(&self, reason: DropReason, count: usize) {
        self.drops.count(reason, count);
    }

    pub(super) fn set_peers(&mut self, (all, direct): (usize, usize), over_websocket: bool) {
        let counts = if over_websocket { [direct, 0, all - direct] } else { [direct, all - direct, 0] };
        for ((gauge, reported), count) in self.paths.iter().zip(&mut self.reported).zip(counts) {
            let change = count as i64 - std::mem::replace(reported, count as i64);
            gauge.add(change);
            self.peers.add(change);
        }
    }
}
