//! Sends the flow log's reports to the relay in use, and keeps each until a relay has written it. It does no I/O.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use vpc_protocol::{
    control::ToRelay,
    flows::{Batch, MAX_UNACKNOWLEDGED_BATCHES, Report},
};

use super::events::{Action, Actions};
use crate::{
    flow_reports::{Entry, FlowReports, Taken},
    packets::LinkId,
};

/// After a time without any relay, the peers that the reports name get this long to return, so that it knows them.
const AFTER_OUTAGE: Duration = Duration::from_secs(3);

pub struct Reporter {
    reports: Arc<FlowReports>,
    unacknowledged: VecDeque<(u32, Taken)>,
    last_number: u32,
    in_use: Option<LinkId>,
    /// This many of `unacknowledged` have been sent to the relay in use.
    sent: usize,
    paused_until: Option<Instant>,
}

impl Reporter {
    pub fn new(reports: Arc<FlowReports>) -> Self {
        Self { reports, unacknowledged: VecDeque::new(), last_number: 0, in_use: None, sent: 0, paused_until: None }
    }

    pub fn set_enabled(&mut self, is_enabled: bool) {
        self.reports.set_enabled(is_enabled);
        if !is_enabled {
            (self.unacknowledged, self.sent) = Default::default();
            self.reports.unacknowledged.store(0, Relaxed);
        }
    }

    pub fn acknowledge(&mut self, number: u32) {
        if let Some(place) = self.unacknowledged.iter().position(|batch| batch.0 == number) {
            self.unacknowledged.remove(place);
            self.sent -= usize::from(place < self.sent);
            self.reports.unacknowledged.fetch_sub(1, Relaxed);
        }
    }

    /// Sends what it may, and returns when it is next due, if that is a matter of time.
    pub fn poll(&mut self, in_use: Option<LinkId>, now: Instant, actions: &mut Actions) -> Option<Instant> {
        let before = std::mem::replace(&mut self.in_use, in_use);
        if before != in_use {
            self.sent = 0;
            self.paused_until = (before.is_none() && self.reports.is_enabled()).then_some(now + AFTER_OUTAGE);
        }
        self.paused_until.take_if(|until| now >= *until);
        let (Some(relay), None) = (in_use, self.paused_until) else { return self.paused_until };
        while self.unacknowledged.len() < MAX_UNACKNOWLEDGED_BATCHES && self.reports.has_waiting() {
            self.last_number = self.last_number.wrapping_add(1);
            self.unacknowledged.push_back((self.last_number, self.reports.take()));
        }
        let millis_since = |time| now.saturating_duration_since(time).as_millis() as u64;
        let aged = |Entry { report, started, last_seen }: &Entry| Report {
            age_millis: millis_since(*started),
            idle_millis: millis_since(*last_seen),
            ..report.clone()
        };
        for (number, Taken { entries, losses, is_last }) in self.unacknowledged.range(self.sent..) {
            let batch = Batch {
                number: *number,
                reports: entries.iter().map(aged).collect(),
                losses: losses.clone(),
                last: *is_last,
            };
            actions.push_back(Action::Send(relay, ToRelay::Flows(batch)));
        }
        self.sent = self.unacknowledged.len();
        None
    }
}

/// A device's next member takes the queue over.
impl Drop for Reporter {
    fn drop(&mut self) {
        self.unacknowledged.drain(..).rev().for_each(|(_, taken)| self.reports.put_back(taken));
    }
}

#[cfg(test)]
mod tests {
    use vpc_protocol::flows::Phase;

    use super::*;
    use crate::flow_reports::tests::entry;

    #[test]
    fn reports_wait_for_a_relay_and_go_again_to_the_next_unless_they_were_written() {
        let (reports, start) = (Arc::new(FlowReports::default()), Instant::now());
        let mut reporter = Reporter::new(reports.clone());
        let poll = |reporter: &mut Reporter, relay, seconds| {
            let mut actions = Actions::new();
            reporter.poll(relay, start + Duration::from_secs(seconds), &mut actions);
            let batch =
                |action| if let Action::Send(to, ToRelay::Flows(it)) = action { (to, it.number) } else { panic!() };
            Vec::from_iter(actions.into_iter().map(batch))
        };
        poll(&mut reporter, Some(1), 0);
        reporter.set_enabled(true);
        (0..10_000).for_each(|_| reports.push(entry(2, Phase::End)));
        assert_eq!(poll(&mut reporter, Some(1), 0), Vec::from_iter((1..=16).map(|number| (1, number))));
        assert_eq!(poll(&mut reporter, Some(1), 1), []);
        let acknowledged = reporter.unacknowledged[1].1.entries.len();
        reporter.acknowledge(2);
        assert_eq!(poll(&mut reporter, Some(1), 1), [(1, 17)]);
        assert_eq!([poll(&mut reporter, None, 2), poll(&mut reporter, Some(2), 10)], [[], []]);
        assert_eq!(poll(&mut reporter, Some(2), 13), Vec::from_iter([1].into_iter().chain(3..=17).map(|it| (2, it))));
        reporter = Reporter::new(reports.clone());
        reports.end();
        assert!(poll(&mut reporter, Some(2), 14).is_empty() && poll(&mut reporter, Some(2), 17).len() == 16);
        let mut written = 0;
        while !reports.is_settled() {
            let (_, Taken { entries, is_last, .. }) = &reporter.unacknowledged[0];
            written += entries.len();
            assert_eq!(*is_last, reporter.unacknowledged.len() == 1);
            reporter.acknowledge(reporter.unacknowledged[0].0);
            poll(&mut reporter, Some(2), 17);
        }
        assert_eq!(written, 10_000 - acknowledged);
    }
}
