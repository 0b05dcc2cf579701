//! The type of a fuzz check, and helpers for writing one.
//!
//! A check takes any bytes, and panics if a property does not hold. Each crate lists the checks of its parsers in its
//! `fuzz` module. Unit tests run them on seeded input, and the package in `fuzz/` runs them under libFuzzer.

mod own;
#[cfg(any(test, feature = "testing"))]
mod seeded;

use std::{fmt::Debug, str::FromStr};

pub use self::own::TARGETS;
#[cfg(any(test, feature = "testing"))]
pub use self::seeded::run_seeded;
use crate::address::{Index, Ranges};

pub struct Target {
    pub name: &'static str,
    /// Runs the check, and returns whether the parser accepted the input.
    pub check: fn(&[u8]) -> bool,
    /// Returns valid inputs for mutation to start from.
    pub examples: fn() -> Vec<Vec<u8>>,
}

pub fn texts(examples: &[&str]) -> Vec<Vec<u8>> {
    examples.iter().map(|text| text.as_bytes().to_vec()).collect()
}

/// Splits one input into several for a stateful check. Each part is prefixed with its length in two bytes.
pub fn parts(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = input.split_first_chunk()?;
        let part;
        (part, input) = rest.split_at(rest.len().min(u16::from_be_bytes(*length).into()));
        Some(part)
    })
}

pub fn from_parts<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> Vec<u8> {
    let framed = |part: T| [&(part.as_ref().len() as u16).to_be_bytes(), part.as_ref()].concat();
    parts.into_iter().flat_map(framed).collect()
}

/// Returns whether the text parses, and checks that its value parses again from what `write` gives.
pub fn reads_back<T: FromStr<Err: Debug> + PartialEq + Debug>(text: &str, write: impl Fn(&T) -> String) -> bool {
    text.parse::<T>().inspect(|value| assert_eq!(write(value).parse::<T>().unwrap(), *value)).is_ok()
}

pub fn ranges() -> Ranges {
    let (prefix, ipv4) = ("fd61:706f:7879:0:100::/72".parse(), "198.19.0.0/16".parse());
    Ranges { prefix: prefix.unwrap(), ipv4: ipv4.unwrap() }
}

pub fn index(number: u8) -> Index {
    Index::from_bytes([0, 0, number])
}
