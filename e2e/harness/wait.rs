//! Helpers that poll until a condition holds.

use std::{
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

/// The timeout of every wait. Only a failing test reaches it, so it can be long enough for a busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(90);

#[track_caller]
pub fn until_some<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    poll(|| probe().ok_or_else(|| what.to_owned()))
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    until_some(what, || holds().then_some(()));
}

#[track_caller]
pub fn until_eq<T: Debug + PartialEq<E>, E: Debug>(expected: E, mut probe: impl FnMut() -> T) {
    poll(|| {
        let found = probe();
        if found == expected { Ok(()) } else { Err(format!("{expected:?}, and last saw {found:?}")) }
    });
}

#[track_caller]
fn poll<T>(mut probe: impl FnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match probe() {
            Ok(found) => return found,
            Err(what) => assert!(started.elapsed() < TIMEOUT, "waited {TIMEOUT:?} for {what}"),
        }
        thread::sleep((started.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(100)));
    }
}
