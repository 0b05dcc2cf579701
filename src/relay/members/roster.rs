//! Tracks the networks that this relay serves, and the members connected to each. It does no I/O.

mod credentials;
mod departures;
mod duplicates;
mod relays;
mod revocations;
#[cfg(test)]
mod tests;
mod users;

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use ipnet::IpNet;
use vpc_api::claim::{AddressClaim, AddressClaimSpec};
use vpc_api::device::VPCDevice;
use vpc_auth::proof::MacKey;
use vpc_protocol::{
    audit::Identity,
    control::{Families, MAX_PEERS, MemberState, Reason, Refusal},
    link::{MemberAttributes, NetworkTag},
};
use vpc_types::{
    address::Index,
    labels::{self, Labels},
    names::MEMBER_SUBDOMAIN,
    occupancy::Occupancy,
};

pub use self::departures::{History, Known};
use self::revocations::{MAX_REVOCATIONS, REVOCATION_MEMORY};
use super::{
    access::{Backlog, MemberInfo},
    announcer::News,
    directory::{Directory, Location, MemberId},
    mailbox::{Change, Topic},
    member::MemberConnection,
};
use crate::{
    forward::switch::{LinkId, SharedSwitch},
    join::{
        addresses::Claimed,
        admission::{self, Admission, NetworkConfig},
        devices::Devices,
        logins::Login,
        tunnel_nodes::TunnelNodes,
    },
};

/// At most this many labels added to a Tunnel after admission count, so that an announcement fits in one message.
const MAX_ADDED_LABELS: usize = 48;

pub struct Roster {
    relay: String,
    networks: HashMap<String, Result<ServedNetwork, Refusal>>,
    by_tunnel: HashMap<String, Arc<MemberConnection>>,
    directory: Directory,
    /// For each member, the connections that must be told when it changes or leaves, by session ID.
    followers: HashMap<MemberId, HashMap<u32, Arc<MemberConnection>>>,
    /// The time of each revocation. An entry is removed when a member comes up at that index again.
    revocations: HashMap<MemberId, Instant>,
    departures: departures::Departures,
    contenders: HashMap<MemberId, Vec<duplicates::Contender>>,
    routers: BTreeSet<MemberId>,
    pub backlog: Arc<Backlog>,
    relays: relays::Relays,
    credentials: credentials::Credentials,
    /// When each revoked user was revoked, by the name of their VPCUser.
    revoked_users: HashMap<String, i64>,
    /// The time of the last call to `expire`, which is precise enough to date revocations.
    last_expiry: Instant,
    pub(super) switch: Arc<SharedSwitch>,
    pub tunnel_nodes: TunnelNodes,
    pub devices: Devices,
}

struct ServedNetwork {
    config: NetworkConfig,
    member_entries: HashMap<Index, MemberEntry>,
}

struct MemberEntry {
    member: Arc<MemberConnection>,
    /// The peers that the member follows, each with a digest of the rules that it was last sent.
    follows: HashMap<Index, u64>,
}

impl Roster {
    pub fn new(relay: &str, switch: Arc<SharedSwitch>, now: Instant) -> Self {
        Self {
            relay: relay.to_owned(),
            routers: BTreeSet::new(),
            backlog: Arc::default(),
            networks: HashMap::new(),
            by_tunnel: HashMap::new(),
            directory: Directory::default(),
            followers: HashMap::new(),
            revocations: HashMap::new(),
            contenders: HashMap::new(),
            departures: Default::default(),
            relays: relays::Relays::default(),
            credentials: credentials::Credentials::default(),
            revoked_users: HashMap::new(),
            last_expiry: now,
            switch,
            tunnel_nodes: TunnelNodes::default(),
            devices: Devices::default(),
        }
    }

    pub fn directory(&self) -> &Directory {
        &self.directory
    }

    pub fn len(&self) -> usize {
        self.by_tunnel.len()
    }

    /// Returns the tables that hold members. A table that has no limit of its own is bounded by `connections`, which
    /// is the number of connections that all relays together can have.
    pub fn occupancy(&self, connections: usize) -> Vec<Occupancy> {
        let entries = self.networks.values().flatten().map(|served| served.member_entries.len()).sum();
        let mut tables = vec![
            Occupancy::of("connections", self.by_tunnel.len().max(entries), connections),
            Occupancy::of("followed members", self.followers.len(), connections),
            Occupancy::of("contended keys", self.contenders.len(), connections),
            Occupancy::of("routers", self.routers.len(), connections),
            Occupancy::of("switch entries", self.switch.read().member_entries(), 2 * connections),
            Occupancy::of("revocations", self.revocations.len(), MAX_REVOCATIONS),
        ];
        tables.extend(self.directory.occupancy(connections));
        tables.extend(self.everyone().map(|member| member.mailbox.occupancy()).max_by_key(|table| table.entries));
        tables
    }

    pub fn config(&self, network: &str) -> Result<&NetworkConfig, Refusal> {
        match self.networks.get(network) {
            Some(served) => served.as_ref().map(|served| &served.config).map_err(Clone::clone),
            None => Err(admission::unknown_network(network)),
        }
    }

    pub fn by_tunnel(&self, name: &str) -> Option<Arc<MemberConnection>> {
        self.by_tunnel.get(name).cloned()
    }

    pub fn at(&self, network: &str, index: Index) -> Option<&Arc<MemberConnection>> {
        Some(&self.served(network)?.member_entries.get(&index)?.member)
    }

    pub fn everyone(&self) -> impl Iterator<Item = &Arc<MemberConnection>> {
        self.by_tunnel.values()
    }

    /// Returns the networks that have a member at this relay.
    pub fn occupied(&self) -> impl Iterator<Item = &NetworkConfig> {
        self.networks.values().flatten().filter(|served| !served.member_entries.is_empty()).map(|served| &served.config)
    }

    pub fn members_of(&self, network: &str) -> impl Iterator<Item = &Arc<MemberConnection>> {
        self.served(network)
            .into_iter()
            .flat_map(|served| served.member_entries.values())
            .map(|member_entry| &member_entry.member)
    }

    /// Applies a network's new config, and expels the members that it no longer admits. `None` means that the network
    /// is deleted.
    pub fn set_network(&mut self, name: &str, config: Option<Result<NetworkConfig, Refusal>>) {
        let [old, new] = [self.config(name).ok(), config.iter().flatten().next()]
            .map(|config| config.map(|config| (&config.settings, &config.labels)));
        let has_news = old != new;
        let [old_token, new_token] = [self.config(name).ok(), config.iter().flatten().next()]
            .map(|config| config.map(|config| (config.network_tag, config.token_id.clone())));
        let [old_providers, new_providers] = [self.config(name).ok(), config.iter().flatten().next()]
            .map(|config| config.map(|config| &config.providers));
        let has_provider_news = old_providers != new_providers;
        for member in self.members_of(name).cloned().collect::<Vec<_>>() {
            if has_provider_news && member.admission.login().is_some() {
                member.mailbox.post(Topic::Session);
            }
            let verdict = match &config {
                Some(Ok(config)) => member
                    .review(config)
                    .and_then(|()| self.tunnel_nodes.review_grant(&member.admission, config.allows_egress)),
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
        let Some(config) = config else { return };
        let served = config.map(|config| ServedNetwork {
            config,
            member_entries: old.map(|old| old.member_entries).unwrap_or_default(),
        });
        self.networks.insert(name.to_owned(), served);
        self.credentials.has_changed |= old_token != new_token;
    }

    /// Checks that an admission is still valid under the current settings of its TunnelNode or VPCDevice, and that its session lasts.
    pub fn review(&self, admission: &Admission, now: i64) -> Result<(), Refusal> {
        admission.login().map_or(Ok(()), |login| self.review_login(&admission.network, login, now))?;
        self.tunnel_nodes.review(admission, now)?;
        self.devices.review(admission)?;
        self.tunnel_nodes.review_grant(admission, self.config(&admission.network)?.allows_egress)
    }

    /// Expels the members that their TunnelNodes no longer admit.
    pub fn review_nodes(&mut self, now: i64) {
        let enrolled = self.everyone().filter(|member| member.admission.tunnel_node().is_some());
        let refused = enrolled.filter_map(|member| Some((member.clone(), self.review(&member.admission, now).err()?)));
        for (member, refusal) in refused.collect::<Vec<_>>() {
            self.expel(&member, refusal);
        }
        self.credentials.has_changed = true;
    }

    /// Updates or removes a device, and expels its member if it no longer fits. Returns whether that is a change.
    pub fn set_device(&mut self, name: &str, device: Option<&VPCDevice>, now: i64) -> bool {
        let was_known = self.devices.get(name).is_some();
        if !self.devices.set(name, device, now) {
            return false;
        }
        if !was_known {
            self.note_new_credential();
            return true;
        }
        let member = self.everyone().find(|member| member.admission.device() == Some(name)).cloned();
        if let Some((member, Err(refusal))) = member.map(|it| (it.clone(), self.devices.review(&it.admission))) {
            self.expel(&member, refusal);
        }
        self.credentials.has_changed = true;
        true
    }

    pub fn join(
        &mut self,
        admission: Admission,
        claimed: Claimed,
        binding_key: MacKey,
        (now, unix_time): (Instant, i64),
    ) -> Result<Arc<MemberConnection>, Refusal> {
        // The network or the TunnelNode may have changed while the address was being claimed.
        admission::review(&admission, self.config(&admission.network)?)?;
        self.review(&admission, unix_time)?;
        let index = claimed.index;
        if let Some(earlier) = self.at(&admission.network, index).cloned() {
            let refusal = if earlier.admission.key == admission.key {
                duplicates::displacement(&earlier.admission, &admission)
            } else {
                Reason::AddressChanged.because("its address has passed to another member")
            };
            self.expel(&earlier, refusal);
        }
        let Some(Ok(served)) = self.networks.get_mut(&admission.network) else {
            return Err(admission::unknown_network(&admission.network));
        };
        let session = self.switch.lock().open(admission.network_tag, index, binding_key);
        let Identity { credential, user, pod, .. } = admission.identity();
        let attributes = MemberAttributes {
            credential,
            pod: pod.map(Into::into),
            labels: admission.policy_labels(&self.relay),
            routes: admission.routes.clone(),
            domains: admission.domains.clone(),
            user: user.map(Into::into),
            ready: true,
        };
        let (names, member_info) = (admission.dns_names(), MemberInfo::new(attributes));
        let member = Arc::new(MemberConnection::new(admission, claimed, session));
        served.member_entries.insert(index, MemberEntry { member: member.clone(), follows: HashMap::new() });
        self.by_tunnel.insert(member.tunnel.clone(), member.clone());
        let own_name = names[0].clone();
        let location = Location {
            link: None,
            session,
            key: member.admission.key,
            names,
            addresses: Vec::new(),
            since: now,
            named_since: Some(claimed.named_since),
            generation: 0,
            member_info,
            instance: member.admission.instance,
            credential: Some(
                member.admission.login().map_or_else(|| member.admission.token_id.clone(), Login::announced_id),
            ),
            is_void: false,
        };
        self.set_location(member.member_id(), None, Some(location));
        if self.directory.holder(member.admission.network_tag, &own_name) != Some(index) {
            member.mailbox.post(Topic::NameTaken);
        }
        if !self.unreachable_relays().is_empty() {
            member.mailbox.post(Topic::Unreachable);
        }
        Ok(member)
    }

    /// Marks the member as up, and returns whether that is a change.
    pub fn mark_up(&mut self, member: &MemberConnection, families: Families) -> bool {
        let is_news = self.by_tunnel.contains_key(&member.tunnel) && member.families.set(families).is_ok();
        if let Some(location) = self.directory.local(member.member_id()).filter(|_| is_news).cloned() {
            let addresses = member.prefixes().iter().map(IpNet::network).collect();
            self.set_location(member.member_id(), None, Some(Location { addresses, ..location }));
        }
        is_news
    }

    /// Makes this the member's active connection, which gets its packets and network updates.
    pub fn choose(&mut self, member: &MemberConnection, generation: u64, over_websocket: bool) {
        if let Some(location) =
            self.directory.local(member.member_id()).filter(|location| location.session == member.session).cloned()
        {
            self.carry(member, over_websocket);
            member.is_detour.store(false, Relaxed);
            self.set_location(member.member_id(), None, Some(Location { generation, ..location }));
            member.mailbox.subscribe();
        }
    }

    pub fn carry(&self, member: &MemberConnection, over_websocket: bool) {
        self.switch.lock().carry(member.session, over_websocket.then(|| member.spool.clone()));
    }

    /// Records the member's readiness if it is a router. Other relays do not need the readiness of any other member.
    pub fn take_state(&mut self, member: &MemberConnection, state: MemberState) {
        self.edit_attributes(member, |attributes| {
            attributes.ready = !attributes.is_router() || state.ready && !state.terminating
        });
    }

    /// Records the labels that somebody has added to a Tunnel, because policies match on them, as services do.
    pub fn take_labels(&mut self, tunnel: &str, found: &Labels) {
        let Some(member) = self.by_tunnel(tunnel) else { return };
        let given = member.admission.policy_labels(&self.relay);
        let is_added = |key: &String| !given.contains_key(key) && key != labels::ROLE && key != labels::AGENT_NAME;
        let added = found.iter().filter(|(key, _)| is_added(key)).take(MAX_ADDED_LABELS);
        let added: Vec<_> = added.map(|(key, value)| (key.clone(), value.clone())).collect();
        self.edit_attributes(&member, |attributes| attributes.labels = given.into_iter().chain(added).collect());
    }

    fn edit_attributes(&mut self, member: &MemberConnection, edit: impl FnOnce(&mut MemberAttributes)) {
        let Some(location) =
            self.directory.local(member.member_id()).filter(|location| location.session == member.session)
        else {
            return;
        };
        let mut attributes = location.member_info.attributes.clone();
        edit(&mut attributes);
        if attributes != location.member_info.attributes {
            self.set_location(
                member.member_id(),
                None,
                Some(Location { member_info: MemberInfo::new(attributes), ..location.clone() }),
            );
        }
    }

    pub fn stand_by(&mut self, member: &MemberConnection) {
        member.mailbox.unsubscribe();
        let follows = self
            .member_entry_of(member)
            .map(|member_entry| std::mem::take(&mut member_entry.follows))
            .unwrap_or_default();
        follows.into_keys().for_each(|index| self.unfollow(member, index));
    }

    /// Records or removes a connection at this relay, or at the one behind `link`, and notifies the affected members
    /// and relays.
    pub fn set_location(&mut self, member_id: MemberId, link: Option<LinkId>, mut location: Option<Location>) {
        location.iter_mut().for_each(|location| self.judge(member_id, location));
        let name = location.as_ref().and_then(|location| location.names.first().cloned());
        self.amend(member_id, name, |directory| directory.set(member_id, link, location));
        self.relays.announce(link, || News::Changed(member_id));
    }

    /// Removes a connection because the link to its relay has failed. The member may not have meant to leave, so its
    /// names are reserved.
    pub fn lose_location(&mut self, member_id: MemberId, link: LinkId, now: Instant) {
        let lost = self.directory.at(member_id).find(|location| location.link == Some(link));
        let lost = lost.filter(|_| !self.directory.is_revoked(member_id, Some(link)));
        let claim = lost.and_then(|location| Some((location.names.clone(), location.named_since?)));
        self.amend(member_id, None, |directory| {
            directory.set(member_id, Some(link), None);
            claim.inspect(|(names, named_since)| directory.reserve(member_id, names, *named_since, now));
        });
    }

    /// Reserves the names in all claims. A relay that has just started does not yet know which members are still there.
    pub fn reserve_names<'a>(&mut self, claims: impl Iterator<Item = &'a AddressClaim>, now: Instant) {
        for AddressClaim { spec, .. } in claims.filter(|claim| !claim.spec.revoked) {
            if let Some((member_id, named_since)) = self.member_id_of(spec).zip(spec.named_since.as_ref()) {
                self.directory.reserve(member_id, &spec.names, named_since.0, now);
            }
        }
    }

    pub fn expire(&mut self, now: Instant) {
        self.last_expiry = now;
        self.revocations.retain(|_, since| now.duration_since(*since) < REVOCATION_MEMORY);
        for member_id in self.directory.expired_reservations(now) {
            self.amend(member_id, None, |directory| directory.release(member_id));
        }
    }

    /// Applies `change` to the directory, and then updates the switch and notifies the affected members. `new_name` is
    /// a name that the change may give to the member.
    fn amend(&mut self, member_id: MemberId, new_name: Option<String>, change: impl FnOnce(&mut Directory)) {
        let summary = |location: &Location| (location.key, location.member_info.clone());
        let before = self.directory.current(member_id).map(summary);
        let known_as = self.directory.current(member_id).map(Known::at);
        // A router is listed under a `.member` name only while it holds that name, so changes of holder are announced.
        let names =
            self.directory.names(member_id).cloned().chain(new_name).filter(|name| name.ends_with(MEMBER_SUBDOMAIN));
        let holders: Vec<_> = names.map(|name| (self.directory.holder(member_id.0, &name), name)).collect();
        change(&mut self.directory);
        self.review_instances(member_id);
        for (old, name) in holders {
            let new = self.directory.holder(member_id.0, &name);
            let routers =
                [old, new].into_iter().flatten().filter(|index| self.routers.contains(&(member_id.0, *index)));
            routers.filter(|_| old != new).for_each(|index| self.announce_router((member_id.0, index)));
        }
        let ranked = self.directory.ranked(member_id);
        let after = ranked.first().copied().map(summary);
        let [key_before, key] = [&before, &after].map(|side| side.as_ref().map(|(key, _)| *key));
        let same = ranked.iter().filter(|location| Some(location.key) == key);
        let elsewhere = same.map_while(|location| Some((location.link?, location.session))).collect();
        self.switch.lock().redirect(member_id.0, member_id.1, elsewhere);
        self.note_change(member_id, known_as);
        if key != key_before {
            if key.is_some() {
                self.revocations.remove(&member_id);
            }
            for follower in self.followers.remove(&member_id).unwrap_or_default().into_values() {
                self.member_entry_of(&follower).map(|member_entry| member_entry.follows.remove(&member_id.1));
                follower.mailbox.post(Topic::Peer(member_id.1));
            }
        }
        let [old, new] = [before, after].map(|side| side.map(|(_, member_info)| member_info));
        if old.as_ref().map(|old| &old.attributes) != new.as_ref().map(|new| &new.attributes) {
            self.spread(member_id, old, new);
        }
    }

    /// Notifies the members whose routes or access may be affected by a member's new attributes.
    fn spread(&mut self, member_id: MemberId, old: Option<Arc<MemberInfo>>, new: Option<Arc<MemberInfo>>) {
        let is_router = new.as_ref().is_some_and(|new| new.attributes.is_router());
        let was_router = if is_router { !self.routers.insert(member_id) } else { self.routers.remove(&member_id) };
        if is_router || was_router {
            self.announce_router(member_id);
        }
        let Some(served) = self.served_network(member_id.0) else { return };
        if served.config.is_closed {
            let followers = self.followers.get(&member_id).into_iter().flat_map(HashMap::values);
            followers.for_each(|follower| follower.mailbox.post(Topic::Review(member_id.1)));
            served
                .member_entries
                .get(&member_id.1)
                .inspect(|member_entry| member_entry.member.mailbox.post(Topic::Access));
            old.into_iter().chain(new).for_each(|member_info| self.backlog.note_member(member_info));
        }
    }

    fn announce_router(&self, (network_tag, index): MemberId) {
        let members = self
            .served_network(network_tag)
            .into_iter()
            .flat_map(|served| served.member_entries.values())
            .map(|member_entry| &member_entry.member);
        members
            .filter(|member| member.admission.uses_routers)
            .for_each(|user| user.mailbox.post_change(Change::Router(index)));
    }

    pub fn routers(&self, network_tag: NetworkTag) -> impl Iterator<Item = Index> {
        self.routers
            .range((network_tag, Index::NONE)..)
            .take_while(move |member_id| member_id.0 == network_tag)
            .map(|member_id| member_id.1)
    }

    /// Stops the member's traffic at once. Its connection closes after the refusal has been sent.
    pub fn expel(&mut self, member: &MemberConnection, refusal: Refusal) {
        // Narrowing a grant until it excludes the member also counts as a revocation.
        let is_revoked = matches!(
            refusal.reason,
            Reason::Revoked | Reason::SessionEnded | Reason::BadCredential | Reason::NotAllowed
        );
        if is_revoked && self.by_tunnel.contains_key(&member.tunnel) {
            self.revoke(member.member_id(), member.admission.key);
        }
        self.leave(member);
        member.mailbox.close(refusal);
    }

    pub fn leave(&mut self, member: &MemberConnection) {
        if self.by_tunnel.remove(&member.tunnel).is_none() {
            return;
        }
        let Some(Ok(served)) = self.networks.get_mut(&member.admission.network) else { return };
        self.switch.lock().close(member.admission.network_tag, member.index);
        let follows =
            served.member_entries.remove(&member.index).map(|member_entry| member_entry.follows).unwrap_or_default();
        follows.into_keys().for_each(|index| self.unfollow(member, index));
        self.set_location(member.member_id(), None, None);
    }

    /// Subscribes the member to a peer's changes and departure. Returns whether `digest` differs from the last one, or
    /// `None` if the member has left or already follows `MAX_PEERS` others.
    pub fn follow(&mut self, member: &MemberConnection, index: Index, digest: u64) -> Option<bool> {
        let member_entry = self.member_entry_of(member).filter(|member_entry| {
            member_entry.follows.len() < MAX_PEERS || member_entry.follows.contains_key(&index)
        })?;
        let (is_news, follower) =
            (member_entry.follows.insert(index, digest) != Some(digest), member_entry.member.clone());
        self.followers.entry((member.admission.network_tag, index)).or_default().insert(member.session, follower);
        Some(is_news)
    }

    pub fn followed_by(&mut self, member: &MemberConnection) -> Vec<Index> {
        self.member_entry_of(member)
            .map(|member_entry| member_entry.follows.keys().copied().collect())
            .unwrap_or_default()
    }

    pub fn is_following(&self, member: &MemberConnection, index: Index) -> bool {
        self.followers
            .get(&(member.admission.network_tag, index))
            .is_some_and(|followers| followers.contains_key(&member.session))
    }

    pub fn unfollow(&mut self, member: &MemberConnection, index: Index) {
        self.member_entry_of(member).map(|member_entry| member_entry.follows.remove(&index));
        if let Entry::Occupied(mut followers) = self.followers.entry((member.admission.network_tag, index)) {
            followers.get_mut().remove(&member.session);
            if followers.get().is_empty() {
                followers.remove();
            }
        }
    }

    /// Returns the holder of a name, which is relative to the domain of the member's own network.
    pub fn resolve(&self, member: &MemberConnection, name: &str) -> Option<&Location> {
        let network_tag = member.admission.network_tag;
        let holder =
            self.directory.holder(network_tag, name).filter(|_| self.by_tunnel.contains_key(&member.tunnel))?;
        self.directory.current((network_tag, holder))
    }

    /// Returns the first name that resolves to the member at this address.
    pub fn name_at(&self, asker: &MemberConnection, address: IpAddr) -> Option<&String> {
        let (network_tag, index) = (asker.admission.network_tag, asker.admission.ranges.owner_of(address)?);
        let names = &self.directory.current((network_tag, index))?.names;
        names.iter().find(|name| self.directory.holder(network_tag, name) == Some(index))
    }

    fn member_id_of(&self, claim: &AddressClaimSpec) -> Option<MemberId> {
        let config = self.config(claim.holder.network.as_ref()?).ok()?;
        Some((config.network_tag, claim.index?)).filter(|_| config.ranges.prefix.id() == claim.network_id)
    }

    fn member_at(&self, (network_tag, index): MemberId) -> Option<Arc<MemberConnection>> {
        Some(self.served_network(network_tag)?.member_entries.get(&index)?.member.clone())
    }

    fn served_network(&self, network_tag: NetworkTag) -> Option<&ServedNetwork> {
        self.networks.values().flatten().find(|served| served.config.network_tag == network_tag)
    }

    fn served(&self, network: &str) -> Option<&ServedNetwork> {
        self.networks.get(network)?.as_ref().ok()
    }

    /// Returns `None` for an expelled member, whose connection may linger for a moment.
    fn member_entry_of(&mut self, member: &MemberConnection) -> Option<&mut MemberEntry> {
        self.by_tunnel.get(&member.tunnel)?;
        self.networks.get_mut(&member.admission.network)?.as_mut().ok()?.member_entries.get_mut(&member.index)
    }
}
