//! Watches the cluster's Services, EndpointSlices and ServiceCIDRs, and passes their changes to the service proxy.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use ipnet::IpNet;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use tokio::sync::watch;
use vpc_k8s::{Cluster, digest::Update, discovery::PROXY_NAME};
use vpc_runtime::tasks::Tasks;
use vpc_service_proxy::{Balancer, Catalog, Name, Slice};

use super::{
    objects::{EndpointSlice, HEADLESS, OUR_NAME, Service},
    options::Services,
};

/// The cluster IP ranges, keyed by the name of their ServiceCIDR.
pub type ServiceRanges = BTreeMap<Arc<str>, Vec<IpNet>>;

type Triggered = (Slice, Option<SystemTime>);

pub fn start(cluster: &Cluster, mode: Services, balancer: &Balancer, tasks: &mut Tasks) {
    // A label selector cannot express "this value, or no such label", so `All` filters Services on the client.
    let (services, slices) = match mode {
        Services::Labelled => (format!("{PROXY_NAME}={OUR_NAME}"), format!("{PROXY_NAME}={OUR_NAME},!{HEADLESS}")),
        Services::All => (String::new(), format!("!{HEADLESS}")),
    };
    let (watch, to) = (cluster.everywhere::<Service>().watch().selected(&services), balancer.clone());
    let deliver = move |update| {
        to.update(|catalog| match update {
            Update::Listed(services) => catalog.replace_services(services),
            Update::Changed(name, service) => catalog.set_service(name, service),
        });
    };
    tasks.spawn("a watch", watch.digest(cluster.clone(), move |service| service.reduce(mode), deliver));

    let (watch, to) = (cluster.everywhere::<EndpointSlice>().watch().selected(&slices), balancer.clone());
    let started = SystemTime::now();
    let reduce = move |slice: EndpointSlice| {
        let trigger = slice.trigger_time().filter(|time| *time > started);
        Some((slice.reduce()?, trigger))
    };
    tasks.spawn(
        "a watch",
        watch.digest(cluster.clone(), reduce, move |update| to.update(|catalog| apply(catalog, update))),
    );
}

fn apply(catalog: &mut Catalog, update: Update<Triggered>) {
    match update {
        Update::Changed(name, slice) => set_slice(catalog, name, slice),
        Update::Listed(slices) => {
            for (name, slice) in slices.iter().filter(|(_, (_, trigger))| trigger.is_some()) {
                set_slice(catalog, name.clone(), Some(slice.clone()));
            }
            catalog.replace_slices(slices.into_iter().map(|(name, (slice, _))| (name, slice)).collect());
        }
    }
}

fn set_slice(catalog: &mut Catalog, name: Name, slice: Option<Triggered>) {
    let (slice, trigger) = slice.unzip();
    if catalog.set_slice(name.clone(), slice)
        && let Some(trigger) = trigger.flatten()
    {
        catalog.note_trigger(&name, trigger);
    }
}

/// Watches the ServiceCIDRs. Beside kube-proxy the result stays empty, because an address that we do not know may
/// belong to a Service that kube-proxy serves.
pub fn service_ranges(cluster: &Cluster, mode: Services, tasks: &mut Tasks) -> watch::Receiver<ServiceRanges> {
    let ranges = watch::Sender::<ServiceRanges>::default();
    if mode == Services::All {
        let reduce =
            |object: ServiceCIDR| Some(object.spec?.cidrs?.iter().filter_map(|range| range.parse().ok()).collect());
        let to = ranges.clone();
        let deliver = move |update| {
            to.send_modify(|ranges| match update {
                Update::Listed(all) => *ranges = all.into_iter().collect(),
                Update::Changed(name, Some(new)) => drop(ranges.insert(name, new)),
                Update::Changed(name, None) => drop(ranges.remove(&name)),
            });
        };
        tasks.spawn("a watch", cluster.all().watch().digest(cluster.clone(), reduce, deliver));
    }
    ranges.subscribe()
}
