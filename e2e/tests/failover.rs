//! Tests which relays an agent uses, and what happens when one is lost.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    api::{LEASE, RELAY, TUNNEL, text},
    fleet::Fleet,
    host::Host,
    member::Member,
    traffic::Transfer,
    wait,
    world::World,
};

pub fn a_transfer_arrives_intact_through_a_kill_a_blackhole_and_a_rolling_restart() {
    let world = World::start();
    let (_manager, mut fleet) = (world.manager(&[]), Fleet::start(&world, 3));
    let (red, [a, b]) = (world.network("red", json!({})), ["a", "b"].map(Host::new));
    let agents = [&a, &b].map(|host| red.join(host, &[]));
    let addresses = world.addresses_of("b");
    fleet.settle(&agents);
    let transfer = Transfer::start(&a, &b, addresses[1]);

    let victim = fleet.busiest(|| transfer.wait_for_progress());
    fleet.kill(victim);
    transfer.wait_for_progress();
    fleet.start_again(victim);
    fleet.settle(&agents);

    fleet.blackhole(fleet.busiest(|| transfer.wait_for_progress()));
    transfer.wait_for_progress();
    fleet.close_blackhole();

    for number in 1..=3 {
        fleet.settle(&agents);
        fleet.drain(number);
        let overdue = fleet.relays[number - 1].process.lines_with("--drain-timeout is over");
        assert!(overdue.is_empty(), "the agents did not leave: {overdue:?}");
        fleet.start_again(number);
    }
    transfer.finish();
    assert_eq!(world.addresses_of("b"), addresses);
    assert!(agents.iter().all(|agent| agent.process.lines_with("joined network").len() == 1), "one had no relay");
}

pub fn over_the_websocket_too_a_transfer_outlives_a_blackholed_relay() {
    let world = World::start();
    let (_manager, fleet) = (world.manager(&[]), Fleet::start(&world, 2));
    let (red, [a, b]) = (world.network("red", json!({})), ["a", "b"].map(Host::new));
    [&a, &b].into_iter().for_each(|host| host.block("udp", "6081-6082"));
    let agents = [&a, &b].map(|host| red.join(host, &[]));
    fleet.settle(&agents);
    let transfer = Transfer::start(&a, &b, world.addresses_of("b")[0]);
    fleet.blackhole(fleet.busiest(|| transfer.wait_for_progress()));
    transfer.finish();
}

pub fn members_talk_through_a_third_relay_and_else_at_the_one_that_both_reach() {
    let world = World::start();
    let (_manager, fleet) = (world.manager(&[]), Fleet::start(&world, 3));
    let (red, [a, b]) = (world.network("red", json!({})), ["a", "b"].map(Host::new));
    let reach_only = |host: &Host, ports: &str| {
        let rule = format!("meta l4proto {{ tcp, udp }} th dport 6081-6083 th dport != {{ {ports} }} reject");
        host.nft(&format!(
            "flush ruleset\ntable inet reach {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}"
        ));
    };
    reach_only(&a, "6081");
    reach_only(&b, "6083");
    fleet.cut_link(1, 3);
    let _agents = [red.join(&a, &[]), red.join(&b, &["--relay=192.0.2.1:6083"])];
    let transfer = Transfer::start(&a, &b, world.addresses_of("b")[1]);
    transfer.wait_for_progress();
    fleet.relays[0].process.wait_for_log("linked to relay relay-3 through relay-2");

    // The members keep the relays that they use, which now reach no other.
    fleet.cut_link(1, 2);
    fleet.cut_link(2, 3);
    reach_only(&a, "6081, 6082");
    reach_only(&b, "6082, 6083");
    transfer.wait_for_progress();
    transfer.finish();
}

pub fn from_one_far_address_an_agent_finds_the_two_nearest_relays() {
    let world = World::start();
    let (_manager, _fleet) = (world.manager(&[]), Fleet::start(&world, 4));
    let (red, host) = (world.network("red", json!({})), Host::new("a"));
    // Dropping the first SYN of each connection adds a second to the latency of two relays.
    host.nft(
        "table inet far {
            set seen { type inet_service; flags dynamic; }
            chain out {
                type filter hook output priority 0;
                tcp dport { 6081, 6083 } tcp flags syn tcp sport != @seen add @seen { tcp sport } drop
            }
        }",
    );
    let _agent = red.join(&host, &[]);
    let relays = || world.list(TUNNEL, "").iter().map(|tunnel| text(&tunnel["spec"]["relayRef"]["name"])).collect();
    wait::until_eq::<BTreeSet<_>, _>(BTreeSet::from(["relay-2", "relay-4"].map(str::to_owned)), relays);
}

pub fn a_draining_relay_turns_unready_then_asks_its_members_to_move_and_gives_up_its_lease_last() {
    let world = World::start();
    let (_manager, mut first) = (world.manager(&[]), world.relay("relay-1", &["--drain-timeout=5m"]));
    let (_second, red) = (world.numbered_relay(2), world.network("red", json!({})));
    let (mut member, _udp) = Member::up(&red, "slow", 1);
    while member.expect("relays")["relays"].as_array().unwrap().len() < 2 {}
    let leases = world.names(LEASE, "");

    first.process.signal(Signal::SIGTERM);
    member.expect("drain");
    assert_eq!(world.get(RELAY, "relay-1")["spec"]["draining"], true);
    world.wait_for_condition(RELAY, "relay-1", "Ready", "False/Draining");
    assert!(first.probe("/readyz").starts_with("503 "));
    assert_eq!(first.probe("/readyz?exclude=shutdown"), "200 ok\n");
    assert_eq!((world.names(LEASE, ""), world.names(TUNNEL, "").len()), (leases, 1));

    drop(member);
    assert!(first.process.exit_status().success());
    assert_eq!((world.names(LEASE, "").len(), world.names(TUNNEL, "").len()), (1, 0));
}
