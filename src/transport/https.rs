//! Sends one HTTPS request over a connection that the caller has opened, and reads the whole answer.

use std::{io, sync::Arc, time::Duration};

use anyhow::Context;
use axum::body::{Body, Bytes, to_bytes};
use hyper::{Request, Response};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;
use vpc_runtime::http_client::{self, Reply};

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_BODY_BYTES: usize = 1 << 20;

pub struct Answer {
    pub response: Response<Bytes>,
    pub certificate: Vec<u8>,
}

/// `explain_tls` words a failed handshake.
pub async fn exchange(
    stream: TcpStream,
    (tls, name): (Arc<ClientConfig>, &str),
    request: Request<Body>,
    explain_tls: fn(&io::Error) -> anyhow::Error,
) -> anyhow::Result<Answer> {
    let name = ServerName::try_from(name.to_owned())?;
    let exchange = async {
        let stream = TlsConnector::from(tls).connect(name, stream).await.map_err(|error| explain_tls(&error))?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
        let certificate = chain.first().map(|own| own.to_vec()).unwrap_or_default();
        let Reply { response, connection: _connection } = http_client::send(stream, request).await?;
        let (head, body) = response.into_parts();
        let body = to_bytes(Body::new(body), MAX_BODY_BYTES).await.ok();
        let body = body.context("its answer is cut off, or larger than 1 MiB")?;
        Ok(Answer { response: Response::from_parts(head, body), certificate })
    };
    timeout(TIMEOUT, exchange).await.ok().context("no answer")?
}
