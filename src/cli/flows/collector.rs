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
}

impl Collector {
    pub fn new(namespace: String) -> Self {
        Self { namespace, places: HashMap::new(), observer: None }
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
        let (asked, mut all, mut problems) = (answers.len(), Vec::new(), Vec::new());
        self.places.retain(|name, _| relays.iter().any(|relay| relay.name_any() == *name));
        for (name, place, events, outcome) in answers {
            self.places.insert(name, place);
            all.extend(events);
            problems.extend(outcome.err().map(|error| format!("{error:#}")));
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

async fn read_pages(
    observer: &Observer,
    relay: &Relay,
    place: &mut u64,
    events: &mut Vec<Event>,
) -> anyhow::Result<()> {
    for _ in 0..MAX_PAGES {
        let page: Page<Event> = observer.ask(relay, &format!("{FLOWS_PATH}?after={place}"), PAGE_TIMEOUT).await?;
        if page.has_missed {
            let message =
                format!("relay {} has had more than it keeps in memory, and only its log has them", relay.name_any());
            let (time, gap) =
                (page.events.first().map_or(Timestamp::now(), |next| next.time), Gap { message, ..Gap::default() });
            events.push(Event { time, relay: relay.name_any(), body: Body::Gap(gap.into()) });
        }
        events.extend(page.events);
        *place = page.next;
        if !page.has_more {
            break;
        }
    }
    Ok(())
}
