//! Sends and receives control messages as JSON text on a WebSocket, over any stream. Every wait has a timeout.

use anyhow::{Context, anyhow, bail};
use futures::{
    FutureExt, Sink, SinkExt, Stream, StreamExt,
    future::BoxFuture,
    stream::{SplitSink, SplitStream},
};
use rustls::pki_types::CertificateDer;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, timeout, timeout_at},
};
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Error, Message, protocol::WebSocketConfig},
};
use vpc_protocol::control::{MAX_MESSAGE_BYTES, SILENCE_LIMIT};

/// A WebSocket after its handshake. It answers pings by itself.
pub trait Socket: Stream<Item = Result<Message, Error>> + Sink<Message, Error = Error> + Send + Unpin {}

impl<S: Stream<Item = Result<Message, Error>> + Sink<Message, Error = Error> + Send + Unpin> Socket for S {}

pub fn config() -> WebSocketConfig {
    // The default buffers of 128 KiB each would dominate a relay's memory.
    let config = WebSocketConfig::default().read_buffer_size(2048).write_buffer_size(16 * 1024);
    // Without this limit, pongs would pile up for a peer that pings but never reads.
    let config = config.max_write_buffer_size(4 * MAX_MESSAGE_BYTES);
    config.max_message_size(Some(MAX_MESSAGE_BYTES)).max_frame_size(Some(MAX_MESSAGE_BYTES))
}

pub fn split(socket: impl Socket + 'static) -> (Sender, Receiver) {
    let (sink, stream) = (Box::new(socket) as Box<dyn Socket>).split();
    let revocation = std::future::pending().boxed();
    (Sender(sink), Receiver { stream, heard: Instant::now(), revocation, certificate: None })
}

/// Splits a client's socket as `split` does, and keeps the server's certificate in the receiver.
pub fn split_client<S: AsyncRead + AsyncWrite + Send + Unpin + 'static>(
    socket: WebSocketStream<TlsStream<S>>,
) -> (Sender, Receiver) {
    let certificate = socket.get_ref().get_ref().1.peer_certificates().and_then(|chain| chain.first()).cloned();
    let (sender, receiver) = split(socket);
    (sender, Receiver { certificate, ..receiver })
}

pub struct Sender(SplitSink<Box<dyn Socket>, Message>);

impl Sender {
    pub async fn send(&mut self, message: &impl Serialize) -> anyhow::Result<()> {
        self.feed(message).await?;
        self.flush().await
    }

    /// Buffers the message until `flush`.
    pub async fn feed(&mut self, message: &impl Serialize) -> anyhow::Result<()> {
        in_time(self.0.feed(Message::text(serde_json::to_string(message)?))).await
    }

    pub async fn flush(&mut self) -> anyhow::Result<()> {
        in_time(self.0.flush()).await
    }

    pub async fn send_frames(&mut self, frames: Vec<Vec<u8>>) -> anyhow::Result<()> {
        for frame in frames {
            in_time(self.0.feed(Message::binary(frame))).await?;
        }
        self.flush().await
    }

    pub async fn ping(&mut self) -> anyhow::Result<()> {
        in_time(self.0.send(Message::Ping(Default::default()))).await
    }
}

async fn in_time(write: impl Future<Output = tokio_tungstenite::tungstenite::Result<()>>) -> anyhow::Result<()> {
    timeout(SILENCE_LIMIT, write)
        .await
        .ok()
        .context("the other end has stopped reading")?
        .map_err(|error| anyhow!("{error}"))
}

pub struct Receiver {
    stream: SplitStream<Box<dyn Socket>>,
    heard: Instant,
    revocation: BoxFuture<'static, ()>,
    pub certificate: Option<CertificateDer<'static>>,
}

pub enum Incoming<T> {
    Message(T),
    /// A binary frame of datagrams, as a `Spool` packs them.
    Datagrams(Vec<u8>),
    /// The reply to one of our pings.
    Pong,
    /// Any other frame, which only shows that the other end is alive.
    Nothing,
}

/// The other end broke the protocol, as opposed to going away.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(String);

impl Receiver {
    /// Makes every receive fail once `revocation` has resolved.
    pub fn end_at(&mut self, revocation: BoxFuture<'static, ()>) {
        self.revocation = revocation;
    }

    /// Returns the next control message, and skips other frames. It is cancel safe.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> anyhow::Result<T> {
        loop {
            if let Incoming::Message(message) = self.next().await? {
                return Ok(message);
            }
        }
    }

    /// Returns the next frame. It is cancel safe. The silence timeout runs from the start of the connection, so it also
    /// ends one on which nothing ever arrived.
    pub async fn next<T: DeserializeOwned>(&mut self) -> anyhow::Result<Incoming<T>> {
        let next = tokio::select! {
            biased;
            () = &mut self.revocation => {
                self.revocation = std::future::ready(()).boxed();
                bail!("the relays' certificate has been revoked");
            }
            next = timeout_at(self.heard + SILENCE_LIMIT, self.stream.next()) => next,
        };
        let next = next.ok().with_context(|| format!("heard nothing for {SILENCE_LIMIT:?}"))?;
        self.heard = Instant::now();
        match next {
            Some(Ok(Message::Text(text))) => {
                // serde's own error is discarded because it may quote the text, which can contain a token.
                let malformed =
                    |_| Malformed("a control message is malformed: see docs/internals/protocol.md".to_owned());
                Ok(Incoming::Message(serde_json::from_str(&text).map_err(malformed)?))
            }
            Some(Ok(Message::Binary(frame))) => Ok(Incoming::Datagrams(frame.into())),
            Some(Err(Error::Capacity(_))) => {
                bail!(Malformed(format!("a control message is over the limit of {MAX_MESSAGE_BYTES} bytes")))
            }
            Some(Ok(Message::Close(_)) | Err(_)) | None => bail!("the connection was closed"),
            Some(Ok(Message::Pong(_))) => Ok(Incoming::Pong),
            Some(Ok(_)) => Ok(Incoming::Nothing),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio_tungstenite::tungstenite::protocol::Role;
    use vpc_protocol::control::ToAgent;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn silence_ends_a_connection_on_which_nothing_ever_arrived() {
        let (near, _far) = tokio::io::duplex(1024);
        let (_, mut receiver) = split(WebSocketStream::from_raw_socket(near, Role::Client, Some(config())).await);
        assert_eq!(receiver.receive::<ToAgent>().await.unwrap_err().to_string(), "heard nothing for 20s");
    }
}
