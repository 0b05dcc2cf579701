//! The xDS server that configures Envoys. It serves state-of-the-world aggregated discovery (ADS) and health discovery
//! (HDS) over TLS. Every manager replica runs it from its own caches.

mod certificates;
mod health;
mod ipv4;
mod render;
mod replicas;
mod session;
pub(super) mod subscriptions;
mod wakeups;

use std::{
    net::IpAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::Context as _;
use envoy_types::pb::envoy::service::{
    discovery::v3::{
        DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse,
        aggregated_discovery_service_server::{AggregatedDiscoveryService, AggregatedDiscoveryServiceServer},
    },
    health::v3::{
        HealthCheckRequestOrEndpointHealthResponse as HealthMessage, HealthCheckSpecifier,
        health_discovery_service_server::{self, HealthDiscoveryService, HealthDiscoveryServiceServer},
    },
};
use futures::{FutureExt, StreamExt, stream::BoxStream};
use hyper::{
    body::Incoming,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use prometheus::IntCounter;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tonic::{Request, Response, Status, Streaming};
use vpc_auth::{tls, token::Token};
use vpc_k8s::secrets::{self, TLS_CERT, TLS_KEY, XDS_CERTIFICATE};
use vpc_runtime::{
    logging::LogOnce,
    metrics::Metrics,
    tasks::{Tasks, unless},
};
use vpc_transport::pending::{Handshakes, Pending};

use self::{health::HealthSession, replicas::Replicas, session::Session};
use super::{Options, caches::Caches, tls_secrets::TlsSecrets};

/// The Envoy `node.id` in the bootstrap file, which all replicas of a Proxy share. A replica that keeps this ID is
/// named after its IP address.
pub const UNNAMED: &str = "unnamed";
/// The key in `node.metadata` by which an Envoy says that its bootstrap file has `hds_config`.
pub const REPORTS_HEALTH: &str = "reports_health";

/// The key in `node.metadata` of an Envoy that the manager runs. Others with the same token get the usual configuration.
pub const MANAGED: &str = "managed";

const MAX_CONNECTIONS: usize = 4096;
const MAX_REQUEST_BYTES: usize = 1 << 20;
/// The time that a new connection has to open an authenticated stream.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(10);

struct Server {
    certificate_lifetime: Duration,
    caches: Caches,
    tls_secrets: Arc<TlsSecrets>,
    replicas: Arc<Replicas>,
    wakeups: wakeups::Wakeups,
    woken: IntCounter,
    log_once: parking_lot::Mutex<LogOnce>,
}

pub fn start(
    options: &Options,
    caches: &Caches,
    tls_secrets: &Arc<TlsSecrets>,
    identity: &str,
    metrics: &Metrics,
    tasks: &mut Tasks,
) -> anyhow::Result<()> {
    let address = options.xds_addr;
    let listener = address.tcp().with_context(|| format!("cannot listen on {address}; choose another --xds-addr"))?;
    let replicas = Arc::new(Replicas::new(identity));
    let (streams, counted) =
        (metrics.gauge("xds_streams", "Envoys that are connected to this replica."), replicas.clone());
    metrics.on_scrape(move || streams.set(counted.len() as i64));
    tasks.spawn("Proxies' replicas", replicas.clone().publish(caches.clone()));
    let server = Server {
        certificate_lifetime: options.certificate_lifetime,
        caches: caches.clone(),
        tls_secrets: tls_secrets.clone(),
        replicas,
        wakeups: Default::default(),
        woken: metrics
            .counter("xds_wakeups_total", "Times that a change made an Envoy's stream rebuild its configuration."),
        log_once: Default::default(),
    };
    tasks.spawn("xDS", serve(listener, Arc::new(server)));
    Ok(())
}

async fn serve(listener: TcpListener, server: Arc<Server>) -> anyhow::Result<()> {
    let _subscriptions = server.wakeups.follow(&server.caches);
    let (mut connections, handshakes) = (JoinSet::new(), Handshakes::default());
    loop {
        let Ok((stream, remote)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() < MAX_CONNECTIONS + handshakes.count() {
            let streams = Arc::new(());
            let (idle, server) = (without_streams(Arc::downgrade(&streams)), server.clone());
            let (remote, pending) = (remote.ip().to_canonical(), Arc::new(handshakes.begin(remote.ip())));
            let connection = Connection { server: server.clone(), remote, streams, pending: pending.clone() };
            connections.spawn(async move {
                if let Ok(Some(Err(error))) = pending.guard(unless(idle, connection.run(stream))).await {
                    server.complain(&format!("{error}"));
                }
            });
        } else {
            server.complain(&format!("the limit of {MAX_CONNECTIONS} connections is reached"));
        }
    }
}

/// Resolves when a connection is found to have no authenticated stream.
async fn without_streams(streams: Weak<()>) {
    loop {
        tokio::time::sleep(HANDSHAKE_TIMEOUT).await;
        if streams.strong_count() <= 1 {
            return;
        }
    }
}

impl Server {
    fn complain(&self, problem: &str) {
        self.log_once.lock().raise(&format!("an xDS client was turned away: {problem}"));
    }
}

struct Connection {
    server: Arc<Server>,
    remote: IpAddr,
    /// Each authenticated stream holds a clone, so the reference count shows whether any is open.
    streams: Arc<()>,
    pending: Arc<Pending>,
}

impl Connection {
    async fn run(self, stream: TcpStream) -> anyhow::Result<()> {
        stream.set_nodelay(true)?;
        let secret = self.server.caches.secrets.get(XDS_CERTIFICATE).context("no certificate yet")?;
        let mut config = Arc::unwrap_or_clone(tls::server_config(&secrets::pair(&secret, TLS_CERT, TLS_KEY))?);
        config.alpn_protocols = vec![b"h2".to_vec()];
        let stream = self.pending.accept_tls(stream, Arc::new(config)).await.context("the TLS handshake failed")?;
        let this = Arc::new(self);
        let ads = AggregatedDiscoveryServiceServer::from_arc(this.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
        let hds = HealthDiscoveryServiceServer::from_arc(this).max_decoding_message_size(MAX_REQUEST_BYTES);
        let (ads, hds) = (TowerToHyperService::new(ads), TowerToHyperService::new(hds));
        let service = service_fn(move |request: hyper::Request<Incoming>| {
            match request.uri().path().split('/').nth(1) == Some(health_discovery_service_server::SERVICE_NAME) {
                true => hds.call(request).boxed(),
                false => ads.call(request).boxed(),
            }
        });
        let mut http = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        http.timer(TokioTimer::new())
            .keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE)
            .max_concurrent_streams(4);
        // An error here only means that the Envoy has disconnected, so it is not logged.
        http.serve_connection(TokioIo::new(stream), service).await.ok();
        Ok(())
    }
}

#[tonic::async_trait]
impl AggregatedDiscoveryService for Connection {
    type StreamAggregatedResourcesStream = BoxStream<'static, Result<DiscoveryResponse, Status>>;
    type DeltaAggregatedResourcesStream = BoxStream<'static, Result<DeltaDiscoveryResponse, Status>>;

    async fn stream_aggregated_resources(
        &self,
        request: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamAggregatedResourcesStream>, Status> {
        let session = Session::open(self.server.clone(), token_of(&request)?, self.remote, request.into_inner()).await;
        let (session, counted) =
            (session.inspect_err(|status| self.server.complain(status.message()))?, self.streams.clone());
        self.pending.finish().ok();
        // The response stream owns the session, so both end together and a slow Envoy delays only itself.
        let responses = futures::stream::try_unfold((session, counted), |(mut session, counted)| async move {
            Ok(session.next().await?.map(|response| (response, (session, counted))))
        });
        Ok(Response::new(responses.boxed()))
    }

    async fn delta_aggregated_resources(
        &self,
        _: Request<Streaming<DeltaDiscoveryRequest>>,
    ) -> Result<Response<Self::DeltaAggregatedResourcesStream>, Status> {
        Err(Status::unimplemented("delta xDS is not served: set api_type to GRPC"))
    }
}

#[tonic::async_trait]
impl HealthDiscoveryService for Connection {
    type StreamHealthCheckStream = BoxStream<'static, Result<HealthCheckSpecifier, Status>>;

    async fn stream_health_check(
        &self,
        request: Request<Streaming<HealthMessage>>,
    ) -> Result<Response<Self::StreamHealthCheckStream>, Status> {
        let (token, counted) = (token_of(&request)?, self.streams.clone());
        let session = HealthSession::open(self.server.clone(), token, self.remote, request.into_inner()).await?;
        self.pending.finish().ok();
        let responses = futures::stream::try_unfold((session, counted), |(mut session, counted)| async move {
            Ok(session.next().await?.map(|response| (response, (session, counted))))
        });
        Ok(Response::new(responses.boxed()))
    }

    async fn fetch_health_check(&self, _: Request<HealthMessage>) -> Result<Response<HealthCheckSpecifier>, Status> {
        Err(Status::unimplemented("only StreamHealthCheck is served"))
    }
}

fn token_of<T>(request: &Request<T>) -> Result<Token, Status> {
    let bearer = request.metadata().get("authorization").and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    bearer.and_then(|token| Token::parse(token.to_owned())).ok_or_else(session::unauthenticated)
}
