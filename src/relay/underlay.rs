//! How the relay reaches other hosts.

use std::{net::SocketAddr, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use rustls::ClientConfig;
use vpc_platform::packets::udp::{Path, Socket};
use vpc_transport::{
    channel::{Receiver, Sender},
    connect,
};

/// The product has one implementation, on real sockets. The simulator has another.
pub trait Underlay: Send + Sync {
    /// Sends a run of datagrams of `size` bytes each from the relay's port, and returns how many were lost.
    fn send(&self, path: Path, run: &[u8], size: usize) -> usize;

    /// Opens a WebSocket to another relay, at one of `addresses`. The caller must apply a timeout.
    fn connect(&self, addresses: Vec<SocketAddr>, tls: Arc<ClientConfig>, path: String) -> Connecting;
}

pub type Connecting = BoxFuture<'static, anyhow::Result<(Sender, Receiver)>>;

impl Underlay for Socket {
    fn send(&self, path: Path, run: &[u8], size: usize) -> usize {
        Socket::send(self, path, run, size)
    }

    fn connect(&self, addresses: Vec<SocketAddr>, tls: Arc<ClientConfig>, path: String) -> Connecting {
        async move { Ok(connect::open(addresses, tls, &path).await.map(|(_, sender, receiver)| (sender, receiver))?) }
            .boxed()
    }
}
