//! Runs the control core: feeds it what the connections, the packet threads and the host report, and carries out its
//! actions.

use std::time::{Instant, SystemTime};

use futures::future::join_all;
use tokio::{
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep_until},
};
use vpc_auth::trust::News;
use vpc_platform::interfaces;
use vpc_protocol::control::{Diagnosis, Refusal, RelayInfo, Settings, ToAgent, ToRelay};
use vpc_runtime::logging::LogOnce;

use super::{
    TokenFile,
    connections::{Connections, Report},
    control::{self, Action, CHORE_INTERVAL, Control, Dial, Event, Now},
    credentials::Credentials,
    dial::{self, Dialled},
    environment::Environment,
    inspect::{self, Inquiries},
    packets::LinkId,
    state::LastNetwork,
};

struct ControlLoop {
    control: Control,
    environment: Environment,
    connections: Connections,
    surveys: JoinSet<Event>,
    log_once: LogOnce,
}

pub fn now() -> Now {
    Now { monotonic: Instant::now(), wall: SystemTime::now() }
}

/// Runs until there is a problem on this host, which reconnecting cannot fix.
pub async fn run(control: Control, environment: Environment, mut inquiries: Inquiries) -> anyhow::Result<()> {
    let (connections, (surveys, log_once)) =
        (Connections::new(environment.packets.commands.clone()), Default::default());
    let mut this = ControlLoop { control, environment, connections, surveys, log_once };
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
            report = this.connections.next() => match report {
                Report::Event(event) => this.intercept(event),
                Report::Dialled(id, outcome) => Some(this.finish_dial(id, outcome)),
            },
            Ok(()) = packets.udp.changed() => Some(Event::Probed(packets.udp.borrow_and_update().clone())),
            Some(request) = packets.requests.recv() => Some(Event::Request(request)),
            Some(question) = questions.recv() => Some(Event::Question(question)),
            Ok(()) = member_state.changed() => {
                let diagnosis = Diagnosis { cluster_node: *is_node, closed_ports: closed_ports.borrow().clone() };
                Some(Event::State(*member_state.borrow(), diagnosis))
            }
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
            let Some(action) = self.connections.carry_out(action) else { continue };
            match action {
                Action::Dial(dial) => self.start_dial(*dial),
                Action::Survey(relays) => self.start_survey(relays),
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
                Action::Close(_) | Action::Send(..) | Action::Doubt(_) | Action::SetCarrier(..) => {}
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
        self.connections.start_dial(id, join);
    }

    fn finish_dial(&mut self, id: LinkId, outcome: anyhow::Result<Box<Dialled>>) -> Event {
        let joined =
            outcome.and_then(|dialled| self.connections.finish_dial(id, *dialled, self.environment.state.trust()));
        Event::Dialled(id, joined.map_err(|problem| self.follow_refusal(problem)))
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
                self.environment.prober.start(id, to, self.connections.open.get(&from)?.answer_later(ToRelay::Probed));
            }
            Event::Message(from, ToAgent::Trust { bundle, generation }) => {
                let ca_file = self.connections.open.get(&from)?.ca_file.clone();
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
        let (state, open) = (&mut self.environment.state, self.connections.open.values().map(|open| &open.basis));
        let stored = match state.trust().after(news, open, chrono::Utc::now().timestamp()) {
            Ok(trust) => state.set_trust(trust, news.ca_file),
            Err(problem) => return self.log_once.raise(&format!("a relay's news of the CA is ignored: {problem}")),
        };
        self.connections.revoked(state.trust()).into_iter().for_each(|event| self.control.handle(event, now()));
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
        for connection in self.connections.open.values_mut() {
            connection
                .presented
                .renewal(&config.credential_files)
                .into_iter()
                .for_each(|renewal| connection.send(renewal));
        }
        let stored = underlay.known().map_or(Ok(()), |known| state.set_relay_addresses(&known));
        self.warn_unless_stored("relays' addresses", stored);
        let stored = self.store_routed_names();
        self.warn_unless_stored("the routed names", stored);
        Event::LocalAddresses(interfaces::addresses())
    }

    fn store_routed_names(&self) -> anyhow::Result<()> {
        let (state, zone) = (&self.environment.state, self.environment.resolver.zone());
        let accepted = zone.overrides.routes().filter_map(|(pattern, _)| pattern.parse().ok());
        let (accepted, router) =
            (zone.routes.options.subnets.then(|| Vec::from_iter(accepted)), zone.domain_router.clone());
        drop(zone);
        accepted.map_or(Ok(()), |names| state.set_accepted_names(&names))?;
        router.map(|router| router.table().stored()).map_or(Ok(()), |names| state.set_routed_names(&names))
    }

    fn warn_unless_stored(&mut self, what: &str, stored: anyhow::Result<()>) {
        if let Err(error) = stored {
            self.log_once.raise(&format!("cannot store {what} ({error}): make --state-dir writable"));
        }
    }
}
