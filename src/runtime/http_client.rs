//! Sends one HTTP/1.1 request over a connection that the caller has opened.

use anyhow::anyhow;
use axum::body::Body;
use hyper::{Request, Response, body::Incoming, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    task::JoinSet,
};
use vpc_types::names::HostPort;

const MAX_HEAD_BYTES: usize = 256 * 1024;
const MAX_HEADERS: usize = 1000;

/// A response whose body can be read for as long as `connection` is kept.
pub struct Reply {
    pub response: Response<Incoming>,
    pub connection: JoinSet<hyper::Result<()>>,
}

/// Connects and sends a GET request. The caller must apply a timeout.
pub async fn get(address: &HostPort, path: &str) -> anyhow::Result<Reply> {
    let request = Request::get(path).header(header::HOST, address.as_str()).header(header::CONNECTION, "close");
    send(TcpStream::connect(address.as_str()).await?, request.body(Body::empty())?).await
}

/// Returns as soon as the response's head has arrived. The caller must apply a timeout.
pub async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Body>,
) -> anyhow::Result<Reply> {
    let mut builder = http1::Builder::new();
    builder.title_case_headers(true).ignore_invalid_headers_in_responses(true);
    builder.max_buf_size(MAX_HEAD_BYTES).max_headers(MAX_HEADERS);
    let ((mut sender, driver), mut connection) = (builder.handshake(TokioIo::new(stream)).await?, JoinSet::new());
    let response = sender.send_request(request);
    connection.spawn(driver.with_upgrades());
    let explain = |error: hyper::Error| if error.is_parse() { anyhow!("its answer is not HTTP") } else { error.into() };
    Ok(Reply { response: response.await.map_err(explain)?, connection })
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    async fn status_of(answer: &[u8]) -> anyhow::Result<u16> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string().parse().unwrap();
        let serve = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.read_u8().await.unwrap();
            stream.write_all(answer).await.unwrap();
            stream
        };
        let (reply, _still_open) = tokio::join!(get(&address, "/"), serve);
        Ok(reply?.response.status().as_u16())
    }

    #[tokio::test]
    async fn the_status_is_known_before_the_body_ends_and_another_protocol_is_named() {
        assert_eq!(status_of(b"HTTP/1.0 200 OK\n\nthe start").await.unwrap(), 200);
        assert_eq!(status_of(b"SSH-2.0-OpenSSH\r\n").await.unwrap_err().to_string(), "its answer is not HTTP");
    }
}
