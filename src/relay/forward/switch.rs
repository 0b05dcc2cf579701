//! Decides where each datagram goes. It does no I/O.

mod drop_reason;

#[cfg(test)]
mod tests;

use std::{collections::HashMap, net::SocketAddr, ops::Range, sync::Arc, time::Instant};

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};
use vpc_auth::{proof::MacKey, random_bytes};
use vpc_platform::packets::udp::Path;
use vpc_protocol::{
    binder::Binder,
    datagram::{Binding, Cookie, ECHO_BYTES, HEADER_BYTES, Header, Type},
    link::NetworkTag,
    path_monitor::Health,
};
use vpc_transport::spool::Spool;
use vpc_types::address::Index;

pub use self::drop_reason::DropReason;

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
    relays: HashMap<u32, BoundAddress>,
    /// The relays that we may send to.
    links: HashMap<LinkId, Binder>,
    /// The members that are connected to other relays, with the link and the session ID of each connection.
    elsewhere: HashMap<(NetworkTag, Index), Vec<(LinkId, u32)>>,
    last_link: LinkId,
    cookie_key: MacKey,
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

/// The UDP address that a member or a relay has proved to be its own.
struct BoundAddress {
    key: MacKey,
    last_counter: u64,
    path: Option<Path>,
}

impl BoundAddress {
    fn new(key: MacKey) -> Self {
        Self { key, last_counter: 0, path: None }
    }

    fn open(&self, bind: &[u8]) -> Result<Binding, DropReason> {
        let request = Binding::open(bind, &self.key).ok_or(DropReason::BadBinding)?;
        (request.counter > self.last_counter).then_some(request).ok_or(DropReason::ReplayedBinding)
    }

    fn covers(&self, from: Path) -> bool {
        self.path.is_some_and(|bound| bound.remote == from.remote)
    }
}

impl Default for Switch {
    fn default() -> Self {
        Self {
            sessions: HashMap::new(),
            members: HashMap::new(),
            relays: HashMap::new(),
            links: HashMap::new(),
            elsewhere: HashMap::new(),
            last_link: 0,
            cookie_key: MacKey::new(&random_bytes()),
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
        self.sessions.get(&session).map_or(0, |session| session.bound_address.last_counter)
    }

    pub fn open_for_relay(&mut self, key: MacKey) -> u32 {
        let session = self.unused_session();
        self.relays.insert(session, BoundAddress::new(key));
        session
    }

    pub fn close_for_relay(&mut self, session: u32) {
        self.relays.remove(&session);
    }

    pub fn add_link(&mut self, binder: Binder) -> LinkId {
        self.last_link += 1;
        self.links.insert(self.last_link, binder);
        self.last_link
    }

    pub fn link(&mut self, id: LinkId) -> Option<&mut Binder> {
        self.links.get_mut(&id)
    }

    pub fn remove_link(&mut self, id: LinkId) {
        self.links.remove(&id);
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
                // The Bind is authenticated here, so that strangers cannot make us take the write lock.
                (Some(Header { kind: Type::Bind, session, .. }), Source::Udp(from)) => {
                    let bound_address =
                        self.sessions.get(&session).map(|member| &member.bound_address).or(self.relays.get(&session));
                    bound_address
                        .ok_or(DropReason::UnknownSession)
                        .and_then(|bound_address| bound_address.open(datagram))
                        .map(|_| Next::Settle(from))
                }
                (Some(Header { kind: Type::Challenge | Type::Bound, session, .. }), Source::Udp(from)) => {
                    let is_expected = self.links.values().any(|binder| binder.expects(from.remote, session));
                    is_expected.then_some(Next::Settle(from)).ok_or(DropReason::UnknownSession)
                }
                (Some(Header { kind: Type::Echo, .. }), Source::Udp(from)) if datagram.len() == ECHO_BYTES => {
                    Header::new(Type::Echoed, Index::NONE, 0).write(datagram);
                    Ok(Next::Member(from))
                }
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
    pub fn settle(&mut self, from: Path, datagram: &mut [u8]) -> Result<Next, DropReason> {
        match Header::parse(datagram).ok_or(DropReason::Malformed)? {
            Header { kind: Type::Bind, session, .. } => self.bind(from, session, datagram),
            Header { session, .. } => self.take_reply(from, session, datagram),
        }
    }

    fn forward(&self, from: Source, header: Header) -> Result<(Header, Next), DropReason> {
        let named = self.sessions.get(&header.session).ok_or(DropReason::UnknownSession)?;
        match (header.hop, from) {
            (0, Source::Udp(from)) if named.bound_address.covers(from) => self.forward_from(named, header),
            (0, Source::WebSocket(session)) if session == header.session => self.forward_from(named, header),
            // A datagram from another relay names its receiver's session here, so it cannot go on to a third relay.
            (1, Source::Udp(from)) if self.relays.values().any(|relay| relay.covers(from)) => Ok((
                header,
                (named.index == header.destination).then(|| named.next()).ok_or(DropReason::UnknownDestination)??,
            )),
            (0 | 1, _) => Err(DropReason::UnboundSender),
            _ => Err(DropReason::Malformed),
        }
    }

    fn forward_from(&self, sender: &Session, header: Header) -> Result<(Header, Next), DropReason> {
        let (receiver, header) = ((sender.network_tag, header.destination), Header { source: sender.index, ..header });
        let local = self.members.get(&receiver);
        if let Some(targets) = self.elsewhere.get(&receiver) {
            // An idle member is slow to notice that its relay has died, so we fall back to its standby connection.
            let mut links = targets.iter().filter_map(|&(link, session)| Some((self.links.get(&link)?, session)));
            let working = links.clone().find(|(link, _)| link.health() == Health::Works);
            let chosen = working.or_else(|| links.next().filter(|_| local.is_none()));
            if let Some((remote, session)) = chosen.and_then(|(link, session)| Some((link.relay()?, session))) {
                return Ok((Header { hop: 1, session, ..header }, Next::Relay(Path { remote, local: None })));
            }
            local.ok_or(DropReason::NoLink)?;
        }
        let session = *local.ok_or(DropReason::UnknownDestination)?;
        Ok((Header { session, ..header }, self.sessions[&session].next()?))
    }

    /// Overwrites a Bind with its reply. A new address is bound only after it has returned a cookie that was sent to
    /// it.
    fn bind(&mut self, from: Path, session: u32, datagram: &mut [u8]) -> Result<Next, DropReason> {
        let (bound_address, next) = match self.sessions.get_mut(&session) {
            Some(member) => (&mut member.bound_address, Next::Member(from)),
            None => (self.relays.get_mut(&session).ok_or(DropReason::UnknownSession)?, Next::Relay(from)),
        };
        let request = bound_address.open(datagram)?;
        bound_address.last_counter = request.counter;
        let cookie = cookie(&self.cookie_key, session, from);
        let reply = if bound_address.path == Some(from) || request.cookie == cookie {
            bound_address.path = Some(from);
            Binding { kind: Type::Bound, cookie: Cookie::default(), ..request }
        } else {
            Binding { kind: Type::Challenge, cookie, ..request }
        };
        datagram.copy_from_slice(&reply.seal(&bound_address.key));
        Ok(next)
    }

    /// Handles another relay's reply to our own Bind.
    fn take_reply(&mut self, from: Path, session: u32, datagram: &mut [u8]) -> Result<Next, DropReason> {
        let binder = self.links.values_mut().find(|binder| binder.expects(from.remote, session));
        Ok(binder.ok_or(DropReason::UnknownSession)?.receive(from.remote, datagram, Instant::now()).map_or(
            Next::Nobody,
            |bind| {
                datagram.copy_from_slice(&bind);
                Next::Relay(from)
            },
        ))
    }

    fn unused_session(&self) -> u32 {
        loop {
            let session = u32::from_ne_bytes(random_bytes());
            if !self.sessions.contains_key(&session) && !self.relays.contains_key(&session) {
                return session;
            }
        }
    }
}

fn cookie(key: &MacKey, session: u32, path: Path) -> Cookie {
    key.tag(format!("{session} {}", path.remote).as_bytes())
}
