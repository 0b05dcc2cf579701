//! Implements `kubectl vpc connect`, which runs `vpc-dataplane agent` with a TunnelNode that is deleted on exit.

use std::{
    env,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, ensure};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::ResourceExt;
use tokio::process::Command;
use vpc_command_line::{output, state_home};
use vpc_k8s::random_suffix;
use vpc_platform::{
    IS_LINUX,
    process::{self, Signals},
};
use vpc_runtime::tasks::unless;

use super::{
    join::{Enrolment, EnrolmentOptions},
    session::Session,
};

const AGENT: &str = "vpc-dataplane";
/// The TTL deletes the TunnelNode if the plugin is killed. It is long enough for a laptop to sleep overnight.
const TTL: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    terms: EnrolmentOptions,
    /// Need no root: programs reach the network through a proxy and forwarded ports
    #[arg(long)]
    userspace: bool,
    /// With --userspace: serves the SOCKS5 and HTTP proxy to every user [default: 127.0.0.1:1080 for this user only; none with --forward or --expose]
    #[arg(long, requires = "userspace", value_name = "ADDR")]
    socks_addr: Option<String>,
    /// With --userspace: carries a local port to a name or address, for this user only unless ADDR is given; may be repeated
    #[arg(long, requires = "userspace", value_name = "[ADDR:]PORT=NAME:PORT[/udp]")]
    forward: Vec<String>,
    /// With --userspace: lets members reach this port of this host; may be repeated
    #[arg(long, requires = "userspace", value_name = "PORT[/tcp|/udp]")]
    expose: Vec<String>,
    /// Reach the ranges that other members route
    #[arg(long)]
    accept_routes: bool,
    /// Send all other traffic through the member of this name
    #[arg(long, value_name = "NAME")]
    exit_node: Option<String>,
    /// Where to keep the key and token meanwhile, in a folder of their own [default: where agents keep their state]
    #[arg(long, env = "VPC_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Any other flags of `vpc-dataplane agent`
    #[arg(last = true, value_name = "AGENT_FLAGS")]
    agent_flags: Vec<String>,
}

pub async fn run(session: &Session, options: Options) -> anyhow::Result<bool> {
    ensure!(IS_LINUX || options.userspace, "a TUN device needs Linux: add --userspace");
    let (program, flags) = (find_agent()?, options.flags());
    let home =
        options.state_dir.or_else(state_home::of_this_user).context("there is no home directory: pass --state-dir")?;
    let mut signals = Signals::termination_or_hangup()?;
    let folder = |_: &str| home.join(format!("connect-{}", random_suffix()));
    let enrolment =
        Enrolment::create(session, options.terms, (1, Some(TTL), Some(who_am_i(session).await?)), folder).await?;

    let mut agent = Command::new(program);
    agent
        .args(enrolment.agent_arguments(&enrolment.folder, None))
        .arg("--state-dir")
        .arg(&enrolment.folder)
        .args(flags);
    let name = enrolment.node.name_any();
    let outcome = async {
        unless(signals.next(), enrolment.save_credential(session)).await.context("interrupted")??;
        output::note(&format!("connecting as TunnelNode {name}; Ctrl-C leaves the network and deletes it"));
        let status = supervise(agent, &mut signals).await.with_context(|| format!("cannot run {AGENT}"))?;
        ensure!(status.success(), "the agent has ended ({status}), for the reason above");
        Ok(true)
    }
    .await;
    enrolment.undo(session).await?;
    output::note(&format!("deleted TunnelNode {name}"));
    outcome
}

/// Returns the user's name as the API server knows it.
async fn who_am_i(session: &Session) -> anyhow::Result<String> {
    let review = session.cluster.all().create(&SelfSubjectReview::default()).await.context("cannot ask who you are")?;
    review.status.and_then(|status| status.user_info?.username).context("the API server does not say who you are")
}

/// Runs the agent and passes each signal on. The agent must get it only once, since a second cuts its draining short.
async fn supervise(mut agent: Command, signals: &mut Signals) -> std::io::Result<ExitStatus> {
    let mut child = process::spawn_supervised(agent.stdin(Stdio::null()).kill_on_drop(true))?;
    loop {
        if let Some(status) = unless(signals.next(), child.wait()).await {
            return status;
        }
        process::pass_on_termination(&child);
    }
}

/// Prefers the agent next to this executable over one on `PATH`, because it is from the same release. The
/// executable may have been started through a link, as krew makes one.
fn find_agent() -> anyhow::Result<PathBuf> {
    let name = format!("{AGENT}{}", env::consts::EXE_SUFFIX);
    let beside = env::current_exe().and_then(std::fs::canonicalize).ok().map(|own| own.with_file_name(&name));
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).filter(|folder| folder.is_absolute()).map(|folder| folder.join(&name));
    beside
        .into_iter()
        .chain(on_path)
        .find(|program| program.is_file())
        .with_context(|| format!("{AGENT} is neither beside kubectl-vpc nor on PATH: install it"))
}

impl Options {
    fn flags(&self) -> Vec<String> {
        let switches = [("--userspace", self.userspace), ("--accept-routes", self.accept_routes)];
        let values = [
            ("--socks-addr", self.socks_addr.as_slice()),
            ("--forward", &self.forward),
            ("--expose", &self.expose),
            ("--exit-node", self.exit_node.as_slice()),
        ];
        let switches = switches.into_iter().filter(|(_, is_on)| *is_on).map(|(flag, _)| flag.to_owned());
        let values =
            values.into_iter().flat_map(|(flag, values)| values.iter().map(move |value| format!("{flag}={value}")));
        switches.chain(values).chain(self.agent_flags.clone()).collect()
    }
}
