//! Tests the loss of parts of the system, and of the whole cluster.

mod restore;

use serde_json::{Value, json};

pub use self::restore::*;
use crate::{
    harness::{
        api::{CLAIM, NETWORK, NODE, SECRET, SERVICE, text},
        conversation::Conversation,
        host::Host,
        traffic, wait,
        world::World,
    },
    soak::{self, Plan},
};

/// Runs eight steps, which with this seed cause every kind of fault once.
pub fn a_seeded_run_of_changes_and_faults_loses_nothing() {
    soak::run(&Plan { seed: 1, steps: 8, longest_fault: soak::BRIEF });
}

pub fn a_backup_in_an_empty_cluster_gives_the_same_addresses_and_tokens_and_machines_return_untouched() {
    let (world, manager, relay) = World::running();
    // Deleting `gap` frees a lower ID, so red would get a different ID if it were assigned one again.
    world.network("gap", json!({}));
    let red = world.network("red", json!({}));
    world.delete(NETWORK, "gap");
    let spec =
        json!({"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}}, "ports": [{"port": 80}]});
    world.create(SERVICE, "web", json!({"spec": spec}));
    let [machine, server] = ["machine", "server"].map(Host::new);
    traffic::serve_pages(&server);
    let enrolled = world.node("vm", "red", json!({}));
    let agents = [enrolled.join(&machine, &[]), red.join(&server, &["--label=app=web"])];
    let page = || machine.fetch("http://web.red.vpc.internal/");
    wait::until_eq(Ok("hello from server\n".to_owned()), page);
    let conversation = Conversation::start(&machine, &server, world.addresses_of("server")[0]);
    let lasting = |world: &World| {
        let (credential, addresses) = (world.credential("red"), ["machine", "server"].map(|it| world.addresses_of(it)));
        let vips = wait::until_some("the VIPs", || world.get(SERVICE, "web")["status"].get("vips").cloned());
        json!([world.get(NETWORK, "red")["status"]["overlayCIDR"], credential.token, credential.ca, addresses, vips])
    };
    let (before, uid) = (lasting(&world), world.get(NODE, "vm")["metadata"]["uid"].take());

    let label = "vpc.apoxy.dev/backup";
    let backup = [(NETWORK, ""), (SERVICE, ""), (NODE, ""), (SECRET, label), (CLAIM, label)]
        .map(|(kind, selector)| (kind, world.list(kind, selector)));
    drop((manager, relay));
    let world = world.with_new_cluster();
    for (kind, objects) in backup {
        assert!(world.names(kind, label).is_empty() && !objects.is_empty());
        for mut object in objects {
            object.as_object_mut().unwrap().remove("status");
            ["uid", "resourceVersion", "managedFields"].iter().for_each(|key| object["metadata"][key] = Value::Null);
            world.create(kind, &text(&object["metadata"]["name"]), object);
        }
    }
    assert_ne!(world.get(NODE, "vm")["metadata"]["uid"], uid);

    // As in the manual, the relay starts first. Its refusals must not make the members drop their connections.
    let _relay = world.relay("relay-1", &[]);
    agents.iter().for_each(|agent| drop(agent.process.wait_for_log("vpc-manager has yet to set")));
    let _manager = world.manager(&[]);
    assert_eq!(lasting(&world), before);
    world.wait_for_condition(NODE, "vm", "Connected", "True/AgentsConnected");
    wait::until_eq(Ok("hello from server\n".to_owned()), page);
    conversation.wait_for_rounds(2);
}
