//! Tests several relays that run together.

use std::net::IpAddr;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    api::{CLAIM, RELAY, TUNNEL, text},
    fleet::Fleet,
    host::Host,
    member::{self, DATA, Member, header},
    rogue,
    traffic::{self, Transfer},
    wait,
    world::World,
};

const LINKED: &str = r#"vpc_relay_peers{state="connected"}"#;
const UNLINKED: &str = r#"vpc_relay_peers{state="disconnected"}"#;

pub fn members_of_different_relays_reach_and_name_each_other_and_move_without_the_api() {
    let (world, _manager, first) = World::running();
    let mut second = world.numbered_relay(2);
    let (red, blue) = (world.network("red", json!({})), world.network("blue", json!({})));
    world.service("web", "red", "web");
    let [client, web, stranger] = ["client", "web-1", "stranger"].map(Host::new);
    traffic::serve_pages(&web);
    for (host, ports) in [(&client, "6082-6083"), (&stranger, "6082-6083"), (&web, "6081")] {
        host.block("{ tcp, udp }", ports);
    }
    let _agents = [
        red.join(&client, &[]),
        red.join(&web, &["--label=app=web", "--relay=192.0.2.1:6082"]),
        blue.join(&stranger, &[]),
    ];
    assert_eq!(text(&world.tunnel_of("web-1")["spec"]["relayRef"]["name"]), "relay-2");
    let third = world.numbered_relay(3);
    for name in ["web", "web-1.member"] {
        wait::until_eq(Ok("hello from web-1\n".to_owned()), || {
            client.fetch(&format!("http://{name}.red.vpc.internal/"))
        });
    }
    assert_eq!(traffic::resolve(&stranger, "web-1.member.blue.vpc.internal"), Err("NXDomain".to_owned()));
    let transfers: Vec<_> =
        world.addresses_of("web-1").into_iter().map(|to| Transfer::start(&client, &web, to)).collect();
    transfers.iter().for_each(Transfer::wait_for_progress);
    assert!(first.metric(r#"vpc_relay_sent_bytes_total{path="relay"}"#) > 16 << 20);
    [&first, &second, &third].into_iter().for_each(|relay| wait::until_eq(2, || relay.metric(LINKED)));

    wait::until_eq(2, || world.names(TUNNEL, "app=web").len());

    world.cluster.api_server.signal(Signal::SIGSTOP);
    second.process.kill();
    transfers.into_iter().for_each(|transfer| _ = transfer.finish());
    assert_eq!([LINKED, UNLINKED, "vpc_relay_members"].map(|series| third.metric(series)), [1, 1, 1]);
    first.process.wait_for_log("relay relay-2 and its members cannot be reached");

    world.cluster.api_server.signal(Signal::SIGCONT);
    world.delete(RELAY, "relay-2");
    wait::until_eq(0, || first.metric(UNLINKED));
}

pub fn a_member_hears_of_a_peer_that_leaves_another_relay_and_cannot_pass_for_a_relay() {
    let (world, _manager, first) = World::running();
    let (_second, red, host) = (world.numbered_relay(2), world.network("red", json!({})), Host::new("db"));
    host.block("{ tcp, udp }", "6081");
    let mut agent = red.join(&host, &["--relay=192.0.2.1:6082"]);
    let addresses = world.addresses_of("db");
    let IpAddr::V4(ipv4) = addresses[1] else { panic!("no IPv4 address in {addresses:?}") };
    let index = ipv4.to_bits() & 0xffff;

    let (mut member, udp) = Member::up(&red, "db", 1);
    wait::until("the other relay's member", || {
        member.send(json!({"type": "lookup", "index": index}));
        std::iter::repeat_with(|| member.next()).find(|message| message["index"] == index).unwrap()["type"] == "peer"
    });
    member.send(json!({"type": "resolve", "id": 1, "name": "db.member"}));
    assert_eq!(member.expect("resolved")["addresses"], json!(addresses), "the name stays with its first holder");
    agent.process.terminate();
    assert_eq!(member.expect("peerGone")["index"], index);

    assert!(member::open(&red, "/v1/relays/connect").unwrap_err().contains("403"));
    let mut crossed = [header(DATA, index, member.index, member.session), vec![0; 32]].concat();
    crossed[2] = 1;
    udp.send(&crossed).unwrap();
    first.wait_for_metric(r#"vpc_relay_dropped_packets_total{reason="unbound_sender"}"#, 1);
}

pub fn a_name_stays_with_its_holder_through_restarts_of_relays_and_passes_on_when_it_has_left() {
    let world = World::start();
    let (mut manager, mut fleet) = (world.manager(&[]), Fleet::start(&world, 1));
    let red = world.network("red", json!({}));
    let [holder, usurper] = ["db", "usurper"].map(Host::new);
    // The member `usurper`, which later asks for the holder's name, has the older key.
    let mut renamed = red.join(&usurper, &[]);
    let (usurpers, first) = (world.addresses_of("usurper"), red.join(&holder, &[]));
    let holders = world.addresses_of("db");
    renamed.process.terminate();
    let mut agents = [first, red.join(&usurper, &["--name=db"])];
    let answer = || traffic::resolve(&usurper, "db.member.red.vpc.internal").unwrap_or_default();
    let (holders, usurpers) = (vec![holders[1]], vec![usurpers[1]]);
    let expect_holder = || {
        wait::until("the name to resolve", || {
            let found = answer();
            assert_ne!(found, usurpers);
            found == holders
        });
    };
    expect_holder();

    // The holder is stopped meanwhile, so `usurper` is the first to rejoin the restarted relay.
    let restart = |fleet: &mut Fleet, number: usize| {
        agents[0].process.signal(Signal::SIGSTOP);
        fleet.kill(number);
        fleet.start_again(number);
        fleet.relays[number - 1].wait_for_metric("vpc_relay_members", 1);
        wait::until("the usurper's resolver", || {
            traffic::resolve(&usurper, "probe.member.red.vpc.internal") == Err("NXDomain".into())
        });
        assert_ne!(answer(), usurpers);
        agents[0].process.signal(Signal::SIGCONT);
    };
    restart(&mut fleet, 1);
    expect_holder();
    fleet.relays.push(world.numbered_relay(2));
    for number in [1, 2] {
        fleet.settle(&agents);
        restart(&mut fleet, number);
        fleet.settle(&agents);
        expect_holder();
    }

    agents[0].process.terminate();
    wait::until_eq(usurpers.clone(), answer);
    manager.process.terminate();
    let _manager = world.manager(&["--claim-quarantine=1s"]);
    let holder_claim = format!("network-1-index-{}", rogue::index_of(holders[0]));
    wait::until("its seniority to end", || world.get(CLAIM, &holder_claim)["spec"]["namedSince"].is_null());
    red.join(&holder, &[]).process.wait_for_log("another member holds the name db");
}
