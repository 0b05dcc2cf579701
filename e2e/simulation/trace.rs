//! Records what happens: all of it in a digest, and the programs' logs and the faults as text.

use std::{
    cell::RefCell,
    collections::VecDeque,
    fmt::{self, Write},
    time::Duration,
};

use ring::digest::{Context, SHA256};
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::Field,
    span::{Attributes, Id, Record},
};

const MAX_LINES: usize = 20_000;

struct Trace {
    digest: Context,
    lines: VecDeque<(String, String)>,
    now: Duration,
    /// The name of the host whose code is running.
    host: String,
    is_verbose: bool,
}

thread_local! {
    static TRACE: RefCell<Trace> = RefCell::new(Trace {
        digest: Context::new(&SHA256),
        lines: VecDeque::new(),
        now: Duration::ZERO,
        host: String::new(),
        is_verbose: false,
    });
}

/// Starts to collect the programs' logs. If `is_verbose`, every line and control message is printed at once.
pub fn start(is_verbose: bool) {
    TRACE.with_borrow_mut(|trace| trace.is_verbose = is_verbose);
    tracing::subscriber::set_global_default(Logs).expect("a process runs one scenario");
}

pub fn enter(host: &str, now: Duration) {
    TRACE.with_borrow_mut(|trace| {
        trace.now = now;
        host.clone_into(&mut trace.host);
    });
}

pub fn record(bytes: &[u8]) {
    TRACE.with_borrow_mut(|trace| {
        trace.digest.update(&(trace.now.as_micros() as u64).to_be_bytes());
        trace.digest.update(trace.host.as_bytes());
        trace.digest.update(bytes);
    });
}

pub fn log(text: &str) {
    record(text.as_bytes());
    TRACE.with_borrow_mut(|trace| {
        let line = format!("{:9.3} {:10} {text}", trace.now.as_secs_f64(), trace.host);
        if trace.is_verbose {
            println!("{line}");
        }
        if trace.lines.len() == MAX_LINES {
            trace.lines.pop_front();
        }
        trace.lines.push_back((trace.host.clone(), line));
    });
}

/// Prints a line that only a verbose run shows, and that has no effect on the digest.
pub fn detail(text: fmt::Arguments) {
    TRACE.with_borrow(|trace| {
        if trace.is_verbose {
            println!("{:9.3} {:10} {text}", trace.now.as_secs_f64(), trace.host);
        }
    });
}

pub fn digest() -> String {
    let digest = TRACE.with_borrow(|trace| trace.digest.clone().finish());
    digest.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Returns the last `count` lines of the hosts that `is_wanted` picks.
pub fn tail(count: usize, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    TRACE.with_borrow(|trace| {
        let lines = trace.lines.iter().rev().filter(|(host, _)| is_wanted(host)).take(count);
        Vec::from_iter(lines.map(|(_, line)| line.clone())).into_iter().rev().collect()
    })
}

struct Logs;

impl Subscriber for Logs {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO && metadata.target().starts_with("vpc_")
    }

    fn event(&self, event: &Event) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        log(&text);
    }

    // `enabled` refuses all spans, so the rest is never called.
    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
