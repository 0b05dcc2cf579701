use std::{sync::Barrier, thread};

use base64::{Engine, prelude::BASE64_STANDARD};
use boringtun::x25519::{PublicKey, StaticSecret};
use chrono::Utc;
use nix::sys::signal::Signal;
use ring::{
    digest::{SHA256, digest},
    hmac,
};
use serde_json::{Value, json};

use super::{network_with, set_providers, start_agent};
use crate::harness::{
    api::{NETWORK, SESSION, items, text},
    host::Host,
    identity_provider::{IdentityProvider, claims_of, jwt},
    member::Member,
    sandbox, wait,
    world::{Credential, World},
};

fn present(network: &Credential, token: &str, key: u8) -> (Member, Result<(), String>) {
    let mut member = Member::connect(&Credential { token: token.to_owned(), ..network.clone() }, "m", key);
    member.request["credential"]["kind"] = json!("IdentityProvider");
    let outcome = member.join().map(drop).map_err(|(reason, message)| format!("{reason}: {message}"));
    (member, outcome)
}

/// Builds a nonce as the protocol's page says.
fn nonce(key: u8, fingerprint: &str) -> Value {
    let key = BASE64_STANDARD.encode(PublicKey::from(&StaticSecret::from([key; 32])));
    let hash = digest(&SHA256, format!("vpc-operator login v1 salt {key} {fingerprint}").as_bytes());
    json!(format!("vpc.salt.{}", String::from_iter(hash.as_ref().iter().map(|byte| format!("{byte:02x}")))))
}

pub fn each_kind_of_bad_token_is_refused_and_a_good_one_is_spent_on_one_key() {
    let (provider, (world, _manager, _relay)) = (IdentityProvider::start(), World::running());
    let _second = world.numbered_relay(2);
    let rules = json!([{"group": "developers"}, {"claims": {"repository": "acme/shop"}, "labels": {"role": "ci"}}]);
    let (red, link) = network_with(&world, json!([provider.entry(json!({"rules": rules}))]), json!({}));
    let (now, fingerprint) = (Utc::now().timestamp(), link.rsplit('/').next().unwrap());
    let job =
        json!({"sub": "repo:acme/shop:ref:refs/heads/main", "repository": "acme/shop", "email": null, "groups": null});
    wait::until_eq(Ok(()), || present(&red, &provider.token(job.clone()), 1).1);
    let many_groups = Vec::from_iter((0..200).map(|n| format!("{n:036}")).chain(["developers".to_owned()]));
    let good = provider.token(json!({"nonce": nonce(2, fingerprint), "aud": ["other", "vpc"], "groups": many_groups}));

    let claims = claims_of(&provider.token(json!({})));
    let public_keys = text(&items(&world.get(NETWORK, "red")["status"]["identityProviders"])[0]["keys"]);
    let with_mac = |signed: &[u8]| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, public_keys.as_bytes()), signed).as_ref().to_vec()
    };
    let others_signature =
        format!("{}.{}", provider.token(json!({})).rsplit_once('.').unwrap().0, good.rsplit_once('.').unwrap().1);
    let not_signed = "BadCredential: the token is not signed by a current key";
    let cases = [
        ("nonsense".to_owned(), "is not a JWT"),
        (jwt(&json!({"alg": "none"}), &claims, |_| Vec::new()), "an algorithm that is not allowed"),
        (jwt(&json!({"alg": "HS256", "kid": "first"}), &claims, with_mac), "an algorithm that is not allowed"),
        (others_signature, not_signed),
        (provider.token_with_header(json!({"alg": "RS256", "kid": "unknown"}), json!({})), not_signed),
        (provider.token_with_header(json!({"alg": "ES256", "kid": "first"}), json!({})), not_signed),
        (provider.token(json!({"iss": "https://other.example.com"})), r#"the issuer "https://other.example.com""#),
        (provider.token(json!({"iss": [provider.issuer]})), not_signed),
        (provider.token(json!({"aud": "another"})), r#"the clientID "another""#),
        (provider.token(json!({"aud": null})), not_signed),
        (provider.token(json!({"sub": null})), "no valid claim sub"),
        (provider.token(json!({"exp": null})), "no valid claim exp"),
        (provider.token(json!({"exp": now - 90})), "has expired"),
        (provider.token(json!({"nbf": now + 900})), "is not valid yet"),
        (provider.token(json!({"nbf": (now + 900).to_string()})), "no valid claim nbf"),
        (provider.token(json!({"iat": now + 900})), "issued in the future"),
        (provider.token(json!({"iat": now - 12 * 3600})), "SessionEnded"),
        (provider.token(json!({"email_verified": false})), "is verified"),
        (provider.token(json!({"email_verified": null})), "is verified"),
        (provider.token(json!({"email": null})), "has no claim email"),
        (
            provider.token(json!({"groups": ["developers-2"], "repository": "acme/shop2"})),
            r#"the groups "developers-2""#,
        ),
        (good.clone(), "bound to another machine's key"),
        (provider.token(json!({"nonce": nonce(3, &"0".repeat(64))})), "or to another CA"),
    ];
    for (token, words) in &cases {
        let refusal = present(&red, token, 3).1.expect_err(words);
        assert!(refusal.contains(words), "{words}: {refusal}");
    }
    let elsewhere = present(&Credential { network: "tan".into(), ..red.clone() }, &cases[3].0, 3).1.unwrap_err();
    assert_eq!(
        Err(elsewhere.replace(" tan", " red")),
        present(&red, &cases[3].0, 3).1,
        "a stranger must learn nothing"
    );
    // The relay behind a forged link may pass a join on, and change whatever the proof does not cover.
    let forged = "0".repeat(64);
    for named in [json!(forged), json!(fingerprint), Value::Null] {
        let mut victim = Member::connect_under(Some(&forged), &red, "m", 2);
        victim.request["credential"] = json!({"kind": "IdentityProvider", "token": good, "ca": named});
        assert_eq!(victim.join().unwrap_err().0, "BadProof");
    }
    assert_eq!((present(&red, &good, 2).1, world.list(SESSION, "").len()), (Ok(()), 2));

    let (token, start) = (provider.token(json!({})), Barrier::new(8));
    let outcomes = thread::scope(|scope| {
        let (red, token, start) = (&red, &token, &start);
        let race = |key| scope.spawn(move || (start.wait(), present(red, token, key).1).1);
        Vec::from_iter((10..18).map(race)).into_iter().map(|racer| racer.join().unwrap()).collect::<Vec<_>>()
    });
    assert_eq!(outcomes.iter().filter(|outcome| outcome.as_ref().is_err_and(|it| it.contains("is spent"))).count(), 7);
    let (thief, winner) = (Host::new("thief"), 10 + outcomes.iter().position(Result::is_ok).unwrap() as u8);
    let only_second =
        link.replacen("192.0.2.1:6081,", "", 1).replacen(",192.0.2.1:6081", "", 1).replace(":6081", ":6082");
    start_agent(&thief, &only_second, &["--token-file", &sandbox::write("stolen", &token)]).wait_for_log("is spent");

    // Without the API no new session starts, and none is lost.
    world.cluster.api_server.signal(Signal::SIGSTOP);
    let renewed = provider.token(json!({}));
    assert_eq!([present(&red, &token, winner).1, present(&red, &renewed, winner).1], [Ok(()), Ok(())]);
    assert!(present(&red, &provider.token(json!({})), 4).1.unwrap_err().starts_with("Unavailable"));
    world.cluster.api_server.signal(Signal::SIGCONT);

    set_providers(&world, json!([provider.entry(json!({"requireNonce": true, "requireVerifiedEmail": false}))]));
    wait::until("the new settings", || {
        present(&red, &provider.token(json!({"email_verified": null})), 5)
            .1
            .is_err_and(|it| it.contains("is not bound"))
    });
    assert_eq!(
        present(&red, &provider.token(json!({"nonce": nonce(6, fingerprint), "email_verified": null})), 6).1,
        Ok(())
    );
    a_provider_that_cannot_be_used_says_why(&world, &provider);
}

fn a_provider_that_cannot_be_used_says_why(world: &World, provider: &IdentityProvider) {
    let padded = provider.certificate.replace('\n', " \r\n  ");
    for (changes, condition, words) in [
        (
            json!({"issuer": format!("{}/", provider.issuer)}),
            "False/ProviderUnusable",
            "calls itself https://192.0.2.1:8443: write",
        ),
        (json!({"caBundle": null}), "False/ProviderUnreachable", "put its CA into the provider's caBundle"),
        (
            json!({"caBundle": BASE64_STANDARD.encode(&provider.certificate)}),
            "False/ProviderUnusable",
            "caBundle must be PEM",
        ),
        (json!({"issuer": "https://192.0.2.1:9"}), "False/ProviderUnreachable", "refused"),
        (json!({"keysURL": format!("{}/none", provider.issuer)}), "False/ProviderUnusable", "answers 404"),
        (json!({"caBundle": format!("\u{feff}{padded}")}), "True/KeysFetched", ""),
    ] {
        set_providers(world, json!([provider.entry(changes)]));
        let conditions =
            world.wait_for_condition(NETWORK, "red", "ProvidersReady", condition)["status"]["conditions"].to_string();
        assert!(conditions.contains(words), "{words}: {conditions}");
    }
    for (changes, words) in [
        (json!({"issuer": "http://login.example.com"}), "must be an https:// URL"),
        (json!({"rules": [{"labels": {"a": "b"}}]}), "exactly one of group, user and claims"),
        (json!({"rules": [{"group": "a", "user": "b"}]}), "exactly one of group, user and claims"),
        (json!({"rules": [{"claims": {}}]}), "at least 1"),
        (json!({"rules": [{"group": "a", "labels": {"vpc.apoxy.dev/role": "gateway"}}]}), "must be valid labels"),
        (json!({"renewWithin": "2h"}), "must be from 10s to 1h"),
        (json!({"sessionDuration": "1d"}), "must be a duration"),
    ] {
        let error = world.try_create(NETWORK, "bad", json!({"spec": {"identityProviders": [provider.entry(changes)]}}));
        assert!(error.as_ref().is_err_and(|error| error.to_string().contains(words)), "{words}: {error:?}");
    }
}
