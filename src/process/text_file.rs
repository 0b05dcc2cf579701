//! Small text files as people and editors save them.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, ensure};

const MAX_BYTES: u64 = 1 << 20;

/// The file's lines that are not blank, trimmed and joined by `\n`.
pub fn read(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 1 MiB");
    tidy(&bytes).context("it is not UTF-8 or UTF-16 text")
}

pub fn tidy(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)).collect::<Result<String, _>>().ok()
    };
    // Windows PowerShell's `>` writes UTF-16.
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).ok()?,
    };
    let is_padding = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}');
    let lines = text.split(['\r', '\n']).map(|line| line.trim_matches(is_padding));
    Some(lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n"))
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
