//! The desired state of a soak run, and random changes to it. This module does no I/O.

use std::{collections::BTreeMap, fmt};

use fastrand::Rng;
use serde_json::{Value, json};

/// The networks that have members. They exist for the whole run.
pub const INHABITED: [&str; 2] = ["red", "blue"];
/// The range has five member addresses, so with three members in each network, at least one is used in both.
pub const IPV4_RANGE: &str = "198.19.0.0/29";
/// The members of each network that no change or fault affects.
pub const STEADY: [&str; 2] = ["a", "b"];
/// The member of each network that faults affect.
pub const PRONE: &str = "prone";

const APPS: [&str; 2] = ["web", "db"];

pub struct Model {
    /// Each network's `ndots`, by network name.
    pub networks: BTreeMap<String, u8>,
    pub services: BTreeMap<String, Service>,
    pub members: BTreeMap<String, Member>,
}

#[derive(Clone, Copy, Debug)]
pub struct Service {
    pub network: &'static str,
    pub app: &'static str,
    pub has_vips: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub network: &'static str,
    pub app: &'static str,
}

/// A change to the named object. `None` removes the object.
pub enum Change {
    Network(String, Option<u8>),
    Service(String, Option<Service>),
    Member(String, Option<Member>),
}

impl Model {
    pub fn new() -> Self {
        let members = INHABITED.into_iter().flat_map(|network| {
            let names = STEADY.into_iter().chain([PRONE]).zip(APPS.into_iter().cycle());
            names.map(move |(name, app)| (format!("{network}-{name}"), Member { network, app }))
        });
        Self {
            networks: INHABITED.map(|name| (name.to_owned(), 1)).into(),
            services: BTreeMap::new(),
            members: members.collect(),
        }
    }

    /// Makes a random change and returns it. While the API server is unavailable, only members can change.
    pub fn change(&mut self, rng: &mut Rng, has_api: bool) -> Change {
        let (network, app, slot) = (INHABITED[rng.usize(..2)], APPS[rng.usize(..2)], rng.u8(..2));
        match if has_api { rng.u8(..8) } else { 0 } {
            0 | 1 => {
                let name = format!("{network}-guest-{slot}");
                let member = (!self.members.contains_key(&name)).then_some(Member { network, app });
                Change::Member(set(&mut self.members, name, member), member)
            }
            2 => {
                let ndots = Some(rng.u8(1..5));
                Change::Network(set(&mut self.networks, network.to_owned(), ndots), ndots)
            }
            3 | 4 => {
                let name = format!("empty-{}", rng.u8(..3));
                let ndots = (!self.networks.contains_key(&name)).then_some(1);
                Change::Network(set(&mut self.networks, name, ndots), ndots)
            }
            _ => {
                let service = (rng.u8(..4) > 0).then_some(Service { network, app, has_vips: rng.bool() });
                Change::Service(set(&mut self.services, format!("{network}-service-{slot}"), service), service)
            }
        }
    }

    pub fn selected_by(&self, service: Service) -> impl Iterator<Item = &String> {
        let selects = move |member: &Member| (member.network, member.app) == (service.network, service.app);
        self.members.iter().filter(move |(_, member)| selects(member)).map(|(name, _)| name)
    }
}

fn set<T>(all: &mut BTreeMap<String, T>, name: String, value: Option<T>) -> String {
    match value {
        Some(value) => all.insert(name.clone(), value),
        None => all.remove(&name),
    };
    name
}

pub fn network_spec(ndots: u8) -> Value {
    json!({"ipv4CIDR": IPV4_RANGE, "dns": {"ndots": ndots}})
}

impl Service {
    pub fn spec(self) -> Value {
        let mut spec = json!({"networkRef": {"name": self.network}, "selector": {"matchLabels": {"app": self.app}}});
        if self.has_vips {
            spec["ports"] = json!([{"name": "http", "port": 80}]);
        }
        spec
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Network(name, ndots) => write!(f, "network {name}: {ndots:?}"),
            Self::Service(name, service) => write!(f, "service {name}: {service:?}"),
            Self::Member(name, member) => write!(f, "member {name}: {member:?}"),
        }
    }
}
