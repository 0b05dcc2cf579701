//! Chooses the router for each range. It does no I/O.
//!
//! A router does NAT, so its connections cannot move. A range therefore stays with its router until that router is
//! gone, not ready, or silent while another answers. The replacement may be the router of a wider range, which hands
//! the range back when it can. A router that loses a range keeps its existing connections, unless it was silent.

use std::{
    collections::{BTreeSet, HashMap},
    iter::successors,
    net::IpAddr,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use vpc_types::{
    address::{Index, is_default},
    key::seed_of,
    scope::{covers, is_public},
};

use super::silence::{PING_INTERVAL, SILENT_AFTER, SUSPECT_AFTER};

/// A standby must have been answering for this long, so that two routers which recover together cause no switch.
const PROVEN_AFTER: Duration = Duration::from_millis(250);
/// A range's routers are no longer probed this long after the last packet for the range.
const GIVE_UP_AFTER: Duration = Duration::from_secs(5);
/// A silent router is pinged this often while its range is in use.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);
/// At most this many routers of wider ranges may stand in for a range's own, longest prefix first.
const MAX_FALLBACKS: usize = 16;

/// A range that a router advertises.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offer {
    pub range: IpNet,
    pub router: Index,
    pub is_ready: bool,
}

#[derive(Default)]
pub struct Routers {
    ranges: HashMap<IpNet, Choice>,
    /// These are the prefix lengths that occur in `ranges`.
    lengths: BTreeSet<u8>,
    /// This records when each router was last heard.
    heard: HashMap<Index, Option<Instant>>,
    ranking: Ranking,
    next_ping: Option<Instant>,
    next_recheck: Option<Instant>,
}

#[derive(Default)]
struct Ranking {
    /// This member's index seeds the tie-break, which spreads members over equal routers.
    own: [u8; 3],
    /// These routers have lost a range by not answering, and have not been heard since.
    silent: BTreeSet<Index>,
}

struct Choice {
    /// This includes the fallback offers of wider ranges.
    offers: Vec<Offer>,
    chosen: Index,
    /// This router was chosen before the current one.
    former: Option<Index>,
    last_packet: Option<Instant>,
    silence: Option<Silence>,
}

struct Silence {
    since: Instant,
    /// This holds another router that has answered, and the time of its first answer.
    standby: Option<(Index, Instant)>,
}

impl Ranking {
    fn best<'a>(&self, offers: impl IntoIterator<Item = &'a Offer>, in_use: Option<Index>) -> Option<Index> {
        let rank = |Offer { range, router, is_ready }: &&Offer| {
            let spread = seed_of(&[self.own, router.to_bytes()].concat());
            (!self.silent.contains(router), *is_ready, range.prefix_len(), in_use == Some(*router), spread)
        };
        offers.into_iter().max_by_key(rank).map(|offer| offer.router)
    }
}

impl Choice {
    fn review(&mut self, ranking: &Ranking) {
        if let Some(best) = ranking.best(&self.offers, Some(self.chosen)).filter(|best| *best != self.chosen) {
            (self.former, self.silence) = (Some(std::mem::replace(&mut self.chosen, best)), None);
        }
    }
}

impl Routers {
    pub fn replace(&mut self, offers: &[Offer], own: Index) {
        self.heard =
            offers.iter().map(|offer| (offer.router, self.heard.get(&offer.router).copied().flatten())).collect();
        self.ranking.own = own.to_bytes();
        self.ranking.silent.retain(|router| self.heard.contains_key(router));
        let mut grouped = HashMap::<IpNet, Vec<Offer>>::new();
        offers.iter().for_each(|offer| grouped.entry(offer.range).or_default().push(*offer));
        let in_use: HashMap<_, _> = self.choices().collect();
        let choose = |(range, own): (&IpNet, &Vec<Offer>)| {
            let wider =
                successors(range.supernet(), IpNet::supernet).filter(|it| !is_default(*it) || is_public(*range));
            let fallbacks = wider.clone().filter_map(|wide| grouped.get(&wide)).flatten().take(MAX_FALLBACKS);
            let offers: Vec<_> = own.iter().chain(fallbacks).copied().collect();
            let mut choice = match self.ranges.remove(range) {
                Some(old) => Choice { offers, ..old },
                None => {
                    let chosen = self.ranking.best(&offers, None)?;
                    // Until now, this range's connections have gone to a wider range's router.
                    let former = wider.clone().find_map(|wide| in_use.get(&wide)).copied();
                    Choice { offers, chosen, former, last_packet: None, silence: None }
                }
            };
            choice.review(&self.ranking);
            Some((*range, choice))
        };
        self.ranges = grouped.iter().filter_map(choose).collect();
        self.lengths = self.ranges.keys().map(IpNet::prefix_len).collect();
    }

    /// Returns the router for a packet that is about to be sent.
    pub fn choose(&mut self, destination: IpAddr, now: Instant) -> Option<Index> {
        let range = self.covering(destination).next()?.0;
        let choice = self.ranges.get_mut(&range)?;
        if choice.offers.len() > 1 {
            choice.last_packet = Some(now);
            choice.silence.get_or_insert(Silence { since: now, standby: None });
        }
        Some(choice.chosen)
    }

    /// Returns the other routers that may still carry connections to this address.
    pub fn former(&self, destination: IpAddr) -> impl Iterator<Item = Index> {
        let choice = self.covering(destination).next().map(|(_, choice)| choice);
        let routers = choice.into_iter().flat_map(|Choice { offers, chosen, former, .. }| {
            let others = offers.iter().filter(|offer| offer.router != *chosen);
            others.filter(|offer| !offer.is_ready || *former == Some(offer.router)).map(|offer| offer.router)
        });
        routers.filter(|router| !self.ranking.silent.contains(router))
    }

    pub fn accepts(&self, router: Index, source: IpAddr) -> bool {
        self.covering(source).any(|(_, choice)| choice.offers.iter().any(|offer| offer.router == router))
    }

    pub fn hear(&mut self, peer: Index, now: Instant) {
        let Some(heard) = self.heard.get_mut(&peer) else { return };
        *heard = Some(now);
        if self.ranking.silent.remove(&peer) {
            self.ranges.values_mut().for_each(|choice| choice.review(&self.ranking));
        }
    }

    /// Fails over the ranges whose router has become silent, and returns the routers to ping.
    pub fn probe(&mut self, now: Instant) -> BTreeSet<Index> {
        let [is_due, is_recheck_due] = [self.next_ping, self.next_recheck].map(|at| at.is_none_or(|at| now >= at));
        let (mut pinged, silent_before) = (BTreeSet::new(), self.ranking.silent.len());
        let heard_since = |router, since| self.heard.get(&router).is_some_and(|heard| *heard >= Some(since));
        for (range, Choice { offers, chosen, last_packet, silence, .. }) in &mut self.ranges {
            let is_in_use = last_packet.is_some_and(|last| now - last < GIVE_UP_AFTER);
            let routers = || offers.iter().map(|offer| offer.router);
            if is_in_use && is_recheck_due {
                pinged.extend(routers().filter(|router| self.ranking.silent.contains(router)));
            }
            silence.take_if(|silence| heard_since(*chosen, silence.since) || !is_in_use);
            let Some(Silence { since, standby }) = silence.as_mut().filter(|it| now - it.since >= SUSPECT_AFTER) else {
                continue;
            };
            pinged.extend(routers().filter(|_| is_due));
            let answering = offers.iter().filter(|offer| heard_since(offer.router, now - SUSPECT_AFTER));
            *standby = (self.ranking.best(answering, standby.map(|(known, _)| known)))
                .map(|best| standby.filter(|(known, _)| *known == best).unwrap_or((best, now)));
            if standby.is_some_and(|(_, first)| now - first >= PROVEN_AFTER) && now - *since >= SILENT_AFTER {
                tracing::warn!("the router for {range} does not answer, so another takes over");
                self.ranking.silent.extend(routers().filter(|router| !heard_since(*router, *since)));
            }
        }
        if self.ranking.silent.len() != silent_before {
            self.ranges.values_mut().for_each(|choice| choice.review(&self.ranking));
        }
        if !pinged.is_empty() {
            (self.next_ping, self.next_recheck) = (Some(now + PING_INTERVAL), Some(now + RECHECK_INTERVAL));
        }
        pinged
    }

    /// Returns each range with its chosen router.
    pub fn choices(&self) -> impl Iterator<Item = (IpNet, Index)> {
        self.ranges.iter().map(|(range, choice)| (*range, choice.chosen))
    }

    fn covering(&self, address: IpAddr) -> impl Iterator<Item = (IpNet, &Choice)> {
        let ranges = self.lengths.iter().rev().filter_map(move |length| IpNet::new(address, *length).ok());
        ranges
            .filter(move |range| covers(*range, address))
            .filter_map(|range| Some((range.trunc(), self.ranges.get(&range.trunc())?)))
    }
}

#[cfg(test)]
mod tests {
    use vpc_types::address::testing::index;

    use super::*;

    const HOST: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 1, 0, 1));

    fn offer(range: &str, router: u32, is_ready: bool) -> Offer {
        Offer { range: range.parse().unwrap(), router: index(router), is_ready }
    }

    #[test]
    fn the_longest_prefix_wins_and_a_router_speaks_only_for_its_own() {
        let mut routers = Routers::default();
        routers.replace(
            &[offer("0.0.0.0/0", 3, true), offer("10.0.0.0/8", 4, true), offer("10.1.0.0/16", 5, true)],
            index(2),
        );
        let chosen = ["10.1.0.1", "10.2.0.1", "192.0.2.1", "fd00::1"]
            .map(|to| routers.choose(to.parse().unwrap(), Instant::now()));
        assert_eq!(chosen, [Some(index(5)), Some(index(4)), Some(index(3)), None]);
        assert_eq!(routers.choose([192, 168, 0, 1].into(), Instant::now()), None, "a default route is not for LANs");
        assert!(routers.accepts(index(4), HOST) && !routers.accepts(index(5), "10.2.0.1".parse().unwrap()));
    }

    #[test]
    fn a_range_stays_with_its_router_until_that_is_not_ready() {
        let mut routers = Routers::default();
        let states = [(true, false), (true, true), (false, true), (true, true), (false, false)];
        let chosen = states.map(|(first, second)| {
            routers.replace(&[offer("10.1.0.0/16", 3, first), offer("10.1.0.0/16", 4, second)], index(2));
            routers.choose(HOST, Instant::now()).unwrap().get()
        });
        assert_eq!(chosen, [3, 3, 4, 4, 4]);
    }

    /// Returns the times at which `HOST` changes its router, if router 3 offers `10.1.0.0/16` and router 4 offers
    /// `other`. The routers answer pings from `answers_from` on. All times are in milliseconds.
    fn switch_times(other: Offer, answers_from: [u64; 2]) -> Vec<u64> {
        let (mut routers, start, mut in_use) = (Routers::default(), Instant::now(), Some(index(3)));
        routers.replace(&[offer("10.1.0.0/16", 3, true), other], index(2));
        let switches = (0..10_000).step_by(25).filter(|millis| {
            let now = start + Duration::from_millis(*millis);
            let pinged =
                routers.probe(now).into_iter().filter(|router| *millis >= answers_from[router.get() as usize - 3]);
            pinged.for_each(|router| routers.hear(router, now));
            let chosen = routers.choose(HOST, now);
            std::mem::replace(&mut in_use, chosen) != chosen
        });
        switches.collect()
    }

    #[test]
    fn a_silent_router_is_left_within_two_seconds_but_not_for_an_outage_of_both() {
        for other in [offer("10.1.0.0/16", 4, false), offer("10.0.0.0/8", 4, true)] {
            assert_eq!(switch_times(other, [u64::MAX, 0]), [1300]);
            for answers_from in [[0, 0], [1000, 0], [3100, 3000], [u64::MAX; 2]] {
                assert_eq!(switch_times(other, answers_from), [0; 0], "{answers_from:?}");
            }
        }
        assert_eq!(switch_times(offer("0.0.0.0/0", 4, true), [u64::MAX, 0]), [0; 0], "an exit node is not for LANs");
    }

    #[test]
    fn a_wider_router_stands_in_until_the_ranges_own_is_back_and_keeps_its_connections() {
        let times = switch_times(offer("10.0.0.0/8", 4, true), [5000, 0]);
        assert!(matches!(times[..], [1300, 5000..=6500]), "{times:?}");

        let mut routers = Routers::default();
        routers.replace(&[offer("10.0.0.0/8", 4, true)], index(2));
        let seen = [true, false, true].map(|is_ready| {
            routers.replace(&[offer("10.1.0.0/16", 3, is_ready), offer("10.0.0.0/8", 4, true)], index(2));
            (routers.choose(HOST, Instant::now()).unwrap().get(), routers.former(HOST).next().unwrap().get())
        });
        assert_eq!(seen, [(3, 4), (4, 3), (3, 4)]);
    }

    #[test]
    fn a_new_narrower_range_leaves_open_connections_with_the_router_that_was_in_use() {
        for (first, second) in [(3, 4), (4, 3)] {
            let offers =
                [offer("10.0.0.0/8", first, true), offer("10.0.0.0/8", second, true), offer("10.1.0.0/16", 5, true)];
            let mut routers = Routers::default();
            (1..=3).for_each(|count| routers.replace(&offers[..count], index(2)));
            assert_eq!(Vec::from_iter(routers.former(HOST)), [index(first)]);
        }
    }
}
