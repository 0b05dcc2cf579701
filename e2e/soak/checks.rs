//! The invariants that must hold during and after a soak run.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use hickory_proto::rr::RecordType;
use serde_json::{Value, json};

use super::{
    model::{INHABITED, Model, STEADY},
    stage::{RELAYS, Stage, relay_name},
};
use crate::harness::{
    api::{CLAIM, Kind, LEASE, NETWORK, RELAY, SECRET, SERVICE, SLICE, TUNNEL, condition, items, text},
    traffic::{Over, dns_query, outcome},
    wait,
    world::Role,
};

/// The allowed growth in file descriptors, since the number of idle connections to the API server varies.
const SPARE_DESCRIPTORS: u64 = 4;
/// The allowed growth in memory. Buffers become resident on first use, and the allocator keeps some freed memory.
const SPARE_BYTES: u64 = 6 << 20;

/// The indexes that have an IPv4 address in each network's /29.
const IPV4_INDEXES: std::ops::Range<u64> = 2..7;

/// A description of the system's state, with one line for each fact.
type Facts = BTreeSet<String>;

fn list(stage: &Stage, kind: Kind) -> Vec<Value> {
    wait::until_some("the API server to list", || stage.world.try_list(kind))
}

fn name(object: &Value) -> String {
    text(&object["metadata"]["name"])
}

fn label(object: &Value, key: &str) -> String {
    text(&object["metadata"]["labels"][key])
}

fn network(object: &Value) -> String {
    text(&object["spec"]["networkRef"]["name"])
}

fn addresses(list: &Value) -> impl Iterator<Item = IpAddr> {
    items(list).iter().map(|prefix| text(prefix).split('/').next().unwrap().parse().unwrap())
}

/// Asserts that no address is assigned twice, on the hosts' interfaces and, if `has_api` is set, in the API.
pub fn no_address_has_two_holders(stage: &Stage, has_api: bool) {
    let members = &stage.members;
    assert_one_holder(members.agents.keys().flat_map(|member| {
        let held = members.host(member).tunnel_addresses().into_iter();
        held.filter(|address| !is_resolver(*address))
            .map(|address| (format!("{address} in {}", members.network_of(member)), member.clone()))
    }));
    if !has_api {
        return;
    }
    let prefixes = list(stage, NETWORK).into_iter().map(|it| (text(&it["status"]["overlayCIDR"]), name(&it)));
    assert_one_holder(prefixes.filter(|(prefix, _)| !prefix.is_empty()));
    let mut held = Vec::new();
    for (kind, field) in [(TUNNEL, "addresses"), (SERVICE, "vips")] {
        for object in list(stage, kind) {
            let holder = if field == "vips" { name(&object) } else { label(&object, "vpc.apoxy.dev/agent-instance") };
            let own = addresses(&object["status"][field]);
            held.extend(own.map(|address| (format!("{address} in {}", network(&object)), holder.clone())));
        }
    }
    assert_one_holder(held.into_iter());
}

/// Returns whether the address has index 1, which every agent uses for its own DNS server.
fn is_resolver(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.octets()[3] == 1,
        IpAddr::V6(address) => address.octets()[9..12] == [0, 0, 1],
    }
}

fn assert_one_holder(held: impl Iterator<Item = (String, String)>) {
    let mut holders = BTreeMap::new();
    for (address, holder) in held {
        let first = holders.entry(address.clone()).or_insert_with(|| holder.clone());
        assert!(*first == holder, "{address} has two holders: {first} and {holder}");
    }
}

/// Waits until the API and the agents' DNS match the model exactly.
pub fn wait_for(model: &Model, stage: &Stage) {
    let expected = expected(model);
    wait::until_eq(Vec::<String>::new(), || {
        let found = observed(model, stage);
        let missing = expected.difference(&found).map(|fact| format!("missing: {fact}"));
        missing.chain(found.difference(&expected).map(|fact| format!("unexpected: {fact}"))).collect::<Vec<_>>()
    });
    let ipv6 = model.members.keys().map(|member| stage.world.addresses_of(member)[0]).collect();
    stage.members.calls.lock().ipv6 = ipv6;
}

fn expected(model: &Model) -> Facts {
    let mut facts = Facts::new();
    for relay in (0..RELAYS).map(relay_name) {
        facts.extend([format!("relay {relay} is True/LeaseRenewed"), format!("lease relay-{relay}")]);
    }
    facts.insert(format!("relays have {} connections", 2 * model.members.len()));
    for network in model.networks.keys() {
        facts.insert(format!("network {network} is True/Provisioned"));
        facts.extend([format!("secret vpc-network-{network}"), format!("claim 1 of VPCNetwork {network}")]);
    }
    for (member, it) in &model.members {
        facts.extend([1, 2].map(|nth| format!("tunnel {nth} of {member} in {} with app={}", it.network, it.app)));
        facts.insert(format!("claim 1 of Member {member}"));
    }
    for (service, it) in &model.services {
        let members: BTreeSet<_> = model.selected_by(*it).collect();
        facts.insert(format!("service {service} counts {}", members.len()));
        facts.insert(format!("slices of {service} hold {members:?}"));
        let answer = if it.has_vips { BTreeSet::from([service]) } else { members };
        facts.extend(STEADY.map(|asker| format!("{}-{asker} resolves {service} to {answer:?}", it.network)));
        facts.extend(it.has_vips.then(|| format!("claim 1 of VPCService {service}")));
    }
    facts
}

fn observed(model: &Model, stage: &Stage) -> Facts {
    let (mut facts, mut counts) = (Facts::new(), BTreeMap::new());
    let mut nth = |what: String| *counts.entry(what).and_modify(|count| *count += 1).or_insert(1);
    facts.extend(list(stage, RELAY).iter().map(|it| format!("relay {} is {}", name(it), condition(it, "Ready"))));
    facts.extend(list(stage, LEASE).iter().map(|lease| format!("lease {}", name(lease))));
    let connections: u64 = stage.relays.iter().map(|relay| relay.metric("vpc_relay_members")).sum();
    facts.insert(format!("relays have {connections} connections"));
    facts.extend(list(stage, NETWORK).iter().map(|it| format!("network {} is {}", name(it), condition(it, "Ready"))));
    let secrets = list(stage, SECRET).into_iter().map(|secret| name(&secret));
    facts.extend(secrets.filter(|name| name.starts_with("vpc-network-")).map(|name| format!("secret {name}")));

    // This maps an address or a key's hash to its holder's name in the model.
    let mut owners = BTreeMap::new();
    for tunnel in list(stage, TUNNEL) {
        let (member, network) = (label(&tunnel, "tunnel.apoxy.dev/name"), network(&tunnel));
        facts.insert(format!(
            "tunnel {} of {member} in {network} with app={}",
            nth(member.clone()),
            label(&tunnel, "app")
        ));
        let own = addresses(&tunnel["status"]["addresses"]).map(|address| format!("{network} {address}"));
        owners.extend(own.chain([label(&tunnel, "vpc.apoxy.dev/agent-instance")]).map(|key| (key, member.clone())));
    }
    for service in list(stage, SERVICE) {
        facts.insert(format!("service {} counts {}", name(&service), service["status"]["endpointCount"]));
        let vips = addresses(&service["status"]["vips"]);
        owners.extend(vips.map(|address| (format!("{} {address}", network(&service)), name(&service))));
    }
    let owner = |key: String| owners.get(&key).cloned().unwrap_or(key);
    let claims = list(stage, CLAIM);
    let has_ipv4 = |claim: &&Value| claim["spec"]["index"].as_u64().is_some_and(|index| IPV4_INDEXES.contains(&index));
    for claim in &claims {
        let spec = &claim["spec"];
        let holder = format!("{} {}", text(&spec["holder"]["kind"]), owner(text(&spec["holder"]["name"])));
        let mut group = holder.clone();
        if !spec["index"].is_null() && !has_ipv4(&claim) {
            let taken = || claims.iter().filter(has_ipv4).filter(|it| it["spec"]["networkID"] == spec["networkID"]);
            if taken().count() < IPV4_INDEXES.count() && taken().all(|it| it["spec"]["holder"] != spec["holder"]) {
                facts.insert(format!("{holder} lacks IPv4 though an address is free"));
            }
            // A service that has gained an IPv4 address also keeps its IPv6-only claim.
            if holder.starts_with("VPCService") {
                group += " for IPv6";
            }
        }
        facts.insert(format!("claim {} of {holder}", nth(group)));
    }
    let mut sliced: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for slice in list(stage, SLICE) {
        let service = label(&slice, "vpc.apoxy.dev/service");
        let network = model.services.get(&service).map_or("", |service| service.network);
        let held = items(&slice["endpoints"]).iter().flat_map(|endpoint| addresses(&endpoint["addresses"]));
        sliced.entry(service).or_default().extend(held.map(|address| owner(format!("{network} {address}"))));
    }
    facts.extend(sliced.iter().map(|(service, members)| format!("slices of {service} hold {members:?}")));
    for (service, it) in &model.services {
        for asker in STEADY.map(|asker| format!("{}-{asker}", it.network)) {
            let question = format!("{service}.{}.vpc.internal", it.network);
            let reply = dns_query(stage.members.host(&asker), "198.19.0.1:53", Over::Udp, &question, RecordType::AAAA);
            let answer = outcome(&reply).unwrap_or_default().into_iter();
            let answer: BTreeSet<_> = answer.map(|address| owner(format!("{} {address}", it.network))).collect();
            facts.insert(format!("{asker} resolves {service} to {answer:?}"));
        }
    }
    facts
}

/// Waits until every member receives datagrams from every member of its network. This also shows that the datagrams
/// that test isolation between networks do get delivered.
pub fn every_member_hears_its_network(stage: &Stage) {
    let members = &stage.members;
    members.calls.lock().heard.clear();
    let pairs = members.agents.keys().flat_map(|a| members.agents.keys().map(move |b| (a.clone(), b.clone())));
    let pairs: BTreeSet<_> = pairs.filter(|(a, b)| members.network_of(a) == members.network_of(b)).collect();
    wait::until_eq(Vec::<(String, String)>::new(), || {
        pairs.difference(&members.calls.lock().heard).cloned().collect::<Vec<_>>()
    });
}

pub fn survivors_have_listed_again(stage: &Stage) {
    for role in [&stage.managers[0], &stage.relays[0]] {
        role.wait_for_metric(r#"vpc_watch_lists_total{kind="VPCNetwork"}"#, 2);
    }
}

/// The values that a run must not change, and the initial resource use of the processes that it never kills.
pub struct Baseline {
    constants: Value,
    usage: Vec<(u64, u64)>,
}

impl Baseline {
    pub fn take(stage: &Stage) -> Self {
        let ipv4 = stage.members.agents.keys().map(|member| stage.world.addresses_of(member)[1]);
        assert!(ipv4.collect::<BTreeSet<_>>().len() < stage.members.agents.len(), "the networks share no address");
        Self { constants: constants(stage), usage: survivors(stage).iter().map(|(_, role)| usage(role)).collect() }
    }

    pub fn compare(&self, stage: &Stage) {
        assert_eq!(constants(stage), self.constants);
        for ((name, role), &(descriptors, bytes)) in survivors(stage).iter().zip(&self.usage) {
            let now = usage(role);
            println!("{name}: {descriptors} to {} descriptors, {} to {} KiB", now.0, bytes >> 10, now.1 >> 10);
            wait::until(&format!("{name} to close its descriptors"), || {
                usage(role).0 <= descriptors + SPARE_DESCRIPTORS
            });
            assert!(now.1 <= bytes + SPARE_BYTES, "{name} has leaked memory");
        }
    }
}

fn constants(stage: &Stage) -> Value {
    json!(INHABITED.map(|network| {
        let status = stage.world.get(NETWORK, network)["status"].take();
        let addresses = STEADY.map(|member| stage.world.addresses_of(&format!("{network}-{member}")));
        json!([status["overlayCIDR"], status["credentials"], addresses])
    }))
}

fn survivors(stage: &Stage) -> Vec<(String, &Role)> {
    let steady = INHABITED.iter().flat_map(|network| STEADY.map(|member| format!("{network}-{member}")));
    let agents = steady.map(|name| (name.clone(), &stage.members.agents[&name]));
    agents.chain([("manager-0".to_owned(), &stage.managers[0]), (relay_name(0), &stage.relays[0])]).collect()
}

/// Returns the number of file descriptors, less one for each connected member, and the heap size in bytes.
fn usage(role: &Role) -> (u64, u64) {
    (role.process.descriptors().saturating_sub(role.metric("vpc_relay_members")), role.process.heap_bytes())
}
