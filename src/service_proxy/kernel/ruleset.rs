//! Holds the desired contents of one family's nftables table, and builds the transactions that write them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, btree_map::Entry},
    sync::Arc,
};

use vpc_platform::linux::filter::nftables::{
    Contents,
    terms::{Change, Element, Rule, Shape},
};
use vpc_types::transport::Frontend;

use super::{
    layout::{self, Chain, List, SETS, Shared},
    plan::{Plan, Route, plan},
};
use crate::{Family, HealthCheck, Locality, Name, Profile, catalog::Changes};

pub struct Ruleset {
    pub family: Family,
    pub profile: Profile,
    locality: Arc<Locality>,
    plans: HashMap<Name, Plan>,
    /// The routes that claim each frontend. `route` picks the winner.
    claims: HashMap<Frontend, Vec<Arc<Route>>>,
    /// The shared parts of the table, each with its reference count.
    shared: BTreeMap<Shared, usize>,
    /// The sum of `Plan::stranded` over all plans.
    pub stranded: [i64; 2],
}

/// The changes that one update made to the ruleset.
#[derive(Default)]
pub struct Delta {
    pub routes: Vec<Rerouted>,
    pub health_checks: Vec<(Name, Option<HealthCheck>)>,
    added: Vec<Shared>,
    removed: Vec<Shared>,
}

pub struct Rerouted {
    pub frontend: Frontend,
    pub old: Option<Arc<Route>>,
    pub new: Option<Arc<Route>>,
}

pub struct Transaction<C> {
    pub changes: C,
    /// The chains that the transaction leaves empty and unused. Older kernels can delete them only in a later one.
    pub stale_chains: Vec<String>,
}

impl Ruleset {
    pub fn new(family: Family, profile: Profile) -> Self {
        let (locality, plans, claims, shared) = Default::default();
        Self { family, profile, locality, plans, claims, shared, stranded: [0; 2] }
    }

    pub fn frontends(&self) -> impl ExactSizeIterator<Item = Frontend> {
        self.claims.keys().copied()
    }

    pub fn route(&self, frontend: &Frontend) -> Option<&Arc<Route>> {
        self.claims.get(frontend)?.iter().min_by_key(|route| (route.origin, &route.pool.service))
    }

    /// Applies the changes and returns what differs. It touches only the entries of the changed services.
    pub fn update(&mut self, changes: &Changes) -> Delta {
        self.locality = changes.locality.clone();
        let (mut delta, mut before) = (Delta::default(), BTreeMap::new());
        for state in &changes.services {
            let (old, new) =
                (self.plans.remove(&state.name).unwrap_or_default(), plan(state, self.family, &self.locality));
            for (frontend, _) in old.routes.iter().chain(&new.routes) {
                before.entry(*frontend).or_insert_with(|| self.route(frontend).cloned());
            }
            self.move_claims(&state.name, &old, &new);
            self.stranded = [0, 1].map(|policy| self.stranded[policy] + new.stranded[policy] - old.stranded[policy]);
            if old.health_check != new.health_check {
                delta.health_checks.push((state.name.clone(), new.health_check));
            }
            if !new.routes.is_empty() || new.health_check.is_some() {
                self.plans.insert(state.name.clone(), new);
            }
        }
        let rerouted =
            before.into_iter().map(|(frontend, old)| Rerouted { frontend, old, new: self.route(&frontend).cloned() });
        delta.routes = rerouted.filter(|route| route.old != route.new).collect();
        self.count_users(&mut delta);
        delta
    }

    /// Returns an incremental transaction. The table must hold the ruleset from before `delta`, with the same locality.
    pub fn partial(&self, delta: &Delta) -> Transaction<Vec<Change>> {
        let (mut first, mut last) = (Vec::new(), Vec::new());
        for Rerouted { frontend, old, new } in &delta.routes {
            let [old, new]: [BTreeSet<Element>; 2] =
                [old, new].map(|route| route.iter().flat_map(|route| layout::elements(*frontend, route)).collect());
            first.extend(old.difference(&new).cloned().map(Change::DeleteElement));
            last.extend(new.difference(&old).cloned().map(Change::AddElement));
        }
        let (mut recounted, mut stale_chains) = (BTreeSet::new(), BTreeSet::new());
        for gone in &delta.removed {
            match gone {
                Shared::Count(list, _) => drop(recounted.insert(*list)),
                Shared::Element(element) => first.push(Change::DeleteElement(element.clone())),
                Shared::Clients(set) => last.push(Change::DeleteSet(set.clone())),
                Shared::Chain(name, _) => {
                    first.push(Change::EmptyChain(name.clone()));
                    stale_chains.insert(name);
                }
            }
        }
        for new in &delta.added {
            match new {
                Shared::Count(list, _) => drop(recounted.insert(*list)),
                Shared::Chain(name, _) => drop(stale_chains.remove(name)),
                Shared::Element(_) | Shared::Clients(_) => {}
            }
        }
        first.extend(delta.added.iter().flat_map(creation));
        for list in recounted {
            first.push(Change::EmptyChain(list.chain().into()));
            first.extend(filling(list.chain(), self.pick_rules(list)));
        }
        first.append(&mut last);
        Transaction { changes: first, stale_chains: stale_chains.into_iter().cloned().collect() }
    }

    /// Returns a transaction that rewrites the table from any state. It keeps the client sets that are still needed,
    /// which preserves affinity.
    pub fn full(&self, found: Contents) -> Transaction<impl Iterator<Item = Change>> {
        let chains = self.chains();
        let mut wanted: HashSet<&str> = chains.iter().map(|chain| chain.name).collect();
        wanted.extend(self.shared.keys().filter_map(|shared| match shared {
            Shared::Clients(name) | Shared::Chain(name, _) => Some(name.as_str()),
            Shared::Count(..) | Shared::Element(_) => None,
        }));
        let stale_chains = found.chains.into_iter().filter(|name| !wanted.contains(name.as_str())).collect();

        let mut changes = vec![Change::AddTable, Change::DeleteAllRules];
        // Anonymous sets, whose names start with `__`, are deleted with their rule.
        let replaced = found.sets.into_iter().filter(|name| !wanted.contains(name.as_str()) && !name.starts_with("__"));
        changes.extend(replaced.map(Change::DeleteSet));
        changes.extend(SETS.map(|(name, shape)| Change::AddSet(name.into(), shape)));
        changes.extend(chains.iter().map(|chain| Change::AddChain(chain.name.into(), chain.hook)));
        changes.extend(chains.into_iter().flat_map(|chain| filling(chain.name, chain.rules)));
        let routes = self.frontends().filter_map(|frontend| Some(layout::elements(frontend, self.route(&frontend)?)));
        let elements = self.canaries().chain(routes.flatten()).map(Change::AddElement);
        Transaction {
            changes: changes.into_iter().chain(self.shared.keys().flat_map(creation)).chain(elements),
            stale_chains,
        }
    }

    /// Returns the chains that every table has.
    pub fn chains(&self) -> Vec<Chain> {
        let mut chains = layout::fixed_chains(self.family, self.profile, &self.locality);
        chains.extend(List::ALL.map(|list| Chain { name: list.chain(), hook: None, rules: self.pick_rules(list) }));
        chains
    }

    pub fn canaries(&self) -> impl Iterator<Item = Element> {
        SETS.into_iter().map(|(set, shape)| layout::canary(self.family, set, shape))
    }

    fn pick_rules(&self, list: List) -> Vec<Rule> {
        let counts = self.shared.range(Shared::Count(list, 0)..=Shared::Count(list, u32::MAX));
        list.rules(
            counts.filter_map(|(shared, _)| if let Shared::Count(_, count) = shared { Some(*count) } else { None }),
        )
    }

    fn move_claims(&mut self, service: &Name, old: &Plan, new: &Plan) {
        for (frontend, _) in &old.routes {
            let Some(claims) = self.claims.get_mut(frontend) else { continue };
            claims.retain(|route| route.pool.service != *service);
            if claims.is_empty() {
                self.claims.remove(frontend);
            }
        }
        for (frontend, route) in &new.routes {
            self.claims.entry(*frontend).or_default().push(route.clone());
        }
    }

    /// Updates the reference counts. New users are counted first, so that a part that only changes users stays in
    /// place.
    fn count_users(&mut self, delta: &mut Delta) {
        let profile = self.profile;
        let needs = |frontend, route: &Option<Arc<Route>>| {
            route.as_ref().map(|route| layout::shared(frontend, route, profile)).unwrap_or_default()
        };
        for shared in delta.routes.iter().flat_map(|route| needs(route.frontend, &route.new)) {
            let users = self.shared.entry(shared).or_insert_with_key(|shared| {
                delta.added.push(shared.clone());
                0
            });
            *users += 1;
        }
        for shared in delta.routes.iter().flat_map(|route| needs(route.frontend, &route.old)) {
            match self.shared.entry(shared) {
                Entry::Occupied(users) if *users.get() == 1 => delta.removed.push(users.remove_entry().0),
                users => drop(users.and_modify(|users| *users -= 1)),
            }
        }
        // Sorting puts sets before the chains that refer to them.
        delta.added.sort();
    }
}

fn creation(shared: &Shared) -> Vec<Change> {
    match shared {
        Shared::Count(..) => Vec::new(),
        Shared::Element(element) => vec![Change::AddElement(element.clone())],
        Shared::Clients(set) => vec![Change::AddSet(set.clone(), Shape::Timed)],
        Shared::Chain(name, rules) => {
            [Change::AddChain(name.clone(), None)].into_iter().chain(filling(name, rules.clone())).collect()
        }
    }
}

fn filling(chain: &str, rules: Vec<Rule>) -> impl Iterator<Item = Change> {
    rules.into_iter().map(move |rule| Change::AddRule(chain.to_owned(), rule))
}
