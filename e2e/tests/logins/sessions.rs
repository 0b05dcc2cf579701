use std::io::{Read, Write};

use chrono::Utc;
use serde_json::json;

use super::{join_as, log_in_again, network_with, stored_login, wait_for_status};
use crate::{
    harness::{
        api::{NETWORK, SESSION, items, text},
        conversation::Conversation,
        host::Host,
        identity_provider::{IdentityProvider, PLAIN_CLIENT, claims_of},
        wait,
        world::World,
    },
    tests::revocation::{expect_reset, open_session},
};

const RENEW_WITHIN: i64 = 15;

fn issued_at(host: &Host) -> i64 {
    claims_of(&text(&stored_login(host)["idToken"]))["iat"].as_i64().unwrap()
}

/// Waits until the relays have taken a token that the provider has issued from now on.
fn wait_for_renewal(world: &World, member: &str) {
    let now = Utc::now().format("%FT%TZ").to_string();
    let is_new =
        |session: &serde_json::Value| session["spec"]["member"] == member && text(&session["spec"]["issuedAt"]) > now;
    wait::until("a renewal", || world.list(SESSION, "").iter().any(is_new));
}

pub fn a_session_renews_outlasts_an_outage_and_a_new_key_and_ends_with_a_removal() {
    let (mut provider, (world, mut manager, mut relay)) = (IdentityProvider::start(), World::running());
    let renew_within = format!("{RENEW_WITHIN}s");
    let plain = json!({"name": "plain", "clientID": PLAIN_CLIENT[0], "publicClientSecret": PLAIN_CLIENT[1], "renewWithin": renew_within});
    let entries = json!([provider.entry(json!({"renewWithin": renew_within})), provider.entry(plain)]);
    let (red, link) = network_with(&world, entries, json!({}));
    let [web, laptop, desk, tablet] = ["web", "laptop", "desk", "tablet"].map(Host::new);
    let _web = red.join(&web, &[]);
    let without_refresh = join_as("alice", &tablet, &format!("{link}/plain"));
    let (alice, bob) = (join_as("alice", &laptop, &link), join_as("bob", &desk, &link));
    wait_for_status(&tablet, true, &["11h5"]);
    let conversation = Conversation::start(&tablet, &web, world.addresses_of("web")[1]);
    let [mut alices, mut bobs] = [&laptop, &desk].map(|host| open_session(&world, host, &web));

    provider.change(json!({"keys": ["second"]}));
    wait_for_renewal(&world, "laptop");
    let keys = || text(&items(&world.get(NETWORK, "red")["status"]["identityProviders"])[0]["keys"]);
    assert!(keys().contains("second") && !keys().contains("first"));

    // A new manager and a new relay have only the API to go by, and the tablet's token has a key that is gone.
    provider.change(json!({"isDown": true}));
    world.wait_for_condition(NETWORK, "red", "ProvidersReady", "False/ProviderUnreachable");
    wait_for_status(&laptop, true, &["cannot renew the session", "503", "11h5"]);
    manager.process.terminate();
    manager = world.manager(&[]);
    wait::until("the renewals to be overdue", || {
        Utc::now().timestamp() > issued_at(&laptop).max(issued_at(&desk)) + RENEW_WITHIN + 1
    });
    for agent in [&alice, &bob, &without_refresh] {
        assert_eq!(agent.lines_with("lost relay"), [""; 0]);
    }
    relay.process.kill();
    relay = world.relay("relay-1", &[]);
    relay.wait_for_metric("vpc_relay_members", 4);
    conversation.wait_for_rounds(5);
    assert!(keys().contains("second"));

    // Without a manager nobody can tell that the provider is back, so a removal has no effect yet.
    manager.process.terminate();
    provider.change(json!({"isDown": false, "users": {"bob": null}}));
    wait_for_renewal(&world, "laptop");
    wait_for_status(&desk, true, &["cannot renew the session", "invalid_grant", "run `vpc-dataplane login`"]);
    assert!(provider.refreshes_for("alice") > 1 && alice.lines_with("joined network").len() == 2);
    alices[1].write_all(b"x").unwrap();
    alices[0].read_exact(&mut [0]).expect("a connection must outlast renewals");
    // Nor does anybody fetch a new key, so a member must rejoin with its last token from the old one.
    provider.change(json!({"keys": ["third"]}));
    wait_for_status(&laptop, true, &["is not signed by a current key"]);
    relay.process.kill();
    relay = world.relay("relay-1", &[]);
    relay.wait_for_metric("vpc_relay_members", 4);
    let _manager = world.manager(&[]);
    expect_reset(&mut bobs);
    wait_for_status(&desk, false, &["the session has ended", "its token is over 15s old"]);
    wait_for_renewal(&world, "laptop");
    alices = open_session(&world, &laptop, &web);

    provider.change(json!({"users": {"alice": {"groups": ["alumni"]}}}));
    expect_reset(&mut alices);
    alice.wait_for_log(r#"matches the user "alice@example.com" with the groups "alumni""#);
    provider.change(json!({"users": {"alice": {"groups": ["developers"]}}}));
    log_in_again("alice", &desk).unwrap();
    [&laptop, &desk].into_iter().for_each(|host| wait_for_status(host, true, &["user alice@example.com"]));
    conversation.wait_for_rounds(5);
}
