//! A fast hash map for the tables that every packet consults.

use foldhash::fast::FixedState;
use vpc_auth::random_bytes;
use vpc_types::address::Index;

pub type PeerMap<V> = std::collections::HashMap<Index, V, FixedState>;

/// Returns an empty map. foldhash's own seed comes from memory addresses, which a simulation cannot repeat.
pub fn new<V>() -> PeerMap<V> {
    PeerMap::with_hasher(FixedState::with_seed(u64::from_ne_bytes(random_bytes())))
}
