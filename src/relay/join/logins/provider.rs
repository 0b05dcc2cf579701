//! Applies an identity provider's rules and time limits. It does no I/O. Times are in seconds since the Unix epoch.

use std::sync::Arc;

use vpc_api::{
    grant::Grant,
    identity_provider::{EMAIL_CLAIM, IdentityProvider, ProviderStatus, UserRule},
    network::VPCNetwork,
    user::{User, is_same_name},
};
use vpc_oidc::{claims::Claims, keys::Expected};
use vpc_protocol::{
    control::{Reason, Refusal},
    login::{Client, LoginOffer},
};

use super::Login;

const MAX_NAME_BYTES: usize = 256;
const MAX_TOLD_GROUPS: usize = 32;
/// The manager's last confirmation may be this many of its steps old, and still count for the present.
const CONFIRMATION_STEPS: i64 = 3;

#[derive(Clone, Debug, PartialEq)]
pub struct Provider {
    pub spec: IdentityProvider,
    pub status: ProviderStatus,
}

/// If the network has lost its status, `previous` fills the gap.
pub fn providers_of(network: &VPCNetwork, previous: &[Provider]) -> Arc<[Provider]> {
    let previous = Vec::from_iter(previous.iter().map(|provider| provider.status.clone()));
    let provider = |spec: &IdentityProvider| {
        let status = spec.status_in(network.provider_statuses()).or(spec.status_in(&previous));
        Provider { spec: spec.clone(), status: status.cloned().unwrap_or_default() }
    };
    network.spec.identity_providers.iter().map(provider).collect()
}

impl Provider {
    /// Returns whether claims that are known to be genuine are meant for this provider's clients.
    pub fn fits(&self, claims: &Claims) -> bool {
        Expected { issuer: &self.spec.issuer, audiences: &self.spec.audiences() }.fits(claims)
    }

    /// Returns the user's name, or the subject for a token that has none, such as a job's.
    pub fn name_in(&self, claims: &Claims) -> Result<String, Refusal> {
        let IdentityProvider { name: provider, username_claim, require_verified_email, .. } = &self.spec;
        let (name, subject) = (claims.text(username_claim), claims.text("sub").unwrap_or_default());
        if let Some(email) = name.filter(|_| username_claim == EMAIL_CLAIM && *require_verified_email)
            && !claims.has_verified_email()
        {
            let cure =
                "verify it there, or have the administrator set another usernameClaim or requireVerifiedEmail: false";
            let email: String = email.chars().take(MAX_NAME_BYTES).collect();
            return Err(Reason::NotAllowed
                .because(format!("identity provider {provider} does not say that {email:?} is verified: {cure}")));
        }
        let name = name.unwrap_or(subject);
        if subject.is_empty() || subject.len().max(name.len()) > 2 * MAX_NAME_BYTES {
            return Err(Reason::BadCredential.because("the token's sub or user name is empty, or over 512 bytes"));
        }
        Ok(name.to_owned())
    }

    pub fn user_in(&self, claims: &Claims) -> Result<User, Refusal> {
        let subject = claims.text("sub").unwrap_or_default().to_owned();
        Ok(User { issuer: self.spec.issuer.clone(), subject, name: self.name_in(claims)? })
    }

    /// Adds up the grants of the rules that match.
    pub fn grant_for(&self, claims: &Claims) -> Result<Grant, Refusal> {
        let (name, groups) = (claims.text(&self.spec.username_claim), claims.values(&self.spec.groups_claim));
        // A person who leaves the name out of the token must not get past the check of their email address.
        let matches = |rule: &&UserRule| match (&rule.group, &rule.user, &rule.claims) {
            (Some(group), None, None) => name.is_some() && groups.contains(group),
            (None, Some(user), None) => name.is_some_and(|name| is_same_name(name, user)),
            (None, None, Some(wanted)) => {
                !wanted.is_empty() && wanted.iter().all(|(claim, value)| claims.has(claim, value))
            }
            _ => false,
        };
        let grants = Vec::from_iter(self.spec.rules.iter().filter(matches).map(|rule| &rule.grant));
        if grants.is_empty() { Err(self.no_match(claims, &groups)) } else { Ok(Grant::sum(grants)) }
    }

    fn no_match(&self, claims: &Claims, groups: &[String]) -> Refusal {
        let IdentityProvider { name: provider, username_claim, groups_claim, .. } = &self.spec;
        let user = match claims.text(username_claim) {
            Some(name) => format!("the user {name:?}"),
            None => {
                let subject = claims.text("sub").unwrap_or_default();
                format!("the subject {subject:?}, whose ID token has no claim {username_claim},")
            }
        };
        let told = groups
            .iter()
            .take(MAX_TOLD_GROUPS)
            .map(|group| format!("{:?}", String::from_iter(group.chars().take(128))));
        let groups = match groups.len() {
            0 if claims.has_overflowed(groups_claim) => {
                "too many groups for the provider to list (have it list only those assigned to the client)".to_owned()
            }
            0 => format!("no groups in the claim {groups_claim}"),
            1..=MAX_TOLD_GROUPS => format!("the groups {}", Vec::from_iter(told).join(", ")),
            count => format!("the groups {} and {} more", Vec::from_iter(told).join(", "), count - MAX_TOLD_GROUPS),
        };
        let cure = match claims.text(username_claim) {
            Some(_) => "ask the network's administrator",
            None => "have the provider put that claim into a person's ID token, or add a rule with claims for a job",
        };
        Reason::NotAllowed
            .because(format!("no rule of identity provider {provider} matches {user} with {groups}: {cure}"))
    }

    /// Returns when the session ends, by what is known so far.
    ///
    /// A missed renewal counts only if the manager has seen the provider answer up to about that time. Since
    /// `reachableUntil` never goes back, a later outage revives no session that has ended.
    pub fn end_of(&self, login: &Login) -> i64 {
        let due = login.issued_at + self.spec.renewal_seconds();
        let slack = if self.status.reachable { CONFIRMATION_STEPS * self.spec.confirmation_seconds() } else { 0 };
        let could_renew = self.status.reachable_until.as_ref().is_some_and(|until| until.0.as_second() + slack >= due);
        if login.renews && could_renew { due } else { login.issued_at + self.spec.session_seconds() }
    }

    /// Works like `end_of`, but assumes that a provider which answers now goes on answering.
    pub fn expected_end_of(&self, login: &Login, now: i64) -> i64 {
        let due = login.issued_at + self.spec.renewal_seconds();
        if login.renews && self.status.reachable && now < due { due } else { self.end_of(login) }
    }

    pub fn offer(&self) -> Option<LoginOffer> {
        let spec = self.status.offers_login.then(|| self.spec.clone())?;
        Some(LoginOffer {
            session_seconds: spec.session_seconds() as u32,
            renewal_seconds: spec.renewal_seconds() as u32,
            name: spec.name,
            issuer: spec.issuer,
            client: Client { id: spec.client_id, secret: spec.public_client_secret },
            device_client: spec.device_client.map(|it| Client { id: it.client_id, secret: it.public_client_secret }),
            ca_bundle: spec.ca_bundle,
            scopes: spec.scopes,
            claims: vec![spec.username_claim, spec.groups_claim],
            redirect_port: spec.redirect_port,
        })
    }
}
