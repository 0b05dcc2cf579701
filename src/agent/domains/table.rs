//! The names that a router's clients have asked for, each with its number and its real addresses. It does no I/O.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use vpc_types::{
    address::{Index, Ranges},
    domain::digests_of,
    key::seed_of,
    synthetic::{self, ADDRESSES_PER_NAME, Block, MAX_NAMES},
    transport::Family,
};

use super::reach::Reach;

/// A name is looked up again when its answer expires, within these limits. One that is not in use waits the longest.
const SHORTEST_LIFETIME: Duration = Duration::from_secs(1);
const LONGEST_LIFETIME: Duration = Duration::from_secs(30);
const IN_USE: Duration = Duration::from_secs(600);
/// In a full table, a name that has not been used for this long gives its addresses to another.
const REPLACEABLE_AFTER: Duration = Duration::from_secs(3600);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(7 * 86_400);

/// Each name's number. It outlasts a restart, so that an address that a client has kept leads to the same name.
pub type StoredNames = BTreeMap<String, u16>;

pub struct NameTable {
    entries: BTreeMap<u16, Entry>,
    numbers: HashMap<String, u16>,
    member: Option<(Ranges, Index)>,
    reach: Reach,
    /// This grows with each change that may concern the kernel.
    version: u64,
}

struct Entry {
    name: String,
    digests: Vec<u64>,
    addresses: Vec<IpAddr>,
    fresh_until: Instant,
    last_attempt: Option<Instant>,
    last_used: Instant,
    /// The firewall reads no clock, so it only marks a use.
    has_new_connection: bool,
}

impl NameTable {
    pub fn new(stored: StoredNames, now: Instant) -> Self {
        let (entries, numbers, member, reach) = Default::default();
        let mut table = Self { entries, numbers, member, reach, version: 0 };
        stored
            .iter()
            .filter(|(_, number)| **number < MAX_NAMES)
            .for_each(|(name, number)| table.insert(name, *number, now));
        table
    }

    pub fn stored(&self) -> StoredNames {
        self.numbers.clone().into_iter().collect()
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn block(&self) -> Option<Block> {
        self.member.map(|(ranges, index)| Block::of(ranges, index))
    }

    pub fn reach(&self) -> &Reach {
        &self.reach
    }

    pub fn set_member(&mut self, member: (Ranges, Index)) {
        self.version += u64::from(self.member.replace(member) != Some(member));
    }

    pub fn set_allowed_routes(&mut self, allowed_routes: Vec<IpNet>) {
        self.set_reach(Reach { allowed_routes, ..self.reach.clone() });
    }

    pub fn set_reach(&mut self, reach: Reach) {
        self.version += u64::from(self.reach != reach);
        self.reach = reach;
    }

    pub fn is_fresh(&self, name: &str, now: Instant) -> bool {
        self.numbers.get(name).is_some_and(|number| now < self.entries[number].fresh_until)
    }

    pub fn addresses_of(&self, name: &str) -> &[IpAddr] {
        self.numbers.get(name).map_or(&[], |number| &self.entries[number].addresses)
    }

    /// Records a lookup's result. A name that does not exist takes no room.
    pub fn set(
        &mut self,
        name: &str,
        mut addresses: Vec<IpAddr>,
        lifetime: Duration,
        now: Instant,
    ) -> Result<(), String> {
        let number = match self.numbers.get(name) {
            Some(number) => *number,
            None if addresses.is_empty() => return Ok(()),
            None => self.free_number(name, now).inspect(|number| self.insert(name, *number, now)).ok_or_else(|| {
                format!("{MAX_NAMES} other names are in use: give some of the domains to another router")
            })?,
        };
        let entry = self.entries.get_mut(&number).expect("it has just been found or added");
        // Servers rotate their answers, which must not rewrite the kernel's table each time.
        addresses
            .sort_by_key(|address| entry.addresses.iter().position(|known| known == address).unwrap_or(usize::MAX));
        self.version += u64::from(entry.addresses != addresses);
        (entry.addresses, entry.fresh_until) = (addresses, now + lifetime.clamp(SHORTEST_LIFETIME, LONGEST_LIFETIME));
        Ok(())
    }

    /// Returns the synthetic addresses of a name, `None` if it has no address, or why all of its addresses are refused.
    pub fn answer(&mut self, name: &str, now: Instant) -> Result<Option<Vec<IpAddr>>, String> {
        let (Some(&number), Some((ranges, index))) = (self.numbers.get(name), self.member) else { return Ok(None) };
        self.entries.entry(number).and_modify(|entry| entry.last_used = now);
        let of_family =
            |family| Block::of(ranges, index).addresses(family, number).take(self.targets(number, family).len());
        let addresses = Vec::from_iter(Family::BOTH.into_iter().flat_map(of_family));
        let refusal = |address: &IpAddr| Some(format!("{address} {}", self.reach.refusal(ranges, *address)?));
        match self.entries[&number].addresses.iter().find_map(refusal) {
            _ if !addresses.is_empty() => Ok(Some(addresses)),
            refusal => refusal.map_or(Ok(None), Err),
        }
    }

    /// Returns each synthetic address with the real one. All of a name's are translated, since it may have had more.
    pub fn translations(&self, family: Family) -> Vec<(IpAddr, IpAddr)> {
        let Some(block) = self.block() else { return Vec::new() };
        let of_name =
            |number: &u16| block.addresses(family, *number).zip(self.targets(*number, family).into_iter().cycle());
        self.entries.keys().flat_map(of_name).collect()
    }

    /// Returns the name that a synthetic address stands for, and the real address that it is translated to.
    pub fn meaning_of(&self, address: IpAddr) -> Option<(String, Option<IpAddr>)> {
        let (number, family) = (synthetic::name_at(address)?, Family::of(address));
        let name = self.entries.get(&number)?.name.clone();
        let mut pairs = self.block()?.addresses(family, number).zip(self.targets(number, family).into_iter().cycle());
        Some((name, pairs.find(|(synthetic, _)| *synthetic == address).map(|(_, real)| real)))
    }

    /// Records a connection to a synthetic address, and returns the digests of the patterns that cover its name.
    pub fn use_address(&mut self, address: IpAddr) -> &[u64] {
        let Some(entry) = synthetic::name_at(address).and_then(|number| self.entries.get_mut(&number)) else {
            return &[];
        };
        entry.has_new_connection = true;
        &entry.digests
    }

    /// Forgets the names that have long been unused, and returns those that should be looked up now.
    pub fn take_due(&mut self, now: Instant) -> Vec<String> {
        for entry in self.entries.values_mut().filter(|entry| entry.has_new_connection) {
            (entry.last_used, entry.has_new_connection) = (now, false);
        }
        for (_, entry) in self.entries.extract_if(.., |_, entry| now - entry.last_used >= FORGOTTEN_AFTER) {
            self.numbers.remove(&entry.name);
            self.version += 1;
        }
        let is_due = |entry: &&mut Entry| {
            let pause = if now - entry.last_used < IN_USE { SHORTEST_LIFETIME } else { LONGEST_LIFETIME };
            now >= entry.fresh_until && entry.last_attempt.is_none_or(|attempt| now - attempt >= pause)
        };
        let start = |entry: &mut Entry| {
            entry.last_attempt = Some(now);
            entry.name.clone()
        };
        self.entries.values_mut().filter(is_due).map(start).collect()
    }

    fn targets(&self, number: u16, family: Family) -> Vec<IpAddr> {
        let is_allowed =
            |address: &IpAddr| self.member.is_some_and(|(ranges, _)| self.reach.refusal(ranges, *address).is_none());
        let addresses = self.entries[&number].addresses.iter().copied().filter(|address| family.has(*address));
        addresses.filter(is_allowed).take(ADDRESSES_PER_NAME.into()).collect()
    }

    /// The search starts at the name's hash, so that a router without its state still gives most names their numbers.
    fn free_number(&self, name: &str, now: Instant) -> Option<u16> {
        let start = (seed_of(name.as_bytes()) % u64::from(MAX_NAMES)) as u16;
        let idlest = || self.entries.iter().min_by_key(|(_, entry)| entry.last_used);
        let replaceable =
            || idlest().filter(|(_, entry)| now - entry.last_used >= REPLACEABLE_AFTER).map(|(number, _)| *number);
        (start..MAX_NAMES).chain(0..start).find(|number| !self.entries.contains_key(number)).or_else(replaceable)
    }

    fn insert(&mut self, name: &str, number: u16, now: Instant) {
        let (name, digests) = (name.to_owned(), digests_of(name));
        self.numbers.insert(name.clone(), number);
        let entry = Entry {
            name,
            digests,
            addresses: Vec::new(),
            fresh_until: now,
            last_attempt: None,
            last_used: now,
            has_new_connection: false,
        };
        self.entries.insert(number, entry).map(|replaced| self.numbers.remove(&replaced.name));
    }
}

#[cfg(test)]
mod tests {
    use vpc_types::address::testing::{index, ranges};

    use super::*;

    fn table(stored: StoredNames, now: Instant) -> NameTable {
        let mut table = NameTable::new(stored, now);
        table.set_member((ranges("198.19.0.0/16"), index(2)));
        table.set_reach(Reach { host_addresses: vec![[192, 0, 2, 1].into()], ..Reach::default() });
        table
    }

    fn public(lasts: &[u8]) -> Vec<IpAddr> {
        lasts.iter().map(|last| [203, 0, 113, *last].into()).collect()
    }

    #[test]
    fn a_name_keeps_its_addresses_however_its_servers_change_and_across_a_restart() {
        let now = Instant::now();
        let mut names = table(StoredNames::new(), now);
        names.set("a.test", public(&[1, 2, 3]), Duration::ZERO, now).unwrap();
        let (synthetic, version) = (names.answer("a.test", now).unwrap().unwrap(), names.version());
        names.set("a.test", public(&[3, 2, 1]), Duration::ZERO, now).unwrap();
        assert_eq!((synthetic.len(), names.version()), (2, version));

        let mut names = table(names.stored(), now);
        assert_eq!([names.take_due(now), names.take_due(now)], [vec!["a.test"], vec![]]);
        names.set("a.test", [vec![[10, 0, 0, 1].into()], public(&[9])].concat(), Duration::ZERO, now).unwrap();
        assert_eq!(names.translations(Family::V4), Vec::from_iter(synthetic.iter().map(|it| (*it, public(&[9])[0]))));
        names.set("a.test", vec![[10, 0, 0, 1].into()], Duration::ZERO, now).unwrap();
        assert!(
            names.answer("a.test", now).unwrap_err().contains("allowedRoutes")
                && names.translations(Family::V4).is_empty()
        );
    }

    #[test]
    fn a_full_table_gives_away_only_the_addresses_of_a_name_that_has_long_been_idle() {
        let now = Instant::now();
        let mut names = table(StoredNames::new(), now);
        (0..MAX_NAMES).for_each(|number| names.set(&format!("{number}.test"), public(&[1]), IN_USE, now).unwrap());
        assert!(names.set("new.test", public(&[1]), IN_USE, now).is_err());
        let (later, kept) = (now + REPLACEABLE_AFTER, names.answer("0.test", now).unwrap().unwrap());
        assert_eq!(names.use_address(kept[0]), digests_of("0.test"));
        names.take_due(later);
        (1..MAX_NAMES)
            .for_each(|number| names.set(&format!("new-{number}.test"), public(&[1]), IN_USE, later).unwrap());
        assert_eq!((names.answer("0.test", later), names.stored().len()), (Ok(Some(kept)), MAX_NAMES.into()));
    }
}
