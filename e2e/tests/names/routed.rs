//! Tests `--route-domain`.

use std::net::IpAddr;

use hickory_proto::rr::RecordType;
use serde_json::json;

use super::{CHANGE_LIMIT, Client, device_gateway};
use crate::harness::{
    api::{DEVICE, NODE, POLICY},
    conversation::Conversation,
    coredns::CoreDns,
    host::Host,
    internet::{self, GLANCE, Internet, PRIVATE, PUBLIC},
    lan::{self, Lan},
    traffic::{self, Over, dns_query, outcome, resolve},
    wait,
    world::World,
};

const DOMAINS: &str = "--route-domain=db.example.com,*.rds.example.com";

pub fn a_router_carries_its_names_wherever_they_lead_and_nothing_else() {
    let (world, _manager, _relay) = World::running();
    let (net, public) = (Internet::new(), Host::new("public"));
    let (lan, server) = (Lan::new(1, &[&net.exit]), IpAddr::from(net.server.address));
    let inside = lan.addresses(100)[1];
    let names = [("db.example.com", PUBLIC[1]), ("db.example.com", PUBLIC[0]), ("a.eu.rds.example.com", inside)];
    let company = CoreDns::start(&net.server, server, &names);
    let home = CoreDns::start(&public, public.address.into(), &[("www.example.com", PUBLIC[1])]);
    net.exit.set_resolv_conf(&format!("nameserver {server}\n"));
    [&net.server, &lan.server].into_iter().for_each(|host| traffic::serve_pages_on(host, 8080));
    let red = world.network("red", json!({}));
    let edge =
        world.node("edge", "red", json!({"allowedDomains": ["*.example.com"], "allowedRoutes": ["10.1.0.0/24"]}));
    let mut router = edge.start_agent(&net.exit, &[DOMAINS]).ready();
    let _gateway = device_gateway(&world, &public);
    world.create(
        DEVICE,
        "probe",
        json!({"spec": {"networkRef": {"name": "red"}, "publicKey": "xTIBA5rboUvnH4htodjb6e697QjLERt1NAB4mZqp8Dg="}}),
    );
    wait::until("the pool in devices' files", || {
        world.get(DEVICE, "probe")["status"].to_string().contains("248.0.0.0/5")
    });

    // These hosts have no route to either server, so an answer shows that the very first connection has taken the router.
    let clients = Client::MODES.map(|mode| Client::start(&world, &red, mode, &public));
    for client in &clients {
        let pages = ["db.example.com", "a.eu.rds.example.com", "b.rds.example.com"].map(|name| client.page_of(name));
        assert_eq!(pages, [Some("server".to_owned()), Some("lan-1".to_owned()), None], "{:?}", client.mode);
    }
    assert_eq!(["db.", "rds"].map(|text| home.queries_with(text)).concat(), [""; 0]);

    net.laptop.set_resolv_conf(&format!("nameserver {}\n", public.address));
    let _laptop = red.join(&net.laptop, &["--accept-routes"]);
    wait::until("the laptop", || net.laptop.agent_status().1);
    let ask = |kind| outcome(&dns_query(&net.laptop, "198.19.0.1:53", Over::Udp, "db.example.com", kind)).unwrap()[0];
    let synthetic = [RecordType::AAAA, RecordType::A].map(ask);
    assert_eq!(synthetic.map(|address| net.seen_at(address)), internet::addresses(&net.exit).map(Ok));
    assert_eq!(net.seen_at(net.laptop.look_up("www.example.com").unwrap()), Ok(net.home.address.into()));
    assert!(lan::source_seen(&net.laptop, (inside, 80), GLANCE).is_err(), "a name opens no subnet");
    assert!(net.laptop.agent_status().0.contains("*.rds.example.com"));
    world.cluster.plugin("can-reach laptop db.example.com:80").expect(0, &["is routed by exit.edge.node"]);

    let conversation = Conversation::through(&net.laptop, synthetic[1], &net.server, PUBLIC[1]);
    company.set(&net.server, server, &[("db.example.com", inside)]);
    let kept = synthetic[1].to_string();
    wait::until_eq(Some("lan-1".to_owned()), || clients[0].page_of(&kept));
    conversation.wait_for_rounds(3);
    drop(conversation);

    router.process.terminate();
    wait::until_eq(Err("ServFail".into()), || resolve(&net.laptop, "db.example.com"));
    let _router = edge.start_agent(&net.exit, &[DOMAINS]).ready();
    wait::until_eq(Some("lan-1".to_owned()), || clients[0].page_of(&kept));
    assert_eq!(home.queries_with("db."), [""; 0]);
}

pub fn a_routed_name_needs_a_grant_and_a_policy_and_leads_only_where_the_grant_allows() {
    let (world, _manager, relay) = World::running();
    let net = Internet::new();
    let (server, laptop) = (IpAddr::from(net.server.address), &net.laptop);
    let refused = [
        ("private.rds.example.com", PRIVATE[1], "add its range to the credential's allowedRoutes"),
        ("on-link.rds.example.com", server, "add its range to the credential's allowedRoutes"),
        ("host.rds.example.com", net.exit.address.into(), "is this host's own"),
        ("loopback.rds.example.com", [127, 0, 0, 1].into(), "is never routed"),
        ("link.rds.example.com", [169, 254, 7, 7].into(), "is never routed"),
        ("overlay.rds.example.com", [198, 19, 0, 9].into(), "is never routed"),
    ];
    let public = ["db.example.com", "a.rds.example.com"].map(|name| (name, PUBLIC[1]));
    let _company = CoreDns::start(
        &net.server,
        server,
        &[&refused.map(|(name, address, _)| (name, address))[..], &public].concat(),
    );
    net.exit.set_resolv_conf(&format!("nameserver {server}\n"));
    lan::tell_source(&net.server, 22);
    let red = world.network("red", json!({"defaultAction": "Deny", "flowLogs": {"enabled": true}}));
    let edge = world.node("edge", "red", json!({"allowedDomains": ["db.example.com"]}));
    let router = edge.start_agent(&net.exit, &[DOMAINS]);
    router.process.wait_for_log("the domain *.rds.example.com is not allowed");
    let grant = |routes| {
        world.patch(NODE, "edge", json!({"spec": {"allowedDomains": ["*.example.com"], "allowedRoutes": routes}}))
    };
    grant(json!([]));
    let (router, _laptop) = (router.ready(), red.join(laptop, &["--accept-routes"]));
    wait::until("the laptop", || laptop.agent_status().1);
    assert!(!laptop.agent_status().0.contains("example.com"));

    let allow = |to| {
        let spec = json!({"networkRef": {"name": "red"}, "from": [{"selector": {}}], "to": to});
        world.apply_with_retry(POLICY, "names", Some(&spec));
    };
    let address_of = |name| wait::until_some(name, || resolve(laptop, name).ok()?.first().copied());
    let (is_open, via_router) =
        (|address, port| lan::source_seen(laptop, (address, port), GLANCE).is_ok(), Ok(net.exit.address.into()));
    allow(json!([{"domain": "db.example.com", "ports": [{"port": 80}]}, {"domain": "*.rds.example.com"}]));
    let [db, other] = public.map(|(name, _)| address_of(name));
    wait::until_eq(via_router, || net.seen_at(db));
    assert_eq!([is_open(db, 22), is_open(other, 22)], [false, true]);
    let to = |port| json!({"host": "db.example.com", "address": PUBLIC[1], "port": port});
    let via = json!([{"identity": {"credential": {"name": "edge"}}}]);
    relay.event(json!({"to": to(80), "via": via, "policies": ["names"]}));
    relay.event(json!({"to": to(22), "via": via, "verdict": "denied", "reporter": {"role": "receiver"}}));
    world.wait_for_condition(POLICY, "names", "Matched", "True/MembersMatch");
    world.cluster.plugin("can-reach laptop db.example.com:80").expect(0, &["names"]);
    world.cluster.plugin("can-reach laptop db.example.com:22").expect(1, &[]);

    for (name, address, why) in refused {
        assert_eq!(resolve(laptop, name), Err("ServFail".into()), "{name}");
        let line = router.process.wait_for_log(&format!("the name {name} is not routed, since {address} "));
        assert!(line.contains(why), "{line}");
    }
    grant(json!(["10.9.0.0/24", "192.0.2.0/24", "127.0.0.0/8", "169.254.0.0/16", "198.18.0.0/15"]));
    let granted = [0, 1].map(|place| address_of(refused[place].0));
    granted.into_iter().for_each(|address| wait::until_eq(via_router, || net.seen_at(address)));
    refused[2..].iter().for_each(|(name, ..)| assert_eq!(resolve(laptop, name), Err("ServFail".into()), "{name}"));
    grant(json!([]));
    wait::until_eq([false, false, true], || [granted[0], granted[1], other].map(|address| is_open(address, 80)));

    // Both names have one real address, and a client that has kept the other's synthetic one gains nothing.
    allow(json!([{"domain": "db.example.com"}]));
    world.assert_within(CHANGE_LIMIT, "a change of policy", || {
        wait::until_eq([true, false], || [db, other].map(|address| is_open(address, 22)));
    });
    let resolver = format!("{}:53", ipnet::IpNet::new(db, 21).unwrap().hosts().next().unwrap());
    let answers = public.map(|(name, _)| outcome(&dns_query(laptop, &resolver, Over::Udp, name, RecordType::A)));
    assert_eq!(answers, [Ok(vec![db]), Err("Refused".into())], "the router answers a client only for its own names");
}
