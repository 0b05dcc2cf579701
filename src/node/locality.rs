//! Keeps the node's `Locality` up to date, and detects the changes to the Node that require a restart.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, ensure};
use ipnet::IpNet;
use tokio::{sync::watch, time::timeout};
use vpc_platform::linux::interfaces;
use vpc_service_proxy::{Balancer, Locality, PodSources};

use super::{
    Options,
    feed::ServiceRanges,
    own_node::{Facts, Known},
};

const WAIT_FOR_ADDRESSES: Duration = Duration::from_secs(30);
const WAIT_FOR_POD_RANGES: Duration = Duration::from_secs(300);
const LOOK_FOR_ADDRESSES_EVERY: Duration = Duration::from_secs(2);

/// Passes each change of locality to the balancer. It returns only with an error, which must end the process.
pub async fn follow(
    options: Options,
    mut node: watch::Receiver<Known>,
    mut service_ranges: watch::Receiver<ServiceRanges>,
    locality: watch::Sender<Locality>,
    balancer: Balancer,
) -> anyhow::Result<()> {
    let name = &options.node_name;
    let mut before = first_facts(&mut node, name, options.pod_cidr_from_node).await?;
    loop {
        let facts = node.borrow_and_update().clone().unwrap_or_default();
        check(&before, &facts, options.pod_cidr_from_node).with_context(|| format!("the Node {name} has changed"))?;
        let pods = match &options.pod_interface {
            Some(interface) => PodSources::Interface(interface.clone()),
            None if options.pod_cidr_from_node => PodSources::Ranges(facts.pod_ranges.clone()),
            None => PodSources::Ranges(options.pod_cidr.clone()),
        };
        let uses_primary = options.node_port_cidr.is_empty();
        let here = Locality {
            node: name.clone(),
            zone: facts.zone.clone(),
            node_addresses: facts.addresses.clone(),
            node_port_addresses: if uses_primary {
                facts.addresses.clone()
            } else {
                own_addresses(&options.node_port_cidr)?
            },
            pods,
            service_ranges: service_ranges.borrow_and_update().values().flatten().copied().collect(),
        };
        if *locality.borrow() != here {
            locality.send_replace(here.clone());
            balancer.update(|catalog| catalog.set_locality(here));
        }
        before = facts;
        tokio::select! {
            changed = node.changed() => changed?,
            Ok(()) = service_ranges.changed() => {}
            () = tokio::time::sleep(LOOK_FOR_ADDRESSES_EVERY), if !uses_primary => {}
        }
    }
}

/// Waits for the Node's addresses and, if needed, its pod ranges. The timeouts start only once the API server has
/// answered, because the previous run's rules are better than rules based on guesses.
async fn first_facts(node: &mut watch::Receiver<Known>, name: &str, needs_pod_ranges: bool) -> anyhow::Result<Facts> {
    let has = |holds: fn(&Facts) -> bool| move |known: &Known| known.as_ref().is_some_and(holds);
    if !node.wait_for(Option::is_some).await.map(|known| has(|facts| facts.exists)(&known))? {
        tracing::warn!("there is no Node {name}: check --node-name");
    }
    if timeout(WAIT_FOR_ADDRESSES, node.wait_for(has(|facts| !facts.addresses.is_empty()))).await.is_err() {
        tracing::warn!("the Node {name} has no address; going on without, so node ports need --node-port-cidr");
    }
    if needs_pod_ranges {
        let waited =
            timeout(WAIT_FOR_POD_RANGES, node.wait_for(has(|facts| !facts.pod_ranges.is_empty()))).await.is_ok();
        ensure!(waited, "the Node {name} has no spec.podCIDRs: use --pod-cidr or --pod-interface instead");
    }
    Ok(node.borrow().clone().unwrap_or_default())
}

fn check(before: &Facts, now: &Facts, uses_pod_ranges: bool) -> anyhow::Result<()> {
    ensure!(now.exists || !before.exists, "it was deleted");
    let (old, new) = (&before.addresses, &now.addresses);
    ensure!(old == new, "its addresses were {old:?} and are {new:?}; start again to use them");
    let (old, new) = (&before.pod_ranges, &now.pod_ranges);
    ensure!(!uses_pod_ranges || old == new, "its pod ranges were {old:?} and are {new:?}; start again to use them");
    Ok(())
}

fn own_addresses(ranges: &[IpNet]) -> anyhow::Result<Vec<IpAddr>> {
    // Link-local addresses are skipped, because they cannot be routed to a pod and each pod's interface has one.
    let is_link_local = |own: &IpAddr| matches!(own, IpAddr::V6(own) if own.is_unicast_link_local());
    let all = interfaces::all_addresses().context("cannot list this host's addresses")?;
    let all = all.into_iter().filter(|own| !is_link_local(own));
    let mut addresses: Vec<_> =
        all.filter(|own| !own.is_loopback() && ranges.iter().any(|range| range.contains(own))).collect();
    addresses.sort();
    addresses.dedup();
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    fn facts(addresses: &[&str], pod_ranges: &[&str]) -> Facts {
        Facts {
            exists: true,
            addresses: addresses.iter().map(|text| text.parse().unwrap()).collect(),
            pod_ranges: pod_ranges.iter().map(|text| text.parse().unwrap()).collect(),
            ..Facts::default()
        }
    }

    #[test]
    fn new_addresses_a_deletion_and_pod_ranges_that_are_in_use_end_the_process() {
        let start = facts(&["10.0.0.1"], &["10.1.0.0/24"]);
        assert!(check(&start, &Facts { zone: "b".into(), ..start.clone() }, true).is_ok());
        assert!(check(&start, &facts(&["10.0.0.2"], &["10.1.0.0/24"]), false).is_err());
        assert!(check(&Facts::default(), &start, false).is_err());
        assert!(check(&facts(&[], &[]), &Facts::default(), false).is_err());
        let moved = facts(&["10.0.0.1"], &["10.2.0.0/24"]);
        assert_eq!([false, true].map(|in_use| check(&start, &moved, in_use).is_ok()), [true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn it_starts_without_addresses_after_30_seconds_but_never_without_the_pod_ranges_it_needs() {
        let (_sender, mut node) = watch::channel(Some(facts(&[], &[])));
        let started = Instant::now();
        assert!(first_facts(&mut node, "a", false).await.is_ok());
        assert_eq!(started.elapsed().as_secs(), 30);
        assert!(first_facts(&mut node, "a", true).await.unwrap_err().to_string().contains("podCIDRs"));
        assert_eq!(started.elapsed().as_secs(), 30 + 330);
    }
}
