//! Lists what a network has as items of the console, each with its entry of `kubectl vpc status`. It does no I/O.

mod groups;
mod page;
mod rule;

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde::Serialize;
use serde_json::{Value, json};
use vpc_api::network::VPCNetwork;
use vpc_protocol::audit::End;
use vpc_types::{credential::DEVICE, labels};

pub use self::{
    groups::{Group, Groups},
    page::page,
};
use crate::{
    doctor::resources::{OF_IDLE_DEVICES, WARNINGS},
    member::MemberSummary,
    snapshot::Snapshot,
    status::status,
};

const USUAL_LIMIT: usize = 100;
const MAX_LIMIT: usize = 2000;
const MAX_UNHEALTHY: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Relay,
    Service,
    Proxy,
    Router,
    Policy,
    Person,
    Machine,
    Device,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Failing,
    Warning,
    Ready,
    Offline,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Link {
    pub kind: Kind,
    pub id: String,
}

#[derive(Clone, Serialize)]
pub struct Item<'a> {
    #[serde(flatten)]
    pub link: Link,
    pub name: String,
    pub state: State,
    pub entry: Value,
    /// A machine, router or device is one member, and a person is theirs.
    #[serde(skip)]
    pub members: Vec<&'a MemberSummary>,
}

pub struct Wanted<'a> {
    pub kind: Option<&'a str>,
    pub words: Option<&'a str>,
    /// The ID of one of the map's groups, when it is grouped by this label.
    pub group: Option<&'a str>,
    pub group_by: Option<&'a str>,
}

impl Kind {
    fn is_named(self, name: &str) -> bool {
        json!(self) == name
    }
}

impl State {
    fn of(kind: Kind, entry: &Value) -> Self {
        let reasons =
            Vec::from_iter(entry["problems"].as_array().into_iter().flatten().filter_map(|it| it["reason"].as_str()));
        let are_among = |known: &[&str]| reasons.iter().all(|reason| known.contains(reason));
        match entry["ready"] == true {
            _ if kind == Kind::Device && are_among(&OF_IDLE_DEVICES) => {
                if entry["connected"] != false {
                    Self::Ready
                } else {
                    Self::Offline
                }
            }
            true if reasons.is_empty() => Self::Ready,
            false if !are_among(&WARNINGS) || kind == Kind::Service => Self::Failing,
            _ => Self::Warning,
        }
    }

    pub fn is_unhealthy(self) -> bool {
        self < Self::Ready
    }
}

impl Link {
    pub fn to_member(member: &MemberSummary) -> Self {
        if let Some(device) = member.issuer(DEVICE) {
            return Self { kind: Kind::Device, id: device.to_owned() };
        }
        let kind = if member.routes.is_empty() && member.domains.is_empty() { Kind::Machine } else { Kind::Router };
        // Names need not be unique, and a Tunnel lasts only for one connection.
        let key = member.labels().get(labels::AGENT_INSTANCE).cloned();
        Self { kind, id: key.unwrap_or_else(|| member.tunnels[0].name_any()) }
    }

    /// A flow does not tell a router from a machine, so `page` takes either kind for both.
    pub fn to_end(end: &End) -> Option<Self> {
        let identity = end.identity.as_ref()?;
        Some(match &identity.credential {
            Some(credential) if credential.kind == DEVICE => Self { kind: Kind::Device, id: credential.name.clone() },
            _ => Self { kind: Kind::Machine, id: identity.key?.instance() },
        })
    }
}

impl<'a> Item<'a> {
    fn new(link: Link, entry: Value, members: Vec<&'a MemberSummary>) -> Self {
        let name = entry["name"].as_str().unwrap_or_default().to_owned();
        Self { state: State::of(link.kind, &entry), link, name, entry, members }
    }

    fn named(kind: Kind, entry: Value) -> Self {
        Self::new(Link { kind, id: entry["name"].as_str().unwrap_or_default().to_owned() }, entry, Vec::new())
    }

    /// Returns all the text of its entry, with labels as `key=value`.
    fn text(&self) -> String {
        fn add(value: &Value, key: &str, text: &mut String) {
            match value {
                Value::Object(fields) => fields.iter().for_each(|(key, value)| add(value, key, text)),
                Value::Array(values) => values.iter().for_each(|value| add(value, "", text)),
                Value::String(word) => *text += &format!("{key}{}{word} ", if key.is_empty() { "" } else { "=" }),
                _ => {}
            }
        }
        let mut text = String::new();
        for (field, value) in self.entry.as_object().into_iter().flatten() {
            match value {
                Value::Array(problems) if field == "problems" => {
                    problems.iter().for_each(|it| add(&it["reason"], "", &mut text))
                }
                value => add(value, "", &mut text),
            }
        }
        text.to_lowercase()
    }
}

/// Returns the network's own entry and its items, the unhealthy ones first.
pub fn all<'a>(snapshot: &'a Snapshot, network: &str) -> (Value, Vec<Item<'a>>) {
    let mut status = json!(status(snapshot, Some(network)));
    let mut own = status["networks"][0].take();
    let take = |list: &mut Value| if let Value::Array(entries) = list.take() { entries } else { Vec::new() };
    let mut items =
        Vec::from_iter(take(&mut status["relays"]).into_iter().map(|entry| Item::named(Kind::Relay, entry)));
    for (kind, field) in
        [(Kind::Service, "services"), (Kind::Policy, "policies"), (Kind::Proxy, "proxies"), (Kind::Device, "devices")]
    {
        items.extend(take(&mut own[field]).into_iter().map(|entry| Item::named(kind, entry)));
    }
    let rules = BTreeMap::from_iter(snapshot.policies_of(network).map(|it| (it.name_any(), &it.spec)));
    for item in items.iter_mut().filter(|item| item.link.kind == Kind::Policy) {
        item.entry["rule"] = json!(rules.get(&item.name).map(|spec| rule::summary_of(spec)));
    }
    let mut devices = BTreeMap::from_iter(
        items.iter_mut().filter(|item| item.link.kind == Kind::Device).map(|item| (item.link.id.clone(), item)),
    );
    let (mut members, mut people) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for absent in snapshot.absent.iter().filter(|absent| absent.network == network) {
        devices.entry(Link::to_member(absent).id).and_modify(|device| device.members.push(absent));
    }
    for (member, entry) in snapshot.members_of(network).zip(take(&mut own["members"])) {
        member.user().inspect(|user| people.entry(*user).or_default().push(member));
        match member.issuer(DEVICE).and_then(|name| devices.get_mut(name)) {
            Some(device) => device.members.push(member),
            None => members.push(Item::new(Link::to_member(member), entry, vec![member])),
        }
    }
    items.extend(members);
    for (user, machines) in people {
        let names = Vec::from_iter(machines.iter().map(|machine| &machine.name));
        let labels = labels::Labels::from_iter(machines.iter().flat_map(|machine| machine.own_labels()));
        let entry = json!({"name": user, "ready": true, "problems": [], "machines": names, "labels": labels});
        items.push(Item::new(Link { kind: Kind::Person, id: user.to_owned() }, entry, machines));
    }
    items.sort_by(|a, b| (a.state, a.link.kind, &a.name).cmp(&(b.state, b.link.kind, &b.name)));
    for field in ["manager", "devicesProblem", "unreadable"] {
        own[field] = status[field].take();
    }
    (own, items)
}

pub fn overview(snapshot: &Snapshot, network: &VPCNetwork) -> Value {
    let ((entry, items), mut counts) = (all(snapshot, &network.name_any()), BTreeMap::<_, [usize; 2]>::new());
    for item in &items {
        let [total, unhealthy] = counts.entry(item.link.kind).or_default();
        (*total, *unhealthy) = (*total + 1, *unhealthy + usize::from(item.state.is_unhealthy()));
    }
    let unhealthy = Vec::from_iter(items.iter().filter(|item| item.state.is_unhealthy()).take(MAX_UNHEALTHY));
    json!({"entry": entry, "counts": counts, "unhealthy": unhealthy, "hasFlowLogs": network.has_flow_logs()})
}

pub fn list(snapshot: &Snapshot, network: &VPCNetwork, wanted: &Wanted, limit: Option<usize>) -> Value {
    let ((_, items), words) = (all(snapshot, &network.name_any()), wanted.words.unwrap_or_default().to_lowercase());
    let group = wanted.group.map(|id| (Groups::of(&items, wanted.group_by), id));
    let is_wanted = |item: &&Item| {
        wanted.kind.is_none_or(|kind| item.link.kind.is_named(kind))
            && group.as_ref().is_none_or(|(groups, id)| groups.of_item(&item.link).is_some_and(|group| group.id == *id))
            && (words.is_empty() || {
                let text = item.text();
                words.split_whitespace().all(|word| text.contains(word))
            })
    };
    let found = Vec::from_iter(items.iter().filter(is_wanted));
    json!({"total": found.len(), "items": found[..limit.unwrap_or(USUAL_LIMIT).min(MAX_LIMIT).min(found.len())]})
}
