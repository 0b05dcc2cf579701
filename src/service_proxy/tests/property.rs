//! Checks that any series of events, applied incrementally, gives the same table as a full rebuild.

use std::{collections::HashMap, net::IpAddr, time::Duration};

use fastrand::Rng;

use super::{catalog, here, ip, kernel::Kernel};
use crate::{
    Catalog, Endpoint, Family, HealthCheck, Locality, Name, PodSources, Port, Profile, Protocol, Service, Slice,
    SlicePort, kernel::ruleset::Ruleset,
};

const SEEDS: u64 = 120;
const SYNCS: usize = 30;

#[test]
fn any_series_of_events_leaves_the_same_rules_as_a_full_rebuild() {
    let mut partial_changes = 0;
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let family = pick(random, &[Family::V4, Family::V6]);
        let profile = pick(random, &[Profile::Member, Profile::Node { masquerade_all: false }]);
        let mut truth = Truth { locality: here(), ..Truth::default() };
        let (mut catalog, mut proxy) = (catalog(), Proxy::new(family, profile));
        for sync in 0..SYNCS {
            for _ in 0..random.u8(1..6) {
                truth.change(random, &mut catalog);
            }
            // This simulates a restart, with the table that the previous run left.
            if random.u8(..15) == 0 {
                (catalog, proxy) = (truth.listed(), Proxy { kernel: proxy.kernel, ..Proxy::new(family, profile) });
            }
            partial_changes += proxy.sync(&mut catalog);

            let mut fresh = Proxy::new(family, profile);
            fresh.sync(&mut truth.listed());
            assert_eq!(proxy.kernel, fresh.kernel, "seed {seed}, sync {sync}");
            assert_eq!(proxy.health_checks, fresh.health_checks, "seed {seed}, sync {sync}");
            assert_eq!(proxy.ruleset.stranded, fresh.ruleset.stranded, "seed {seed}, sync {sync}");
        }
    }
    assert!(partial_changes > 10_000, "the events should lead to real work, and led to {partial_changes} changes");
}

struct Proxy {
    ruleset: Ruleset,
    kernel: Kernel,
    health_checks: HashMap<Name, HealthCheck>,
}

impl Proxy {
    fn new(family: Family, profile: Profile) -> Self {
        Self { ruleset: Ruleset::new(family, profile), kernel: Kernel::default(), health_checks: HashMap::new() }
    }

    /// Applies the pending changes. Returns the size of the transaction if it was a partial one, and otherwise 0.
    fn sync(&mut self, catalog: &mut Catalog) -> usize {
        let Some(changes) = catalog.take() else { return 0 };
        let delta = self.ruleset.update(&changes);
        delta.health_checks.iter().for_each(|(service, check)| put(&mut self.health_checks, service, check));
        if changes.has_new_locality {
            self.kernel.commit(self.ruleset.full(self.kernel.contents()));
            return 0;
        }
        self.kernel.commit(self.ruleset.partial(&delta))
    }
}

/// The state that the API server would hold.
#[derive(Default)]
struct Truth {
    locality: Locality,
    services: HashMap<Name, Service>,
    slices: HashMap<Name, Slice>,
}

impl Truth {
    fn listed(&self) -> Catalog {
        let mut catalog = Catalog::default();
        self.list_into(&mut catalog);
        catalog
    }

    fn list_into(&self, catalog: &mut Catalog) {
        catalog.set_locality(self.locality.clone());
        catalog.replace_services(self.services.clone());
        catalog.replace_slices(self.slices.clone());
    }

    fn change(&mut self, random: &mut Rng, catalog: &mut Catalog) {
        let stays = random.u8(..5) > 0;
        match random.u8(..50) {
            0 => {
                self.locality.zone = pick(random, &["", "a", "b"]).into();
                self.locality.pods = pick(random, &[PodSources::default(), PodSources::Interface("cni0".into())]);
                self.locality.node_port_addresses = addresses(random, 2);
                catalog.set_locality(self.locality.clone());
            }
            // The watch misses some events, and lists again.
            1..3 => {
                (0..3).for_each(|_| self.change(random, &mut Catalog::default()));
                self.list_into(catalog);
            }
            3..18 => {
                let (name, service) = (service_name(random), stays.then(|| service(random)));
                put(&mut self.services, &name, &service);
                catalog.set_service(name, service);
            }
            _ => {
                let (name, slice) = (format!("slice-{}", random.u8(..8)).into(), stays.then(|| slice(random)));
                put(&mut self.slices, &name, &slice);
                catalog.set_slice(name, slice);
            }
        }
    }
}

fn put<T: Clone>(map: &mut HashMap<Name, T>, name: &Name, value: &Option<T>) {
    map.remove(name);
    map.extend(value.clone().map(|value| (name.clone(), value)));
}

fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    random.choice(choices).unwrap().clone()
}

fn several<T>(random: &mut Rng, at_most: u8, mut one: impl FnMut(&mut Rng) -> T) -> Vec<T> {
    (0..random.u8(..=at_most)).map(|_| one(random)).collect()
}

/// Returns an address from a small pool, so that frontends and endpoints often collide.
fn address(random: &mut Rng) -> IpAddr {
    ip(&format!("{}{}", pick(random, &["10.0.0.", "fd00::"]), random.u8(1..7)))
}

fn addresses(random: &mut Rng, at_most: u8) -> Vec<IpAddr> {
    several(random, at_most, address)
}

fn service_name(random: &mut Rng) -> Name {
    format!("service-{}", random.u8(..4)).into()
}

fn slice_port(random: &mut Rng) -> SlicePort {
    let (name, protocol) =
        pick(random, &[("", Protocol::Tcp), ("", Protocol::Udp), ("a", Protocol::Tcp), ("", Protocol::Tcp)]);
    SlicePort { name: name.into(), protocol, port: random.u16(80..82) }
}

fn service(random: &mut Rng) -> Service {
    let port = |random: &mut Rng| {
        let SlicePort { name, protocol, port } = slice_port(random);
        Port { name, protocol, port, node_port: pick(random, &[None, Some(81), Some(30_000)]) }
    };
    let range =
        |random: &mut Rng| pick(random, &["192.0.2.0/24", "10.0.0.1/8", "0.0.0.0/0", "2001:db8::/32"]).parse().unwrap();
    Service {
        cluster_ips: addresses(random, 4),
        ports: several(random, 3, port),
        affinity: pick(random, &[None, None, Some(1), Some(2)]).map(Duration::from_secs),
        internal_local: random.bool(),
        external_local: random.bool(),
        external_ips: addresses(random, 2),
        load_balancer_ips: addresses(random, 2),
        source_ranges: random.bool().then(|| several(random, 2, range)),
        health_check_port: pick(random, &[None, Some(1), Some(2)]),
    }
}

fn slice(random: &mut Rng) -> Slice {
    let endpoint = |random: &mut Rng| Endpoint {
        address: address(random),
        ready: random.u8(..3) > 0,
        serving: random.bool(),
        terminating: random.bool(),
        node: pick(random, &[None, Some("here"), Some("there")]).map(Into::into),
        zone_hints: several(random, 2, |random| pick(random, &["a", "b"]).into()).into(),
        node_hints: several(random, 1, |random| pick(random, &["here", "there"]).into()).into(),
    };
    Slice {
        service: service_name(random),
        ports: several(random, 4, slice_port),
        endpoints: several(random, 8, endpoint),
    }
}
