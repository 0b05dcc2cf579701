//! The tables of services and slices. Members of one process that are told the same share one copy. It does no I/O.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, Hash, RandomState},
    net::IpAddr,
    ops::Deref,
    sync::{Arc, Weak},
};

use anyhow::ensure;
use parking_lot::Mutex;
use vpc_service_proxy::{Name, Service, Slice};

/// This limit applies separately to services and to slices.
const MAX_ENTRIES: usize = 100_000;

#[derive(Clone, Default)]
pub struct Listing {
    pub entries: HashMap<Name, Entry>,
    pub by_hostname: HashMap<String, Name>,
    pub by_vip: HashMap<IpAddr, Name>,
    pub published: BTreeSet<Name>,
    pub service_of: HashMap<Name, Name>,
    pub slices_of: HashMap<Name, HashMap<Name, Slice>>,
}

#[derive(Clone, Hash)]
pub struct Entry {
    pub hostname: String,
    pub service: Service,
}

/// The listings in use, by their digest. A digest is the XOR of its items' hashes, so a member finds the result of a
/// change that another has made before it, without making a copy. The seed is secret, so nobody can aim at a collision.
#[derive(Default)]
pub struct Listings {
    seed: RandomState,
    by_digest: Mutex<HashMap<u128, Weak<Listing>>>,
}

#[derive(Default)]
pub struct SharedListing {
    listing: Arc<Listing>,
    shared: Option<(Arc<Listings>, u128)>,
}

impl Deref for SharedListing {
    type Target = Listing;

    fn deref(&self) -> &Listing {
        &self.listing
    }
}

impl Listings {
    fn hash(&self, kind: &str, name: &str, item: Option<&impl Hash>) -> u128 {
        let half = |half: bool| item.map_or(0, |item| u128::from(self.seed.hash_one((half, kind, name, item))));
        half(false) << 64 | half(true)
    }

    fn find(&self, digest: u128) -> Option<Arc<Listing>> {
        self.by_digest.lock().get(&digest)?.upgrade()
    }

    fn offer(&self, digest: u128, listing: &Arc<Listing>) {
        let mut by_digest = self.by_digest.lock();
        by_digest.retain(|_, listing| listing.strong_count() > 0);
        by_digest.insert(digest, Arc::downgrade(listing));
    }
}

impl SharedListing {
    /// Uses another member's copy from now on, wherever that is the same.
    pub fn share(&mut self, listings: &Arc<Listings>) {
        let services = self.entries.iter().map(|(name, entry)| listings.hash("service", name, Some(entry)));
        let slices = self.slices_of.values().flatten().map(|(name, slice)| listings.hash("slice", name, Some(slice)));
        let published = self.published.iter().map(|name| listings.hash("published", name, Some(&())));
        let digest = services.chain(slices).chain(published).fold(0, |digest, item| digest ^ item);
        self.shared = Some((listings.clone(), digest));
        match listings.find(digest) {
            Some(same) => self.listing = same,
            None => listings.offer(digest, &self.listing),
        }
    }

    pub fn set_service(&mut self, name: Name, entry: Option<Entry>) -> anyhow::Result<()> {
        let old = self.entries.get(&name);
        ensure!(
            entry.is_none() || old.is_some() || self.entries.len() < MAX_ENTRIES,
            "the network has more than {MAX_ENTRIES} services"
        );
        self.edit(self.difference("service", &name, [old, entry.as_ref()]), |listing| listing.set_service(name, entry));
        Ok(())
    }

    pub fn set_slice(&mut self, name: Name, slice: Option<Slice>) -> anyhow::Result<()> {
        let old = self.slice(&name);
        ensure!(
            slice.is_none() || old.is_some() || self.service_of.len() < MAX_ENTRIES,
            "the network has more than {MAX_ENTRIES} slices"
        );
        self.edit(self.difference("slice", &name, [old, slice.as_ref()]), |listing| listing.set_slice(name, slice));
        Ok(())
    }

    pub fn set_published(&mut self, name: &str, is_published: bool) {
        let sides = [self.published.contains(name), is_published].map(|holds| holds.then_some(&()));
        self.edit(self.difference("published", name, sides), |listing| {
            listing.published.remove(name);
            listing.published.extend(is_published.then(|| name.into()));
        });
    }

    fn difference(&self, kind: &str, name: &str, [old, new]: [Option<&impl Hash>; 2]) -> u128 {
        self.shared.as_ref().map_or(0, |(listings, _)| listings.hash(kind, name, old) ^ listings.hash(kind, name, new))
    }

    fn edit(&mut self, difference: u128, change: impl FnOnce(&mut Listing)) {
        let Some((listings, digest)) = &mut self.shared else { return change(Arc::make_mut(&mut self.listing)) };
        *digest ^= difference;
        match listings.find(*digest) {
            Some(same) => self.listing = same,
            None => {
                change(Arc::make_mut(&mut self.listing));
                listings.offer(*digest, &self.listing);
            }
        }
    }
}

impl Listing {
    pub fn slice(&self, name: &str) -> Option<&Slice> {
        self.slices_of.get(self.service_of.get(name)?)?.get(name)
    }

    fn set_service(&mut self, name: Name, entry: Option<Entry>) {
        if let Some(old) = self.entries.remove(&name) {
            // Another service may already have taken over the hostname or the VIPs.
            if self.by_hostname.get(&old.hostname) == Some(&name) {
                self.by_hostname.remove(&old.hostname);
            }
            for vip in old.service.cluster_ips {
                if self.by_vip.get(&vip) == Some(&name) {
                    self.by_vip.remove(&vip);
                }
            }
        }
        if let Some(entry) = entry {
            self.by_hostname.insert(entry.hostname.clone(), name.clone());
            self.by_vip.extend(entry.service.cluster_ips.iter().map(|vip| (*vip, name.clone())));
            self.entries.insert(name, entry);
        }
    }

    fn set_slice(&mut self, name: Name, slice: Option<Slice>) {
        if let Some(old) = self.service_of.remove(&name)
            && self.slices_of.get_mut(&old).is_some_and(|slices| slices.remove(&name).is_some() && slices.is_empty())
        {
            self.slices_of.remove(&old);
        }
        if let Some(slice) = slice {
            self.service_of.insert(name.clone(), slice.service.clone());
            self.slices_of.entry(slice.service.clone()).or_default().insert(name, slice);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_share_a_listing_exactly_while_they_have_been_told_the_same() {
        let (listings, [mut one, mut other]) = (Arc::default(), <[SharedListing; 2]>::default());
        let set = |member: &mut SharedListing, hostname: Option<&str>| {
            let entry = hostname.map(|hostname| Entry { hostname: hostname.into(), service: Service::default() });
            member.set_service("shop".into(), entry).unwrap();
        };
        set(&mut one, Some("web"));
        [&mut one, &mut other].into_iter().for_each(|member| member.share(&listings));
        assert!(other.entries.is_empty());
        set(&mut other, Some("web"));
        assert!(Arc::ptr_eq(&one.listing, &other.listing));
        set(&mut one, Some("www"));
        assert!(one.by_hostname.contains_key("www") && other.by_hostname.contains_key("web"));
        [&mut one, &mut other].into_iter().for_each(|member| set(member, None));
        assert!(Arc::ptr_eq(&one.listing, &other.listing) && one.by_hostname.is_empty());
    }
}
