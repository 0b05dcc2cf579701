//! Keeps the stored login's token fresh while the agent runs.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use chrono::Utc;
use tokio::time::sleep;
use vpc_oidc::client::Refused;
use vpc_protocol::control::Reason;
use vpc_runtime::logging::LogOnce;

use super::{schedule::Schedule, session::Session, stored::Login};
use crate::underlay::Underlay;

/// It polls, since `vpc-dataplane login` may replace the file, and since timers stand still while the host sleeps.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub async fn run(state_dir: PathBuf, session: Session, underlay: Underlay) -> anyhow::Result<()> {
    let (mut schedule, mut log_once, mut last_token) = (Schedule::default(), LogOnce::default(), None);
    loop {
        let Ok(Some(login)) = Login::read(&state_dir) else {
            sleep(POLL_INTERVAL).await;
            continue;
        };
        if last_token.replace(login.id_token.clone()).is_none_or(|last| last != login.id_token) {
            schedule.note_new_token();
            let mut facts = session.facts.lock();
            (facts.renews, facts.refresh_problem) = (login.refresh_token.is_some(), None);
            facts.refusal.take_if(|reason| *reason == Reason::Revoked && !login.is_revoked);
            session.renewed.notify_one();
        }
        let facts = session.facts.lock().clone();
        let renewal_seconds = facts.told.as_ref().map_or(login.offer.renewal_seconds, |(told, _)| told.renewal_seconds);
        let is_revoked = facts.refusal.map_or(login.is_revoked && facts.told.is_none(), |it| it == Reason::Revoked);
        if is_revoked != login.is_revoked {
            replace(&state_dir, &login, &Login { is_revoked, ..login.clone() }, &mut log_once).await;
        } else if facts.renews && schedule.is_due(&login, renewal_seconds, facts.refusal, Utc::now().timestamp()) {
            let mut refreshed = login.clone();
            let outcome = refreshed.refresh(&underlay).await;
            if refreshed != login {
                replace(&state_dir, &login, &refreshed, &mut log_once).await;
            }
            if let Err(error) = outcome {
                let cure = if error.is::<Refused>() { ": run `vpc-dataplane login`" } else { "" };
                let problem = format!("cannot renew the session: {error:#}{cure}");
                log_once.raise(&problem);
                session.facts.lock().refresh_problem = Some(problem);
                schedule.note_failure(Utc::now().timestamp());
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Stores `new`, unless a login or a logout has replaced `old` meanwhile. It keeps trying, since `new` may hold the only
/// refresh token that still works.
async fn replace(state_dir: &Path, old: &Login, new: &Login, log_once: &mut LogOnce) {
    while Login::read(state_dir).is_ok_and(|stored| stored.as_ref() == Some(old)) {
        let Err(error) = new.write(state_dir) else { return };
        log_once.raise(&format!("{error:#}: make --state-dir writable"));
        sleep(POLL_INTERVAL).await;
    }
}
