//! Counts and limits the operations in progress for each key.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;

pub struct InProgress<K>(Arc<Mutex<HashMap<K, usize>>>);

/// Counts as one operation in progress until it is dropped.
pub struct InProgressGuard<K: Eq + Hash> {
    counts: InProgress<K>,
    key: K,
}

impl<K> Clone for InProgress<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K> Default for InProgress<K> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Clone + Eq + Hash> InProgress<K> {
    /// Starts an operation, or returns `None` if `key` already has `limit` operations in progress.
    pub fn take(&self, key: K, limit: usize) -> Option<InProgressGuard<K>> {
        let mut counts = self.0.lock();
        let count = counts.get(&key).copied().unwrap_or(0);
        (count < limit).then(|| {
            counts.insert(key.clone(), count + 1);
            InProgressGuard { counts: self.clone(), key }
        })
    }
}

impl<K: Eq + Hash> Drop for InProgressGuard<K> {
    fn drop(&mut self) {
        let mut counts = self.counts.0.lock();
        match counts.get_mut(&self.key) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(counts.remove(&self.key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_has_its_own_limit_and_nothing_stays_behind() {
        let counts = InProgress::default();
        let tickets = [counts.take("a", 2), counts.take("a", 2), counts.take("a", 2), counts.take("b", 2)];
        assert_eq!(tickets.each_ref().map(Option::is_some), [true, true, false, true]);
        drop(tickets);
        assert!(counts.0.lock().is_empty());
    }
}
