//! Runs one connection to a relay after the join. Each has its own task, so a relay that hangs blocks no other.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, bail};
use tokio::{
    sync::{Notify, mpsc},
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, timeout},
};
use vpc_auth::trust::Basis;
use vpc_protocol::control::{MAX_PEERS, PING_INTERVAL, ToAgent, ToRelay};
use vpc_transport::{
    channel::Incoming,
    connect::{Receiver, Sender},
    spool::Spool,
};

use crate::{
    dial::{Connection, JoinResult},
    packets::{Command, Commands, LinkId, Udp},
};

/// How long a relay has to answer a liveness check before the connection is closed.
const CHECK_TIMEOUT: Duration = Duration::from_secs(4);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The standby relay is preferred once a check takes this long plus twice the time of the last answer.
const SUSPECT_AFTER: Duration = Duration::from_millis(400);
/// This is enough to look up every peer again at once.
const MAX_QUEUED_MESSAGES: usize = MAX_PEERS + 4096;

/// A message from a relay, or the error that has ended the connection.
pub type Event = (LinkId, anyhow::Result<ToAgent>);

/// A joined connection to a relay. Dropping it closes the connection.
pub struct RelayConnection {
    pub id: LinkId,
    pub join_result: JoinResult,
    pub basis: Basis,
    pub spool: Arc<Spool>,
    pub udp: Udp,
    pub opened: Instant,
    /// Whether the relay has been told that our packets get through.
    pub is_up: bool,
    pub is_draining: bool,
    /// When the connection became both unused and due to be closed.
    pub spare_since: Option<Instant>,
    outbox: mpsc::Sender<ToRelay>,
    signals: Arc<Signals>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct Signals {
    doubted: Notify,
    heard: Notify,
    ping: Notify,
    overflowed: Notify,
    is_carrier: AtomicBool,
    is_suspect: AtomicBool,
}

impl RelayConnection {
    pub fn start(
        id: LinkId,
        connection: Connection,
        basis: Basis,
        events: mpsc::Sender<Event>,
        commands: Commands,
        suspicion: Arc<Notify>,
    ) -> Self {
        let Connection { sender, receiver, join_result } = connection;
        let (outbox, messages) = mpsc::channel(MAX_QUEUED_MESSAGES);
        let (spool, signals, mut task) = (Arc::<Spool>::default(), Arc::<Signals>::default(), JoinSet::new());
        let (own_spool, own) = (spool.clone(), signals.clone());
        task.spawn(async move {
            let Err(problem) = tokio::select! {
                biased;
                ended = listen(id, receiver, &own, &events, &commands) => ended,
                ended = speak(sender, messages, &own_spool, &own) => ended,
                ended = settle_doubts(&own, &suspicion) => ended,
                () = own.overflowed.notified() => Err(anyhow::anyhow!("it does not keep up with our requests")),
            };
            events.send((id, Err(problem))).await.ok();
        });
        let (udp, opened) = (Udp::default(), Instant::now());
        Self {
            id,
            join_result,
            basis,
            spool,
            udp,
            opened,
            is_up: false,
            is_draining: false,
            spare_since: None,
            outbox,
            signals,
            _task: task,
        }
    }

    pub fn send(&self, message: ToRelay) {
        if self.outbox.try_send(message).is_err() {
            self.signals.overflowed.notify_one();
        }
    }

    /// Returns a callback that sends an answer later. The answer is dropped if the connection has ended by then.
    pub fn answer_later<T>(&self, wrap: fn(T) -> ToRelay) -> impl FnOnce(T) + Send + use<T> {
        let outbox = self.outbox.clone();
        move |answer| drop(outbox.try_send(wrap(answer)))
    }

    /// Sets whether data goes over the WebSocket. If so, the connection is checked continuously, since UDP probes
    /// cannot reveal a dead relay.
    pub fn set_carrier(&self, is_carrier: bool) {
        if !self.signals.is_carrier.swap(is_carrier, Relaxed) && is_carrier {
            self.doubt();
        }
    }

    pub fn is_suspect(&self) -> bool {
        self.signals.is_suspect.load(Relaxed)
    }

    /// Starts a liveness check, which ends the connection unless the relay answers. TCP reports no error when a relay
    /// vanishes or our address changes.
    pub fn doubt(&self) {
        self.signals.doubted.notify_one();
    }
}

async fn listen(
    id: LinkId,
    mut receiver: Receiver,
    signals: &Signals,
    events: &mpsc::Sender<Event>,
    commands: &Commands,
) -> anyhow::Result<Infallible> {
    loop {
        let incoming = receiver.next().await?;
        signals.heard.notify_waiters();
        match incoming {
            Incoming::Message(ToAgent::Refused(refusal)) => bail!(refusal),
            Incoming::Message(message) => events.send((id, Ok(message))).await?,
            Incoming::Datagrams(frame) => commands.send(Command::Frame(frame)).await,
            Incoming::Pong | Incoming::Nothing => {}
        }
    }
}

async fn speak(
    mut sender: Sender,
    mut messages: mpsc::Receiver<ToRelay>,
    spool: &Spool,
    signals: &Signals,
) -> anyhow::Result<Infallible> {
    let mut ping = interval(PING_INTERVAL);
    ping.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            Some(message) = messages.recv() => {
                sender.feed(&message).await?;
                if messages.is_empty() {
                    sender.flush().await?;
                }
            }
            () = signals.ping.notified() => sender.ping().await?,
            _ = ping.tick() => sender.ping().await?,
            frames = spool.take() => sender.send_frames(frames).await?,
        }
    }
}

async fn settle_doubts(signals: &Signals, suspicion: &Notify) -> anyhow::Result<Infallible> {
    let mut last_answer = Duration::ZERO;
    let set_suspect = |is_suspect| {
        signals.is_suspect.store(is_suspect, Relaxed);
        suspicion.notify_one();
    };
    loop {
        if !signals.is_carrier.load(Relaxed) {
            signals.doubted.notified().await;
        }
        let (mut heard, asked) = (pin!(signals.heard.notified()), Instant::now());
        signals.ping.notify_one();
        let patience = (SUSPECT_AFTER + 2 * last_answer).min(CHECK_TIMEOUT);
        if timeout(patience, &mut heard).await.is_err() {
            set_suspect(true);
            let answer = timeout(CHECK_TIMEOUT - patience, heard).await;
            answer.ok().with_context(|| format!("no answer within {CHECK_TIMEOUT:?}"))?;
            set_suspect(false);
        }
        last_answer = asked.elapsed();
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}
