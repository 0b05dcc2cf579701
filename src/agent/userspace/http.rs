//! The HTTP proxy: CONNECT, and plain requests with an absolute URI.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::body::Body;
use hyper::{
    HeaderMap, Method, Request, Response, StatusCode, Uri, Version,
    body::Incoming,
    client::conn::http1::{self as client, SendRequest},
    header::{self, HeaderValue},
    server::conn::http1 as server,
    service::service_fn,
    upgrade,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;

use super::{
    destination::Destination,
    dialer::Dialer,
    metrics::{Cause, Failure},
    stream::{Stream, splice},
};

/// This limits the wait for a request's head, and so also the idle time between requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BUFFER_BYTES: usize = 128 * 1024;
/// Transfer-Encoding is left out, because hyper decodes the chunks and encodes them again if it finds that header.
const HOP_BY_HOP: [&str; 7] =
    ["connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te", "upgrade"];

/// The proxy's state for one client connection.
struct Proxy {
    dialer: Arc<Dialer>,
    /// The server connection of the last request is kept here for reuse.
    kept: Mutex<Option<(Destination, SendRequest<Incoming>)>>,
}

pub async fn serve(client: Stream, dialer: Arc<Dialer>) {
    let proxy = Proxy { dialer, kept: Mutex::default() };
    let mut builder = server::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_BUFFER_BYTES);
    builder.preserve_header_case(true).auto_date_header(false);
    let service = service_fn(|request| proxy.answer(request));
    builder.serve_connection(TokioIo::new(client), service).with_upgrades().await.ok();
}

pub async fn refuse(client: Stream, reason: &str) {
    let service = service_fn(|_| async { Ok::<_, Infallible>(error_page(StatusCode::FORBIDDEN, reason)) });
    server::Builder::new().max_buf_size(MAX_BUFFER_BYTES).serve_connection(TokioIo::new(client), service).await.ok();
}

impl Proxy {
    /// Answers one request. An error closes the client's connection without a response.
    async fn answer(&self, request: Request<Incoming>) -> hyper::Result<Response<Body>> {
        match destination_of(request.method(), request.uri()) {
            Ok(to) if request.method() == Method::CONNECT => Ok(self.tunnel(request, &to).await),
            Ok(to) => self.pass_on(request, to).await,
            Err(problem) => Ok(error_page(StatusCode::BAD_REQUEST, problem)),
        }
    }

    async fn tunnel(&self, request: Request<Incoming>, to: &Destination) -> Response<Body> {
        let server = match self.dialer.connect(to).await {
            Ok(server) => server,
            Err(failure) => return failure_page(&failure),
        };
        tokio::spawn(async {
            if let Ok(client) = upgrade::on(request).await {
                server.serve(|| Some(TokioIo::new(client))).await;
            }
        });
        Response::default()
    }

    async fn pass_on(&self, mut request: Request<Incoming>, to: Destination) -> hyper::Result<Response<Body>> {
        let kept = self.kept.lock().take().filter(|(last, sender)| *last == to && sender.is_ready());
        let is_reused = kept.is_some();
        let mut sender = match kept {
            Some((_, sender)) => sender,
            None => match self.dialer.connect(&to).await {
                Ok(server) => handshake(server).await?,
                Err(failure) => return Ok(failure_page(&failure)),
            },
        };
        let client = upgrade::on(&mut request);
        address_to_origin(&mut request);
        let mut response = match sender.send_request(request).await {
            Ok(response) => response,
            // The server may just have closed the connection. We close the client's too, since only the client knows
            // what is safe to retry.
            Err(error) if is_reused => return Err(error),
            Err(error) => {
                let problem = format!("no valid response from {to}: {:#}", anyhow::Error::from(error));
                return Ok(error_page(StatusCode::BAD_GATEWAY, &problem));
            }
        };
        let is_upgraded = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if is_upgraded {
            let server = upgrade::on(&mut response);
            tokio::spawn(async {
                if let Ok((client, server)) = tokio::try_join!(client, server) {
                    splice(TokioIo::new(client), TokioIo::new(server)).await;
                }
            });
        } else {
            *self.kept.lock() = Some((to, sender));
        }
        strip_hop_by_hop(response.headers_mut(), is_upgraded);
        *response.version_mut() = Version::HTTP_11;
        Ok(response.map(Body::new))
    }
}

async fn handshake(server: Stream) -> hyper::Result<SendRequest<Incoming>> {
    let mut builder = client::Builder::new();
    builder.preserve_header_case(true).max_buf_size(MAX_BUFFER_BYTES);
    let (sender, connection) = builder.handshake(TokioIo::new(server)).await?;
    // The task ends once the sender and the last response are dropped.
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

pub(super) fn destination_of(method: &Method, uri: &Uri) -> Result<Destination, &'static str> {
    let authority = uri.authority().ok_or("this is a proxy: name it in http_proxy, or send an absolute URI")?;
    let has_port = !authority.as_str().ends_with(authority.host()) && !authority.as_str().ends_with(':');
    let port = match uri.scheme_str() {
        _ if method == Method::CONNECT => authority.port_u16().ok_or("CONNECT needs HOST:PORT")?,
        Some("http" | "ws") if has_port => authority.port_u16().ok_or("the port is not valid")?,
        Some("http" | "ws") => 80,
        _ => return Err("only http:// can be passed on: use CONNECT for anything else"),
    };
    Destination::new(authority.host(), port).ok_or("the host or the port is not valid")
}

/// Rewrites a proxy request into the one that the client would have sent directly to the server.
pub(super) fn address_to_origin<B>(request: &mut Request<B>) {
    let uri = std::mem::take(request.uri_mut());
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    *request.uri_mut() = format!("{}{query}", uri.path()).parse().unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    let wants_upgrade = connection_options(request.headers()).iter().any(|option| option == "upgrade");
    strip_hop_by_hop(request.headers_mut(), wants_upgrade);
    let host = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next()?.parse().ok());
    if let Some(host) = host {
        request.headers_mut().insert(header::HOST, host);
    }
}

fn strip_hop_by_hop(headers: &mut HeaderMap, keep_upgrade: bool) {
    let protocol = headers.get(header::UPGRADE).filter(|_| keep_upgrade).cloned();
    for name in connection_options(headers).iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    if let Some(protocol) = protocol {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

fn connection_options(headers: &HeaderMap) -> Vec<String> {
    let lists = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(|option| option.trim().to_ascii_lowercase()).collect()
}

fn failure_page(failure: &Failure) -> Response<Body> {
    let status = if failure.cause == Cause::Timeout { StatusCode::GATEWAY_TIMEOUT } else { StatusCode::BAD_GATEWAY };
    error_page(status, &failure.detail)
}

fn error_page(status: StatusCode, problem: &str) -> Response<Body> {
    let mut response = Response::new(Body::from(format!("vpc-dataplane: {problem}\n")));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_destination_comes_from_the_uri_alone() {
        let read = |method, uri: &str| destination_of(&method, &uri.parse().unwrap()).map(|to| to.to_string());
        assert_eq!(read(Method::GET, "http://user:secret@Web/a").unwrap(), "web:80");
        assert_eq!(read(Method::GET, "http://[fd00::1]:81").unwrap(), "[fd00::1]:81");
        assert_eq!(read(Method::CONNECT, "web:443").unwrap(), "web:443");
        assert!(read(Method::CONNECT, "web").is_err());
        for uri in ["/", "*", "web:80", "https://web/", "http://web:0/", "http://web:65616/"] {
            assert!(read(Method::GET, uri).is_err(), "{uri}");
        }
    }

    #[test]
    fn the_server_gets_a_path_its_own_name_and_nothing_meant_for_the_proxy() {
        let mut request = Request::get("http://user@web:81?q")
            .header("host", "other")
            .header("connection", "X-Hop, Upgrade")
            .header("upgrade", "websocket")
            .header("x-hop", "1")
            .header("proxy-authorization", "secret")
            .header("accept", "*/*")
            .body(())
            .unwrap();
        address_to_origin(&mut request);
        let mut headers: Vec<_> = request.headers().iter().map(|(name, value)| format!("{name}={value:?}")).collect();
        headers.sort();
        assert_eq!(request.uri(), "/?q");
        assert_eq!(headers.join(" "), r#"accept="*/*" connection="Upgrade" host="web:81" upgrade="websocket""#);
    }
}
