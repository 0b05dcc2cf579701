//! The handles through which tasks use the stack. Dropping a handle releases its entry in the stack.

use std::{
    future::poll_fn,
    io::{self, ErrorKind},
    net::IpAddr,
    sync::Arc,
    task::{Context, Poll},
};

use smoltcp::socket::tcp::{RecvError, Socket, State};
use tokio::{io::ReadBuf, runtime::Handle, sync::mpsc};
use vpc_protocol::datagram::MTU;

use super::{
    Inbox, Stack, fragments,
    packet::{Datagram, Ends},
};
use crate::packets::DropReason;

/// An `Arrival` without its handle, since dropping a handle while the stack is locked would deadlock.
pub(super) enum Notice {
    Tcp(Ends),
    Udp(Ends, Arc<Inbox>),
}

pub struct Arrivals {
    stack: Stack,
    notices: mpsc::UnboundedReceiver<Notice>,
}

/// A new connection or flow from a member to an exposed port.
pub enum Arrival {
    Tcp(PendingSyn),
    Udp(Flow),
}

impl Arrivals {
    pub(super) fn new(stack: Stack, notices: mpsc::UnboundedReceiver<Notice>) -> Self {
        Self { stack, notices }
    }

    pub async fn next(&mut self) -> Option<Arrival> {
        Some(match self.notices.recv().await? {
            Notice::Tcp(ends) => Arrival::Tcp(PendingSyn { stack: self.stack.clone(), ends }),
            Notice::Udp(ends, inbox) => Arrival::Udp(Flow::new(self.stack.clone(), ends, inbox)),
        })
    }
}

/// A SYN that has not been answered yet. Dropping it without accepting it refuses the connection.
pub struct PendingSyn {
    stack: Stack,
    ends: Ends,
}

impl PendingSyn {
    pub fn port(&self) -> u16 {
        self.ends.local.port()
    }

    pub fn client(&self) -> IpAddr {
        self.ends.remote.ip()
    }

    /// Returns the client's address, and the one that it has connected to.
    pub fn ends(&self) -> [std::net::SocketAddr; 2] {
        [self.ends.remote, self.ends.local]
    }

    pub async fn accept(self) -> io::Result<OverlayStream> {
        let (stack, ends) = (self.stack.clone(), self.ends);
        stack.change(|state| state.connections.accept(ends, &mut state.link));
        drop(self);
        OverlayStream::established(stack, ends).await
    }
}

impl Drop for PendingSyn {
    fn drop(&mut self) {
        self.stack.change(|state| state.connections.refuse(self.ends, &mut state.link));
    }
}

pub struct OverlayStream {
    stack: Stack,
    ends: Ends,
}

impl OverlayStream {
    pub(super) async fn established(stack: Stack, ends: Ends) -> io::Result<Self> {
        let stream = Self { stack, ends };
        let handshake = |context: &mut Context| {
            stream.poll(|socket| match socket.state() {
                State::SynSent | State::SynReceived => {
                    socket.register_send_waker(context.waker());
                    Poll::Pending
                }
                // A closed socket that holds data was established and then reset, so it is not a refusal.
                State::Closed if !socket.can_recv() => Poll::Ready(Err(ErrorKind::ConnectionRefused.into())),
                _ => Poll::Ready(Ok(())),
            })
        };
        poll_fn(handshake).await?;
        Ok(stream)
    }

    /// Returns the runtime of the thread that moves this connection's packets.
    pub fn runtime(&self) -> Option<Handle> {
        self.stack.0.lock().runtime.clone()
    }

    pub fn poll_read(&self, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.poll(|socket| match socket.recv_slice(buffer.initialize_unfilled()) {
            Ok(0) if buffer.remaining() > 0 => {
                socket.register_recv_waker(context.waker());
                Poll::Pending
            }
            Ok(length) => {
                buffer.advance(length);
                Poll::Ready(Ok(()))
            }
            Err(RecvError::Finished) => Poll::Ready(Ok(())),
            Err(RecvError::InvalidState) => Poll::Ready(Err(ErrorKind::ConnectionReset.into())),
        })
    }

    pub fn poll_write(&self, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll(|socket| match socket.send_slice(bytes) {
            Ok(0) if !bytes.is_empty() => {
                socket.register_send_waker(context.waker());
                Poll::Pending
            }
            sent => Poll::Ready(sent.map_err(|_| ErrorKind::BrokenPipe.into())),
        })
    }

    pub fn shutdown(&self) -> io::Result<()> {
        self.stack.change(|state| {
            state.connections.stir(self.ends).ok_or(ErrorKind::NotConnected)?.shut_down();
            Ok(())
        })
    }

    /// Runs `attempt` on the socket. If it completes, the connection is scheduled, since it may have something to send.
    fn poll<T>(&self, attempt: impl FnOnce(&mut Socket) -> Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        self.stack.change(|state| {
            let result = attempt(state.connections.get(self.ends).ok_or(ErrorKind::NotConnected)?.socket());
            if result.is_ready() {
                state.connections.stir(self.ends);
            }
            result
        })
    }
}

impl Drop for OverlayStream {
    fn drop(&mut self) {
        self.stack.change(|state| state.connections.stir(self.ends).map(|connection| connection.abandon()));
    }
}

/// A UDP flow between one of our ports and a member's port.
pub struct Flow {
    stack: Stack,
    ends: Ends,
    pub inbox: Arc<Inbox>,
}

impl Flow {
    pub(super) fn new(stack: Stack, ends: Ends, inbox: Arc<Inbox>) -> Self {
        Self { stack, ends, inbox }
    }

    pub fn port(&self) -> u16 {
        self.ends.local.port()
    }

    pub fn client(&self) -> IpAddr {
        self.ends.remote.ip()
    }

    /// Returns the client's address, and the one that it has sent to.
    pub fn ends(&self) -> [std::net::SocketAddr; 2] {
        [self.ends.remote, self.ends.local]
    }

    /// Sends a datagram. If it has to be dropped, that is counted and is not an error.
    pub fn send(&self, payload: &[u8]) -> io::Result<()> {
        let datagram = Datagram::new(self.ends, payload);
        self.stack.change(|state| {
            if !state.is_ours(self.ends) {
                return Err(ErrorKind::AddrNotAvailable.into());
            }
            let is_queued = if datagram.size() <= MTU {
                state.link.outbox.push(datagram.size(), |room| datagram.write(room)).1
            } else if datagram.fits_ip() {
                state.fragment_id = state.fragment_id.wrapping_add(1);
                state.link.outbox.push_all(&fragments::split(&datagram.to_vec(), state.fragment_id))
            } else {
                state.connection_metrics.drops.count(DropReason::TooLarge, 1);
                return Ok(());
            };
            state.connection_metrics.drops.count(DropReason::QueueFull, usize::from(!is_queued));
            Ok(())
        })
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.stack.change(|state| state.inbound_flows.remove(&self.ends).or(state.outbound_flows.remove(&self.ends)));
    }
}
