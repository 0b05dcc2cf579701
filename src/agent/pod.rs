//! Reads the file in which the kubelet keeps a sidecar's pod's labels.

use std::path::Path;

use anyhow::{Context, ensure};
use vpc_platform::text_file;
use vpc_types::labels::Labels;

/// This limit leaves space for the rest of the join message.
const MAX_LABEL_BYTES: usize = 32 * 1024;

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
