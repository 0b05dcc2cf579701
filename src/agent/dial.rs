//! Reaching a relay and joining through it.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail};
use futures::future::{join_all, select_ok};
use rustls::{CertificateError, ClientConfig};
use tokio::{
    net::{TcpStream, lookup_host},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_tungstenite::tungstenite;

use super::{Options, options::Declared, state::State};
use crate::{
    auth::{
        certificates::RELAY_NAME,
        jwt,
        proof::{MacKey, Transcript},
        tls,
        token::Token,
    },
    overlay::names::HostPort,
    process::text_file,
    wire::{
        channel,
        control::{self, Credential, Join, NETWORK_TOKEN, PEER_REMOVAL, TUNNEL_NODE, ToAgent, ToRelay, Welcome},
    },
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);
/// The C library waits 5 s for each dead server, and the first may be this agent's own, not yet running.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(16);
/// From one of a name's addresses to the next, as RFC 8305 suggests.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 32;

pub type Sender = channel::Sender<TlsStream<TcpStream>>;
pub type Receiver = channel::Receiver<TlsStream<TcpStream>>;

pub struct Credentials {
    token: Token,
    ca_file: String,
    tls: Arc<ClientConfig>,
}

impl Credentials {
    pub fn read(options: &Options, state: Option<&State>) -> anyhow::Result<Self> {
        let advice = |flag, path: &std::path::Path, key, cause: anyhow::Error| {
            anyhow!(
                "cannot use {flag} {} ({cause}): it must hold the key {key} of the network's Secret, decoded",
                path.display()
            )
        };
        let token = text_file::read(&options.token_file).and_then(|text| {
            let cause = if text.is_empty() { "it is empty" } else { "it holds more than one word" };
            Token::parse(text).context(cause)
        });
        let token = token.map_err(|cause| advice("--token-file", &options.token_file, "token", cause))?;
        let trust = text_file::read(&options.ca_file).and_then(|ca_file| {
            let learned = state.and_then(|state| state.learned_trust(&ca_file)).unwrap_or_default();
            Ok((tls::client_config(&format!("{ca_file}\n{learned}"))?, ca_file))
        });
        let (tls, ca_file) = trust.map_err(|cause| advice("--ca-file", &options.ca_file, "ca.crt", cause))?;
        Ok(Self { token, ca_file, tls })
    }
}

/// A connection on which the relay has said welcome.
pub struct Connection {
    pub sender: Sender,
    pub receiver: Receiver,
    pub relay_name: String,
    pub welcome: Welcome,
    pub binding_key: MacKey,
    pub tcp_address: SocketAddr,
    pub udp_addresses: Vec<SocketAddr>,
    pub ca_file: String,
}

pub async fn join(
    relay: &HostPort,
    options: &Options,
    declared: &Declared,
    state: &State,
) -> anyhow::Result<Connection> {
    let Credentials { token, ca_file, tls } = Credentials::read(options, Some(state))?;
    let addresses = resolve(relay.as_str()).await.context("its name does not resolve: check --relay")?;
    let opened = timeout(CONNECT_TIMEOUT, open(addresses, tls, &options.network)).await;
    let (tcp_address, mut sender, mut receiver) =
        opened.ok().context("no answer: check --relay, and any firewall on the way")??;
    let exchange = async {
        let mut challenged = None;
        loop {
            match receiver.receive().await? {
                ToAgent::Challenge { relay, key, .. } if challenged.is_none() => {
                    let public_key = state.key.public();
                    let transcript =
                        Transcript { network: &options.network, relay: &relay, challenge: key, agent: public_key };
                    let keys = transcript.as_agent(&state.key)?;
                    let join = Join {
                        credential: Credential {
                            kind: if jwt::is_jwt(&token) { TUNNEL_NODE } else { NETWORK_TOKEN }.to_owned(),
                            token: Some(token.clone()),
                        },
                        public_key,
                        proof: keys.proof(),
                        name: declared.name.clone(),
                        labels: declared.labels.clone(),
                        routes: declared.routes.clone(),
                        capabilities: vec![PEER_REMOVAL.to_owned()],
                    };
                    sender.send(&ToRelay::Join(Box::new(join))).await?;
                    challenged = Some((relay, keys.binding));
                }
                ToAgent::Welcome(welcome) => return Ok((challenged.context("the relay sent no challenge")?, welcome)),
                ToAgent::Refused(refusal) => bail!(refusal),
                _ => {}
            }
        }
    };
    let ((relay_name, binding_key), welcome) =
        timeout(JOIN_TIMEOUT, exchange).await.ok().context("the join timed out")??;

    let lookups = join_all(welcome.udp_addresses.iter().take(MAX_ADDRESSES).map(|address| resolve(address))).await;
    let udp_addresses: Vec<_> = lookups.into_iter().flatten().flatten().take(MAX_ADDRESSES).collect();
    if udp_addresses.is_empty() {
        bail!("cannot resolve {}: check the relay's --advertise", welcome.udp_addresses.join(", "));
    }
    Ok(Connection { sender, receiver, relay_name, welcome, binding_key, tcp_address, udp_addresses, ca_file })
}

async fn open(
    addresses: Vec<SocketAddr>,
    tls: Arc<ClientConfig>,
    network: &str,
) -> anyhow::Result<(SocketAddr, Sender, Receiver)> {
    let attempts = (0..).zip(addresses).map(|(turn, address)| {
        Box::pin(async move {
            sleep(STAGGER * turn).await;
            TcpStream::connect(address).await
        })
    });
    let connected = select_ok(attempts).await.map(|(stream, _)| stream);
    let stream = connected.map_err(|error| anyhow!("{error}: check --relay, and that the relay runs"))?;
    stream.set_nodelay(true)?;
    let address = stream.peer_addr()?;
    let stream =
        TlsConnector::from(tls).connect(RELAY_NAME.try_into()?, stream).await.map_err(|error| explain_tls(&error))?;
    let url = format!("wss://{RELAY_NAME}{}", control::connect_path(network));
    let (socket, _) =
        tokio_tungstenite::client_async_with_config(url, stream, Some(channel::config())).await.map_err(|error| {
            match error {
                tungstenite::Error::Http(response) if response.status() == 404 => {
                    anyhow!("it does not speak version 1 of the protocol: upgrade the agent")
                }
                tungstenite::Error::Http(response) => anyhow!("it answers {}: see the relay's log", response.status()),
                error => anyhow!("the WebSocket handshake failed ({error})"),
            }
        })?;
    let (sender, receiver) = channel::split(socket);
    Ok((address, sender, receiver))
}

/// Never an empty list.
async fn resolve(host_port: &str) -> Option<Vec<SocketAddr>> {
    let addresses: Vec<_> =
        timeout(LOOKUP_TIMEOUT, lookup_host(host_port)).await.ok()?.ok()?.take(MAX_ADDRESSES).collect();
    (!addresses.is_empty()).then_some(addresses)
}

fn explain_tls(error: &io::Error) -> anyhow::Error {
    use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. },
        )) => {
            anyhow!(
                "its certificate has expired or is not valid yet: check this host's clock, and that vpc-manager runs"
            )
        }
        Some(rustls::Error::InvalidCertificate(_)) => anyhow!(
            "its certificate is not trusted: --ca-file must hold ca.crt of the network's Secret, and a load balancer must pass TLS through"
        ),
        _ => anyhow!("the TLS handshake failed ({error}): check that --relay names a relay"),
    }
}
