//! The fuzz checks of identity providers' tokens and of links.

use std::sync::LazyLock;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::json;
use vpc_auth::token::Token;
use vpc_types::{
    fuzz::{Target, texts},
    join_link::JoinLink,
};

use crate::{
    claims::Claims,
    keys::{self, Expected},
};

const LINK: &str = "vpc://a:1,[::1]:2/red/0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef/company";

pub const TARGETS: &[Target] = &[
    Target { name: "id_token", check: id_token, examples: || texts(&[&SIGNED.1]) },
    Target { name: "join_link", check: join_link, examples: || texts(&[LINK]) },
];

/// A key set, and a token that it verifies.
static SIGNED: LazyLock<(String, String)> = LazyLock::new(|| {
    let pair = Ed25519KeyPair::from_seed_unchecked(&[1; 32]).unwrap();
    let key = json!({"kty": "OKP", "crv": "Ed25519", "x": BASE64.encode(pair.public_key())});
    let claims = json!({"iss": "https://a", "aud": "vpc", "sub": "1", "iat": 0, "exp": 1, "a.b": {"c": [1]}});
    let signed = [json!({"alg": "EdDSA"}), claims].map(|part| BASE64.encode(part.to_string())).join(".");
    (
        keys::usable(&json!({"keys": [key]})).unwrap(),
        format!("{signed}.{}", BASE64.encode(pair.sign(signed.as_bytes()))),
    )
});

/// Checks that a token which verifies is the signed one, and so cannot be spent a second time under another hash.
fn id_token(input: &[u8]) -> bool {
    let Some(token) = String::from_utf8(input.to_vec()).ok().and_then(Token::parse) else { return false };
    Claims::unverified(&token)
        .inspect(|claims| drop((claims.values("a.b.c"), claims.time("iat"), claims.has_verified_email())));
    let Ok(verified) = keys::verify(&SIGNED.0, &token, &Expected { issuer: "https://a", audiences: &["vpc"] }) else {
        return false;
    };
    assert!(verified.is_expired && verified.claims.has("a.b.c", "1") && keys::has_allowed_algorithm(&token));
    assert_eq!(keys::hash_of(&token), keys::hash_of(&Token::parse(SIGNED.1.clone()).unwrap()));
    true
}

fn join_link(input: &[u8]) -> bool {
    let Some(link) = str::from_utf8(input).ok().and_then(|text| text.parse::<JoinLink>().ok()) else { return false };
    assert_eq!(link.to_string().parse::<JoinLink>().unwrap(), link);
    true
}

#[test]
fn every_parser_keeps_its_properties() {
    vpc_types::fuzz::run_seeded(TARGETS);
}
