//! Decides whether a request must go to another relay, and proxies it there.

use std::{
    convert::Infallible,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Context;
use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use hyper::{HeaderMap, Request, StatusCode, Uri, body::Incoming, header::HeaderValue, upgrade::Upgraded};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
    time::timeout,
};
use tokio_rustls::server::TlsStream;
use vpc_protocol::control::{RELAY_HEADER, SILENCE_LIMIT};
use vpc_transport::pending::Pending;

use super::{
    Peering, coverage,
    document::{Target, VERSION},
    fleet::Route,
    metrics, status, transport,
};
use crate::join::identity::{self, Revocation};

const GUARD: &str = "x-kubernetes-peer-proxied";
/// This header holds the address that a proxied request came from. It is trusted only from a relay.
const CALLER: &str = "x-vpc-caller";

/// This timeout leaves time to answer 503 before the handshake's deadline.
const TIMEOUT: Duration = Duration::from_secs(5);
const BUFFER_BYTES: usize = 4096;

pub struct ProxiedRequest {
    target: Target,
    /// The chosen peer, or `None` if no peer that serves the target has an address.
    peer: Option<String>,
}

/// The upgraded connection to the peer.
pub struct Upstream {
    stream: Upgraded,
    revocation: Revocation,
    _place: OwnedSemaphorePermit,
}

pub struct Splice {
    caller: TlsStream<TcpStream>,
    /// The bytes that the caller sent after its request, and that have already been read.
    early: Vec<u8>,
    upstream: Upstream,
}

pub fn was_proxied(headers: &HeaderMap) -> bool {
    headers.get_all(GUARD).iter().any(|value| value == "true")
}

pub fn caller_in(headers: &HeaderMap) -> Option<SocketAddr> {
    headers.get(CALLER)?.to_str().ok()?.parse().ok()
}

impl Peering {
    /// Returns `None` if the request is to be served here. That includes every request without a credential, because
    /// proxying it would reveal that the network exists.
    pub async fn proxied_request(&self, path: &str, headers: &HeaderMap, pending: &Pending) -> Option<ProxiedRequest> {
        let target = Target::of(path).filter(|_| !was_proxied(headers) && !headers.contains_key(RELAY_HEADER))?;
        let may_serve = target.version == VERSION && !self.is_draining();
        // Whether a TokenReview is made must not depend on the network's name, or its delay would reveal the network.
        let serves_all = may_serve && self.unserved.lock().is_empty();
        let is_known =
            coverage::includes(&self.shared, &target.network, headers, (!serves_all).then_some(pending)).await;
        if !is_known || (may_serve && self.served.borrow().contains_key(&target.network)) {
            return None;
        }
        // A draining relay does not proxy its own members. They would move to the proxied connection, and lose it when
        // this relay exits.
        let is_member = |key| self.shared.roster.lock().members_of(&target.network).any(|it| it.admission.key == key);
        if target.version == VERSION && self.is_draining() && coverage::key_in(headers).is_some_and(is_member) {
            return None;
        }
        let route = self.fleet.lock().route(&target, |peer| !self.addresses_of(peer).is_empty(), Instant::now());
        match route {
            Route::Local => None,
            Route::Nowhere => Some(ProxiedRequest { target, peer: None }),
            Route::OneOf(peers) => Some(ProxiedRequest { target, peer: fastrand::choice(peers) }),
        }
    }

    pub async fn forward(
        &self,
        ProxiedRequest { target, peer }: ProxiedRequest,
        request: Request<Incoming>,
        caller: SocketAddr,
    ) -> (Response, Option<Upstream>) {
        const UNAVAILABLE: StatusCode = StatusCode::SERVICE_UNAVAILABLE;
        let Some(peer) = peer else {
            self.meters.failed(metrics::NO_ADDRESS, &target);
            return (status(UNAVAILABLE, "no relay that serves this has an address: see `kubectl get relays`"), None);
        };
        let Ok(place) = self.proxied.clone().try_acquire_owned() else {
            self.meters.failed(metrics::LIMIT, &target);
            return (status(UNAVAILABLE, "this relay passes on all the connections that it can: try again"), None);
        };
        let exchange = async {
            let _turn = self.turn_at(&peer).acquire_owned().await?;
            let (stream, mut revocation) = self.dial(&self.addresses_of(&peer)).await?;
            let (response, upgraded) = transport::exchange(stream, &mut revocation, onward(request, caller)?).await?;
            Ok((response, upgraded.map(|stream| (stream, identity::once_agents_are_told(revocation)))))
        };
        let (response, upgraded) = match timeout(TIMEOUT, exchange).await.context("no answer").flatten() {
            Ok((response, upgraded)) => (response.map(Body::from), upgraded),
            Err(error) => {
                // Anyone can trigger this line, so it is not logged by default.
                tracing::debug!(peer, %caller, "cannot pass a request on: {error}");
                self.meters.failed(metrics::TRANSPORT, &target);
                ((UNAVAILABLE, "the relay that serves this cannot be reached: try again\n").into_response(), None)
            }
        };
        self.meters.rerouted(response.status(), &target);
        (response, upgraded.map(|(stream, revocation)| Upstream { stream, revocation, _place: place }))
    }
}

fn onward(request: Request<Incoming>, caller: SocketAddr) -> anyhow::Result<Request<Body>> {
    let (mut head, body) = request.into_parts();
    head.uri = Uri::from(head.uri.path_and_query().context("no path")?.clone());
    head.extensions.clear();
    // `insert` replaces any value that the caller has sent for these headers.
    head.headers.insert(GUARD, HeaderValue::from_static("true"));
    head.headers.insert(CALLER, caller.to_string().try_into()?);
    Ok(Request::from_parts(head, Body::new(body)))
}

impl Upstream {
    pub fn join(self, caller: TlsStream<TcpStream>, early: Vec<u8>) -> Splice {
        Splice { caller, early, upstream: self }
    }
}

impl Splice {
    /// Copies bytes both ways until either side closes, falls silent or stops reading, or the peer's certificate is
    /// revoked.
    pub async fn run(self: Box<Self>) {
        let (from_caller, mut to_caller) = split(self.caller);
        let (from_peer, mut to_peer) = split(TokioIo::new(self.upstream.stream));
        let mut up = std::pin::pin!(carry(self.early.as_slice().chain(from_caller), &mut to_peer));
        let mut down = std::pin::pin!(carry(from_peer, &mut to_caller));
        tokio::select! {
            // A refusal may still be on its way from a peer that has stopped reading.
            _ = &mut up => drop(timeout(Duration::from_secs(1), down).await),
            _ = &mut down => {}
            () = self.upstream.revocation => {}
        }
    }
}

async fn carry(mut from: impl AsyncRead + Unpin, to: &mut (impl AsyncWrite + Unpin)) -> anyhow::Result<Infallible> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let length = timeout(SILENCE_LIMIT, from.read(&mut buffer)).await?.unwrap_or(0);
        let write = async {
            to.write_all(&buffer[..length]).await?;
            if length == 0 { to.shutdown().await } else { to.flush().await }
        };
        timeout(SILENCE_LIMIT, write).await??;
        anyhow::ensure!(length > 0, "closed");
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn carrying_ends_when_one_side_is_silent_or_the_other_stops_reading() {
        let ((silent, _open), (mut full, _unread)) = (duplex(16), duplex(16));
        let started = tokio::time::Instant::now();
        assert!(carry(silent, &mut tokio::io::sink()).await.is_err());
        assert!(carry(tokio::io::repeat(0), &mut full).await.is_err());
        assert_eq!(started.elapsed(), 2 * SILENCE_LIMIT);
    }
}
