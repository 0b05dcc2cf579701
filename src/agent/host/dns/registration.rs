//! Keeps the agent registered as a DNS server, with systemd-resolved or with whatever manages /etc/resolv.conf.

use std::{
    net::{SocketAddr, UdpSocket},
    time::{Duration, Instant, SystemTime},
};

use vpc_platform::{
    dns::{resolv_conf::STUB, resolver},
    interfaces,
    linux::{
        resolv_conf_owner::{self, Owner},
        resolved::{self, Settings},
        sockets,
        tun::TunInterface,
    },
};
use vpc_runtime::{logging::LogOnce, retry::Backoff};
use vpc_types::transport::Protocol;

use crate::dns::{Resolver, server::Server};

const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
/// NetworkManager gets this long to write the file.
const OWNER_TIMEOUT: Duration = Duration::from_secs(5);
/// glibc and musl ignore any servers beyond this number.
const MAX_SERVERS: usize = 3;

pub struct Resolved {
    link: TunInterface,
    /// The settings that systemd-resolved was last given, and its files' modification times just before that.
    known: Option<(Settings, [Option<SystemTime>; 2])>,
    is_configured: bool,
    /// When to try again after a failure.
    retry: Option<(Instant, Backoff)>,
    log_once: LogOnce,
}

impl Resolved {
    pub fn new(link: TunInterface) -> Self {
        Self { link, known: None, is_configured: false, retry: None, log_once: LogOnce::default() }
    }

    /// Gives systemd-resolved these settings if needed. Returns whether it runs and has them.
    pub async fn ensure(&mut self, settings: Settings) -> bool {
        let state = (settings, resolved::last_change());
        if self.retry.as_ref().map_or(self.known.as_ref() != Some(&state), |(due, _)| Instant::now() >= *due) {
            let (is_running, mut backoff) = (resolved::is_running(), self.retry.take().map_or(RETRY, |(_, it)| it));
            let outcome = if is_running { resolved::ensure(&self.link, &state.0).await } else { Ok(()) };
            if let Err(error) = &outcome {
                self.log_once.raise(&format!("cannot configure systemd-resolved: {error:#}"));
            }
            // systemd-resolved writes its files a moment before it listens, so that case is retried too.
            if outcome.is_err() || !is_running && state.1[0].is_some() {
                self.retry = Some((Instant::now() + backoff.next_delay(), backoff));
            }
            (self.known, self.is_configured) = (Some(state), is_running && outcome.is_ok());
        }
        self.is_configured
    }
}

/// The stub resolver, and its line in /etc/resolv.conf.
pub struct Registration {
    network: String,
    stub: Option<Server>,
    /// Which owner of the file we have asked to list the stub, and when.
    asked: Option<(Owner, Instant)>,
    /// The cause of the last failure, and when to try again.
    failure: Option<(String, Instant)>,
    backoff: Backoff,
    /// Whether a crashed agent may have left an entry.
    may_have_leftovers: bool,
    /// Whether the file is about to list the stub.
    pub is_waiting: bool,
}

impl Registration {
    pub fn new(network: &str) -> Self {
        let network = network.to_owned();
        Self {
            network,
            stub: None,
            asked: None,
            failure: None,
            backoff: RETRY,
            may_have_leftovers: true,
            is_waiting: false,
        }
    }

    /// Gets the stub listed in the file, whose current servers are `listed`. Returns the reason if the file is left
    /// alone.
    pub async fn ensure(&mut self, listed: &[SocketAddr], resolver: &Resolver) -> Option<String> {
        self.is_waiting = false;
        if let Some(why) = obstacle(listed).or_else(|| self.serve(resolver)) {
            self.withdraw().await;
            return Some(why);
        }
        let (owner, now) = (Owner::find(), Instant::now());
        match (self.asked.filter(|(asked, _)| *asked == owner), &self.failure) {
            (Some(_), _) if listed.contains(&STUB) => (self.failure, self.backoff) = (None, RETRY),
            (_, Some((why, due))) if now < *due => return Some(why.clone()),
            (Some((Owner::NetworkManager, when)), _) if now - when < OWNER_TIMEOUT => self.is_waiting = true,
            _ if owner == Owner::Nobody && resolv_conf_owner::is_being_written() => self.is_waiting = true,
            _ => return self.ask(owner).await,
        }
        None
    }

    pub fn through(&self) -> &'static str {
        match self.asked {
            Some((Owner::Resolvconf, _)) => ", through resolvconf",
            Some((Owner::NetworkManager, _)) => ", through NetworkManager",
            _ => "",
        }
    }

    pub async fn withdraw(&mut self) {
        if let Some(stub) = self.stub.take() {
            stub.stop().await;
        }
        self.is_waiting = false;
        match self.asked.take() {
            Some((owner, _)) => remove(owner, &self.network).await,
            None if self.may_have_leftovers => remove_leftovers(&self.network).await,
            None => {}
        }
        self.may_have_leftovers = false;
    }

    /// Starts the stub unless it already runs. Returns the reason if it cannot start.
    fn serve(&mut self, resolver: &Resolver) -> Option<String> {
        if self.stub.is_none() {
            match Server::start_stub(STUB, resolver) {
                Ok(stub) => self.stub = Some(stub),
                Err(error) => return Some(format!("the agent cannot listen on {STUB} ({error})")),
            }
        }
        None
    }

    async fn ask(&mut self, owner: Owner) -> Option<String> {
        let earlier = self.asked.replace((owner, Instant::now())).map(|(earlier, _)| earlier);
        if let Some(former) = earlier.filter(|earlier| ![owner, Owner::Nobody].contains(earlier)) {
            former.remove_stub(&self.network).await.ok();
        }
        let why = match owner.add_stub(&self.network).await {
            Ok(()) if resolver::nameservers().contains(&STUB) => return None,
            Ok(()) if owner == Owner::NetworkManager && earlier != Some(owner) => {
                self.is_waiting = true;
                return None;
            }
            Ok(()) => "the program that writes it leaves the agent's server out".to_owned(),
            Err(error) => format!("{error:#}"),
        };
        self.failure = Some((why.clone(), Instant::now() + self.backoff.next_delay()));
        Some(why)
    }
}

fn obstacle(listed: &[SocketAddr]) -> Option<String> {
    let is_local = |server: &&SocketAddr| {
        server.ip().is_loopback() || interfaces::source_for(**server).is_some_and(|source| source.ip() == server.ip())
    };
    let mut others = listed.iter().filter(|server| **server != STUB).peekable();
    let has_default =
        || UdpSocket::bind("127.0.0.1:53").is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse);
    // A local server may read its upstreams from the file, and would then forward queries back to us in a loop.
    let has_local_server = if others.peek().is_none() { has_default() } else { others.any(|server| is_local(&server)) };
    let is_full = listed.iter().filter(|server| **server != STUB).count() >= MAX_SERVERS;
    resolv_conf_owner::reason_to_leave_alone()
        .or(has_local_server.then_some("it leads to a server on this host"))
        .or(is_full.then_some("it lists as many servers as the C library reads"))
        .map(str::to_owned)
}

/// Removes what any earlier agent of this network has registered.
pub async fn remove_leftovers(network: &str) {
    if resolver::nameservers().contains(&STUB) {
        remove(Owner::find(), network).await;
    }
}

async fn remove(owner: Owner, network: &str) {
    // If no program manages the file, the agents of all networks share one line, which stays while any of them listens.
    let is_needed = || owner == Owner::Nobody && sockets::listeners(Protocol::Udp).contains(&STUB);
    if !is_needed()
        && let Err(error) = owner.remove_stub(network).await
        && resolver::nameservers().contains(&STUB)
        && !sockets::listeners(Protocol::Udp).contains(&STUB)
    {
        tracing::warn!("cannot remove {} from /etc/resolv.conf: {error:#}", STUB.ip());
    }
}
