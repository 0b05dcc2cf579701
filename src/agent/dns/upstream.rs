//! Passing a query on to the network's servers, or else to the host's.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use hickory_proto::op::{Message, MessageType, ResponseCode};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    sync::Semaphore,
    time::timeout,
};

use super::message::{Request, Transport};
use crate::{auth::random_bytes, io::resolver};

const SERVER_TIMEOUT: Duration = Duration::from_secs(2);
/// Well below the server's own limit, so that a dead upstream cannot starve the zone's answers.
const MAX_IN_FLIGHT: usize = 256;

pub struct Upstreams {
    in_flight: Semaphore,
    /// Where we listen ourselves. Asking there would be a loop.
    own: Mutex<Vec<SocketAddr>>,
    /// Kept, so that other names still resolve after the host has been pointed at us alone.
    last_of_host: Mutex<Vec<SocketAddr>>,
}

impl Default for Upstreams {
    fn default() -> Self {
        Self { in_flight: Semaphore::new(MAX_IN_FLIGHT), own: Mutex::default(), last_of_host: Mutex::default() }
    }
}

impl Upstreams {
    pub fn listening_on(&self, addresses: Vec<SocketAddr>) {
        *self.own.lock() = addresses;
        self.of_host();
    }

    pub async fn ask(&self, request: &Request, configured: Vec<SocketAddr>) -> Result<Message, ResponseCode> {
        let _turn = self.in_flight.try_acquire().map_err(|_| ResponseCode::ServFail)?;
        let mut servers = if configured.is_empty() { self.of_host() } else { configured };
        servers.retain(|server| !self.is_us(server));
        let mut query = request.message.clone();
        query.metadata.id = u16::from_ne_bytes(random_bytes());
        // With nobody to ask, REFUSED sends the client on to its next server.
        let mut failure = ResponseCode::Refused;
        for server in servers {
            failure = match timeout(SERVER_TIMEOUT, exchange(&query, server, request.transport)).await {
                Ok(Ok(reply)) => match reply.metadata.response_code {
                    code @ (ResponseCode::ServFail | ResponseCode::Refused) => code,
                    _ => return Ok(reply),
                },
                _ => ResponseCode::ServFail,
            };
        }
        Err(failure)
    }

    fn of_host(&self) -> Vec<SocketAddr> {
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
        last.clone()
    }

    fn is_us(&self, server: &SocketAddr) -> bool {
        // Only a local address can be bound.
        let is_local = || std::net::UdpSocket::bind((server.ip(), 0)).is_ok();
        let covers =
            |own: &SocketAddr| own == server || own.port() == server.port() && own.ip().is_unspecified() && is_local();
        self.own.lock().iter().any(covers)
    }
}

async fn exchange(query: &Message, server: SocketAddr, transport: Transport) -> anyhow::Result<Message> {
    let bytes = query.to_vec()?;
    let matching = |bytes: &[u8]| {
        let reply =
            Message::from_vec(bytes).ok().filter(|reply| reply.metadata.message_type == MessageType::Response)?;
        (reply.metadata.id == query.metadata.id && reply.queries == query.queries).then_some(reply)
    };
    if transport == Transport::Tcp {
        let mut stream = TcpStream::connect(server).await?;
        write_framed(&mut stream, &bytes).await?;
        return matching(&read_framed(&mut stream).await?).ok_or_else(|| anyhow::anyhow!("not a reply to our query"));
    }
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&bytes).await?;
    let mut buffer = vec![0; query.max_payload().into()];
    loop {
        let length = socket.recv(&mut buffer).await?;
        if let Some(reply) = matching(&buffer[..length]) {
            return Ok(reply);
        }
    }
}

pub async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
