//! Tests `spec.dns.zones` and `spec.dns.records`.

use std::net::IpAddr;

use serde_json::json;

use super::{CHANGE_LIMIT, Client, Mode, device_gateway};
use crate::harness::{
    api::{DEVICE, NETWORK, POLICY},
    coredns::CoreDns,
    host::Host,
    lan::Lan,
    traffic::{self, resolve},
    wait,
    world::World,
};

pub fn a_zones_names_go_only_to_its_servers_and_records_win_in_every_mode() {
    let (world, _manager, _relay) = World::running();
    let [public, router, wiki] = ["public", "router", "wiki"].map(Host::new);
    let lan = Lan::new(1, &[&router]);
    let (inside, outside) = (lan.addresses(100)[1], IpAddr::from(public.address));
    let company =
        CoreDns::start(&lan.server, inside, &[("db.staging.acme.internal", inside), ("db.other.test", inside)]);
    let names = ["www.example.com", "dev.example.com", "db.other.test", "db.staging.acme.internal", "late.example.com"];
    let internet = CoreDns::start(&public, outside, &names.map(|name| (name, outside)));
    [&public, &wiki, &lan.server].into_iter().for_each(|host| traffic::serve_pages_on(host, 8080));

    let zones = json!([{"domain": "acme.internal", "servers": [inside]}]);
    let records = json!([
        {"name": "wiki.example.com", "service": "wiki"},
        {"name": "*.dev.example.com", "addresses": [inside]},
        {"name": "Wiki.Acme.Internal.", "service": "wiki"},
    ]);
    let red = world.network("red", json!({"dns": {"zones": zones, "records": records}}));
    world.service("wiki", "red", "wiki");
    router.set_resolv_conf(&format!("nameserver {outside}\n"));
    let (mut routing, _wiki) = (red.join(&router, &["--route", &lan.ranges()]), red.join(&wiki, &["--label=app=wiki"]));
    let _gateway = device_gateway(&world, &public);
    world.create(
        DEVICE,
        "probe",
        json!({"spec": {"networkRef": {"name": "red"}, "publicKey": "xTIBA5rboUvnH4htodjb6e697QjLERt1NAB4mZqp8Dg="}}),
    );
    wait::until("the subnet in devices' files", || {
        world.get(DEVICE, "probe")["status"].to_string().contains("10.1.0.0/24")
    });
    let clients = Client::MODES.map(|mode| Client::start(&world, &red, mode, &public));
    let all_find = |name: &str, server: Option<&str>| {
        for client in &clients {
            wait::until_eq((client.mode, name, server.map(str::to_owned)), || {
                (client.mode, name, client.page_of(name))
            });
        }
    };
    all_find("wiki.red.vpc.internal", Some("wiki"));
    all_find("db.staging.acme.internal", Some("lan-1"));
    all_find("wiki.acme.internal", Some("wiki"));
    all_find("wiki.example.com", Some("wiki"));
    all_find("a.b.dev.example.com", Some("lan-1"));
    all_find("missing.acme.internal", None);
    all_find("www.example.com", Some("public"));
    all_find("db.other.test", Some("public"));
    all_find("dev.example.com", Some("public"));
    let searching = clients.iter().find(|client| client.mode == Mode::Userspace).unwrap();
    searching.host.set_resolv_conf(&format!("nameserver {outside}\nsearch acme.internal\n"));
    let pages = ["db.staging", "wiki", "nobody"].map(|name| searching.page_of(name));
    assert_eq!(pages, [Some("lan-1".to_owned()), Some("wiki".to_owned()), None]);
    assert_eq!(resolve(&router, "db.staging.acme.internal"), Ok(vec![inside]), "the router asks on its own link");
    assert_eq!(["example.com", "other.test", "wiki"].map(|text| company.queries_with(text)).concat(), [""; 0]);

    let zones = json!([zones[0], {"domain": "new.test", "servers": [inside]}]);
    company.set(&lan.server, inside, &[("db.new.test", inside), ("db.staging.acme.internal", inside)]);
    let records = json!([{"name": "wiki.example.com", "addresses": [inside]}]);
    world.patch(NETWORK, "red", json!({"spec": {"dns": {"zones": zones, "records": records}}}));
    world.assert_within(CHANGE_LIMIT, "a change", || {
        all_find("wiki.example.com", Some("lan-1"));
        all_find("db.new.test", Some("lan-1"));
    });

    routing.process.terminate();
    all_find("db.staging.acme.internal", None);
    world.assert_within(CHANGE_LIMIT, "a zone without a router, and a public name", || {
        all_find("second.acme.internal", None);
        all_find("late.example.com", Some("public"));
    });
    assert_eq!(
        ["acme.internal", "wiki.", ".dev.example.com"].map(|text| internet.queries_with(text)).concat(),
        [""; 0]
    );
}

pub fn in_a_closed_network_a_zone_fails_at_once_and_a_record_is_hidden_with_its_service() {
    let (world, _manager, _relay) = World::running();
    let [public, router, wiki, laptop] = ["public", "router", "wiki", "laptop"].map(Host::new);
    let lan = Lan::new(1, &[&router]);
    let (inside, outside) = (lan.addresses(100)[1], IpAddr::from(public.address));
    let _company = CoreDns::start(&lan.server, inside, &[("db.acme.internal", inside)]);
    let internet = CoreDns::start(&public, outside, &[("wiki.example.com", outside), ("db.acme.internal", outside)]);
    let dns = json!({
        "zones": [{"domain": "acme.internal", "servers": [inside]}],
        "records": [{"name": "wiki.example.com", "service": "wiki"}],
    });
    let token = json!({"allowedLabels": {"app": ["wiki", "laptop"]}, "allowedRoutes": ["10.1.0.0/24"]});
    let red = world.network("red", json!({"defaultAction": "Deny", "dns": dns, "networkToken": token}));
    world.wait_for_condition(NETWORK, "red", "ResolvedRefs", "False/ServiceNotFound");
    world.service("wiki", "red", "wiki");
    world.wait_for_condition(NETWORK, "red", "ResolvedRefs", "True/Resolved");
    laptop.set_resolv_conf(&format!("nameserver {outside}\n"));
    let _others = [red.join(&router, &["--route=10.1.0.0/24"]), red.join(&wiki, &["--label=app=wiki"])];
    let agent = red.join(&laptop, &["--accept-routes", "--label=app=laptop"]).ready();
    let fails_at_once = |cause: &str| {
        world.assert_within(CHANGE_LIMIT / 2, cause, || assert_eq!(laptop.look_up("db.acme.internal"), None));
        agent.process.wait_for_log(&format!("acme.internal do not resolve, since their servers {inside}:53 {cause}"));
    };
    fails_at_once("are not reached through the network");
    assert_eq!(resolve(&laptop, "wiki.example.com"), Err("NXDomain".into()));

    let allow = |to| {
        let from = json!([{"selector": {"matchLabels": {"app": "laptop"}}}]);
        world.apply_with_retry(POLICY, "laptop", Some(&json!({"networkRef": {"name": "red"}, "from": from, "to": to})));
    };
    allow(json!([{"cidr": "10.1.0.0/24", "ports": [{"port": 80}]}, {"service": "wiki"}]));
    wait::until_eq(Some(world.addresses_of("wiki")[1]), || laptop.look_up("wiki.example.com"));
    agent.process.wait_for_log("10.1.0.0/24 is reached through the network");
    fails_at_once("fail, or are closed to this member");

    world.cluster.plugin("can-reach laptop wiki.example.com:80").expect(0, &["service wiki"]);
    world
        .cluster
        .plugin("can-reach laptop db.acme.internal:80")
        .expect(2, &["the zone acme.internal … give its address"]);

    allow(json!([{"cidr": "10.1.0.100/32", "ports": [{"port": 53, "protocol": "UDP"}]}]));
    world.assert_within(CHANGE_LIMIT, "a change of policy", || {
        wait::until_eq([Some(inside), None], || {
            ["db.acme.internal", "wiki.example.com"].map(|name| laptop.look_up(name))
        });
    });
    assert_eq!(["acme", "wiki"].map(|text| internet.queries_with(text)).concat(), [""; 0]);
}
