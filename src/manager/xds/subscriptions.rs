//! Decides which xDS resources to send to an Envoy, and when. It does no I/O.
//!
//! Updates are make-before-break: listeners and routes wait until their clusters are warm, and a cluster stays until no
//! accepted listener or route names it.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
};

use vpc_api::proxy::{AccessLogs, Backend, Listener, Proxy, Route};
use vpc_auth::certificates::Pair;

pub use super::certificates::Certificates;
use super::certificates::Offer;

/// The most clusters that a series of rejected updates may keep alive.
const MAX_RETAINED: usize = 16_384;

/// The xDS resource types, in the order in which they are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Cluster,
    Endpoints,
    Secret,
    Listener,
    Routes,
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::Cluster, Self::Endpoints, Self::Secret, Self::Listener, Self::Routes];
}

#[derive(Default)]
pub struct Members {
    pub http2: bool,
    pub target_ports: BTreeMap<u16, u16>,
    /// Each member's addresses, the preferred one first.
    pub addresses: Vec<Vec<IpAddr>>,
}

pub struct Config<'a> {
    pub proxy: &'a Proxy,
    pub certificates: &'a Certificates,
    pub is_managed: bool,
    /// Whether the Envoy must keep the listeners that it has, or go on waiting for its first.
    pub holds_listeners: bool,
    pub members_of: &'a dyn Fn(&str) -> Members,
}

#[derive(Hash)]
pub enum Resource {
    /// The cluster at which a managed Envoy's sidecar authorizes requests.
    Sidecar,
    Cluster {
        backend: Backend,
        http2: bool,
    },
    Endpoints {
        backend: Backend,
        members: Vec<Vec<IpAddr>>,
        target_port: u16,
    },
    Secret {
        name: String,
        pair: Pair,
    },
    /// The listener's routes are sent separately, so that changing them drains no connection.
    Listener {
        listener: Listener,
        offers: Vec<Offer>,
        access_logs: Option<AccessLogs>,
    },
    Routes {
        port: u16,
        routes: Vec<Route>,
    },
}

pub fn cluster_name(backend: &Backend) -> String {
    format!("vpcservice/{}/{}", backend.name, backend.port)
}

pub fn backend_of(cluster: &str) -> Option<Backend> {
    let (name, port) = cluster.strip_prefix("vpcservice/")?.split_once('/')?;
    Some(Backend { name: name.to_owned(), port: port.parse().ok()? })
}

pub fn port_name(port: u16) -> String {
    format!("port-{port}")
}

pub struct Response {
    pub kind: Kind,
    pub version: u64,
    pub nonce: String,
    pub resources: Vec<Resource>,
}

#[derive(Default)]
pub struct Subscriptions {
    by_kind: BTreeMap<Kind, Subscription>,
    backends: BTreeSet<Backend>,
    nonces: u64,
}

#[derive(Default)]
struct Subscription {
    names: BTreeSet<String>,
    sent: Option<u64>,
    unanswered: Option<String>,
    rejection: Option<String>,
}

impl Subscriptions {
    pub fn receive(&mut self, kind: Kind, names: BTreeSet<String>, nonce: &str, rejection: Option<String>) {
        // An Envoy that reconnects may still be using clusters that an earlier stream gave it.
        if kind == Kind::Endpoints && self.nonces == 0 {
            self.backends.extend(names.iter().filter_map(|name| backend_of(name)).take(MAX_RETAINED));
        }
        let subscription = self.by_kind.entry(kind).or_default();
        if subscription.unanswered.take_if(|unanswered| unanswered == nonce).is_some() {
            subscription.rejection = rejection;
        }
        if subscription.names != names {
            *subscription = Subscription { names, ..Subscription::default() };
        }
    }

    pub fn rejection(&self) -> Option<String> {
        self.by_kind.values().find_map(|subscription| subscription.rejection.clone())
    }

    pub fn responses(&mut self, config: &Config) -> Vec<Response> {
        let is_accepted = |kind| {
            self.by_kind.get(&kind).is_none_or(|subscription| {
                subscription.sent == Some(version(&self.resources(kind, config)))
                    && subscription.unanswered.is_none()
                    && subscription.rejection.is_none()
            })
        };
        // A removed listener keeps asking for its routes while it drains.
        let is_draining = self
            .by_kind
            .get(&Kind::Routes)
            .is_some_and(|routes| routes.names.len() > self.resources(Kind::Routes, config).len());
        if is_accepted(Kind::Listener) && is_accepted(Kind::Routes) && !is_draining
            || self.backends.len() > MAX_RETAINED
        {
            self.backends.clear();
        }
        self.backends.extend(config.proxy.backends().cloned());
        Kind::ALL.into_iter().filter_map(|kind| self.response(kind, config)).collect()
    }

    fn response(&mut self, kind: Kind, config: &Config) -> Option<Response> {
        // Envoy answers a cluster update only when the new clusters are warm.
        if kind >= Kind::Listener
            && self.by_kind.get(&Kind::Cluster).is_some_and(|clusters| clusters.unanswered.is_some())
        {
            return None;
        }
        if kind == Kind::Listener && config.holds_listeners {
            return None;
        }
        let resources = self.resources(kind, config);
        let (subscription, version) = (self.by_kind.get_mut(&kind)?, version(&resources));
        let is_whole_list = matches!(kind, Kind::Cluster | Kind::Listener);
        if subscription.sent.replace(version) == Some(version) || resources.is_empty() && !is_whole_list {
            return None;
        }
        self.nonces += 1;
        let nonce = subscription.unanswered.insert(self.nonces.to_string()).clone();
        if kind == Kind::Cluster {
            // A changed cluster warms up again, and waits for its endpoints even if those are the same.
            self.by_kind.entry(Kind::Endpoints).and_modify(|endpoints| endpoints.sent = None);
        }
        Some(Response { kind, version, nonce, resources })
    }

    fn resources(&self, kind: Kind, config: &Config) -> Vec<Resource> {
        let is_wanted =
            |name: String| self.by_kind.get(&kind).is_some_and(|subscription| subscription.names.contains(&name));
        let spec = &config.proxy.spec;
        let offers = |listener: &Listener| config.certificates.by_port.get(&listener.port);
        let listeners = spec.listeners.iter().filter(|listener| listener.tls.is_none() || offers(listener).is_some());
        let backends = self.backends.iter().cloned();
        match kind {
            Kind::Cluster => backends
                .map(|backend| Resource::Cluster { http2: (config.members_of)(&backend.name).http2, backend })
                .chain(config.is_managed.then_some(Resource::Sidecar))
                .collect(),
            Kind::Endpoints => backends
                .filter(|backend| is_wanted(cluster_name(backend)))
                .map(|backend| {
                    let Members { addresses, target_ports, .. } = (config.members_of)(&backend.name);
                    let target_port = target_ports.get(&backend.port).copied().unwrap_or(backend.port);
                    Resource::Endpoints { members: addresses, target_port, backend }
                })
                .collect(),
            Kind::Secret => (config.certificates.pairs.iter())
                .filter(|(name, _)| is_wanted(name.to_string()))
                .map(|(name, pair)| Resource::Secret { name: name.clone(), pair: pair.clone() })
                .collect(),
            Kind::Listener => {
                let access_logs = || spec.telemetry.as_ref().and_then(|telemetry| telemetry.access_logs.clone());
                listeners
                    .map(|listener| Resource::Listener {
                        listener: Listener { routes: Vec::new(), ..listener.clone() },
                        offers: offers(listener).cloned().unwrap_or_default(),
                        access_logs: access_logs(),
                    })
                    .collect()
            }
            Kind::Routes => listeners
                .filter(|listener| listener.service.is_none() && is_wanted(port_name(listener.port)))
                .map(|listener| Resource::Routes { port: listener.port, routes: listener.routes.clone() })
                .collect(),
        }
    }
}

fn version(resources: &[Resource]) -> u64 {
    let mut hasher = DefaultHasher::new();
    resources.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Kind::*, *};

    /// Gives the listener a backend, and answers each response. Returns the kinds and sizes of what was sent.
    fn step(subscriptions: &mut Subscriptions, service: &str, rejection: Option<&str>) -> Vec<(Kind, usize)> {
        let spec = json!({"listeners": [{"port": 1, "service": {"name": service, "port": 2}}]});
        let proxy: Proxy = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        let responses = subscriptions.responses(&Config {
            proxy: &proxy,
            certificates: &Certificates::default(),
            is_managed: false,
            holds_listeners: false,
            members_of: &|_| Members::default(),
        });
        for response in &responses {
            subscriptions.receive(response.kind, BTreeSet::new(), &response.nonce, rejection.map(str::to_owned));
        }
        responses.iter().map(|response| (response.kind, response.resources.len())).collect()
    }

    #[test]
    fn a_cluster_comes_before_its_listener_and_goes_only_after_an_accepted_change() {
        let mut subscriptions = Subscriptions::default();
        [Cluster, Listener].into_iter().for_each(|kind| subscriptions.receive(kind, BTreeSet::new(), "", None));
        let steps = [("a", None), ("a", None), ("a", None), ("b", None), ("b", Some("no")), ("b", None)];
        let sent = steps.map(|(service, rejection)| step(&mut subscriptions, service, rejection));
        assert_eq!(
            sent,
            [vec![(Cluster, 1)], vec![(Listener, 1)], vec![], vec![(Cluster, 2)], vec![(Listener, 1)], vec![]]
        );
        assert_eq!(subscriptions.rejection().as_deref(), Some("no"));
        let sent = [(); 3].map(|()| step(&mut subscriptions, "c", None));
        assert_eq!(sent, [[(Cluster, 3)], [(Listener, 1)], [(Cluster, 1)]]);
        assert_eq!(subscriptions.rejection(), None);
    }

    #[test]
    fn clusters_from_before_a_reconnect_and_of_a_draining_listener_stay() {
        let mut subscriptions = Subscriptions::default();
        [Cluster, Listener].into_iter().for_each(|kind| subscriptions.receive(kind, BTreeSet::new(), "", None));
        subscriptions.receive(Endpoints, ["vpcservice/old/2".to_owned()].into(), "", None);
        subscriptions.receive(Routes, ["port-9".to_owned()].into(), "", None);
        let clusters = |subscriptions: &mut Subscriptions| {
            (0..4)
                .flat_map(|_| step(subscriptions, "new", None))
                .filter(|(kind, _)| *kind == Cluster)
                .collect::<Vec<_>>()
        };
        assert_eq!(clusters(&mut subscriptions), [(Cluster, 2)]);
        subscriptions.receive(Routes, BTreeSet::new(), "", None);
        assert_eq!(clusters(&mut subscriptions), [(Cluster, 1)]);
    }
}
