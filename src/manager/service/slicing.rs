//! Spreads a service's members over EndpointSlices with as few writes as possible. Pure.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::api::discovery::v1::{
    Endpoint, EndpointConditions, EndpointHints, EndpointPort, EndpointSlice, ForNode, ForZone,
};
use kube::{Resource, ResourceExt};

use super::plan::Member;
use crate::{
    api::service::{Port, Service},
    cluster::slices::{self, MAX_ENDPOINTS},
    overlay::address::base_address,
};

pub enum Write<'a> {
    /// It has no name yet.
    Create(EndpointSlice),
    Replace(EndpointSlice),
    Delete(&'a EndpointSlice),
}

type Family = (&'static str, fn(&IpAddr) -> bool);

const FAMILIES: [Family; 2] = [("IPv6", IpAddr::is_ipv6), ("IPv4", IpAddr::is_ipv4)];

pub fn plan<'a>(service: &Service, members: &[Member], existing: &[&'a EndpointSlice]) -> Vec<Write<'a>> {
    let mut writes = Vec::new();
    for (family, in_family) in FAMILIES {
        let address_of =
            |member: &Member| member.endpoint.addresses.iter().filter_map(|text| base_address(text)).find(in_family);
        let mut unplaced: BTreeMap<_, _> =
            members.iter().filter_map(|member| Some((address_of(member)?, member))).collect();

        // An address stays in the slice that it is in.
        let mut kept: Vec<(&EndpointSlice, Vec<(IpAddr, &Member)>)> = Vec::new();
        for &slice in existing.iter().filter(|slice| slice.address_type == family) {
            kept.push((
                slice,
                slices::addresses_of(slice).take(MAX_ENDPOINTS).filter_map(|a| unplaced.remove_entry(&a)).collect(),
            ));
        }
        // New ones go to slices that must be written anyway, then to the emptiest, then to new ones.
        kept.sort_by_key(|(slice, addresses)| (addresses.len() == slice.endpoints.len(), addresses.len()));
        let mut unplaced = unplaced.into_iter().peekable();
        for (slice, mut addresses) in kept {
            addresses.extend(unplaced.by_ref().take(MAX_ENDPOINTS - addresses.len()));
            let wanted = render(service, slice.clone(), &addresses);
            if addresses.is_empty() {
                writes.push(Write::Delete(slice));
            } else if wanted != *slice {
                writes.push(Write::Replace(wanted));
            }
        }
        while unplaced.peek().is_some() {
            let blank = EndpointSlice { address_type: family.to_owned(), ..EndpointSlice::default() };
            writes.push(Write::Create(render(
                service,
                blank,
                &unplaced.by_ref().take(MAX_ENDPOINTS).collect::<Vec<_>>(),
            )));
        }
    }
    writes
}

fn render(service: &Service, mut slice: EndpointSlice, members: &[(IpAddr, &Member)]) -> EndpointSlice {
    slice.labels_mut().extend(slices::labels_for(&service.name_any(), service.network()));
    slice.metadata.owner_references = service.controller_owner_ref(&()).map(|owner| vec![owner]);
    let endpoint = |(address, member): &(IpAddr, &Member)| Endpoint {
        addresses: vec![address.to_string()],
        conditions: Some(EndpointConditions {
            ready: Some(member.is_ready()),
            serving: Some(member.serving),
            terminating: Some(member.terminating),
        }),
        hints: service.spec.traffic_distribution.as_deref().and_then(|distribution| hints(distribution, member)),
        zone: member.zone.clone(),
        node_name: member.node.clone(),
        ..Endpoint::default()
    };
    let port = |port: &Port| EndpointPort {
        name: Some(port.name()),
        port: Some(port.target().into()),
        protocol: Some(port.protocol.clone()),
        app_protocol: None,
    };
    let ports = Some(service.spec.ports.iter().map(port).collect::<Vec<_>>()).filter(|ports| !ports.is_empty());
    EndpointSlice { endpoints: members.iter().map(endpoint).collect(), ports, ..slice }
}

/// A client with no member on its node falls back to its zone.
fn hints(distribution: &str, member: &Member) -> Option<EndpointHints> {
    let node = member.node.clone().filter(|_| distribution == "PreferSameNode");
    let hints = EndpointHints {
        for_zones: member.zone.clone().map(|name| vec![ForZone { name }]),
        for_nodes: node.map(|name| vec![ForNode { name }]),
    };
    Some(hints).filter(|hints| *hints != EndpointHints::default())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::{
        api::{common::NameRef, service::Endpoint},
        manager::service::plan::tests::service,
    };

    /// Brings `slices` in line with `members`, and returns how many writes that took.
    fn settle(slices: &mut Vec<EndpointSlice>, members: &BTreeSet<u32>) -> usize {
        let member = |n: &u32| {
            let addresses = vec![std::net::Ipv4Addr::from_bits(0x0a00_0000 + n).to_string()];
            let endpoint = Endpoint { tunnel_ref: NameRef::to("t"), addresses };
            Member { endpoint, serving: true, terminating: false, zone: None, node: None }
        };
        let (members, before): (Vec<_>, _) = (members.iter().map(member).collect(), slices.clone());
        let writes = plan(&service("s", "2020", serde_json::Value::Null), &members, &before.iter().collect::<Vec<_>>());
        for write in &writes {
            match write {
                Write::Create(slice) => {
                    slices.push(slice.clone());
                    slices.last_mut().unwrap().metadata.name = Some(crate::cluster::random_suffix());
                }
                Write::Replace(slice) => {
                    *slices.iter_mut().find(|s| s.name_any() == slice.name_any()).unwrap() = slice.clone()
                }
                Write::Delete(slice) => slices.retain(|s| s.name_any() != slice.name_any()),
            }
        }
        let mut held: Vec<_> = slices.iter().flat_map(slices::addresses_of).collect();
        held.sort();
        assert_eq!(held, members.iter().map(|m| base_address(&m.endpoint.addresses[0]).unwrap()).collect::<Vec<_>>());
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
