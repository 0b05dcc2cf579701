//! Reads small text files, tolerating the encodings and whitespace that editors produce.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, ensure};
use encoding_rs::UTF_8;

const MAX_BYTES: u64 = 1 << 20;

/// Returns the file's non-blank lines, trimmed and joined by `\n`.
pub fn read(path: &Path) -> anyhow::Result<String> {
    tidy(&read_bytes(path)?).context("it is not UTF-8 or UTF-16 text")
}

/// Reads like `read` but replaces invalid bytes, so that a comment in another encoding does not make a system file
/// unreadable.
pub fn read_lossy(path: &Path) -> anyhow::Result<String> {
    Ok(trim_lines(&UTF_8.decode(&read_bytes(path)?).0))
}

/// Decodes and trims text. It is UTF-8 unless a byte order mark selects UTF-16, which Windows PowerShell's `>` writes.
pub fn tidy(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    (!is_malformed).then(|| trim_lines(&text))
}

fn read_bytes(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 1 MiB");
    Ok(bytes)
}

fn trim_lines(text: &str) -> String {
    let is_padding = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}');
    let lines = text.split(['\r', '\n']).map(|line| line.trim_matches(is_padding));
    lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_ends_marks_and_padding_make_no_difference() {
        let utf16: Vec<u8> = "\u{feff}one\r\ntwo\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let files: [&[u8]; 5] =
            [b"one\ntwo", b"\xef\xbb\xbfone\r\ntwo\r\n", b"one\rtwo", b"\n  one\t\n\n two\xc2\xa0\n", &utf16];
        for bytes in files {
            assert_eq!(tidy(bytes).as_deref(), Some("one\ntwo"), "{bytes:?}");
        }
        assert_eq!(tidy(b"\x30\x82\xff"), None);
    }
}
