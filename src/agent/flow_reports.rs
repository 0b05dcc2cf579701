//! The reports for the flow log that wait for a relay. Packet threads add them, and the control core takes them.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    net::SocketAddr,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use vpc_auth::random_bytes;
use vpc_protocol::flows::{Loss, MAX_BYTES_OF_REPORTS, MAX_LOSSES_PER_BATCH, Onward, Phase, Report};
use vpc_types::address::Index;

/// This is six seconds of one peer at 10,000 connections a second. A report takes about 200 bytes.
const CAPACITY: usize = 98_304;
/// Once the queue is two thirds full, a peer gets room only for this many, so that its flood hides nobody else.
const ASSURED_PER_PEER: usize = 64;
/// A packet thread fetches a connection's legs within a few seconds, unless it does not know the connection.
const LEG_LIFETIME: Duration = Duration::from_secs(10);

/// A connection's protocol, client and server.
pub type Ends = (u8, SocketAddr, SocketAddr);

/// One of the places to which this member has carried a connection, or has refused to.
#[derive(Clone, Debug, PartialEq)]
pub struct Leg {
    pub onward: Onward,
    pub is_allowed: bool,
}

pub struct Entry {
    /// Its `age_millis` and `idle_millis` are set when it is sent.
    pub report: Report,
    pub started: Instant,
    pub last_seen: Instant,
}

/// What one batch has.
#[derive(Default)]
pub struct Taken {
    pub entries: Vec<Entry>,
    pub losses: Vec<Loss>,
    pub is_last: bool,
}

pub struct FlowReports {
    capacity: usize,
    is_enabled: AtomicBool,
    /// The number of batches that the control core has taken, and that no relay has acknowledged.
    pub unacknowledged: AtomicUsize,
    /// This is `None` while the network has no flow logs.
    queue: Mutex<Option<Box<Queue>>>,
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Entry>,
    /// These two have an entry for each peer at most.
    by_peer: HashMap<Index, usize>,
    losses: BTreeMap<Index, u32>,
    legs: HashMap<Ends, (Instant, Vec<Leg>)>,
    last_id: u64,
    owes_last_batch: bool,
}

impl Default for FlowReports {
    fn default() -> Self {
        Self::with_capacity(CAPACITY)
    }
}

impl FlowReports {
    pub fn with_capacity(capacity: usize) -> Self {
        Self { capacity, is_enabled: false.into(), unacknowledged: 0.into(), queue: Mutex::default() }
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.is_enabled.load(Relaxed)
    }

    pub fn set_enabled(&self, is_enabled: bool) {
        let mut queue = self.queue.lock();
        let start = || Box::new(Queue { last_id: u64::from_ne_bytes(random_bytes()), ..Queue::default() });
        *queue = is_enabled.then(|| queue.take().unwrap_or_else(start));
        self.is_enabled.store(is_enabled, Relaxed);
    }

    pub fn next_id(&self) -> u64 {
        self.with_queue(|queue| {
            queue.last_id = queue.last_id.wrapping_add(1);
            queue.last_id
        })
    }

    /// Queues a report, or counts it as lost. Refusals cost their sender nothing, and so get the least room.
    pub fn push(&self, entry: Entry) {
        self.with_queue(|queue| {
            let Report { peer, phase, .. } = entry.report;
            let (thirds, waiting) = (3 * queue.entries.len() / self.capacity, queue.by_peer.get(&peer));
            let is_assured = waiting.is_none_or(|waiting| *waiting < ASSURED_PER_PEER);
            if thirds < if phase == Phase::Attempt { 1 } else { 2 } + usize::from(is_assured) {
                *queue.by_peer.entry(peer).or_default() += 1;
                queue.entries.push_back(entry);
            } else {
                queue.lose(peer, 1);
            }
        });
    }

    /// Takes what fits one batch.
    pub fn take(&self) -> Taken {
        self.with_queue(|queue| {
            let mut bytes = 0;
            let fits = |entry: &&Entry| {
                bytes += entry.report.largest_size();
                bytes <= MAX_BYTES_OF_REPORTS
            };
            let count = queue.entries.iter().take_while(fits).count();
            let entries = Vec::from_iter(queue.entries.drain(..count));
            for entry in &entries {
                queue.by_peer.entry(entry.report.peer).and_modify(|waiting| *waiting -= 1);
            }
            if queue.entries.is_empty() {
                (queue.entries, queue.by_peer) = Default::default();
            }
            let losses = std::iter::from_fn(|| queue.losses.pop_first()).take(MAX_LOSSES_PER_BATCH);
            let losses = Vec::from_iter(losses.map(|(peer, reports)| Loss { peer, reports }));
            let is_last =
                queue.entries.is_empty() && queue.losses.is_empty() && std::mem::take(&mut queue.owes_last_batch);
            // Counting it under the lock leaves no moment at which `is_settled` could miss the batch.
            self.unacknowledged.fetch_add(usize::from(count + losses.len() > 0 || is_last), Relaxed);
            Taken { entries, losses, is_last }
        })
    }

    /// Takes back a batch that no relay has acknowledged. It goes first, and may exceed the capacity.
    pub fn put_back(&self, Taken { entries, losses, .. }: Taken) {
        self.with_queue(|queue| {
            for entry in entries.into_iter().rev() {
                *queue.by_peer.entry(entry.report.peer).or_default() += 1;
                queue.entries.push_front(entry);
            }
            losses.into_iter().for_each(|Loss { peer, reports }| queue.lose(peer, reports));
            self.unacknowledged.fetch_sub(1, Relaxed);
        });
    }

    /// Tells the relay, with the last batch, that nothing is missing.
    pub fn end(&self) {
        self.with_queue(|queue| queue.owes_last_batch = true);
    }

    pub fn has_waiting(&self) -> bool {
        self.is_enabled()
            && self.with_queue(|queue| !queue.entries.is_empty() || !queue.losses.is_empty() || queue.owes_last_batch)
    }

    /// Returns whether a relay has written every report.
    pub fn is_settled(&self) -> bool {
        !self.has_waiting() && self.unacknowledged.load(Relaxed) == 0
    }

    pub fn note_loss(&self, peer: Index) {
        self.with_queue(|queue| queue.lose(peer, 1));
    }

    /// Tells the packet thread that tracks a connection where it has led.
    pub fn add_leg(&self, ends: Ends, leg: impl FnOnce() -> Leg, now: Instant) {
        self.with_queue(|queue| {
            if queue.legs.len() >= self.capacity {
                return queue.lose(Index::NONE, 1);
            }
            let (leg, (added, legs)) = (leg(), queue.legs.entry(ends).or_insert((now, Vec::new())));
            *added = now;
            if !legs.contains(&leg) {
                legs.push(leg);
            }
        });
    }

    pub fn take_legs(&self, ends: Ends) -> Vec<Leg> {
        self.with_queue(|queue| queue.legs.remove(&ends).map(|(_, legs)| legs).unwrap_or_default())
    }

    /// Returns whether any legs are left.
    pub fn expire_legs(&self, now: Instant) -> bool {
        self.with_queue(|queue| {
            queue.legs.retain(|_, (added, _)| now.saturating_duration_since(*added) < LEG_LIFETIME);
            queue.legs.shrink_to(2 * queue.legs.len());
            !queue.legs.is_empty()
        })
    }

    fn with_queue<T: Default>(&self, work: impl FnOnce(&mut Queue) -> T) -> T {
        self.queue.lock().as_deref_mut().map(work).unwrap_or_default()
    }
}

impl Queue {
    fn lose(&mut self, peer: Index, reports: u32) {
        // A host can send to any address, so beyond a limit the peers are not told apart.
        let is_listed = self.losses.len() < vpc_protocol::control::MAX_PEERS || self.losses.contains_key(&peer);
        let lost = self.losses.entry(if is_listed { peer } else { Index::NONE }).or_default();
        *lost = lost.saturating_add(reports);
    }
}

#[cfg(test)]
pub mod tests {
    use vpc_types::address::testing::index;

    use super::*;

    pub fn entry(peer: u32, phase: Phase) -> Entry {
        let (address, now) = (([198, 19, 0, 2], 80).into(), Instant::now());
        let report = Report {
            id: 1,
            phase,
            inbound: true,
            peer: index(peer),
            key: None,
            protocol: 6,
            source: address,
            destination: address,
            sent: 0,
            received: 0,
            age_millis: 0,
            idle_millis: 0,
            onward: None,
        };
        Entry { report, started: now, last_seen: now }
    }

    #[test]
    fn a_flood_hides_no_other_peer_and_its_losses_name_the_flooder() {
        let reports = FlowReports::with_capacity(3000);
        reports.set_enabled(true);
        for (peer, phase, count) in [(2, Phase::Attempt, 5000), (2, Phase::End, 5000), (3, Phase::Start, 10)] {
            (0..count).for_each(|_| reports.push(entry(peer, phase)));
        }
        let (mut taken, mut lost) = (Vec::new(), Vec::new());
        while reports.has_waiting() {
            let Taken { entries, losses, .. } = reports.take();
            taken.extend(entries.iter().map(|entry| entry.report.phase));
            lost.extend(losses);
        }
        let count = |phase| taken.iter().filter(|taken| **taken == phase).count();
        assert_eq!([Phase::Attempt, Phase::End, Phase::Start].map(count), [1000, 1000, 10]);
        assert_eq!(lost, [Loss { peer: index(2), reports: 8000 }]);
    }
}
