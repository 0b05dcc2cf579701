use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, from_value, json};
use vpc_api::identity_provider::ProviderStatus;
use vpc_oidc::{claims::Claims, keys::Verified, nonce};
use vpc_types::labels::from_pairs;

use super::*;

const HOUR: i64 = 3600;
const KEY: PublicKey = PublicKey([1; 32]);

fn provider(changes: Value) -> Provider {
    let mut spec = json!({"name": "company", "issuer": "https://login.example.com", "clientID": "vpc"});
    spec.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Provider { spec: from_value(spec).unwrap(), status: ProviderStatus::default() }
}

fn claims(changes: Value) -> Claims {
    let mut claims =
        json!({"sub": "1", "iat": HOUR, "exp": 2 * HOUR, "email": "a@example.com", "email_verified": true});
    claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Claims::new(claims)
}

/// Presents a token for the first time, at the moment of its issue.
fn present(
    provider: &Provider,
    changes: Value,
    is_expired: bool,
    earlier: &[VPCSessionSpec],
) -> Result<Login, Refusal> {
    let by = Presenter {
        key: KEY,
        renews: false,
        ca_fingerprints: &["ours".into()],
        record: None,
        earlier,
        is_listed: &|_| false,
    };
    let verified = Verified { claims: claims(changes), is_expired };
    Login::judge(provider, &Token::parse("a.b.c".into()).unwrap(), verified, &by, 2 * HOUR)
}

#[test]
fn matching_rules_add_up_and_the_first_wins_a_conflict() {
    let provider = provider(json!({"rules": [
        {"group": "other", "labels": {"role": "none"}},
        {"group": "dev", "labels": {"role": "dev"}, "allowedLabels": {"app": ["a"]}},
        {"user": "A@example.com", "labels": {"role": "admin", "vip": "yes"}, "allowedLabels": {"app": ["b"]}},
        {"claims": {"team": "net", "level": "2"}, "allowedRoutes": ["10.0.0.0/8"]},
    ]}));
    let grant = provider.grant_for(&claims(json!({"groups": ["dev"], "team": "net"}))).unwrap();
    assert_eq!(grant.labels, from_pairs([("role", "dev"), ("vip", "yes")]));
    assert_eq!((grant.allowed_labels["app"].join(","), grant.allowed_routes.len()), ("a,b".into(), 0));
    let without_name = json!({"email": null, "groups": ["dev"], "team": "net", "level": 2});
    let grant = provider.grant_for(&claims(without_name)).unwrap();
    assert_eq!((grant.labels.len(), grant.allowed_routes.len()), (0, 1));

    let refusal = |changes| provider.grant_for(&claims(changes)).unwrap_err().message;
    assert!(
        refusal(json!({"email": "b@example.com", "groups": ["x\n", "y"]}))
            .contains(r#""b@example.com" with the groups "x\n", "y""#)
    );
    assert!(refusal(json!({"email": "b@example.com", "_claim_names": {"groups": "src1"}})).contains("too many groups"));
    assert!(refusal(json!({"email": "b@example.com", "groups": vec!["x".repeat(999); 999]})).len() < 8192);
}

#[test]
fn a_missed_renewal_counts_only_if_the_provider_was_there_to_give_it() {
    let login = Login { renews: true, ..present(&provider(json!({})), json!({}), false, &[]).unwrap() };
    let end = |login: &Login, reachable, until: Option<i64>| {
        let reachable_until = until.map(|minutes| Time(Timestamp::from_second(HOUR + 60 * minutes).unwrap()));
        let status = ProviderStatus { reachable, reachable_until, ..ProviderStatus::default() };
        (Provider { status, ..provider(json!({})) }.end_of(login) - HOUR) / HOUR
    };
    assert_eq!(end(&login, true, Some(55)), 1, "the provider answers");
    assert_eq!(end(&login, false, Some(55)), 12, "it has gone down");
    assert_eq!(end(&login, true, Some(20)), 12, "the manager has gone, or the provider has only just come back");
    assert_eq!(end(&login, false, None), 12, "no manager has ever said");
    assert_eq!(end(&login, false, Some(300)), 1, "it went down after the session had ended");
    assert_eq!(end(&Login { renews: false, ..login }, true, Some(300)), 12, "there is no refresh token");
}

#[test]
fn a_token_is_for_the_key_and_the_ca_in_its_nonce_and_an_expired_one_only_continues_a_session() {
    let (open, strict) =
        (provider(json!({})), provider(json!({"requireNonce": true, "rules": [{"user": "a@example.com"}]})));
    let with_nonce = |key, ca| json!({"nonce": nonce::generate(key, ca)});
    let first = present(&strict, with_nonce(KEY, "ours"), false, &[]).unwrap();
    for (changes, cause) in [
        (with_nonce(PublicKey([2; 32]), "ours"), "bound to another"),
        (with_nonce(KEY, "forged"), "bound to another"),
        (json!({"nonce": "another program's"}), "is not bound"),
        (json!({"email": "b@example.com"}), "no rule"),
        (json!({"iat": 3 * HOUR}), "in the future"),
        (json!({"iat": "1"}), "claim iat"),
        (json!({"email_verified": false}), "is verified"),
    ] {
        assert!(present(&strict, changes, false, &[]).unwrap_err().message.contains(cause), "{cause}");
    }
    let earlier = [Login { renews: true, authenticated_at: Some(7), ..first }.record("red", "a", KEY).spec];
    let continued = present(&strict, json!({"iat": HOUR + 1}), true, &earlier).unwrap();
    assert_eq!((continued.renews, continued.authenticated_at), (true, Some(7)));
    for (changes, earlier) in
        [(json!({}), &[][..]), (json!({"iat": HOUR - 1}), &earlier), (json!({"sub": "2"}), &earlier)]
    {
        assert!(present(&open, changes, true, earlier).unwrap_err().message.contains("has expired"));
    }
    assert_eq!(continued.settled_by(&earlier[0], PublicKey([2; 32])).unwrap_err(), login::spent());
}

#[test]
fn a_session_outlasts_the_ca_that_its_nonce_names() {
    let (provider, [old, forged]) = (provider(json!({})), ["old", "forged"].map(|ca| nonce::generate(KEY, ca)));
    let first = present(&provider, json!({}), false, &[]).unwrap().record("red", "a", KEY).spec;
    let earlier = [VPCSessionSpec { nonce: Some(old.clone()), ..first }];
    let renew = |nonce: &str| present(&provider, json!({"nonce": nonce}), false, &earlier);
    assert_eq!(renew(&old).unwrap().record("red", "a", KEY).spec.nonce, Some(old));
    assert!(renew(&forged).unwrap_err().message.contains("bound to another"));
}

#[test]
fn only_a_later_authentication_gets_past_a_revocation() {
    let barred = [None, Some(9), Some(10), Some(11)].map(|authenticated| is_barred(authenticated, Some(10)));
    assert_eq!((barred, is_barred(None, None)), ([true, true, true, false], false));
    let login = present(&provider(json!({})), json!({"auth_time": 9}), false, &[]).unwrap();
    assert_eq!(parse_announced_id(&login.announced_id()), Some((login.user_id.as_str(), Some(9))));
}
