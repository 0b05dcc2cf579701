//! Stores the services and endpoint slices to program, and tracks which services have changed since the last sync.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
    time::SystemTime,
};

use super::{Locality, Name, Service, Silent, Slice, tracker::Tracker};

/// A trigger time is when the event behind a slice's change happened. These times only feed a latency histogram, so
/// some may be dropped.
const MAX_TRIGGERS_PER_SERVICE: usize = 64;

/// The desired state. Nothing is programmed until `set_locality`, `replace_services` and `replace_slices` have each
/// been called.
#[derive(Default)]
pub struct Catalog {
    locality: Option<Arc<Locality>>,
    has_new_locality: bool,
    services: Tracker<Service>,
    slices: Tracker<Slice>,
    slices_of: HashMap<Name, BTreeSet<Name>>,
    /// The endpoints that are listed but do not answer.
    silent: Silent,
    /// The services with an endpoint that has stopped or resumed answering.
    silence_changed: BTreeSet<Name>,
    has_listed_services: bool,
    has_listed_slices: bool,
    triggers: HashMap<Name, Vec<SystemTime>>,
    /// This and `slice_changes` count the changes that the metrics have not taken yet.
    pub(super) service_changes: u64,
    pub(super) slice_changes: u64,
}

/// The changes that one sync must apply.
pub struct Changes {
    pub locality: Arc<Locality>,
    /// Whether the locality has changed. If so, `services` holds every service.
    pub has_new_locality: bool,
    /// Whether an endpoint has stopped or resumed answering, in which case its tracked flows may have to move.
    pub has_responsiveness_change: bool,
    pub services: Vec<ServiceState>,
    pub triggers: Vec<SystemTime>,
}

pub struct ServiceState {
    pub name: Name,
    /// This is `None` if the service was deleted.
    pub service: Option<Arc<Service>>,
    pub slices: Vec<Arc<Slice>>,
}

impl Catalog {
    pub fn set_locality(&mut self, locality: Locality) {
        if self.locality.as_deref() != Some(&locality) {
            (self.locality, self.has_new_locality) = (Some(Arc::new(locality)), true);
        }
    }

    pub fn set_service(&mut self, name: Name, service: Option<Service>) {
        self.service_changes += u64::from(self.services.set(name, service));
    }

    /// Sets or removes a slice. Returns whether anything changed.
    pub fn set_slice(&mut self, name: Name, slice: Option<Slice>) -> bool {
        let old_owner = self.slices.get(&name).map(|old| old.service.clone());
        let new_owner = slice.as_ref().map(|new| new.service.clone());
        if !self.slices.set(name.clone(), slice) {
            return false;
        }
        self.slice_changes += 1;
        if let Some(owner) = old_owner.filter(|old| Some(old) != new_owner.as_ref()) {
            self.triggers.remove(&owner);
            if self.slices_of.get_mut(&owner).is_some_and(|slices| slices.remove(&name) && slices.is_empty()) {
                self.slices_of.remove(&owner);
            }
        }
        if let Some(owner) = new_owner {
            self.slices_of.entry(owner).or_default().insert(name);
        }
        true
    }

    /// Records whether an endpoint has stopped answering. If so, it gets no new connections while another one serves.
    pub fn set_silent(&mut self, address: IpAddr, is_silent: bool) {
        if self.silent.set(address, is_silent) {
            let slices = self.slices.names().filter_map(|name| self.slices.get(name));
            let listing = slices.filter(|slice| slice.endpoints.iter().any(|endpoint| endpoint.address == address));
            self.silence_changed.extend(listing.map(|slice| slice.service.clone()));
        }
    }

    /// Records when a slice's last change was triggered, for the programming latency metric.
    pub fn note_trigger(&mut self, slice: &str, time: SystemTime) {
        let Some(slice) = self.slices.get(slice) else { return };
        let times = self.triggers.entry(slice.service.clone()).or_default();
        if times.len() < MAX_TRIGGERS_PER_SERVICE {
            times.push(time);
        }
    }

    /// Replaces all services. A service that is not in the list is removed.
    pub fn replace_services(&mut self, services: HashMap<Name, Service>) {
        for (name, service) in with_removals(&self.services, services) {
            self.set_service(name, service);
        }
        self.has_listed_services = true;
    }

    pub fn replace_slices(&mut self, slices: HashMap<Name, Slice>) {
        for (name, slice) in with_removals(&self.slices, slices) {
            self.set_slice(name, slice);
        }
        self.has_listed_slices = true;
    }

    /// Returns the numbers of changed services and of changed slices.
    pub(super) fn pending(&self) -> (usize, usize) {
        (self.services.pending(), self.slices.pending())
    }

    pub(super) fn has_work(&self) -> bool {
        let has_changed = self.has_new_locality || self.pending() != (0, 0) || !self.silence_changed.is_empty();
        self.locality.is_some() && self.has_listed_services && self.has_listed_slices && has_changed
    }

    pub(super) fn take(&mut self) -> Option<Changes> {
        let locality = self.locality.clone().filter(|_| self.has_work())?;
        let has_new_locality = std::mem::take(&mut self.has_new_locality);
        let mut names = std::mem::take(&mut self.silence_changed);
        let has_responsiveness_change = !names.is_empty();
        names.extend(self.services.take().into_keys());
        for (name, old) in self.slices.take() {
            // A slice can move from one service to another, which changes both.
            names.extend(old.iter().chain(self.slices.get(&name)).map(|slice| slice.service.clone()));
        }
        if has_new_locality {
            names.extend(self.services.names().cloned());
        }
        let mut triggers = std::mem::take(&mut self.triggers);
        let triggers = names.iter().filter_map(|name| triggers.remove(name)).flatten().collect();
        Some(Changes {
            locality,
            has_new_locality,
            has_responsiveness_change,
            triggers,
            services: names.into_iter().map(|name| self.state_of(name)).collect(),
        })
    }

    fn state_of(&self, name: Name) -> ServiceState {
        let slices = self.slices_of.get(&name).into_iter().flatten().filter_map(|slice| self.slices.get(slice));
        // `leave_out` returns one result for each slice, in order. A slice that loses no endpoint is not copied.
        let share = |(kept, whole): (Cow<Slice>, &Arc<Slice>)| match kept {
            Cow::Borrowed(_) => whole.clone(),
            Cow::Owned(part) => Arc::new(part),
        };
        let slices =
            self.silent.leave_out(slices.clone().map(Arc::as_ref)).into_iter().zip(slices).map(share).collect();
        ServiceState { service: self.services.get(&name).cloned(), slices, name }
    }
}

fn with_removals<T: PartialEq>(
    tracker: &Tracker<T>,
    list: HashMap<Name, T>,
) -> impl Iterator<Item = (Name, Option<T>)> + use<T> {
    let gone: Vec<_> = tracker.names().filter(|name| !list.contains_key(*name)).cloned().collect();
    gone.into_iter().map(|name| (name, None)).chain(list.into_iter().map(|(name, value)| (name, Some(value))))
}
