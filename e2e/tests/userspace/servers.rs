//! Tests userspace members with the network's own servers: DNS servers, and a gateway's backends.

use std::net::{IpAddr, SocketAddr};

use hickory_proto::rr::RecordType;
use serde_json::json;

use super::fixtures::*;
use crate::harness::{
    api::{NETWORK, POLICY, SERVICE},
    host::{GATEWAY, Host},
    internet::GLANCE,
    name_server::NameServer,
    traffic::{self, Over},
    wait,
    world::World,
};

fn vips(world: &World, service: &str) -> [IpAddr; 2] {
    let ready = world.wait_for_condition(SERVICE, service, "Ready", "True/EndpointsAvailable");
    serde_json::from_value(ready["status"]["vips"].clone()).unwrap()
}

pub fn a_gateway_carries_the_largest_datagrams() {
    let (world, _manager, _relay) = World::bridging();
    let red = world.network("red", json!({"defaultAction": "Deny"}));
    let [backend, gateway, client] = ["backend", "gateway", "client"].map(Host::new);
    serve_udp_echo(&backend, "0.0.0.0:80");
    world.stand_in_service("red", &backend);
    world.service_ref("stats", "red", json!({"namespace": "default", "name": "db", "port": 8125}));
    let policy = json!({"networkRef": {"name": "red"}, "from": [{"selector": {}}], "to": [{"service": "stats"}]});
    world.create(POLICY, "stats", json!({"spec": policy}));
    let _members = [world.gateway(&gateway), red.join(&client, &[])];
    let vips = vips(&world, "stats");
    wait::until("the service", || client.look_up("stats.red.vpc.internal").is_some());
    for vip in vips {
        let socket = udp_client(&client, SocketAddr::new(vip, 8125));
        socket.set_read_timeout(Some(GLANCE)).unwrap();
        wait::until("the backend", || socket.send(b"?").and_then(|_| socket.recv(&mut [0; 8])).is_ok());
        let socket = udp_client(&client, SocketAddr::new(vip, 8125));
        [1253, 8192, 65_507].into_iter().for_each(|size| check_udp_echo(&socket, size));
    }
}

pub fn the_networks_dns_servers_are_asked_by_address_by_virtual_ip_and_on_the_member_itself() {
    let (world, _manager, _relay) = World::running();
    let (red, dns) = (world.network("red", json!({})), Host::new("dns"));
    let ports = json!([{"port": 53, "targetPort": 5353, "protocol": "UDP"}]);
    let service = json!({"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "dns"}}, "ports": ports});
    world.create(SERVICE, "dns", json!({"spec": service}));
    let _dns = red.join(&dns, &["--label=app=dns"]);
    let app =
        Member::start(&red, "app", "--socks-addr 127.0.0.1:1080 --dns-addr 127.0.0.1:5300 --expose 5354", &[]).joined();
    let outside = NameServer::start((GATEWAY, 53), "wiki.corp.test", [203, 0, 113, 1]);
    app.host.set_resolv_conf(&format!("nameserver {GATEWAY}\nsearch corp.test\n"));
    let (server, own) = (world.addresses_of("dns")[1], world.addresses_of("app")[1]);
    serve_echo(&dns, "0.0.0.0:7");
    dns.enter(|| NameServer::start((server, 5353), "wiki.corp.test", server));
    app.host.enter(|| NameServer::start(([0; 4], 5354), "wiki.corp.test", server));
    let configure = |dns| world.patch(NETWORK, "red", json!({"spec": {"dns": dns}}));
    let ask = |name| traffic::outcome(&traffic::dns_query(&app.host, "127.0.0.1:5300", Over::Udp, name, RecordType::A));

    for servers in [format!("{server}:5353"), vips(&world, "dns")[1].to_string(), format!("{own}:5354")] {
        // The name also exists in the last search domain, which must not answer while the first one's servers fail.
        configure(
            json!({"servers": [format!("{server}:9")], "searchDomains": ["corp.test", "member.red.vpc.internal"]}),
        );
        wait::until_eq(Err("ServFail".into()), || ask("probe.test"));
        assert!(app.dial("dns", 7).is_err());
        configure(json!({"servers": [servers], "searchDomains": null}));
        wait::until_eq(Ok(vec![server]), || ask("wiki.corp.test"));
        ["wiki.corp.test", "wiki"].into_iter().for_each(|name| check_echo(app.dial(name, 7).unwrap(), 10));
        assert_eq!(app.dial("missing.test", 7).unwrap_err(), 4);
    }
    assert!(outside.asked().iter().all(|name| name == "probe.test"), "{:?}", outside.asked());
}
