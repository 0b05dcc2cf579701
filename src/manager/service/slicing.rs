//! Spreads endpoints over EndpointSlices with as few writes as possible. It does no I/O.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::{
    api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::ResourceExt;
use vpc_k8s::{
    discovery::{PROXY_NAME, SERVICE_NAME},
    slices::{self, MAX_ENDPOINTS},
};
use vpc_types::{
    labels::{self, Labels},
    transport::Family,
};

pub enum Write<'a> {
    /// The slice has no name yet, so the caller must generate one.
    Create(EndpointSlice),
    Replace(EndpointSlice),
    Delete(&'a EndpointSlice),
}

/// The desired contents of a set of slices.
#[derive(Default)]
pub struct Wanted {
    pub namespace: Option<String>,
    pub labels: Labels,
    pub owner: Option<OwnerReference>,
    pub groups: Vec<Group>,
}

/// Endpoints that can share a slice. An empty group keeps one empty slice.
pub struct Group {
    pub family: Family,
    pub ports: Option<Vec<EndpointPort>>,
    pub endpoints: BTreeMap<IpAddr, Endpoint>,
}

pub fn endpoint(address: IpAddr, serving: bool, terminating: bool) -> Endpoint {
    let conditions = EndpointConditions {
        ready: Some(serving && !terminating),
        serving: Some(serving),
        terminating: Some(terminating),
    };
    Endpoint { addresses: vec![address.to_string()], conditions: Some(conditions), ..Endpoint::default() }
}

/// Returns the writes that turn `existing` into `wanted`. Deletes come last, so that an endpoint that moves is never
/// missing.
pub fn plan<'a>(mut wanted: Wanted, existing: &[&'a EndpointSlice]) -> Vec<Write<'a>> {
    let groups = std::mem::take(&mut wanted.groups);
    let homes: Vec<_> = existing.iter().map(|slice| home_of(slice, &groups)).collect();
    let mut stale: Vec<_> = existing.iter().zip(&homes).filter(|(_, home)| home.is_none()).map(|(s, _)| *s).collect();
    let mut writes = Vec::new();
    for (number, Group { family, ports, endpoints: mut unplaced }) in groups.into_iter().enumerate() {
        let render = |mut slice: EndpointSlice, endpoints: Vec<Endpoint>| {
            slice.labels_mut().retain(|key, _| !directs_traffic(key));
            slice.labels_mut().extend(wanted.labels.clone());
            slice.metadata.owner_references = wanted.owner.clone().map(|owner| vec![owner]);
            EndpointSlice { endpoints, ports: ports.clone(), ..slice }
        };
        let mut needs_one = unplaced.is_empty();
        // An address stays in the slice that it is in.
        let mut kept: Vec<(&EndpointSlice, Vec<Endpoint>)> = Vec::new();
        for (&slice, _) in existing.iter().zip(&homes).filter(|(_, home)| **home == Some(number)) {
            let staying =
                slices::addresses_of(slice).take(MAX_ENDPOINTS).filter_map(|address| unplaced.remove(&address));
            kept.push((slice, staying.collect()));
        }
        // New addresses go to slices that must be written anyway, then to the emptiest, then to new slices.
        kept.sort_by_key(|(slice, staying)| (staying.len() == slice.endpoints.len(), staying.len()));
        let mut unplaced = unplaced.into_values().peekable();
        for (slice, mut endpoints) in kept {
            endpoints.extend(unplaced.by_ref().take(MAX_ENDPOINTS - endpoints.len()));
            if endpoints.is_empty() && !std::mem::take(&mut needs_one) {
                stale.push(slice);
            } else {
                writes.extend(Some(render(slice.clone(), endpoints)).filter(|new| new != slice).map(Write::Replace));
            }
        }
        while unplaced.peek().is_some() || std::mem::take(&mut needs_one) {
            let mut blank = EndpointSlice { address_type: family.name().to_owned(), ..EndpointSlice::default() };
            blank.metadata.namespace.clone_from(&wanted.namespace);
            writes.push(Write::Create(render(blank, unplaced.by_ref().take(MAX_ENDPOINTS).collect())));
        }
    }
    writes.into_iter().chain(stale.into_iter().map(Write::Delete)).collect()
}

/// Returns whether the label affects routing, and so is controlled by the manager. Other labels are left alone.
fn directs_traffic(label: &str) -> bool {
    [SERVICE_NAME, PROXY_NAME, slices::HEADLESS].contains(&label) || labels::reserved_domain(label).is_some()
}

/// Returns the index of the slice's group: the one with the same family and ports, or else the first of the same
/// family, whose ports the slice then gets.
fn home_of(slice: &EndpointSlice, groups: &[Group]) -> Option<usize> {
    let has_family = |group: &Group| group.family.name() == slice.address_type;
    groups
        .iter()
        .position(|group| has_family(group) && group.ports == slice.ports)
        .or_else(|| groups.iter().position(has_family))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Brings `slices` in line with `members`, and returns how many writes that took.
    fn settle(slices: &mut Vec<EndpointSlice>, members: &BTreeSet<u32>) -> usize {
        let addresses: Vec<_> =
            members.iter().map(|n| IpAddr::V4(std::net::Ipv4Addr::from_bits(0x0a00_0000 + n))).collect();
        let endpoints: BTreeMap<_, _> = addresses.iter().map(|at| (*at, endpoint(*at, true, false))).collect();
        let group = (!endpoints.is_empty()).then_some(Group { family: Family::V4, ports: None, endpoints });
        let (wanted, before) = (Wanted { groups: group.into_iter().collect(), ..Wanted::default() }, slices.clone());
        let writes = plan(wanted, &before.iter().collect::<Vec<_>>());
        for write in &writes {
            match write {
                Write::Create(slice) => {
                    slices.push(slice.clone());
                    slices.last_mut().unwrap().metadata.name = Some(vpc_k8s::random_suffix());
                }
                Write::Replace(slice) => {
                    *slices.iter_mut().find(|s| s.name_any() == slice.name_any()).unwrap() = slice.clone()
                }
                Write::Delete(slice) => slices.retain(|s| s.name_any() != slice.name_any()),
            }
        }
        let mut held: Vec<_> = slices.iter().flat_map(slices::addresses_of).collect();
        held.sort();
        assert_eq!(held, addresses);
        assert!(slices.iter().all(|slice| (1..=MAX_ENDPOINTS).contains(&slice.endpoints.len())));
        writes.len()
    }

    #[test]
    fn each_single_change_costs_one_write_and_no_change_none() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut slices, mut members) = (Vec::new(), (0..250).collect::<BTreeSet<u32>>());
        assert_eq!(settle(&mut slices, &members), 3);
        for _ in 0..300 {
            let member = random.u32(0..700);
            if !members.remove(&member) {
                members.insert(member);
            }
            assert_eq!(settle(&mut slices, &members), 1);
        }
        assert_eq!(settle(&mut slices, &members), 0);
        settle(&mut slices, &BTreeSet::new());
    }

    #[test]
    fn a_replaced_member_takes_the_place_of_the_old_and_a_doubled_slice_goes() {
        let (mut slices, mut members) = (Vec::new(), (0..250).collect::<BTreeSet<u32>>());
        settle(&mut slices, &members);
        members.remove(&5);
        members.insert(999);
        assert_eq!(settle(&mut slices, &members), 1);
        slices.push(slices[0].clone());
        slices[3].metadata.name = Some("copy".into());
        assert_eq!(settle(&mut slices, &members), 1);
    }
}
