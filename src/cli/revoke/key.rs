//! Implements `kubectl vpc revoke --member`. It sets `spec.revoked` on the key's AddressClaims, because relays watch
//! those and backups include them.

use std::collections::BTreeMap;

use anyhow::{Context, bail};
use kube::ResourceExt;
use serde::Serialize;
use serde_json::json;
use vpc_api::{
    claim::{AddressClaim, DEVICE_HOLDER, MEMBER_HOLDER},
    common::SecretRef,
    network::VPCNetwork,
    tunnel::Tunnel,
    tunnel_node::{TunnelNode, node_of_credential},
};
use vpc_command_line::output::{Line, Mark, Report, list};
use vpc_k8s::objects::Readable;
use vpc_types::{labels, names::POD_SUBDOMAIN};

use crate::{
    member::{MemberSummary, members},
    session::{Session, await_manager},
};

const MAX_CANDIDATES: usize = 8;

/// A member's public key that holds an address in a network.
struct Key<'a> {
    network: &'a str,
    hash: &'a str,
    /// A key always has at least one claim.
    claims: Vec<&'a AddressClaim>,
    connected: Option<&'a MemberSummary>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Barred {
    member: String,
    network: String,
    key_hash: String,
    /// The Secret that holds the new token of the member's TunnelNode.
    secret_ref: Option<SecretRef>,
    /// Describes the credential that would still admit the member under a new key, and how to revoke it.
    remaining: Option<String>,
}

pub async fn revoke(session: &Session, word: &str, network: Option<&str>) -> anyhow::Result<bool> {
    let (claims, tunnels, networks) =
        tokio::try_join!(session.all::<AddressClaim>(), session.all::<Tunnel>(), session.all::<VPCNetwork>())?;
    let members = members(tunnels, None);
    let key = find(keys(&claims, &members), &networks, word, network).map_err(|error| {
        let name = word.split('.').next().unwrap_or_default();
        let is_device =
            |claim: &AddressClaim| claim.spec.holder.kind == DEVICE_HOLDER && claim.spec.holder.name == name;
        let hint = format!("{name} is a VPCDevice, so run `kubectl vpc device remove {name}`");
        if claims.iter().any(is_device) { error.context(hint) } else { error }
    })?;
    for claim in &key.claims {
        // The patch ignores the resourceVersion, so a member cannot delay it by renewing its claim repeatedly.
        let patch = json!({"spec": {"revoked": true}});
        let patched = session.cluster.all::<AddressClaim>().patch_any_version(&claim.metadata, patch).await?;
        let is_barred = patched.readable().is_some_and(|claim| claim.spec.revoked);
        anyhow::ensure!(is_barred, "this cluster's AddressClaims cannot bar a key: upgrade the chart");
    }
    let mut secret_ref = None;
    for claim in &key.claims {
        let replaced = await_new_token(session, claim).await;
        secret_ref = replaced.context("the key is barred, but its TunnelNode has no new token yet")?.or(secret_ref);
    }
    let (member, remaining) = (key.name().to_owned(), key.remaining());
    let barred =
        Barred { member, network: key.network.to_owned(), key_hash: key.hash.to_owned(), secret_ref, remaining };
    session.print(&barred).map(|()| true)
}

/// If the claim enrolled with a TunnelNode's current credential, waits for a new token and returns its Secret.
async fn await_new_token(session: &Session, claim: &AddressClaim) -> anyhow::Result<Option<SecretRef>> {
    let Some(node) = claim.spec.credential.as_deref().and_then(node_of_credential) else { return Ok(None) };
    let node = session.cluster.all::<TunnelNode>().get(node).await?;
    let credentials = node.and_then(|node| node.0.ok()?.status?.credentials);
    let Some(credentials) = credentials.filter(|current| current.id == claim.spec.credential) else { return Ok(None) };
    // The manager removes the credential from the claim once the old token is invalid.
    let is_replaced = async || {
        let now = session.cluster.all::<AddressClaim>().get(&claim.name_any()).await?;
        Ok(now.as_ref().and_then(|now| now.readable()?.spec.credential.as_ref()).is_none().then_some(()))
    };
    await_manager("replaced the token", is_replaced).await.map(|()| credentials.secret_ref)
}

fn keys<'a>(claims: &'a [AddressClaim], members: &'a [MemberSummary]) -> Vec<Key<'a>> {
    let mut keys = BTreeMap::new();
    for claim in claims.iter().filter(|claim| claim.spec.holder.kind == MEMBER_HOLDER) {
        let (network, hash) = (claim.spec.holder.network.as_deref().unwrap_or_default(), &*claim.spec.holder.name);
        let new = || Key { network, hash, claims: Vec::new(), connected: None };
        keys.entry((network, hash)).or_insert_with(new).claims.push(claim);
    }
    for member in members {
        let hash = member.labels().get(labels::AGENT_INSTANCE).map_or("", String::as_str);
        keys.entry((&member.network, hash)).and_modify(|key| key.connected = Some(member));
    }
    keys.into_values().collect()
}

/// Finds the one key that `word` names. A key that is already revoked is considered only if no other key matches.
fn find<'a>(
    mut keys: Vec<Key<'a>>,
    networks: &[VPCNetwork],
    word: &str,
    network: Option<&str>,
) -> anyhow::Result<Key<'a>> {
    keys.retain(|key| {
        let own = networks.iter().find(|own| own.metadata.name.as_deref() == Some(key.network));
        network.is_none_or(|network| network == key.network) && key.goes_by(word, own)
    });
    if !keys.iter().all(Key::is_barred) {
        keys.retain(|key| !key.is_barred());
    }
    if keys.len() > 1 {
        let candidates = list(keys.iter().take(MAX_CANDIDATES).map(Key::describe));
        bail!(
            "{word} fits {} members ({candidates}): give a whole name or a key's hash, or pass --network",
            keys.len()
        );
    }
    keys.pop()
        .with_context(|| format!("no member is named {word}: `kubectl get vpcclaim` lists them, connected or not"))
}

impl Key<'_> {
    fn name(&self) -> &str {
        let recorded = || self.claims.iter().find_map(|claim| claim.spec.names.first());
        self.connected.map(|member| &member.name).or_else(recorded).map_or(self.hash, String::as_str)
    }

    fn is_barred(&self) -> bool {
        self.claims.iter().any(|claim| claim.spec.revoked)
    }

    fn goes_by(&self, word: &str, network: Option<&VPCNetwork>) -> bool {
        let word = word.trim_end_matches('.').to_ascii_lowercase();
        let domain = network.and_then(|network| network.status.as_ref()?.domain.as_ref());
        let word = domain.and_then(|domain| word.strip_suffix(&format!(".{domain}"))).unwrap_or(&word);
        let is_name =
            |name: &String| name.strip_prefix(word).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        let index = word.parse().ok().and_then(|address| network?.ranges()?.owner_of(address));
        let is_claim = |claim: &&AddressClaim| {
            claim.spec.names.iter().any(is_name) || index.is_some() && index == claim.spec.index
        };
        self.hash == word
            || self.claims.iter().any(is_claim)
            || self.connected.is_some_and(|member| member.goes_by(word))
    }

    fn describe(&self) -> String {
        let state = if self.connected.is_some() { "connected" } else { "offline" };
        format!("{} in {}, {state}, with the key hash {}", self.name(), self.network, self.hash)
    }

    /// Explains how the member could rejoin under a new key. This command replaces only a TunnelNode's token, since no
    /// other token can be replaced without disconnecting other members.
    fn remaining(&self) -> Option<String> {
        let has = |prefix| {
            self.claims.iter().any(|claim| claim.spec.credential.as_ref().is_some_and(|id| id.starts_with(prefix)))
        };
        let network = self.network;
        if has("sha256:") {
            return Some(format!("the network's token admits it under a new key: run `kubectl vpc rotate {network}`"));
        }
        if has("login:") {
            return Some("its user can log in under a new key: run `kubectl vpc revoke --user NAME`".to_owned());
        }
        if !has("pod:") {
            return None;
        }
        let recorded = self.name().strip_suffix(&format!(".{POD_SUBDOMAIN}")).and_then(|rest| rest.rsplit_once('.'));
        let (pod, namespace) = recorded.unwrap_or(("NAME", "NAMESPACE"));
        // The DNS name truncates a long pod name, so only a Tunnel has the full name.
        let identity = self.connected.and_then(|member| member.tunnels[0].spec.identity.as_ref());
        let pod = identity.map_or(pod, |identity| &identity.name);
        let account = identity.map_or("its ServiceAccount", |identity| &identity.issuer);
        Some(format!(
            "its pod's token admits it under a new key: run `kubectl -n {namespace} delete pod {pod}`, and to keep new \
             pods out, take {account} off spec.serviceAccounts of VPCNetwork {network}"
        ))
    }
}

impl Report for Barred {
    fn lines(&self) -> Vec<Line> {
        let Self { member, network, key_hash, .. } = self;
        let headline =
            format!("{member} is revoked: the key with the hash {key_hash} is barred from network {network}");
        let replaced = self.secret_ref.as_ref().map(|SecretRef { namespace, name }| {
            Line::new(format!(
                "the old token enrols nobody, and Secret {namespace}/{name} has a new one; other enrolments stay"
            ))
        });
        let remaining = self.remaining.as_ref().map(|remaining| Line::marked(Mark::Bad, remaining));
        vec![Line::marked(Mark::Good, headline).with(replaced.into_iter().chain(remaining))]
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;
    use crate::snapshot::tests::object;

    #[test]
    fn a_word_means_one_key_or_is_refused_with_the_candidates() {
        let claims = [
            ("red", "k2", "a.lab.node", false),
            ("red", "k3", "b.lab.node", false),
            ("red", "k4", "b.lab.node", true),
            ("blue", "k5", "a.lab.node", false),
        ];
        let claim = |(index, (network, hash, name, revoked)): (u32, (&str, &str, &str, bool))| {
            let holder = json!({"kind": MEMBER_HOLDER, "name": hash, "network": network});
            let names = [name, "lab.node"];
            object("c", json!({"networkID": 1, "index": index, "holder": holder, "names": names, "revoked": revoked}))
        };
        let claims: Vec<AddressClaim> = (2..).zip(claims).map(claim).collect();
        let status = json!({"overlayCIDR": "fd61:706f:7879:0:100::/72", "domain": "red.z"});
        let networks = [from_value(json!({"metadata": {"name": "red"}, "spec": {}, "status": status})).unwrap()];
        let found = |word, network| {
            find(keys(&claims, &[]), &networks, word, network)
                .map_or_else(|error| error.to_string(), |key| key.hash.into())
        };
        for (word, network, hash) in [
            ("a", Some("red"), "k2"),
            ("A.lab.node.red.z.", None, "k2"),
            ("198.19.0.2", None, "k2"),
            ("b", None, "k3"),
            ("k4", None, "k4"),
        ] {
            assert_eq!(found(word, network), hash, "{word}");
        }
        for (word, network, parts) in
            [("a", None, ["k2", "k5"]), ("lab", Some("red"), ["k2", "k3"]), ("", None, ["no member", "vpcclaim"])]
        {
            assert!(parts.iter().all(|part| found(word, network).contains(part)), "{word}");
        }
    }
}
