//! Implements `kubectl vpc users`, which lists people and jobs with their machines.

use std::{cmp::Reverse, collections::BTreeMap};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde::Serialize;
use vpc_api::{
    network::VPCNetwork,
    tunnel::Tunnel,
    user::{Machine, VPCUser},
};
use vpc_command_line::output::{Line, Mark, Report};
use vpc_types::{
    labels,
    names::{name_of_users_member, parse_dns_label},
};

use super::{
    member::{MemberSummary, members},
    session::Session,
};

#[derive(clap::Args)]
pub struct Options {
    /// Only the machines in this VPCNetwork
    #[arg(value_parser = parse_dns_label)]
    network: Option<String>,
}

#[derive(Serialize)]
struct Users {
    users: Vec<Entry>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    name: String,
    /// This is `None` for the user of a TunnelNode, as `connect` makes one.
    issuer: Option<String>,
    subject: Option<String>,
    revoked_at: Option<Time>,
    machines: Vec<MachineEntry>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct MachineEntry {
    name: String,
    network: String,
    key_hash: String,
    connected: bool,
    /// This is `None` while it is connected.
    last_seen: Option<Time>,
}

pub async fn run(session: &Session, Options { network }: &Options) -> anyhow::Result<bool> {
    if let Some(network) = network {
        session.get::<VPCNetwork>(network).await?;
    }
    let (records, tunnels) = tokio::try_join!(session.all::<VPCUser>(), session.all::<Tunnel>())?;
    session.print(&users(records, &members(tunnels, None), network.as_deref())).map(|()| true)
}

fn users(records: Vec<VPCUser>, members: &[MemberSummary], only: Option<&str>) -> Users {
    let mut users = BTreeMap::from_iter(records.iter().map(|record| (record.name_any(), Entry::of(record))));
    for (member, name) in members.iter().filter_map(|member| Some((member, member.user()?))) {
        let id = member.tunnels[0].spec.identity.as_ref().and_then(|identity| identity.user_ref.as_ref());
        let new = || Entry { name: name.to_owned(), ..Entry::default() };
        let machines = &mut users.entry(id.map_or(name, |id| &id.name).to_owned()).or_insert_with(new).machines;
        let key_hash = member.labels().get(labels::AGENT_INSTANCE).cloned().unwrap_or_default();
        machines.retain(|listed| (&listed.network, &listed.key_hash) != (&member.network, &key_hash));
        let (name, network) = (member.name.clone(), member.network.clone());
        machines.push(MachineEntry { name, network, key_hash, connected: true, last_seen: None });
    }
    let mut users = Vec::from_iter(users.into_values());
    for Entry { machines, .. } in &mut users {
        machines.retain(|machine| only.is_none_or(|only| only == machine.network));
        machines.sort_by_key(|machine| Reverse(machine.connected));
    }
    users.retain(|user| only.is_none() || !user.machines.is_empty());
    users.sort_by(|a, b| a.name.cmp(&b.name));
    Users { users }
}

impl Entry {
    fn of(record: &VPCUser) -> Self {
        let user = record.spec.user.clone();
        let machine = |Machine { name, network, key_hash, last_seen }| MachineEntry {
            name: name_of_users_member(&name, &user.name),
            network,
            key_hash,
            connected: false,
            last_seen: Some(last_seen),
        };
        Self {
            machines: record.machines().iter().cloned().map(machine).collect(),
            revoked_at: record.spec.revoked_at.clone(),
            name: user.name,
            issuer: Some(user.issuer),
            subject: Some(user.subject),
        }
    }

    fn line(&self) -> Line {
        let revoked =
            self.revoked_at.as_ref().map(|time| format!("logins before {} are revoked", time.0)).unwrap_or_default();
        let mark = if revoked.is_empty() { Mark::Good } else { Mark::Doubtful };
        let machines = self.machines.iter().map(|MachineEntry { name, network, last_seen, .. }| {
            let seen = last_seen.as_ref().map_or("connected".to_owned(), |time| format!("last seen {}", time.0));
            Line::new(format!("{name}  in {network}  {seen}"))
        });
        Line::columns(mark, &[&self.name, self.issuer.as_deref().unwrap_or_default(), &revoked]).with(machines)
    }
}

impl Report for Users {
    fn lines(&self) -> Vec<Line> {
        let nobody =
            self.users.is_empty().then(|| Line::new("nobody has logged in: `kubectl vpc invite` prints the link"));
        self.users.iter().map(Entry::line).chain(nobody).collect()
    }
}
