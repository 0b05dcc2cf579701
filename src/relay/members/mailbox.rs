//! Queues the updates that a member has not been sent yet.
//!
//! The mailbox holds topics, not messages. Each topic is rendered from the current state when it is sent, so changes to
//! one topic coalesce, and a slow reader costs a bounded amount of memory.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use vpc_protocol::control::{MAX_PEERS, Reason, Refusal};
use vpc_types::{address::Index, occupancy::Occupancy};

/// With more changes than this waiting, a snapshot replaces them.
const MAX_CHANGES: usize = 1024;
/// This limit lets a member look up all of its peers again while they all change. Beyond it, the connection is closed.
const MAX_TOPICS: usize = 2 * MAX_PEERS + 2048;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Network,
    Trust,
    Relays,
    Unreachable,
    Drain,
    Observed(SocketAddr),
    NameTaken,
    FlowsWritten(u32),
    Session,
    /// The policies, or the member's own labels, have changed.
    Access,
    /// The member has looked up this peer, or the peer has left or been replaced. A message is always sent.
    Peer(Index),
    /// A followed peer's rules may have changed. A message is sent only if they have.
    Review(Index),
    Resolve {
        id: u32,
        name: String,
    },
    Probe {
        id: String,
        to: Vec<SocketAddr>,
    },
}

/// An object that has changed. Slices sort first, so that a new service already has its addresses when it appears.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Change {
    Slice(String),
    Service(String),
    Router(Index),
}

#[derive(Debug, Default, PartialEq)]
pub struct Mail {
    pub topics: BTreeSet<Topic>,
    pub snapshot: bool,
    pub changes: BTreeSet<Change>,
}

#[derive(Default)]
pub struct Mailbox {
    mail: Mutex<Mail>,
    /// This is false for a standby connection, which gets no network updates.
    is_subscribed: AtomicBool,
    arrived: Notify,
    closed: watch::Sender<Option<Refusal>>,
}

impl Mailbox {
    /// Starts the network updates with the settings and a full snapshot, unless the member is already subscribed.
    pub fn subscribe(&self) {
        if !self.is_subscribed.swap(true, Ordering::Relaxed) {
            let mut mail = self.mail.lock();
            mail.topics.extend([Topic::Network, Topic::Trust, Topic::Relays]);
            mail.snapshot = true;
            self.arrived.notify_one();
        }
    }

    pub fn unsubscribe(&self) {
        self.is_subscribed.store(false, Ordering::Relaxed);
    }

    fn is_subscribed(&self) -> bool {
        self.is_subscribed.load(Ordering::Relaxed)
    }

    pub fn occupancy(&self) -> Occupancy {
        let mail = self.mail.lock();
        Occupancy::of("mailbox", mail.topics.len() + mail.changes.len(), MAX_TOPICS + MAX_CHANGES)
    }

    pub fn post(&self, topic: Topic) {
        if matches!(topic, Topic::Network | Topic::Relays | Topic::Access) && !self.is_subscribed() {
            return;
        }
        let mut mail = self.mail.lock();
        if mail.topics.len() >= MAX_TOPICS {
            return self
                .close(Reason::LimitReached.because(format!("more than {MAX_TOPICS} answers are waiting to be read")));
        }
        mail.topics.insert(topic);
        self.arrived.notify_one();
    }

    pub fn post_change(&self, change: Change) {
        if !self.is_subscribed() {
            return;
        }
        let mut mail = self.mail.lock();
        if mail.changes.len() >= MAX_CHANGES {
            (mail.snapshot, mail.changes) = (true, BTreeSet::new());
        } else if !mail.snapshot {
            mail.changes.insert(change);
        }
        self.arrived.notify_one();
    }

    pub fn take(&self) -> Mail {
        std::mem::take(&mut self.mail.lock())
    }

    pub async fn arrival(&self) {
        self.arrived.notified().await;
    }

    pub fn close(&self, refusal: Refusal) {
        self.closed.send_replace(Some(refusal));
    }

    pub async fn closed(&self) -> Refusal {
        let mut closed = self.closed.subscribe();
        let refusal = closed.wait_for(Option::is_some).await.ok().and_then(|refusal| refusal.clone());
        refusal.expect("the mailbox holds the sender")
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn changes_coalesce_and_too_many_become_a_snapshot_that_spares_peer_removals() {
        let mailbox = Mailbox::default();
        mailbox.subscribe();
        mailbox.take();
        (0..5000).for_each(|_| mailbox.post_change(Change::Slice("same".into())));
        assert_eq!(mailbox.take(), Mail { changes: [Change::Slice("same".into())].into(), ..Mail::default() });
        mailbox.post(Topic::Peer(Index::DNS));
        (0..5000).for_each(|n| mailbox.post_change(Change::Slice(n.to_string())));
        assert_eq!(
            mailbox.take(),
            Mail { topics: [Topic::Peer(Index::DNS)].into(), snapshot: true, changes: BTreeSet::new() }
        );
    }

    #[test]
    fn a_member_that_asks_without_reading_is_cut_off() {
        let mailbox = Mailbox::default();
        (0..2 * MAX_TOPICS as u32).for_each(|id| mailbox.post(Topic::Resolve { id, name: String::new() }));
        assert_eq!(mailbox.closed().now_or_never().unwrap().reason, Reason::LimitReached);
        assert_eq!(mailbox.take().topics.len(), MAX_TOPICS);
    }
}
