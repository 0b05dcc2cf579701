//! Runs the control core: feeds it what the connections, the packet threads and the host report, and carries out its
//! actions.

use std::{
    collections::HashMap,
    time::{Instant, SystemTime},
};

use anyhow::anyhow;
use futures::future::join_all;
use tokio::{
    sync::mpsc,
    task::{AbortHandle, JoinSet},
    time::{MissedTickBehavior, interval, sleep_until},
};
use vpc_auth::trust::News;
use vpc_platform::interfaces;
use vpc_protocol::control::{Diagnosis, Refusal, RelayInfo, Settings, ToAgent, ToRelay};
use vpc_runtime::logging::LogOnce;

use super::{
    TokenFile,
    control::{self, Action, CHORE_INTERVAL, Control, Dial, Event, Now},
    credentials::Credentials,
    dial::{self, Dialled},
    environment::Environment,
    inspect::{self, Inquiries},
    packets::LinkId,
    relay_connection::RelayConnection,
    state::LastNetwork,
};

const MAX_QUEUED_EVENTS: usize = 256;

struct ControlLoop {
    control: Control,
    environment: Environment,
    connections: HashMap<LinkId, RelayConnection>,
    dials: HashMap<LinkId, AbortHandle>,
    dial_tasks: JoinSet<(LinkId, anyhow::Result<Dialled>)>,
    surveys: JoinSet<Event>,
    events: mpsc::Sender<Event>,
    log_once: LogOnce,
}

pub fn now() -> Now {
    Now { monotonic: Instant::now(), wall: SystemTime::now() }
}

/// Runs until there is a problem on this host, which reconnecting cannot fix.
pub async fn run(control: Control, environment: Environment, mut inquiries: Inquiries) -> anyhow::Result<()> {
    let (events, mut reported) = mpsc::channel(MAX_QUEUED_EVENTS);
    let (connections, dials, dial_tasks, surveys, log_once) = Default::default();
    let mut this = ControlLoop { control, environment, connections, dials, dial_tasks, surveys, events, log_once };
    this.environment.member_state.mark_changed();
    let mut chores = interval(CHORE_INTERVAL);
    chores.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        this.carry_out_actions().await?;
        let due = this.control.poll(now());
        this.carry_out_actions().await?;
        this.control.report(this.environment.host.has_applied_routes());
        let Environment { packets, questions, member_state, host, is_node, closed_ports, session, .. } =
            &mut this.environment;
        let event = tokio::select! {
            Some(event) = reported.recv() => this.intercept(event),
            Ok(()) = packets.udp.changed() => Some(Event::Probed(packets.udp.borrow_and_update().clone())),
            Some(request) = packets.requests.recv() => Some(Event::Request(request)),
            Some(question) = questions.recv() => Some(Event::Question(question)),
            Ok(()) = member_state.changed() => {
                let diagnosis = Diagnosis { cluster_node: *is_node, closed_ports: closed_ports.borrow().clone() };
                Some(Event::State(*member_state.borrow(), diagnosis))
            }
            Some(ended) = this.dial_tasks.join_next() => ended.ok().and_then(|(id, outcome)| this.finish_dial(id, outcome)),
            Some(surveyed) = this.surveys.join_next() => surveyed.ok(),
            Some(asker) = inquiries.recv() => asker.send(inspect::describe(&this.control)).ok().and(None),
            () = host.routes_applied() => None,
            () = session.renewed.notified() => Some(this.run_periodic_work()),
            _ = chores.tick() => Some(this.run_periodic_work()),
            () = sleep_until(due.into()) => None,
        };
        event.into_iter().for_each(|event| this.control.handle(event, now()));
    }
}

impl ControlLoop {
    async fn carry_out_actions(&mut self) -> anyhow::Result<()> {
        while let Some(action) = self.control.next_action() {
            let Environment { host, packets, resolver, state, overlap, .. } = &mut self.environment;
            let connection = |id| self.connections.get(&id).into_iter();
            match action {
                Action::Dial(dial) => self.start_dial(*dial),
                Action::Survey(relays) => self.start_survey(relays),
                Action::Close(id) => {
                    self.connections.remove(&id);
                    self.dials.remove(&id).inspect(|dial| dial.abort());
                }
                Action::Send(id, message) => {
                    connection(id).zip([message]).for_each(|(open, message)| open.send(message))
                }
                Action::Doubt(id) => connection(id).for_each(|open| open.monitor(|liveness| liveness.doubt())),
                Action::SetCarrier(id, is_carrier) => {
                    connection(id).for_each(|open| open.monitor(|liveness| liveness.set_carrier(is_carrier)));
                }
                Action::Packets(command) => packets.commands.send(command).await,
                Action::Attach { ranges, index, relays } => {
                    overlap.send_replace(host.attach(ranges, index, &relays).await?);
                    self.control.handle(Event::Attached, now());
                }
                Action::ApplyRoutes { before, now } => host.apply_routes(&before, &now),
                Action::ApplyDns(settings) => self.apply_dns(settings),
                Action::AwaitRules => resolver.rules_programmed().await,
                Action::StoreRelays(learned) => {
                    let stored = state.set_learned_relays(&learned);
                    self.warn_unless_stored("the list of relays", stored);
                }
            }
        }
        Ok(())
    }

    /// Starts a dial. The credentials are read again for each one.
    fn start_dial(&mut self, dial: Dial) {
        let Environment { config, state, underlay, .. } = &self.environment;
        let (id, credentials, underlay) =
            (dial.id, Credentials::read(&config.credential_files, Some(state)), underlay.clone());
        let session = self.environment.session.clone();
        let join = async move {
            let credentials = credentials?;
            let token = credentials.presented.token.clone();
            dial::join(dial, credentials, &underlay)
                .await
                .inspect_err(|problem| session.note_failed_join(&token, problem))
        };
        self.dials.insert(id, self.dial_tasks.spawn(async move { (id, join.await) }));
    }

    fn finish_dial(&mut self, id: LinkId, outcome: anyhow::Result<Dialled>) -> Option<Event> {
        self.dials.remove(&id)?;
        let start = |Dialled { joined, socket, credentials }| {
            // The relay's certificate may have been revoked during the dial.
            let anchors = self.environment.state.trust().anchors(&credentials.ca_file);
            let basis = socket.1.certificate.as_ref().and_then(|certificate| anchors.basis_of(certificate));
            let basis = basis.ok_or_else(|| anyhow!("its certificate has just been revoked"))?;
            let (spool, events, commands) =
                (joined.spool.clone(), self.events.clone(), self.environment.packets.commands.clone());
            self.connections
                .insert(id, RelayConnection::start(id, socket, credentials, basis, spool, events, commands));
            Ok(Box::new(joined))
        };
        let joined = outcome.and_then(start);
        Some(Event::Dialled(id, joined.map_err(|problem| self.follow_refusal(problem))))
    }

    /// Notes a refusal of the token, and adds what a person can do about it.
    fn follow_refusal(&self, mut problem: anyhow::Error) -> anyhow::Error {
        let Environment { session, config, .. } = &self.environment;
        let is_login = matches!(config.credential_files.token, TokenFile::Login(_));
        if session.note_problem(&problem)
            && is_login
            && let Some(refusal) = problem.downcast_mut::<Refusal>()
        {
            refusal.message += &format!("; to log in again, {}", config.way_to_log_in());
        }
        problem
    }

    fn start_survey(&mut self, relays: Vec<RelayInfo>) {
        let underlay = self.environment.underlay.clone();
        self.surveys.spawn(async move {
            let measure = async |relay: RelayInfo| {
                Some((relay.name.clone(), dial::distance(control::addresses_of(&relay), &underlay).await?))
            };
            Event::Surveyed(join_all(relays.into_iter().map(measure)).await.into_iter().flatten().collect())
        });
    }

    /// Handles the messages that concern this host, TLS or the session, and returns any other event.
    fn intercept(&mut self, event: Event) -> Option<Event> {
        match event {
            Event::Message(from, ToAgent::Probe { id, to }) => {
                self.environment.prober.start(id, to, self.connections.get(&from)?.answer_later(ToRelay::Probed));
            }
            Event::Message(from, ToAgent::Trust { bundle, generation }) => {
                let ca_file = self.connections.get(&from)?.ca_file.clone();
                self.update_trust(&News { bundle: &bundle, generation, ca_file: &ca_file });
            }
            Event::Message(_, ToAgent::Session(report)) => self.environment.session.note_report(report),
            Event::Lost(id, problem) => return Some(Event::Lost(id, self.follow_refusal(problem))),
            event => return Some(event),
        }
        None
    }

    /// Applies an update of the trusted CAs, and closes connections whose certificates are revoked. That includes the
    /// one that brought the update, since a holder of the old key could otherwise repeat the update and stay connected.
    fn update_trust(&mut self, news: &News) {
        let (state, open) = (&mut self.environment.state, self.connections.values().map(|open| &open.basis));
        let stored = match state.trust().after(news, open, chrono::Utc::now().timestamp()) {
            Ok(trust) => state.set_trust(trust, news.ca_file),
            Err(problem) => return self.log_once.raise(&format!("a relay's news of the CA is ignored: {problem}")),
        };
        for (id, _) in self.connections.iter().filter(|(_, open)| state.trust().revokes(&open.basis)) {
            self.control.handle(Event::CertificateRevoked(*id), now());
        }
        self.warn_unless_stored("which relays to trust", stored);
    }

    fn apply_dns(&mut self, dns: Settings) {
        let Environment { config, resolver, state, host, .. } = &mut self.environment;
        let ranges = resolver.zone().ranges.filter(|_| config.is_sole_dns_server());
        let stored = ranges.map_or(Ok(()), |ranges| state.set_last_network(&LastNetwork { ranges, dns }));
        host.apply_dns();
        self.warn_unless_stored("the DNS settings", stored);
    }

    fn run_periodic_work(&mut self) -> Event {
        let Environment { config, state, underlay, .. } = &self.environment;
        for connection in self.connections.values_mut() {
            connection
                .presented
                .renewal(&config.credential_files)
                .into_iter()
                .for_each(|renewal| connection.send(renewal));
        }
        let stored = underlay.known().map_or(Ok(()), |known| state.set_relay_addresses(&known));
        self.warn_unless_stored("relays' addresses", stored);
        Event::LocalAddresses(interfaces::addresses())
    }

    fn warn_unless_stored(&mut self, what: &str, stored: anyhow::Result<()>) {
        if let Err(error) = stored {
            self.log_once.raise(&format!("cannot store {what} ({error}): make --state-dir writable"));
        }
    }
}
