//! The `status` and `ping` commands, which are the clients of the agent's socket.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    time::{MissedTickBehavior, interval, timeout},
};
use vpc_command_line::{
    flags::parse_interval,
    output::{self, Format, list},
    state_home,
};
use vpc_platform::local_socket;
use vpc_types::names::parse_dns_label;

use super::{
    Request, SOCKET,
    report::{Pong, Status},
};
use crate::login::session::Verdict;

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_REPLY_BYTES: u64 = 32 << 20;

#[derive(clap::Args, Debug)]
pub struct StatusOptions {
    /// Which network's agent to ask, if several run here
    #[arg(long, env = "VPC_NETWORK", value_parser = parse_dns_label)]
    network: Option<String>,
    /// The agent's --state-dir, or a folder of such [default: those of root, this user and a sidecar]
    #[arg(long, env = "VPC_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Print for programs
    #[arg(short, long, env = "VPC_OUTPUT", value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(clap::Args, Debug)]
pub struct PingOptions {
    /// A member: NAME, TUNNELNODE, NAME.TUNNELNODE.node, POD.NAMESPACE.pod, NAME.USER.user or an address
    #[arg(value_parser = parse_target)]
    name: String,
    /// How many pings to send
    #[arg(short, long, env = "VPC_COUNT", default_value = "4", value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// From one ping to the next
    #[arg(long, env = "VPC_INTERVAL", default_value = "500ms", value_name = "DURATION", value_parser = parse_interval)]
    interval: Duration,
    #[command(flatten)]
    agent: StatusOptions,
}

/// Returns whether the agent is ready.
pub async fn status(options: StatusOptions) -> anyhow::Result<bool> {
    let status: Status = ask(&options.find_agent().await?, &Request::Status).await?;
    output::print(&status, options.output)?;
    Ok(status.ready)
}

/// Returns whether any ping was answered.
pub async fn ping(PingOptions { name, count, interval: pause, agent }: PingOptions) -> anyhow::Result<bool> {
    let (state_dir, request, mut is_answered) = (agent.find_agent().await?, Request::Ping { name }, false);
    let mut turns = interval(pause);
    turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for _ in 0..count {
        turns.tick().await;
        let pong: Pong = ask(&state_dir, &request).await?;
        is_answered |= matches!(pong, Pong::Reply(_));
        output::print(&pong, agent.output)?;
    }
    Ok(is_answered)
}

impl StatusOptions {
    /// Returns the state directory of the one running agent that the flags select.
    async fn find_agent(&self) -> anyhow::Result<PathBuf> {
        let usual = || state_home::all().collect();
        let homes: BTreeSet<PathBuf> = self.state_dir.clone().map_or_else(usual, |given| [given].into());
        let (mut agents, mut obstacle) = (Vec::new(), None);
        for folder in homes.iter().flat_map(|home| state_home::with_subfolders(home)) {
            match ask::<String>(&folder, &Request::Network).await {
                Ok(network) if self.network.as_ref().is_none_or(|wanted| *wanted == network) => {
                    agents.push((network, folder))
                }
                Err(error) if !is_absence(&error) => obstacle = Some(error),
                _ => {}
            }
        }
        match (&agents[..], obstacle) {
            ([(_, folder)], _) => Ok(folder.clone()),
            ([], Some(obstacle)) => Err(obstacle),
            ([], None) => {
                let which = self.network.as_ref().map(|network| format!(" of network {network}")).unwrap_or_default();
                bail!(
                    "no agent{which} runs with its state in {}: start one, or pass its --state-dir",
                    list(homes.iter().map(|home| home.display()))
                )
            }
            _ => {
                let share_a_network = agents.iter().all(|(network, _)| *network == agents[0].0);
                let flags = if share_a_network { "--state-dir" } else { "--network or --state-dir" };
                let agents = agents.iter().map(|(network, folder)| format!("{network} in {}", folder.display()));
                bail!("several agents run here ({}): pass {flags}", list(agents))
            }
        }
    }
}

pub(crate) async fn verdict(state_dir: &Path) -> anyhow::Result<Option<Verdict>> {
    ask(state_dir, &Request::Verdict).await
}

pub async fn is_running(state_dir: &Path) -> bool {
    !ask::<String>(state_dir, &Request::Network).await.is_err_and(|error| is_absence(&error))
}

/// Returns whether the error means that no agent runs. A killed agent leaves a socket that refuses connections.
fn is_absence(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused))
}

async fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> anyhow::Result<T> {
    let exchange = async {
        let (mut stream, mut reply) = (local_socket::connect(state_dir, SOCKET).await?, Vec::new());
        stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes()).await?;
        BufReader::new(stream.take(MAX_REPLY_BYTES)).read_until(b'\n', &mut reply).await?;
        io::Result::Ok(reply)
    };
    let agent = format!("the agent in {}", state_dir.display());
    let reply =
        match timeout(TIMEOUT, exchange).await.ok().with_context(|| format!("{agent} does not answer: see its log"))? {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("{agent} is another user's: run this with sudo")
            }
            reply => reply.with_context(|| format!("cannot ask {agent}"))?,
        };
    let answer: Result<T, String> =
        serde_json::from_slice(&reply).with_context(|| format!("cannot read the answer of {agent}"))?;
    answer.map_err(anyhow::Error::msg)
}

fn parse_target(text: &str) -> anyhow::Result<String> {
    anyhow::ensure!(
        (1..=254).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()),
        "expected a member's name or address"
    );
    Ok(text.to_owned())
}
