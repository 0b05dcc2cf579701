//! Tracks the flows with one peer, in order to recognise replies. It does no I/O.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use vpc_platform::packets::Class;
use vpc_protocol::{
    access::TCP,
    ip::{ACK, FIN, RST, SYN, TcpHeader},
};

use super::{
    flow_log::{Sighting, Usage},
    flow_rate::FlowRate,
    inner::{Body, Fragment, Inner, Tuple},
    refusal,
};

/// This exceeds the two hours after which TCP keepalives start.
const TCP_IDLE: Duration = Duration::from_secs(3 * 3600);
const HALF_CLOSED_IDLE: Duration = Duration::from_secs(900);
const OTHER_IDLE: Duration = Duration::from_secs(180);
const CLOSED_IDLE: Duration = Duration::from_secs(5);
const FRAGMENT_LIFE: Duration = Duration::from_secs(30);
/// A flow that is not an open connection may still be mid-exchange for this long after its last packet.
const RECENT: Duration = Duration::from_secs(2);
/// Only this many fragmented datagrams are tracked, since a datagram's fragments are sent together.
const MAX_FRAGMENTED: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    In,
    Out,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// The flow is not allowed, and the sender should get a refusal.
    Denied,
    /// The connection was ended. The host may have ignored that reset, if it had received more data by then.
    Ended,
    /// The packet claims to belong to a flow that is not in the table.
    Stray,
    Full,
}

/// Counts of the flows that leaving now would interrupt, whether they end on this host or are forwarded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct InFlight {
    /// This counts TCP connections that peers have opened and this side has not closed.
    pub inbound: usize,
    /// This counts connections that this side has opened, and that await or are receiving an answer.
    pub outbound: usize,
    /// This counts peers' handshakes, closes and datagrams that this side has yet to complete.
    pub brief: usize,
}

#[derive(Default)]
pub struct Flows {
    /// The key is the flow's tuple as this host sends it.
    table: HashMap<Tuple, Flow>,
    /// This holds the first fragments that have passed, newest first.
    fragmented: VecDeque<(Tuple, Fragment, Instant)>,
    /// These logged flows have left the table, and await `sight_removed`.
    removed: Vec<(Tuple, Flow)>,
}

struct Flow {
    opener: Direction,
    /// A TCP connection stays in the table when it is no longer allowed. Otherwise it could be mistaken for one that
    /// the other end opened.
    is_allowed: bool,
    is_established: bool,
    /// This is indexed by `Direction`.
    has_closed: [bool; 2],
    /// This is the host's last acknowledgement number. It accepts a reset only with that sequence number.
    ack: Option<u32>,
    /// Data was last sent in this direction.
    speaker: Option<Direction>,
    last_seen: Instant,
    rate: FlowRate,
    /// Only a flow that is logged has this.
    usage: Option<Box<Usage>>,
}

/// What holds for a packet that starts a flow.
#[derive(Clone, Copy)]
pub struct Admission {
    pub has_room: bool,
    pub is_logged: bool,
}

impl Direction {
    pub fn opposite(self) -> Self {
        if self == Self::In { Self::Out } else { Self::In }
    }

    /// Converts a packet's tuple to the table's key, or the reverse.
    fn orient(self, tuple: Tuple) -> Tuple {
        if self == Self::Out { tuple } else { tuple.reversed() }
    }
}

impl std::ops::AddAssign for InFlight {
    fn add_assign(&mut self, other: Self) {
        self.inbound += other.inbound;
        self.outbound += other.outbound;
        self.brief += other.brief;
    }
}

impl Flows {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn has_connection(&self) -> bool {
        self.table.values().any(|flow| flow.is_allowed && flow.is_established && !flow.is_closed())
    }

    pub fn contains(&self, key: Tuple) -> bool {
        self.table.contains_key(&key)
    }

    pub fn in_flight(&self, now: Instant) -> InFlight {
        let mut counts = InFlight::default();
        for (key, flow) in self.table.iter().filter(|(_, flow)| flow.is_allowed && !flow.is_closed()) {
            let is_recent = now.duration_since(flow.last_seen) < RECENT;
            let is_open = flow.is_established && !flow.has_closed[Direction::Out as usize];
            match (flow.opener, flow.speaker) {
                (Direction::In, _) if is_open => counts.inbound += 1,
                (Direction::In, speaker) if is_recent && (key.protocol == TCP || speaker == Some(Direction::In)) => {
                    counts.brief += 1;
                }
                (Direction::Out, Some(speaker)) if is_open && (is_recent || speaker == Direction::Out) => {
                    counts.outbound += 1;
                }
                _ => {}
            }
        }
        counts
    }

    /// Decides whether a packet may pass, updates its flow, and returns its class. `may_open` says whether a packet with that direction
    /// and tuple may start a flow.
    pub fn pass(
        &mut self,
        direction: Direction,
        inner: Inner,
        may_open: impl Fn(Direction, Tuple) -> bool,
        Admission { has_room, is_logged }: Admission,
        now: Instant,
    ) -> Result<Class, Stop> {
        let key = direction.orient(inner.tuple);
        let opener = match (inner.body, self.table.get_mut(&key)) {
            (Body::LaterFragment, _) => return self.pass_later_fragment(direction, inner, now),
            (Body::Tcp(segment), _) if segment.opens() => direction,
            (Body::Error, Some(flow)) if flow.is_allowed => return self.note_fragment(inner, now),
            (Body::EchoRequest, Some(flow)) if flow.opener != direction => {
                return if may_open(direction, inner.tuple) {
                    self.note_fragment(inner, now)
                } else {
                    Err(Stop::Denied)
                };
            }
            (Body::Error | Body::EchoReply, None) => return Err(Stop::Stray),
            (_, Some(flow)) if flow.is_allowed => {
                flow.note(direction, inner, now);
                // Later fragments show no ports, and so are small. They must not overtake the first.
                let class = if inner.fragment.is_none() { flow.rate.class } else { Class::Small };
                return self.note_fragment(inner, now).map(|_| class);
            }
            (_, Some(_)) => return Err(Stop::Ended),
            (Body::Tcp(segment), None) if direction == Direction::Out && segment.flags & (SYN | ACK) == SYN | ACK => {
                Direction::In
            }
            (Body::Tcp(segment), None) => match opener_of_unknown(direction, inner.tuple, &may_open) {
                // An untracked ACK from a server passes without creating a flow. If the host has such a connection, its
                // reply creates the flow.
                Err(Stop::Stray) if segment.flags & (SYN | ACK) == ACK => return Ok(Class::Small),
                opener => opener?,
            },
            (Body::Datagram | Body::EchoRequest, None) => direction,
        };
        if !may_open(opener, opener.orient(key)) {
            return Err(Stop::Denied);
        }
        if !has_room && !self.table.contains_key(&key) {
            return Err(Stop::Full);
        }
        // A repeated SYN goes on with its record.
        let is_repeated = |old: &&mut Flow| old.opener == opener && !old.is_established && !old.is_closed();
        let usage = self.table.get_mut(&key).filter(is_repeated).and_then(|old| old.usage.take());
        // The peer may have opened a connection that is picked up midway, whatever its ports suggest.
        let is_picked_up = matches!(inner.body, Body::Tcp(segment) if !segment.opens());
        let is_logged =
            is_logged && (opener == Direction::In || is_picked_up && may_open(Direction::In, key.reversed()));
        let mut flow = Flow {
            usage: usage.or_else(|| is_logged.then(|| Usage::new(now))),
            opener,
            is_allowed: true,
            is_established: false,
            has_closed: [false; 2],
            ack: None,
            speaker: None,
            last_seen: now,
            rate: FlowRate::default(),
        };
        flow.note(direction, inner, now);
        self.removed.extend(self.table.insert(key, flow).map(|old| (key, old)).filter(is_logged_entry));
        self.note_fragment(inner, now)
    }

    /// Ends the flows that could not be opened now, and gives `to_host` a reset for each connection among them.
    pub fn review(&mut self, may_open: impl Fn(Direction, Tuple) -> bool, to_host: impl FnMut(&[u8])) {
        self.judge(|flow, key| may_open(flow.opener, flow.opener.orient(key)), to_host);
    }

    /// Works like `review`, but ends only the flows that `is_ended` selects by their tuple as this host sends it.
    pub fn end(&mut self, is_ended: impl Fn(Tuple) -> bool, to_host: impl FnMut(&[u8])) {
        self.judge(|flow, key| flow.is_allowed && !is_ended(key), to_host);
    }

    fn judge(&mut self, is_allowed: impl Fn(&Flow, Tuple) -> bool, mut to_host: impl FnMut(&[u8])) {
        self.fragmented.clear();
        self.retain(|key, flow| {
            let was_allowed = flow.is_allowed;
            flow.is_allowed = is_allowed(flow, *key);
            if let Some(ack) = flow.ack.filter(|_| was_allowed && !flow.is_allowed && !flow.is_closed()) {
                to_host(&refusal::reset(key.reversed(), ack));
            }
            flow.is_allowed || key.protocol == TCP
        });
    }

    pub fn review_datagrams(&mut self, may_open: impl Fn(Direction, Tuple) -> bool) {
        self.retain(|key, flow| key.protocol == TCP || may_open(flow.opener, flow.opener.orient(*key)));
    }

    pub fn expire(&mut self, now: Instant) {
        self.retain(|_, flow| {
            let limit = match (flow.is_established, flow.has_closed) {
                (_, [true, true]) => CLOSED_IDLE,
                (true, [false, false]) => TCP_IDLE,
                (true, _) => HALF_CLOSED_IDLE,
                (false, _) => OTHER_IDLE,
            };
            now.duration_since(flow.last_seen) < limit
        });
        if self.table.capacity() > 8 * (self.table.len() + 8) {
            self.table.shrink_to_fit();
        }
    }

    fn retain(&mut self, mut keeps: impl FnMut(&Tuple, &mut Flow) -> bool) {
        self.removed.extend(self.table.extract_if(|key, flow| !keeps(key, flow)).filter(is_logged_entry));
    }

    /// Shows `each` every logged flow, and starts to log those that were opened before flow logs were on.
    pub fn sight_all(&mut self, is_leaving: bool, now: Instant, mut each: impl FnMut(Sighting)) {
        self.sight_removed(&mut each);
        self.removed.shrink_to_fit();
        for (key, flow) in &mut self.table {
            if flow.usage.is_none() && flow.opener == Direction::In && flow.is_allowed {
                flow.usage = Some(Usage::new(now.min(flow.last_seen)));
            }
            flow.sighting(*key, is_leaving).map(&mut each);
        }
    }

    pub fn sight_removed(&mut self, mut each: impl FnMut(Sighting)) {
        self.removed.drain(..).for_each(|(key, mut flow)| _ = flow.sighting(key, true).map(&mut each));
    }

    pub fn remove_all(&mut self) {
        self.retain(|_, _| false);
    }

    pub fn stop_logging(&mut self) {
        self.removed = Vec::new();
        self.table.values_mut().for_each(|flow| flow.usage = None);
    }

    /// Adds payload that has passed without a check of its own. The tuple is as its packets have it.
    pub fn count(&mut self, direction: Direction, tuple: Tuple, payload: usize) {
        let usage = self.table.get_mut(&direction.orient(tuple)).and_then(|flow| flow.usage.as_mut());
        usage.into_iter().for_each(|usage| usage.bytes[direction as usize] += payload as u64);
    }

    fn note_fragment(&mut self, Inner { tuple, fragment, .. }: Inner, now: Instant) -> Result<Class, Stop> {
        if let Some(first) = fragment {
            self.fragmented.truncate(MAX_FRAGMENTED - 1);
            self.fragmented.push_front((tuple, first, now));
        }
        Ok(Class::Small)
    }

    /// Passes a fragment whose first fragment has passed. An overlap is refused, as it could rewrite the checked ports.
    fn pass_later_fragment(
        &mut self,
        direction: Direction,
        Inner { tuple, fragment, payload, .. }: Inner,
        now: Instant,
    ) -> Result<Class, Stop> {
        let addresses = |tuple: &Tuple| (tuple.source.ip(), tuple.destination.ip());
        let follows = |(flow, first, seen): &&(Tuple, Fragment, Instant)| {
            addresses(flow) == addresses(&tuple)
                && fragment.is_some_and(|later| later.id == first.id && later.boundary >= first.boundary)
                && now.duration_since(*seen) < FRAGMENT_LIFE
        };
        let (flow, ..) = *self.fragmented.iter().find(follows).ok_or(Stop::Stray)?;
        self.count(direction, flow, payload);
        Ok(Class::Small)
    }
}

/// Guesses which side opened an untracked TCP connection, which may be older than this process. If either side may
/// have, the one with the higher port is taken as the client.
fn opener_of_unknown(
    direction: Direction,
    tuple: Tuple,
    may_open: impl Fn(Direction, Tuple) -> bool,
) -> Result<Direction, Stop> {
    match (may_open(direction, tuple), may_open(direction.opposite(), tuple.reversed())) {
        (true, true) if tuple.source.port() < tuple.destination.port() => Ok(direction.opposite()),
        (true, _) => Ok(direction),
        // Only a packet from this host can start tracking a connection that its sender may not open.
        (false, true) => {
            if direction == Direction::Out {
                Ok(Direction::In)
            } else {
                Err(Stop::Stray)
            }
        }
        (false, false) => Err(Stop::Denied),
    }
}

fn is_logged_entry((_, flow): &(Tuple, Flow)) -> bool {
    flow.usage.is_some()
}

impl Flow {
    fn sighting(&mut self, key: Tuple, is_gone: bool) -> Option<Sighting<'_>> {
        let (opener, last_seen, is_allowed, is_closed) =
            (self.opener, self.last_seen, self.is_allowed, self.is_closed());
        let (tuple, is_gone) = (opener.orient(key), is_gone || !is_allowed);
        Some(Sighting { tuple, opener, last_seen, is_closed, is_gone, usage: self.usage.as_mut()? })
    }

    fn note(&mut self, direction: Direction, Inner { body, bytes, payload, .. }: Inner, now: Instant) {
        if let Some(usage) = &mut self.usage {
            usage.bytes[direction as usize] += payload as u64;
        }
        self.rate.note(bytes, now - std::mem::replace(&mut self.last_seen, now));
        // A keepalive may carry one byte.
        if !matches!(body, Body::Tcp(TcpHeader { payload: 0 | 1, .. })) {
            self.speaker = Some(direction);
        }
        let Body::Tcp(TcpHeader { flags, ack, .. }) = body else { return };
        if flags & RST != 0 {
            self.has_closed = [true; 2];
            return;
        }
        if direction == Direction::Out && flags & ACK != 0 {
            self.ack = Some(ack);
        }
        self.is_established |= flags & (ACK | SYN) == ACK;
        self.has_closed[direction as usize] |= flags & FIN != 0;
    }

    fn is_closed(&self) -> bool {
        self.has_closed == [true; 2]
    }
}
