//! A real OpenID Connect provider, npm's `oidc-provider`, and a forger of tokens who holds its keys.

use std::{fs, path::PathBuf, process::Command};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use chrono::Utc;
use ring::{
    rand::SystemRandom,
    signature::{RSA_PKCS1_SHA256, RsaKeyPair},
};
use serde_json::{Value, json};

use super::{
    process::Process,
    sandbox::{scratch, tool},
};

/// This client gets refresh tokens.
pub const CLIENT: &str = "vpc";
/// This client gets none, and has a secret although it is public.
pub const PLAIN_CLIENT: [&str; 2] = ["plain", "no secret at all"];

pub struct IdentityProvider {
    pub issuer: String,
    pub certificate: String,
    pub process: Process,
    folder: PathBuf,
    settings: Value,
}

impl IdentityProvider {
    /// Starts one at the sandbox's address on the bridge.
    pub fn start() -> Self {
        Self::start_at("192.0.2.1", 8443)
    }

    /// Any password logs in `alice` and `bob`, who are developers, and `carol`, who is in sales.
    pub fn start_at(host: &str, port: u16) -> Self {
        let (issuer, folder) = (format!("https://{host}:{port}"), scratch().join(format!("provider-{port}")));
        let certified = rcgen::generate_simple_self_signed([host.to_owned()]).unwrap();
        let client = |id: &str, extra_grant: &[&str]| {
            let grants =
                [&["authorization_code", "urn:ietf:params:oauth:grant-type:device_code"], extra_grant].concat();
            json!({
                "client_id": id, "application_type": "native", "token_endpoint_auth_method": "none", "grant_types": grants,
                "redirect_uris": [format!("http://localhost/callback/{host}")],
            })
        };
        let mut plain = client(PLAIN_CLIENT[0], &[]);
        (plain["client_secret"], plain["token_endpoint_auth_method"]) =
            (json!(PLAIN_CLIENT[1]), json!("client_secret_post"));
        let user =
            |name, group| json!({"email": format!("{name}@example.com"), "email_verified": true, "groups": [group]});
        let settings = json!({
            "issuer": issuer, "clients": [client(CLIENT, &["refresh_token"]), plain], "keys": ["first"], "isDown": false,
            "users": {"alice": user("alice", "developers"), "bob": user("bob", "developers"), "carol": user("carol", "sales")},
        });
        let certificate = certified.cert.pem();
        fs::create_dir(&folder).unwrap();
        for (name, text) in [
            ("tls.crt", certificate.clone()),
            ("tls.key", certified.signing_key.serialize_pem()),
            ("settings.json", settings.to_string()),
        ] {
            fs::write(folder.join(name), text).unwrap();
        }
        let process = Process::start("identity-provider", Command::new(tool("identity-provider")).current_dir(&folder));
        process.wait_for_log("listening");
        Self { issuer, certificate, process, folder, settings }
    }

    /// Merges `changes` into the settings that `server.js` describes.
    pub fn change(&mut self, changes: Value) {
        json_patch::merge(&mut self.settings, &changes);
        fs::write(self.folder.join("draft.json"), self.settings.to_string()).unwrap();
        fs::rename(self.folder.join("draft.json"), self.folder.join("settings.json")).unwrap();
    }

    /// Returns its entry for `spec.identityProviders`, with `changes` merged in. It admits developers.
    pub fn entry(&self, changes: Value) -> Value {
        let mut entry = json!({
            "name": "company", "issuer": self.issuer, "clientID": CLIENT, "caBundle": self.certificate,
            "rules": [{"group": "developers", "labels": {"role": "developer"}}],
        });
        json_patch::merge(&mut entry, &changes);
        entry
    }

    pub fn refreshes_for(&self, user: &str) -> usize {
        self.process.lines_with(&format!("refresh_token for {user}")).len()
    }

    /// Returns a new token for the developer `dave`, with `changes` merged into its claims.
    pub fn token(&self, changes: Value) -> String {
        self.token_with_header(json!({"alg": "RS256", "kid": "first"}), changes)
    }

    pub fn token_with_header(&self, header: Value, changes: Value) -> String {
        let now = Utc::now().timestamp();
        let mut claims = json!({
            "iss": self.issuer, "aud": CLIENT, "sub": "dave", "iat": now, "exp": now + 3600, "jti": fastrand::u64(..),
            "email": "dave@example.com", "email_verified": true, "groups": ["developers"],
        });
        json_patch::merge(&mut claims, &changes);
        let key = RsaKeyPair::from_pkcs8(&fs::read(self.folder.join("first.der")).unwrap()).unwrap();
        jwt(&header, &claims, |signed| {
            let mut signature = vec![0; key.public().modulus_len()];
            key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed, &mut signature).unwrap();
            signature
        })
    }
}

pub fn jwt(header: &Value, claims: &Value, sign: impl FnOnce(&[u8]) -> Vec<u8>) -> String {
    let signed = [header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
    format!("{signed}.{}", BASE64.encode(sign(signed.as_bytes())))
}

pub fn claims_of(token: &str) -> Value {
    serde_json::from_slice(&BASE64.decode(token.split('.').nth(1).unwrap()).unwrap()).unwrap()
}
