//! The peer proxy lets any relay answer for the whole fleet, by proxying the requests that only another relay can
//! serve.

mod coverage;
mod document;
mod exclusions;
mod fleet;
mod forward;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod metrics;
mod peers;
mod transport;

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use axum::response::{IntoResponse, Response};
use hyper::{
    HeaderMap, StatusCode,
    header::{CONTENT_TYPE, ETAG, IF_NONE_MATCH, WWW_AUTHENTICATE},
};
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};
use vpc_api::network::VPCNetwork;
use vpc_command_line::flags::parse_duration;
use vpc_k8s::{Cluster, cache::Subscription, objects::Stored};
use vpc_protocol::control::Reason;
use vpc_runtime::{metrics::Metrics, tasks::Tasks};
use vpc_transport::pending::Pending;
use vpc_types::key::sha256_hex;

pub use self::forward::{Splice, Upstream, caller_in, was_proxied};
use self::{
    document::{Document, Networks},
    fleet::Fleet,
    metrics::ProxyMetrics,
};
use super::Shared;

/// The two discovery paths have no version, because callers use them to learn the versions.
pub const MERGED_PATH: &str = "/discovery";
pub const LOCAL_DOCUMENT_PATH: &str = "/discovery/local";

/// A peer's long poll for a document that it already has is held for at most this long.
pub const LONGEST_HOLD: Duration = Duration::from_secs(15);
const MAX_PROXIED: usize = 10_000;
/// This limits concurrent dials to one peer. Before the TLS handshake the peer cannot tell that they come from a relay,
/// so many at once would look like a flood.
const PARALLEL_DIALS: usize = 32;

#[derive(clap::Args, Clone, Debug)]
#[group(id = "peering")]
pub struct Options {
    /// How long a deleted network is kept out of routing and discovery, whatever other relays still advertise
    #[arg(long, env = "VPC_EXCLUSION_GRACE_PERIOD", default_value = "5m", value_name = "DURATION", value_parser = parse_duration)]
    exclusion_grace_period: Duration,
}

pub struct Peering {
    shared: Arc<Shared>,
    served: watch::Receiver<Networks>,
    /// The networks that exist and are not in `served`.
    unserved: Arc<Mutex<HashSet<String>>>,
    fleet: Arc<Mutex<Fleet>>,
    proxied: Arc<Semaphore>,
    turns: Mutex<HashMap<String, Weak<Semaphore>>>,
    meters: ProxyMetrics,
    _networks: Subscription,
}

impl Peering {
    pub fn start(shared: &Arc<Shared>, cluster: &Cluster, metrics: &Metrics, tasks: &mut Tasks) -> Arc<Self> {
        let fleet = Arc::new(Mutex::new(Fleet::new(shared.options.peering.exclusion_grace_period)));
        let (served, proxied) = (watch::Sender::default(), Arc::new(Semaphore::new(MAX_PROXIED)));
        let unserved = Arc::<Mutex<_>>::default();
        let peering = Arc::new(Self {
            shared: shared.clone(),
            served: served.subscribe(),
            meters: ProxyMetrics::new(metrics, cluster, proxied.clone()),
            _networks: follow_networks(shared, served, unserved.clone(), fleet.clone()),
            unserved,
            turns: Mutex::default(),
            fleet,
            proxied,
        });
        tasks.spawn("the peers' documents", peering.clone().follow_peers());
        peering
    }

    /// Serves this relay's discovery document. If `If-None-Match` matches, it waits for a change, so that peers learn
    /// of changes at once and without the API.
    pub async fn own_document(&self, headers: &HeaderMap) -> Response {
        let (mut served, mut draining) = (self.served.clone(), self.shared.draining.clone());
        let news = async {
            loop {
                served.mark_unchanged();
                draining.mark_unchanged();
                let body = json!(self.document()).to_string();
                let tag = format!("\"{}\"", sha256_hex(body.as_bytes()));
                if headers.get(IF_NONE_MATCH).is_none_or(|known| *known != tag) {
                    return ([(CONTENT_TYPE, "application/json"), (ETAG, &tag)], body).into_response();
                }
                tokio::select! {
                    Ok(()) = served.changed() => {}
                    Ok(()) = draining.changed() => {}
                    else => std::future::pending().await,
                }
            }
        };
        timeout(LONGEST_HOLD, news).await.unwrap_or_else(|_| StatusCode::NOT_MODIFIED.into_response())
    }

    pub async fn merged_document(&self, headers: &HeaderMap, pending: &Pending) -> Response {
        match coverage::of(&self.shared, headers, pending).await {
            Ok(covered) => {
                let own = self.document();
                let merged = self.fleet.lock().merge(&own, &covered, Instant::now());
                as_json(StatusCode::OK, &merged)
            }
            Err(refusal) if refusal.reason == Reason::Unavailable => {
                status(StatusCode::SERVICE_UNAVAILABLE, &refusal.message)
            }
            Err(refusal) => {
                ([(WWW_AUTHENTICATE, "Bearer")], status(StatusCode::UNAUTHORIZED, &refusal.message)).into_response()
            }
        }
    }

    fn document(&self) -> Document {
        let networks = if self.is_draining() { Networks::new() } else { self.served.borrow().clone() };
        Document::ours(&self.shared.options.name, networks)
    }

    /// Returns the semaphore that limits dials to `peer`. Each peer has its own, so that a dead one delays no other.
    fn turn_at(&self, peer: &str) -> Arc<Semaphore> {
        let mut turns = self.turns.lock();
        turns.retain(|_, line| line.strong_count() > 0);
        let line = turns.get(peer).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Semaphore::new(PARALLEL_DIALS)));
        turns.insert(peer.to_owned(), Arc::downgrade(&line));
        line
    }

    fn is_draining(&self) -> bool {
        *self.shared.draining.borrow() || !self.shared.registration.owns_name()
    }
}

/// Keeps `served`, `unserved` and the exclusions up to date. The feed subscribed earlier, so the roster already
/// reflects each change.
fn follow_networks(
    shared: &Shared,
    served: watch::Sender<Networks>,
    unserved: Arc<Mutex<HashSet<String>>>,
    fleet: Arc<Mutex<Fleet>>,
) -> Subscription {
    let roster = shared.roster.clone();
    shared.feed.networks.subscribe(move |change| {
        let uid = |network: &Stored<VPCNetwork>| network.uid().filter(|_| network.meta().deletion_timestamp.is_none());
        let [before, after] = [&change.old, &change.new].map(|side| side.as_deref().and_then(uid));
        if let Some(deleted) = before.filter(|before| Some(before) != after.as_ref()) {
            fleet.lock().exclusions.add(deleted, Instant::now());
        }
        let (name, is_served) = (change.name(), roster.lock().config(change.name()).is_ok());
        if after.is_some() && !is_served {
            unserved.lock().insert(name.to_owned());
        } else {
            unserved.lock().remove(name);
        }
        served.send_if_modified(|served| match after.filter(|_| is_served) {
            Some(uid) => served.insert(name.to_owned(), uid.clone()) != Some(uid),
            None => served.remove(name).is_some(),
        });
    })
}

/// Returns an error response in the form of a Kubernetes Status object.
pub fn status(code: StatusCode, message: &str) -> Response {
    let reason = code.canonical_reason().unwrap_or_default().replace(' ', "");
    let status = json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure",
        "code": code.as_u16(), "reason": reason, "message": message,
    });
    as_json(code, &status)
}

pub fn as_json(code: StatusCode, body: &impl Serialize) -> Response {
    (code, [(CONTENT_TYPE, "application/json")], format!("{}\n", json!(body))).into_response()
}
