//! A relay's or a manager's process. Its own async code runs on a runtime of its own, whose clock only we advance.

mod socket;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use clap::{Args, Command, FromArgMatches};
use futures::channel::{mpsc, oneshot};
use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Runtime},
    sync::watch,
    task::JoinHandle,
};
use tokio_tungstenite::tungstenite::Message;
use vpc_k8s::Cluster;
use vpc_platform::packets::udp::Path;
use vpc_protocol::{control, link};
use vpc_relay::Forwarder;
use vpc_runtime::{
    admin::Readiness,
    metrics::Metrics,
    tasks::{Tasks, unless},
};
use vpc_transport::channel;
use vpc_types::occupancy::Occupancy;

use self::socket::{Outbox, Output, WebSocket};
use crate::{
    api::{self, Api},
    network::{
        HostId, Network,
        streams::{End, Item},
    },
    trace,
};

/// Control messages and timers wait for the process's next turn. Datagrams are forwarded at once.
const RELAY_TURN: Duration = Duration::from_millis(10);
const MANAGER_TURN: Duration = Duration::from_millis(50);
/// It is far below the default, so that addresses pass to other members within a scenario.
const CLAIM_QUARANTINE: &str = "--claim-quarantine=30s";

pub struct Server {
    host: HostId,
    runtime: Runtime,
    main: JoinHandle<anyhow::Result<()>>,
    terminate: Option<oneshot::Sender<()>>,
    relay: Option<Relay>,
    pub next_turn: Duration,
}

struct Relay {
    forwarder: Arc<Forwarder>,
    server: watch::Receiver<Option<Arc<vpc_relay::Server>>>,
    outbox: Arc<Outbox>,
    dialling: BTreeMap<End, oneshot::Sender<WebSocket>>,
    inboxes: BTreeMap<End, mpsc::UnboundedSender<Message>>,
}

impl Server {
    pub fn manager(host: HostId, api: &Arc<Mutex<Api>>, network: &Network) -> Self {
        let api = api.clone();
        Self::start(host, None, network, async move |terminated| {
            let cluster =
                Cluster::with_client(api::client(&api, host), &Metrics::default(), &Readiness::waiting_for("start"));
            vpc_manager::run_controllers(parse(&[CLAIM_QUARANTINE]), cluster, async { _ = terminated.await }).await
        })
    }

    pub fn relay(host: HostId, api: &Arc<Mutex<Api>>, network: &Network) -> Self {
        network.enter(host);
        let own = &network.hosts[host];
        let options = parse(&["--name", &own.name, "--advertise", &own.endpoint().to_string()]);
        let (api, metrics, outbox, (started, server)) =
            (api.clone(), Metrics::default(), Arc::<Outbox>::default(), watch::channel(None));
        let forwarder = Arc::new(Forwarder::new(outbox.clone(), &metrics));
        let relay =
            Relay { forwarder: forwarder.clone(), server, outbox, dialling: BTreeMap::new(), inboxes: BTreeMap::new() };
        Self::start(host, Some(relay), network, async move |terminated| {
            let (readiness, mut tasks) = (Readiness::waiting_for("start"), Tasks::default());
            let cluster = Cluster::with_client(api::client(&api, host), &metrics, &readiness);
            let mut terminated = std::pin::pin!(async { _ = terminated.await });
            let start = vpc_relay::Server::start(options, &cluster, forwarder, &metrics, &readiness, &mut tasks);
            let Some(server) = unless(&mut terminated, start).await.map(Arc::new) else { return Ok(()) };
            started.send_replace(Some(server.clone()));
            if let Some(failure) = unless(terminated, tasks.failure()).await {
                return Err(failure);
            }
            server.drain().await;
            tasks.stop().await;
            server.withdraw().await;
            Ok(())
        })
    }

    fn start<F: Future<Output = anyhow::Result<()>> + Send + 'static>(
        host: HostId,
        relay: Option<Relay>,
        network: &Network,
        main: impl FnOnce(oneshot::Receiver<()>) -> F,
    ) -> Self {
        network.enter(host);
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let (terminate, terminated) = oneshot::channel();
        Self {
            host,
            main: runtime.spawn(main(terminated)),
            runtime,
            terminate: Some(terminate),
            relay,
            next_turn: network.now,
        }
    }

    /// Asks the process to shut down, as SIGTERM does.
    pub fn terminate(&mut self) {
        self.terminate.take();
    }

    pub fn is_terminating(&self) -> bool {
        self.terminate.is_none()
    }

    /// Runs the process until its clock has caught up. Returns how it has ended, if it has.
    pub fn take_turn(&mut self, network: &mut Network) -> Option<anyhow::Result<()>> {
        let (now, turn) = (Instant::now().into(), if self.relay.is_some() { RELAY_TURN } else { MANAGER_TURN });
        self.runtime.block_on(async {
            // A process that was frozen finds that all of its timers have run out at once.
            let missed = tokio::time::Instant::duration_since(&now, tokio::time::Instant::now()).saturating_sub(turn);
            if !missed.is_zero() {
                tokio::time::advance(missed).await;
            }
            tokio::time::sleep_until(now).await;
        });
        self.next_turn = network.now + turn;
        self.flush(network);
        self.main.is_finished().then(|| self.runtime.block_on(&mut self.main)?)
    }

    pub fn take_datagram(&mut self, from: SocketAddr, datagram: &mut [u8], network: &mut Network) {
        self.relay.iter().for_each(|relay| relay.forwarder.take_datagram(Path { remote: from, local: None }, datagram));
        self.flush(network);
    }

    pub fn take_item(&mut self, end: End, item: Item, network: &mut Network) {
        let Some(relay) = &mut self.relay else { return network.close(end) };
        match item {
            Item::Open(path) => {
                let Some(remote) = network.peer_of(end).map(|peer| network.hosts[peer].endpoint()) else { return };
                self.runtime.spawn(accept(relay.server.clone(), path, remote, relay.open(end)));
                network.send(end, Item::Accepted);
            }
            Item::Accepted => drop(relay.dialling.remove(&end).map(|dial| dial.send(relay.open(end)))),
            Item::Message(message) => {
                if let Message::Text(text) = &message {
                    trace::detail(format_args!(
                        "gets from {}: {text}",
                        network.peer_of(end).map_or("", |peer| &network.hosts[peer].name)
                    ));
                }
                relay.inboxes.get(&end).map(|inbox| inbox.unbounded_send(message));
            }
            Item::Closed if relay.dialling.remove(&end).is_some() => network.close(end),
            Item::Closed => drop(relay.inboxes.remove(&end)),
        }
    }

    pub fn occupancy(&self) -> Vec<Occupancy> {
        self.relay
            .iter()
            .filter_map(|relay| relay.server.borrow().clone())
            .flat_map(|server| server.occupancy())
            .collect()
    }

    fn flush(&mut self, network: &mut Network) {
        let Some(relay) = &mut self.relay else { return };
        for output in std::mem::take(&mut *relay.outbox.0.lock()) {
            match output {
                Output::Datagram(to, datagram) => network.send_datagram(self.host, to, &datagram),
                Output::Connect(to, path, opened) => {
                    relay.dialling.extract_if(.., |_, dial| dial.is_canceled()).for_each(|(end, _)| network.close(end));
                    relay.dialling.extend(network.host_at(to).map(|to| (network.connect(self.host, to, path), opened)));
                }
                Output::Message(end, message) => network.send(end, Item::Message(message)),
                Output::Close(end) => {
                    relay.inboxes.remove(&end);
                    network.close(end);
                }
            }
        }
    }
}

impl Relay {
    fn open(&mut self, end: End) -> WebSocket {
        let (sender, inbox) = mpsc::unbounded();
        self.inboxes.insert(end, sender);
        WebSocket { end, inbox, outbox: self.outbox.clone() }
    }
}

async fn accept(
    mut server: watch::Receiver<Option<Arc<vpc_relay::Server>>>,
    path: String,
    remote: SocketAddr,
    socket: WebSocket,
) -> Option<()> {
    let server = server.wait_for(Option::is_some).await.ok()?.clone()?;
    server.certified().await.ok()?;
    match control::network_in(&path) {
        Some(network) => server.serve_agent(network.to_owned(), channel::split(socket), remote).await,
        None => server.serve_relay(link::transit_target(&path), channel::split(socket)).await,
    }
    Some(())
}

/// Parses a program's flags, so that all others have their real defaults.
fn parse<T: Args + FromArgMatches>(flags: &[&str]) -> T {
    T::from_arg_matches(&T::augment_args(Command::new("").no_binary_name(true)).get_matches_from(flags)).unwrap()
}
