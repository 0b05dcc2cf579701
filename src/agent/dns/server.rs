//! DNS over UDP and TCP.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use ipnet::IpNet;
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    Resolver,
    message::Transport,
    upstream::{read_framed, write_framed},
};
use crate::process::flags::ListenAddr;

const MAX_UDP_QUERIES: usize = 1024;
const MAX_TCP_CONNECTIONS: usize = 128;
const TCP_TIMEOUT: Duration = Duration::from_secs(15);
const AFTER_ERROR: Duration = Duration::from_millis(100);

pub struct Server {
    address: SocketAddr,
    listeners: JoinSet<()>,
}

#[derive(Clone)]
struct Service {
    resolver: Resolver,
    clients: Option<Arc<[IpNet]>>,
}

impl Server {
    pub fn start_at(address: ListenAddr, resolver: &Resolver) -> anyhow::Result<Self> {
        Self::start(&[address], None, resolver)
            .with_context(|| format!("cannot serve DNS on {address}; choose another --dns-addr"))
    }

    /// With `clients`, only those ranges and loopback are answered: Linux takes packets for any of its addresses
    /// on any interface, so a neighbour could otherwise ask too.
    pub fn start(addresses: &[ListenAddr], clients: Option<&[IpNet]>, resolver: &Resolver) -> io::Result<Self> {
        let bind = |address: &ListenAddr| {
            let tcp = address.tcp()?;
            let local = tcp.local_addr()?;
            io::Result::Ok((local, tcp, UdpSocket::from_std(ListenAddr::At(local).udp()?)?))
        };
        let sockets: Vec<_> = addresses.iter().map(bind).collect::<Result<_, _>>()?;
        let mut address = sockets.first().ok_or(io::ErrorKind::AddrNotAvailable)?.0;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        resolver.upstreams.listening_on(sockets.iter().map(|(local, ..)| *local).collect());

        let service = Service { resolver: resolver.clone(), clients: clients.map(Arc::from) };
        let mut listeners = JoinSet::new();
        for (_, tcp, udp) in sockets {
            listeners.spawn(service.clone().serve_tcp(tcp));
            listeners.spawn(service.clone().serve_udp(Arc::new(udp)));
        }
        Ok(Self { address, listeners })
    }

    /// Where this host should send its queries.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub async fn stop(mut self) {
        self.listeners.shutdown().await;
    }
}

impl Service {
    fn admits(&self, client: SocketAddr) -> bool {
        let client = client.ip().to_canonical();
        client.is_loopback()
            || self.clients.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(&client)))
    }

    async fn serve_udp(self, socket: Arc<UdpSocket>) {
        let (mut queries, mut buffer) = (JoinSet::new(), vec![0; 4096]);
        loop {
            let Ok((length, client)) = socket.recv_from(&mut buffer).await else {
                sleep(AFTER_ERROR).await;
                continue;
            };
            while queries.try_join_next().is_some() {}
            if self.admits(client) && queries.len() < MAX_UDP_QUERIES {
                // Weak, so that a query in flight does not keep the port from a new server.
                let (resolver, socket, query) =
                    (self.resolver.clone(), Arc::downgrade(&socket), buffer[..length].to_vec());
                queries.spawn(async move {
                    let reply = resolver.answer(&query, Transport::Udp).await?;
                    socket.upgrade()?.send_to(&reply, client).await.ok()
                });
            }
        }
    }

    async fn serve_tcp(self, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            let Ok((stream, client)) = listener.accept().await else {
                sleep(AFTER_ERROR).await;
                continue;
            };
            while connections.try_join_next().is_some() {}
            if self.admits(client) && connections.len() < MAX_TCP_CONNECTIONS {
                connections.spawn(self.clone().converse(stream));
            }
        }
    }

    async fn converse(self, mut stream: TcpStream) {
        stream.set_nodelay(true).ok();
        while let Ok(Some(())) = timeout(TCP_TIMEOUT, self.answer_one(&mut stream)).await {}
    }

    async fn answer_one(&self, stream: &mut TcpStream) -> Option<()> {
        let query = read_framed(stream).await.ok()?;
        write_framed(stream, &self.resolver.answer(&query, Transport::Tcp).await?).await.ok()
    }
}
