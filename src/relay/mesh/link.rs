//! One open link to another relay: the members learned through it, and its UDP probes. It does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::ensure;
use parking_lot::Mutex;
use vpc_protocol::{
    binder::{Binder, Datagram},
    link::{Announcement, Reach},
    path_monitor::{Health, Pace},
};

use crate::{
    forward::switch::{LinkId, SharedSwitch},
    join::listener::MAX_CONNECTIONS,
    members::{
        access::MemberInfo,
        directory::{Location, MemberId},
        roster::Roster,
    },
};

/// The tables that links write to.
#[derive(Clone)]
pub struct Tables {
    pub roster: Arc<Mutex<Roster>>,
    pub switch: Arc<SharedSwitch>,
}

/// A connection on which the other relay has sent its welcome.
pub struct Opened {
    /// The address that was dialled.
    pub address: String,
    pub binder: Binder,
    pub hop: u8,
}

pub struct Link {
    pub id: LinkId,
    pub address: String,
    /// The relays to which the other end offers a transit link.
    pub offers: Vec<Reach>,
    /// Since when UDP has worked, if it does.
    pub works_since: Option<Instant>,
    /// When UDP last worked, or else when the link was opened.
    pub last_worked: Instant,
    /// This is set until the link is logged as working.
    pub is_new: bool,
    members: BTreeSet<MemberId>,
    /// The members that count only once UDP works, or `None` if they count at once.
    withheld: Option<BTreeMap<MemberId, Location>>,
}

impl Link {
    /// `is_doubtful` withholds the link's members until UDP works. If only TCP gets through, they would otherwise seem
    /// to be within reach, and agents would not look for them at another relay.
    pub fn open(Opened { address, binder, hop }: Opened, is_doubtful: bool, tables: &Tables, now: Instant) -> Self {
        let id = tables.switch.lock().add_link(binder, hop);
        Self {
            id,
            address,
            offers: Vec::new(),
            works_since: None,
            last_worked: now,
            is_new: true,
            members: BTreeSet::new(),
            withheld: is_doubtful.then(BTreeMap::new),
        }
    }

    /// Removes the members that were learned through this link.
    pub fn close(self, tables: &Tables, now: Instant) {
        let mut roster = tables.roster.lock();
        self.members.into_iter().for_each(|member_id| roster.lose_location(member_id, self.id, now));
        roster.end_transit(self.id);
        tables.switch.lock().remove_link(self.id);
    }

    pub fn learn(&mut self, announcement: Announcement, tables: &Tables, now: Instant) -> anyhow::Result<()> {
        let (mut roster, link) = (tables.roster.lock(), Some(self.id));
        match announcement {
            Announcement::Member {
                network_tag,
                index,
                session,
                key,
                names,
                addresses,
                age_millis,
                named_since,
                generation,
                attributes,
                instance,
                credential,
            } => {
                self.members.insert((network_tag, index));
                ensure!(self.members.len() <= 2 * MAX_CONNECTIONS, "it announces more members than a relay can have");
                let (since, member_info) =
                    (now.checked_sub(Duration::from_millis(age_millis)).unwrap_or(now), MemberInfo::new(attributes));
                let location = Location {
                    link,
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
                    is_void: false,
                };
                match &mut self.withheld {
                    Some(withheld) => drop(withheld.insert((network_tag, index), location)),
                    None => roster.set_location((network_tag, index), link, Some(location)),
                }
            }
            Announcement::MemberGone { network_tag, index } => {
                self.members.remove(&(network_tag, index));
                self.withheld.as_mut().map(|withheld| withheld.remove(&(network_tag, index)));
                roster.set_location((network_tag, index), link, None);
            }
            Announcement::Revoked { network_tag, index, key } => {
                roster.learn_revocation((network_tag, index), key, self.id)
            }
            Announcement::Challenge { network_tag, index } => roster.challenge((network_tag, index), link),
            Announcement::Alive { network_tag, index, instance } => {
                roster.learn_alive((network_tag, index), instance, link)
            }
            Announcement::Reaches { relays } => self.offers = relays,
            Announcement::Welcome { .. } | Announcement::Unknown => {}
        }
        Ok(())
    }

    /// Returns the probes that are due, and records whether UDP gets through.
    pub fn probe(&mut self, tables: &Tables, now: Instant) -> Vec<(SocketAddr, Datagram)> {
        let probe = |binder: &mut Binder| (binder.probes(now, Pace::Busy), binder.health() == Health::Works);
        let (probes, works) = tables.switch.lock().link(self.id).map_or_else(Default::default, probe);
        self.works_since = works.then(|| self.works_since.unwrap_or(now));
        if works {
            self.last_worked = now;
            for (member_id, location) in self.withheld.take().into_iter().flatten() {
                tables.roster.lock().set_location(member_id, Some(self.id), Some(location));
            }
        }
        probes
    }
}
