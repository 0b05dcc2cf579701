use serde_json::{Value, from_value, json};
use vpc_api::policy::VPCPolicy;
use vpc_protocol::link::MemberAttributes;
use vpc_types::address::testing::{index, ranges};

use super::*;
use crate::members::access::MemberInfo;

const CLIENT: u32 = 2;
const OWN: u32 = 3;

fn member(number: u32, attributes: Value) -> Known {
    let mut all = json!({"labels": {}, "routes": [], "ready": true});
    all.as_object_mut().unwrap().extend(attributes.as_object().unwrap().clone());
    let attributes: MemberAttributes = from_value(all).unwrap();
    Known { key: PublicKey([number as u8; 32]), name: Some("admin.member".into()), info: MemberInfo::new(attributes) }
}

/// Returns the event for a report of the client's connection to port 5432 of this member, with `changes`.
fn stamped(own: Value, peer: Option<Peer>, changes: Value) -> Option<Value> {
    let object = |name: &str, spec: Value| json!({"metadata": {"name": name}, "spec": spec});
    let (red, db) = (json!({"name": "red"}), json!({"matchLabels": {"app": "db"}}));
    let service = |name, port| object(name, json!({"networkRef": red, "selector": db, "ports": [{"port": port}]}));
    let services: Vec<VPCService> = from_value(json!([service("db", 5432), service("metrics", 9187)])).unwrap();
    let policy = |name, to| object(name, json!({"networkRef": red, "from": [{"selector": {}}], "to": [to]}));
    let policies = [
        policy("to-db", json!({"service": "db"})),
        policy("to-metrics", json!({"service": "metrics"})),
        policy("to-lan", json!({"cidr": "10.1.0.0/24"})),
    ];
    let policies: Vec<VPCPolicy> = from_value(json!(policies)).unwrap();
    let policy_set = PolicySet::new(&policies, |name| services.iter().find(|service| service.name_any() == name));
    let (policy_set, services) = (Some(Arc::new(policy_set)), services.iter().collect());
    let network = Network { name: "red", ranges: ranges("198.19.0.0/16"), policy_set, services, proxies: &[] };
    let mut report = json!({
        "id": 7, "phase": "end", "inbound": true, "peer": CLIENT, "key": PublicKey([2; 32]), "protocol": TCP,
        "source": "198.19.0.2:40000", "destination": "198.19.0.3:5432",
        "sent": 10, "received": 20, "ageMillis": 1500, "idleMillis": 1000,
    });
    report.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    // The client has joined again with another credential since.
    let earlier = vec![(Duration::from_secs(1), member(CLIENT, json!({"user": "ann@example.com"})))];
    let peer = peer.unwrap_or(Peer::Known(History { earlier, latest: member(CLIENT, json!({})) }));
    let (own, now) = (member(OWN, own), "2026-01-01T00:00:10Z".parse().unwrap());
    Stamper::new(&network, index(OWN), &own).stamp(&from_value(report).unwrap(), &peer, now).map(|flow| json!(flow))
}

#[test]
fn an_event_has_the_documented_form() {
    let [client, own] = [2, 3].map(|number| PublicKey([number; 32]));
    let said = json!({"name": "admin.member"});
    let event = json!({
        "network": "red", "id": "3-0000000000000007", "phase": "end", "verdict": "allowed", "policies": ["to-db"],
        "protocol": "TCP", "services": ["db"], "bytes": {"sent": 10, "received": 20},
        "from": {"address": "198.19.0.2", "port": 40000, "identity": {"key": client, "user": "ann@example.com"}, "unverified": said},
        "to": {"address": "198.19.0.3", "port": 5432, "identity": {"key": own}, "labels": {"app": "db"}, "unverified": said},
        "started": "2026-01-01T00:00:08.5Z", "lastSeen": "2026-01-01T00:00:09Z",
        "reporter": {"role": "receiver", "key": own}, "verified": true,
    });
    assert_eq!(stamped(json!({"labels": {"app": "db"}}), None, json!({})), Some(event));
}

#[test]
fn a_member_reports_only_what_it_is_an_end_or_a_carrier_of() {
    let (router, gateway) =
        (json!({"routes": ["10.1.0.0/24"]}), json!({"labels": {labels::ROLE: labels::GATEWAY_ROLE}}));
    let (behind, backend) =
        (json!({"destination": "10.1.0.9:22"}), json!({"onward": {"address": "10.9.0.1:80", "pod": "a/b"}}));
    for (own, changes) in [
        (&json!({}), &json!({"destination": "198.19.0.4:5432"})),
        (&json!({}), &json!({"inbound": false})),
        (&json!({}), &json!({"source": "198.19.0.4:40000"})),
        (&json!({}), &json!({"source": "10.1.0.9:40000"})),
        (&json!({}), &json!({"phase": "lookup"})),
        (&json!({}), &behind),
        (&json!({}), &backend),
        (&router, &json!({"destination": "10.2.0.9:22"})),
        (&json!({"routes": ["0.0.0.0/0"]}), &json!({"destination": "198.19.0.4:22"})),
        (&router, &json!({"destination": "10.1.0.9:22", "onward": {"host": "db.example.com"}})),
        (&gateway, &json!({"onward": {"backend": ["db", 5432]}})),
    ] {
        assert_eq!(stamped(own.clone(), None, changes.clone()), None, "{own} {changes}");
    }
    let routed = stamped(router, None, behind).unwrap();
    assert_eq!([&routed["to"], &routed["policies"]], [&json!({"address": "10.1.0.9", "port": 22}), &json!(["to-lan"])]);
    let bridged = stamped(gateway, None, backend).unwrap();
    assert_eq!(bridged["to"], json!({"address": "10.9.0.1", "port": 80, "pod": "a/b"}));
    assert!([routed, bridged].iter().all(|flow| flow["via"][0]["identity"]["key"] == json!(PublicKey([3; 32]))));
}

#[test]
fn what_the_relay_cannot_confirm_is_marked() {
    let key = PublicKey([2; 32]);
    let own = json!({"inbound": false, "phase": "attempt", "source": "198.19.0.3:1", "destination": "198.19.0.2:22", "ageMillis": u64::MAX});
    let refusal = stamped(json!({}), None, own).unwrap();
    assert_eq!(
        [&refusal["verified"], &refusal["verdict"], &refusal["reporter"]["role"]],
        [&json!(false), &json!("denied"), &json!("sender")]
    );
    let unknown = stamped(json!({}), Some(Peer::Unknown(Some(key))), json!({})).unwrap();
    assert!(
        unknown["verified"] == false
            && unknown["from"]["identity"].is_null()
            && unknown["from"]["unverified"] == json!({"key": key})
    );
    let claimant = stamped(json!({}), Some(Peer::Claimant(key)), json!({})).unwrap();
    assert!(claimant["verified"] == true && claimant["from"]["identity"] == json!({"key": key}));
}
