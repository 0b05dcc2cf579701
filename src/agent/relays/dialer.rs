//! Dials relays until the two nearest are connected, and dials again whenever one is lost.

use std::{collections::HashMap, fmt, time::Duration};

use futures::future::join_all;
use tokio::{
    task::{AbortHandle, JoinSet},
    time::Instant,
};
use vpc_protocol::control::RelayInfo;
use vpc_runtime::retry::Backoff;
use vpc_types::names::HostPort;

use super::choice::{self, CONNECTIONS, Candidate};
use crate::{
    dial::{self, Connection, JoinAttempt},
    learned::Learned,
    packets::LinkId,
    relay_connection::RelayConnection,
    underlay::Underlay,
};

const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
/// While another relay is connected, an unreachable one waits this many extra backoff periods between dials.
const LEISURE: u32 = 4;
/// A dial that takes longer than this no longer delays the next one.
const HEAD_START: Duration = Duration::from_secs(1);
/// This is enough for the addresses that `kubectl vpc join` hands out, and for two relays that have moved since.
const MAX_DIALS: usize = 8;
/// Moves from a shared address to a relay's own are this far apart. A firewall may allow only the shared port, and then
/// each attempt briefly costs the standby connection.
const OWN_ADDRESS_INTERVAL: Duration = Duration::from_secs(600);
const SURVEY_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// An address from `--relay`, at which any relay may answer.
    Given(HostPort),
    Listed(String),
    /// All remembered relay addresses that are neither given nor listed.
    Learned,
}

struct Attempt {
    backoff: Backoff,
    not_before: Instant,
    has_failed: bool,
    under_way_since: Option<Instant>,
    task: Option<AbortHandle>,
    /// When a connection through a shared address was last closed in order to dial this target.
    left_shared: Option<Instant>,
}

pub enum DialEvent {
    Dialled(Target, anyhow::Result<Box<Connection>>),
    Surveyed(HashMap<String, Duration>),
}

pub struct Dialer {
    given: Vec<HostPort>,
    member: u64,
    underlay: Underlay,
    listed: Vec<RelayInfo>,
    learned: Learned,
    /// This rotates the learned addresses for each dial, so that a relay that answers and refuses cannot hide the
    /// others.
    learned_dials: usize,
    distances: HashMap<String, Duration>,
    next_survey: Instant,
    attempts: HashMap<Target, Attempt>,
    work: JoinSet<DialEvent>,
}

impl Dialer {
    pub fn new(given: Vec<HostPort>, learned: Learned, member: u64, underlay: Underlay) -> Self {
        let (distances, attempts) = Default::default();
        Self {
            given,
            member,
            underlay,
            listed: Vec::new(),
            learned,
            learned_dials: 0,
            distances,
            next_survey: Instant::now(),
            attempts,
            work: JoinSet::new(),
        }
    }

    /// Replaces the list of relays. One that is new, changed or back in the list may be dialled at once. Returns the
    /// learned addresses to store, if any is new.
    pub fn set_listed(&mut self, relays: Vec<RelayInfo>) -> Option<&Learned> {
        for relay in relays.iter().filter(|relay| !self.listed.contains(relay)) {
            self.next_survey = Instant::now();
            // A dial of the relay's former addresses would delay the new ones until it times out.
            let former = self.attempts.remove(&Target::Listed(relay.name.clone()));
            former.and_then(|attempt| attempt.task).inspect(|task| task.abort());
        }
        let is_unchanged =
            |name: &String| relays.iter().any(|relay| relay.name == *name && self.listed.contains(relay));
        self.attempts.retain(|target, attempt| match target {
            Target::Listed(name) => attempt.under_way_since.is_some() || is_unchanged(name),
            Target::Given(_) | Target::Learned => true,
        });
        self.listed = relays;
        self.learned.add(&self.listed).then_some(&self.learned)
    }

    /// Returns a connection to close and redial at the relay's own address, but only while a second relay is up. A
    /// connection through a shared address may cross another node, and would hang if that node failed.
    pub fn through_shared_address(&self, links: &[RelayConnection]) -> Option<LinkId> {
        let serving = || links.iter().filter(|link| link.is_up && !link.is_draining);
        let is_due = |link: &&RelayConnection| {
            let attempt = self.attempts.get(&Target::Listed(link.join_result.relay.clone()));
            attempt.and_then(|attempt| attempt.left_shared).is_none_or(|left| left.elapsed() >= OWN_ADDRESS_INTERVAL)
        };
        let is_shared =
            |link: &&RelayConnection| is_shared(&self.listed, &link.join_result.relay, &link.join_result.dialled);
        serving().filter(is_shared).find(is_due).filter(|_| serving().count() > 1).map(|link| link.id)
    }

    /// Gives the relay's own address a head start, even if it has failed before. Call it after closing the connection
    /// that `through_shared_address` returned.
    pub fn prefer_own_address(&mut self, relay: &str) {
        let attempt = self.attempt(&Target::Listed(relay.to_owned()));
        attempt.backoff.reset();
        (attempt.has_failed, attempt.not_before, attempt.left_shared) = (false, Instant::now(), Some(Instant::now()));
    }

    /// Waits for the next dial or latency survey to end, and returns the outcome of a dial. It is cancel-safe.
    pub async fn next(&mut self) -> Option<(Target, anyhow::Result<Box<Connection>>)> {
        let Some(event) = self.work.join_next().await else { return std::future::pending().await };
        match event.ok()? {
            DialEvent::Surveyed(distances) => self.distances = distances,
            DialEvent::Dialled(target, outcome) => {
                let attempt = self.attempt(&target);
                (attempt.under_way_since, attempt.has_failed) = (None, outcome.is_err());
                attempt.left_shared.take_if(|_| outcome.is_ok());
                // The delay applies after a success too, so that a connection that ends at once is not redialled in a
                // loop.
                attempt.not_before = Instant::now() + attempt.backoff.next_delay();
                return Some((target, outcome));
            }
        }
        None
    }

    /// Resets all backoffs, such as after a connection that was stable.
    pub fn forgive(&mut self) {
        self.attempts.values_mut().for_each(|attempt| attempt.backoff.reset());
        self.learned_dials = 0;
    }

    /// Ranks the connected relays that are not draining and the other listed ones, with the best first.
    pub fn ranking<'a>(&'a self, links: &'a [RelayConnection]) -> Vec<Candidate<'a>> {
        let connected =
            links.iter().filter(|link| !link.is_draining).map(|link| (link.join_result.relay.as_str(), true));
        let others = self.listed.iter().filter(|relay| links.iter().all(|link| link.join_result.relay != relay.name));
        let candidate =
            |(name, is_connected)| Candidate { name, distance: self.distances.get(name).copied(), is_connected };
        let mut ranking: Vec<_> =
            connected.chain(others.map(|relay| (relay.name.as_str(), false))).map(candidate).collect();
        choice::rank(&mut ranking, self.member);
        ranking
    }

    /// Starts the dials that are due. Returns when to call it again, or `None` if only an event can make another one
    /// due.
    pub fn steer(
        &mut self,
        links: &[RelayConnection],
        caller: impl Fn() -> anyhow::Result<JoinAttempt>,
    ) -> Option<Instant> {
        self.survey();
        let ranking = self.ranking(links);
        let is_served = ranking.iter().any(|candidate| candidate.is_connected);
        let wanted = if is_served { CONNECTIONS.min(ranking.len()) } else { 1 };
        let listed = ranking.iter().map(|relay| (!relay.is_connected).then(|| Target::Listed(relay.name.to_owned())));
        let given = self.given.iter().map(|address| Some(Target::Given(address.clone())));
        // `None` stands for a relay that is already connected.
        let mut queue: Vec<_> =
            if links.is_empty() { given.chain(listed).collect() } else { listed.chain(given).collect() };
        // Learned addresses are dialled only without a relay, since a connected relay's list is more current.
        if !is_served && !self.only_learned().is_empty() {
            queue.push(Some(Target::Learned));
        }

        let (now, mut missing, mut moments) = (Instant::now(), wanted, Vec::new());
        for target in queue {
            if missing == 0 {
                break;
            }
            let Some(target) = target else {
                missing -= 1;
                continue;
            };
            let has_room = self.work.len() < MAX_DIALS || target == Target::Learned;
            let attempt = self.attempt(&target);
            let leisure =
                if is_served && attempt.has_failed { attempt.backoff.longest_next() * LEISURE } else { Duration::ZERO };
            let is_due = attempt.under_way_since.is_none() && now >= attempt.not_before + leisure && has_room;
            if is_due {
                attempt.under_way_since = Some(now);
            }
            // A dial that has failed or is slow does not count, so the next target is tried too.
            let is_slow = attempt.under_way_since.is_some_and(|since| now - since >= HEAD_START);
            missing -= usize::from(!attempt.has_failed && !is_slow && (has_room || attempt.under_way_since.is_some()));
            moments.push(attempt.under_way_since.map_or(attempt.not_before + leisure, |since| since + HEAD_START));
            if is_due {
                self.dial(target, caller());
            }
        }
        moments.into_iter().filter(|moment| *moment > now).min()
    }

    fn dial(&mut self, target: Target, caller: anyhow::Result<JoinAttempt>) {
        let (name, addresses) = match &target {
            Target::Given(address) => (None, vec![address.clone()]),
            Target::Listed(name) => {
                let listed = self.listed.iter().filter(|relay| relay.name == *name);
                (Some(name.clone()), listed.flat_map(addresses_of).collect())
            }
            Target::Learned => {
                let mut addresses = self.only_learned();
                let first = self.learned_dials.checked_rem(addresses.len()).unwrap_or_default();
                addresses.rotate_left(first);
                self.learned_dials += 1;
                (None, addresses)
            }
        };
        let dialled = target.clone();
        let task = self.work.spawn(async move {
            let joined = async { caller?.join(name.as_deref(), &addresses).await.map(Box::new) };
            DialEvent::Dialled(dialled, joined.await)
        });
        self.attempt(&target).task = Some(task);
    }

    fn only_learned(&self) -> Vec<HostPort> {
        let listed: Vec<_> = self.listed.iter().flat_map(addresses_of).collect();
        let mut addresses = self.learned.addresses();
        addresses.retain(|address| !self.given.contains(address) && !listed.contains(address));
        addresses
    }

    /// Measures the latency to each listed relay, if that is due. With two relays or fewer there is nothing to choose.
    fn survey(&mut self) {
        if self.listed.len() > CONNECTIONS && Instant::now() >= self.next_survey && self.work.len() < MAX_DIALS {
            self.next_survey = Instant::now() + SURVEY_INTERVAL;
            let (underlay, listed) = (self.underlay.clone(), self.listed.clone());
            self.work.spawn(async move {
                let measure = async |relay: RelayInfo| {
                    Some((relay.name.clone(), dial::distance(addresses_of(&relay), &underlay).await?))
                };
                DialEvent::Surveyed(join_all(listed.into_iter().map(measure)).await.into_iter().flatten().collect())
            });
        }
    }

    fn attempt(&mut self, target: &Target) -> &mut Attempt {
        // This lies in the past, so that a new attempt is due at the `now` that the caller has already read.
        let not_before = Instant::now() - HEAD_START;
        self.attempts.entry(target.clone()).or_insert(Attempt {
            backoff: RETRY,
            not_before,
            has_failed: false,
            under_way_since: None,
            task: None,
            left_shared: None,
        })
    }
}

fn addresses_of(relay: &RelayInfo) -> Vec<HostPort> {
    relay.addresses.iter().filter_map(|address| address.parse().ok()).collect()
}

/// Returns whether `dialled` is a shared address. It compares ports, since the dialled node may no longer have a relay,
/// and so may no longer be listed.
fn is_shared(listed: &[RelayInfo], relay: &str, dialled: &HostPort) -> bool {
    let Some(relay) = listed.iter().find(|listed| listed.name == relay) else { return false };
    let mut shared = relay.shared_addresses.iter().filter_map(|address| address.parse::<HostPort>().ok());
    shared.any(|shared| shared.parts().1 == dialled.parts().1) && !addresses_of(relay).contains(dialled)
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Given(address) => address.fmt(f),
            Self::Listed(name) => write!(f, "relay {name}"),
            Self::Learned => f.write_str("the other addresses that relays have had"),
        }
    }
}
