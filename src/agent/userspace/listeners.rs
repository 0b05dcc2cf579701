//! Where local programs come in: the proxy and the forwarded ports.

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

use super::{
    datagrams,
    destination::Destination,
    dialer::Dialer,
    flags::{Flags, Forward, Protocol},
    http, socks,
    stream::{Stream, splice},
    tally::Failure,
};
use crate::process::logging::Complaints;

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
pub const AFTER_ERROR: Duration = Duration::from_millis(100);
/// For each listener. Further clients wait in its backlog.
const MAX_CLIENTS: usize = 2048;

/// Bound, and not yet tied to a runtime.
pub struct Listeners {
    proxy: net::TcpListener,
    proxy_address: SocketAddr,
    tcp: Vec<(net::TcpListener, Destination)>,
    udp: Vec<(net::UdpSocket, Destination)>,
}

/// Where a forwarded port leads. Its clients cannot be told why that fails, so the log is.
pub struct Target {
    pub to: Destination,
    pub dialer: Arc<Dialer>,
    complaints: Mutex<Complaints>,
}

impl Listeners {
    pub fn bind(flags: &Flags) -> anyhow::Result<Self> {
        let advice = |address, flag| format!("cannot listen on {address}; choose another {flag}");
        let proxy = flags.proxy().tcp().with_context(|| advice(flags.proxy(), "--socks-addr"))?.into_std()?;
        let proxy_address = proxy.local_addr()?;
        let port = proxy_address.port();
        ensure!(
            !flags.exposed().contains(&(Protocol::Tcp, port)),
            "--expose {port} is the proxy's port, and would let every member act as this host: leave it out, or choose another --socks-addr"
        );
        warn_if_open("--socks-addr", proxy_address);
        let (mut tcp, mut udp) = (Vec::new(), Vec::new());
        for Forward { local, to, protocol } in &flags.forward {
            let mut bind = || match protocol {
                Protocol::Tcp => tcp.push_mut((local.tcp()?.into_std()?, to.into())).0.local_addr(),
                Protocol::Udp => udp.push_mut((local.udp()?, to.into())).0.local_addr(),
            };
            let address = bind().with_context(|| advice(*local, "--forward"))?;
            warn_if_open("--forward", address);
            tracing::info!("forwarding {} from {address} to {to}", format!("{protocol:?}").to_uppercase());
        }
        Ok(Self { proxy, proxy_address, tcp, udp })
    }

    pub(super) fn announce(&self) {
        let mut address = self.proxy_address;
        if address.ip().is_unspecified() {
            address.set_ip(net::Ipv4Addr::LOCALHOST.into());
        }
        tracing::info!(
            "to reach the network, set all_proxy=socks5h://{address}, or http_proxy and https_proxy to http://{address}"
        );
    }

    /// Starts their tasks on the current runtime.
    pub(super) fn serve(self, dialer: &Arc<Dialer>) -> io::Result<()> {
        let target = |to| Arc::new(Target { to, dialer: dialer.clone(), complaints: Mutex::default() });
        tokio::spawn(accept(TcpListener::from_std(self.proxy)?, dialer.clone(), proxy));
        for (listener, to) in self.tcp {
            tokio::spawn(accept(TcpListener::from_std(listener)?, target(to), forward));
        }
        for (socket, to) in self.udp {
            tokio::spawn(datagrams::forward(Arc::new(UdpSocket::from_std(socket)?), target(to)));
        }
        Ok(())
    }
}

impl Target {
    pub fn report<T>(&self, result: Result<T, Failure>) -> Option<T> {
        result.inspect_err(|failure| self.complaints.lock().raise(&format!("--forward {failure}"))).ok()
    }
}

fn warn_if_open(flag: &str, address: SocketAddr) {
    if !address.ip().to_canonical().is_loopback() {
        tracing::warn!("{flag} listens on {address}, which is not loopback: anybody who reaches it can use it");
    }
}

async fn accept<S, F>(listener: TcpListener, shared: Arc<S>, serve: fn(TcpStream, OwnedSemaphorePermit, Arc<S>) -> F)
where
    F: Future<Output = Option<()>> + Send + 'static,
{
    let places = Arc::new(Semaphore::new(MAX_CLIENTS));
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((client, _)) => _ = tokio::spawn(serve(client, place, shared.clone())),
            Err(_) => sleep(AFTER_ERROR).await,
        }
    }
}

async fn proxy(client: TcpStream, place: OwnedSemaphorePermit, dialer: Arc<Dialer>) -> Option<()> {
    let mut first = [0];
    timeout(HANDSHAKE_TIMEOUT, client.peek(&mut first)).await.ok()?.ok().filter(|length| *length > 0)?;
    let client = Stream::host(client).holding(place);
    match first {
        [socks::VERSION] => socks::serve(client, &dialer).await.ok()?,
        _ => http::serve(client, dialer).await,
    }
    Some(())
}

async fn forward(client: TcpStream, place: OwnedSemaphorePermit, target: Arc<Target>) -> Option<()> {
    let client = Stream::host(client).holding(place);
    splice(client, target.report(target.dialer.connect(&target.to).await)?).await;
    Some(())
}
