//! Handles tokens, certificates and the join proof. All cryptography comes from ring, rustls and x25519-dalek.

pub mod certificates;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod jwt;
pub mod proof;
pub mod server_verifier;
pub mod tls;
pub mod token;
pub mod trust;

use ring::rand::{SecureRandom, SystemRandom};

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}
