//! Tests VPCNetworkReconciler, and the garbage collection of what deleted networks leave behind.

use std::{collections::BTreeSet, thread, time::Instant};

use serde_json::json;

use crate::harness::{
    api::{CLAIM, NETWORK, SECRET, condition, text},
    wait,
    world::World,
};

fn prefix(id: u32) -> String {
    format!("fd61:706f:7879:0:{id:x}00::/72")
}

fn prefix_of(world: &World, name: &str) -> String {
    text(&world.wait_for_condition(NETWORK, name, "Ready", "True/Provisioned")["status"]["overlayCIDR"])
}

pub fn each_gets_the_lowest_free_id_and_a_token_once() {
    let world = World::start();
    let mut manager = world.manager(&[]);
    let (red, blue) = (world.network("red", json!({})), world.network("blue", json!({})));
    assert_eq!([prefix_of(&world, "red"), prefix_of(&world, "blue")], [prefix(1), prefix(2)]);
    assert_eq!(red.token.len(), 43);
    assert_ne!(red.token, blue.token);
    assert!(!world.get(NETWORK, "red").to_string().contains(&red.token));
    for object in [world.get(SECRET, "vpc-network-red"), world.get(CLAIM, "network-1")] {
        assert_eq!(object["metadata"]["labels"]["vpc.apoxy.dev/backup"], "true");
        assert!(object["metadata"]["ownerReferences"].is_null());
    }
    world.wait_for_event("red", "Provisioned");

    world.delete(CLAIM, "network-2");
    wait::until_eq("blue", || world.get(CLAIM, "network-2")["spec"]["holder"]["name"].take());

    manager.process.terminate();
    let _manager = world.manager(&["--credentials-in-status", "--overlay-prefix=fd00:1::/48", "--dns-zone=corp.test"]);
    wait::until_eq(red.token.as_str(), || world.get(NETWORK, "red")["status"]["credentials"]["token"].take());
    assert_eq!(world.get(NETWORK, "red")["status"]["domain"], "red.corp.test");
    world.network("green", json!({}));
    assert_eq!([prefix_of(&world, "red"), prefix_of(&world, "green")], [prefix(1), "fd00:1:0:0:300::/72".to_owned()]);
}

pub fn a_prefix_in_status_is_adopted_unless_it_is_taken_or_malformed() {
    let world = World::start();
    let with_prefix = |prefix: &str| json!({"status": {"overlayCIDR": prefix}});
    world.create(NETWORK, "a-new", json!({}));
    world.create(NETWORK, "z-old", with_prefix(&prefix(1)));
    world.create(NETWORK, "malformed", with_prefix("fd61::/64"));
    let _manager = world.manager(&[]);
    assert_eq!([prefix_of(&world, "z-old"), prefix_of(&world, "a-new")], [prefix(1), prefix(2)]);
    assert_eq!(world.get(CLAIM, "network-1")["spec"]["holder"]["name"], "z-old");
    let malformed = world.wait_for_condition(NETWORK, "malformed", "Ready", "False/InvalidOverlayCIDR");
    assert_eq!(malformed["status"]["overlayCIDR"], "fd61::/64");

    world.patch_status(NETWORK, "malformed", json!({"overlayCIDR": prefix(1)}));
    world.wait_for_condition(NETWORK, "malformed", "Ready", "False/OverlayConflict");
    world.delete(NETWORK, "z-old");
    assert_eq!(prefix_of(&world, "malformed"), prefix(1));
}

pub fn two_hundred_get_distinct_ids_though_the_manager_is_killed_midway() {
    let world = World::start();
    let mut manager = world.manager(&[]);
    let ready = || {
        world.list(NETWORK, "").into_iter().filter(|n| condition(n, "Ready") == "True/Provisioned").collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        scope.spawn(|| world.create_all(NETWORK, (0..200).map(|n| (format!("net-{n}"), json!({})))));
        wait::until("some IDs to be claimed", || world.exists(CLAIM, "network-30"));
        manager.process.kill();
    });
    let before = ready();
    assert!((1..200).contains(&before.len()), "the kill was not midway: {} were ready", before.len());

    let _manager = world.manager(&[]);
    wait::until_eq(200, || ready().len());
    let after = ready();
    let prefixes: BTreeSet<_> = after.iter().map(|network| text(&network["status"]["overlayCIDR"])).collect();
    assert_eq!(prefixes, (1..=200).map(prefix).collect());
    assert!(before.iter().all(|network| after.contains(network)), "a provisioned network has changed");
    assert_eq!(world.list(CLAIM, "").len(), 200);
}

pub fn deleting_one_revokes_its_token_at_once_and_frees_its_id_after_the_quarantine() {
    let world = World::start();
    let mut manager = world.manager(&[]);
    let first = world.network("red", json!({}));
    world.delete(NETWORK, "red");
    wait::until("the Secret to go", || !world.exists(SECRET, "vpc-network-red"));
    world.network("blue", json!({}));
    let second = world.network("red", json!({}));
    assert_eq!([prefix_of(&world, "red"), prefix_of(&world, "blue")], [prefix(1), prefix(2)]);
    assert_ne!(second.token, first.token);

    // A recreated network also gets a new token if no manager saw the deletion.
    manager.process.terminate();
    world.delete(NETWORK, "red");
    world.create(NETWORK, "red", json!({}));
    let _manager = world.manager(&["--claim-quarantine=2s"]);
    assert_ne!(world.credential("red").token, second.token);

    let deleted = Instant::now();
    world.delete(NETWORK, "red");
    wait::until("the claim to go", || !world.exists(CLAIM, "network-1"));
    assert!(deleted.elapsed().as_secs_f64() > 1.5);
    world.network("green", json!({}));
    assert_eq!([prefix_of(&world, "green"), prefix_of(&world, "blue")], [prefix(1), prefix(2)]);
}

pub fn a_restore_with_new_uids_and_no_status_gives_the_same_id_and_token() {
    let world = World::start();
    let mut manager = world.manager(&[]);
    world.network("gone", json!({}));
    let before = world.network("red", json!({}));
    manager.process.terminate();

    world.delete(NETWORK, "gone");
    [NETWORK, SECRET, CLAIM].into_iter().for_each(|kind| world.restore(kind));
    let _manager = world.manager(&["--claim-quarantine=1s"]);
    let after = world.credential("red");
    assert_eq!((prefix_of(&world, "red"), after.token, after.ca), (prefix(2), before.token, before.ca));
    wait::until("the orphans to be swept", || {
        !world.exists(SECRET, "vpc-network-gone") && !world.exists(CLAIM, "network-1")
    });
}
