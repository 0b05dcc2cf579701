//! Tests that deleting a certificate's Secret revokes the certificate.

use std::process::Command;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use x509_parser::pem::Pem;

use crate::harness::{
    api::{Kind, NAMESPACE, NAMESPACES, NETWORK, PROXY, SECRET, text},
    conversation::Conversation,
    host::Host,
    process::try_run,
    sandbox, wait,
    world::{Credential, RELAY_ADDRESS, Role, World, secret_text, start_relay},
};

/// Secrets in another namespace. A relay that reads its Secret there keeps the old certificate and key, like somebody
/// who has copied them.
const COPY: Kind = Kind::v1("", "Secret").within("copy");
const TO_HOLDER: &str = "--relay=192.0.2.1:6083";
const ADMITTED: &str = r#"vpc_relay_joins_total{result="Admitted"}"#;

/// Deletes the Secret, and returns the one that the manager creates in its place.
fn replace(world: &World, name: &str) -> Value {
    world.delete(SECRET, name);
    wait::until_some("a new Secret", || Some(world.get(SECRET, name)).filter(Value::is_object))
}

/// Returns the status code, if any, that a client with this Secret's certificate gets from `relay-1`.
fn ask_as_relay(secret: &Value) -> String {
    let [certificate, key] = ["tls.crt", "tls.key"].map(|key| sandbox::write(key, secret_text(secret, key)));
    let mut curl = Command::new("curl");
    curl.args(["--disable", "--silent", "--insecure", "--output", "/dev/null", "--write-out", "%{http_code}"]);
    curl.args(["--cert", &certificate, "--key", &key, &format!("https://{RELAY_ADDRESS}/discovery/local")]);
    try_run(&mut curl).unwrap_or_default()
}

pub fn after_a_deletion_neither_relays_nor_told_agents_accept_the_old_certificate_or_ca() {
    let world = World::start();
    let (_manager, relay) = (world.manager(&[]), world.relay("relay-1", &["--network-selector=!far"]));
    let far = world.relay("relay-2", &["--network-selector=far", "--listen=:6082", "--advertise=192.0.2.1:6082"]);
    let mut leaked = world.get(SECRET, "vpc-relay-tls");
    world.create(NAMESPACES, "copy", json!({}));
    world.create(COPY, "vpc-relay-tls", json!({"data": leaked["data"]}));
    let flags = ["--namespace=copy", "--lease-namespace", NAMESPACE, "--network-selector=!far", "--listen=:6083"];
    let flags = [&flags[..], &["--advertise=192.0.2.1:6083"]].concat();
    let holder = start_relay(&world.cluster.kubeconfig, "holder", &flags).ready();

    let red = world.network("red", json!({}));
    world.create(NETWORK, "blue", json!({"metadata": {"labels": {"far": "yes"}}}));
    let [a, b, proxied, offline] = ["a", "b", "proxied", "offline"].map(Host::new);
    // `b` uses the relay that keeps the old key, so it can learn of the revocation only on its standby connection.
    let mut agents = [red.join(&a, &[]), red.join(&b, &[TO_HOLDER])];
    let behind_proxy = world.credential("blue").join(&proxied, &[]);
    let conversation = Conversation::start(&a, &b, world.addresses_of("b")[1]);

    let links = || [&relay, &far, &holder].map(|relay| relay.metric(r#"vpc_relay_peers{state="connected"}"#));
    let members = || [&relay, &far, &holder].map(|relay| relay.metric("vpc_relay_members"));
    let holder_is_trusted = |leaked: &Value| {
        wait::until_eq(([2, 2, 2], [2, 1, 2]), || (links(), members()));
        assert_eq!(ask_as_relay(leaked), "200");
    };
    let revoke = |secrets: &[&str]| {
        let joins = || [&relay, &far].map(|relay| relay.metric(ADMITTED));
        for secret in secrets {
            let before = joins();
            replace(&world, secret);
            if secrets.last() == Some(secret) {
                wait::until("all to join again", || joins()[0] >= before[0] + 2 && joins()[1] > before[1]);
            }
        }
        wait::until_eq(([1, 1, 0], [2, 1, 0]), || (links(), members()));
        conversation.wait_for_rounds(5);
        wait::until_eq(1, || behind_proxy.metric("vpc_agent_connected"));
    };
    let refuses_holder_after_restart = |agent: &mut Role, credential: &Credential, why: &str| {
        let admitted = holder.metric(ADMITTED);
        agent.process.kill();
        *agent = credential.start_agent(&b, &[TO_HOLDER]);
        agent.process.wait_for_log(why);
        assert_eq!(holder.metric(ADMITTED), admitted);
        agent.process.kill();
        *agent = credential.join(&b, &[]);
        conversation.wait_for_rounds(5);
    };

    holder_is_trusted(&leaked);
    revoke(&["vpc-relay-tls"]);
    assert_eq!(ask_as_relay(&leaked), "403");
    refuses_holder_after_restart(&mut agents[1], &red, "its certificate is revoked");
    // A machine that was offline throughout can still join, and then learns of the revocation.
    let mut late = red.join(&offline, &[]);
    late.process.wait_for_log("its certificate is revoked");
    late.process.terminate();

    leaked = world.get(SECRET, "vpc-relay-tls");
    world.patch(COPY, "vpc-relay-tls", json!({"data": leaked["data"]}));
    holder_is_trusted(&leaked);
    revoke(&["vpc-ca"]);
    assert_eq!(ask_as_relay(&leaked), "");
    let both = format!("{}{}", red.ca, secret_text(&world.get(SECRET, "vpc-trust"), "ca.crt"));
    for ca in [&red.ca, &both] {
        let rewritten =
            Credential { ca_file: sandbox::write("rewritten.crt", format!("# Again\n{ca}")), ..red.clone() };
        refuses_holder_after_restart(&mut agents[1], &rewritten, "its certificate is not trusted");
    }

    // The new CA must not arrive while agents are reconnecting.
    revoke(&["vpc-relay-tls", "vpc-ca"]);
    wait::until_eq("200", || ask_as_relay(&world.get(SECRET, "vpc-relay-tls")));
}

fn is_signed(certificate: &str, bundle: &str) -> bool {
    let blocks = |pem: &str| Pem::iter_from_buffer(pem.as_bytes()).map(Result::unwrap).collect::<Vec<_>>();
    let own = blocks(certificate).remove(0);
    let has_signed = |ca: &Pem| own.parse_x509().unwrap().verify_signature(Some(ca.parse_x509().unwrap().public_key()));
    blocks(bundle).iter().any(|ca| has_signed(ca).is_ok())
}

pub fn after_a_deletion_envoys_files_and_the_api_server_no_longer_trust_the_old_certificate() {
    const WEBHOOKS: Kind = Kind::v1("admissionregistration.k8s.io", "MutatingWebhookConfiguration");
    let world = World::start();
    let _manager = world.manager(&["--sidecar-image=unused", "--webhook-addr=:9443", "--xds-addr=:18000"]);
    let red = world.network("red", json!({}));
    world.create(PROXY, "door", json!({"spec": {"networkRef": {"name": "red"}, "provider": "unmanaged"}}));
    wait::until("its credential", || world.exists(SECRET, "vpc-proxy-door"));
    let of_envoy = || secret_text(&world.get(SECRET, "vpc-proxy-door"), "ca.crt");
    let of_api_server = || {
        let bundle = text(&world.get(WEBHOOKS, "vpc-sidecar")["webhooks"][0]["clientConfig"]["caBundle"]);
        String::from_utf8(BASE64_STANDARD.decode(bundle).unwrap()).unwrap()
    };
    let cases: [(_, _, &dyn Fn() -> String); 2] = [
        ("vpc-xds-tls", "xds.vpc.internal:18000", &of_envoy),
        ("vpc-webhook-tls", "vpc-manager.vpc-system.svc:9443", &of_api_server),
    ];
    for (secret, server, bundle) in cases {
        let leaked = secret_text(&world.get(SECRET, secret), "tls.crt");
        assert!(is_signed(&leaked, &bundle()));
        let current = secret_text(&replace(&world, secret), "tls.crt");
        wait::until_eq([false, true], || [&leaked, &current].map(|certificate| is_signed(certificate, &bundle())));
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--show-error", "--connect-to", "::127.0.0.1:", "--cacert"]);
        curl.args([sandbox::write("bundle.crt", bundle()), format!("https://{server}/")]);
        wait::until_eq(None, || try_run(&mut curl).err());
    }
    assert_eq!(world.credential("red").ca, red.ca, "agents are not concerned");
}
