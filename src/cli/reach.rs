//! Implements `kubectl vpc can-reach`. It evaluates policies with the same code as the relays, and sends no test
//! traffic without `--probe`.

mod arrival;
mod misses;
mod probe;
mod proxy;
mod source;
mod target;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use anyhow::ensure;
use kube::ResourceExt;
use serde::Serialize;
use vpc_command_line::output::{Line, Mark, Report, list};
use vpc_k8s::Cluster;
use vpc_policy::PolicySet;
use vpc_protocol::access::TCP;
use vpc_types::{
    domain::digests_of,
    names::parse_dns_label,
    probe::{CONNECTED, ProbeResult},
};

pub use self::target::Destination;
use self::{
    arrival::{Arrival, missing_in_file},
    misses::{Attempt, NearMiss, near_misses},
    source::Source,
    target::Target,
};
use super::{
    activity::Traffic,
    liveness::Liveness,
    member::{MemberSummary, with_user},
    problem::Problem,
    session::Session,
    snapshot::Snapshot,
};

#[derive(clap::Args)]
pub struct Options {
    /// A connected member or a device: its name as `status` shows it, the start of that, its address or its user. Or any pod, as NAMESPACE/POD
    from: String,
    /// A service, a member, a record, or an address or a name behind a router, with a port such as 80, 53/udp or icmp. A bare name is a service's first
    #[arg(value_name = "TO:PORT")]
    to: Destination,
    /// The VPCNetwork of FROM, if several have such a member
    #[arg(long, value_parser = parse_dns_label)]
    network: Option<String>,
    /// Have FROM, or an ordinary pod's node, open a TCP connection that carries no data. It takes the right to patch Tunnels
    #[arg(long)]
    probe: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict<'a> {
    allowed: bool,
    network: String,
    from: String,
    from_user: Option<String>,
    to: String,
    to_user: Option<String>,
    port: String,
    /// The port that a service's endpoints listen on.
    target_port: Option<u16>,
    #[serde(flatten)]
    cause: Problem,
    /// The policies that allow the connection. Any one of them is sufficient.
    policies: BTreeSet<String>,
    near_misses: Vec<NearMiss>,
    notes: Vec<String>,
    /// The last handshake and the bytes of either end that is a device.
    devices: BTreeMap<String, Traffic>,
    probes: Vec<ProbeResult>,
    /// The member that would probe, and the addresses to try. This is `None` if there is no path to the target.
    #[serde(skip)]
    test: Option<(&'a MemberSummary, Vec<Vec<SocketAddr>>)>,
}

pub async fn run(session: &Session, Options { from, to, network, probe }: &Options) -> anyhow::Result<bool> {
    ensure!(!probe || to.protocol == TCP, "--probe needs a TCP port, since only TCP answers without being sent data");
    let snapshot = Snapshot::read_checked(session).await?;
    let mut verdict = answer(&session.cluster, &snapshot, from, to, network.as_deref()).await?;
    if let Some((member, targets)) = verdict.test.take().filter(|_| *probe) {
        verdict.take_probes(probe::run(&session.cluster, &snapshot, member, &targets).await?);
    }
    session.print(&verdict).map(|()| verdict.allowed)
}

pub async fn answer<'a>(
    cluster: &Cluster,
    snapshot: &'a Snapshot,
    from: &str,
    to: &Destination,
    network: Option<&str>,
) -> anyhow::Result<Verdict<'a>> {
    let mut verdict = verdict(snapshot, &Source::find(cluster, snapshot, from, network).await?, to)?;
    if let Liveness::Unled { cause, cure, .. } = &snapshot.liveness {
        verdict.notes.push(format!("this may be out of date, since {cause}: {cure}"));
    }
    Ok(verdict)
}

fn verdict<'a>(snapshot: &'a Snapshot, source: &Source<'a>, to: &Destination) -> anyhow::Result<Verdict<'a>> {
    let (name, network, target, opener) = match source {
        &Source::Member(from) => {
            (from.name.clone(), from.network.as_str(), Target::find(snapshot, &to.host, &from.network)?, Ok(from))
        }
        Source::Pod(pod) => {
            let service = pod.find_service(snapshot, &to.host)?;
            let name = format!("pod {}/{}", pod.namespace, pod.name);
            (name, service.network(), Target::Service(service), pod.carrier(snapshot, service))
        }
    };
    let mut verdict = Verdict {
        allowed: false,
        network: network.to_owned(),
        from: name,
        from_user: if let Source::Member(from) = source { from.user().map(str::to_owned) } else { None },
        to_user: if let Target::Member(to) = &target { to.user().map(str::to_owned) } else { None },
        to: target.to_string(),
        port: to.port_text(),
        target_port: None,
        cause: Problem::new("NoPolicy", format!("network {network} denies by default, and no VPCPolicy allows this")),
        policies: BTreeSet::new(),
        near_misses: Vec::new(),
        notes: Vec::new(),
        devices: BTreeMap::new(),
        probes: Vec::new(),
        test: None,
    };
    match opener {
        Ok(from) => {
            verdict.judge(snapshot, from, &target, to)?;
            verdict.consider_device(snapshot, from);
            if let Target::Member(member) = target {
                verdict.consider_device(snapshot, member);
            }
        }
        Err(cause) => verdict.cause = cause,
    }
    Ok(verdict)
}

impl<'a> Verdict<'a> {
    fn judge(
        &mut self,
        snapshot: &'a Snapshot,
        from: &'a MemberSummary,
        target: &Target<'a>,
        to: &Destination,
    ) -> anyhow::Result<()> {
        let network = snapshot.network(&from.network)?;
        self.notes
            .extend(from.tunnel_node().map(|node| format!("it goes through the node {node}, which is {}", from.name)));
        let service = |name: &str| snapshot.services_of(&from.network).find(|service| service.name_any() == name);
        let policy_set = PolicySet::with_proxies(snapshot.policies_of(&from.network), service, network.proxies());
        let profile = |member: &MemberSummary| member.profile(&policy_set);
        let digests = &if let Target::Routed(name) = target { digests_of(name) } else { Vec::new() };
        let opener = profile(from);
        let is_shown = |router: &MemberSummary, route| !network.is_closed() || opener.may_use(&profile(router), route);
        let mut arrival = match Arrival::find(snapshot, network, from, target, to, is_shown) {
            Ok(arrival) => arrival,
            Err(cause) => {
                self.cause = cause;
                return Ok(());
            }
        };
        self.target_port = arrival.target_port;
        self.notes.extend(arrival.note.take());
        let (routed, protocol, port) = (arrival.routed, to.protocol, arrival.port);
        let mut reached = arrival.members.clone();
        if network.is_closed() {
            reached.retain(|member| {
                let taker = profile(member);
                let grantors = policy_set
                    .grantors(&opener, &taker, |rule| rule.is_for_name(digests) && rule.allows(routed, protocol, port));
                let grantors: Vec<_> = grantors.map(str::to_owned).collect();
                let is_reached = !grantors.is_empty() || std::ptr::eq(*member, from);
                self.policies.extend(grantors);
                is_reached
            });
        }
        let viewer = network.is_closed().then_some((&policy_set, &opener));
        match arrival.members.first().and_then(|pod| proxy::problems(snapshot, viewer, pod, to)).unwrap_or_default() {
            (mut problems, true) => {
                (self.cause, self.policies) = (problems.remove(0), BTreeSet::new());
                return Ok(());
            }
            (problems, false) => self.notes.extend(problems.into_iter().map(|problem| problem.message)),
        }
        let total = arrival.members.len();
        if reached.is_empty() {
            self.near_misses =
                near_misses(snapshot, &Attempt { from, to: &arrival.members, routed, digests, protocol, port });
        } else {
            self.notes.extend(
                (reached.len() < total)
                    .then(|| format!("only {} of the {total} endpoints may be reached", reached.len())),
            );
            arrival.members = reached;
            (self.allowed, self.cause) = match arrival.check_listening(target, to) {
                Err(cause) => (false, cause),
                Ok(note) => {
                    self.notes.extend(note);
                    (true, self.permission(network.is_closed()))
                }
            };
        }
        let file_problem = snapshot.device_of(from).zip(routed).and_then(|(device, to)| missing_in_file(device, to));
        match file_problem.filter(|_| self.allowed) {
            Some(problem) => (self.allowed, self.cause) = (false, problem),
            None if matches!(target, Target::Routed(_)) => {
                self.notes.push("--probe does not test a routed name".to_owned())
            }
            None => self.test = Some((from, arrival.addresses(from, target, to))),
        }
        Ok(())
    }

    /// A device that is not connected has been judged as if it were, so that the answer still tells of policies.
    fn consider_device(&mut self, snapshot: &Snapshot, member: &MemberSummary) {
        self.devices.extend(snapshot.traffic_of(member).map(|traffic| (member.name.clone(), traffic.clone())));
        let Some(Problem { reason, message }) = member.absence() else { return };
        let absence = Problem::new(reason, format!("{}: {message}", member.name));
        self.test = None;
        if std::mem::take(&mut self.allowed) {
            let permission = std::mem::replace(&mut self.cause, absence);
            self.notes.push(format!("otherwise {}", permission.message));
        } else if self.cause.message != *message {
            self.notes.push(absence.message);
        }
    }

    fn permission(&self, is_closed: bool) -> Problem {
        match (is_closed, self.policies.is_empty()) {
            (false, _) => Problem::new("NetworkOpen", format!("network {} allows everything by default", self.network)),
            (true, true) => Problem::new("Itself", "a member needs no policy to reach itself"),
            (true, false) => Problem::new("Policy", format!("VPCPolicy {} allows it", list(&self.policies))),
        }
    }

    /// Records the probe results, which override the predicted verdict.
    fn take_probes(&mut self, probes: Vec<ProbeResult>) {
        let connects = probes.iter().all(|probe| probe.outcome == CONNECTED);
        if std::mem::replace(&mut self.allowed, connects) != connects {
            let (reason, event) = if connects { ("ProbePassed", "connected") } else { ("ProbeFailed", "failed") };
            self.cause = Problem::new(reason, format!("the probe has {event}, although {}", self.cause.message));
        }
        self.probes = probes;
    }
}

impl Report for Verdict<'_> {
    fn lines(&self) -> Vec<Line> {
        let (answer, verb) = if self.allowed { ("yes", "can") } else { ("no", "cannot") };
        let (from, to) = (with_user(&self.from, self.from_user.as_ref()), with_user(&self.to, self.to_user.as_ref()));
        let headline = format!("{answer}: {from} {verb} reach {to} on {}", self.port);
        let devices = self.devices.iter().map(|(name, traffic)| Line::new(format!("{name}: {traffic}")));
        let reasons = [&self.cause.message].into_iter().chain(&self.notes).map(Line::new).chain(devices);
        let probes = self.probes.iter().map(|it| Line::marked(Mark::of(it.outcome == CONNECTED), probe::explain(it)));
        let misses = self.near_misses.iter().map(|miss| Line::new(format!("{}  {}", miss.policy, miss.problem.text())));
        let sections = [Line::section("probes", probes), Line::section("VPCPolicies that come near", misses)];
        vec![Line::marked(Mark::of(self.allowed), headline).with(reasons).with(sections.into_iter().flatten())]
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};
    use vpc_types::labels::{NETWORK, ROLE};

    use super::{source::OrdinaryPod, target::find_member, *};
    use crate::{
        member::members,
        snapshot::tests::{object, tunnel},
    };

    fn closed_network() -> Snapshot {
        let red = json!({"name": "red"});
        let policy = |name, to| {
            object(
                name,
                json!({"networkRef": red, "from": [{"selector": {"matchLabels": {"app": "client"}}}], "to": [to]}),
            )
        };
        let status = json!({"overlayCIDR": "fd61:706f:7879:0:100::/72"});
        let network = json!({"metadata": red, "spec": {"defaultAction": "Deny"}, "status": status});
        let bridged = json!({
            "metadata": {"name": "db"}, "spec": {"networkRef": red, "serviceRef": {"namespace": "a", "name": "db"}},
            "status": {"ports": [{"name": "p", "port": 5432, "targetPort": 2000, "protocol": "TCP"}], "endpoints": [{}]},
        });
        let web = json!({"networkRef": red, "selector": {"matchLabels": {"app": "web"}}, "ports": [{"port": 80, "targetPort": 8080}]});
        let tunnels = vec![
            tunnel("client", "client", json!({})),
            tunnel("web", "web", json!({"status": {"addresses": ["198.19.0.3"]}})),
            tunnel("router", "router", json!({"status": {"advertisedRoutes": ["10.1.0.0/16"]}})),
            tunnel("exit", "exit", json!({"status": {"advertisedRoutes": ["0.0.0.0/0", "198.51.100.0/24"]}})),
            tunnel("dmz", "dmz", json!({"status": {"advertisedRoutes": ["192.0.2.0/24"]}})),
            tunnel("gateway", "", json!({"metadata": {"labels": {ROLE: "gateway"}}})),
            tunnel("stranger", "web", json!({"metadata": {"labels": {NETWORK: "blue"}}})),
        ];
        Snapshot {
            networks: vec![from_value(network).unwrap()],
            services: vec![object("web", web), from_value(bridged).unwrap()],
            policies: vec![
                policy("to-web", json!({"service": "web"})),
                policy("to-db", json!({"service": "db"})),
                policy("to-lan", json!({"cidr": "10.1.2.0/24", "ports": [{"port": 53, "protocol": "UDP"}]})),
                policy("to-internet", json!({"cidr": "0.0.0.0/0"})),
                policy("ping", json!({"selector": {}, "ports": [{"protocol": "ICMP"}]})),
            ],
            members: members(tunnels, None),
            ..Snapshot::default()
        }
    }

    fn ask<'a>(snapshot: &'a Snapshot, from: &str, to: &str) -> anyhow::Result<Verdict<'a>> {
        verdict(snapshot, &Source::Member(find_member(snapshot, from, None)?), &to.parse().unwrap())
    }

    #[test]
    fn a_denial_lists_the_policies_that_miss_by_one_thing_and_the_nearest_first() {
        let mut snapshot = closed_network();
        snapshot.policies.retain(|policy| ["to-web", "to-db"].contains(&policy.name_any().as_str()));
        for (from, to, expected) in [
            (
                "client",
                "web.member:22",
                "to-web WrongPort: it allows only the target ports 8080/TCP there, to-db WrongTarget",
            ),
            ("router", "web:80", "to-web WrongSource: it allows this, but not from router.member: it has app=router,"),
            ("web.member", "client:80", "to-web Reversed"),
        ] {
            let misses = ask(&snapshot, from, to).unwrap().near_misses;
            let misses = list(misses.iter().map(|miss| format!("{} {}", miss.policy, miss.problem.text())));
            assert!(misses.starts_with(expected), "{from} {to}: {misses}");
        }
        assert!(ask(&snapshot, "router", "dmz:80").unwrap().near_misses.is_empty());
    }

    #[test]
    fn an_ordinary_pod_needs_a_published_service_a_node_that_has_joined_and_a_policy_for_that() {
        let mut snapshot = closed_network();
        let node = |name, app| {
            let changes = json!({"spec": {"nodeName": name}, "status": {"clusterNode": true, "ready": false}});
            tunnel(name, app, changes)
        };
        snapshot.members.extend(members(vec![node("a", "client"), node("b", "other")], None));
        let web = &mut snapshot.services[0];
        web.spec.publish = from_value(json!({"namespace": "shop", "name": "front"})).unwrap();
        web.status = from_value(json!({"conditions": [{"type": "Published", "status": "True"}]})).unwrap();
        let reason = |snapshot: &Snapshot, node: &str, has_host_network, to: &str| {
            let pod =
                OrdinaryPod { namespace: "shop".into(), name: "p".into(), node: Some(node.into()), has_host_network };
            verdict(snapshot, &Source::Pod(pod), &to.parse().unwrap()).unwrap().cause.reason
        };
        for (node, to, expected) in [
            ("a", "front:80", "Policy"),
            ("a", "front.shop.svc.cluster.local:80", "Policy"),
            ("a", "web:81", "NoSuchPort"),
            ("a", "db:5432", "NotPublished"),
            ("b", "front.shop:80", "NoPolicy"),
            ("c", "front:80", "NodeNotJoined"),
        ] {
            assert_eq!(reason(&snapshot, node, false, to), expected, "{node} {to}");
        }
        for (from, to, expected) in
            [("client", "a:80", "Node"), ("a", "db:5432", "NotPublished"), ("a", "dmz:80", "NotPublished")]
        {
            assert_eq!(ask(&snapshot, from, to).unwrap().cause.reason, expected, "{from} {to}");
        }
        let bypass = from_value(json!({"type": "ReachableFromPods", "status": "False", "reason": "Bypassed"})).unwrap();
        snapshot.services[0].status.as_mut().unwrap().conditions.push(bypass);
        assert_eq!([false, true].map(|on_host| reason(&snapshot, "a", on_host, "front:80")), ["Bypassed", "Policy"]);
    }

    #[test]
    fn the_verdict_names_the_policy_or_what_is_in_the_way() {
        let snapshot = closed_network();
        for (from, to, expected) in [
            ("client", "web:80", "to-web"),
            ("client", "web.red.vpc.internal:80", "to-web"),
            ("client", "web:8080", "NoSuchPort"),
            ("client", "web.member:8080", "to-web"),
            ("client", "198.19.0.3:80", "NoPolicy"),
            ("client", "web.member:icmp", "ping"),
            ("client", "db:5432", "to-db"),
            ("client", "10.1.2.3:53/udp", "to-lan"),
            ("client", "10.1.2.3:53", "NoPolicy"),
            ("client", "10.1.3.3:53/udp", "NoPolicy"),
            ("client", "10.2.0.1:53/udp", "NoRoute"),
            ("client", "203.0.113.1:443", "to-internet"),
            ("client", "192.0.2.1:443", "to-internet"),
            ("client", "198.51.100.1:443", "NoPolicy"),
            ("client", "stranger:80", "OtherNetwork"),
            ("router", "web:80", "NoPolicy"),
            ("web", "web:80", "Itself"),
        ] {
            let verdict = ask(&snapshot, from, to).unwrap();
            assert_eq!(verdict.policies.first().unwrap_or(&verdict.cause.reason), expected, "{from} {to}");
            assert_eq!(verdict.allowed, !expected.starts_with(['N', 'O']), "{from} {to}");
        }
    }

    #[test]
    fn a_member_whose_only_relay_is_dead_is_not_reached_and_one_at_a_draining_relay_is() {
        let reasons = |draining| {
            let mut snapshot = closed_network();
            let relay = json!({"metadata": {"name": "d"}, "spec": {"draining": draining}, "status": {"ready": false}});
            snapshot.relays.push(from_value(relay).unwrap());
            for member in snapshot.members.iter_mut().filter(|member| member.name != "client.member") {
                member.tunnels[0].spec.relay_ref = from_value(json!({"name": "d"})).unwrap();
            }
            let snapshot = snapshot.with(Liveness::Led);
            ["web.member:8080", "web:80", "10.1.2.3:53/udp"]
                .map(|to| ask(&snapshot, "client", to).unwrap().cause.reason)
        };
        assert_eq!(reasons(false), ["RelayDown", "NoEndpoints", "NoRoute"]);
        assert_eq!(reasons(true), ["Policy"; 3]);
    }

    #[test]
    fn an_unknown_or_ambiguous_name_is_an_error_and_no_verdict() {
        for (from, to, expected) in [
            ("nobody", "web:80", "no device or connected member"),
            ("198.19.0.2", "web:80", "several"),
            ("client", "x:80", "no service"),
        ] {
            assert!(ask(&closed_network(), from, to).err().unwrap().to_string().contains(expected), "{from} {to}");
        }
    }
}
