//! Implements `kubectl vpc invite`, and builds the link that `join` also prints.

use std::collections::HashSet;

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde::Serialize;
use vpc_api::{
    condition::{self, Conditioned, PROVIDERS_READY},
    network::VPCNetwork,
    relay::Relay,
};
use vpc_auth::trust::Anchors;
use vpc_command_line::output::{self, Line, Report, list};
use vpc_k8s::{
    objects::Readable,
    secrets::{self, CA_CERT, TRUST},
};
use vpc_types::{
    join_link::JoinLink,
    names::{HostPort, parse_dns_label},
};

use super::session::Session;

/// A few relays are enough, because an agent learns about the others from whichever one it reaches.
const MAX_LISTED_RELAYS: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    /// The VPCNetwork to join
    #[arg(value_parser = parse_dns_label)]
    network: String,
    /// Which of its identity providers people log in with [default: the first that offers logins]
    #[arg(long, value_name = "NAME", value_parser = parse_dns_label)]
    provider: Option<String>,
    /// What agents dial; may be repeated [default: the network's ready relays]
    #[arg(long, value_delimiter = ',', value_name = "HOST:PORT")]
    relay: Vec<HostPort>,
}

#[derive(Serialize)]
struct Invitation {
    network: String,
    link: String,
}

/// Only the link goes to standard output, so that scripts can take it from there.
pub async fn run(session: &Session, Options { network: name, provider, relay }: Options) -> anyhow::Result<bool> {
    let network: VPCNetwork = session.get(&name).await?;
    let providers = Vec::from_iter(network.spec.identity_providers.iter().map(|provider| &provider.name));
    if let Some(provider) = &provider {
        ensure!(
            providers.contains(&provider),
            "network {name} has no identity provider {provider}, only: {}",
            list(&providers)
        );
    }
    let (relays, namespace) = (relays_of(session, &network, &relay).await?, session.namespace().await);
    let trust = session.cluster.within::<Secret>(&namespace).get(TRUST).await?;
    let bundle = trust.and_then(|secret| secrets::text(&secret, CA_CERT));
    let bundle =
        bundle.with_context(|| format!("there is no Secret {TRUST} in {namespace}: run `kubectl vpc doctor`"))?;
    let offers_login = network
        .provider_statuses()
        .iter()
        .any(|it| it.offers_login && provider.as_ref().is_none_or(|name| *name == it.name));
    let link = JoinLink { provider, ..link_to(&name, relays, &bundle)? }.to_string();
    session.print(&Invitation { network: name.clone(), link: link.clone() })?;

    let command = format!("sudo vpc-dataplane agent --join {}", for_shell(&link));
    let problem = condition::find(network.conditions(), PROVIDERS_READY).filter(|ready| !ready.holds());
    // Of a provider that has never answered, nobody knows whether it offers logins.
    if session.format.is_none() && (offers_login || problem.is_none()) {
        output::note(&match offers_login {
            true => "It holds no secret. People run this, or with --userspace in place of sudo:".to_owned(),
            false => format!("Network {name} has no identity provider to log in with, so the link needs a token too:"),
        });
        output::note(&format!("  {command}{}", if offers_login { "" } else { " --token-file FILE" }));
    }
    if let Some(problem) = problem {
        output::note(&format!("warning: identity provider {}", problem.message));
    }
    Ok(true)
}

pub fn link_to(network: &str, relays: Vec<HostPort>, ca_bundle: &str) -> anyhow::Result<JoinLink> {
    let fingerprints = Anchors::new(ca_bundle, 0).fingerprints();
    ensure!(!fingerprints.is_empty(), "the manager's {CA_CERT} holds no certificate: run `kubectl vpc doctor`");
    Ok(JoinLink { relays, network: network.to_owned(), fingerprints, provider: None })
}

/// Returns `given` or, if that is empty, the addresses of the network's ready relays.
pub async fn relays_of(session: &Session, network: &VPCNetwork, given: &[HostPort]) -> anyhow::Result<Vec<HostPort>> {
    if !given.is_empty() {
        return Ok(given.to_vec());
    }
    let relays = session.cluster.all::<Relay>().list().await?;
    let open: Vec<_> =
        relays.iter().filter_map(Readable::readable).filter(|relay| relay.is_open_to(network.labels())).collect();
    ensure!(!open.is_empty(), "no ready relay serves network {}: run `kubectl vpc doctor`", network.name_any());
    let usable = |relay: &&Relay| {
        relay.outside_addresses().filter_map(|address| address.parse::<HostPort>().ok()).collect::<Vec<_>>()
    };
    let mut seen = HashSet::new();
    let addresses: Vec<_> = open
        .iter()
        .map(usable)
        .filter(|found| !found.is_empty())
        .take(MAX_LISTED_RELAYS)
        .flatten()
        .filter(|at| seen.insert(at.clone()))
        .collect();
    ensure!(
        !addresses.is_empty(),
        "only pods can reach the relays: set the chart's relay.expose.type, or pass --relay"
    );
    Ok(addresses)
}

pub fn for_shell(word: &str) -> String {
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=,".contains(c));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

impl Report for Invitation {
    fn lines(&self) -> Vec<Line> {
        vec![Line::new(&self.link)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_for_the_shell_stays_one_word() {
        assert_eq!(
            ["--relay=a:1", "--relay=[::1]:1", "a'; $(b)"].map(for_shell),
            ["--relay=a:1", "'--relay=[::1]:1'", r"'a'\''; $(b)'"]
        );
    }
}
