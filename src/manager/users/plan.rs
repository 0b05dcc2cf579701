//! Decides what a VPCUser lists, and which records can go. It does no I/O.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use vpc_api::{
    session::VPCSession,
    user::{MAX_LISTED_MACHINES, Machine, VPCUser},
};

/// A renewal moves `lastSeen` only by more than this, which saves most renewals a second write.
const PRECISION: SignedDuration = SignedDuration::from_hours(1);
const REMEMBERED: SignedDuration = SignedDuration::from_hours(90 * 24);

/// Returns each machine's latest entry, the latest first.
pub fn latest(machines: impl Iterator<Item = Machine>) -> Vec<Machine> {
    let (mut machines, mut seen) = (Vec::from_iter(machines), HashSet::new());
    machines.sort_by_key(|machine| Reverse(machine.last_seen.0));
    machines.retain(|machine| seen.insert((machine.network.clone(), machine.key_hash.clone())));
    machines.truncate(MAX_LISTED_MACHINES);
    machines
}

pub fn machines(user: &VPCUser, sessions: &[&VPCSession], left: &[Machine]) -> Vec<Machine> {
    let of_sessions = sessions.iter().map(|VPCSession { spec, .. }| Machine {
        name: spec.member.clone(),
        network: spec.network.clone(),
        key_hash: spec.key_hash.clone(),
        last_seen: spec.issued_at.clone(),
    });
    let is_news = |new: &Machine| {
        let listed = user.machines().iter().find(|old| (&old.network, &old.key_hash) == (&new.network, &new.key_hash));
        listed.is_none_or(|old| old.name != new.name || new.last_seen.0.duration_since(old.last_seen.0) > PRECISION)
    };
    latest(user.machines().iter().chain(left).cloned().chain(of_sessions.filter(is_news)))
}

/// Returns the records whose tokens have expired, and on which no session can rest any more.
pub fn useless<'a>(
    sessions: &[&'a VPCSession],
    session_seconds: impl Fn(&VPCSession) -> i64,
    now: Timestamp,
) -> Vec<&'a VPCSession> {
    let mut newest = HashMap::new();
    for VPCSession { spec, .. } in sessions {
        let time = newest.entry((&spec.network, &spec.key_hash)).or_insert(spec.issued_at.0);
        *time = spec.issued_at.0.max(*time);
    }
    let is_useless = |session: &&VPCSession| {
        let spec = &session.spec;
        let has_ended = now.duration_since(spec.issued_at.0).as_secs() > session_seconds(session);
        spec.token_expires_at.0 < now && (has_ended || spec.issued_at.0 < newest[&(&spec.network, &spec.key_hash)])
    };
    sessions.iter().copied().filter(is_useless).collect()
}

/// A revoked user is never forgotten, since a refresh token may last for ever.
pub fn is_forgotten(user: &VPCUser, now: Timestamp) -> bool {
    let times = user.machines().iter().map(|machine| &machine.last_seen).chain(&user.metadata.creation_timestamp);
    user.spec.revoked_at.is_none()
        && times.map(|time| time.0).max().is_some_and(|last| now.duration_since(last) > REMEMBERED)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn at(minutes: i64) -> Timestamp {
        Timestamp::from_second(60 * minutes).unwrap()
    }

    fn session(key: &str, issued: i64) -> VPCSession {
        let spec = json!({
            "network": "red", "provider": "a", "user": {"issuer": "a", "subject": "1", "name": "a"}, "member": key,
            "keyHash": key, "issuedAt": at(issued), "tokenExpiresAt": at(issued + 60),
        });
        from_value(json!({"metadata": {"name": format!("{key}{issued}")}, "spec": spec})).unwrap()
    }

    fn user(revoked_at: Value, machines: &[Machine]) -> VPCUser {
        let spec = json!({"issuer": "a", "subject": "1", "name": "a", "revokedAt": revoked_at});
        from_value(json!({"metadata": {"creationTimestamp": at(0)}, "spec": spec, "status": {"machines": machines}}))
            .unwrap()
    }

    #[test]
    fn a_record_stays_while_its_token_is_valid_or_a_session_rests_on_it() {
        let sessions = [session("a", 0), session("a", 20), session("b", 0)];
        let gone = |now| {
            Vec::from_iter(
                useless(&sessions.each_ref(), |_| 720 * 60, at(now)).iter().filter_map(|it| it.metadata.name.clone()),
            )
            .join(" ")
        };
        assert_eq!([59, 61, 700, 730, 750].map(gone), ["", "a0", "a0", "a0 b0", "a0 a20 b0"]);
    }

    #[test]
    fn renewals_seldom_change_the_list_and_only_a_user_who_is_not_revoked_is_forgotten() {
        let listed = machines(&user(Value::Null, &[]), &[&session("a", 0), &session("b", 5)], &[]);
        let after = |issued| machines(&user(Value::Null, &listed), &[&session("a", issued)], &[]);
        assert_eq!((&listed[0].name[..], after(40) == listed, after(80)[0].last_seen.0), ("b", true, at(80)));
        let is_gone = |revoked_at, days: i64| is_forgotten(&user(revoked_at, &listed), at(days * 24 * 60));
        assert_eq!(
            [is_gone(Value::Null, 89), is_gone(Value::Null, 91), is_gone(json!(at(1)), 91)],
            [false, true, false]
        );
    }
}
