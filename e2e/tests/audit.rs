//! Tests the relays' audit trail.

use serde_json::json;

use crate::harness::{
    api::NODE,
    host::Host,
    identity_provider::IdentityProvider,
    member::Member,
    sandbox,
    world::{Credential, Role, World},
};

pub fn the_trail_has_who_was_verified_and_marks_what_was_only_said() {
    let (provider, (world, _manager, mut relay)) = (IdentityProvider::start(), World::running());
    let red = world.network("red", json!({"identityProviders": [provider.entry(json!({}))]}));
    let [host, person, phone, gateway] = ["db", "person", "phone", "gateway"].map(Host::new);
    let _node = world.node("db", "red", json!({"labels": {"app": "db"}})).join(&host, &["--name=admin"]);
    let join = relay.event(json!({"event": "join", "unverified": {"name": "admin"}}));
    let (key, addresses) = (&world.tunnel_of("admin")["spec"]["publicKey"], world.addresses_of("admin"));
    assert_eq!(join["identity"], json!({"key": key, "credential": {"kind": "TunnelNode", "name": "db"}}));
    assert_eq!(
        [&join["addresses"], &join["labels"], &join["network"]],
        [&json!(addresses), &json!({"app": "db"}), &json!("red")]
    );
    assert!(join["source"].as_str().unwrap().starts_with(&format!("{}:", host.address)), "{join}");

    let token_file = sandbox::write("person.token", provider.token(json!({})));
    let _person = Credential { token_file, ..red.clone() }.join(&person, &[]);
    let login = relay.event(json!({"event": "join", "identity": {"user": "dave@example.com"}}));
    assert_eq!(login["identity"]["credential"], json!({"kind": "IdentityProvider", "name": "company"}));
    let _gateway = world.device_gateway(&gateway, &[]);
    phone.install_wireguard();
    phone.wg_quick_up(&world.cluster.add_device("phone --network red"));
    relay.event(json!({"event": "join", "identity": {"credential": {"kind": "VPCDevice", "name": "phone"}}}));

    world.delete(NODE, "db");
    assert_eq!(relay.event(json!({"event": "revocation", "tunnel": join["tunnel"]}))["identity"], join["identity"]);
    assert_eq!(relay.event(json!({"event": "leave", "tunnel": join["tunnel"]}))["reason"], "Revoked");
    assert_eq!(relay.event(json!({"event": "refusal", "identity": {"key": key}}))["identity"], json!({"key": key}));

    let (stranger, hostile) =
        (Credential { token: "x".repeat(40), ..red.clone() }, "a\"}\n{\"event\":\"join\",\u{1b}[2J");
    let knock = |name: &str| drop(Member::connect(&stranger, name, 9).join().unwrap_err());
    knock(hostile);
    let refusal = relay.event(json!({"event": "refusal", "unverified": {"name": hostile}}));
    assert!(refusal["reason"] == "BadCredential" && refusal["identity"]["credential"].is_null(), "{refusal}");
    let count = |relay: &Role, kind| relay.events(json!({"event": kind})).len();
    assert_eq!(count(&relay, "join"), 3);
    assert!(!relay.process.log().contains(&red.token) && !relay.process.log().contains(&stranger.token));

    relay.process.terminate();
    assert_eq!(count(&relay, "leave"), count(&relay, "join"), "a relay that stops ends each join");
}
