//! Tracks the test connections that annotations on a member's Tunnel ask for, and their results. It does no I/O.

use std::{collections::BTreeMap, net::SocketAddr};

use vpc_types::probe::{self, ANNOTATION_PREFIX, MAX_PROBES, ProbeResult};

#[derive(Default)]
pub struct Probes(BTreeMap<String, Option<ProbeResult>>);

impl Probes {
    /// Reads the requested probes from the annotations, and returns the new ones. Only the latest `MAX_PROBES` count,
    /// so that leftover annotations do not block new probes.
    pub fn follow(&mut self, annotations: &BTreeMap<String, String>) -> Vec<(String, Vec<SocketAddr>)> {
        let read = |(key, value): (&String, &String)| {
            Some((key.strip_prefix(ANNOTATION_PREFIX)?.to_owned(), probe::decode(value)?))
        };
        let mut asked: Vec<_> = annotations.iter().rev().filter_map(read).take(MAX_PROBES).collect();
        let mut known = std::mem::take(&mut self.0);
        asked.retain(|(id, _)| {
            let earlier = known.remove(id);
            self.0.insert(id.clone(), earlier.clone().flatten());
            earlier.is_none()
        });
        asked
    }

    /// Records a result, and returns whether it is the first valid answer to a requested probe.
    pub fn answer(&mut self, result: ProbeResult) -> bool {
        let open = self.0.get_mut(&result.id).filter(|known| known.is_none() && result.is_valid());
        open.map(|known| *known = Some(result)).is_some()
    }

    pub fn results(&self) -> Vec<ProbeResult> {
        self.0.values().flatten().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn annotations(ids: impl IntoIterator<Item = usize>) -> BTreeMap<String, String> {
        ids.into_iter().map(|id| (format!("{ANNOTATION_PREFIX}{id:03}"), "198.19.0.2:80".to_owned())).collect()
    }

    fn result(id: &str, outcome: &str) -> ProbeResult {
        ProbeResult { id: id.into(), outcome: outcome.into(), address: ([198, 19, 0, 2], 80).into(), micros: 1 }
    }

    #[test]
    fn a_probe_is_sent_once_takes_one_answer_and_goes_with_its_annotation() {
        let mut probes = Probes::default();
        assert_eq!([probes.follow(&annotations([1])).len(), probes.follow(&annotations([1])).len()], [1, 0]);
        let answers = [("002", "Connected"), ("001", "Nonsense"), ("001", "Refused"), ("001", "Connected")];
        assert_eq!(answers.map(|(id, outcome)| probes.answer(result(id, outcome))), [false, false, true, false]);
        assert!(probes.follow(&annotations([1])).is_empty());
        assert_eq!(probes.results(), [result("001", "Refused")]);
        probes.follow(&annotations([]));
        assert_eq!(probes.results(), []);
    }

    #[test]
    fn annotations_that_were_left_behind_do_not_keep_a_new_probe_out() {
        let mut probes = Probes::default();
        assert_eq!(probes.follow(&annotations(0..100)).len(), MAX_PROBES);
        assert_eq!(probes.follow(&annotations(0..101))[0].0, "100");
    }
}
