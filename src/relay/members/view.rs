//! Renders a member's mailbox as messages. Each is built from the caches just before it is sent, so it is up to date.
//!
//! In a closed network, a member sees only what policies connect it to. It does not even learn the names of the rest.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use ipnet::IpNet;
use kube::ResourceExt;
use vpc_k8s::{index::Key, objects::Readable, slices};
use vpc_policy::{PolicySet, Profile};
use vpc_protocol::{
    access::{Access, MAX_RULES, RULES_PER_MESSAGE, Rule, protocol_number},
    control::{RECORDS_PER_MESSAGE, ToAgent},
    envoy::Caller,
    services::{Router, Service, Slice},
};
use vpc_types::{address::Index, labels, names::MEMBER_SUBDOMAIN};

use super::{
    directory::Location,
    feed::Feed,
    listing::{describe, published, relays_for},
    mailbox::{Change, Mail, Topic},
    member::MemberConnection,
    revocation,
    roster::Roster,
};

/// Policies may split a router's wildcard into many names, and its message must stay within the limit.
const MAX_LISTED_DOMAINS: usize = 200;

pub enum Item {
    Topic(Topic),
    Reset,
    Change(Change),
    Synced,
}

pub enum Hidden {
    Member,
    Service(String),
}

pub struct View<'a> {
    feed: &'a Feed,
    member: &'a MemberConnection,
    /// In a closed network, this holds a digest of each service, slice and router that the member has been sent.
    shown: Option<HashMap<Change, u64>>,
    /// Whether changes have been withheld since the network was closed, so that the member needs a new snapshot.
    owes_snapshot: bool,
    hasher: RandomState,
}

/// The policies of a closed network, and which of them match the member that receives the messages.
struct Viewer {
    policy_set: Arc<PolicySet>,
    own: Arc<Profile>,
}

impl Viewer {
    fn profile(&self, location: &Location) -> Arc<Profile> {
        location.member_info.profile(&self.policy_set)
    }
}

impl<'a> View<'a> {
    pub fn new(feed: &'a Feed, member: &'a MemberConnection) -> Self {
        Self { feed, member, shown: None, owes_snapshot: false, hasher: RandomState::new() }
    }

    /// Expands the mail into the items to send, in order.
    pub fn sort(&mut self, Mail { mut topics, mut snapshot, mut changes }: Mail) -> Vec<Item> {
        let (feed, admission) = (self.feed, &self.member.admission);
        let is_closed = self.is_closed(&feed.roster.lock());
        // `Topic::Access` arrives shortly after a network is closed, so that policies applied with that change are
        // known.
        let is_due = topics.remove(&Topic::Access);
        if is_due {
            topics.extend(feed.roster.lock().followed_by(self.member).into_iter().map(Topic::Review));
        }
        snapshot |= is_due && (self.owes_snapshot || is_closed != self.shown.is_some());
        if snapshot {
            (self.shown, self.owes_snapshot) = (is_closed.then(HashMap::new), false);
        }
        if snapshot || is_due && is_closed {
            let network = Key::Network(admission.network.clone());
            changes.extend(feed.slices.by(&network).iter().map(|slice| Change::Slice(slice.name_any())));
            let services = feed.services.by(&network);
            changes.extend(services.iter().filter(|s| published(s).is_some()).map(|s| Change::Service(s.name_any())));
            changes.extend(
                feed.roster
                    .lock()
                    .routers(admission.network_tag)
                    .filter(|_| admission.uses_routers)
                    .map(Change::Router),
            );
        } else if is_closed {
            changes.extend(changes.iter().flat_map(|change| self.depending_on(change)).collect::<Vec<_>>());
        }
        let (topics, changes) = (topics.into_iter().map(Item::Topic), changes.into_iter().map(Item::Change));
        topics.chain(snapshot.then_some(Item::Reset)).chain(changes).chain(snapshot.then_some(Item::Synced)).collect()
    }

    pub fn render(&mut self, item: Item) -> Vec<ToAgent> {
        match item {
            Item::Topic(Topic::Peer(index)) => self.peer(index, true),
            Item::Topic(Topic::Review(index)) => self.peer(index, false),
            Item::Topic(Topic::Network) => self.settings(),
            Item::Topic(topic) => self.topic(topic).into_iter().collect(),
            Item::Reset => vec![ToAgent::Reset],
            Item::Change(change) => {
                let message = self.change(change);
                let is_revealing = match &message {
                    Some(ToAgent::Service { name, .. } | ToAgent::ServiceGone { name }) => self.has_record(Some(name)),
                    _ => false,
                };
                message.into_iter().chain(is_revealing.then(|| self.settings()).into_iter().flatten()).collect()
            }
            Item::Synced => {
                self.has_record(None).then(|| self.settings()).into_iter().flatten().chain([ToAgent::Synced]).collect()
            }
        }
    }

    /// Returns whether the network has a record for this service while it is closed, or for any service.
    fn has_record(&self, service: Option<&String>) -> bool {
        let roster = self.feed.roster.lock();
        let Ok(config) = roster.config(&self.member.admission.network) else { return false };
        let mut named = config.settings.records.iter().filter_map(|record| record.service.as_ref());
        named.any(|name| service.is_none_or(|service| config.is_closed && service == name))
    }

    /// Returns the DNS settings, without the names of the services that the member may not know.
    fn settings(&self) -> Vec<ToAgent> {
        let roster = self.feed.roster.lock();
        let Ok(config) = roster.config(&self.member.admission.network) else { return Vec::new() };
        let (mut settings, viewer) = (config.settings.clone(), self.viewer(&roster));
        let mut records = std::mem::take(&mut settings.records);
        for record in records.iter_mut().filter(|_| viewer.is_some()) {
            record.service.take_if(|name| self.service(name, viewer.as_ref(), &roster).is_none());
        }
        let batches = records.chunks(RECORDS_PER_MESSAGE).map(|batch| ToAgent::Records { records: batch.into() });
        batches.chain([ToAgent::Network(settings)]).collect()
    }

    fn depending_on(&self, change: &Change) -> Vec<Change> {
        let slices = &self.feed.slices;
        match change {
            Change::Slice(name) => {
                slices.get(name).and_then(|slice| slices::service_of(&slice)).map(Change::Service).into_iter().collect()
            }
            Change::Service(name) => {
                slices.by(&Key::Service(name.clone())).iter().map(|slice| Change::Slice(slice.name_any())).collect()
            }
            Change::Router(_) => Vec::new(),
        }
    }

    /// Treats a missing network as closed, so that its members are shown nothing until they are expelled.
    fn is_closed(&self, roster: &Roster) -> bool {
        roster.config(&self.member.admission.network).map_or(true, |config| config.is_closed)
    }

    /// Returns `None` in an open network.
    fn viewer(&self, roster: &Roster) -> Option<Viewer> {
        let policy_set = self.is_closed(roster).then(|| self.feed.access.policy_set(&self.member.admission.network))?;
        let location = roster
            .directory()
            .local(self.member.member_id())
            .filter(|location| location.session == self.member.session);
        Some(Viewer {
            own: location.map(|location| location.member_info.profile(&policy_set)).unwrap_or_default(),
            policy_set,
        })
    }

    fn topic(&self, topic: Topic) -> Option<ToAgent> {
        let (feed, admission) = (self.feed, &self.member.admission);
        Some(match topic {
            Topic::Trust => {
                let identity = feed.identity.borrow();
                let identity = identity.as_ref()?;
                ToAgent::Trust { bundle: identity.bundle.clone(), generation: identity.tls.anchors.generation }
            }
            Topic::Relays => {
                let labels = feed.roster.lock().config(&admission.network).ok()?.labels.clone();
                ToAgent::Relays { relays: relays_for(admission.key.seed(), &feed.relays.all(), &labels) }
            }
            Topic::Unreachable => ToAgent::Unreachable { relays: feed.roster.lock().unreachable_relays().to_vec() },
            Topic::Drain => ToAgent::Drain,
            Topic::FlowsWritten(number) => ToAgent::FlowsWritten { number },
            Topic::Session => {
                let providers = feed.roster.lock().config(&admission.network).ok()?.providers.clone();
                ToAgent::Session(self.member.login_state(&providers, chrono::Utc::now().timestamp())?)
            }
            Topic::Observed(address) => ToAgent::Observed { address },
            Topic::Probe { id, to } => ToAgent::Probe { id, to },
            Topic::NameTaken => ToAgent::Notice {
                message: format!(
                    "another member holds the name {}, so it does not lead here: pass another --name",
                    admission.name
                ),
            },
            Topic::Resolve { id, name } => {
                let roster = feed.roster.lock();
                let is_known = |location: &&Location| {
                    location.key == admission.key
                        || self.viewer(&roster).is_none_or(|viewer| viewer.own.knows(&viewer.profile(location)))
                };
                let held = name.parse().ok().and_then(|address| roster.name_at(self.member, address));
                let location = roster.resolve(self.member, held.unwrap_or(&name)).filter(is_known);
                let addresses = location.map(|location| location.addresses.clone()).unwrap_or_default();
                let caller = name.parse().ok().and_then(|address| self.caller_at(address, &roster)).map(Box::new);
                ToAgent::Resolved { id, addresses, name: held.filter(|_| location.is_some()).cloned(), caller }
            }
            Topic::Network | Topic::Access | Topic::Peer(_) | Topic::Review(_) => return None,
        })
    }

    /// Describes the member at an address, if this one is a Proxy's pod that may know it.
    fn caller_at(&self, address: IpAddr, roster: &Roster) -> Option<Caller> {
        let admission = &self.member.admission;
        let (proxy, domain) =
            (labels::proxy_of(&admission.labels)?, &roster.config(&admission.network).ok()?.settings.domain);
        let location = roster.directory().current((admission.network_tag, admission.ranges.owner_of(address)?))?;
        let backends =
            self.viewer(roster).map(|viewer| viewer.policy_set.backends_for(&viewer.profile(location), proxy));
        let name = roster.name_at(self.member, address).map_or(address.to_string(), |name| format!("{name}.{domain}"));
        let user = location.member_info.attributes.user.as_deref().map(str::to_owned);
        backends.as_ref().is_none_or(|backends| backends.iter().any(|(_, is_allowed)| *is_allowed)).then_some(Caller {
            name,
            user,
            backends,
        })
    }

    /// Returns the messages that describe a peer. Unless `is_asked`, there are none except for a change to a followed
    /// peer.
    fn peer(&self, index: Index, is_asked: bool) -> Vec<ToAgent> {
        let (member, mut roster) = (self.member, self.feed.roster.lock());
        if !is_asked && !roster.is_following(member, index) {
            return Vec::new();
        }
        let viewer = self.viewer(&roster);
        let deny = |to: &str| {
            is_asked
                .then(|| self.feed.access.note_denial(&member.admission.network, &member.admission.dns_names()[0], to));
            vec![ToAgent::PeerGone { index, denied: true }]
        };
        let gone = || vec![ToAgent::PeerGone { index, denied: false }];
        let Some(location) = roster.directory().current((member.admission.network_tag, index)) else {
            if revocation::is_revoked(self.feed, &roster, &member.admission, index) {
                return vec![ToAgent::PeerGone { index, denied: true }];
            }
            return viewer
                .and_then(|viewer| self.hidden_service_at(index, &viewer, &roster))
                .map_or_else(gone, |name| deny(&format!("VPCService {name}")));
        };
        let (key, name) = (location.key, location.names.first().cloned().unwrap_or_default());
        let access = viewer.map(|viewer| {
            let other = viewer.profile(location);
            let mut access = Access { inbound: viewer.own.rules_for(&other), outbound: viewer.own.rules_at(&other) };
            [&mut access.inbound, &mut access.outbound].into_iter().for_each(|rules| rules.truncate(MAX_RULES / 2));
            access
        });
        if access.as_ref().is_some_and(|access| access.is_empty()) {
            roster.unfollow(member, index);
            return deny(&name);
        }
        match roster.follow(member, index, self.hasher.hash_one(&access)) {
            None => gone(),
            Some(false) if !is_asked => Vec::new(),
            Some(_) => {
                let peer = ToAgent::Peer { index, key, name, rules: access.as_ref().map(Access::len) };
                let Access { inbound, outbound } = access.unwrap_or_default();
                let inbound = inbound
                    .chunks(RULES_PER_MESSAGE)
                    .map(|rules| Access { inbound: rules.into(), outbound: Vec::new() });
                let outbound = outbound
                    .chunks(RULES_PER_MESSAGE)
                    .map(|rules| Access { inbound: Vec::new(), outbound: rules.into() });
                inbound.chain(outbound).map(ToAgent::Rules).chain([peer]).collect()
            }
        }
    }

    /// Returns what policies keep from the member at this index, if anything.
    pub fn hidden_at(&self, index: Index, roster: &Roster) -> Option<Hidden> {
        let viewer = self.viewer(roster)?;
        match roster.directory().current((self.member.admission.network_tag, index)) {
            Some(location) => (!viewer.own.knows(&viewer.profile(location))).then_some(Hidden::Member),
            None => self.hidden_service_at(index, &viewer, roster).map(Hidden::Service),
        }
    }

    /// Returns the service that has a VIP at `index`, if policies hide it from the member. Such a member has no rule
    /// for the VIP, and so looks it up as if it were a peer's address.
    fn hidden_service_at(&self, index: Index, viewer: &Viewer, roster: &Roster) -> Option<String> {
        let admission = &self.member.admission;
        let services = self.feed.services.by(&Key::Network(admission.network.clone()));
        let name = services
            .iter()
            .find(|s| {
                s.readable()
                    .is_some_and(|service| service.vips().any(|vip| admission.ranges.owner_of(vip) == Some(index)))
            })?
            .name_any();
        self.service(&name, Some(viewer), roster).is_none().then_some(name)
    }

    fn change(&mut self, change: Change) -> Option<ToAgent> {
        let roster = self.feed.roster.lock();
        let viewer = self.viewer(&roster);
        // In an open network the agent's active relay lists every service and endpoint, so a second list could only be stale.
        if viewer.is_none() && self.member.is_detour.load(Relaxed) && !matches!(change, Change::Router(_)) {
            return None;
        }
        let present = match &change {
            Change::Service(name) => self
                .service(name, viewer.as_ref(), &roster)
                .map(|service| ToAgent::Service { name: name.clone(), service }),
            Change::Slice(name) => {
                self.slice(name, viewer.as_ref(), &roster).map(|slice| ToAgent::Slice { name: name.clone(), slice })
            }
            Change::Router(index) => {
                self.router(*index, viewer.as_ref(), &roster).map(|router| ToAgent::Router { index: *index, router })
            }
        };
        drop(roster);
        let is_news = match (&mut self.shown, &present) {
            (Some(shown), Some(message)) => {
                let digest = self.hasher.hash_one(serde_json::to_vec(message).ok());
                shown.insert(change.clone(), digest) != Some(digest)
            }
            (Some(shown), None) => shown.remove(&change).is_some(),
            (None, _) => {
                self.owes_snapshot |= viewer.is_some();
                viewer.is_none()
            }
        };
        let gone = || match change {
            Change::Service(name) => ToAgent::ServiceGone { name },
            Change::Slice(name) => ToAgent::SliceGone { name },
            Change::Router(index) => ToAgent::RouterGone { index },
        };
        is_news.then(|| present.unwrap_or_else(gone))
    }

    fn service(&self, name: &str, viewer: Option<&Viewer>, roster: &Roster) -> Option<Service> {
        let stored = self.feed.services.get(name)?;
        let (_, service) = published(&stored).filter(|(network, _)| *network == self.member.admission.network)?;
        let has_endpoint = || {
            let slices = self.feed.slices.by(&Key::Service(name.to_owned()));
            slices.iter().any(|slice| self.slice(&slice.name_any(), viewer, roster).is_some())
        };
        viewer
            .is_none_or(|viewer| viewer.policy_set.names_service(&viewer.own, name) || has_endpoint())
            .then_some(service)
    }

    fn slice(&self, name: &str, viewer: Option<&Viewer>, roster: &Roster) -> Option<Slice> {
        let admission = &self.member.admission;
        let stored =
            self.feed.slices.get(name).filter(|slice| slices::network_of(slice) == Some(&admission.network))?;
        let mut slice = describe(slices::service_of(&stored)?, stored.readable()?);
        let Some(viewer) = viewer else { return Some(slice) };
        let ports: Vec<_> =
            slice.ports.iter().filter_map(|port| Some((protocol_number(&port.protocol)?, port.port))).collect();
        let serves = |rule: &Rule| {
            rule.to.is_none() && ports.is_empty()
                || ports.iter().any(|(protocol, port)| rule.allows(None, *protocol, *port))
        };
        let is_reached = |index| {
            let location = || roster.directory().current((admission.network_tag, index));
            index == self.member.index
                || location().is_some_and(|location| viewer.own.has_rule_at(&viewer.profile(location), serves))
        };
        slice.endpoints.retain(|endpoint| admission.ranges.owner_of(endpoint.address).is_some_and(is_reached));
        Some(slice).filter(|slice| !slice.endpoints.is_empty())
    }

    fn router(&self, index: Index, viewer: Option<&Viewer>, roster: &Roster) -> Option<Router> {
        let (network_tag, directory) = (self.member.admission.network_tag, roster.directory());
        let location = directory.current((network_tag, index)).filter(|_| index != self.member.index)?;
        // All machines of a TunnelNode share its name, but a `.member` name is listed only for its holder.
        let has =
            |name: &&String| !name.ends_with(MEMBER_SUBDOMAIN) || directory.holder(network_tag, name) == Some(index);
        let attributes = &location.member_info.attributes;
        let is_reached =
            |route: &&IpNet| viewer.is_none_or(|viewer| viewer.own.may_use(&viewer.profile(location), **route));
        let routes: Vec<_> = attributes.routes.iter().filter(is_reached).copied().collect();
        let domains = viewer.map_or(attributes.domains.clone(), |viewer| {
            viewer.own.domains_at(&viewer.profile(location)).into_iter().take(MAX_LISTED_DOMAINS).collect()
        });
        (!routes.is_empty() || !domains.is_empty()).then(|| Router {
            domains,
            names: location.names.iter().filter(has).cloned().collect(),
            routes,
            ready: attributes.ready,
        })
    }
}
