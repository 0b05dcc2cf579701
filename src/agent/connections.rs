//! A member's dials and its connections to relays. It carries out the control core's actions that concern them.

use std::collections::HashMap;

use anyhow::ensure;
use tokio::{
    sync::mpsc,
    task::{AbortHandle, JoinSet},
};
use vpc_auth::trust::Trust;

use super::{
    control::{Action, Event, Joined},
    credentials::Credentials,
    dial::Dialled,
    packets::{Commands, LinkId},
    relay_connection::RelayConnection,
};

const MAX_QUEUED_EVENTS: usize = 256;

pub struct Connections {
    pub open: HashMap<LinkId, RelayConnection>,
    dials: HashMap<LinkId, AbortHandle>,
    dial_tasks: JoinSet<(LinkId, anyhow::Result<Box<Dialled>>)>,
    /// The events are boxed, because even an idle channel holds room for 32, and a gateway has one for each device.
    events: (mpsc::Sender<Box<Event>>, mpsc::Receiver<Box<Event>>),
    commands: Commands,
}

pub enum Report {
    Event(Event),
    /// The caller must pass this on to `finish_dial`.
    Dialled(LinkId, anyhow::Result<Box<Dialled>>),
}

impl Connections {
    pub fn new(commands: Commands) -> Self {
        let (open, dials, dial_tasks) = Default::default();
        Self { open, dials, dial_tasks, events: mpsc::channel(MAX_QUEUED_EVENTS), commands }
    }

    /// Carries the action out, or returns it if it is of another kind.
    pub fn carry_out(&mut self, action: Action) -> Option<Action> {
        let connection = |id| self.open.get(&id).into_iter();
        match action {
            Action::Close(id) => {
                self.open.remove(&id);
                self.dials.remove(&id).inspect(|dial| dial.abort());
            }
            Action::Send(id, message) => connection(id).zip([message]).for_each(|(open, message)| open.send(message)),
            Action::Doubt(id) => connection(id).for_each(|open| open.monitor(|liveness| liveness.doubt())),
            Action::SetCarrier(id, is_carrier) => {
                connection(id).for_each(|open| open.monitor(|liveness| liveness.set_carrier(is_carrier)));
            }
            other => return Some(other),
        }
        None
    }

    pub fn start_dial(&mut self, id: LinkId, join: impl Future<Output = anyhow::Result<Dialled>> + Send + 'static) {
        // The future is boxed, so that its large state is freed as soon as the dial ends.
        let join = Box::pin(join);
        self.dials.insert(id, self.dial_tasks.spawn(async move { (id, join.await.map(Box::new)) }));
    }

    /// Waits for a connection's next event, or the end of a dial that has not been closed. It is cancel-safe.
    pub async fn next(&mut self) -> Report {
        loop {
            tokio::select! {
                Some(event) = self.events.1.recv() => return Report::Event(*event),
                Some(ended) = self.dial_tasks.join_next() => {
                    if let Some((id, outcome)) = ended.ok().filter(|(id, _)| self.dials.remove(id).is_some()) {
                        return Report::Dialled(id, outcome);
                    }
                }
            }
        }
    }

    /// Starts to run the connection, unless its certificate has been revoked during the dial.
    pub fn finish_dial(&mut self, id: LinkId, dialled: Dialled, trust: &Trust) -> anyhow::Result<Box<Joined>> {
        let Dialled { joined, socket, credentials, basis } = dialled;
        let is_trusted = |Credentials { ca_file, .. }: &Credentials| trust.anchors(ca_file).includes(&basis);
        ensure!(is_trusted(&credentials), "its certificate has just been revoked");
        let (spool, events, commands) = (joined.spool.clone(), self.events.0.clone(), self.commands.clone());
        self.open.insert(id, RelayConnection::start(id, socket, credentials, basis, spool, events, commands));
        Ok(Box::new(joined))
    }

    /// Returns an event for each connection whose certificate is revoked.
    pub fn revoked(&self, trust: &Trust) -> Vec<Event> {
        self.open
            .iter()
            .filter(|(_, open)| trust.revokes(&open.basis))
            .map(|(id, _)| Event::CertificateRevoked(*id))
            .collect()
    }
}
