//! Decides what each of a thread's datagrams is, and starts and ends its devices' sessions and members.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use boringtun::noise::{Packet, Tunn, handshake::parse_handshake_anon};
use vpc_agent::hosting::{Address, HostedMember, Hosting, MemberSpec};
use vpc_auth::{proof::PrivateKey, token::Token};
use vpc_platform::packets::{
    Class,
    superpacket::Layout,
    udp::{Path, Socket},
};
use vpc_protocol::{
    datagram::{Header, MAX_DATAGRAM_BYTES},
    devices::{Device, ToGateway},
    envelope::{Envelope, GatewayTag, Message},
};
use vpc_types::{
    credential::{DEVICE, credential_of_device},
    key::PublicKey,
};

use super::{
    MemberWaker, Order, Slot, Woken,
    relays::{Relays, Way},
    session::{Session, TICK},
    table::Table,
    turn::Turn,
};
use crate::{
    Shared,
    handshake_limiter::{HandshakeLimiter, Source, Verdict},
    meters::Meters,
};

const PROBE_INTERVAL: Duration = Duration::from_millis(100);
const COOKIE_BYTES: usize = 64;

pub struct Switch {
    hosting: Arc<Hosting>,
    meters: Meters,
    key: (PrivateKey, PublicKey),
    tag: GatewayTag,
    port: u16,
    woken: Arc<Woken>,
    pub relays: Relays,
    table: Table,
    turn: Turn,
    limiter: HandshakeLimiter,
    next_probe: Instant,
}

impl Switch {
    pub fn new(
        shared: &Shared,
        key: PrivateKey,
        tag: GatewayTag,
        socket: Arc<Socket>,
        woken: Arc<Woken>,
        now: Instant,
    ) -> anyhow::Result<Self> {
        let (meters, public_key) = (shared.meters.clone(), key.public());
        Ok(Self {
            hosting: shared.hosting.clone(),
            key: (key, public_key),
            tag,
            port: socket.port()?,
            woken,
            relays: Relays::new(meters.links.clone()),
            table: Table::new(meters.sessions.clone()),
            turn: Turn::new(socket, meters.clone()),
            limiter: HandshakeLimiter::new(public_key, now),
            next_probe: now,
            meters,
        })
    }

    pub fn deadline(&self) -> Instant {
        self.table.next_timer().map_or(self.next_probe, |due| due.min(self.next_probe))
    }

    /// Runs the timers that are due, and sends all that has been queued.
    pub fn poll(&mut self, now: Instant) {
        self.turn.end(&mut self.table, &self.relays, now);
        self.turn.send_to_devices();
        self.table.take_due(now).into_iter().for_each(|slot| self.poll_session(slot, now));
        self.turn.end(&mut self.table, &self.relays, now);
        self.turn.send_to_devices();
        if now >= self.next_probe {
            self.next_probe = now + PROBE_INTERVAL;
            self.limiter.expire(now);
            for (relay, probe) in self.relays.probe(now, |relay, distance| self.hosting.set_distance(relay, distance)) {
                self.send(relay, &probe);
            }
        }
    }

    pub fn poll_session(&mut self, slot: Slot, now: Instant) {
        let Some(entry) = self.turn.begin(slot, &mut self.table, &self.relays, now) else { return };
        entry.member.iter_mut().for_each(|member| member.poll(now));
        if entry.member.as_ref().is_some_and(|member| member.has_moved()) {
            return self.close(slot, None, now);
        }
        if now >= entry.next_tick {
            entry.next_tick = now + TICK;
            let session = &mut entry.session;
            session.tick(&mut self.turn.outlet(&self.relays, &session.way));
            entry.member.iter().for_each(|member| member.set_ready(session.answers(now)));
            if session.has_news(now) {
                let (has_handshake, activity) = (session.has_unreported_handshake(), session.report(now).clone());
                self.relays
                    .all()
                    .iter()
                    .for_each(|link| link.report(activity.clone(), Some(&session.way), has_handshake));
            }
            if session.has_ended(now) {
                self.close(slot, Some("it has been silent for three minutes"), now);
            }
        }
    }

    pub fn obey(&mut self, order: Order, now: Instant) {
        match order {
            Order::Linked { relay, binder, reports } => self.relays.add(&relay, *binder, reports),
            Order::Unlinked { relay } => {
                self.relays.remove(&relay);
                self.hosting.set_distance(&relay, None);
            }
            Order::Message { relay, message } => match message {
                ToGateway::Device(device) => self.list(&relay, &device.name.clone(), Some(Arc::new(device)), now),
                ToGateway::DeviceGone { name } => self.list(&relay, &name, None, now),
                ToGateway::Synced => self.end_listing(&relay, now),
                ToGateway::Adopt { name, path } => self.adopt(&name, Way { relay: relay.into(), path }, now),
                _ => {}
            },
        }
    }

    fn list(&mut self, relay: &str, name: &str, device: Option<Arc<Device>>, now: Instant) {
        // All relays list nearly the same, so they share the entries.
        let same = self.relays.all().iter().filter_map(|link| link.named(name)).find(|it| Some(*it) == device.as_ref());
        let device = same.cloned().or(device);
        let Some(link) = self.relays.named(relay) else { return };
        let (old, is_synced) = (link.set(name, device.clone()), link.is_synced);
        self.relays.settle(name);
        if let Some(slot) = self.table.named(name).filter(|_| is_synced) {
            self.review(slot, device.clone(), now);
        }
        old.filter(|_| device.is_none()).inspect(|old| self.meters.forget(old));
    }

    /// Checks the devices that come through a newly linked relay, or through none, against its list, and tells it of all.
    fn end_listing(&mut self, relay: &str, now: Instant) {
        for slot in self.table.slots() {
            let (Some(link), Some(entry)) = (self.relays.named(relay), self.table.get(slot)) else { continue };
            let (session, listed) = (&entry.session, link.named(&entry.session.device.name).cloned());
            link.report(session.activity().clone(), Some(&session.way), false);
            if *session.way.relay == *relay || self.relays.named(&session.way.relay).is_none() {
                self.review(slot, listed, now);
            }
        }
        self.relays.named(relay).into_iter().for_each(|link| link.is_synced = true);
        self.next_probe = now;
    }

    /// Ends the session unless the device is still `listed` with its key, and restarts its member if anything else differs.
    fn review(&mut self, slot: Slot, listed: Option<Arc<Device>>, now: Instant) {
        self.turn.end(&mut self.table, &self.relays, now);
        let Some(entry) = self.table.get(slot) else { return };
        let Device { key, network, .. } = &*entry.session.device;
        match listed.filter(|listed| (listed.key, &listed.network) == (*key, network)) {
            None => self.close(slot, Some("it is removed, has expired, or has a new key"), now),
            Some(listed) if listed != entry.session.device => {
                entry.session.device = listed;
                self.start_member(slot, now);
            }
            Some(_) => {}
        }
    }

    fn adopt(&mut self, name: &str, way: Way, now: Instant) {
        let Some(device) = self.relays.named(&way.relay).and_then(|link| link.named(name)).cloned() else { return };
        let Some(slot) = self.session_for(device, &way, now) else { return };
        // The limit on handshakes then knows the device's response from a stranger's.
        self.table.set_way(slot, way.clone());
        let Some(entry) = self.table.get(slot) else { return };
        entry.session.initiate(&mut self.turn.outlet(&self.relays, &way));
    }

    /// Returns the device's session, which is made if there is none for this key.
    fn session_for(&mut self, device: Arc<Device>, way: &Way, now: Instant) -> Option<Slot> {
        if self.relays.is_withdrawn(&device) {
            return None;
        }
        self.table.named(&device.name).inspect(|slot| self.review(*slot, Some(device.clone()), now));
        self.table.named(&device.name).or_else(|| {
            let (own, limiter) = (self.key.0.0.clone(), Some(self.limiter.without_cookie.clone()));
            let session = |slot| {
                let tunnel = Tunn::new(
                    own,
                    device.key.0.into(),
                    None,
                    None,
                    u32::from(self.tag) << 16 | u32::from(slot),
                    limiter,
                );
                Session::new(device, way.clone(), tunnel, now)
            };
            self.table.add(session, now)
        })
    }

    /// `why` is `None` if the device has moved to another gateway, which speaks for it now.
    fn close(&mut self, slot: Slot, why: Option<&str>, now: Instant) {
        self.turn.end(&mut self.table, &self.relays, now);
        let Some(mut entry) = self.table.remove(slot) else { return };
        let activity = entry.session.report(now).clone();
        if let Some(why) = why {
            self.relays.all().iter().for_each(|link| link.report(activity.clone(), None, false));
            if entry.session.is_confirmed() {
                tracing::info!(
                    network = entry.session.device.network,
                    name = activity.name,
                    "a device has left: {why}"
                );
            }
        }
    }

    /// Replaces the device's member, if it has one.
    fn start_member(&mut self, slot: Slot, now: Instant) {
        self.turn.end(&mut self.table, &self.relays, now);
        let Some(entry) = self.table.get(slot).filter(|it| it.session.is_confirmed()) else {
            return;
        };
        let Device { name, network, key, exit_node } = Device::clone(&entry.session.device);
        let Some(token) = Token::parse(credential_of_device(&name, key)) else { return };
        let spec =
            MemberSpec { key: self.key.0.of_device(&network, &name), kind: DEVICE, token, network, name, exit_node };
        let waker = Arc::new(MemberWaker(self.woken.clone(), slot));
        let unsent = entry.member.take().map(|member| member.leave(now));
        entry.member = Some(Box::new(HostedMember::start(&self.hosting, spec, unsent, self.port, waker, now)));
        self.table.update(slot, now);
    }

    #[inline]
    pub fn receive(&mut self, from: SocketAddr, datagram: &[u8], now: Instant) {
        let Some(header) = Header::parse(datagram).filter(|_| datagram.len() <= MAX_DATAGRAM_BYTES) else {
            return self.meters.count_drops("malformed", 1);
        };
        let Some(link) = self.relays.sender(from, header.session) else {
            return self.pass_to_member(Address::of(&header), from, datagram, now);
        };
        match Envelope::parse(datagram)
            .and_then(|(envelope, message)| Some((envelope, Message::parse(message)?, message)))
        {
            Some((Envelope { path, .. }, kind, message)) => {
                let way = Way { relay: link.relay.clone(), path };
                match kind {
                    Message::Data(index) | Message::Cookie(index) => _ = self.open(index, way, message, now),
                    Message::Initiation | Message::Response(_) => {
                        self.take_handshake((from, header.session), way, message, now)
                    }
                }
            }
            None => {
                _ = self.relays.take_reply(from, header.session, datagram, now).map(|answer| self.send(from, &answer))
            }
        }
    }

    fn pass_to_member(&mut self, address: Address, from: SocketAddr, datagram: &[u8], now: Instant) {
        let mut nth = 0;
        while let Some(slot) = self.table.at(address, nth) {
            if let Some(entry) = self.turn.begin(slot, &mut self.table, &self.relays, now) {
                entry.member.iter_mut().for_each(|member| member.receive(from, datagram, now));
                self.turn.flush_if_full(entry, &self.relays, now);
            }
            nth += 1;
        }
        self.meters.count_drops("no_member", usize::from(nth == 0));
    }

    fn take_handshake(&mut self, link: (SocketAddr, u32), way: Way, message: &[u8], now: Instant) {
        let (from, mut room) = (way.path.address, [0; COOKIE_BYTES]);
        let source = Source::new(from, self.table.has_device_at(from));
        let outcome = match self.limiter.check((from.ip(), source), message, &mut room, now) {
            Verdict::Invalid => return self.meters.count_handshake("invalid"),
            Verdict::Limited => return self.meters.count_handshake("rate_limited"),
            Verdict::Cookie(cookie) => {
                self.turn.outlet(&self.relays, &way).send_copy(cookie);
                return self.meters.count_handshake("cookie");
            }
            Verdict::Pass(Packet::HandshakeInit(initiation)) => {
                let sender = parse_handshake_anon(&self.key.0.0, &self.key.1.0.into(), &initiation).or(Err("invalid"));
                sender.and_then(|sender| self.respond(link, PublicKey(sender.peer_static_public), way, message, now))
            }
            Verdict::Pass(Packet::HandshakeResponse(response)) => {
                self.open(response.receiver_idx, way, message, now).ok_or("invalid")
            }
            Verdict::Pass(_) => Err("invalid"),
        };
        self.meters.count_handshake(outcome.err().unwrap_or("accepted"));
        outcome.unwrap_or_else(|_| self.limiter.charge(source, now));
    }

    fn respond(
        &mut self,
        (from, session): (SocketAddr, u32),
        key: PublicKey,
        way: Way,
        initiation: &[u8],
        now: Instant,
    ) -> Result<(), &'static str> {
        let device = self.relays.sender(from, session).and_then(|link| link.with_key(key));
        let device = device.filter(|device| !self.relays.is_withdrawn(device)).ok_or("unknown_key")?;
        let is_new = self.table.named(&device.name).is_none();
        let slot = self.session_for(device.clone(), &way, now).ok_or("rate_limited")?;
        let session = &mut self.table.get(slot).ok_or("invalid")?.session;
        if session.respond(initiation, &mut self.turn.outlet(&self.relays, &way), now) {
            return Ok(());
        }
        // Anybody can name a device's public key in an initiation, which must leave nothing behind.
        is_new.then(|| self.table.remove(slot));
        Err("invalid")
    }

    /// Handles data, a response or a cookie. Returns `None` unless the device has just sent it.
    #[inline]
    fn open(&mut self, index: u32, way: Way, message: &[u8], now: Instant) -> Option<()> {
        let slot = (index >> 8) as Slot;
        let dropped = |reason| self.meters.count_drops(reason, 1);
        let Some(mut entry) = self.turn.begin(slot, &mut self.table, &self.relays, now) else {
            dropped("no_session");
            return None;
        };
        let Some(opened) = entry.session.open(index, message, self.turn.from_device.reserve(), now) else {
            dropped("undecryptable");
            return None;
        };
        if opened.completes_handshake || entry.session.way != way {
            let Device { name, key, .. } = &*entry.session.device;
            self.relays.named(&way.relay)?.named(name).filter(|listed| listed.key == *key)?;
            self.table.set_way(slot, way);
            if opened.completes_handshake {
                self.confirm(slot, now);
            }
            entry = self.turn.begin(slot, &mut self.table, &self.relays, now)?;
        }
        // A superpacket's mark would let one datagram stand for a thousand segments.
        let is_plain = |length: &usize| Layout::of_superpacket(&self.turn.from_device.reserve()[..*length]).is_none();
        opened.packet.filter(is_plain).inspect(|length| self.turn.from_device.commit(*length, None, Class::Small));
        self.turn.flush_if_full(entry, &self.relays, now);
        Some(())
    }

    fn confirm(&mut self, slot: Slot, now: Instant) {
        let Some(entry) = self.table.get(slot) else { return };
        let (device, mut outlet) = (entry.session.device.clone(), self.turn.outlet(&self.relays, &entry.session.way));
        entry.session.confirm(chrono::Utc::now().timestamp(), || self.meters.of_device(&device), &mut outlet);
        // Another gateway may have had the device meanwhile, and only a new member takes priority over its.
        if entry.member.as_ref().is_none_or(|member| member.is_cut_off()) {
            self.start_member(slot, now);
        }
    }

    fn send(&self, remote: SocketAddr, datagram: &[u8]) {
        self.turn.socket.send(Path { remote, local: None }, datagram, datagram.len());
    }
}
