//! Fetches the identity providers' keys and watches whether they answer, so that relays need no way out of the cluster.

mod plan;

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Context;
use chrono::Utc;
use futures::{StreamExt, stream::FuturesUnordered};
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};
use vpc_api::{identity_provider::IdentityProvider, network::VPCNetwork};
use vpc_k8s::{cache::Cache, controller::Queue, objects::Readable};
use vpc_oidc::{
    discovery::Discovery,
    http::{Http, Unreachable},
    keys,
};
use vpc_transport::reach::HostConnector;

pub use self::plan::Findings;
use self::plan::{Check, Fault, Found, Observation};

/// Dex and Keycloak sign with a new key as soon as they publish it, and its tokens are refused until the next check.
const LONGEST_INTERVAL: Duration = Duration::from_secs(15);
const SECOND_TRY: Duration = Duration::from_secs(1);
const PARALLEL_CHECKS: usize = 32;

/// What a check depends on. Networks with the same provider share one.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Source {
    issuer: String,
    keys_url: Option<String>,
    ca_bundle: String,
}

#[derive(Default)]
pub struct Monitor {
    observations: Mutex<HashMap<Source, Observation>>,
    queue: OnceLock<Queue<VPCNetwork>>,
}

/// The networks that use a source, and how often they need it checked.
type Uses = HashMap<Source, (Vec<String>, Duration)>;

impl Source {
    fn of(provider: &IdentityProvider) -> Self {
        let IdentityProvider { issuer, keys_url, ca_bundle, .. } = provider.clone();
        Self { issuer, keys_url, ca_bundle }
    }
}

impl Monitor {
    /// The network controller is the only writer of a network's status, so the monitor wakes it after each check.
    pub fn report_to(&self, queue: Queue<VPCNetwork>) {
        self.queue.set(queue).ok();
    }

    pub fn findings(&self, network: &VPCNetwork) -> Findings {
        let observations = self.observations.lock();
        plan::findings(network, |provider| observations.get(&Source::of(provider)))
    }

    pub async fn run(self: Arc<Self>, networks: Arc<Cache<VPCNetwork>>) -> anyhow::Result<()> {
        let changed = Arc::new(Notify::new());
        let listener = changed.clone();
        let _subscription = networks.subscribe(move |change| {
            let [old, new] = [&change.old, &change.new].map(|side| {
                side.as_ref().and_then(|it| it.readable()).map_or(&[][..], |it| &it.spec.identity_providers)
            });
            if old != new {
                listener.notify_one();
            }
        });
        let (mut uses, mut checks) = (Uses::new(), FuturesUnordered::new());
        // A source that is being checked has `None`.
        let mut next_checks = HashMap::<Source, Option<Instant>>::new();
        loop {
            let next = next_checks.iter().filter_map(|(source, at)| Some((source, (*at)?))).min_by_key(|(_, at)| *at);
            let (source, due) =
                next.filter(|_| checks.len() < PARALLEL_CHECKS).map(|(it, at)| (it.clone(), at)).unzip();
            tokio::select! {
                () = changed.notified() => {
                    uses = uses_in(&networks);
                    next_checks.retain(|source, at| at.is_none() || uses.contains_key(source));
                    self.observations.lock().retain(|source, _| uses.contains_key(source));
                    uses.keys().for_each(|source| _ = next_checks.entry(source.clone()).or_insert(Some(Instant::now())));
                }
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    next_checks.extend(source.clone().map(|source| (source, None)));
                    checks.extend(source.map(async |source| (check(&source).await, source)));
                }
                Some((check, source)) = checks.next() => {
                    next_checks.remove(&source);
                    let Some((names, interval)) = uses.get(&source) else { continue };
                    let is_in_doubt = self.note(&source, check, names);
                    next_checks.insert(source, Some(Instant::now() + if is_in_doubt { SECOND_TRY } else { *interval }));
                }
            }
        }
    }

    /// Records a check, and returns whether it should be repeated soon.
    fn note(&self, source: &Source, check: Check, networks: &[String]) -> bool {
        let mut observations = self.observations.lock();
        let before = observations.remove(source);
        let had_fault = before.as_ref().and_then(|before| before.fault.clone());
        let after = Observation::after(before, check, Utc::now().timestamp());
        match &after.fault {
            fault if *fault == had_fault => {}
            Some(fault) => tracing::warn!("identity provider {}: {}", source.issuer, fault.message.escape_debug()),
            None => tracing::info!("identity provider {} can be used again", source.issuer),
        }
        let is_in_doubt = after.is_in_doubt;
        observations.insert(source.clone(), after);
        networks.iter().for_each(|name| _ = self.queue.get().inspect(|queue| queue.push(name)));
        is_in_doubt
    }
}

fn uses_in(networks: &Cache<VPCNetwork>) -> Uses {
    let mut uses = Uses::new();
    for network in networks.all().iter().filter_map(|network| network.readable()) {
        for provider in &network.spec.identity_providers {
            let (names, interval) = uses.entry(Source::of(provider)).or_insert((Vec::new(), LONGEST_INTERVAL));
            names.push(network.name_any());
            *interval = Duration::from_secs(provider.confirmation_seconds() as u64).min(*interval);
        }
    }
    uses
}

async fn check(source: &Source) -> Check {
    let mut found = None;
    let steps = async {
        let http = Http::new(&source.ca_bundle, &HostConnector)?;
        let (url, discovery) = match &source.keys_url {
            Some(url) => (url.clone(), None),
            None => Discovery::fetch(&http, &source.issuer).await.map(|it| (it.jwks_uri.clone(), Some(it)))?,
        };
        let keys = keys::usable(&http.get_json(&url).await?).with_context(|| format!("cannot use {url}"))?;
        let (has_keys, login) = (!keys.is_empty(), discovery.filter(Discovery::offers_login));
        found = Some(Found { keys, offers_login: login.is_some() });
        anyhow::ensure!(has_keys, "{url} lists no signing key for RSA, P-256, P-384 or Ed25519");
        // A cache in front of the provider may go on serving the two documents while nobody can renew.
        match login.and_then(|discovery| discovery.token_endpoint) {
            Some(endpoint) => http.check(&endpoint).await,
            None => Ok(()),
        }
    };
    let describe = |error: anyhow::Error| Fault {
        is_outage: error.is::<Unreachable>(),
        message: format!("{:.600}", format!("{error:#}")),
    };
    let fault = steps.await.err().map(describe);
    Check { found, fault }
}
