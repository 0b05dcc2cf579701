//! The agent's side of a join, from the relay's challenge to its welcome. It does no I/O.

use std::time::Duration;

use anyhow::{Context, bail};
use vpc_auth::{
    jwt,
    proof::{MacKey, PrivateKey, Transcript},
};
use vpc_protocol::control::{Credential, Instance, Join, PEER_REMOVAL, POLICY, ToAgent, ToRelay, Welcome};
use vpc_runtime::in_progress::{InProgress, InProgressGuard};
use vpc_types::{
    credential::{IDENTITY_PROVIDER, NETWORK_TOKEN, SERVICE_ACCOUNT, TUNNEL_NODE},
    key::PublicKey,
};

use crate::{config::Declared, credentials::Presented, routes::RouteOptions};

/// Opening a TCP connection, and upgrading it to a WebSocket, may each take this long.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Who joins which network. It is the same in every join.
#[derive(Clone)]
pub struct Identity {
    pub network: String,
    pub key: PrivateKey,
    pub declared: Declared,
    pub routing: RouteOptions,
}

pub struct Handshake {
    identity: Identity,
    instance: Instance,
    /// The names of the relays that are joined or being joined.
    joined: InProgress<String>,
    challenged: Option<(String, MacKey, InProgressGuard<String>)>,
    /// The fingerprint of the CA that has signed the relay's certificate.
    pub ca: Option<String>,
}

pub enum Progress {
    Wait,
    Send(ToRelay),
    Done(Box<Admitted>),
}

pub struct Admitted {
    pub relay: String,
    pub welcome: Welcome,
    pub(super) binding_key: MacKey,
    _only_one: InProgressGuard<String>,
}

/// The agent has already joined this relay. A second join would replace the first.
#[derive(Debug, thiserror::Error)]
#[error("that relay is joined already")]
pub struct AlreadyJoined;

impl Handshake {
    pub(super) fn new(identity: Identity, instance: Instance, joined: InProgress<String>) -> Self {
        Self { identity, instance, joined, challenged: None, ca: None }
    }

    pub fn network(&self) -> &str {
        &self.identity.network
    }

    pub fn public_key(&self) -> PublicKey {
        self.identity.key.public()
    }

    pub fn receive(&mut self, message: ToAgent, presented: &Presented) -> anyhow::Result<Progress> {
        match message {
            ToAgent::Challenge { relay, key, .. } if self.challenged.is_none() => {
                let ticket = self.joined.take(relay.clone(), 1).ok_or(AlreadyJoined)?;
                let credential = credential(presented, self.ca.clone());
                let (network, ca, agent) = (self.network(), credential.ca.as_deref(), self.public_key());
                let transcript = Transcript { network, relay: &relay, ca, challenge: key, agent };
                let keys = transcript.as_agent(&self.identity.key)?;
                let join = self.request(credential, keys.proof(), presented);
                self.challenged = Some((relay, keys.binding, ticket));
                Ok(Progress::Send(ToRelay::Join(Box::new(join))))
            }
            ToAgent::Welcome(welcome) => {
                let (relay, binding_key, _only_one) = self.challenged.take().context("the relay sent no challenge")?;
                Ok(Progress::Done(Box::new(Admitted { relay, welcome, binding_key, _only_one })))
            }
            ToAgent::Refused(refusal) => bail!(refusal),
            _ => Ok(Progress::Wait),
        }
    }

    fn request(&self, credential: Credential, proof: String, presented: &Presented) -> Join {
        let (Declared { name, labels, zone, node_name }, routing) =
            (self.identity.declared.clone(), &self.identity.routing);
        Join {
            credential,
            public_key: self.public_key(),
            proof,
            name,
            labels,
            pod_labels: presented.pod_labels.clone(),
            routes: routing.own.iter().map(ToString::to_string).collect(),
            domains: routing.domains.iter().map(ToString::to_string).collect(),
            uses_routers: routing.uses_routers(),
            reports_flows: true,
            zone,
            node_name,
            capabilities: [PEER_REMOVAL, POLICY].map(str::to_owned).into(),
            instance: Some(self.instance),
        }
    }
}

fn credential(Presented { token, kind, renews, fallback, .. }: &Presented, ca: Option<String>) -> Credential {
    let kind = kind.unwrap_or_else(|| match jwt::is_jwt(token) {
        true if jwt::is_from_kubernetes(token) => SERVICE_ACCOUNT,
        true if jwt::has_issuer(token) => IDENTITY_PROVIDER,
        true => TUNNEL_NODE,
        false => NETWORK_TOKEN,
    });
    // A relay that knows no identity providers would compute the proof without the CA.
    let ca = ca.filter(|_| kind == IDENTITY_PROVIDER);
    Credential { kind: kind.to_owned(), token: Some(token.clone()), renews: *renews, fallback: fallback.clone(), ca }
}
