//! Implements `kubectl vpc revoke --user`. It sets `spec.revokedAt` on the person's VPCUsers, which relays watch, and
//! deletes the TunnelNodes that are theirs. It needs no manager.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde_json::json;
use vpc_api::{
    session::VPCSession,
    tunnel::Tunnel,
    tunnel_node::TunnelNode,
    user::{User, VPCUser, is_same_name},
};
use vpc_command_line::output::{Line, Mark, Report};
use vpc_k8s::objects::{ApiError, Only};

use super::losses;
use crate::{member::members, session::Session};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Revoked {
    /// One name can stand for several users, at different providers.
    users: Vec<User>,
    /// Whether one of them has a token without `auth_time`, in which case a new login does not readmit them.
    lacks_auth_time: bool,
    tunnel_nodes: Vec<String>,
    disconnected: BTreeSet<String>,
}

#[derive(Serialize)]
struct Lifted {
    users: Vec<User>,
}

pub async fn revoke(session: &Session, name: &str) -> anyhow::Result<bool> {
    let (records, sessions, nodes, tunnels) = tokio::try_join!(
        session.all::<VPCUser>(),
        session.all::<VPCSession>(),
        session.all::<TunnelNode>(),
        session.all::<Tunnel>()
    )?;
    let known = sessions.iter().map(|it| &it.spec.user).chain(records.iter().map(|it| &it.spec.user));
    let users = BTreeMap::from_iter(known.filter(|user| goes_by(user, name)).map(|user| (user.id(), user.clone())));
    let nodes =
        Vec::from_iter(nodes.iter().filter(|node| node.spec.user.as_ref().is_some_and(|it| is_api_user(it, name))));
    ensure!(
        !users.is_empty() || !nodes.is_empty(),
        "nobody named {name} has joined: `kubectl vpc users` lists who has"
    );

    let theirs = Vec::from_iter(sessions.iter().filter(|it| users.contains_key(&it.spec.user.id())).map(|it| &it.spec));
    // This machine's clock may be behind the provider's, and no login so far may count as a later one.
    let times = theirs.iter().flat_map(|spec| spec.authenticated_at.iter().chain([&spec.issued_at])).map(|time| time.0);
    let revoked_at = Time(times.fold(Timestamp::now(), Timestamp::max));
    for user in users.values() {
        bar(session, user, &revoked_at).await?;
    }
    for node in &nodes {
        session.cluster.all::<TunnelNode>().delete(&node.metadata, Only::ThisObject).await?;
    }
    let tunnel_nodes = Vec::from_iter(nodes.iter().map(|node| node.name_any()));
    let is_theirs = |tunnel: &Tunnel| {
        tunnel.spec.identity.as_ref().is_some_and(|identity| match &identity.user_ref {
            Some(user) => users.contains_key(&user.name),
            None => identity.user.is_some() && tunnel_nodes.contains(&identity.issuer),
        })
    };
    let disconnected = members(tunnels.into_iter().filter(is_theirs).collect(), None);
    let revoked = Revoked {
        lacks_auth_time: theirs.iter().any(|spec| spec.authenticated_at.is_none()),
        disconnected: disconnected.into_iter().map(|member| format!("{} in {}", member.name, member.network)).collect(),
        users: users.into_values().collect(),
        tunnel_nodes,
    };
    session.print(&revoked).map(|()| true)
}

async fn bar(session: &Session, user: &User, revoked_at: &Time) -> anyhow::Result<()> {
    let api = session.cluster.all::<VPCUser>();
    match api.create(&VPCUser::of(user.clone(), Some(revoked_at.clone()))).await {
        Err(ApiError::Stale) => {
            let record = api.get(&user.id()).await?.context("the VPCUser has just been deleted: run this again")?;
            api.patch_any_version(record.meta(), json!({"spec": {"revokedAt": revoked_at}})).await?;
        }
        created => drop(created?),
    }
    Ok(())
}

pub async fn undo(session: &Session, name: &str) -> anyhow::Result<bool> {
    let mut records = session.all::<VPCUser>().await?;
    records.retain(|record| record.spec.revoked_at.is_some() && goes_by(&record.spec.user, name));
    ensure!(!records.is_empty(), "nobody named {name} is revoked: `kubectl vpc users` lists who is");
    for record in &records {
        session
            .cluster
            .all::<VPCUser>()
            .patch_any_version(&record.metadata, json!({"spec": {"revokedAt": null}}))
            .await?;
    }
    session.print(&Lifted { users: records.into_iter().map(|record| record.spec.user).collect() }).map(|()| true)
}

fn goes_by(user: &User, word: &str) -> bool {
    is_same_name(&user.name, word) || user.id() == word
}

/// The API server may put a prefix before the name that an identity provider has given, as in `oidc:` or `ISSUER#`.
fn is_api_user(api_name: &str, name: &str) -> bool {
    let plain = api_name.rsplit([':', '#']).next().filter(|_| !api_name.starts_with("system:"));
    is_same_name(api_name, name) || plain.is_some_and(|plain| is_same_name(plain, name))
}

impl Report for Revoked {
    fn lines(&self) -> Vec<Line> {
        let users = self.users.iter().map(|user| format!("{} of {} is revoked", user.name, user.issuer));
        let nodes = self.tunnel_nodes.iter().map(|node| format!("TunnelNode {node} is deleted"));
        let way_back = (!self.users.is_empty()).then(|| match self.lacks_auth_time {
            true => Line::new("their tokens have no auth_time: only one with a later auth_time admits them, or --undo"),
            false => Line::new("a new login admits them again: to keep them out, remove them at the provider too"),
        });
        let done = users.chain(nodes).map(|text| Line::marked(Mark::Good, text));
        done.chain(losses(&self.disconnected, "")).chain(way_back).collect()
    }
}

impl Report for Lifted {
    fn lines(&self) -> Vec<Line> {
        let line =
            |user: &User| Line::marked(Mark::Good, format!("{} of {} is no longer revoked", user.name, user.issuer));
        let warning = Line::new(
            "all their machines can rejoin, a stolen one too, unless its refresh token is revoked at the provider",
        );
        self.users.iter().map(line).chain([warning]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_fits_the_api_servers_with_or_without_its_prefix() {
        let fits = |api_name| is_api_user(api_name, "a@example.com");
        assert!(
            ["a@example.com", "oidc:A@example.com", "https://login.example.com#a@example.com"].into_iter().all(fits)
        );
        assert!(!fits("aa@example.com") && !is_api_user("system:serviceaccount:ci:deploy", "deploy"));
    }
}
