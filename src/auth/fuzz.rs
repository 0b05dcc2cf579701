//! The fuzz check of tokens.

use std::sync::LazyLock;

use vpc_types::fuzz::{Target, texts};

use crate::{
    jwt::{self, Claims, Jwks, Keyring},
    token::{MAX_TOKEN_BYTES, Token},
};

pub const TARGETS: &[Target] = &[Target { name: "jwt", check: token, examples: || texts(&[SIGNED.1.reveal()]) }];

fn claims() -> Claims {
    Claims { sub: "uid".into(), cid: "id".into(), iat: 0, exp: 10 }
}

static SIGNED: LazyLock<(Jwks, Token)> = LazyLock::new(|| {
    let mut keyring = Keyring::default();
    keyring.rotate(0, 100, 10).unwrap();
    (keyring.jwks().unwrap(), keyring.sign(&claims()).unwrap())
});

/// Checks that no altered token verifies with different claims.
fn token(input: &[u8]) -> bool {
    let Some(token) = String::from_utf8(input.to_vec()).ok().and_then(Token::parse) else { return false };
    assert!(input.len() <= MAX_TOKEN_BYTES);
    assert!(jwt::is_jwt(&token) || !jwt::is_from_kubernetes(&token) && jwt::expiry_of(&token).is_none());
    let Ok(verified) = SIGNED.0.verify(&token, 0) else { return false };
    assert_eq!((verified, jwt::expiry_of(&token)), (claims(), Some(10)));
    assert!(SIGNED.0.verify(&token, 10).is_err());
    true
}

#[test]
fn every_parser_keeps_its_properties() {
    vpc_types::fuzz::run_seeded(TARGETS);
}
