//! Implements `kubectl vpc device list`, and the same lines in `status`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde::Serialize;
use vpc_api::{
    condition::{self, CONNECTED, Condition, Conditioned},
    device::VPCDevice,
    network::VPCNetwork,
    relay::Relay,
};
use vpc_command_line::output::{Line, Mark, Report, list};
use vpc_types::labels::Labels;

use crate::{
    activity::{self, Activities, Traffic},
    member::pairs,
    problem::Health,
    session::Session,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    devices: Vec<DeviceEntry>,
    /// Says why no device has its handshake and bytes.
    activity_problem: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceEntry {
    name: String,
    network: String,
    #[serde(flatten)]
    health: Health,
    connected: bool,
    addresses: Vec<String>,
    dns_name: Option<String>,
    labels: Labels,
    exit_node: Option<String>,
    expires_at: Option<Time>,
    #[serde(flatten)]
    traffic: Option<Traffic>,
}

pub async fn run(session: &Session, network: Option<&str>) -> anyhow::Result<()> {
    if let Some(network) = network {
        session.get::<VPCNetwork>(network).await?;
    }
    let (devices, relays, namespace) =
        tokio::join!(session.all::<VPCDevice>(), session.all::<Relay>(), session.namespace());
    let mut devices = devices?;
    devices.retain(|device| network.is_none_or(|network| network == device.network()));
    let activities = match relays {
        _ if devices.is_empty() => Activities::default(),
        Ok(relays) => activity::read(&session.cluster, &namespace, &relays).await,
        Err(error) => Activities::unknown(&error),
    };
    let devices = devices.iter().map(|device| DeviceEntry::new(device, Health::of(device), &activities)).collect();
    session.print(&Listing { devices, activity_problem: activities.trouble })
}

impl DeviceEntry {
    pub fn new(device: &VPCDevice, mut health: Health, activities: &Activities) -> Self {
        // The manager may not have seen the latest file yet, and an expired device gains nothing from connecting.
        let has_expired = health.problems.iter().any(|problem| problem.reason == "Expired");
        health.problems.retain(|problem| match problem.reason.as_str() {
            "NotPrinted" => device.printed_config().is_none(),
            "NotConnected" => !has_expired,
            _ => true,
        });
        let (name, status) = (device.name_any(), device.status.clone().unwrap_or_default());
        Self {
            traffic: activities.by_name.get(&name).cloned(),
            name,
            network: device.network().to_owned(),
            health,
            connected: condition::find(device.conditions(), CONNECTED).is_some_and(Condition::holds),
            addresses: status.addresses,
            dns_name: status.dns_name,
            labels: device.spec.labels.clone(),
            exit_node: device.spec.exit_node.clone(),
            expires_at: device.spec.expires_at.clone(),
        }
    }

    pub fn line(&self) -> Line {
        let name = self.dns_name.as_ref().unwrap_or(&self.name);
        let exit_node = self.exit_node.as_ref().map(|name| format!("exit node {name}")).unwrap_or_default();
        let until = self.expires_at.as_ref().map(|time| format!("until {}", time.0)).unwrap_or_default();
        let traffic = self.traffic.as_ref().map(Traffic::to_string).unwrap_or_default();
        let state = if self.connected { "connected" } else { "" };
        self.health.line(&[name, &list(&self.addresses), &pairs(&self.labels), &exit_node, &until, state, &traffic])
    }
}

impl Report for Listing {
    fn lines(&self) -> Vec<Line> {
        let none = self.devices.is_empty().then(|| Line::new("there is no device: `kubectl vpc device add` makes one"));
        let problem = self.activity_problem.as_ref().map(|problem| Line::marked(Mark::Doubtful, problem));
        self.devices.iter().map(DeviceEntry::line).chain(none).chain(problem).collect()
    }
}
