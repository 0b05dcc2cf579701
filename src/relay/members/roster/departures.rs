//! Remembers who members were after they have left, since the reports of their connections come later.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use vpc_types::key::PublicKey;

use super::Roster;
use crate::members::{
    access::MemberInfo,
    directory::{Location, MemberId},
};

const MAX_DEPARTURES: usize = 16_384;

/// A member, as its own relay has verified it.
#[derive(Clone)]
pub struct Known {
    pub key: PublicKey,
    pub name: Option<String>,
    pub info: Arc<MemberInfo>,
}

#[derive(Default)]
pub struct Departures {
    known: HashMap<(MemberId, PublicKey), Known>,
    oldest_first: VecDeque<(MemberId, PublicKey)>,
}

impl Known {
    pub fn at(location: &Location) -> Self {
        Self { key: location.key, name: location.names.first().cloned(), info: location.member_info.clone() }
    }
}

impl Roster {
    pub(super) fn note_departure(&mut self, member_id: MemberId, member: Known) {
        if !self.served_network(member_id.0).is_some_and(|served| served.config.settings.flow_logs) {
            return;
        }
        let (Departures { known, oldest_first }, id) = (&mut self.departures, (member_id, member.key));
        if known.insert(id, member).is_none() {
            oldest_first.push_back(id);
        }
        if let Some(oldest) = oldest_first.pop_front_if(|_| known.len() > MAX_DEPARTURES) {
            known.remove(&oldest);
        }
    }

    /// Returns the member that has or has had this index and key. Without a key, it is whoever has the index now.
    pub fn known(&self, member_id: MemberId, key: Option<PublicKey>) -> Option<Known> {
        let Some(key) = key else { return self.directory.current(member_id).map(Known::at) };
        let present = self.directory.ranked(member_id).into_iter().find(|location| location.key == key);
        present.map(Known::at).or_else(|| self.departures.known.get(&(member_id, key)).cloned())
    }
}
