//! Asks the log of the chart's relay the first question of an audit.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{CHART, create_pod, helm, member};
use crate::harness::{
    api::{DEVICE, NAMESPACE, NETWORK, POLICY, RELAY, SERVICE, text},
    audit_log::{events_in, fits},
    host::{GATEWAY, Host},
    identity_provider::IdentityProvider,
    pods::{APP_IMAGE, POD, Pods},
    sandbox, wait,
    world::Credential,
};

pub fn the_log_alone_says_which_person_pod_and_device_connected_to_the_database() {
    let (pods, provider) = (Pods::start(), IdentityProvider::start_at(&GATEWAY.to_string(), 9443));
    let values =
        "relay.expose.type=NodePort,relay.replicas=1,manager.replicas=1,devices.enabled=true,devices.replicas=1";
    helm(&pods, "install", CHART, values);
    let network = pods.network(
        "demo",
        json!({
            "defaultAction": "Deny", "flowLogs": {"enabled": true}, "identityProviders": [provider.entry(json!({}))],
            "serviceAccounts": [{"namespace": "default", "allowedLabels": {"app": ["db"]}}],
        }),
    );
    let (demo, ports) = (json!({"name": "demo"}), json!([{"port": 5432, "targetPort": 8080}]));
    pods.create(
        SERVICE,
        "db",
        json!({"spec": {"networkRef": demo, "selector": {"matchLabels": {"app": "db"}}, "ports": ports}}),
    );
    pods.create(
        POLICY,
        "to-db",
        json!({"spec": {"networkRef": demo, "from": [{"selector": {}}], "to": [{"service": "db"}]}}),
    );
    let serve = "cd /tmp && echo rows > index.html && exec httpd -f -p 8080";
    let mut db = member(json!({"containers": [{"name": "app", "image": APP_IMAGE, "command": ["sh", "-c", serve]}]}));
    db["metadata"]["labels"]["app"] = json!("db");
    create_pod(&pods, "default", "db", db);
    create_pod(&pods, "default", "report", member(json!({})));

    let relay =
        text(&pods.wait_for_condition(RELAY, "vpc-relay-0", "Ready", "True/LeaseRenewed")["spec"]["addresses"][0]);
    let ([laptop, phone], url, rows) =
        (["laptop", "phone"].map(Host::new), "http://db.demo.vpc.internal:5432/", Ok("rows\n".to_owned()));
    pods.wait_for_condition(NETWORK, "demo", "ProvidersReady", "True/KeysFetched");
    let token_file = sandbox::write("person.token", provider.token(json!({})));
    let mut person = Credential { token_file, ..network }.join(&laptop, &["--relay", &relay, "--name=admin"]);
    phone.install_wireguard();
    phone.wg_quick_up(&pods.cluster.add_device("phone --network demo"));
    // Each leaves at once, before its connection can have been reported.
    wait::until_eq(rows.clone(), || laptop.fetch(url));
    person.process.kill();
    wait::until_eq(rows.clone(), || phone.fetch(url));
    pods.delete(DEVICE, "phone");
    wait::until_eq(rows, || pods.exec("default", "report", "curl", &["curl", "-fsS", "-m", "10", url]));
    pods.delete(POD.within("default"), "report");

    let question =
        json!({"event": "flow", "verdict": "allowed", "services": ["db"], "policies": ["to-db"], "verified": true});
    let who = |event: Value| {
        let identity = &event["from"]["identity"];
        let name = [&identity["user"], &identity["pod"], &identity["credential"]["name"]]
            .into_iter()
            .find(|it| it.is_string());
        format!("{} {}", text(&identity["credential"]["kind"]), name.map(text).unwrap_or_default())
    };
    let answer = ["IdentityProvider dave@example.com", "ServiceAccount default/report", "VPCDevice phone"];
    wait::until_eq(BTreeSet::from(answer.map(str::to_owned)), || {
        let log =
            pods.cluster.kubectl(&["-n", NAMESPACE, "logs", "-l", "app.kubernetes.io/component=relay", "--tail=-1"]);
        BTreeSet::from_iter(events_in(&log).filter(|event| fits(event, &question)).map(who))
    });
    pods.cluster
        .plugin("flows --to db")
        .expect(0, &["dave@example.com → service db (pod default/db)", "device phone →"]);
}
