//! `vpc-dataplane device-gateway`: ends the WireGuard sessions of VPCDevices, and runs a member for each.
//!
//! Devices send to a relay's port, and the relay passes their datagrams on unread. So the gateway listens nowhere, and
//! needs neither privileges nor the Kubernetes API. Each thread is a gateway of its own to the relays.

#![cfg(target_os = "linux")]

mod handshake_limiter;
mod links;
mod meters;
mod packets;

use std::{
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use vpc_agent::hosting::{self, Hosting};
use vpc_auth::proof::PrivateKey;
use vpc_command_line::{
    flags::{ListenAddr, default_threads, parse_duration, parse_threads},
    state_home,
};
use vpc_platform::text_file;
use vpc_runtime::{
    admin::{self, Readiness},
    metrics::Metrics,
    tasks::{self, Tasks, unless},
};
use vpc_types::names::HostPort;

use self::meters::Meters;

const TOPIC: &str = "startup";
const KEY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// A relay, or a load balancer in front of some; it then connects to every relay
    #[arg(long, env = "VPC_RELAY", required = true, num_args = 1.., value_delimiter = ',', value_name = "HOST:PORT")]
    relay: Vec<HostPort>,
    /// Holds the key private.key of the Secret vpc-device-gateway
    #[arg(long, env = "VPC_KEY_FILE", value_name = "FILE")]
    key_file: PathBuf,
    /// Holds the key ca.crt of that Secret
    #[arg(long, env = "VPC_CA_FILE", value_name = "FILE")]
    ca_file: PathBuf,
    /// Gets the CAs and addresses that relays announce [default: _device-gateway beside agents' state directories]
    #[arg(long, env = "VPC_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// On SIGTERM, how long devices may take to move to other gateways
    #[arg(long, env = "VPC_DRAIN_TIMEOUT", default_value = "10s", value_name = "DURATION", value_parser = parse_duration)]
    drain_timeout: Duration,
    /// Always go through a relay, and show this host's addresses to no member
    #[arg(long, env = "VPC_NO_DIRECT")]
    no_direct: bool,
    /// How many threads share the devices [default: one for each core, up to 4]
    #[arg(long, env = "VPC_THREADS", value_name = "COUNT", value_parser = parse_threads)]
    threads: Option<usize>,
    /// Serves /livez, /readyz and /metrics
    #[arg(long, env = "VPC_ADMIN_ADDR", value_name = "ADDR")]
    admin_addr: Option<ListenAddr>,
}

/// What the threads of the process share.
struct Shared {
    hosting: Arc<Hosting>,
    meters: Meters,
    metrics: Metrics,
    readiness: Readiness,
    key: watch::Sender<PrivateKey>,
    is_draining: watch::Sender<bool>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (stop, key) = (pin!(tasks::termination()?), read_key(&options.key_file)?);
    let (metrics, readiness, mut tasks) = (Metrics::default(), Readiness::waiting_for(TOPIC), Tasks::default());
    admin::serve_both(&mut tasks, options.admin_addr, &readiness, &metrics)?;
    // No network has this name, and so no agent has this directory.
    let state_dir = options.state_dir.or_else(|| Some(state_home::of_this_user()?.join("_device-gateway")));
    let config = hosting::Config {
        relays: options.relay,
        ca_file: options.ca_file,
        state_dir: state_dir.context("there is no home directory: pass --state-dir")?,
        allows_direct_paths: !options.no_direct,
    };
    let shared = Arc::new(Shared {
        hosting: Hosting::start(config, &metrics, &mut tasks)?,
        meters: Meters::new(&metrics),
        key: watch::Sender::new(key),
        is_draining: watch::Sender::new(false),
        metrics,
        readiness,
    });
    tasks.spawn("the key file", follow_key(options.key_file, shared.clone()));
    for thread in 0..options.threads.unwrap_or_else(|| default_threads(4)) {
        let topic = format!("a relay for thread {thread}");
        shared.readiness.wait(&topic, "starting");
        tasks.spawn("the links to relays", links::keep(shared.clone(), thread, topic));
    }
    shared.readiness.done(TOPIC);
    if let Some(error) = unless(stop, tasks.failure()).await {
        return Err(error);
    }
    shared.readiness.wait("shutdown", "draining");
    shared.is_draining.send_replace(true);
    let moved = timeout(options.drain_timeout, shared.meters.until_no_session());
    if let Some(Err(_)) = unless(tasks::termination()?, moved).await {
        tracing::warn!("--drain-timeout is over, with {} devices still here", shared.meters.sessions.get());
    }
    Ok(())
}

fn read_key(path: &Path) -> anyhow::Result<PrivateKey> {
    text_file::read(path).and_then(|text| PrivateKey::decode(&text)).map_err(|cause| {
        let cure = "it must hold the key private.key of the Secret vpc-device-gateway, decoded";
        anyhow::anyhow!("cannot use --key-file {} ({cause}): {cure}", path.display())
    })
}

/// Takes a new key, as after the Secret has been restored. A file that cannot be read counts as unchanged.
async fn follow_key(path: PathBuf, shared: Arc<Shared>) -> anyhow::Result<()> {
    loop {
        sleep(KEY_INTERVAL).await;
        if let Some(key) = read_key(&path).ok().filter(|key| key.public() != shared.key.borrow().public()) {
            tracing::info!("--key-file has a new key, so all sessions end");
            shared.key.send_replace(key);
        }
    }
}
