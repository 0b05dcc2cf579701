//! Tests two agents that have the same key.

use std::{
    fs,
    net::{IpAddr, TcpStream},
};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    api::{CLAIM, TUNNEL},
    fleet::Fleet,
    host::Host,
    internet::GLANCE,
    lan,
    sandbox::scratch,
    wait::{self, TIMEOUT},
    world::{Role, World},
};

const REFUSALS: &str = r#"vpc_agent_joins_total{result="Duplicate"}"#;

pub fn the_first_keeps_its_address_while_it_lives_and_a_restart_is_not_refused() {
    let world = World::start();
    let (_manager, mut fleet) = (world.manager(&[]), Fleet::start(&world, 2));
    let (red, [original, clone, client]) =
        (world.network("red", json!({})), ["original", "clone", "client"].map(Host::new));
    // The original reaches only the first relay, so the second relay must ask the first about it.
    original.block("{ tcp, udp }", "6082");
    let (mut first, _client) = (red.join(&original, &[]), red.join(&client, &[]));
    let address: IpAddr = world.addresses_of("original")[1];
    lan::tell_source(&original, 80);
    let mut open = client.enter(|| TcpStream::connect((address, 80)).unwrap());
    let mut goes_on = || lan::ask(&mut open, TIMEOUT).unwrap();
    fs::create_dir(scratch().join("state-clone")).unwrap();
    fs::copy(scratch().join("state-original/private.key"), scratch().join("state-clone/private.key")).unwrap();
    let is_refused = |agent: &Role| {
        agent.wait_for_metric(REFUSALS, agent.metric(REFUSALS) + 2);
        wait::until("the cause", || agent.probe("/readyz").contains("another running agent has this key"));
    };

    let mut second = red.start_agent(&clone, &["--relay=192.0.2.1:6082,192.0.2.1:6081"]);
    is_refused(&second);
    assert!(clone.agent_status().0.contains("delete private.key"));
    goes_on();
    assert!(world.names(TUNNEL, "tunnel.apoxy.dev/name=clone").is_empty() && first.metric(REFUSALS) == 0);
    assert!(world.list(CLAIM, "").iter().all(|claim| !claim["spec"]["names"].to_string().contains("clone")));

    // While the original's relay is down, the clone may be admitted. The original wins, as it has held the key longer.
    fleet.kill(1);
    fleet.start_again(1);
    first.wait_for_metric(r#"vpc_agent_joins_total{result="Admitted"}"#, 2);
    wait::until("the clone to give way", || second.probe("/readyz").contains("another running agent has this key"));
    wait::until("the first", || lan::source_seen(&client, (address, 80), GLANCE).is_ok());

    // The original's connection lingers, as after a power cut, and the machine comes back with another address.
    second.process.kill();
    original.ip("link set eth0 down");
    first.process.signal(Signal::SIGSTOP);
    second = red.start_agent(&clone, &[]).ready();
    assert_eq!((second.metric(REFUSALS), world.addresses_of("clone")[1]), (0, address));
    first.process.kill();
}
