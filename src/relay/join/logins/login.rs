//! Decides whether a key may use an identity provider's token. It does no I/O. Times are in seconds since the Unix epoch.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use vpc_api::{
    session::{VPCSession, VPCSessionSpec},
    user::User,
};
use vpc_auth::token::Token;
use vpc_oidc::{
    claims::Claims,
    keys::{self, Expected, Invalid, LEEWAY, Verified},
    nonce::{self, Binding},
};
use vpc_protocol::control::{Reason, Refusal};
use vpc_types::key::PublicKey;

use super::Provider;

const RECORD_PREFIX: &str = "token-";
const CREDENTIAL_PREFIX: &str = "login:";
/// Our own nonces are shorter, and no other is worth recording.
const MAX_NONCE_BYTES: usize = 128;

/// The latest token of a member's session.
#[derive(Clone, Debug)]
pub struct Login {
    pub provider: String,
    pub user: User,
    /// The name of the user's VPCUser.
    pub user_id: String,
    pub claims: Claims,
    /// The name of the token's VPCSession.
    pub record_name: String,
    pub issued_at: i64,
    pub authenticated_at: Option<i64>,
    pub renews: bool,
    /// Whether this key has been this user's before.
    pub is_returning: bool,
}

/// Who presents a token, and what the API says about it.
pub struct Presenter<'a> {
    pub key: PublicKey,
    pub renews: bool,
    pub ca_fingerprints: &'a [String],
    /// The record of this token, if it has been presented for this network before.
    pub record: Option<&'a VPCSessionSpec>,
    /// The records of this key's earlier tokens in this network.
    pub earlier: &'a [VPCSessionSpec],
    /// Says whether the VPCUser of this name lists the key among its machines.
    pub is_listed: &'a dyn Fn(&str) -> bool,
}

pub fn record_name(token: &Token) -> String {
    format!("{RECORD_PREFIX}{}", keys::hash_of(token))
}

/// Returns the provider that has issued the token, or `None` if none of these has. A record in this network vouches for
/// its token, whose signing key may be gone by now.
pub fn recognize<'a>(
    providers: &'a [Provider],
    token: &Token,
    record: Option<&VPCSessionSpec>,
) -> Option<Result<(&'a Provider, Verified), Refusal>> {
    let claims = Claims::unverified(token)?;
    providers.iter().filter(|provider| provider.fits(&claims)).find_map(|provider| {
        let Provider { spec, status } = provider;
        if record.is_some_and(|record| record.provider == spec.name && record.user.issuer == spec.issuer) {
            return Some(Ok((provider, Verified { claims: claims.clone(), is_expired: false })));
        }
        match keys::verify(&status.keys, token, &Expected { issuer: &spec.issuer, audiences: &spec.audiences() }) {
            Ok(verified) => Some(Ok((provider, verified))),
            Err(Invalid::Unusable(why)) => Some(Err(bad_token(&why))),
            Err(Invalid::NotTheirs) => None,
        }
    })
}

/// Returns the refusal for a token that no provider has issued. It says only what the token does, and so reveals nothing
/// about the network.
pub fn unrecognized(network: &str, token: Option<&Token>) -> Refusal {
    let Some((token, claims)) = token.and_then(|token| Some((token, Claims::unverified(token)?))) else {
        return bad_token("is not a JWT");
    };
    if !keys::has_allowed_algorithm(token) {
        return bad_token("has an algorithm that is not allowed: have the provider sign with RSA, ECDSA or Ed25519");
    }
    let told = |claim| format!("{:?}", String::from_iter(claims.values(claim).join(" ").chars().take(200)));
    bad_token(&format!(
        "is not signed by a current key of an identity provider of network {network} with the issuer {} and the \
         clientID {}: see `kubectl describe vpcnetwork {network}`",
        told("iss"),
        told("aud")
    ))
}

pub fn spent() -> Refusal {
    bad_token("is spent, since another machine has presented it first: get a new one for each --state-dir")
}

fn bad_token(why: &str) -> Refusal {
    Reason::BadCredential.because(format!("the token {why}"))
}

impl Login {
    pub fn judge(
        provider: &Provider,
        token: &Token,
        verified: Verified,
        by: &Presenter,
        now: i64,
    ) -> Result<Self, Refusal> {
        let Verified { claims, is_expired } = verified;
        let user = provider.user_in(&claims)?;
        let issued_at = claims.time("iat").ok_or_else(|| bad_token("has no valid claim iat"))?;
        if issued_at > now + LEEWAY {
            return Err(bad_token("was issued in the future: check the clocks of the provider and the relay"));
        }
        let is_same_user = |it: &&VPCSessionSpec| (&it.user.issuer, &it.user.subject) == (&user.issuer, &user.subject);
        let latest = by.earlier.iter().filter(is_same_user).max_by_key(|record| record.issued_at.0);
        let login = Self {
            provider: provider.spec.name.clone(),
            is_returning: latest.is_some() || (by.is_listed)(&user.id()),
            user_id: user.id(),
            user,
            record_name: record_name(token),
            issued_at,
            // A provider may leave the claim out when it refreshes a token.
            authenticated_at: claims.time("auth_time").or(latest.and_then(authenticated_at)),
            renews: by.renews || is_expired && latest.is_some_and(|latest| latest.renews),
            claims,
        };
        let nonce = login.claims.text("nonce");
        match nonce::binding(nonce, by.key, by.ca_fingerprints) {
            _ if by.record.is_some() => {}
            // A provider may repeat the nonce in each refreshed token, long after its CA has been replaced.
            Binding::Another if latest.is_some_and(|latest| latest.nonce.as_deref() == nonce) => {}
            Binding::Another => return Err(bad_token("is bound to another machine's key, or to another CA")),
            Binding::None if provider.spec.require_nonce && !login.is_returning => {
                // Somebody who matches no rule soon has a refreshed token, and must still be told about the rules.
                provider.grant_for(&login.claims)?;
                return Err(bad_token("is not bound to this machine, as its provider requires: log in with a browser"));
            }
            Binding::None | Binding::Ours => {}
        }
        // Some tokens last only minutes. One that has expired on its way can continue a session, but not start one.
        if is_expired && latest.is_none_or(|latest| issued_at < latest.issued_at.0.as_second()) {
            return Err(bad_token("has expired: get a new one"));
        }
        Ok(login)
    }

    /// The first presentation of a token settles its key, and whether its session must be renewed.
    pub fn settled_by(self, record: &VPCSessionSpec, key: PublicKey) -> Result<Self, Refusal> {
        if record.key_hash != key.instance() {
            return Err(spent());
        }
        Ok(Self { renews: record.renews, authenticated_at: authenticated_at(record), ..self })
    }

    pub fn record(&self, network: &str, member: &str, key: PublicKey) -> VPCSession {
        let time = |seconds| Time(Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX));
        let spec = VPCSessionSpec {
            network: network.to_owned(),
            provider: self.provider.clone(),
            user: self.user.clone(),
            member: member.to_owned(),
            key_hash: key.instance(),
            renews: self.renews,
            issued_at: time(self.issued_at),
            authenticated_at: self.authenticated_at.map(time),
            // The manager's clock may be ahead of a relay's, so the leeway counts twice.
            token_expires_at: time(self.claims.time("exp").unwrap_or_default() + 2 * LEEWAY),
            nonce: self.claims.text("nonce").filter(|nonce| nonce.len() <= MAX_NONCE_BYTES).map(str::to_owned),
        };
        VPCSession::new(&self.record_name, spec)
    }

    /// Returns the provider that this login is from, unless that has been removed or has other clients now.
    pub fn provider_among<'a>(&self, providers: &'a [Provider]) -> Result<&'a Provider, Refusal> {
        let name = &self.provider;
        let found = providers.iter().find(|provider| provider.spec.name == *name && provider.fits(&self.claims));
        found.ok_or_else(|| {
            Reason::BadCredential
                .because(format!("identity provider {name} is gone, or has another issuer or clientID"))
        })
    }

    /// Checks that the user is not revoked, and that the session has not ended.
    pub fn check_session(&self, provider: &Provider, revoked_at: Option<i64>, now: i64) -> Result<(), Refusal> {
        let name = &self.user.name;
        if is_barred(self.authenticated_at, revoked_at) {
            let cure = match self.authenticated_at {
                Some(_) => "only a new login admits them",
                None => "only a token with a later auth_time admits them, or `kubectl vpc revoke --user NAME --undo`",
            };
            return Err(Reason::Revoked.because(format!("the user {name:?} has been revoked: {cure}")));
        }
        let limit = match provider.end_of(self) {
            end if now < end => return Ok(()),
            end if end - self.issued_at < provider.spec.session_seconds() => &provider.spec.renew_within,
            _ => &provider.spec.session_duration,
        };
        Err(Reason::SessionEnded
            .because(format!("the session of {name:?} has ended, as its token is over {limit} old")))
    }

    pub fn token_hash(&self) -> &str {
        self.record_name.trim_start_matches(RECORD_PREFIX)
    }

    /// Returns the ID that the member's AddressClaim counts against.
    pub fn credential_id(&self) -> String {
        credential_of_user(&self.user_id)
    }

    /// Returns the ID that other relays are told, with which they can tell whether a revocation covers this login.
    pub fn announced_id(&self) -> String {
        format!("{}:{}", self.credential_id(), self.authenticated_at.map(|time| time.to_string()).unwrap_or_default())
    }
}

pub fn credential_of_user(user_id: &str) -> String {
    format!("{CREDENTIAL_PREFIX}{user_id}")
}

/// Returns the user's ID and the time of authentication from what `Login::announced_id` has given.
pub fn parse_announced_id(id: &str) -> Option<(&str, Option<i64>)> {
    let (user_id, time) = id.strip_prefix(CREDENTIAL_PREFIX)?.split_once(':')?;
    Some((user_id, time.parse().ok()))
}

pub fn is_barred(authenticated_at: Option<i64>, revoked_at: Option<i64>) -> bool {
    revoked_at.is_some_and(|revoked| authenticated_at.is_none_or(|authenticated| authenticated <= revoked))
}

fn authenticated_at(record: &VPCSessionSpec) -> Option<i64> {
    record.authenticated_at.as_ref().map(|time| time.0.as_second())
}
