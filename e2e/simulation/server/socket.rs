//! The relay's sockets. They pass what it sends to the simulated network.

use std::{
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use anyhow::Context as _;
use futures::{
    FutureExt, Sink, Stream, StreamExt,
    channel::{mpsc, oneshot},
};
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio_tungstenite::tungstenite::{Error, Message};
use vpc_platform::packets::udp::Path;
use vpc_relay::{Connecting, Underlay};
use vpc_transport::channel;

use crate::network::streams::End;

pub enum Output {
    Datagram(SocketAddr, Vec<u8>),
    Connect(SocketAddr, String, oneshot::Sender<WebSocket>),
    Message(End, Message),
    Close(End),
}

#[derive(Default)]
pub struct Outbox(pub Mutex<Vec<Output>>);

pub struct WebSocket {
    pub end: End,
    pub inbox: mpsc::UnboundedReceiver<Message>,
    pub outbox: Arc<Outbox>,
}

impl Underlay for Outbox {
    fn send(&self, path: Path, run: &[u8], size: usize) -> usize {
        self.0.lock().extend(run.chunks(size).map(|datagram| Output::Datagram(path.remote, datagram.to_vec())));
        0
    }

    fn connect(&self, addresses: Vec<SocketAddr>, _: Arc<ClientConfig>, path: String) -> Connecting {
        let (opened, socket) = oneshot::channel();
        self.0.lock().push(Output::Connect(addresses[0], path, opened));
        async move { Ok(channel::split(socket.await.ok().context("Connection refused")?)) }.boxed()
    }
}

impl Stream for WebSocket {
    type Item = Result<Message, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let message = ready!(self.inbox.poll_next_unpin(context));
        if let Some(Message::Ping(payload)) = &message {
            self.outbox.0.lock().push(Output::Message(self.end, Message::Pong(payload.clone())));
        }
        Poll::Ready(message.map(Ok))
    }
}

impl Sink<Message> for WebSocket {
    type Error = Error;

    fn start_send(self: Pin<&mut Self>, message: Message) -> Result<(), Error> {
        self.outbox.0.lock().push(Output::Message(self.end, message));
        Ok(())
    }

    fn poll_ready(self: Pin<&mut Self>, _: &mut Context) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }
}

impl Drop for WebSocket {
    fn drop(&mut self) {
        self.outbox.0.lock().push(Output::Close(self.end));
    }
}
