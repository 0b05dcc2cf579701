//! Tests relays whose addresses change. The `pods` module moves real relays between nodes.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{
    api::{NODE, RELAY, items, text},
    fleet::Fleet,
    host::{self, Host},
    plugin::Answer,
    sandbox::scratch,
    wait,
    world::{DATAPLANE, Role, World},
};

const ADMITTED: &str = r#"vpc_agent_joins_total{result="Admitted"}"#;

fn ask(host: &Host, line: &str) -> Answer {
    let state = scratch().join(format!("state-{}", host.name));
    Answer::of(host.command(DATAPLANE).env("VPC_STATE_DIR", state).args(line.split(' ')))
}

/// Returns the relay addresses of the agent's control connections, sorted.
pub fn dialled(host: &Host) -> Vec<String> {
    let status: Value = serde_json::from_str(&ask(host, "status -o json").output).unwrap_or_default();
    let mut addresses: Vec<_> = items(&status["relays"]).iter().map(|relay| text(&relay["address"])).collect();
    addresses.sort();
    addresses
}

pub fn an_agent_returns_through_any_relay_that_it_has_learned_of_even_after_a_restart() {
    let world = World::start();
    let (_manager, mut fleet) = (world.manager(&[]), Fleet::start(&world, 2));
    let (red, host) = (world.network("red", json!({})), Host::new("a"));
    let file = scratch().join("state-a/relays.json");
    let stored = |port| fs::read_to_string(&file).is_ok_and(|text| text.contains(&format!("192.0.2.1:{port}")));
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(&file, "damaged").unwrap();
    let mut agent = red.join(&host, &[]);
    wait::until("the second relay to be stored", || stored(6082));

    // The agent's only --relay address stops answering permanently, like a node port whose relay has left.
    agent.process.kill();
    fleet.drain(1);
    fleet.blackhole(1);
    let agent = red.join(&host, &[]);
    assert_eq!(dialled(&host), ["192.0.2.1:6082"]);

    // A relay comes back at an address that was no longer in the agent's latest list.
    let mut third = world.numbered_relay(3);
    wait::until_eq(["192.0.2.1:6082", "192.0.2.1:6083"], || dialled(&host));
    fleet.drain(2);
    third.process.kill();
    agent.process.wait_for_log("cannot join through the other addresses that relays have had");
    fleet.start_again(2);
    wait::until_eq(["192.0.2.1:6082"], || dialled(&host));
    assert!([6081, 6082, 6083].into_iter().all(stored));
}

pub fn an_agent_leaves_a_shared_address_for_the_relays_own_and_stays_if_a_firewall_hides_that() {
    let world = World::start();
    let _manager = world.manager(&[]);
    let _relays = [1, 2].map(|number| {
        let (listen, advertise) = (format!("--listen=:608{number}"), format!("--advertise=192.0.2.1:608{number}"));
        let relay = world.relay(&format!("relay-{number}"), &[&listen, &advertise, "--shared-port=30060"]);
        world.wait_for_condition(RELAY, &format!("relay-{number}"), "Ready", "True/LeaseRenewed");
        relay
    });
    world.cluster.plugin("doctor").expect(0, &["shared address 192.0.2.1:30060 … may lose the relays"]);
    host::nft(
        "table ip shared {
            chain in { type nat hook prerouting priority -100; tcp dport 30060 dnat to 192.0.2.1:6082; }
            chain own { type nat hook output priority -100; tcp dport 30060 dnat to 192.0.2.1:6082; }
        }",
    );
    world.cluster.plugin("doctor").expect(0, &["shared address 192.0.2.1:30060 answers"]);
    let red = world.network("red", json!({}));
    world.node("machines", "red", json!({}));
    let all = json!(["192.0.2.1:30060", "192.0.2.1:6081", "192.0.2.1:6082"]);
    wait::until_eq(all, || world.get(NODE, "machines")["status"]["addresses"].take());
    let handed_out = "--join=vpc://192.0.2.1:6081,192.0.2.1:30060,192.0.2.1:6082/red/";
    world.cluster.plugin("join red").expect(0, &[handed_out]);

    let [open, walled] = ["open", "walled"].map(Host::new);
    walled.block("tcp", "6082");
    let agents = [&open, &walled].map(|host| red.join(host, &["--relay=192.0.2.1:30060"]));
    agents.iter().for_each(|agent| agent.wait_for_metric(ADMITTED, 3));
    wait::until_eq(["192.0.2.1:6081", "192.0.2.1:6082"], || dialled(&open));
    // The ping lasts longer than the agent would take to disconnect again.
    ask(&walled, "ping open --count 4 --interval 600ms").expect(0, &["✓ open.member"]);
    assert_eq!(dialled(&walled), ["192.0.2.1:30060", "192.0.2.1:6081"]);
    let joins = |agent: &Role| (agent.metric(ADMITTED), agent.process.lines_with("joined network").len());
    assert_eq!(agents.each_ref().map(joins), [(3, 1); 2]);
}
