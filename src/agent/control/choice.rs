//! Chooses which relays to connect to, and which of those to use. It does no I/O.

use std::time::Duration;

use vpc_protocol::path_monitor::Health;
use vpc_types::key::seed_of;

use crate::packets::Udp;

pub const CONNECTIONS: usize = 2;

/// Relays within this latency of the nearest count as equally near, so that members spread over them.
const NEAR_ENOUGH: Duration = Duration::from_millis(10);

pub struct Candidate<'a> {
    pub name: &'a str,
    /// The latency to the relay, or `None` if it has not been measured or did not answer.
    pub distance: Option<Duration>,
    pub is_connected: bool,
}

/// Sorts the nearest first. Switching has a cost, so a connected relay loses its rank only to one whose latency is
/// lower by 25% plus 10 ms.
pub fn rank(candidates: &mut [Candidate], member: u64) {
    let nearest = candidates.iter().filter_map(|candidate| candidate.distance).min().unwrap_or_default();
    candidates.sort_by_cached_key(|Candidate { name, distance, is_connected }| {
        let distance = match (distance, is_connected) {
            (Some(distance), true) => with_head_start(*distance),
            (None, true) => Duration::ZERO,
            (distance, false) => distance.unwrap_or(Duration::MAX),
        };
        (distance.max(nearest + NEAR_ENOUGH), !is_connected, seed_of(format!("{member} {name}").as_bytes()))
    });
}

pub struct ConnectionState {
    pub udp: Udp,
    /// Whether the relay is slow to answer on its WebSocket.
    pub is_suspect: bool,
    /// Whether the connection is to be closed, such as when the relay is draining or two nearer ones are connected.
    pub is_leaving: bool,
    pub is_in_use: bool,
}

/// Returns the index in `links` of the connection to use. Working UDP ranks first, since a relay that does not answer
/// over UDP may be dead.
pub fn best(links: impl Iterator<Item = ConnectionState>) -> Option<usize> {
    let merit = |ConnectionState { udp, is_suspect, is_leaving, is_in_use }: &ConnectionState| {
        let health = [Health::Works, Health::Fails, Health::Unknown].iter().position(|health| *health == udp.health);
        let round_trip = udp.round_trip.filter(|_| udp.health == Health::Works).unwrap_or_default();
        let is_cut_off = *is_suspect && udp.health != Health::Works;
        let is_stalled = udp.is_stalled && udp.health == Health::Works;
        (
            is_cut_off,
            health,
            is_stalled,
            *is_leaving,
            if *is_in_use { with_head_start(round_trip) } else { round_trip },
            !is_in_use,
        )
    };
    links.enumerate().min_by_key(|(_, link)| merit(link)).map(|(place, _)| place)
}

fn with_head_start(distance: Duration) -> Duration {
    (distance * 3 / 4).saturating_sub(NEAR_ENOUGH)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::{Health::*, *};

    fn nearest_two(relays: [(&str, Option<u64>, bool); 3], member: u64) -> [&str; 2] {
        let mut candidates = relays.map(|(name, millis, is_connected)| Candidate {
            name,
            distance: millis.map(Duration::from_millis),
            is_connected,
        });
        rank(&mut candidates, member);
        [candidates[0].name, candidates[1].name]
    }

    #[test]
    fn a_clearly_nearer_relay_displaces_one_and_members_spread_over_equally_near_ones() {
        assert_eq!(nearest_two([("a", Some(90), true), ("b", Some(1), true), ("c", Some(30), false)], 0), ["b", "c"]);
        assert_eq!(nearest_two([("a", Some(40), true), ("b", Some(1), true), ("c", Some(30), false)], 0), ["b", "a"]);
        assert_eq!(nearest_two([("a", None, true), ("b", None, false), ("c", Some(900), false)], 0), ["a", "c"]);
        let second =
            |member| nearest_two([("a", Some(1), true), ("b", Some(2), false), ("c", Some(9), false)], member)[1];
        assert_eq!((0..20).map(second).collect::<BTreeSet<_>>(), ["b", "c"].into());
    }

    #[test]
    fn the_relay_in_use_stays_unless_it_fails_leaves_or_is_much_farther() {
        let keeps = |used: (Health, u64, bool), other: (Health, u64, bool)| {
            let state = |(health, millis, is_leaving), is_in_use| ConnectionState {
                udp: Udp { health, round_trip: Some(Duration::from_millis(millis)), ..Udp::default() },
                is_suspect: false,
                is_leaving,
                is_in_use,
            };
            best([state(other, false), state(used, true)].into_iter()) == Some(1)
        };
        assert!(keeps((Works, 20, false), (Works, 10, false)) && !keeps((Works, 50, false), (Works, 10, false)));
        assert!(!keeps((Fails, 1, false), (Works, 90, true)) && keeps((Fails, 90, false), (Fails, 1, false)));
        assert!(!keeps((Works, 1, true), (Works, 90, false)) && keeps((Works, 1, true), (Unknown, 0, false)));
        assert!(!keeps((Fails, 1, true), (Fails, 1, false)), "with UDP blocked, a drain still moves it");
    }
}
