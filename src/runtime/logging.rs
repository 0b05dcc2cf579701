//! Sets up logging, and limits repeated log lines.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use tracing::Level;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};
use vpc_command_line::output;

/// Every crate of the workspace has a name that starts with this, and a log line's target starts with its crate's name.
const CRATE_PREFIX: &str = "vpc_";

#[derive(clap::Args, Debug)]
#[group(id = "logging")]
#[command(next_help_heading = "Logging")]
pub struct Options {
    /// error, warn, info, debug or trace
    #[arg(long, env = "VPC_LOG_LEVEL", default_value = "info", value_name = "LEVEL", global = true)]
    log_level: Level,
    /// The form of each line
    #[arg(long, env = "VPC_LOG_FORMAT", default_value = "text", value_name = "FORMAT", global = true)]
    log_format: Format,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
enum Format {
    Text,
    Json,
}

/// Logs only warnings and errors, for a command that prints its results to standard output.
pub fn init_warnings() {
    init(&Options { log_level: Level::WARN, log_format: Format::Text });
}

pub fn init(options: &Options) {
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    // Without this setting, logging would panic if standard error is closed.
    let lines = lines.log_internal_errors(false);
    let lines = match options.log_format {
        Format::Text => lines.with_ansi(output::takes_escapes(&std::io::stderr())).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    // Library logs are off at every level, because they print whole messages and objects, including secrets.
    let only_ours = Targets::new().with_target(CRATE_PREFIX, options.log_level);
    tracing_subscriber::registry().with(lines).with(only_ours).init();
}

/// Deduplicates warnings, so that a persistent problem is not logged on every retry.
#[derive(Default)]
pub struct LogOnce(HashMap<String, Instant>);

impl LogOnce {
    const REPEAT_AFTER: Duration = Duration::from_secs(600);
    /// This also caps the number of lines per `REPEAT_AFTER`, whatever causes them.
    const MAX_REMEMBERED: usize = 256;

    pub fn raise(&mut self, problem: &str) {
        if self.is_new(problem) {
            tracing::warn!("{problem}");
        }
    }

    pub fn is_new(&mut self, problem: &str) -> bool {
        self.0.retain(|_, raised| raised.elapsed() < Self::REPEAT_AFTER);
        let new = !self.0.contains_key(problem) && self.0.len() < Self::MAX_REMEMBERED;
        if new {
            self.0.insert(problem.to_owned(), Instant::now());
        }
        new
    }

    /// Forgets all problems, and returns whether there were any.
    pub fn clear(&mut self) -> bool {
        !std::mem::take(&mut self.0).is_empty()
    }
}

/// Rate-limits log lines that traffic triggers. It allows a burst, and then one line per second.
#[derive(Default)]
pub struct Throttle {
    /// The time at which all admitted lines would have been written, at one per second.
    busy_until: Option<Instant>,
    skipped: u64,
}

impl Throttle {
    const INTERVAL: Duration = Duration::from_secs(1);
    const BURST: u32 = 20;

    /// Returns the number of lines skipped since the last one, or `None` if this line must be skipped too.
    pub fn admit(&mut self, now: Instant) -> Option<u64> {
        let busy_until = self.busy_until.map_or(now, |until| until.max(now));
        if busy_until - now >= Self::INTERVAL * Self::BURST {
            self.skipped += 1;
            return None;
        }
        self.busy_until = Some(busy_until + Self::INTERVAL);
        Some(std::mem::take(&mut self.skipped))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_a_burst_and_then_a_line_a_second() {
        let (mut throttle, start) = (Throttle::default(), Instant::now());
        assert_eq!((0..1000).filter_map(|_| throttle.admit(start)).count(), 20);
        assert_eq!(
            [1, 1, 2].map(|second| throttle.admit(start + Duration::from_secs(second))),
            [Some(980), None, Some(1)]
        );
    }
}
