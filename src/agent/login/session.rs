//! What the relays and the identity provider have last said about the member's session.

use std::sync::Arc;

use chrono::Utc;
use parking_lot::Mutex;
use tokio::sync::Notify;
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
}

impl Session {
    pub fn note_report(&self, report: login::Session) {
        let mut facts = self.facts.lock();
        (facts.told, facts.refusal) = (Some((report, Utc::now().timestamp())), None);
    }

    /// Takes the reason for which a join has failed or a connection has ended, and returns whether it is about the token.
    pub fn note_problem(&self, problem: &anyhow::Error) -> bool {
        let reason = problem.downcast_ref::<Refusal>().map(|refusal| refusal.reason).filter(|reason| {
            matches!(reason, Reason::BadCredential | Reason::NotAllowed | Reason::Revoked | Reason::SessionEnded)
        });
        reason.inspect(|reason| self.facts.lock().refusal = Some(*reason)).is_some()
    }
}
