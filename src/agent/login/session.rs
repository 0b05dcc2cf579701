//! What the relays and the identity provider have last said about the member's session.

use std::sync::Arc;

use chrono::Utc;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use vpc_auth::token::Token;
use vpc_oidc::keys;
use vpc_protocol::{
    control::{Reason, Refusal},
    login,
};

#[derive(Clone, Default)]
pub struct Session {
    pub facts: Arc<Mutex<Facts>>,
    /// This is notified when the stored login has a new token, which the relays must be sent.
    pub renewed: Arc<Notify>,
}

#[derive(Clone, Default)]
pub struct Facts {
    /// A relay's last report, and when it came, in seconds since the Unix epoch.
    pub told: Option<(login::Session, i64)>,
    /// Why a relay has refused the token since.
    pub refusal: Option<Reason>,
    /// Whether the stored login has a refresh token.
    pub renews: bool,
    /// Why the last refresh has failed.
    pub refresh_problem: Option<String>,
    pub verdict: Option<Verdict>,
}

/// A relay's last word on a token.
#[derive(Clone, Serialize, Deserialize)]
pub struct Verdict {
    pub token_hash: String,
    /// The user whom it has admitted, or else why it has not.
    pub outcome: Result<String, String>,
}

impl Session {
    pub fn note_report(&self, report: login::Session) {
        let mut facts = self.facts.lock();
        facts.verdict = Some(Verdict { token_hash: report.token_hash.clone(), outcome: Ok(report.user.clone()) });
        (facts.told, facts.refusal) = (Some((report, Utc::now().timestamp())), None);
    }

    /// Takes the reason for which a join has failed or a connection has ended, and returns whether it is about the token.
    pub fn note_problem(&self, problem: &anyhow::Error) -> bool {
        let Some(&Refusal { reason, .. }) = refusal_of_token(problem) else { return false };
        let mut facts = self.facts.lock();
        // The token may be another user's by now, whom the message names.
        facts.told.take_if(|_| reason == Reason::NotAllowed);
        facts.refusal = Some(reason);
        true
    }

    pub fn note_failed_join(&self, token: &Token, problem: &anyhow::Error) {
        if let Some(Refusal { message, .. }) = refusal_of_token(problem) {
            self.facts.lock().verdict =
                Some(Verdict { token_hash: keys::hash_of(token), outcome: Err(message.clone()) });
        }
    }
}

fn refusal_of_token(problem: &anyhow::Error) -> Option<&Refusal> {
    problem.downcast_ref::<Refusal>().filter(|refusal| {
        matches!(refusal.reason, Reason::BadCredential | Reason::NotAllowed | Reason::Revoked | Reason::SessionEnded)
    })
}
