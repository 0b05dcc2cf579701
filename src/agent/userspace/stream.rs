//! A TCP connection on the host or in the overlay.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures::future::OptionFuture;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf, copy_bidirectional_with_sizes},
    net::TcpStream,
    runtime::Handle,
    task::JoinSet,
};

use super::stack::OverlayStream;

/// Each direction has a copy buffer of this size.
const COPY_BYTES: usize = 32 * 1024;
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

/// A TCP stream. Dropping it before a shutdown resets it, so a truncated stream never looks complete.
pub struct Stream {
    socket: Socket,
    held: Vec<Box<dyn Send>>,
}

enum Socket {
    Host(TcpStream),
    Overlay(OverlayStream),
}

impl Stream {
    pub fn host(stream: TcpStream) -> Self {
        // These calls fail only if the connection is already gone, which its first use will report.
        let socket = SockRef::from(&stream);
        socket.set_tcp_nodelay(true).ok();
        socket.set_tcp_keepalive(&KEEPALIVE).ok();
        // Zero linger is set from the start, so that the connection is also reset if the agent is killed.
        socket.set_linger(Some(Duration::ZERO)).ok();
        Self { socket: Socket::Host(stream), held: Vec::new() }
    }

    pub fn overlay(stream: OverlayStream) -> Self {
        Self { socket: Socket::Overlay(stream), held: Vec::new() }
    }

    /// Keeps `guard` for as long as the connection lasts, whoever comes to own it.
    pub fn holding(mut self, guard: impl Send + 'static) -> Self {
        self.held.push(Box::new(guard));
        self
    }

    /// Returns the local and remote addresses of a connection on the host.
    pub fn host_ends(&self) -> Option<[SocketAddr; 2]> {
        let Socket::Host(stream) = &self.socket else { return None };
        Some([stream.local_addr().ok()?, stream.peer_addr().ok()?])
    }

    /// Splices a local client to this connection, on the thread that moves its packets. `client` is called there.
    pub async fn serve<C>(self, client: impl FnOnce() -> Option<C> + Send + 'static)
    where
        C: AsyncRead + AsyncWrite + Unpin + Send,
    {
        let runtime = if let Socket::Overlay(stream) = &self.socket { stream.runtime() } else { None };
        let (runtime, mut task) = (runtime.unwrap_or_else(Handle::current), JoinSet::new());
        task.spawn_on(async { OptionFuture::from(client().map(|client| splice(client, self))).await }, &runtime);
        task.join_next().await;
    }

    /// Makes the current runtime the one that waits for a connection on the host.
    pub fn move_here(self) -> Option<Self> {
        let Socket::Host(stream) = self.socket else { return Some(self) };
        Some(Self { socket: Socket::Host(stream.into_std().and_then(TcpStream::from_std).ok()?), held: self.held })
    }
}

/// Copies both ways, passing on each end of stream, until both have ended or either side fails.
pub async fn splice(mut a: impl AsyncRead + AsyncWrite + Unpin, mut b: impl AsyncRead + AsyncWrite + Unpin) {
    copy_bidirectional_with_sizes(&mut a, &mut b, COPY_BYTES, COPY_BYTES).await.ok();
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        match &mut self.socket {
            Socket::Host(stream) => Pin::new(stream).poll_read(context, buffer),
            Socket::Overlay(stream) => stream.poll_read(context, buffer),
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        match &mut self.socket {
            Socket::Host(stream) => Pin::new(stream).poll_write(context, bytes),
            Socket::Overlay(stream) => stream.poll_write(context, bytes),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        match &mut self.socket {
            Socket::Host(stream) => {
                SockRef::from(&*stream).set_linger(None)?;
                Pin::new(stream).poll_shutdown(context)
            }
            Socket::Overlay(stream) => Poll::Ready(stream.shutdown()),
        }
    }
}
