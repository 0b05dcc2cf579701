//! Turns what the model declares into Kubernetes objects, and reads back what the manager has written.

use std::net::IpAddr;

use base64::{Engine, prelude::BASE64_STANDARD};
use ipnet::IpNet;
use serde_json::{Value, json};
use vpc_auth::token::Token;

use crate::{
    api::{
        Api, parse_path,
        store::{Key, Store},
    },
    model::{PORTS, Policy, ROLES, Target},
};

pub fn network_name(network: usize) -> String {
    format!("net-{network}")
}

pub fn role_name(role: u8) -> String {
    format!("role-{role}")
}

pub fn service_name(network: usize, service: u8) -> String {
    format!("service-{network}-{service}")
}

/// Every network has the same subnets, so that a packet that strays into another would be delivered.
pub fn subnet_range(subnet: u8) -> IpNet {
    format!("10.{subnet}.0.0/24").parse().unwrap()
}

pub fn key(plural: &str, name: &str) -> Key {
    let version = if plural == "tunnelnodes" { "core.apoxy.dev/v1alpha" } else { "vpc.apoxy.dev/v1alpha1" };
    parse_path(&format!("/apis/{version}/{plural}/{name}")).0
}

fn tunnel_node_name(network: usize, credential: usize) -> String {
    format!("node-{network}-{credential}")
}

fn grant() -> Value {
    json!({"allowedLabels": {"role": Vec::from_iter((0..ROLES).map(role_name))}, "allowedRoutes": ["10.0.0.0/8"]})
}

/// Merges `spec` into an object, which is created if need be, or deletes the object.
fn apply(api: &mut Api, kind: &str, key: &Key, spec: Option<Value>) {
    let version = key.resource.trim_start_matches("apis/").rsplit_once('/').unwrap().0;
    let object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": key.name}, "spec": spec});
    let written = api.write(|store, now| match spec {
        None => store.delete(key, &Value::Null, now),
        Some(_) => store.patch(key, &object, false).or_else(|_| store.create(key, object, now)),
    });
    assert!(written.is_ok() || written == Err(404), "{key:?}");
}

pub fn create_network(api: &mut Api, network: usize, ipv4_prefix: u8) {
    let spec = json!({"ipv4CIDR": format!("198.19.0.0/{ipv4_prefix}"), "networkToken": grant()});
    apply(api, "VPCNetwork", &key("vpcnetworks", &network_name(network)), Some(spec));
}

pub fn set_closed(api: &mut Api, network: usize, is_closed: bool) {
    let spec = json!({"defaultAction": if is_closed { "Deny" } else { "Allow" }});
    apply(api, "VPCNetwork", &key("vpcnetworks", &network_name(network)), Some(spec));
}

pub fn set_policy(api: &mut Api, network: usize, slot: u8, policy: Option<Policy>) {
    let selector = |role| json!({"selector": {"matchLabels": {"role": role_name(role)}}});
    let spec = policy.map(|Policy { from, to, port }| {
        let mut to = match to {
            Target::Role(role) => selector(role),
            Target::Service(service) => json!({"service": service_name(network, service)}),
            Target::Subnet(subnet) => json!({"cidr": subnet_range(subnet)}),
        };
        to["ports"] = json!([{"port": port, "protocol": "UDP"}]);
        json!({"networkRef": {"name": network_name(network)}, "from": [selector(from)], "to": [to]})
    });
    apply(api, "VPCPolicy", &key("vpcpolicies", &format!("policy-{network}-{slot}")), spec);
}

/// Returns false if the service's predecessor is still being deleted.
pub fn set_service(api: &mut Api, network: usize, service: u8, role: Option<u8>) -> bool {
    let key = key("vpcservices", &service_name(network, service));
    if api.store.get(&key).is_ok_and(|object| !object["metadata"]["deletionTimestamp"].is_null()) {
        return false;
    }
    let ports = Vec::from_iter((service > 0).then(|| json!({"port": PORTS[0], "protocol": "UDP"})));
    let spec = role.map(|role| {
        json!({"networkRef": {"name": network_name(network)}, "selector": {"matchLabels": {"role": role_name(role)}}, "ports": ports})
    });
    apply(api, "VPCService", &key, spec);
    true
}

/// Issues or ends a credential. Returns false if it cannot be issued yet, because the manager has not removed the last.
pub fn set_credential(api: &mut Api, network: usize, credential: usize, exists: bool) -> bool {
    let (network_key, node_key) =
        (key("vpcnetworks", &network_name(network)), key("tunnelnodes", &tunnel_node_name(network, credential)));
    let has_remains = match credential {
        0 => api.store.get(&network_key).is_ok_and(|object| !object["status"]["credentials"].is_null()),
        _ => api.store.get(&node_key).is_ok(),
    };
    if exists && (has_remains || token(&api.store, network, credential).is_some()) {
        return false;
    }
    let mut spec = grant();
    spec["networkRef"] = json!({"name": network_name(network)});
    match credential {
        0 => apply(api, "VPCNetwork", &network_key, Some(json!({"networkToken": {"enabled": exists}}))),
        _ => apply(api, "TunnelNode", &node_key, exists.then_some(spec)),
    }
    true
}

/// Revokes a key as `kubectl vpc revoke --member` does. Returns false if the key has no AddressClaim.
pub fn revoke(api: &mut Api, instance: &str) -> bool {
    let claims = key("addressclaims", "");
    let held = api.store.list(&claims).filter(|claim| claim["spec"]["holder"]["name"] == instance);
    let held = Vec::from_iter(held.map(|claim| key("addressclaims", claim["metadata"]["name"].as_str().unwrap())));
    held.iter()
        .for_each(|claim| drop(api.write(|store, _| store.patch(claim, &json!({"spec": {"revoked": true}}), false))));
    !held.is_empty()
}

pub fn token(store: &Store, network: usize, credential: usize) -> Option<Token> {
    let name = match credential {
        0 => format!("vpc-network-{}", network_name(network)),
        _ => format!("vpc-node-{}", tunnel_node_name(network, credential)),
    };
    let secret = store.get(&parse_path(&format!("/api/v1/namespaces/vpc-system/secrets/{name}")).0).ok()?;
    Token::parse(String::from_utf8(BASE64_STANDARD.decode(secret["data"]["token"].as_str()?).ok()?).ok()?)
}

pub fn virtual_ips(store: &Store, network: usize, service: u8) -> Vec<IpAddr> {
    let vips = store
        .get(&key("vpcservices", &service_name(network, service)))
        .map(|service| service["status"]["vips"].clone());
    vips.ok().and_then(|vips| serde_json::from_value(vips).ok()).unwrap_or_default()
}
