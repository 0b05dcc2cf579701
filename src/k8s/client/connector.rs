//! Opens connections to the API server, through a proxy if there is one.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::FutureExt;
use hyper::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::connect::{
        Connect, HttpConnector,
        proxy::{SocksV5, Tunnel},
    },
    rt::TokioIo,
};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{net::TcpStream, time::timeout};
use tower::{BoxError, ServiceExt, service_fn};
use vpc_platform::socket_options;

use super::proxy::Proxy;

/// This timeout is doubled when the connection goes through a proxy.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The idle time before TCP keepalives start. A watch only receives, so only a keepalive detects a vanished server.
/// Idle pooled connections are closed after the same time, so that the next list does not reuse a dead one.
pub const KEEPALIVE_AFTER: Duration = Duration::from_secs(3);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
const KEEPALIVES: u32 = 4;

type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;

/// Builds the connector. If `name` is given, the server's certificate must match it instead of the URL's host.
pub fn build(
    tls: ClientConfig,
    name: Option<ServerName<'static>>,
    proxy: Option<Proxy>,
    silence: Duration,
) -> impl Connect + Clone + Send + Sync + 'static {
    let patience = CONNECT_TIMEOUT * (1 + u32::from(proxy.is_some()));
    let proxy = proxy.map(|proxy| Arc::new((proxy, Arc::new(tls.clone()))));
    let transport = service_fn(move |server: Uri| open(server, proxy.clone()).boxed());
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = name {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let mut connector = TimeoutConnector::new(https.enable_http1().wrap_connector(transport));
    connector.set_connect_timeout(Some(patience));
    connector.set_read_timeout(Some(silence));
    connector.set_write_timeout(Some(silence));
    connector.set_reset_reader_on_write(true);
    connector
}

async fn open(server: Uri, proxy: Option<Arc<(Proxy, Arc<ClientConfig>)>>) -> Result<Stream, BoxError> {
    let Some((proxy, tls)) = proxy.as_deref() else { return Ok(tcp().oneshot(server).await?.into()) };
    let opened = timeout(CONNECT_TIMEOUT, tunnel(server, proxy, tls.clone())).await.ok().context("no answer");
    // The error is flattened into one string, since callers show only an error's innermost cause.
    opened.flatten().map_err(|error| format!("{proxy} fails: {error:#}").into())
}

/// Connects through the proxy. As with kubectl, an HTTPS proxy is verified against the kubeconfig's CAs, if it has any.
async fn tunnel(server: Uri, proxy: &Proxy, tls: Arc<ClientConfig>) -> anyhow::Result<Stream> {
    if proxy.is_socks() {
        let mut socks = SocksV5::new(proxy.address.clone(), tcp());
        if let Some((user, password)) = proxy.credential.clone() {
            socks = socks.with_auth(user, password);
        }
        return Ok(socks.oneshot(server).await.map_err(|error| anyhow!(error))?.into());
    }
    let mut tunnel = Tunnel::new(proxy.address.clone(), HttpsConnector::from((tcp(), tls)));
    if let Some((user, password)) = &proxy.credential {
        tunnel = tunnel.with_auth(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))).parse()?);
    }
    Ok(tunnel.oneshot(server).await?)
}

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE_AFTER));
    tcp.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
    tcp.set_keepalive_retries(Some(KEEPALIVES));
    // The kernel sends no keepalives while data is unacknowledged, so that case needs its own timeout.
    socket_options::limit_unacknowledged(&mut tcp, KEEPALIVE_AFTER + KEEPALIVE_INTERVAL * KEEPALIVES);
    tcp
}
