//! OpenID Connect. Agents log in with it, the manager fetches providers' keys, and relays check tokens.

pub mod claims;
pub mod client;
mod dialect;
pub mod discovery;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod http;
pub mod keys;
pub mod nonce;
pub mod signatures;
