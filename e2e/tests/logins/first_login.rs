use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;

use super::{dataplane, log_in, network_with, set_providers, start_agent, state_of, stored_login, wait_for_status};
use crate::{
    harness::{
        api::{POLICY, SERVICE, SESSION, TUNNEL, USER, text},
        browser::{self, Chromium},
        conversation::Conversation,
        host::Host,
        identity_provider::{IdentityProvider, claims_of},
        plugin::Answer,
        process::{self, Process},
        traffic, wait,
        world::World,
    },
    tests::revocation::{LIMIT, expect_reset, open_session},
};

pub fn one_link_logs_people_in_by_browser_or_by_code_and_rules_decide_what_they_get() {
    let (launcher, provider, (world, _manager, _relay)) =
        (browser::chromium_launcher(), IdentityProvider::start(), World::running());
    let spec = json!({"defaultAction": "Deny", "networkToken": {"labels": {"app": "web"}}});
    let (red, link) = network_with(&world, json!([provider.entry(json!({}))]), spec);
    assert!(link.starts_with("vpc://192.0.2.1:6081/red/") && !link.contains(&red.token), "{link}");
    let selector = |key: &str, value: &str| json!([{"selector": {"matchLabels": {key: value}}}]);
    let policy =
        json!({"networkRef": {"name": "red"}, "from": selector("role", "developer"), "to": selector("app", "web")});
    world.create(POLICY, "developers", json!({"spec": policy}));
    let [web, laptop, server, desk] = ["web", "laptop", "server", "desk"].map(Host::new);
    traffic::serve_pages(&web);
    let _web = red.join(&web, &[]);

    // Bob's machine has no browser, so he enters the code on another.
    let bob = start_agent(&server, &link, &[]);
    let mut command = dataplane(&laptop, &["agent", "--join", &link, "--name=laptop"]);
    let mut alice = Process::start("laptop", command.env("BROWSER", launcher));
    bob.wait_for_log("enter the code");
    browser::log_in_with_curl(&web, bob.wait_for_log("  https://").trim(), "bob");
    assert!(Chromium::attach(&laptop).log_in("alice").contains("You can close this tab"));
    for host in [&laptop, &server] {
        wait::until_eq(Ok("hello from web\n".to_owned()), || host.fetch("http://web.member.red.vpc.internal/"));
    }
    assert!(
        provider.process.log().contains("authorization_code for alice")
            && provider.process.log().contains("device_code for bob")
    );
    wait::until("the name", || {
        web.look_up("laptop.alice-example-com.user.red.vpc.internal") == Some(world.addresses_of("laptop")[1])
    });
    wait_for_status(
        &laptop,
        true,
        &["user alice@example.com  5", "m left  renews by itself", "run `vpc-dataplane login --network red`"],
    );
    the_user_is_on_record(&world);

    let carol = start_agent(&desk, &link, &["--login-with=browser"]);
    log_in(&carol, &desk, "carol");
    carol.wait_for_log(r#"matches the user "carol@example.com" with the groups "sales""#);
    assert_eq!(world.list(SESSION, "").len(), 2, "a refused token must leave no record");

    let conversation = Conversation::start(&laptop, &web, world.addresses_of("web")[1]);
    let mut bobs_connection = open_session(&world, &server, &web);
    let rules = json!([
        {"user": "Alice@example.com", "labels": {"role": "developer", "level": "2"}},
        {"claims": {"email": "alice@example.com"}, "labels": {"level": "1", "team": "net"}},
        {"group": "sales"},
    ]);
    set_providers(&world, json!([provider.entry(json!({"rules": rules}))]));
    world.assert_within(LIMIT, "the change of rules", || {
        expect_reset(&mut bobs_connection);
        wait::until_eq(1, || world.list(TUNNEL, "role=developer,level=2,team=net").len());
    });
    conversation.wait_for_rounds(5);
    carol.wait_for_log("joined network red");

    a_later_start_needs_no_arguments_until_a_logout(&world, &provider, (&desk, carol));
    let (login, file) = (stored_login(&laptop), state_of(&laptop).join("login.json"));
    assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(text(&claims_of(&text(&login["idToken"]))["nonce"]).starts_with("vpc."));
    let objects = json!([world.list(SESSION, ""), world.list(USER, ""), world.list(TUNNEL, "")]).to_string();
    for secret in [text(&login["refreshToken"]), text(&login["idToken"])] {
        assert!(!objects.contains(&secret) && process::logs().iter().all(|(_, log)| !log.contains(&secret)));
    }
    assert!(alice.is_running());
    a_wrong_link_is_named_and_costs_no_login(&server, (&link, bob));
}

fn the_user_is_on_record(world: &World) {
    let identity = world.tunnel_of("laptop")["spec"]["identity"].take();
    assert_eq!(
        [&identity["kind"], &identity["issuer"], &identity["user"]],
        ["IdentityProvider", "company", "alice@example.com"]
    );
    world
        .cluster
        .plugin("status")
        .expect(0, &["laptop.alice-example-com.user … user alice@example.com … role=developer"]);
    world
        .cluster
        .plugin("can-reach bob@example.com web.member:80")
        .expect(0, &["yes: server. … (user bob@example.com) can reach"]);
    world.create(
        SERVICE,
        "people",
        json!({"spec": {"networkRef": {"name": "red"}, "selector": {"matchLabels": {"role": "developer"}}}}),
    );
    wait::until_eq(None, || world.cluster.plugin("why people").lacks(&["✓ laptop. … (user alice@example.com)"]));
    let listed = ["alice@example.com  https://192.0.2.1:8443", "server.bob-example-com.user  in red  connected"];
    wait::until_eq(None, || world.cluster.plugin("users").lacks(&listed));
}

fn a_later_start_needs_no_arguments_until_a_logout(
    world: &World,
    provider: &IdentityProvider,
    (desk, mut agent): (&Host, Process),
) {
    let address = world.addresses_of("desk")[1];
    agent.terminate();
    wait::until_eq(None, || world.cluster.plugin("users").lacks(&["desk.carol-example-com.user  in red  last seen 2"]));
    agent = Process::start("desk", &mut dataplane(desk, &["agent"]));
    assert!(
        agent.wait_for_log("joined network red").ends_with(&address.to_string()) && !agent.log().contains("Logging in")
    );
    world.tunnel_of("desk");

    Answer::of(&mut dataplane(desk, &["logout"])).expect(0, &["Logged out of network red"]);
    assert!(agent.exit_status().success() && !state_of(desk).join("login.json").exists());
    provider.process.wait_for_log("revoked a grant");
    assert!(!desk.ip("route show table all").contains("198.19."));
    Answer::of(&mut dataplane(desk, &["logout"])).expect(0, &["Nobody is logged in"]);
    Process::start("desk", &mut dataplane(desk, &["agent"])).wait_for_log("Logging in to network red");
}

fn a_wrong_link_is_named_and_costs_no_login(server: &Host, (link, mut agent): (&str, Process)) {
    let (head, _) = link.rsplit_once('/').unwrap();
    agent.terminate();
    let before = stored_login(server);
    start_agent(server, &format!("{head}/{}", "0".repeat(64)), &[])
        .wait_for_log("does not have the link's fingerprint");
    for (link, code, words) in [
        (link[..link.len() - 1].to_owned(), 2, "copy the whole link"),
        (link.replace("/red/", "/blue/"), 1, "network blue does not exist, or has no working identity provider"),
        (format!("{link}/other"), 1, "not among those of network red (company)"),
    ] {
        Answer::of(&mut dataplane(server, &["agent", "--join", &link, "--name=server"])).expect(code, &[words]);
    }
    assert_eq!(stored_login(server), before);
    Process::start("server", &mut dataplane(server, &["agent"])).wait_for_log(r#"matches the user "bob@example.com""#);
}
