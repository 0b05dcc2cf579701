//! What the kubelet keeps up to date for a sidecar: its token and its pod's labels.

use std::path::Path;

use anyhow::{Context, ensure};

use super::Options;
use crate::{
    auth::{jwt, token::Token},
    overlay::labels::Labels,
    process::text_file,
};

/// Leaves room for the rest of a join.
const MAX_LABEL_BYTES: usize = 32 * 1024;

/// What the relay was last told.
pub struct Presented {
    pub token: Token,
    pub pod_labels: Labels,
}

impl Presented {
    /// Returns the token if it is a new one, and fails if only a new join can tell the relay. A file that cannot be
    /// read just now changes nothing.
    pub fn refresh(&mut self, options: &Options) -> anyhow::Result<Option<Token>> {
        if !jwt::is_from_kubernetes(&self.token) {
            return Ok(None);
        }
        ensure!(labels(options).ok().is_none_or(|now| now == self.pod_labels), "the pod's labels have changed");
        let newer = text_file::read(&options.token_file).ok().and_then(Token::parse).filter(|now| *now != self.token);
        Ok(newer.inspect(|newer| self.token = newer.clone()))
    }
}

pub fn labels(options: &Options) -> anyhow::Result<Labels> {
    let read = |path: &Path| {
        let labels = text_file::read(path).and_then(|text| parse(&text));
        labels.with_context(|| format!("cannot use --pod-labels-file {}", path.display()))
    };
    options.pod_labels_file.as_deref().map_or(Ok(Labels::new()), read)
}

/// The downward API's format. Label values need no escapes.
fn parse(text: &str) -> anyhow::Result<Labels> {
    ensure!(text.len() <= MAX_LABEL_BYTES, "it is larger than 32 KiB");
    let pair = |line: &str| {
        let (key, value) = line.split_once('=').context("each line must be key=\"value\"")?;
        Ok((key.trim().to_owned(), value.trim().trim_matches('"').to_owned()))
    };
    text.lines().map(pair).collect()
}
