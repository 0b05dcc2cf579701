//! Divides the peers among the packet threads. Each peer belongs to one thread, so its session needs no lock.
//!
//! The kernel nearly always delivers a packet to the thread that owns its peer. The other packets, such as a flow's
//! first, are handed over.

use std::net::SocketAddr;

use tokio::sync::mpsc;
use vpc_platform::packets::inputs::Waker;
use vpc_protocol::frame;

use super::dispatch::Thread;

/// Each thread queues at most this many handoffs, of up to 64 KiB each.
const MAX_HANDOFFS: usize = 64;
const HANDOFF_BYTES: usize = 64 * 1024;

/// The source of a handoff's packets.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// This carries `Handover::asked`.
    Host(usize),
    /// The address is `None` if the datagrams came over a WebSocket.
    Network(Option<SocketAddr>),
    /// Each packet is only the index of a router to ping.
    Pings,
}

/// A batch of packets for another thread, framed as in a `Spool`.
pub struct Handoff {
    pub origin: Origin,
    pub frame: Vec<u8>,
}

pub struct Shards {
    own: usize,
    shards: Vec<Shard>,
    pub handoffs: mpsc::Receiver<Handoff>,
    /// This counts the packets dropped at a full queue since the worker last reset it.
    pub lost: usize,
}

struct Shard {
    handoffs: mpsc::Sender<Handoff>,
    waker: Waker,
    /// This holds the handoff that is being filled, and its packet count.
    open: Option<(Handoff, usize)>,
}

impl Shards {
    pub fn for_each(wakers: &[Waker]) -> Vec<Self> {
        let (senders, receivers): (Vec<_>, Vec<_>) = wakers.iter().map(|_| mpsc::channel(MAX_HANDOFFS)).unzip();
        let shards = || {
            senders.iter().zip(wakers).map(|(handoffs, waker)| Shard {
                handoffs: handoffs.clone(),
                waker: waker.clone(),
                open: None,
            })
        };
        receivers
            .into_iter()
            .enumerate()
            .map(|(own, handoffs)| Self { own, shards: shards().collect(), handoffs, lost: 0 })
            .collect()
    }

    pub fn thread(&self) -> Thread {
        Thread { number: self.own, count: self.shards.len() }
    }

    pub fn hand_over(&mut self, thread: usize, origin: Origin, packet: &[u8]) {
        let shard = &mut self.shards[thread];
        if shard
            .open
            .as_ref()
            .is_some_and(|(open, _)| open.origin != origin || open.frame.len() + packet.len() > HANDOFF_BYTES)
        {
            self.lost += shard.flush();
        }
        let (open, count) = shard.open.get_or_insert_with(|| (Handoff { origin, frame: Vec::new() }, 0));
        frame::append(&mut open.frame, packet);
        *count += 1;
    }

    pub fn flush(&mut self) {
        self.lost += self.shards.iter_mut().map(Shard::flush).sum::<usize>();
    }

    /// Sends the first thread an empty handoff to signal traffic, during which it probes the relays more often.
    pub fn report_traffic(&mut self) {
        if self.own != 0 {
            self.shards[0].open.get_or_insert((Handoff { origin: Origin::Host(0), frame: Vec::new() }, 0));
        }
    }

    pub fn wake_all(&self) {
        self.shards.iter().for_each(|shard| shard.waker.wake());
    }
}

impl Shard {
    /// Sends the pending handoff, and returns how many packets were lost.
    fn flush(&mut self) -> usize {
        let Some((handoff, count)) = self.open.take() else { return 0 };
        let lost = self.handoffs.try_send(handoff).map_or(count, |()| 0);
        self.waker.wake();
        lost
    }
}
