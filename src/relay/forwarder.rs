//! The relay's packet loop. It has a thread of its own, and needs neither the API nor the manager.

use std::{os::fd::AsFd, sync::Arc, time::Duration};

use anyhow::Context;
use parking_lot::Mutex;
use prometheus::IntCounter;

use super::switch::{Next, Switch};
use crate::{
    io::{
        poll,
        udp::{ReceiveBatch, Socket},
    },
    process::metrics::Metrics,
};

pub fn new(
    socket: Arc<Socket>,
    switch: Arc<Mutex<Switch>>,
    metrics: &Metrics,
) -> impl FnOnce() -> anyhow::Result<()> + use<> {
    let received = Traffic {
        packets: metrics.counter("relay_received_packets_total", "Datagrams received."),
        bytes: metrics.counter("relay_received_bytes_total", "Bytes of UDP payload received."),
    };
    let packets = metrics.counters("relay_sent_packets_total", "Datagrams sent, by who is next.", &["path"]);
    let bytes = metrics.counters("relay_sent_bytes_total", "Bytes of UDP payload sent, by who is next.", &["path"]);
    let [to_members, to_relays] = ["member", "relay"]
        .map(|path| Traffic { packets: packets.with_label_values(&[path]), bytes: bytes.with_label_values(&[path]) });
    let drops = metrics.counters("relay_dropped_packets_total", "Datagrams dropped, by reason.", &["reason"]);
    let send_failed = drops.with_label_values(&["send_failed"]);
    move || {
        let (mut batch, mut verdicts) = (ReceiveBatch::default(), Vec::new());
        loop {
            poll::readable([socket.as_fd()], Duration::from_secs(3600))?;
            for (from, run, size) in socket.receive(&mut batch).context("cannot receive UDP")? {
                received.count(run.len(), size);
                switch.lock().route(from, run, size, &mut verdicts);
                for (range, verdict) in verdicts.drain(..) {
                    let (path, sent) = match verdict {
                        Ok(Next::Member(path)) => (path, &to_members),
                        Ok(Next::Relay(path)) => (path, &to_relays),
                        Ok(Next::Nobody) => continue,
                        Err(reason) => {
                            drops.with_label_values(&[reason]).inc_by(range.len().div_ceil(size) as u64);
                            continue;
                        }
                    };
                    let lost = socket.send(path, &run[range.clone()], size);
                    sent.count(range.len().saturating_sub(lost * size), size);
                    send_failed.inc_by(lost as u64);
                }
            }
        }
    }
}

struct Traffic {
    packets: IntCounter,
    bytes: IntCounter,
}

impl Traffic {
    fn count(&self, run_bytes: usize, size: usize) {
        self.packets.inc_by(run_bytes.div_ceil(size) as u64);
        self.bytes.inc_by(run_bytes as u64);
    }
}
