//! Tracks which other relays this one reaches, and tells linked relays and members of changes.

use std::sync::{Arc, Weak};

use vpc_protocol::link::Reach;

use super::Roster;
use crate::{
    forward::switch::LinkId,
    members::{
        announcer::{Announcer, News},
        mailbox::Topic,
    },
};

#[derive(Default)]
pub(super) struct Relays {
    announcers: Vec<Weak<Announcer>>,
    /// The best working link to each relay.
    reached: Vec<(Reach, LinkId)>,
    unreachable: Vec<String>,
}

impl Relays {
    /// Passes news of the members behind `origin`, or of this relay's own, to the relays that follow them through us.
    pub(super) fn announce(&self, origin: Option<LinkId>, news: impl Fn() -> News) {
        let announcers = self.announcers.iter().filter_map(Weak::upgrade);
        announcers.filter(|announcer| announcer.origin == origin).for_each(|announcer| announcer.post(news()));
    }

    fn offers(&self) -> News {
        News::Reaches(self.reached.iter().map(|(reach, _)| reach.clone()).collect())
    }
}

impl Roster {
    /// Returns an announcer that holds every member behind `origin`, or of this relay, and gets the later changes.
    pub fn announcer_of(&mut self, origin: Option<LinkId>) -> Arc<Announcer> {
        let announcer = Arc::new(Announcer::new(origin));
        self.directory.behind(origin).for_each(|member_id| announcer.post(News::Changed(member_id)));
        if origin.is_none() {
            announcer.post(self.relays.offers());
        }
        self.relays.announcers.retain(|announcer| announcer.strong_count() > 0);
        self.relays.announcers.push(Arc::downgrade(&announcer));
        announcer
    }

    /// Ends the transit links that continue on a link that has closed.
    pub fn end_transit(&mut self, link: LinkId) {
        self.relays.announce(Some(link), || News::Ended);
    }

    pub fn set_reach(&mut self, reached: Vec<(Reach, LinkId)>, unreachable: Vec<String>) {
        if std::mem::replace(&mut self.relays.reached, reached) != self.relays.reached {
            self.relays.announce(None, || self.relays.offers());
        }
        if std::mem::replace(&mut self.relays.unreachable, unreachable) != self.relays.unreachable {
            self.everyone().for_each(|member| member.mailbox.post(Topic::Unreachable));
        }
    }

    pub fn link_to(&self, relay: &str) -> Option<LinkId> {
        self.relays.reached.iter().find(|(reach, _)| reach.relay == relay).map(|(_, link)| *link)
    }

    /// Returns the relays that no chain of links has led to for a while.
    pub fn unreachable_relays(&self) -> &[String] {
        &self.relays.unreachable
    }
}
