use serde_json::json;

use super::{dataplane, join_as, log_in_again, network_with, start_agent, state_of, wait_for_status};
use crate::harness::{
    api::text,
    browser,
    host::Host,
    identity_provider::{IdentityProvider, PLAIN_CLIENT, claims_of},
    plugin::Answer,
    sandbox, wait,
    world::World,
};

pub fn a_provider_with_a_second_client_a_fixed_port_and_its_own_habits_works() {
    let (mut provider, (world, _manager, _relay)) = (IdentityProvider::start(), World::running());
    provider.change(json!({"hasQuirks": true}));
    let device_client = json!({"clientID": PLAIN_CLIENT[0], "publicClientSecret": PLAIN_CLIENT[1]});
    let entry = json!({"deviceClient": device_client, "redirectPort": 18500, "renewWithin": "20s"});
    let (red, link) = network_with(&world, json!([provider.entry(entry)]), json!({}));
    let [laptop, server] = ["laptop", "server"].map(Host::new);
    let claim = |host, name: &str| claims_of(&text(&super::stored_login(host)["idToken"]))[name].clone();

    // A machine that has joined with a token keeps its key, and so its address.
    let mut with_token = start_agent(&laptop, &link, &["--token-file", &sandbox::write("token", &red.token)]);
    let joined = with_token.wait_for_log("joined network red");
    with_token.terminate();
    let alice = join_as("alice", &laptop, &link);
    assert_eq!(alice.wait_for_log("joined network red").rsplit(' ').next(), joined.rsplit(' ').next());
    assert!(alice.log().contains("localhost%3A18500%2Fcallback") && claim(&laptop, "nonce").is_string());

    let bob = start_agent(&server, &link, &["--userspace"]);
    provider.process.wait_for_log("refused: authorization_pending");
    browser::log_in_with_curl(&laptop, bob.wait_for_log("  https://").trim(), "bob");
    bob.wait_for_log("joined network red");
    assert_eq!(claim(&server, "aud"), PLAIN_CLIENT[0]);
    assert!(claim(&server, "auth_time").is_number(), "without it, a revocation could not tell a later login");

    // Each refresh uses up its token, even one that gives no ID token.
    provider.change(json!({"omitsIdToken": true}));
    alice.wait_for_log("the provider gives no ID token");
    let before = claim(&laptop, "iat");
    provider.change(json!({"omitsIdToken": false}));
    wait::until("a renewal", || claim(&laptop, "iat") != before);
    assert!(claim(&laptop, "nonce").is_null() && alice.lines_with("lost relay").is_empty());
    log_in_again("bob", &laptop).unwrap();
    wait_for_status(&laptop, true, &["user bob@example.com"]);

    Answer::of(&mut dataplane(&server, &["logout"])).expect(0, &["Logged out of network red"]);
    assert!(state_of(&server).join("private.key").exists());
}
