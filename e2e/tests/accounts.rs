//! Tests joining with a ServiceAccount's token. The pods here are only API objects, and `pods` tests running ones.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    api::{Kind, NETWORK, TUNNEL},
    host::Host,
    member::Member,
    sandbox, traffic, wait,
    world::{Credential, World},
};

pub const POD: Kind = Kind::v1("", "Pod").within("default");

fn token_of(world: &World, flags: &[&str]) -> String {
    world.cluster.kubectl(&[&["create", "token", "web"], flags].concat()).trim().to_owned()
}

pub fn token_of_new_pod(world: &World, name: &str, audience: &str) -> String {
    world.create(
        POD,
        name,
        json!({"spec": {"serviceAccountName": "web", "containers": [{"name": "a", "image": "a"}]}}),
    );
    token_of(world, &["--audience", audience, "--bound-object-kind=Pod", "--bound-object-name", name])
}

pub fn a_pods_token_admits_it_within_its_entry_until_the_entry_or_the_pod_goes() {
    let world = World::start();
    let (_manager, relay) = (world.manager(&[]), world.relay("relay-1", &["--token-review-interval=200ms"]));
    world.cluster.kubectl(&["create", "serviceaccount", "web"]);
    let entry =
        json!({"namespace": "default", "name": "web", "labels": {"team": "shop"}, "allowedLabels": {"app": ["*"]}});
    let red = world.network("red", json!({"serviceAccounts": [entry]}));

    for (token, problem) in [
        (token_of_new_pod(&world, "other", "example.com"), "is not valid"),
        (token_of(&world, &["--audience=vpc.apoxy.dev"]), "is bound to no pod"),
        (red.token.clone(), "is not valid"),
    ] {
        let mut member = Member::connect(&red, "m", 1);
        member.request["credential"] = json!({"kind": "ServiceAccount", "token": token});
        let (reason, message) = member.join().unwrap_err();
        assert!(reason == "BadCredential" && message.contains(problem), "{reason}: {message}");
    }

    let token_file = sandbox::write("pod.token", token_of_new_pod(&world, "web.1", "vpc.apoxy.dev"));
    let labels = sandbox::write("pod.labels", "app=\"web\"\nsecret=\"yes\"\nvpc.apoxy.dev/network=\"red\"");
    let (pod, host) = (Credential { token_file, ..red.clone() }, Host::new("claims-another-name"));
    let agent = pod.start_agent(&host, &["--pod-labels-file", &labels]).ready();
    let tunnel = world.tunnel_of("web.1");
    let uid = &world.get(POD, "web.1")["metadata"]["uid"];
    assert_eq!(tunnel["spec"]["identity"], json!({"kind": "ServiceAccount", "issuer": "default/web", "name": "web.1"}));
    assert_eq!(tunnel["spec"]["podRef"], json!({"namespace": "default", "name": "web.1", "uid": uid}));
    assert_eq!(world.names(TUNNEL, "app=web,team=shop,!secret").len(), 1);
    let address = world.addresses_of("web.1")[1];
    assert_eq!(traffic::resolve(&host, "web.1.default.pod.red.vpc.internal"), Ok(vec![address]));

    sandbox::write("pod.labels", "app=\"shop\"");
    wait::until_eq(1, || world.names(TUNNEL, "app=shop").len());
    assert_eq!(world.addresses_of("web.1")[1], address);

    world.cluster.api_server.signal(Signal::SIGSTOP);
    relay.wait_for_metric(r#"vpc_relay_token_reviews_total{result="error"}"#, 1);
    assert_eq!(relay.metric("vpc_relay_members"), 1, "an outage of the API is no revocation");
    world.cluster.api_server.signal(Signal::SIGCONT);

    world.patch(NETWORK, "red", json!({"spec": {"serviceAccounts": [{"namespace": "default", "name": "db"}]}}));
    agent.process.wait_for_log("ServiceAccount default/web may not join network red");
    wait::until_eq(0, || world.names(TUNNEL, "").len());
    world.patch(NETWORK, "red", json!({"spec": {"serviceAccounts": [{"namespace": "default"}]}}));
    world.tunnel_of("web.1");

    world.delete(POD, "web.1");
    agent.process.wait_for_log("the ServiceAccount token is not valid");
    wait::until_eq(0, || world.names(TUNNEL, "").len());
}
