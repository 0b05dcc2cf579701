//! Reads the files that the kubelet keeps up to date for a sidecar: its token and its pod's labels.

use std::path::Path;

use anyhow::{Context, ensure};
use vpc_auth::{jwt, token::Token};
use vpc_platform::text_file;
use vpc_protocol::control::ToRelay;
use vpc_types::labels::Labels;

use super::config::CredentialFiles;

/// This limit leaves space for the rest of the join message.
const MAX_LABEL_BYTES: usize = 32 * 1024;

/// The token and labels that were last sent to the relay.
#[derive(Clone, PartialEq)]
pub struct Presented {
    pub token: Token,
    pub pod_labels: Labels,
}

impl Presented {
    /// Returns a renewal for the relay if the token or labels have changed. A file that cannot be read counts as
    /// unchanged.
    pub fn renewal(&mut self, files: &CredentialFiles) -> Option<ToRelay> {
        let token = jwt::is_from_kubernetes(&self.token).then(|| text_file::read(&files.token).ok())??;
        let now = Self { token: Token::parse(token)?, pod_labels: labels(files.pod_labels.as_deref()).ok()? };
        let before = std::mem::replace(self, now.clone());
        (before != now).then_some(ToRelay::Renew { token: now.token, pod_labels: now.pod_labels })
    }
}

pub fn labels(file: Option<&Path>) -> anyhow::Result<Labels> {
    let read = |path: &Path| {
        let labels = text_file::read(path).and_then(|text| parse(&text));
        labels.with_context(|| format!("cannot use --pod-labels-file {}", path.display()))
    };
    file.map_or(Ok(Labels::new()), read)
}

/// Parses the downward API's format. Label values never contain escapes.
pub(super) fn parse(text: &str) -> anyhow::Result<Labels> {
    ensure!(text.len() <= MAX_LABEL_BYTES, "it is larger than 32 KiB");
    let pair = |line: &str| {
        let (key, value) = line.split_once('=').context("each line must be key=\"value\"")?;
        Ok((key.trim().to_owned(), value.trim().trim_matches('"').to_owned()))
    };
    text.lines().map(pair).collect()
}
