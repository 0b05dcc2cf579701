//! Handles a new connection's TLS handshake and its single HTTP request, which determines what the connection is for.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use hyper::{
    Method, Request, StatusCode,
    body::Incoming,
    header::{ALLOW, CONNECTION, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    time::{Instant, timeout_at},
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{handshake::server::create_response_with_body, protocol::Role},
};
use vpc_auth::token::MAX_TOKEN_BYTES;
use vpc_protocol::{
    audit::FLOWS_PATH,
    control,
    devices::{ACTIVITY_PATH, GATEWAY_PATH},
    link, login,
};
use vpc_transport::{
    channel::{self, Receiver, Sender},
    pending::{Pending, Stage},
};
use vpc_types::names::is_dns_label;

use super::{connection, identity, logins};
use crate::{
    Shared, devices,
    mesh::inbound,
    peer_proxy::{self, Peering, Splice, Upstream, status},
};

/// A new connection has this long to present its credential.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// This limit on a request's head leaves room for the longest token.
const MAX_HEAD_BYTES: usize = MAX_TOKEN_BYTES + 8 * 1024;

/// The use of a connection after the response 101 Switching Protocols.
enum Upgrade {
    WebSocket(Caller),
    Proxied(Upstream),
}

enum Caller {
    Agent { network: String, remote: SocketAddr },
    Relay { transit_to: Option<String> },
    DeviceGateway,
}

enum Opened {
    WebSocket(Caller, (Sender, Receiver)),
    Proxied(Box<Splice>),
    Answered,
}

struct RequestContext {
    shared: Arc<Shared>,
    peering: Arc<Peering>,
    remote: SocketAddr,
    has_certificate: bool,
    pending: Arc<Pending>,
    upgrade: Mutex<Option<Upgrade>>,
}

pub async fn serve(
    shared: Arc<Shared>,
    peering: Arc<Peering>,
    stream: TcpStream,
    remote: SocketAddr,
    pending: Arc<Pending>,
) {
    let remote = SocketAddr::new(remote.ip().to_canonical(), remote.port());
    let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
    // The future is boxed, so that its large state is freed once the handshake is over.
    match pending
        .guard(Box::pin(open(&shared, peering, stream, remote, pending.clone(), deadline)))
        .await
        .unwrap_or_else(|evicted| Err(evicted.into()))
    {
        Ok(Opened::WebSocket(Caller::Agent { network, remote }, socket)) => {
            connection::serve(shared, network, socket, remote, deadline, &pending).await;
        }
        Ok(Opened::WebSocket(Caller::DeviceGateway, socket)) => {
            Box::pin(devices::link::serve(&shared, socket, remote, deadline, &pending)).await;
        }
        Ok(Opened::WebSocket(Caller::Relay { transit_to }, socket)) => {
            Box::pin(inbound::serve(&shared, transit_to.as_deref(), socket)).await
        }
        Ok(Opened::Proxied(splice)) => Box::pin(splice.run()).await,
        Ok(Opened::Answered) => {}
        Err(_) if pending.is_evicted() => shared.joins.with_label_values(&["Overloaded"]).inc(),
        Err(_) => shared.joins.with_label_values(&["HandshakeFailed"]).inc(),
    }
}

async fn open(
    shared: &Arc<Shared>,
    peering: Arc<Peering>,
    stream: TcpStream,
    remote: SocketAddr,
    pending: Arc<Pending>,
    mut deadline: Instant,
) -> anyhow::Result<Opened> {
    stream.set_nodelay(true)?;
    // Load balancers' health checks and agents' latency measurements close the connection without sending anything.
    if timeout_at(deadline, stream.peek(&mut [0])).await?.unwrap_or(0) == 0 {
        return Ok(Opened::Answered);
    }
    let (tls, mut revocation) = identity::current(shared)?;
    let stream = timeout_at(deadline, pending.accept_tls(stream, tls.server.clone())).await??;
    let has_certificate = tls.is_from_relay(stream.get_ref().1);
    if has_certificate {
        deadline += peer_proxy::LONGEST_HOLD;
    } else {
        revocation = Box::pin(std::future::pending());
    }
    let context = Arc::new(RequestContext {
        shared: shared.clone(),
        peering,
        remote,
        has_certificate,
        pending,
        upgrade: Mutex::default(),
    });
    let asked = context.clone();
    let service = service_fn(move |request| Box::pin(asked.clone().answer(request)));
    let http = http1::Builder::new().max_buf_size(MAX_HEAD_BYTES).serve_connection(TokioIo::new(stream), service);
    let served = tokio::select! {
        biased;
        () = &mut revocation => return Ok(Opened::Answered),
        served = timeout_at(deadline, http.without_shutdown()) => served?,
    };
    let parts = match served {
        // A relay that shuts down drops its pending long poll, which is not a failed handshake.
        Err(_) if has_certificate => return Ok(Opened::Answered),
        parts => parts?,
    };

    let (mut stream, early) = (parts.io.into_inner(), parts.read_buf.to_vec());
    let upgrade = context.upgrade.lock().take();
    let caller = match upgrade {
        Some(Upgrade::WebSocket(caller)) => caller,
        Some(Upgrade::Proxied(upstream)) => return Ok(Opened::Proxied(Box::new(upstream.join(stream, early)))),
        None => {
            timeout_at(deadline, stream.shutdown()).await.ok();
            return Ok(Opened::Answered);
        }
    };
    let socket = WebSocketStream::from_partially_read(stream, early, Role::Server, Some(channel::config())).await;
    let mut socket = channel::split(socket);
    let is_agent = matches!(caller, Caller::Agent { .. });
    socket.1.end_at(if is_agent { identity::once_agents_are_told(revocation) } else { revocation });
    Ok(Opened::WebSocket(caller, socket))
}

impl RequestContext {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response, Infallible> {
        let mut response = self.route(request).await;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }

    async fn route(&self, request: Request<Incoming>) -> Response {
        // hyper stops reading only once its buffer is over the limit, so a longer head may get this far.
        let headers: usize = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        if request.uri().path_and_query().map_or(0, |path| path.as_str().len()) + headers > MAX_HEAD_BYTES {
            return status(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "the request's head is over 32 KiB");
        }
        // A proxied request arrives with a relay's certificate, but must not get a relay's privileges.
        let is_relay = self.has_certificate && !peer_proxy::was_proxied(request.headers());
        let caller = peer_proxy::caller_in(request.headers()).filter(|_| self.has_certificate);
        let remote = caller.unwrap_or(self.remote);
        self.pending.charge_to(remote.ip());
        if is_relay {
            self.pending.finish().ok();
        }

        if let Some(proxied_request) =
            self.peering.proxied_request(request.uri().path(), request.headers(), &self.pending).await
        {
            self.pending.advance(Stage::Review);
            let (response, upstream) = self.peering.forward(proxied_request, request, remote).await;
            if upstream.is_some() {
                self.pending.finish().ok();
            }
            *self.upgrade.lock() = upstream.map(Upgrade::Proxied);
            return response;
        }
        let path = request.uri().path();
        if let Some(network) = control::network_in(path).filter(|name| is_dns_label(name)) {
            return self.accept(&request, Caller::Agent { network: network.to_owned(), remote });
        }
        if let Some(network) = login::network_in(path).filter(|_| request.method() == Method::GET) {
            let offers =
                Vec::from_iter(logins::providers(&self.shared, network).iter().filter_map(logins::Provider::offer));
            return peer_proxy::as_json(StatusCode::OK, &offers);
        }
        let transit_to = link::transit_target(path).map(str::to_owned);
        let is_link = path == link::PATH || transit_to.is_some();
        match path {
            _ if (is_link || path == peer_proxy::LOCAL_DOCUMENT_PATH) && !is_relay => {
                status(StatusCode::FORBIDDEN, "only relays may ask this")
            }
            _ if is_link => self.accept(&request, Caller::Relay { transit_to }),
            GATEWAY_PATH => self.accept(&request, Caller::DeviceGateway),
            peer_proxy::LOCAL_DOCUMENT_PATH
            | peer_proxy::MERGED_PATH
            | login::TRUST_PATH
            | ACTIVITY_PATH
            | FLOWS_PATH
                if request.method() != Method::GET =>
            {
                ([(ALLOW, "GET")], status(StatusCode::METHOD_NOT_ALLOWED, "use GET")).into_response()
            }
            peer_proxy::LOCAL_DOCUMENT_PATH => self.peering.own_document(request.headers()).await,
            ACTIVITY_PATH | FLOWS_PATH => crate::observers::answer(&self.shared, request.uri(), request.headers()),
            login::TRUST_PATH => logins::anchors(&self.shared).pem().into_response(),
            peer_proxy::MERGED_PATH => self.peering.merged_document(request.headers(), &self.pending).await,
            _ => status(StatusCode::NOT_FOUND, "no relay serves this path: GET /discovery lists the versions"),
        }
    }

    fn accept(&self, request: &Request<Incoming>, caller: Caller) -> Response {
        match create_response_with_body(request, Body::empty) {
            Ok(response) => {
                *self.upgrade.lock() = Some(Upgrade::WebSocket(caller));
                response
            }
            Err(_) => status(StatusCode::BAD_REQUEST, "this path takes only a WebSocket upgrade"),
        }
    }
}
