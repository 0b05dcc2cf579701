//! Implements `kubectl vpc join`, and the enrolment code that `connect` also uses.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use ipnet::IpNet;
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::ResourceExt;
use serde::Serialize;
use vpc_api::{
    common::NameRef,
    condition::{self, Conditioned, READY},
    grant::Grant,
    network::{EgressGateway, VPCNetwork},
    tunnel_node::{TunnelNode, TunnelNodeSpec},
};
use vpc_auth::{jwt, token::Token};
use vpc_command_line::{
    flags::parse_lifetime,
    output::{self, Line, Mark, Report, count},
};
use vpc_k8s::{
    objects::{ApiError, Only},
    random_suffix,
    secrets::{self, CA_CERT, TOKEN},
};
use vpc_platform::files;
use vpc_runtime::tasks::{termination, unless};
use vpc_types::{
    address::{is_default, parse_route},
    domain::DomainPattern,
    join_link::JoinLink,
    labels::{self, Labels},
    names::{HostPort, parse_dns_label},
};

use super::{
    invite::{for_shell, link_to, relays_of},
    session::{Session, await_manager},
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    terms: EnrolmentOptions,
    /// How many machines may enrol with it
    #[arg(long, default_value = "1", value_name = "COUNT", value_parser = clap::value_parser!(i32).range(1..))]
    max_agents: i32,
    /// Delete the TunnelNode this long after its last agent has left [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_lifetime)]
    ttl: Option<Duration>,
    /// Where to make the folder, named after the TunnelNode, that gets its token and ca.crt
    #[arg(long, default_value = ".")]
    dir: PathBuf,
}

#[derive(clap::Args)]
pub struct EnrolmentOptions {
    /// The VPCNetwork to join
    #[arg(value_parser = parse_dns_label)]
    network: String,
    /// Names the TunnelNode, whose members are NAME.node.NETWORK.vpc.internal [default: NETWORK and a random suffix]
    #[arg(long, value_parser = parse_dns_label)]
    name: Option<String>,
    /// A label that its members get; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "KEY=VALUE", value_parser = labels::parse_pair)]
    label: Vec<(String, String)>,
    /// A range that its members route, or with 0.0.0.0/0 or ::/0 be an exit node; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "CIDR", value_parser = parse_route)]
    route: Vec<IpNet>,
    /// A name that its members resolve and carry, such as db.example.com or *.example.com; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    route_domain: Vec<DomainPattern>,
    /// Disconnect its members this long from now, and admit none after that [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_lifetime)]
    expires_in: Option<Duration>,
    /// What the agent dials; may be repeated [default: the network's ready relays]
    #[arg(long, value_delimiter = ',', value_name = "HOST:PORT")]
    relay: Vec<HostPort>,
}

/// A newly created TunnelNode, and the folder for its credential.
pub struct Enrolment {
    pub node: TunnelNode,
    pub folder: PathBuf,
    network: String,
    relays: Vec<HostPort>,
    routes: Vec<IpNet>,
    domains: Vec<DomainPattern>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Invitation {
    tunnel_node: String,
    network: String,
    max_agents: usize,
    expires_at: Option<Time>,
    token_expires_at: Option<Time>,
    folder: String,
    link: String,
    /// The agent command, to be run in a directory that holds a copy of the folder.
    command: Vec<String>,
}

pub async fn run(session: &Session, Options { terms, max_agents, ttl, dir }: Options) -> anyhow::Result<bool> {
    let stop = termination()?;
    let enrolment = Enrolment::create(session, terms, (max_agents, ttl, None), |name| dir.join(name)).await?;
    let saved = unless(stop, enrolment.save_credential(session)).await.context("interrupted").flatten();
    if saved.is_err() {
        enrolment.undo(session).await.inspect_err(|error| output::note(&format!("{error:#}"))).ok();
    }
    let (name, (token_expires_at, link)) = (enrolment.node.name_any(), saved?);
    let invitation = Invitation {
        token_expires_at,
        command: ["vpc-dataplane".to_owned()]
            .into_iter()
            .chain(enrolment.agent_arguments(Path::new(&name), Some(&link)))
            .collect(),
        link: link.to_string(),
        tunnel_node: name,
        network: enrolment.network,
        max_agents: max_agents as usize,
        expires_at: enrolment.node.spec.expires_at,
        folder: enrolment.folder.display().to_string(),
    };
    session.print(&invitation).map(|()| true)
}

impl Enrolment {
    /// Creates the TunnelNode and its folder, or neither on failure. `folder` maps the TunnelNode's name to a path.
    pub async fn create(
        session: &Session,
        terms: EnrolmentOptions,
        (max_agents, ttl, user): (i32, Option<Duration>, Option<String>),
        folder: impl FnOnce(&str) -> PathBuf,
    ) -> anyhow::Result<Self> {
        let network: VPCNetwork = session.get(&terms.network).await?;
        let spec = TunnelNodeSpec { user, ..terms.spec(&network, max_agents, ttl, Timestamp::now())? };
        let relays = relays_of(session, &network, &terms.relay).await?;
        let name = terms.name.unwrap_or_else(|| {
            format!("{}-{}", format!("{:.50}", terms.network).trim_end_matches('-'), &random_suffix()[..6])
        });
        let folder = folder(&name);
        let made = folder.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| files::create_private_dir(&folder));
        made.with_context(|| format!("cannot make the folder {}; choose another --name or place", folder.display()))?;
        let created = session.cluster.all().create(&TunnelNode::new(&name, spec)).await;
        match created.inspect_err(|_| drop(fs::remove_dir(&folder))) {
            Ok(node) => Ok(Self {
                node,
                folder,
                network: terms.network,
                relays,
                routes: terms.route,
                domains: terms.route_domain,
            }),
            Err(ApiError::Stale) => {
                bail!("TunnelNode {name} exists already: choose another --name, or run `kubectl vpc revoke {name}`")
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Saves the token and the CA certificate, and returns the token's expiry time and the network's link. A key that has
    /// enrolled by then stays admitted.
    pub async fn save_credential(&self, session: &Session) -> anyhow::Result<(Option<Time>, JoinLink)> {
        let name = self.node.name_any();
        let issued = async || {
            let node: TunnelNode = session.get(&name).await?;
            let Some(ready) = condition::find(node.conditions(), READY) else { return Ok(None) };
            ensure!(ready.holds(), "TunnelNode {name} is not ready: {}", ready.message);
            let Some(at) = node.status.and_then(|status| status.credentials?.secret_ref) else { return Ok(None) };
            let secret = session.cluster.within::<Secret>(&at.namespace).get(&at.name).await?;
            Ok(secret.and_then(|secret| {
                Some([(TOKEN, secrets::text(&secret, TOKEN)?), (CA_CERT, secrets::text(&secret, CA_CERT)?)])
            }))
        };
        let files = await_manager("issued a token", issued).await?;
        for (key, text) in &files {
            let path = self.folder.join(key);
            let file = files::create_private_file(&path);
            file.and_then(|mut file| writeln!(file, "{text}"))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        let [(_, token), (_, bundle)] = files;
        let expiry = Token::parse(token).and_then(|token| Timestamp::from_second(jwt::expiry_of(&token)?).ok());
        Ok((expiry.map(Time), link_to(&self.network, self.relays.clone(), &bundle)?))
    }

    /// Returns the arguments for `vpc-dataplane`, assuming that the credential is in `folder`. An agent remembers a link,
    /// so one that runs only once gets none.
    pub fn agent_arguments(&self, folder: &Path, link: Option<&JoinLink>) -> Vec<String> {
        // Every system takes a slash, and the command may be for another one than this.
        let token = format!("--token-file={}/{TOKEN}", folder.display());
        let destination = match link {
            Some(link) => vec![format!("--join={link}")],
            None => vec![
                format!("--network={}", self.network),
                format!("--relay={}", Vec::from_iter(self.relays.iter().map(HostPort::as_str)).join(",")),
                format!("--ca-file={}/{CA_CERT}", folder.display()),
            ],
        };
        let routes = self.routes.iter().map(|route| format!("--route={route}"));
        let domains = self.domains.iter().map(|domain| format!("--route-domain={domain}"));
        ["agent".to_owned()].into_iter().chain(destination).chain([token]).chain(routes).chain(domains).collect()
    }

    pub async fn undo(&self, session: &Session) -> anyhow::Result<()> {
        let (name, removed) = (self.node.name_any(), fs::remove_dir_all(&self.folder));
        let deleted = session.cluster.all::<TunnelNode>().delete(&self.node.metadata, Only::ThisObject).await;
        deleted.with_context(|| format!("TunnelNode {name} is left over; run `kubectl vpc revoke {name}`"))?;
        removed.with_context(|| format!("cannot remove {}", self.folder.display()))
    }
}

impl EnrolmentOptions {
    fn spec(
        &self,
        network: &VPCNetwork,
        max_agents: i32,
        ttl: Option<Duration>,
        now: Timestamp,
    ) -> anyhow::Result<TunnelNodeSpec> {
        let labels = declared_labels(&self.label)?;
        let (exits, subnets): (Vec<IpNet>, Vec<IpNet>) = self.route.iter().partition(|route| is_default(**route));
        let allowed_routes: Vec<_> = subnets.iter().map(IpNet::to_string).collect();
        if let Some(ranges) = network.ranges() {
            allowed_routes.iter().try_for_each(|route| ranges.check_route(route).map(drop))?;
        }
        ensure!(
            exits.is_empty() || network.allows_egress(),
            "network {} allows no exit node: set its spec.egressGateway.enabled",
            self.network
        );
        Ok(TunnelNodeSpec {
            network_ref: Some(NameRef::to(&self.network)),
            grant: Grant {
                labels,
                allowed_routes,
                allowed_domains: self.route_domain.iter().map(ToString::to_string).collect(),
                ..Grant::default()
            },
            user: None,
            max_agents: Some(max_agents),
            expires_at: self.expires_in.map(|lifetime| expiry_after(lifetime, now)).transpose()?,
            ttl_after_disconnect: ttl.map(in_hours_and_seconds),
            // A default route is granted here because in allowedRoutes it would allow every public range too.
            egress_gateway: (!exits.is_empty()).then_some(EgressGateway { enabled: true }),
        })
    }
}

/// Checks the pairs of `--label`.
pub fn declared_labels(pairs: &[(String, String)]) -> anyhow::Result<Labels> {
    let labels: Labels = pairs.iter().cloned().collect();
    if let Some((key, _)) = pairs.iter().find(|(key, value)| labels[key] != *value) {
        bail!("--label {key} has two values: give one");
    }
    labels::check_declared(&labels).context("--label")?;
    Ok(labels)
}

pub fn expiry_after(lifetime: Duration, now: Timestamp) -> anyhow::Result<Time> {
    Ok(Time(Timestamp::from_second(now.as_second() + lifetime.as_secs() as i64)?))
}

/// Formats a duration with hours split off, because the CRD accepts at most five digits per unit.
fn in_hours_and_seconds(duration: Duration) -> String {
    match (duration.as_secs() / 3600, duration.as_secs() % 3600) {
        (0, seconds) => format!("{seconds}s"),
        (hours, 0) => format!("{hours}h"),
        (hours, seconds) => format!("{hours}h{seconds}s"),
    }
}

impl Report for Invitation {
    fn lines(&self) -> Vec<Line> {
        let Self { tunnel_node, network, folder, .. } = self;
        let until = self.expires_at.as_ref().map(|time| format!(" until {}", time.0)).unwrap_or_default();
        let headline = format!(
            "TunnelNode {tunnel_node} admits {} to network {network}{until}",
            count(self.max_agents, "machine")
        );
        // The `./` prefix stops scp from reading the folder's name as a flag or a host.
        let source = if folder.starts_with(['/', '.']) { folder.clone() } else { format!("./{folder}") };
        let command: Vec<_> = self.command.iter().map(|word| for_shell(word)).collect();
        let deadline = self.token_expires_at.as_ref().map(|time| format!(", for the first time before {}", time.0));
        let is_router = self.command.iter().any(|word| word.starts_with("--route"));
        let without_root = if is_router { "" } else { "; with --userspace it needs no sudo" };
        let steps = [
            "Copy its credential, which is a secret, to the machine:".to_owned(),
            format!("  scp -rp {} MACHINE:", for_shell(&source)),
            format!("Run this there{}{without_root}:", deadline.unwrap_or_default()),
            format!("  sudo {}", command.join(" ")),
            format!("To end its access: kubectl vpc revoke {tunnel_node}"),
        ];
        [Line::marked(Mark::Good, headline)].into_iter().chain(steps.map(Line::new)).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::snapshot::tests::object;

    #[test]
    fn an_exit_node_gets_no_right_to_other_routes() {
        let route = ["0.0.0.0/0", "10.1.0.0/16"].map(|route| route.parse().unwrap()).to_vec();
        let terms = EnrolmentOptions {
            route_domain: Vec::new(),
            network: "red".into(),
            name: None,
            label: vec![],
            route,
            expires_in: None,
            relay: vec![],
        };
        let spec = |enabled| {
            let network = object("red", json!({"egressGateway": {"enabled": enabled}}));
            terms.spec(&network, 1, Some(Duration::from_secs(200_000)), Timestamp::UNIX_EPOCH).map(|spec| json!(spec))
        };
        let expected = json!({
            "networkRef": {"name": "red"}, "maxAgents": 1, "ttlAfterDisconnect": "55h2000s",
            "allowedRoutes": ["10.1.0.0/16"], "egressGateway": {"enabled": true},
        });
        assert_eq!(spec(true).unwrap(), expected);
        assert!(spec(false).unwrap_err().to_string().contains("allows no exit node"));
    }
}
