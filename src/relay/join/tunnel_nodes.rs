//! Authenticates agents by their TunnelNodes. It does no I/O. Times are in seconds since the Unix epoch.

use std::collections::HashMap;

use anyhow::ensure;
use ipnet::IpNet;
use kube::{Resource, ResourceExt};
use vpc_api::{
    grant::Grant,
    tunnel_node::{Enrolments, TunnelNode, credential_prefix},
};
use vpc_auth::{jwt::Jwks, token::Token};
use vpc_k8s::objects::{Readable, Stored};
use vpc_protocol::control::{Reason, Refusal};
use vpc_types::{address::is_default, labels::Labels};

use super::admission::{Admission, review_domains};

#[derive(Clone, Debug, PartialEq)]
pub struct TunnelNodeConfig {
    pub name: String,
    uid: String,
    pub credential_id: String,
    network: Option<String>,
    pub grant: Grant,
    /// Whether default routes are allowed. With `None`, the grant decides.
    egress: Option<bool>,
    pub max_agents: Option<usize>,
    expires_at: Option<i64>,
    tokens_valid_from: Option<i64>,
    pub enrolments: Option<Enrolments>,
}

impl TunnelNodeConfig {
    pub fn apply_grant(&self, declared: &Labels, routes: &[IpNet], allows_egress: bool) -> anyhow::Result<Labels> {
        let (defaults, subnets): (Vec<_>, Vec<_>) = routes.iter().partition(|route| is_default(**route));
        let is_allowed = defaults.is_empty()
            || self.egress.unwrap_or_else(|| self.grant.apply(&Labels::new(), &defaults, true).is_ok());
        ensure!(is_allowed, "a default route is not allowed: leave it out, or set spec.egressGateway.enabled");
        self.grant.apply(declared, &subnets, allows_egress && self.egress != Some(false))
    }

    /// Returns the network that this TunnelNode admits agents to, unless the TunnelNode has expired.
    pub fn network_at(&self, now: i64) -> Option<&str> {
        self.network.as_deref().filter(|_| self.expires_at.is_none_or(|time| now < time))
    }
}

#[derive(Default)]
pub struct TunnelNodes {
    by_credential: HashMap<String, TunnelNodeConfig>,
    credential_of: HashMap<String, String>,
    pub jwks: Jwks,
}

impl TunnelNodes {
    /// Updates or removes a TunnelNode, and returns whether the change affects its connected agents.
    pub fn set(&mut self, name: &str, stored: Option<&Stored<TunnelNode>>) -> bool {
        let old = self.credential_of.remove(name).and_then(|id| self.by_credential.remove(&id));
        let new =
            stored.filter(|node| node.meta().deletion_timestamp.is_none()).and_then(|node| config(node, old.as_ref()));
        // A TunnelNode whose status was copied from another must not take over the other's agents.
        let new = new.filter(|new| new.credential_id.starts_with(&credential_prefix(name)));
        let for_connected = |config: &TunnelNodeConfig| TunnelNodeConfig {
            tokens_valid_from: None,
            enrolments: None,
            ..config.clone()
        };
        let changed = new.as_ref().map(for_connected) != old.as_ref().map(for_connected);
        if let Some(new) = new {
            self.credential_of.insert(name.to_owned(), new.credential_id.clone());
            self.by_credential.insert(new.credential_id.clone(), new);
        }
        changed
    }

    pub fn get(&self, credential_id: &str) -> Option<&TunnelNodeConfig> {
        self.by_credential.get(credential_id)
    }

    pub fn named(&self, name: &str) -> Option<&TunnelNodeConfig> {
        self.get(self.credential_of.get(name)?)
    }

    pub fn any_expires_within(&self, after: i64, until: i64) -> bool {
        self.by_credential.values().filter_map(|node| node.expires_at).any(|time| after < time && time <= until)
    }

    /// Finds an agent's TunnelNode by its token or, failing that, by a credential under which its key is enrolled.
    pub fn identify(&self, token: Option<&Token>, enrolled: &[String], now: i64) -> Result<&TunnelNodeConfig, Refusal> {
        let by_token = match token.map(|token| self.jwks.verify(token, now)) {
            Some(Ok(claims)) => self
                .get(&claims.cid)
                .filter(|node| node.uid == claims.sub && node.tokens_valid_from.is_none_or(|from| claims.iat >= from))
                .ok_or("is revoked, or for no TunnelNode".to_owned()),
            Some(Err(invalid)) => Err(invalid.to_string()),
            None => Err("is missing".to_owned()),
        };
        by_token.or_else(|problem| {
            let cure = "copy the current one from the TunnelNode's Secret";
            let refusal =
                || Reason::BadCredential.because(format!("the token {problem}, and this key is not enrolled: {cure}"));
            enrolled.iter().find_map(|id| self.get(id)).ok_or_else(refusal)
        })
    }

    /// Checks that an admission's TunnelNode still exists, has not expired, and is for the same network.
    pub fn review(&self, admission: &Admission, now: i64) -> Result<(), Refusal> {
        let Some(name) = admission.tunnel_node() else { return Ok(()) };
        let refuse = |reason: Reason, why: &str| Err(reason.because(format!("TunnelNode {name} {why}")));
        let Some(node) = self.get(&admission.token_id) else {
            return refuse(Reason::Revoked, "is deleted or unreadable, or its Secret was deleted: get a new token");
        };
        match &node.network {
            _ if node.expires_at.is_some_and(|time| time <= now) => {
                refuse(Reason::Revoked, "has expired: extend its spec.expiresAt")
            }
            None => refuse(Reason::Revoked, "is for no network: set its spec.networkRef"),
            Some(network) if *network != admission.network => {
                refuse(Reason::Revoked, &format!("is for network {network}: check --network"))
            }
            Some(_) => Ok(()),
        }
    }

    /// Checks that an admission is still within its TunnelNode's grant, which depends on whether the network allows
    /// egress.
    pub fn review_grant(&self, admission: &Admission, allows_egress: bool) -> Result<(), Refusal> {
        let Some(node) = self.get(&admission.token_id) else { return Ok(()) };
        let (reason, why) = match node.apply_grant(&admission.declared, &admission.routes, allows_egress) {
            Ok(labels) if labels == admission.labels => return review_domains(admission, &node.grant),
            Ok(_) => (Reason::LabelsChanged, "gives other labels now".to_owned()),
            Err(error) => (Reason::NotAllowed, format!("does not allow this join: {error}")),
        };
        Err(reason.because(format!("TunnelNode {} {why}", node.name)))
    }
}

/// Returns a TunnelNode's settings, and uses `previous` if the status is lost. An unreadable TunnelNode admits nobody,
/// because a revocation in it would go unseen.
fn config(stored: &Stored<TunnelNode>, previous: Option<&TunnelNodeConfig>) -> Option<TunnelNodeConfig> {
    let uid = stored.uid()?;
    let previous = previous.filter(|previous| previous.uid == uid);
    let node = stored.readable()?;
    let (credential_id, tokens_valid_from, enrolments) =
        match node.status.as_ref().filter(|status| !status.conditions.is_empty()) {
            Some(status) => {
                (status.credentials.as_ref()?.id.clone()?, status.tokens_valid_from, status.enrolments.clone())
            }
            None => previous.map(|old| (old.credential_id.clone(), old.tokens_valid_from, old.enrolments.clone()))?,
        };
    Some(TunnelNodeConfig {
        name: node.name_any(),
        uid,
        credential_id,
        tokens_valid_from,
        enrolments,
        network: node.network().map(str::to_owned),
        grant: node.spec.grant.clone(),
        egress: node.spec.egress_gateway.as_ref().map(|gateway| gateway.enabled),
        max_agents: node.spec.max_agents.map(|max| max.max(0) as usize),
        expires_at: node.spec.expires_at.as_ref().map(|time| time.0.as_second()),
    })
}
