//! Tests the relays' audit trail.

use serde_json::{Value, json};

use crate::harness::{
    api::NODE,
    host::Host,
    identity_provider::IdentityProvider,
    member::Member,
    sandbox, wait,
    world::{Credential, Role, World},
};

fn events(relay: &Role, kind: &str) -> Vec<Value> {
    let lines = relay.process.lines_with(&format!(r#""event":"{kind}""#));
    lines.iter().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

#[track_caller]
fn event(relay: &Role, kind: &str, pointer: &str, value: &Value) -> Value {
    let find = || events(relay, kind).into_iter().find(|event| event.pointer(pointer) == Some(value));
    wait::until_some(&format!("a {kind} with {value} at {pointer}"), find)
}

pub fn the_trail_has_who_was_verified_and_marks_what_was_only_said() {
    let (provider, (world, _manager, mut relay)) = (IdentityProvider::start(), World::running());
    let red = world.network("red", json!({"identityProviders": [provider.entry(json!({}))]}));
    let [host, person, phone, gateway] = ["db", "person", "phone", "gateway"].map(Host::new);
    let _node = world.node("db", "red", json!({"labels": {"app": "db"}})).join(&host, &["--name=admin"]);
    let join = event(&relay, "join", "/unverified/name", &json!("admin"));
    let (key, addresses) = (&world.tunnel_of("admin")["spec"]["publicKey"], world.addresses_of("admin"));
    assert_eq!(join["identity"], json!({"key": key, "credential": {"kind": "TunnelNode", "name": "db"}}));
    assert_eq!(
        [&join["addresses"], &join["labels"], &join["network"]],
        [&json!(addresses), &json!({"app": "db"}), &json!("red")]
    );
    assert!(join["source"].as_str().unwrap().starts_with(&format!("{}:", host.address)), "{join}");

    let token_file = sandbox::write("person.token", provider.token(json!({})));
    let _person = Credential { token_file, ..red.clone() }.join(&person, &[]);
    let login = event(&relay, "join", "/identity/user", &json!("dave@example.com"));
    assert_eq!(login["identity"]["credential"], json!({"kind": "IdentityProvider", "name": "company"}));
    let _gateway = world.device_gateway(&gateway, &[]);
    phone.install_wireguard();
    phone.wg_quick_up(&world.cluster.add_device("phone --network red"));
    event(&relay, "join", "/identity/credential", &json!({"kind": "VPCDevice", "name": "phone"}));

    world.delete(NODE, "db");
    assert_eq!(event(&relay, "revocation", "/tunnel", &join["tunnel"])["identity"], join["identity"]);
    assert_eq!(event(&relay, "leave", "/tunnel", &join["tunnel"])["reason"], "Revoked");
    assert_eq!(event(&relay, "refusal", "/identity/key", key)["identity"], json!({"key": key}));

    let (stranger, hostile) =
        (Credential { token: "x".repeat(40), ..red.clone() }, "a\"}\n{\"event\":\"join\",\u{1b}[2J");
    let knock = |name: &str| drop(Member::connect(&stranger, name, 9).join().unwrap_err());
    knock(hostile);
    let refusal = event(&relay, "refusal", "/unverified/name", &json!(hostile));
    assert!(refusal["reason"] == "BadCredential" && refusal["identity"]["credential"].is_null(), "{refusal}");
    assert_eq!(events(&relay, "join").len(), 3);
    assert!(!relay.process.log().contains(&red.token) && !relay.process.log().contains(&stranger.token));

    relay.process.terminate();
    assert_eq!(events(&relay, "leave").len(), events(&relay, "join").len(), "a relay that stops ends each join");
}
