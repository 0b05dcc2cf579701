//! Runs one connection to a relay after the join. Each has its own task, so a relay that hangs blocks no other.

use std::{convert::Infallible, sync::Arc, time::Instant};

use anyhow::bail;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc},
    task::JoinSet,
    time::timeout_at,
};
use vpc_auth::trust::Basis;
use vpc_protocol::control::{MAX_PEERS, ToAgent, ToRelay};
use vpc_transport::{
    channel::{Incoming, Receiver, Sender},
    spool::Spool,
};

use crate::{
    control::{Event, Liveness, Verdict},
    credentials::{Credentials, Presented},
    packets::{Command, Commands, LinkId},
};

/// This is enough to look up every peer again at once.
const MAX_QUEUED_MESSAGES: usize = MAX_PEERS + 4096;

/// A joined connection to a relay. Dropping it closes the connection.
pub struct RelayConnection {
    pub basis: Basis,
    pub ca_file: String,
    pub presented: Presented,
    outbox: mpsc::Sender<Box<ToRelay>>,
    signals: Arc<Signals>,
    _task: JoinSet<()>,
}

struct Signals {
    liveness: Mutex<Liveness>,
    liveness_changed: Notify,
    ping: Notify,
    overflowed: Notify,
}

impl RelayConnection {
    pub fn start(
        id: LinkId,
        (sender, receiver): (Sender, Receiver),
        Credentials { presented, ca_file, .. }: Credentials,
        basis: Basis,
        spool: Arc<Spool>,
        events: mpsc::Sender<Box<Event>>,
        commands: Commands,
    ) -> Self {
        let (outbox, messages) = mpsc::channel(MAX_QUEUED_MESSAGES);
        let (liveness, (liveness_changed, ping, overflowed)) =
            (Mutex::new(Liveness::new(Instant::now())), Default::default());
        let (signals, mut task) = (Arc::new(Signals { liveness, liveness_changed, ping, overflowed }), JoinSet::new());
        let own = signals.clone();
        task.spawn(async move {
            let Err(problem) = tokio::select! {
                biased;
                ended = listen(id, receiver, &own, &events, &commands) => ended,
                ended = speak(sender, messages, &spool, &own) => ended,
                ended = check_liveness(id, &own, &events) => ended,
                () = own.overflowed.notified() => Err(anyhow::anyhow!("it does not keep up with our requests")),
            };
            send(&events, Event::Lost(id, problem)).await.ok();
        });
        Self { basis, ca_file, presented, outbox, signals, _task: task }
    }

    pub fn send(&self, message: ToRelay) {
        if self.outbox.try_send(message.into()).is_err() {
            self.signals.overflowed.notify_one();
        }
    }

    /// Returns a callback that sends an answer later. The answer is dropped if the connection has ended by then.
    pub fn answer_later<T>(&self, wrap: fn(T) -> ToRelay) -> impl FnOnce(T) + Send + use<T> {
        let outbox = self.outbox.clone();
        move |answer| drop(outbox.try_send(wrap(answer).into()))
    }

    /// Changes how the connection's liveness is checked.
    pub fn monitor(&self, change: impl FnOnce(&mut Liveness)) {
        change(&mut self.signals.liveness.lock());
        self.signals.liveness_changed.notify_one();
    }
}

async fn listen(
    id: LinkId,
    mut receiver: Receiver,
    signals: &Signals,
    events: &mpsc::Sender<Box<Event>>,
    commands: &Commands,
) -> anyhow::Result<Infallible> {
    loop {
        let incoming = receiver.next().await?;
        if signals.liveness.lock().heard(Instant::now()) {
            signals.liveness_changed.notify_one();
        }
        match incoming {
            Incoming::Message(ToAgent::Refused(refusal)) => bail!(refusal),
            Incoming::Message(message) => send(events, Event::Message(id, message)).await?,
            Incoming::Datagrams(frame) => commands.send(Command::Frame(frame)).await,
            Incoming::Pong | Incoming::Nothing => {}
        }
    }
}

async fn speak(
    mut sender: Sender,
    mut messages: mpsc::Receiver<Box<ToRelay>>,
    spool: &Spool,
    signals: &Signals,
) -> anyhow::Result<Infallible> {
    loop {
        tokio::select! {
            biased;
            Some(message) = messages.recv() => {
                sender.feed(&*message).await?;
                if messages.is_empty() {
                    sender.flush().await?;
                }
            }
            () = signals.ping.notified() => sender.ping().await?,
            frames = spool.take() => sender.send_frames(frames).await?,
        }
    }
}

async fn check_liveness(
    id: LinkId,
    signals: &Signals,
    events: &mpsc::Sender<Box<Event>>,
) -> anyhow::Result<Infallible> {
    loop {
        let verdict = signals.liveness.lock().poll(Instant::now());
        match verdict {
            Some(Verdict::Ping) => signals.ping.notify_one(),
            Some(Verdict::Report(answer)) => send(events, Event::Checked(id, answer)).await?,
            None => {
                let due = signals.liveness.lock().deadline();
                timeout_at(due.into(), signals.liveness_changed.notified()).await.ok();
            }
        }
    }
}

async fn send(events: &mpsc::Sender<Box<Event>>, event: Event) -> anyhow::Result<()> {
    events.send(event.into()).await.map_err(|_| anyhow::anyhow!("the agent is shutting down"))
}
