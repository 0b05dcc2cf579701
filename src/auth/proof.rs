//! Lets an agent prove that it holds its private key, by an X25519 exchange with a key that the relay generates for
//! each join.

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use ring::{hkdf, hmac};
use subtle::ConstantTimeEq;
use vpc_types::key::{PublicKey, decode_key};
use x25519_dalek::{self as x25519, StaticSecret};

use super::random_bytes;

pub const TAG_BYTES: usize = 16;

/// An X25519 private key.
#[derive(Clone)]
pub struct PrivateKey(pub StaticSecret);

impl PrivateKey {
    pub fn generate() -> Self {
        Self(random_bytes::<32>().into())
    }

    pub fn decode(text: &str) -> anyhow::Result<Self> {
        decode_key(text).map(|bytes| Self(bytes.into()))
    }

    pub fn encode(&self) -> String {
        BASE64_STANDARD.encode(self.0.as_bytes())
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(x25519::PublicKey::from(&self.0).to_bytes())
    }

    /// Returns the key with which the holder of this gateway key joins a network for a device. The device cannot derive
    /// it, and so cannot go around its gateway. All gateways derive the same one, so connections survive a move.
    pub fn of_device(&self, network: &str, device: &str) -> Self {
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, b"vpc-operator device v1").extract(self.0.as_bytes());
        let (info, mut key) = ([network.as_bytes(), b"\0", device.as_bytes()], [0; 32]);
        secret.expand(&info, hkdf::HKDF_SHA256).and_then(|output| output.fill(&mut key)).expect("the length fits");
        Self(key.into())
    }

    /// Returns whether `other` is a point of low order, with which every key has the same shared secret.
    pub fn finds_weak(&self, other: PublicKey) -> bool {
        !self.0.diffie_hellman(&other.0.into()).was_contributory()
    }
}

/// The values that a proof is bound to, so that it cannot be replayed in another join.
pub struct Transcript<'a> {
    pub network: &'a str,
    pub relay: &'a str,
    /// The fingerprint of the CA by which the agent has verified the relay, if the join names one.
    pub ca: Option<&'a str>,
    pub challenge: PublicKey,
    pub agent: PublicKey,
}

/// The keys that only the agent and the relay can derive from a join.
pub struct JoinKeys {
    proof: [u8; 32],
    pub binding: MacKey,
}

impl Transcript<'_> {
    pub fn as_agent(&self, agent: &PrivateKey) -> anyhow::Result<JoinKeys> {
        self.derive(agent, self.challenge)
    }

    pub fn as_relay(&self, challenge: &PrivateKey) -> anyhow::Result<JoinKeys> {
        self.derive(challenge, self.agent)
    }

    fn derive(&self, own: &PrivateKey, other: PublicKey) -> anyhow::Result<JoinKeys> {
        let shared = own.0.diffie_hellman(&other.0.into());
        ensure!(shared.was_contributory(), "the public key is of low order");
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, b"vpc-operator join v1").extract(shared.as_bytes());
        let expand = |purpose: &[u8]| {
            let (network, relay) = (self.network.as_bytes(), self.relay.as_bytes());
            let ca = self.ca.map(|ca| format!("{ca}\0")).unwrap_or_default();
            let info = [purpose, b"\0", network, b"\0", relay, b"\0", ca.as_bytes(), &self.challenge.0, &self.agent.0];
            let mut key = [0; 32];
            secret
                .expand(&info, hkdf::HKDF_SHA256)
                .and_then(|output| output.fill(&mut key))
                .ok()
                .context("HKDF failed")?;
            anyhow::Ok(key)
        };
        Ok(JoinKeys { proof: expand(b"proof")?, binding: MacKey::new(&expand(b"binding")?) })
    }
}

impl JoinKeys {
    pub fn proof(&self) -> String {
        BASE64_STANDARD.encode(self.proof)
    }

    pub fn accepts(&self, proof: &str) -> bool {
        self.proof().as_bytes().ct_eq(proof.as_bytes()).into()
    }
}

/// A key for HMAC-SHA-256, with tags truncated to 16 bytes.
#[derive(Clone)]
pub struct MacKey(hmac::Key);

impl MacKey {
    pub fn new(key: &[u8; 32]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key))
    }

    pub fn tag(&self, message: &[u8]) -> [u8; TAG_BYTES] {
        *hmac::sign(&self.0, message).as_ref().first_chunk().expect("SHA-256 has 32 bytes")
    }

    pub fn verify(&self, message: &[u8], tag: &[u8]) -> bool {
        self.tag(message).ct_eq(tag).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_only_for_its_key_network_relay_and_challenge() {
        let [agent, challenge, other] = [(); 3].map(|()| PrivateKey::generate());
        let join = || Transcript {
            network: "red",
            relay: "r1",
            ca: None,
            challenge: challenge.public(),
            agent: agent.public(),
        };
        let expected = join().as_relay(&challenge).unwrap();
        assert!(expected.accepts(&join().as_agent(&agent).unwrap().proof()));
        let forgeries = [
            join().as_agent(&other),
            Transcript { network: "blue", ..join() }.as_agent(&agent),
            Transcript { relay: "r2", ..join() }.as_agent(&agent),
            Transcript { ca: Some("other"), ..join() }.as_agent(&agent),
            Transcript { challenge: other.public(), ..join() }.as_agent(&agent),
        ];
        assert!(forgeries.iter().all(|keys| !expected.accepts(&keys.as_ref().unwrap().proof())));
        assert!(Transcript { agent: PublicKey([0; 32]), ..join() }.as_relay(&challenge).is_err());
    }
}
