//! Decides when to refresh a login's token. It does no I/O. Times are in seconds since the Unix epoch.

use vpc_protocol::control::Reason;

use super::stored::Login;

/// A refused member gets a new token this soon, since that may have another group. The pause doubles from there.
const AFTER_REFUSAL: i64 = 4;

/// A token is refreshed after a quarter to a third of the time that relays allow. That leaves room for retries, and is
/// within the 30 minutes after which Keycloak drops an idle session.
pub fn is_due(login: &Login, renewal_seconds: u32, now: i64) -> bool {
    let allowed = i64::from(renewal_seconds);
    let jitter = login.obtained_at.rem_euclid(61) * allowed / 12 / 60;
    // If the clock has gone back, the token's age is unknown.
    !(0..allowed / 4 + jitter).contains(&(now - login.obtained_at))
}

#[derive(Default)]
pub struct Schedule {
    /// The time of the last refresh that has failed, and the number of those in a row.
    failures: Option<(i64, u32)>,
    /// The number of refreshes since a relay has last taken a token.
    while_refused: u32,
}

impl Schedule {
    pub fn is_due(&mut self, login: &Login, renewal_seconds: u32, refusal: Option<Reason>, now: i64) -> bool {
        if refusal.is_none() {
            self.while_refused = 0;
        }
        if let Some((last, count)) = self.failures {
            // After an outage the manager waits a twelfth of the allowed time, so a retry must come well within that.
            let longest = (i64::from(renewal_seconds) / 60).max(1);
            return !(0..(1 << count.min(16)).min(longest)).contains(&(now - last));
        }
        let may_help = refusal.is_some_and(|reason| reason != Reason::Revoked);
        is_due(login, renewal_seconds, now)
            || may_help && now - login.obtained_at >= AFTER_REFUSAL << self.while_refused.min(16)
    }

    pub fn note_failure(&mut self, now: i64) {
        self.failures = Some((now, self.failures.map_or(0, |(_, count)| count.saturating_add(1))));
    }

    pub fn note_new_token(&mut self) {
        (self.failures, self.while_refused) = (None, self.while_refused.saturating_add(1));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// Returns the seconds at which it refreshes in the first 40 minutes.
    fn refreshes(refusal: Option<Reason>, is_provider_up: bool) -> Vec<i64> {
        let client = json!({"id": "vpc"});
        let offer = json!({"name": "a", "issuer": "https://a", "client": client, "sessionSeconds": 43200, "renewalSeconds": 3600});
        let stored =
            json!({"offer": offer, "client": client, "idToken": "a.b.c", "refreshToken": "r", "obtainedAt": 0});
        let (mut login, mut schedule) = (from_value::<Login>(stored).unwrap(), Schedule::default());
        let mut step = |now: &i64| {
            let is_due = schedule.is_due(&login, 3600, refusal, *now);
            if is_due && is_provider_up {
                login.obtained_at = *now;
                schedule.note_new_token();
            } else if is_due {
                schedule.note_failure(*now);
            }
            is_due
        };
        (0..2400).filter(&mut step).collect()
    }

    #[test]
    fn it_refreshes_three_or_four_times_an_hour_retries_each_minute_and_slows_down_while_refused() {
        assert_eq!(refreshes(None, true), [900, 2030]);
        assert_eq!(refreshes(Some(Reason::Revoked), true), [900, 2030]);
        assert_eq!(refreshes(None, false)[..9], [900, 901, 903, 907, 915, 931, 963, 1023, 1083]);
        assert_eq!(refreshes(Some(Reason::NotAllowed), true), [4, 12, 28, 60, 124, 252, 508, 1020, 2044]);
    }
}
