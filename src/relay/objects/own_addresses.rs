//! Determines this relay's addresses, from its flags and from its Service or its Node.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::core::v1::{Node, Service};
use tokio::sync::{Notify, watch};
use vpc_k8s::{
    Cluster,
    cache::Cache,
    objects::{Kind, Readable},
};
use vpc_runtime::{admin::Readiness, logging::LogOnce, tasks::Tasks};
use vpc_types::names::HostPort;

use crate::{Options, options::MAX_ADDRESSES};

const TOPIC: &str = "an address";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OwnAddresses {
    pub external: Vec<String>,
    pub internal: Vec<String>,
    /// These addresses lead to any relay, not only to this one.
    pub shared: Vec<String>,
}

pub async fn follow(
    cluster: &Cluster,
    options: &Options,
    readiness: &Readiness,
    tasks: &mut Tasks,
) -> watch::Receiver<OwnAddresses> {
    let (mut services, mut tunnel_nodes) = (None, None);
    if let Some(name) = &options.advertise_service {
        services = Some(cluster.within::<Service>(&options.namespace).watch().named(name).start(cluster, tasks).await);
    }
    if let Some(name) = &options.advertise_node {
        tunnel_nodes = Some(cluster.all::<Node>().watch().named(name).start(cluster, tasks).await);
    }
    let changed = Arc::new(Notify::new());
    let subscriptions =
        (services.as_ref().map(|c| c.notify(&changed)), tunnel_nodes.as_ref().map(|c| c.notify(&changed)));

    let (options, readiness, mut log_once) = (options.clone(), readiness.clone(), LogOnce::default());
    let sender = watch::Sender::new(OwnAddresses::default());
    let receiver = sender.subscribe();
    let mut update = move || {
        let learned = learn(&options, only(services.as_deref()).as_ref(), only(tunnel_nodes.as_deref()).as_ref());
        let given = options.advertise.iter().chain(learned.iter().flatten());
        let external: Vec<_> = given.take(MAX_ADDRESSES).cloned().collect();
        let shared = options.shared_port.map(|port| on_same_hosts(&external, port)).unwrap_or_default();
        let external: Vec<_> = external.iter().map(HostPort::to_string).collect();
        let internal: Vec<_> = options.internal_addresses().iter().map(HostPort::to_string).collect();
        match &learned {
            Err(problem) if external.is_empty() && internal.is_empty() => readiness.wait(TOPIC, problem),
            _ => readiness.done(TOPIC),
        }
        learned.inspect_err(|problem| log_once.raise(&format!("no address for outside members: {problem}"))).ok();
        let now = OwnAddresses { external, internal, shared };
        sender.send_if_modified(|before| std::mem::replace(before, now.clone()) != now);
    };
    update();
    tasks.spawn(TOPIC, async move {
        let _subscriptions = subscriptions;
        loop {
            changed.notified().await;
            update();
        }
    });
    receiver
}

fn only<K: Kind>(cache: Option<&Cache<K>>) -> Option<K> {
    cache?.all().first()?.readable().cloned()
}

fn learn(options: &Options, service: Option<&Service>, node: Option<&Node>) -> Result<Vec<HostPort>, String> {
    let families = service.and_then(|service| service.spec.as_ref()?.ip_families.as_deref());
    let on_node = |port| match (&options.advertise_node, node.map(|node| hosts_of_node(node, families))) {
        (None, _) => Err("a NodePort needs the node's address: pass --advertise-node".to_owned()),
        (Some(_), Some(hosts)) if !hosts.is_empty() => Ok(with_port(hosts, port)),
        (Some(name), _) => Err(format!("Node {name} does not exist, or has no address")),
    };
    let Some(name) = &options.advertise_service else {
        return options.advertise_node.as_ref().map_or(Ok(Vec::new()), |_| on_node(options.listen.port().into()));
    };
    let service = service.ok_or_else(|| format!("Service {name} does not exist in {}", options.namespace))?;
    let spec = service.spec.clone().unwrap_or_default();
    let is_node_port = spec.type_.as_deref() == Some("NodePort");
    let numbers = |protocol: &'static str| {
        let ports = spec.ports.iter().flatten().filter(move |port| port.protocol.as_deref() == Some(protocol));
        ports.filter_map(|port| if is_node_port { port.node_port } else { Some(port.port) })
    };
    let port = numbers("TCP").find(|tcp| numbers("UDP").any(|udp| udp == *tcp));
    let port = port.ok_or_else(|| format!("Service {name} needs the same port number for TCP and for UDP"))?;
    if is_node_port {
        return on_node(port);
    }
    let ingress = service.status.iter().filter_map(|status| status.load_balancer.as_ref()?.ingress.clone()).flatten();
    let hosts = ingress.filter_map(|ingress| ingress.ip.or(ingress.hostname));
    let hosts: Vec<_> = hosts.chain(spec.external_ips.clone().unwrap_or_default()).collect();
    if hosts.is_empty() {
        return Err(format!("Service {name} has no load balancer address yet: see `kubectl describe service {name}`"));
    }
    Ok(with_port(hosts, port))
}

fn hosts_of_node(node: &Node, families: Option<&[String]>) -> Vec<String> {
    let addresses = node.status.as_ref().and_then(|status| status.addresses.as_deref()).unwrap_or_default();
    let is_served = |host: &String| {
        let family = if host.contains(':') { "IPv6" } else { "IPv4" };
        families.is_none_or(|families| families.iter().any(|served| served == family))
    };
    let of_type = |kind| {
        addresses.iter().filter(|a| a.type_ == kind).map(|a| a.address.clone()).filter(is_served).collect::<Vec<_>>()
    };
    ["ExternalIP", "InternalIP"].map(of_type).into_iter().find(|hosts| !hosts.is_empty()).unwrap_or_default()
}

fn on_same_hosts(addresses: &[HostPort], port: u16) -> Vec<String> {
    let hosts: BTreeSet<_> = addresses.iter().map(|address| address.parts().0.to_owned()).collect();
    with_port(Vec::from_iter(hosts), port.into()).iter().map(HostPort::to_string).collect()
}

fn with_port(hosts: Vec<String>, port: i32) -> Vec<HostPort> {
    hosts.iter().filter_map(|host| HostPort::join(host, port.try_into().ok()?)).collect()
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::{Value, from_value, json};

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: Options,
    }

    fn learned(flags: &[&str], service: Value, node_addresses: Value) -> Result<String, String> {
        let Flags { options } = Flags::parse_from(["relay", "--name=r"].iter().chain(flags));
        let node = from_value(json!({"status": {"addresses": node_addresses}})).unwrap();
        let addresses = learn(&options, from_value::<Option<Service>>(service).unwrap().as_ref(), Some(&node))?;
        Ok(addresses.iter().map(HostPort::as_str).collect::<Vec<_>>().join(" "))
    }

    fn service(kind: &str, udp_node_port: i32, ingress: Value) -> Value {
        let port = |protocol, node_port| json!({"protocol": protocol, "port": 443, "nodePort": node_port});
        let spec = json!({"type": kind, "ports": [port("TCP", 30001), port("UDP", udp_node_port)]});
        json!({"spec": spec, "status": {"loadBalancer": {"ingress": ingress}}})
    }

    #[test]
    fn the_shared_port_goes_once_with_each_host() {
        let own = ["10.0.0.1:1", "[2001:db8::1]:1", "10.0.0.1:2"].map(|address| address.parse().unwrap());
        assert_eq!(on_same_hosts(&own, 30060), ["10.0.0.1:30060", "[2001:db8::1]:30060"]);
    }

    #[test]
    fn each_way_of_exposing_a_relay_gives_its_address_or_says_what_is_missing() {
        let private = json!({"type": "InternalIP", "address": "10.0.0.1"});
        let public = json!([private, {"type": "ExternalIP", "address": "2001:db8::1"}]);
        let both = ["--advertise-node=n", "--advertise-service=s"];
        assert_eq!(learned(&both[..1], json!(null), public.clone()).unwrap(), "[2001:db8::1]:6081");
        assert_eq!(learned(&both, service("NodePort", 30001, json!([])), json!([private])).unwrap(), "10.0.0.1:30001");
        let ingress = json!([{"ip": "192.0.2.7"}, {"hostname": "lb.example.com"}]);
        let balanced = learned(&both[1..], service("LoadBalancer", 30002, ingress), json!([]));
        assert_eq!(balanced.unwrap(), "192.0.2.7:443 lb.example.com:443");

        for (flags, service, problem) in [
            (&both[..], json!(null), "does not exist"),
            (&both[..], service("NodePort", 30002, json!([])), "same port number"),
            (&both[1..], service("NodePort", 30001, json!([])), "pass --advertise-node"),
            (&both[..], service("LoadBalancer", 30001, json!([])), "no load balancer address yet"),
        ] {
            assert!(learned(flags, service, public.clone()).unwrap_err().contains(problem), "{problem}");
        }
    }
}
