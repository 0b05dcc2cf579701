//! The gateway's own metrics. Its members share those of an agent.

use std::time::Duration;

use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec};
use vpc_protocol::devices::Device;
use vpc_runtime::metrics::Metrics;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// These are from the device's point of view.
const DIRECTIONS: [&str; 2] = ["sent", "received"];

#[derive(Clone)]
pub struct Meters {
    pub sessions: IntGauge,
    pub links: IntGauge,
    handshakes: IntCounterVec,
    drops: IntCounterVec,
    last_handshake: IntGaugeVec,
    bytes: IntCounterVec,
}

/// One device's series. They outlast its session, until the device is removed.
pub struct DeviceMeters {
    pub last_handshake: IntGauge,
    pub sent_bytes: IntCounter,
    pub received_bytes: IntCounter,
}

impl Meters {
    pub fn new(metrics: &Metrics) -> Self {
        let meters = Self {
            sessions: metrics.gauge("device_gateway_sessions", "Devices that are connected to this gateway."),
            links: metrics.gauge("device_gateway_relay_links", "Working links to relays, of all threads together."),
            handshakes: metrics.counters(
                "device_gateway_handshakes_total",
                "Handshake messages, by their result.",
                &["result"],
            ),
            drops: metrics.counters(
                "device_gateway_dropped_packets_total",
                "Datagrams dropped, by reason.",
                &["reason"],
            ),
            last_handshake: metrics.gauges(
                "device_last_handshake_timestamp_seconds",
                "When a device last completed a handshake with this gateway.",
                &["network", "device"],
            ),
            bytes: metrics.counters(
                "device_bytes_total",
                "Bytes of the packets that a device has sent or received through this gateway.",
                &["network", "device", "direction"],
            ),
        };
        for result in ["accepted", "cookie", "rate_limited", "unknown_key", "invalid"] {
            meters.handshakes.with_label_values(&[result]);
        }
        meters.drops.with_label_values(&["no_session"]);
        meters
    }

    pub fn count_handshake(&self, result: &str) {
        self.handshakes.with_label_values(&[result]).inc();
    }

    pub fn count_drops(&self, reason: &str, count: usize) {
        if count > 0 {
            self.drops.with_label_values(&[reason]).inc_by(count as u64);
        }
    }

    pub fn of_device(&self, Device { network, name, .. }: &Device) -> DeviceMeters {
        let [sent_bytes, received_bytes] = DIRECTIONS.map(|way| self.bytes.with_label_values(&[network, name, way]));
        DeviceMeters {
            last_handshake: self.last_handshake.with_label_values(&[network, name]),
            sent_bytes,
            received_bytes,
        }
    }

    pub fn forget(&self, Device { network, name, .. }: &Device) {
        self.last_handshake.remove_label_values(&[network, name]).ok();
        DIRECTIONS.iter().for_each(|way| drop(self.bytes.remove_label_values(&[network, name, *way])));
    }

    pub async fn until_no_session(&self) {
        while self.sessions.get() > 0 {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
