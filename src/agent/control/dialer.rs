//! Decides which relays to dial, and when. It does no I/O.

use std::{
    collections::HashMap,
    fmt,
    time::{Duration, Instant},
};

use vpc_protocol::control::RelayInfo;
use vpc_runtime::retry::Backoff;
use vpc_types::names::HostPort;

use super::{
    choice::{self, CONNECTIONS, Candidate},
    connection::Connection,
    events::{Action, Actions, Dial},
    handshake::Handshake,
    learned::Learned,
};
use crate::packets::LinkId;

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
    /// The dial that is under way, and when it began.
    under_way: Option<(LinkId, Instant)>,
    /// When a connection through a shared address was last closed in order to dial this target.
    left_shared: Option<Instant>,
}

pub struct Dialer {
    given: Vec<HostPort>,
    member: u64,
    listed: Vec<RelayInfo>,
    learned: Learned,
    /// This rotates the learned addresses for each dial, so that a relay that answers and refuses cannot hide the
    /// others.
    learned_dials: usize,
    distances: HashMap<String, Duration>,
    next_survey: Instant,
    is_surveying: bool,
    attempts: HashMap<Target, Attempt>,
    last_id: LinkId,
}

impl Dialer {
    pub fn new(given: Vec<HostPort>, learned: Learned, member: u64, now: Instant) -> Self {
        let (listed, distances, attempts) = Default::default();
        Self {
            given,
            member,
            listed,
            learned,
            learned_dials: 0,
            distances,
            next_survey: now,
            is_surveying: false,
            attempts,
            last_id: 0,
        }
    }

    /// Replaces the list of relays. One that is new, changed or back in the list may be dialled at once.
    pub fn set_listed(&mut self, relays: Vec<RelayInfo>, now: Instant, actions: &mut Actions) {
        for relay in relays.iter().filter(|relay| !self.listed.contains(relay)) {
            self.next_survey = now;
            // A dial of the relay's former addresses would delay the new ones until it times out.
            let former = self.attempts.remove(&Target::Listed(relay.name.clone()));
            actions.extend(former.and_then(|attempt| attempt.under_way).map(|(id, _)| Action::Close(id)));
        }
        let is_unchanged =
            |name: &String| relays.iter().any(|relay| relay.name == *name && self.listed.contains(relay));
        self.attempts.retain(|target, attempt| match target {
            Target::Listed(name) => attempt.under_way.is_some() || is_unchanged(name),
            Target::Given(_) | Target::Learned => true,
        });
        self.listed = relays;
        if self.learned.add(&self.listed) {
            actions.push_back(Action::StoreRelays(self.learned.clone()));
        }
    }

    /// Returns a connection to close and redial at the relay's own address, but only while a second relay is up. A
    /// connection through a shared address may cross another node, and would hang if that node failed.
    pub fn through_shared_address(&self, links: &[Connection], now: Instant) -> Option<LinkId> {
        let serving = || links.iter().filter(|link| link.is_up && !link.is_draining);
        let is_due = |link: &&Connection| {
            let attempt = self.attempts.get(&Target::Listed(link.relay().to_owned()));
            attempt.and_then(|attempt| attempt.left_shared).is_none_or(|left| now - left >= OWN_ADDRESS_INTERVAL)
        };
        let is_shared = |link: &&Connection| is_shared(&self.listed, link.relay(), &link.joined.dialled);
        serving().filter(is_shared).find(is_due).filter(|_| serving().count() > 1).map(|link| link.id)
    }

    /// Gives the relay's own address a head start, even if it has failed before. Call it after closing the connection
    /// that `through_shared_address` returned.
    pub fn prefer_own_address(&mut self, relay: &str, now: Instant) {
        let attempt = self.attempt(&Target::Listed(relay.to_owned()), now);
        attempt.backoff.reset();
        (attempt.has_failed, attempt.not_before, attempt.left_shared) = (false, now, Some(now));
    }

    /// Records the end of a dial, and returns its target unless it was cancelled.
    pub fn dialled(&mut self, id: LinkId, has_failed: bool, now: Instant) -> Option<Target> {
        let is_this = |attempt: &Attempt| attempt.under_way.is_some_and(|(dial, _)| dial == id);
        let (target, attempt) = self.attempts.iter_mut().find(|(_, attempt)| is_this(attempt))?;
        (attempt.under_way, attempt.has_failed) = (None, has_failed);
        attempt.left_shared.take_if(|_| !has_failed);
        // The delay applies after a success too, so that a connection that ends at once is not redialled in a loop.
        attempt.not_before = now + attempt.backoff.next_delay();
        Some(target.clone())
    }

    pub fn surveyed(&mut self, distances: HashMap<String, Duration>) {
        (self.distances, self.is_surveying) = (distances, false);
    }

    /// Resets all backoffs, such as after a connection that was stable.
    pub fn forgive(&mut self) {
        self.attempts.values_mut().for_each(|attempt| attempt.backoff.reset());
        self.learned_dials = 0;
    }

    /// Ranks the connected relays that are not draining and the other listed ones, with the best first.
    pub fn ranking<'a>(&'a self, links: &'a [Connection]) -> Vec<Candidate<'a>> {
        let connected = links.iter().filter(|link| !link.is_draining).map(|link| (link.relay(), true));
        let others = self.listed.iter().filter(|relay| links.iter().all(|link| link.relay() != relay.name));
        let candidate =
            |(name, is_connected)| Candidate { name, distance: self.distances.get(name).copied(), is_connected };
        let mut ranking: Vec<_> =
            connected.chain(others.map(|relay| (relay.name.as_str(), false))).map(candidate).collect();
        choice::rank(&mut ranking, self.member);
        ranking
    }

    /// Starts the dials that are due: to the `wanted` nearest relays, and to any that no connected relay has a way to. Returns
    /// when to call it again, or `None` if only an event can make another one due.
    pub fn steer(
        &mut self,
        links: &[Connection],
        wanted: usize,
        handshake: impl Fn() -> Handshake,
        now: Instant,
        actions: &mut Actions,
    ) -> Option<Instant> {
        self.survey(now, actions);
        let ranking = self.ranking(links);
        let is_served = ranking.iter().any(|candidate| candidate.is_connected);
        let mut missing = if is_served { wanted.min(ranking.len()) } else { 1 };
        let is_apart = |name| is_served && links.iter().all(|link| link.is_draining || !link.covers(name));
        // `None` stands for a relay that is already connected. The flag marks one that is wanted in any case.
        let listed = ranking
            .iter()
            .map(|relay| (!relay.is_connected).then(|| (Target::Listed(relay.name.to_owned()), is_apart(relay.name))));
        let given = self.given.iter().map(|address| Some((Target::Given(address.clone()), false)));
        let mut queue: Vec<_> =
            if links.is_empty() { given.chain(listed).collect() } else { listed.chain(given).collect() };
        // Learned addresses are dialled only without a relay, since a connected relay's list is more current.
        if !is_served && !self.only_learned().is_empty() {
            queue.push(Some((Target::Learned, false)));
        }

        let mut moments = Vec::new();
        for entry in queue {
            let Some((target, _)) = entry.clone().filter(|(_, is_wanted)| missing > 0 || *is_wanted) else {
                missing = missing.saturating_sub(1);
                continue;
            };
            let under_way = self.attempts.values().filter(|attempt| attempt.under_way.is_some()).count();
            let has_room = target == Target::Learned || under_way < MAX_DIALS && !self.is_dialled_by_another(&target);
            let id = self.last_id + 1;
            let attempt = self.attempt(&target, now);
            let leisure =
                if is_served && attempt.has_failed { attempt.backoff.longest_next() * LEISURE } else { Duration::ZERO };
            let is_due = attempt.under_way.is_none() && now >= attempt.not_before + leisure && has_room;
            if is_due {
                attempt.under_way = Some((id, now));
            }
            // A dial that has failed or is slow does not count, so the next target is tried too.
            let is_slow = attempt.under_way.is_some_and(|(_, since)| now - since >= HEAD_START);
            let counts = !attempt.has_failed && !is_slow && (has_room || attempt.under_way.is_some());
            missing = missing.saturating_sub(counts.into());
            moments.push(attempt.under_way.map_or(attempt.not_before + leisure, |(_, since)| since + HEAD_START));
            if is_due {
                let (relay, addresses) = self.addresses_for(target);
                self.last_id = id;
                actions.push_back(Action::Dial(Box::new(Dial { id, relay, addresses, handshake: handshake() })));
            }
        }
        moments.into_iter().filter(|moment| *moment > now).min()
    }

    /// A relay is often both given and listed. If it is slow, a second dial of the same address would only add to its load.
    fn is_dialled_by_another(&self, target: &Target) -> bool {
        let others = self.attempts.iter().filter(|(other, attempt)| *other != target && attempt.under_way.is_some());
        let dialled = Vec::from_iter(others.flat_map(|(other, _)| self.fixed_addresses(other)));
        !dialled.is_empty() && self.fixed_addresses(target).iter().all(|address| dialled.contains(address))
    }

    fn fixed_addresses(&self, target: &Target) -> Vec<HostPort> {
        match target {
            Target::Given(address) => vec![address.clone()],
            Target::Listed(name) => {
                self.listed.iter().filter(|relay| relay.name == *name).flat_map(addresses_of).collect()
            }
            Target::Learned => Vec::new(),
        }
    }

    fn addresses_for(&mut self, target: Target) -> (Option<String>, Vec<HostPort>) {
        match &target {
            Target::Given(_) => (None, self.fixed_addresses(&target)),
            Target::Listed(name) => (Some(name.clone()), self.fixed_addresses(&target)),
            Target::Learned => {
                let mut addresses = self.only_learned();
                let first = self.learned_dials.checked_rem(addresses.len()).unwrap_or_default();
                addresses.rotate_left(first);
                self.learned_dials += 1;
                (None, addresses)
            }
        }
    }

    fn only_learned(&self) -> Vec<HostPort> {
        let listed: Vec<_> = self.listed.iter().flat_map(addresses_of).collect();
        let mut addresses = self.learned.addresses();
        addresses.retain(|address| !self.given.contains(address) && !listed.contains(address));
        addresses
    }

    /// Asks for the latency to each listed relay, if that is due. With two relays or fewer there is nothing to choose.
    fn survey(&mut self, now: Instant, actions: &mut Actions) {
        if self.listed.len() > CONNECTIONS && now >= self.next_survey && !self.is_surveying {
            (self.next_survey, self.is_surveying) = (now + SURVEY_INTERVAL, true);
            actions.push_back(Action::Survey(self.listed.clone()));
        }
    }

    fn attempt(&mut self, target: &Target, now: Instant) -> &mut Attempt {
        let new = Attempt { backoff: RETRY, not_before: now, has_failed: false, under_way: None, left_shared: None };
        self.attempts.entry(target.clone()).or_insert(new)
    }
}

pub fn addresses_of(relay: &RelayInfo) -> Vec<HostPort> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_is_both_given_and_listed_is_dialled_once() {
        let (now, given) = (Instant::now(), "192.0.2.1:6443".parse::<HostPort>().unwrap());
        let mut dialer = Dialer::new(vec![given.clone()], Learned::default(), 0, now);
        let relay = |name: &str, address: &str| RelayInfo {
            name: name.into(),
            addresses: vec![address.into()],
            shared_addresses: Vec::new(),
        };
        dialer.set_listed(vec![relay("a", "192.0.2.1:6443"), relay("b", "192.0.2.2:6443")], now, &mut Actions::new());
        dialer.attempt(&Target::Given(given), now).under_way = Some((1, now));
        let is_left_out =
            |dialer: &Dialer| ["a", "b"].map(|name| dialer.is_dialled_by_another(&Target::Listed(name.into())));
        assert_eq!(is_left_out(&dialer), [true, false]);
        dialer.dialled(1, true, now);
        assert_eq!(is_left_out(&dialer), [false, false]);
    }
}
