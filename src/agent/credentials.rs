//! Reads the token that the agent presents to a relay, and the CA certificates by which it verifies relays.

use std::{path::Path, sync::Arc};

use anyhow::{Context, anyhow, ensure};
use rustls::ClientConfig;
use vpc_auth::{
    jwt, tls,
    token::{MAX_TOKEN_BYTES, Token},
    trust::{Anchors, Trust},
};
use vpc_platform::text_file;
use vpc_protocol::control::ToRelay;
use vpc_types::{credential::IDENTITY_PROVIDER, labels::Labels};

use super::{
    config::{CredentialFiles, TokenFile},
    login::stored::Login,
    pod,
    state::State,
};

#[derive(Clone)]
pub struct Credentials {
    pub presented: Presented,
    pub ca_file: String,
    pub anchors: Anchors,
    pub tls: Arc<ClientConfig>,
}

/// The token and labels that were last sent to the relay.
#[derive(Clone, PartialEq)]
pub struct Presented {
    pub token: Token,
    /// The kind of credential, where the token's form must not decide it, as for one from the agent's own login.
    pub kind: Option<&'static str>,
    /// Whether there is a refresh token, with which the agent gets the next one.
    pub renews: bool,
    /// The last token from the provider's previous signing key.
    pub fallback: Option<Token>,
    pub pod_labels: Labels,
}

impl Credentials {
    pub fn read(files: &CredentialFiles, state: Option<&State>) -> anyhow::Result<Self> {
        Self::with_ca(Presented::read(files)?, &files.ca, state)
    }

    pub fn with_ca(presented: Presented, ca: &Path, state: Option<&State>) -> anyhow::Result<Self> {
        let trust = text_file::read(ca).and_then(|ca_file| {
            // This reports a file that holds no CA, even if the relays have announced some.
            tls::client_config(&ca_file)?;
            let anchors = state.map_or(&Trust::default(), State::trust).anchors(&ca_file);
            Ok((tls::agent_config(anchors.clone())?, anchors, ca_file))
        });
        let (tls, anchors, ca_file) = trust.map_err(|cause| advice("--ca-file", ca, "ca.crt", &cause))?;
        Ok(Self { presented, ca_file, anchors, tls })
    }
}

impl Presented {
    fn read(files: &CredentialFiles) -> anyhow::Result<Self> {
        Ok(Self { pod_labels: pod::labels(files.pod_labels.as_deref())?, ..files.token.read()? })
    }

    /// Returns a renewal for the relay if an issuer's token or the pod's labels have changed. A file that cannot be read
    /// counts as unchanged.
    pub fn renewal(&mut self, files: &CredentialFiles) -> Option<ToRelay> {
        let now = jwt::has_issuer(&self.token).then(|| Self::read(files).ok())??;
        let before = std::mem::replace(self, now.clone());
        (before != now).then_some(ToRelay::Renew { token: now.token, renews: now.renews, pod_labels: now.pod_labels })
    }
}

impl From<Token> for Presented {
    fn from(token: Token) -> Self {
        Self { token, kind: None, renews: false, fallback: None, pod_labels: Labels::new() }
    }
}

impl TokenFile {
    pub(super) fn read(&self) -> anyhow::Result<Presented> {
        match self {
            Self::Given(path) => {
                let token = text_file::read(path).and_then(|text| {
                    ensure!(!text.contains("\"eyJ"), "it has quotes or JSON around the token; `jq -r` removes them");
                    let cause = match text.len() {
                        0 => "it is empty",
                        1..=MAX_TOKEN_BYTES => "it holds more than one word",
                        _ => "it is larger than 24 KiB",
                    };
                    Token::parse(text).context(cause)
                });
                token.map(Presented::from).map_err(|cause| advice("--token-file", path, "token", &cause))
            }
            Self::Login(state_dir) => {
                let login = Login::read(state_dir)?.context("nobody is logged in")?;
                Ok(Presented {
                    kind: Some(IDENTITY_PROVIDER),
                    renews: login.refresh_token.is_some(),
                    fallback: login.fallback,
                    ..login.id_token.into()
                })
            }
        }
    }
}

fn advice(flag: &str, path: &Path, key: &str, cause: &anyhow::Error) -> anyhow::Error {
    let other = if key == "token" { ", or an identity provider's token" } else { "" };
    anyhow!(
        "cannot use {flag} {} ({cause}): it must hold the key {key} of the network's Secret, decoded{other}",
        path.display()
    )
}
