//! Finds the largest datagram that the path to a peer carries, by probing. It needs no ICMP, and does no I/O.
//!
//! Each round sends its probes from the largest to the smallest, and the largest that is answered becomes the limit. So
//! a path that narrows is noticed in one round. Only bulk TCP makes the rounds search above the base size.

use std::time::{Duration, Instant};

use vpc_protocol::{
    datagram::{BASE_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES},
    peers::SIZES,
};

const INTERVAL: Duration = Duration::from_secs(2);
/// This applies during bulk TCP, which slows to a crawl while the limit is too high.
const BULK_INTERVAL: Duration = Duration::from_millis(500);
/// A round that has lowered the limit is repeated this soon, in case its larger probes were merely lost.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A search goes on this long after a round's first answer, by when the others have arrived.
const SEARCH_STEP: Duration = Duration::from_millis(50);
/// A finished search is repeated this often, in case the path has widened.
const SEARCH_INTERVAL: Duration = Duration::from_secs(30);
/// A search ends within this many bytes of the path's size.
const PRECISION: usize = 8;
/// A search starts with these, which fill an MTU of 9,000 or 1,500 over IPv4 or IPv6.
const COMMON_SIZES: [usize; 4] = [MAX_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES - 20, 1472, 1452];

pub struct PathSize {
    limit: usize,
    /// Whether the peer has ever answered a probe above the base size, which shows that it lets flows overtake safely.
    pub has_been_wide: bool,
    /// The smallest size that this search has found too large, or `None` before its first round.
    too_large: Option<usize>,
    /// The largest datagram that the traffic since the last round could have filled.
    wanted: usize,
    round: Round,
    next_round: Instant,
    next_search: Instant,
}

#[derive(Default)]
struct Round {
    number: u8,
    limit_before: usize,
    /// The sizes that are tried above `limit_before`.
    tried: Vec<usize>,
    is_answered: bool,
}

impl PathSize {
    /// Starts with the base size, since only an answered probe shows that the peer takes pieces or superpackets.
    pub fn new(now: Instant) -> Self {
        let round = Round::default();
        Self {
            limit: BASE_DATAGRAM_BYTES,
            has_been_wide: false,
            too_large: None,
            wanted: BASE_DATAGRAM_BYTES,
            round,
            next_round: now,
            next_search: now,
        }
    }

    #[inline]
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Records that there is traffic for datagrams of this size.
    #[inline]
    pub fn want(&mut self, bytes: usize) {
        self.wanted = self.wanted.max(bytes);
    }

    /// Starts again on a path that may be another one.
    pub fn restart(&mut self, now: Instant) {
        (self.limit, self.next_round, self.next_search) = (self.limit.min(BASE_DATAGRAM_BYTES), now, now);
        self.want(BASE_DATAGRAM_BYTES);
        self.skip_round();
    }

    pub fn round(&self) -> u8 {
        self.round.number
    }

    /// Takes a new round number, so that the answers to earlier probes no longer count.
    pub fn skip_round(&mut self) {
        self.round = Round { number: self.round.number.wrapping_add(1), ..Round::default() };
    }

    /// Starts a round if one is due, and returns the sizes to probe. Small packets fit every path, so
    /// they cause only its first round.
    pub fn probes(&mut self, now: Instant) -> Vec<usize> {
        if now < self.next_round || self.wanted <= SIZES[2] {
            return Vec::new();
        }
        let is_bulk = std::mem::take(&mut self.wanted) > BASE_DATAGRAM_BYTES;
        self.end_round(now);
        let tried = if is_bulk { self.sizes_to_try() } else { Vec::new() };
        let mut sizes = Vec::from_iter(tried.iter().copied().chain([self.limit]).chain(SIZES));
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        sizes.dedup();
        self.round =
            Round { number: self.round.number.wrapping_add(1), limit_before: self.limit, tried, is_answered: false };
        self.next_round = now + if is_bulk { BULK_INTERVAL } else { INTERVAL };
        sizes
    }

    pub fn answered(&mut self, round: u8, bytes: usize, now: Instant) {
        let was_probed =
            bytes == self.round.limit_before || self.round.tried.contains(&bytes) || SIZES.contains(&bytes);
        if round != self.round.number || !was_probed || self.round.limit_before == 0 {
            return;
        }
        self.has_been_wide |= bytes > BASE_DATAGRAM_BYTES;
        if std::mem::replace(&mut self.round.is_answered, true) {
            self.limit = self.limit.max(bytes);
            return;
        }
        if bytes < self.limit {
            self.next_round = self.next_round.min(now + RETRY_INTERVAL);
        } else if !self.round.tried.is_empty() {
            self.next_round = self.next_round.min(now + SEARCH_STEP);
        }
        self.limit = bytes;
    }

    /// Draws the last round's conclusions. A round without any answer shows nothing about sizes.
    fn end_round(&mut self, now: Instant) {
        if self.round.is_answered {
            let lost = self.round.tried.iter().copied().filter(|size| *size > self.limit);
            self.too_large = lost.chain(self.too_large).min();
        }
        if self.limit < self.round.limit_before || now >= self.next_search {
            (self.too_large, self.next_search) = (None, now + SEARCH_INTERVAL);
        }
    }

    fn sizes_to_try(&self) -> Vec<usize> {
        let limit = self.limit;
        match self.too_large {
            _ if limit < BASE_DATAGRAM_BYTES => Vec::new(),
            None => COMMON_SIZES.into_iter().chain([self.round.limit_before]).filter(|size| *size > limit).collect(),
            Some(too_large) if too_large <= limit + PRECISION => Vec::new(),
            // The last size ends the search at once if the limit is right already.
            Some(too_large) => vec![(limit + 2 * too_large) / 3, (2 * limit + too_large) / 3, limit + PRECISION],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Link {
        path_size: PathSize,
        now: Instant,
        probed_bytes: usize,
    }

    impl Link {
        fn new() -> Self {
            Self { path_size: PathSize::new(Instant::now()), now: Instant::now(), probed_bytes: 0 }
        }

        /// Sends traffic that could fill `wanted` bytes, and returns the limit at the end.
        fn run(&mut self, millis: u64, wanted: usize, mut passes: impl FnMut(usize) -> bool) -> usize {
            for _ in 0..millis / 25 {
                self.now += Duration::from_millis(25);
                self.path_size.want(wanted);
                for size in self.path_size.probes(self.now) {
                    self.probed_bytes += size;
                    if passes(size) {
                        self.path_size.answered(self.path_size.round(), size, self.now);
                    }
                }
            }
            self.path_size.limit()
        }
    }

    #[test]
    fn a_common_size_takes_one_round_and_any_other_is_found_within_half_a_second() {
        for size in COMMON_SIZES {
            assert_eq!(Link::new().run(25, 60_000, |probe| probe <= size), size);
        }
        for size in BASE_DATAGRAM_BYTES..=MAX_DATAGRAM_BYTES {
            let found = Link::new().run(500, 60_000, |probe| probe <= size);
            assert!(found <= size && size - found < PRECISION, "{found} for {size}");
        }
    }

    #[test]
    fn a_path_that_narrows_is_noticed_in_one_round_and_one_that_widens_by_the_next_search() {
        let mut link = Link::new();
        assert_eq!(link.run(1000, 60_000, |_| true), MAX_DATAGRAM_BYTES);
        assert!(link.run(500, 60_000, |probe| probe <= 1472) <= 1472);
        assert_eq!(link.run(500, 60_000, |probe| probe <= 1472), 1472);
        assert_eq!(link.run(500, 60_000, |probe| probe <= 548), SIZES[2]);
        assert_eq!(link.run(1000, 60_000, |probe| probe <= 1472), 1472);
        assert_eq!(link.run(30_500, 60_000, |_| true), MAX_DATAGRAM_BYTES);
        link.path_size.restart(link.now);
        assert_eq!(link.path_size.limit(), BASE_DATAGRAM_BYTES);
    }

    #[test]
    fn small_packets_cause_one_round_and_a_dead_path_gets_no_more_than_one_round_in_each_interval() {
        let mut link = Link::new();
        link.run(10_000, SIZES[2], |_| true);
        assert_eq!(std::mem::take(&mut link.probed_bytes), SIZES.iter().sum::<usize>());
        assert_eq!(link.run(10_000, BASE_DATAGRAM_BYTES, |_| true), BASE_DATAGRAM_BYTES);
        assert_eq!(std::mem::take(&mut link.probed_bytes), 5 * SIZES.iter().sum::<usize>());
        link.run(10_000, 60_000, |_| false);
        assert_eq!(link.probed_bytes, 20 * COMMON_SIZES.iter().chain(&SIZES).sum::<usize>());
    }

    #[test]
    fn lost_probes_cost_a_jumbo_path_little_of_its_time() {
        let (mut link, mut random) = (Link::new(), fastrand::Rng::with_seed(1));
        let limits = (0..24_000).map(|_| link.run(25, 60_000, |_| random.u8(..100) >= 4));
        assert!(limits.filter(|limit| *limit < 8900).count() < 1200);
    }
}
