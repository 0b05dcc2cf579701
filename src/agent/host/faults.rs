//! Reports faults on the host that cannot be repaired. They are logged, and appear in `/readyz` and `status`.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use vpc_runtime::{admin::Readiness, logging::LogOnce};

pub const KERNEL: &str = "the host's settings";
pub const SERVICES: &str = "the services' rules";
pub const DNS: &str = "the host's DNS";
pub const FIREWALL: &str = "the host's firewall";

#[derive(Clone)]
pub struct Faults {
    readiness: Readiness,
    log_once: Arc<Mutex<HashMap<&'static str, LogOnce>>>,
}

impl Faults {
    /// Clears any faults from an earlier attempt, which no longer apply.
    pub fn new(readiness: Readiness) -> Self {
        [KERNEL, SERVICES, DNS, FIREWALL].into_iter().for_each(|topic| readiness.done(topic));
        Self { readiness, log_once: Arc::default() }
    }

    pub fn report(&self, topic: &'static str, outcome: &anyhow::Result<()>) {
        let mut log_once = self.log_once.lock();
        let log_once = log_once.entry(topic).or_default();
        match outcome {
            Ok(()) => {
                self.readiness.done(topic);
                if log_once.clear() {
                    tracing::info!("nothing is wrong with {topic} any more");
                }
            }
            Err(error) => {
                self.readiness.wait(topic, &format!("{error:#}"));
                log_once.raise(&format!("{error:#}"));
            }
        }
    }
}
