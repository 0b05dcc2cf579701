//! Parses the fields of Services and EndpointSlices that a proxy needs, and converts them to the service proxy's model.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, SystemTime},
};

use k8s_openapi::api::{core, discovery};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Deserializer, Serialize};
use vpc_k8s::discovery::{PROXY_NAME, SERVICE_NAME};
use vpc_service_proxy::{Family, Protocol};

use super::options::Services;

pub const OUR_NAME: &str = "vpc-operator";
pub const HEADLESS: &str = "service.kubernetes.io/headless";
const TRIGGER_TIME: &str = "endpoints.kubernetes.io/last-change-trigger-time";
const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

#[derive(Clone, Debug, Deserialize, Serialize, Resource)]
#[resource(inherit = core::v1::Service)]
pub struct Service {
    #[serde(deserialize_with = "slim_metadata")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    r#type: String,
    #[serde(rename = "clusterIP")]
    cluster_ip: String,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs")]
    external_ips: Vec<String>,
    ports: Vec<Port>,
    load_balancer_source_ranges: Vec<String>,
    session_affinity: String,
    session_affinity_config: core::v1::SessionAffinityConfig,
    internal_traffic_policy: String,
    external_traffic_policy: String,
    health_check_node_port: Option<i64>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    load_balancer: core::v1::LoadBalancerStatus,
}

/// A port of a Service or of an EndpointSlice.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Port {
    name: Option<String>,
    protocol: Option<String>,
    port: Option<i64>,
    node_port: Option<i64>,
}

#[derive(Clone, Debug, Deserialize, Serialize, Resource)]
#[resource(inherit = discovery::v1::EndpointSlice)]
#[serde(rename_all = "camelCase")]
pub struct EndpointSlice {
    #[serde(deserialize_with = "slim_metadata")]
    metadata: ObjectMeta,
    address_type: String,
    ports: Option<Vec<Port>>,
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Endpoint {
    addresses: Option<Vec<String>>,
    conditions: Option<discovery::v1::EndpointConditions>,
    hints: Option<discovery::v1::EndpointHints>,
    node_name: Option<Box<str>>,
}

impl Service {
    /// Converts the Service. Returns `None` if it belongs to another proxy or needs no proxy.
    pub fn reduce(self, services: Services) -> Option<vpc_service_proxy::Service> {
        let is_ours = self.labels().get(PROXY_NAME).map_or(services == Services::All, |name| name == OUR_NAME);
        let spec = self.spec;
        let cluster_ips = addresses(if spec.cluster_ips.is_empty() { vec![spec.cluster_ip] } else { spec.cluster_ips });
        if !is_ours || spec.r#type == "ExternalName" || cluster_ips.is_empty() {
            return None;
        }
        let port = |port: Port| {
            let (protocol, number, node_port) =
                (port.protocol()?, port_number(port.port)?, port_number(port.node_port));
            Some(vpc_service_proxy::Port { name: port.name.unwrap_or_default(), protocol, port: number, node_port })
        };
        // Only addresses in VIP mode are handled here. Any other load balancer must receive the packets itself.
        let ingresses = self.status.load_balancer.ingress.into_iter().flatten();
        let vips = ingresses.filter(|ingress| ingress.ip_mode.as_deref().is_none_or(|mode| mode == "VIP"));
        let timeout =
            spec.session_affinity_config.client_ip.and_then(|config| u32::try_from(config.timeout_seconds?).ok());
        let (ranges, external_local) = (spec.load_balancer_source_ranges, spec.external_traffic_policy == "Local");
        Some(vpc_service_proxy::Service {
            cluster_ips,
            ports: spec.ports.into_iter().filter_map(port).collect(),
            affinity: (spec.session_affinity == "ClientIP")
                .then(|| Duration::from_secs(timeout.unwrap_or(DEFAULT_AFFINITY_SECONDS).into())),
            internal_local: spec.internal_traffic_policy == "Local",
            external_local,
            external_ips: addresses(spec.external_ips),
            load_balancer_ips: addresses(vips.filter_map(|ingress| ingress.ip)),
            source_ranges: (!ranges.is_empty())
                .then(|| ranges.iter().filter_map(|range| range.trim().parse().ok()).collect()),
            health_check_port: port_number(spec.health_check_node_port)
                .filter(|_| external_local && spec.r#type == "LoadBalancer"),
        })
    }
}

impl EndpointSlice {
    /// Returns the time of the change that triggered this version of the slice.
    pub fn trigger_time(&self) -> Option<SystemTime> {
        Some(chrono::DateTime::parse_from_rfc3339(self.annotations().get(TRIGGER_TIME)?).ok()?.into())
    }

    /// Converts the slice. Returns `None` if a proxy should ignore it, as for a headless Service.
    pub fn reduce(self) -> Option<vpc_service_proxy::Slice> {
        let family = [Family::V4, Family::V6].into_iter().find(|family| family.name() == self.address_type)?;
        let name =
            self.labels().get(SERVICE_NAME).filter(|name| !name.is_empty() && !self.labels().contains_key(HEADLESS))?;
        let port = |port: Port| {
            Some(vpc_service_proxy::SlicePort {
                protocol: port.protocol()?,
                port: port_number(port.port)?,
                name: port.name?,
            })
        };
        let endpoints = self.endpoints.as_deref().unwrap_or_default().len();
        let mut slice = vpc_service_proxy::Slice {
            service: format!("{}/{name}", self.namespace()?).into(),
            ports: self.ports.into_iter().flatten().filter_map(port).collect(),
            endpoints: Vec::with_capacity(endpoints),
        };
        let readable = self.endpoints.into_iter().flatten().filter_map(Endpoint::reduce);
        slice.endpoints.extend(readable.filter(|endpoint| family.has(endpoint.address)));
        slice.endpoints.sort();
        Some(slice)
    }
}

impl Endpoint {
    fn reduce(self) -> Option<vpc_service_proxy::Endpoint> {
        let (conditions, hints) = (self.conditions.unwrap_or_default(), self.hints.unwrap_or_default());
        Some(vpc_service_proxy::Endpoint {
            address: address(self.addresses?.first()?)?,
            ready: conditions.ready.unwrap_or(true),
            serving: conditions.serving.unwrap_or(true),
            terminating: conditions.terminating.unwrap_or(false),
            node: self.node_name,
            zone_hints: hints.for_zones.into_iter().flatten().map(|zone| zone.name).collect(),
            node_hints: hints.for_nodes.into_iter().flatten().map(|node| node.name).collect(),
        })
    }
}

impl Port {
    fn protocol(&self) -> Option<Protocol> {
        match self.protocol.as_deref() {
            None | Some("TCP") => Some(Protocol::Tcp),
            Some("UDP") => Some(Protocol::Udp),
            Some("SCTP") => Some(Protocol::Sctp),
            Some(_) => None,
        }
    }
}

fn port_number(number: Option<i64>) -> Option<u16> {
    u16::try_from(number?).ok().filter(|number| *number != 0)
}

/// Parses an IP address. The API server still accepts `010.0.0.1`, which Kubernetes reads as decimal, and
/// `::ffff:10.0.0.1`, so this function does too.
pub fn address(text: &str) -> Option<IpAddr> {
    let with_leading_zeros = || {
        let octets: Option<Vec<u8>> = text.split('.').map(|octet| octet.parse().ok()).collect();
        <[u8; 4]>::try_from(octets?).ok().map(IpAddr::from)
    };
    text.parse().ok().or_else(with_leading_zeros).map(|address| address.to_canonical())
}

fn addresses(texts: impl IntoIterator<Item = String>) -> Vec<IpAddr> {
    texts.into_iter().filter_map(|text| address(&text)).collect()
}

/// Deserializes only the metadata that is needed. It skips `managedFields`, which can be half of an object.
fn slim_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Slim {
        name: Option<String>,
        namespace: Option<String>,
        resource_version: Option<String>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
    }
    let Slim { name, namespace, resource_version, labels, annotations } = Slim::deserialize(deserializer)?;
    Ok(ObjectMeta { name, namespace, resource_version, labels, annotations, ..ObjectMeta::default() })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn service(services: Services, patch: Value) -> Option<vpc_service_proxy::Service> {
        let mut object =
            json!({"metadata": {"name": "web"}, "spec": {"clusterIP": "10.96.0.9", "ports": [{"port": 80}]}});
        json_patch::merge(&mut object, &patch);
        serde_json::from_value::<Service>(object).unwrap().reduce(services)
    }

    fn slice(patch: Value) -> EndpointSlice {
        let metadata = json!({"name": "web-1", "namespace": "shop", "labels": {SERVICE_NAME: "web"}});
        let mut object = json!({"metadata": metadata, "addressType": "IPv4"});
        json_patch::merge(&mut object, &patch);
        serde_json::from_value(object).unwrap()
    }

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn the_label_and_the_kind_of_service_decide_whether_it_is_served() {
        let served =
            |patch: Value| [Services::Labelled, Services::All].map(|mode| service(mode, patch.clone()).is_some());
        let labelled = |name| json!({"metadata": {"labels": {PROXY_NAME: name}}});
        assert_eq!(served(json!({})), [false, true]);
        assert_eq!(served(labelled(OUR_NAME)), [true, true]);
        assert_eq!([served(labelled("other")), served(labelled(""))], [[false; 2]; 2]);
        for spec in [json!({"clusterIP": "None"}), json!({"clusterIP": null}), json!({"type": "ExternalName"})] {
            assert_eq!(served(json!({"spec": spec})), [false; 2]);
        }
    }

    #[test]
    fn a_load_balancer_keeps_what_can_be_read() {
        let spec = json!({
            "type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 32000,
            "externalIPs": ["nonsense", "010.0.0.1", "::ffff:10.0.0.2"], "sessionAffinity": "ClientIP",
            "loadBalancerSourceRanges": [" 10.0.0.0/8 ", "nonsense"],
            "ports": [{"port": 80, "protocol": "QUIC"}, {"port": 70000}, {"port": 53, "protocol": "UDP", "nodePort": 30053}],
        });
        let ingress = json!([{"ip": "192.0.2.1"}, {"ip": "192.0.2.2", "ipMode": "VIP"}, {"ip": "192.0.2.3", "ipMode": "Proxy"}, {"hostname": "lb"}]);
        let read =
            service(Services::All, json!({"spec": spec, "status": {"loadBalancer": {"ingress": ingress}}})).unwrap();
        assert_eq!(
            read.ports,
            [vpc_service_proxy::Port {
                name: String::new(),
                protocol: Protocol::Udp,
                port: 53,
                node_port: Some(30053)
            }]
        );
        assert_eq!(read.external_ips, [ip("10.0.0.1"), ip("10.0.0.2")]);
        assert_eq!(read.load_balancer_ips, [ip("192.0.2.1"), ip("192.0.2.2")]);
        assert_eq!(read.source_ranges, Some(vec!["10.0.0.0/8".parse().unwrap()]));
        assert_eq!((read.health_check_port, read.affinity), (Some(32000), Some(Duration::from_secs(10_800))));

        let spec =
            json!({"type": "LoadBalancer", "healthCheckNodePort": 32000, "loadBalancerSourceRanges": ["nonsense"]});
        let read = service(Services::All, json!({"spec": spec})).unwrap();
        assert_eq!((read.health_check_port, read.source_ranges), (None, Some(Vec::new())));
    }

    #[test]
    fn a_slice_needs_a_service_and_addresses() {
        assert_eq!(&*slice(json!({})).reduce().unwrap().service, "shop/web");
        for labels in [json!({SERVICE_NAME: null}), json!({SERVICE_NAME: ""}), json!({HEADLESS: ""})] {
            assert_eq!(slice(json!({"metadata": {"labels": labels}})).reduce(), None);
        }
        assert_eq!(slice(json!({"addressType": "FQDN"})).reduce(), None);
    }

    #[test]
    fn a_slices_gaps_have_their_defaults() {
        let object = slice(json!({
            "metadata": {"annotations": {TRIGGER_TIME: "1970-01-01T01:00:01.5+01:00"}},
            "ports": [{"port": 1}, {"name": "a"}, {"name": "b", "port": 0}, {"name": "", "port": 8080}],
            "endpoints": [{"addresses": []}, {"addresses": ["fd00::1"]}, {"addresses": ["10.0.0.1", "10.0.0.2"]}],
        }));
        assert_eq!(object.trigger_time(), Some(SystemTime::UNIX_EPOCH + Duration::from_millis(1500)));
        let read = object.reduce().unwrap();
        assert_eq!(
            read.ports,
            [vpc_service_proxy::SlicePort { name: String::new(), protocol: Protocol::Tcp, port: 8080 }]
        );
        assert_eq!(read.endpoints, [vpc_service_proxy::Endpoint::ready(ip("10.0.0.1"))]);
    }
}
