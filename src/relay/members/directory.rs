//! Tracks the relays at which each member is connected, and which member holds each name. It does no I/O.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use vpc_protocol::{control::Instance, link::NetworkTag};
use vpc_types::{address::Index, key::PublicKey, names::POD_SUBDOMAIN, occupancy::Occupancy};

use super::access::MemberInfo;
use crate::forward::switch::LinkId;

/// Names stay reserved for this long, which is more than an agent needs to give up on a silent relay and reconnect.
const RESERVATION: Duration = Duration::from_secs(30);

pub type MemberId = (NetworkTag, Index);

/// One connection of a member.
#[derive(Clone, Debug)]
pub struct Location {
    /// The link to the relay that has the connection, or `None` if this relay has it.
    pub link: Option<LinkId>,
    pub session: u32,
    pub key: PublicKey,
    pub names: Vec<String>,
    /// The member's overlay addresses. The list is empty until the member reports that it is up.
    pub addresses: Vec<IpAddr>,
    pub since: Instant,
    /// The time since which the member has asked for its names, across connections and relays.
    pub named_since: Option<Timestamp>,
    /// The generation with which the member last made this its active connection. A higher one is more recent.
    pub generation: u64,
    pub member_info: Arc<MemberInfo>,
    pub instance: Option<Instance>,
    /// The ID of the credential that admitted the member, unless its relay is too old to say.
    pub credential: Option<String>,
    /// This relay knows no such valid credential, though the member's own relay does. The location does not count.
    pub is_void: bool,
}

/// Holds the names of a member that has lost its relay, and is likely to reconnect.
struct Reservation {
    names: Vec<String>,
    named_since: Timestamp,
    until: Instant,
}

#[derive(Default)]
pub struct Directory {
    /// Only a member that has no location can have a reservation.
    reservations: HashMap<MemberId, Reservation>,
    locations: HashMap<MemberId, Vec<Location>>,
    claimants: HashMap<(NetworkTag, String), HashSet<Index>>,
    /// The revoked sessions whose relays have not yet reported them gone.
    revoked: HashMap<(MemberId, Option<LinkId>), u32>,
}

impl Directory {
    /// Replaces or removes the member's connection at the relay behind `link`, or at this relay if `link` is `None`.
    pub fn set(
        &mut self,
        member_id @ (network_tag, index): MemberId,
        link: Option<LinkId>,
        location: Option<Location>,
    ) {
        if self.revoked.get(&(member_id, link)) != location.as_ref().map(|location| &location.session) {
            self.revoked.remove(&(member_id, link));
        }
        if location.is_some() {
            self.release(member_id);
        }
        let mut locations = self.locations.remove(&member_id).unwrap_or_default();
        locations.iter().for_each(|location| self.withdraw(member_id, &location.names));
        locations.retain(|location| location.link != link);
        locations.extend(location);
        for name in locations.iter().filter(|location| !location.is_void).flat_map(|location| &location.names) {
            self.claimants.entry((network_tag, name.clone())).or_default().insert(index);
        }
        if !locations.is_empty() {
            // Most members have one or two, and a vector starts with room for four.
            locations.shrink_to_fit();
            self.locations.insert(member_id, locations);
        }
    }

    /// Reserves an absent member's names against members that asked for them later. Meanwhile the names do not resolve.
    pub fn reserve(
        &mut self,
        member_id @ (network_tag, index): MemberId,
        names: &[String],
        named_since: Timestamp,
        now: Instant,
    ) {
        // A pod's name is never reserved. Pods do not choose their names, so another pod with that name is its
        // replacement.
        if self.locations.contains_key(&member_id) || names.iter().any(|name| name.ends_with(POD_SUBDOMAIN)) {
            return;
        }
        self.release(member_id);
        names.iter().for_each(|name| _ = self.claimants.entry((network_tag, name.clone())).or_default().insert(index));
        self.reservations
            .insert(member_id, Reservation { names: names.to_vec(), named_since, until: now + RESERVATION });
    }

    pub fn release(&mut self, member_id: MemberId) {
        if let Some(reservation) = self.reservations.remove(&member_id) {
            self.withdraw(member_id, &reservation.names);
        }
    }

    pub fn expired_reservations(&self, now: Instant) -> Vec<MemberId> {
        self.reservations
            .iter()
            .filter(|(_, reservation)| reservation.until <= now)
            .map(|(member_id, _)| *member_id)
            .collect()
    }

    fn withdraw(&mut self, (network_tag, index): MemberId, names: &[String]) {
        for name in names.iter().map(|name| (network_tag, name.clone())) {
            if self.claimants.get_mut(&name).is_some_and(|claimants| claimants.remove(&index) && claimants.is_empty()) {
                self.claimants.remove(&name);
            }
        }
    }

    /// Records that the relay behind `link` has found `key` revoked, so its connections at all other relays are
    /// ignored.
    pub fn revoke(&mut self, member_id: MemberId, key: PublicKey, link: Option<LinkId>) {
        self.release(member_id);
        let others = self
            .locations
            .get(&member_id)
            .into_iter()
            .flatten()
            .filter(|location| location.key == key && location.link != link);
        self.revoked.extend(others.map(|location| ((member_id, location.link), location.session)));
    }

    pub fn current(&self, member_id: MemberId) -> Option<&Location> {
        self.counting(member_id).max_by_key(|location| (location.generation, location.since))
    }

    /// Returns the member's usable connections, best first: by generation, and then the newest. A member that has moved
    /// may still have a stale connection at its old relay.
    pub fn ranked(&self, member_id: MemberId) -> Vec<&Location> {
        let mut locations: Vec<_> = self.counting(member_id).collect();
        locations.sort_by_key(|location| (location.generation, location.since));
        locations.reverse();
        locations
    }

    pub fn is_revoked(&self, member_id: MemberId, link: Option<LinkId>) -> bool {
        self.revoked.contains_key(&(member_id, link))
    }

    pub fn all(&self) -> impl Iterator<Item = (MemberId, &Location)> {
        self.locations.iter().flat_map(|(member_id, locations)| locations.iter().map(|location| (*member_id, location)))
    }

    /// Returns the members that are connected to the relay behind `link`, or to this one.
    pub fn behind(&self, link: Option<LinkId>) -> impl Iterator<Item = MemberId> {
        self.all().filter(move |(_, location)| location.link == link).map(|(member_id, _)| member_id)
    }

    pub fn occupancy(&self, connections: usize) -> [Occupancy; 4] {
        [
            Occupancy::of("located members", self.locations.len(), connections),
            Occupancy::of("reserved names", self.reservations.len(), connections),
            Occupancy::of("claimed names", self.claimants.len(), 2 * connections),
            Occupancy::of("revoked sessions", self.revoked.len(), connections),
        ]
    }

    pub fn local(&self, member_id: MemberId) -> Option<&Location> {
        self.at(member_id).find(|location| location.link.is_none())
    }

    /// Returns the names that the member asks for, or that are reserved for it.
    pub fn names(&self, member_id: MemberId) -> impl Iterator<Item = &String> {
        let reserved = self.reservations.get(&member_id).into_iter().flat_map(|reservation| &reservation.names);
        self.at(member_id).flat_map(|location| &location.names).chain(reserved)
    }

    /// Returns the member that has asked for the name for the longest. A relay that reports no `named_since` has not
    /// been upgraded yet, so its members count as the earliest.
    pub fn holder(&self, network_tag: NetworkTag, name: &str) -> Option<Index> {
        let since = |index: Index| {
            let asking =
                self.at((network_tag, index)).filter(|location| location.names.iter().any(|asked| asked == name));
            // Ties use the reservation's end, so that a member that moved to another index beats its own reservation.
            let reserved = self.reservations.get(&(network_tag, index)).map(|it| (it.named_since, it.until));
            let asking = asking.map(|location| (location.named_since.unwrap_or(Timestamp::MIN), location.since));
            asking.chain(reserved).min()
        };
        self.claimants.get(&(network_tag, name.to_owned()))?.iter().copied().min_by_key(|index| (since(*index), *index))
    }

    fn counting(&self, member_id: MemberId) -> impl Iterator<Item = &Location> {
        self.at(member_id).filter(move |location| {
            !location.addresses.is_empty() && !location.is_void && !self.is_revoked(member_id, location.link)
        })
    }

    pub fn at(&self, member_id: MemberId) -> impl Iterator<Item = &Location> {
        self.locations.get(&member_id).into_iter().flatten()
    }
}

#[cfg(test)]
pub mod tests {
    use vpc_types::address::testing::index;

    use super::*;

    pub fn location(link: Option<LinkId>, age: u64) -> Option<Location> {
        Some(Location {
            link,
            session: 0,
            key: PublicKey([9; 32]),
            names: vec!["db.member".into()],
            addresses: vec![[198, 19, 0, 9].into()],
            since: Instant::now() - Duration::from_secs(age),
            named_since: Timestamp::from_second(1000 - age as i64).ok(),
            generation: 0,
            member_info: MemberInfo::new(Default::default()),
            instance: None,
            credential: None,
            is_void: false,
        })
    }

    #[test]
    fn a_name_goes_to_the_oldest_and_packets_to_the_newest_whatever_the_order_of_the_news() {
        let (red, mut directory) = (NetworkTag::of("red"), Directory::default());
        let [moved, rival] = [2, 3].map(|at| (red, index(at)));
        directory.set(rival, None, location(None, 5));
        directory.set(moved, Some(2), location(Some(2), 1));
        directory.set(moved, Some(1), location(Some(1), 9));
        assert_eq!(directory.current(moved).unwrap().link, Some(2));
        assert_eq!(directory.holder(red, "db.member"), Some(index(2)));
        assert_eq!(directory.holder(NetworkTag::of("blue"), "db.member"), None);

        directory.set(moved, Some(1), None);
        assert_eq!(directory.holder(red, "db.member"), Some(index(3)));
        directory.set(moved, Some(2), None);
        directory.set(rival, None, None);
        assert!(directory.locations.is_empty() && directory.claimants.is_empty());
    }

    #[test]
    fn a_name_goes_by_the_record_and_waits_a_while_for_a_holder_that_lost_its_relay() {
        let (red, mut directory, now) = (NetworkTag::of("red"), Directory::default(), Instant::now());
        let [holder, rival] = [3, 2].map(|at| (red, index(at)));
        let reserve =
            |directory: &mut Directory| directory.reserve(holder, &["db.member".into()], Timestamp::UNIX_EPOCH, now);
        reserve(&mut directory);
        directory.set(rival, None, location(None, 9));
        assert_eq!(directory.holder(red, "db.member"), Some(index(3)));

        let returned =
            location(None, 0).map(|location| Location { named_since: Some(Timestamp::UNIX_EPOCH), ..location });
        directory.set(holder, None, returned);
        assert_eq!(directory.holder(red, "db.member"), Some(index(3)));
        directory.set(holder, None, None);
        assert_eq!(directory.holder(red, "db.member"), Some(index(2)));

        reserve(&mut directory);
        assert_eq!([now, now + RESERVATION].map(|at| directory.expired_reservations(at)), [vec![], vec![holder]]);
        directory.release(holder);
        assert_eq!(directory.holder(red, "db.member"), Some(index(2)));
    }
}
