//! Binds a login's token to the member's key and to the CA of the relay that it is meant for. It does no I/O.
//!
//! A thief has another key, and the relay behind a forged link has another CA, so neither can use the token here.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use vpc_auth::random_bytes;
use vpc_types::key::{PublicKey, sha256_hex};

const PREFIX: &str = "vpc.";

#[derive(Debug, PartialEq)]
pub enum Binding {
    /// The token has no nonce, or another program's.
    None,
    Ours,
    Another,
}

pub fn generate(key: PublicKey, ca_fingerprint: &str) -> String {
    salted(&BASE64.encode(random_bytes::<16>()), key, ca_fingerprint)
}

pub fn binding(nonce: Option<&str>, key: PublicKey, ca_fingerprints: &[String]) -> Binding {
    let Some(rest) = nonce.and_then(|nonce| nonce.strip_prefix(PREFIX)) else { return Binding::None };
    let salt = rest.split('.').next().unwrap_or_default();
    let is_ours = ca_fingerprints.iter().any(|ca| Some(salted(salt, key, ca).as_str()) == nonce);
    if is_ours { Binding::Ours } else { Binding::Another }
}

fn salted(salt: &str, key: PublicKey, ca_fingerprint: &str) -> String {
    let hash = sha256_hex(format!("vpc-operator login v1 {salt} {key} {ca_fingerprint}").as_bytes());
    format!("{PREFIX}{salt}.{hash}")
}
