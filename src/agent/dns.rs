//! The agent's resolver: it answers the zone, applies the search domains, and passes other names on.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod host;
mod lookup;
mod message;
pub mod overrides;
mod reverse;
mod routed;
pub mod server;
mod upstream;
pub mod zone;

use std::{
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::OptionFuture;
use hickory_proto::op::{Message, ResponseCode};
use parking_lot::{Mutex, MutexGuard};
use prometheus::IntCounterVec;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};
use vpc_platform::dns::resolver;
use vpc_runtime::{logging::LogOnce, metrics::Metrics};
use vpc_service_proxy::{Status, TableStatus};
use vpc_types::scope::is_private;

pub use self::{
    host::AGENTS_PORT,
    message::Transport,
    upstream::{Exchange, read_framed, write_framed},
};
use self::{
    message::Request,
    upstream::Upstreams,
    zone::{Found, Servers, Zone},
};

const RELAY_TIMEOUT: Duration = Duration::from_secs(2);
/// This limit covers one whole query, with all its search domains and servers.
const QUERY_TIMEOUT: Duration = Duration::from_secs(8);
/// This is just under the 5 s after which the C library tries its next server.
const CLIENT_TIMEOUT: Duration = Duration::from_millis(4500);
const RULES_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_QUEUED_QUESTIONS: usize = 256;

/// A lookup of a member's name or address. It goes to the relay, since agents are not told of every member.
pub struct Question {
    /// A name relative to the network's domain, or an IP address for a reverse lookup.
    pub name: String,
    pub answer: oneshot::Sender<Answer>,
}

/// The relay's answer to a `Question`. All fields are empty if there is no such member.
pub struct Answer {
    pub addresses: Vec<IpAddr>,
    /// The member's name, which is set only for a reverse lookup.
    pub name: Option<String>,
    pub caller: Option<Box<vpc_protocol::envoy::Caller>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    /// Programs that the host's settings point at us.
    Host,
    /// Programs whose queries for a server outside the tunnel were redirected to us.
    Redirected,
    /// The members that use this one as their exit node.
    ExitClients,
    /// The members for which this one routes names. The server fills in which one has asked.
    DomainClients(Option<IpAddr>),
    /// Programs that found our stub resolver in /etc/resolv.conf. Other networks' names go to those networks' agents.
    Stub,
    /// Programs whose queries for `server` were intercepted. They are treated as for `Stub`, but names that no network
    /// claims go on to `server`, unless `takes_all` is set.
    Intercepted { server: SocketAddr, takes_all: bool },
    /// The other agents on this host. Names that this network does not claim are refused.
    Agents,
    /// A device, whose member runs on a gateway's host.
    Device,
}

#[derive(Clone)]
pub struct Resolver {
    zone: Arc<Mutex<Zone>>,
    upstreams: Arc<Upstreams>,
    agents: Arc<Mutex<host::Agents>>,
    questions: mpsc::Sender<Question>,
    queries: IntCounterVec,
    services_changed: watch::Sender<()>,
    log_once: Arc<Mutex<LogOnce>>,
    /// The state of the service proxy, if there is one.
    rules: Option<watch::Receiver<Status>>,
}

impl Resolver {
    pub fn new(rules: Option<watch::Receiver<Status>>, metrics: &Metrics) -> (Self, mpsc::Receiver<Question>) {
        let queries = metrics.counters("agent_dns_queries_total", "DNS queries, by their result.", &["result"]);
        for result in ["answered", "no_such_name", "failed"] {
            queries.with_label_values(&[result]);
        }
        Self::counting(rules, queries)
    }

    /// Returns a resolver for another member of this process, with the same metrics.
    pub fn sibling(&self) -> (Self, mpsc::Receiver<Question>) {
        Self::counting(None, self.queries.clone())
    }

    fn counting(rules: Option<watch::Receiver<Status>>, queries: IntCounterVec) -> (Self, mpsc::Receiver<Question>) {
        let ((questions, asked), services_changed) = (mpsc::channel(MAX_QUEUED_QUESTIONS), watch::Sender::new(()));
        let (zone, upstreams, agents, log_once) = Default::default();
        (Self { zone, upstreams, agents, questions, queries, services_changed, log_once, rules }, asked)
    }

    pub fn zone(&self) -> MutexGuard<'_, Zone> {
        self.zone.lock()
    }

    pub fn send_through_stack(&self, exchange: Exchange) {
        self.zone().is_userspace = true;
        self.upstreams.through_stack.get_or_init(|| exchange);
    }

    pub fn services_changed(&self) {
        self.services_changed.send_replace(());
    }

    pub async fn until(&self, holds: impl Fn(&Zone) -> bool) {
        self.services_changed.subscribe().wait_for(|()| holds(&self.zone())).await.ok();
    }

    /// Waits, up to a timeout, until the service proxy has programmed its pending rules. A connection that starts
    /// before its VIP's rule exists never gets translated, since NAT rules see only a flow's first packet.
    pub async fn rules_programmed(&self) {
        let Some(mut rules) = self.rules.clone() else { return };
        let asked = Instant::now();
        let is_done =
            |table: &TableStatus| table.problem.is_some() || table.behind_since.is_none_or(|since| since > asked);
        timeout(RULES_TIMEOUT, async { drop(rules.wait_for(|status| status.values().all(is_done)).await) }).await.ok();
    }

    /// Returns why the service proxy cannot program its rules, if it cannot.
    pub fn rules_problem(&self) -> Option<String> {
        self.rules.as_ref()?.borrow().values().find_map(|table| table.problem.clone())
    }

    /// Returns the encoded reply, of at most `limit` bytes, or `None` if `bytes` is not a query.
    pub async fn answer(
        &self,
        bytes: &[u8],
        transport: Transport,
        audience: Audience,
        limit: usize,
    ) -> Option<Vec<u8>> {
        let request = Request::parse(bytes, transport);
        let reply = OptionFuture::from(request.as_ref().map(|request| self.reply(request, audience))).await.flatten();
        let (Some(request), Some(reply)) = (&request, reply) else {
            let Audience::Intercepted { server, .. } = audience else { return None };
            let passed = upstream::pass_unchanged(bytes, server, transport).await;
            return passed.ok().or_else(|| request.and_then(|it| it.encode(it.failure(ResponseCode::ServFail), limit)));
        };
        let result = match reply.metadata.response_code {
            ResponseCode::NoError => "answered",
            ResponseCode::NXDomain => "no_such_name",
            _ => "failed",
        };
        self.queries.with_label_values(&[result]).inc();
        request.encode(reply, limit)
    }

    /// Returns the reply, or `None` if an intercepted query should go on to its original server.
    async fn reply(&self, request: &Request, audience: Audience) -> Option<Message> {
        let name = match request.name() {
            Ok(name) => name,
            Err(_) if matches!(audience, Audience::Intercepted { .. }) => return None,
            Err(code) => return Some(request.failure(code)),
        };
        let in_time = async {
            match audience {
                Audience::Host | Audience::Redirected => Some(self.resolve_in_time(request, &name).await),
                Audience::Device if self.is_gateways_own(&name) => Some(request.failure(ResponseCode::NXDomain)),
                Audience::Device => Some(self.resolve(request, &name).await),
                Audience::ExitClients => Some(self.resolve_for_client(request, &name).await),
                Audience::DomainClients(client) => Some(self.resolve_routed(request, &name, client?).await),
                Audience::Agents => {
                    self.resolve_claimed(request, &name).await.or(Some(request.failure(ResponseCode::Refused)))
                }
                Audience::Stub | Audience::Intercepted { .. } => self.resolve_for_host(request, &name, audience).await,
            }
        };
        timeout(QUERY_TIMEOUT, in_time).await.unwrap_or_else(|_| Some(request.failure(ResponseCode::ServFail)))
    }

    /// Resolves a name without leaking a private one. After a timeout or any failure but NXDOMAIN, a client asks the
    /// host's next server. So if there is such a server and it is not intercepted, a private name that fails or is slow
    /// gets NXDOMAIN.
    async fn resolve_in_time(&self, request: &Request, name: &str) -> Message {
        let must_end_here = || {
            let is_private = {
                let zone = self.zone();
                !zone.domain.is_empty() && (zone.find(name) != Found::Outside || zone.servers(name) != Servers::OfHost)
            };
            is_private && self.upstreams.has_successor()
        };
        let mut resolving = pin!(self.resolve(request, name));
        let reply = match timeout(CLIENT_TIMEOUT, &mut resolving).await {
            Ok(reply) => reply,
            Err(_) if must_end_here() => request.failure(ResponseCode::ServFail),
            Err(_) => resolving.await,
        };
        let has_failed = ![ResponseCode::NoError, ResponseCode::NXDomain].contains(&reply.metadata.response_code);
        if has_failed && must_end_here() { request.authoritative(None, &self.zone().domain) } else { reply }
    }

    /// Resolves a name for a client of this exit node. The network's own names are left to the client's agent, which
    /// knows what its policies hide.
    async fn resolve_for_client(&self, request: &Request, name: &str) -> Message {
        let servers = {
            let zone = self.zone();
            let is_outside = zone.find(name) == Found::Outside && zone.overrides.zone_of(name).is_none();
            is_outside.then(|| zone.servers_for_clients())
        };
        match servers {
            Some(servers) => self.pass_on(request, servers).await,
            None => request.failure(ResponseCode::NXDomain),
        }
    }

    /// Returns whether the host's servers would tell a device of the gateway's cluster, which is no part of its network.
    fn is_gateways_own(&self, name: &str) -> bool {
        let is_for_host = {
            let zone = self.zone();
            zone.find(name) == Found::Outside && zone.servers(name) == Servers::OfHost
        };
        is_for_host
            && (reverse::range_of(name).is_some_and(is_private)
                || zone::is_in_cluster(name, &resolver::search_domains()))
    }

    async fn resolve(&self, request: &Request, name: &str) -> Message {
        let candidates = self.zone().search_candidates(name);
        match self.search(request, candidates).await {
            Some(reply) => reply,
            None => self.resolve_exactly(request, name).await,
        }
    }

    /// Tries each candidate in order, and returns `None` if none exists. A failure ends the search, since that
    /// candidate may exist and a later one must not answer in its place.
    async fn search(&self, request: &Request, candidates: Vec<String>) -> Option<Message> {
        for candidate in candidates {
            let Some(expanded) = request.for_name(&candidate) else { continue };
            let reply = self.resolve_exactly(&expanded, &candidate).await;
            match reply.metadata.response_code {
                ResponseCode::NoError => return Some(request.alias(&expanded, reply)),
                ResponseCode::NXDomain => {}
                // If there is no server to ask, the name counts as nonexistent.
                ResponseCode::Refused if self.servers_for(self.zone_servers(&candidate)).is_empty() => {}
                _ => return Some(request.failure(ResponseCode::ServFail)),
            }
        }
        None
    }

    async fn resolve_exactly(&self, request: &Request, name: &str) -> Message {
        let found = self.zone().find(name);
        let addresses = match found {
            Found::Addresses(addresses) => {
                self.rules_programmed().await;
                Some(addresses)
            }
            Found::Missing => None,
            Found::Unknown => return request.failure(ResponseCode::ServFail),
            Found::AtRelay(relative) => match self.ask_relay(relative).await {
                Some(answer) => Some(answer.addresses).filter(|addresses| !addresses.is_empty()),
                None => return request.failure(ResponseCode::ServFail),
            },
            Found::Reverse(address) => {
                let Some(name) = self.name_of(address).await else { return request.failure(ResponseCode::ServFail) };
                return request.pointer(name, &self.zone().domain);
            }
            Found::Outside => return self.forward(request, name).await,
        };
        let zone = self.zone();
        let is_reachable =
            |address: &IpAddr| zone.families.has(*address) || zone.ranges.is_some_and(|it| !it.contains(*address));
        let reachable = addresses.map(|addresses| addresses.into_iter().filter(is_reachable).collect());
        request.authoritative(reachable, if name.ends_with(&zone.domain) { &zone.domain } else { name })
    }

    async fn forward(&self, request: &Request, name: &str) -> Message {
        let mut reply = self.pass_on(request, self.zone_servers(name)).await;
        if ![ResponseCode::NoError, ResponseCode::NXDomain].contains(&reply.metadata.response_code) {
            self.note_failure(name);
        } else if self.zone().override_of(name).is_some() {
            // A cache would otherwise hide a change of the zone, or of who may use it.
            message::shorten_lifetimes(&mut reply);
        }
        reply
    }

    fn note_failure(&self, name: &str) {
        let explanation = self.zone().explain_failure(name);
        explanation.inspect(|explanation| self.log_once.lock().raise(explanation));
    }

    /// Returns the address's name if it has one. The outer `None` means that the lookup is not possible right now.
    async fn name_of(&self, address: IpAddr) -> Option<Option<String>> {
        let (hostname, is_connected) = {
            let zone = self.zone();
            (zone.services.as_ref()?.hostname_at(address), zone.connected)
        };
        match hostname {
            None if is_connected => self.ask_relay(address.to_string()).await.map(|answer| answer.name),
            hostname => hostname.map(Some),
        }
    }

    async fn pass_on(&self, request: &Request, servers: Servers) -> Message {
        // If the host has no server to ask, REFUSED sends the client on to its next server.
        let if_none = if servers == Servers::OfHost { ResponseCode::Refused } else { ResponseCode::ServFail };
        self.upstreams
            .ask(request, self.servers_for(servers), if_none)
            .await
            .unwrap_or_else(|code| request.failure(code))
    }

    fn zone_servers(&self, name: &str) -> Servers {
        self.zone().servers(name)
    }

    fn servers_for(&self, servers: Servers) -> Vec<upstream::Upstream> {
        let mark = self.zone().mark_for_host_servers();
        match servers {
            Servers::OfHost => self.upstreams.of_host(mark),
            Servers::Only(servers) => servers,
        }
    }

    /// Asks the relay for a member's name or address. Returns `None` if the relay does not answer.
    pub async fn ask_relay(&self, name: String) -> Option<Answer> {
        let (answer, answered) = oneshot::channel();
        self.questions.try_send(Question { name, answer }).ok()?;
        timeout(RELAY_TIMEOUT, answered).await.ok()?.ok()
    }
}
