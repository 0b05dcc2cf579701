//! Runs many members in one process, each for a machine that can only send and receive IP packets.
//!
//! A hosted member has an agent's control core and datapath. What an agent leaves to its host's kernel is done here:
//! virtual IPs are translated, and DNS is served, in the packets themselves.

mod control_loop;
mod member;
mod names;
mod rewrite;
mod side_stack;
pub(crate) mod translation;

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::Semaphore, sync::watch, time::sleep};
use vpc_auth::{
    token::Token,
    trust::{Basis, News},
};
use vpc_platform::interfaces;
use vpc_protocol::control::RelayInfo;
use vpc_runtime::{logging::LogOnce, metrics::Metrics, tasks::Tasks};
use vpc_transport::channel::{Receiver, Sender};
use vpc_types::names::HostPort;

pub use self::member::{Address, HostedMember, MemberSpec};
pub use crate::packets::Buffers;
use crate::{
    control::{CHORE_INTERVAL, Learned, Meters},
    credentials::{Credentials, Presented},
    dial::{Opened, Request},
    dns::Resolver,
    packets::Counters,
    services::Listings,
    state::State,
    underlay::Underlay,
    userspace::metrics::ConnectionMetrics,
};

/// This limit is for all members together, since a query that is passed on takes a socket.
const MAX_DNS_QUERIES: usize = 4096;
/// Many members that start together then hold only this many handshakes' memory, and evict nobody at a relay.
const PARALLEL_DIALS: usize = 32;

pub struct Config {
    pub relays: Vec<HostPort>,
    pub ca_file: PathBuf,
    pub state_dir: PathBuf,
    pub allows_direct_paths: bool,
}

/// What the members of one process share.
pub struct Hosting {
    config: Config,
    runtime: Handle,
    state: Mutex<State>,
    /// It changes with the CA file and with the relays' news. It presents no member's token.
    credentials: watch::Sender<Credentials>,
    learned: Mutex<Learned>,
    distances: Mutex<HashMap<String, Duration>>,
    local_addresses: Mutex<Vec<IpAddr>>,
    underlay: Underlay,
    resolver: Resolver,
    listings: Arc<Listings>,
    dns_queries: Semaphore,
    dials: Semaphore,
    meters: Meters,
    counters: Mutex<Counters>,
    connection_metrics: ConnectionMetrics,
    log_once: Mutex<LogOnce>,
}

/// A WebSocket to a relay that is no member's.
pub struct Link {
    pub socket: (Sender, Receiver),
    pub certificate: Certificate,
}

/// How a relay's certificate was verified.
pub struct Certificate {
    basis: Basis,
    ca_file: String,
}

impl Hosting {
    pub fn start(config: Config, metrics: &Metrics, tasks: &mut Tasks) -> anyhow::Result<Arc<Self>> {
        let state = State::open(&config.state_dir)?;
        let (resolver, _) = Resolver::new(None, metrics);
        resolver.zone().is_userspace = true;
        // The gauges of one member's connections would say nothing about many, so they are not exported.
        let (counters, unexported) = (Counters::new(metrics), Metrics::default());
        let hosting = Arc::new(Self {
            runtime: Handle::current(),
            credentials: watch::Sender::new(read_credentials(&config.ca_file, &state)?),
            learned: Mutex::new(state.learned_relays()),
            state: Mutex::new(state),
            distances: Mutex::default(),
            local_addresses: Mutex::new(interfaces::addresses()),
            underlay: Underlay::of_host(resolver.clone()),
            resolver,
            listings: Arc::default(),
            dns_queries: Semaphore::new(MAX_DNS_QUERIES),
            dials: Semaphore::new(PARALLEL_DIALS),
            meters: Meters::new(&unexported),
            connection_metrics: ConnectionMetrics::new(&unexported, counters.drops.clone()),
            counters: Mutex::new(counters),
            log_once: Mutex::default(),
            config,
        });
        let this = hosting.clone();
        tasks.spawn("the host's addresses and the CA file", async move {
            loop {
                sleep(CHORE_INTERVAL).await;
                *this.local_addresses.lock() = interfaces::addresses();
                this.reread_credentials();
            }
        });
        Ok(hosting)
    }

    /// Returns the addresses from the flags, and then those that relays have had.
    pub fn known_relays(&self) -> Vec<HostPort> {
        let learned = self.learned.lock().addresses().into_iter().filter(|it| !self.config.relays.contains(it));
        self.config.relays.iter().cloned().chain(learned).collect()
    }

    pub fn learn_relay(&self, relay: RelayInfo) {
        let mut learned = self.learned.lock();
        if learned.add(&[relay]) {
            self.warn_unless_stored(self.state.lock().set_learned_relays(&learned));
        }
    }

    /// Sets the latency by which members choose among the relays.
    pub fn set_distance(&self, relay: &str, distance: Option<Duration>) {
        let mut distances = self.distances.lock();
        distances.remove(relay);
        distances.extend(distance.map(|distance| (relay.to_owned(), distance)));
    }

    pub async fn open(&self, addresses: &[HostPort], path: &str) -> anyhow::Result<Link> {
        let credentials = self.credentials.borrow().clone();
        let request = Request { addresses, relay: None, path, caller: None };
        let Opened { socket, basis, .. } = request.open(&credentials, &self.underlay).await?;
        Ok(Link { socket, certificate: Certificate { basis, ca_file: credentials.ca_file } })
    }

    pub async fn resolve(&self, addresses: &[String]) -> Vec<SocketAddr> {
        self.underlay.resolve(addresses).await
    }

    /// Takes a relay's word on which CAs to trust, for all members.
    pub fn update_trust(&self, bundle: &str, generation: u64, Certificate { basis, ca_file }: &Certificate) {
        let mut state = self.state.lock();
        let news = News { bundle, generation, ca_file };
        match state.trust().after(&news, [basis].into_iter(), chrono::Utc::now().timestamp()) {
            Ok(trust) => self.warn_unless_stored(state.set_trust(trust, ca_file)),
            Err(problem) => self.log_once.lock().raise(&format!("a relay's news of the CA is ignored: {problem}")),
        }
        drop(state);
        self.reread_credentials();
    }

    /// Waits until the certificate is revoked.
    pub async fn revocation_of(&self, certificate: &Certificate) {
        let mut credentials = self.credentials.subscribe();
        while !self.state.lock().trust().revokes(&certificate.basis) {
            credentials.changed().await.ok();
        }
    }

    /// A file that cannot be read counts as unchanged.
    fn reread_credentials(&self) {
        let read = read_credentials(&self.config.ca_file, &self.state.lock());
        let Ok(new) = read.inspect_err(|error| self.log_once.lock().raise(&format!("{error:#}"))) else { return };
        let gist = |it: &Credentials| (it.anchors.pem(), it.anchors.generation, it.ca_file.clone());
        if gist(&self.credentials.borrow()) != gist(&new) {
            self.credentials.send_replace(new);
        }
    }

    fn warn_unless_stored(&self, stored: anyhow::Result<()>) {
        if let Err(error) = stored {
            self.log_once
                .lock()
                .raise(&format!("cannot store what relays announce ({error}): make --state-dir writable"));
        }
    }
}

fn read_credentials(ca_file: &Path, state: &State) -> anyhow::Result<Credentials> {
    Credentials::with_ca(Presented::from(Token::generate()), ca_file, Some(state))
}
