//! Implements `kubectl vpc rotate` and `revoke`. Each waits until the manager has applied the change.

mod key;
mod user;

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Secret;
use kube::{Resource, ResourceExt, api::ListParams};
use serde::Serialize;
use vpc_api::{common::SecretRef, network::VPCNetwork, tunnel::Tunnel, tunnel_node::TunnelNode};
use vpc_command_line::output::{Line, Mark, Report, count};
use vpc_k8s::objects::Only;
use vpc_types::{
    credential::{NETWORK_TOKEN, TUNNEL_NODE},
    labels,
    names::parse_dns_label,
};

use super::{
    member::members,
    session::{Session, await_manager},
};

#[derive(clap::Args)]
pub struct Options {
    /// A TunnelNode
    #[arg(value_name = "TUNNELNODE", value_parser = parse_dns_label, required_unless_present_any = ["member", "user"])]
    node: Option<String>,
    /// Bar this member's key and replace its TunnelNode's token; takes a name, an address or a key's hash, connected or not
    #[arg(long, value_name = "NAME", conflicts_with = "node")]
    member: Option<String>,
    /// The VPCNetwork of --member, if several have such a member
    #[arg(long, value_parser = parse_dns_label, conflicts_with = "node")]
    network: Option<String>,
    /// End this person's sessions in every network, until they authenticate again; takes a name as `users` lists it
    #[arg(long, value_name = "USER", conflicts_with_all = ["node", "member", "network"])]
    user: Option<String>,
    /// With --user: lift the bar, so that their earlier logins admit them again
    #[arg(long, requires = "user", conflicts_with_all = ["node", "member"])]
    undo: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Rotated {
    network: String,
    secret_ref: SecretRef,
    disconnected: BTreeSet<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Revoked {
    tunnel_node: String,
    disconnected: BTreeSet<String>,
}

pub async fn rotate(session: &Session, name: &str) -> anyhow::Result<bool> {
    let credentials = |network: VPCNetwork| network.status?.credentials;
    let network: VPCNetwork = session.get(name).await?;
    ensure!(
        network.spec.network_token.enabled,
        "network {name} has no token to rotate, since spec.networkToken.enabled is false"
    );
    let (old_id, secret_ref) = credentials(network)
        .and_then(|old| Some((old.id, old.secret_ref?)))
        .with_context(|| format!("network {name} has no token yet: see `kubectl vpc status {name}`"))?;
    let disconnected = admitted_by(session, name, NETWORK_TOKEN, name).await?;
    let secrets = session.cluster.within::<Secret>(&secret_ref.namespace);
    if let Some(secret) = secrets.get(&secret_ref.name).await? {
        secrets.delete(secret.meta(), Only::ThisObject).await?;
    }
    let replaced = async || {
        Ok(credentials(session.get(name).await?).and_then(|new| new.id).filter(|id| Some(id) != old_id.as_ref()))
    };
    await_manager("made a new one", replaced)
        .await
        .context("the Secret is deleted, but the old token may still work")?;
    session.print(&Rotated { network: name.to_owned(), secret_ref, disconnected }).map(|()| true)
}

pub async fn run(session: &Session, Options { node, member, network, user, undo }: &Options) -> anyhow::Result<bool> {
    match (node, user) {
        (Some(node), _) => revoke_node(session, node).await,
        (_, Some(user)) if *undo => user::undo(session, user).await,
        (_, Some(user)) => user::revoke(session, user).await,
        (None, None) => key::revoke(session, member.as_deref().unwrap_or_default(), network.as_deref()).await,
    }
}

async fn revoke_node(session: &Session, name: &str) -> anyhow::Result<bool> {
    let (node, nodes): (TunnelNode, _) = (session.get(name).await?, session.cluster.all::<TunnelNode>());
    let disconnected = admitted_by(session, node.network().unwrap_or_default(), TUNNEL_NODE, name).await?;
    nodes.delete(&node.metadata, Only::ThisObject).await?;
    let gone = async || Ok(nodes.get(name).await?.is_none_or(|found| found.uid() != node.uid()).then_some(()));
    await_manager("removed it", gone)
        .await
        .with_context(|| format!("TunnelNode {name} is marked as deleted, but still there"))?;
    session.print(&Revoked { tunnel_node: name.to_owned(), disconnected }).map(|()| true)
}

async fn admitted_by(session: &Session, network: &str, kind: &str, issuer: &str) -> anyhow::Result<BTreeSet<String>> {
    let in_network = ListParams::default().labels(&format!("{}={network}", labels::NETWORK));
    let tunnels = session.cluster.all::<Tunnel>().list_those(&in_network).await?;
    let members = members(tunnels.into_iter().filter_map(|tunnel| tunnel.0.ok()).collect(), None);
    Ok(members.into_iter().filter(|member| member.issuer(kind) == Some(issuer)).map(|member| member.name).collect())
}

impl Report for Rotated {
    fn lines(&self) -> Vec<Line> {
        let SecretRef { namespace, name } = &self.secret_ref;
        let headline = format!("network {} has a new token, in Secret {namespace}/{name}", self.network);
        vec![Line::marked(Mark::Good, headline).with(losses(&self.disconnected, " until given the new one"))]
    }
}

impl Report for Revoked {
    fn lines(&self) -> Vec<Line> {
        vec![
            Line::marked(Mark::Good, format!("TunnelNode {} is revoked", self.tunnel_node))
                .with(losses(&self.disconnected, "")),
        ]
    }
}

fn losses(members: &BTreeSet<String>, how_long: &str) -> Option<Line> {
    Line::section(&format!("{} disconnected{how_long}", count(members.len(), "member")), members.iter().map(Line::new))
}
