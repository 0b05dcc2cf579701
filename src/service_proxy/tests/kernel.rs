//! A model of the kernel's table. It panics at any change that the kernel would refuse.

use std::collections::BTreeMap;

use vpc_platform::linux::filter::nftables::{
    Contents,
    terms::{Change, Data, Hook, Rule, Shape, Step, Value, Verdict},
};

use crate::kernel::ruleset::Transaction;

type Elements = BTreeMap<Vec<Value>, Option<Data>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kernel {
    pub chains: BTreeMap<String, (Option<Hook>, Vec<Rule>)>,
    pub sets: BTreeMap<String, (Shape, Elements)>,
}

impl Kernel {
    pub fn contents(&self) -> Contents {
        Contents { chains: self.chains.keys().cloned().collect(), sets: self.sets.keys().cloned().collect() }
    }

    /// Applies the transaction, and returns the number of changes.
    pub fn commit(&mut self, transaction: Transaction<impl IntoIterator<Item = Change>>) -> usize {
        let afterwards = transaction.stale_chains.into_iter().map(Change::DeleteChain);
        transaction.changes.into_iter().chain(afterwards).map(|change| self.apply(change)).count()
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::AddTable | Change::AddOwnedTable => {}
            Change::DeleteTable => *self = Self::default(),
            Change::DeleteAllRules => self.chains.values_mut().for_each(|(_, rules)| rules.clear()),
            Change::AddChain(name, hook) => assert_eq!(self.chains.entry(name).or_insert((hook, Vec::new())).0, hook),
            Change::EmptyChain(name) => self.rules(&name).clear(),
            Change::DeleteChain(name) => {
                assert!(!self.is_used(&name) && self.rules(&name).is_empty(), "{name} is in use");
                self.chains.remove(&name);
            }
            Change::AddRule(chain, rule) => {
                rule.iter().filter_map(named_by).for_each(|name| self.must_have(name));
                self.rules(&chain).push(rule);
            }
            Change::AddSet(name, shape) => {
                assert_eq!(self.sets.entry(name).or_insert((shape, Elements::new())).0, shape)
            }
            Change::DeleteSet(name) => assert!(!self.is_used(&name) && self.sets.remove(&name).is_some(), "{name}"),
            Change::AddElement(element) => {
                target_of(&element.data).into_iter().for_each(|chain| self.must_have(chain));
                let earlier = self.elements(element.set).insert(element.key.clone(), element.data.clone());
                assert!(earlier.is_none(), "{element:?} is there already");
            }
            Change::DeleteElement(element) => {
                assert_eq!(self.elements(element.set).remove(&element.key), Some(element.data))
            }
        }
    }

    fn rules(&mut self, chain: &str) -> &mut Vec<Rule> {
        &mut self.chains.get_mut(chain).expect(chain).1
    }

    pub fn elements(&mut self, set: &str) -> &mut Elements {
        &mut self.sets.get_mut(set).expect(set).1
    }

    fn must_have(&self, name: &str) {
        assert!(self.chains.contains_key(name) || self.sets.contains_key(name), "there is no {name}");
    }

    fn is_used(&self, name: &str) -> bool {
        let by_rules = self.chains.values().flat_map(|(_, rules)| rules.iter().flatten()).filter_map(named_by);
        let by_elements = self.sets.values().flat_map(|(_, elements)| elements.values()).filter_map(target_of);
        by_rules.chain(by_elements).any(|used| used == name)
    }
}

fn named_by(step: &Step) -> Option<&str> {
    match step {
        Step::In(_, name) | Step::DnatByMap(_, name) | Step::VerdictByMap(_, name) | Step::Remember(name, _) => {
            Some(name)
        }
        Step::Then(Verdict::Jump(name) | Verdict::Goto(name)) => Some(name),
        _ => None,
    }
}

fn target_of(data: &Option<Data>) -> Option<&str> {
    match data {
        Some(Data::Verdict(Verdict::Jump(chain) | Verdict::Goto(chain))) => Some(chain),
        _ => None,
    }
}
