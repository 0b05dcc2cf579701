//! Tests how endpoints are selected and picked.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    time::{Duration, Instant},
};

use serde_json::Value;

use super::{here, ip, port, slice};
use crate::{
    Endpoint, Family, Locality, Picker, Protocol, Slice, candidates,
    endpoints::{self, Backend},
    selection::{Policies, select},
};

const CASES_VARIABLE: &str = "KUBERNETES_SELECTION_CASES";

/// Builds the endpoint `10.1.0.<number>` from a description such as `ready local zone=a`.
fn endpoint(number: usize, words: &str) -> Endpoint {
    let has = |word| words.split(' ').any(|found| found == word);
    let hints = |prefix| words.split(' ').filter_map(|word| word.strip_prefix(prefix)).map(str::to_owned).collect();
    Endpoint {
        address: ip(&format!("10.1.0.{number}")),
        ready: has("ready"),
        serving: has("ready") || has("draining"),
        terminating: has("draining") || has("dying"),
        node: Some(if has("local") { "here" } else { "there" }.into()),
        zone_hints: hints("zone="),
        node_hints: hints("node="),
    }
}

#[test]
fn ready_endpoints_come_first_and_hints_count_only_when_complete() {
    // Each case has the endpoints, and the indexes expected in the cluster list and in the local list.
    let cases: [(&[&str], &[u16], &[u16]); 12] = [
        (&["ready", "ready local", "draining local", "local"], &[0, 1], &[1]),
        (&["ready", "draining local", "dying local"], &[0], &[1]),
        (&["draining zone=b", "draining local zone=a", "dying"], &[0, 1], &[1]),
        (&["dying local", ""], &[], &[]),
        (&["ready zone=a", "ready local zone=b", "ready zone=b zone=a"], &[0, 2], &[1]),
        (&["ready zone=a", "ready"], &[0, 1], &[]),
        (&["ready zone=a", "ready zone=b", "draining"], &[0], &[]),
        (&["zone=a", "ready zone=b", "ready zone=c"], &[1, 2], &[]),
        (&["ready zone=a node=there", "ready zone=b node=here"], &[1], &[]),
        (&["ready zone=a", "ready zone=b node=here"], &[0], &[]),
        (&["ready zone=a node=there", "ready zone=b node=there"], &[0], &[]),
        (&[], &[], &[]),
    ];
    for (words, cluster, local) in cases {
        let endpoints: Vec<_> = words.iter().enumerate().map(|(number, words)| endpoint(number, words)).collect();
        let backends: Vec<_> = endpoints
            .iter()
            .zip(0..)
            .map(|(endpoint, port)| Backend { at: (endpoint.address, port).into(), endpoint })
            .collect();
        let lists = |internal_local, external_local, is_external| {
            let selection = select(&backends, Policies { internal_local, external_local, is_external }, &here());
            assert_eq!(selection.has_any, !cluster.is_empty(), "{words:?}");
            [selection.cluster, selection.local].map(|list| list.iter().map(SocketAddr::port).collect::<Vec<_>>())
        };
        assert_eq!(lists(false, true, true), [cluster, local], "{words:?}");
        assert_eq!(lists(true, false, true), [cluster, local], "{words:?}");
        assert_eq!(lists(true, true, false), [&[], local], "{words:?}");
        assert_eq!(lists(false, true, false), [cluster, &[]], "{words:?}");
    }
}

/// The Kubernetes authors wrote these cases, which are not in this repository.
#[test]
#[ignore = "it needs the file that KUBERNETES_SELECTION_CASES names"]
fn kubernetes_own_cases_give_the_same_lists() {
    let path = std::env::var(CASES_VARIABLE).expect(CASES_VARIABLE);
    let file: Value = serde_json::from_slice(&std::fs::read(&path).expect(&path)).unwrap();
    let texts =
        |list: &Value| serde_json::from_value::<Option<BTreeSet<String>>>(list.clone()).unwrap().unwrap_or_default();
    let cases = file["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 32);
    for case in cases {
        let (input, expected) = (&case["input"], &case["expect"]);
        // The cases mark endpoints as local even when the node has no name.
        let node = input["node_name"].as_str().filter(|name| !name.is_empty()).unwrap_or("unnamed");
        let read = |one: &Value| {
            let at: SocketAddr = one["addr"].as_str().unwrap().parse().unwrap();
            let endpoint = Endpoint {
                address: at.ip(),
                ready: one["ready"] == true,
                serving: one["serving"] == true,
                terminating: one["terminating"] == true,
                node: (one["local"] == true).then(|| node.into()),
                zone_hints: texts(&one["zone_hints"]).into_iter().collect(),
                // We have no feature gate for node hints, so they are dropped where a case turns the gate off.
                node_hints: texts(&one["node_hints"])
                    .into_iter()
                    .filter(|_| input["node_hints_enabled"] == true)
                    .collect(),
            };
            (at, endpoint)
        };
        let endpoints: Vec<_> = input["endpoints"].as_array().into_iter().flatten().map(read).collect();
        let backends: Vec<_> = endpoints.iter().map(|(at, endpoint)| Backend { at: *at, endpoint }).collect();
        let policies = Policies {
            internal_local: input["service"]["internal_policy_local"] == true,
            external_local: input["service"]["external_policy_local"] == true,
            is_external: input["service"]["node_port"] != 0,
        };
        let here = Locality {
            node: node.into(),
            zone: input["zone"].as_str().unwrap_or_default().into(),
            ..Locality::default()
        };
        let selection = select(&backends, policies, &here);
        let [cluster, local] =
            [selection.cluster, selection.local].map(|list| BTreeSet::from_iter(list.iter().map(ToString::to_string)));
        let lists = [&cluster | &local, cluster, local];
        assert_eq!(lists, ["all_reachable", "cluster", "local"].map(|list| texts(&expected[list])), "{}", case["name"]);
        assert_eq!(selection.has_any, expected["has_any"], "{}", case["name"]);
    }
}

#[test]
fn of_two_copies_of_an_endpoint_the_livelier_counts_in_either_order() {
    for (better, worse) in [("", "draining local"), ("ready", "local"), ("draining", "dying"), ("ready local", "ready")]
    {
        let mut slices = [better, worse].map(|words| Slice { endpoints: vec![endpoint(1, words)], ..slice("a", &[]) });
        for _ in 0..2 {
            let backends = endpoints::of_port(&slices, &port(), Family::V4, "here");
            assert_eq!(backends.iter().map(|backend| backend.endpoint).collect::<Vec<_>>(), [&endpoint(1, better)]);
            slices.reverse();
        }
    }
}

#[test]
fn a_port_takes_the_slices_ports_of_its_name_and_protocol_in_its_family() {
    let mut slices = [["10.1.0.1", "fd00::1"], ["10.1.0.2", "127.0.0.1"], ["10.1.0.3", "::"], ["10.1.0.4", "::"]]
        .map(|addresses| slice("a", &addresses));
    slices[1].ports[0].port = 53;
    slices[2].ports[0].protocol = Protocol::Tcp;
    slices[3].ports[0].name = String::new();
    let found =
        |family| candidates(&slices, &port(), family, &here()).iter().map(ToString::to_string).collect::<Vec<_>>();
    assert_eq!(found(Family::V4), ["10.1.0.1:5353", "10.1.0.2:53"]);
    assert_eq!(found(Family::V6), ["[fd00::1]:5353"]);
}

#[test]
fn the_picker_is_uniform_and_keeps_a_client_while_it_returns_and_its_endpoint_stays() {
    let all: Vec<_> = (1..=4).map(|port| SocketAddr::new(ip("10.1.0.1"), port)).collect();
    let (mut picker, client, start, minute) =
        (Picker::default(), ip("10.2.0.1"), Instant::now(), Duration::from_secs(60));
    let mut counts = HashMap::<_, u32>::new();
    for _ in 0..8000 {
        *counts.entry(picker.pick(&all, client, None, start)).or_default() += 1;
    }
    assert!(counts.len() == 4 && counts.values().all(|count| (1700..2300).contains(count)), "{counts:?}");

    let mut pick = |candidates: &[SocketAddr], seconds| {
        picker.pick(candidates, client, Some(minute), start + Duration::from_secs(seconds))
    };
    assert_eq!(pick(&all[..1], 0), Some(all[0]));
    assert!((1..40).all(|round| pick(&all, round * 59) == Some(all[0])));
    assert_eq!(pick(&all[3..], 2400), Some(all[3]));
    assert!((0..40).all(|_| pick(&all, 2400) == Some(all[3])));
    assert!((1..40).any(|round| pick(&all, 2400 + round * 60) != Some(all[3])));
    assert_eq!(pick(&[], 5000), None);
}
