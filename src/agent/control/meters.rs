//! The control core's metrics.

use prometheus::{IntCounter, IntCounterVec, IntGauge};
use vpc_runtime::metrics::Metrics;

#[derive(Clone)]
pub struct Meters {
    pub(super) joins: IntCounterVec,
    pub(super) switches: IntCounter,
    pub(super) connections: IntGauge,
    pub(super) connected: IntGauge,
}

impl Meters {
    pub fn new(metrics: &Metrics) -> Self {
        let joins = metrics.counters("agent_joins_total", "Attempts to join, by their result.", &["result"]);
        for result in [
            "Admitted",
            "Unreachable",
            "BadCredential",
            "NotAllowed",
            "SessionEnded",
            "UnknownNetwork",
            "LimitReached",
            "Duplicate",
        ] {
            joins.with_label_values(&[result]);
        }
        Self {
            joins,
            switches: metrics.counter("agent_relay_switches_total", "Times that a relay was taken into use."),
            connections: metrics.gauge("agent_relay_connections", "Relays that this member is connected to."),
            connected: metrics.gauge("agent_connected", "1 while the agent is a member and its packets get through."),
        }
    }
}
