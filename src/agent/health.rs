//! Runs `--health-check`, which decides whether a connected member is ready for a service's connections.

use std::{fmt, str::FromStr, time::Duration};

use anyhow::{Context, bail, ensure};
use hyper::Uri;
use tokio::{
    net::TcpStream,
    sync::watch,
    time::{sleep, timeout},
};
use vpc_protocol::control::MemberState;
use vpc_runtime::http_client;
use vpc_types::names::HostPort;

/// A single failed probe must not move traffic to other members.
const FAILURES_TO_FALL: u32 = 2;
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    address: HostPort,
    /// The path for an HTTP check. Without one, a successful TCP connection passes.
    http_path: Option<String>,
}

impl Check {
    pub async fn run(self, interval: Duration, state: watch::Sender<MemberState>) -> anyhow::Result<()> {
        let (mut failures, mut verdict) = (FAILURES_TO_FALL, None);
        loop {
            let outcome = timeout(interval.max(SHORTEST_TIMEOUT), self.probe()).await.context("no answer").flatten();
            failures = if outcome.is_ok() { 0 } else { failures.saturating_add(1) };
            let ready = failures < FAILURES_TO_FALL;
            if verdict.replace(ready) != Some(ready) {
                match outcome {
                    Ok(()) => tracing::info!("ready: {self} passes"),
                    Err(error) => tracing::warn!("not ready: {self} fails ({error})"),
                }
                state.send_modify(|state| state.ready = ready);
            }
            sleep(interval).await;
        }
    }

    async fn probe(&self) -> anyhow::Result<()> {
        match &self.http_path {
            None => drop(TcpStream::connect(self.address.as_str()).await?),
            Some(path) => {
                let status = http_client::get(&self.address, path).await?.response.status().as_u16();
                ensure!((200..400).contains(&status), "it answers {status}");
            }
        }
        Ok(())
    }
}

impl FromStr for Check {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        const FORM: &str =
            "expected tcp://HOST:PORT or http://HOST[:PORT][/PATH], such as http://127.0.0.1:8080/healthz";
        let (scheme, rest) = text.trim().split_once("://").context(FORM)?;
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        ensure!(
            rest.bytes().all(|byte| byte.is_ascii_graphic()),
            "the URL must be ASCII without spaces: escape the rest"
        );
        let (address, http_path) = match scheme.to_ascii_lowercase().as_str() {
            "tcp" if path.len() <= 1 => (authority.parse(), None),
            "http" => {
                let address = authority.parse().or_else(|_| format!("{authority}:80").parse());
                (address, Some(format!("/{}", path.strip_prefix('/').unwrap_or(path))))
            }
            _ => bail!(FORM),
        };
        ensure!(http_path.iter().all(|path| path.parse::<Uri>().is_ok()), "the URL's path has a character to escape");
        Ok(Self { address: address.ok().context(FORM)?, http_path })
    }
}

/// The path is left out, since its query string may hold a secret.
impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the health check at {}", self.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_is_tcp_or_http_and_its_path_stays_on_one_line() {
        let read = |text: &str| text.parse().map(|check: Check| (check.address.to_string(), check.http_path));
        assert_eq!(read("tcp://[::1]:5432").unwrap(), ("[::1]:5432".into(), None));
        assert_eq!(read("HTTP://localhost?a=B").unwrap(), ("localhost:80".into(), Some("/?a=B".into())));
        for text in
            ["", "localhost:80", "tcp://db", "tcp://db:1/path", "https://web", "http://", "http://web/a\r\nb: c"]
        {
            assert!(read(text).is_err(), "{text:?}");
        }
    }
}
