//! The networks that this relay serves, and who is connected to each. It does no I/O.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::{Arc, OnceLock},
};

use ipnet::IpNet;
use parking_lot::Mutex;

use super::{
    admission::{self, Pass, Terms},
    mailbox::{Mailbox, Topic},
    nodes::Nodes,
    switch::{Segment, Switch},
};
use crate::{
    auth::proof::MacKey,
    cluster::random_suffix,
    overlay::{address::Index, key::PublicKey},
    wire::control::{Families, MAX_PEERS, Reason, Refusal},
};

/// One connection of an agent.
pub struct Member {
    pub tunnel: String,
    pub pass: Pass,
    pub index: Index,
    pub session: u32,
    pub mailbox: Mailbox,
    /// Unset until its packets get through. Nobody learns of it before.
    families: OnceLock<Families>,
}

impl Member {
    /// Returns whether this is news.
    pub fn mark_up(&self, families: Families) -> bool {
        self.families.set(families).is_ok()
    }

    pub fn prefixes(&self) -> Vec<IpNet> {
        let in_use = |prefix: &IpNet| self.families.get().is_some_and(|families| families.has(prefix.addr()));
        self.pass.ranges.prefixes_of(self.index).filter(in_use).collect()
    }
}

pub struct Roster {
    networks: HashMap<String, Result<Room, Refusal>>,
    by_tunnel: HashMap<String, Arc<Member>>,
    switch: Arc<Mutex<Switch>>,
    next_segment: Segment,
    pub nodes: Nodes,
}

struct Room {
    terms: Terms,
    segment: Segment,
    seats: HashMap<Index, Seat>,
    /// In order of arrival: the first holds the name.
    names: HashMap<String, Vec<Index>>,
}

struct Seat {
    member: Arc<Member>,
    follows: HashSet<Index>,
    followers: HashSet<Index>,
}

impl Roster {
    pub fn new(switch: Arc<Mutex<Switch>>) -> Self {
        Self { networks: HashMap::new(), by_tunnel: HashMap::new(), switch, next_segment: 0, nodes: Nodes::default() }
    }

    pub fn len(&self) -> usize {
        self.by_tunnel.len()
    }

    pub fn terms(&self, network: &str) -> Result<&Terms, Refusal> {
        match self.networks.get(network) {
            Some(room) => room.as_ref().map(|room| &room.terms).map_err(Clone::clone),
            None => Err(admission::unknown_network(network)),
        }
    }

    pub fn by_tunnel(&self, name: &str) -> Option<Arc<Member>> {
        self.by_tunnel.get(name).cloned()
    }

    pub fn at(&self, network: &str, index: Index) -> Option<&Arc<Member>> {
        Some(&self.room(network)?.seats.get(&index)?.member)
    }

    pub fn everyone(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.by_tunnel.values()
    }

    pub fn members_of(&self, network: &str) -> impl Iterator<Item = &Arc<Member>> {
        self.room(network).into_iter().flat_map(|room| room.seats.values()).map(|seat| &seat.member)
    }

    /// Takes a network's new terms, `None` if it is deleted, and expels whom they no longer admit.
    pub fn set_network(&mut self, name: &str, terms: Option<Result<Terms, Refusal>>) {
        let settings_changed =
            self.terms(name).ok().map(|old| &old.settings) != terms.iter().flatten().next().map(|new| &new.settings);
        for member in self.members_of(name).cloned().collect::<Vec<_>>() {
            let verdict = match &terms {
                Some(Ok(terms)) => admission::review(&member.pass, terms),
                Some(Err(refusal)) => Err(refusal.clone()),
                None => Err(admission::unknown_network(name)),
            };
            match verdict {
                Ok(()) if settings_changed => member.mailbox.post(Topic::Network),
                Ok(()) => {}
                Err(refusal) => self.expel(&member, refusal),
            }
        }
        let old = self.networks.remove(name).and_then(Result::ok);
        let Some(terms) = terms else { return };
        self.next_segment += 1;
        let room = terms.map(|terms| match old {
            Some(old) => Room { terms, ..old },
            None => Room { terms, segment: self.next_segment, seats: HashMap::new(), names: HashMap::new() },
        });
        self.networks.insert(name.to_owned(), room);
    }

    /// Expels whom their TunnelNode no longer admits.
    pub fn review_nodes(&mut self, now: i64) {
        let refused =
            self.everyone().filter_map(|member| Some((member.clone(), self.nodes.review(&member.pass, now).err()?)));
        for (member, refusal) in refused.collect::<Vec<_>>() {
            self.expel(&member, refusal);
        }
    }

    pub fn join(&mut self, pass: Pass, index: Index, binding_key: MacKey, now: i64) -> Result<Arc<Member>, Refusal> {
        // The terms may have changed while the address was being claimed.
        admission::review(&pass, self.terms(&pass.network)?)?;
        self.nodes.review(&pass, now)?;
        let names = pass.dns_names();
        let place_in_line =
            |name| self.room(&pass.network)?.names.get(name)?.iter().position(|waiting| *waiting == index);
        let places: Vec<_> = names.iter().map(place_in_line).collect();
        if let Some(earlier) = self.at(&pass.network, index).cloned() {
            let refusal = if earlier.pass.key == pass.key {
                Reason::Replaced.because("another agent has joined with this key: give each its own --state-dir")
            } else {
                Reason::AddressChanged.because("its address has passed to another member")
            };
            self.expel(&earlier, refusal);
        }
        let Some(Ok(room)) = self.networks.get_mut(&pass.network) else {
            return Err(admission::unknown_network(&pass.network));
        };
        let session = self.switch.lock().open(room.segment, index, binding_key);
        let tunnel = format!("{}-{}", pass.name, random_suffix());
        let member =
            Arc::new(Member { tunnel, pass, index, session, mailbox: Mailbox::default(), families: OnceLock::new() });
        for (name, place) in names.iter().zip(places) {
            let line = room.names.entry(name.clone()).or_default();
            line.insert(place.unwrap_or(line.len()), index);
        }
        if room.names[&names[0]][0] != index {
            member.mailbox.post(Topic::NameTaken);
        }
        room.seats.insert(index, Seat { member: member.clone(), follows: HashSet::new(), followers: HashSet::new() });
        self.by_tunnel.insert(member.tunnel.clone(), member.clone());
        Ok(member)
    }

    /// Ends the member's traffic now. Its connection follows when it has read why.
    pub fn expel(&mut self, member: &Member, refusal: Refusal) {
        self.leave(member);
        member.mailbox.close(refusal);
    }

    pub fn leave(&mut self, member: &Member) {
        if self.by_tunnel.remove(&member.tunnel).is_none() {
            return;
        }
        let Some(Ok(room)) = self.networks.get_mut(&member.pass.network) else { return };
        self.switch.lock().close(room.segment, member.index);
        let Some(seat) = room.seats.remove(&member.index) else { return };
        for index in seat.follows {
            room.seats.entry(index).and_modify(|followed| _ = followed.followers.remove(&member.index));
        }
        for index in seat.followers {
            room.seats.entry(index).and_modify(|follower| {
                follower.follows.remove(&member.index);
                follower.member.mailbox.post(Topic::Peer(member.index));
            });
        }
        for name in member.pass.dns_names() {
            room.names.entry(name.clone()).and_modify(|line| line.retain(|index| *index != member.index));
            if room.names.get(&name).is_some_and(Vec::is_empty) {
                room.names.remove(&name);
            }
        }
    }

    /// The key at `index`. From now on, the member hears when that peer leaves.
    pub fn follow(&mut self, member: &Member, index: Index) -> Option<PublicKey> {
        let room = self.room_of(member)?;
        let key = room.seats.get(&index).filter(|peer| peer.member.families.get().is_some())?.member.pass.key;
        let follows = &mut room.seats.get_mut(&member.index)?.follows;
        if follows.len() >= MAX_PEERS && !follows.contains(&index) {
            return None;
        }
        follows.insert(index);
        room.seats.get_mut(&index)?.followers.insert(member.index);
        Some(key)
    }

    pub fn unfollow(&mut self, member: &Member, index: Index) {
        let Some(room) = self.room_of(member) else { return };
        room.seats.entry(member.index).and_modify(|seat| _ = seat.follows.remove(&index));
        room.seats.entry(index).and_modify(|seat| _ = seat.followers.remove(&member.index));
    }

    /// The addresses of a name below the member's own network's domain.
    pub fn resolve(&mut self, member: &Member, name: &str) -> Vec<IpAddr> {
        let holder = self.room_of(member).and_then(|room| room.seats.get(room.names.get(name)?.first()?));
        holder.iter().flat_map(|seat| seat.member.prefixes()).map(|prefix| prefix.network()).collect()
    }

    fn room(&self, network: &str) -> Option<&Room> {
        self.networks.get(network)?.as_ref().ok()
    }

    /// Nothing for a member that has been expelled, whose connection may linger for a moment.
    fn room_of(&mut self, member: &Member) -> Option<&mut Room> {
        self.by_tunnel.get(&member.tunnel)?;
        self.networks.get_mut(&member.pass.network)?.as_mut().ok()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::json;

    use super::*;
    use crate::overlay::address::tests::index;

    fn roster() -> Roster {
        let mut roster = Roster::new(Arc::default());
        roster.set_network("red", Some(Ok(admission::tests::served())));
        roster
    }

    fn join(roster: &mut Roster, name: &str, at: u8) -> Result<Arc<Member>, Refusal> {
        let pass = admission::tests::join(json!({"name": name, "publicKey": PublicKey([at; 32])}))?;
        let member = roster.join(pass, index(at.into()), MacKey::new(&[0; 32]), 0)?;
        member.mark_up(Families { ipv4: true, ipv6: false });
        Ok(member)
    }

    #[test]
    fn a_name_stays_with_its_holder_through_a_reconnect_and_passes_on_when_it_leaves() {
        let mut roster = roster();
        let (stale, second) = (join(&mut roster, "db", 2).unwrap(), join(&mut roster, "db", 3).unwrap());
        assert!(second.mailbox.take().topics.contains(&Topic::NameTaken));
        let first = join(&mut roster, "db", 2).unwrap();
        assert_eq!(stale.mailbox.closed().now_or_never().unwrap().reason, Reason::Replaced);
        roster.leave(&stale);
        assert_eq!(roster.resolve(&second, "db.member"), [IpAddr::from([198, 19, 0, 2])]);
        roster.leave(&first);
        assert_eq!(roster.resolve(&second, "db.member"), [IpAddr::from([198, 19, 0, 3])]);
    }

    #[test]
    fn only_followers_hear_that_a_peer_has_left() {
        let mut roster = roster();
        let [peer, follower, former, stranger] = [2, 3, 4, 5].map(|at| join(&mut roster, "m", at).unwrap());
        assert_eq!(roster.follow(&follower, index(2)), Some(peer.pass.key));
        roster.follow(&former, index(2));
        roster.unfollow(&former, index(2));
        roster.leave(&peer);
        let heard =
            [&follower, &former, &stranger].map(|member| member.mailbox.take().topics.contains(&Topic::Peer(index(2))));
        assert_eq!(heard, [true, false, false]);
        assert_eq!(roster.follow(&follower, index(2)), None);
    }

    #[test]
    fn a_revocation_expels_members_and_stops_a_join_that_was_under_way() {
        let mut roster = roster();
        let member = join(&mut roster, "m", 2).unwrap();
        roster.set_network("red", Some(Ok(Terms { token_id: Some("new".into()), ..admission::tests::served() })));
        assert_eq!(member.mailbox.closed().now_or_never().unwrap().reason, Reason::Revoked);
        assert_eq!(join(&mut roster, "late", 3).err().unwrap().reason, Reason::Revoked);
        assert_eq!(roster.len(), 0);
    }
}
