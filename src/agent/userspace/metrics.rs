//! The failure causes and metrics of connections. A UDP flow counts as a connection.

use std::io;

use prometheus::{IntCounterVec, IntGauge, IntGaugeVec};
use vpc_runtime::metrics::Metrics;

use crate::packets::Drops;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Inbound,
    Outbound,
    Direct,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Unresolved,
    Unreachable,
    Refused,
    Timeout,
    Limit,
}

#[derive(Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Failure {
    pub direction: Direction,
    pub cause: Cause,
    pub detail: String,
}

const CONNECTED: &str = "connected";

impl Direction {
    fn label(self) -> &'static str {
        match self {
            Self::Inbound => "inbound",
            Self::Outbound => "outbound",
            Self::Direct => "direct",
        }
    }

    pub fn failed(self, cause: Cause, detail: impl Into<String>) -> Failure {
        Failure { direction: self, cause, detail: detail.into() }
    }
}

impl Cause {
    pub fn of(error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionRefused => Self::Refused,
            io::ErrorKind::TimedOut => Self::Timeout,
            io::ErrorKind::QuotaExceeded => Self::Limit,
            _ => Self::Unreachable,
        }
    }

    fn label(self) -> &'static str {
        match self {
            Self::Unresolved => "unresolved",
            Self::Unreachable => "unreachable",
            Self::Refused => "refused",
            Self::Timeout => "timeout",
            Self::Limit => "limit",
        }
    }
}

#[derive(Clone)]
pub struct ConnectionMetrics {
    open: IntGaugeVec,
    total: IntCounterVec,
    pub drops: Drops,
}

/// A guard that counts as an open connection until it is dropped.
pub struct Open(IntGauge);

impl ConnectionMetrics {
    pub fn new(metrics: &Metrics, drops: Drops) -> Self {
        let open = metrics.gauges("agent_userspace_connections", "Open connections and UDP flows.", &["direction"]);
        let help = "Connections and UDP flows, by how their start went.";
        let total = metrics.counters("agent_userspace_connections_total", help, &["direction", "result"]);
        let causes = [Cause::Unresolved, Cause::Unreachable, Cause::Refused, Cause::Timeout, Cause::Limit];
        for direction in [Direction::Inbound, Direction::Outbound, Direction::Direct].map(Direction::label) {
            open.with_label_values(&[direction]);
            for result in causes.map(Cause::label).into_iter().chain([CONNECTED]) {
                total.with_label_values(&[direction, result]);
            }
        }
        Self { open, total, drops }
    }

    pub fn opened(&self, direction: Direction) -> Open {
        self.total.with_label_values(&[direction.label(), CONNECTED]).inc();
        let gauge = self.open.with_label_values(&[direction.label()]);
        gauge.inc();
        Open(gauge)
    }

    pub fn failed(&self, direction: Direction, cause: Cause) {
        self.total.with_label_values(&[direction.label(), cause.label()]).inc();
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.dec();
    }
}
