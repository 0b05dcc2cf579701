//! One thread's packet loop. Its socket carries the envelopes of its devices, and the datagrams of their members.

mod relays;
mod session;
mod switch;
mod table;
mod turn;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use vpc_auth::proof::PrivateKey;
use vpc_command_line::flags::ListenAddr;
use vpc_platform::{
    linux::inputs::LinuxInputs,
    packets::{
        inputs::{Inputs, Wake, Waker},
        udp::ReceiveBatch,
    },
};
use vpc_protocol::{
    binder::Binder,
    devices::{FromGateway, ToGateway},
    envelope::GatewayTag,
};
use vpc_runtime::{metrics::Metrics, tasks::Tasks};
use vpc_transport::udp_metrics;

use self::switch::Switch;
use crate::Shared;

/// A session's slot has 16 bits, and half of them stay free so that a random one is soon found.
pub const MAX_SESSIONS: usize = 1 << 15;
const MAX_QUEUED_ORDERS: usize = 1024;
/// Timers wait this long, so that one turn of the loop runs those of many idle devices.
const SHORTEST_WAIT: Duration = Duration::from_millis(5);

/// Identifies a session within its thread. It is the middle of each index that the device gets.
type Slot = u16;

/// What the links tell the packet thread.
pub enum Order {
    /// The link ends when `reports` is dropped.
    Linked {
        relay: String,
        binder: Box<Binder>,
        reports: mpsc::Sender<FromGateway>,
    },
    Message {
        relay: String,
        message: ToGateway,
    },
    Unlinked {
        relay: String,
    },
}

/// The handle to a packet thread, which ends when this is dropped.
pub struct Orders {
    sender: mpsc::Sender<Order>,
    waker: Waker,
}

impl Orders {
    pub async fn send(&self, order: Order) {
        self.sender.send(order).await.ok();
        self.waker.wake();
    }
}

/// The sessions whose members' tasks have something for the packet thread.
struct Woken {
    slots: Mutex<BTreeSet<Slot>>,
    thread: Waker,
}

struct MemberWaker(Arc<Woken>, Slot);

impl Wake for MemberWaker {
    fn wake(&self) {
        if self.0.slots.lock().insert(self.1) {
            self.0.thread.wake();
        }
    }

    fn clear(&self) {
        self.0.slots.lock().remove(&self.1);
    }
}

/// Starts the thread. The receiver has the number of its links that work.
pub fn start(
    shared: &Shared,
    key: PrivateKey,
    tag: GatewayTag,
    metrics: &Metrics,
    tasks: &mut Tasks,
) -> anyhow::Result<(Orders, watch::Receiver<usize>)> {
    let inputs = ListenAddr::Everywhere(0).udp().and_then(|socket| LinuxInputs::group(socket, 1, true));
    let inputs = inputs.context("cannot open a UDP socket")?.remove(0);
    udp_metrics::export(inputs.statistics(), metrics);
    let ((sender, orders), waker) = (mpsc::channel(MAX_QUEUED_ORDERS), inputs.waker());
    let woken = Arc::new(Woken { slots: Mutex::default(), thread: waker.clone() });
    let switch = Switch::new(shared, key, tag, inputs.socket(), woken.clone(), Instant::now())?;
    let working = switch.relays.working.subscribe();
    tasks.spawn_thread("packets", move || run(switch, inputs, orders, &woken))?;
    Ok((Orders { sender, waker }, working))
}

fn run(
    mut switch: Switch,
    mut inputs: Box<LinuxInputs>,
    mut orders: mpsc::Receiver<Order>,
    woken: &Woken,
) -> anyhow::Result<()> {
    let mut batch = ReceiveBatch::default();
    while !orders.is_closed() {
        let ready =
            inputs.wait(None, switch.deadline().saturating_duration_since(Instant::now()).max(SHORTEST_WAIT))?;
        let now = Instant::now();
        if ready.waker {
            woken.thread.clear();
            for _ in 0..orders.len() {
                orders.try_recv().into_iter().for_each(|order| switch.obey(order, now));
            }
            let slots = std::mem::take(&mut *woken.slots.lock());
            slots.into_iter().for_each(|slot| switch.poll_session(slot, now));
        }
        if ready.socket {
            inputs.receive(&mut batch).context("cannot receive UDP")?;
            for (from, run, size) in batch.runs() {
                run.chunks(size).for_each(|datagram| switch.receive(from.remote, datagram, now));
            }
        }
        switch.poll(now);
    }
    Ok(())
}
