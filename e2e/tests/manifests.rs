//! Tests what `kubectl apply` accepts and refuses, and what `kubectl get` shows.

use serde_json::{Value, json};

use crate::harness::{
    api::{CLAIM, Kind, NETWORK, NODE, PROXY, RELAY, SERVICE},
    world::World,
};

fn service(changes: Value) -> Value {
    let mut spec = json!({"networkRef": {"name": "red"}, "selector": {"matchLabels": {"app": "web"}}});
    spec.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    spec
}

pub fn bad_ones_are_refused_with_the_field_named() {
    let world = World::start();
    let expression = |requirement| service(json!({"selector": {"matchExpressions": [requirement]}}));
    let holder = json!({"kind": "Member", "name": "m"});
    let backend = json!({"name": "web", "port": 80});
    let listeners = |listeners| json!({"networkRef": {"name": "red"}, "listeners": listeners});
    let cases: Vec<(Kind, &str, Value, &str)> = vec![
        (NETWORK, "a.b", json!({}), "metadata.name must be a DNS label"),
        (NETWORK, "n", json!({"serviceAccounts": [{"name": "web"}]}), "spec.serviceAccounts[0].namespace"),
        (NETWORK, "n", json!({"serviceAccounts": [{"namespace": "*"}]}), "must be a DNS label"),
        (NETWORK, "n", json!({"serviceAccounts": [{"namespace": "a", "name": "web-*"}]}), "or * for every one"),
        (NETWORK, "n", json!({"serviceAccounts": [{"namespace": "a", "labels": {"a b": ""}}]}), "must be valid labels"),
        (NETWORK, "n", json!({"networkToken": {"labels": {"a": "A-b.c_1", "b": "b_"}}}), "must be valid labels"),
        (NETWORK, "n", json!({"networkToken": {"labels": {"a": "é"}}}), "must be valid labels"),
        (NETWORK, "n", json!({"ipv4CIDR": "banana"}), "spec.ipv4CIDR"),
        (NETWORK, "n", json!({"ipv4CIDR": "10.0.0.1/16"}), "no host bits"),
        (NETWORK, "n", json!({"ipv4CIDR": "10.0.0.0/31"}), "from /8 to /30"),
        (NETWORK, "n", json!({"ipv4CIDR": "fd00::/16"}), "must be an IPv4 range"),
        (NETWORK, "n", json!({"ipv4CIDR": "127.0.0.0/16"}), "must not be a loopback"),
        (NETWORK, "n", json!({"dns": {"servers": ["dns.example"]}}), "spec.dns.servers"),
        (NETWORK, "n", json!({"dns": {"servers": ["10.0.0.1:70000"]}}), "each server must be"),
        (NETWORK, "n", json!({"dns": {"servers": ["10.0.0.999:53"]}}), "each server must be"),
        (NETWORK, "n", json!({"dns": {"searchDomains": ["a b"]}}), "spec.dns.searchDomains"),
        (NETWORK, "n", json!({"dns": {"ndots": 16}}), "spec.dns.ndots"),
        (NETWORK, "n", json!({"ipv4Cidr": "10.0.0.0/16"}), "spec.ipv4Cidr"),
        (SERVICE, "s", json!({"selector": {"matchLabels": {"a": "b"}}}), "spec.networkRef"),
        (SERVICE, "s", service(json!({"networkRef": {"name": ""}})), "spec.networkRef.name"),
        (SERVICE, "s", json!({"networkRef": {"name": "red"}}), "spec.selector"),
        (SERVICE, "s", service(json!({"selector": null})), "selector is required"),
        (SERVICE, "s", service(json!({"selector": {"matchLabels": {}}})), "must not be empty"),
        (SERVICE, "s", service(json!({"selector": {"matchLabels": {"a b": "c"}}})), "spec.selector.matchLabels"),
        (SERVICE, "s", service(json!({"selector": {"matchLabels": {"a": "b c"}}})), "must be a label value"),
        (SERVICE, "s", expression(json!({"key": "a", "operator": "Like"})), "matchExpressions[0].operator"),
        (SERVICE, "s", expression(json!({"key": "a", "operator": "In"})), "values is required"),
        (SERVICE, "s", expression(json!({"key": "a/", "operator": "Exists"})), "matchExpressions[0].key"),
        (SERVICE, "s", service(json!({"hostname": "Web"})), "spec.hostname"),
        (SERVICE, "a.b", service(json!({})), "without spec.hostname, metadata.name"),
        (SERVICE, "s", service(json!({"appProtocol": "http3"})), "spec.appProtocol"),
        (SERVICE, "s", service(json!({"ports": [{"port": 0}]})), "spec.ports[0].port"),
        (SERVICE, "s", service(json!({"ports": [{"port": 1, "protocol": "tcp"}]})), "must be TCP, UDP or SCTP"),
        (SERVICE, "s", service(json!({"ports": [{"port": 1}, {"port": 1}]})), "Duplicate value"),
        (
            SERVICE,
            "s",
            service(json!({"ports": [{"port": 1, "name": "a"}, {"port": 2, "name": "a"}]})),
            "a name of its own",
        ),
        (SERVICE, "s", service(json!({"ports": [{"port": 80}, {"port": 2, "name": "tcp-80"}]})), "is kept for that"),
        (SERVICE, "s", service(json!({"sessionAffinity": "Cookie"})), "must be None or ClientIP"),
        (SERVICE, "s", service(json!({"trafficDistribution": "Near"})), "must be PreferSameZone"),
        (NODE, "a.b", json!({}), "metadata.name must be a DNS label"),
        (NODE, "n", json!({"labels": {"vpc.apoxy.dev/network": "blue"}}), "spec.labels"),
        (NODE, "n", json!({"allowedLabels": {"a b": ["*"]}}), "spec.allowedLabels"),
        (NODE, "n", json!({"allowedRoutes": ["10.0.0.1"]}), "spec.allowedRoutes"),
        (NODE, "n", json!({"maxAgents": 0}), "spec.maxAgents"),
        (NODE, "n", json!({"expiresAt": "tomorrow"}), "spec.expiresAt"),
        (NODE, "n", json!({"expiresAt": "9999-12-31T23:59:59Z"}), "leave it out for never"),
        (NODE, "n", json!({"ttlAfterDisconnect": "99999h"}), "at most ten years"),
        (NODE, "n", json!({"ttlAfterDisconnect": "1d"}), "must be a duration"),
        (PROXY, "p", json!({"provider": "mine"}), "spec.provider"),
        (PROXY, "p", json!({"shutdown": {"drainTimeout": "10s"}}), "spec.shutdown.minimumDrainTime"),
        (PROXY, "p", json!({"telemetry": {"accessLogs": {}}}), "cannot be set for the provider cloud"),
        (PROXY, "p", json!({"provider": "cloud", "telemetry": {"tracing": {"enabled": true}}}), "spec.telemetry"),
        (PROXY, "p", json!({"listeners": [{"port": 1, "service": backend}]}), "spec.networkRef"),
        (PROXY, "p", listeners(json!([{"port": 1}])), "give either service"),
        (
            PROXY,
            "p",
            listeners(json!([{"port": 1, "service": backend}, {"port": 1, "service": backend}])),
            "Duplicate value",
        ),
        (PROXY, "p", listeners(json!([{"port": 1, "service": {"name": "web"}}])), "service.port"),
        (
            PROXY,
            "p",
            listeners(json!([{"port": 1, "routes": [{"pathPrefix": "api", "service": backend}]}])),
            "routes[0].pathPrefix",
        ),
        (RELAY, "r", json!({"addresses": ["no-port"]}), "spec.addresses"),
        (CLAIM, "network-1-index-3", json!({"networkID": 1, "index": 2, "holder": holder}), "metadata.name must be"),
    ];
    for (kind, name, spec, expected) in cases {
        let manifest = kind.manifest(name, json!({"spec": spec}));
        let error = world.cluster.try_apply(&manifest).expect_err(&manifest.to_string());
        assert!(error.contains(expected) && !error.contains("evaluating rule"), "{manifest}: {error}");
    }

    world.create(PROXY, "updated", json!({}));
    let update = PROXY.manifest("updated", json!({"spec": {"shutdown": {"minimumDrainTime": "1m"}}}));
    assert!(world.cluster.try_apply(&update).unwrap_err().contains("must not be longer than drainTimeout"));
    world.create(NETWORK, "fixed", json!({}));
    let change = NETWORK.manifest("fixed", json!({"spec": {"ipv4CIDR": "10.0.0.0/16"}}));
    assert!(world.cluster.try_apply(&change).unwrap_err().contains("cannot be changed"));
}

pub fn good_ones_apply_and_show_under_their_short_names() {
    let (world, _manager, _relay) = World::running();
    let dns = json!({"servers": ["10.0.0.2", "10.0.0.2:5353", "fd00::2", "[fd00::2]:53"], "searchDomains": ["a.b."], "ndots": 2});
    let manifests = [
        NETWORK.manifest("bare", json!({})),
PROXY.manifest("door", json!({"spec": {"provider": "kubernetes", "telemetry": {"tracing": {"enabled": true, "tags": {"a": {"value": "b"}}}}}})),
        NETWORK.manifest("red", json!({"spec": {"egressGateway": {"enabled": true}, "dns": dns}})),
        SERVICE.manifest("shop.v2", json!({"spec": service(json!({"hostname": "shop", "appProtocol": "grpc"}))})),
    ];
    for manifest in manifests {
        world.cluster.try_apply(&manifest).unwrap();
    }
    world.wait_for_condition(PROXY, "door", "FieldsIgnored", "True/NotSupported");
    world.wait_for_condition(SERVICE, "shop.v2", "Ready", "False/NoEndpoints");
    let bare = world.wait_for_condition(NETWORK, "bare", "Ready", "True/Provisioned");
    assert_eq!(bare["spec"], json!({"ipv4CIDR": "198.19.0.0/16", "networkToken": {"enabled": true}}));

    for names in ["vpc", "vpcnet,vpcsvc,vpcrelay,vpctun,vpcclaim,vpclease,vpcnode,vpcproxy"] {
        let table = world.cluster.kubectl(&["get", names, "--all-namespaces"]);
        for expected in
            ["/72", "198.19.0.0/16", "shop.red.vpc.internal", "192.0.2.1:6081", "network-1", "relay-relay-1"]
        {
            assert!(table.contains(expected), "no {expected} in {table}");
        }
    }
    let selected = |network| {
        world.cluster.kubectl(&[
            "get",
            "vpcsvc",
            "-o=name",
            &format!("--field-selector=spec.networkRef.name={network}"),
        ])
    };
    assert_eq!([selected("red"), selected("bare")], ["vpcservice.vpc.apoxy.dev/shop.v2\n", ""]);
}
