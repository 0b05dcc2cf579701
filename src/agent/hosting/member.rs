//! The part of a hosted member that runs on a packet thread. It owns no socket.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};
use tracing::Instrument;
use vpc_auth::{proof::PrivateKey, token::Token};
use vpc_platform::packets::{inputs::Waker, superpacket::Layout};
use vpc_protocol::{
    control::MemberState,
    datagram::{Header, Type},
    ip, peers,
};
use vpc_types::address::Index;

use super::{
    Hosting,
    control_loop::{self, Wiring},
    names::NameServer,
    side_stack::SideStack,
    translation::{MAX_FLOWS, Translations, Verdict},
};
use crate::{
    dns::Resolver,
    flow_reports::FlowReports,
    packets::{self, Buffers, Command, Commands, Datapath, DropReason, LinkId, LocalPolicy, Request, Thread, Udp},
    probe::Prober,
    userspace::own_addresses::OwnAddresses,
};

/// While the member first joins, this many of its machine's latest packets wait.
const MAX_HELD_PACKETS: usize = 32;
const MAX_FLOW_REPORTS: usize = 3072;
const MAX_QUEUED_REQUESTS: usize = 4096;

pub struct MemberSpec {
    pub network: String,
    pub name: String,
    pub key: PrivateKey,
    /// The kind of credential.
    pub kind: &'static str,
    pub token: Token,
    pub exit_node: Option<String>,
}

/// The flow reports that a member leaves to the next one for its machine.
pub struct UnsentReports(Arc<FlowReports>);

/// What a datagram's header has of the member that it is for. Members of different relays or networks may share one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Address {
    Session(u32),
    Index(Index),
}

#[derive(Clone, Copy)]
pub(super) enum Phase {
    Joined = 1,
    Moved = 2,
}

/// Lets the member's tasks call its packet thread.
pub(super) struct Signal {
    phase: AtomicU8,
    waker: Waker,
}

/// Dropping it leaves the network at once. Between `take_turn` and `end_turn` it has its thread's buffers, which every
/// call that handles packets needs.
pub struct HostedMember {
    datapath: Datapath,
    resolver: Resolver,
    translations: Translations,
    name_server: NameServer,
    /// This makes the connections that the member opens by itself: DNS queries into the network, and probes.
    client: SideStack,
    own: Option<OwnAddresses>,
    sessions: Vec<(LinkId, u32)>,
    /// This is `None` once the member has first joined.
    held: Option<Vec<Vec<u8>>>,
    signal: Arc<Signal>,
    flow_reports: Arc<FlowReports>,
    inbox: mpsc::Receiver<Command>,
    requests: mpsc::Sender<Request>,
    udp: watch::Sender<Vec<(LinkId, Udp)>>,
    state: watch::Sender<MemberState>,
    _tasks: JoinSet<()>,
}

impl Address {
    pub fn of(header: &Header) -> Self {
        if header.kind == Type::Direct { Self::Index(header.destination) } else { Self::Session(header.session) }
    }
}

impl Signal {
    pub fn advance(&self, phase: Phase) {
        if self.phase.fetch_max(phase as u8, SeqCst) < phase as u8 {
            self.waker.wake();
        }
    }

    fn has_reached(&self, phase: Phase) -> bool {
        self.phase.load(SeqCst) >= phase as u8
    }
}

impl std::task::Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.waker.wake();
    }
}

impl HostedMember {
    /// Starts to join. `port` is that of the thread's socket, and `waker` must have the thread call `poll`.
    pub fn start(
        hosting: &Arc<Hosting>,
        spec: MemberSpec,
        unsent: Option<UnsentReports>,
        port: u16,
        waker: Waker,
        now: Instant,
    ) -> Self {
        let ((commands, inbox), (resolver, questions)) = (Commands::for_one(waker.clone()), hosting.resolver.sibling());
        let signal = Arc::new(Signal { phase: AtomicU8::new(0), waker });
        let client = SideStack::new(hosting, signal.clone().into());
        resolver.send_through_stack(client.exchange());
        let flow_reports =
            unsent.map_or_else(|| FlowReports::with_capacity(MAX_FLOW_REPORTS).into(), |unsent| unsent.0);
        let settings = packets::Settings {
            key: spec.key.clone(),
            local_policy: LocalPolicy {
                name: spec.name.clone(),
                max_flows: Some(MAX_FLOWS),
                flow_reports: flow_reports.clone(),
                ..LocalPolicy::default()
            },
            counters: hosting.counters.lock().clone(),
            routers: Default::default(),
        };
        let mut datapath = Datapath::new(settings, true, Thread::ONLY, now);
        datapath.swap_buffers(&mut Buffers::default());

        let ((requests, requested), (udp, state)) =
            (mpsc::channel(MAX_QUEUED_REQUESTS), <(watch::Sender<_>, watch::Sender<_>)>::default());
        let wiring = Wiring {
            hosting: hosting.clone(),
            flow_reports: flow_reports.clone(),
            prober: Prober::new(resolver.clone(), Some(client.connect())),
            resolver: resolver.clone(),
            commands,
            signal: signal.clone(),
            questions,
            requests: requested,
            udp: udp.subscribe(),
            state: state.subscribe(),
        };
        let (span, mut tasks) =
            (tracing::info_span!("device", network = spec.network, name = spec.name), JoinSet::new());
        tasks.spawn_on(control_loop::run(spec, port, wiring).instrument(span), &hosting.runtime);
        Self {
            datapath,
            name_server: NameServer::new(hosting, resolver.clone(), signal.clone().into()),
            resolver,
            translations: Translations::new(now),
            client,
            own: None,
            sessions: Vec::new(),
            held: Some(Vec::new()),
            signal,
            flow_reports,
            inbox,
            requests,
            udp,
            state,
            _tasks: tasks,
        }
    }

    /// Leaves the network, and ends the record of each flow.
    pub fn leave(mut self, now: Instant) -> UnsentReports {
        self.datapath.handle_command(Command::EndFlowLog, now);
        UnsentReports(self.flow_reports)
    }

    /// Returns whether another process has taken the member over, which ends it here.
    pub fn has_moved(&self) -> bool {
        self.signal.has_reached(Phase::Moved)
    }

    /// Returns whether the member has joined, and has lost all its relays since.
    pub fn is_cut_off(&self) -> bool {
        self.held.is_none() && self.sessions.is_empty()
    }

    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        let sessions = self.sessions.iter().map(|(_, session)| Address::Session(*session));
        sessions.chain(self.own.map(|own| Address::Index(own.index)))
    }

    /// Sets whether services may use the member as an endpoint.
    pub fn set_ready(&self, is_ready: bool) {
        self.state.send_if_modified(|state| std::mem::replace(&mut state.ready, is_ready) != is_ready);
    }

    /// Returns when `poll` is next due.
    pub fn deadline(&self, now: Instant) -> Instant {
        let stacks = self.client.until_due().min(self.name_server.until_due());
        self.datapath.deadline().min(now + stacks.min(Duration::from_secs(60)))
    }

    pub fn take_turn(&mut self, buffers: &mut Buffers) {
        self.datapath.swap_buffers(buffers);
    }

    /// The output must have been flushed.
    pub fn end_turn(&mut self, buffers: &mut Buffers) {
        self.datapath.swap_buffers(buffers);
        for request in self.datapath.take_requests() {
            // A lookup that is lost here times out and is made again.
            self.requests.try_send(request).ok();
        }
        if let Some(report) = self.datapath.take_report() {
            self.udp.send_replace(report);
        }
    }

    /// Handles what the member's tasks have for it, and runs the timers that are due.
    pub fn poll(&mut self, now: Instant) {
        // The phase is read first, so that the commands which led to it are handled before the held packets.
        let has_joined = self.signal.has_reached(Phase::Joined);
        for _ in 0..self.inbox.len() {
            let Ok(command) = self.inbox.try_recv() else { break };
            self.handle_command(command, now);
        }
        for mut packet in self.held.take_if(|_| has_joined).unwrap_or_default() {
            self.send(&mut packet, None, now);
        }
        self.client.clone().transmit(|packet| self.route(packet, None, now));
        self.name_server.transmit(|packet| match Layout::of_superpacket(packet) {
            Some(layout) => layout.segment(packet, |segment| self.datapath.deliver(segment)),
            None => self.datapath.deliver(packet),
        });
        self.translations.expire(now, |tuple| self.datapath.tracks(tuple));
        self.datapath.poll(now);
    }

    fn handle_command(&mut self, command: Command, now: Instant) {
        match command {
            Command::Address { ranges, index } => {
                (self.own, self.translations.ranges) = (Some(OwnAddresses { ranges, index }), Some(ranges));
                self.client.set_addresses(OwnAddresses { ranges, index });
            }
            Command::Connect { id, ref binder } => self.sessions.push((id, binder.session)),
            Command::Disconnect { id } => self.sessions.retain(|(known, _)| *known != id),
            _ => {}
        }
        self.datapath.handle_command(command, now);
    }

    /// Handles a packet from the machine, which is not trusted. `layout` is set if it stands for several segments.
    pub fn send(&mut self, packet: &mut [u8], layout: Option<Layout>, now: Instant) {
        if let Some(held) = &mut self.held {
            let mut hold = |packet: &mut [u8]| held.push(packet.to_vec());
            match layout {
                Some(layout) => layout.segment(packet, hold),
                None => hold(packet),
            }
            let surplus = held.drain(..held.len().saturating_sub(MAX_HELD_PACKETS)).count();
            return self.datapath.count_drops(DropReason::NoRelay, surplus);
        }
        let Some((own, (source, destination))) = self.own.zip(ip::addresses(packet)) else {
            return self.datapath.count_drops(DropReason::Malformed, 1);
        };
        // A system sends link-local multicast on every new link, which is not worth counting as a drop.
        if destination.is_multicast() {
            return;
        }
        // The messages between members would let the machine steer its peers' paths.
        if own.ranges.owner_of(source) != Some(own.index) || peers::is_message(packet) {
            return self.datapath.count_drops(DropReason::ForgedSource, 1);
        }
        let resolver = OwnAddresses { index: Index::DNS, ..own };
        if resolver.address_like(destination) == Some(destination) {
            return self.name_server.receive(resolver, packet);
        }
        self.route(packet, layout, now);
    }

    fn route(&mut self, packet: &mut [u8], layout: Option<Layout>, now: Instant) {
        let layout = layout.or_else(|| Layout::of_superpacket(packet));
        match (self.translations.outbound(packet, &self.resolver, now), layout) {
            (Verdict::Send, Some(layout)) if !layout.mark(packet) => {
                layout.segment(packet, |segment| _ = self.datapath.seal(segment, 0, now));
            }
            (Verdict::Send, _) => _ = self.datapath.seal(packet, 0, now),
            (Verdict::Return, Some(layout)) => layout.segment(packet, |segment| self.datapath.deliver(segment)),
            (Verdict::Return, None) => self.datapath.deliver(packet),
            (Verdict::Refuse(reason, answer), _) => {
                self.datapath.count_drops(reason, 1);
                answer.inspect(|answer| self.datapath.deliver(answer));
            }
        }
    }

    /// Handles a datagram from a relay or a peer.
    pub fn receive(&mut self, from: SocketAddr, datagram: &[u8], now: Instant) {
        self.datapath.receive(Some(from), datagram, now);
    }

    /// Returns whether the output should be flushed now, while it is still in the CPU cache.
    pub fn has_much_output(&self) -> bool {
        self.datapath.has_many_packets() || self.datapath.has_many_datagrams()
    }

    /// Passes `each` the packets for the machine, none of which exceeds the MTU.
    pub fn flush_packets(&mut self, now: Instant, mut each: impl FnMut(&[u8])) {
        let Self { datapath, translations, client, resolver, .. } = self;
        datapath.write_packets(|batch| {
            batch.drain_joined(|packet, layout| {
                let mut guesses = translations.inbound(packet, resolver, now);
                for packet in guesses.iter_mut().map(Vec::as_mut_slice).chain([packet]) {
                    match layout {
                        _ if client.takes(packet) => {}
                        Some(layout) => layout.segment(packet, |segment| each(segment)),
                        None => each(packet),
                    }
                }
            });
            0
        });
    }

    /// Passes `send` the datagrams for relays and peers, in runs of one size. It returns how many were lost.
    pub fn flush_datagrams(&mut self, send: impl FnMut(SocketAddr, &[u8], usize) -> usize) {
        self.datapath.send_datagrams(send);
    }
}
