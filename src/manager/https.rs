//! What a network's and a Proxy's controllers and the xDS server must agree on: which Proxies are managed, and which hosts get
//! certificates and names. It reads the caches, and writes nothing.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;
use vpc_api::{
    network::VPCNetwork,
    proxy::{self, Listener, ManagedPort, ManagedProxy, Proxy},
};
use vpc_auth::certificates::Authorities;
use vpc_k8s::{
    index::Key,
    objects::Readable,
    secrets::{self, CA_CERT, CA_KEY, Owner},
};
use vpc_types::{
    domain::{DomainPattern, is_within},
    labels,
    names::{MEMBER_SUBDOMAINS, parse_dns_label},
};

use super::{Options, caches::Caches, tls_secrets::Unusable};

pub const ISSUED_PREFIX: &str = "vpc-issued-";

/// The name must leave room for what is added to it in the names of its VPCService and its pods.
const MAX_NAME_BYTES: usize = 36;
/// These keep a network's status, and the messages about a Proxy, within their limits.
pub const MAX_BACKENDS: usize = 256;
/// This is the limit of a VPCService.
const MAX_LISTENERS: usize = 32;
const MAX_HOSTS: usize = 1024;
const MAX_PROXIES: usize = 32;

/// A network's managed Proxies.
#[derive(Default)]
pub struct Managed {
    pub proxies: Vec<ManagedProxy>,
    /// Why a Proxy that asks for pods gets none.
    pub refused: BTreeMap<String, Unusable>,
    /// For a Proxy, why one of its hosts does not lead to it.
    pub unnamed: BTreeMap<String, Unusable>,
}

impl Managed {
    /// Of two Proxies that want one host, the older gets it.
    pub fn of(network: &VPCNetwork, caches: &Caches, options: &Options) -> Self {
        let stored = caches.proxies.by(&Key::Network(network.name_any()));
        let is_wanted = |proxy: &&Proxy| {
            options.proxy_template.is_some() && proxy.wants_pods() && proxy.metadata.deletion_timestamp.is_none()
        };
        let mut wanting = Vec::from_iter(stored.iter().filter_map(|proxy| proxy.readable()).filter(is_wanted));
        wanting.sort_by_key(|proxy| (proxy.creation_timestamp(), proxy.name_any()));
        let (mut all, names) = (Self::default(), Names::of(network, options));
        for proxy in wanting {
            let name = proxy.name_any();
            if let Some(refusal) = all.refusal(proxy, caches) {
                all.refused.insert(name, refusal);
                continue;
            }
            let mut hosts = Vec::new();
            for host in hosts_of(proxy).into_iter().filter(|host| names.covers(host) && **host != names.own(&name)) {
                match all.conflict(host, &name, network, &names, caches, hosts.len()) {
                    Some(why) => _ = all.unnamed.entry(name.clone()).or_insert(("HostTaken", format!("{host} {why}"))),
                    None => hosts.push(host.clone()),
                }
            }
            let port = |listener: &Listener| ManagedPort {
                port: listener.port,
                backends: BTreeSet::from_iter(listener.backends().cloned()).into_iter().collect(),
            };
            let account = format!("{}/{}", options.namespace, Owner::Proxy.secret_name(&name));
            all.proxies.push(ManagedProxy {
                name,
                account,
                hosts,
                ports: proxy.spec.listeners.iter().map(port).collect(),
                draining: Vec::new(),
            });
        }
        all
    }

    fn refusal(&self, proxy: &Proxy, caches: &Caches) -> Option<Unusable> {
        let (name, service) = (proxy.name_any(), proxy::service_name(&proxy.name_any()));
        let backends: usize =
            proxy.spec.listeners.iter().map(|listener| BTreeSet::from_iter(listener.backends()).len()).sum();
        if name.len() > MAX_NAME_BYTES || parse_dns_label(&name).is_err() {
            Some(("InvalidName", format!("a managed Proxy's name has at most {MAX_NAME_BYTES} characters, and no dot")))
        } else if caches.services.get(&service).is_some_and(|other| other.labels().get(labels::PROXY) != Some(&name)) {
            Some(("NameTaken", format!("it needs the name of VPCService {service}: rename one of them")))
        } else if proxy.spec.listeners.len() > MAX_LISTENERS {
            Some(("TooMany", format!("a managed Proxy has at most {MAX_LISTENERS} listeners")))
        } else if backends > MAX_BACKENDS || self.proxies.len() >= MAX_PROXIES {
            Some((
                "TooMany",
                format!("a network has at most {MAX_PROXIES} managed Proxies, each with {MAX_BACKENDS} backends"),
            ))
        } else {
            None
        }
    }

    fn conflict(
        &self,
        host: &str,
        proxy: &str,
        network: &VPCNetwork,
        names: &Names,
        caches: &Caches,
        own: usize,
    ) -> Option<String> {
        let relative = host
            .strip_suffix(&names.zone)
            .map(|rest| rest.trim_end_matches('.'))
            .filter(|_| is_within(host, &names.zone));
        let is_reserved = |relative: &str| {
            ["", "*"].contains(&relative) || MEMBER_SUBDOMAINS.iter().any(|own| is_within(relative, own))
        };
        let is_service = |hostname: &str| {
            caches.services.count(&Key::Hostname { network: network.name_any(), hostname: hostname.to_owned() }) > 0
        };
        let mut records = network.spec.dns.iter().flat_map(|dns| &dns.records);
        let record =
            records.find(|record| record.name.parse::<DomainPattern>().is_ok_and(|name| name.as_str() == host));
        let service = proxy::service_name(proxy);
        if let Some(other) = self.proxies.iter().find(|other| other.hosts.iter().any(|own| own == host)) {
            Some(format!("leads to Proxy {} already", other.name))
        } else if record.is_some_and(|record| record.service.as_ref() != Some(&service)) {
            Some("has a record in the network's spec.dns.records: remove that".to_owned())
        } else if relative.is_some_and(is_reserved) {
            Some("is kept for the network's members and services: choose another".to_owned())
        } else if relative.is_some_and(is_service) {
            Some("is the name of a VPCService: give the route another host".to_owned())
        } else {
            let count = own + self.proxies.iter().map(|other| other.hosts.len()).sum::<usize>();
            (count >= MAX_HOSTS).then(|| format!("is past the limit of {MAX_HOSTS} hosts in a network"))
        }
    }
}

/// The domains of a network's CA.
pub struct Names {
    zone: String,
    pub domains: BTreeSet<String>,
}

impl Names {
    pub fn of(network: &VPCNetwork, options: &Options) -> Self {
        let zone = format!("{}.{}", network.name_any(), options.dns_zone);
        let listed =
            network.spec.tls.iter().flat_map(|tls| &tls.domains).filter_map(|text| text.parse::<DomainPattern>().ok());
        Self { domains: listed.map(String::from).chain([zone.clone()]).collect(), zone }
    }

    pub fn covers(&self, host: &str) -> bool {
        host.parse::<DomainPattern>().is_ok_and(|parsed| parsed.as_str() == host)
            && self.domains.iter().any(|domain| is_within(host, domain))
    }

    /// Returns the name that a managed Proxy has in any case.
    pub fn own(&self, proxy: &str) -> String {
        format!("{}.{}", proxy::service_name(proxy), self.zone)
    }
}

fn hosts_of(proxy: &Proxy) -> BTreeSet<&String> {
    proxy.spec.listeners.iter().flat_map(|listener| &listener.routes).filter_map(|route| route.host.as_ref()).collect()
}

/// Returns the hosts that a listener needs a certificate for. What has no host is reached by a managed Proxy's own name.
pub fn certified_hosts(proxy: &Proxy, listener: &Listener, network: &VPCNetwork) -> BTreeSet<String> {
    let (name, domain) = (proxy.name_any(), network.status.as_ref().and_then(|status| status.domain.as_ref()));
    let takes_any = listener.routes.is_empty() || listener.routes.iter().any(|route| route.host.is_none());
    let managed = network.proxies().iter().find(|managed| managed.name == name).zip(domain).filter(|_| takes_any);
    let own = managed.map(|(_, domain)| format!("{}.{domain}", proxy::service_name(&name)));
    listener.routes.iter().filter_map(|route| route.host.clone()).chain(own).collect()
}

/// Returns the network's CA, if it has a sound one.
pub fn authorities(caches: &Caches, network: &VPCNetwork) -> Option<Authorities> {
    // Without this, the Secret may be that of a deleted network of the same name.
    network.status.as_ref()?.ca_bundle.as_ref()?;
    let secret = caches.secrets.get(&Owner::NetworkAuthority.secret_name(&network.name_any()))?;
    Authorities::parse(&secrets::pair(&secret, CA_CERT, CA_KEY)).ok()
}

/// Returns the name of the Certificate that cert-manager issues for a listener, and of its Secret.
pub fn issued_name(proxy: &Proxy, listener: &Listener) -> String {
    format!("{ISSUED_PREFIX}{}-{}", proxy.name_any(), listener.port)
}
