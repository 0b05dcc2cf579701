//! Checks a report against what the relay knows, and adds who was at its ends and which policies allow it. It does no I/O.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use kube::ResourceExt;
use vpc_api::{proxy::ManagedProxy, service::VPCService};
use vpc_policy::PolicySet;
use vpc_protocol::{
    access::{Rule, SCTP, TCP, UDP, protocol_name},
    audit::{Bytes, Claimed, End, Flow, Identity, Reporter, Role, Verdict},
    envoy::backend_id,
    flows::{Onward, Phase, Report},
};
use vpc_types::{
    address::{Index, Ranges},
    domain::digests_of,
    key::PublicKey,
    labels,
    names::is_dns_name,
    scope::{EXIT_RESOLVERS, is_private},
    synthetic::{self, Block},
};

use crate::members::roster::{History, Known};

/// A report cannot date a connection further back than this.
const MAX_AGE: Duration = Duration::from_secs(10 * 365 * 86_400);
/// An event names at most this many policies, and as many services.
const MAX_NAMES: usize = 32;

pub struct Network<'a> {
    pub name: &'a str,
    pub ranges: Ranges,
    /// This is `None` in an open network.
    pub policy_set: Option<Arc<PolicySet>>,
    pub services: Vec<&'a VPCService>,
    pub proxies: &'a [ManagedProxy],
}

/// The member at the other end from the reporter.
pub enum Peer {
    Known(History),
    /// The relay has not seen the member, but its address is claimed for this key.
    Claimant(PublicKey),
    Unknown(Option<PublicKey>),
}

/// Stamps the reports of one batch.
pub struct Stamper<'a> {
    network: &'a Network<'a>,
    index: Index,
    own: &'a Known,
    /// Most of a batch's reports differ only in what `stamp` fills in.
    described: HashMap<Likeness, Option<Flow>>,
}

/// All of a report that `describe` reads.
#[derive(PartialEq, Eq, Hash)]
struct Likeness {
    peer: (Index, Option<PublicKey>),
    /// Which record of the peer's `History` applies.
    record: usize,
    inbound: bool,
    verdict: Verdict,
    protocol: u8,
    source: IpAddr,
    destination: SocketAddr,
    onward: Option<Box<Onward>>,
}

impl Network<'_> {
    /// Describes a member by its IPv4 address, if it has one.
    pub fn member_at(&self, index: Index, known: Option<&Known>) -> End {
        let address = self.ranges.prefixes_of(index).last().map(|prefix| prefix.network());
        End { address, ..known.map(end_of).unwrap_or_default() }
    }

    /// Returns whether a member could have a connection at this address, as its own or as a router.
    fn may_be_at(&self, index: Index, member: &Known, address: IpAddr) -> bool {
        let attributes = &member.info.attributes;
        self.ranges.owner_of(address) == Some(index)
            || self.ranges.is_routable(address) && attributes.routes.iter().any(|route| route.contains(&address))
            || !attributes.domains.is_empty() && Block::of(self.ranges, index).contains(address)
    }

    /// Returns the services that lead to this member, or that do so at this protocol and port.
    fn services_at(&self, member: &Known, port: Option<(u8, u16)>) -> Vec<String> {
        let labels = &member.info.attributes.labels;
        let leads_there = |service: &&&VPCService| {
            let has_port = |(protocol, number)| {
                service
                    .ports()
                    .iter()
                    .any(|port| protocol_name(protocol) == Some(&port.protocol) && port.target_port == number)
            };
            match service.spec.service_ref {
                Some(_) => labels::is_gateway(labels) && port.is_some_and(has_port),
                None => service.selects(labels) && (!service.wants_vips() || port.is_none_or(has_port)),
            }
        };
        first_names(self.services.iter().filter(leads_there).map(|service| service.name_any()))
    }

    fn service_with_vip(&self, address: IpAddr) -> Option<String> {
        self.services.iter().find(|service| service.vips().any(|vip| vip == address)).map(|service| service.name_any())
    }
}

impl<'a> Stamper<'a> {
    pub fn new(network: &'a Network<'a>, index: Index, own: &'a Known) -> Self {
        Self { network, index, own, described: HashMap::new() }
    }

    /// Returns `None` for a report that this member cannot have made truthfully.
    pub fn stamp(&mut self, report: &Report, peer: &Peer, now: Timestamp) -> Option<&Flow> {
        let verdict = match report.phase {
            Phase::Start | Phase::Update | Phase::End => Verdict::Allowed,
            Phase::Attempt => Verdict::Denied,
            Phase::Lookup => return None,
        };
        let &Report { inbound, protocol, source, destination, sent, received, .. } = report;
        let (has_ports, onward) = ([TCP, UDP, SCTP].contains(&protocol), report.onward.clone());
        let destination = if has_ports { destination } else { (destination.ip(), 0).into() };
        let (record, known) = match peer {
            Peer::Known(history) => Some(history.at_age(Duration::from_millis(report.age_millis))),
            _ => None,
        }
        .unzip();
        let like = Likeness {
            peer: (report.peer, report.key),
            record: record.unwrap_or(0),
            inbound,
            verdict,
            protocol,
            source: source.ip(),
            destination,
            onward,
        };
        let first = if self.described.contains_key(&like) { None } else { self.describe(&like, peer, known, now) };
        let flow = self.described.entry(like).or_insert(first).as_mut()?;
        let ago = |millis| now - Duration::from_millis(millis).min(MAX_AGE);
        // The index keeps a member from passing its reports off as updates of another's.
        flow.id = Some(format!("{:x}-{:016x}", self.index.get(), report.id));
        (flow.phase, flow.bytes, flow.from.port) =
            (report.phase, Bytes { sent, received }, has_ports.then_some(source.port()));
        (flow.started, flow.last_seen) = (to_millis(ago(report.age_millis)), to_millis(ago(report.idle_millis)));
        Some(flow)
    }

    /// Describes the refusal of a peer, or of the `service` whose virtual IP is at that index.
    pub fn refused_lookup(
        &self,
        (index, peer): (Index, Option<&Known>),
        service: Option<String>,
        calls: bool,
        now: Timestamp,
    ) -> Flow {
        let (own, other) = (self.network.member_at(self.index, Some(self.own)), self.network.member_at(index, peer));
        // Only the member says who has sent first, so that case counts as its unverified report.
        let (from, to, callee, role) = match calls && peer.is_some() {
            true => (other, own, Some(self.own), Role::Receiver),
            false => (own, other, peer, Role::Relay),
        };
        let services = service.map(|name| vec![name]).or(callee.map(|callee| self.network.services_at(callee, None)));
        Flow {
            from,
            to,
            services: services.unwrap_or_default(),
            verified: role == Role::Relay,
            ..self.blank(Verdict::Denied, role, now)
        }
    }

    fn blank(&self, verdict: Verdict, role: Role, now: Timestamp) -> Flow {
        let (id, policies, protocol, from, to, via, services, bytes) = Default::default();
        Flow {
            network: self.network.name.to_owned(),
            id,
            phase: Phase::Lookup,
            verdict,
            policies,
            protocol,
            from,
            to,
            via,
            services,
            bytes,
            started: to_millis(now),
            last_seen: to_millis(now),
            reporter: Reporter { role, key: (role != Role::Relay).then_some(self.own.key) },
            verified: role != Role::Sender,
        }
    }

    fn describe(&self, like: &Likeness, peer: &Peer, known: Option<&Known>, now: Timestamp) -> Option<Flow> {
        let (network, &Likeness { peer: (peer_index, _), inbound, verdict, protocol, source, destination, .. }) =
            (self.network, like);
        let (local, remote) = if inbound { (destination.ip(), source) } else { (source, destination.ip()) };
        let is_peers = network.ranges.owner_of(remote) == Some(peer_index)
            || !network.ranges.contains(remote)
                && known.is_none_or(|known| network.may_be_at(peer_index, known, remote));
        if !network.may_be_at(self.index, self.own, local)
            || !is_peers
            || !like.onward.iter().all(|onward| inbound && self.may_carry(onward, local))
        {
            return None;
        }
        let mut flow = self.blank(verdict, if inbound { Role::Receiver } else { Role::Sender }, now);
        let other = match peer {
            Peer::Known(_) => end_of(known?),
            Peer::Claimant(key) => {
                End { identity: Some(Identity { key: Some(*key), ..Identity::default() }), ..End::default() }
            }
            Peer::Unknown(key) => {
                End { unverified: key.map(|key| Claimed { name: None, key: Some(key) }), ..End::default() }
            }
        };
        flow.verified &= other.identity.is_some();
        let (theirs, ours) = ((other, known), (end_of(self.own), Some(self.own)));
        let ((from, opener), (to, taker)) = if inbound { (theirs, ours) } else { (ours, theirs) };
        let mut place = |member: End, address| match network.ranges.contains(address) {
            true => End { address: Some(address), ..member },
            false => {
                flow.via.push(member);
                End { address: Some(address), ..End::default() }
            }
        };
        (flow.from, flow.to) = (place(from, source), place(to, destination.ip()));
        flow.to.port = [TCP, UDP, SCTP].contains(&protocol).then_some(destination.port());
        flow.protocol = Some(protocol_name(protocol).map_or_else(|| protocol.to_string(), str::to_owned));
        flow.services = match taker.filter(|_| network.ranges.contains(destination.ip())) {
            Some(taker) => network.services_at(taker, Some((protocol, destination.port()))),
            None => network.service_with_vip(destination.ip()).into_iter().collect(),
        };
        let onward = self.onward_of(like);
        if let (Some((opener, taker)), Verdict::Allowed) = (opener.zip(taker), verdict) {
            flow.policies = self.policies(opener, taker, like, onward.as_ref());
        }
        onward.into_iter().for_each(|onward| follow(&mut flow, onward));
        Some(flow)
    }

    /// Only the kind of member that makes such a connection may say where it has led.
    fn may_carry(&self, Onward { address, pod, host, backend }: &Onward, local: IpAddr) -> bool {
        let attributes = &self.own.info.attributes;
        let is_pod = |pod: &String| pod.split_once('/').is_some_and(|(of, name)| is_dns_name(of) && is_dns_name(name));
        match (pod, host, backend) {
            (pod, None, None) => labels::is_gateway(&attributes.labels) && address.is_some() && pod.iter().all(is_pod),
            (None, Some(host), None) => {
                synthetic::contains(local)
                    && host.len() <= 253
                    && attributes.domains.iter().any(|pattern| pattern.covers(host))
            }
            (None, None, Some((service, _))) => {
                labels::proxy_of(&attributes.labels).is_some() && address.is_none() && is_dns_name(service)
            }
            _ => false,
        }
    }

    /// A Proxy's sidecar does not learn where a TCP listener leads, but such a listener has only one backend.
    fn onward_of(&self, like: &Likeness) -> Option<Onward> {
        like.onward.as_deref().cloned().or_else(|| {
            let name =
                labels::proxy_of(&self.own.info.attributes.labels).filter(|_| like.inbound && like.protocol == TCP)?;
            let ports = &self.network.proxies.iter().find(|proxy| proxy.name == name)?.ports;
            let [only] = &ports.iter().find(|port| port.port == like.destination.port())?.backends[..] else {
                return None;
            };
            Some(Onward { backend: Some((only.name.clone(), only.port)), ..Onward::default() })
        })
    }

    fn policies(&self, opener: &Known, taker: &Known, like: &Likeness, onward: Option<&Onward>) -> Vec<String> {
        let Some(policy_set) = &self.network.policy_set else { return Vec::new() };
        let (from, to) = (opener.info.profile(policy_set), taker.info.profile(policy_set));
        if let Some(((service, port), proxy)) =
            onward.and_then(|it| it.backend.as_ref()).zip(labels::proxy_of(&taker.info.attributes.labels))
        {
            return first_names(
                policy_set.grantors_of_backend(&from, proxy, backend_id(service, *port)).into_iter().map(str::to_owned),
            );
        }
        let (address, digests) =
            (like.destination.ip(), onward.and_then(|it| it.host.as_deref()).map(digests_of).unwrap_or_default());
        let routed = Some(address).filter(|address| !self.network.ranges.contains(*address));
        let allows = |rule: &Rule| match address {
            // Whoever may use a router of names or an exit node may ask its resolver.
            _ if synthetic::is_resolver(address) => rule.domain.is_some(),
            _ if EXIT_RESOLVERS.contains(&address) => {
                rule.domain.is_none() && rule.to.is_some_and(|range| !is_private(range))
            }
            _ => rule.is_for_name(&digests) && rule.allows(routed, like.protocol, like.destination.port()),
        };
        first_names(policy_set.grantors(&from, &to, allows).map(str::to_owned))
    }
}

/// Makes the real destination the flow's `to`, and the member that has carried it there a `via`.
fn follow(flow: &mut Flow, Onward { address, pod, host, backend }: Onward) {
    let port = address.map(|address| address.port()).or(backend.as_ref().map(|(_, port)| *port)).or(flow.to.port);
    let to =
        End { address: address.map(|address| address.ip()), port: flow.to.port.and(port), host, pod, ..End::default() };
    flow.via.extend(Some(std::mem::replace(&mut flow.to, to)).filter(|carrier| carrier.identity.is_some()));
    if let Some((service, _)) = backend {
        flow.services = vec![service];
    }
}

fn end_of(Known { key, name, info }: &Known) -> End {
    let attributes = &info.attributes;
    let [user, pod] = [&attributes.user, &attributes.pod].map(|text| text.as_deref().map(str::to_owned));
    let is_granted =
        |key: &String| labels::reserved_domain(key).is_none() || [labels::ROLE, labels::PROXY].contains(&key.as_str());
    End {
        identity: Some(Identity { key: Some(*key), credential: attributes.credential.clone(), user, pod }),
        labels: attributes
            .labels
            .iter()
            .filter(|(key, _)| is_granted(key))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect(),
        unverified: name.clone().map(|name| Claimed { name: Some(name), key: None }),
        ..End::default()
    }
}

fn first_names(names: impl Iterator<Item = String>) -> Vec<String> {
    BTreeSet::from_iter(names).into_iter().take(MAX_NAMES).collect()
}

fn to_millis(time: Timestamp) -> Timestamp {
    Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time)
}
