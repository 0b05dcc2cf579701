//! Tests that data stored by the first release still works. `e2e/fixtures/v1/README.md` describes that data.

use std::{fs, net::IpAddr, path::PathBuf, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::harness::{
    api::{CLAIM, Kind, LEASE, NETWORK, NODE, POLICY, PROXY, RELAY, SECRET, SERVICE, SLICE, TUNNEL, items, text},
    host::Host,
    process::run,
    sandbox::{repository, scratch},
    traffic, wait,
    world::{Credential, World},
};

/// The stored kinds, each with the etcd folder in which the API server keeps it.
const KINDS: [(Kind, &str); 11] = [
    (SECRET, "secrets/vpc-system"),
    (CLAIM, "vpc.apoxy.dev/addressclaims"),
    (NETWORK, "vpc.apoxy.dev/vpcnetworks"),
    (SERVICE, "vpc.apoxy.dev/vpcservices"),
    (POLICY, "vpc.apoxy.dev/vpcpolicies"),
    (NODE, "core.apoxy.dev/tunnelnodes"),
    (PROXY, "core.apoxy.dev/proxies"),
    (RELAY, "vpc.apoxy.dev/relays"),
    (TUNNEL, "vpc.apoxy.dev/tunnels"),
    (LEASE, "coordination.apoxy.dev/leases/vpc-system"),
    (SLICE, "endpointslices/vpc-system"),
];

fn fixture(path: &str) -> PathBuf {
    repository().join("e2e/fixtures/v1").join(path)
}

/// Returns whether `found` contains everything in `stored`. It may also have gained default values.
fn keeps(found: &Value, stored: &Value) -> bool {
    match (found, stored) {
        (Value::Object(found), Value::Object(stored)) => {
            stored.iter().all(|(key, stored)| found.get(key).is_some_and(|found| keeps(found, stored)))
        }
        (Value::Array(found), Value::Array(stored)) => {
            found.len() == stored.len() && found.iter().zip(stored).all(|(found, stored)| keeps(found, stored))
        }
        _ => found == stored,
    }
}

/// Creates the object, which shows that the current schema accepts it. Then writes it to the test's etcd to give it
/// its original UID, so that the programs see an upgrade and not a restore.
fn load(world: &World, kind: Kind, folder: &str, object: &Value) {
    let name = text(&object["metadata"]["name"]);
    world.create(kind, &name, object.clone());
    let [key, value] = [format!("/registry/{folder}/{name}"), object.to_string()].map(|it| BASE64_STANDARD.encode(it));
    world.cluster.call_etcd("put", json!({"key": key, "value": value}));
    let found = world.get(kind, &name);
    assert!(keeps(&found, object), "{object}\nhas become\n{found}");
}

pub fn resources_secrets_and_state_directories_of_the_first_release_open_whole() {
    let stored: Value = serde_json::from_slice(&fs::read(fixture("objects.json")).unwrap()).unwrap();
    let of_kind = |kind: Kind| {
        let name = kind.manifest("", json!({}))["kind"].take();
        items(&stored).iter().filter(move |object| object["kind"] == name)
    };
    let world = World::start();
    for (kind, folder) in KINDS {
        assert!(of_kind(kind).map(|object| load(&world, kind, folder, object)).count() > 0, "{folder}");
    }
    let (manager, relay) = (world.manager(&[]), world.relay("relay-1", &[]));

    let credential = |network: &str, name: &str| {
        let [token_file, ca_file] = ["token", "ca.crt"].map(|file| fixture(name).join(file).display().to_string());
        Credential { network: network.into(), token: String::new(), ca: String::new(), token_file, ca_file }
    };
    let hosts = ["web", "laptop", "db", "developer"].map(Host::new);
    let [web, laptop, db, developer] = &hosts;
    let members =
        [(web, "shop", &["--label=app=web"][..]), (laptop, "shop", &[]), (db, "corp", &[]), (developer, "corp", &[])];
    let _agents = members.map(|(host, network, flags)| {
        let state = scratch().join(format!("state-{}", host.name));
        run(Command::new("cp").arg("-R").args([fixture(&host.name).join("state"), state]));
        let agent = credential(network, &host.name).join(host, flags);
        let tunnel = of_kind(TUNNEL).find(|tunnel| tunnel["spec"]["identity"]["name"] == host.name).unwrap();
        for prefix in items(&tunnel["status"]["addresses"]) {
            let address: IpAddr = text(prefix).split('/').next().unwrap().parse().unwrap();
            assert!(host.tunnel_addresses().contains(&address), "{} has lost {address}", host.name);
        }
        agent
    });
    [web, db].into_iter().for_each(traffic::serve_pages);
    wait::until_eq(Ok("hello from web\n".to_owned()), || laptop.fetch("http://web.shop.vpc.internal/"));
    wait::until_eq(Ok("hello from db\n".to_owned()), || developer.fetch("http://db.corp.vpc.internal/"));
    // A TunnelNode's old token still enrols a new key, but the old `ca.crt` does not work without `trust.json`.
    let (second, ca_file) = (Host::new("second"), world.credential("shop").ca_file);
    Credential { ca_file, ..credential("corp", "developer") }.join(&second, &[]).process.terminate();
    credential("corp", "developer").start_agent(&second, &[]).process.wait_for_log("its certificate is not trusted");

    // Each object gets a new generation, so that its status shows when the manager has reconciled it.
    for (kind, patch) in
        [(NETWORK, json!({"dns": {"ndots": 2}})), (PROXY, json!({"shutdown": {"drainTimeout": "41s"}}))]
    {
        for name in of_kind(kind).map(|object| text(&object["metadata"]["name"])) {
            world.patch(kind, &name, json!({"spec": patch}));
            wait::until("a new status", || {
                let object = world.get(kind, &name);
                object["status"]["conditions"][0]["observedGeneration"] == object["metadata"]["generation"]
            });
        }
    }
    let lasting = [
        (SECRET, &["/data/token", "/data/id", "/data/ca.crt", "/data/ca.key", "/data/tls.crt"][..]),
        (NETWORK, &["/status/overlayCIDR", "/status/credentials"]),
        (SERVICE, &["/status/vips"]),
        (NODE, &["/status/credentials"]),
        (PROXY, &["/status/credentials"]),
        (CLAIM, &["/metadata/uid", "/spec"]),
    ];
    for (kind, fields) in lasting {
        for object in of_kind(kind) {
            let name = text(&object["metadata"]["name"]);
            let found = world.get(kind, &name);
            for (field, stored) in fields.iter().filter_map(|field| Some((field, object.pointer(field)?))) {
                assert!(
                    found.pointer(field).is_some_and(|found| keeps(found, stored)),
                    "{field} of {name} has changed"
                );
            }
        }
    }
    for role in [manager, relay] {
        assert_eq!(role.process.lines_with("cannot be read"), [""; 0]);
    }
}
