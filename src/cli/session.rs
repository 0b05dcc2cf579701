//! Defines kubectl's usual connection flags, and opens the cluster connection from them.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, anyhow};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::ServiceAccount};
use kube::{Resource, ResourceExt, api::ListParams, core::ClusterResourceScope};
use tokio::time::{Instant, sleep};
use vpc_api::network::VPCNetwork;
use vpc_command_line::output::{self, Format, Report};
use vpc_k8s::{Cluster, client::Access, objects::Kind};
use vpc_runtime::{admin::Readiness, metrics::Metrics};
use vpc_types::names::parse_dns_label;

/// The name of both the managers' ServiceAccount and their leader Lease.
pub const MANAGER: &str = "vpc-manager";

const DEFAULT_NAMESPACE: &str = "vpc-system";
/// This is longer than a standby manager takes to replace a dead leader.
const MANAGER_TIMEOUT: Duration = Duration::from_secs(25);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args, Debug, Default)]
#[group(id = "access")]
#[command(next_help_heading = "Options of every command")]
pub struct Options {
    /// The kubeconfig file [default: those in KUBECONFIG, else .kube/config in the home directory]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use [default: the current one]
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The operator's namespace, for doctor [default: found in the cluster]
    #[arg(short, long, global = true, env = "VPC_NAMESPACE", value_parser = parse_dns_label)]
    namespace: Option<String>,
    /// Print for programs
    #[arg(short, long, global = true, value_name = "FORMAT")]
    output: Option<Format>,
}

pub struct Session {
    pub cluster: Cluster,
    pub format: Option<Format>,
    namespace: Option<String>,
}

impl Session {
    pub async fn open(options: &Options) -> anyhow::Result<Self> {
        const NO_ACCESS: &str = "no access to Kubernetes: check --kubeconfig, --context and KUBECONFIG";
        let access = Access::find(options.kubeconfig.as_deref(), options.context.as_deref()).await;
        let connect = |access| Cluster::with_access(access, &Metrics::default(), &Readiness::waiting_for("the API"));
        let cluster = access.and_then(connect).map_err(|error| anyhow!("{NO_ACCESS} ({error:#})"))?;
        Ok(Self { cluster, format: options.output, namespace: options.namespace.clone() })
    }

    pub fn print(&self, report: &impl Report) -> anyhow::Result<()> {
        output::print(report, self.format)
    }

    pub async fn get<K: Kind + Resource<Scope = ClusterResourceScope>>(&self, name: &str) -> anyhow::Result<K> {
        let stored = self.cluster.all::<K>().get(name).await?.with_context(|| not_found::<K>(name))?;
        stored.0.map_err(|error| anyhow!("{} {name} cannot be read ({error}): upgrade this plugin", K::kind(&())))
    }

    /// Lists the objects of a kind that this release can read.
    pub async fn all<K: Kind>(&self) -> anyhow::Result<Vec<K>> {
        Ok(self.cluster.everywhere::<K>().list().await?.into_iter().filter_map(|stored| stored.0.ok()).collect())
    }

    /// Returns the operator's namespace. Unless it was given, it is inferred from a network's Secret reference, the
    /// leader Lease or the manager's ServiceAccount, whichever the user may read.
    pub async fn namespace(&self) -> String {
        if let Some(given) = &self.namespace {
            return given.clone();
        }
        let named = ListParams::default().fields(&format!("metadata.name={MANAGER}"));
        let (networks, leases, accounts) = (
            self.cluster.all::<VPCNetwork>(),
            self.cluster.everywhere::<Lease>(),
            self.cluster.everywhere::<ServiceAccount>(),
        );
        let (networks, leases, accounts) =
            tokio::join!(networks.list(), leases.list_those(&named), accounts.list_those(&named));
        let mut networks = networks.into_iter().flatten().filter_map(|network| network.0.ok());
        networks
            .find_map(|network| Some(network.status?.credentials?.secret_ref?.namespace))
            .or_else(|| leases.ok()?.first()?.namespace())
            .or_else(|| accounts.ok()?.first()?.namespace())
            .unwrap_or_else(|| DEFAULT_NAMESPACE.to_owned())
    }
}

pub fn not_found<K: Kind>(name: &str) -> String {
    format!("there is no {} {name}: `kubectl get {}` lists them", K::kind(&()), K::plural(&()))
}

/// Polls `look` until it returns a value. `what` names the manager's expected action in the timeout error.
pub async fn await_manager<T>(what: &str, look: impl AsyncFn() -> anyhow::Result<Option<T>>) -> anyhow::Result<T> {
    let deadline = Instant::now() + MANAGER_TIMEOUT;
    loop {
        if let Some(found) = look().await? {
            return Ok(found);
        }
        anyhow::ensure!(
            Instant::now() < deadline,
            "the manager has not {what} within {MANAGER_TIMEOUT:?}: run `kubectl vpc doctor`"
        );
        sleep(POLL_INTERVAL).await;
    }
}
