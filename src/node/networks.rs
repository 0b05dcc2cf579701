//! Implements `--network`, which joins the node to networks so that its pods can reach published services.

use std::{collections::BTreeSet, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, Service};
use kube::core::DeserializeGuard;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use vpc_agent::{Config, CredentialFiles, Declared, Embedded, Leave, MemberFailure, ModeConfig, Purpose, TokenFile};
use vpc_k8s::{
    Cluster,
    events::Events,
    objects::{Readable, named},
};
use vpc_runtime::{logging::LogOnce, metrics::Metrics, tasks::Tasks};
use vpc_service_proxy::{Balancer, Locality};
use vpc_types::{
    labels,
    names::{HostPort, parse_dns_label},
};

/// Joining waits this long for the Node. Rules written without it would admit no pod, and would replace the working
/// rules of the previous process.
const LOCALITY_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args, Clone, Debug)]
#[group(id = "networks")]
pub struct Options {
    /// Join this VPCNetwork, so that pods reach its published services; may be repeated
    #[arg(long, env = "VPC_NETWORK", num_args = 1.., value_delimiter = ',', value_parser = parse_dns_label)]
    #[arg(requires = "token_file", requires = "ca_file")]
    network: Vec<String>,
    /// With --network: a relay, or a load balancer in front of some; several are tried in order
    #[arg(long, env = "VPC_RELAY", num_args = 1.., value_delimiter = ',', value_name = "HOST:PORT")]
    relay: Vec<HostPort>,
    /// In place of --relay: the relays' Service, whose cluster IP needs no DNS
    #[arg(long, env = "VPC_RELAY_SERVICE", value_name = "NAMESPACE/NAME", value_parser = parse_service, conflicts_with = "relay")]
    relay_service: Option<(String, String)>,
    /// With --network: holds this pod's projected token, or any other credential of an agent's
    #[arg(long, env = "VPC_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// With --network: holds the key ca.crt of the Secret vpc-trust
    #[arg(long, env = "VPC_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// With --network: the member's name, unless it joins as a pod [default: the host name]
    #[arg(long, env = "VPC_NAME", value_parser = parse_dns_label)]
    name: Option<String>,
    /// With --network: a label for VPCPolicies to select; may be repeated
    #[arg(long, env = "VPC_LABEL", value_delimiter = ',', value_name = "KEY=VALUE", value_parser = labels::parse_pair)]
    label: Vec<(String, String)>,
    /// With --network: gets a folder for each network, with this node's key in it
    #[arg(long, env = "VPC_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// With --network: always go through a relay, and show this node's addresses to no member
    #[arg(long, env = "VPC_NO_DIRECT")]
    no_direct: bool,
}

pub(super) fn parse_service(text: &str) -> anyhow::Result<(String, String)> {
    let (namespace, name) = text.split_once('/').context("expected NAMESPACE/NAME, such as vpc-system/vpc-relay")?;
    Ok((parse_dns_label(namespace)?, parse_dns_label(name)?))
}

impl Options {
    /// Returns the settings for each network. Their relays are empty if they are to come from `--relay-service`.
    pub fn members(&self, node: &str) -> anyhow::Result<Vec<Config>> {
        let has_relay = !self.relay.is_empty() || self.relay_service.is_some();
        let member = |network: &String| {
            ensure!(has_relay, "--network needs --relay or --relay-service");
            let (token, ca) = self.token_file.clone().zip(self.ca_file.clone()).context("--network needs its files")?;
            let files = CredentialFiles { token: TokenFile::Given(token), ca, pod_labels: None };
            let declared =
                Declared { node_name: Some(node.to_owned()), ..Declared::new(self.name.as_deref(), &self.label)? };
            Ok(Config {
                state_dir: self.state_dir.as_ref().map(|folder| folder.join(network)),
                allows_direct_paths: !self.no_direct,
                ..Config::new(network, self.relay.clone(), files, declared, ModeConfig::Tun { offload: true })
            })
        };
        BTreeSet::from_iter(&self.network).into_iter().map(member).collect()
    }
}

/// Keeps the node joined to its networks. A network's failure neither ends this task nor makes the node unready,
/// because the service proxy must keep running.
pub async fn keep(
    (options, members): (Options, Vec<Config>),
    node: String,
    (mut locality, service_proxy): (watch::Receiver<Locality>, Balancer),
    cluster: Cluster,
    metrics: Metrics,
    events: Events,
    mut leave: watch::Receiver<Option<Leave>>,
) {
    let networks = Vec::from_iter(members.iter().map(|member| member.network.clone()));
    let failures = metrics.gauges(
        "node_network_trouble",
        "1 while a network overlaps another range, or cannot be set up.",
        &["network"],
    );
    if let Err(error) = vpc_agent::remove_node_devices(&networks).await {
        tracing::warn!("a network that this node has left is still set up: {error:#}");
    }
    let located = timeout(LOCALITY_TIMEOUT, async { drop(locality.wait_for(|here| !here.node.is_empty()).await) });
    let relays = tokio::select! {
        (relays, _) = async { tokio::join!(relays(&options, &cluster), located) }, if !networks.is_empty() => relays,
        _ = leave.wait_for(Option::is_some) => return,
    };
    let join = async |member: &Config| {
        let (network, config) = (&member.network, Config { relays: relays.clone(), ..member.clone() });
        let purpose = Purpose::Node { locality: locality.clone(), service_proxy: service_proxy.clone() };
        let member = Embedded::new(config, purpose, &metrics);
        // The node accepts no inbound connections, so it reports unready in case a service's selector matches it.
        member.member_state.send_modify(|state| state.ready = false);
        let (mut failure, gauge) = (member.failure.subscribe(), failures.with_label_values(&[network]));
        let report = async {
            let (mut log_once, node) =
                (LogOnce::default(), DeserializeGuard(Ok(Node { metadata: named(&node), ..Node::default() })));
            while failure.changed().await.is_ok() {
                let failure = failure.borrow_and_update().clone();
                gauge.set(failure.is_some().into());
                if let Some(MemberFailure { is_overlap, message }) =
                    failure.filter(|failure| log_once.is_new(&failure.message))
                {
                    let reason = if is_overlap { "NetworkOverlap" } else { "NetworkUnusable" };
                    events.warning(&node, reason, &format!("VPCNetwork {network}: {message}")).await;
                }
            }
        };
        tokio::join!(member.keep(leave.clone()), report);
    };
    join_all(members.iter().map(join)).await;
}

async fn relays(options: &Options, cluster: &Cluster) -> Vec<HostPort> {
    let Some((namespace, name)) = &options.relay_service else { return options.relay.clone() };
    let (mut tasks, changed) = (Tasks::default(), Arc::new(Notify::new()));
    let services = cluster.within::<Service>(namespace).watch().named(name).start(cluster, &mut tasks).await;
    let _subscription = services.notify(&changed);
    loop {
        let spec = services.get(name).and_then(|service| service.readable()?.spec.clone()).unwrap_or_default();
        let port = spec.ports.iter().flatten().find_map(|port| u16::try_from(port.port).ok());
        let addresses = spec
            .cluster_ips
            .iter()
            .flatten()
            .filter_map(|text| Some(SocketAddr::new(text.parse().ok()?, port?).into()));
        let addresses: Vec<HostPort> = addresses.collect();
        if !addresses.is_empty() {
            return addresses;
        }
        tracing::warn!("there is no Service {namespace}/{name} with a cluster IP: check --relay-service");
        changed.notified().await;
    }
}
