//! Forwards queries to the network's servers, an exit node, or the host's servers.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::future::BoxFuture;
use hickory_proto::op::{Message, MessageType, ResponseCode};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpSocket, TcpStream, UdpSocket},
    sync::Semaphore,
    time::timeout,
};
use vpc_auth::random_bytes;
use vpc_platform::{
    dns::resolver,
    interfaces,
    marks::{PASSED_ON_MARK, QUERY_MARK},
    packets::udp,
    socket_options,
};
use vpc_types::transport::Family;

use super::message::{MAX_UDP_BYTES, Request, Transport};

/// A server gets this long before the next is asked. The last one gets as long as the C library would give it.
const SERVER_TIMEOUT: Duration = Duration::from_secs(2);
const LAST_SERVER_TIMEOUT: Duration = Duration::from_secs(5);
/// This is well below our DNS server's own limit, so that a dead upstream cannot starve queries for the zone.
const MAX_IN_FLIGHT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Upstream {
    pub address: SocketAddr,
    pub path: Path,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    /// The query follows the host's routes. A mark lets it bypass our own routes or redirects.
    Host { mark: Option<u32> },
    /// The query is sent from this member's address, so it can leave only through the tunnel.
    Tunnel { source: IpAddr },
}

/// Sends a query through the userspace stack and returns the reply. In that mode, no socket leads into the tunnel.
pub type Exchange =
    Arc<dyn Fn(SocketAddr, Transport, Vec<u8>) -> BoxFuture<'static, io::Result<Vec<u8>>> + Send + Sync>;

pub struct Upstreams {
    pub through_stack: OnceLock<Exchange>,
    in_flight: Semaphore,
    /// Our own listening addresses. Forwarding a query there would make a loop.
    own: Mutex<Vec<SocketAddr>>,
    /// The host's servers whose queries are intercepted by us.
    pub intercepted: Mutex<Vec<SocketAddr>>,
    /// The host's last known servers, kept so that other names still resolve after the host has been pointed at us
    /// alone.
    last_of_host: Mutex<Vec<SocketAddr>>,
}

impl Default for Upstreams {
    fn default() -> Self {
        let (through_stack, own, intercepted, last_of_host) = Default::default();
        Self { through_stack, in_flight: Semaphore::new(MAX_IN_FLIGHT), own, intercepted, last_of_host }
    }
}

impl Upstreams {
    pub fn listening_on(&self, addresses: Vec<SocketAddr>) {
        *self.own.lock() = addresses;
        self.of_host(None);
    }

    /// Asks the servers in order, and returns the first answer or else the last failure. `if_none` is the failure if
    /// there is no server to ask.
    pub async fn ask(
        &self,
        request: &Request,
        servers: Vec<Upstream>,
        if_none: ResponseCode,
    ) -> Result<Message, ResponseCode> {
        let _turn = self.in_flight.try_acquire().map_err(|_| ResponseCode::ServFail)?;
        let mut query = request.message.clone();
        query.metadata.id = u16::from_ne_bytes(random_bytes());
        // A larger reply would come through the tunnel in fragments.
        query.edns.iter_mut().for_each(|edns| _ = edns.set_max_payload(edns.max_payload().min(MAX_UDP_BYTES)));
        let mut failure = if_none;
        let mut servers = Vec::from_iter(servers.into_iter().filter(|server| !self.is_us(&server.address))).into_iter();
        while let Some(server) = servers.next() {
            let patience = if servers.len() == 0 { LAST_SERVER_TIMEOUT } else { SERVER_TIMEOUT };
            failure = match timeout(patience, self.exchange(&query, server, request.transport)).await {
                Ok(Ok(reply)) => match reply.metadata.response_code {
                    code @ (ResponseCode::ServFail | ResponseCode::Refused) => code,
                    _ => return Ok(reply),
                },
                _ => ResponseCode::ServFail,
            };
        }
        Err(failure)
    }

    pub fn of_host(&self, mark: Option<u32>) -> Vec<Upstream> {
        let mut listed = resolver::upstreams();
        // A server that is listed before us may be another agent, which passes queries on to us.
        let own_place = listed.iter().rposition(|server| self.is_us(server));
        let current = listed.split_off(own_place.map_or(0, |place| place + 1));
        let mut last = self.last_of_host.lock();
        if !current.is_empty() {
            *last = current;
        } else {
            last.retain(|server| !listed.contains(server));
        }
        last.iter().map(|address| Upstream { address: *address, path: Path::Host { mark } }).collect()
    }

    /// Returns whether the C library would retry a failed query at another server that we do not intercept.
    pub fn has_successor(&self) -> bool {
        let is_other = |server: &SocketAddr| !self.is_us(server) && !self.intercepted.lock().contains(server);
        resolver::nameservers().iter().skip_while(|server| !self.is_us(server)).any(is_other)
    }

    pub fn is_us(&self, server: &SocketAddr) -> bool {
        let is_local = || interfaces::is_local(server.ip());
        let covers =
            |own: &SocketAddr| own == server || own.port() == server.port() && own.ip().is_unspecified() && is_local();
        self.own.lock().iter().any(covers)
    }

    /// Sends one query to one server. The caller must apply a timeout.
    pub async fn exchange(&self, query: &Message, server: Upstream, transport: Transport) -> io::Result<Message> {
        let (bytes, Upstream { address, path }) = (query.to_vec().map_err(io::Error::other)?, server);
        let matching = |bytes: &[u8]| {
            let reply = Message::from_vec(bytes).ok().filter(|reply| {
                let is_response = reply.metadata.message_type == MessageType::Response;
                is_response && reply.metadata.id == query.metadata.id && reply.queries == query.queries
            });
            reply.ok_or_else(|| io::Error::other("not a reply to our query"))
        };
        let (source, mark) = match (path, self.through_stack.get()) {
            (Path::Tunnel { .. }, Some(exchange)) => return matching(&exchange(address, transport, bytes).await?),
            (Path::Tunnel { source }, None) => (source, Some(QUERY_MARK)),
            (Path::Host { mark }, _) => (any_address(address), mark),
        };
        if transport == Transport::Tcp {
            let mut stream = connect_tcp(source, address, mark).await?;
            write_framed(&mut stream, &bytes).await?;
            return matching(&read_framed(&mut stream).await?);
        }
        exchange_udp(source, address, mark, &bytes, matching).await
    }
}

/// Forwards an intercepted query to its original server byte for byte, so that signed messages and those that we cannot
/// parse get through too.
pub async fn pass_unchanged(query: &[u8], server: SocketAddr, transport: Transport) -> io::Result<Vec<u8>> {
    let exchange = async {
        if transport == Transport::Tcp {
            let mut stream = connect_past_interception(server).await?;
            write_framed(&mut stream, query).await?;
            return read_framed(&mut stream).await;
        }
        let with_same_id = |reply: &[u8]| {
            Some(reply.to_vec())
                .filter(|reply| reply.get(..2) == query.get(..2))
                .ok_or(io::ErrorKind::InvalidData.into())
        };
        exchange_udp(any_address(server), server, Some(PASSED_ON_MARK), query, with_same_id).await
    };
    timeout(LAST_SERVER_TIMEOUT, exchange).await?
}

pub async fn connect_past_interception(server: SocketAddr) -> io::Result<TcpStream> {
    connect_tcp(any_address(server), server, Some(PASSED_ON_MARK)).await
}

fn any_address(server: SocketAddr) -> IpAddr {
    Family::of(server.ip()).everything().addr()
}

async fn connect_tcp(source: IpAddr, server: SocketAddr, mark: Option<u32>) -> io::Result<TcpStream> {
    let socket = if server.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket_options::set_mark(&socket, mark)?;
    socket.bind((source, 0).into())?;
    socket.connect(server).await
}

async fn exchange_udp<T>(
    source: IpAddr,
    server: SocketAddr,
    mark: Option<u32>,
    query: &[u8],
    read: impl Fn(&[u8]) -> io::Result<T>,
) -> io::Result<T> {
    let socket = UdpSocket::bind((source, 0)).await?;
    socket_options::set_mark(&socket, mark)?;
    socket.connect(server).await?;
    socket.send(query).await?;
    loop {
        if let Ok(reply) = read(&udp::receive_from(&socket).await?.0) {
            return Ok(reply);
        }
    }
}

pub async fn read_framed(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_framed(stream: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
