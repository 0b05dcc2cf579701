//! Runs one hosted member's control core.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::{sleep_until, timeout},
};
use vpc_protocol::control::{Diagnosis, Families, MemberState, Reason, Refusal, ToAgent, ToRelay};
use vpc_runtime::admin::Readiness;

use super::{
    Hosting,
    member::{MemberSpec, Phase, Signal},
};
use crate::{
    config::Declared,
    connections::{Connections, Report},
    control::{Action, Control, Dial, Event, Identity, Settings, TOPIC},
    control_loop::now,
    credentials::{Credentials, Presented},
    dial,
    dns::{Question, Resolver},
    flow_reports::FlowReports,
    packets::{Commands, LinkId, Request, Udp},
    probe::Prober,
    routes::{RouteOptions, map::RouteMap},
    services::feed::Feed,
};

/// A dial that takes longer lets another start, so that those of a dead relay do not hold up the rest.
const LONGEST_TURN: Duration = Duration::from_millis(250);

/// The control loop's ends of what it shares with the packet thread.
pub struct Wiring {
    pub hosting: Arc<Hosting>,
    pub resolver: Resolver,
    pub prober: Prober,
    pub flow_reports: Arc<FlowReports>,
    pub commands: Commands,
    pub signal: Arc<Signal>,
    pub questions: mpsc::Receiver<Question>,
    pub requests: mpsc::Receiver<Request>,
    pub udp: watch::Receiver<Vec<(LinkId, Udp)>>,
    pub state: watch::Receiver<MemberState>,
}

struct ControlLoop {
    control: Control,
    connections: Connections,
    presented: Presented,
    wiring: Wiring,
}

/// Runs until another process has taken the member over.
pub async fn run(spec: MemberSpec, port: u16, wiring: Wiring) {
    let (MemberSpec { network, name, key, kind, token, exit_node }, Wiring { hosting, resolver, .. }) = (spec, &wiring);
    let (routing, readiness) =
        (RouteOptions { subnets: true, exit_node, ..RouteOptions::default() }, Readiness::waiting_for(TOPIC));
    resolver.zone().routes = RouteMap::new(routing.clone());
    let mut services = Feed::new(resolver.clone(), None, None);
    services.listings = Some(hosting.listings.clone());
    let declared = Declared { name, labels: Default::default(), zone: None, node_name: None };
    let settings = Settings {
        identity: Identity { network, key, declared, routing },
        direct_port: hosting.config.allows_direct_paths.then_some(port),
        is_node: false,
        keeps_standby: false,
        flow_reports: wiring.flow_reports.clone(),
        resolver: resolver.clone(),
        services,
        readiness: readiness.clone(),
    };
    let (mut credentials, learned) = (hosting.credentials.subscribe(), hosting.learned.lock().clone());
    let mut this = ControlLoop {
        control: Control::new(settings, hosting.config.relays.clone(), learned, hosting.meters.clone(), now()),
        connections: Connections::new(wiring.commands.clone()),
        presented: Presented { kind: Some(kind), ..token.into() },
        wiring,
    };
    loop {
        let addresses = this.wiring.hosting.local_addresses.lock().clone();
        this.control.handle(Event::LocalAddresses(addresses), now());
        this.carry_out_actions().await;
        let due = this.control.poll(now());
        this.carry_out_actions().await;
        this.control.report(true);
        if readiness.is_ready() {
            this.wiring.signal.advance(Phase::Joined);
        }
        let Wiring { hosting, questions, requests, udp, state, .. } = &mut this.wiring;
        let events = tokio::select! {
            report = this.connections.next() => Vec::from_iter(this.take(report)),
            Ok(()) = udp.changed() => vec![Event::Probed(udp.borrow_and_update().clone())],
            Some(request) = requests.recv() => vec![Event::Request(request)],
            Some(question) = questions.recv() => vec![Event::Question(question)],
            Ok(()) = state.changed() => vec![Event::State(*state.borrow(), Diagnosis::default())],
            Ok(()) = credentials.changed() => this.connections.revoked(hosting.state.lock().trust()),
            () = sleep_until(due.into()) => Vec::new(),
        };
        for event in events {
            if has_moved(&event) {
                tracing::info!("it has moved to another gateway");
                return this.wiring.signal.advance(Phase::Moved);
            }
            this.control.handle(event, now());
        }
    }
}

/// Returns whether a relay has given the member to a newer process. Joining again would take it back.
fn has_moved(event: &Event) -> bool {
    let (Event::Lost(_, problem) | Event::Dialled(_, Err(problem))) = event else { return false };
    problem.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.reason == Reason::Duplicate)
}

impl ControlLoop {
    async fn carry_out_actions(&mut self) {
        while let Some(action) = self.control.next_action() {
            match self.connections.carry_out(action) {
                Some(Action::Dial(dial)) => self.start_dial(*dial),
                Some(Action::Survey(_)) => {
                    let distances = self.wiring.hosting.distances.lock().clone();
                    self.control.handle(Event::Surveyed(distances), now());
                }
                Some(Action::Packets(command)) => self.wiring.commands.send(command).await,
                Some(Action::Attach { ranges, index, .. }) => {
                    self.wiring.resolver.zone().families =
                        Families { ipv4: ranges.ipv4_of(index).is_some(), ipv6: true };
                    self.control.handle(Event::Attached, now());
                }
                // There is no host to set up, and the process learns of relays by itself.
                _ => {}
            }
        }
    }

    fn start_dial(&mut self, dial: Dial) {
        let (hosting, presented) = (self.wiring.hosting.clone(), self.presented.clone());
        self.connections.start_dial(dial.id, async move {
            let turn = hosting.dials.acquire().await;
            let credentials = Credentials { presented, ..hosting.credentials.borrow().clone() };
            let mut join = Box::pin(dial::join(dial, credentials, &hosting.underlay));
            if let Ok(joined) = timeout(LONGEST_TURN, &mut join).await {
                return joined;
            }
            drop(turn);
            join.await
        });
    }

    fn take(&mut self, report: Report) -> Option<Event> {
        let Wiring { hosting, prober, .. } = &self.wiring;
        match report {
            Report::Dialled(id, outcome) => {
                let finish = |dialled: Box<_>| self.connections.finish_dial(id, *dialled, hosting.state.lock().trust());
                Some(Event::Dialled(id, outcome.and_then(finish)))
            }
            Report::Event(Event::Message(from, ToAgent::Probe { id, to })) => {
                prober.start(id, to, self.connections.open.get(&from)?.answer_later(ToRelay::Probed));
                None
            }
            Report::Event(event) => Some(event),
        }
    }
}
