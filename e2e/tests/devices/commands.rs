//! Tests `kubectl vpc device`, and the VPCDevice's validation and conditions.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use crate::harness::{
    api::{DEVICE, Kind, NAMESPACE, text},
    device::setting,
    host::Host,
    sandbox, wait,
    world::World,
};

const OWN_KEY: &str = "xTIBA5rboUvnH4htodjb6e697QjLERt1NAB4mZqp8Dg=";
const ZERO_KEY: &str = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";

pub fn the_code_holds_the_file_no_private_key_is_sent_and_a_bad_key_is_refused_by_name() {
    let (world, _manager, _relay) = World::running();
    world.network("red", json!({}));
    let plugin = |line: &str| world.cluster.plugin(line);

    let (file, screen) = &world.cluster.scan_device("phone --network red");
    assert!(
        screen.contains("warning: no device gateway is connected") && screen.contains("only one relay"),
        "{screen}"
    );
    let stored = world.cluster.kubectl(&["get", "vpcdev,secrets", "-A", "-o=json"]);
    let private_key = setting(file, "PrivateKey");
    assert!(stored.contains(setting(file, "PublicKey")) && !stored.contains(private_key));
    assert!(!stored.contains(&BASE64_STANDARD.encode(private_key)[..40]), "it is in a Secret");
    world.wait_for_condition(DEVICE, "phone", "Ready", "False/NoGateway");
    world.wait_for_condition(DEVICE, "phone", "StableEndpoint", "False/OneRelay");
    plugin("doctor").expect(1, &["VPCDevice phone: no device gateway is connected"]);
    let host = Host::new("gateway");
    let _gateway = world.device_gateway(&host, &[]);
    world.wait_for_condition(DEVICE, "phone", "Ready", "True/Accepted");
    world.wait_for_condition(DEVICE, "phone", "Connected", "False/NotConnected");

    let saved = sandbox::write("phone.conf", file);
    assert_eq!(plugin(&format!("device config phone --key-file {saved}")).expect(0, &[]).output, *file);
    let own = plugin(&format!(
        "device add nas --network red --public-key {OWN_KEY} --endpoint VPN.example.com:443 --expires-in 1h"
    ));
    own.expect(0, &["PrivateKey = PUT-", "Endpoint = vpn.example.com:443", "Put the device's private key"]);
    world.wait_for_condition(DEVICE, "nas", "StableEndpoint", "True/Stable");
    plugin("device list").expect(0, &["nas.device.red.vpc.internal … until 20", "phone.device … NotConnected"]);

    for (words, cause) in [
        (format!("add b --network red --public-key {OWN_KEY}"), "is in use by VPCDevice nas"),
        (format!("add b --network red --public-key {}", &OWN_KEY[1..]), "--public-key … 44 characters"),
        (format!("add b --network red --public-key {ZERO_KEY}"), "--public-key … no private key"),
        ("add phone --network red".to_owned(), "VPCDevice phone exists already"),
        ("add b --network blue".to_owned(), "there is no VPCNetwork blue"),
        ("add b --network red --exit-node edge".to_owned(), "allows no exit node"),
        ("add b --network red --label vpc.apoxy.dev/role=gateway".to_owned(), "--label"),
        (format!("config nas --key-file {saved}"), "another key than VPCDevice nas"),
        ("remove b".to_owned(), "there is no VPCDevice b"),
    ] {
        assert_eq!(plugin(&format!("device {words}")).expect(2, &[cause]).output, "");
    }
    plugin("revoke --member phone").expect(2, &["kubectl vpc device remove phone"]);

    // A key that has not been printed is of no use to anybody.
    let key = || text(&world.get(DEVICE, "phone")["spec"]["publicKey"]);
    let (before, full) = (key(), || fs::File::create("/dev/full").unwrap());
    for line in ["device add b --network red", "device config phone --new-key"] {
        assert_eq!(world.cluster.plugin_command(line).stdout(full()).output().unwrap().status.code(), Some(2));
    }
    assert_eq!((world.names(DEVICE, ""), key()), (vec!["nas".to_owned(), "phone".to_owned()], before));

    let manifest = |key: &str| json!({"spec": {"networkRef": {"name": "red"}, "publicKey": key}});
    let refusal = world.try_create(DEVICE, "bad", manifest("abc")).unwrap_err().to_string();
    assert!(refusal.contains("spec.publicKey") && refusal.contains("wg pubkey"), "{refusal}");
    for (name, key, reason) in [("a-copy", OWN_KEY, "False/KeyInUse"), ("zero", ZERO_KEY, "False/InvalidKey")] {
        world.create(DEVICE, name, manifest(key));
        world.wait_for_condition(DEVICE, name, "Ready", reason);
    }
    plugin("device config a-copy").expect(2, &["KeyInUse … nas"]);
    world.wait_for_condition(DEVICE, "nas", "Ready", "True/Accepted");
    world.delete(DEVICE, "nas");
    world.wait_for_condition(DEVICE, "a-copy", "Ready", "True/Accepted");
}

pub fn a_file_dials_the_load_balancer_and_none_is_printed_before_that_has_an_address() {
    let world = World::start();
    let values = "--set=relay.expose.type=LoadBalancer,devices.enabled=true";
    world.cluster.helm(&["upgrade", "vpc-operator", "charts/vpc-operator", "-n", NAMESPACE, values]).unwrap();
    let (_manager, _relay) = (world.manager(&["--device-service=vpc-devices"]), world.relay("relay-1", &[]));
    world.network("red", json!({}));
    world.cluster.plugin("device add phone --network red").expect(2, &["load balancer for devices has no address yet"]);
    let balance = |name: &str| {
        let status = json!({"loadBalancer": {"ingress": [{"hostname": name}]}});
        world.patch_status(Kind::v1("", "Service").within(NAMESPACE), "vpc-devices", status);
    };
    balance("one.test");
    let added = || Some(world.cluster.plugin("device add phone --network red")).filter(|answer| answer.code == 0);
    assert_eq!(setting(&wait::until_some("a file", added).output, "Endpoint"), "one.test:6081");
    world.wait_for_condition(DEVICE, "phone", "StableEndpoint", "True/Stable");
    balance("two.test");
    world.wait_for_condition(DEVICE, "phone", "ConfigCurrent", "False/EndpointChanged");
}
