//! `vpc-dataplane gateway`: carries members' connections to the pods and nodes behind VPCServices' `serviceRef`s.
//!
//! The gateway is a userspace member of each network that has such a service. So it needs no privileges, networks may
//! share a range, and only the backends can be reached through it.

#![cfg(target_os = "linux")]

mod pools;
mod probes;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::SocketAddr,
    path::PathBuf,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::discovery::v1::EndpointSlice;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{Instant, sleep},
};
use vpc_agent::{Config, CredentialFiles, Declared, Embedded, Leave, ModeConfig, Pools, Purpose, TokenFile};
use vpc_command_line::flags::{ListenAddr, parse_duration, parse_threads};
use vpc_k8s::{Cluster, backends, cache::Cache, index::Key, objects::Readable, slices};
use vpc_protocol::control::MemberState;
use vpc_runtime::{
    admin::{self, Readiness},
    metrics::Metrics,
    tasks::{self, Tasks, unless},
};
use vpc_types::{
    labels,
    names::{HostPort, is_dns_label, parse_dns_label, parse_dns_name},
};

const TOPIC: &str = "the networks";
/// The gateway turns ready after this long, so that a network that cannot be joined does not block a rollout.
const JOIN_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// The manager's namespace
    #[arg(long, env = "VPC_NAMESPACE", default_value = "vpc-system", value_parser = parse_dns_label)]
    namespace: String,
    /// A relay, or a load balancer in front of some; several are tried in order
    #[arg(long, env = "VPC_RELAY", required = true, num_args = 1.., value_delimiter = ',', value_name = "HOST:PORT")]
    relay: Vec<HostPort>,
    /// Holds this pod's projected token, of the manager's --gateway-account
    #[arg(long, env = "VPC_TOKEN_FILE", value_name = "FILE")]
    token_file: PathBuf,
    /// Holds the key ca.crt of the Secret vpc-trust
    #[arg(long, env = "VPC_CA_FILE", value_name = "FILE")]
    ca_file: PathBuf,
    /// Gets a folder for each network, with this gateway's key in it
    #[arg(long, env = "VPC_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// For services that prefer nearby members
    #[arg(long, env = "VPC_ZONE", value_parser = labels::parse_zone)]
    zone: Option<String>,
    /// For services that prefer members on the client's node
    #[arg(long, env = "VPC_NODE_NAME", value_name = "NAME", value_parser = parse_dns_name)]
    node_name: Option<String>,
    /// On SIGTERM, how long members' connections may take to finish
    #[arg(long, env = "VPC_DRAIN_TIMEOUT", default_value = "30s", value_name = "DURATION", value_parser = parse_duration)]
    drain_timeout: Duration,
    /// Always go through a relay, and show this pod's addresses to no member
    #[arg(long, env = "VPC_NO_DIRECT")]
    no_direct: bool,
    /// How many threads move each network's packets [default: one for each core, up to 4]
    #[arg(long, env = "VPC_THREADS", value_name = "COUNT", value_parser = parse_threads)]
    threads: Option<usize>,
    /// Serves /livez, /readyz and /metrics
    #[arg(long, env = "VPC_ADMIN_ADDR", value_name = "ADDR")]
    admin_addr: Option<ListenAddr>,
}

/// The gateway stays this long in a network that has lost its last backend, so that its resets still reach the clients.
const TIME_TO_RESET: Duration = Duration::from_millis(500);

/// The gateway's membership of one network. Dropping it leaves the network at once.
struct Joined {
    pools: watch::Sender<Pools>,
    member_state: watch::Sender<MemberState>,
    readiness: Readiness,
    leave: watch::Sender<Option<Leave>>,
    /// This is set once the network has no backend left.
    leave_at: Option<Instant>,
}

struct Gateway {
    options: Options,
    slices: Arc<Cache<EndpointSlice>>,
    metrics: Metrics,
    networks: HashMap<String, Joined>,
    memberships: JoinSet<()>,
    is_leaving: bool,
    probed: watch::Sender<probes::Targets>,
    silent: watch::Receiver<HashSet<SocketAddr>>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let mut stop = pin!(tasks::termination()?);
    let (metrics, readiness, mut tasks) = (Metrics::default(), Readiness::waiting_for(TOPIC), Tasks::default());
    admin::serve_both(&mut tasks, options.admin_addr, &readiness, &metrics)?;
    let cluster = Cluster::connect(&metrics, &readiness).await?;
    let Some(slices) = unless(&mut stop, backends::watch(&cluster, &options.namespace, &mut tasks)).await else {
        return Ok(());
    };
    let (changed, dirty) = (Arc::new(Notify::new()), Arc::new(Mutex::new(Vec::new())));
    let (notify, noted) = (changed.clone(), dirty.clone());
    let _subscription = slices.subscribe(move |change| {
        noted.lock().extend(change.sides().filter_map(slices::network_of).map(str::to_owned));
        notify.notify_one();
    });
    let (probed, (verdicts, silent)) = (watch::Sender::default(), watch::channel(HashSet::new()));
    tasks.spawn("the probes", probes::run(probed.subscribe(), verdicts));
    let (networks, memberships) = Default::default();
    let mut gateway = Gateway { options, slices, metrics, networks, memberships, is_leaving: false, probed, silent };
    let started = Instant::now();
    loop {
        let networks: BTreeSet<_> = dirty.lock().drain(..).collect();
        networks.into_iter().filter(|network| is_dns_label(network)).for_each(|network| gateway.follow(network));
        gateway.networks.retain(|_, joined| joined.leave_at.is_none_or(|time| Instant::now() < time));
        let is_about_to_leave = gateway.networks.values().any(|joined| joined.leave_at.is_some());
        if gateway.networks.values().all(|joined| joined.readiness.is_ready()) || started.elapsed() >= JOIN_TIMEOUT {
            readiness.done(TOPIC);
        }
        if gateway.is_leaving && gateway.memberships.is_empty() {
            return Ok(());
        }
        // The loop keeps following the backends during a drain, so that the last clients are not sent to deleted pods.
        tokio::select! {
            () = changed.notified() => {}
            Ok(()) = gateway.silent.changed() => dirty.lock().extend(gateway.networks.keys().cloned()),
            Some(_) = gateway.memberships.join_next() => {}
            () = sleep(POLL_INTERVAL), if is_about_to_leave || !readiness.is_ready() => {}
            () = &mut stop, if !gateway.is_leaving => {
                gateway.is_leaving = true;
                gateway.networks.values().for_each(|joined| _ = joined.leave.send_replace(Some(Leave::AfterDraining)));
            }
            error = tasks.failure() => return Err(error),
        }
    }
}

impl Gateway {
    fn follow(&mut self, network: String) {
        let stored = self.slices.by(&Key::Network(network.clone()));
        let slices: Vec<_> = stored.iter().filter_map(|slice| slice.readable()).collect();
        if slices.is_empty() {
            if let Some(joined) = self.networks.get_mut(&network) {
                joined.pools.send_replace(Pools::default());
                joined.leave_at.get_or_insert(Instant::now() + TIME_TO_RESET);
            }
            self.probed.send_modify(|probed| drop(probed.remove(&network)));
            return;
        }
        if !self.networks.contains_key(&network) && !self.is_leaving {
            let joined = self.join(&network);
            self.networks.insert(network.clone(), joined);
        }
        let Some(Joined { pools, member_state, leave_at, .. }) = self.networks.get_mut(&network) else { return };
        *leave_at = None;
        let mut listed = pools::from_slices(&slices);
        self.probed.send_modify(|probed| drop(probed.insert(network.clone(), probes::targets_in(&listed))));
        probes::leave_out(&self.silent.borrow(), &mut listed);
        // The pools are updated before the slices are acknowledged, since the acknowledgement makes a pod Ready.
        pools.send_replace(listed);
        let newest = slices.iter().copied().max_by_key(|slice| backends::version_of(*slice));
        let (backends_version, backends_digest) =
            (newest.and_then(backends::version_of), newest.map(backends::digest_of));
        member_state.send_if_modified(|state| {
            let acknowledged = MemberState { backends_version, backends_digest, ..*state };
            std::mem::replace(state, acknowledged) != acknowledged
        });
    }

    fn join(&mut self, network: &str) -> Joined {
        let Options {
            relay, token_file, ca_file, state_dir, zone, node_name, drain_timeout, no_direct, threads, ..
        } = self.options.clone();
        let files = CredentialFiles { token: TokenFile::Given(token_file), ca: ca_file, pod_labels: None };
        let zone = zone.filter(|zone| !zone.is_empty());
        let declared = Declared { name: "gateway".to_owned(), labels: Default::default(), zone, node_name };
        let config = Config {
            state_dir: state_dir.map(|folder| folder.join(network)),
            drain_timeout,
            allows_direct_paths: !no_direct,
            threads,
            ..Config::new(network, relay, files, declared, ModeConfig::userspace())
        };
        let (pools, leave) = (watch::Sender::default(), watch::Sender::new(None));
        let member = Embedded::new(config, Purpose::Gateway(pools.subscribe()), &self.metrics);
        let (member_state, readiness) = (member.member_state.clone(), member.readiness.clone());
        self.memberships.spawn(member.keep(leave.subscribe()));
        Joined { pools, member_state, readiness, leave, leave_at: None }
    }
}
