//! Remembers what has lately gone, so that the restart of a router, a gateway or a relay does not rewrite every device. It
//! does no I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// The items that are there now, or were until lately, each with the time since which it is missing.
pub struct Recent<T>(BTreeMap<T, Option<Instant>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Clone + Ord> Recent<T> {
    /// Returns the items that count, with the missing ones last, and after how long one of them will cease to.
    pub fn update(
        &mut self,
        present: impl IntoIterator<Item = T>,
        linger: Duration,
        now: Instant,
    ) -> (Vec<T>, Option<Duration>) {
        self.0.values_mut().for_each(|missing| _ = missing.get_or_insert(now));
        self.0.extend(present.into_iter().map(|item| (item, None)));
        self.0.retain(|_, missing| missing.is_none_or(|since| now - since < linger));
        let mut items = Vec::from_iter(self.0.keys().cloned());
        items.sort_by_key(|item| self.0[item].is_some());
        (items, self.0.values().flatten().map(|since| linger - (now - *since)).min())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_has_gone_counts_until_it_has_been_missing_for_a_while() {
        let (mut recent, start, linger) = (Recent::default(), Instant::now(), Duration::from_secs(1));
        assert_eq!(recent.update([1, 2], linger, start), (vec![1, 2], None));
        assert_eq!(recent.update([2], linger, start + linger), (vec![2, 1], Some(linger)));
        assert_eq!(recent.update([2], linger, start + 2 * linger), (vec![2], None));
    }
}
