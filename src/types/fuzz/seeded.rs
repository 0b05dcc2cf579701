//! Runs fuzz checks on deterministic mutations of their examples.

use std::{collections::BTreeSet, panic::catch_unwind, path::Path};

use fastrand::Rng;

use super::Target;

const ROUNDS: usize = 3000;
const AWKWARD: [&[u8]; 13] = [
    b"\0",
    b"\xff\xff",
    b"\x80",
    b"\n",
    b" ",
    b".",
    b":",
    b"/",
    b"-",
    b"+",
    b"\"",
    "é".as_bytes(),
    b"99999999999999999999",
];

fn mutate(input: &mut Vec<u8>, examples: &[Vec<u8>], rng: &mut Rng) {
    let at = rng.usize(..=input.len());
    let span = at..input.len().min(at + rng.usize(1..24));
    match (rng.u8(..8), input.get_mut(at)) {
        (0 | 1, Some(byte)) => *byte ^= 1 << rng.u8(..8),
        (2, Some(byte)) => *byte = rng.u8(..),
        (3, _) => input.truncate(at),
        (4, _) => drop(input.drain(span)),
        (5, _) => drop(input.splice(at..at, input[span].repeat(1 << rng.u8(..7)))),
        (6, _) => {
            let other = &examples[rng.usize(..examples.len())];
            input.splice(at.., other[rng.usize(..=other.len())..].iter().copied());
        }
        _ => drop(input.splice(at..at, AWKWARD[rng.usize(..AWKWARD.len())].iter().copied())),
    }
}

fn exercise(Target { name, check, examples }: &Target) -> Result<(), String> {
    let run =
        |input: &[u8]| catch_unwind(|| check(input)).map_err(|_| format!("{name}: b\"{}\"", input.escape_ascii()));
    let (examples, mut rng, mut outcomes) = (examples(), Rng::with_seed(1), BTreeSet::new());
    for example in &examples {
        run(example)?.then_some(()).ok_or_else(|| format!("{name} refuses its example {}", example.escape_ascii()))?;
    }
    for _ in 0..ROUNDS {
        let mut input = examples[rng.usize(..examples.len())].clone();
        (0..rng.u8(1..4)).for_each(|_| mutate(&mut input, &examples, &mut rng));
        outcomes.insert(run(&input)?);
    }
    (outcomes.len() == 2).then_some(()).ok_or_else(|| format!("{name}: every mutation gave {outcomes:?}"))
}

/// Panics if a check fails, or has no file in `fuzz/targets`.
pub fn run_seeded<'a>(targets: impl IntoIterator<Item = &'a Target>) {
    for target in targets {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../fuzz/targets/{}.rs", target.name));
        assert!(file.exists(), "{} is missing", file.display());
        exercise(target).unwrap();
    }
}
