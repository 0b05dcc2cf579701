//! Decides where each datagram goes. It does no I/O.

mod bound_address;
mod devices;
mod drop_reason;

#[cfg(test)]
mod tests;

use std::{collections::HashMap, net::SocketAddr, ops::Range, sync::Arc, time::Instant};

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};
use vpc_auth::{proof::MacKey, random_bytes};
use vpc_platform::packets::udp::Path;
use vpc_protocol::{
    binder::Binder,
    datagram::{ECHO_BYTES, HEADER_BYTES, Header, Type},
    envelope::{GatewayTag, Message},
    link::{LAST_HOP, NetworkTag},
    path_monitor::Health,
};
use vpc_transport::spool::Spool;
use vpc_types::address::Index;

use self::bound_address::BoundAddress;
pub use self::{
    devices::{DeviceRoutes, Receiver, Standing},
    drop_reason::DropReason,
};

/// Identifies a link that this relay has opened to another relay.
pub type LinkId = u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    Member(Path),
    Relay(Path),
    /// The datagram has been queued for a member's WebSocket.
    WebSocket,
    /// The datagram may change a binding, so the caller must pass it to `Switch::settle` under the write lock.
    Settle(Path),
    /// The datagram is from or for a device, so the caller must pass it to `DeviceRoutes::pass`.
    Device(Path),
    /// The datagram was for this relay, and needs no reply.
    Nobody,
}

#[derive(Clone, Copy)]
pub enum Source {
    Udp(Path),
    /// The datagram came over the WebSocket of this session.
    WebSocket(u32),
}

/// The switch behind a sharded lock. Each reader locks its own shard, so forwarding threads do not contend. A writer
/// locks all shards.
#[derive(Default)]
pub struct SharedSwitch(ShardedLock<Switch>);

impl SharedSwitch {
    pub fn read(&self) -> ShardedLockReadGuard<'_, Switch> {
        self.0.read().expect("a panic ends the process")
    }

    pub fn lock(&self) -> ShardedLockWriteGuard<'_, Switch> {
        self.0.write().expect("a panic ends the process")
    }
}

pub struct Switch {
    sessions: HashMap<u32, Session>,
    members: HashMap<(NetworkTag, Index), u32>,
    /// The relays that may send to our members, by session ID.
    relays: HashMap<u32, LinkedRelay>,
    /// The relays that we may send to.
    links: HashMap<LinkId, Link>,
    /// The link on which a datagram with each label goes on.
    labels: HashMap<u8, LinkId>,
    /// The members that are connected to other relays, with the link and the session ID of each connection.
    elsewhere: HashMap<(NetworkTag, Index), Vec<(LinkId, u32)>>,
    last_link: LinkId,
    cookie_key: MacKey,
    pub devices: DeviceRoutes,
}

struct LinkedRelay {
    bound_address: BoundAddress,
    /// For a transit link, our own link that it continues on.
    onward: Option<LinkId>,
}

struct Link {
    binder: Binder,
    /// `LAST_HOP`, or the label under which the relay at the other end passes our datagrams on.
    hop: u8,
}

impl Link {
    fn works(&self) -> bool {
        self.binder.health() == Health::Works
    }

    fn send(&self, header: Header) -> Option<(Header, Next)> {
        Some((Header { hop: self.hop, ..header }, Next::Relay(Path { remote: self.binder.relay()?, local: None })))
    }
}

struct Session {
    network_tag: NetworkTag,
    index: Index,
    bound_address: BoundAddress,
    /// If this is set, the member's datagrams go to this WebSocket queue instead of over UDP.
    spool: Option<Arc<Spool>>,
}

impl Session {
    fn next(&self) -> Result<Next, DropReason> {
        self.spool
            .as_ref()
            .map(|_| Next::WebSocket)
            .or(self.bound_address.path.map(Next::Member))
            .ok_or(DropReason::UnknownDestination)
    }
}

impl Default for Switch {
    fn default() -> Self {
        Self {
            sessions: HashMap::new(),
            members: HashMap::new(),
            relays: HashMap::new(),
            links: HashMap::new(),
            labels: HashMap::new(),
            elsewhere: HashMap::new(),
            last_link: 0,
            cookie_key: MacKey::new(&random_bytes()),
            devices: DeviceRoutes::default(),
        }
    }
}

impl Switch {
    pub fn open(&mut self, network_tag: NetworkTag, index: Index, key: MacKey) -> u32 {
        let session = self.unused_session();
        self.close(network_tag, index);
        self.sessions
            .insert(session, Session { network_tag, index, bound_address: BoundAddress::new(key), spool: None });
        self.members.insert((network_tag, index), session);
        session
    }

    pub fn close(&mut self, network_tag: NetworkTag, index: Index) {
        if let Some(session) = self.members.remove(&(network_tag, index)) {
            self.sessions.remove(&session);
        }
    }

    pub fn carry(&mut self, session: u32, spool: Option<Arc<Spool>>) {
        self.sessions.entry(session).and_modify(|session| session.spool = spool);
    }

    pub fn address_of(&self, session: u32) -> Option<SocketAddr> {
        Some(self.sessions.get(&session)?.bound_address.path?.remote)
    }

    /// Returns the counter of the member's last Bind, which grows with each probe.
    pub fn last_probe_of(&self, session: u32) -> u64 {
        self.sessions.get(&session).map_or(0, |session| session.bound_address.last_counter())
    }

    /// Opens a session for a relay that sends to our members or, with `onward`, to those behind that link.
    pub fn open_for_relay(&mut self, key: MacKey, onward: Option<LinkId>) -> u32 {
        let session = self.unused_session();
        self.relays.insert(session, LinkedRelay { bound_address: BoundAddress::new(key), onward });
        session
    }

    pub fn open_for_gateway(&mut self, tag: GatewayTag, key: MacKey) -> u32 {
        let session = self.unused_session();
        self.devices.open(session, tag, key);
        session
    }

    /// Returns the label under which other relays' datagrams go on over this link, unless all labels are taken. A label
    /// stays with its link, and a link only ever continues on an older one, so datagrams cannot circle.
    pub fn label_for(&mut self, link: LinkId) -> Option<u8> {
        self.links.get(&link)?;
        let labels = || LAST_HOP + 1..=u8::MAX;
        let known = labels().find(|label| self.labels.get(label) == Some(&link));
        let label = known.or_else(|| labels().find(|label| !self.labels.contains_key(label)))?;
        self.labels.insert(label, link);
        Some(label)
    }

    pub fn close_for_relay(&mut self, session: u32) {
        self.relays.remove(&session);
    }

    pub fn add_link(&mut self, binder: Binder, hop: u8) -> LinkId {
        self.last_link += 1;
        self.links.insert(self.last_link, Link { binder, hop });
        self.last_link
    }

    pub fn link(&mut self, id: LinkId) -> Option<&mut Binder> {
        self.links.get_mut(&id).map(|link| &mut link.binder)
    }

    pub fn remove_link(&mut self, id: LinkId) {
        self.links.remove(&id);
        self.labels.retain(|_, link| *link != id);
    }

    /// Returns the number of entries that exist for members, here or at other relays.
    pub fn member_entries(&self) -> usize {
        self.sessions.len().max(self.members.len()) + self.elsewhere.len()
    }

    /// Sends a member's datagrams to the first of `targets` whose link works. An empty list removes the redirection.
    pub fn redirect(&mut self, network_tag: NetworkTag, index: Index, targets: Vec<(LinkId, u32)>) {
        if targets.is_empty() {
            self.elsewhere.remove(&(network_tag, index));
        } else {
            self.elsewhere.insert((network_tag, index), targets);
        }
    }

    /// Routes a run of datagrams of `size` bytes each, and rewrites their headers in place. Adjacent datagrams with the
    /// same verdict share an entry in `verdicts`.
    pub fn route(
        &self,
        from: Source,
        run: &mut [u8],
        size: usize,
        verdicts: &mut Vec<(Range<usize>, Result<Next, DropReason>)>,
    ) {
        verdicts.clear();
        // A run nearly always belongs to one flow, so the last lookup is reused.
        let mut last = None;
        for (start, datagram) in (0..).step_by(size).zip(run.chunks_mut(size)) {
            let verdict = match (Header::parse(datagram), from) {
                (Some(header), _) if header.kind == Type::Data && datagram.len() > HEADER_BYTES => {
                    let known = last.filter(|(seen, _)| *seen == header).map(|(_, next)| next);
                    let next = known.unwrap_or_else(|| self.forward(from, header));
                    last = Some((header, next));
                    next.and_then(|(header, next)| {
                        header.write(datagram);
                        let spool =
                            (next == Next::WebSocket).then(|| self.sessions[&header.session].spool.as_ref()).flatten();
                        if spool.is_some_and(|spool| !spool.push(datagram)) {
                            Err(DropReason::QueueFull)
                        } else {
                            Ok(next)
                        }
                    })
                }
                // Nearly every Bind is a member's routine probe, which must not stop all threads with the write lock.
                (Some(Header { kind: Type::Bind, session, .. }), Source::Udp(from))
                    if let Some(bound_address) =
                        self.of_member_or_gateway(session).filter(|it| it.path == Some(from)) =>
                {
                    bound_address.confirm(datagram).map(|()| Next::Member(from))
                }
                // The Bind is authenticated here, so that strangers cannot make us take the write lock.
                (Some(Header { kind: Type::Bind, session, .. }), Source::Udp(from)) => {
                    let of_relay = || self.relays.get(&session).map(|relay| &relay.bound_address);
                    (self.of_member_or_gateway(session).or_else(of_relay))
                        .ok_or(DropReason::UnknownSession)
                        .and_then(|bound_address| bound_address.open(datagram))
                        .map(|_| Next::Settle(from))
                }
                (Some(Header { kind: Type::Challenge | Type::Bound, session, .. }), Source::Udp(from)) => {
                    let is_expected = self.links.values().any(|link| link.binder.expects(from.remote, session));
                    is_expected.then_some(Next::Settle(from)).ok_or(DropReason::UnknownSession)
                }
                (Some(Header { kind: Type::Echo, .. }), Source::Udp(from)) if datagram.len() == ECHO_BYTES => {
                    Header::new(Type::Echoed, Index::NONE, 0).write(datagram);
                    Ok(Next::Member(from))
                }
                (Some(Header { kind: Type::DeviceIpv4 | Type::DeviceIpv6, .. }), Source::Udp(from)) => {
                    Ok(Next::Device(from))
                }
                (None, Source::Udp(from)) if Message::parse(datagram).is_some() => Ok(Next::Device(from)),
                _ => Err(DropReason::Malformed),
            };
            match verdicts.last_mut() {
                Some((range, same)) if *same == verdict && !matches!(verdict, Ok(Next::Settle(_))) => {
                    range.end += datagram.len()
                }
                _ => verdicts.push((start..start + datagram.len(), verdict)),
            }
        }
    }

    /// Handles a Bind, Challenge or Bound, and overwrites the datagram with the reply if it needs one.
    pub fn settle(&mut self, from: Path, datagram: &mut [u8], now: Instant) -> Result<Next, DropReason> {
        match Header::parse(datagram).ok_or(DropReason::Malformed)? {
            Header { kind: Type::Bind, session, .. } => self.bind(from, session, datagram),
            Header { session, .. } => self.take_reply(from, session, datagram, now),
        }
    }

    fn forward(&self, from: Source, header: Header) -> Result<(Header, Next), DropReason> {
        let named = || self.sessions.get(&header.session).ok_or(DropReason::UnknownSession);
        let is_relay = |from| self.relays.values().any(|relay| relay.bound_address.covers(from));
        match (header.hop, from) {
            (0, Source::Udp(from)) if named()?.bound_address.covers(from) => self.forward_from(named()?, header),
            (0, Source::WebSocket(session)) if session == header.session => self.forward_from(named()?, header),
            // A datagram from another relay names its receiver's session here.
            (LAST_HOP, Source::Udp(from)) if is_relay(from) => {
                let receiver = Some(named()?).filter(|named| named.index == header.destination);
                Ok((header, receiver.ok_or(DropReason::UnknownDestination)?.next()?))
            }
            (label @ 2.., Source::Udp(from)) if is_relay(from) => {
                let link = self.labels.get(&label).and_then(|link| self.links.get(link));
                link.and_then(|link| link.send(header)).ok_or(DropReason::NoLink)
            }
            _ => named().and(Err(DropReason::UnboundSender)),
        }
    }

    fn forward_from(&self, sender: &Session, header: Header) -> Result<(Header, Next), DropReason> {
        let (receiver, header) = ((sender.network_tag, header.destination), Header { source: sender.index, ..header });
        let local = self.members.get(&receiver);
        if let Some(targets) = self.elsewhere.get(&receiver) {
            // An idle member is slow to notice that its relay has died, so we fall back to its standby connection.
            let mut links = targets.iter().filter_map(|&(link, session)| Some((self.links.get(&link)?, session)));
            let working = links.clone().find(|(link, _)| link.works());
            let chosen = working.or_else(|| links.next().filter(|_| local.is_none()));
            if let Some(sent) = chosen.and_then(|(link, session)| link.send(Header { session, ..header })) {
                return Ok(sent);
            }
            local.ok_or(DropReason::NoLink)?;
        }
        let session = *local.ok_or(DropReason::UnknownDestination)?;
        Ok((Header { session, ..header }, self.sessions[&session].next()?))
    }

    fn bind(&mut self, from: Path, session: u32, datagram: &mut [u8]) -> Result<Next, DropReason> {
        let of_member = self.sessions.get_mut(&session).map(|member| &mut member.bound_address);
        if let Some(bound_address) = of_member.or_else(|| self.devices.bound_address_mut(session)) {
            return bound_address.answer(from, datagram, &self.cookie_key).map(|()| Next::Member(from));
        }
        let relay = self.relays.get_mut(&session).ok_or(DropReason::UnknownSession)?;
        // A transit link's probes are answered only while the rest of the chain works, so they test all of it.
        if relay.onward.is_some_and(|onward| !self.links.get(&onward).is_some_and(Link::works)) {
            return Ok(Next::Nobody);
        }
        relay.bound_address.answer(from, datagram, &self.cookie_key).map(|()| Next::Relay(from))
    }

    /// Handles another relay's reply to our own Bind.
    fn take_reply(&mut self, from: Path, session: u32, datagram: &mut [u8], now: Instant) -> Result<Next, DropReason> {
        let link = self.links.values_mut().find(|link| link.binder.expects(from.remote, session));
        let answer = link.ok_or(DropReason::UnknownSession)?.binder.receive(from.remote, datagram, now);
        Ok(answer.map_or(Next::Nobody, |bind| {
            datagram.copy_from_slice(&bind);
            Next::Relay(from)
        }))
    }

    fn of_member_or_gateway(&self, session: u32) -> Option<&BoundAddress> {
        self.sessions.get(&session).map(|member| &member.bound_address).or_else(|| self.devices.bound_address(session))
    }

    fn unused_session(&self) -> u32 {
        loop {
            let session = u32::from_ne_bytes(random_bytes());
            if self.of_member_or_gateway(session).is_none() && !self.relays.contains_key(&session) {
                return session;
            }
        }
    }
}
