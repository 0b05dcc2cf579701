//! Tests which routes take precedence over the overlay and accepted subnets, and what happens to a subnet that has no
//! router.

use std::net::IpAddr;

use nix::sys::signal::Signal;
use serde_json::json;

use super::exit_node::{assert_refused, delete_rules, start, while_sending};
use crate::harness::{
    host::Host,
    internet::{HOME, Internet, PRIVATE, PUBLIC},
    lan, wait,
    world::World,
};

const SUBNETS: [&str; 2] = ["fd09::/64", "10.9.0.0/24"];

pub fn the_lans_routes_take_neither_the_overlay_nor_a_subnet_and_a_subnet_without_a_router_is_refused() {
    let (world, _manager, _relay) = World::running();
    let (net, [wide, phone]) = (Internet::new(), ["wide", "phone"].map(Host::new));
    let Internet { exit: router, home, laptop, .. } = &net;
    [&wide, &phone].into_iter().for_each(|host| net.connect(host));
    let red = world.network("red", json!({"egressGateway": {"enabled": true}}));
    let mut router_agent = red.join(router, &["--route", &SUBNETS.join(",")]);
    let mut wide_agent = red.join(&wide, &["--route=10.0.0.0/8,fd00::/12,200.0.0.0/5,2000::/3"]);
    let member: [IpAddr; 2] = world.addresses_of("exit").try_into().unwrap();
    lan::tell_source(router, 80);
    let route = |verb, range: &str, rest: &str| {
        laptop.ip(&format!("route {verb} {range} via {} {rest}", HOME[usize::from(range.contains('.'))]));
    };

    // These routes exist before the agent starts, and must not make it skip an address family.
    member.iter().for_each(|address| route("add", &address.to_string(), "proto dhcp"));
    route("add", "198.19.0.0/16", "proto dhcp");
    let mut agent = start(&red, laptop, &["--accept-routes"]);
    let _phone = red.start_agent(&phone, &["--accept-routes", "--userspace"]).ready();
    let own = world.addresses_of("laptop");
    let reaches_member = || (0..2).for_each(|family| wait::until_eq(Ok(own[family]), || net.seen_at(member[family])));
    let overlay = ["ip daddr 198.19.0.0/16", "ip6 daddr fd61::/16"];
    net.count_leaks(&[&overlay[..], &["ip daddr 10.9.0.0/24", "ip6 daddr fd09::/64"]].concat());
    reaches_member();
    net.wait_for(router, PRIVATE);
    agent.wait_for_log("the route 200.0.0.0/5 is not used");
    net.wait_for(home, PUBLIC);

    while_sending(laptop, PRIVATE, || {
        member.iter().for_each(|address| route("replace", &address.to_string(), "proto static"));
        route("add", "10.9.0.100/32", "proto dhcp");
        route("add", "fd09::100/128", "proto ra");
        // This is how dhclient adds an address and a route. It marks neither as coming from DHCP.
        laptop.ip("route flush proto dhcp");
        laptop.ip("address change 10.0.0.2/24 dev eth0 valid_lft 3600 preferred_lft 3600");
        route("replace", "10.9.0.100/32", "proto boot");
        agent.signal(Signal::SIGSTOP);
        delete_rules(laptop);
        PRIVATE.into_iter().for_each(|address| assert_refused(net.seen_at(address)));
        agent.signal(Signal::SIGCONT);
        net.wait_for(router, PRIVATE);
        reaches_member();
    });
    assert_eq!(net.leaks(), 0);

    // If the DHCP client marks its routes, the unmarked ones belong to a CNI plugin or an administrator.
    route("add", "172.16.0.0/24", "proto dhcp");
    wait::until_eq(Ok(home.address.into()), || net.seen_at(PRIVATE[1]));
    let hosts = PRIVATE.map(|address| address.to_string());
    hosts.iter().for_each(|host| route("replace", host, "proto static"));
    net.wait_for(home, PRIVATE);
    assert!(net.leaks() > 0, "an administrator's route wins");
    hosts.iter().for_each(|host| route("del", host, "proto static"));
    net.wait_for(router, PRIVATE);

    net.count_leaks(&[&overlay[..], &["ip daddr 10.9.0.0/24", "ip6 daddr fd09::/64"]].concat());
    let proxied = || lan::through_proxy(&phone, (PRIVATE[1], 80));
    while_sending(laptop, PRIVATE, || {
        router_agent.process.terminate();
        net.wait_for(&wide, PRIVATE);
        wait::until_eq(Some(wide.address.into()), proxied);
        wide_agent.process.terminate();
        agent.wait_for_log("no router is left for 10.0.0.0/8");
        PRIVATE.into_iter().for_each(|address| assert_refused(net.seen_at(address)));
        wait::until_eq(None, proxied);

        // The subnet stays refused after a crash and after the next start.
        member.iter().for_each(|address| route("del", &address.to_string(), "proto static"));
        agent.kill();
        PRIVATE.into_iter().chain(member).for_each(|address| assert_refused(net.seen_at(address)));
        agent = start(&red, laptop, &["--accept-routes"]);
        agent.wait_for_log("the subnet 10.9.0.0/24 is refused");
        PRIVATE.into_iter().for_each(|address| assert_refused(net.seen_at(address)));
    });
    assert_eq!(net.leaks(), 0);
    agent.terminate();
    net.wait_for(home, PRIVATE);
}
