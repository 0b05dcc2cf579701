//! Tests which changes the catalog reports.

use std::{collections::HashMap, time::SystemTime};

use super::{catalog, here, service, slice};
use crate::{Catalog, Locality};

/// Returns each changed service, with the number of its slices.
fn take(catalog: &mut Catalog) -> Vec<String> {
    let states = catalog.take().into_iter().flat_map(|changes| changes.services);
    states.map(|state| format!("{} {}", state.name, state.slices.len())).collect()
}

#[test]
fn nothing_comes_out_before_both_lists_and_the_locality_are_in() {
    let steps: [fn(&mut Catalog); 3] = [
        |catalog| catalog.set_locality(here()),
        |catalog| catalog.replace_services([("a".into(), service("10.0.0.1"))].into()),
        |catalog| catalog.replace_slices(HashMap::new()),
    ];
    for last in 0..steps.len() {
        let mut catalog = Catalog::default();
        (0..steps.len()).filter(|step| *step != last).for_each(|step| steps[step](&mut catalog));
        assert!(catalog.take().is_none());
        steps[last](&mut catalog);
        assert_eq!(take(&mut catalog), ["a 0"]);
    }
}

#[test]
fn a_change_that_is_repeated_or_undone_is_none() {
    let mut catalog = catalog();
    catalog.set_service("a".into(), Some(service("10.0.0.1")));
    assert!(catalog.set_slice("a-1".into(), Some(slice("a", &["10.1.0.1"]))));
    assert!(!catalog.set_slice("a-1".into(), Some(slice("a", &["10.1.0.1"]))));
    assert_eq!(take(&mut catalog), ["a 1"]);

    assert!(!catalog.set_slice("a-1".into(), Some(slice("a", &["10.1.0.1"]))));
    assert!(!catalog.set_slice("unknown".into(), None));
    catalog.set_service("a".into(), Some(service("10.0.0.2")));
    catalog.set_service("b".into(), Some(service("10.0.0.3")));
    assert_eq!(catalog.pending(), (2, 0));
    catalog.set_service("a".into(), Some(service("10.0.0.1")));
    catalog.set_service("b".into(), None);
    catalog.set_locality(here());
    assert!(catalog.take().is_none());
}

#[test]
fn a_slice_that_changes_its_service_leaves_the_old_one() {
    let mut catalog = catalog();
    catalog.set_slice("slice".into(), Some(slice("a", &["10.1.0.1"])));
    take(&mut catalog);
    catalog.set_slice("slice".into(), Some(slice("b", &["10.1.0.1"])));
    assert_eq!(take(&mut catalog), ["a 0", "b 1"]);
}

#[test]
fn a_new_list_touches_only_what_differs_and_a_new_locality_everything() {
    let mut catalog = catalog();
    let list = |names: &[&str]| names.iter().map(|name| ((*name).into(), service("10.0.0.1"))).collect();
    catalog.replace_services(list(&["gone", "kept"]));
    take(&mut catalog);
    catalog.replace_services(list(&["kept", "new"]));
    assert_eq!(take(&mut catalog), ["gone 0", "new 0"]);
    catalog.set_locality(Locality { service_ranges: vec!["10.0.0.0/24".parse().unwrap()], ..here() });
    assert!(catalog.take().is_some_and(|changes| changes.has_new_locality && changes.services.len() == 2));
}

#[test]
fn deleting_a_slice_discards_its_services_trigger_times() {
    let mut catalog = catalog();
    for (name, service) in [("a-1", "a"), ("a-2", "a"), ("b-1", "b")] {
        catalog.set_slice(name.into(), Some(slice(service, &[])));
        catalog.note_trigger(name, SystemTime::UNIX_EPOCH);
    }
    catalog.set_slice("a-2".into(), None);
    assert_eq!(catalog.take().unwrap().triggers.len(), 1);
}
