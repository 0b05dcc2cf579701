//! Reaching a relay and joining through it.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use rustls::{CertificateError, ClientConfig};
use tokio::time::timeout;

use super::{
    Options,
    options::Declared,
    pod::{self, Presented},
    state::State,
};
use crate::{
    auth::{
        jwt,
        proof::{MacKey, Transcript},
        tls,
        token::Token,
    },
    overlay::names::HostPort,
    process::text_file,
    wire::{
        connect::{self, Failure, Receiver, Sender},
        control::{
            self, Credential, Join, NETWORK_TOKEN, PEER_REMOVAL, SERVICE_ACCOUNT, TUNNEL_NODE, ToAgent, ToRelay,
            Welcome,
        },
    },
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Credentials {
    presented: Presented,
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
        Ok(Self { presented: Presented { token, pod_labels: pod::labels(options)? }, ca_file, tls })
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
    pub presented: Presented,
}

pub async fn join(
    relay: &HostPort,
    options: &Options,
    declared: &Declared,
    state: &State,
) -> anyhow::Result<Connection> {
    let Credentials { presented, ca_file, tls } = Credentials::read(options, Some(state))?;
    let addresses = connect::resolve(&[relay.as_str()]).await;
    ensure!(!addresses.is_empty(), "its name does not resolve: check --relay");
    let path = control::connect_path(&options.network);
    let opened = timeout(CONNECT_TIMEOUT, connect::open(addresses, tls, &path)).await;
    let (tcp_address, mut sender, mut receiver) =
        opened.ok().context("no answer: check --relay, and any firewall on the way")?.map_err(explain)?;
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
                        credential: credential(&presented.token),
                        public_key,
                        proof: keys.proof(),
                        name: declared.name.clone(),
                        labels: declared.labels.clone(),
                        routes: declared.routes.clone(),
                        zone: declared.zone.clone(),
                        node_name: declared.node_name.clone(),
                        pod_labels: presented.pod_labels.clone(),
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

    let udp_addresses = connect::resolve(&welcome.udp_addresses).await;
    if udp_addresses.is_empty() {
        bail!("cannot resolve {}: check the relay's --advertise", welcome.udp_addresses.join(", "));
    }
    Ok(Connection {
        sender,
        receiver,
        relay_name,
        welcome,
        binding_key,
        tcp_address,
        udp_addresses,
        ca_file,
        presented,
    })
}

fn credential(token: &Token) -> Credential {
    let kind = match jwt::is_jwt(token) {
        true if jwt::is_from_kubernetes(token) => SERVICE_ACCOUNT,
        true => TUNNEL_NODE,
        false => NETWORK_TOKEN,
    };
    Credential { kind: kind.to_owned(), token: Some(token.clone()) }
}

fn explain(failure: Failure) -> anyhow::Error {
    match failure {
        Failure::Tcp(_) => anyhow!("{failure}: check --relay, and that the relay runs"),
        Failure::Tls(error) => explain_tls(&error),
        Failure::Status(status) if status == 404 => {
            anyhow!("it does not speak version 1 of the protocol: upgrade the agent")
        }
        Failure::Status(_) => anyhow!("{failure}: see the relay's log"),
        Failure::Upgrade(_) => failure.into(),
    }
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
