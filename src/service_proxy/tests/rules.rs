//! Tests the generated rules and the detection of stale flows.

use std::time::Duration;

use vpc_platform::linux::filter::{
    conntrack::Flow,
    nftables::terms::{Change, Hook, Step, Value},
};
use vpc_types::transport::Frontend;

use super::{catalog, ip, kernel::Kernel, service, slice};
use crate::{
    Catalog, Family, Port, Profile, Service,
    kernel::{
        flows::Suspects,
        ruleset::{Delta, Ruleset},
    },
};

const NODE: Profile = Profile::Node { masquerade_all: false };

struct Rig {
    catalog: Catalog,
    ruleset: Ruleset,
}

impl Rig {
    fn new(profile: Profile) -> Self {
        Self { catalog: catalog(), ruleset: Ruleset::new(Family::V4, profile) }
    }

    fn set(&mut self, name: &str, service: Option<Service>, endpoints: &[&str]) -> Delta {
        self.catalog.set_service(name.into(), service);
        self.catalog.set_slice(name.into(), Some(slice(name, endpoints)));
        self.ruleset.update(&self.catalog.take().unwrap())
    }

    fn table(&self) -> Kernel {
        let mut kernel = Kernel::default();
        kernel.commit(self.ruleset.full(kernel.contents()));
        kernel
    }
}

fn frontend(at: &str) -> Frontend {
    Frontend::udp(at.parse().unwrap())
}

#[test]
fn a_change_is_the_same_few_elements_among_10_services_and_among_1000() {
    let changes = [10, 1000].map(|count: u32| {
        let mut rig = Rig::new(NODE);
        for number in 0..count {
            let endpoints = &["10.1.0.1", "10.1.0.2", "10.1.0.3"][..2 + number as usize % 2];
            rig.set(&number.to_string(), Some(service(&format!("10.96.{}.{}", number / 256, number % 256))), endpoints);
        }
        let delta = rig.set("0", Some(service("10.96.0.0")), &["10.1.0.1", "10.1.0.2", "10.1.0.3"]);
        rig.ruleset.partial(&delta).changes
    });
    assert_eq!(changes[0], changes[1]);
    assert_eq!(changes[0].len(), 2 + 3);
    assert!(changes[0].iter().all(|change| matches!(change, Change::AddElement(_) | Change::DeleteElement(_))));
}

#[test]
fn an_external_ip_cannot_take_a_cluster_ip_and_gets_it_when_that_goes() {
    let mut rig = Rig::new(NODE);
    let owner = |rig: &Rig| rig.ruleset.route(&frontend("10.96.0.1:53")).unwrap().pool.service.to_string();
    rig.set("a-squatter", Some(Service { external_ips: vec![ip("10.96.0.1")], ..service("10.96.0.2") }), &[]);
    rig.set("b-owner", Some(service("10.96.0.1")), &[]);
    assert_eq!(owner(&rig), "b-owner");
    rig.set("b-owner", None, &[]);
    assert_eq!(owner(&rig), "a-squatter");
}

#[test]
fn source_ranges_open_up_only_for_a_whole_family() {
    let allowed = |ranges: &[&str]| {
        let (mut rig, ranges) = (Rig::new(NODE), ranges.iter().map(|range| range.parse().unwrap()).collect());
        let guarded =
            Service { load_balancer_ips: vec![ip("203.0.113.1")], source_ranges: Some(ranges), ..service("10.96.0.1") };
        rig.set("a", Some(guarded), &[]);
        assert_eq!(rig.ruleset.route(&frontend("10.96.0.1:53")).unwrap().allowed_sources, None);
        format!("{:?}", rig.ruleset.route(&frontend("203.0.113.1:53")).unwrap().allowed_sources)
    };
    assert_eq!(allowed(&["10.0.0.0/8", "0.0.0.0/0"]), "None");
    assert_eq!(allowed(&["10.0.0.1/8", "::/0"]), "Some([10.0.0.0/8])");
    assert_eq!(allowed(&["2001:db8::/32"]), "Some([])");
    assert_eq!(allowed(&["192.0.2.0/24"]), "Some([192.0.2.0/24, 203.0.113.1/32])");
}

#[test]
fn a_full_sync_keeps_the_clients_of_endpoints_that_stay() {
    let (mut rig, sticky) =
        (Rig::new(NODE), Service { affinity: Some(Duration::from_secs(60)), ..service("10.96.0.1") });
    rig.set("a\"; flush ruleset", Some(sticky.clone()), &["10.1.0.1", "10.1.0.2"]);
    let mut kernel = rig.table();
    let sets =
        |kernel: &Kernel| Vec::from_iter(kernel.sets.keys().filter(|name| name.starts_with("clients-")).cloned());
    for set in sets(&kernel) {
        kernel.elements(&set).insert(vec![Value::Address(ip("10.2.0.1"))], None);
    }
    rig.set("a\"; flush ruleset", Some(sticky), &["10.1.0.2", "10.1.0.3"]);
    kernel.commit(rig.ruleset.full(kernel.contents()));
    assert_eq!(sets(&kernel).iter().map(|set| kernel.elements(set).len()).sum::<usize>(), 1);
    assert!(!format!("{kernel:?}").contains("flush"));
}

#[test]
fn a_member_translates_only_its_own_packets_and_never_their_source() {
    let mut rig = Rig::new(Profile::Member);
    rig.set("a", Some(service("10.96.0.1")), &["10.1.0.1"]);
    for (hook, rules) in rig.table().chains.into_values() {
        assert!(matches!(hook, None | Some(Hook::Output(_) | Hook::FilterOutput(_))));
        assert!(!rules.concat().contains(&Step::Masquerade));
    }
}

#[test]
fn a_flow_is_stale_only_if_it_goes_to_a_frontend_and_not_to_an_endpoint_that_serves() {
    let mut rig = Rig::new(NODE);
    let mut exposed = service("10.96.0.1");
    exposed.ports = vec![Port { node_port: Some(30_053), ..super::port() }];
    let flows = [
        ("10.96.0.1:53", "10.1.0.1:5353"),
        ("10.96.0.1:53", "10.1.0.2:5353"),
        ("10.96.0.1:53", "10.1.0.2:53"),
        ("10.96.0.1:53", "10.96.0.1:53"),
        ("192.0.2.10:30053", "10.1.0.1:5353"),
        ("192.0.2.99:30053", "192.0.2.99:30053"),
    ];
    let mut stale_after = |service: Option<&Service>, endpoints| {
        let mut suspects = Suspects::of(crate::Protocol::Udp);
        suspects.note(&rig.set("a", service.cloned(), endpoints));
        let flow = |(destination, backend): (&str, &str)| Flow {
            source: [192, 0, 2, 7].into(),
            seen_as: [192, 0, 2, 7].into(),
            is_answered: false,
            destination: destination.parse().unwrap(),
            backend: backend.parse().unwrap(),
        };
        flows.map(|one| u8::from(suspects.is_stale(flow(one), &rig.ruleset)))
    };
    assert_eq!(stale_after(Some(&exposed), &["10.1.0.1"]), [0, 1, 1, 1, 0, 0]);
    assert_eq!(stale_after(Some(&exposed), &["10.1.0.1", "10.1.0.2"]), [0; 6]);
    assert_eq!(stale_after(Some(&exposed), &["10.1.0.2"]), [1, 0, 1, 1, 1, 0]);
    assert_eq!(stale_after(None, &[]), [1, 1, 1, 0, 1, 0]);
}
