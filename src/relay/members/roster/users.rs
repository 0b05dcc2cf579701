//! Ends the sessions that have run out, and those of revoked users. Times are in seconds since the Unix epoch.

use vpc_protocol::control::Refusal;

use super::Roster;
use crate::join::logins::{self, Login};

impl Roster {
    pub fn set_user_revoked(&mut self, user_id: &str, revoked_at: Option<i64>, now: i64) {
        self.revoked_users.remove(user_id);
        self.revoked_users.extend(revoked_at.map(|time| (user_id.to_owned(), time)));
        self.review_logins(now);
        self.credentials.has_changed = true;
    }

    pub fn user_revoked_at(&self, user_id: &str) -> Option<i64> {
        self.revoked_users.get(user_id).copied()
    }

    pub fn review_logins(&mut self, now: i64) {
        let refused = self.everyone().filter_map(|member| {
            let refusal = self.review_login(&member.admission.network, member.login.lock().as_ref()?, now).err()?;
            Some((member.clone(), refusal))
        });
        for (member, refusal) in Vec::from_iter(refused) {
            self.expel(&member, refusal);
        }
    }

    /// `admission::review` has matched the provider's issuer and clients already, and does so again when they change.
    pub(super) fn review_login(&self, network: &str, login: &Login, now: i64) -> Result<(), Refusal> {
        let provider = self.config(network)?.providers.iter().find(|provider| provider.spec.name == login.provider);
        let revoked_at = self.user_revoked_at(&login.user_id);
        provider.map_or(Ok(()), |provider| login.check_session(provider, revoked_at, now))
    }

    /// Returns whether this is the credential that another relay has announced for a login of a revoked user.
    pub(super) fn is_revoked_login(&self, credential: &str) -> bool {
        logins::parse_announced_id(credential).is_some_and(|(user_id, authenticated_at)| {
            logins::is_barred(authenticated_at, self.user_revoked_at(user_id))
        })
    }
}
