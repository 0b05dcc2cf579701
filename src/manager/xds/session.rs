//! Serves one Envoy's aggregated discovery (ADS) stream.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use envoy_types::pb::{
    envoy::{
        config::core::v3::Node,
        service::discovery::v3::{DiscoveryRequest, DiscoveryResponse},
    },
    google::protobuf::value::Kind as Value,
};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tonic::{Status, Streaming};
use vpc_api::proxy::{EXTERNAL_IP, INTERNAL_IP, MAX_REPLICAS, Proxy, Replica};
use vpc_auth::token::Token;
use vpc_k8s::{
    index::Key,
    objects::{Readable, Stored},
    slices,
};

use super::{
    MANAGED, REPORTS_HEALTH, Server, UNNAMED,
    certificates::Certificates,
    render,
    replicas::Registration,
    subscriptions::{Config, Kind, Members, Subscriptions},
};
use crate::{caches::Caches, tls_secrets::POLL_INTERVAL};

/// A stream that is woken waits this long, since a member's change rewrites a slice for each address family.
const COALESCE: Duration = Duration::from_millis(50);
const RETURN_PAUSE: Duration = Duration::from_millis(200);
/// Responses wait this long for the first health report, which shows whether IPv4 is safe, and is due after 2 s.
const FIRST_REPORT_TIMEOUT: Duration = Duration::from_secs(5);
/// This ends the version of a response that leaves out IPv4 addresses, which tells the next manager about it.
const WITHOUT_IPV4: &str = "-ipv6-only";
const MAX_TEXT_BYTES: usize = 253;
const MAX_REJECTION_BYTES: usize = 1000;

pub struct Session {
    server: Arc<Server>,
    proxy: String,
    token: Token,
    requests: Streaming<DiscoveryRequest>,
    changed: watch::Receiver<()>,
    registration: Registration,
    subscriptions: Subscriptions,
    certificates: Certificates,
    is_managed: bool,
    outbox: VecDeque<DiscoveryResponse>,
    first_report_due: Instant,
    /// An Envoy that sends no reports gets IPv4 addresses. One that reconnects keeps what it had during its agent's
    /// outage. This is `None` until it asks for endpoints, with the version that tells what it had.
    has_ipv4_without_evidence: Option<bool>,
}

/// Returns the error for a wrong token. A missing Proxy gets the same error, so that names cannot be probed.
pub fn unauthenticated() -> Status {
    Status::unauthenticated("the token is not that of the Proxy in node.cluster: use the envoy.json in its Secret")
}

fn holds_token(proxy: &Stored<Proxy>, token: &Token) -> bool {
    let live = proxy.readable().filter(|proxy| proxy.metadata.deletion_timestamp.is_none());
    live.and_then(|proxy| proxy.status.as_ref()?.credentials.as_ref()?.id.as_ref()).is_some_and(|id| token.has_id(id))
}

/// Checks that the token belongs to some Proxy. It runs first, so that no message from an unauthenticated client is
/// buffered.
pub fn authenticate_any(caches: &Caches, token: &Token) -> Result<(), Status> {
    caches.proxies.all().iter().any(|proxy| holds_token(proxy, token)).then_some(()).ok_or_else(unauthenticated)
}

pub fn authenticate(caches: &Caches, name: &str, token: &Token) -> Result<Arc<Stored<Proxy>>, Status> {
    caches.proxies.get(name).filter(|proxy| holds_token(proxy, token)).ok_or_else(unauthenticated)
}

impl Session {
    pub async fn open(
        server: Arc<Server>,
        token: Token,
        remote: IpAddr,
        mut requests: Streaming<DiscoveryRequest>,
    ) -> Result<Self, Status> {
        authenticate_any(&server.caches, &token)?;
        let mut first = requests.message().await?.unwrap_or_default();
        let opened = Instant::now();
        let node = first.node.take().unwrap_or_default();
        authenticate(&server.caches, &node.cluster, &token)?;
        let registration = server.replicas.register(&node.cluster, describe(&node, remote)?);
        let registration = registration
            .ok_or_else(|| Status::resource_exhausted(format!("a Proxy has at most {MAX_REPLICAS} replicas")))?;
        let (changed, subscriptions) = (server.wakeups.subscribe(&node.cluster), Subscriptions::default());
        let is_returning = !first.version_info.is_empty();
        let is_managed = has_mark(&node, MANAGED);
        let reports_health = has_mark(&node, REPORTS_HEALTH) && !is_managed;
        let mut session = Self {
            server,
            proxy: node.cluster,
            token,
            requests,
            changed,
            registration,
            subscriptions,
            certificates: Certificates::default(),
            is_managed,
            outbox: VecDeque::new(),
            first_report_due: if reports_health { opened + FIRST_REPORT_TIMEOUT } else { opened },
            has_ipv4_without_evidence: (!reports_health).then_some(true),
        };
        session.take(first);
        // A reconnecting Envoy sends all its subscriptions at once, and they show which resources it already has.
        while is_returning
            && let Ok(Ok(Some(request))) = timeout_at(opened + RETURN_PAUSE, session.requests.message()).await
        {
            session.take(request);
        }
        Ok(session)
    }

    /// Returns the next response to send, or `None` when the Envoy has disconnected.
    pub async fn next(&mut self) -> Result<Option<DiscoveryResponse>, Status> {
        loop {
            if self.outbox.is_empty() {
                self.refresh().await?;
            }
            if let Some(response) = self.outbox.pop_front() {
                return Ok(Some(response));
            }
            tokio::select! {
                request = self.requests.message() => match request? {
                    Some(request) => self.take(request),
                    None => return Ok(None),
                },
                _ = self.changed.changed() => {
                    self.server.woken.inc();
                    sleep(COALESCE).await;
                }
                () = sleep(POLL_INTERVAL.min(self.server.certificate_lifetime / 8)) => {}
                () = sleep_until(self.first_report_due), if Instant::now() < self.first_report_due => {}
            }
        }
    }

    fn take(&mut self, request: DiscoveryRequest) {
        let Some(kind) = render::kind_of(&request.type_url) else { return };
        if kind == Kind::Endpoints {
            let had_ipv4 = !request.version_info.is_empty() && !request.version_info.ends_with(WITHOUT_IPV4);
            self.has_ipv4_without_evidence.get_or_insert(had_ipv4);
        }
        let rejection = request
            .error_detail
            .map(|error| error.message[..error.message.floor_char_boundary(MAX_REJECTION_BYTES)].trim().to_owned());
        self.subscriptions.receive(
            kind,
            request.resource_names.into_iter().collect(),
            &request.response_nonce,
            rejection,
        );
        self.registration.set_rejection(self.subscriptions.rejection());
    }

    async fn refresh(&mut self) -> Result<(), Status> {
        let caches = &self.server.caches;
        let stored = authenticate(caches, &self.proxy, &self.token)?;
        let Some(proxy) = stored.readable() else { return Ok(()) };
        let evidence = self.registration.ipv4_evidence();
        if !evidence.has_reported && Instant::now() < self.first_report_due {
            return Ok(());
        }
        let has_ipv4 = evidence.allows_ipv4(self.has_ipv4_without_evidence.unwrap_or(false));
        let network = proxy.network().unwrap_or_default();
        // If a Secret's state is unknown, sending nothing is better than removing a listener.
        let Ok(certificates) = self.certificates.renewed(&self.server, proxy).await else { return Ok(()) };
        self.certificates = certificates;
        let (certificates, is_managed) = (&self.certificates, self.is_managed);
        let holds_listeners = certificates.lacks_ca || is_managed && !relays_know_tcp_listeners(caches, proxy);
        let config = Config {
            proxy,
            certificates,
            is_managed,
            holds_listeners,
            members_of: &|service| members_of(caches, network, service, has_ipv4),
        };
        for mut response in
            self.subscriptions.responses(&config).into_iter().map(|response| render::response(response, is_managed))
        {
            response.version_info += if has_ipv4 { "" } else { WITHOUT_IPV4 };
            self.outbox.push_back(response);
        }
        Ok(())
    }
}

/// A TCP listener's only guard is the firewall's rule for its port, which follows the network's status and not the spec.
fn relays_know_tcp_listeners(caches: &Caches, proxy: &Proxy) -> bool {
    let network = proxy.network().and_then(|name| caches.networks.get(name));
    let all = network.as_deref().and_then(Readable::readable).map_or(&[][..], |network| network.proxies());
    let own = all.iter().find(|known| Some(&known.name) == proxy.metadata.name.as_ref());
    let is_known = |listener: &vpc_api::proxy::Listener| {
        own.iter()
            .flat_map(|own| &own.ports)
            .any(|it| it.port == listener.port && it.backends == listener.service.as_slice())
    };
    proxy.spec.listeners.iter().filter(|listener| listener.service.is_some()).all(is_known)
}

pub fn has_mark(node: &Node, key: &str) -> bool {
    node.metadata.as_ref().is_some_and(|metadata| metadata.fields.contains_key(key))
}

pub fn describe(node: &Node, remote: IpAddr) -> Result<Replica, Status> {
    let metadata = |key: &str| match node.metadata.as_ref()?.fields.get(key)?.kind.as_ref()? {
        Value::StringValue(text) if !text.is_empty() => Some(text.clone()),
        _ => None,
    };
    let name =
        metadata("name").unwrap_or_else(|| if node.id == UNNAMED { remote.to_string() } else { node.id.clone() });
    let locality =
        node.locality.iter().flat_map(|locality| [&locality.region, &locality.zone]).filter(|part| !part.is_empty());
    let locality = locality.cloned().collect::<Vec<_>>().join("/");
    if node.id.is_empty() || name.len().max(locality.len()) > MAX_TEXT_BYTES {
        return Err(Status::invalid_argument(format!(
            "node.id must be set, and a name or locality has at most {MAX_TEXT_BYTES} bytes"
        )));
    }
    // The time is truncated to microseconds, so that it equals the value that is read back from the API server.
    let connected_at = Timestamp::from_microsecond(Timestamp::now().as_microsecond()).ok().map(MicroTime);
    let mut replica =
        Replica { name, connected_at, locality: Some(locality).filter(|text| !text.is_empty()), ..Replica::default() };
    for (kind, key, fallback) in
        [(EXTERNAL_IP, "external_address", None), (INTERNAL_IP, "internal_address", Some(remote))]
    {
        let given = metadata(key).map(|text| text.parse::<IpAddr>()).transpose();
        let given = given.map_err(|_| Status::invalid_argument(format!("node.metadata.{key} is not an IP address")))?;
        given.or(fallback).inspect(|address| replica.set_address(kind, &address.to_string()));
    }
    Ok(replica)
}

/// Returns the members of the service `name`. A service of another network has none.
fn members_of(caches: &Caches, network: &str, name: &str, has_ipv4: bool) -> Members {
    let service = caches.services.get(name);
    let Some(service) = service
        .as_ref()
        .and_then(|service| service.readable())
        .filter(|s| s.network() == network && !s.is_terminating())
    else {
        return Members::default();
    };
    let ranges = caches.networks.get(network).and_then(|network| network.readable()?.ranges());
    // A member's IPv4 and IPv6 addresses are in different slices, so they are paired by their address index.
    let [mut ready, mut terminating]: [BTreeMap<_, BTreeSet<IpAddr>>; 2] = Default::default();
    let slices = caches.slices.by(&Key::Service(name.to_owned()));
    let slices = slices.iter().filter(|slice| slices::network_of(slice) == Some(network));
    for endpoint in slices.filter_map(|slice| slice.readable()).flat_map(|slice| &slice.endpoints) {
        let address = slices::address_of(endpoint).filter(|address| has_ipv4 || address.is_ipv6());
        if let (Some(address), (true, is_terminating)) = (address, slices::conditions_of(endpoint)) {
            let member = ranges.and_then(|ranges| ranges.owner_of(address)).ok_or(address);
            if is_terminating { &mut terminating } else { &mut ready }.entry(member).or_default().insert(address);
        }
    }
    let members = if ready.is_empty() { terminating } else { ready };
    let tcp_ports = service.ports().into_iter().filter(|port| port.protocol == "TCP");
    Members {
        target_ports: tcp_ports.map(|port| (port.port, port.target_port)).collect(),
        http2: service.spec.app_protocol.as_ref().is_some_and(|protocol| !protocol.is_empty()),
        // IPv6 comes first, since its range can overlap nothing on the Envoy's host.
        addresses: members.into_values().map(|addresses| addresses.into_iter().rev().collect()).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_is_named_by_its_id_or_else_its_address_and_needs_an_id() {
        let name = |id: &str| {
            describe(&Node { id: id.into(), ..Node::default() }, [10, 0, 0, 1].into()).map(|replica| replica.name).ok()
        };
        assert_eq!(
            ["a", UNNAMED, "", &"x".repeat(254)].map(name),
            [Some("a".into()), Some("10.0.0.1".into()), None, None]
        );
    }
}
