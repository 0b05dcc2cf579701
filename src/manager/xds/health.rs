//! Serves one Envoy's health discovery (HDS) stream, on which it reports whether its host is on the Proxy's network.

use std::{net::IpAddr, sync::Arc, time::Duration};

use envoy_types::pb::{
    envoy::{
        config::{
            core::v3::{self as core, health_check},
            endpoint::v3::Endpoint,
        },
        service::health::v3::{
            ClusterHealthCheck, EndpointHealth, EndpointHealthResponse,
            HealthCheckRequestOrEndpointHealthResponse as Message, HealthCheckSpecifier, LocalityEndpoints,
            health_check_request_or_endpoint_health_response::RequestType,
        },
    },
    google::protobuf,
};
use tonic::{Status, Streaming};
use vpc_api::proxy::Replica;
use vpc_auth::token::Token;
use vpc_k8s::objects::Readable;
use vpc_protocol::presence;
use vpc_types::{
    address::{Index, Ranges},
    transport::Family,
};

use super::{Server, render::socket_address, session};

/// The interval between health checks, and between Envoy's reports.
const INTERVAL: protobuf::Duration = protobuf::Duration { seconds: 2, nanos: 0 };
/// The number of failed reports in a row that mark a replica as off the network. An agent that restarts or changes
/// relays is back sooner.
const REPORTS_TO_FAIL: u32 = 3;
/// How long to wait for the Envoy's ADS stream, since Envoy opens its two streams in either order.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);

pub struct HealthSession {
    server: Arc<Server>,
    proxy: String,
    token: Token,
    replica: Replica,
    reports: Streaming<Message>,
    /// The network that the Envoy was last told to check. The outer `None` means that nothing has been sent yet.
    network: Option<Option<(String, Ranges)>>,
    /// A managed Envoy reaches the network through its sidecar, and has nothing to check.
    is_managed: bool,
    failures: u32,
    opened: tokio::time::Instant,
}

impl HealthSession {
    pub async fn open(
        server: Arc<Server>,
        token: Token,
        remote: IpAddr,
        mut reports: Streaming<Message>,
    ) -> Result<Self, Status> {
        session::authenticate_any(&server.caches, &token)?;
        let node = match reports.message().await?.and_then(|message| message.request_type) {
            Some(RequestType::HealthCheckRequest(request)) => request.node.unwrap_or_default(),
            _ => return Err(Status::invalid_argument("the first message must be a HealthCheckRequest")),
        };
        session::authenticate(&server.caches, &node.cluster, &token)?;
        let is_managed = session::has_mark(&node, super::MANAGED);
        let (replica, opened) = (session::describe(&node, remote)?, tokio::time::Instant::now());
        Ok(Self {
            server,
            proxy: node.cluster,
            token,
            replica,
            reports,
            is_managed,
            network: None,
            failures: 0,
            opened,
        })
    }

    /// Processes reports until there is a new health check to send. Returns `None` when the Envoy has disconnected.
    pub async fn next(&mut self) -> Result<Option<HealthCheckSpecifier>, Status> {
        loop {
            let network = self.network()?;
            if self.network.replace(network.clone()).as_ref() != Some(&network) {
                self.failures = 0;
                return Ok(Some(specifier(network)));
            }
            let Some(message) = self.reports.message().await? else { return Ok(None) };
            let Some(RequestType::EndpointHealthResponse(report)) = message.request_type else { continue };
            let [ipv4_works, ipv6_works] = [Family::V4, Family::V6].map(|family| is_healthy(&report, family));
            if self.server.replicas.record_families(&self.proxy, &self.replica, ipv4_works, ipv6_works) {
                self.server.wakeups.wake(&self.proxy);
            }
            self.failures = if ipv4_works || ipv6_works { 0 } else { self.failures.saturating_add(1) };
            let verdict = (self.failures == 0 || self.failures >= REPORTS_TO_FAIL).then_some(self.failures == 0);
            let is_listed = self.server.replicas.update(&self.proxy, &self.replica, |replica| {
                replica.on_network = verdict.or(replica.on_network).filter(|_| network.is_some());
            });
            // Only the manager with a replica's ADS stream writes its entry. The error makes Envoy try the next
            // manager.
            if !is_listed && self.opened.elapsed() > REGISTRATION_TIMEOUT {
                return Err(Status::unavailable("this Envoy gets its configuration from another manager"));
            }
        }
    }

    fn network(&self) -> Result<Option<(String, Ranges)>, Status> {
        let caches = &self.server.caches;
        let proxy = session::authenticate(caches, &self.proxy, &self.token)?;
        let name = proxy.readable().and_then(|proxy| proxy.network()).filter(|_| !self.is_managed);
        Ok(name.and_then(|name| Some((name.to_owned(), caches.networks.get(name)?.readable()?.ranges()?))))
    }
}

/// Returns whether the check of this address family has passed.
fn is_healthy(report: &EndpointHealthResponse, family: Family) -> bool {
    let localities = report.cluster_endpoints_health.iter().flat_map(|cluster| &cluster.locality_endpoints_health);
    let endpoints = localities.flat_map(|locality| &locality.endpoints_health);
    let address = |health: &EndpointHealth| match health.endpoint.as_ref()?.address.as_ref()?.address.as_ref()? {
        core::address::Address::SocketAddress(socket) => socket.address.parse().ok(),
        _ => None,
    };
    let healthy = endpoints.filter(|endpoint| endpoint.health_status == core::HealthStatus::Healthy as i32);
    healthy.filter_map(address).any(|address| family.has(address))
}

fn specifier(network: Option<(String, Ranges)>) -> HealthCheckSpecifier {
    let cluster = |(name, ranges): (String, Ranges)| {
        let greeting = Some(health_check::payload::Payload::Binary(presence::greeting(&name).into_bytes()));
        let receive = vec![health_check::Payload { payload: greeting }];
        let tcp = health_check::TcpHealthCheck { receive, ..Default::default() };
        let check = core::HealthCheck {
            timeout: Some(INTERVAL),
            interval: Some(INTERVAL),
            no_traffic_interval: Some(INTERVAL),
            healthy_threshold: Some(protobuf::UInt32Value { value: 1 }),
            unhealthy_threshold: Some(protobuf::UInt32Value { value: 1 }),
            reuse_connection: Some(protobuf::BoolValue { value: false }),
            health_checker: Some(health_check::HealthChecker::TcpHealthCheck(tcp)),
            ..Default::default()
        };
        let endpoint = |address: IpAddr| Endpoint {
            address: Some(socket_address(&address.to_string(), presence::PORT)),
            ..Default::default()
        };
        let endpoints = ranges.prefixes_of(Index::DNS).map(|prefix| endpoint(prefix.network())).collect();
        ClusterHealthCheck {
            cluster_name: format!("vpcnetwork/{name}"),
            health_checks: vec![check],
            locality_endpoints: vec![LocalityEndpoints { locality: None, endpoints }],
            ..Default::default()
        }
    };
    HealthCheckSpecifier { cluster_health_checks: network.map(cluster).into_iter().collect(), interval: Some(INTERVAL) }
}
