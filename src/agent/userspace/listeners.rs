//! The listeners for local programs: the proxy and the forwarded ports.

use std::{
    io,
    net::{self, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use vpc_runtime::logging::LogOnce;
use vpc_types::transport;

use vpc_command_line::flags::ListenAddr;
use vpc_protocol::envoy::{AUTHORIZATION, UPSTREAM};

use super::{
    clients::{Clients, Kind},
    datagrams,
    destination::Destination,
    dialer::Dialer,
    envoy,
    flags::{Config, Forward, ForwardFlag, Protocol},
    http,
    metrics::Failure,
    socks,
    stream::Stream,
};

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);
pub const AFTER_ERROR: Duration = Duration::from_millis(100);
/// Each listener serves at most this many clients at once. Further clients wait in its backlog.
const MAX_CLIENTS: usize = 2048;
const MAX_ENVOY_CONNECTIONS: usize = 16_384;

/// The listening sockets, bound but not yet registered with a runtime.
pub struct Listeners {
    proxy: Option<Listener<net::TcpListener>>,
    /// A Proxy's sidecar listens for Envoy's upstream connections, and for its requests for authorization.
    envoy: Option<[net::TcpListener; 2]>,
    tcp: Vec<(Listener<net::TcpListener>, Destination)>,
    udp: Vec<(Listener<net::UdpSocket>, Destination)>,
}

struct Listener<S> {
    socket: S,
    address: SocketAddr,
    clients: Clients,
}

struct Proxy {
    dialer: Arc<Dialer>,
    clients: Clients,
}

/// The destination of a forwarded port. Failures are logged, since its clients cannot be told the reason.
pub struct Target {
    pub to: Destination,
    pub dialer: Arc<Dialer>,
    pub clients: Clients,
    log_once: Mutex<LogOnce>,
}

impl Listeners {
    pub fn bind(config: &Config) -> anyhow::Result<Self> {
        let advice = |address, flag| format!("cannot listen on {address}; choose another {flag}");
        let clients = |has_address, kind, protocol, address, cure| {
            if has_address || config.is_sidecar {
                Ok(Clients::All)
            } else {
                Clients::own_user(kind, protocol, address, cure)
            }
        };
        let for_envoy =
            |at| anyhow::Ok(ListenAddr::At(at).tcp().with_context(|| format!("cannot listen on {at}"))?.into_std()?);
        let envoy =
            config.envoy_identity_key.as_ref().map(|_| anyhow::Ok([for_envoy(UPSTREAM)?, for_envoy(AUTHORIZATION)?]));
        let mut listeners = Self { proxy: None, envoy: envoy.transpose()?, tcp: Vec::new(), udp: Vec::new() };
        if let Some(local) = config.proxy {
            let socket = local.tcp().with_context(|| advice(local, "--socks-addr"))?.into_std()?;
            let address = socket.local_addr()?;
            let port = address.port();
            ensure!(
                !config.exposed.contains_key(&(Protocol::Tcp, port)),
                "--expose {port} is the proxy's port, and would let every member act as this host: leave it out, or choose another --socks-addr"
            );
            warn_if_open("--socks-addr", address);
            let cure = format!("--socks-addr {address}");
            let clients = clients(config.has_proxy_address, Kind::Proxy, transport::Protocol::Tcp, address, cure)?;
            listeners.proxy = Some(Listener { socket, address, clients });
        }
        for ForwardFlag { forward: Forward { local, to, protocol }, has_address } in &config.forwards {
            let address = if *protocol == Protocol::Tcp {
                let socket = local.tcp().with_context(|| advice(*local, "--forward"))?.into_std()?;
                let (address, cure) = (socket.local_addr()?, format!("--forward {local}={to}"));
                let clients = clients(*has_address, Kind::Forward, transport::Protocol::Tcp, address, cure)?;
                listeners.tcp.push((Listener { socket, address, clients }, to.into()));
                address
            } else {
                let socket = local.udp().with_context(|| advice(*local, "--forward"))?;
                let (address, cure) = (socket.local_addr()?, format!("--forward {local}={to}/udp"));
                let clients = clients(*has_address, Kind::Forward, transport::Protocol::Udp, address, cure)?;
                listeners.udp.push((Listener { socket, address, clients }, to.into()));
                address
            };
            warn_if_open("--forward", address);
            tracing::info!("forwarding {} from {address} to {to}", format!("{protocol:?}").to_uppercase());
        }
        Ok(listeners)
    }

    pub(super) fn announce(&self) {
        let Some(Listener { mut address, .. }) = self.proxy else { return };
        if address.ip().is_unspecified() {
            address.set_ip(net::Ipv4Addr::LOCALHOST.into());
        }
        tracing::info!(
            "to reach the network, set all_proxy=socks5h://{address}, or http_proxy and https_proxy to http://{address}"
        );
    }

    /// Starts the listeners' tasks on the current runtime.
    pub(super) fn serve(self, dialer: &Arc<Dialer>) -> io::Result<()> {
        let target = |to, clients| Arc::new(Target { to, dialer: dialer.clone(), clients, log_once: Mutex::default() });
        if let Some(Listener { socket, address, clients }) = self.proxy {
            dialer.in_transit.add_listener(Protocol::Tcp, address);
            tokio::spawn(accept(
                TcpListener::from_std(socket)?,
                Arc::new(Proxy { dialer: dialer.clone(), clients }),
                proxy,
                MAX_CLIENTS,
            ));
        }
        if let Some([upstream, authorization]) = self.envoy {
            tokio::spawn(accept(
                TcpListener::from_std(upstream)?,
                dialer.clone(),
                envoy::serve_upstream,
                MAX_ENVOY_CONNECTIONS,
            ));
            tokio::spawn(accept(
                TcpListener::from_std(authorization)?,
                dialer.clone(),
                envoy::serve_authorization,
                MAX_CLIENTS,
            ));
        }
        for (Listener { socket, address, clients }, to) in self.tcp {
            dialer.in_transit.add_listener(Protocol::Tcp, address);
            tokio::spawn(accept(TcpListener::from_std(socket)?, target(to, clients), forward, MAX_CLIENTS));
        }
        for (Listener { socket, address, clients }, to) in self.udp {
            dialer.in_transit.add_listener(Protocol::Udp, address);
            tokio::spawn(datagrams::forward(Arc::new(UdpSocket::from_std(socket)?), target(to, clients)));
        }
        Ok(())
    }
}

impl Target {
    pub fn report<T>(&self, result: Result<T, Failure>) -> Option<T> {
        result.inspect_err(|failure| self.log_once.lock().raise(&format!("--forward {failure}"))).ok()
    }
}

fn warn_if_open(flag: &str, address: SocketAddr) {
    if !address.ip().to_canonical().is_loopback() {
        tracing::warn!("{flag} listens on {address}, which is not loopback: anybody who reaches it can use it");
    }
}

async fn accept<S, F>(
    listener: TcpListener,
    shared: Arc<S>,
    serve: fn(TcpStream, OwnedSemaphorePermit, Arc<S>) -> F,
    limit: usize,
) where
    F: Future<Output = Option<()>> + Send + 'static,
{
    let permits = Arc::new(Semaphore::new(limit));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((client, _)) => _ = tokio::spawn(serve(client, permit, shared.clone())),
            Err(_) => sleep(AFTER_ERROR).await,
        }
    }
}

async fn proxy(client: TcpStream, permit: OwnedSemaphorePermit, proxy: Arc<Proxy>) -> Option<()> {
    let (admission, mut first) = (proxy.clients.admit_stream(&client).await, [0]);
    // A refused client gets a short timeout, since it counts against `MAX_CLIENTS` while it is told the reason.
    let patience = if admission.is_ok() { HANDSHAKE_TIMEOUT } else { REFUSAL_TIMEOUT };
    timeout(patience, client.peek(&mut first)).await.ok()?.ok().filter(|length| *length > 0)?;
    let client = Stream::host(client).holding(permit);
    match (first, admission) {
        ([socks::VERSION], Ok(())) => socks::serve(client, &proxy.dialer).await.ok()?,
        ([socks::VERSION], Err(_)) => timeout(patience, socks::refuse(client)).await.ok()?.ok()?,
        (_, Ok(())) => http::serve(client, proxy.dialer.clone()).await,
        (_, Err(refusal)) => timeout(patience, http::refuse(client, &refusal)).await.ok()?,
    }
    Some(())
}

async fn forward(client: TcpStream, permit: OwnedSemaphorePermit, target: Arc<Target>) -> Option<()> {
    let admission = target.clients.admit_stream(&client).await;
    // The client is wrapped first, so that an early return resets its connection.
    let client = Stream::host(client).holding(permit);
    admission.ok()?;
    target.report(target.dialer.connect(&target.to).await)?.serve(|| client.move_here()).await;
    Some(())
}
