//! Manages a small nftables table. It is always written in full, and rewritten when another program has changed it.

use std::io;

use vpc_types::transport::Family;

use super::{
    Table,
    edits::Edits,
    terms::{Change, Element, Hook, Rule, Shape},
};

/// The full contents of a table. A definition with no chains means that the table should not exist.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Definition {
    pub sets: Vec<(&'static str, Shape)>,
    pub elements: Vec<Element>,
    pub chains: Vec<(&'static str, Hook, Vec<Rule>)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// The table is deleted when this process exits, and a firewall's `flush ruleset` does not affect it.
    Process,
    /// The table stays until it is removed explicitly, even after a crash.
    Persistent,
    /// The table is persistent and other agents write it too, so an outside edit does not trigger a rewrite.
    Shared,
}

pub struct ManagedTable {
    table: Table,
    lifetime: Lifetime,
    /// The last definition written. It is `None` while the contents are unknown, as when an earlier process left them.
    written: Option<Definition>,
    /// The listener for outside edits. A table that is shared, or that the kernel protects, has none.
    edits: Option<Edits>,
    is_edited: bool,
}

impl ManagedTable {
    pub fn new(family: Family, name: &str, lifetime: Lifetime) -> Self {
        Self { table: Table::new(family, name), lifetime, written: None, edits: None, is_edited: false }
    }

    /// Makes the table match `wanted`. Returns whether it had to write anything.
    pub fn ensure(&mut self, wanted: Definition) -> io::Result<bool> {
        if self.written.as_ref() == Some(&wanted) && self.is_intact() {
            return Ok(false);
        }
        (self.written, self.edits, self.is_edited) = (None, None, false);
        if wanted.chains.is_empty() {
            self.table.delete()?;
        } else {
            self.write(&wanted)?;
        }
        self.written = Some(wanted);
        Ok(true)
    }

    /// Returns whether the kernel still has the table as it was last written.
    pub fn is_intact(&mut self) -> bool {
        let Some(Definition { chains, .. }) = &self.written else { return true };
        self.is_edited |= self.edits.as_mut().is_some_and(Edits::take);
        let table = &mut self.table;
        !self.is_edited
            && (chains.is_empty() || table.is_active().is_ok_and(|is_active| is_active))
            && chains.iter().all(|(name, _, rules)| table.count_rules(name).is_ok_and(|count| count == rules.len()))
    }

    /// Keeps the chains and replaces their rules in one transaction, so that no packet sees an empty table.
    fn write(&mut self, wanted: &Definition) -> io::Result<()> {
        let mut changes = vec![Change::DeleteAllRules];
        changes.extend(self.table.contents()?.sets.into_iter().map(Change::DeleteSet));
        changes.extend(wanted.sets.iter().map(|(name, shape)| Change::AddSet((*name).to_owned(), *shape)));
        changes.extend(wanted.elements.iter().cloned().map(Change::AddElement));
        for (name, hook, rules) in &wanted.chains {
            changes.push(Change::AddChain((*name).to_owned(), Some(*hook)));
            changes.extend(rules.iter().map(|rule| Change::AddRule((*name).to_owned(), rule.clone())));
        }
        let mut commit = |creation| self.table.commit([creation].into_iter().chain(changes.iter().cloned()));
        // Older kernels do not support owned tables, and no kernel converts an existing plain table into an owned one.
        if self.lifetime != Lifetime::Process || commit(Change::AddOwnedTable).is_err() {
            commit(Change::AddTable)?;
            self.edits = (self.lifetime != Lifetime::Shared).then(|| Edits::of(self.table.family, &self.table.name));
        }
        Ok(())
    }
}

impl Drop for ManagedTable {
    fn drop(&mut self) {
        if self.lifetime == Lifetime::Process {
            self.table.delete().ok();
        }
    }
}
