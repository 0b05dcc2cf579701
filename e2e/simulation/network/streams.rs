//! WebSockets over TCP, as whole messages: in order, and sent again with TCP's backoff when they are lost.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use tokio_tungstenite::tungstenite::Message;

use super::{Event, HostId, Network};

const FIRST_RETRANSMISSION: Duration = Duration::from_millis(200);
const LONGEST_RETRANSMISSION: Duration = Duration::from_secs(120);
/// The TCP, TLS and HTTP handshakes take this many round trips before the one that `Item::Open` begins.
const HANDSHAKE_ROUND_TRIPS: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct End {
    stream: u64,
    side: usize,
}

pub enum Item {
    /// Asks for a WebSocket at this path.
    Open(String),
    Accepted,
    Message(Message),
    /// The other end has closed, or its host has answered with a reset.
    Closed,
}

#[derive(Default)]
pub struct Streams {
    open: BTreeMap<u64, [Side; 2]>,
    opened: u64,
}

struct Side {
    host: HostId,
    attachment: u32,
    /// What this side has sent, each item with the earliest time at which it can arrive.
    unacknowledged: VecDeque<(Duration, Item)>,
    retransmission: Duration,
    is_transmitting: bool,
    is_closed: bool,
}

impl End {
    fn other(self) -> Self {
        Self { side: 1 - self.side, ..self }
    }
}

impl Network {
    pub fn connect(&mut self, client: HostId, server: HostId, path: String) -> End {
        let side = |host: HostId| Side {
            host,
            attachment: self.hosts[host].attachment,
            unacknowledged: VecDeque::new(),
            retransmission: FIRST_RETRANSMISSION,
            is_transmitting: false,
            is_closed: false,
        };
        self.streams.opened += 1;
        self.streams.open.insert(self.streams.opened, [side(client), side(server)]);
        let (end, handshakes) =
            (End { stream: self.streams.opened, side: 0 }, 2 * HANDSHAKE_ROUND_TRIPS * self.delay(client, server));
        self.enqueue(end, Item::Open(path), handshakes);
        end
    }

    pub fn send(&mut self, end: End, item: Item) {
        self.enqueue(end, item, Duration::ZERO);
    }

    /// Closes this end after what it has sent.
    pub fn close(&mut self, end: End) {
        self.send(end, Item::Closed);
        let Some(sides) = self.streams.open.get_mut(&end.stream) else { return };
        sides[end.side].is_closed = true;
        if sides.iter().all(|side| side.is_closed) {
            self.streams.open.remove(&end.stream);
        }
    }

    /// Closes all ends of a host whose program has died. After a power cut, the other ends learn of that only when they
    /// next send something.
    pub fn close_all(&mut self, host: HostId, is_power_cut: bool) {
        let ends = self.streams.open.iter().flat_map(|(stream, sides)| {
            (0..2).filter(|side| sides[*side].host == host).map(|side| End { stream: *stream, side })
        });
        for end in Vec::from_iter(ends) {
            self.close(end);
            if let Some(sides) = self.streams.open.get_mut(&end.stream).filter(|_| is_power_cut) {
                sides[end.side].unacknowledged.clear();
            }
        }
    }

    /// Returns whether what the other end sends to this one would arrive without a retransmission.
    pub fn is_receiving(&self, end: End) -> bool {
        self.streams.open.get(&end.stream).is_some_and(|sides| {
            let sender = &sides[end.other().side];
            self.is_intact(sides) && !sender.is_closed && sender.retransmission == FIRST_RETRANSMISSION
        })
    }

    pub fn peer_of(&self, end: End) -> Option<HostId> {
        self.streams.open.get(&end.stream).map(|sides| sides[end.other().side].host)
    }

    /// Handles `Event::Transmit`. Returns what arrives, with the host and the end at which it does.
    pub fn transmit(&mut self, end: End) -> Option<(HostId, End, Vec<Item>)> {
        let sides = self.streams.open.get(&end.stream)?;
        let (from, to, is_reset) =
            (sides[end.side].host, sides[end.other().side].host, sides[end.other().side].is_closed);
        let arrives = self.is_intact(sides) && !self.loses(from, to);
        let (now, side) = (self.now, &mut self.streams.open.get_mut(&end.stream)?[end.side]);
        let count = side.unacknowledged.iter().take_while(|(earliest, _)| arrives && *earliest <= now).count();
        let items = Vec::from_iter(side.unacknowledged.drain(..count).map(|(_, item)| item));
        let next = side
            .unacknowledged
            .front()
            .map(|(earliest, _)| if arrives { *earliest } else { now + side.retransmission });
        let is_retrying = !arrives && next.is_some();
        side.retransmission =
            if is_retrying { (2 * side.retransmission).min(LONGEST_RETRANSMISSION) } else { FIRST_RETRANSMISSION };
        side.is_transmitting = next.is_some();
        next.into_iter().for_each(|at| self.schedule(at, Event::Transmit(end)));
        if is_reset && !items.is_empty() {
            self.send(end.other(), Item::Closed);
        }
        Some((to, end.other(), items)).filter(|_| !is_reset)
    }

    fn is_intact(&self, sides @ [near, far]: &[Side; 2]) -> bool {
        sides.iter().all(|side| side.attachment == self.hosts[side.host].attachment)
            && self.passes(near.host, far.host)
            && self.passes(far.host, near.host)
    }

    fn enqueue(&mut self, end: End, item: Item, extra: Duration) {
        let Some([from, to]) = self.streams.open.get(&end.stream).map(|sides| sides.each_ref().map(|side| side.host))
        else {
            return;
        };
        let earliest = self.now + extra + self.delay(from, to);
        let Some(sides) = self.streams.open.get_mut(&end.stream) else { return };
        sides[end.side].unacknowledged.push_back((earliest, item));
        if !std::mem::replace(&mut sides[end.side].is_transmitting, true) {
            self.schedule(earliest, Event::Transmit(end));
        }
    }
}
