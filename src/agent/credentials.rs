//! Reads the token that the agent presents to a relay, and the CA certificates by which it verifies relays.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use rustls::ClientConfig;
use vpc_auth::{tls, token::Token};
use vpc_platform::text_file;

use super::{
    config::CredentialFiles,
    pod::{self, Presented},
    state::State,
};

pub struct Credentials {
    pub presented: Presented,
    pub ca_file: String,
    pub tls: Arc<ClientConfig>,
}

impl Credentials {
    pub fn read(files: &CredentialFiles, state: Option<&State>) -> anyhow::Result<Self> {
        let advice = |flag, path: &std::path::Path, key, cause: anyhow::Error| {
            anyhow!(
                "cannot use {flag} {} ({cause}): it must hold the key {key} of the network's Secret, decoded",
                path.display()
            )
        };
        let token = text_file::read(&files.token).and_then(|text| {
            let cause = if text.is_empty() { "it is empty" } else { "it holds more than one word" };
            Token::parse(text).context(cause)
        });
        let token = token.map_err(|cause| advice("--token-file", &files.token, "token", cause))?;
        let trust = text_file::read(&files.ca).and_then(|ca_file| {
            let by_file = tls::client_config(&ca_file)?;
            let tls = state.map_or(Ok(by_file), |state| tls::agent_config(state.trust().anchors(&ca_file)))?;
            Ok((tls, ca_file))
        });
        let (tls, ca_file) = trust.map_err(|cause| advice("--ca-file", &files.ca, "ca.crt", cause))?;
        Ok(Self { presented: Presented { token, pod_labels: pod::labels(files.pod_labels.as_deref())? }, ca_file, tls })
    }
}
