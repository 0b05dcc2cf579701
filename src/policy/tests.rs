//! Tests `PolicySet`, mainly by comparing it with a naive evaluation of the manifests on random networks.

use std::net::IpAddr;

use fastrand::Rng;
use serde_json::{Value, from_value, json};
use vpc_types::{labels, scope::covers};

use super::*;

const PROTOCOLS: [&str; 4] = ["TCP", "UDP", "SCTP", "ICMP"];
const RANGES: [&str; 7] =
    ["10.0.0.0/8", "10.1.0.0/16", "10.2.0.0/16", "0.0.0.0/0", "0.0.0.0/0", "192.0.2.0/24", "fd00::/16"];
const ROUTED: [&str; 6] = ["10.1.0.1", "10.2.0.1", "10.3.0.1", "192.0.2.1", "203.0.113.1", "fd00::1"];
const SERVICES: [&str; 4] = ["named", "ported", "bridged", "missing"];

struct Member {
    labels: Labels,
    routes: Vec<IpNet>,
}

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

fn some(random: &mut Rng, count: std::ops::RangeInclusive<usize>, make: fn(&mut Rng) -> Value) -> Vec<Value> {
    (0..random.usize(count)).map(|_| make(random)).collect()
}

fn selector(random: &mut Rng) -> Value {
    let (key, value) = (pick(random, &["app", "tier"]), pick(random, &["a", "b"]));
    match pick(random, &["all", "is", "is", "In", "NotIn", "Exists", "DoesNotExist"]) {
        "all" => json!({}),
        "is" => json!({"matchLabels": {key: value}}),
        operator @ ("In" | "NotIn") => {
            json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]})
        }
        operator => json!({"matchExpressions": [{"key": key, "operator": operator}]}),
    }
}

fn ports(random: &mut Rng) -> Value {
    let protocol = pick(random, &PROTOCOLS);
    let port = Some(random.u16(1..7)).filter(|_| protocol != "ICMP" && random.u8(..6) > 0);
    json!({"protocol": protocol, "port": port, "endPort": port.filter(|_| random.bool()).map(|port| port + random.u16(..3))})
}

fn target(random: &mut Rng) -> Value {
    let mut target = match random.u8(..3) {
        0 => json!({"selector": selector(random)}),
        1 => json!({"service": pick(random, &SERVICES)}),
        _ => json!({"cidr": pick(random, &RANGES)}),
    };
    target["ports"] = json!(some(random, 0..=3, ports));
    target
}

fn member(random: &mut Rng) -> Member {
    let mut labels = labels::from_pairs([(labels::NETWORK, "red")]);
    if random.u8(..6) == 0 {
        labels.insert(labels::ROLE.into(), labels::GATEWAY_ROLE.into());
        return Member { labels, routes: Vec::new() };
    }
    for key in ["app", "tier"] {
        labels.extend(
            Some((key.into(), pick(random, &["a", "b", ""]).to_owned())).filter(|(_, value)| !value.is_empty()),
        );
    }
    Member { labels, routes: (0..random.u8(..3)).map(|_| pick(random, &RANGES).parse().unwrap()).collect() }
}

fn selects(selector: &Value, member: &Member) -> bool {
    let value = |key: &str| member.labels.get(key).map(String::as_str);
    let mut pairs = selector["matchLabels"].as_object().into_iter().flatten();
    let mut terms = selector["matchExpressions"].as_array().into_iter().flatten();
    value(labels::ROLE).is_none()
        && pairs.all(|(key, wanted)| value(key) == wanted.as_str())
        && terms.all(|term| {
            let found = value(term["key"].as_str().unwrap());
            match term["operator"].as_str().unwrap() {
                "In" => found == term["values"][0].as_str(),
                "NotIn" => found != term["values"][0].as_str(),
                "Exists" => found.is_some(),
                _ => found.is_none(),
            }
        })
}

fn reaches(target: &Value, to: &Member, routed: Option<IpAddr>, protocol: &str, port: u16) -> bool {
    let listed = target["ports"].as_array().unwrap();
    let is_listed = |port: u64| {
        listed.is_empty()
            || listed.iter().any(|entry| {
                let first = entry["port"].as_u64();
                entry["protocol"] == protocol
                    && first.is_none_or(|first| (first..=entry["endPort"].as_u64().unwrap_or(first)).contains(&port))
            })
    };
    let is_web = selects(&json!({"matchLabels": {"app": "a"}}), to);
    match (routed, target["cidr"].as_str(), target["service"].as_str()) {
        (Some(address), Some("0.0.0.0/0"), _) => {
            let mut routes = to.routes.iter().filter(|route| route.contains(&address));
            routes.all(|route| route.prefix_len() == 0) && is_listed(port.into())
        }
        (Some(address), Some(cidr), _) => cidr.parse::<IpNet>().unwrap().contains(&address) && is_listed(port.into()),
        (Some(_), None, _) | (None, Some(_), _) => false,
        (_, _, None) => selects(&target["selector"], to) && is_listed(port.into()),
        (_, _, Some("named")) => is_web && is_listed(port.into()),
        (_, _, Some("ported")) => {
            is_web && ((protocol, port) == ("TCP", 5) && is_listed(1) || (protocol, port) == ("UDP", 2) && is_listed(2))
        }
        (_, _, Some("bridged")) => {
            to.labels.contains_key(labels::ROLE) && (protocol, port) == ("TCP", 7) && is_listed(3)
        }
        _ => false,
    }
}

fn services() -> Vec<VPCService> {
    let (network, web) = (json!({"name": "red"}), json!({"matchLabels": {"app": "a"}}));
    let ports = json!([{"port": 1, "targetPort": 5}, {"port": 2, "protocol": "UDP"}]);
    let all = json!([
        {"metadata": {"name": "named"}, "spec": {"networkRef": network, "selector": web}},
        {"metadata": {"name": "ported"}, "spec": {"networkRef": network, "selector": web, "ports": ports}},
        {
            "metadata": {"name": "bridged"}, "spec": {"networkRef": network, "serviceRef": {"namespace": "a", "name": "b"}},
            "status": {"ports": [{"name": "p", "port": 3, "targetPort": 7, "protocol": "TCP"}]},
        },
    ]);
    from_value(all).unwrap()
}

#[test]
fn any_network_is_judged_as_a_plain_reading_of_its_policies_would() {
    let (services, mut verdicts) = (services(), [0; 2]);
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let specs = some(random, 0..=6, |random| {
            let from = some(random, 1..=2, |random| json!({"selector": selector(random)}));
            json!({"networkRef": {"name": "red"}, "from": from, "to": some(random, 1..=3, target)})
        });
        let policies: Vec<_> =
            specs.iter().map(|spec| VPCPolicy::new("p", from_value(spec.clone()).unwrap())).collect();
        let policy_set = PolicySet::new(&policies, |name| services.iter().find(|service| service.name_any() == name));
        for _ in 0..6 {
            let (from, to) = (member(random), member(random));
            let [opener, taker] = [&from, &to].map(|member| policy_set.profile(&member.labels, &member.routes));
            let rules = taker.rules_for(&opener);
            let behind = ROUTED
                .map(|text| text.parse().unwrap())
                .into_iter()
                .filter(|at| to.routes.iter().any(|route| covers(*route, *at)));
            for routed in behind.map(Some).chain([None]) {
                for (protocol, port) in
                    PROTOCOLS.into_iter().flat_map(|protocol| (0..10).map(move |port| (protocol, port)))
                {
                    let expected = specs.iter().any(|spec| {
                        spec["from"].as_array().unwrap().iter().any(|source| selects(&source["selector"], &from))
                            && spec["to"]
                                .as_array()
                                .unwrap()
                                .iter()
                                .any(|target| reaches(target, &to, routed, protocol, port))
                    });
                    let allows = |rule: &Rule| rule.allows(routed, protocol_number(protocol).unwrap(), port);
                    let found = [rules.iter().any(allows), policy_set.grantors(&opener, &taker, allows).count() > 0];
                    assert_eq!(found, [expected; 2], "seed {seed}: {routed:?} {protocol} {port} under {specs:#?}");
                    assert!(!expected || opener.knows(&taker) && taker.knows(&opener));
                    verdicts[usize::from(expected)] += 1;
                }
            }
        }
    }
    assert!(verdicts.iter().all(|count| *count > 10_000), "{verdicts:?}");
}

#[test]
fn a_policy_that_is_not_valid_allows_nothing() {
    let broken =
        [json!({}), json!({"cidr": "10.0.0.1/8"}), json!({"selector": {}, "ports": [{"port": 2, "endPort": 1}]})];
    for target in broken {
        let spec = json!({"networkRef": {"name": "red"}, "from": [{"selector": {}}], "to": [{"selector": {}}, target]});
        let anyone =
            PolicySet::new([&VPCPolicy::new("p", from_value(spec).unwrap())], |_| None).profile(&Labels::new(), &[]);
        assert!(!anyone.knows(&anyone));
    }
}

fn policy_set(from: Value, to: Value) -> PolicySet {
    let spec = json!({"networkRef": {"name": "red"}, "from": [{"selector": from}], "to": [to]});
    PolicySet::new([&VPCPolicy::new("p", from_value(spec).unwrap())], |_| None)
}

#[test]
fn a_default_route_and_a_private_range_never_reveal_each_other() {
    let shown = |cidr: &str, routes: &[&'static str]| {
        let policy_set = policy_set(json!({}), json!({"cidr": cidr}));
        let offered: Vec<_> = routes.iter().map(|route| route.parse().unwrap()).collect();
        let (client, router) = (policy_set.profile(&Labels::new(), &[]), policy_set.profile(&Labels::new(), &offered));
        let shown: Vec<_> =
            routes.iter().copied().filter(|route| client.may_use(&router, route.parse().unwrap())).collect();
        assert_eq!(client.knows(&router), !shown.is_empty());
        shown
    };
    let all = ["0.0.0.0/0", "::/0", "10.1.0.0/16", "192.0.2.0/24"];
    assert_eq!(shown("0.0.0.0/0", &all), ["0.0.0.0/0"]);
    assert_eq!(shown("10.0.0.0/8", &all), ["10.1.0.0/16"]);
    assert_eq!(shown("2001:db8::/32", &all), ["::/0"]);
    assert!(shown("0.0.0.0/0", &all[1..]).is_empty() && shown("fd00::/8", &all).is_empty());
}

#[test]
fn a_selector_that_goes_by_names_matches_nobody_without_one() {
    for (operator, name) in [("In", "db"), ("NotIn", "web")] {
        let term = json!({"key": AGENT_NAME, "operator": operator, "values": ["db"]});
        let policy_set = policy_set(json!({"matchExpressions": [term]}), json!({"selector": {}}));
        let [named, nameless] =
            [(AGENT_NAME, name), ("app", name)].map(|pair| policy_set.profile(&labels::from_pairs([pair]), &[]));
        assert!(named.knows(&named) && !nameless.knows(&nameless));
    }
}
