//! Takes a person through a login: in this machine's browser, or with a code to enter on another.

use std::{collections::HashMap, net::Ipv4Addr, path::Path, time::Duration};

use anyhow::{Context, bail, ensure};
use axum::Router;
use hyper::{StatusCode, Uri, header::CONNECTION};
use tokio::{net::TcpListener, sync::mpsc, time::timeout};
use vpc_command_line::output::{list, note};
use vpc_oidc::{
    client::{Attempt, Provider, Refused, Tokens},
    http, nonce,
};
use vpc_platform::browser;
use vpc_protocol::login::{Client, LoginOffer};
use vpc_transport::reach::HostConnector;
use vpc_types::join_link::JoinLink;

use super::{relays::Relays, stored::Login};
use crate::state;

const BROWSER_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    /// The authorization code flow, in this machine's browser
    Browser,
    /// The device flow, with a code to enter on any machine
    Code,
}

/// With `is_fresh`, the person must authenticate although their browser is logged in.
pub async fn log_in(
    dir: &Path,
    link: &JoinLink,
    relays: &Relays,
    flow: Option<Flow>,
    is_fresh: bool,
) -> anyhow::Result<()> {
    let (offers, ca_fingerprint) = relays.offers(&link.network).await?;
    let offer = choose(offers, link)?;
    let attempt = Attempt::new(nonce::generate(state::read_key(dir)?.public(), &ca_fingerprint), is_fresh);
    let steps = async {
        let provider = Provider::discover(&offer, &HostConnector).await?;
        note(&format!("Logging in to network {} with {}", link.network, offer.issuer));
        if flow != Some(Flow::Code) && (provider.has_code_flow() || flow.is_some()) {
            let needs_browser = flow.is_none() && provider.has_device_flow();
            if let Some(tokens) = in_browser(&provider, &offer, &attempt, needs_browser).await? {
                return anyhow::Ok((offer.client.clone(), tokens));
            }
        }
        let client = offer.device_client.as_ref().unwrap_or(&offer.client);
        Ok((client.clone(), with_code(&provider, client, &attempt).await?))
    };
    let (client, tokens) =
        steps.await.with_context(|| format!("cannot log in with identity provider {}", offer.name))?;
    Login::new(offer, client, tokens)?.write(dir)?;
    note("Logged in.");
    Ok(())
}

fn choose(offers: Vec<LoginOffer>, JoinLink { network, provider, .. }: &JoinLink) -> anyhow::Result<LoginOffer> {
    let cure = format!("have the administrator see `kubectl describe vpcnetwork {network}`, or pass --token-file");
    ensure!(
        !offers.is_empty(),
        "network {network} does not exist, or has no working identity provider to log in with: {cure}"
    );
    let names = list(offers.iter().map(|offer| &offer.name));
    let chosen = offers.into_iter().find(|offer| provider.as_ref().is_none_or(|name| *name == offer.name));
    chosen.with_context(|| {
        format!("the link's identity provider is not among those of network {network} ({names}): ask for a new link")
    })
}

/// Returns `None` if `needs_browser` is set and none can be opened.
async fn in_browser(
    provider: &Provider<'_, HostConnector>,
    offer: &LoginOffer,
    attempt: &Attempt,
    needs_browser: bool,
) -> anyhow::Result<Option<Tokens>> {
    let port = offer.redirect_port.unwrap_or(0);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on port {port}; free it, or pass --login-with code"))?;
    // Each issuer's host has its own path. A forged link's provider then gets no code that a real provider has issued.
    let (path, port) =
        (format!("/callback/{}", http::parse(&offer.issuer)?.1.parts().0), listener.local_addr()?.port());
    let redirect = format!("http://localhost:{port}{path}");
    let url = provider.login_url(&offer.client, attempt, &redirect)?;
    match browser::open(&url) {
        Ok(()) => note("Go on in your browser. If it has not opened, open this page:"),
        Err(_) if needs_browser => return Ok(None),
        Err(_) => {
            note(&format!("Open this page here, or elsewhere after `ssh -L {port}:localhost:{port}` to this host:"))
        }
    }
    note(&format!("  {url}"));
    let answer = timeout(BROWSER_TIMEOUT, await_redirect(listener, path, attempt.state.clone())).await;
    let mut answer = answer.ok().context("the browser has not come back within 10 minutes")??;
    ensure!(
        answer.get("iss").is_none_or(|issuer| *issuer == offer.issuer),
        "another provider has answered: check the link"
    );
    if let Some(code) = answer.remove("error") {
        bail!(Refused { code, description: answer.remove("error_description") });
    }
    let code = answer.get("code").context("the provider has sent no code")?;
    provider.redeem(&offer.client, attempt, &redirect, code).await.map(Some)
}

/// Returns the query with which the provider sends the browser back. Any page can send requests here, so those without
/// this login's `state` are ignored.
async fn await_redirect(listener: TcpListener, path: String, state: String) -> anyhow::Result<HashMap<String, String>> {
    let (arrived, mut answers) = mpsc::channel(1);
    let respond = move |uri: Uri| {
        let query = HashMap::from_iter(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned());
        if uri.path() != path || query.get("state") != Some(&state) {
            return (StatusCode::NOT_FOUND, "This is not the login that vpc-dataplane is waiting for.\n");
        }
        let has_failed = query.contains_key("error");
        arrived.try_send(query).ok();
        match has_failed {
            true => (StatusCode::FORBIDDEN, "The login has failed. Your terminal says why.\n"),
            false => (
                StatusCode::OK,
                "vpc-dataplane has your login. You can close this tab, and go back to your terminal.\n",
            ),
        }
    };
    // An open connection would outlive the listener, and could take the next login's answer.
    let respond = async move |uri| ([(CONNECTION, "close")], respond(uri));
    tokio::select! {
        Some(answer) = answers.recv() => Ok(answer),
        ended = axum::serve(listener, Router::new().fallback(respond)).into_future() => bail!("cannot serve the browser: {ended:?}"),
    }
}

async fn with_code(
    provider: &Provider<'_, HostConnector>,
    client: &Client,
    attempt: &Attempt,
) -> anyhow::Result<Tokens> {
    let code = provider.device_code(client, attempt).await;
    let code = code.context("cannot get a code; allow the client the device flow, or pass --login-with browser")?;
    note(&format!("Open this page on any machine, and enter the code {}", code.user_code));
    note(&format!("  {}", code.url));
    provider.await_device(client, attempt, &code).await
}
