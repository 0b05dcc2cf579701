//! Puts items into so few groups that a map of any network stays readable. It does no I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;
use vpc_types::labels::Labels;

use super::{Item, Kind, Link, State};

/// The usual names of the label that says what a member is, in the order of preference.
const NAMING_LABELS: [&str; 6] = ["app", "app.kubernetes.io/name", "team", "group", "role", "kind"];
const MAX_LABELS_OFFERED: usize = 40;

/// One item, or several of one kind.
#[derive(Clone, Serialize)]
pub struct Group {
    pub id: String,
    pub kind: Kind,
    pub title: String,
    pub count: usize,
    pub unhealthy: usize,
    pub state: State,
    /// This is set for a single item.
    pub item: Option<Link>,
    pub detail: String,
}

pub struct Groups {
    pub all: Vec<Group>,
    places: HashMap<Link, usize>,
    /// The labels that would make groups.
    pub labels: Vec<String>,
}

impl Groups {
    /// A person stands for their machines. `items` must have the unhealthy ones first, which then keep their own boxes.
    pub fn of(items: &[Item], wanted_label: Option<&str>) -> Self {
        let mut by_kind = BTreeMap::<_, Vec<_>>::new();
        let is_personal =
            |item: &Item| item.link.kind == Kind::Machine && item.members.iter().any(|it| it.user().is_some());
        for item in items.iter().filter(|item| !is_personal(item)) {
            let labels: Labels = item.members.iter().flat_map(|member| member.own_labels()).collect();
            by_kind.entry(item.link.kind).or_default().push((item, labels));
        }
        let keys = BTreeSet::from_iter(by_kind.values().flatten().flat_map(|(_, labels)| labels.keys().cloned()));
        let mut this = Self {
            all: Vec::new(),
            places: HashMap::new(),
            labels: keys.into_iter().take(MAX_LABELS_OFFERED).collect(),
        };
        for (kind, items) in by_kind {
            this.add_kind(kind, &items, wanted_label);
        }
        this
    }

    pub fn of_item(&self, link: &Link) -> Option<&Group> {
        Some(&self.all[*self.places.get(link)?])
    }

    fn add_kind(&mut self, kind: Kind, items: &[(&Item, Labels)], wanted_label: Option<&str>) {
        let (limit, has_labels) = (boxes_for(kind), items.iter().any(|(_, labels)| !labels.is_empty()));
        let label = wanted_label.filter(|_| has_labels).map(str::to_owned);
        let label = label.or_else(|| (items.len() > limit).then(|| best_label(items, limit)).flatten());
        let mut groups = Vec::<(Option<String>, Vec<&Item>)>::new();
        match &label {
            None if items.len() > limit && is_for_members(kind) => {
                groups.push((None, items.iter().map(|(item, _)| *item).collect()))
            }
            None => groups.extend(items.iter().map(|(item, _)| (Some(item.name.clone()), vec![*item]))),
            Some(key) => {
                let mut by_value = BTreeMap::<_, Vec<_>>::new();
                items.iter().for_each(|(item, labels)| by_value.entry(labels.get(key)).or_default().push(*item));
                groups.extend(
                    by_value.into_iter().map(|(value, items)| (value.map(|value| format!("{key}={value}")), items)),
                );
                groups.sort_by_key(|(title, items)| (title.is_none(), std::cmp::Reverse(items.len())));
            }
        }
        if groups.len() > limit {
            let rest = groups.split_off(limit - 1).into_iter().flat_map(|(_, items)| items).collect();
            groups.push((None, rest));
        }
        // The order must not follow health or size, or boxes would jump about.
        groups.sort_by(|a, b| (a.0.is_none(), &a.0).cmp(&(b.0.is_none(), &b.0)));
        let is_whole = groups.len() == 1;
        for (title, items) in groups {
            let single = if let ([item], None, Some(_)) = (&items[..], &label, &title) { Some(*item) } else { None };
            let id = single.map(|item| format!("#{}", item.link.id)).or(title.clone()).unwrap_or_default();
            self.places.extend(items.iter().map(|item| (item.link.clone(), self.all.len())));
            self.all.push(Group {
                id: format!("{kind:?}:{id}"),
                kind,
                title: title.unwrap_or_else(|| if is_whole { "All" } else { "Others" }.to_owned()),
                count: items.len(),
                unhealthy: items.iter().filter(|item| item.state.is_unhealthy()).count(),
                state: items.iter().map(|item| item.state).min().unwrap_or(State::Ready),
                item: single.map(|item| item.link.clone()),
                detail: single.map(detail_of).unwrap_or_default(),
            });
        }
    }
}

fn boxes_for(kind: Kind) -> usize {
    match kind {
        Kind::Service | Kind::Policy => 10,
        Kind::Machine | Kind::Relay => 6,
        Kind::Person | Kind::Device | Kind::Router | Kind::Proxy => 4,
    }
}

/// Of many services or policies the first few are worth a box each, but not of many members.
fn is_for_members(kind: Kind) -> bool {
    matches!(kind, Kind::Person | Kind::Machine | Kind::Device)
}

/// Picks the label whose most common values cover the most items, and do not put them all together.
fn best_label(items: &[(&Item, Labels)], limit: usize) -> Option<String> {
    let mut counts = BTreeMap::<_, HashMap<_, usize>>::new();
    for (key, value) in items.iter().flat_map(|(_, labels)| labels) {
        *counts.entry(key).or_default().entry(value).or_default() += 1;
    }
    let score = |(key, values): &(&String, HashMap<_, usize>)| {
        let mut sizes = Vec::from_iter(values.values().copied());
        sizes.sort_by_key(|size| std::cmp::Reverse(*size));
        let covered: usize = sizes.iter().take(limit).sum();
        let rank = NAMING_LABELS.iter().rev().position(|name| name == key).filter(|_| 2 * covered >= items.len());
        (sizes[0] < items.len() && sizes[0] > 1, rank, covered)
    };
    counts.into_iter().max_by_key(score).map(|(key, _)| key.clone())
}

fn detail_of(item: &Item) -> String {
    let list =
        |field: &str| Vec::from_iter(item.entry[field].as_array().into_iter().flatten().filter_map(|it| it.as_str()));
    let count =
        |field: &str, noun| vpc_command_line::output::count(item.entry[field].as_u64().unwrap_or(0) as usize, noun);
    match item.link.kind {
        Kind::Person => vpc_command_line::output::count(item.members.len(), "machine"),
        Kind::Machine | Kind::Device => list("addresses").last().copied().unwrap_or_default().to_owned(),
        Kind::Router => [list("routes"), list("domains")].concat().join(", "),
        Kind::Service => [count("endpointCount", "endpoint")]
            .into_iter()
            .chain(list("ports").into_iter().map(str::to_owned))
            .collect::<Vec<_>>()
            .join(" · "),
        Kind::Relay => count("members", "member"),
        Kind::Proxy => list("names").join(", "),
        Kind::Policy => item.entry["rule"].as_str().unwrap_or_default().to_owned(),
    }
}
