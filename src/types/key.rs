//! A member's public key, which is its identity.

use std::fmt;

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

/// An X25519 public key, written in base64 as WireGuard does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PublicKey(pub [u8; 32]);

impl PublicKey {
    /// Returns the ID that identifies the member in its Tunnel's label and in its AddressClaim.
    pub fn instance(&self) -> String {
        sha256_hex(&self.0)[..32].to_owned()
    }

    /// Returns the seed of the search for a free index, so that all relays try the same indexes for one member.
    pub fn seed(&self) -> u64 {
        seed_of(&self.0)
    }
}

impl TryFrom<String> for PublicKey {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        decode_key(&text).map(Self)
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        key.to_string()
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(self.0))
    }
}

pub fn decode_key(text: &str) -> anyhow::Result<[u8; 32]> {
    BASE64_STANDARD.decode(text).ok().and_then(|bytes| bytes.try_into().ok()).context("not 32 bytes in base64")
}

pub fn seed_of(bytes: &[u8]) -> u64 {
    digest(&SHA256, bytes).as_ref()[..8].iter().fold(0, |seed, byte| seed << 8 | u64::from(*byte))
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored AddressClaims identify their holder by this value, so its derivation must never change.
    #[test]
    fn the_instance_and_the_seed_are_the_start_of_the_keys_sha256() {
        let key = PublicKey([0; 32]);
        assert_eq!(key.instance(), "66687aadf862bd776c8fc18b8e9f8e20");
        assert_eq!(key.seed(), 0x66687aadf862bd77);
    }
}
