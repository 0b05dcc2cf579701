//! Signs and verifies the JWTs of TunnelNodes, and signs those of Proxies, only with ES256. Times are seconds since the epoch.

use anyhow::Context;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use ring::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED, ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair, UnparsedPublicKey},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use vpc_types::key::sha256_hex;

use super::token::Token;

const ALGORITHM: &str = "ES256";
/// Verifiers cache the JWKS, so a new key is published up to this long before it starts signing.
const LONGEST_LEAD: i64 = 3600;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Claims {
    /// The TunnelNode's UID.
    pub sub: String,
    /// The credential's ID, which lasts as long as its Secret. Replacing the ID revokes all of its tokens at once.
    pub cid: String,
    pub iat: i64,
    pub exp: i64,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: String,
}

/// The private signing keys, oldest first. This struct is also their storage format.
#[derive(Default, Serialize, Deserialize)]
pub struct Keyring {
    keys: Vec<SigningKey>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SigningKey {
    pkcs8: String,
    signs_from: i64,
    /// The latest expiry of any token that this key can sign. It is `None` until the key has a successor.
    retires_at: Option<i64>,
}

impl Keyring {
    /// Adds a key when the newest has served for `lifetime`, and drops those whose tokens have all expired.
    pub fn rotate(&mut self, now: i64, lifetime: i64, token_lifetime: i64) -> anyhow::Result<()> {
        self.keys.retain(|key| key.retires_at.is_none_or(|end| now <= end));
        let signs_from = match self.keys.last_mut() {
            Some(newest) if now - newest.signs_from < lifetime => return Ok(()),
            Some(newest) => {
                let handover = now + (lifetime / 4).clamp(1, LONGEST_LEAD);
                newest.retires_at = Some(handover + token_lifetime);
                handover
            }
            None => now,
        };
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &SystemRandom::new());
        self.keys.push(SigningKey {
            pkcs8: BASE64.encode(pkcs8.ok().context("cannot make a key")?),
            signs_from,
            retires_at: None,
        });
        Ok(())
    }

    pub fn jwks(&self) -> anyhow::Result<Jwks> {
        Ok(Jwks { keys: self.keys.iter().map(|key| key.pair().map(|pair| Jwk::of(&pair))).collect::<Result<_, _>>()? })
    }

    pub fn sign(&self, claims: &Claims) -> anyhow::Result<Token> {
        self.sign_at(claims, claims.iat)
    }

    fn sign_at(&self, claims: &impl Serialize, now: i64) -> anyhow::Result<Token> {
        let key = self.keys.iter().rfind(|key| key.signs_from <= now).or(self.keys.first());
        let pair = key.context("there is no signing key")?.pair()?;
        let header = json!({"alg": ALGORITHM, "typ": "JWT", "kid": Jwk::of(&pair).kid});
        let signed = format!("{}.{}", BASE64.encode(header.to_string()), BASE64.encode(serde_json::to_string(claims)?));
        let signature = pair.sign(&SystemRandom::new(), signed.as_bytes()).ok().context("cannot sign")?;
        Token::parse(format!("{signed}.{}", BASE64.encode(signature))).context("the token is too long")
    }
}

/// The key with which a managed Proxy tells its apps who calls. This struct is also its storage format.
#[derive(Serialize, Deserialize)]
pub struct IdentityKey {
    issuer: String,
    #[serde(flatten)]
    pub keyring: Keyring,
}

impl IdentityKey {
    pub const TOKEN_LIFETIME: i64 = 60;

    pub fn generate(issuer: String) -> anyhow::Result<Self> {
        let mut keyring = Keyring::default();
        keyring.rotate(0, i64::MAX, Self::TOKEN_LIFETIME)?;
        Ok(Self { issuer, keyring })
    }

    pub fn sign(&self, member: &str, user: Option<&str>, host: &str, now: i64) -> anyhow::Result<Token> {
        let mut claims =
            json!({"iss": self.issuer, "aud": host, "sub": member, "iat": now, "exp": now + Self::TOKEN_LIFETIME});
        user.inspect(|user| claims["user"] = json!(user));
        self.keyring.sign_at(&claims, now)
    }
}

impl SigningKey {
    fn pair(&self) -> anyhow::Result<EcdsaKeyPair> {
        let parse =
            |der: Vec<u8>| EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &der, &SystemRandom::new()).ok();
        BASE64.decode(&self.pkcs8).ok().and_then(parse).context("a key is not P-256 in PKCS #8")
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Jwks {
    keys: Vec<Jwk>,
}

#[derive(Serialize, Deserialize)]
struct Jwk {
    kty: String,
    crv: String,
    alg: String,
    r#use: String,
    kid: String,
    x: String,
    y: String,
}

impl Jwk {
    fn of(pair: &EcdsaKeyPair) -> Self {
        let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
        let unpadded: Vec<u8> =
            [x, y].iter().flat_map(|number| number.iter().skip_while(|byte| **byte == 0)).copied().collect();
        Self {
            kty: "EC".to_owned(),
            crv: "P-256".to_owned(),
            alg: ALGORITHM.to_owned(),
            r#use: "sig".to_owned(),
            kid: format!("{ALGORITHM}-{}", sha256_hex(&unpadded)),
            x: BASE64.encode(x),
            y: BASE64.encode(y),
        }
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Invalid {
    #[error("is not signed by a key that this cluster's manager still uses")]
    Signature,
    #[error("has expired")]
    Expired,
}

impl Jwks {
    pub fn verify(&self, token: &Token, now: i64) -> Result<Claims, Invalid> {
        let claims = self.signed_claims(token.reveal()).ok_or(Invalid::Signature)?;
        if now < claims.exp { Ok(claims) } else { Err(Invalid::Expired) }
    }

    fn signed_claims(&self, token: &str) -> Option<Claims> {
        let (signed, signature) = token.rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;
        let header = decode::<Header>(header).filter(|header| header.alg == ALGORITHM)?;
        let key = self.keys.iter().find(|key| key.kid == header.kid)?;
        let point = [vec![4], BASE64.decode(&key.x).ok()?, BASE64.decode(&key.y).ok()?].concat();
        let key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, point);
        key.verify(signed.as_bytes(), &BASE64.decode(signature).ok()?).ok()?;
        decode(claims)
    }
}

/// Distinguishes a JWT from a network's token, without verifying it.
pub fn is_jwt(token: &Token) -> bool {
    unverified_claims(token).is_some()
}

/// Returns whether the token claims to be a ServiceAccount token, without verifying it.
pub fn is_from_kubernetes(token: &Token) -> bool {
    unverified_claims(token).is_some_and(|claims| claims["sub"].as_str().is_some_and(|sub| sub.starts_with("system:")))
}

/// Returns whether the token names an issuer, without verifying it. A TunnelNode's names none.
pub fn has_issuer(token: &Token) -> bool {
    unverified_claims(token).is_some_and(|claims| claims["iss"].is_string())
}

/// Returns the token's `exp` claim, without verifying it.
pub fn expiry_of(token: &Token) -> Option<i64> {
    unverified_claims(token)?["exp"].as_i64()
}

pub fn unverified_claims(token: &Token) -> Option<Value> {
    let [header, claims, _] = token.reveal().split('.').collect::<Vec<_>>()[..] else { return None };
    decode::<Value>(header)?["alg"].is_string().then(|| decode(claims).unwrap_or_default())
}

fn decode<T: DeserializeOwned>(part: &str) -> Option<T> {
    serde_json::from_slice(&BASE64.decode(part).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN_LIFETIME: i64 = 30;

    fn claims(now: i64) -> Claims {
        Claims { sub: "uid".into(), cid: "id".into(), iat: now, exp: now + TOKEN_LIFETIME }
    }

    #[test]
    fn through_rotations_a_token_verifies_for_its_whole_life_and_with_a_jwks_fetched_earlier() {
        let (mut keyring, mut published, mut tokens) = (Keyring::default(), Vec::new(), Vec::new());
        for now in 0..150 {
            keyring.rotate(now, 40, TOKEN_LIFETIME).unwrap();
            published.push(keyring.jwks().unwrap());
            tokens.push(keyring.sign(&claims(now)).unwrap());
            let [oldest_valid, cached] = [TOKEN_LIFETIME - 1, 10].map(|age| (now - age).max(0) as usize);
            assert!(published[now as usize].verify(&tokens[oldest_valid], now).is_ok(), "at {now}");
            assert_eq!(published[cached].verify(&tokens[now as usize], now), Ok(claims(now)));
            assert!(keyring.keys.len() <= 2);
        }
        assert_eq!(published[149].verify(&tokens[0], 0), Err(Invalid::Signature));
        assert_eq!(published[0].verify(&tokens[0], TOKEN_LIFETIME), Err(Invalid::Expired));
        assert!(is_jwt(&tokens[0]) && !is_jwt(&Token::generate()) && !is_jwt(&Token::parse("a.b.c".into()).unwrap()));
    }
}
