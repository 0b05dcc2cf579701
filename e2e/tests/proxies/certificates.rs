//! Tests the certificates that the manager issues or asks for, and Envoy's trust in the manager.

use std::{collections::BTreeSet, process::Command, thread};

use rcgen::{CertificateParams, Issuer, KeyPair};
use serde_json::{Value, json};

use super::{Site, XDS, to};
use crate::harness::{
    api::{CRD, Kind, NAMESPACE, NETWORK, PROXY, SECRET},
    envoy::Mount,
    process::run,
    sandbox, wait,
    world::secret_text,
};

const CERTIFICATE: Kind = Kind::v1("cert-manager.io", "Certificate").within(NAMESPACE);

fn listener(port: u16, tls: Value, hosts: &[&str]) -> Value {
    json!({"port": port, "tls": tls, "routes": Vec::from_iter(hosts.iter().map(|host| json!({"host": host, "service": to("web")})))})
}

pub fn the_networks_ca_issues_and_renews_within_its_domains_and_cert_manager_is_asked_for_the_rest() {
    let site = Site::with_flags(json!({}), &["--certificate-lifetime=9s"]);
    let (world, page) = (&site.world, Ok("hello from web-1".to_owned()));
    world.cluster.plugin("ca red").expect(2, &["network red has no CA"]);
    world.patch(NETWORK, "red", json!({"spec": {"tls": {"domains": ["Example.com."]}}}));
    let print_ca = || world.cluster.plugin("ca red").expect(0, &["BEGIN CERTIFICATE"]).output;
    let (first, _backend) = (print_ca(), site.backend("web-1", "web"));
    let fetch =
        |host: &str, ca: &str| site.fetch(&format!("https://{host}/"), &["--cacert", &sandbox::write("ca.crt", ca)]);
    site.set_listeners(json!([listener(443, json!({}), &["wiki.example.com"])]));
    let _envoy = Mount::of(world, "door", "mount").run_script(&site.edge);
    wait::until_eq(page.clone(), || fetch("wiki.example.com", &first));

    // One connection serves requests for longer than a certificate lasts, while hosts come and go.
    let hosts =
        ["wiki.example.com", "*.dev.example.com", "shop.red.vpc.internal", "wiki.example.org", "a.blue.vpc.internal"];
    let mut lasting = Command::new("curl");
    lasting.args(["--disable", "--silent", "--fail", "--rate", "4/s", "--write-out", "%{num_connects}"]);
    lasting.args([
        "--connect-to",
        &format!("::{}:", site.edge.address),
        "--cacert",
        &sandbox::write("first.crt", &first),
    ]);
    let lasting = thread::spawn(move || run(lasting.arg("https://wiki.example.com/[1-44]")));
    site.set_listeners(json!([listener(443, json!({}), &hosts)]));
    let proxy = world.wait_for_condition(PROXY, "door", "HostsAccepted", "False/OutsideDomains");
    assert!(proxy["status"]["conditions"].to_string().contains("may not issue for a.blue.vpc.internal"), "{proxy}");
    for host in ["a.dev.example.com", "shop.red.vpc.internal"] {
        wait::until_eq(page.clone(), || fetch(host, &first));
    }
    hosts[3..]
        .iter()
        .for_each(|host| assert!(site.fetch(&format!("https://{host}/"), &["--insecure"]).is_err(), "{host}"));
    let mut serials = BTreeSet::new();
    wait::until("a renewal, and the end of the lasting connection", || {
        let flags = ["--cacert", &sandbox::write("ca.crt", &first), "--write-out", "%{certs}"];
        serials.insert(site.fetch("https://wiki.example.com/", &flags).unwrap());
        serials.len() > 1 && lasting.is_finished()
    });
    let transcript = lasting.join().unwrap().replace("hello from web-1\n", "");
    assert_eq!(transcript, format!("1{}", "0".repeat(43)));
    assert_eq!(print_ca(), first, "a route has changed the CA");

    // Not even the CA's key can vouch for another domain.
    let key = KeyPair::from_pem(&secret_text(&world.get(SECRET, "vpc-https-red"), "ca.key")).unwrap();
    let (issuer, key) = (Issuer::from_ca_cert_pem(&first, key).unwrap(), KeyPair::generate().unwrap());
    let forged = CertificateParams::new(["bank.test".to_owned()]).unwrap().signed_by(&key, &issuer).unwrap();
    let mut secret = json!({"stringData": {"tls.crt": forged.pem(), "tls.key": key.serialize_pem()}});
    secret["metadata"] = json!({"annotations": {"vpc.apoxy.dev/allow-networks": "red"}});
    world.create(SECRET, "forged", secret);
    let own = json!({"secretRef": {"namespace": NAMESPACE, "name": "forged"}});
    site.set_listeners(json!([listener(443, json!({}), &hosts[..4]), listener(8443, own, &["bank.test"])]));
    wait::until("the refusal", || fetch("bank.test:8443", &first).unwrap_err().contains("permitted subtree violation"));

    world.patch(NETWORK, "red", json!({"spec": {"tls": {"domains": ["example.com", "example.org"]}}}));
    let second = print_ca();
    wait::until_eq(page.clone(), || fetch("wiki.example.org", &second));
    assert_eq!([fetch("wiki.example.com", &first), fetch("wiki.example.com", &second)], [page.clone(), page]);
    world.wait_for_condition(PROXY, "door", "Ready", "True/ReplicasConnected");
    cert_manager_is_asked(&site);
}

/// cert-manager itself does not run here, so the test takes its part.
fn cert_manager_is_asked(site: &Site) {
    let (world, issuer) = (&site.world, json!({"name": "acme", "kind": "ClusterIssuer"}));
    site.set_listeners(json!([listener(9443, json!({"issuerRef": issuer}), &["shop.test"])]));
    let proxy = world.wait_for_condition(PROXY, "door", "Ready", "False/CertificatePending");
    assert!(proxy["status"]["conditions"].to_string().contains("needs cert-manager"), "{proxy}");
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
    let names = json!({"kind": "Certificate", "plural": "certificates"});
    world.create(
        CRD,
        "certificates.cert-manager.io",
        json!({"spec": {"group": "cert-manager.io", "scope": "Namespaced", "names": names, "versions": versions}}),
    );
    let name = "vpc-issued-door-9443";
    let spec = wait::until_some("the Certificate", || world.try_list(CERTIFICATE)?.pop())["spec"].take();
    assert_eq!(
        [&spec["secretName"], &spec["dnsNames"], &spec["issuerRef"]],
        [&json!(name), &json!(["shop.test"]), &issuer]
    );

    let pair = rcgen::generate_simple_self_signed(["shop.test".to_owned()]).unwrap();
    let data = json!({"tls.crt": pair.cert.pem(), "tls.key": pair.signing_key.serialize_pem()});
    world.create(SECRET, name, json!({"metadata": spec["secretTemplate"], "stringData": data}));
    world.patch(CERTIFICATE, name, json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
    world.wait_for_condition(PROXY, "door", "Ready", "True/ReplicasConnected");
    let ca = sandbox::write("issued.crt", pair.cert.pem());
    wait::until_eq(Ok("hello from web-1".to_owned()), || site.fetch("https://shop.test:9443/", &["--cacert", &ca]));
    let is_gone = || !world.exists(CERTIFICATE, name) && !world.exists(SECRET, name);
    site.set_listeners(json!([]));
    wait::until("their removal with the listener", is_gone);

    site.set_listeners(json!([listener(9443, json!({"issuerRef": issuer}), &["shop.test"])]));
    world.create(SECRET, name, json!({"metadata": spec["secretTemplate"], "stringData": data}));
    wait::until("the Certificate", || world.exists(CERTIFICATE, name));
    world.delete(PROXY, "door");
    wait::until("their removal with the Proxy", is_gone);
}

pub fn an_envoy_follows_a_new_ca_of_the_xds_server_without_a_restart() {
    let mut site = Site::new(json!({"listeners": [{"port": 8080, "routes": [{"service": to("web")}]}]}));
    let _backend = site.backend("web-1", "web");
    let _envoy = Mount::of(&site.world, "door", "a \"folder\"").run_script(&site.edge);
    site.wait_for_page("http://any:8080/", "web-1");

    let trusted = |site: &Site| secret_text(&site.world.get(SECRET, "vpc-proxy-door"), "xds-ca.json");
    let before = trusted(&site);
    site.world.delete(SECRET, "vpc-xds-tls");
    wait::until("another CA", || trusted(&site) != before);
    Mount::of(&site.world, "door", "a \"folder\"");
    site.roles[0].process.terminate();
    site.roles[0] = site.world.manager(&XDS);
    site.set_listeners(json!([{"port": 8081, "routes": [{"service": to("web")}]}]));
    site.wait_for_page("http://any:8081/", "web-1");
}
