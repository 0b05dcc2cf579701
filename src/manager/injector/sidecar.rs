//! Adds the agent to a pod's manifest as a sidecar. It does no I/O.

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};
use vpc_command_line::{
    ports::{Exposure, Forward},
    state_home,
};
use vpc_protocol::control::AUDIENCE;
use vpc_types::{
    address::parse_route,
    labels,
    names::{parse_dns_label, parse_dns_name},
};

use super::{
    pod::{annotation, containers, items, list},
    resources::{self, Setting},
};

const MODE: &str = "vpc.apoxy.dev/mode";
const EXPOSE: &str = "vpc.apoxy.dev/expose";
const FORWARD: &str = "vpc.apoxy.dev/forward";
const ACCEPT_ROUTES: &str = "vpc.apoxy.dev/accept-routes";
const EXIT_NODE: &str = "vpc.apoxy.dev/exit-node";
const CLUSTER_CIDR: &str = "vpc.apoxy.dev/cluster-cidr";
/// The annotation that carries the CA bundle. A pod cannot mount a Secret of another namespace, and the certificates
/// are public.
const CA_BUNDLE: &str = "vpc.apoxy.dev/ca-bundle";

const CONTAINER: &str = "vpc-agent";
const CREDENTIAL_VOLUME: &str = "vpc-credential";
const STATE_VOLUME: &str = "vpc-state";
const ADMIN_PORT: u16 = 6082;
const PROXY_PORT: u16 = 6083;
/// The UID of the image's default user.
const NONROOT: u32 = 65532;

pub struct Template {
    pub image: String,
    pub relays: Vec<String>,
    pub patch: Value,
    pub privileged: bool,
}

impl Template {
    /// Returns the pod with the sidecar, and warnings for its author. It is idempotent. `ranges` are the entries of the
    /// namespace's LimitRanges.
    pub fn inject(
        &self,
        pod: &Value,
        network: &str,
        bundle: &str,
        ranges: &[Value],
    ) -> anyhow::Result<(Value, Vec<String>)> {
        ensure!(has_shape_of_pod(pod), "it is not a pod");
        parse_dns_label(network).with_context(|| format!("the label {} must name a VPCNetwork", labels::NETWORK))?;
        ensure!(
            pod["spec"]["hostNetwork"] != true,
            "a pod with hostNetwork would put its whole node on network {network}: remove the label {}, or hostNetwork",
            labels::NETWORK
        );
        let is_userspace = match annotation(pod, MODE) {
            None | Some("tun") => false,
            Some("userspace") => true,
            Some(other) => bail!("the annotation {MODE} is {other:?}: write tun or userspace"),
        };
        let (mut pod, mut warnings) = (pod.clone(), unknown_annotations(pod));
        ensure!(
            items(&pod["spec"]["containers"]).iter().all(|container| container["name"] != CONTAINER),
            "the pod has a container named {CONTAINER} already: rename it, or remove the label {}",
            labels::NETWORK
        );
        let first = list(&mut pod["spec"]["initContainers"]);
        let earlier =
            first.iter().position(|container| container["name"] == CONTAINER).map(|place| first.remove(place));
        let taken = [ADMIN_PORT].into_iter().chain(is_userspace.then_some(PROXY_PORT));
        for port in taken {
            ensure!(ports(&pod).all(|own| own["containerPort"] != port), "the agent needs port {port}: use another");
        }

        let mut agent = self.container(network);
        let (arguments, security) = if is_userspace {
            for key in ["initContainers", "containers"] {
                warnings.extend(list(&mut pod["spec"][key]).iter_mut().filter_map(use_proxy));
            }
            (userspace_arguments(&pod)?, restricted(&pod))
        } else {
            let unused = [EXPOSE, FORWARD].into_iter().filter(|key| annotation(&pod, key).is_some());
            warnings.extend(unused.map(|key| format!("{key} has no effect without {MODE}: userspace")));
            // DNS is on loopback, so that its address never changes for programs that read /etc/resolv.conf only once.
            (vec!["--edit-resolv-conf".to_owned(), "--dns-addr=127.0.0.153:53".to_owned()], self.network_admin())
        };
        list(&mut agent["args"]).extend(arguments.into_iter().chain(routing_arguments(&pod)?).map(Value::from));
        if annotation(&pod, CLUSTER_CIDR).is_some() && annotation(&pod, EXIT_NODE).is_none() {
            warnings.push(format!("{CLUSTER_CIDR} has no effect without {EXIT_NODE}"));
        }
        agent["securityContext"] = security;
        json_patch::merge(&mut agent, &self.patch);
        warnings.extend(Setting { pod: &pod, ranges, is_userspace }.fit(&mut agent["resources"])?);
        let node = json!({"name": "VPC_NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}});
        list(&mut agent["env"]).push(node);

        // An existing sidecar is kept, since other admission plugins may have changed its limits, user or registry.
        list(&mut pod["spec"]["initContainers"]).insert(0, earlier.unwrap_or(agent));
        if !matches!(pod["spec"]["dnsPolicy"].as_str(), None | Some("ClusterFirst" | "ClusterFirstWithHostNet")) {
            warnings.push(format!("with this dnsPolicy, make sure that the pod resolves {}", self.relays.join(" or ")));
        }
        let volumes = list(&mut pod["spec"]["volumes"]);
        volumes.retain(|volume| volume["name"] != CREDENTIAL_VOLUME && volume["name"] != STATE_VOLUME);
        // The volume is in memory, because an emptyDir on disk would stop Cluster Autoscaler from removing the node.
        let state = json!({"name": STATE_VOLUME, "emptyDir": {"medium": "Memory", "sizeLimit": "4Mi"}});
        volumes.extend([credential_volume(), state]);
        pod["metadata"]["annotations"][CA_BUNDLE] = json!(bundle);
        Ok((pod, warnings))
    }

    /// Returns the agent's container. It has no readiness probe, because trouble with a relay must not remove the pod
    /// from its Kubernetes Services.
    fn container(&self, network: &str) -> Value {
        json!({
            "name": CONTAINER,
            "image": self.image,
            "restartPolicy": "Always",
            "command": ["vpc-dataplane", "agent"],
            "args": [
                format!("--network={network}"),
                format!("--relay={}", self.relays.join(",")),
                "--token-file=/run/vpc/credential/token",
                "--ca-file=/run/vpc/credential/ca.crt",
                "--pod-labels-file=/run/vpc/credential/labels",
                format!("--state-dir={}", state_home::SIDECAR),
                format!("--admin-addr=:{ADMIN_PORT}"),
            ],
            "ports": [{"name": "vpc-metrics", "containerPort": ADMIN_PORT}],
            "volumeMounts": [
                {"name": CREDENTIAL_VOLUME, "mountPath": "/run/vpc/credential", "readOnly": true},
                {"name": STATE_VOLUME, "mountPath": state_home::SIDECAR},
            ],
            "startupProbe": {
                "exec": {"command": ["vpc-dataplane", "ready", "--wait=5s", format!("127.0.0.1:{ADMIN_PORT}")]},
                "periodSeconds": 1,
                "timeoutSeconds": 15,
                // The agent retries by itself, so a restart would fix nothing and only add the kubelet's back-off.
                "failureThreshold": 1_000_000,
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
        })
    }

    /// Returns the security context for TUN mode. The agent runs as root, because only root gets added capabilities. A
    /// read-only root filesystem would make /etc/resolv.conf read-only too.
    fn network_admin(&self) -> Value {
        let mut security = json!({"runAsUser": 0, "runAsNonRoot": false, "readOnlyRootFilesystem": false});
        let rights = if self.privileged {
            json!({"privileged": true})
        } else {
            json!({
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"], "add": ["NET_ADMIN", "NET_BIND_SERVICE", "MKNOD"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            })
        };
        json_patch::merge(&mut security, &rights);
        security
    }
}

/// Returns the security context for userspace mode. It sets a user only if the pod runs as root, because some clusters
/// assign the user.
fn restricted(pod: &Value) -> Value {
    let mut security = json!({
        "runAsNonRoot": true,
        "readOnlyRootFilesystem": true,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    if pod["spec"]["securityContext"]["runAsUser"] == 0 {
        security["runAsUser"] = json!(NONROOT);
    }
    security
}

/// Returns a warning for each unknown `vpc.apoxy.dev/` annotation, which is probably misspelt.
fn unknown_annotations(pod: &Value) -> Vec<String> {
    let settings = [MODE, EXPOSE, FORWARD, ACCEPT_ROUTES, EXIT_NODE, CLUSTER_CIDR].map(str::to_owned);
    let known: Vec<_> = settings.into_iter().chain(resources::annotation_keys()).collect();
    let keys = pod["metadata"]["annotations"].as_object().into_iter().flat_map(|all| all.keys());
    let unknown = keys.filter(|key| key.starts_with("vpc.apoxy.dev/") && *key != CA_BUNDLE && !known.contains(key));
    unknown.map(|key| format!("the annotation {key} is unknown, and has no effect: check its spelling")).collect()
}

fn routing_arguments(pod: &Value) -> anyhow::Result<Vec<String>> {
    let mut arguments = match annotation(pod, ACCEPT_ROUTES) {
        None | Some("false") => Vec::new(),
        Some("true") => vec!["--accept-routes".to_owned()],
        Some(other) => bail!("the annotation {ACCEPT_ROUTES} is {other:?}: write \"true\" or \"false\""),
    };
    if let Some(name) = annotation(pod, EXIT_NODE) {
        let name = parse_dns_name(name).with_context(|| format!("the annotation {EXIT_NODE} must name a member"))?;
        arguments.push(format!("--exit-node={name}"));
    }
    for item in listed(pod, CLUSTER_CIDR).into_iter().flatten() {
        let range = parse_route(item).with_context(|| format!("the annotation {CLUSTER_CIDR} has {item:?}"))?;
        arguments.push(format!("--cluster-cidr={range}"));
    }
    Ok(arguments)
}

fn userspace_arguments(pod: &Value) -> anyhow::Result<Vec<String>> {
    let declared = |port: &Value| {
        let protocol = port["protocol"].as_str().unwrap_or("TCP").to_ascii_lowercase();
        (protocol != "sctp").then(|| format!("--expose-declared={}/{protocol}", port["containerPort"]))
    };
    let mut arguments = vec!["--userspace".to_owned(), format!("--socks-addr=127.0.0.1:{PROXY_PORT}")];
    match listed(pod, EXPOSE) {
        None => arguments.extend(ports(pod).filter_map(declared)),
        Some(items) => {
            for item in items {
                item.parse::<Exposure>().with_context(|| format!("the annotation {EXPOSE} has {item:?}"))?;
                arguments.push(format!("--expose={item}"));
            }
        }
    }
    for item in listed(pod, FORWARD).into_iter().flatten() {
        item.parse::<Forward>().with_context(|| format!("the annotation {FORWARD} has {item:?}"))?;
        arguments.push(format!("--forward={item}"));
    }
    Ok(arguments)
}

/// Points the container's proxy variables at the agent. If the container already has another proxy, it returns a
/// warning instead.
fn use_proxy(container: &mut Value) -> Option<String> {
    let (http, socks) = (format!("http://127.0.0.1:{PROXY_PORT}"), format!("socks5h://127.0.0.1:{PROXY_PORT}"));
    let proxies = [("http_proxy", http.as_str()), ("https_proxy", &http), ("all_proxy", &socks)];
    let name = container["name"].to_string();
    let variables = list(&mut container["env"]);
    let is_named = |variable: &Value, name| variable["name"].as_str().is_some_and(|own| own.eq_ignore_ascii_case(name));
    let is_foreign = |own: &Value| proxies.iter().any(|(name, ours)| is_named(own, name) && own["value"] != *ours);
    if variables.iter().any(is_foreign) {
        return Some(format!("container {name} keeps its own proxy variables; the network's proxy is {http}"));
    }
    // The agent would connect to these hosts directly anyway, so they can skip the proxy.
    let direct = ("no_proxy", "localhost,127.0.0.1,::1,.svc,.cluster.local");
    for (name, value) in proxies.into_iter().chain([direct]) {
        if !variables.iter().any(|own| is_named(own, name)) {
            variables.extend([name, &name.to_ascii_uppercase()].map(|name| json!({"name": name, "value": value})));
        }
    }
    None
}

fn credential_volume() -> Value {
    let field = |path, field: &str| json!({"path": path, "fieldRef": {"fieldPath": field}});
    let fields = [field("ca.crt", &format!("metadata.annotations['{CA_BUNDLE}']")), field("labels", "metadata.labels")];
    let token = json!({"path": "token", "audience": AUDIENCE, "expirationSeconds": 3600});
    let sources = json!([{"serviceAccountToken": token}, {"downwardAPI": {"items": fields}}]);
    json!({"name": CREDENTIAL_VOLUME, "projected": {"sources": sources}})
}

/// Returns whether every part that injection writes to is an object or null. Writing a field of any other value would
/// panic, and the webhook's callers are not authenticated.
fn has_shape_of_pod(pod: &Value) -> bool {
    let mut written =
        [pod, &pod["metadata"], &pod["metadata"]["annotations"], &pod["spec"]].into_iter().chain(containers(pod));
    written.all(|part| part.is_object() || part.is_null())
}

fn listed<'a>(pod: &'a Value, key: &str) -> Option<impl Iterator<Item = &'a str>> {
    annotation(pod, key).map(|text| text.split(',').map(str::trim).filter(|item| !item.is_empty()))
}

fn ports(pod: &Value) -> impl Iterator<Item = &Value> {
    containers(pod).flat_map(|container| items(&container["ports"]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inject(pod: &Value) -> anyhow::Result<(Value, Vec<String>)> {
        let patch = json!({"imagePullPolicy": "Never"});
        Template { image: "i".into(), relays: vec!["r:1".into()], patch, privileged: false }.inject(
            pod,
            "red",
            "pem",
            &[],
        )
    }

    fn pod(annotations: Value, app: Value) -> Value {
        let spec = json!({"initContainers": [{"name": "migrate"}], "containers": [app], "laterField": 1});
        json!({"metadata": {"annotations": annotations}, "spec": spec})
    }

    fn arguments(pod: &Value) -> String {
        pod["spec"]["initContainers"][0]["args"].to_string()
    }

    #[test]
    fn the_agent_comes_first_once_and_the_rest_of_the_pod_stays() {
        for annotations in [json!(null), json!({MODE: "userspace"})] {
            let (once, warnings) = inject(&pod(annotations, json!({"name": "app"}))).unwrap();
            let names: Vec<_> = items(&once["spec"]["initContainers"]).iter().map(|c| &c["name"]).collect();
            assert_eq!(names, [CONTAINER, "migrate"]);
            assert_eq!(once["spec"]["initContainers"][0]["imagePullPolicy"], "Never");
            assert_eq!(once["spec"]["laterField"], 1);
            let mut limited = once;
            limited["spec"]["initContainers"][0]["resources"] = json!({"limits": {"memory": "1Gi"}});
            assert_eq!(inject(&limited).unwrap(), (limited, warnings));
        }
    }

    #[test]
    fn userspace_mode_exposes_the_annotations_ports_or_else_the_declared_ones() {
        let app = || json!({"name": "app", "ports": [{"containerPort": 53, "protocol": "UDP"}]});
        let exposed = |annotations| arguments(&inject(&pod(annotations, app())).unwrap().0);
        assert!(exposed(json!({MODE: "userspace"})).contains("--expose-declared=53/udp"));
        assert!(!exposed(json!({MODE: "userspace", EXPOSE: ""})).contains("--expose"));
        let listed = exposed(json!({MODE: "userspace", EXPOSE: "80, 443/tcp,", FORWARD: "5432=db:5432"}));
        assert!(listed.ends_with(r#""--expose=80","--expose=443/tcp","--forward=5432=db:5432"]"#), "{listed}");
    }

    #[test]
    fn routing_annotations_become_flags_in_both_modes() {
        for mode in ["tun", "userspace"] {
            let flags = |annotations| arguments(&inject(&pod(annotations, json!({"name": "app"}))).unwrap().0);
            let all =
                flags(json!({MODE: mode, ACCEPT_ROUTES: "true", EXIT_NODE: "edge.node", CLUSTER_CIDR: "34.0.0.0/20"}));
            assert!(
                all.ends_with(r#""--accept-routes","--exit-node=edge.node","--cluster-cidr=34.0.0.0/20"]"#),
                "{all}"
            );
            assert!(!flags(json!({MODE: mode, ACCEPT_ROUTES: "false"})).contains("routes"));
        }
    }

    #[test]
    fn a_misspelt_annotation_draws_a_warning() {
        let annotations = json!({"vpc.apoxy.dev/exitnode": "edge", "vpc.apoxy.dev/cpu-limit": "1", "other/key": ""});
        let (_, warnings) = inject(&pod(annotations, json!({"name": "app"}))).unwrap();
        assert!(matches!(&warnings[..], [only] if only.contains("exitnode is unknown")), "{warnings:?}");
    }

    #[test]
    fn a_containers_own_proxy_settings_are_left_alone() {
        let with =
            |name| pod(json!({MODE: "userspace"}), json!({"name": "app", "env": [{"name": name, "value": "x"}]}));
        let (pod, warnings) = inject(&with("HTTPS_PROXY")).unwrap();
        assert_eq!((items(&pod["spec"]["containers"][0]["env"]).len(), warnings.len()), (1, 1));
        let (pod, warnings) = inject(&with("NO_PROXY")).unwrap();
        assert_eq!((items(&pod["spec"]["containers"][0]["env"]).len(), warnings.len()), (7, 0));
    }

    #[test]
    fn a_pod_that_could_not_work_is_refused_with_the_cause() {
        let app = || json!({"name": "app"});
        let mut on_host = pod(json!(null), app());
        on_host["spec"]["hostNetwork"] = json!(true);
        for (pod, cause) in [
            (on_host, "hostNetwork"),
            (pod(json!({MODE: "kernel"}), app()), "write tun or userspace"),
            (pod(json!({MODE: "userspace", EXPOSE: "$(SECRET)"}), app()), EXPOSE),
            (pod(json!({MODE: "userspace", FORWARD: "5432"}), app()), FORWARD),
            (pod(json!({ACCEPT_ROUTES: "yes"}), app()), r#"write "true" or "false""#),
            (pod(json!({EXIT_NODE: "$(SECRET)"}), app()), EXIT_NODE),
            (pod(json!({EXIT_NODE: ""}), app()), EXIT_NODE),
            (pod(json!({EXIT_NODE: "edge", CLUSTER_CIDR: "34.0.0.0/33"}), app()), CLUSTER_CIDR),
            (pod(json!(null), json!({"name": CONTAINER})), "rename it"),
            (pod(json!(null), json!({"name": "app", "ports": [{"containerPort": ADMIN_PORT}]})), "port 6082"),
        ] {
            assert!(format!("{:#}", inject(&pod).unwrap_err()).contains(cause), "{cause}");
        }
    }
}
