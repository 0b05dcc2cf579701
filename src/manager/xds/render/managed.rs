//! What differs for an Envoy that the manager runs, whose only way into and out of the network is its sidecar.

use std::net::{IpAddr, SocketAddr};

use envoy_types::{
    pb::{
        envoy::{
            config::{cluster::v3 as cluster, core::v3 as core, endpoint::v3 as endpoint, listener::v3 as listener},
            extensions::{
                filters::{
                    http::ext_authz::v3 as authz, listener::proxy_protocol::v3 as proxy_protocol,
                    network::http_connection_manager::v3::HttpFilter,
                },
                transport_sockets::{http_11_proxy::v3::Http11ProxyUpstreamTransport, raw_buffer::v3::RawBuffer},
            },
            r#type::{
                matcher::v3 as matcher,
                v3::{HttpStatus, StatusCode},
            },
        },
        google::protobuf,
    },
    util::pack_any,
};
use vpc_api::proxy::{AccessLogs, Listener};
use vpc_protocol::envoy::{
    AUTHORIZATION, BACKEND_HEADER, CONNECTION_HEADER, IDENTITY_HEADER, MEMBER_FIELD, MEMBER_HEADER, UPSTREAM,
    USER_FIELD, USER_HEADER, listener_address, upstream_name,
};

use super::{http_filter, lb_endpoint, listener_filter, milliseconds, socket, socket_address};

const SIDECAR: &str = "vpc-agent";
const AUTHORIZATION_FILTER: &str = "envoy.filters.http.ext_authz";
const PROXY_FILTER: &str = "envoy.filters.listener.proxy_protocol";

pub fn sidecar_cluster() -> cluster::Cluster {
    let endpoint = endpoint::Endpoint { address: Some(address(AUTHORIZATION)), ..Default::default() };
    let endpoints =
        vec![endpoint::LocalityLbEndpoints { lb_endpoints: vec![lb_endpoint(endpoint)], ..Default::default() }];
    // A burst waits in Envoy, where the sidecar's backlog would lose it.
    let thresholds = cluster::circuit_breakers::Thresholds {
        max_connections: Some(protobuf::UInt32Value { value: 128 }),
        max_pending_requests: Some(protobuf::UInt32Value { value: 1 << 20 }),
        max_requests: Some(protobuf::UInt32Value { value: 1 << 20 }),
        ..Default::default()
    };
    cluster::Cluster {
        name: SIDECAR.to_owned(),
        load_assignment: Some(endpoint::ClusterLoadAssignment {
            cluster_name: SIDECAR.to_owned(),
            endpoints,
            ..Default::default()
        }),
        circuit_breakers: Some(cluster::CircuitBreakers { thresholds: vec![thresholds], ..Default::default() }),
        ..Default::default()
    }
}

/// Makes a cluster connect by CONNECT. A connection to the sidecar proves nothing, so its health checks ask the sidecar.
pub fn through_sidecar(mut cluster: cluster::Cluster) -> cluster::Cluster {
    let raw = || Some(socket("raw_buffer", pack_any(RawBuffer::default())));
    let yes = protobuf::Value { kind: Some(protobuf::value::Kind::BoolValue(true)) };
    let for_checks = Some(protobuf::Struct { fields: [("check".to_owned(), yes)].into_iter().collect() });
    for check in &mut cluster.health_checks {
        let http = core::health_check::HttpHealthCheck { path: "/".to_owned(), ..Default::default() };
        check.health_checker = Some(core::health_check::HealthChecker::HttpHealthCheck(http));
        check.transport_socket_match_criteria.clone_from(&for_checks);
    }
    // The sidecar's connections are for all services together, so one service must not take or keep them all.
    for thresholds in cluster.circuit_breakers.iter_mut().flat_map(|breakers| &mut breakers.thresholds) {
        thresholds.max_connections = Some(protobuf::UInt32Value { value: 4096 });
    }
    let transport = Http11ProxyUpstreamTransport { transport_socket: raw(), default_proxy_address: None };
    cluster::Cluster {
        transport_socket: Some(socket("http_11_proxy", pack_any(transport))),
        transport_socket_matches: vec![cluster::cluster::TransportSocketMatch {
            name: "check".to_owned(),
            r#match: for_checks,
            transport_socket: raw(),
        }],
        ..cluster
    }
}

pub fn member(member: IpAddr, service: &str, port: u16) -> endpoint::LbEndpoint {
    let hostname = upstream_name(member, service);
    let check = endpoint::endpoint::HealthCheckConfig {
        address: Some(address(UPSTREAM)),
        hostname: format!("{hostname}:{port}"),
        ..Default::default()
    };
    let endpoint = endpoint::Endpoint {
        address: Some(address((member, port).into())),
        health_check_config: Some(check),
        hostname,
        ..Default::default()
    };
    let proxy = ("envoy.http11_proxy_transport_socket.proxy_address".to_owned(), pack_any(address(UPSTREAM)));
    let metadata = Some(core::Metadata { typed_filter_metadata: [proxy].into(), ..Default::default() });
    endpoint::LbEndpoint { metadata, ..lb_endpoint(endpoint) }
}

/// Moves a listener to loopback, where the PROXY protocol gives it each connection's real addresses and its caller.
pub fn behind_sidecar(mut listener: listener::Listener, port: u16) -> listener::Listener {
    use proxy_protocol::proxy_protocol::{KeyValuePair, Rule};
    let rules = [(MEMBER_FIELD, MEMBER_HEADER), (USER_FIELD, USER_HEADER)].map(|(field, key)| Rule {
        tlv_type: field.into(),
        on_tlv_present: Some(KeyValuePair { key: key.to_owned(), ..Default::default() }),
    });
    let config = proxy_protocol::ProxyProtocol { rules: rules.into(), ..Default::default() };
    listener.listener_filters.insert(0, listener_filter(PROXY_FILTER, pack_any(config)));
    listener::Listener { address: Some(address(listener_address(port))), ..listener }
}

/// Returns the filter that asks the sidecar about each request. Its token replaces any that the client has sent.
pub fn authorization() -> HttpFilter {
    let header = |(key, value): (&str, &str)| core::HeaderValue {
        key: key.to_owned(),
        value: value.to_owned(),
        ..Default::default()
    };
    let facts =
        [(CONNECTION_HEADER, "%DOWNSTREAM_REMOTE_ADDRESS% %DOWNSTREAM_LOCAL_PORT%"), (BACKEND_HEADER, "%ROUTE_NAME%")];
    let service = authz::HttpService {
        server_uri: Some(core::HttpUri {
            uri: format!("http://{AUTHORIZATION}"),
            timeout: milliseconds(10_000),
            http_upstream_type: Some(core::http_uri::HttpUpstreamType::Cluster(SIDECAR.to_owned())),
        }),
        authorization_request: Some(authz::AuthorizationRequest {
            headers_to_add: facts.map(header).into(),
            ..Default::default()
        }),
        authorization_response: Some(authz::AuthorizationResponse {
            allowed_upstream_headers: names(&[IDENTITY_HEADER]),
            allowed_client_headers: names(&["content-type"]),
            dynamic_metadata_from_headers: names(&[MEMBER_HEADER, USER_HEADER]),
            ..Default::default()
        }),
        ..Default::default()
    };
    let config = authz::ExtAuthz {
        services: Some(authz::ext_authz::Services::HttpService(service)),
        status_on_error: Some(HttpStatus { code: StatusCode::ServiceUnavailable.into() }),
        ..Default::default()
    };
    http_filter(AUTHORIZATION_FILTER, pack_any(config))
}

/// Returns the headers that an app could take for the sidecar's. CGI and its like read an underscore as a hyphen.
pub fn misleading_headers() -> Vec<String> {
    [MEMBER_HEADER, USER_HEADER, "x_vpc_identity", "x-vpc_identity", "x_vpc-identity"].map(str::to_owned).into()
}

/// Adds the caller to the fields that the spec asks for, or else to the usual ones.
pub fn access_logs(wanted: Option<AccessLogs>, listener: &Listener) -> AccessLogs {
    let common = [
        ("time", "%START_TIME%"),
        ("port", "%DOWNSTREAM_LOCAL_PORT%"),
        ("bytes", "%BYTES_SENT%"),
        ("milliseconds", "%DURATION%"),
        ("flags", "%RESPONSE_FLAGS%"),
    ];
    let of_requests = [
        ("method", "%REQ(:METHOD)%"),
        ("host", "%REQ(:AUTHORITY)%"),
        ("path", "%REQ(:PATH)%"),
        ("code", "%RESPONSE_CODE%"),
    ];
    let (filter, own) =
        if listener.service.is_some() { (PROXY_FILTER, &[][..]) } else { (AUTHORIZATION_FILTER, &of_requests[..]) };
    let usual = || common.iter().chain(own).map(|(field, format)| (field.to_string(), format.to_string())).collect();
    let mut json = wanted.map(|logs| logs.json).filter(|json| !json.is_empty()).unwrap_or_else(usual);
    for (field, key) in [("member", MEMBER_HEADER), ("user", USER_HEADER)] {
        json.entry(field.to_owned()).or_insert(format!("%DYNAMIC_METADATA({filter}:{key})%"));
    }
    AccessLogs { json }
}

fn names(names: &[&str]) -> Option<matcher::ListStringMatcher> {
    let exactly = |name: &&str| matcher::StringMatcher {
        match_pattern: Some(matcher::string_matcher::MatchPattern::Exact(name.to_string())),
        ..Default::default()
    };
    Some(matcher::ListStringMatcher { patterns: names.iter().map(exactly).collect() })
}

fn address(at: SocketAddr) -> core::Address {
    socket_address(&at.ip().to_string(), at.port())
}
