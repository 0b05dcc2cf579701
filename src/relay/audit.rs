//! The audit log: one JSON line on standard output for each join, leave, refusal, revocation and flow.

mod queue;
mod recent;

use std::{
    io::Write,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use chrono::{SecondsFormat, Utc};
use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;
use serde::Serialize;
use vpc_protocol::{
    audit::{Flow, Gap, Identity, Verdict},
    control::{Join, Reason},
};
use vpc_runtime::metrics::Metrics;
use vpc_types::labels::{Labels, MAX_DECLARED};

pub use self::recent::Topic;
use self::{
    queue::{Priority, Queue, Taken},
    recent::Recent,
};

/// A longer text is cut, since a stranger chooses some of them.
const MAX_TEXT_CHARS: usize = 320;
/// The writer looks this often whether a gap has ended.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Audit {
    relay: String,
    queue: Mutex<Queue>,
    changed: Condvar,
    recent: Mutex<Recent>,
    dropped: IntCounter,
}

/// What the relay knows of one connection. It grows as the join goes on.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    pub network: String,
    pub source: SocketAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<String>,
    pub identity: Identity,
    pub addresses: Vec<IpAddr>,
    pub labels: Labels,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unverified: Option<Unverified>,
}

/// What the client has said of itself.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Unverified {
    name: String,
    credential_kind: String,
    labels: Labels,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Join,
    Leave,
    Refusal,
    Revocation,
    Flow,
    Gap,
}

#[derive(Serialize)]
struct Line<'a, T> {
    time: String,
    event: Event,
    relay: &'a str,
    #[serde(flatten)]
    rest: T,
}

#[derive(Serialize)]
struct Details<'a> {
    #[serde(flatten)]
    subject: &'a Subject,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
}

impl Subject {
    pub fn new(network: &str, source: SocketAddr) -> Self {
        let (tunnel, identity, addresses, labels, unverified) = Default::default();
        Self { network: network.to_owned(), source, tunnel, identity, addresses, labels, unverified }
    }
}

impl Unverified {
    pub fn new(name: &str, credential_kind: &str, labels: &Labels) -> Self {
        let labels = labels.iter().take(MAX_DECLARED).map(|(key, value)| (cut(key), cut(value))).collect();
        Self { name: cut(name), credential_kind: cut(credential_kind), labels }
    }

    pub fn of(join: &Join) -> Self {
        Self::new(&join.name, &join.credential.kind, &join.labels)
    }
}

impl Audit {
    pub fn new(relay: &str, metrics: &Metrics) -> Arc<Self> {
        let dropped = metrics.counter("relay_audit_events_dropped_total", "Events that the audit trail lacks.");
        let recent = Mutex::new(Recent::after(micros_now()));
        Arc::new(Self { relay: relay.to_owned(), queue: Mutex::default(), changed: Condvar::new(), recent, dropped })
    }

    /// Queues an event, and never waits.
    pub fn record(&self, event: Event, subject: &Subject, reason: Option<Reason>, message: Option<&str>) {
        let priority = match (event, &subject.identity.credential) {
            (Event::Refusal, None) => Priority::StrangersRefusal,
            (Event::Refusal, Some(_)) => Priority::Refusal,
            _ => Priority::Membership,
        };
        let line = || self.line(event, Details { subject, reason, message: message.map(cut) });
        if self.queue.lock().push(priority, line, Instant::now()) {
            self.changed.notify_all();
        } else {
            self.dropped.inc();
        }
    }

    pub fn flow_line(&self, flow: &Flow) -> (Topic, Arc<str>) {
        (if flow.verdict == Verdict::Allowed { Topic::Allowed } else { Topic::Other }, self.line(Event::Flow, flow))
    }

    pub fn gap_line(&self, gap: &Gap) -> (Topic, Arc<str>) {
        self.dropped.inc_by(gap.dropped.unwrap_or(0));
        (Topic::Other, self.line(Event::Gap, gap))
    }

    /// Queues lines about flows, and never waits. `when_done` runs once they are written, or counted as dropped.
    pub fn record_flows(&self, lines: Vec<(Topic, Arc<str>)>, when_done: impl FnOnce() + Send + 'static) {
        let (mut queue, mut recent, now) = (self.queue.lock(), self.recent.lock(), Instant::now());
        let (mut is_queued, micros) = (false, micros_now());
        for (topic, line) in lines {
            let has_room = queue.push(Priority::Flow, || line.clone(), now);
            self.dropped.inc_by((!has_room).into());
            is_queued |= has_room;
            recent.push(topic, line, micros);
        }
        if is_queued {
            queue.when_written(Box::new(when_done));
            self.changed.notify_all();
        } else {
            when_done();
        }
    }

    pub fn record_gap(&self, gap: &Gap) {
        self.record_flows(vec![self.gap_line(gap)], || {});
    }

    /// Counts flow events that were not even built.
    pub fn drop_flows(&self, count: u64) {
        self.queue.lock().note_dropped(count);
        self.dropped.inc_by(count);
    }

    /// Returns the JSON of the `Page` of recent flows that follows `after`.
    pub fn recent_flows(&self, after: u64) -> String {
        self.recent.lock().page(after)
    }

    /// Writes the events as they come. It blocks while nobody reads them, and so needs a thread of its own.
    pub fn write_to(&self, mut output: impl Write) -> ! {
        let mut queue = self.queue.lock();
        loop {
            let Taken { lines, dropped, when_written } = queue.take(Instant::now());
            let gap = (dropped > 0).then(|| {
                let message = "events have come faster than the relay may record them, or than its output takes them";
                self.line(Event::Gap, Gap { dropped: Some(dropped), message: message.to_owned(), ..Gap::default() })
            });
            if lines.is_empty() && gap.is_none() {
                queue.is_writing = false;
                self.changed.notify_all();
                self.changed.wait_for(&mut queue, IDLE_INTERVAL);
                continue;
            }
            queue.is_writing = true;
            let unrecorded = parking_lot::MutexGuard::unlocked(&mut queue, || {
                gap.iter().for_each(|gap| self.recent.lock().push(Topic::Other, gap.clone(), micros_now()));
                // Each line is one write, so that the log on standard error cannot come in the middle of it.
                let mut fails = |line: &&Arc<str>| output.write_all(line.as_bytes()).is_err();
                let failed = lines.iter().filter(&mut fails).count() as u64;
                self.dropped.inc_by(failed);
                when_written.into_iter().for_each(|notify| notify());
                failed + gap.as_ref().filter(fails).map_or(0, |_| dropped)
            });
            queue.note_dropped(unrecorded);
        }
    }

    /// Waits a short while for the queued events to be written.
    pub fn flush(&self) {
        self.changed.wait_while_for(
            &mut self.queue.lock(),
            |queue| queue.is_writing || !queue.is_empty(),
            FLUSH_TIMEOUT,
        );
    }

    fn line(&self, event: Event, rest: impl Serialize) -> Arc<str> {
        let time = Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true);
        let line = serde_json::to_string(&Line { time, event, relay: &self.relay, rest });
        (line.expect("all of its keys are text") + "\n").into()
    }
}

fn micros_now() -> u64 {
    Utc::now().timestamp_micros() as u64
}

fn cut(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use serde_json::Value;

    use super::*;

    #[test]
    fn a_reader_that_stalls_holds_nobody_up_and_then_learns_how_much_it_has_missed() {
        const EVENTS: u64 = 20_000;
        let (audit, (reader, writer)) = (Audit::new("relay-1", &Metrics::default()), std::io::pipe().unwrap());
        let (writing, subject) = (audit.clone(), Subject::new(&"n".repeat(1000), ([192, 0, 2, 1], 1).into()));
        std::thread::spawn(move || writing.write_to(writer));
        (0..EVENTS).for_each(|_| audit.record(Event::Join, &subject, None, None));
        let (dropped, mut lines) = (audit.dropped.get(), BufReader::new(reader).lines());
        let (mut joins, mut missed) = (0, 0);
        while joins + missed < EVENTS {
            let line: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
            joins += u64::from(line["event"] == "join");
            missed += line["dropped"].as_u64().unwrap_or(0);
        }
        assert!(dropped > 0 && missed == dropped, "{missed} of {dropped}");
    }

    #[test]
    fn what_a_full_disk_refuses_is_a_gap_once_it_has_room_and_observers_see_that_too() {
        struct Disk(usize, std::io::PipeWriter);
        impl Write for Disk {
            fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
                self.0 += 1;
                if self.0 <= 4 { Err(std::io::ErrorKind::StorageFull.into()) } else { self.1.write(bytes) }
            }

            fn flush(&mut self) -> std::io::Result<()> {
                Ok(())
            }
        }
        let (audit, (reader, writer)) = (Audit::new("relay-1", &Metrics::default()), std::io::pipe().unwrap());
        let (writing, subject) = (audit.clone(), Subject::new("red", ([192, 0, 2, 1], 1).into()));
        (0..3).for_each(|_| audit.record(Event::Join, &subject, None, None));
        std::thread::spawn(move || writing.write_to(Disk(0, writer)));
        let first = BufReader::new(reader).lines().next().unwrap().unwrap();
        assert!(first.contains(r#""dropped":3"#) && audit.recent_flows(0).contains(&first), "{first}");
    }
}
