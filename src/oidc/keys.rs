//! A provider's signing keys, and the check of a token against them. It does no I/O, but jsonwebtoken reads the clock.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Validation, errors::ErrorKind, jwk::Jwk};
use serde_json::{Map, Value, json};
use vpc_auth::token::Token;
use vpc_types::key::sha256_hex;

use super::{claims::Claims, dialect, signatures};

/// Clocks may differ by this many seconds.
pub const LEEWAY: i64 = 60;
/// With this limit, the keys of all of a network's providers fit its status.
const MAX_BYTES: usize = 64 * 1024;
const PUBLIC_FIELDS: [&str; 8] = ["alg", "crv", "e", "kid", "kty", "n", "x", "y"];

/// Reduces a JSON Web Key Set to the public signing keys that can be used, in a fixed order. It is empty without any.
pub fn usable(document: &Value) -> anyhow::Result<String> {
    let listed = document["keys"].as_array().context("it is not a JSON Web Key Set")?;
    let public_part = |key: &Value| {
        let fields = PUBLIC_FIELDS.iter().filter_map(|name| Some(((*name).to_owned(), key.get(name)?.clone())));
        Value::Object(Map::from_iter(fields))
    };
    let signing = listed.iter().filter(|key| key.get("use").is_none_or(|purpose| purpose == "sig")).map(public_part);
    let keys = BTreeSet::from_iter(signing.filter(|key| parse(key).is_some()).map(|key| key.to_string()));
    let text = format!(r#"{{"keys":[{}]}}"#, Vec::from_iter(keys.iter().map(String::as_str)).join(","));
    ensure!(text.len() <= MAX_BYTES, "its signing keys take more than 64 KiB");
    Ok(if keys.is_empty() { String::new() } else { text })
}

fn parse(key: &Value) -> Option<DecodingKey> {
    let parsed = DecodingKey::from_jwk(&serde_json::from_value::<Jwk>(key.clone()).ok()?).ok()?;
    (parsed.family() != AlgorithmFamily::Hmac && key["crv"] != "P-521").then_some(parsed)
}

/// What a token must have.
pub struct Expected<'a> {
    pub issuer: &'a str,
    pub audiences: &'a [&'a str],
}

impl Expected<'_> {
    /// Returns whether claims that are known to be genuine are from this issuer, and for one of these audiences.
    pub fn fits(&self, claims: &Claims) -> bool {
        dialect::spellings_of(self.issuer).iter().any(|issuer| claims.text("iss") == Some(issuer))
            && self.audiences.iter().any(|audience| claims.has("aud", audience))
    }
}

/// A token whose signature, issuer and audience are right.
pub struct Verified {
    pub claims: Claims,
    pub is_expired: bool,
}

#[derive(Debug, PartialEq)]
pub enum Invalid {
    /// The signature, the issuer or the audience is wrong.
    NotTheirs,
    /// The provider has signed it, but it cannot be used for this reason.
    Unusable(String),
}

/// Checks a token against `keys`, which are from `usable`.
pub fn verify(keys: &str, token: &Token, expected: &Expected) -> Result<Verified, Invalid> {
    signatures::install();
    let header = jsonwebtoken::decode_header(token.reveal()).or(Err(Invalid::NotTheirs))?;
    let mut validation = Validation::new(header.alg);
    validation.set_issuer(&dialect::spellings_of(expected.issuer));
    validation.set_audience(expected.audiences);
    validation.set_required_spec_claims(&["iss", "aud", "sub", "exp"]);
    (validation.leeway, validation.validate_nbf) = (LEEWAY as u64, true);
    let keys: Value = serde_json::from_str(keys).or(Err(Invalid::NotTheirs))?;
    let is_candidate = |key: &&Value| {
        key.get("alg").is_none_or(|own| *own == json!(header.alg))
            && key.get("kid").zip(header.kid.as_ref()).is_none_or(|(own, named)| own == named)
    };
    let candidates = keys["keys"].as_array().into_iter().flatten().filter(is_candidate).filter_map(parse);
    let outcomes = candidates.map(|key| verify_with(&key, token, validation.clone()));
    outcomes
        .into_iter()
        .find(|outcome| outcome.as_ref().err() != Some(&Invalid::NotTheirs))
        .unwrap_or(Err(Invalid::NotTheirs))
}

fn verify_with(key: &DecodingKey, token: &Token, mut validation: Validation) -> Result<Verified, Invalid> {
    let error = match jsonwebtoken::decode::<Value>(token.reveal(), key, &validation) {
        Ok(data) => return Ok(Verified { claims: Claims::new(data.claims), is_expired: !validation.validate_exp }),
        Err(error) => error.into_kind(),
    };
    let cause = match error {
        ErrorKind::ExpiredSignature if validation.validate_exp => {
            validation.validate_exp = false;
            return verify_with(key, token, validation);
        }
        ErrorKind::ImmatureSignature => "is not valid yet: check the clocks of the provider and the relay".to_owned(),
        ErrorKind::MissingRequiredClaim(claim) | ErrorKind::InvalidClaimFormat(claim) => {
            format!("has no valid claim {claim}")
        }
        _ => return Err(Invalid::NotTheirs),
    };
    Err(Invalid::Unusable(cause))
}

/// Returns whether the token's header names a signature algorithm that a provider may use.
pub fn has_allowed_algorithm(token: &Token) -> bool {
    let algorithm = jsonwebtoken::decode_header(token.reveal()).map(|header| header.alg);
    algorithm.is_ok_and(|algorithm: Algorithm| algorithm.family() != AlgorithmFamily::Hmac)
}

/// Identifies a token. The signature is left out, since anybody can turn an ECDSA signature into a second valid one.
pub fn hash_of(token: &Token) -> String {
    sha256_hex(token.reveal().rsplit_once('.').unwrap_or_default().0.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_public_parts_of_signing_keys_are_kept_whatever_their_order() {
        let rsa = |kid: &str| json!({"kty": "RSA", "kid": kid, "n": "AQAB", "e": "AQAB"});
        let (mut with_extras, mut for_encryption) = (rsa("b"), rsa("c"));
        (with_extras["x5c"], with_extras["d"], with_extras["use"]) = (json!(["AQAB"]), json!("AQAB"), json!("sig"));
        (for_encryption["use"], for_encryption["alg"]) = (json!("enc"), json!("RSA-OAEP"));
        let others =
            [json!({"kty": "oct", "k": "AQAB"}), json!({"kty": "AKP", "pub": "AQAB"}), json!(7), for_encryption];
        let listed = [&[with_extras, rsa("a")], &others[..]].concat();
        assert_eq!(usable(&json!({"keys": listed})).unwrap(), json!({"keys": [rsa("a"), rsa("b")]}).to_string());
        assert_eq!(usable(&json!({"keys": others})).unwrap(), "");
        assert!(usable(&json!({"issuer": "a"})).is_err());
    }
}
