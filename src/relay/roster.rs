//! The networks that this relay serves, and who is connected to each. It does no I/O.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    net::IpAddr,
    sync::{Arc, OnceLock, Weak},
    time::Instant,
};

use ipnet::IpNet;
use parking_lot::Mutex;

use super::{
    admission::{self, Issuer, Pass, Terms},
    bulletin::Bulletin,
    directory::{Directory, Place, Spot},
    mailbox::{Mailbox, Topic},
    nodes::Nodes,
    switch::{LinkId, Switch},
};
use crate::{
    auth::proof::MacKey,
    cluster::random_suffix,
    overlay::{address::Index, key::PublicKey, labels::Labels},
    wire::{
        control::{Families, MAX_PEERS, MemberState, Reason, Refusal},
        spool::Spool,
    },
};

/// One connection of an agent.
pub struct Member {
    pub tunnel: String,
    pub pass: Pass,
    pub index: Index,
    pub session: u32,
    pub mailbox: Mailbox,
    /// With its generation.
    pub state: Mutex<(MemberState, Option<i64>)>,
    /// Its pod's labels, if they have changed since it joined.
    pub pod_labels: Mutex<Option<Labels>>,
    /// For datagrams that go over its WebSocket.
    pub spool: Arc<Spool>,
    /// Unset until its packets get through. Nobody learns of it before.
    families: OnceLock<Families>,
}

impl Member {
    /// Whether it may stay under these terms.
    pub fn review(&self, terms: &Terms) -> Result<(), Refusal> {
        match (&self.pass.issuer, self.pod_labels.lock().clone()) {
            (Issuer::Account(pod, _), Some(now)) => {
                admission::review(&Pass { issuer: Issuer::Account(pod.clone(), now), ..self.pass.clone() }, terms)
            }
            _ => admission::review(&self.pass, terms),
        }
    }

    fn spot(&self) -> Spot {
        (self.pass.segment, self.index)
    }

    pub fn prefixes(&self) -> Vec<IpNet> {
        let in_use = |prefix: &IpNet| self.families.get().is_some_and(|families| families.has(prefix.addr()));
        self.pass.ranges.prefixes_of(self.index).filter(in_use).collect()
    }
}

pub struct Roster {
    networks: HashMap<String, Result<Room, Refusal>>,
    by_tunnel: HashMap<String, Arc<Member>>,
    directory: Directory,
    /// Who is to hear when the member at a spot leaves, by session.
    followers: HashMap<Spot, HashMap<u32, Arc<Member>>>,
    bulletins: Vec<Weak<Bulletin>>,
    switch: Arc<Mutex<Switch>>,
    pub nodes: Nodes,
}

struct Room {
    terms: Terms,
    seats: HashMap<Index, Seat>,
}

struct Seat {
    member: Arc<Member>,
    follows: HashSet<Index>,
}

impl Roster {
    pub fn new(switch: Arc<Mutex<Switch>>) -> Self {
        Self {
            networks: HashMap::new(),
            by_tunnel: HashMap::new(),
            directory: Directory::default(),
            followers: HashMap::new(),
            bulletins: Vec::new(),
            switch,
            nodes: Nodes::default(),
        }
    }

    pub fn directory(&self) -> &Directory {
        &self.directory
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

    /// The networks that have a member here.
    pub fn occupied(&self) -> impl Iterator<Item = &Terms> {
        self.networks.values().flatten().filter(|room| !room.seats.is_empty()).map(|room| &room.terms)
    }

    pub fn members_of(&self, network: &str) -> impl Iterator<Item = &Arc<Member>> {
        self.room(network).into_iter().flat_map(|room| room.seats.values()).map(|seat| &seat.member)
    }

    /// Takes a network's new terms, `None` if it is deleted, and expels whom they no longer admit.
    pub fn set_network(&mut self, name: &str, terms: Option<Result<Terms, Refusal>>) {
        let [old, new] = [self.terms(name).ok(), terms.iter().flatten().next()]
            .map(|terms| terms.map(|terms| (&terms.settings, &terms.labels)));
        let has_news = old != new;
        for member in self.members_of(name).cloned().collect::<Vec<_>>() {
            let verdict = match &terms {
                Some(Ok(terms)) => member.review(terms),
                Some(Err(refusal)) => Err(refusal.clone()),
                None => Err(admission::unknown_network(name)),
            };
            match verdict {
                Ok(()) if has_news => {
                    [Topic::Network, Topic::Relays].into_iter().for_each(|topic| member.mailbox.post(topic))
                }
                Ok(()) => {}
                Err(refusal) => self.expel(&member, refusal),
            }
        }
        let old = self.networks.remove(name).and_then(Result::ok);
        let Some(terms) = terms else { return };
        let room = terms.map(|terms| Room { terms, seats: old.map(|old| old.seats).unwrap_or_default() });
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
        let earlier = self.directory.local((pass.segment, index));
        // A member that reconnects keeps its place in line for its name.
        let since = earlier.filter(|place| place.key == pass.key).map_or_else(Instant::now, |place| place.since);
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
        let session = self.switch.lock().open(pass.segment, index, binding_key);
        let (tunnel, names) = (format!("{}-{}", pass.name, random_suffix()), pass.dns_names());
        let member = Arc::new(Member {
            tunnel,
            pass,
            index,
            session,
            mailbox: Mailbox::default(),
            state: Mutex::default(),
            pod_labels: Mutex::default(),
            spool: Arc::default(),
            families: OnceLock::new(),
        });
        room.seats.insert(index, Seat { member: member.clone(), follows: HashSet::new() });
        self.by_tunnel.insert(member.tunnel.clone(), member.clone());
        let own_name = names[0].clone();
        let place =
            Place { link: None, session, key: member.pass.key, names, addresses: Vec::new(), since, generation: 0 };
        self.set_place(member.spot(), None, Some(place));
        if self.directory.holder(member.pass.segment, &own_name) != Some(index) {
            member.mailbox.post(Topic::NameTaken);
        }
        Ok(member)
    }

    /// Returns whether this is news.
    pub fn mark_up(&mut self, member: &Member, families: Families) -> bool {
        let is_news = self.by_tunnel.contains_key(&member.tunnel) && member.families.set(families).is_ok();
        if let Some(place) = self.directory.local(member.spot()).filter(|_| is_news).cloned() {
            let addresses = member.prefixes().iter().map(IpNet::network).collect();
            self.set_place(member.spot(), None, Some(Place { addresses, ..place }));
        }
        is_news
    }

    /// Makes this the connection that gets the member's packets and news.
    pub fn choose(&mut self, member: &Member, generation: u64, over_websocket: bool) {
        if let Some(place) =
            self.directory.local(member.spot()).filter(|place| place.session == member.session).cloned()
        {
            self.switch.lock().carry(member.session, over_websocket.then(|| member.spool.clone()));
            self.set_place(member.spot(), None, Some(Place { generation, ..place }));
            member.mailbox.subscribe();
        }
    }

    pub fn stand_by(&mut self, member: &Member) {
        member.mailbox.unsubscribe();
        let follows = self.seat_of(member).map(|seat| std::mem::take(&mut seat.follows)).unwrap_or_default();
        follows.into_iter().for_each(|index| self.unfollow(member, index));
    }

    /// Records a connection at this relay, or at the one behind `link`, and tells all whom that concerns.
    pub fn set_place(&mut self, spot: Spot, link: Option<LinkId>, place: Option<Place>) {
        self.amend(spot, |directory| directory.set(spot, link, place));
        if link.is_none() {
            self.bulletins.retain(|bulletin| bulletin.upgrade().inspect(|bulletin| bulletin.post(spot)).is_some());
        }
    }

    /// Takes another relay's word, since this one may be cut off from the API.
    pub fn learn_revocation(&mut self, spot: Spot, key: PublicKey, link: LinkId) {
        self.amend(spot, |directory| directory.revoke(spot, key, Some(link)));
        let room = self.networks.values().flatten().find(|room| room.terms.segment == spot.0);
        let member = room.and_then(|room| room.seats.get(&spot.1)).map(|seat| seat.member.clone());
        if let Some(member) = member.filter(|member| member.pass.key == key) {
            self.leave(&member);
            member.mailbox.close(Reason::Revoked.because("another relay has found its credential revoked"));
        }
    }

    fn amend(&mut self, spot: Spot, change: impl FnOnce(&mut Directory)) {
        let key_before = self.directory.current(spot).map(|place| place.key);
        change(&mut self.directory);
        let ranked = self.directory.ranked(spot);
        let key = ranked.first().map(|place| place.key);
        let same = ranked.iter().filter(|place| Some(place.key) == key);
        let elsewhere = same.map_while(|place| Some((place.link?, place.session))).collect();
        self.switch.lock().redirect(spot.0, spot.1, elsewhere);
        if key != key_before {
            for follower in self.followers.remove(&spot).unwrap_or_default().into_values() {
                self.seat_of(&follower).map(|seat| seat.follows.remove(&spot.1));
                follower.mailbox.post(Topic::Peer(spot.1));
            }
        }
    }

    /// Posts every member of this relay, and from now on each change.
    pub fn publish_to(&mut self, bulletin: &Arc<Bulletin>) {
        self.everyone().for_each(|member| bulletin.post(member.spot()));
        self.bulletins.retain(|bulletin| bulletin.strong_count() > 0);
        self.bulletins.push(Arc::downgrade(bulletin));
    }

    /// Ends the member's traffic now. Its connection follows when it has read why.
    pub fn expel(&mut self, member: &Member, refusal: Refusal) {
        // Its other relay may be silent or out of date, and must not keep its direct paths alive.
        if refusal.reason == Reason::Revoked && self.by_tunnel.contains_key(&member.tunnel) {
            let (spot, key) = (member.spot(), member.pass.key);
            self.amend(spot, |directory| directory.revoke(spot, key, None));
            self.bulletins.iter().filter_map(Weak::upgrade).for_each(|bulletin| bulletin.post_revocation(spot, key));
        }
        self.leave(member);
        member.mailbox.close(refusal);
    }

    pub fn leave(&mut self, member: &Member) {
        if self.by_tunnel.remove(&member.tunnel).is_none() {
            return;
        }
        let Some(Ok(room)) = self.networks.get_mut(&member.pass.network) else { return };
        self.switch.lock().close(member.pass.segment, member.index);
        let follows = room.seats.remove(&member.index).map(|seat| seat.follows).unwrap_or_default();
        follows.into_iter().for_each(|index| self.unfollow(member, index));
        self.set_place(member.spot(), None, None);
    }

    /// The key at `index`. From now on, the member hears when that peer leaves.
    pub fn follow(&mut self, member: &Member, index: Index) -> Option<PublicKey> {
        let spot = (member.pass.segment, index);
        let key = self.directory.current(spot)?.key;
        let seat =
            self.seat_of(member).filter(|seat| seat.follows.len() < MAX_PEERS || seat.follows.contains(&index))?;
        seat.follows.insert(index);
        let follower = seat.member.clone();
        self.followers.entry(spot).or_default().insert(member.session, follower);
        Some(key)
    }

    pub fn unfollow(&mut self, member: &Member, index: Index) {
        self.seat_of(member).map(|seat| seat.follows.remove(&index));
        if let Entry::Occupied(mut followers) = self.followers.entry((member.pass.segment, index)) {
            followers.get_mut().remove(&member.session);
            if followers.get().is_empty() {
                followers.remove();
            }
        }
    }

    /// The addresses of a name below the member's own network's domain.
    pub fn resolve(&self, member: &Member, name: &str) -> Vec<IpAddr> {
        let segment = member.pass.segment;
        let holder = self.directory.holder(segment, name).filter(|_| self.by_tunnel.contains_key(&member.tunnel));
        holder
            .and_then(|index| self.directory.current((segment, index)))
            .map_or_else(Vec::new, |place| place.addresses.clone())
    }

    fn room(&self, network: &str) -> Option<&Room> {
        self.networks.get(network)?.as_ref().ok()
    }

    /// Nothing for a member that has been expelled, whose connection may linger for a moment.
    fn seat_of(&mut self, member: &Member) -> Option<&mut Seat> {
        self.by_tunnel.get(&member.tunnel)?;
        self.networks.get_mut(&member.pass.network)?.as_mut().ok()?.seats.get_mut(&member.index)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::json;

    use super::*;
    use crate::{overlay::address::tests::index, relay::directory::tests::place};

    fn roster() -> Roster {
        let mut roster = Roster::new(Arc::default());
        roster.set_network("red", Some(Ok(admission::tests::served())));
        roster
    }

    fn join(roster: &mut Roster, name: &str, at: u8) -> Result<Arc<Member>, Refusal> {
        let pass = admission::tests::join(json!({"name": name, "publicKey": PublicKey([at; 32])}))?;
        let member = roster.join(pass, index(at.into()), MacKey::new(&[0; 32]), 0)?;
        roster.mark_up(&member, Families { ipv4: true, ipv6: false });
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
    fn a_peer_that_moves_between_relays_is_gone_only_with_its_last_place() {
        let mut roster = roster();
        let follower = join(&mut roster, "m", 2).unwrap();
        let spot = (follower.pass.segment, index(9));
        [1, 2].into_iter().for_each(|link| roster.set_place(spot, Some(link), place(Some(link), link)));
        assert!(roster.follow(&follower, index(9)).is_some());
        let heard = [1, 2].map(|link| {
            roster.set_place(spot, Some(link), None);
            follower.mailbox.take().topics.contains(&Topic::Peer(index(9)))
        });
        assert_eq!(heard, [false, true]);
        assert!(roster.followers.is_empty());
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
