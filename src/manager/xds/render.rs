//! Converts our xDS resources to Envoy's protobuf messages. It does no I/O.

mod managed;

use std::{cmp::Reverse, collections::BTreeSet};

use envoy_types::{
    pb::{
        envoy::{
            config::{
                accesslog::v3 as accesslog, cluster::v3 as cluster, core::v3 as core, endpoint::v3 as endpoint,
                listener::v3 as listener, route::v3 as route,
            },
            extensions::{
                access_loggers::stream::v3 as stream,
                filters::{
                    http::router::v3::Router,
                    listener::tls_inspector::v3::TlsInspector,
                    network::{http_connection_manager::v3 as http, tcp_proxy::v3 as tcp},
                },
                transport_sockets::tls::v3 as tls,
                upstreams::http::v3::{HttpProtocolOptions, http_protocol_options as upstream},
            },
            service::discovery::v3::DiscoveryResponse,
            r#type::v3::Percent,
        },
        google::protobuf::{self, Any},
    },
    util::pack_any,
};
use prost::Name;
use vpc_api::proxy::{AccessLogs, Backend, Listener, Route};

use super::{
    certificates::Offer,
    subscriptions::{Kind, Resource, Response, cluster_name, port_name},
};

/// Only failed connection attempts are retried, so no request can arrive twice.
const CONNECT_ATTEMPTS: u32 = 4;

pub fn kind_of(url: &str) -> Option<Kind> {
    Kind::ALL.into_iter().find(|kind| type_url(*kind) == url)
}

fn type_url(kind: Kind) -> String {
    match kind {
        Kind::Cluster => cluster::Cluster::type_url(),
        Kind::Endpoints => endpoint::ClusterLoadAssignment::type_url(),
        Kind::Secret => tls::Secret::type_url(),
        Kind::Listener => listener::Listener::type_url(),
        Kind::Routes => route::RouteConfiguration::type_url(),
    }
}

pub fn response(Response { kind, version, nonce, resources }: Response, is_managed: bool) -> DiscoveryResponse {
    let resources = resources.into_iter().map(|it| resource(it, is_managed)).collect();
    DiscoveryResponse {
        version_info: format!("{version:016x}"),
        resources,
        type_url: type_url(kind),
        nonce,
        ..Default::default()
    }
}

fn resource(resource: Resource, is_managed: bool) -> Any {
    match resource {
        Resource::Sidecar => pack_any(managed::sidecar_cluster()),
        Resource::Cluster { backend, http2 } if is_managed => {
            pack_any(managed::through_sidecar(cluster(&backend, http2, milliseconds(30_000))))
        }
        Resource::Cluster { backend, http2 } => pack_any(cluster(&backend, http2, None)),
        Resource::Endpoints { backend, members, target_port } => {
            let endpoint = |addresses: &Vec<_>| match is_managed {
                true => managed::member(addresses[0], &backend.name, target_port),
                false => member(addresses, target_port),
            };
            let lb_endpoints = members.iter().map(endpoint).collect();
            let endpoints = vec![endpoint::LocalityLbEndpoints { lb_endpoints, ..Default::default() }];
            pack_any(endpoint::ClusterLoadAssignment {
                cluster_name: cluster_name(&backend),
                endpoints,
                ..Default::default()
            })
        }
        Resource::Secret { name, pair } => {
            let inline = |text| {
                Some(core::DataSource {
                    specifier: Some(core::data_source::Specifier::InlineString(text)),
                    ..Default::default()
                })
            };
            let pair = tls::TlsCertificate {
                certificate_chain: inline(pair.certificate),
                private_key: inline(pair.key),
                ..Default::default()
            };
            pack_any(tls::Secret { name, r#type: Some(tls::secret::Type::TlsCertificate(pair)) })
        }
        Resource::Listener { listener: wanted, offers, access_logs } if is_managed => {
            let access_logs = managed::access_logs(access_logs, &wanted);
            pack_any(managed::behind_sidecar(
                listener(&wanted, &offers, Some(&access_logs), vec![managed::authorization()]),
                wanted.port,
            ))
        }
        Resource::Listener { listener: wanted, offers, access_logs } => {
            pack_any(listener(&wanted, &offers, access_logs.as_ref(), Vec::new()))
        }
        Resource::Routes { port, routes } => {
            let hosts: BTreeSet<_> = routes.iter().map(|route| route.host.as_deref()).collect();
            let virtual_hosts = hosts.into_iter().map(|host| virtual_host(host, &routes, is_managed)).collect();
            pack_any(route::RouteConfiguration {
                name: port_name(port),
                virtual_hosts,
                request_headers_to_remove: if is_managed { managed::misleading_headers() } else { Vec::new() },
                ignore_port_in_host_matching: true,
                ..Default::default()
            })
        }
    }
}

fn cluster(backend: &Backend, http2: bool, idle_timeout: Option<protobuf::Duration>) -> cluster::Cluster {
    use upstream::explicit_http_config::ProtocolConfig::{
        Http2ProtocolOptions, HttpProtocolOptions as Http1ProtocolOptions,
    };
    let protocol_config =
        Some(if http2 { Http2ProtocolOptions(Default::default()) } else { Http1ProtocolOptions(Default::default()) });
    let explicit =
        upstream::UpstreamProtocolOptions::ExplicitHttpConfig(upstream::ExplicitHttpConfig { protocol_config });
    let options = HttpProtocolOptions {
        common_http_protocol_options: Some(core::HttpProtocolOptions { idle_timeout, ..Default::default() }),
        upstream_protocol_options: Some(explicit),
        ..Default::default()
    };
    // Envoy's default would cap a whole service at 1,024 connections or requests.
    let limit = Some(protobuf::UInt32Value { value: 1 << 20 });
    let thresholds = cluster::circuit_breakers::Thresholds {
        max_connections: limit,
        max_pending_requests: limit,
        max_requests: limit,
        max_retries: limit,
        ..Default::default()
    };
    cluster::Cluster {
        name: cluster_name(backend),
        connect_timeout: milliseconds(3000),
        health_checks: vec![connect_check()],
        ignore_health_on_host_removal: true,
        // Envoy uses unhealthy members only when fewer than 1% of all members are healthy.
        common_lb_config: Some(cluster::cluster::CommonLbConfig {
            healthy_panic_threshold: Some(Percent { value: 1.0 }),
            ..Default::default()
        }),
        circuit_breakers: Some(cluster::CircuitBreakers { thresholds: vec![thresholds], ..Default::default() }),
        cluster_discovery_type: Some(cluster::cluster::ClusterDiscoveryType::Type(
            cluster::cluster::DiscoveryType::Eds.into(),
        )),
        eds_cluster_config: Some(cluster::cluster::EdsClusterConfig { eds_config: over_ads(), ..Default::default() }),
        typed_extension_protocol_options: (http2 || idle_timeout.is_some())
            .then(|| (HttpProtocolOptions::full_name(), pack_any(options)))
            .into_iter()
            .collect(),
        ..Default::default()
    }
}

/// Returns a TCP health check. Without it, requests would go to a lost member, even on pooled connections, until its
/// relays time it out.
fn connect_check() -> core::HealthCheck {
    let once = Some(protobuf::UInt32Value { value: 1 });
    core::HealthCheck {
        interval: milliseconds(1000),
        no_traffic_interval: milliseconds(1000),
        // The timeout allows for one lost SYN.
        timeout: milliseconds(1300),
        healthy_threshold: once,
        unhealthy_threshold: once,
        health_checker: Some(core::health_check::HealthChecker::TcpHealthCheck(Default::default())),
        ..Default::default()
    }
}

fn milliseconds(count: i32) -> Option<protobuf::Duration> {
    Some(protobuf::Duration { seconds: (count / 1000).into(), nanos: count % 1000 * 1_000_000 })
}

/// Builds a member's endpoint. Envoy tries the additional addresses when the first does not answer.
fn member(addresses: &[std::net::IpAddr], port: u16) -> endpoint::LbEndpoint {
    // The health check uses IPv4, because it tries only one address and many servers listen only on IPv4.
    let checked =
        addresses.iter().find(|address| address.is_ipv4()).map(|ipv4| socket_address(&ipv4.to_string(), port));
    let mut addresses = addresses.iter().map(|address| socket_address(&address.to_string(), port));
    let endpoint = endpoint::Endpoint {
        health_check_config: Some(endpoint::endpoint::HealthCheckConfig { address: checked, ..Default::default() }),
        address: addresses.next(),
        additional_addresses: addresses
            .map(|address| endpoint::endpoint::AdditionalAddress { address: Some(address) })
            .collect(),
        ..Default::default()
    };
    lb_endpoint(endpoint)
}

fn lb_endpoint(endpoint: endpoint::Endpoint) -> endpoint::LbEndpoint {
    endpoint::LbEndpoint {
        host_identifier: Some(endpoint::lb_endpoint::HostIdentifier::Endpoint(endpoint)),
        ..Default::default()
    }
}

fn listener(
    wanted: &Listener,
    offers: &[Offer],
    access_logs: Option<&AccessLogs>,
    first_filters: Vec<http::HttpFilter>,
) -> listener::Listener {
    let (name, access_log) = (port_name(wanted.port), access_logs.map(access_log).into_iter().collect());
    let (filter, config) = match &wanted.service {
        Some(backend) => {
            let cluster_specifier = Some(tcp::tcp_proxy::ClusterSpecifier::Cluster(cluster_name(backend)));
            (
                "envoy.filters.network.tcp_proxy",
                pack_any(tcp::TcpProxy {
                    stat_prefix: name.clone(),
                    cluster_specifier,
                    max_connect_attempts: Some(protobuf::UInt32Value { value: CONNECT_ATTEMPTS }),
                    access_log,
                    ..Default::default()
                }),
            )
        }
        None => (
            "envoy.filters.network.http_connection_manager",
            pack_any(connection_manager(&name, access_log, first_filters)),
        ),
    };
    let filters = vec![listener::Filter {
        name: filter.to_owned(),
        config_type: Some(listener::filter::ConfigType::TypedConfig(config)),
    }];
    // Each host has a chain of its own, since Envoy drains the connections of a chain that changes.
    let plain = listener::FilterChain { filters, ..Default::default() };
    let with_tls = |Offer { server_name, resource }: &Offer| listener::FilterChain {
        filter_chain_match: server_name
            .clone()
            .map(|name| listener::FilterChainMatch { server_names: vec![name], ..Default::default() }),
        transport_socket: Some(transport_socket(resource, wanted.service.is_none())),
        ..plain.clone()
    };
    let inspector = listener_filter("envoy.filters.listener.tls_inspector", pack_any(TlsInspector::default()));
    listener::Listener {
        name,
        address: Some(socket_address(wanted.address.as_deref().unwrap_or("0.0.0.0"), wanted.port)),
        filter_chains: if wanted.tls.is_some() { offers.iter().map(with_tls).collect() } else { vec![plain.clone()] },
        listener_filters: wanted.uses_network_ca().then_some(inspector).into_iter().collect(),
        // Envoy's default of 1 MiB is meant for trusted clients.
        per_connection_buffer_limit_bytes: Some(protobuf::UInt32Value { value: 64 * 1024 }),
        ..Default::default()
    }
}

fn listener_filter(name: &str, config: Any) -> listener::ListenerFilter {
    let config_type = Some(listener::listener_filter::ConfigType::TypedConfig(config));
    listener::ListenerFilter { name: name.to_owned(), config_type, ..Default::default() }
}

fn http_filter(name: &str, config: Any) -> http::HttpFilter {
    let config_type = Some(http::http_filter::ConfigType::TypedConfig(config));
    http::HttpFilter { name: name.to_owned(), config_type, ..Default::default() }
}

fn socket(name: &str, config: Any) -> core::TransportSocket {
    let config_type = Some(core::transport_socket::ConfigType::TypedConfig(config));
    core::TransportSocket { name: format!("envoy.transport_sockets.{name}"), config_type }
}

fn connection_manager(
    name: &str,
    access_log: Vec<accesslog::AccessLog>,
    mut http_filters: Vec<http::HttpFilter>,
) -> http::HttpConnectionManager {
    use http::http_connection_manager::{RouteSpecifier, UpgradeConfig};
    http_filters.push(http_filter("envoy.filters.http.router", pack_any(Router::default())));
    let yes = Some(protobuf::BoolValue { value: true });
    http::HttpConnectionManager {
        stat_prefix: name.to_owned(),
        route_specifier: Some(RouteSpecifier::Rds(http::Rds {
            config_source: over_ads(),
            route_config_name: name.to_owned(),
        })),
        http_filters,
        upgrade_configs: vec![UpgradeConfig { upgrade_type: "websocket".to_owned(), ..Default::default() }],
        use_remote_address: yes,
        // Without normalization, /public/../private would match a route for /public.
        normalize_path: yes,
        access_log,
        ..Default::default()
    }
}

/// Builds the virtual host for `host`. Envoy picks one virtual host and tries no other, so this one also includes the
/// routes of every wildcard that covers `host`.
fn virtual_host(host: Option<&str>, routes: &[Route], is_managed: bool) -> route::VirtualHost {
    let covers = |pattern: &str| {
        host.is_some_and(|host| {
            host == pattern || pattern.strip_prefix('*').is_some_and(|suffix| host.ends_with(suffix))
        })
    };
    let mut routes: Vec<_> = routes.iter().filter(|route| route.host.as_deref().is_none_or(covers)).collect();
    let length = |text: &Option<String>| text.as_ref().map_or(0, String::len);
    routes
        .sort_by_key(|route| Reverse((route.host.as_deref() == host, length(&route.host), length(&route.path_prefix))));
    let name = host.unwrap_or("*").to_owned();
    route::VirtualHost {
        domains: vec![name.clone()],
        name,
        routes: routes.into_iter().map(|route| http_route(route, is_managed)).collect(),
        ..Default::default()
    }
}

fn http_route(wanted: &Route, is_managed: bool) -> route::Route {
    let path_specifier = Some(match wanted.path_prefix.as_deref().unwrap_or_default().trim_end_matches('/') {
        "" => route::route_match::PathSpecifier::Prefix("/".to_owned()),
        prefix => route::route_match::PathSpecifier::PathSeparatedPrefix(prefix.to_owned()),
    });
    let action = route::RouteAction {
        cluster_specifier: Some(route::route_action::ClusterSpecifier::Cluster(cluster_name(&wanted.service))),
        // Envoy's default of 15 s would cut downloads and streams. Its idle timeout still applies.
        timeout: Some(protobuf::Duration::default()),
        retry_policy: Some(route::RetryPolicy {
            retry_on: "connect-failure".to_owned(),
            num_retries: Some(protobuf::UInt32Value { value: CONNECT_ATTEMPTS - 1 }),
            ..Default::default()
        }),
        ..Default::default()
    };
    let matcher = route::RouteMatch { path_specifier, ..Default::default() };
    // The sidecar learns a request's backend from the name of its route.
    let name = if is_managed { format!("{}:{}", wanted.service.name, wanted.service.port) } else { String::new() };
    route::Route {
        name,
        r#match: Some(matcher),
        action: Some(route::route::Action::Route(action)),
        ..Default::default()
    }
}

fn transport_socket(certificate: &str, is_http: bool) -> core::TransportSocket {
    let common = tls::CommonTlsContext {
        tls_certificate_sds_secret_configs: vec![tls::SdsSecretConfig {
            name: certificate.to_owned(),
            sds_config: over_ads(),
        }],
        alpn_protocols: if is_http { vec!["h2".to_owned(), "http/1.1".to_owned()] } else { Vec::new() },
        ..Default::default()
    };
    socket("tls", pack_any(tls::DownstreamTlsContext { common_tls_context: Some(common), ..Default::default() }))
}

fn access_log(wanted: &AccessLogs) -> accesslog::AccessLog {
    let text = |format: &String| protobuf::Value { kind: Some(protobuf::value::Kind::StringValue(format.clone())) };
    let fields = wanted.json.iter().map(|(field, format)| (field.clone(), text(format))).collect();
    let format = Some(core::substitution_format_string::Format::JsonFormat(protobuf::Struct { fields }));
    let format = stream::stdout_access_log::AccessLogFormat::LogFormat(core::SubstitutionFormatString {
        format,
        ..Default::default()
    });
    let config =
        pack_any(stream::StdoutAccessLog { access_log_format: Some(format).filter(|_| !wanted.json.is_empty()) });
    let config_type = Some(accesslog::access_log::ConfigType::TypedConfig(config));
    accesslog::AccessLog { name: "envoy.access_loggers.stdout".to_owned(), config_type, ..Default::default() }
}

pub fn socket_address(address: &str, port: u16) -> core::Address {
    let port_specifier = Some(core::socket_address::PortSpecifier::PortValue(port.into()));
    let address = core::SocketAddress {
        address: address.to_owned(),
        port_specifier,
        ipv4_compat: address == "::",
        ..Default::default()
    };
    core::Address { address: Some(core::address::Address::SocketAddress(address)) }
}

fn over_ads() -> Option<core::ConfigSource> {
    Some(core::ConfigSource {
        resource_api_version: core::ApiVersion::V3.into(),
        config_source_specifier: Some(core::config_source::ConfigSourceSpecifier::Ads(Default::default())),
        ..Default::default()
    })
}
