//! The latest flow events, which observers fetch in pages. It does no I/O.

use std::{collections::VecDeque, sync::Arc};

/// The limit for each `Topic`. An event takes about 800 bytes.
const MAX_BYTES: [usize; 2] = [4 << 20, 1 << 20];
/// A page ends with the event that passes this size.
const PAGE_BYTES: usize = 512 << 10;

/// Denials and gaps are kept apart, since they are rare, and would soon be pushed out by the rest.
#[derive(Clone, Copy)]
pub enum Topic {
    Allowed,
    Other,
}

/// An event's number is its time in microseconds, made unique. An observer's place so stays valid across a restart.
pub struct Recent {
    lines: [VecDeque<(u64, Arc<str>)>; 2],
    bytes: [usize; 2],
    last: u64,
    last_forgotten: u64,
}

impl Recent {
    /// The events get the numbers that follow `last`.
    pub fn after(last: u64) -> Self {
        Self { lines: Default::default(), bytes: [0; 2], last, last_forgotten: last }
    }

    pub fn push(&mut self, topic: Topic, line: Arc<str>, micros: u64) {
        let (lines, bytes) = (&mut self.lines[topic as usize], &mut self.bytes[topic as usize]);
        (self.last, *bytes) = (micros.max(self.last + 1), *bytes + line.len());
        lines.push_back((self.last, line));
        while let Some((number, line)) = lines.pop_front_if(|_| *bytes > MAX_BYTES[topic as usize]) {
            (self.last_forgotten, *bytes) = (self.last_forgotten.max(number), *bytes - line.len());
        }
    }

    /// Returns the JSON of a `Page`. The lines are JSON already, so they are only joined.
    pub fn page(&self, after: u64) -> String {
        // A later number is from a run before the clock was set back.
        let after = if after > self.last { 0 } else { after };
        let [mut one, mut other] =
            self.lines.each_ref().map(|lines| lines.range(lines.partition_point(|line| line.0 <= after)..).peekable());
        let (mut events, mut bytes, mut next) = (Vec::new(), 0, after);
        while bytes < PAGE_BYTES
            && let Some((number, line)) =
                one.next_if(|line| other.peek().is_none_or(|rival| line.0 < rival.0)).or_else(|| other.next())
        {
            events.push(line.trim_end());
            (bytes, next) = (bytes + line.len(), *number);
        }
        let (has_more, has_missed) = (one.peek().or(other.peek()).is_some(), (1..self.last_forgotten).contains(&after));
        let (next, events, since) = (if has_more { next } else { self.last }, events.join(","), self.last_forgotten);
        format!(
            r#"{{"events":[{events}],"next":{next},"hasMore":{has_more},"hasMissed":{has_missed},"since":{since}}}"#
        )
    }
}

#[cfg(test)]
mod tests {
    use vpc_protocol::audit::Page;

    use super::*;

    #[test]
    fn pages_give_each_event_once_in_order_and_a_denial_outlasts_a_flood() {
        let mut recent = Recent::after(100);
        for number in 0..10_000 {
            let topic = if [5, 9000].contains(&number) { Topic::Other } else { Topic::Allowed };
            recent.push(topic, format!("{number:1023}\n").into(), 0);
        }
        let page = |after| serde_json::from_str::<Page<u32>>(&recent.page(after)).unwrap();
        let pages = Vec::from_iter(std::iter::successors(Some(page(0)), |last| last.has_more.then(|| page(last.next))));
        let events = Vec::from_iter(pages.iter().flat_map(|page| page.events.clone()));
        assert_eq!(events, Vec::from_iter([5].into_iter().chain(10_000 - 4097..10_000)));
        assert!(pages.len() == 9 && !pages.iter().any(|page| page.has_missed) && page(200).has_missed);
        assert!(page(pages[8].next).events.is_empty() && pages[0].since == 100 + 10_000 - 4097);
        assert!(Recent::after(20_000).page(pages[8].next).contains(r#""hasMissed":true"#), "it has restarted");
    }
}
