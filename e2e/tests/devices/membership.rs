//! Checks all that a device can do as a member.

use std::net::IpAddr;

use hickory_proto::rr::RecordType;
use serde_json::json;

use super::{ECHO, Stage};
use crate::harness::{
    api::{DEVICE, SERVICE, items, text},
    device::setting,
    host::{GATEWAY, Host},
    internet::{self, EXIT_ROUTES, GLANCE, PRIVATE, PUBLIC},
    lan,
    name_server::NameServer,
    pods::OUTSIDE_NAME,
    sandbox,
    traffic::{self, Over, Transfer},
    wait,
};

pub fn check(stage: &Stage) {
    it_calls_and_is_called_by_its_own_addresses_and_name(stage);
    it_resolves_the_networks_names_and_others(stage);
    it_reaches_virtual_ips_and_is_an_endpoint(stage);
    its_handshakes_and_bytes_are_shown_and_cost_no_write(stage);
    it_reaches_subnets_and_an_exit_node_and_an_outdated_file_is_named(stage);
}

fn it_calls_and_is_called_by_its_own_addresses_and_name(stage: &Stage) {
    let (api, phone, db) = (&stage.cluster.api, stage.phone(), &stage.db);
    let device = api.wait_for_condition(DEVICE, "phone", "Connected", "True/Connected");
    assert_eq!(device["status"]["dnsName"], "phone.device.red.vpc.internal");
    for (own, other) in api.addresses_of_device("phone").into_iter().zip(api.addresses_of("db")) {
        wait::until_eq(Some(own), || phone.echo(other, ECHO));
        wait::until_eq(Some(other), || db.echo(own, ECHO));
        let (from, to, address) = if own.is_ipv4() { (phone, db, other) } else { (db, phone, own) };
        Transfer::start(from, to, address).finish();
    }
    wait::until_eq(Ok("hello from laptop\n".to_owned()), || db.fetch("http://phone.device.red.vpc.internal/"));

    let tablet = Host::new("tablet");
    tablet.install_wireguard();
    tablet.wg_quick_up(&stage.cluster.add_device("tablet --network red"));
    wait::until_eq(Some(api.addresses_of_device("tablet")[1]), || {
        tablet.echo(api.addresses_of_device("phone")[1], ECHO)
    });
    stage.cluster.plugin("device remove tablet").expect(0, &["VPCDevice tablet is removed"]);
}

fn it_resolves_the_networks_names_and_others(stage: &Stage) {
    let (phone, db) = (stage.phone(), stage.db_address());
    assert_eq!(phone.look_up("db.member"), Some(db), "the network's domain is searched");
    for over in [Over::Udp, Over::Tcp] {
        let resolve = |name| traffic::outcome(&traffic::dns_query(phone, "198.19.0.1:53", over, name, RecordType::A));
        assert_eq!(resolve("db.member.red.vpc.internal"), Ok(vec![db]));
        assert_eq!(resolve(OUTSIDE_NAME), Ok(vec![GATEWAY.into()]));
        assert_eq!(resolve("nobody.member.red.vpc.internal"), Err("NXDomain".into()));
        assert_eq!(resolve("kubernetes.default.svc.cluster.local"), Err("NXDomain".into()));
    }
}

fn it_reaches_virtual_ips_and_is_an_endpoint(stage: &Stage) {
    let (api, phone) = (&stage.cluster.api, stage.phone());
    let [to_db, _] = ["db", "phone"].map(|app| {
        let ports = json!([{"name": "a", "port": 8000, "targetPort": 80}, {"name": "b", "port": 9, "targetPort": ECHO, "protocol": "UDP"}]);
        api.create(SERVICE, app, json!({"spec": {"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": app}}, "ports": ports}}));
        let service = api.wait_for_condition(SERVICE, app, "Ready", "True/EndpointsAvailable");
        Vec::from_iter(items(&service["status"]["vips"]).iter().map(|vip| text(vip).parse::<IpAddr>().unwrap()))
    });
    assert_eq!(to_db.len(), 2);
    for (vip, own) in to_db.into_iter().zip(api.addresses_of_device("phone")) {
        wait::until_eq(Some(own), || phone.echo(vip, 9));
    }
    for (from, service, server) in [(phone, "db", "db"), (&stage.db, "phone", "laptop"), (phone, "phone", "laptop")] {
        wait::until_eq(Ok(format!("hello from {server}\n")), || {
            from.fetch(&format!("http://{service}.red.vpc.internal:8000/"))
        });
    }
}

fn its_handshakes_and_bytes_are_shown_and_cost_no_write(stage: &Stage) {
    let cluster = stage.cluster;
    for (line, lines) in [
        ("status red", ["phone.device.red.vpc.internal … app=phone … last handshake 20 … MiB, received … MiB"]),
        ("why phone", ["last handshake 20 … sent"]),
        ("can-reach phone db:8000 --probe", ["phone.device: last handshake 20"]),
        ("can-reach db.member phone.device:80 --probe", ["yes: db.member can reach phone.device"]),
    ] {
        stage.wait_for_answer(line, 0, &lines);
    }
    let last_handshake = || text(&cluster.plugin("device list -o json").json()["devices"][0]["lastHandshake"]);
    let calls = cluster.calls().len();
    for _ in 0..2 {
        let before = last_handshake();
        wait::until("a later handshake", || {
            stage.phone().wg_forget_session();
            stage.wait_until_it_works();
            last_handshake() > before
        });
    }
    let mut writes = cluster.calls().split_off(calls);
    writes.retain(|call| call.is_write() && call.group == "vpc.apoxy.dev" && call.name.contains("phone"));
    assert_eq!(Vec::from_iter(writes.iter().map(|call| &call.resource)), [""; 0]);
}

fn it_reaches_subnets_and_an_exit_node_and_an_outdated_file_is_named(stage: &Stage) {
    let (Stage { cluster, net, .. }, api) = (stage, &stage.cluster.api);
    api.wait_for_condition(DEVICE, "phone", "ConfigCurrent", "True/Current");
    net.server.enter(|| NameServer::start((net.server.address, 53), "far.example", PUBLIC[1]));
    net.exit.set_resolv_conf(&format!("nameserver {}\n", net.server.address));
    let edge = api.node(
        "edge",
        "red",
        json!({"egressGateway": {"enabled": true}, "allowedRoutes": ["fd09::/64", "10.9.0.0/24"]}),
    );
    let _router = stage.join(&edge, &net.exit, &[EXIT_ROUTES, "--route=fd09::/64,10.9.0.0/24"]);
    api.wait_for_condition(DEVICE, "phone", "ConfigCurrent", "False/RoutesChanged");
    cluster.plugin("device list").expect(0, &["its file lacks 10.9.0.0/24, fd09::/64"]);
    cluster.plugin("can-reach phone 10.9.0.100:80").expect(1, &["file does not send 10.9.0.100 … device config phone"]);
    net.wait_for(&net.home, PRIVATE);

    let import_again = || {
        let line = format!("device config phone --key-file {}", sandbox::write("phone.conf", &stage.file));
        let file = cluster.plugin(&line).expect(0, &[]).output;
        stage.phone().wg_quick_up(&file);
        api.wait_for_condition(DEVICE, "phone", "ConfigCurrent", "True/Current");
        file
    };
    import_again();
    net.wait_for(&net.exit, PRIVATE);
    net.wait_for(&net.home, PUBLIC);
    cluster.plugin("can-reach phone 10.9.0.100:80").expect(0, &[]);
    cluster.plugin("can-reach phone 203.0.113.100:80").expect(1, &["set its spec.exitNode"]);

    let local = cluster.add_device("nas --network red --exclude-route 10.9.0.0/25");
    assert!(setting(&local, "AllowedIPs").ends_with(", 10.9.0.128/25, fd09::/64"), "{local}");
    cluster
        .plugin("device add own --network red --exclude-route 198.19.0.0/16")
        .expect(2, &["the network's own range"]);
    cluster.add_device("lost --network red --exit-node typo");
    cluster.plugin("can-reach lost 203.0.113.100:80").expect(1, &["there is no exit node typo"]);
    cluster.kubectl(&["delete", "vpcdev", "nas", "lost"]);

    let (mac, file) = (Host::new("mac"), cluster.add_device("mac --network red --exit-node edge"));
    assert_eq!(setting(&file, "AllowedIPs"), "0.0.0.0/0, ::/0");
    net.connect(&mac);
    mac.install_wireguard();
    mac.wg_quick_up(&file);
    for (address, source) in PUBLIC.into_iter().zip(internet::addresses(&net.exit)) {
        wait::until_eq(Ok(source), || lan::source_seen(&mac, (address, 80), GLANCE));
    }
    assert_eq!(mac.look_up("far.example"), Some(PUBLIC[1]), "the exit node resolves other names");
    assert_eq!(mac.fetch("http://db.red.vpc.internal:8000/").unwrap(), "hello from db\n");
    cluster.plugin("device remove mac").expect(0, &[]);
}
