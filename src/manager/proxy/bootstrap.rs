//! Renders an Envoy's bootstrap file and start script. It does no I/O.

use kube::ResourceExt;
use serde_json::{Value, json};
use vpc_api::proxy::{Proxy, Shutdown};
use vpc_auth::{certificates::XDS_NAME, token::Token};
use vpc_command_line::flags::parse_duration;
use vpc_types::names::HostPort;

use crate::xds::{REPORTS_HEALTH, UNNAMED};

/// The keys of a Proxy's Secret.
pub const BOOTSTRAP: &str = "envoy.json";
pub const SCRIPT: &str = "run.sh";
pub const XDS_TRUST: &str = "xds-ca.json";

const TRUST_NAME: &str = "xds-ca";

/// The allowed paths of Envoy's admin interface. `/config_dump` is omitted, because it would show the token to every
/// local user.
const ADMIN_PATHS: [&str; 5] = ["/ready", "/stats", "/clusters", "/listeners", "/drain_listeners"];

pub fn file(proxy: &Proxy, token: &Token, ca_bundle: &str, managers: &[HostPort]) -> String {
    let address = |(host, port): (&str, u16)| json!({"socket_address": {"address": host, "port_value": port}});
    let endpoints: Vec<Value> =
        managers.iter().map(|manager| json!({"endpoint": {"address": address(manager.parts())}})).collect();
    let over_ads = json!({"ads": {}, "resource_api_version": "V3"});
    let cluster = json!({
        "name": "vpc-manager",
        "type": "STRICT_DNS",
        "connect_timeout": "5s",
        "load_assignment": {"cluster_name": "vpc-manager", "endpoints": [{"lb_endpoints": endpoints}]},
        "typed_extension_protocol_options": {"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": {
            "@type": "type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions",
            // The keepalive detects a manager that has frozen.
            "explicit_http_config": {"http2_protocol_options": {"connection_keepalive": {"interval": "10s", "timeout": "5s"}}},
        }},
        "transport_socket": {"name": "envoy.transport_sockets.tls", "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
            "sni": XDS_NAME,
            "common_tls_context": {
                "tls_params": {"tls_minimum_protocol_version": "TLSv1_3", "tls_maximum_protocol_version": "TLSv1_3"},
                // The start script makes this refer to the file beside it instead.
                "validation_context_sds_secret_config": {"name": TRUST_NAME},
            },
        }},
    });
    let services = json!([{
        "envoy_grpc": {"cluster_name": "vpc-manager"},
        "initial_metadata": [{"key": "authorization", "value": format!("Bearer {}", token.reveal())}],
    }]);
    let bootstrap = json!({
        "node": {"cluster": proxy.name_any(), "id": UNNAMED, "metadata": {REPORTS_HEALTH: true}},
        "admin": {"address": address(("127.0.0.1", 9901)), "allow_paths": ADMIN_PATHS.map(|path| json!({"prefix": path}))},
        "dynamic_resources": {
            "ads_config": {
                "api_type": "GRPC",
                "transport_api_version": "V3",
                "set_node_on_first_message_only": true,
                "grpc_services": services,
            },
            "cds_config": over_ads,
            "lds_config": over_ads,
        },
        "hds_config": {"api_type": "GRPC", "transport_api_version": "V3", "grpc_services": services},
        "static_resources": {"clusters": [cluster], "secrets": [trust(ca_bundle)]},
    });
    format!("{bootstrap:#}\n")
}

/// Renders the file from which Envoy takes the CAs of the xDS server, again whenever it is replaced.
pub fn trust_file(ca_bundle: &str) -> String {
    let mut secret = trust(ca_bundle);
    secret["@type"] = json!("type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret");
    format!("{:#}\n", json!({"resources": [secret]}))
}

fn trust(ca_bundle: &str) -> Value {
    let names = json!([{"san_type": "DNS", "matcher": {"exact": XDS_NAME}}]);
    json!({"name": TRUST_NAME, "validation_context": {"trusted_ca": {"inline_string": ca_bundle}, "match_typed_subject_alt_names": names}})
}

pub fn seconds(duration: &str) -> u128 {
    parse_duration(duration).map_or(30, |duration| duration.as_millis().div_ceil(1000))
}

/// Renders the start script. Only numbers are substituted, so the spec cannot inject shell commands.
pub fn script(shutdown: &Shutdown) -> String {
    include_str!("run.sh")
        .replace("@DRAIN_TIMEOUT@", &seconds(&shutdown.drain_timeout).to_string())
        .replace("@MINIMUM_DRAIN_TIME@", &seconds(&shutdown.minimum_drain_time).to_string())
}
