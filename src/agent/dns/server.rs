//! Serves DNS over UDP and TCP.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    task::JoinSet,
    time::{sleep, timeout},
};
use vpc_command_line::flags::ListenAddr;
use vpc_platform::{packets::udp::receive_from_client, socket_options};
use vpc_types::scope::is_private;

use super::{
    Audience, Resolver,
    message::{Request, Transport},
    upstream::{connect_past_interception, read_framed, write_framed},
};

const MAX_UDP_QUERIES: usize = 1024;
const MAX_TCP_CONNECTIONS: usize = 128;
pub const TCP_TIMEOUT: Duration = Duration::from_secs(15);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(3600);
const AFTER_ERROR: Duration = Duration::from_millis(100);

pub struct Server {
    /// The listening addresses, of which there is at least one.
    pub addresses: Vec<SocketAddr>,
    listeners: JoinSet<()>,
}

#[derive(Clone)]
struct Service {
    resolver: Resolver,
    audience: Audience,
    /// Whether other machines may reach the server, and so make it reply to a forged source address.
    is_exposed: bool,
}

type Sockets = (SocketAddr, TcpListener, UdpSocket);

impl Server {
    pub fn start_at(address: ListenAddr, resolver: &Resolver) -> anyhow::Result<Self> {
        let sockets =
            bind(&address).with_context(|| format!("cannot serve DNS on {address}; choose another --dns-addr"))?;
        Ok(Self::serve(
            vec![sockets],
            Service { resolver: resolver.clone(), audience: Audience::Host, is_exposed: true },
        ))
    }

    pub fn start(addresses: &[ListenAddr], audience: Audience, resolver: &Resolver) -> io::Result<Self> {
        addresses.first().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let sockets = addresses.iter().map(bind).collect::<Result<_, _>>()?;
        Ok(Self::serve(sockets, Service { resolver: resolver.clone(), audience, is_exposed: false }))
    }

    /// Starts the stub resolver, whose port is shared with the agents of this host's other networks. The kernel gives
    /// each query to one of them.
    pub fn start_stub(address: SocketAddr, resolver: &Resolver) -> io::Result<Self> {
        let shared = |kind| {
            let socket = Socket::new(Domain::IPV4, kind, None)?;
            socket_options::share_port(&socket)?;
            socket.set_reuse_address(kind == Type::STREAM)?;
            socket.set_nonblocking(true)?;
            socket.bind(&address.into()).map(|()| socket)
        };
        let (tcp, udp) = (shared(Type::STREAM)?, shared(Type::DGRAM)?);
        tcp.listen(MAX_TCP_CONNECTIONS as i32)?;
        let sockets = (address, TcpListener::from_std(tcp.into())?, UdpSocket::from_std(udp.into())?);
        Ok(Self::serve(
            vec![sockets],
            Service { resolver: resolver.clone(), audience: Audience::Stub, is_exposed: false },
        ))
    }

    fn serve(sockets: Vec<Sockets>, service: Service) -> Self {
        let addresses: Vec<_> = sockets.iter().map(|(local, ..)| *local).collect();
        if service.audience == Audience::Host {
            service.resolver.upstreams.listening_on(addresses.clone());
        }
        let mut listeners = JoinSet::new();
        for (_, tcp, udp) in sockets {
            listeners.spawn(service.clone().serve_tcp(tcp));
            listeners.spawn(service.clone().serve_udp(Arc::new(udp)));
        }
        Self { addresses, listeners }
    }

    /// Returns the address to which this host should send its queries.
    pub fn address(&self) -> SocketAddr {
        let first = self.addresses[0];
        if first.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, first.port()).into() } else { first }
    }

    pub async fn stop(mut self) {
        self.listeners.shutdown().await;
    }
}

fn bind(address: &ListenAddr) -> io::Result<Sockets> {
    let tcp = address.tcp()?;
    let local = tcp.local_addr()?;
    Ok((local, tcp, UdpSocket::from_std(ListenAddr::At(local).udp()?)?))
}

/// Returns the size limit of a UDP reply to a client whose address may be forged. A longer answer needs TCP.
fn reply_limit(client: IpAddr, query_bytes: usize) -> usize {
    match client.to_canonical() {
        client if client.is_loopback() => usize::MAX,
        // This is QUIC's amplification limit for an unvalidated address. A typical answer fits.
        client if is_private(client) => 3 * query_bytes,
        _ => query_bytes,
    }
}

impl Service {
    fn audience_with(&self, client: IpAddr) -> Audience {
        match self.audience {
            Audience::DomainClients(_) => Audience::DomainClients(Some(client.to_canonical())),
            other => other,
        }
    }

    async fn serve_udp(self, socket: Arc<UdpSocket>) {
        let (mut queries, mut buffer) = (JoinSet::new(), vec![0; 4096]);
        loop {
            let Ok((length, client)) = receive_from_client(&socket, &mut buffer).await else {
                sleep(AFTER_ERROR).await;
                continue;
            };
            while queries.try_join_next().is_some() {}
            if queries.len() < MAX_UDP_QUERIES {
                // The reference is weak, so that a query in flight does not keep a new server from binding the port.
                let (service, socket, query) = (self.clone(), Arc::downgrade(&socket), buffer[..length].to_vec());
                queries.spawn(async move {
                    let limit = service.limit_for(client.ip(), query.len());
                    let reply = service
                        .resolver
                        .answer(&query, Transport::Udp, service.audience_with(client.ip()), limit)
                        .await?;
                    socket.upgrade()?.send_to(&reply, client).await.ok()
                });
            }
        }
    }

    fn limit_for(&self, client: IpAddr, query_bytes: usize) -> usize {
        let is_member = || self.resolver.zone().is_authenticated(client.to_canonical());
        if self.is_exposed && !is_member() { reply_limit(client, query_bytes) } else { usize::MAX }
    }

    async fn serve_tcp(self, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(AFTER_ERROR).await;
                continue;
            };
            while connections.try_join_next().is_some() {}
            if connections.len() < MAX_TCP_CONNECTIONS {
                connections.spawn(self.clone().converse(stream));
            }
        }
    }

    async fn converse(self, mut stream: TcpStream) -> Option<()> {
        stream.set_nodelay(true).ok();
        loop {
            let query = timeout(TCP_TIMEOUT, read_framed(&mut stream)).await.ok()?.ok()?;
            if let Audience::Intercepted { server, .. } = self.audience
                && Request::parse(&query, Transport::Tcp).is_some_and(|request| request.is_transfer())
            {
                return timeout(TRANSFER_TIMEOUT, pass_transfer(stream, &query, server)).await.ok()?.ok();
            }
            let reply = self
                .resolver
                .answer(&query, Transport::Tcp, self.audience_with(stream.peer_addr().ok()?.ip()), usize::MAX)
                .await?;
            timeout(TCP_TIMEOUT, write_framed(&mut stream, &reply)).await.ok()?.ok()?;
        }
    }
}

async fn pass_transfer(mut client: TcpStream, query: &[u8], server: SocketAddr) -> io::Result<()> {
    let mut server = connect_past_interception(server).await?;
    write_framed(&mut server, query).await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}
