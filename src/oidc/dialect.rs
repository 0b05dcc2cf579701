//! What identity providers do differently. It does no I/O.

use hyper::Uri;
use serde_json::{Map, Value, json};

use super::discovery::Discovery;

const GOOGLE: &str = "https://accounts.google.com";
const OFFLINE_ACCESS: &str = "offline_access";
const WANTED_SCOPES: [&str; 4] = ["email", "profile", "groups", OFFLINE_ACCESS];
/// Any `max_age` makes a provider add `auth_time`, which readmits a revoked user. This one is 30 days.
const USUAL_MAX_AGE: &str = "2592000";
/// Entra has cut a token's lifetime to `max_age`, so even a fresh login allows some minutes.
const FRESH_MAX_AGE: &str = "300";

/// Google writes its issuer with or without the scheme.
pub fn spellings_of(issuer: &str) -> Vec<&str> {
    [issuer].into_iter().chain(issuer.strip_prefix("https://").filter(|_| issuer == GOOGLE)).collect()
}

/// Google, Keycloak and Dex refuse a scope that they do not know, so by default only listed ones are asked for.
pub fn scope(discovery: &Discovery, configured: Option<&[String]>) -> String {
    let is_listed = |scope: &&str| match &discovery.scopes_supported {
        Some(listed) => listed.iter().any(|listed| listed == scope),
        None => *scope != "groups",
    };
    let scopes = match configured {
        Some(scopes) => Vec::from_iter(scopes.iter().map(String::as_str).filter(|scope| *scope != "openid")),
        None => Vec::from_iter(WANTED_SCOPES.into_iter().filter(is_listed)),
    };
    [&["openid"], &scopes[..]].concat().join(" ")
}

/// Returns the parameters that make the provider give a refresh token and `auth_time`. With `is_fresh`, the user must
/// authenticate although the browser is logged in.
pub fn login_parameters(discovery: &Discovery, scope: &str, is_fresh: bool) -> Vec<(&'static str, String)> {
    if discovery.issuer == GOOGLE {
        // It has no `prompt=login`, and gives installed programs a refresh token in any case.
        return Vec::from_iter(is_fresh.then(|| ("prompt", "select_account".to_owned())));
    }
    // The standard ties `offline_access` to `prompt=consent`. Entra needs none, and would ask for an administrator.
    let needs_consent = scope.split(' ').any(|scope| scope == OFFLINE_ACCESS) && !is_entra(&discovery.issuer);
    let prompt = Vec::from_iter(is_fresh.then_some("login").into_iter().chain(needs_consent.then_some("consent")));
    let max_age = ("max_age", if is_fresh { FRESH_MAX_AGE } else { USUAL_MAX_AGE }.to_owned());
    [max_age].into_iter().chain((!prompt.is_empty()).then(|| ("prompt", prompt.join(" ")))).collect()
}

/// A strict provider puts only the claims that are asked for into the ID token, and relays see nothing else.
pub fn claims_parameter(discovery: &Discovery, claims: &[String]) -> Option<(&'static str, String)> {
    let names = claims.iter().map(String::as_str).chain(["email_verified"]);
    let wanted = Map::from_iter(names.map(|name| (name.to_owned(), Value::Null)));
    discovery.claims_parameter_supported.then(|| ("claims", json!({"id_token": wanted}).to_string()))
}

fn is_entra(issuer: &str) -> bool {
    let host = issuer.parse::<Uri>().ok().and_then(|uri| uri.host().map(str::to_owned)).unwrap_or_default();
    host.contains(".microsoftonline.") || host.ends_with(".ciamlogin.com")
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    fn asked(issuer: &str, scopes: Value, is_fresh: bool) -> String {
        let discovery = from_value(json!({"issuer": issuer, "jwks_uri": "", "scopes_supported": scopes})).unwrap();
        let scope = scope(&discovery, None);
        let parameters = login_parameters(&discovery, &scope, is_fresh);
        parameters.iter().fold(scope, |all, (name, value)| format!("{all}; {name}={value}"))
    }

    #[test]
    fn each_provider_is_asked_only_for_what_it_takes() {
        let google = json!(["openid", "email", "profile"]);
        assert_eq!(asked(GOOGLE, google.clone(), false), "openid email profile");
        assert_eq!(asked(GOOGLE, google, true), "openid email profile; prompt=select_account");
        let (entra, scopes) =
            ("https://login.microsoftonline.com/1/v2.0", json!(["openid", "profile", "email", "offline_access"]));
        assert_eq!(asked(entra, scopes, true), "openid email profile offline_access; max_age=300; prompt=login");
        let dex = json!(["openid", "email", "groups", "profile", "offline_access"]);
        assert_eq!(
            asked("https://dex", dex, false),
            "openid email profile groups offline_access; max_age=2592000; prompt=consent"
        );
        assert_eq!(
            asked("https://a", Value::Null, true),
            "openid email profile offline_access; max_age=300; prompt=login consent"
        );
        assert_eq!([spellings_of(GOOGLE).len(), spellings_of("https://a").len()], [2, 1]);
    }
}
