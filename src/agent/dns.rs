//! The agent's resolver: it answers the zone, applies the search domains, and passes other names on.

mod message;
pub mod server;
mod upstream;
pub mod zone;

use std::{net::IpAddr, sync::Arc, time::Duration};

use hickory_proto::op::{Message, ResponseCode};
use parking_lot::{Mutex, MutexGuard};
use prometheus::IntCounterVec;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

use self::{
    message::{Request, Transport},
    upstream::Upstreams,
    zone::{Found, Zone},
};
use crate::process::metrics::Metrics;

const RELAY_TIMEOUT: Duration = Duration::from_secs(2);
/// For the whole of one query, with all its search domains and servers.
const QUERY_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_QUEUED_QUESTIONS: usize = 256;

/// A member's name, which only the relay knows: agents are not told of every member.
pub struct Question {
    pub name: String,
    pub answer: oneshot::Sender<Vec<IpAddr>>,
}

#[derive(Clone)]
pub struct Resolver {
    zone: Arc<Mutex<Zone>>,
    upstreams: Arc<Upstreams>,
    questions: mpsc::Sender<Question>,
    queries: IntCounterVec,
}

impl Resolver {
    pub fn new(metrics: &Metrics) -> (Self, mpsc::Receiver<Question>) {
        let (questions, asked) = mpsc::channel(MAX_QUEUED_QUESTIONS);
        let queries = metrics.counters("agent_dns_queries_total", "DNS queries, by their result.", &["result"]);
        for result in ["answered", "no_such_name", "failed"] {
            queries.with_label_values(&[result]);
        }
        (Self { zone: Arc::default(), upstreams: Arc::default(), questions, queries }, asked)
    }

    pub fn zone(&self) -> MutexGuard<'_, Zone> {
        self.zone.lock()
    }

    /// `None` for what is not a query at all.
    async fn answer(&self, bytes: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let request = Request::parse(bytes, transport)?;
        let reply = timeout(QUERY_TIMEOUT, self.resolve(&request))
            .await
            .unwrap_or_else(|_| request.failure(ResponseCode::ServFail));
        let result = match reply.metadata.response_code {
            ResponseCode::NoError => "answered",
            ResponseCode::NXDomain => "no_such_name",
            _ => "failed",
        };
        self.queries.with_label_values(&[result]).inc();
        request.encode(reply)
    }

    async fn resolve(&self, request: &Request) -> Message {
        let name = match request.name() {
            Ok(name) => name,
            Err(code) => return request.failure(code),
        };
        let candidates = self.zone().search_candidates(&name);
        for candidate in candidates {
            let Some(expanded) = request.for_name(&candidate) else { continue };
            let reply = self.resolve_exactly(&expanded, &candidate).await;
            if reply.metadata.response_code == ResponseCode::NoError {
                return request.alias(&expanded, reply);
            }
        }
        self.resolve_exactly(request, &name).await
    }

    async fn resolve_exactly(&self, request: &Request, name: &str) -> Message {
        let found = self.zone().find(name);
        let addresses = match found {
            Found::Addresses(addresses) => Some(addresses),
            Found::Missing => None,
            Found::Unknown => return request.failure(ResponseCode::ServFail),
            Found::AtRelay(relative) => match self.ask_relay(relative).await {
                Some(addresses) => Some(addresses).filter(|addresses| !addresses.is_empty()),
                None => return request.failure(ResponseCode::ServFail),
            },
            Found::Outside => {
                let servers = self.zone().servers(name);
                return self.upstreams.ask(request, servers).await.unwrap_or_else(|code| request.failure(code));
            }
        };
        let zone = self.zone();
        let reachable =
            addresses.map(|addresses| addresses.into_iter().filter(|address| zone.families.has(*address)).collect());
        request.authoritative(reachable, &zone.domain)
    }

    /// `None` if it does not answer, and no address if there is no such member.
    pub async fn ask_relay(&self, name: String) -> Option<Vec<IpAddr>> {
        let (answer, answered) = oneshot::channel();
        self.questions.try_send(Question { name, answer }).ok()?;
        timeout(RELAY_TIMEOUT, answered).await.ok()?.ok()
    }
}
