//! Tests a managed Proxy against the chart on two nodes.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::TcpStream,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use jsonwebtoken::{Algorithm, DecodingKey, Validation, decode, jwk::JwkSet};
use serde_json::{Value, json};

use super::{CHART, DEMO, create_pod, helm, member, outside};
use crate::harness::{
    api::{Kind, NAMESPACE, NAMESPACES, NETWORK, POLICY, PROXY, RELAY, SERVICE, text},
    audit_log::wait_for_event,
    host::{GATEWAY, Host},
    identity_provider::IdentityProvider,
    lan,
    pods::{APP_IMAGE, ENVOY_IMAGE, POD, Pods},
    process::try_run,
    sandbox, wait,
    world::{Credential, http_get},
};

const DEPLOYMENT: Kind = Kind::v1("apps", "Deployment");
const ENVOYS: &str = "vpc.apoxy.dev/proxy=wiki";
const LAPTOP: &str = "laptop.member.demo.vpc.internal";

struct Stage<'a> {
    pods: &'a Pods,
    laptop: &'a Host,
    ca_file: String,
}

pub fn a_managed_proxy_serves_https_through_rollouts_names_its_callers_and_keeps_to_policy() {
    sandbox::tool("envoy");
    let pods = Pods::with_nodes(2);
    for (namespace, level) in [(NAMESPACE, "restricted"), (DEMO, "privileged")] {
        pods.create(
            NAMESPACES,
            namespace,
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}}),
        );
    }
    thread::scope(|scope| {
        scope.spawn(|| pods.load_envoy());
        helm(
            &pods,
            "install",
            CHART,
            &format!("relay.expose.type=NodePort,relay.replicas=1,manager.replicas=1,proxy.image={ENVOY_IMAGE}"),
        );
    });
    pods.cluster.kubectl(&["apply", "-f", "examples/more/https.yaml", "-f", "examples/service.yaml"]);
    pods.create(DEPLOYMENT.within(DEMO), "web", web());
    create_pod(&pods, DEMO, "client", member(json!({})));
    let relay =
        text(&pods.wait_for_condition(RELAY, "vpc-relay-0", "Ready", "True/LeaseRenewed")["spec"]["addresses"][0]);
    let ((laptop, _laptop), (vault, _vault)) = (outside(&pods, "laptop", &relay), outside(&pods, "vault", &relay));
    let ca_file = sandbox::write("ca.crt", pods.cluster.plugin("ca demo").expect(0, &[]).output);
    let stage = Stage { pods: &pods, laptop: &laptop, ca_file };
    pods.wait_for_condition(SERVICE, "web", "Ready", "True/EndpointsAvailable");
    pods.wait_for_condition(PROXY, "wiki", "Ready", "True/Serving");
    pods.assert_within(Duration::from_secs(2), "the first request after Ready", || {
        wait::until_eq(Ok("up\n".to_owned()), || stage.fetch(&laptop, "wiki.example.com/", &[]));
    });
    pods.wait_until_ready(DEMO, "client");
    assert_eq!(pods.exec(DEMO, "client", "curl", &["curl", "-sSk", "https://wiki.example.com/"]).unwrap(), "up\n");

    stage.fails_no_request("the rollouts", "wiki.example.com/cgi-bin/who", || {
        stage.roll_both_out(|| stage.the_app_and_the_log_learn_who_calls(&relay));
    });
    let nodes = BTreeSet::from_iter(stage.envoys().iter().map(|pod| text(&pod["spec"]["nodeName"])));
    assert_eq!(nodes.len(), 2, "the replicas are spread");
    stage.each_route_needs_a_policy_for_its_service(&vault);
    stage.a_route_moves_to_another_service(&relay);

    pods.delete(DEPLOYMENT.within(NAMESPACE), "vpc-proxy-wiki");
    wait::until("its repair", || pods.exists(DEPLOYMENT.within(NAMESPACE), "vpc-proxy-wiki"));
    pods.delete(PROXY, "wiki");
    wait::until("its objects to go", || {
        !pods.exists(DEPLOYMENT.within(NAMESPACE), "vpc-proxy-wiki") && !pods.exists(SERVICE, "wiki-proxy")
    });
}

/// Returns a Deployment whose page `who` is the token that it has been sent.
fn web() -> Value {
    let script = r#"cd /tmp && echo up > index.html && mkdir cgi-bin &&
        printf '#!/bin/sh\nhead -c ${CONTENT_LENGTH:-0} > /dev/null; printf "Content-Type: text/plain\\r\\n\\r\\n%%s" "$HTTP_X_VPC_IDENTITY"\n' > cgi-bin/who &&
        chmod +x cgi-bin/who && exec httpd -f -p 0.0.0.0:8080"#;
    let mut pod = member(json!({"containers": [{
        "name": "httpd", "image": APP_IMAGE, "command": ["sh", "-c", script],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
        "lifecycle": {"preStop": {"sleep": {"seconds": 4}}},
    }]}));
    pod["metadata"]["labels"]["app"] = json!("web");
    json!({"spec": {"selector": {"matchLabels": {"app": "web"}}, "minReadySeconds": 1, "template": pod}})
}

impl Stage<'_> {
    fn fetch(&self, from: &Host, address: &str, flags: &[&str]) -> Result<String, String> {
        let mut curl = from.command("curl");
        curl.args(["--disable", "--silent", "--show-error", "--fail", "--max-time", "10", "--cacert", &self.ca_file]);
        try_run(curl.args(flags).arg(format!("https://{address}")))
    }

    fn fails_no_request(&self, occasion: &str, address: &str, work: impl FnOnce() + Send) {
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            let requests = scope.spawn(|| {
                // Envoy retries no POST that a server may have seen.
                let request =
                    || (self.fetch(self.laptop, address, &["-dx"]), thread::sleep(Duration::from_millis(100))).0;
                Vec::from_iter(std::iter::repeat_with(request).take_while(|_| !is_done.load(Relaxed)))
            });
            let outcome = scope.spawn(work).join();
            is_done.store(true, Relaxed);
            let (requests, ()) = (requests.join().unwrap(), outcome.unwrap());
            let failures = Vec::from_iter(requests.iter().filter_map(|outcome| outcome.as_ref().err()));
            println!("{} of {} requests failed in {occasion}", failures.len(), requests.len());
            assert!(failures.is_empty() && !requests.is_empty(), "{occasion}: {failures:?}");
        });
    }

    /// The new service's other member refuses connections, and the old service is no backend afterwards.
    fn a_route_moves_to_another_service(&self, relay: &str) {
        let (pods, broken) = (self.pods, Host::new("broken"));
        let _agent = pods.credential("demo").join(&broken, &["--relay", relay, "--label=app=vault"]);
        pods.service("next", "demo", "vault");
        pods.patch(POLICY, "laptop", json!({"spec": {"to": [{"service": "web"}, {"service": "next"}]}}));
        wait::until_eq(json!(2), || pods.get(SERVICE, "next")["status"]["endpointCount"].take());
        let routes = json!([{"host": "wiki.example.com", "service": {"name": "next", "port": 80}}]);
        self.fails_no_request("a change of a route", "wiki.example.com/cgi-bin/who", || {
            pods.patch(PROXY, "wiki", json!({"spec": {"listeners": [{"port": 443, "tls": {}, "routes": routes}]}}));
            let is_new = || self.fetch(self.laptop, "wiki.example.com/", &[]).unwrap() == "hello from vault\n";
            wait::until("the new service", || (0..10).all(|_| is_new()));
        });
    }

    fn envoys(&self) -> Vec<Value> {
        self.pods.list(POD.within(NAMESPACE), ENVOYS)
    }

    #[track_caller]
    fn wait_for_log(&self, fields: Value) {
        wait::until(&format!("{fields} in an access log"), || {
            let logs = self
                .envoys()
                .into_iter()
                .filter_map(|pod| self.pods.logs(NAMESPACE, &text(&pod["metadata"]["name"]), "envoy").ok());
            let has_all = |line: Value| fields.as_object().unwrap().iter().all(|(key, value)| line[key] == *value);
            logs.collect::<String>().lines().filter_map(|line| serde_json::from_str(line).ok()).any(has_all)
        });
    }

    /// Replaces the pods of the app and of the Proxy, and does `meanwhile` while the old ones drain.
    fn roll_both_out(&self, meanwhile: impl FnOnce()) {
        let pods = self.pods;
        let all = || {
            [self.envoys(), pods.list(POD.within(DEMO), "app=web")]
                .concat()
                .into_iter()
                .map(|pod| text(&pod["metadata"]["name"]))
        };
        let old = Vec::from_iter(all());
        pods.cluster.kubectl(&["-n", DEMO, "rollout", "restart", "deployment/web"]);
        pods.cluster.kubectl(&["-n", NAMESPACE, "rollout", "restart", "deployment/vpc-proxy-wiki"]);
        meanwhile();
        wait::until("the old pods to go", || all().all(|name| !old.contains(&name)));
    }

    fn the_app_and_the_log_learn_who_calls(&self, relay: &str) {
        let manager = self.pods.list(POD.within(NAMESPACE), "app.kubernetes.io/component=manager").remove(0);
        let jwks = http_get(&format!("{}:8444", text(&manager["status"]["podIP"])), "/proxies/wiki/jwks.json").unwrap();
        let jwks: JwkSet = serde_json::from_str(jwks.strip_prefix("200 ").unwrap()).unwrap();
        vpc_oidc::signatures::install();
        let claims_of = |host: &Host| {
            let forged = [
                "-HX-VPC-Identity: a",
                "-HX-VPC-Identity: b",
                "-HX_VPC_IDENTITY: c",
                "-HX-VPC-Connection: d",
                "-HConnection: x-vpc-identity",
                "--http1.1",
            ];
            let token =
                wait::until_some("a token", || self.fetch(host, "WIKI.example.com:443/cgi-bin/who", &forged).ok());
            let mut validation = Validation::new(Algorithm::ES256);
            validation.set_audience(&["wiki.example.com"]);
            validation.set_issuer(&["vpc-proxy-wiki"]);
            decode::<Value>(&token, &DecodingKey::from_jwk(&jwks.keys[0]).unwrap(), &validation).unwrap().claims
        };
        let claims = claims_of(self.laptop);
        assert_eq!((&claims["sub"], &claims["user"]), (&json!(LAPTOP), &Value::Null));
        assert_eq!(claims["exp"].as_i64(), claims["iat"].as_i64().map(|issued| issued + 60));

        let (provider, person) = (IdentityProvider::start_at(&GATEWAY.to_string(), 9443), Host::new("person"));
        self.pods.patch(NETWORK, "demo", json!({"spec": {"identityProviders": [provider.entry(json!({}))]}}));
        self.pods.wait_for_condition(NETWORK, "demo", "ProvidersReady", "True/KeysFetched");
        let token_file = sandbox::write("person.token", provider.token(json!({})));
        let _agent = Credential { token_file, ..self.pods.credential("demo") }.join(&person, &["--relay", relay]);
        let (claims, user) = (claims_of(&person), self.pods.tunnel_of("person")["spec"]["identity"]["user"].take());
        assert!(user.is_string() && claims["user"] == user && text(&claims["sub"]).starts_with("person."), "{claims}");
        self.wait_for_log(json!({"member": claims["sub"], "user": user, "code": 200}));
    }

    fn each_route_needs_a_policy_for_its_service(&self, vault: &Host) {
        let (pods, laptop) = (self.pods, self.laptop);
        pods.service("vault", "demo", "vault");
        lan::tell_source(vault, 7);
        let routes = json!([
            {"host": "wiki.example.com", "service": {"name": "web", "port": 8080}},
            {"host": "vault.wiki.example.com", "service": {"name": "vault", "port": 80}},
        ]);
        let echo = json!({"port": 7000, "service": {"name": "vault", "port": 7}});
        let listeners = json!([{"port": 443, "tls": {}, "routes": routes}, {"port": 80, "routes": routes}, echo]);
        pods.patch(PROXY, "wiki", json!({"spec": {"listeners": listeners}}));
        let allow = |services: &[&str]| {
            let to = Vec::from_iter(services.iter().map(|name| json!({"service": name})));
            let spec = json!({"networkRef": {"name": "demo"}, "from": [{"selector": {"matchLabels": {"app": "laptop"}}}], "to": to});
            pods.apply_with_retry(POLICY, "laptop", Some(&spec));
        };
        allow(&["web", "vault"]);
        let token = json!({"allowedLabels": {"app": ["laptop", "vault"]}});
        pods.patch(
            NETWORK,
            "demo",
            json!({"spec": {"defaultAction": "Deny", "networkToken": token, "flowLogs": {"enabled": true}}}),
        );
        wait::until_eq(None, || vault.look_up("wiki.example.com"));
        wait::until_eq(Ok("hello from vault\n".to_owned()), || self.fetch(laptop, "vault.wiki.example.com/", &[]));
        let proxy = laptop.look_up("wiki.example.com").unwrap();
        let has_echo = || lan::source_seen(laptop, (proxy, 7000), Duration::from_secs(1)).is_ok();
        wait::until("the TCP listener", has_echo);
        self.wait_for_log(json!({"member": LAPTOP, "port": 7000}));
        let mut lasting = ["wiki.example.com", "vault.wiki.example.com"].map(|host| {
            let mut stream = wait::until_some("the port 80", || laptop.enter(|| TcpStream::connect((proxy, 80))).ok());
            write!(stream, "HEAD / HTTP/1.1\r\nHost: {host}\r\n\r\n").unwrap();
            let mut answer = [0; 1024];
            assert!(stream.read(&mut answer).is_ok() && answer.starts_with(b"HTTP/1.1 200"));
            stream.set_nonblocking(true).map(|()| stream).unwrap()
        });
        let is_open = |stream: &mut TcpStream| {
            stream.read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        };

        allow(&["web"]);
        pods.assert_within(Duration::from_secs(2), "a change of policy", || {
            wait::until("its connection to end", || !is_open(&mut lasting[1]));
        });
        // The other replica may learn of it a moment later.
        wait::until("the refusals", || {
            !has_echo() && (0..6).all(|_| self.fetch(laptop, "vault.wiki.example.com/", &[]).is_err())
        });
        let disguised =
            self.fetch(laptop, "wiki.example.com/", &["-HHost: vault.wiki.example.com", "-HX-VPC-Backend: web:8080"]);
        assert!(disguised.unwrap_err().contains("403") && is_open(&mut lasting[0]));
        assert_eq!(self.fetch(laptop, "wiki.example.com/", &[]).unwrap(), "up\n");
        self.wait_for_log(json!({"member": LAPTOP, "code": 403}));
        let (from, via) = (json!({"labels": {"app": "laptop"}}), json!([{"labels": {"vpc.apoxy.dev/proxy": "wiki"}}]));
        for (service, port, verdict, policies) in
            [("web", 8080, "allowed", json!(["laptop"])), ("vault", 80, "denied", json!([]))]
        {
            let flow = json!({"from": from, "via": via, "services": [service], "to": {"port": port}, "verdict": verdict, "policies": policies});
            wait_for_event(|| pods.logs(NAMESPACE, "vpc-relay-0", "relay").unwrap(), flow);
        }
        let tcp_listener =
            json!({"from": from, "via": via, "services": ["vault"], "to": {"port": 7}, "verdict": "allowed"});
        wait_for_event(|| pods.logs(NAMESPACE, "vpc-relay-0", "relay").unwrap(), tcp_listener);
        pods.cluster.plugin("can-reach laptop wiki.example.com:443").expect(0, &["laptop"]);
        pods.cluster
            .plugin("can-reach laptop vault.wiki.example.com:443")
            .expect(1, &["the service vault:80, which no VPCPolicy"]);
        for pod in self.envoys() {
            let listener = format!("{}:8443", text(&pod["status"]["podIP"]));
            assert!(TcpStream::connect(listener).is_err(), "the cluster's pods must not get around the sidecar");
        }
    }
}
