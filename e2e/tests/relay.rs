//! Tests the relay's objects, and whom it admits.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    api::{CLAIM, LEASE, NAMESPACE, NETWORK, RELAY, SECRET, SERVICE, TUNNEL, text},
    conversation::Conversation,
    host::Host,
    member::Member,
    process::try_run,
    traffic::{self, Transfer},
    wait,
    world::{RELAY_ADDRESS, World, start_relay},
};

pub fn it_writes_its_objects_restores_them_and_takes_them_along() {
    let (world, _manager, mut relay) = World::running();
    let red = world.network("red", json!({}));
    let (a, b) = (Host::new("a"), Host::new("b"));
    let (_a, mut agent) = (red.join(&a, &["--label=app=web", "--route=10.1.0.0/16"]), red.join(&b, &[]));
    let tunnel = world.tunnel_of("a");
    let (name, labels) = (text(&tunnel["metadata"]["name"]), &tunnel["metadata"]["labels"]);
    assert_eq!(
        [&labels["app"], &labels["vpc.apoxy.dev/network"], &labels["vpc.apoxy.dev/relay"]],
        ["web", "red", "relay-1"]
    );
    assert_eq!(tunnel["spec"]["identity"], json!({"kind": "NetworkToken", "issuer": "red", "name": "a"}));
    assert_eq!(tunnel["status"]["advertisedRoutes"], json!(["10.1.0.0/16"]));
    let claims = world.list(CLAIM, "");
    let claim =
        claims.iter().find(|claim| claim["spec"]["holder"]["name"] == labels["vpc.apoxy.dev/agent-instance"]).unwrap();

    let transfer = Transfer::start(&b, &a, world.addresses_of("a")[1]);
    for (kind, name) in [
        (TUNNEL, name.as_str()),
        (CLAIM, &text(&claim["metadata"]["name"])),
        (RELAY, "relay-1"),
        (LEASE, "relay-relay-1"),
    ] {
        let uid = || world.get(kind, name)["metadata"]["uid"].take();
        let lost = uid();
        world.delete(kind, name);
        wait::until(&format!("{name} to come back"), || !uid().is_null() && uid() != lost);
    }
    world.wait_for_condition(RELAY, "relay-1", "Ready", "True/LeaseRenewed");
    for member in ["a", "b"] {
        world.tunnel_of(member);
    }
    // While the relay is paused, the manager collects all of its objects at once.
    relay.process.signal(Signal::SIGSTOP);
    world.delete(LEASE, "relay-relay-1");
    wait::until("the collection", || world.list(TUNNEL, "").is_empty() && !world.exists(RELAY, "relay-1"));
    relay.process.signal(Signal::SIGCONT);
    world.wait_for_condition(RELAY, "relay-1", "Ready", "True/LeaseRenewed");
    assert_eq!(world.tunnel_of("a")["status"], tunnel["status"]);
    world.patch(TUNNEL, &name, json!({"metadata": {"labels": {"app": "db", "vpc.apoxy.dev/relay": null}}}));
    wait::until_eq(labels.clone(), || world.get(TUNNEL, &name)["metadata"]["labels"].take());
    transfer.finish();

    world.tunnel_of("b");
    agent.process.kill();
    wait::until_eq(vec![name], || world.names(TUNNEL, ""));
    relay.process.terminate();
    assert_eq!([TUNNEL, RELAY, LEASE].map(|kind| world.list(kind, "").len()), [0, 0, 0]);
}

pub fn a_restart_updates_its_relay_and_members_return_with_their_connections() {
    let (world, _manager, mut relay) = World::running();
    let red = world.network("red", json!({}));
    let (a, b) = (Host::new("a"), Host::new("b"));
    let _agents = [red.join(&a, &[]), red.join(&b, &[])];
    let transfer = Transfer::start(&a, &b, world.addresses_of("b")[0]);
    transfer.wait_for_progress();
    world.tunnel_of("a");
    let stale = world.names(TUNNEL, "");

    relay.process.kill();
    let addresses = ["192.0.2.1:9", RELAY_ADDRESS];
    let _relay = world.relay("relay-1", &["--advertise", &addresses.join(",")]);
    assert_eq!(
        world.wait_for_condition(RELAY, "relay-1", "Ready", "True/LeaseRenewed")["spec"]["addresses"],
        json!(addresses)
    );
    transfer.finish();
    wait::until("new Tunnels in place of the old", || {
        let names = world.names(TUNNEL, "");
        names.len() == 2 && names.iter().all(|name| !stale.contains(name))
    });
}

pub fn of_two_with_one_name_the_older_stands_down_and_sends_its_members_on() {
    let world = World::start();
    let often = "--lease-renew-interval=1s";
    let (_manager, older) = (world.manager(&[]), world.relay("twin", &[often]));
    let (red, [a, b]) = (world.network("red", json!({})), ["a", "b"].map(Host::new));
    let _agents = [red.join(&a, &[]), red.join(&b, &[])];
    let conversation = Conversation::start(&a, &b, world.addresses_of("b")[0]);
    let mut newer = world.relay("twin", &[often, "--listen=:6082", "--advertise=192.0.2.1:6082"]);
    older.process.wait_for_log("another relay runs as twin: give each its own --name");
    let address = || world.get(RELAY, "twin")["spec"]["addresses"][0].take();
    wait::until_eq("192.0.2.1:6082", address);
    wait::until("the older to turn unready", || older.probe("/readyz").starts_with("503 "));
    wait::until_eq([0, 2], || [&older, &newer].map(|relay| relay.metric("vpc_relay_members")));
    conversation.wait_for_rounds(2);
    assert_eq!(world.addresses_of("a").len(), 2);
    newer.process.kill();
    wait::until_eq(RELAY_ADDRESS, address);

    let mut crowded = start_relay(&world.cluster.kubeconfig, "crowded", &[]);
    assert_eq!(crowded.process.exit_status().code(), Some(1));
    crowded.process.wait_for_log("cannot listen on :6081; choose another --listen");
}

pub fn its_network_selector_decides_who_joins_and_who_stays() {
    let world = World::start();
    let (_manager, _relay) = (world.manager(&[]), world.relay("relay-1", &["--network-selector=tier in (edge)"]));
    assert_eq!(
        world.get(RELAY, "relay-1")["spec"]["networkSelector"]["matchExpressions"][0]["values"],
        json!(["edge"])
    );
    let (red, host) = (world.network("red", json!({})), Host::new("a"));
    let agent = red.start_agent(&host, &[]);
    agent.process.wait_for_log("this relay does not serve network red");
    assert!(world.list(TUNNEL, "").is_empty());
    world.patch(NETWORK, "red", json!({"metadata": {"labels": {"tier": "edge"}}}));
    world.tunnel_of("a");
    world.patch(NETWORK, "red", json!({"metadata": {"labels": {"tier": "core"}}}));
    wait::until_eq(0, || world.list(TUNNEL, "").len());
}

pub fn revoking_the_token_or_deleting_the_network_ends_its_members_traffic() {
    let (world, _manager, relay) = World::running();
    let (red, blue) = (world.network("red", json!({})), world.network("blue", json!({})));
    let hosts = ["a", "b", "c", "d"].map(Host::new);
    let [a, b, c, d] = &hosts;
    let agents = [red.join(a, &[]), red.join(b, &[]), blue.join(c, &[]), blue.join(d, &[])];
    let bystander = Transfer::start(c, d, world.addresses_of("d")[1]);
    let (sender, receiver) = (traffic::udp_socket(a, ([0; 4], 0)), traffic::udp_socket(b, ([0; 4], 7000)));
    sender.connect((world.addresses_of("b")[1], 7000)).unwrap();

    type Step<'a> = &'a dyn Fn();
    let revocations: [(Step, Step); 3] = [
        (&|| world.delete(SECRET, "vpc-network-red"), &|| ()),
        (&|| world.patch(NETWORK, "red", json!({"spec": {"networkToken": {"enabled": false}}})), &|| {
            wait::until("the Secret to go", || !world.exists(SECRET, "vpc-network-red"));
            world.patch(NETWORK, "red", json!({"spec": {"networkToken": {"enabled": true}}}));
        }),
        (&|| world.delete(NETWORK, "red"), &|| world.create(NETWORK, "red", json!({}))),
    ];
    let mut token = red.token;
    for (revoke, undo) in revocations {
        revoke();
        wait::until_eq(2, || relay.metric("vpc_relay_members"));
        wait::until_eq(0, || world.list(TUNNEL, "vpc.apoxy.dev/network=red").len());
        wait::until_eq([0, 0], || {
            [0, 1].map(|n| agents[n].metric("vpc_agent_connected") + agents[n].metric("vpc_agent_peers"))
        });
        const DROPPED: &str = r#"vpc_agent_dropped_packets_total{reason="no_relay"}"#;
        let dropped = agents[0].metric(DROPPED);
        sender.send(b"while revoked").unwrap();
        agents[0].wait_for_metric(DROPPED, dropped + 1);

        // The agents find the new token in the same file, and get their addresses back.
        undo();
        let rotated = world.credential("red").token;
        assert_ne!(std::mem::replace(&mut token, rotated), token);
        for name in ["a", "b"] {
            world.tunnel_of(name);
        }
        sender.send(b"admitted again").unwrap();
        assert_eq!(traffic::receive(&receiver).0, "admitted again");
    }
    bystander.finish();
}

pub fn addresses_per_credential_are_limited_and_freed_after_the_quarantine() {
    let world = World::start();
    let (_manager, _relay) =
        (world.manager(&["--claim-quarantine=2s"]), world.relay("relay-1", &["--max-claims-per-credential=2"]));
    let (red, blue) = (world.network("red", json!({})), world.network("blue", json!({})));
    let (stays, leaves) = (Member::up(&red, "stays", 1).0, Member::up(&red, "leaves", 2).0);
    let kept = format!("-index-{}", stays.index);

    let (reason, message) = Member::connect(&red, "third", 3).join().unwrap_err();
    assert!(reason == "LimitReached" && message.contains("limit of 2 addresses"), "{message}");
    Member::up(&blue, "elsewhere", 3);

    let uid = || {
        world.list(CLAIM, "").into_iter().find(|c| text(&c["metadata"]["name"]).ends_with(&kept)).unwrap()["metadata"]["uid"].take()
    };
    let before = uid();
    drop(leaves);
    Member::up(&red, "third", 3);
    assert_eq!(uid(), before);
}

pub fn a_network_made_again_with_a_smaller_range_gives_its_members_new_addresses() {
    let (world, _manager, _relay) = World::running();
    let (old, _) = Member::up(&world.network("red", json!({})), "m", 1);
    assert!(old.index > 255);
    world.delete(NETWORK, "red");
    let (new, _) = Member::up(&world.network("red", json!({"ipv4CIDR": "10.9.0.0/24"})), "m", 1);
    assert!(new.index < 255);
}

pub fn a_damaged_ca_does_not_stop_a_revocation() {
    let (world, manager, _relay) = World::running();
    let (mut member, _) = Member::up(&world.network("red", json!({})), "m", 1);
    world.patch(SECRET, "vpc-ca", json!({"stringData": {"ca.crt": "damaged"}}));
    manager.process.wait_for_log("Secret vpc-ca is damaged: restore it, or delete it");
    world.delete(SECRET, "vpc-network-red");
    member.expect("refused");
    world.wait_for_condition(NETWORK, "red", "Ready", "False/CredentialUnavailable");
    world.delete(SECRET, "vpc-ca");
    // An agent tries again, since the relay may get its new certificate after the network has the new CA.
    world.credential("red").join(&Host::new("next"), &[]);
}

pub fn a_finalizer_keeps_neither_a_deleted_services_name_nor_a_deleted_networks_members() {
    let (world, _manager, _relay) = World::running();
    let (mut member, _) = Member::up(&world.network("red", json!({})), "m", 1);
    world.service("web", "red", "web");
    member.expect("service");
    for (kind, name, message) in [(SERVICE, "web", "serviceGone"), (NETWORK, "red", "refused")] {
        world.patch(kind, name, json!({"metadata": {"finalizers": ["example.com/keep"]}}));
        world.delete(kind, name);
        member.expect(message);
    }
}

pub fn its_account_can_read_no_secret_but_its_certificate() {
    let (world, _manager, _relay) = World::running();
    world.network("red", json!({}));
    let kubeconfig = world.cluster.kubeconfig_of("vpc-relay");
    let list = |selector: &str| {
        try_run(&mut world.cluster.kubectl_command(&[
            "--kubeconfig",
            &kubeconfig,
            "-n",
            NAMESPACE,
            "get",
            "secrets",
            "--field-selector",
            selector,
        ]))
    };
    assert!(list("metadata.name=vpc-relay-tls").unwrap().contains("vpc-relay-tls"));
    for selector in ["", "metadata.name=vpc-ca", "metadata.name=vpc-signing-keys", "metadata.name=vpc-network-red"] {
        assert!(list(selector).unwrap_err().contains("Forbidden"));
    }
}
