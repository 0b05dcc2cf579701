//! Tests TunnelNodes' tokens and the JWKS with a JWT library that the product does not use for them.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use jsonwebtoken::{Algorithm, DecodingKey, Validation, decode, decode_header, jwk::JwkSet};
use ring::{
    hmac,
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use serde_json::{Value, json};

use crate::harness::{
    api::{NODE, SECRET, text},
    identity_provider::jwt,
    member::Member,
    wait,
    world::{Credential, Role, World, secret_text},
};

fn verify(manager: &Role, token: &str) -> Option<Value> {
    vpc_oidc::signatures::install();
    let jwks: JwkSet = serde_json::from_str(manager.jwks().strip_prefix("200 ")?).unwrap();
    let key = DecodingKey::from_jwk(jwks.find(&key_id(token))?).unwrap();
    decode(token, &key, &Validation::new(Algorithm::ES256)).ok().map(|token| token.claims)
}

fn key_id(token: &str) -> String {
    decode_header(token).unwrap().kid.unwrap()
}

pub fn one_verifies_from_every_replica_across_a_restart_and_a_key_rotation() {
    let world = World::start();
    let mut managers = [world.manager(&[]), world.manager(&[])];
    world.network("red", json!({}));
    let token = world.node("vm", "red", json!({})).token;
    for manager in &managers {
        let claims = wait::until_some("the token to verify", || verify(manager, &token));
        assert_eq!(claims["sub"], world.get(NODE, "vm")["metadata"]["uid"]);
        assert_eq!(claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap(), 48 * 3600);
    }
    assert!(key_id(&token).starts_with("ES256-") && key_id(&token).len() == 70);
    managers.iter_mut().for_each(|manager| manager.process.terminate());

    let manager = world.manager(&["--signing-key-lifetime=2s"]);
    assert!(verify(&manager, &token).is_some());
    let reissued = wait::until_some("a token from a later key", || {
        world.patch(SECRET, "vpc-node-vm", json!({"stringData": {"token": "damaged"}}));
        let current =
            || Some(secret_text(&world.get(SECRET, "vpc-node-vm"), "token")).filter(|token| token != "damaged");
        Some(wait::until_some("a damaged token to be replaced", current)).filter(|new| key_id(new) != key_id(&token))
    });
    assert!(verify(&manager, &reissued).is_some() && verify(&manager, &token).is_some());
}

pub fn one_is_reissued_by_timer_before_it_expires() {
    let world = World::start();
    let manager = world.manager(&["--token-refresh-threshold=5s"]);
    world.network("red", json!({}));
    let first = world.node("vm", "red", json!({})).token;
    let current = || Some(secret_text(&world.get(SECRET, "vpc-node-vm"), "token")).filter(|token| *token != first);
    let [first, second] =
        [&first, &wait::until_some("a new token", current)].map(|token| verify(&manager, token).unwrap());
    let age = second["iat"].as_i64().unwrap() - first["iat"].as_i64().unwrap();
    assert!((5..10).contains(&age), "reissued after {age} s of 10");
}

pub fn expired_unsigned_wrong_key_and_wrong_subject_ones_are_refused() {
    let (world, manager, _relay) = World::running();
    world.network("red", json!({}));
    let node = world.node("vm", "red", json!({}));
    world.node("other", "red", json!({}));
    Member::up(&node, "m", 1);
    let claims = verify(&manager, &node.token).unwrap();
    let keyring: Value =
        serde_json::from_str(&secret_text(&world.get(SECRET, "vpc-signing-keys"), "keys.json")).unwrap();
    let (real_key, random) = (BASE64.decode(text(&keyring["keys"][0]["pkcs8"])).unwrap(), SystemRandom::new());
    let sign = |algorithm, key: &[u8], field: &str, value: Value| {
        let mut claims = claims.clone();
        claims[field] = value;
        jwt(&json!({"alg": algorithm, "kid": key_id(&node.token)}), &claims, |signed| match algorithm {
            Algorithm::HS256 => hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), signed).as_ref().to_vec(),
            _ => {
                let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, key, &random).unwrap();
                pair.sign(&random, signed).unwrap().as_ref().to_vec()
            }
        })
    };
    let join = |token: String, key| Member::connect(&Credential { token, ..node.clone() }, "m", key).join();
    assert!(join(sign(Algorithm::ES256, &real_key, "extra", json!(1)), 2).is_ok());

    let wrong_key = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &random).unwrap();
    let unsigned = [json!({"alg": "none", "kid": key_id(&node.token)}), claims.clone()]
        .map(|part| BASE64.encode(part.to_string()));
    let cases = [
        (sign(Algorithm::ES256, &real_key, "exp", claims["iat"].clone()), "has expired"),
        (sign(Algorithm::ES256, &real_key, "exp", Value::Null), "is not signed"),
        (format!("{}.", unsigned.join(".")), "is not signed"),
        (sign(Algorithm::ES256, wrong_key.as_ref(), "extra", json!(1)), "is not signed"),
        (sign(Algorithm::HS256, manager.jwks().as_bytes(), "extra", json!(1)), "is not signed"),
        (
            sign(Algorithm::ES256, &real_key, "sub", world.get(NODE, "other")["metadata"]["uid"].take()),
            "for no TunnelNode",
        ),
    ];
    for (token, words) in cases {
        let (reason, message) = join(token.clone(), 3).expect_err(words);
        assert!(reason == "BadCredential" && message.contains(words), "{words}: {message}");
        // The manager also replaces such a token in the Secret.
        world.patch(SECRET, "vpc-node-vm", json!({"stringData": {"token": token}}));
        wait::until("it to be reissued", || secret_text(&world.get(SECRET, "vpc-node-vm"), "token") != token);
    }
}
