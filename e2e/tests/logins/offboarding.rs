use chrono::Utc;
use serde_json::json;

use super::{dataplane, join_as, log_in, log_in_again, network_with, start_agent, wait_for_status};
use crate::{
    harness::{
        api::{NODE, USER, text},
        conversation::Conversation,
        host::Host,
        identity_provider::IdentityProvider,
        plugin::Answer,
        process::Process,
        sandbox, wait,
        world::World,
    },
    tests::revocation::{LIMIT, expect_reset, open_session},
};

pub fn a_revoked_user_loses_every_machine_until_they_authenticate_again() {
    let (provider, (world, mut manager, _first)) = (IdentityProvider::start(), World::running());
    let _second = world.numbered_relay(2);
    let (red, link) = network_with(&world, json!([provider.entry(json!({}))]), json!({}));
    let [web, laptop, desk, other, job] = ["web", "laptop", "desk", "other", "job"].map(Host::new);
    let _web = Process::start("web", red.agent_command(&web).env("VPC_NO_DIRECT", "false"));
    let [_laptop, mut at_desk, _bob] =
        [("alice", &laptop), ("alice", &desk), ("bob", &other)].map(|(user, host)| join_as(user, host, &link));
    let conversation = Conversation::start(&other, &web, world.addresses_of("web")[1]);
    let mut connections = [&laptop, &desk].map(|host| open_session(&world, host, &web));
    wait_for_status(&laptop, true, &["direct to"]);

    world.cluster.plugin("revoke --user nobody@example.com").expect(2, &["nobody named nobody@example.com has joined"]);
    manager.process.terminate();
    let revoked =
        ["alice@example.com of https://192.0.2.1:8443 is revoked", "2 members disconnected", "a new login admits"];
    world.cluster.plugin("revoke --user ALICE@example.com").expect(0, &revoked);
    world.assert_within(LIMIT, "the resets", || connections.iter_mut().for_each(expect_reset));
    wait_for_status(&laptop, false, &["has been revoked", "run `vpc-dataplane login --network red`"]);
    conversation.wait_for_rounds(2);

    let revoked_at = world.list(USER, "").iter().map(|user| text(&user["spec"]["revokedAt"])).max().unwrap();
    wait::until("the next second", || Utc::now().format("%FT%TZ").to_string() > revoked_at);
    assert_eq!(log_in_again("carol", &laptop).map_err(|log| log.contains(r#"matches the user "carol@"#)), Err(true));
    assert!(!laptop.agent_status().0.contains("alice"));
    log_in_again("alice", &laptop).unwrap();
    wait_for_status(&laptop, true, &["user alice@example.com"]);
    open_session(&world, &laptop, &web);
    wait_for_status(&desk, false, &["has been revoked"]);
    wait::until("the agent to store that", || super::stored_login(&desk)["isRevoked"] == true);
    at_desk.terminate();
    at_desk = Process::start("desk", &mut dataplane(&desk, &["agent"]));
    assert!(log_in(&at_desk, &desk, "alice"));
    at_desk.wait_for_log("joined network red");
    wait::until("a ping by its short name", || Answer::of(&mut dataplane(&desk, &["ping", "laptop", "-c1"])).code == 0);

    // No manager has made this user's VPCUser, and the tokens have no auth_time.
    let file = sandbox::write("job.token", provider.token(json!({})));
    let dave = start_agent(&job, &link, &["--token-file", &file]);
    dave.wait_for_log("joined network red");
    world.cluster.plugin("revoke --user dave@example.com").expect(0, &["have no auth_time … --undo"]);
    sandbox::write("job.token", provider.token(json!({"iat": Utc::now().timestamp() + 5})));
    wait_for_status(&job, false, &["only a token with a later auth_time"]);
    let _manager = world.manager(&[]);
    world.cluster.plugin("users").expect(0, &["dave@example.com … are revoked"]);
    world.cluster.plugin("revoke --user dave@example.com --undo").expect(0, &["is no longer revoked"]);
    wait_for_status(&job, true, &["user dave@example.com", "put a new token into"]);

    let line =
        "connect red --state-dir visits --userspace --forward 8080=web.member.red.vpc.internal:80 -- --name visitor";
    let connect = Process::start("connect", &mut world.cluster.plugin_command(line));
    assert_eq!(world.tunnel_of("visitor")["spec"]["identity"]["user"], "admin");
    world.cluster.plugin("users").expect(0, &["✓ admin", "visitor.red- … connected"]);
    world.cluster.plugin("revoke --user admin").expect(0, &["TunnelNode red- … is deleted", "1 member disconnected"]);
    connect.wait_for_log("is deleted");
    wait::until_eq(0, || world.list(NODE, "").len());
    conversation.wait_for_rounds(2);
}
