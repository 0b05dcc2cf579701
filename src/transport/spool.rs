//! Queues datagrams for a WebSocket.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use vpc_protocol::{
    control::MAX_MESSAGE_BYTES,
    datagram::{Header, MAX_DATAGRAM_BYTES, MTU},
    frame::append,
};
use vpc_types::address::Index;

/// When this many frames are queued, further datagrams go into the reserve or are dropped, as in a router. A longer
/// queue would only add delay.
const MAX_FRAMES: usize = 4;
/// This applies instead while the WebSocket takes `MAX_FRAMES` within `FAST`, since a fast sender's bursts are longer.
const MAX_FRAMES_WHEN_FAST: usize = 16;
const FAST: Duration = Duration::from_millis(20);
const FRAME_BYTES: usize = MAX_MESSAGE_BYTES;
/// A full spool still accepts this many datagrams, a few per sender, so that a flooding sender cannot starve the
/// others.
const RESERVE: usize = 64;
const RESERVE_PER_SENDER: usize = 4;

#[derive(Default)]
pub struct Spool {
    queue: Mutex<Queue>,
    arrived: Notify,
}

#[derive(Default)]
struct Queue {
    frames: Vec<Vec<u8>>,
    /// The sender of each datagram in the reserve.
    reserved: Vec<Index>,
    is_fast: bool,
    last_drain: Option<Instant>,
}

impl Spool {
    /// Queues the datagram, and returns whether there was room for it.
    pub fn push(&self, datagram: &[u8]) -> bool {
        // Two bytes of length precede each datagram in a frame.
        let (mut queue, needed) = (self.queue.lock(), 2 + datagram.len());
        let starts_frame = queue.frames.last().is_none_or(|frame| frame.len() + needed > FRAME_BYTES);
        let is_full = queue.frames.len() + usize::from(starts_frame)
            > if queue.is_fast { MAX_FRAMES_WHEN_FAST } else { MAX_FRAMES };
        if needed > FRAME_BYTES || is_full && !queue.reserve(datagram) {
            return false;
        }
        if starts_frame {
            // A large datagram is seldom alone, and growing the frame would copy it several times.
            queue.frames.push(Vec::with_capacity(if datagram.len() > MTU { FRAME_BYTES } else { needed }));
        }
        append(queue.frames.last_mut().expect("there is one now"), datagram);
        self.arrived.notify_one();
        true
    }

    /// Waits for datagrams, and returns all queued frames. It is cancel safe.
    pub async fn take(&self) -> Vec<Vec<u8>> {
        self.arrived.notified().await;
        self.drain()
    }

    /// Returns all queued frames, without waiting.
    pub fn drain(&self) -> Vec<Vec<u8>> {
        let (queue, now) = (&mut *self.queue.lock(), Instant::now());
        let last_drain = queue.last_drain.replace(now);
        if queue.frames.len() >= MAX_FRAMES {
            queue.is_fast = last_drain.is_some_and(|last| now - last < FAST);
        }
        queue.reserved.clear();
        std::mem::take(&mut queue.frames)
    }
}

impl Queue {
    fn reserve(&mut self, datagram: &[u8]) -> bool {
        let has_share = |header: &Header| {
            self.reserved.iter().filter(|sender| **sender == header.source).count() < RESERVE_PER_SENDER
        };
        let has_room = self.reserved.len() < RESERVE && datagram.len() <= MAX_DATAGRAM_BYTES;
        let sender = Header::parse(datagram).filter(|_| has_room).filter(has_share).map(|header| header.source);
        self.reserved.extend(sender);
        sender.is_some()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use vpc_protocol::{datagram::Type, frame::datagrams_in};
    use vpc_types::address::testing::index;

    use super::*;

    #[test]
    fn a_sender_that_fills_it_leaves_a_bounded_share_to_each_other() {
        let spool = Spool::default();
        let flood = |sender| {
            let mut datagram = [0; MAX_DATAGRAM_BYTES];
            Header { source: index(sender), ..Header::new(Type::Data, index(2), 0) }.write(&mut datagram);
            (0..1000).filter(|_| spool.push(&datagram)).count()
        };
        for _ in 0..2 {
            assert_eq!([flood(3), flood(4)], [7 * MAX_FRAMES + RESERVE_PER_SENDER, RESERVE_PER_SENDER]);
            assert_eq!((5..100).map(flood).sum::<usize>(), RESERVE - 2 * RESERVE_PER_SENDER);
            spool.take().now_or_never().unwrap();
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_fast_websocket_gets_a_long_queue() {
        let (spool, mut depths) = (Spool::default(), Vec::new());
        for millis in [1, 1, 1, 1000, 1000] {
            while spool.push(&[0; 8000]) {}
            tokio::time::advance(Duration::from_millis(millis)).await;
            depths.push(spool.drain().len());
        }
        assert_eq!(depths, [4, 4, 16, 16, 4]);
    }

    #[test]
    fn what_fits_comes_out_in_order_and_a_cut_frame_yields_only_whole_datagrams() {
        let spool = Spool::default();
        let accepted = (0..=255).take_while(|n| spool.push(&[*n; 5000])).count();
        let mut frames = spool.take().now_or_never().unwrap();
        assert_eq!((accepted, frames.len()), (52, MAX_FRAMES));
        assert!(frames.iter_mut().flat_map(|frame| datagrams_in(frame)).map(|datagram| datagram[4999]).eq(0..52));
        assert_eq!(datagrams_in(&mut frames[0][..2 * 5002 - 1]).count(), 1);
    }
}
