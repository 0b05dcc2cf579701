//! A router for names. Its resolver fills a table of names, the kernel translates their synthetic addresses, and the
//! firewall asks which name an address stands for.

mod reach;
mod table;

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    time::Duration,
};
use vpc_protocol::control::MAX_PEERS;

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use vpc_types::{
    domain::{DomainPattern, digests_of},
    synthetic,
};

pub use self::{
    reach::Reach,
    table::{NameTable, StoredNames},
};

const APPLY_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct DomainRouter {
    patterns: Vec<DomainPattern>,
    table: Mutex<NameTable>,
    /// For each client that has asked, the digests of the patterns that policies allow it. `None` allows all.
    clients: Mutex<HashMap<IpAddr, Option<HashSet<u64>>>>,
    changed: Notify,
    /// The version of the table that the kernel has.
    pub applied: watch::Sender<u64>,
}

impl DomainRouter {
    pub fn new(patterns: Vec<DomainPattern>, mut stored: StoredNames, now: std::time::Instant) -> Self {
        stored.retain(|name, _| patterns.iter().any(|pattern| pattern.covers(name)));
        let table = Mutex::new(NameTable::new(stored, now));
        Self { patterns, table, clients: Mutex::default(), changed: Notify::new(), applied: watch::Sender::new(0) }
    }

    /// Returns whether this member routes the name, and the client may know that.
    pub fn routes(&self, name: &str, client: IpAddr) -> bool {
        let is_allowed = |patterns: &HashSet<u64>| digests_of(name).iter().any(|digest| patterns.contains(digest));
        self.patterns.iter().any(|pattern| pattern.covers(name))
            && self.clients.lock().get(&client).is_some_and(|patterns| patterns.as_ref().is_none_or(is_allowed))
    }

    /// The firewall calls this before it lets a query in, so forgetting all clients costs at most a repeated query.
    pub fn set_client(&self, client: IpAddr, patterns: Option<HashSet<u64>>) {
        let mut clients = self.clients.lock();
        if clients.len() >= 2 * MAX_PEERS {
            clients.clear();
        }
        clients.insert(client, patterns);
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
