//! Implements `kubectl vpc device`. A private key is made here and printed, and goes nowhere else.

mod file;
pub mod listing;
mod qr;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, bail, ensure};
use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;
use serde_json::json;
use vpc_api::{
    common::NameRef,
    condition::{self, Conditioned, READY, RESOLVED_REFS, STABLE_ENDPOINT},
    device::{DeviceConfig, PRINTED_CONFIG, VPCDevice, VPCDeviceSpec},
    network::VPCNetwork,
    tunnel::Tunnel,
};
use vpc_auth::proof::PrivateKey;
use vpc_command_line::{
    flags::parse_lifetime,
    output::{self, Line, Mark, Report, list},
};
use vpc_k8s::objects::{ApiError, Only};
use vpc_runtime::tasks::{termination, unless};
use vpc_types::{
    address::{is_default, parse_route},
    key::PublicKey,
    labels,
    names::{HostPort, is_short_for, parse_dns_label, parse_dns_name},
};

use super::{
    join::{declared_labels, expiry_after},
    member::members,
    session::{Session, await_manager},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a VPCDevice and its key, and print its wg-quick file; on a terminal also as a QR code
    Add(Addition),
    /// List the devices, with their last handshakes and the bytes that they have moved
    List {
        /// Only those of this VPCNetwork
        #[arg(long, value_parser = parse_dns_label)]
        network: Option<String>,
    },
    /// Print a device's file as it should be now. The cluster does not have the private key: see --key-file and --new-key
    Config(Reissue),
    /// Delete a VPCDevice, which ends its traffic
    Remove {
        /// A VPCDevice
        #[arg(value_name = "DEVICE", value_parser = parse_dns_label)]
        name: String,
    },
}

#[derive(clap::Args)]
pub struct Addition {
    /// Names the VPCDevice, and the member NAME.device.NETWORK.vpc.internal
    #[arg(value_parser = parse_dns_label)]
    name: String,
    /// The VPCNetwork to join
    #[arg(long, value_parser = parse_dns_label)]
    network: String,
    /// A label for services and policies to select it by; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "KEY=VALUE", value_parser = labels::parse_pair)]
    label: Vec<(String, String)>,
    /// Send all its other traffic through this exit node
    #[arg(long, value_name = "NAME", value_parser = parse_dns_name)]
    exit_node: Option<String>,
    /// Leave this range out of the routers' subnets, such as the LAN that it is on; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "CIDR", value_parser = parse_route)]
    exclude_route: Vec<IpNet>,
    /// End its traffic this long from now [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_lifetime)]
    expires_in: Option<Duration>,
    /// The device's own public key, as `wg pubkey` prints it; the file then lacks the private key [default: a new key]
    #[arg(long, value_name = "KEY", value_parser = parse_public_key)]
    public_key: Option<PublicKey>,
    /// What the device dials; it must lead to relays over UDP [default: what the manager finds]
    #[arg(long, value_name = "HOST:PORT")]
    endpoint: Option<HostPort>,
}

#[derive(clap::Args)]
pub struct Reissue {
    /// A VPCDevice
    #[arg(value_name = "DEVICE", value_parser = parse_dns_label)]
    name: String,
    /// Take the private key from the device's former wg-quick file, or from a file that holds only the key
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Replace the device's key, for a complete file and a QR code. The former file stops working; the addresses stay
    #[arg(long, conflicts_with = "key_file")]
    new_key: bool,
    /// Change what the device dials
    #[arg(long, value_name = "HOST:PORT")]
    endpoint: Option<HostPort>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Issued<'a> {
    name: String,
    network: &'a str,
    addresses: &'a [String],
    dns_name: Option<&'a str>,
    public_key: &'a str,
    /// The wg-quick file.
    file: String,
}

#[derive(Serialize)]
struct Removed<'a> {
    device: &'a str,
}

pub async fn run(session: &Session, command: Command) -> anyhow::Result<bool> {
    match command {
        Command::Add(addition) => add(session, addition).await,
        Command::List { network } => listing::run(session, network.as_deref()).await,
        Command::Config(reissue) => print_again(session, reissue).await,
        Command::Remove { name } => remove(session, &name).await,
    }
    .map(|()| true)
}

fn parse_public_key(text: &str) -> anyhow::Result<PublicKey> {
    let key = PublicKey::try_from(text.trim().to_owned());
    let key = key.ok().context("a WireGuard public key is 44 characters of base64, as `wg pubkey` prints them")?;
    ensure!(!PrivateKey::generate().finds_weak(key), "no private key has this public key");
    Ok(key)
}

async fn add(session: &Session, addition: Addition) -> anyhow::Result<()> {
    let (stop, Addition { name, .. }) = (termination()?, &addition);
    let (network, others) = tokio::try_join!(session.get::<VPCNetwork>(&addition.network), session.all::<VPCDevice>())?;
    let private_key = addition.public_key.is_none().then(PrivateKey::generate);
    let key = addition.public_key.or(private_key.as_ref().map(PrivateKey::public)).context("there is no key")?;
    if let Some(holder) = others.iter().find(|other| other.key() == Some(key) && other.name_any() != *name) {
        bail!("the key {key} is in use by VPCDevice {}: give each device a key of its own", holder.name_any());
    }
    let is_own =
        |range: &&IpNet| network.ranges().is_some_and(|own| own.reserved().iter().any(|it| it.contains(*range)));
    if let Some(range) = addition.exclude_route.iter().find(is_own) {
        bail!("--exclude-route {range} lies in the network's own range, and only subnets can be left out");
    }
    let exit_node = match &addition.exit_node {
        Some(word) => Some(exit_node_named(session, &network, word).await?),
        None => None,
    };
    let spec = VPCDeviceSpec {
        network_ref: NameRef::to(&addition.network),
        public_key: key.to_string(),
        labels: declared_labels(&addition.label)?,
        expires_at: addition.expires_in.map(|lifetime| expiry_after(lifetime, Timestamp::now())).transpose()?,
        exit_node,
        excluded_routes: addition.exclude_route.iter().map(IpNet::to_string).collect(),
        endpoint: addition.endpoint.as_ref().map(HostPort::to_string),
    };
    let devices = session.cluster.all::<VPCDevice>();
    let created = match devices.create(&VPCDevice::new(name, spec)).await {
        Err(ApiError::Stale) => {
            bail!("VPCDevice {name} exists already: choose another name, or run `kubectl vpc device config {name}`")
        }
        created => created?,
    };
    let printed =
        print(session, unless(stop, settled(session, name)).await.context("interrupted").flatten(), private_key);
    let printed = printed.await;
    // Nobody would ever have the key of a device whose file has not been printed.
    if printed.is_err() && devices.delete(&created.metadata, Only::ThisObject).await.is_err() {
        output::note(&format!("VPCDevice {name} is left over: run `kubectl vpc device remove {name}`"));
    }
    printed
}

/// Returns the whole name of the connected exit node that `word` stands for, so that no later one makes it ambiguous.
async fn exit_node_named(session: &Session, network: &VPCNetwork, word: &str) -> anyhow::Result<String> {
    let name = network.name_any();
    ensure!(network.allows_egress(), "network {name} allows no exit node: set its spec.egressGateway.enabled");
    let domain = network.status.as_ref().and_then(|status| status.domain.as_deref()).unwrap_or_default();
    let mut exits = members(session.all::<Tunnel>().await.unwrap_or_default(), None);
    exits.retain(|member| member.network == name && member.routes.iter().copied().any(is_default));
    let names_of_each = exits.iter().map(|member| member.tunnels[0].dns_names());
    let fitting = names_of_each.filter_map(|names| names.into_iter().rfind(|name| is_short_for(word, name, domain)));
    let mut fitting = Vec::from_iter(fitting);
    fitting.sort();
    fitting.dedup();
    ensure!(fitting.len() < 2, "--exit-node {word} fits {}: give one of those", list(&fitting));
    Ok(fitting.pop().unwrap_or_else(|| word.to_owned()))
}

async fn print_again(session: &Session, Reissue { name, key_file, new_key, endpoint }: Reissue) -> anyhow::Result<()> {
    let (stop, before) = (termination()?, session.get::<VPCDevice>(&name).await?);
    session.get::<VPCNetwork>(before.network()).await?;
    let mut private_key = new_key.then(PrivateKey::generate);
    if let Some(path) = key_file {
        let key = file::read_key(&path).with_context(|| format!("cannot use --key-file {}", path.display()))?;
        ensure!(Some(key.public()) == before.key(), "{} has another key than VPCDevice {name}", path.display());
        private_key = Some(key);
    }
    let spec = VPCDeviceSpec {
        public_key: private_key.as_ref().map_or(before.spec.public_key.clone(), |key| key.public().to_string()),
        endpoint: endpoint.map(|endpoint| endpoint.to_string()).or(before.spec.endpoint.clone()),
        ..before.spec.clone()
    };
    let set = async |spec: &VPCDeviceSpec| {
        let patch = json!({"spec": {"publicKey": spec.public_key, "endpoint": spec.endpoint}});
        session.cluster.all::<VPCDevice>().patch_any_version(&before.metadata, patch).await
    };
    let is_changed = spec != before.spec;
    if is_changed {
        set(&spec).await?;
    }
    let device = unless(stop, settled(session, &name)).await.context("interrupted").flatten();
    let is_overwritten = device.as_ref().is_ok_and(|(device, _)| device.spec.public_key != spec.public_key);
    ensure!(
        !is_overwritten,
        "something else has set the key of VPCDevice {name}: if it is kept in Git, change it there"
    );
    let printed = print(session, device, private_key).await;
    if printed.is_err() && is_changed && set(&before.spec).await.is_err() {
        output::note(&format!("VPCDevice {name} has been changed, and its former file may not work: try again"));
    }
    printed
}

/// Waits until the manager has seen the device's spec, and fails if it has found no file for it.
async fn settled(session: &Session, name: &str) -> anyhow::Result<(VPCDevice, DeviceConfig)> {
    let look = async || {
        let device: VPCDevice = session.get(name).await?;
        let ready = condition::find(device.conditions(), READY);
        let Some(ready) = ready.filter(|ready| ready.observed_generation >= device.metadata.generation) else {
            return Ok(None);
        };
        match device.config().cloned() {
            Some(config) => Ok(Some((device, config))),
            // These pass when the network has only just been made.
            None if ["NetworkNotFound", "NetworkNotReady"].contains(&ready.reason.as_str()) => Ok(None),
            None => bail!("there can be no file for VPCDevice {name} ({}): {}", ready.reason, ready.message),
        }
    };
    await_manager("given the device addresses in its network", look).await
}

async fn print(
    session: &Session,
    settled: anyhow::Result<(VPCDevice, DeviceConfig)>,
    private_key: Option<PrivateKey>,
) -> anyhow::Result<()> {
    let (device, config) = settled?;
    let (name, status) = (device.name_any(), device.status.clone().unwrap_or_default());
    let file = file::render(&config, private_key.as_ref())?;
    if session.format.is_some() {
        let (addresses, dns_name) = (&status.addresses, status.dns_name.as_deref());
        let (network, public_key) = (device.network(), &device.spec.public_key);
        session.print(&Issued { name: name.clone(), network, addresses, dns_name, public_key, file })?;
    } else {
        output::write(&file)?;
        if private_key.is_some() && output::is_terminal() {
            qr::print(&file)?;
        }
        let dns_name = status.dns_name.unwrap_or_default();
        output::note(&format!("VPCDevice {name} is {dns_name}, at {}.", list(&status.addresses)));
        output::note(match private_key {
            Some(_) => "The file holds its private key, which the cluster does not have.",
            None => "Put the device's private key in the line PrivateKey: the cluster does not have it.",
        });
    }
    let amiss = [READY, RESOLVED_REFS, STABLE_ENDPOINT].map(|kind| condition::find(&status.conditions, kind));
    for condition in amiss.into_iter().flatten().filter(|condition| !condition.holds()) {
        output::note(&format!("warning: {}", condition.message));
    }
    if device.printed_config().as_ref() != Some(&config) {
        let patch = json!({"metadata": {"annotations": {PRINTED_CONFIG: serde_json::to_string(&config)?}}});
        if let Err(error) = session.cluster.all::<VPCDevice>().patch_any_version(&device.metadata, patch).await {
            output::note(&format!("warning: its condition ConfigCurrent will not know of this file: {error}"));
        }
    }
    Ok(())
}

async fn remove(session: &Session, name: &str) -> anyhow::Result<()> {
    let device: VPCDevice = session.get(name).await?;
    let devices = session.cluster.all::<VPCDevice>();
    devices.delete(&device.metadata, Only::ThisObject).await?;
    session.print(&Removed { device: name })
}

impl Report for Issued<'_> {
    fn lines(&self) -> Vec<Line> {
        self.file.lines().map(Line::new).collect()
    }
}

impl Report for Removed<'_> {
    fn lines(&self) -> Vec<Line> {
        vec![Line::marked(Mark::Good, format!("VPCDevice {} is removed", self.device))]
    }
}
