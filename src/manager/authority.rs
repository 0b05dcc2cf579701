//! Creates and rotates the certificate authority (CA), the servers' certificates and the token signing keys.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::Context as _;
use axum::{Router, extract::Path, http::StatusCode, routing::get};
use k8s_openapi::api::core::v1::Secret;
use time::OffsetDateTime;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use vpc_auth::{
    certificates::{self, Authorities, Pair, RELAY_NAME, XDS_NAME},
    jwt::Keyring,
    proof::PrivateKey,
    token::Token,
};
use vpc_k8s::{
    cache::{Cache, Subscription},
    objects::{ApiError, Stored},
    secrets::{
        self, AUTHORITY, CA_CERT, CA_KEY, DEVICE_GATEWAY, GATEWAY_PUBLIC_KEY, JWKS, KEYRING, OBSERVER, OBSERVER_ID,
        Owner, PRIVATE_KEY, RELAY_CERTIFICATE, SIGNING_KEYS, TLS_CERT, TLS_KEY, TOKEN, TRUST, WEBHOOK_CERTIFICATE,
        XDS_CERTIFICATE,
    },
};
use vpc_runtime::{logging::LogOnce, retry::Backoff};

use super::{Context, Options, credential::token_in};

/// The key in the Secret `vpc-ca` that holds the current generation of the relays' certificates. Certificates of a
/// lower generation are revoked.
const GENERATION: &str = "generation";
/// How long after a revocation a deleted CA is replaced. Agents reconnect after a revocation, and one that missed the
/// new CA while it was disconnected would be locked out.
const TIME_TO_RECONNECT: Duration = Duration::from_secs(5);

/// The highest generation that this process has seen in `vpc-ca`. Restoring a backup can lower the Secret's generation,
/// and agents that know the higher one would then refuse the relays' certificate.
pub struct HighestGeneration {
    value: Arc<AtomicU64>,
    _subscription: Subscription,
}

impl HighestGeneration {
    pub fn follow(secrets: &Cache<Secret>) -> Arc<Self> {
        let value = Arc::new(AtomicU64::new(0));
        let highest = value.clone();
        let _subscription = secrets.subscribe(move |change| {
            if let Some(secret) = change.new.as_ref().filter(|_| change.name() == AUTHORITY) {
                highest.fetch_max(secrets::json(secret, GENERATION).unwrap_or(0), Ordering::Relaxed);
            }
        });
        Arc::new(Self { value, _subscription })
    }
}

/// Keeps the keys and certificates up to date. It sets `attempted` after the first attempt, even if that failed.
pub async fn keep(context: Arc<Context>, attempted: watch::Sender<bool>) -> anyhow::Result<()> {
    let Context { caches, options, .. } = &*context;
    let changed = Arc::new(Notify::new());
    let notify = changed.clone();
    let _subscription = caches.secrets.subscribe(move |change| {
        if [
            AUTHORITY,
            TRUST,
            DEVICE_GATEWAY,
            OBSERVER,
            SIGNING_KEYS,
            RELAY_CERTIFICATE,
            XDS_CERTIFICATE,
            WEBHOOK_CERTIFICATE,
        ]
        .contains(&change.name())
        {
            notify.notify_one();
        }
    });
    let shortest = options.ca_lifetime.min(options.certificate_lifetime).min(options.signing_key_lifetime);
    let recheck = (shortest / 32).min(Duration::from_secs(3600));
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
    let (mut log_once, mut revoked) = (LogOnce::default(), None);
    loop {
        // Damaged signing keys must not stop the certificates from being renewed.
        let keys = ensure_signing_keys(&caches.secrets, options).await;
        let highest = context.highest_generation.value.load(Ordering::Relaxed);
        let result = ensure_certificates(&caches.secrets, options, highest, &mut revoked).await.and(keys);
        attempted.send_replace(true);
        match &result {
            Ok(()) => backoff.reset(),
            Err(error) if ApiError::is_stale(error) => {}
            Err(error) => log_once.raise(&format!("{error:#}")),
        }
        let wait = if result.is_ok() { recheck } else { backoff.next_delay() };
        tokio::time::timeout(wait, changed.notified()).await.ok();
    }
}

/// Returns the error for a damaged Secret. Damaged keys are never replaced, because that would lock out every agent
/// that is offline.
pub fn damaged(secret: &str) -> String {
    format!("Secret {secret} is damaged: restore it, or delete it to start anew")
}

async fn ensure_signing_keys(secrets: &Cache<Secret>, options: &Options) -> anyhow::Result<()> {
    let stored = secrets.get_or_fetch(SIGNING_KEYS).await?;
    let mut keyring = match &stored {
        Some(stored) => secrets::json(stored, KEYRING).with_context(|| damaged(SIGNING_KEYS))?,
        None => Keyring::default(),
    };
    let (lifetime, token_lifetime) = (options.signing_key_lifetime.as_secs() as i64, options.token_lifetime());
    keyring.rotate(chrono::Utc::now().timestamp(), lifetime, token_lifetime)?;
    let jwks = serde_json::to_string(&keyring.jwks().with_context(|| damaged(SIGNING_KEYS))?)?;
    secrets.ensure(SIGNING_KEYS, stored, &[(KEYRING, &serde_json::to_string(&keyring)?), (JWKS, &jwks)]).await?;
    Ok(())
}

/// Creates or renews the CA and all certificates. `revoked` is when this manager last revoked the relays' certificate.
async fn ensure_certificates(
    secrets: &Cache<Secret>,
    options: &Options,
    highest_generation: u64,
    revoked: &mut Option<Instant>,
) -> anyhow::Result<()> {
    let mut stored = secrets.get_or_fetch(AUTHORITY).await?;
    if let Some(due) = revoked.map(|at| at + TIME_TO_RECONNECT).filter(|_| stored.is_none()) {
        tokio::time::sleep_until(due).await;
        stored = secrets.get_or_fetch(AUTHORITY).await?;
    }
    let now = OffsetDateTime::now_utc();
    let mut authorities = match &stored {
        Some(stored) => {
            Authorities::parse(&secrets::pair(stored, CA_CERT, CA_KEY)).with_context(|| damaged(AUTHORITY))?
        }
        None => Authorities::default(),
    };
    authorities.rotate(now, options.ca_lifetime.try_into()?)?;

    let relays = secrets.get_or_fetch(RELAY_CERTIFICATE).await?;
    let current = relays.as_ref().map(|relays| secrets::pair(relays, TLS_CERT, TLS_KEY));
    let recorded = stored.as_ref().map(|stored| secrets::json(stored, GENERATION).unwrap_or(0));
    let before = current.as_ref().map(Pair::generation);
    let generation = generation(recorded, before, now).max(recorded.map_or(0, |_| highest_generation));
    if generation > before.unwrap_or(0) {
        *revoked = Some(Instant::now());
    }

    // The generation is recorded before any certificate uses it, so that the next generation is always higher.
    let (trusted, number) = (authorities.stored(), generation.to_string());
    let mut entries = vec![(CA_CERT, trusted.certificate.as_str()), (CA_KEY, &trusted.key)];
    entries.extend((generation > 0).then_some((GENERATION, number.as_str())));
    secrets.ensure(AUTHORITY, stored, &entries).await?;
    secrets.ensure(TRUST, secrets.get_or_fetch(TRUST).await?, &[(CA_CERT, &trusted.certificate)]).await?;

    // A damaged key of the device gateways must not stop the relays' certificate from being renewed.
    let gateway_key = ensure_gateway_key(secrets, &trusted.certificate).await;
    let (public_key, observer_id) = (
        gateway_key.as_ref().ok().map(|key| key.public().to_string()),
        ensure_observer(secrets, &trusted.certificate).await,
    );

    let pair = authorities.certify(RELAY_NAME, generation, current, now, options.certificate_lifetime.try_into()?)?;
    let mut entries =
        vec![(TLS_CERT, pair.certificate.as_str()), (TLS_KEY, &pair.key), (CA_CERT, &trusted.certificate)];
    // The JWKS goes into this Secret too, so that relays need no other Secret and no connection to the manager.
    let jwks = jwks(secrets);
    entries.extend(jwks.as_deref().map(|jwks| (JWKS, jwks)));
    entries.extend(public_key.as_deref().map(|key| (GATEWAY_PUBLIC_KEY, key)));
    entries.extend(observer_id.as_deref().ok().map(|id| (OBSERVER_ID, id)));
    secrets.ensure(RELAY_CERTIFICATE, relays, &entries).await?;

    let service = options.service_name();
    let webhook = options.sidecar().map(|_| (WEBHOOK_CERTIFICATE, service.as_str()));
    for (secret, name) in [(XDS_CERTIFICATE, XDS_NAME)].into_iter().chain(webhook) {
        ensure_server_certificate(secrets, options, secret, name, &authorities).await?;
    }
    gateway_key.and(observer_id).map(drop)
}

/// Creates the key that the device gateways share. It is never rotated, since every device's file has its public half.
async fn ensure_gateway_key(secrets: &Cache<Secret>, bundle: &str) -> anyhow::Result<PrivateKey> {
    let stored = secrets.get_or_fetch(DEVICE_GATEWAY).await?;
    let key = match &stored {
        Some(stored) => gateway_key_in(stored).with_context(|| damaged(DEVICE_GATEWAY))?,
        None => PrivateKey::generate(),
    };
    secrets.ensure(DEVICE_GATEWAY, stored, &[(PRIVATE_KEY, &key.encode()), (CA_CERT, bundle)]).await?;
    Ok(key)
}

pub fn gateway_key_in(secret: &Stored<Secret>) -> Option<PrivateKey> {
    PrivateKey::decode(&secrets::text(secret, PRIVATE_KEY)?).ok()
}

/// Creates the observers' token, and returns its hash.
async fn ensure_observer(secrets: &Cache<Secret>, bundle: &str) -> anyhow::Result<String> {
    let stored = secrets.get_or_fetch(OBSERVER).await?;
    let token = stored.as_deref().and_then(token_in).unwrap_or_else(Token::generate);
    secrets.ensure(OBSERVER, stored, &[(TOKEN, token.reveal()), (CA_CERT, bundle)]).await?;
    Ok(token.id())
}

/// Returns the generation for the relays' certificate, given those in `vpc-ca` (`recorded`) and `vpc-relay-tls`
/// (`certified`). An argument is `None` if its Secret does not exist.
///
/// The generation rises when one of the two Secrets has been deleted. It jumps to the current Unix time, so it also
/// exceeds any generation that was used after a backup was taken.
fn generation(recorded: Option<u64>, certified: Option<u64>, now: OffsetDateTime) -> u64 {
    match (recorded, certified) {
        (Some(recorded), Some(certified)) => recorded.max(certified),
        (Some(last), None) | (None, Some(last)) => last.saturating_add(1).max(now.unix_timestamp() as u64),
        (None, None) => 0,
    }
}

/// Creates or renews the certificate of the xDS server or the webhook.
///
/// Envoy and the API server do not check generations. So each server has its own CA, which is stored in its Secret and
/// is revoked by deleting it. A Secret without `ca.key` keeps using the `shared` CA, which its clients trust.
async fn ensure_server_certificate(
    secrets: &Cache<Secret>,
    options: &Options,
    secret: &str,
    name: &str,
    shared: &Authorities,
) -> anyhow::Result<()> {
    let (stored, now) = (secrets.get_or_fetch(secret).await?, OffsetDateTime::now_utc());
    let mut own = match &stored {
        Some(stored) if secrets::text(stored, CA_KEY).is_none() => None,
        Some(stored) => Some(Authorities::parse(&secrets::pair(stored, CA_CERT, CA_KEY)).unwrap_or_default()),
        None => Some(Authorities::default()),
    };
    if let Some(own) = &mut own {
        own.rotate(now, options.ca_lifetime.try_into()?)?;
    }
    let authorities = own.as_ref().unwrap_or(shared);
    let current = stored.as_ref().map(|stored| secrets::pair(stored, TLS_CERT, TLS_KEY));
    let pair = authorities.certify(name, 0, current, now, options.certificate_lifetime.try_into()?)?;
    let trusted = authorities.stored();
    let mut entries =
        vec![(TLS_CERT, pair.certificate.as_str()), (TLS_KEY, &pair.key), (CA_CERT, &trusted.certificate)];
    entries.extend(own.is_some().then_some((CA_KEY, trusted.key.as_str())));
    secrets.ensure(secret, stored, &entries).await?;
    Ok(())
}

/// Returns the CA bundle that agents should trust, or `None` if there is no CA yet.
pub fn bundle(secrets: &Cache<Secret>) -> Option<String> {
    bundle_in(secrets, AUTHORITY)
}

/// Returns the CA bundle that the user of the Secret named `credential` should trust.
pub fn bundle_for(secrets: &Cache<Secret>, credential: &str) -> Option<String> {
    let is_envoy = matches!(Owner::of(credential), Some((Owner::Proxy, _)));
    bundle_in(secrets, if is_envoy { XDS_CERTIFICATE } else { AUTHORITY })
}

pub fn bundle_in(secrets: &Cache<Secret>, secret: &str) -> Option<String> {
    let bundle = secrets::text(&*secrets.get(secret)?, CA_CERT)?;
    certificates::expiry(&bundle).map(|_| bundle + "\n")
}

pub fn keyring(secrets: &Cache<Secret>) -> Option<Keyring> {
    secrets::json(&*secrets.get(SIGNING_KEYS)?, KEYRING)
}

fn jwks(secrets: &Cache<Secret>) -> Option<String> {
    secrets::text(&*secrets.get(SIGNING_KEYS)?, JWKS)
}

pub fn jwks_routes(secrets: Arc<Cache<Secret>>) -> Router {
    let of_proxies = secrets.clone();
    let serve_proxy = async move |Path(name): Path<String>| {
        let jwks = of_proxies.get(&Owner::Proxy.secret_name(&name)).and_then(|secret| secrets::text(&secret, JWKS));
        jwks.map(|jwks| ([("content-type", "application/json")], jwks))
            .ok_or((StatusCode::NOT_FOUND, "there is no such managed Proxy\n"))
    };
    let serve = async move || {
        let missing = (StatusCode::SERVICE_UNAVAILABLE, "there is no signing key yet\n");
        jwks(&secrets).map(|jwks| ([("content-type", "application/json")], jwks)).ok_or(missing)
    };
    Router::new().route("/.well-known/jwks.json", get(serve)).route("/proxies/{name}/jwks.json", get(serve_proxy))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_deletion_raises_the_generation_and_nothing_lowers_it() {
        let at =
            |recorded, certified| generation(recorded, certified, OffsetDateTime::from_unix_timestamp(100).unwrap());
        assert_eq!([at(None, None), at(Some(0), Some(0)), at(Some(7), Some(7))], [0, 0, 7]);
        assert_eq!([at(Some(7), None), at(None, Some(7)), at(Some(200), None)], [100, 100, 201]);
        assert_eq!([at(Some(7), Some(0)), at(Some(0), Some(7))], [7, 7]);
    }
}
