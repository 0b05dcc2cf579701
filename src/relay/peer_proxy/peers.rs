//! Finds the other relays by their Leases, and keeps each one's discovery document up to date.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use axum::body::Body;
use hyper::{
    Request, StatusCode,
    header::{ETAG, HOST, HeaderValue, IF_NONE_MATCH},
};
use kube::ResourceExt;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use vpc_api::lease::{self, LeaseSpec};
use vpc_auth::certificates::RELAY_NAME;
use vpc_k8s::objects::Readable;
use vpc_runtime::{logging::LogOnce, retry::Backoff};

use super::{LOCAL_DOCUMENT_PATH, LONGEST_HOLD, Peering, document::Document, transport};

const MAX_PEERS: usize = 256;
const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(4));
/// This limits a dial, and how long an answer may take beyond the hold time of a long poll.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The poll pauses briefly after a changed document. It pauses longer after an unchanged one, in case the peer does not
/// hold long polls.
const AFTER_NEWS: Duration = Duration::from_millis(50);
const AFTER_NO_NEWS: Duration = Duration::from_secs(1);
/// A peer must fail for this long before it is logged, so that a restart causes no warning.
const COMPLAIN_AFTER: Duration = Duration::from_secs(10);

/// The document last fetched, and its ETag.
type Known = (Document, Option<HeaderValue>);

impl Peering {
    pub(super) async fn follow_peers(self: Arc<Self>) -> anyhow::Result<()> {
        // Peers accept only the relays' certificate, so polling waits until we have it.
        self.shared.feed.identity.clone().wait_for(Option::is_some).await?;
        let (leases, (notify, mut changed)) = (&self.shared.registration.leases, watch::channel(()));
        let _subscription = leases.subscribe(move |_| notify.send_replace(()));
        let (mut names, mut followers) = (HashSet::new(), JoinSet::new());
        loop {
            for lease in leases.all().iter().map(|lease| lease.name_any()) {
                let is_peer = |name: &&str| *name != self.shared.options.name && self.lease_of(name).is_some();
                if let Some(name) = lease::relay_of(&lease).filter(is_peer)
                    && names.len() < MAX_PEERS
                    && names.insert(name.to_owned())
                {
                    followers.spawn(self.clone().follow(name.to_owned(), changed.clone()));
                }
            }
            tokio::select! {
                _ = changed.changed() => {}
                Some(name) = followers.join_next() => drop(names.remove(&name?)),
            }
        }
    }

    /// Polls one peer, and returns its name once its Lease is gone or has another holder. A renewal does not end the
    /// poll.
    async fn follow(self: Arc<Self>, name: String, mut changed: watch::Receiver<()>) -> String {
        let holder = || self.lease_of(&name)?.holder_identity;
        let first = holder();
        tokio::select! {
            _ = changed.wait_for(|()| first.is_none() || holder() != first) => {}
            () = self.poll(&name) => {}
        }
        self.fleet.lock().forget(&name);
        name
    }

    async fn poll(&self, name: &str) {
        let (mut backoff, mut log_once, mut known) = (RETRY, LogOnce::default(), None::<Known>);
        let (mut answered_at, mut last_lease, mut renewed_at) = (Instant::now(), self.lease_of(name), Instant::now());
        loop {
            let fetched = self.fetch(name, known.as_ref()).await;
            let lease = self.lease_of(name);
            if lease != last_lease {
                (last_lease, renewed_at) = (lease, Instant::now());
            }
            match fetched {
                Ok(fetched) => {
                    let is_news = known.as_ref().is_none_or(|(document, _)| *document != fetched.0);
                    self.fleet.lock().learn(fetched.0.clone());
                    (backoff, answered_at, known) = (RETRY, Instant::now(), Some(fetched));
                    log_once.clear();
                    sleep(if is_news { AFTER_NEWS } else { AFTER_NO_NEWS }).await;
                }
                Err(problem) => {
                    known = None;
                    // A peer is forgotten only if the fetch fails and its Lease has expired. The Lease alone proves
                    // nothing, because it also goes unrenewed while the API is down.
                    if last_lease.as_ref().is_none_or(|lease| renewed_at.elapsed() > lease.duration()) {
                        self.fleet.lock().forget(name);
                    } else {
                        self.fleet.lock().mark_unresponsive(name);
                    }
                    if answered_at.elapsed() > COMPLAIN_AFTER {
                        log_once.raise(&format!("cannot learn what relay {name} serves: {problem}"));
                    }
                    backoff.wait().await;
                }
            }
        }
    }

    async fn fetch(&self, name: &str, known: Option<&Known>) -> anyhow::Result<Known> {
        let addresses = self.addresses_of(name);
        let failures = if addresses.is_empty() { &self.meters.unresolved } else { &self.meters.unfetched };
        let fetch = async {
            let (stream, mut revocation) =
                timeout(TIMEOUT, self.dial(&addresses)).await.ok().context("no answer")??;
            let mut request = Request::get(LOCAL_DOCUMENT_PATH).header(HOST, RELAY_NAME).body(Body::empty())?;
            request.headers_mut().extend(known.and_then(|(_, tag)| Some((IF_NONE_MATCH, tag.clone()?))));
            let exchange = timeout(LONGEST_HOLD + TIMEOUT, transport::exchange(stream, &mut revocation, request));
            let (response, _) = exchange.await.ok().context("no answer")??;
            self.meters.fetched(response.status());
            match (response.status(), known) {
                (StatusCode::NOT_MODIFIED, Some(known)) => Ok(known.clone()),
                (StatusCode::OK, _) => {
                    let document: Document =
                        serde_json::from_slice(response.body()).ok().context("its document is malformed")?;
                    ensure!(document.relay == name, "its address leads to relay {:.63}", document.relay);
                    Ok((document, response.headers().get(ETAG).cloned()))
                }
                (status, _) => bail!("it answers {status}"),
            }
        };
        fetch.await.inspect_err(|_| failures.inc())
    }

    /// Returns the peer's Lease, or `None` if nobody holds it.
    fn lease_of(&self, name: &str) -> Option<LeaseSpec> {
        let lease = self.shared.registration.leases.get(&lease::lease_name(name))?;
        Some(lease.readable()?.spec.clone())
            .filter(|spec| spec.holder_identity.as_ref().is_some_and(|id| !id.is_empty()))
    }
}
