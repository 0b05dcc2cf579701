//! The OAuth requests of a public client: the code flow with PKCE, the device flow, refresh and revocation.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use ring::digest::{SHA256, digest};
use serde_json::Value;
use tokio::time::{Instant, sleep};
use vpc_auth::{
    random_bytes,
    token::{MAX_TOKEN_BYTES, Token},
};
use vpc_protocol::login::{Client, LoginOffer};
use vpc_transport::reach::Connector;

use super::{
    dialect,
    discovery::Discovery,
    http::{self, Http, Unreachable},
};

const DEVICE_GRANT: &str = "urn:ietf:params:oauth:grant-type:device_code";
/// RFC 8628 gives this both as the default pause between polls, and as what `slow_down` adds to it.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_DEVICE_WAIT: u64 = 1800;

pub struct Provider<'a, C> {
    http: Http<'a, C>,
    discovery: Discovery,
    scope: String,
    claims: Option<(&'static str, String)>,
}

pub struct Tokens {
    /// A provider may give a new refresh token and no ID token that can be used.
    pub id_token: anyhow::Result<Token>,
    pub refresh_token: Option<String>,
}

/// The provider's own refusal.
#[derive(Debug, thiserror::Error)]
#[error("the provider says {code:.100?}{}", description.as_ref().map(|text| format!(" ({text:.500?})")).unwrap_or_default())]
pub struct Refused {
    pub code: String,
    pub description: Option<String>,
}

/// The secrets of one login.
pub struct Attempt {
    pub state: String,
    verifier: String,
    nonce: String,
    /// Whether the user must authenticate although the browser is logged in.
    is_fresh: bool,
}

/// What the user must do in the device flow.
pub struct DeviceCode {
    pub url: String,
    pub user_code: String,
    device_code: String,
    interval: Duration,
    deadline: Instant,
    uses_pkce: bool,
}

impl Attempt {
    pub fn new(nonce: String, is_fresh: bool) -> Self {
        let [state, verifier] = [(); 2].map(|()| BASE64.encode(random_bytes::<32>()));
        Self { state, verifier, nonce, is_fresh }
    }

    fn challenge(&self) -> String {
        BASE64.encode(digest(&SHA256, self.verifier.as_bytes()))
    }
}

impl<'a, C: Connector> Provider<'a, C> {
    pub async fn discover(offer: &LoginOffer, connector: &'a C) -> anyhow::Result<Self> {
        let http = Http::new(&offer.ca_bundle, connector)?;
        let discovery = Discovery::fetch(&http, &offer.issuer).await?;
        let (scope, claims) =
            (dialect::scope(&discovery, offer.scopes.as_deref()), dialect::claims_parameter(&discovery, &offer.claims));
        Ok(Self { http, discovery, scope, claims })
    }

    pub fn has_code_flow(&self) -> bool {
        self.discovery.authorization_endpoint.is_some()
    }

    pub fn has_device_flow(&self) -> bool {
        self.discovery.device_authorization_endpoint.is_some()
    }

    /// Returns the page at which the code flow starts.
    pub fn login_url(&self, client: &Client, attempt: &Attempt, redirect: &str) -> anyhow::Result<String> {
        let endpoint = self.discovery.authorization_endpoint.as_ref().context("the provider has no browser login")?;
        http::parse(endpoint)?;
        let (challenge, others) =
            (attempt.challenge(), dialect::login_parameters(&self.discovery, &self.scope, attempt.is_fresh));
        let mut query = vec![
            ("response_type", "code"),
            ("client_id", &client.id),
            ("redirect_uri", redirect),
            ("scope", &self.scope),
            ("state", &attempt.state),
            ("nonce", &attempt.nonce),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
        ];
        query.extend(others.iter().chain(&self.claims).map(|(name, value)| (*name, value.as_str())));
        Ok(format!("{endpoint}{}{}", if endpoint.contains('?') { '&' } else { '?' }, http::encode(&query)))
    }

    pub async fn redeem(
        &self,
        client: &Client,
        attempt: &Attempt,
        redirect: &str,
        code: &str,
    ) -> anyhow::Result<Tokens> {
        let form = [("code", code), ("redirect_uri", redirect), ("code_verifier", &attempt.verifier)];
        self.tokens(client, "authorization_code", &form).await
    }

    pub async fn device_code(&self, client: &Client, attempt: &Attempt) -> anyhow::Result<DeviceCode> {
        let endpoint =
            self.discovery.device_authorization_endpoint.as_ref().context("the provider has no device flow")?;
        let (challenge, others) =
            (attempt.challenge(), dialect::login_parameters(&self.discovery, "", attempt.is_fresh));
        // Keycloak and some others put the nonce into the token here too, and the rest ignore it.
        let mut form = vec![("scope", self.scope.as_str()), ("nonce", &attempt.nonce)];
        form.extend(others.iter().chain(&self.claims).map(|(name, value)| (*name, value.as_str())));
        let first = self.call(endpoint, client, &form).await;
        // Keycloak can require PKCE in this flow, where other providers do not expect it.
        let uses_pkce = first.as_ref().is_err_and(|error| code_of(error) == Some("invalid_request"));
        form.extend([("code_challenge", challenge.as_str()), ("code_challenge_method", "S256")]);
        let answer = if uses_pkce { self.call(endpoint, client, &form).await } else { first }?;
        let text = |name: &str| answer[name].as_str().map(str::to_owned);
        let seconds = |name: &str| answer[name].as_u64().or_else(|| text(name)?.parse().ok());
        let url = ["verification_uri_complete", "verification_uri", "verification_url"].into_iter().find_map(text);
        let ((url, user_code), device_code) =
            url.zip(text("user_code")).zip(text("device_code")).context("the provider gives no code for the device")?;
        let lifetime = seconds("expires_in").unwrap_or(LONGEST_DEVICE_WAIT).min(LONGEST_DEVICE_WAIT);
        Ok(DeviceCode {
            url,
            user_code,
            device_code,
            interval: seconds("interval").map_or(POLL_INTERVAL, |seconds| Duration::from_secs(seconds.clamp(1, 60))),
            deadline: Instant::now() + Duration::from_secs(lifetime),
            uses_pkce,
        })
    }

    /// Polls until the user has entered the code, or refused.
    pub async fn await_device(&self, client: &Client, attempt: &Attempt, code: &DeviceCode) -> anyhow::Result<Tokens> {
        let mut form = vec![("device_code", code.device_code.as_str())];
        form.extend(code.uses_pkce.then_some(("code_verifier", attempt.verifier.as_str())));
        let mut interval = code.interval;
        while Instant::now() < code.deadline {
            sleep(interval).await;
            let error = match self.tokens(client, DEVICE_GRANT, &form).await {
                Ok(tokens) => return Ok(tokens),
                Err(error) => error,
            };
            match code_of(&error) {
                Some("authorization_pending") => {}
                Some("slow_down") => interval += POLL_INTERVAL,
                Some("expired_token") => break,
                None if error.is::<Unreachable>() => {}
                _ => return Err(error),
            }
        }
        bail!("nobody has entered the code in time")
    }

    pub async fn refresh(&self, client: &Client, refresh_token: &str) -> anyhow::Result<Tokens> {
        // Without the scope, Okta has left the groups out. A provider that has granted less than that refuses it.
        let form = [("refresh_token", refresh_token), ("scope", &self.scope)];
        match self.tokens(client, "refresh_token", &form).await {
            Err(error) if code_of(&error) == Some("invalid_scope") => {
                self.tokens(client, "refresh_token", &form[..1]).await
            }
            outcome => outcome,
        }
    }

    pub async fn revoke(&self, client: &Client, refresh_token: &str) -> anyhow::Result<()> {
        let endpoint = self.discovery.revocation_endpoint.as_ref().context("it has no revocation endpoint")?;
        self.call(endpoint, client, &[("token", refresh_token), ("token_type_hint", "refresh_token")]).await.map(drop)
    }

    async fn tokens(&self, client: &Client, grant: &str, form: &[(&str, &str)]) -> anyhow::Result<Tokens> {
        let endpoint = self.discovery.token_endpoint.as_ref().context("the provider has no token endpoint")?;
        let answer = self.call(endpoint, client, &[&[("grant_type", grant)], form].concat()).await?;
        let text = |name: &str| answer[name].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        Ok(Tokens { id_token: parse_id_token(text("id_token")), refresh_token: text("refresh_token") })
    }

    /// The error is read from the body, since the status varies: Google says that it is waiting with a 428.
    async fn call(&self, endpoint: &str, client: &Client, form: &[(&str, &str)]) -> anyhow::Result<Value> {
        let mut form = [form, &[("client_id", &client.id)]].concat();
        form.extend((!client.secret.is_empty()).then_some(("client_secret", client.secret.as_str())));
        let response = self.http.post(endpoint, &form).await?;
        let answer: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        if let Some(code) = answer["error"].as_str() {
            bail!(Refused {
                code: code.to_owned(),
                description: answer["error_description"].as_str().map(str::to_owned)
            });
        }
        ensure!(response.status().is_success(), "{endpoint} answers {}", response.status());
        Ok(answer)
    }
}

fn parse_id_token(text: Option<String>) -> anyhow::Result<Token> {
    let text = text.context("the provider gives no ID token: have it give one at a login and at each refresh")?;
    ensure!(text.len() <= MAX_TOKEN_BYTES, "the ID token is over 24 KiB: have the provider list fewer groups in it");
    Token::parse(text).context("the provider's ID token is not a JWT")
}

fn code_of(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<Refused>().map(|refused| refused.code.as_str())
}
