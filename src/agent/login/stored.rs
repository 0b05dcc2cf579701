//! A login's tokens, in a file of the state directory that only its user can read.

use std::path::Path;

use anyhow::Context;
use chrono::Utc;
use serde::{Deserialize, Serialize};
use vpc_auth::token::Token;
use vpc_oidc::client::{Provider, Tokens};
use vpc_protocol::login::{Client, LoginOffer};
use vpc_transport::reach::Connector;

use crate::state;

const FILE: &str = "login.json";

/// This struct is also its storage format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Login {
    /// The provider is fixed at the login, so that no relay can have the refresh token sent elsewhere.
    pub offer: LoginOffer,
    /// The one of the offer's clients that the tokens belong to.
    pub client: Client,
    pub id_token: Token,
    /// The last token from the provider's previous signing key. Relays get a new key only from a running manager.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Token>,
    pub refresh_token: Option<String>,
    /// When `id_token` came, in seconds since the Unix epoch by this host's clock.
    pub obtained_at: i64,
    /// A relay's last word was that this login is revoked, so the next start needs a new one.
    #[serde(default)]
    pub is_revoked: bool,
}

impl Login {
    pub fn new(offer: LoginOffer, client: Client, Tokens { id_token, refresh_token }: Tokens) -> anyhow::Result<Self> {
        let obtained_at = Utc::now().timestamp();
        Ok(Self { offer, client, id_token: id_token?, fallback: None, refresh_token, obtained_at, is_revoked: false })
    }

    pub fn read(state_dir: &Path) -> anyhow::Result<Option<Self>> {
        state::read_json(state_dir, FILE, "run `vpc-dataplane login`")
    }

    pub fn write(&self, state_dir: &Path) -> anyhow::Result<()> {
        state::write(state_dir, FILE, &serde_json::to_string(self)?).context("cannot store the login")
    }

    pub fn delete(state_dir: &Path) -> anyhow::Result<()> {
        state::remove(state_dir, FILE)
    }

    pub fn is_deleted(state_dir: &Path) -> bool {
        state_dir.join(FILE).try_exists().is_ok_and(|exists| !exists)
    }

    /// Gets new tokens. The caller must store them even with an error, since the old refresh token may be used up.
    pub async fn refresh(&mut self, connector: &impl Connector) -> anyhow::Result<()> {
        let held = self.refresh_token.as_ref().context("there is no refresh token")?;
        let tokens = Provider::discover(&self.offer, connector).await?.refresh(&self.client, held).await?;
        self.take(tokens, Utc::now().timestamp())
    }

    fn take(&mut self, Tokens { id_token, refresh_token }: Tokens, now: i64) -> anyhow::Result<()> {
        self.refresh_token = refresh_token.or(self.refresh_token.take());
        let old = std::mem::replace(&mut self.id_token, id_token?);
        // A JWT's header names its signing key.
        if old.reveal().split('.').next() != self.id_token.reveal().split('.').next() {
            self.fallback = Some(old);
        }
        self.obtained_at = now;
        Ok(())
    }
}
