//! Limits a server's unauthenticated connections by evicting pending ones, so that none can keep a new one out.
//!
//! Each handshake stage has its own slots, so cheap new connections and those that have progressed further cannot evict
//! each other. When a stage is full, the source with the longest total wait loses a connection.

use std::{
    collections::HashMap,
    io,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustls::{ServerConfig, server::Acceptor};
use tokio::{net::TcpStream, sync::watch};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};

const PLACES_PER_STAGE: usize = 1024;
const STAGES: usize = 4;
/// A connection that has waited less than this is more likely slow than stalled.
const SLOW: Duration = Duration::from_secs(2);
/// One in this many newcomers still evicts a slow connection from its own address, so that it cannot be locked out.
const EVICTING_SHARE: u64 = 4;

/// The IPv4 and IPv6 prefix lengths by which sources are grouped, widest first. Grouping means that an attacker gains
/// nothing from using many addresses of one allocation.
const PREFIXES: [(u32, u32); 3] = [(16, 32), (24, 48), (32, 64)];

/// The handshake step that a connection is waiting for.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    ClientHello,
    Tls,
    /// The server waits for the request, and for any other message that carries the credential.
    Request,
    /// The server waits for an answer from the API server or from another relay.
    Review,
}

#[derive(Clone, Default)]
pub struct Handshakes(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    stages: [HashMap<u64, Entry>; STAGES],
    last_id: u64,
}

struct Entry {
    source: IpAddr,
    since: Instant,
    evicted: watch::Sender<bool>,
}

/// One connection's slot. Dropping it frees the slot.
pub struct Pending {
    table: Handshakes,
    id: u64,
    evicted: watch::Receiver<bool>,
}

#[derive(Debug, thiserror::Error)]
#[error("its handshake has given way to newer ones")]
pub struct Evicted;

impl Handshakes {
    pub fn begin(&self, source: IpAddr) -> Pending {
        let (mut table, (sender, evicted)) = (self.0.lock(), watch::channel(false));
        table.last_id += 1;
        let id = table.last_id;
        table.enter(Stage::ClientHello, id, Entry { source, since: Instant::now(), evicted: sender });
        Pending { table: self.clone(), id, evicted }
    }

    pub fn count(&self) -> usize {
        self.0.lock().stages.iter().map(HashMap::len).sum()
    }

    /// Evicts a connection when the process has run out of file descriptors. Returns whether there was one to evict.
    pub fn make_room(&self) -> bool {
        let mut table = self.0.lock();
        let stages = [Stage::ClientHello, Stage::Tls, Stage::Request];
        let fullest = stages.into_iter().max_by_key(|stage| table.stages[*stage as usize].len());
        fullest.is_some_and(|stage| table.evict(stage))
    }
}

impl Table {
    fn enter(&mut self, stage: Stage, id: u64, entry: Entry) {
        if self.stages[stage as usize].len() >= PLACES_PER_STAGE {
            // In a crowd behind one address, each newcomer would otherwise evict a handshake that is about to finish.
            // The newcomer has cost nothing yet.
            let is_slow_neighbour = |other: &Entry| other.source == entry.source && entry.since - other.since < SLOW;
            let has_only_those = || self.stages[stage as usize].values().all(is_slow_neighbour);
            if stage == Stage::Tls && !id.is_multiple_of(EVICTING_SHARE) && has_only_those() {
                entry.evicted.send_replace(true);
                return;
            }
            self.evict(stage);
        }
        self.stages[stage as usize].insert(id, entry);
    }

    fn evict(&mut self, stage: Stage) -> bool {
        let (entries, now) = (&mut self.stages[stage as usize], Instant::now());
        let waiting = entries.iter().map(|(id, entry)| (*id, entry.source, now - entry.since)).collect();
        let entry = victim(stage, waiting).and_then(|id| entries.remove(&id));
        entry.map(|entry| entry.evicted.send_replace(true)).is_some()
    }

    fn take(&mut self, id: u64) -> Option<Entry> {
        self.stages.iter_mut().find_map(|entries| entries.remove(&id))
    }
}

impl Pending {
    pub async fn accept_tls(&self, stream: TcpStream, config: Arc<ServerConfig>) -> io::Result<TlsStream<TcpStream>> {
        let hello = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        self.advance(Stage::Tls);
        if self.is_evicted() {
            return Err(io::Error::other(Evicted));
        }
        let stream = hello.into_stream(config).await?;
        self.advance(Stage::Request);
        Ok(stream)
    }

    pub fn advance(&self, stage: Stage) {
        let mut table = self.table.0.lock();
        if let Some(entry) = table.take(self.id) {
            table.enter(stage, self.id, Entry { since: Instant::now(), ..entry });
        }
    }

    /// Attributes the connection to `caller`, on whose behalf a trusted proxy opened it.
    pub fn charge_to(&self, caller: IpAddr) {
        let mut table = self.table.0.lock();
        table.stages.iter_mut().filter_map(|entries| entries.get_mut(&self.id)).for_each(|entry| entry.source = caller);
    }

    /// Frees the slot of a connection that has authenticated. Once this succeeds, `guard` no longer cancels it.
    pub fn finish(&self) -> Result<(), Evicted> {
        self.table.0.lock().take(self.id);
        if self.is_evicted() { Err(Evicted) } else { Ok(()) }
    }

    pub fn is_evicted(&self) -> bool {
        *self.evicted.borrow()
    }

    /// Runs `work`, and cancels it if the connection is evicted.
    pub async fn guard<T>(&self, work: impl Future<Output = T>) -> Result<T, Evicted> {
        let mut evicted = self.evicted.clone();
        tokio::select! {
            biased;
            true = async { evicted.wait_for(|evicted| *evicted).await.is_ok() } => Err(Evicted),
            done = work => Ok(done),
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.table.0.lock().take(self.id);
    }
}

/// Picks the connection to evict. Sources are weighed by total wait, not by connection count, so that many fast,
/// legitimate clients behind one address outlast many addresses with one idle connection each.
///
/// In `Review` the server causes the wait and the oldest connections are about to be answered. That stage therefore
/// evicts the newest connection of the source that has the most.
fn victim(stage: Stage, mut waiting: Vec<(u64, IpAddr, Duration)>) -> Option<u64> {
    let is_review = stage == Stage::Review;
    for lengths in PREFIXES {
        let mut sources = foldhash::HashMap::<IpAddr, (Duration, u64)>::default();
        for (id, source, waited) in &waiting {
            let (weight, newest) = sources.entry(prefix_of(*source, lengths)).or_default();
            *weight += if is_review { Duration::from_secs(1) } else { *waited };
            *newest = (*id).max(*newest);
        }
        let (heaviest, _) = sources.into_iter().max_by_key(|(_, weight)| *weight)?;
        waiting.retain(|(_, source, _)| prefix_of(*source, lengths) == heaviest);
    }
    waiting.sort_by_key(|(_, _, waited)| *waited);
    if is_review { waiting.first() } else { waiting.last() }.map(|(id, ..)| *id)
}

fn prefix_of(address: IpAddr, (ipv4, ipv6): (u32, u32)) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V4(address) => IpAddr::V4((address.to_bits() & (u32::MAX << (32 - ipv4))).into()),
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() & (u128::MAX << (128 - ipv6))).into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_behind_one_address_keeps_most_of_its_handshakes_and_holds_up_no_other_address() {
        let handshakes = Handshakes::default();
        let enter = |host| {
            let pending = handshakes.begin([192, 0, 2, host].into());
            pending.advance(Stage::Tls);
            pending
        };
        let [first, later] = [PLACES_PER_STAGE, 40].map(|count| Vec::from_iter((0..count).map(|_| enter(1))));
        let evicted = |all: &[Pending]| all.iter().filter(|pending| pending.is_evicted()).count();
        assert_eq!([evicted(&first), evicted(&later)], [10, 30]);
        assert_eq!(evicted(&[(); 4].map(|()| enter(2))), 0);
    }

    /// Returns the index of the group that loses a connection. Each group is an address in which `N` stands for a
    /// counter, a number of connections, and their wait in milliseconds.
    fn loser(stage: Stage, groups: &[(&str, u64, u64)]) -> u64 {
        let entries = (0..).zip(groups).flat_map(|(group, (address, count, waited))| {
            (0..*count).map(move |n| {
                let address = address.replace('N', &n.to_string()).parse().unwrap();
                (group * 10_000 + n, address, Duration::from_millis(*waited))
            })
        });
        victim(stage, entries.collect()).unwrap() / 10_000
    }

    #[test]
    fn the_source_that_has_waited_longest_in_all_loses_its_oldest() {
        let slow = ("192.0.2.1", 1, 3000);
        assert_eq!(loser(Stage::Tls, &[slow, ("192.0.2.2", 1000, 50)]), 1, "a flood from the next address");
        assert_eq!(loser(Stage::Tls, &[slow, ("2001:db8:N::1", 1000, 50)]), 1, "a flood from one allocation");
        assert_eq!(loser(Stage::Tls, &[("192.0.2.1", 30, 20), ("N.1.0.1", 200, 5000)]), 1, "a crowd behind a NAT");
        assert_eq!(loser(Stage::Tls, &[("192.0.2.1", 9, 20), ("::ffff:192.0.2.1", 1, 30)]), 1);
        assert_eq!(loser(Stage::Review, &[("N.1.0.1", 200, 5000), ("192.0.2.1", 1, 1)]), 1);
        assert_eq!(loser(Stage::Review, &[("192.0.2.2", 2, 1), ("192.0.2.1", 1, 5000)]), 0);
    }

    #[tokio::test]
    async fn a_full_stage_takes_newcomers_and_leaves_other_stages_and_finished_connections_alone() {
        let (handshakes, source) = (Handshakes::default(), IpAddr::from([192, 0, 2, 1]));
        let [advanced, finished, idle] = [(); 3].map(|()| handshakes.begin(source));
        advanced.advance(Stage::Request);
        finished.finish().unwrap();
        let flood: Vec<_> = (0..PLACES_PER_STAGE + 9).map(|_| handshakes.begin(source)).collect();
        assert_eq!(handshakes.count(), PLACES_PER_STAGE + 1);
        assert!(idle.guard(std::future::pending::<()>()).await.is_err() && idle.finish().is_err());
        assert!(finished.guard(tokio::task::yield_now()).await.is_ok() && advanced.finish().is_ok());
        assert!(flood.last().unwrap().finish().is_ok());
        drop(flood);
        assert_eq!(handshakes.count(), 0);
    }
}
