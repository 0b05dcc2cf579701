//! Decides which addresses the `lease` reconciler lists, based on the relays' Leases. It does no I/O.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use vpc_api::lease::{self, LeaseSpec, RelayLease};
use vpc_k8s::{
    index::Change,
    objects::{Readable, Stored},
};

use super::options::is_allowed;

pub const ANNOTATION: &str = "vpc.apoxy.dev/endpoint";

/// A relay's request to be listed in a Service, which it stores as an annotation on its Lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub service: String,
    pub ips: Vec<IpAddr>,
    pub port: u16,
    /// The process that wrote the entry. The entry is valid only while that process holds the Lease.
    pub holder: String,
}

impl Entry {
    pub fn of(lease: &RelayLease) -> Option<Self> {
        let entry: Self = serde_json::from_str(lease.annotations().get(ANNOTATION)?).ok()?;
        (lease.spec.holder_identity.as_ref() == Some(&entry.holder)).then_some(entry)
    }
}

pub fn is_more_than_a_renewal(change: &Change<RelayLease>) -> bool {
    let entry = |lease: &Stored<RelayLease>| {
        lease.readable().map(|lease| (lease.spec.holder_identity.clone(), Entry::of(lease), lease.is_holder_dead()))
    };
    change.old.as_deref().map(entry) != change.new.as_deref().map(entry)
}

/// Tracks how long each Lease has gone unchanged, in time that this relay has observed. The Leases' own timestamps are
/// not used as a clock.
pub struct Ages {
    /// One observation adds at most this much to an age. The rest of a longer gap was an outage, or this process was
    /// frozen.
    longest_step: Duration,
    looked: Option<Instant>,
    sightings: HashMap<String, Observation>,
}

struct Observation {
    spec: LeaseSpec,
    age: Duration,
    /// Whether a renewal has been seen. A Lease that was already there at startup may have been dead for a long time.
    is_proven: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct LiveRelays {
    pub addresses: Vec<IpAddr>,
    /// The relays that are left out because they listen on another port, each with that port.
    pub skipped: Vec<(String, u16)>,
}

impl Ages {
    pub fn new(interval: Duration) -> Self {
        Self { longest_step: interval * 5 / 4, looked: None, sightings: HashMap::new() }
    }

    /// Records that the API has failed, so that the time until the next observation is not counted.
    pub fn interrupt(&mut self) {
        self.looked = None;
    }

    pub fn observe(&mut self, leases: &[RelayLease], now: Instant) {
        let step = self.looked.replace(now).map_or(Duration::ZERO, |looked| (now - looked).min(self.longest_step));
        let mut before = std::mem::take(&mut self.sightings);
        for lease in leases {
            let sighting = match before.remove(&lease.name_any()) {
                Some(seen) if seen.spec == lease.spec => Observation { age: seen.age + step, ..seen },
                seen => Observation { spec: lease.spec.clone(), age: Duration::ZERO, is_proven: seen.is_some() },
            };
            self.sightings.insert(lease.name_any(), sighting);
        }
    }

    /// Returns the addresses to list. A relay that is neither clearly alive nor expired stays as it is in `listed`, so
    /// that relays whose measured ages differ slightly do not undo each other's writes.
    pub fn live_relays(&self, leases: &[RelayLease], service: &str, port: u16, listed: &[IpAddr]) -> LiveRelays {
        let mut live_relays = LiveRelays::default();
        for lease in leases.iter().filter(|lease| !lease.is_holder_dead()) {
            let name = lease.name_any();
            let entry = Entry::of(lease).filter(|entry| entry.service == service);
            let seen = self.sightings.get(&name).filter(|seen| seen.age <= lease.spec.duration());
            let (Some(relay), Some(entry), Some(seen)) = (lease::relay_of(&name), entry, seen) else { continue };
            if entry.port != port {
                live_relays.skipped.push((relay.to_owned(), entry.port));
                continue;
            }
            let is_fresh = seen.is_proven && seen.age <= lease.spec.duration() / 2;
            let ips = entry.ips.into_iter().take(2).filter(is_allowed);
            live_relays.addresses.extend(ips.filter(|ip| is_fresh || listed.contains(ip)));
        }
        live_relays
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const IP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 1));

    fn lease(holder: &str, renewals: i32) -> [RelayLease; 1] {
        let spec = LeaseSpec {
            holder_identity: Some(holder.into()),
            lease_duration_seconds: Some(40),
            lease_transitions: Some(renewals),
            ..LeaseSpec::default()
        };
        let mut lease = RelayLease::new("relay-a", spec);
        let entry = json!({"service": "s", "ips": [IP, "127.0.0.1"], "port": 6081, "holder": "first"});
        lease.annotations_mut().insert(ANNOTATION.into(), entry.to_string());
        [lease]
    }

    #[test]
    fn a_lease_is_added_when_fresh_kept_while_in_doubt_and_expires_only_in_observed_time() {
        let (mut ages, start) = (Ages::new(Duration::from_secs(10)), Instant::now());
        // The closure returns whether the address would be added, and whether it would be kept.
        let mut look = |seconds, leases: [RelayLease; 1]| {
            ages.observe(&leases, start + Duration::from_secs(seconds));
            [&[][..], &[IP]].map(|listed| ages.live_relays(&leases, "s", 6081, listed).addresses == [IP])
        };
        assert_eq!(look(0, lease("first", 0)), [false, true]);
        assert_eq!(look(10, lease("first", 1)), [true, true]);
        assert_eq!(look(1000, lease("first", 1)), [true, true], "an outage");
        assert_eq!(look(1010, lease("first", 1)), [false, true]);
        assert_eq!(look(1020, lease("first", 1)), [false, true]);
        assert_eq!(look(1030, lease("first", 1)), [false, false]);
        assert_eq!(look(1040, lease("second", 1)), [false, false], "the entry is an earlier process's");

        let leases = lease("first", 2);
        ages.observe(&leases, start + Duration::from_secs(1050));
        assert_eq!(
            ages.live_relays(&leases, "s", 443, &[IP]),
            LiveRelays { addresses: vec![], skipped: vec![("a".into(), 6081)] }
        );
        assert_eq!(ages.live_relays(&leases, "another", 6081, &[IP]), LiveRelays::default());
    }
}
