//! Asks relays for what an agent needs before it can join: the CAs, and the identity providers.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use axum::body::Body;
use hyper::{Request, StatusCode, header};
use rustls::ClientConfig;
use vpc_auth::{certificates::RELAY_NAME, tls, trust::Anchors};
use vpc_platform::text_file;
use vpc_protocol::login::{self, LoginOffer};
use vpc_runtime::{logging::LogOnce, retry::Backoff};
use vpc_transport::{
    connect,
    https::{self, Answer},
    reach::HostConnector,
};
use vpc_types::names::HostPort;

use crate::{dial, link::CA_FILE, state};

const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

pub struct Relays {
    state_dir: PathBuf,
    addresses: Vec<HostPort>,
}

impl Relays {
    pub fn new(state_dir: &Path, given: &[HostPort]) -> Self {
        let mut learned = state::learned_relays(state_dir).addresses();
        learned.retain(|address| !given.contains(address));
        Self { state_dir: state_dir.to_owned(), addresses: [given, &learned].concat() }
    }

    /// Returns the certificates that have these fingerprints, in PEM. It tries until it has them, as a join does.
    pub async fn await_authorities(&self, fingerprints: &[String], report: impl Fn(&str)) -> String {
        let pick = |answer: Answer| {
            let pem = Anchors::new(&String::from_utf8_lossy(answer.response.body()), 0).pem_of(fingerprints);
            ensure!(!pem.is_empty(), "its CA does not have the link's fingerprint: ask for a new link");
            Ok(pem)
        };
        let (mut backoff, mut log_once) = (RETRY, LogOnce::default());
        loop {
            match async { self.ask(tls::unverified_config()?, login::TRUST_PATH, pick).await }.await {
                Ok(pem) => return pem,
                Err(error) => {
                    report(&format!("{error:#}"));
                    log_once.raise(&format!("{error:#}"));
                }
            }
            backoff.wait().await;
        }
    }

    /// Returns the network's providers, and the fingerprint of the CA that has verified the relay which named them.
    pub async fn offers(&self, network: &str) -> anyhow::Result<(Vec<LoginOffer>, String)> {
        let anchors = state::read_trust(&self.state_dir)?.anchors(&text_file::read(&self.state_dir.join(CA_FILE))?);
        let read = |answer: Answer| {
            let basis = anchors.basis_of(&answer.certificate).context("its certificate is revoked")?;
            Ok((serde_json::from_slice(answer.response.body())?, basis.fingerprint()))
        };
        self.ask(tls::agent_config(anchors.clone())?, &login::offers_path(network), read).await
    }

    /// Returns the first answer that `accept` takes, or else the first relay's problem.
    async fn ask<T>(
        &self,
        tls: Arc<ClientConfig>,
        path: &str,
        accept: impl Fn(Answer) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let ask = async |relay: &HostPort| {
            let request = Request::get(path).header(header::HOST, RELAY_NAME).body(Body::empty())?;
            let stream = dial::reach(relay, &HostConnector).await?;
            let answer = https::exchange(stream, (tls.clone(), RELAY_NAME), request, dial::explain_tls).await?;
            let status = answer.response.status();
            ensure!(status != StatusCode::NOT_FOUND, "it is too old for links: upgrade it");
            ensure!(status.is_success(), "it answers {status}");
            accept(answer)
        };
        let first_problem = parking_lot::Mutex::new(None);
        let attempts = self.addresses.iter().enumerate().map(async |(place, relay)| {
            let answer = ask(relay).await.with_context(|| format!("cannot ask relay {relay}"));
            answer.map_err(|problem| drop((place == 0).then(|| first_problem.lock().replace(problem))))
        });
        let answer = connect::race(attempts).await;
        answer.map_err(|()| first_problem.into_inner().unwrap_or_else(|| anyhow::anyhow!("there is no relay")))
    }
}
