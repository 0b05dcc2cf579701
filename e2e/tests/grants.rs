//! Tests what default routes and the network's token do and do not allow.

use std::{net::IpAddr, time::Duration};

use serde_json::{Value, json};

use crate::harness::{
    api::{NETWORK, NODE, POLICY, text},
    host::Host,
    lan::{self, Lan},
    member::Member,
    wait::{self, TIMEOUT},
    world::{Credential, World},
};

const GLANCE: Duration = Duration::from_secs(1);

fn join(credential: &Credential, key: u8, changes: &Value) -> Result<Member, String> {
    let mut member = Member::connect(credential, "m", key);
    json_patch::merge(&mut member.request, &json!({"capabilities": ["peer-removal", "policy"]}));
    json_patch::merge(&mut member.request, changes);
    member.join().map(|_| member).map_err(|(_, message)| message)
}

/// Retries until the join succeeds, because the relay learns of a change a moment after the test has made it.
#[track_caller]
fn admitted(credential: &Credential, key: u8, changes: Value) -> Member {
    wait::until_some(&format!("a join with {changes}"), || join(credential, key, &changes).ok())
}

#[track_caller]
fn refused(credential: &Credential, changes: Value, words: &str) {
    wait::until(&format!("{words:?} for {changes}"), || {
        join(credential, 99, &changes).is_err_and(|message| message.contains(words))
    });
}

/// Returns the routes in a new member's snapshot.
fn routes_shown(credential: &Credential) -> Vec<String> {
    let mut member = admitted(credential, 1, json!({"usesRouters": true}));
    let news = std::iter::repeat_with(|| member.next()).take_while(|message| message["type"] != "synced");
    let mut routes: Vec<_> =
        news.filter_map(|message| message["routes"].as_array().cloned()).flatten().map(|route| text(&route)).collect();
    routes.sort();
    routes
}

pub fn a_policy_for_the_default_route_opens_and_reveals_only_public_addresses_through_exit_nodes() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({"defaultAction": "Deny", "egressGateway": {"enabled": true}}));
    let [laptop, exit, router] = ["laptop", "exit", "router"].map(Host::new);
    let (office, upstream) = (Lan::new(1, &[&router]), Lan::new(2, &[&exit]));
    let [internet, exits_public]: [IpAddr; 2] = [[203, 0, 113, 1].into(), [198, 51, 100, 1].into()];
    for address in [internet, exits_public] {
        upstream.server.ip(&format!("address add {address} dev lo"));
        exit.ip(&format!("route add {address} via 10.2.0.100"));
    }
    let subnets = ["10.1.0.0/24", "10.2.0.0/24", "198.51.100.0/24"];
    let site = world.node("site", "red", json!({"allowedRoutes": subnets, "egressGateway": {"enabled": true}}));
    let policy = |cidrs: &[&str]| {
        let to: Vec<_> = cidrs.iter().map(|cidr| json!({"cidr": cidr})).collect();
        json!({"spec": {"networkRef": {"name": "red"}, "from": [{"selector": {}}], "to": to}})
    };
    world.create(POLICY, "out", policy(&subnets[..1]));
    let _router = site.join(&router, &["--route=10.1.0.0/24"]);
    world.wait_for_condition(POLICY, "out", "Matched", "True/MembersMatch");
    world.patch(POLICY, "out", policy(&["0.0.0.0/0"]));
    world.wait_for_condition(POLICY, "out", "Matched", "False/MatchesNobody");
    let _exit = site.join(&exit, &["--route=0.0.0.0/0,10.2.0.0/24,198.51.100.0/24"]);
    world.wait_for_condition(POLICY, "out", "Matched", "True/MembersMatch");
    let _laptop = red.join(&laptop, &["--accept-routes", "--exit-node=exit"]);

    let places = [internet, office.addresses(100)[1], upstream.addresses(100)[1], exits_public];
    let expect = |open: [bool; 4]| {
        for (address, _) in places.into_iter().zip(open).filter(|(_, is_open)| *is_open) {
            wait::until(&format!("a way to {address}"), || lan::source_seen(&laptop, (address, 80), GLANCE).is_ok());
        }
        for (address, is_open) in places.into_iter().zip(open) {
            let patience = if is_open { TIMEOUT } else { GLANCE };
            assert_eq!(lan::source_seen(&laptop, (address, 80), patience).is_ok(), is_open, "{address}");
            world.cluster.plugin(&format!("can-reach laptop {address}:80")).expect(i32::from(!is_open), &[]);
        }
    };
    expect([true, false, false, false]);
    assert_eq!(routes_shown(&red), ["0.0.0.0/0"]);

    world.patch(POLICY, "out", policy(&["10.0.0.0/8"]));
    expect([false, true, true, false]);
    assert_eq!(routes_shown(&red), subnets[..2]);

    world.patch(POLICY, "out", policy(&["0.0.0.0/0", subnets[2]]));
    expect([true, false, false, true]);
    world.patch(POLICY, "out", policy(&["172.16.0.0/12"]));
    world.wait_for_condition(POLICY, "out", "Matched", "False/MatchesNobody");
    wait::until_eq(0, || routes_shown(&red).len());
}

pub fn public_ranges_need_egress_or_a_grant_that_names_them() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let wide = world.node("wide", "red", json!({"allowedRoutes": ["0.0.0.0/0"]}));
    let exact = world.node("exact", "red", json!({"allowedRoutes": ["203.0.113.0/24"]}));
    let route = |range: &str| json!({"routes": [range]});
    let egress = |enabled| world.patch(NETWORK, "red", json!({"spec": {"egressGateway": {"enabled": enabled}}}));
    let mut staying = [admitted(&red, 1, route("10.0.0.0/8")), admitted(&exact, 2, route("203.0.113.0/24"))];
    for range in ["0.0.0.0/1", "203.0.113.0/24", "2000::/3"] {
        refused(&red, route(range), "may offer only private ranges");
    }
    refused(&wide, route("128.0.0.0/3"), "the route 128.0.0.0/3 is not allowed");

    egress(true);
    let going = [admitted(&red, 3, route("0.0.0.0/1")), admitted(&wide, 4, route("128.0.0.0/3"))];
    admitted(&wide, 5, route("0.0.0.0/0"));
    refused(&wide, route("10.0.0.0/8"), "the route 10.0.0.0/8 is not allowed");
    refused(&wide, route("0.0.0.0/1"), "the route 0.0.0.0/1 is not allowed");

    egress(false);
    going.into_iter().for_each(|mut member| assert_eq!(member.expect("refused")["reason"], "NotAllowed"));
    for member in &mut staying {
        member.send(json!({"type": "resolve", "id": 1, "name": "nobody.member"}));
        member.expect("resolved");
    }
}

pub fn the_networks_token_gives_only_its_grant_and_no_name_that_a_policy_goes_by() {
    let (world, _manager, _relay) = World::running();
    let red = world.network("red", json!({}));
    let change = |spec: Value| world.patch(NETWORK, "red", json!({"spec": spec}));
    let (admin, subnet) = (json!({"labels": {"role": "admin"}}), json!({"routes": ["10.1.0.0/16"]}));
    let declaring = [admitted(&red, 1, admin.clone()), admitted(&red, 2, subnet.clone())];
    change(json!({"defaultAction": "Deny"}));
    for mut member in declaring {
        assert!(text(&member.expect("refused")["message"]).contains("spec.networkToken of network red does not allow"));
    }
    refused(&red, admin.clone(), "the label role=admin is not allowed");

    let allow = |name, from: Value| {
        let spec = json!({"networkRef": {"name": "red"}, "from": [{"selector": {"matchLabels": from}}], "to": [{"selector": {}}]});
        world.create(POLICY, name, json!({"spec": spec}));
    };
    allow("by-name", json!({"tunnel.apoxy.dev/name": "boss"}));
    let [server, boss, impostor] = ["server", "boss", "impostor"].map(Host::new);
    lan::tell_source(&server, 80);
    let staff = world.node("staff", "red", json!({}));
    let _agents = [red.join(&server, &[]), staff.join(&boss, &[]), red.join(&impostor, &["--name=boss"])];
    let to = (world.addresses_of("server")[1], 80);
    wait::until("the TunnelNode's member", || lan::source_seen(&boss, to, GLANCE).is_ok());
    assert_eq!(lan::source_seen(&impostor, to, TIMEOUT), Err(std::io::ErrorKind::ConnectionRefused));
    world.cluster.plugin("can-reach boss.member server:80").expect(1, &["no VPCPolicy allows this"]);
    world.wait_for_condition(POLICY, "by-name", "LabelsTrusted", "False/MembersChooseLabel");

    // A change to the token's grant also applies to the members that are already connected.
    allow("guests", json!({"role": "guest"}));
    let grant = json!({"labels": {"role": "guest"}, "allowedLabels": {"tier": ["a"]}, "allowedRoutes": ["10.0.0.0/8"]});
    change(json!({"networkToken": grant}));
    wait::until("the token's label", || lan::source_seen(&impostor, to, GLANCE).is_ok());
    admitted(&red, 3, json!({"labels": {"tier": "a"}, "routes": subnet["routes"]}));
    refused(&red, admin, "the label role=admin is not allowed");
    refused(&red, json!({"routes": ["172.16.0.0/12"]}), "the route 172.16.0.0/12 is not allowed");
}

pub fn labels_are_not_trusted_while_any_credential_allows_any_value() {
    let world = World::start();
    let _manager = world.manager(&[]);
    world.create(NETWORK, "red", json!({"spec": {"defaultAction": "Deny", "networkToken": {"enabled": false}}}));
    world.create(NODE, "vm", json!({"spec": {"networkRef": {"name": "red"}}}));
    let selection = json!([{"selector": {"matchLabels": {"role": "admin"}}}]);
    world.create(
        POLICY,
        "admins",
        json!({"spec": {"networkRef": {"name": "red"}, "from": selection, "to": selection}}),
    );
    let expect = |expected| _ = world.wait_for_condition(POLICY, "admins", "LabelsTrusted", expected);
    for credential in ["node", "account", "token"] {
        for (value, expected) in [("*", "False/AnyValueAllowed"), ("admin", "True/LabelsGranted")] {
            let allowed = json!({"role": [value], "note": ["*"]});
            let (kind, name, spec) = match credential {
                "node" => (NODE, "vm", json!({"allowedLabels": allowed})),
                "account" => {
                    (NETWORK, "red", json!({"serviceAccounts": [{"namespace": "a", "allowedLabels": allowed}]}))
                }
                _ => (NETWORK, "red", json!({"networkToken": {"enabled": true, "allowedLabels": allowed}})),
            };
            world.patch(kind, name, json!({"spec": spec}));
            expect(expected);
        }
    }
}
