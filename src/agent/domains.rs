//! A router for names. Its resolver fills a table of names, the kernel translates their synthetic addresses, and the
//! firewall asks which name an address stands for.

mod reach;
mod table;

use std::{net::IpAddr, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use vpc_types::{domain::DomainPattern, synthetic};

pub use self::{
    reach::Reach,
    table::{NameTable, StoredNames},
};

const APPLY_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct DomainRouter {
    patterns: Vec<DomainPattern>,
    table: Mutex<NameTable>,
    changed: Notify,
    /// The version of the table that the kernel has.
    pub applied: watch::Sender<u64>,
}

impl DomainRouter {
    pub fn new(patterns: Vec<DomainPattern>, mut stored: StoredNames, now: std::time::Instant) -> Self {
        stored.retain(|name, _| patterns.iter().any(|pattern| pattern.covers(name)));
        let table = Mutex::new(NameTable::new(stored, now));
        Self { patterns, table, changed: Notify::new(), applied: watch::Sender::new(0) }
    }

    pub fn routes(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| pattern.covers(name))
    }

    /// The caller must call `note_changes` after a change.
    pub fn table(&self) -> MutexGuard<'_, NameTable> {
        self.table.lock()
    }

    pub fn owns(&self, address: IpAddr) -> bool {
        synthetic::contains(address) && self.table().block().is_some_and(|block| block.contains(address))
    }

    pub fn note_changes(&self) {
        if !self.is_applied() {
            self.changed.notify_one();
        }
    }

    pub fn is_applied(&self) -> bool {
        self.table().version() == *self.applied.borrow()
    }

    pub async fn until_changed(&self) {
        self.changed.notified().await;
    }

    /// Returns whether the kernel has caught up with the table as it is now, in time for a client.
    pub async fn until_applied(&self) -> bool {
        let (version, mut applied) = (self.table().version(), self.applied.subscribe());
        timeout(APPLY_TIMEOUT, applied.wait_for(|applied| *applied >= version)).await.is_ok()
    }
}
