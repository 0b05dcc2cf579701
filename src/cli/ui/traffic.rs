//! Keeps the latest event of each recent flow, for the console's table and map. It does no I/O.

use std::collections::{BTreeMap, HashMap, VecDeque};

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use vpc_protocol::{
    audit::{End, Flow, Verdict},
    flows::Phase,
};
use vpc_types::labels;

use super::items::{Kind, Link};
use crate::flows::{
    describe_gap,
    event::{Body, Event, name_of, port_of},
    filter::Filter,
};

/// This many flows of each verdict are kept, so that allowed ones never push a denial out.
const MAX_FLOWS: usize = 5000;
const MAX_GAPS: usize = 5;
const MAX_ROWS: usize = 200;
/// A sender reports its own refusal within this time of the relay's, which says less.
const SAME_ATTEMPT: SignedDuration = SignedDuration::from_secs(10);

#[derive(Default)]
pub struct Traffic {
    /// By verdict, and then by a number that grows with each new flow.
    flows: [BTreeMap<u64, Flow>; 2],
    numbers: HashMap<Identity, u64>,
    last_number: u64,
    gaps: VecDeque<Event>,
    pub problems: Vec<String>,
    /// No flow after this time is missing here. It is `None` until a relay has answered.
    pub complete_since: Option<Timestamp>,
}

/// One connection has an entry for each service that a Proxy has taken it to.
type Identity = (String, String, Vec<String>, Verdict);

#[derive(Serialize)]
pub struct Table<'a> {
    rows: Vec<Row<'a>>,
    total: usize,
    gaps: Vec<(Timestamp, String)>,
    problems: &'a [String],
    since: Option<Timestamp>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row<'a> {
    number: u64,
    from: Party,
    to: Party,
    via: Vec<Party>,
    port: String,
    flow: &'a Flow,
}

#[derive(Serialize)]
struct Party {
    name: String,
    link: Option<Link>,
}

impl Traffic {
    pub fn add(&mut self, events: Vec<Event>, problems: Vec<String>, complete_since: Option<Timestamp>) {
        (self.problems, self.complete_since) = (problems, self.complete_since.max(complete_since));
        for event in events {
            match event.body {
                Body::Flow(flow) => self.add_flow(*flow),
                Body::Gap(_) => {
                    self.gaps.truncate(MAX_GAPS - 1);
                    self.gaps.push_front(event);
                }
            }
        }
    }

    fn add_flow(&mut self, flow: Flow) {
        let flows = &mut self.flows[flow.verdict as usize];
        if flow.phase == Phase::Attempt {
            let is_its_lookup = |other: &Flow| {
                let is_same = |one: &End, other: &End| {
                    one.address == other.address || one.identity.is_some() && one.identity == other.identity
                };
                let has_same_target =
                    is_same(&other.to, &flow.to) || !flow.services.is_empty() && other.services == flow.services;
                other.phase == Phase::Lookup
                    && other.network == flow.network
                    && is_same(&other.from, &flow.from)
                    && has_same_target
            };
            let recent = flows
                .iter()
                .rev()
                .take(MAX_ROWS)
                .filter(|(_, other)| flow.started.duration_since(other.started).abs() < SAME_ATTEMPT);
            let lookup = recent.filter(|(_, other)| is_its_lookup(other)).map(|(number, _)| *number).next();
            lookup.map(|number| flows.remove(&number));
        }
        self.last_number += 1;
        let number = identity_of(&flow)
            .map_or(self.last_number, |identity| *self.numbers.entry(identity).or_insert(self.last_number));
        flows.insert(number, flow);
        if let Some((_, oldest)) = (flows.len() > MAX_FLOWS).then(|| flows.pop_first()).flatten() {
            self.complete_since = self.complete_since.max(Some(oldest.last_seen));
            identity_of(&oldest).map(|identity| self.numbers.remove(&identity));
        }
    }

    pub fn flows(&self) -> impl Iterator<Item = &Flow> {
        self.flows.iter().flat_map(BTreeMap::values)
    }

    pub fn row(&self, number: u64) -> Option<Flow> {
        self.flows.iter().find_map(|flows| flows.get(&number)).cloned()
    }

    /// Lists the newest flows that match. `words` may be anywhere in a row, and `of` is an item's kind and ID.
    pub fn table(
        &self,
        filter: &Filter,
        verdict: Option<&str>,
        words: Option<&str>,
        of: Option<(&str, &str)>,
    ) -> Table<'_> {
        let words = words.unwrap_or_default().to_lowercase();
        let has_words = |flow: &Flow| {
            let ends = flow.via.iter().chain([&flow.from, &flow.to]);
            let names = ends.flat_map(|end| [name_of(end), end.address.map(|it| it.to_string()).unwrap_or_default()]);
            let text = Vec::from_iter(names.chain([port_of(flow), flow.services.join(" "), flow.policies.join(" ")]));
            let text = text.join(" ").to_lowercase();
            words.split_whitespace().all(|word| text.contains(word))
        };
        let matches = |(_, flow): &(&u64, &Flow)| {
            filter.admits_flow(flow)
                && verdict.is_none_or(|wanted| (wanted == "denied") == (flow.verdict == Verdict::Denied))
                && of.is_none_or(|(kind, id)| involves(flow, kind, id))
                && (words.is_empty() || has_words(flow))
        };
        let mut found = Vec::from_iter(self.flows.iter().flatten().filter(matches));
        found.sort_by_key(|(number, flow)| std::cmp::Reverse((flow.started, **number)));
        let party = |end: &End| Party { name: name_of(end), link: Link::to_end(end) };
        let rows = found.iter().take(MAX_ROWS).map(|&(&number, flow)| {
            let via = flow.via.iter().map(party).collect();
            Row { number, from: party(&flow.from), to: party(&flow.to), via, port: port_of(flow), flow }
        });
        let gap =
            |event: &Event| if let Body::Gap(gap) = &event.body { Some((event.time, describe_gap(gap))) } else { None };
        let gaps = self.gaps.iter().filter(|event| filter.admits(event)).filter_map(gap).collect();
        Table { rows: rows.collect(), total: found.len(), gaps, problems: &self.problems, since: self.complete_since }
    }
}

/// Only what was verified counts, since a member can call itself by any other item's name.
fn involves(flow: &Flow, kind: &str, id: &str) -> bool {
    let mut ends = flow.via.iter().chain([&flow.from, &flow.to]);
    match kind {
        "service" => flow.services.iter().any(|name| name == id),
        "policy" => flow.policies.iter().any(|name| name == id),
        "person" => ends.any(|end| end.identity.as_ref().is_some_and(|it| it.user.as_deref() == Some(id))),
        "proxy" => ends.any(|end| labels::proxy_of(&end.labels) == Some(id)),
        _ => {
            ends.filter_map(Link::to_end).any(|link| link.id == id && (link.kind == Kind::Device) == (kind == "device"))
        }
    }
}

fn identity_of(flow: &Flow) -> Option<Identity> {
    let routes = if flow.to.address.is_none() { flow.services.clone() } else { Vec::new() };
    Some((flow.network.clone(), flow.id.clone()?, routes, flow.verdict))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::flows::event::tests::flow;

    #[test]
    fn a_flow_has_one_row_and_a_denial_outlasts_a_flood() {
        let mut traffic = Traffic::default();
        traffic.add_flow(flow(json!({"id": null, "phase": "lookup"})));
        traffic.add_flow(flow(json!({})));
        let allowed = flow(json!({"verdict": "allowed"}));
        for (id, phase) in (0..2 * MAX_FLOWS).flat_map(|id| [(id, Phase::Start), (id, Phase::End)]) {
            traffic.add_flow(Flow { id: Some(id.to_string()), phase, ..allowed.clone() });
        }
        let count = |phase| traffic.flows().filter(|flow| flow.phase == phase).count();
        assert_eq!([Phase::Lookup, Phase::Attempt, Phase::Start, Phase::End].map(count), [0, 1, 0, MAX_FLOWS]);
        assert_eq!(traffic.numbers.len(), MAX_FLOWS + 1);
    }

    #[test]
    fn an_items_flows_are_not_those_of_a_member_that_takes_its_name() {
        let (flow, key) = (flow(json!({})), vpc_types::key::PublicKey([2; 32]).instance());
        assert!(involves(&flow, "service", "db") && involves(&flow, "machine", &key));
        let others =
            [("service", "admin"), ("device", "admin"), ("person", "admin"), ("policy", "db"), ("device", &key)];
        assert!(!others.into_iter().any(|(kind, id)| involves(&flow, kind, id)));
    }
}
