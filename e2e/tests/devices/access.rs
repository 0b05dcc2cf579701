//! Checks all that a device cannot do.

use std::{
    net::IpAddr,
    thread,
    time::{Duration, SystemTime},
};

use chrono::{DateTime, SecondsFormat, SubsecRound, Utc};
use serde_json::{Value, json};

use super::{ECHO, Stage};
use crate::harness::{
    api::{DEVICE, NETWORK, POLICY, TUNNEL, text},
    host::Host,
    lan, traffic, wait,
};

const LIMIT: Duration = Duration::from_secs(2);

/// `before_removal` may stop what the removal must not depend on.
pub fn check(stage: &Stage, before_removal: impl FnOnce()) {
    it_sends_from_no_other_address_and_to_no_other_network(stage);
    policies_go_by_its_labels(stage);
    expiry_a_new_key_and_removal_end_its_traffic(stage, before_removal);
}

fn it_sends_from_no_other_address_and_to_no_other_network(stage: &Stage) {
    let (api, phone) = (&stage.cluster.api, stage.phone());
    let [victim, stranger] = ["victim", "stranger"].map(Host::new);
    let blue = api.network("blue", json!({"ipv4CIDR": "198.18.0.0/16"}));
    let _agents = [stage.join(&stage.red, &victim, &[]), stage.join(&blue, &stranger, &[])];
    let [at_db, at_stranger] = [&stage.db, &stranger].map(|host| traffic::udp_socket(host, ([0_u16; 8], 7000)));
    let send = |from: IpAddr, to: IpAddr, text: &str| {
        traffic::udp_socket(phone, (from, 0)).send_to(text.as_bytes(), (to, 7000)).unwrap();
    };
    // Whoever has the device can edit its file.
    phone.shell("wg set wg0 peer $(wg show wg0 peers) allowed-ips 0.0.0.0/0,::/0");
    for (family, own) in api.addresses_of_device("phone").into_iter().enumerate() {
        let [db, forged, foreign] = ["db", "victim", "stranger"].map(|name| api.addresses_of(name)[family]);
        wait::until_eq(Some(own), || phone.echo(db, ECHO));
        phone.ip(&format!("address add {forged} dev wg0{}", if forged.is_ipv6() { " nodad" } else { "" }));
        send(forged, db, "forged");
        phone.ip(&format!("address del {forged} dev wg0"));
        for to in [foreign].into_iter().chain(own.is_ipv4().then_some(stranger.address.into())) {
            phone.ip(&format!("route add {to} dev wg0"));
            send(own, to, "from red");
        }
        send(own, db, "honest");
        assert_eq!(traffic::receive(&at_db), ("honest".to_owned(), own));
    }
    traffic::udp_socket(&victim, ([0; 4], 0)).send_to(b"marker", (stranger.address, 7000)).unwrap();
    assert_eq!(traffic::receive(&at_stranger).0, "marker");
    assert_eq!(traffic::resolve(phone, "stranger.member.blue.vpc.internal"), Err("NXDomain".into()));
    phone.wg_quick_up(&stage.file);
}

fn policies_go_by_its_labels(stage: &Stage) {
    let (api, phone, db) = (&stage.cluster.api, stage.phone(), &stage.db);
    let (own, other) = (api.addresses_of_device("phone")[1], stage.db_address());
    let opens = |from: &Host, to| lan::source_seen(from, (to, ECHO), Duration::from_millis(300)).is_ok();
    let expect = |outward, inward| wait::until_eq((outward, inward), || (opens(phone, other), opens(db, own)));
    let allow = |name: &str, from: &str, to: &str| {
        let [from, to] = [from, to].map(|app| json!([{"selector": {"matchLabels": {"app": app}}}]));
        api.create(POLICY, name, json!({"spec": {"networkRef": {"name": "red"}, "from": from, "to": to}}));
    };
    expect(true, true);
    api.patch(NETWORK, "red", json!({"spec": {"defaultAction": "Deny"}}));
    expect(false, false);
    allow("out", "phone", "db");
    expect(true, false);
    stage.wait_for_answer("can-reach phone db.member:7", 0, &["VPCPolicy out allows it"]);
    allow("in", "db", "nas");
    api.patch(DEVICE, "phone", json!({"spec": {"labels": {"app": "nas"}}}));
    expect(false, true);
    stage.wait_for_answer("can-reach phone db.member:7", 1, &["it has app=nas"]);
    api.patch(NETWORK, "red", json!({"spec": {"defaultAction": "Allow"}}));
    api.patch(DEVICE, "phone", json!({"spec": {"labels": {"app": "phone"}}}));
    expect(true, true);
}

fn expiry_a_new_key_and_removal_end_its_traffic(stage: &Stage, before_removal: impl FnOnce()) {
    let (cluster, api, phone) = (stage.cluster, &stage.cluster.api, stage.phone());
    let (own, db) = (api.addresses_of_device("phone")[1], stage.db_address());
    let is_cut_off = || phone.echo(db, ECHO).is_none() && stage.db.echo(own, ECHO).is_none();
    let ends = |what| {
        api.assert_within(LIMIT, what, || wait::until(what, is_cut_off));
        phone.wg_forget_session();
        wait::until_eq([""; 0], || api.names(TUNNEL, "tunnel.apoxy.dev/name=phone"));
        assert!(is_cut_off(), "it is back after {what}");
    };

    let expiry = DateTime::<Utc>::from(SystemTime::now() + Duration::from_secs(3)).trunc_subsecs(0);
    api.patch(DEVICE, "phone", json!({"spec": {"expiresAt": expiry.to_rfc3339_opts(SecondsFormat::Secs, true)}}));
    thread::sleep((expiry - Utc::now()).to_std().unwrap_or_default());
    ends("its expiry");
    api.wait_for_condition(DEVICE, "phone", "Ready", "False/Expired");
    cluster
        .plugin("can-reach phone db.member:7")
        .expect(1, &["not connected: Expired", "otherwise network red allows"]);
    api.service("phones", "red", "phone");
    stage.wait_for_answer("why phones", 1, &["phone.device … NotConnected … Expired"]);
    api.patch(DEVICE, "phone", json!({"spec": {"expiresAt": Value::Null}}));
    api.wait_for_condition(DEVICE, "phone", "Ready", "True/Accepted");
    phone.wg_forget_session();
    stage.wait_until_it_works();

    let file = cluster.plugin("device config phone --new-key").expect(0, &[]).output;
    ends("a new key");
    phone.wg_quick_up(&file);
    wait::until_eq(Some(own), || phone.echo(db, ECHO));

    let key = text(&api.get(DEVICE, "phone")["spec"]["publicKey"]);
    cluster
        .plugin(&format!("device add copy --network red --public-key {key}"))
        .expect(2, &["in use by VPCDevice phone"]);
    before_removal();
    cluster.plugin("device remove phone").expect(0, &[]);
    ends("its removal");
}
