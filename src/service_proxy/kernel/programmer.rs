//! Keeps one family's nftables table and conntrack entries in sync with the ruleset. Its calls block.

use std::{
    io,
    time::{Duration, Instant, SystemTime},
};

use anyhow::anyhow;
use vpc_platform::linux::filter::{
    conntrack,
    netfilter::{self, Socket},
    nftables::{Contents, Table, edits::Edits, terms::Change},
};
use vpc_runtime::{logging::LogOnce, retry::Backoff};

use super::{
    flows::Suspects,
    layout::SERVED,
    metrics::{TableMetrics, set_to_now},
    ruleset::{Delta, Ruleset},
};
use crate::{Config, Family, HealthCheck, Name, Profile, Protocol, catalog::Changes};

/// The interval between checks for a flushed table. A check is one request, unless some table on the host has changed.
const CHECK_EVERY: Duration = Duration::from_millis(500);
/// A periodic rewrite repairs damage that the check cannot see on a node, such as one deleted element.
const REWRITE_EVERY: Duration = Duration::from_secs(3600);
const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
/// After this many failures, the table's contents are the likely cause, so it is recreated even though affinity is
/// lost.
const FAILURES_BEFORE_REPLACING: u32 = 2;
const MAX_TRIGGERS: usize = 100_000;

pub struct Programmer {
    ruleset: Ruleset,
    name: String,
    table: Table,
    edits: Option<Edits>,
    conntrack: Socket,
    datagrams: Suspects,
    handshakes: Suspects,
    triggers: Vec<SystemTime>,
    /// The time of the last full write, or `None` if the table may be out of sync.
    written: Option<Instant>,
    /// The nftables generation at which the table was last found intact.
    checked: Option<u32>,
    /// Whether the table should exist at all.
    is_wanted: bool,
    failures: u32,
    backoff: Backoff,
    flow_backoff: Backoff,
    next_cleanup: Instant,
    pub next_tick: Instant,
    pub problem: Option<String>,
    log_once: LogOnce,
    metrics: TableMetrics,
}

impl Programmer {
    pub fn new(config: &Config, family: Family, metrics: TableMetrics) -> Self {
        Self {
            ruleset: Ruleset::new(family, config.profile),
            name: config.table.clone(),
            table: Table::new(family, &config.table),
            // A node does not listen for edits, because that would slow down other programs' large transactions.
            edits: (config.profile == Profile::Member).then(|| Edits::of(family, &config.table)),
            conntrack: Socket::default(),
            datagrams: Suspects::of(Protocol::Udp),
            handshakes: Suspects::of(Protocol::Tcp),
            triggers: Vec::new(),
            written: None,
            checked: None,
            is_wanted: config.profile != Profile::Member,
            failures: 0,
            backoff: RETRY,
            flow_backoff: RETRY,
            next_cleanup: Instant::now(),
            next_tick: Instant::now(),
            problem: None,
            log_once: LogOnce::default(),
            metrics,
        }
    }

    pub fn family(&self) -> Family {
        self.ruleset.family
    }

    /// Applies the changes to the ruleset and to the kernel. Returns the health checks that changed.
    pub fn apply(&mut self, changes: &Changes) -> Vec<(Name, Option<HealthCheck>)> {
        let started = Instant::now();
        self.written.take_if(|_| self.edits.as_mut().is_some_and(Edits::take));
        let delta = self.ruleset.update(changes);
        self.datagrams.note(&delta);
        // A node tracks too many TCP connections to scan them at every endpoint change.
        if self.ruleset.profile == Profile::Member || changes.has_responsiveness_change {
            self.handshakes.note(&delta);
        }
        self.triggers.extend(changes.triggers.iter().take(MAX_TRIGGERS - self.triggers.len()));
        let is_first_service = !self.is_wanted && self.ruleset.frontends().len() > 0;
        self.is_wanted |= is_first_service;
        if changes.has_new_locality || is_first_service {
            self.written = None;
        }
        if self.written.is_some() {
            self.write_changes(&delta, started);
        }
        // After a failure, changes wait for the retry.
        if self.written.is_none() && self.failures == 0 {
            self.rewrite(started);
        }
        delta.health_checks
    }

    /// Retries a failed write, checks the table and deletes stale flows, whenever each is due.
    pub fn maintain(&mut self) {
        if Instant::now() >= self.next_tick {
            self.next_tick = Instant::now() + CHECK_EVERY;
            if self.is_wanted && self.written.is_some() && self.is_intact().is_ok_and(|intact| !intact) {
                tracing::warn!(
                    "something flushed or deleted the {} table {}; restoring it",
                    self.family().name(),
                    self.name
                );
                self.metrics.restores.inc();
                self.written = None;
            }
            if self.written.is_none_or(|written| written.elapsed() >= REWRITE_EVERY) {
                self.rewrite(Instant::now());
            }
        }
        if self.written.is_some() && Instant::now() >= self.next_cleanup {
            self.delete_stale_flows();
        }
    }

    /// Deletes the table, and the UDP flows that it translated.
    pub fn remove(&mut self) -> anyhow::Result<()> {
        if self.is_wanted { remove(&mut self.table, self.ruleset.family, &self.name) } else { Ok(()) }
    }

    fn write_changes(&mut self, delta: &Delta, started: Instant) {
        let transaction = self.ruleset.partial(delta);
        match self.table.commit(transaction.changes) {
            Ok(()) => {
                self.metrics.partial_sync.observe(started.elapsed().as_secs_f64());
                self.succeed(started, transaction.stale_chains);
            }
            Err(error) => {
                tracing::warn!(
                    "the {} table {} is not as it was left ({error}); restoring it",
                    self.family().name(),
                    self.name
                );
                self.metrics.sync_failures.inc();
                self.written = None;
            }
        }
    }

    fn rewrite(&mut self, started: Instant) {
        self.written = None;
        match self.write_all() {
            Ok(stale_chains) => {
                if self.problem.take().is_some() {
                    tracing::info!("the {} table {} is programmed again", self.family().name(), self.name);
                }
                (self.written, self.failures, self.backoff) = (Some(Instant::now()), 0, RETRY);
                self.next_tick = Instant::now() + CHECK_EVERY;
                self.log_once.clear();
                self.metrics.full_sync.observe(started.elapsed().as_secs_f64());
                self.succeed(started, stale_chains);
            }
            Err(error) => {
                let problem = explain("program", self.family(), &self.name, &error);
                self.log_once.raise(&problem);
                (self.problem, self.failures) = (Some(problem), self.failures.saturating_add(1));
                self.next_tick = Instant::now() + self.backoff.next_delay();
                self.metrics.sync_failures.inc();
            }
        }
    }

    /// Writes the whole table. Returns the chains to delete afterwards.
    fn write_all(&mut self) -> io::Result<Vec<String>> {
        if !self.is_wanted {
            // A crash may have left a table behind. Errors are ignored, because the host does not need nftables yet.
            remove(&mut self.table, self.ruleset.family, &self.name).ok();
            return Ok(Vec::new());
        }
        // Services may have gone while we were not running, and flows may have started while the table was gone.
        self.datagrams.add(self.ruleset.frontends());
        if self.ruleset.profile == Profile::Member {
            self.handshakes.add(self.ruleset.frontends());
        }
        suspect_all(&mut self.table, &mut self.datagrams)?;
        let replace = self.failures >= FAILURES_BEFORE_REPLACING;
        let transaction = self.ruleset.full(if replace { Contents::default() } else { self.table.contents()? });
        let clearing = [Change::AddTable, Change::DeleteTable].into_iter().filter(|_| replace);
        self.table.commit(clearing.chain(transaction.changes))?;
        Ok(transaction.stale_chains)
    }

    fn succeed(&mut self, started: Instant, stale_chains: Vec<String>) {
        self.metrics.any_sync.observe(started.elapsed().as_secs_f64());
        for latency in self.triggers.drain(..).filter_map(|trigger| trigger.elapsed().ok()) {
            self.metrics.programming.observe(latency.as_secs_f64());
        }
        set_to_now(&self.metrics.last_sync);
        self.metrics.stranded.iter().zip(self.ruleset.stranded).for_each(|(gauge, ports)| gauge.set(ports));
        // Chains that cannot be deleted are empty, and the next rewrite tries again.
        if self.table.commit(stale_chains.into_iter().map(Change::DeleteChain)).is_err() {
            self.metrics.cleanup_failures.inc();
        }
        // The pending notifications are for our own edits, so they are discarded.
        self.edits.as_mut().map(Edits::take);
    }

    fn is_intact(&mut self) -> io::Result<bool> {
        let generation = Some(self.table.generation()?);
        if self.checked == generation {
            return Ok(true);
        }
        let mut intact = !self.edits.as_mut().is_some_and(Edits::take) && self.table.is_active()?;
        for chain in self.ruleset.chains() {
            intact = intact && self.table.count_rules(chain.name)? == chain.rules.len();
        }
        for canary in self.ruleset.canaries() {
            intact = intact && self.table.has_element(canary.set, &canary.key)?;
        }
        self.checked = generation.filter(|_| intact);
        Ok(intact)
    }

    fn delete_stale_flows(&mut self) {
        let family = self.family();
        for suspects in [&mut self.datagrams, &mut self.handshakes].into_iter().filter(|all| !all.is_empty()) {
            let (is_stale, _timer) =
                (|flow| suspects.is_stale(flow, &self.ruleset), self.metrics.flow_cleanup.start_timer());
            match conntrack::delete_flows(&mut self.conntrack, family, Some(suspects.protocol), is_stale) {
                Ok(deleted) => {
                    self.metrics.deleted_flows.inc_by(deleted);
                    (*suspects, self.flow_backoff) = (Suspects::of(suspects.protocol), RETRY);
                }
                Err(error) => {
                    self.log_once.raise(&format!(
                        "cannot clean up stale flows ({error}): the kernel needs nf_conntrack_netlink"
                    ));
                    self.next_cleanup = Instant::now() + self.flow_backoff.next_delay();
                }
            }
        }
    }
}

/// Deletes the tables that an earlier process has left, and the UDP flows that they translated.
pub fn remove_tables(name: &str, families: &[Family]) -> anyhow::Result<()> {
    families.iter().try_for_each(|family| remove(&mut Table::new(*family, name), *family, name))
}

fn remove(table: &mut Table, family: Family, name: &str) -> anyhow::Result<()> {
    let mut suspects = Suspects::of(Protocol::Udp);
    let removed = suspect_all(table, &mut suspects).and_then(|()| table.delete());
    removed.map_err(|error| anyhow!(explain("delete", family, name, &error)))?;
    if !suspects.is_empty() {
        let nothing = Ruleset::new(family, Profile::Member);
        conntrack::delete_flows(&mut Socket::default(), family, Some(Protocol::Udp), |flow| {
            suspects.is_stale(flow, &nothing)
        })
        .ok();
    }
    Ok(())
}

fn suspect_all(table: &mut Table, suspects: &mut Suspects) -> io::Result<()> {
    SERVED.iter().try_for_each(|set| table.udp_frontends(set).map(|frontends| suspects.add(frontends)))
}

fn explain(verb: &str, family: Family, name: &str, error: &io::Error) -> String {
    let cure = netfilter::cure_for(error);
    format!("cannot {verb} the {} nftables table {name} ({error}): {cure}", family.name())
}
