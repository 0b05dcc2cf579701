//! Sends one HTTP request to another relay, authenticated by the relays' certificate. The caller must apply a timeout.

use std::sync::Arc;

use anyhow::{bail, ensure};
use axum::body::{Body, Bytes, to_bytes};
use hyper::{Request, Response, StatusCode, client::conn::http1, upgrade::Upgraded};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};
use vpc_auth::certificates::RELAY_NAME;
use vpc_k8s::objects::Readable;
use vpc_transport::connect;

use super::Peering;
use crate::join::identity::{self, Revocation};

/// This limit fits a document of 30,000 networks with the longest possible names.
const MAX_BODY_BYTES: usize = 4 << 20;

impl Peering {
    pub(super) fn addresses_of(&self, peer: &str) -> Vec<String> {
        let relay = self.shared.registration.relays.get(peer);
        let spec = relay.as_ref().and_then(|relay| relay.readable()).map(|relay| &relay.spec);
        spec.iter().flat_map(|spec| spec.internal_addresses.iter().chain(&spec.addresses)).cloned().collect()
    }

    pub(super) async fn dial(&self, addresses: &[String]) -> anyhow::Result<(TlsStream<TcpStream>, Revocation)> {
        ensure!(!addresses.is_empty(), "its Relay lists no address");
        let (tls, revocation) = identity::current(&self.shared)?;
        let attempts: Vec<_> = addresses.iter().map(|address| dial_one(address, tls.client.clone())).collect();
        Ok((connect::race(attempts.into_iter()).await?, revocation))
    }
}

async fn dial_one(address: &str, tls: Arc<ClientConfig>) -> anyhow::Result<TlsStream<TcpStream>> {
    let resolved = connect::resolve(&[address]).await;
    ensure!(!resolved.is_empty(), "{address} does not resolve");
    let stream = connect::race(resolved.into_iter().map(TcpStream::connect)).await?;
    stream.set_nodelay(true)?;
    Ok(TlsConnector::from(tls).connect(RELAY_NAME.try_into()?, stream).await?)
}

/// Sends the request and returns the response. After 101 Switching Protocols, it also returns the upgraded connection.
pub async fn exchange(
    stream: TlsStream<TcpStream>,
    revocation: &mut Revocation,
    request: Request<Body>,
) -> anyhow::Result<(Response<Bytes>, Option<Upgraded>)> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let answer = async {
        let mut response = sender.send_request(request).await?;
        let upgraded = match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => Some(hyper::upgrade::on(&mut response).await?),
            _ => None,
        };
        let (head, body) = response.into_parts();
        Ok((Response::from_parts(head, to_bytes(Body::new(body), MAX_BODY_BYTES).await?), upgraded))
    };
    // A connection error is ignored here, because it also makes `answer` fail.
    let drive = async {
        connection.with_upgrades().await.ok();
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = revocation => bail!("its certificate has been revoked"),
        answer = answer => answer,
        never = drive => never,
    }
}
