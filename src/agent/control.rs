//! The agent's control core. It joins relays, keeps one in use and one on standby, and follows the network through them.
//!
//! It takes events and the time, and gives back actions and its next deadline. It does no I/O except logging.

mod choice;
mod connection;
mod detours;
mod dialer;
mod events;
mod handshake;
mod key_ownership;
mod learned;
mod liveness;
mod lookups;
mod member;
mod meters;
mod reporter;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant, SystemTime},
};

use vpc_auth::random_bytes;
use vpc_protocol::{
    binder::Binder,
    control::{Diagnosis, MemberState, Reason, Refusal, SILENCE_LIMIT, ToAgent, ToRelay},
    path_monitor::Health,
};
use vpc_runtime::{in_progress::InProgress, logging::LogOnce};
use vpc_types::{
    address::{Index, Ranges},
    names::HostPort,
    occupancy::Occupancy,
};

use self::{
    choice::{CONNECTIONS, ConnectionState},
    dialer::{Dialer, Target},
    handshake::AlreadyJoined,
    key_ownership::KeyOwnership,
    liveness::CHECK_TIMEOUT,
    member::Member,
};
pub use self::{
    connection::Connection,
    dialer::addresses_of,
    events::{Action, Dial, Event, Joined, Now},
    handshake::{CONNECT_TIMEOUT, Handshake, Identity, JOIN_TIMEOUT, Progress},
    learned::Learned,
    liveness::{Answer, Liveness, Verdict},
    member::{Settings, TOPIC},
    meters::Meters,
};
use crate::packets::{Command, LinkId, Udp};

/// A connection that ends sooner than this counts as one more failure.
const STABLE_AFTER: Duration = Duration::from_secs(10);
/// A connection stays open this long after its last use, to receive what other relays sent to it before they learned of
/// the switch.
const LINGER: Duration = Duration::from_secs(1);
/// The host has slept if the wall clock has gained this much on the monotonic one.
const SHORTEST_SLEEP: Duration = Duration::from_secs(5);
pub const CHORE_INTERVAL: Duration = Duration::from_secs(2);
/// Only the chores reveal that a peer on a detour is revoked, which must take under 2 s.
const DETOUR_CHORE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Control {
    member: Member,
    dialer: Dialer,
    key_ownership: KeyOwnership,
    links: Vec<Connection>,
    in_use: Option<LinkId>,
    /// This increases with each switch of relay or transport.
    generation: u64,
    state: (MemberState, Diagnosis),
    state_generation: u64,
    /// The names of the relays that are joined or being joined.
    joined: InProgress<String>,
    next_chores: Instant,
    last_poll: Now,
    log_once: LogOnce,
    meters: Meters,
}

impl Control {
    /// `given` holds the addresses from `--relay`, and `learned` those that the last `Action::StoreRelays` had.
    pub fn new(settings: Settings, given: Vec<HostPort>, learned: Learned, meters: Meters, now: Now) -> Self {
        Self {
            dialer: Dialer::new(given, learned, settings.identity.key.public().seed(), now.monotonic),
            member: Member::new(settings),
            key_ownership: KeyOwnership::new(u32::from_ne_bytes(random_bytes()), now.wall),
            links: Vec::new(),
            in_use: None,
            generation: 0,
            state: Default::default(),
            state_generation: next_generation(0, now.wall),
            joined: InProgress::default(),
            next_chores: now.monotonic,
            last_poll: now,
            log_once: LogOnce::default(),
            meters,
        }
    }

    /// Handles one event. The caller must then carry out the actions, and call `poll`.
    pub fn handle(&mut self, event: Event, now: Now) {
        match event {
            Event::Dialled(id, outcome) => self.on_dialled(id, outcome, now),
            Event::Surveyed(distances) => self.dialer.surveyed(distances),
            Event::Attached => self.links.iter().take(1).for_each(|link| self.member.attached(link.address())),
            Event::Message(id, ToAgent::Refused(refusal)) => self.on_lost(id, refusal.into(), now),
            Event::Message(id, message) => {
                if let Err(problem) = self.on_message(id, message, now) {
                    self.on_lost(id, problem, now);
                }
            }
            Event::Checked(id, answer) => {
                self.links.iter_mut().filter(|link| link.id == id).for_each(|link| link.answer = answer);
            }
            Event::Lost(id, problem) => self.on_lost(id, problem, now),
            Event::CertificateRevoked(id) => self.on_revoked_certificate(id),
            Event::Probed(report) => report.into_iter().for_each(|(id, udp)| self.on_probes(id, udp, now.monotonic)),
            Event::Request(request) => self.member.on_request(request),
            Event::Question(question) => self.member.lookups.ask(question, &mut self.member.actions),
            Event::State(state, diagnosis) => {
                (self.state, self.state_generation) =
                    ((state, diagnosis), next_generation(self.state_generation, now.wall));
                let messages = Vec::from_iter(self.links.iter().map(|link| Action::Send(link.id, self.state())));
                self.member.actions.extend(messages);
            }
            Event::LocalAddresses(addresses) => {
                if self.member.set_local_addresses(addresses) {
                    self.doubt_all(now.monotonic);
                }
                self.offer_addresses();
            }
        }
    }

    /// Chooses the relay to use, closes surplus connections and starts dials. Returns when it is next due.
    pub fn poll(&mut self, now: Now) -> Instant {
        let Now { monotonic, wall } = now;
        if monotonic >= self.next_chores {
            let has_detour = self.links.iter().any(|link| link.is_detour);
            self.next_chores = monotonic + if has_detour { DETOUR_CHORE_INTERVAL } else { CHORE_INTERVAL };
            self.member.run_periodic_work(monotonic);
        }
        self.check_after_sleep(now);
        self.give_up_overdue(now);
        let to_redial = self.dialer.through_shared_address(&self.links, monotonic);
        let leaving = self.leaving(to_redial);
        let state_of = |(link, is_leaving): (&Connection, &bool)| ConnectionState {
            udp: link.udp,
            is_suspect: link.answer != Answer::Timely,
            is_leaving: *is_leaving,
            is_in_use: self.in_use == Some(link.id),
        };
        let best = choice::best(self.links.iter().zip(&leaving).map(state_of));
        self.take_into_use(best.map(|place| self.links[place].id), wall);
        let mut done = Vec::new();
        for (link, is_leaving) in self.links.iter_mut().zip(&leaving) {
            link.spare_since =
                (*is_leaving && self.in_use != Some(link.id)).then(|| link.spare_since.unwrap_or(monotonic));
            done.extend(link.spare_since.filter(|since| monotonic - *since >= LINGER).map(|_| link.id));
        }
        for id in done {
            if let Some(link) = self.close(id).filter(|_| to_redial == Some(id)) {
                self.dialer.prefer_own_address(link.relay(), monotonic);
            }
        }
        self.follow_detours();

        let instance = self.key_ownership.review(!self.links.is_empty(), wall);
        let wanted = self.wanted_connections();
        let Member { settings, actions, reporter, .. } = &mut self.member;
        let next_report = reporter.poll(self.in_use, monotonic, actions);
        let handshake = || Handshake::new(settings.identity.clone(), instance, self.joined.clone());
        let next_dial = self.dialer.steer(&self.links, wanted, handshake, monotonic, actions);
        let lingering = self.links.iter().filter_map(|link| Some(link.spare_since? + LINGER));
        lingering.chain(next_dial).chain(next_report).fold(self.next_chores, Instant::min)
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.member.actions.pop_front()
    }

    /// Updates the member's readiness and gauges. Call it once all actions are carried out.
    pub fn report(&mut self, has_applied_routes: bool) {
        let in_use = self.links.iter().find(|link| self.in_use == Some(link.id));
        self.member.settings.resolver.zone().connected = in_use.is_some();
        let ready = in_use.filter(|link| link.is_up && self.member.is_synced);
        self.meters.connections.set(self.links.len() as i64);
        self.meters.connected.set(ready.is_some().into());
        if let Some(link) = ready.filter(|_| has_applied_routes) {
            self.member.become_ready(link.relay());
        }
    }

    pub fn connections(&self) -> &[Connection] {
        &self.links
    }

    pub fn in_use(&self) -> Option<&Connection> {
        self.links.iter().find(|link| self.in_use == Some(link.id))
    }

    pub fn occupancy(&self) -> impl Iterator<Item = Occupancy> {
        self.member.lookups.occupancy().into_iter()
    }

    fn check_after_sleep(&mut self, now: Now) {
        let before = std::mem::replace(&mut self.last_poll, now);
        let on_the_wall = now.wall.duration_since(before.wall).unwrap_or_default();
        if on_the_wall > now.monotonic - before.monotonic + SHORTEST_SLEEP {
            self.doubt_all(now.monotonic);
        }
    }

    fn doubt_all(&mut self, now: Instant) {
        for link in &mut self.links {
            link.disturbed = Some(now);
            self.member.actions.push_back(Action::Doubt(link.id));
        }
    }

    /// Closes the connections whose check is overdue, if a new one could do better. Otherwise the relay is probably just
    /// overloaded, and all its members joining again would keep it so. It then has until `SILENCE_LIMIT`.
    fn give_up_overdue(&mut self, now: Now) {
        let has_other_relay = || self.dialer.ranking(&self.links).iter().any(|relay| !relay.is_connected);
        let is_disturbed = |link: &Connection| link.disturbed.is_some_and(|at| now.monotonic - at < SILENCE_LIMIT);
        let overdue = self.links.iter().filter(|link| link.answer == Answer::Overdue);
        for id in Vec::from_iter(overdue.filter(|link| is_disturbed(link) || has_other_relay()).map(|link| link.id)) {
            self.on_lost(id, anyhow::anyhow!("no answer within {CHECK_TIMEOUT:?}"), now);
        }
    }

    fn wanted_connections(&self) -> usize {
        let is_troubled = |link: &Connection| link.answer != Answer::Timely || link.udp.health == Health::Fails;
        if self.member.settings.keeps_standby || self.links.iter().any(is_troubled) { CONNECTIONS } else { 1 }
    }

    /// Returns for each connection whether it should be closed. The best are kept, and any other that leads to
    /// members whom those do not.
    fn leaving(&self, to_redial: Option<LinkId>) -> Vec<bool> {
        let mut kept: Vec<&Connection> = Vec::new();
        for candidate in self.dialer.ranking(&self.links) {
            let link = self.links.iter().find(|link| link.relay() == candidate.name && link.is_up);
            let is_needed = |link: &&Connection| {
                kept.len() < self.wanted_connections() || kept.iter().all(|other| link.is_apart_from(other))
            };
            kept.extend(link.filter(is_needed));
        }
        let is_surplus = |link: &Connection| link.is_up && kept.iter().all(|other| other.id != link.id);
        self.links.iter().map(|link| link.is_draining || is_surplus(link) || to_redial == Some(link.id)).collect()
    }

    /// Makes `best` the connection in use, and tells each relay whether to send data over UDP or over its WebSocket.
    fn take_into_use(&mut self, best: Option<LinkId>, wall: SystemTime) {
        let before = std::mem::replace(&mut self.in_use, best);
        for link in &mut self.links {
            let (id, web_socket) = (link.id, link.udp.health == Health::Fails);
            let has_changed = std::mem::replace(&mut link.uses_websocket, web_socket) != web_socket;
            if has_changed {
                self.member.command(Command::Carry { id, spool: web_socket.then(|| link.joined.spool.clone()) });
            }
            // Whatever updates the relay was sending, stopping them makes it start again with a snapshot.
            if best == Some(id) && before != best {
                link.is_detour = false;
                self.member.set_detour(id, false);
            }
            if best == Some(id) && (has_changed || before != best) {
                self.generation = next_generation(self.generation, wall);
                self.member
                    .actions
                    .push_back(Action::Send(id, ToRelay::Use { generation: self.generation, web_socket }));
                if web_socket {
                    let (relay, addresses) = (link.relay(), link.joined.admitted.welcome.udp_addresses.join(", "));
                    self.log_once.raise(&format!(
                        "no answer over UDP from relay {relay} at {addresses}: data goes over TCP until there is"
                    ));
                }
            } else if has_changed {
                self.member.actions.push_back(Action::Send(id, ToRelay::Carry { web_socket }));
            }
        }
        if let Some(id) = best.filter(|_| before != best) {
            self.meters.switches.inc();
            self.member.command(Command::Use { id });
            self.member.actions.extend(before.map(|old| Action::Send(old, ToRelay::Standby)));
            self.member.abandon_snapshot();
        }
    }

    /// Finds the connections that lead to members whom the relay in use cannot reach.
    fn follow_detours(&mut self) {
        let is_detour = |link: &&Connection| link.is_up && self.in_use().is_some_and(|used| link.is_apart_from(used));
        let detours: BTreeMap<_, _> =
            self.links.iter().filter(is_detour).map(|link| (link.id, link.joined.admitted.welcome.session)).collect();
        for link in &mut self.links {
            if std::mem::replace(&mut link.is_detour, detours.contains_key(&link.id)) != link.is_detour {
                if link.is_detour {
                    tracing::warn!(
                        "the relay in use cannot reach relay {}, so its members are reached there",
                        link.relay()
                    );
                }
                self.member.set_detour(link.id, link.is_detour);
            }
            let is_carrier = link.uses_websocket && (self.in_use == Some(link.id) || link.is_detour);
            if std::mem::replace(&mut link.is_carrier, is_carrier) != is_carrier {
                self.member.actions.push_back(Action::SetCarrier(link.id, is_carrier));
            }
        }
        self.member.lookups.set_relays(self.in_use, detours, &mut self.member.actions);
    }

    fn on_dialled(&mut self, id: LinkId, outcome: anyhow::Result<Box<Joined>>, now: Now) {
        let Some(target) = self.dialer.dialled(id, outcome.is_err(), now.monotonic) else {
            return self.member.actions.push_back(Action::Close(id));
        };
        match outcome {
            Ok(joined) => {
                self.meters.joins.with_label_values(&["Admitted"]).inc();
                self.on_joined(Connection::new(id, *joined, now.monotonic), now);
            }
            Err(problem) if problem.is::<AlreadyJoined>() => {}
            Err(problem) => {
                let refusal = problem.downcast_ref::<Refusal>();
                let result = refusal.map_or("Unreachable".to_owned(), |refusal| format!("{:?}", refusal.reason));
                self.meters.joins.with_label_values(&[result]).inc();
                let problem = problem.context(format!("cannot join through {target}"));
                // A dead former address is only logged, so that it does not hide the error from a current address.
                if target == Target::Learned && !problem.is::<Refusal>() {
                    self.log_once.raise(&format!("{problem:#}"));
                } else {
                    self.on_problem(&problem, now);
                }
            }
        }
    }

    fn on_joined(&mut self, link: Connection, now: Now) {
        let (id, (ranges, index), Joined { admitted, tcp_address, udp_addresses, .. }) =
            (link.id, link.address(), &link.joined);
        // The newest address assignment wins, unless it is from a relay that does not yet know of our IPv4 address.
        let has_ipv4 = |(ranges, index): (Ranges, Index)| ranges.ipv4_of(index).is_some();
        let is_better = |other: &Connection| other.address().0 == ranges && has_ipv4(other.address());
        if !has_ipv4(link.address()) && self.links.iter().any(is_better) {
            return self.member.actions.push_back(Action::Close(id));
        }
        let outdated = self.links.iter().filter(|other| other.address() != link.address());
        for id in outdated.map(|other| other.id).collect::<Vec<_>>() {
            self.close(id);
        }
        if self.links.is_empty() {
            let relays = udp_addresses.iter().chain([tcp_address]).map(|address| address.ip()).collect();
            self.member.actions.push_back(Action::Attach { ranges, index, relays });
        }
        self.key_ownership.admitted(admitted.welcome.held_since, now.wall);
        self.member.set_allowed_routes(&admitted.relay, admitted.welcome.allowed_routes.clone());
        let binder =
            Binder::new(admitted.welcome.session, admitted.binding_key.clone(), udp_addresses.clone(), now.monotonic);
        self.member.command(Command::Connect { id, binder: Box::new(binder) });
        let state = self.state();
        self.member.actions.push_back(Action::Send(id, state));
        self.links.push(link);
    }

    fn on_probes(&mut self, id: LinkId, udp: Udp, now: Instant) {
        let Some(link) = self.links.iter_mut().find(|link| link.id == id) else { return };
        let (before, families) = (std::mem::replace(&mut link.udp, udp), self.member.families());
        let actions = &mut self.member.actions;
        link.disturbed = (udp.moves != before.moves).then_some(now).or(link.disturbed);
        if udp.moves != before.moves || (before.health, udp.health) == (Health::Works, Health::Fails) {
            actions.push_back(Action::Doubt(id));
        }
        if udp.health == Health::Works && (udp.moves != before.moves || before.health != Health::Works) {
            actions.push_back(Action::Send(id, ToRelay::Observe));
        }
        // The connection is up even if UDP fails, since packets then go over the WebSocket.
        if udp.health != Health::Unknown && !std::mem::replace(&mut link.is_up, true) {
            actions.push_back(Action::Send(id, ToRelay::Up(families)));
        }
    }

    fn on_message(&mut self, id: LinkId, message: ToAgent, now: Now) -> anyhow::Result<()> {
        let is_in_use = self.in_use == Some(id);
        let Some(link) = self.links.iter_mut().find(|link| link.id == id) else { return Ok(()) };
        match message {
            ToAgent::Drain => {
                tracing::info!("relay {} is shutting down", link.relay());
                link.is_draining = true;
            }
            ToAgent::Observed { address } => {
                link.observed = Some(address);
                self.offer_addresses();
            }
            ToAgent::Unreachable { relays } => link.unreachable = relays,
            ToAgent::Relays { relays } if is_in_use => {
                self.dialer.set_listed(relays, now.monotonic, &mut self.member.actions);
            }
            message => self.member.on_message(id, is_in_use, message)?,
        }
        Ok(())
    }

    fn on_lost(&mut self, id: LinkId, problem: anyhow::Error, now: Now) {
        let Some(link) = self.close(id) else { return };
        if now.monotonic - link.opened >= STABLE_AFTER {
            self.dialer.forgive();
            self.log_once.clear();
        }
        self.on_problem(&problem.context(format!("lost relay {}", link.relay())), now);
    }

    fn on_revoked_certificate(&mut self, id: LinkId) {
        let Some(link) = self.close(id) else { return };
        tracing::info!("the certificate that relay {} showed is revoked: connecting again", link.relay());
        self.dialer.forgive();
        if self.links.is_empty() {
            self.member.wait_for_relay("a relay with the new certificate");
        }
    }

    /// Handles a failed or lost connection. A refusal ends the membership only if no other relay still admits us, since
    /// this relay's view may be stale.
    fn on_problem(&mut self, problem: &anyhow::Error, now: Now) {
        let text = format!("{problem:#}");
        self.log_once.raise(&text);
        let reason = problem.downcast_ref::<Refusal>().map(|refusal| refusal.reason);
        if reason.is_some_and(|reason| self.key_ownership.refused(reason, u32::from_ne_bytes(random_bytes()))) {
            while let Some(id) = self.links.last().map(|link| link.id) {
                self.close(id);
            }
        }
        if self.links.is_empty() {
            if reason.is_some_and(Reason::ends_membership) {
                self.dialer.set_listed(Vec::new(), now.monotonic, &mut self.member.actions);
                self.member.drop_network();
            }
            self.member.wait_for_relay(&text);
        }
    }

    fn close(&mut self, id: LinkId) -> Option<Connection> {
        let place = self.links.iter().position(|link| link.id == id)?;
        self.in_use.take_if(|used| *used == id);
        if self.links[place].is_detour {
            self.member.set_detour(id, false);
        }
        self.member.command(Command::Disconnect { id });
        self.member.actions.push_back(Action::Close(id));
        Some(self.links.remove(place))
    }

    fn offer_addresses(&mut self) {
        self.member.offer_addresses(self.links.iter().filter_map(|link| link.observed));
    }

    fn state(&self) -> ToRelay {
        let (state, diagnosis) = self.state.clone();
        ToRelay::State { state, generation: self.state_generation as i64, diagnosis }
    }
}

/// Returns a higher generation. It follows the wall clock, so it also increases across restarts.
fn next_generation(last: u64, wall: SystemTime) -> u64 {
    (last + 1).max(wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64)
}
