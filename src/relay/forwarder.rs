//! The relay's packet loop. It has a thread of its own, and needs neither the API nor the manager.

use std::{os::fd::AsFd, sync::Arc, time::Duration};

use anyhow::Context;
use parking_lot::Mutex;

use super::switch::Switch;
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
    let packets = metrics.counter("relay_sent_packets_total", "Datagrams sent to members.");
    let bytes = metrics.counter("relay_sent_bytes_total", "Bytes of UDP payload sent to members.");
    let drops = metrics.counters("relay_dropped_packets_total", "Datagrams dropped, by reason.", &["reason"]);
    move || {
        let (mut batch, mut verdicts) = (ReceiveBatch::default(), Vec::new());
        loop {
            poll::readable([socket.as_fd()], Duration::from_secs(3600))?;
            for (from, run, size) in socket.receive(&mut batch).context("cannot receive UDP")? {
                switch.lock().route(from, run, size, &mut verdicts);
                for (range, verdict) in verdicts.drain(..) {
                    let (length, count) = (range.len(), range.len().div_ceil(size));
                    let (lost, reason) = match verdict {
                        Ok(path) => (socket.send(path, &run[range], size), "send_failed"),
                        Err(reason) => (count, reason),
                    };
                    packets.inc_by((count - lost) as u64);
                    bytes.inc_by(length.saturating_sub(lost * size) as u64);
                    if lost > 0 {
                        drops.with_label_values(&[reason]).inc_by(lost as u64);
                    }
                }
            }
        }
    }
}
