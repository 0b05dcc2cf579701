//! Fetches from every relay the flow events that it has not yet given.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, bail};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::ResourceExt;
use vpc_api::relay::Relay;
use vpc_k8s::Cluster;
use vpc_protocol::audit::{FLOWS_PATH, Gap, Page};

use super::event::{Body, Event};
use crate::observer::Observer;

const PAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// This is more than a relay keeps, so only one that gets events faster than we read them is cut short.
const MAX_PAGES: usize = 12;
const RELAYS_AT_ONCE: usize = 8;

pub struct Collector {
    namespace: String,
    /// Where each relay's next page starts.
    places: HashMap<String, u64>,
    observer: Option<Observer>,
    /// No event after this time has been missed.
    pub complete_since: Option<Timestamp>,
}

impl Collector {
    pub fn new(namespace: String) -> Self {
        Self { namespace, places: HashMap::new(), observer: None, complete_since: None }
    }

    /// Returns the new events in the order of their times, and why any relay's are missing. Fails if all are.
    pub async fn fetch(&mut self, cluster: &Cluster, relays: &[Relay]) -> anyhow::Result<(Vec<Event>, Vec<String>)> {
        let observer = match self.observer.take() {
            Some(observer) => observer,
            None => Observer::new(cluster, &self.namespace).await.context("cannot read flows")?,
        };
        let ask = async |relay: &Relay| {
            let (mut place, mut events) = (self.places.get(&relay.name_any()).copied().unwrap_or(0), Vec::new());
            let outcome = read_pages(&observer, relay, &mut place, &mut events).await;
            (relay.name_any(), place, events, outcome)
        };
        // A relay that is draining still has events, and one that is down would only keep us waiting.
        let running = relays.iter().filter(|relay| relay.is_ready() || relay.spec.draining);
        let answers: Vec<_> = stream::iter(running).map(ask).buffer_unordered(RELAYS_AT_ONCE).collect().await;
        let (asked, is_first, mut problems) = (answers.len(), self.complete_since.is_none(), Vec::new());
        let gone = self.places.extract_if(|name, _| !relays.iter().any(|relay| relay.name_any() == *name));
        let mut all = Vec::from_iter(gone.map(|(name, _)| gap(&name, "has stopped", Timestamp::now())));
        self.complete_since = self.complete_since.max(all.last().map(|gap| gap.time));
        for (name, place, events, outcome) in answers {
            self.places.extend((place > 0).then_some((name, place)));
            all.extend(events);
            match outcome {
                Ok((since, has_missed)) if is_first || has_missed => {
                    self.complete_since = self.complete_since.max(Some(since));
                }
                Ok(_) => {}
                Err(error) => problems.push(format!("{error:#}")),
            }
        }
        if problems.len() == asked && all.is_empty() {
            bail!(problems.pop().unwrap_or("no relay is ready: run `kubectl vpc doctor`".to_owned()));
        }
        // After a failure the Secret is read again, since the token or the CA may have changed.
        self.observer = problems.is_empty().then_some(observer);
        all.sort_by_key(|event: &Event| event.time);
        Ok((all, problems))
    }
}

/// Returns since when the relay has every event, and whether any have been missed.
async fn read_pages(
    observer: &Observer,
    relay: &Relay,
    place: &mut u64,
    events: &mut Vec<Event>,
) -> anyhow::Result<(Timestamp, bool)> {
    let (mut since, mut has_missed) = (Timestamp::UNIX_EPOCH, false);
    for _ in 0..MAX_PAGES {
        let page: Page<Event> = observer.ask(relay, &format!("{FLOWS_PATH}?after={place}"), PAGE_TIMEOUT).await?;
        (since, has_missed) = (Timestamp::from_microsecond(page.since)?, has_missed || page.has_missed);
        let cause = "has restarted, or has had more than it keeps in memory";
        events.extend(page.has_missed.then(|| gap(&relay.name_any(), cause, since)));
        events.extend(page.events);
        *place = page.next;
        if !page.has_more {
            break;
        }
    }
    Ok((since, has_missed))
}

fn gap(relay: &str, cause: &str, time: Timestamp) -> Event {
    let message = format!("relay {relay} {cause}, so only its log has all");
    Event { time, relay: relay.to_owned(), body: Body::Gap(Gap { message, ..Gap::default() }.into()) }
}
