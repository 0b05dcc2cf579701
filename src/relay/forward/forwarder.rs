//! The relay's packet loops. Each has its own thread and sockets, and needs neither the API nor the manager.

use std::{ops::Range, sync::Arc, time::Instant};

use anyhow::Context;
use prometheus::{IntCounter, IntCounterVec};
use vpc_platform::{
    linux::udp::port_reader::PortReader,
    packets::udp::{Path, ReceiveBatch, SendBatch},
};
use vpc_protocol::{datagram::Header, frame};
use vpc_runtime::metrics::Metrics;

use super::switch::{DropReason, Next, Receiver, SharedSwitch, Source};
use crate::underlay::Underlay;

pub struct Forwarder {
    /// This sends all datagrams but those of the forwarding threads, which have sockets of their own.
    pub(crate) underlay: Arc<dyn Underlay>,
    pub(crate) switch: Arc<SharedSwitch>,
    received: Traffic,
    to_members: Traffic,
    to_relays: Traffic,
    to_websockets: Traffic,
    to_gateways: Traffic,
    to_devices: Traffic,
    drops: IntCounterVec,
    send_failed: IntCounter,
}

/// The buffers that a forwarding thread reuses.
#[derive(Default)]
struct Scratch {
    verdicts: Vec<(Range<usize>, Result<Next, DropReason>)>,
    /// An envelope changes a datagram's size, so devices' traffic is copied. That also gathers it for GSO.
    of_devices: SendBatch<Receiver>,
}

impl Forwarder {
    pub fn new(underlay: Arc<dyn Underlay>, metrics: &Metrics) -> Self {
        let received = Traffic {
            packets: metrics.counter("relay_received_packets_total", "Datagrams received."),
            bytes: metrics.counter("relay_received_bytes_total", "Bytes of datagrams received."),
        };
        let packets =
            metrics.counters("relay_sent_packets_total", "Datagrams sent, by the way that they took.", &["path"]);
        let bytes = metrics.counters(
            "relay_sent_bytes_total",
            "Bytes of datagrams sent, by the way that they took.",
            &["path"],
        );
        let [to_members, to_relays, to_websockets, to_gateways, to_devices] =
            ["member", "relay", "websocket", "gateway", "device"].map(|path| Traffic {
                packets: packets.with_label_values(&[path]),
                bytes: bytes.with_label_values(&[path]),
            });
        let drops = metrics.counters("relay_dropped_packets_total", "Datagrams dropped, by reason.", &["reason"]);
        let send_failed = drops.with_label_values(&["send_failed"]);
        Self {
            underlay,
            switch: Arc::default(),
            received,
            to_members,
            to_relays,
            to_websockets,
            to_gateways,
            to_devices,
            drops,
            send_failed,
        }
    }

    pub(crate) fn run(&self, mut port_reader: PortReader) -> anyhow::Result<()> {
        let (socket, mut batch, mut scratch) = (port_reader.socket(), ReceiveBatch::default(), Scratch::default());
        loop {
            port_reader.receive(&mut batch, true).context("cannot receive UDP")?;
            for (from, run, size) in batch.runs() {
                self.forward(&*socket, Source::Udp(from), run, size, &mut scratch);
                if scratch.of_devices.is_worth_sending() {
                    self.send_devices_traffic(&*socket, &mut scratch);
                }
            }
            self.send_devices_traffic(&*socket, &mut scratch);
        }
    }

    /// Forwards one datagram that has arrived over UDP.
    pub fn take_datagram(&self, from: Path, datagram: &mut [u8]) {
        let mut scratch = Scratch::default();
        self.forward(&*self.underlay, Source::Udp(from), datagram, datagram.len(), &mut scratch);
        self.send_devices_traffic(&*self.underlay, &mut scratch);
    }

    /// Forwards the datagrams in a WebSocket frame. It runs on the task of the connection that received the frame.
    pub(crate) fn take_frame(&self, session: u32, frame: &mut [u8]) {
        // The datagrams are gathered into runs, so that one lookup and one UDP send serve many. Size probes stay apart.
        let (mut scratch, mut runs) = (Scratch::default(), SendBatch::with_capacity(frame.len()));
        for datagram in frame::datagrams_in(frame) {
            runs.reserve(datagram.len()).copy_from_slice(datagram);
            runs.commit(datagram.len(), (Header::parse(datagram), datagram.len()));
        }
        for (_, run, size) in runs.drain() {
            self.forward(&*self.underlay, Source::WebSocket(session), run, size, &mut scratch);
        }
    }

    fn forward(&self, socket: &dyn Underlay, from: Source, run: &mut [u8], size: usize, scratch: &mut Scratch) {
        let Scratch { verdicts, of_devices } = scratch;
        self.received.count(run.len(), size);
        self.switch.read().route(from, run, size, verdicts);
        for (range, verdict) in verdicts.drain(..) {
            let verdict = if let Ok(Next::Settle(from)) = verdict {
                self.switch.lock().settle(from, &mut run[range.clone()], Instant::now())
            } else {
                verdict
            };
            match verdict {
                Ok(Next::Member(path)) => self.send(socket, path, &run[range], size, &self.to_members),
                Ok(Next::Relay(path)) => self.send(socket, path, &run[range], size, &self.to_relays),
                Ok(Next::WebSocket) => self.to_websockets.count(range.len(), size),
                Ok(Next::Device(from)) => {
                    let switch = self.switch.read();
                    let refusals =
                        run[range].chunks(size).filter_map(|it| switch.devices.pass(from, it, of_devices).err());
                    refusals.for_each(|reason| self.drops.with_label_values(&[reason.label()]).inc());
                }
                Ok(Next::Nobody | Next::Settle(_)) => {}
                Err(reason) => {
                    self.drops.with_label_values(&[reason.label()]).inc_by(range.len().div_ceil(size) as u64)
                }
            }
        }
    }

    fn send_devices_traffic(&self, socket: &dyn Underlay, scratch: &mut Scratch) {
        for (receiver, run, size) in scratch.of_devices.drain() {
            match receiver {
                Receiver::Gateway(path) => self.send(socket, path, run, size, &self.to_gateways),
                Receiver::Device(path) => self.send(socket, path, run, size, &self.to_devices),
            }
        }
    }

    fn send(&self, socket: &dyn Underlay, path: Path, run: &[u8], size: usize, sent: &Traffic) {
        let lost = socket.send(path, run, size);
        sent.count(run.len().saturating_sub(lost * size), size);
        self.send_failed.inc_by(lost as u64);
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
