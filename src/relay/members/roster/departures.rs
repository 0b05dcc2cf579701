//! Remembers who members were before they left or changed, since the reports of their connections come later.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use vpc_protocol::link::MemberAttributes;
use vpc_types::key::PublicKey;

use super::Roster;
use crate::members::{
    access::MemberInfo,
    directory::{Location, MemberId},
};

const MAX_KEYS: usize = 16_384;
const MAX_RECORDS_PER_KEY: usize = 8;

/// A member, as its own relay has verified it.
#[derive(Clone)]
pub struct Known {
    pub key: PublicKey,
    pub name: Option<String>,
    pub info: Arc<MemberInfo>,
}

/// Who the holder of one key has been. It may have joined with several credentials in turn.
pub struct History {
    /// Each has the time since it was replaced. The oldest comes first.
    pub earlier: Vec<(Duration, Known)>,
    pub latest: Known,
}

/// A record has the time at which the next replaced it. Only a key's last may lack that.
type Record = (Option<Instant>, Known);

#[derive(Default)]
pub struct Departures {
    records: HashMap<(MemberId, PublicKey), Vec<Record>>,
    oldest_first: VecDeque<(MemberId, PublicKey)>,
}

impl Known {
    pub fn at(location: &Location) -> Self {
        Self { key: location.key, name: location.names.first().cloned(), info: location.member_info.clone() }
    }

    fn is_same_as(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|it| MemberAttributes { ready: true, ..it.info.attributes.clone() });
        self.key == other.key && own == others
    }
}

impl History {
    /// Returns who the holder was that long ago, and a number that tells its records apart.
    pub fn at_age(&self, age: Duration) -> (usize, &Known) {
        let place = self.earlier.partition_point(|(replaced, _)| *replaced >= age);
        (place, self.earlier.get(place).map_or(&self.latest, |(_, known)| known))
    }
}

impl Departures {
    /// Notes that the member at an index has changed. The new one comes with the time of its arrival.
    fn note(&mut self, member_id: MemberId, before: Option<Known>, after: Option<(Known, Instant)>) {
        let is_same = |before: &Known| after.as_ref().is_some_and(|(after, _)| after.is_same_as(before));
        if let Some(before) = before.filter(|before| !is_same(before)) {
            let id = (member_id, before.key);
            let records = self.records.entry(id).or_insert_with(|| {
                self.oldest_first.push_back(id);
                Vec::with_capacity(1)
            });
            records.push((None, before));
            records.drain(..records.len().saturating_sub(MAX_RECORDS_PER_KEY));
            if let Some(oldest) = self.oldest_first.pop_front_if(|_| self.records.len() > MAX_KEYS) {
                self.records.remove(&oldest);
            }
        }
        let Some((after, arrival)) = after else { return };
        let Some(records) = self.records.get_mut(&(member_id, after.key)) else { return };
        if let Some((_, last)) = records.pop_if(|(replaced, _)| replaced.is_none()) {
            records.extend((!last.is_same_as(&after)).then_some((Some(arrival), last)));
        }
    }

    fn history(&self, id: (MemberId, PublicKey), present: Option<Known>, now: Instant) -> Option<History> {
        let records = self.records.get(&id).map_or(&[][..], Vec::as_slice);
        let aged = |(replaced, known): &Record| Some((now.saturating_duration_since((*replaced)?), known.clone()));
        let latest = present.or_else(|| Some(records.last()?.1.clone()))?;
        Some(History { earlier: records.iter().filter_map(aged).collect(), latest })
    }
}

impl Roster {
    /// Notes who had the index before the directory's last change.
    pub(super) fn note_change(&mut self, member_id: MemberId, before: Option<Known>) {
        if self.served_network(member_id.0).is_some_and(|served| served.config.settings.flow_logs) {
            let after = self.directory.current(member_id).map(|it| (Known::at(it), it.since.max(self.last_expiry)));
            self.departures.note(member_id, before, after);
        }
    }

    pub fn known(&self, member_id: MemberId) -> Option<Known> {
        self.directory.current(member_id).map(Known::at)
    }

    /// Without a key, it is about whoever has the index now.
    pub fn history(&self, member_id: MemberId, key: Option<PublicKey>, now: Instant) -> Option<History> {
        let key = key.or_else(|| Some(self.directory.current(member_id)?.key))?;
        let present = self.directory.ranked(member_id).into_iter().find(|location| location.key == key);
        self.departures.history((member_id, key), present.map(Known::at), now)
    }
}

#[cfg(test)]
mod tests {
    use vpc_types::address::testing::index;

    use super::*;

    #[test]
    fn a_connection_belongs_to_whoever_held_the_key_at_its_start() {
        let (mut departures, start, key) = (Departures::default(), Instant::now(), PublicKey([2; 32]));
        let (member_id, at) =
            ((vpc_protocol::link::NetworkTag::of("red"), index(2)), |second| start + Duration::from_secs(second));
        let known = |user: Option<&str>| {
            let attributes = MemberAttributes { user: user.map(Into::into), ..MemberAttributes::default() };
            Known { key, name: None, info: MemberInfo::new(attributes) }
        };
        let (ann, token) = (known(Some("ann")), known(None));
        departures.note(member_id, None, Some((ann.clone(), at(0))));
        for second in 1..20 {
            departures.note(member_id, Some(ann.clone()), None);
            departures.note(member_id, None, Some((ann.clone(), at(second))));
        }
        departures.note(member_id, Some(ann), Some((token.clone(), at(20))));
        departures.note(member_id, Some(token), None);
        let history = departures.history((member_id, key), None, at(22)).unwrap();
        let user_at = |age| history.at_age(Duration::from_secs(age)).1.info.attributes.user.as_deref();
        assert_eq!(([1, 3, 99].map(user_at), history.earlier.len()), ([None, Some("ann"), Some("ann")], 1));
    }
}
