//! Relays UDP flows between two ends, and serves forwarded UDP ports.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::{
    net::UdpSocket,
    task::JoinSet,
    time::{sleep, timeout},
};
use vpc_platform::packets::udp::{is_too_large, receive_from, receive_from_client};
use vpc_runtime::tasks::unless;

use super::{
    listeners::{AFTER_ERROR, Target},
    local_server::LocalFlow,
    metrics::{Cause, ConnectionMetrics, Direction},
    stack::{Flow, Inbox, MAX_FLOWS},
};
use crate::packets::DropReason;

const IDLE_LIMIT: Duration = Duration::from_secs(60);

pub enum End {
    Overlay(Flow),
    Exposed(LocalFlow),
    /// A host socket that is connected to a server.
    Server(UdpSocket),
    /// One of the clients that share a forwarded port's socket.
    Client {
        socket: Arc<UdpSocket>,
        address: SocketAddr,
        inbox: Arc<Inbox>,
        target: Arc<Target>,
    },
}

impl End {
    pub async fn direct(server: SocketAddr) -> io::Result<Self> {
        let local: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((if server.ip().is_loopback() { server.ip() } else { local }, 0)).await?;
        socket.connect(server).await?;
        Ok(Self::Server(socket))
    }

    pub async fn receive(&self) -> io::Result<Vec<u8>> {
        match self {
            Self::Overlay(flow) => flow.inbox.pop().await,
            Self::Client { inbox, .. } => inbox.pop().await,
            Self::Exposed(flow) => flow.receive().await,
            Self::Server(socket) => receive_from(socket).await.map(|(datagram, _)| datagram),
        }
    }

    pub async fn send(&mut self, payload: &[u8]) -> io::Result<()> {
        match self {
            Self::Overlay(flow) => flow.send(payload),
            Self::Exposed(flow) => flow.send(payload).await,
            Self::Server(socket) => socket.send(payload).await.map(drop),
            Self::Client { address, target, .. } if !target.clients.admits_reply(*address) => Ok(()),
            Self::Client { socket, address, .. } => socket.send_to(payload, *address).await.map(drop),
        }
    }
}

/// Relays datagrams until the flow is idle or an end fails, after which the next datagram starts a new flow. Returns
/// whether an end refused the flow.
pub async fn relay(mut a: End, mut b: End, connection_metrics: &ConnectionMetrics) -> bool {
    let mut pass_one = async || {
        let (payload, to) = tokio::select! {
            payload = a.receive() => (payload?, &mut b),
            payload = b.receive() => (payload?, &mut a),
        };
        match to.send(&payload).await {
            // A datagram from IPv6 may not fit IPv4, whose largest payload is 20 bytes smaller.
            Err(error) if is_too_large(&error) => connection_metrics.drops.count(DropReason::TooLarge, 1),
            sent => sent?,
        }
        io::Result::Ok(())
    };
    loop {
        match timeout(IDLE_LIMIT, pass_one()).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => return error.kind() == io::ErrorKind::ConnectionRefused,
            Err(_) => return false,
        }
    }
}

/// Serves a forwarded port, with a flow for each client.
pub async fn forward(socket: Arc<UdpSocket>, target: Arc<Target>) {
    let (mut clients, mut flows) = (HashMap::<SocketAddr, Arc<Inbox>>::new(), JoinSet::new());
    let (mut buffer, connection_metrics) = (vec![0; 1 << 16], &target.dialer.connection_metrics);
    loop {
        let received = tokio::select! {
            biased;
            Some(Ok(ended)) = flows.join_next() => {
                clients.remove(&ended);
                continue;
            }
            received = receive_from_client(&socket, &mut buffer) => received,
        };
        let Ok((length, address)) = received else {
            sleep(AFTER_ERROR).await;
            continue;
        };
        if !target.clients.admits_datagram(address) {
            continue;
        }
        if clients.len() >= MAX_FLOWS && !clients.contains_key(&address) {
            connection_metrics.failed(Direction::Outbound, Cause::Limit);
            continue;
        }
        let inbox = clients.entry(address).or_insert_with(|| {
            let (inbox, target) = (Arc::<Inbox>::default(), target.clone());
            let client = End::Client { socket: socket.clone(), address, inbox: inbox.clone(), target: target.clone() };
            flows.spawn(async move {
                if let Some(((server, chosen), _open)) = target.report(target.dialer.open_flow(&target.to).await) {
                    unless(
                        target.dialer.backend_gone(chosen),
                        relay(client, server, &target.dialer.connection_metrics),
                    )
                    .await;
                }
                address
            });
            inbox
        });
        if !inbox.push(&buffer[..length]) {
            connection_metrics.drops.count(DropReason::QueueFull, 1);
        }
    }
}
