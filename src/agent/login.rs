//! Logs a person in with the network's identity provider, and out again. `vpc-dataplane login` and `logout` work on the
//! state directory, which a running agent follows.

mod flows;
pub(crate) mod relays;
pub(crate) mod renewal;
mod schedule;
pub(crate) mod session;
pub(crate) mod stored;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use chrono::Utc;
use tokio::time::{sleep, timeout};
use vpc_command_line::output;
use vpc_oidc::{
    client::{Provider, Refused},
    keys,
};
use vpc_runtime::tasks::unless;
use vpc_transport::reach::HostConnector;
use vpc_types::{join_link::JoinLink, names::parse_dns_label};

pub use self::flows::Flow;
use self::{relays::Relays, stored::Login};
use super::{TokenFile, inspect, link};

const FILE_CHECK_INTERVAL: Duration = Duration::from_millis(250);
const VERDICT_TIMEOUT: Duration = Duration::from_secs(15);
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// Selects a state directory.
#[derive(clap::Args, Debug)]
pub struct Place {
    /// Which network, if this host has joined several
    #[arg(long, env = "VPC_NETWORK", value_parser = parse_dns_label)]
    network: Option<String>,
    /// The agent's --state-dir, or a folder of such [default: this user's]
    #[arg(long, env = "VPC_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

#[derive(clap::Args, Debug)]
pub struct Options {
    /// How to log in [default: in the browser, if this session has one]
    #[arg(long, env = "VPC_LOGIN_WITH", value_name = "WAY")]
    login_with: Option<Flow>,
    #[command(flatten)]
    place: Place,
}

impl Place {
    fn find(&self) -> anyhow::Result<(PathBuf, JoinLink)> {
        let found = link::find(self.state_dir.as_deref(), self.network.as_deref())?;
        let cure = "run `vpc-dataplane agent --join LINK`, or use the agent's sudo or --state-dir here too";
        let (dir, start) = found.with_context(|| format!("no agent of this user has joined with a link: {cure}"))?;
        Ok((dir, start.link.parse()?))
    }
}

pub async fn run(Options { login_with, place }: Options) -> anyhow::Result<bool> {
    let (dir, link) = place.find()?;
    flows::log_in(&dir, &link, &Relays::new(&dir, &link.relays), login_with, true).await?;
    if !inspect::is_running(&dir).await {
        output::note("If no agent is waiting for this login, start one with `vpc-dataplane agent`.");
        return Ok(true);
    }
    match timeout(VERDICT_TIMEOUT, await_verdict(&dir)).await {
        Ok(Ok(user)) => output::note(&format!("Network {} has admitted {}.", link.network, user.escape_debug())),
        Ok(Err(refusal)) => bail!("network {} refuses this login: {refusal}", link.network),
        Err(_) => bail!("no relay has taken this login yet: `vpc-dataplane status` says why"),
    }
    Ok(true)
}

/// Waits for a relay's word on the stored login's token.
async fn await_verdict(dir: &Path) -> Result<String, String> {
    loop {
        if let (Ok(Some(verdict)), Ok(Some(login))) = (inspect::verdict(dir).await, Login::read(dir))
            && verdict.token_hash == keys::hash_of(&login.id_token)
        {
            return verdict.outcome;
        }
        sleep(FILE_CHECK_INTERVAL).await;
    }
}

pub async fn log_out(place: Place) -> anyhow::Result<bool> {
    let (dir, JoinLink { network, .. }) = place.find()?;
    let login = Login::read(&dir).transpose();
    Login::delete(&dir)?;
    let Some(login) = login else {
        output::note(&format!("Nobody is logged in to network {network}."));
        return Ok(true);
    };
    // The provider is called afterwards, since the agent's routes may lead nowhere by now.
    let stopped = async {
        while inspect::is_running(&dir).await {
            sleep(FILE_CHECK_INTERVAL).await;
        }
    };
    timeout(STOP_TIMEOUT, stopped).await.ok().context("the tokens are deleted, but the agent still runs: stop it")?;
    // A refresh that was under way may have stored its tokens meanwhile.
    let login = Login::read(&dir).ok().flatten().or(login.ok());
    Login::delete(&dir)?;
    output::note(&format!("Logged out of network {network}."));
    if let Some(Login { offer, client, refresh_token: Some(token), .. }) = login {
        let revoked = async { Provider::discover(&offer, &HostConnector).await?.revoke(&client, &token).await };
        if let Err(error) = revoked.await {
            output::note(&format!("The refresh token is deleted here, but not revoked at its provider: {error:#}"));
        }
    }
    Ok(true)
}

/// Logs in, unless the stored login is still of use and `may_keep` is set.
pub(crate) async fn ensure(
    dir: &Path,
    link: &JoinLink,
    relays: &Relays,
    flow: Option<Flow>,
    may_keep: bool,
) -> anyhow::Result<()> {
    let mut stored = Login::read(dir).unwrap_or_else(|error| {
        tracing::warn!("{error:#}");
        None
    });
    if let Some(login) = stored.as_mut().filter(|_| may_keep)
        && is_usable(dir, login).await?
    {
        return Ok(());
    }
    let by_another_process = async {
        while !Login::read(dir).is_ok_and(|now| now.is_some() && now != stored) {
            sleep(FILE_CHECK_INTERVAL).await;
        }
    };
    let is_fresh = stored.as_ref().is_some_and(|login| login.is_revoked);
    unless(by_another_process, flows::log_in(dir, link, relays, flow, is_fresh)).await.unwrap_or(Ok(()))
}

/// Refreshes the login if that is due. A provider that cannot be reached is no reason to give it up.
async fn is_usable(dir: &Path, login: &mut Login) -> anyhow::Result<bool> {
    let now = Utc::now().timestamp();
    if login.is_revoked || login.refresh_token.is_none() {
        return Ok(!login.is_revoked && now - login.obtained_at < login.offer.session_seconds.into());
    }
    if !schedule::is_due(login, login.offer.renewal_seconds, now) {
        return Ok(true);
    }
    let before = login.clone();
    let outcome = login.refresh(&HostConnector).await;
    // A login or a logout that has come meanwhile stands.
    if Login::read(dir)? != Some(before) {
        return Ok(true);
    }
    login.write(dir)?;
    Ok(!outcome.is_err_and(|error| error.is::<Refused>()))
}

/// Resolves once `vpc-dataplane logout` has deleted the login.
pub(crate) async fn logged_out(token: &TokenFile) {
    let TokenFile::Login(dir) = token else { return std::future::pending().await };
    while !Login::is_deleted(dir) {
        sleep(FILE_CHECK_INTERVAL).await;
    }
    tracing::info!("logged out");
}
