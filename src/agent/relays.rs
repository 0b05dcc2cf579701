//! Manages the connections to the relays: one in use, and one on standby. The member has a Tunnel at each.

mod choice;
mod dialer;
mod key_ownership;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::OptionFuture;
use prometheus::{IntCounter, IntCounterVec, IntGauge};
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, MissedTickBehavior, interval, sleep_until},
};
use vpc_auth::{random_bytes, trust::News};
use vpc_protocol::{
    binder::Binder,
    control::{Reason, Refusal, ToAgent, ToRelay},
    path_monitor::Health,
};
use vpc_runtime::{in_progress::InProgress, logging::LogOnce, metrics::Metrics};
use vpc_types::address::{Index, Ranges};

use self::{
    choice::{CONNECTIONS, ConnectionState},
    dialer::{Dialer, Target},
    key_ownership::KeyOwnership,
};
use super::{
    dial::{Connection, JoinAttempt},
    inspect::{self, Inquiries},
    member::LocalMember,
    packets::{Command, LinkId},
    relay_connection::{Event, RelayConnection},
};

/// A connection that ends sooner than this counts as one more failure.
const STABLE_AFTER: Duration = Duration::from_secs(10);
/// A connection stays open this long after its last use, to receive what other relays sent to it before they learned of
/// the switch.
const LINGER: Duration = Duration::from_secs(1);
const CHORE_INTERVAL: Duration = Duration::from_secs(2);
const MAX_QUEUED_EVENTS: usize = 256;

pub struct Relays {
    member: LocalMember,
    dialer: Dialer,
    key_ownership: KeyOwnership,
    links: Vec<RelayConnection>,
    /// The connection in use, and whether data goes over its WebSocket.
    in_use: Option<(LinkId, bool)>,
    /// This increases with each switch of relay or transport.
    generation: u64,
    state_generation: u64,
    /// This is notified when a connection becomes slow to answer, and when it recovers.
    suspicion: Arc<Notify>,
    last_id: LinkId,
    /// The names of the relays that are joined or being joined.
    joined: InProgress<String>,
    events: (mpsc::Sender<Event>, mpsc::Receiver<Event>),
    log_once: LogOnce,
    joins: IntCounterVec,
    switches: IntCounter,
    connections: IntGauge,
}

impl Relays {
    pub fn new(member: LocalMember, metrics: &Metrics) -> Self {
        let joins = metrics.counters("agent_joins_total", "Attempts to join, by their result.", &["result"]);
        for result in
            ["Admitted", "Unreachable", "BadCredential", "NotAllowed", "UnknownNetwork", "LimitReached", "Duplicate"]
        {
            joins.with_label_values(&[result]);
        }
        Self {
            dialer: Dialer::new(
                member.config.relays.clone(),
                member.state.learned_relays(),
                member.state.key.public().seed(),
                member.underlay.clone(),
            ),
            member,
            key_ownership: KeyOwnership::new(u32::from_ne_bytes(random_bytes()), SystemTime::now()),
            links: Vec::new(),
            in_use: None,
            generation: 0,
            state_generation: next_generation(0),
            suspicion: Arc::default(),
            last_id: 0,
            joined: InProgress::default(),
            events: mpsc::channel(MAX_QUEUED_EVENTS),
            log_once: LogOnce::default(),
            joins,
            switches: metrics.counter("agent_relay_switches_total", "Times that a relay was taken into use."),
            connections: metrics.gauge("agent_relay_connections", "Relays that this member is connected to."),
        }
    }

    /// Runs the control loop, which handles the first connection like every later one. Only a problem on this host ends
    /// it.
    pub async fn run(mut self, mut inquiries: Inquiries) -> anyhow::Result<()> {
        let mut chores = interval(CHORE_INTERVAL);
        chores.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let due = self.steer().await;
            let member = &mut self.member;
            tokio::select! {
                Some((id, event)) = self.events.1.recv() => self.on_event(id, event).await,
                Ok(()) = member.packets.udp.changed() => self.on_probes(),
                Some(request) = member.packets.requests.recv() => {
                    member.on_request(request).await.into_iter().for_each(|message| self.tell(message));
                }
                Some(question) = member.questions.recv() => member.on_question(question).into_iter().for_each(|m| self.tell(m)),
                Ok(()) = member.member_state.changed() => {
                    self.state_generation = next_generation(self.state_generation);
                    self.links.iter().for_each(|link| link.send(self.state()));
                }
                dialled = self.dialer.next() => if let Some((target, outcome)) = dialled {
                    self.on_dialled(&target, outcome).await?;
                },
                Some(asker) = inquiries.recv() => drop(asker.send(inspect::describe(&self.links, self.in_use))),
                () = self.suspicion.notified() => {}
                () = member.host.routes_applied() => {}
                _ = chores.tick() => member.run_periodic_work(&mut self.links).await,
                Some(()) = OptionFuture::from(due.map(sleep_until)) => {}
            }
        }
    }

    /// Chooses the relay to use, closes surplus connections and starts dials. Returns when to call it again, or `None`
    /// if only an event can give it more work.
    async fn steer(&mut self) -> Option<Instant> {
        let ranking = self.dialer.ranking(&self.links);
        let is_up = |name: &&str| self.links.iter().any(|link| link.join_result.relay == *name && link.is_up);
        let kept: Vec<_> = ranking.iter().map(|relay| relay.name).filter(is_up).take(CONNECTIONS).collect();
        let is_surplus = |link: &RelayConnection| link.is_up && !kept.contains(&link.join_result.relay.as_str());
        let to_redial = self.dialer.through_shared_address(&self.links);
        let is_leaving = |link: &RelayConnection| link.is_draining || is_surplus(link) || to_redial == Some(link.id);
        let leaving: Vec<_> = self.links.iter().map(is_leaving).collect();

        let state_of = |(link, is_leaving): (&RelayConnection, &bool)| ConnectionState {
            udp: link.udp,
            is_suspect: link.is_suspect(),
            is_leaving: *is_leaving,
            is_in_use: self.uses(link.id),
        };
        if let Some(best) = choice::best(self.links.iter().zip(&leaving).map(state_of)) {
            self.take_into_use(best).await;
        }
        let (now, in_use, mut done) = (Instant::now(), self.in_use.map(|(id, _)| id), Vec::new());
        for (link, is_leaving) in self.links.iter_mut().zip(&leaving) {
            link.spare_since = (*is_leaving && in_use != Some(link.id)).then(|| link.spare_since.unwrap_or(now));
            done.extend(link.spare_since.filter(|since| now - *since >= LINGER).map(|_| link.id));
        }
        for id in done {
            if let Some(link) = self.close(id).await.filter(|_| to_redial == Some(id)) {
                self.dialer.prefer_own_address(&link.join_result.relay);
            }
        }

        let LocalMember { config, state, underlay, .. } = &self.member;
        let instance = self.key_ownership.review(!self.links.is_empty(), SystemTime::now());
        let next_dial = self
            .dialer
            .steer(&self.links, || JoinAttempt::new(config, state, instance, &self.joined, underlay.clone()));
        self.connections.set(self.links.len() as i64);
        self.member.report(self.links.iter().find(|link| in_use == Some(link.id)));
        self.links.iter().for_each(|link| link.set_carrier(self.in_use == Some((link.id, true))));
        self.links.iter().filter_map(|link| Some(link.spare_since? + LINGER)).chain(next_dial).min()
    }

    async fn take_into_use(&mut self, place: usize) {
        let link = &self.links[place];
        let over_websocket = link.udp.health == Health::Fails;
        let before = self.in_use.replace((link.id, over_websocket));
        if before == self.in_use {
            return;
        }
        self.generation = next_generation(self.generation);
        link.send(ToRelay::Use { generation: self.generation, web_socket: over_websocket });
        let spool = over_websocket.then(|| link.spool.clone());
        self.member.packets.commands.send(Command::Use { id: link.id, spool }).await;
        if over_websocket {
            let (relay, addresses) = (&link.join_result.relay, link.join_result.welcome.udp_addresses.join(", "));
            self.log_once.raise(&format!(
                "no answer over UDP from relay {relay} at {addresses}: data goes over TCP until there is"
            ));
        }
        if before.is_none_or(|(id, _)| id != link.id) {
            self.switches.inc();
            self.links
                .iter()
                .filter(|old| before.is_some_and(|(id, _)| id == old.id))
                .for_each(|old| old.send(ToRelay::Standby));
            self.member.follow_at(link);
        }
    }

    async fn on_dialled(&mut self, target: &Target, outcome: anyhow::Result<Box<Connection>>) -> anyhow::Result<()> {
        let result = match outcome.as_ref().map_err(anyhow::Error::downcast_ref::<Refusal>) {
            Ok(_) => "Admitted".to_owned(),
            Err(refusal) => refusal.map_or("Unreachable".to_owned(), |refusal| format!("{:?}", refusal.reason)),
        };
        let connection = match outcome {
            Ok(connection) => *connection,
            Err(problem) if problem.is::<super::dial::Joined>() => return Ok(()),
            Err(problem) => {
                self.joins.with_label_values(&[result]).inc();
                let problem = problem.context(format!("cannot join through {target}"));
                // A dead former address is only logged, so that it does not hide the error from a current address.
                if *target == Target::Learned && !problem.is::<Refusal>() {
                    self.log_once.raise(&format!("{problem:#}"));
                } else {
                    self.on_problem(problem).await;
                }
                return Ok(());
            }
        };
        self.joins.with_label_values(&[result]).inc();
        let join_result = &connection.join_result;
        // The relay's certificate may have been revoked during the dial.
        let anchors = self.member.state.trust().anchors(&join_result.ca_file);
        let Some(basis) = connection.receiver.certificate.as_ref().and_then(|it| anchors.basis_of(it)) else {
            return Ok(());
        };
        // The newest address assignment wins, unless it is from a relay that does not yet know of our IPv4 address.
        let has_ipv4 = |(ranges, index): (Ranges, Index)| ranges.ipv4_of(index).is_some();
        let is_better = |address: (Ranges, Index)| address.0 == join_result.welcome.ranges && has_ipv4(address);
        if !has_ipv4(join_result.address()) && self.links.iter().any(|link| is_better(link.join_result.address())) {
            return Ok(());
        }
        let outdated = self.links.iter().filter(|link| link.join_result.address() != join_result.address());
        for id in outdated.map(|link| link.id).collect::<Vec<_>>() {
            self.close(id).await;
        }
        if self.links.is_empty() {
            self.member.attach(join_result).await?;
        }
        self.key_ownership.admitted(join_result.welcome.held_since, SystemTime::now());
        self.last_id += 1;
        let (id, commands) = (self.last_id, self.member.packets.commands.clone());
        let (key, addresses) = (join_result.binding_key.clone(), join_result.udp_addresses.clone());
        let binder = Box::new(Binder::new(join_result.welcome.session, key, addresses, std::time::Instant::now()));
        commands.send(Command::Connect { id, binder }).await;
        let link =
            RelayConnection::start(id, connection, basis, self.events.0.clone(), commands, self.suspicion.clone());
        link.send(self.state());
        self.links.push(link);
        Ok(())
    }

    fn on_probes(&mut self) {
        let families = self.member.families();
        for (id, udp) in self.member.packets.udp.borrow_and_update().iter() {
            let Some(link) = self.links.iter_mut().find(|link| link.id == *id) else { continue };
            let before = std::mem::replace(&mut link.udp, *udp);
            if udp.moves != before.moves || (before.health, udp.health) == (Health::Works, Health::Fails) {
                link.doubt();
            }
            if udp.health == Health::Works && (udp.moves != before.moves || before.health != Health::Works) {
                link.send(ToRelay::Observe);
            }
            // The connection is up even if UDP fails, since packets then go over the WebSocket.
            if udp.health != Health::Unknown && !std::mem::replace(&mut link.is_up, true) {
                link.send(ToRelay::Up(families));
            }
        }
    }

    async fn on_event(&mut self, id: LinkId, event: anyhow::Result<ToAgent>) {
        let is_in_use = self.uses(id);
        let Some(link) = self.links.iter_mut().find(|link| link.id == id) else { return };
        let handled = match event {
            Ok(ToAgent::Drain) => {
                tracing::info!("relay {} is shutting down", link.join_result.relay);
                link.is_draining = true;
                Ok(())
            }
            Ok(ToAgent::Probe { id, to }) => {
                self.member.prober.start(id, to, link.answer_later(ToRelay::Probed));
                Ok(())
            }
            Ok(ToAgent::Observed { address }) => {
                link.join_result.observed = Some(address);
                self.member.offer_addresses(&self.links).await;
                Ok(())
            }
            Ok(ToAgent::Trust { bundle, generation }) => {
                let ca_file = link.join_result.ca_file.clone();
                self.on_trust(&News { bundle: &bundle, generation, ca_file: &ca_file }).await;
                Ok(())
            }
            Ok(_) if !is_in_use => Ok(()),
            Ok(ToAgent::Relays { relays }) => {
                let stored =
                    self.dialer.set_listed(relays).map(|learned| self.member.state.set_learned_relays(learned));
                if let Some(Err(error)) = stored {
                    self.log_once
                        .raise(&format!("cannot store the list of relays ({error}): make --state-dir writable"));
                }
                Ok(())
            }
            Ok(message) => self.member.on_message(message).await,
            Err(problem) => Err(problem),
        };
        if let Err(problem) = handled
            && let Some(link) = self.close(id).await
        {
            if link.opened.elapsed() >= STABLE_AFTER {
                self.dialer.forgive();
                self.log_once.clear();
            }
            self.on_problem(problem.context(format!("lost relay {}", link.join_result.relay))).await;
        }
    }

    /// Applies an update of the trusted CAs, and closes connections whose certificates are revoked. That includes the
    /// one that brought the update, since a holder of the old key could otherwise repeat the update and stay connected.
    async fn on_trust(&mut self, event: &News<'_>) {
        let (state, open) = (&mut self.member.state, self.links.iter().map(|link| &link.basis));
        let trust = match state.trust().after(event, open, chrono::Utc::now().timestamp()) {
            Ok(trust) => trust,
            Err(problem) => return self.log_once.raise(&format!("a relay's news of the CA is ignored: {problem}")),
        };
        if let Err(error) = state.set_trust(trust, event.ca_file) {
            self.log_once.raise(&format!("cannot store which relays to trust ({error}): make --state-dir writable"));
        }
        let revoked = self.links.iter().filter(|link| state.trust().revokes(&link.basis));
        for (id, relay) in revoked.map(|link| (link.id, link.join_result.relay.clone())).collect::<Vec<_>>() {
            tracing::info!("the certificate that relay {relay} showed is revoked: connecting again");
            self.close(id).await;
            self.dialer.forgive();
        }
        if self.links.is_empty() {
            self.member.wait_for_relay("a relay with the new certificate");
        }
    }

    /// Handles a failed or lost connection. A refusal ends the membership only if no other relay still admits us, since
    /// this relay's view may be stale.
    async fn on_problem(&mut self, problem: anyhow::Error) {
        let text = format!("{problem:#}");
        self.log_once.raise(&text);
        let reason = problem.downcast_ref::<Refusal>().map(|refusal| refusal.reason);
        if reason.is_some_and(|reason| self.key_ownership.refused(reason, u32::from_ne_bytes(random_bytes()))) {
            while let Some(id) = self.links.last().map(|link| link.id) {
                self.close(id).await;
            }
        }
        if self.links.is_empty() {
            if reason.is_some_and(Reason::ends_membership) {
                self.dialer.set_listed(Vec::new());
                self.member.drop_network().await;
            }
            self.member.wait_for_relay(&text);
        }
    }

    async fn close(&mut self, id: LinkId) -> Option<RelayConnection> {
        self.in_use.take_if(|(used, _)| *used == id);
        self.member.packets.commands.send(Command::Disconnect { id }).await;
        self.links.iter().position(|link| link.id == id).map(|place| self.links.remove(place))
    }

    fn state(&self) -> ToRelay {
        let (state, diagnosis) = (*self.member.member_state.borrow(), self.member.diagnosis());
        ToRelay::State { state, generation: self.state_generation as i64, diagnosis }
    }

    fn uses(&self, id: LinkId) -> bool {
        self.in_use.is_some_and(|(used, _)| used == id)
    }

    /// Sends a message to the relay in use, or drops it if there is none. All peers are looked up again at the next
    /// relay.
    fn tell(&self, message: ToRelay) {
        if let Some(link) = self.links.iter().find(|link| self.uses(link.id)) {
            link.send(message);
        }
    }
}

/// Returns a higher generation. It follows the wall clock, so it also increases across restarts.
fn next_generation(last: u64) -> u64 {
    (last + 1).max(chrono::Utc::now().timestamp_millis() as u64)
}
