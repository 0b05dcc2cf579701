//! Admits people and jobs by their identity providers' tokens, spends those in the API, and renews their sessions.

mod login;
mod provider;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, sync::Arc, time::Duration};

use chrono::Utc;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore},
    time::{sleep, timeout},
};
use vpc_api::{claim::Holder, session::VPCSessionSpec};
use vpc_auth::{jwt, token::Token, trust::Anchors};
use vpc_k8s::{
    index::Key,
    objects::{ApiError, Readable},
};
use vpc_oidc::keys::Verified;
use vpc_protocol::control::{Credential, Reason, Refusal};
use vpc_runtime::{logging::LogOnce, retry::Backoff};
use vpc_types::{credential::IDENTITY_PROVIDER, key::PublicKey};

use self::login::Presenter;
pub use self::{
    login::{Login, credential_of_user, is_barred, parse_announced_id, unrecognized},
    provider::{Provider, providers_of},
};
use super::admission::{self, Admission, Issuer};
use crate::{
    Shared,
    members::{mailbox::Topic, member::MemberConnection},
};

const PARALLEL_CALLS: usize = 32;
const RECORD_TIMEOUT: Duration = Duration::from_secs(8);
/// A returning member does not wait long for the API, since it is admitted without it too.
const RETURNING_TIMEOUT: Duration = Duration::from_secs(2);
/// A token that cannot be taken or recorded yet is tried again. The manager may not have fetched its key so far.
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// This pause bounds what a member's renewals can cost.
const BETWEEN_RENEWALS: Duration = Duration::from_millis(500);

/// The latest token that a member has sent on its connection.
#[derive(Default)]
pub struct Offered {
    pub token: Mutex<Option<Token>>,
    pub renews: Mutex<bool>,
    pub arrived: Notify,
}

pub struct Recorder {
    calls: Semaphore,
    log_once: Mutex<LogOnce>,
}

impl Default for Recorder {
    fn default() -> Self {
        Self { calls: Semaphore::new(PARALLEL_CALLS), log_once: Mutex::default() }
    }
}

/// Returns the network's providers, whether or not this relay serves it.
pub fn providers(shared: &Shared, network: &str) -> Arc<[Provider]> {
    let served = shared.roster.lock().config(network).map(|config| config.providers.clone());
    let declared = || Some(providers_of(shared.feed.networks.get(network)?.readable()?, &[]));
    served.ok().or_else(declared).unwrap_or_default()
}

/// Returns whether one of the network's providers has issued the token.
pub fn is_from_provider(shared: &Shared, network: &str, token: &Token) -> bool {
    let record = || record_of(shared, token).filter(|record| record.network == network);
    jwt::has_issuer(token) && login::recognize(&providers(shared, network), token, record().as_ref()).is_some()
}

/// Returns whether a rule admits the token's user, who is not revoked. Anybody can get a token from some providers.
pub fn would_admit(shared: &Shared, network: &str, token: &Token) -> bool {
    let (providers, now) = (providers(shared, network), Utc::now().timestamp());
    let Some(Ok((provider, Verified { claims, is_expired: false }))) = login::recognize(&providers, token, None) else {
        return false;
    };
    let Ok(user) = provider.user_in(&claims) else { return false };
    provider.grant_for(&claims).is_ok()
        && claims.time("iat").is_some_and(|issued_at| now - issued_at < provider.spec.session_seconds())
        && !is_barred(claims.time("auth_time"), shared.roster.lock().user_revoked_at(&user.id()))
}

pub fn has_session(shared: &Shared, network: &str, key: PublicKey) -> bool {
    shared.feed.sessions.count(&Key::Holder(Holder::member(network, &key.instance()))) > 0
}

/// Returns the CAs that links and nonces may name.
pub fn anchors(shared: &Shared) -> Arc<Anchors> {
    shared.feed.identity.borrow().as_ref().map(|identity| identity.tls.anchors.clone()).unwrap_or_default()
}

/// Returns `None` for a credential of another kind. An agent cannot tell another cluster's ServiceAccount token from one
/// of ours, so any token with an issuer is tried.
pub fn identify(
    shared: &Shared,
    network: &str,
    credential: &Credential,
    key: PublicKey,
) -> Option<Result<Login, Refusal>> {
    let mut tokens = credential.token.iter().chain(&credential.fallback).filter(|token| jwt::has_issuer(token));
    let found = tokens.find_map(|token| judge(shared, network, token, key, credential.renews));
    found.or_else(|| {
        (credential.kind == IDENTITY_PROVIDER).then(|| Err(unrecognized(network, credential.token.as_ref())))
    })
}

fn judge(
    shared: &Shared,
    network: &str,
    token: &Token,
    key: PublicKey,
    renews: bool,
) -> Option<Result<Login, Refusal>> {
    let (providers, record) = (providers(shared, network), record_of(shared, token));
    let vouching = record.as_ref().filter(|record| record.network == network);
    let judge = |(provider, verified)| {
        let (feed, key_hash) = (&shared.feed, key.instance());
        let earlier = feed.sessions.by(&Key::Holder(Holder::member(network, &key_hash)));
        let is_listed = |user: &str| {
            let user = feed.users.get(user);
            let machines = user.as_ref().and_then(|user| user.readable()).map(|user| user.machines());
            machines.into_iter().flatten().any(|machine| machine.key_hash == key_hash)
        };
        let presenter = Presenter {
            key,
            renews,
            ca_fingerprints: &anchors(shared).fingerprints(),
            record: vouching,
            earlier: &Vec::from_iter(earlier.iter().filter_map(|record| Some(record.readable()?.spec.clone()))),
            is_listed: &is_listed,
        };
        Login::judge(provider, token, verified, &presenter, Utc::now().timestamp())
    };
    let login = login::recognize(&providers, token, vouching)?.and_then(judge);
    Some(login.and_then(|login| record.iter().try_fold(login, |login, record| login.settled_by(record, key))))
}

fn record_of(shared: &Shared, token: &Token) -> Option<VPCSessionSpec> {
    Some(shared.feed.sessions.get(&login::record_name(token))?.readable()?.spec.clone())
}

/// Spends the login's token on the member's key, and returns the login as the API records it. Without the API, a key
/// that is already this user's goes on, so that an outage locks nobody out. `watch_over` then records it later.
pub async fn spend(shared: &Shared, admission: &Admission, login: &Login) -> Result<Login, Refusal> {
    let (sessions, Recorder { calls, log_once }) = (&shared.feed.sessions, &shared.recorder);
    let limit = shared.options.max_claims_per_credential;
    let wanted = login.record(&admission.network, &admission.name, admission.key);
    let cached = sessions.get(&login.record_name);
    if cached.is_none() && sessions.count(&Key::User(login.user_id.clone())) >= limit {
        let cure = "wait for old ones to expire, or raise the relay's --max-claims-per-credential";
        return Err(
            Reason::LimitReached.because(format!("this user has presented the limit of {limit} tokens: {cure}"))
        );
    }
    let record = async {
        if let Some(cached) = cached {
            return Ok(cached.readable().cloned());
        }
        let _call = calls.acquire().await;
        match sessions.create(&wanted).await {
            Err(ApiError::Stale) => Ok(sessions.api.get(&login.record_name).await?.ok_or(ApiError::Stale)?.0.ok()),
            created => created.map(Some),
        }
    };
    let cause = match timeout(if login.is_returning { RETURNING_TIMEOUT } else { RECORD_TIMEOUT }, record).await {
        Ok(Ok(record)) => return login.clone().settled_by(&record.ok_or_else(login::spent)?.spec, admission.key),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the Kubernetes API is too slow".to_owned(),
    };
    log_once.lock().raise(&format!("cannot record a login: {cause}"));
    let refusal =
        || Reason::Unavailable.because("the relay cannot record the login in the Kubernetes API: see its log");
    login.is_returning.then(|| login.clone()).ok_or_else(refusal)
}

/// Takes the tokens that the member offers, starting with that of its join. It fails once one no longer admits it.
pub async fn watch_over(shared: &Shared, member: &MemberConnection, offered: &Offered) -> Result<Infallible, Refusal> {
    let mut backoff = RETRY;
    loop {
        let (token, renews) = (offered.token.lock().clone(), *offered.renews.lock());
        let Some(token) = token else { return std::future::pending().await };
        let problem = renew(shared, member, &token, renews).await?.err().map(|refusal| refusal.message);
        let is_settled = problem.is_none() && record_of(shared, &token).is_some();
        if std::mem::replace(&mut *member.renewal_problem.lock(), problem.clone()) != problem {
            member.mailbox.post(Topic::Session);
        }
        sleep(BETWEEN_RENEWALS).await;
        // Once the manager has a new key, a missed renewal counts after one more of its steps.
        let steps = providers(shared, &member.admission.network).iter().map(|it| it.spec.confirmation_seconds()).min();
        let longest = Duration::from_secs(steps.unwrap_or(i64::MAX) as u64) / 4;
        tokio::select! {
            () = offered.arrived.notified() => backoff = RETRY,
            () = sleep(backoff.next_delay().min(longest)), if !is_settled => {}
        }
    }
}

/// The outer error ends the connection. The inner one leaves the session as it is.
async fn renew(
    shared: &Shared,
    member: &MemberConnection,
    token: &Token,
    renews: bool,
) -> Result<Result<(), Refusal>, Refusal> {
    let (admission, Some(held)) = (&member.admission, member.login.lock().as_deref().cloned()) else {
        return Ok(Ok(()));
    };
    if login::record_name(token) == held.record_name {
        return match spend(shared, admission, &Login { is_returning: true, ..held }).await {
            Err(refusal) if refusal.reason == Reason::BadCredential => Err(refusal),
            outcome => Ok(outcome.map(drop)),
        };
    }
    let login = match judge(shared, &admission.network, token, admission.key, renews) {
        Some(Ok(login)) => login,
        Some(Err(refusal)) if refusal.reason == Reason::NotAllowed => return Err(refusal),
        Some(Err(refusal)) => return Ok(Err(refusal)),
        None => return Ok(Err(unrecognized(&admission.network, Some(token)))),
    };
    if (&login.user, &login.provider) != (&held.user, &held.provider) {
        return Err(Reason::LabelsChanged.because("the new token is another user's, or has another name"));
    }
    if login.issued_at < held.issued_at {
        return Ok(Err(Reason::BadCredential.because("the token is older than the one in use")));
    }
    let login =
        Login { is_returning: true, authenticated_at: login.authenticated_at.or(held.authenticated_at), ..login };
    let renewed = Admission { issuer: Issuer::Provider(Box::new(login.clone())), ..admission.clone() };
    admission::review(&renewed, shared.roster.lock().config(&admission.network)?)?;
    Ok(spend(shared, admission, &login).await.map(|login| {
        *member.login.lock() = Some(Box::new(login));
        member.mailbox.post(Topic::Session);
    }))
}
