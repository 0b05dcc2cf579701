//! Opens a control connection to a relay.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use futures::{StreamExt, future::select_ok, stream::FuturesUnordered};
use rustls::ClientConfig;
use tokio::{
    net::{TcpSocket, TcpStream, lookup_host},
    time::{Instant, sleep, timeout_at},
};
use tokio_rustls::TlsConnector;
use tokio_tungstenite::tungstenite::{
    self,
    client::IntoClientRequest,
    http::{HeaderValue, StatusCode},
};
use vpc_auth::{certificates::RELAY_NAME, token::Token};
use vpc_platform::socket_options;
use vpc_protocol::control::{KEY_HEADER, RELAY_HEADER};
use vpc_types::key::PublicKey;

use super::channel::{self, Receiver, Sender};

/// The C library waits 5 s for each dead DNS server, and the first server may be an agent that is not running yet.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(16);
const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(1);
/// The delay between connection attempts to successive addresses, as RFC 8305 suggests.
const STAGGER: Duration = Duration::from_millis(250);
/// The TCP MSS for both directions. It fits any path, so a path MTU black hole cannot silently drop a certificate.
const SEGMENT_BYTES: u32 = 536;
pub const MAX_ADDRESSES: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Tcp(io::Error),
    #[error("the TLS handshake failed ({0})")]
    Tls(io::Error),
    #[error("it answers {0}")]
    Status(StatusCode),
    #[error("the WebSocket handshake failed ({0})")]
    Upgrade(tungstenite::Error),
}

/// Resolves `host:port` names, and skips those that fail. Once one has resolved, the others get only
/// `STRAGGLER_TIMEOUT` more.
pub async fn resolve(names: &[impl AsRef<str>]) -> Vec<SocketAddr> {
    let mut lookups: FuturesUnordered<_> =
        names.iter().take(MAX_ADDRESSES).map(|name| lookup_host(name.as_ref())).collect();
    let (mut addresses, mut deadline) = (Vec::new(), Instant::now() + LOOKUP_TIMEOUT);
    while let Ok(Some(found)) = timeout_at(deadline, lookups.next()).await {
        addresses.extend(found.into_iter().flatten());
        if !addresses.is_empty() {
            deadline = deadline.min(Instant::now() + STRAGGLER_TIMEOUT);
        }
    }
    addresses.truncate(MAX_ADDRESSES);
    addresses
}

/// Starts the attempts `STAGGER` apart, and returns the first success. There must be at least one attempt.
pub async fn race<T, E>(attempts: impl Iterator<Item = impl Future<Output = Result<T, E>>>) -> Result<T, E> {
    let staggered = (0..).zip(attempts).map(|(turn, attempt)| {
        Box::pin(async move {
            sleep(STAGGER * turn).await;
            attempt.await
        })
    });
    select_ok(staggered).await.map(|(first, _)| first)
}

/// Opens a WebSocket to one of `addresses`, which must not be empty. The caller must apply a timeout.
pub async fn open(
    addresses: Vec<SocketAddr>,
    tls: Arc<ClientConfig>,
    path: &str,
) -> Result<(SocketAddr, Sender, Receiver), Failure> {
    let stream = tcp(addresses, None).await.map_err(Failure::Tcp)?;
    let address = stream.peer_addr().map_err(Failure::Tcp)?;
    upgrade(stream, tls, path, None, None).await.map(|(sender, receiver)| (address, sender, receiver))
}

/// Connects to the first of `addresses` to answer. The list must not be empty. `mark` sets the socket's firewall mark,
/// which routing rules match.
pub async fn tcp(addresses: Vec<SocketAddr>, mark: Option<u32>) -> io::Result<TcpStream> {
    let connect = async |address: SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_nodelay(true)?;
        socket_options::set_mark(&socket, mark)?;
        socket_options::limit_segments(&socket, SEGMENT_BYTES);
        socket.connect(address).await
    };
    race(addresses.into_iter().map(connect)).await
}

/// Performs the TLS and WebSocket handshakes.
///
/// The relay that answers may proxy the request to another relay only if `relay` is `None` and `caller` holds a
/// credential for the network.
pub async fn upgrade(
    stream: TcpStream,
    tls: Arc<ClientConfig>,
    path: &str,
    relay: Option<&str>,
    caller: Option<(&Token, PublicKey)>,
) -> Result<(Sender, Receiver), Failure> {
    let name = RELAY_NAME.try_into().expect("it is a DNS name");
    let stream = TlsConnector::from(tls).connect(name, stream).await.map_err(Failure::Tls)?;
    let mut request = format!("wss://{RELAY_NAME}{path}").into_client_request().map_err(Failure::Upgrade)?;
    if let Some(relay) = relay.and_then(|relay| relay.parse().ok()) {
        request.headers_mut().insert(RELAY_HEADER, relay);
    }
    if let Some((token, key)) = caller {
        let headers = [("authorization", format!("Bearer {}", token.reveal())), (KEY_HEADER, key.to_string())];
        for (name, value) in headers {
            let mut value = HeaderValue::try_from(value).map_err(|error| Failure::Upgrade(error.into()))?;
            value.set_sensitive(true);
            request.headers_mut().insert(name, value);
        }
    }
    let upgraded = tokio_tungstenite::client_async_with_config(request, stream, Some(channel::config())).await;
    let (socket, _) = upgraded.map_err(|error| match error {
        tungstenite::Error::Http(response) => Failure::Status(response.status()),
        error => Failure::Upgrade(error),
    })?;
    Ok(channel::split_client(socket))
}
