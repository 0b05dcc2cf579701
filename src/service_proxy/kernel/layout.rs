//! Defines the nftables table: its fixed sets and chains, and what each frontend adds to them.
//!
//! A frontend without affinity or source ranges adds only set elements. None of them has a verdict, because the kernel
//! revalidates all verdicts whenever one is added. Endpoint `i` of `n` has the slot `n << 16 | i` in one shared map.
//! For each `n` in use, one rule looks up a random slot among those `n`.

use std::{
    fmt::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use ipnet::IpNet;
use vpc_platform::linux::filter::nftables::terms::{
    Data, Element, Field, Hook, Rule, Shape, Step, Type, Value, Verdict, drop_stray_resets,
};
use vpc_types::transport::Frontend;

use super::plan::{Origin, Pool, Route};
use crate::{Family, Locality, PodSources, Profile, Protocol};

const INTERNAL: &str = "cluster-ip-ports";
const EXTERNAL: &str = "external-ports";
const EXTERNAL_LOCAL: &str = "external-local-ports";
const REFUSED: &str = "no-endpoints";
const CLUSTER_IPS: &str = "cluster-ips";
const HAIRPINS: &str = "hairpins";
const FIREWALLS: &str = "firewalls";
/// Every frontend that has endpoints is in one of these sets.
pub const SERVED: [&str; 3] = [INTERNAL, EXTERNAL, EXTERNAL_LOCAL];

const FRONTEND_TYPE: &[Type] = &[Type::Address, Type::Protocol, Type::Port];
const SLOT_TYPE: &[Type] = &[Type::Address, Type::Protocol, Type::Port, Type::Number];
const FRONTEND: [Field; 3] = [Field::Destination, Field::Protocol, Field::Port];
const ORIGINAL_FRONTEND: [Field; 3] = [Field::OriginalDestination, Field::Protocol, Field::OriginalPort];

const MAX_ENDPOINTS: usize = u16::MAX as usize;
const DSTNAT: i32 = -100;
const FILTER: i32 = 0;
const SRCNAT: i32 = 100;
/// This priority runs after the chains of other proxies, which may serve an address that we do not know.
const LAST: i32 = 1000;

pub const SETS: [(&str, Shape); 11] = [
    (INTERNAL, Shape::Set(FRONTEND_TYPE)),
    (EXTERNAL, Shape::Set(FRONTEND_TYPE)),
    (EXTERNAL_LOCAL, Shape::Set(FRONTEND_TYPE)),
    (REFUSED, Shape::Set(FRONTEND_TYPE)),
    (CLUSTER_IPS, Shape::Set(&[Type::Address])),
    (HAIRPINS, Shape::Set(&[Type::Address, Type::Address])),
    (FIREWALLS, Shape::Verdicts(FRONTEND_TYPE)),
    (List::Main.endpoints(), Shape::Targets(SLOT_TYPE)),
    (List::Main.sticky(), Shape::Verdicts(FRONTEND_TYPE)),
    (List::Outside.endpoints(), Shape::Targets(SLOT_TYPE)),
    (List::Outside.sticky(), Shape::Verdicts(FRONTEND_TYPE)),
];

/// Selects a list of endpoints. Every frontend has a main list. An external frontend with a Local traffic policy has a
/// second list for clients outside the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum List {
    Main,
    Outside,
}

impl List {
    pub const ALL: [Self; 2] = [Self::Main, Self::Outside];

    pub const fn chain(self) -> &'static str {
        ["pick", "pick-local"][self as usize]
    }

    const fn endpoints(self) -> &'static str {
        ["endpoints", "local-endpoints"][self as usize]
    }

    const fn sticky(self) -> &'static str {
        ["affinities", "local-affinities"][self as usize]
    }

    /// Returns the rules of this list's chain, given the distinct endpoint counts that frontends have.
    pub fn rules(self, counts: impl Iterator<Item = u32>) -> Vec<Rule> {
        let try_slot = |count: u32| {
            let key = FRONTEND.into_iter().chain([Field::Random { first: count << 16, count }]);
            vec![Step::DnatByMap(key.collect(), self.endpoints().into())]
        };
        let sticky = vec![Step::VerdictByMap(FRONTEND.into(), self.sticky().into())];
        [sticky].into_iter().chain(counts.map(try_slot)).chain([vec![Step::Then(Verdict::Drop)]]).collect()
    }
}

pub struct Chain {
    pub name: &'static str,
    pub hook: Option<Hook>,
    pub rules: Vec<Rule>,
}

/// A part of the table that frontends share. It exists as long as any of them needs it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shared {
    Count(List, u32),
    Element(Element),
    Clients(String),
    Chain(String, Vec<Rule>),
}

/// Returns the chains that do not depend on any service.
pub fn fixed_chains(family: Family, profile: Profile, here: &Locality) -> Vec<Chain> {
    let chain = |name, hook, rules| Chain { name, hook, rules };
    let hooked = |name, hook, next| chain(name, Some(hook), vec![vec![goto(next)]]);
    let (pick, pods) = (goto(List::Main.chain()), pod_tests(family, &here.pods));
    let services = vec![
        vec![Step::VerdictByMap(FRONTEND.into(), FIREWALLS.into())],
        vec![is_in(&FRONTEND, INTERNAL), pick.clone()],
        vec![is_in(&FRONTEND, EXTERNAL), pick.clone()],
        vec![is_in(&FRONTEND, EXTERNAL_LOCAL), goto("external-local")],
        vec![is_in(&FRONTEND, REFUSED), goto("refuse")],
    ];
    let insiders = pods.iter().cloned().chain([Step::FromHost(true)]).map(|test| vec![test, pick.clone()]);
    let unallocated =
        of_family(family, &here.service_ranges).map(|range| vec![Step::To(range), Step::Then(Verdict::Drop)]);
    let wrong_port = vec![is_in(&[Field::Destination], CLUSTER_IPS), goto("refuse")];
    // An invalid packet is not translated, so it is dropped before the real holder of the address can send a reset.
    let untranslated = SERVED.map(|set| vec![is_in(&FRONTEND, set), Step::Then(Verdict::Drop)]);
    let check = |name, hook| chain(name, Some(hook), vec![vec![Step::Invalid, goto("invalid")]]);
    let mut chains = vec![
        hooked("output", Hook::Output(DSTNAT), "services"),
        hooked("output-last", Hook::Output(LAST), "unserved"),
        chain("services", None, services),
        chain("external-local", None, insiders.chain([vec![goto(List::Outside.chain())]]).collect()),
        chain("unserved", None, [wrong_port].into_iter().chain(unallocated).collect()),
        // TCP is refused with a reset, because the kernel rate-limits ICMP errors but not resets.
        chain("refuse", None, vec![vec![Step::Is(Protocol::Tcp), Step::Reset], vec![Step::Reject]]),
        check("output-filter", Hook::FilterOutput(FILTER)),
        chain("invalid", None, [drop_stray_resets()].into_iter().chain(untranslated).collect()),
    ];
    if let Profile::Node { masquerade_all } = profile {
        chains.extend([
            hooked("prerouting", Hook::Prerouting(DSTNAT), "services"),
            hooked("prerouting-last", Hook::Prerouting(LAST), "unserved"),
            check("prerouting-filter", Hook::FilterPrerouting(FILTER)),
            chain("postrouting", Some(Hook::Postrouting(SRCNAT)), vec![vec![Step::Translated, goto("masquerading")]]),
            chain("masquerading", None, masquerading(masquerade_all, &pods)),
        ]);
    }
    chains
}

/// Returns the masquerading rules. They match the connection's original destination, so they need no packet mark that
/// other programs might also use.
fn masquerading(masquerade_all: bool, pods: &[Step]) -> Vec<Rule> {
    let sent_to = |set| vec![is_in(&ORIGINAL_FRONTEND, set), Step::Masquerade];
    let mut rules =
        vec![vec![is_in(&[Field::Source, Field::Destination], HAIRPINS), Step::Masquerade], sent_to(EXTERNAL)];
    rules.extend(masquerade_all.then(|| sent_to(INTERNAL)));
    for test in pods {
        rules.push(vec![test.clone(), Step::Then(Verdict::Return)]);
        if matches!(test, Step::FromInterface(_)) {
            // A packet that stays on the pods' bridge no longer has an input interface at this hook.
            rules.push(vec![Step::FromNoInterface, Step::FromHost(false), Step::Then(Verdict::Return)]);
        }
    }
    rules.extend((!masquerade_all && !pods.is_empty()).then(|| sent_to(INTERNAL)));
    rules.push(vec![is_in(&ORIGINAL_FRONTEND, EXTERNAL_LOCAL), Step::FromHost(true), Step::Masquerade]);
    rules
}

fn pod_tests(family: Family, pods: &PodSources) -> Vec<Step> {
    match pods {
        PodSources::Ranges(ranges) => of_family(family, ranges).map(Step::From).collect(),
        PodSources::Interface(pattern) => vec![Step::FromInterface(pattern.clone())],
    }
}

/// Returns a canary, which is an element that no packet matches. If it is missing, another program has flushed the set.
pub fn canary(family: Family, set: &'static str, shape: Shape) -> Element {
    let address: IpAddr = match family {
        Family::V4 => Ipv4Addr::from_bits(255).into(),
        Family::V6 => Ipv6Addr::from_bits(255).into(),
    };
    let (key, data) = match shape {
        Shape::Set(key) => (key, None),
        Shape::Targets(key) => (key, Some(Data::Target((address, 0).into()))),
        Shape::Verdicts(key) => (key, Some(Data::Verdict(Verdict::Drop))),
        Shape::Addresses => (&[Type::Address][..], Some(Data::Address(address))),
        Shape::Timed | Shape::Intervals => (&[Type::Address][..], None),
    };
    let value = |part: &Type| match part {
        Type::Address => Value::Address(address),
        Type::Protocol => Value::Protocol(Protocol::Tcp),
        Type::Port => Value::Port(0),
        Type::Number => Value::Number(0),
    };
    Element { set, key: key.iter().map(value).collect(), data }
}

/// Returns the elements that belong to this frontend alone.
pub fn elements(frontend: Frontend, route: &Route) -> Vec<Element> {
    let key = [Value::Address(frontend.address), Value::Protocol(frontend.protocol), Value::Port(frontend.port)];
    let jump = |set, chain| Element { set, key: key.into(), data: Some(Data::Verdict(Verdict::Jump(chain))) };
    let set = match route.origin {
        _ if !route.pool.selection.has_any => REFUSED,
        Origin::ClusterIp => INTERNAL,
        _ if route.is_local => EXTERNAL_LOCAL,
        _ => EXTERNAL,
    };
    let mut elements = vec![Element { set, key: key.into(), data: None }];
    elements.extend(route.allowed_sources.as_deref().map(|ranges| jump(FIREWALLS, firewall_name(ranges))));
    for (list, is_local, targets) in lists(route) {
        elements.extend(targets.iter().zip((targets.len() as u32) << 16..=u32::MAX).map(|(target, slot)| Element {
            set: list.endpoints(),
            key: key.into_iter().chain([Value::Number(slot)]).collect(),
            data: Some(Data::Target(*target)),
        }));
        elements.extend(route.pool.affinity.map(|_| jump(list.sticky(), sticky_name(&route.pool, is_local))));
    }
    elements
}

pub fn shared(frontend: Frontend, route: &Route, profile: Profile) -> Vec<Shared> {
    let member = |set, addresses: &[IpAddr]| {
        Shared::Element(Element { set, key: addresses.iter().copied().map(Value::Address).collect(), data: None })
    };
    let mut shared = Vec::new();
    shared.extend((route.origin == Origin::ClusterIp).then(|| member(CLUSTER_IPS, &[frontend.address])));
    if profile != Profile::Member {
        shared.extend(route.pool.nearby.iter().map(|&address| member(HAIRPINS, &[address, address])));
    }
    if let Some(ranges) = &route.allowed_sources {
        let allow = ranges.iter().map(|range| vec![Step::From(*range), Step::Then(Verdict::Return)]);
        shared.push(Shared::Chain(firewall_name(ranges), allow.chain([vec![Step::Then(Verdict::Drop)]]).collect()));
    }
    for (list, is_local, targets) in lists(route) {
        shared.push(Shared::Count(list, targets.len() as u32));
        if let Some(timeout) = route.pool.affinity {
            let sets: Vec<_> =
                targets.iter().map(|target| pool_name("clients", &route.pool, &target.to_string())).collect();
            shared.push(Shared::Chain(sticky_name(&route.pool, is_local), sticky_rules(targets, &sets, timeout)));
            shared.extend(sets.into_iter().map(Shared::Clients));
        }
    }
    shared
}

/// Returns the route's non-empty endpoint lists, each with whether it holds the port's node-local endpoints.
fn lists(route: &Route) -> impl Iterator<Item = (List, bool, &[SocketAddr])> {
    let (selection, is_internal) = (&route.pool.selection, route.origin == Origin::ClusterIp);
    let outside = (route.is_local && !is_internal).then_some((List::Outside, true));
    [(List::Main, route.is_local && is_internal)].into_iter().chain(outside).filter_map(|(list, is_local)| {
        let targets = if is_local { &selection.local } else { &selection.cluster };
        (!targets.is_empty()).then(|| (list, is_local, &targets[..targets.len().min(MAX_ENDPOINTS)]))
    })
}

/// Returns the rules for session affinity. A new client that fits in no set falls back to the plain random choice.
fn sticky_rules(targets: &[SocketAddr], sets: &[String], timeout: Duration) -> Vec<Rule> {
    let send =
        |test, index: usize| vec![test, Step::Remember(sets[index].clone(), timeout), Step::Dnat(targets[index])];
    let known = (0..targets.len()).map(|index| send(is_in(&[Field::Source], &sets[index]), index));
    known.chain((0..targets.len()).map(|index| send(Step::OneIn((targets.len() - index) as u32), index))).collect()
}

fn sticky_name(pool: &Pool, is_local: bool) -> String {
    pool_name("affinity", pool, if is_local { "local" } else { "cluster" })
}

fn pool_name(kind: &str, pool: &Pool, detail: &str) -> String {
    hashed_name(kind, [&pool.service, pool.port_name.as_str(), &(pool.protocol as u8).to_string(), detail])
}

fn firewall_name(ranges: &[IpNet]) -> String {
    hashed_name("firewall", ranges.iter().map(IpNet::to_string))
}

/// Derives a name from a hash. The result must stay the same across releases, or an upgrade loses clients' affinity.
fn hashed_name(kind: &str, parts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
    for part in parts {
        hash.update(&(part.as_ref().len() as u64).to_be_bytes());
        hash.update(part.as_ref().as_bytes());
    }
    hash.finish().as_ref()[..16].iter().fold(format!("{kind}-"), |mut name, byte| {
        write!(name, "{byte:02x}").ok();
        name
    })
}

fn of_family(family: Family, ranges: &[IpNet]) -> impl Iterator<Item = IpNet> {
    ranges.iter().copied().filter(move |range| family.has(range.addr()))
}

fn is_in(key: &[Field], set: &str) -> Step {
    Step::In(key.into(), set.into())
}

fn goto(chain: &str) -> Step {
    Step::Then(Verdict::Goto(chain.into()))
}
