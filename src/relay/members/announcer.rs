//! Queues what one linked relay has not been told yet. Changes to one member coalesce. It does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::Notify;
use vpc_protocol::{
    control::Instance,
    link::{Announcement, Reach},
};
use vpc_types::key::PublicKey;

use super::directory::{Directory, Location, MemberId};
use crate::forward::switch::LinkId;

pub struct Announcer {
    /// The link whose members are announced, or `None` for this relay's own.
    pub origin: Option<LinkId>,
    queued: Mutex<Queued>,
    arrived: Notify,
}

pub enum News {
    Changed(MemberId),
    Revoked(MemberId, PublicKey),
    Challenged(MemberId),
    Alive(MemberId, Instance),
    Reaches(Vec<Reach>),
    /// The origin's link has closed, so the link that this announcer serves must close too.
    Ended,
}

#[derive(Default)]
struct Queued {
    changed: BTreeSet<MemberId>,
    revoked: BTreeMap<MemberId, PublicKey>,
    challenged: BTreeSet<MemberId>,
    alive: BTreeMap<MemberId, Instance>,
    reaches: Option<Vec<Reach>>,
    has_ended: bool,
}

impl Announcer {
    pub fn new(origin: Option<LinkId>) -> Self {
        Self { origin, queued: Mutex::default(), arrived: Notify::new() }
    }

    pub fn post(&self, news: News) {
        let mut queued = self.queued.lock();
        match news {
            News::Changed(member_id) => _ = queued.changed.insert(member_id),
            News::Revoked(member_id, key) => _ = queued.revoked.insert(member_id, key),
            News::Challenged(member_id) => _ = queued.challenged.insert(member_id),
            News::Alive(member_id, instance) => _ = queued.alive.insert(member_id, instance),
            News::Reaches(relays) => queued.reaches = Some(relays),
            News::Ended => queued.has_ended = true,
        }
        self.arrived.notify_one();
    }

    pub async fn arrival(&self) {
        self.arrived.notified().await;
    }

    /// Returns the next message to send, or an error once the link must close.
    pub fn next(&self, directory: &Directory, now: Instant) -> anyhow::Result<Option<Announcement>> {
        let mut queued = self.queued.lock();
        anyhow::ensure!(!queued.has_ended, "the onward link has closed");
        // Revocations go first, because the other relay tells its members why a member is gone.
        Ok(if let Some(((network_tag, index), key)) = queued.revoked.pop_first() {
            Some(Announcement::Revoked { network_tag, index, key })
        } else if let Some(relays) = queued.reaches.take() {
            Some(Announcement::Reaches { relays })
        } else if let Some(member_id) = queued.changed.pop_first() {
            Some(describe(member_id, directory.at(member_id).find(|location| location.link == self.origin), now))
        } else if let Some((network_tag, index)) = queued.challenged.pop_first() {
            Some(Announcement::Challenge { network_tag, index })
        } else {
            let alive = queued.alive.pop_first();
            alive.map(|((network_tag, index), instance)| Announcement::Alive { network_tag, index, instance })
        })
    }
}

fn describe((network_tag, index): MemberId, location: Option<&Location>, now: Instant) -> Announcement {
    let Some(Location {
        session,
        key,
        names,
        addresses,
        since,
        named_since,
        generation,
        member_info,
        instance,
        credential,
        ..
    }) = location.cloned()
    else {
        return Announcement::MemberGone { network_tag, index };
    };
    Announcement::Member {
        network_tag,
        index,
        session,
        key,
        names,
        addresses,
        age_millis: now.duration_since(since).as_millis() as u64,
        named_since,
        generation,
        attributes: member_info.attributes.clone(),
        instance,
        credential,
    }
}
