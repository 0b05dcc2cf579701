//! Tests subnet routers and exit nodes.

mod exit_node;
mod neighbours;
mod subnets;

use std::{io::ErrorKind, net::TcpStream};

use nix::sys::signal::Signal;
use serde_json::json;

pub use self::{exit_node::*, neighbours::*, subnets::*};
use crate::harness::{
    api::TUNNEL,
    host::Host,
    internet::GLANCE,
    lan::{self, Lan},
    strays,
    wait::{self, TIMEOUT},
    world::World,
};

pub fn subnets_are_opt_in_the_longest_prefix_wins_and_a_second_router_takes_over() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let [first, second, wide, client, phone, aloof] =
        ["first", "second", "wide", "client", "phone", "aloof"].map(Host::new);
    let (office, rest, home) = (Lan::new(1, &[&first, &second, &wide]), Lan::new(2, &[&wide]), Lan::new(3, &[&client]));
    let site = world.node("site", "red", json!({"allowedRoutes": ["10.0.0.0/8", "fd10::/16"]}));
    let start = |router| site.join(router, &["--route", &office.ranges()]);
    let (mut one, _wide) = (start(&first), site.join(&wide, &["--route=10.0.0.0/8"]));
    site.start_agent(&aloof, &["--route=172.16.0.0/12"]).process.wait_for_log("the route 172.16.0.0/12 is not allowed");
    let mut agent = red.join(&client, &["--accept-routes"]);
    let _others = [red.start_agent(&phone, &["--accept-routes", "--userspace"]).ready(), red.join(&aloof, &[])];

    for (server, router) in office.addresses(100).into_iter().zip(office.addresses(1)) {
        wait::until_eq(Ok(router), || lan::source_seen(&client, (server, 80), GLANCE));
        wait::until_eq(Some(router), || lan::through_proxy(&phone, (server, 80)));
        assert_eq!(lan::source_seen(&aloof, (server, 80), TIMEOUT), Err(ErrorKind::NetworkUnreachable));
    }
    let seen = |lan: &Lan| lan::source_seen(&client, (lan.addresses(100)[1], 80), GLANCE);
    wait::until_eq(Ok(rest.addresses(1)[1]), || seen(&rest));
    wait::until_eq(Ok(home.addresses(1)[1]), || seen(&home));
    agent.process.wait_for_log("the route 10.0.0.0/8 overlaps this host's route 10.3.0.0/24");
    first.nft("flush ruleset");
    let through = |router| wait::until_eq(Ok(office.addresses(router)[1]), || seen(&office));
    through(1);
    let mut open = office.addresses(100).map(|server| client.enter(|| TcpStream::connect((server, 80)).unwrap()));
    let exchanges = open.iter_mut().map(|stream| move || _ = lan::ask(stream, TIMEOUT).unwrap());
    strays::disturb(&[&client, &office.server], &[80], exchanges);

    let mut open = client.enter(|| TcpStream::connect((office.addresses(100)[1], 80)).unwrap());
    let mut two = start(&second);
    wait::until_eq(Ok(office.addresses(1)[1]), || lan::ask(&mut open, TIMEOUT).map_err(|error| error.kind()));
    one.process.signal(Signal::SIGSTOP);
    through(2);
    assert_eq!(world.names(TUNNEL, "tunnel.apoxy.dev/name=first").len(), 1, "probes found it out before the relay did");
    one.process.signal(Signal::SIGCONT);
    two.process.kill();
    through(1);
    one.process.terminate();
    through(3);
    assert_eq!(first.nft("list tables"), "");

    agent.process.terminate();
    assert_eq!(client.ip("rule"), aloof.ip("rule"));
    assert!(!client.ip("route show table all").contains("throw"));
}

pub fn a_router_keeps_its_own_range_out_of_the_network_and_a_wider_one_stands_in_for_it() {
    let (world, _manager, _relay) = World::running();
    let (red, [a, b, gateway, client]) =
        (world.network("red", json!({})), ["a", "b", "gateway", "client"].map(Host::new));
    let office = Lan::new(1, &[&a, &gateway]);
    // The router with the narrower range reaches that range only by its default route.
    gateway.set("ipv4/ip_forward", "1");
    gateway.nft("table ip nat { chain out { type nat hook postrouting priority 100; masquerade; }; }");
    b.ip(&format!("route add default via {}", gateway.address));
    let _wide = red.join(&a, &["--route=10.1.0.0/16", "--accept-routes"]);
    let narrow = red.join(&b, &["--route=10.1.0.0/24", "--accept-routes"]);
    let _client = red.join(&client, &["--accept-routes"]);
    narrow.process.wait_for_log("10.1.0.0/16 is reached through the network");
    let server = (office.addresses(100)[1], 80);
    let through =
        |from, router| wait::until_eq(Ok(office.addresses(router)[1]), || lan::source_seen(from, server, GLANCE));
    [&b, &client].into_iter().for_each(|from| through(from, 2));

    narrow.process.signal(Signal::SIGSTOP);
    through(&client, 1);
    assert!(client.agent_status().0.contains("10.1.0.0/24 via a."), "probes found it out while it was still offered");
    let mut open = client.enter(|| TcpStream::connect(server).unwrap());
    narrow.process.signal(Signal::SIGCONT);
    through(&client, 2);
    assert_eq!(lan::ask(&mut open, TIMEOUT).unwrap(), office.addresses(1)[1]);
}
