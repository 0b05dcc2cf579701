//! Generates, validates and hashes bearer tokens.

use std::fmt;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use vpc_types::key::sha256_hex;

use super::random_bytes;

/// An ID token with the 200 groups that Entra allows takes about half of this.
pub const MAX_TOKEN_BYTES: usize = 24 * 1024;

/// A bearer token. Its `Debug` output is redacted, so it cannot be logged by accident.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Token(String);

impl Token {
    pub fn generate() -> Self {
        Self(BASE64_URL_SAFE_NO_PAD.encode(random_bytes::<32>()))
    }

    pub fn parse(text: String) -> Option<Self> {
        let one_word = text.bytes().all(|byte| byte.is_ascii_graphic());
        (one_word && (1..=MAX_TOKEN_BYTES).contains(&text.len())).then_some(Self(text))
    }

    /// Returns whether the token is long enough. Its hash is public, so a short token could be guessed offline.
    pub fn is_strong(&self) -> bool {
        self.0.len() >= 32
    }

    pub fn id(&self) -> String {
        format!("sha256:{}", sha256_hex(self.0.as_bytes()))
    }

    pub fn has_id(&self, id: &str) -> bool {
        self.id().as_bytes().ct_eq(id.as_bytes()).into()
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_has_43_characters_matches_only_its_own_id_and_is_never_printed() {
        let token = Token::generate();
        assert_eq!(token.reveal().len(), 43);
        assert!(token.has_id(&token.id()) && !Token::generate().has_id(&token.id()) && !token.has_id(""));
        assert!(!format!("{token:?}").contains(token.reveal()));
    }
}
