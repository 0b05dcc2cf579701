//! Tests TunnelNodes: their tokens, whom the tokens admit, and their garbage collection.

use std::{net::IpAddr, time::Duration};

use chrono::{SecondsFormat, SubsecRound, TimeDelta, Utc};
use serde_json::{Value, json};

use crate::harness::{
    api::{CLAIM, NETWORK, NODE, SECRET, TUNNEL, condition, items, text},
    host::Host,
    member::Member,
    traffic::{self, Transfer, resolve},
    wait,
    world::{Credential, RELAY_ADDRESS, World, secret_text},
};

fn agents(world: &World, node: &str) -> Vec<Value> {
    items(&world.get(NODE, node)["status"]["agents"]).to_vec()
}

fn claims(world: &World, holder_kind: &str) -> Vec<String> {
    let claims = world.list(CLAIM, "").into_iter().filter(|claim| claim["spec"]["holder"]["kind"] == holder_kind);
    claims.map(|claim| text(&claim["metadata"]["name"])).collect()
}

#[track_caller]
fn wait_for_refusal(credential: &Credential, key: u8, changes: &Value, words: &str) {
    wait::until(&format!("a refusal with {words:?}"), || {
        let mut member = Member::connect(credential, "m", key);
        member.request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        member.join().expect_err(words).1.contains(words)
    });
}

pub fn an_agent_joins_within_its_grant_and_shows_in_the_status() {
    let (world, manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let grant = json!({"labels": {"app": "web"}, "allowedLabels": {"tier": ["a"], "note": ["*"]}, "allowedRoutes": ["10.0.0.0/8"]});
    let node = world.node("vm", "red", grant);
    let (vm, laptop) = (Host::new("one"), Host::new("laptop"));
    let _agents = [node.join(&vm, &["--label=tier=a,note=x", "--route=10.1.0.0/16"]), red.join(&laptop, &[])];
    let [ipv6, ipv4] = world.addresses_of("one").try_into().unwrap();
    assert_eq!(
        world.tunnel_of("one")["spec"]["identity"],
        json!({"kind": "TunnelNode", "issuer": "vm", "name": "one"})
    );
    let object = world.wait_for_condition(NODE, "vm", "Connected", "True/AgentsConnected");
    assert_eq!(object["metadata"]["finalizers"], json!(["apiserver.apoxy.dev/finalizer"]));
    wait::until_eq(json!([RELAY_ADDRESS]), || world.get(NODE, "vm")["status"]["addresses"].take());
    let expected = json!([{
        "name": "one", "connectedAt": world.tunnel_of("one")["metadata"]["creationTimestamp"],
        "agentAddress": ipv6, "agentAddresses": [ipv4], "labels": {"app": "web", "note": "x", "tier": "a"},
    }]);
    assert_eq!(object["status"]["agents"], expected);
    traffic::serve_pages(&vm);
    for name in ["vm.node", "one.vm.node"] {
        assert_eq!(laptop.fetch(&format!("http://{name}.red.vpc.internal/")).unwrap(), "hello from one\n");
    }
    assert_eq!(resolve(&laptop, "one.member.red.vpc.internal"), Err("NXDomain".into()));
    assert_eq!(manager.metric(r#"vpc_objects{kind="TunnelNode",state="ready"}"#), 1);
    assert_eq!(manager.metric(r#"vpc_network_ipv4_addresses{network="red",state="claimed"}"#), 2);
    assert!(
        manager.metric(r#"vpc_credential_expiry_timestamp_seconds{kind="TunnelNode"}"#) as i64
            > Utc::now().timestamp() + 47 * 3600
    );

    wait_for_refusal(&node, 1, &json!({"labels": {"tier": "b"}}), "the label tier=b is not allowed");
    wait_for_refusal(&node, 1, &json!({"labels": {"app": "db"}}), "the label app=db is not allowed");
    wait_for_refusal(&node, 1, &json!({"routes": ["172.16.0.0/12"]}), "the route 172.16.0.0/12 is not allowed");
    world.network("blue", json!({}));
    wait_for_refusal(&Credential { network: "blue".into(), ..node }, 1, &json!({}), "is for network red");

    // The member does not need the network's token, and changes to its TunnelNode's grant apply to it.
    world.patch(NETWORK, "red", json!({"spec": {"networkToken": {"enabled": false}}}));
    world.patch(NODE, "vm", json!({"spec": {"labels": {"app": "db"}}}));
    wait::until_eq(1, || world.list(TUNNEL, "app=db").len());
    world.patch(NODE, "vm", json!({"spec": {"allowedRoutes": null}}));
    wait::until_eq(0, || world.list(TUNNEL, "").len());
}

pub fn without_a_network_joins_are_refused_and_a_condition_says_why() {
    let (world, _manager, _relay) = World::running();
    world.network("red", json!({}));
    world.create(NODE, "bare", json!({}));
    world.wait_for_condition(NODE, "bare", "Ready", "False/NoNetwork");
    wait_for_refusal(&world.files("red", "vpc-node-bare"), 1, &json!({}), "set its spec.networkRef");
    world.patch(NODE, "bare", json!({"spec": {"networkRef": {"name": "late"}}}));
    world.wait_for_condition(NODE, "bare", "Ready", "False/NetworkNotFound");
    world.create(NETWORK, "late", json!({}));
    world.wait_for_condition(NODE, "bare", "Ready", "True/Provisioned");
}

pub fn max_agents_counts_enrolled_keys_whose_claims_outlast_the_quarantine() {
    let world = World::start();
    let (_manager, _relay) = (world.manager(&["--claim-quarantine=1s"]), world.relay("relay-1", &[]));
    let red = world.network("red", json!({}));
    let node = world.node("vm", "red", json!({"maxAgents": 1}));
    let index = Member::up(&node, "first", 1).0.index;
    // This member's claim is released later than the first member's would have been.
    Member::up(&red, "passer-by", 9);
    wait::until_eq([format!("network-1-index-{index}")], || claims(&world, "Member"));
    wait_for_refusal(&node, 2, &json!({}), "has enrolled its limit of 1 agents");

    world.patch(NODE, "vm", json!({"spec": {"maxAgents": 2}}));
    let _members = [Member::up(&node, "first", 1), Member::up(&node, "second", 2)];
    wait::until_eq(2, || world.list(TUNNEL, "").len());
    world.patch(NODE, "vm", json!({"spec": {"maxAgents": 1}}));
    wait::until_eq(1, || world.list(TUNNEL, "").len());
    world.delete(NODE, "vm");
    wait::until("all to go", || {
        !world.exists(NODE, "vm") && !world.exists(SECRET, "vpc-node-vm") && claims(&world, "Member").is_empty()
    });
}

pub fn of_keys_that_race_for_one_place_one_stays_enrolled() {
    let world = World::start();
    let (_manager, _relay) = (world.manager(&["--claim-quarantine=1s"]), world.relay("relay-1", &[]));
    world.network("red", json!({}));
    let node = world.node("vm", "red", json!({"maxAgents": 1}));
    wait_for_refusal(&node, 1, &json!({"labels": {"a": "b"}}), "is not allowed");
    let mut members: Vec<_> = (1..=8).map(|key| Member::connect(&node, "m", key)).collect();
    members.iter_mut().for_each(|member| member.send(member.request.clone()));
    let first_messages: Vec<_> = members.iter_mut().map(|member| member.next()["type"].take()).collect();
    assert!(first_messages.contains(&json!("welcome")), "{first_messages:?}");
    wait::until_eq((1, 1), || (claims(&world, "Member").len(), world.list(TUNNEL, "").len()));
}

pub fn after_a_restore_an_enrolled_machine_returns_with_its_old_files() {
    let (world, mut manager, mut relay) = World::running();
    world.network("red", json!({}));
    let node = world.node("vm", "red", json!({}));
    let index = Member::up(&node, "m", 1).0.index;
    relay.process.terminate();
    manager.process.terminate();
    world.patch(NODE, "vm", json!({"metadata": {"finalizers": null}}));
    [NETWORK, NODE, SECRET, CLAIM].into_iter().for_each(|kind| world.restore(kind));

    let _roles = (world.manager(&["--claim-quarantine=1s"]), world.relay("relay-1", &[]));
    world.wait_for_condition(NODE, "vm", "Connected", "False/Disconnected");
    assert_eq!(Member::up(&node, "m", 1).0.index, index);
    // The old token names the old UID, so it enrols nobody else.
    wait_for_refusal(&node, 2, &json!({}), "for no TunnelNode");
    Member::up(&world.files("red", "vpc-node-vm"), "new", 2);
}

pub fn each_way_of_revoking_it_ends_its_traffic_within_two_seconds() {
    let (world, _manager, relay) = World::running();
    world.network("red", json!({}));
    let expire = |name: &str| {
        let time = (Utc::now() + TimeDelta::seconds(2)).trunc_subsecs(0);
        world.patch(NODE, name, json!({"spec": {"expiresAt": time.to_rfc3339_opts(SecondsFormat::Secs, true)}}));
    };
    type Revoke<'a> = &'a dyn Fn(&str);
    let ways: [(&str, Revoke, u64); 3] = [
        ("deleted", &|name| world.delete(NODE, name), 2),
        ("secret", &|name| world.delete(SECRET, &format!("vpc-node-{name}")), 2),
        // The expiry is up to two seconds away.
        ("expired", &expire, 4),
    ];
    for (name, revoke, seconds) in ways {
        let node = world.node(name, "red", json!({}));
        let (mut member, udp) = Member::up(&node, name, 1);
        revoke(name);
        world.assert_within(Duration::from_secs(seconds), name, || {
            assert_eq!(member.expect("refused")["reason"], "Revoked")
        });

        const DROPPED: &str = r#"vpc_relay_dropped_packets_total{reason="unknown_session"}"#;
        let dropped = relay.metric(DROPPED);
        udp.send(&member.bind_request([0; 16])).unwrap();
        relay.wait_for_metric(DROPPED, dropped + 1);
        assert!(Member::connect(&node, name, 1).join().is_err(), "{name}: its enrolled key is still admitted");
    }
    world.wait_for_condition(NODE, "expired", "Ready", "False/Expired");
}

pub fn with_lifetimes_of_seconds_an_agent_stays_and_an_enrolled_one_returns() {
    let world = World::start();
    let lifetimes =
        ["--token-refresh-threshold=8s", "--signing-key-lifetime=4s", "--certificate-lifetime=9s", "--ca-lifetime=24s"];
    let (_manager, relay) = (world.manager(&lifetimes), world.relay("relay-1", &[]));
    world.network("red", json!({}));
    let (a, b) = (Host::new("a"), Host::new("b"));
    let _a = world.node("a", "red", json!({})).join(&a, &[]);
    let first = world.node("b", "red", json!({}));
    let mut agent = first.join(&b, &[]);
    let addresses = world.addresses_of("b");
    let transfer = Transfer::start(&a, &b, addresses[1]);

    let current = |secret, key| secret_text(&world.get(SECRET, secret), key);
    let before = [current("vpc-relay-tls", "tls.crt"), current("vpc-signing-keys", "jwks.json")];
    wait::until("every CA in the agent's file to be retired", || {
        first
            .ca
            .split_inclusive("-----END CERTIFICATE-----")
            .filter(|pem| pem.contains("BEGIN"))
            .all(|pem| !current("vpc-ca", "ca.crt").contains(pem.trim()))
    });
    assert!(current("vpc-relay-tls", "tls.crt") != before[0] && current("vpc-signing-keys", "jwks.json") != before[1]);
    assert_ne!(current("vpc-node-b", "token"), first.token);
    transfer.finish();
    assert_eq!(relay.metric(r#"vpc_relay_joins_total{result="Admitted"}"#), 2);

    // The agent restarts with the same two files: a token that expired long ago, and a CA that has been retired.
    agent.process.terminate();
    let _returned = first.join(&b, &[]);
    assert_eq!(world.addresses_of("b"), addresses);
    let stranger = Credential { ca: current("vpc-ca", "ca.crt"), ..first };
    assert!(Member::connect(&stranger, "m", 1).join().unwrap_err().1.contains("this key is not enrolled"));
}

pub fn entries_that_others_write_get_system_addresses_once_and_lose_them_with_their_place() {
    let world = World::start();
    let mut manager = world.manager(&["--relay-grace-period=1h"]);
    let addresses = |node| {
        wait::until_some("addresses", || {
            let agent = agents(&world, node).pop()?;
            Some(
                [&agent["agentAddress"], &agent["agentAddresses"][0]]
                    .map(|address| text(address).parse::<IpAddr>().ok()),
            )
            .filter(|both| both[0].is_some())
        })
    };
    let add = |node, entry: Value| {
        world.create(NODE, node, json!({}));
        world.patch_status(NODE, node, json!({"agents": [entry]}));
    };
    add("first", json!({"name": "x", "privateAddress": "10.0.0.1"}));
    let first = addresses("first");
    let within =
        |range: &str, address: Option<IpAddr>| range.parse::<ipnet::IpNet>().unwrap().contains(&address.unwrap());
    assert!(
        within("fd61:706f:7879::/80", first[0])
            && !within("fd61:706f:7879::/96", first[0])
            && within("100.64.0.0/10", first[1])
    );
    assert_eq!(agents(&world, "first")[0]["privateAddress"], "10.0.0.1");

    // A restarted manager still knows every assigned address, so a copied address is not assigned twice.
    manager.process.terminate();
    add("copy", agents(&world, "first").remove(0));
    let mut manager = world.manager(&["--relay-grace-period=1h"]);
    wait::until("the copy to get addresses of its own", || {
        addresses("copy").iter().all(|address| !first.contains(address))
    });
    assert_eq!((addresses("first"), claims(&world, "TunnelNodeAgent").len()), (first, 2));
    world.delete(NODE, "copy");
    wait::until_eq(1, || claims(&world, "TunnelNodeAgent").len());

    manager.process.terminate();
    let _manager = world.manager(&["--relay-grace-period=1s"]);
    wait::until("the entry and its claim to go", || {
        agents(&world, "first").is_empty() && claims(&world, "TunnelNodeAgent").is_empty()
    });
}

pub fn with_a_ttl_it_goes_after_its_agents_or_its_network_unless_it_never_connected() {
    let world = World::start();
    let (_manager, _relay) = (world.manager(&["--relay-grace-period=1s"]), world.relay("relay-1", &[]));
    let ttl = json!({"ttlAfterDisconnect": "1s"});
    for network in ["red", "blue"] {
        world.network(network, json!({}));
    }
    world.node("unused", "blue", ttl.clone());
    let join = |name, network, spec: &Value, key| {
        let member = Member::up(&world.node(name, network, spec.clone()), name, key);
        world.wait_for_condition(NODE, name, "Connected", "True/AgentsConnected");
        member
    };
    let _staying = [join("connected", "red", &ttl, 1), join("homeless", "blue", &ttl, 2)];
    drop([join("left", "red", &ttl, 3), join("lasting", "red", &json!({}), 4)]);
    world.delete(NETWORK, "blue");
    wait::until_eq(["connected", "lasting", "unused"], || world.names(NODE, ""));
    wait::until_eq(0, || agents(&world, "lasting").len());
    assert_eq!(condition(&world.get(NODE, "lasting"), "Connected"), "False/Disconnected");
    assert_eq!(condition(&world.get(NODE, "unused"), "Ready"), "False/NetworkNotFound");
}
