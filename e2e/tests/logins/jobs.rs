use std::fs;

use serde_json::json;

use super::{network_with, set_providers, start_agent, wait_for_status};
use crate::{
    harness::{
        api::{NETWORK, SESSION},
        host::Host,
        sandbox::{self, scratch},
        wait,
        world::World,
    },
    tests::revocation::{expect_reset, open_session},
};

const ISSUER: &str = "https://127.0.0.1:6444";

pub fn a_pod_of_another_cluster_joins_with_its_own_token() {
    let (world, _manager, _relay) = World::running();
    let (_neighbour, kubeconfig) = world.cluster.start_neighbour(6444, ISSUER);
    let there = |line: &str| {
        world.cluster.kubectl(&Vec::from_iter(["--kubeconfig", &kubeconfig].into_iter().chain(line.split(' '))))
    };
    there(
        "create clusterrolebinding oidc --clusterrole system:service-account-issuer-discovery --group system:unauthenticated",
    );
    there("create namespace ci");
    for account in ["deploy", "other"] {
        there(&format!("-n ci create serviceaccount {account}"));
    }
    there(r#"-n ci run job --image=a --overrides={"spec":{"serviceAccountName":"deploy"}}"#);
    let new_token = || {
        sandbox::write(
            "token",
            there("-n ci create token deploy --audience vpc --bound-object-kind Pod --bound-object-name job"),
        )
    };

    let rule = json!({"claims": {"kubernetes.io.namespace": "ci", "kubernetes.io.serviceaccount.name": "deploy"}, "labels": {"role": "ci"}});
    let ca = fs::read_to_string(scratch().join("api.crt")).unwrap();
    let mut entry = json!({"name": "staging", "issuer": ISSUER, "clientID": "vpc", "caBundle": ca, "rules": [rule]});
    let (red, link) = network_with(&world, json!([entry]), json!({}));
    world.cluster.plugin("invite red").expect(0, &["needs a token too", "--join vpc:// … --token-file FILE"]);
    let [web, job, stranger] = ["web", "job", "stranger"].map(Host::new);
    let (_web, agent) = (red.join(&web, &[]), start_agent(&job, &link, &["--token-file", &new_token()]));
    wait_for_status(&job, true, &["user system:serviceaccount:ci:deploy  11h5", "put a new token into"]);
    assert_eq!(world.tunnel_of("job")["metadata"]["labels"]["role"], "ci");
    let mut connection = open_session(&world, &job, &web);

    for (line, words) in [
        ("-n ci create token other --audience vpc", "matches the subject \"system:serviceaccount:ci:other\""),
        ("-n ci create token deploy", "spec.identityProviders that has its issuer, audience and keys"),
    ] {
        start_agent(&stranger, &link, &["--token-file", &sandbox::write("other.token", there(line))])
            .wait_for_log(words);
    }

    let quoted = sandbox::write("quoted.token", json!(there("-n ci create token other").trim()).to_string());
    start_agent(&stranger, &link, &["--token-file", &quoted]).wait_for_log("it has quotes or JSON around the token");

    // The kubelet replaces the file like this.
    new_token();
    wait::until_eq(2, || world.list(SESSION, "").len());
    assert_eq!(agent.lines_with("lost relay"), [""; 0]);
    (entry["keysURL"], entry["sessionDuration"]) = (json!(format!("{ISSUER}/openid/v1/jwks")), json!("10s"));
    set_providers(&world, json!([entry]));
    world.wait_for_condition(NETWORK, "red", "ProvidersReady", "True/KeysFetched");
    expect_reset(&mut connection);
    wait_for_status(&job, false, &["the session has ended", "its token is over 10s old"]);
    entry["sessionDuration"] = json!("1h");
    new_token();
    set_providers(&world, json!([entry]));
    wait::until_eq(3, || world.list(SESSION, "").len());
}
