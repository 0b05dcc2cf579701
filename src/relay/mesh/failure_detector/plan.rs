//! Decides when to suspect another relay, and when to confirm or clear a suspicion. It does no I/O.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use vpc_api::lease::{RelayLease, Suspicion};

/// A relay counts as lost after being unreachable for this long. A link that dropped by accident is back by then.
const UNREACHED: Duration = Duration::from_secs(2);
/// A Lease must be unchanged for this long before its relay is suspected. This limits the writes about a relay that is
/// alive but unreachable.
const QUIET: Duration = Duration::from_secs(3);
/// A suspected relay has this long to renew its Lease. With `QUIET` that makes 7 s, which leaves 3 s of the 10 s target
/// for acting on the verdict.
const TIME_TO_ANSWER: Duration = Duration::from_secs(4);
/// Other relays wait this long before they clear a suspicion, so that the Lease's holder can answer first.
const BEFORE_CLEARING: Duration = Duration::from_secs(1);
/// No suspicion is confirmed for this long after an API outage, because the holder's watch and its renewal may each
/// back off for up to 4 s.
const RECOVERY: Duration = Duration::from_secs(8);
/// A longer gap between two rounds means that the API was slow, or that this process was frozen.
const LONGEST_GAP: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Suspect,
    Confirm,
    Clear,
}

#[derive(Default)]
pub struct Detector {
    sightings: HashMap<String, Observation>,
    last_round: Option<Instant>,
    last_trouble: Option<Instant>,
}

struct Observation {
    state: (Option<MicroTime>, Option<Suspicion>),
    changed: Instant,
    reached: Instant,
}

impl Detector {
    pub fn note_trouble(&mut self, now: Instant) {
        self.last_trouble = Some(now);
    }

    /// Returns the Lease updates that are due. `peers` holds each peer's Lease, and whether the link to that peer
    /// works.
    pub fn steps<'a>(&mut self, peers: &[(&'a RelayLease, bool)], now: Instant) -> Vec<(&'a RelayLease, Step)> {
        if self.last_round.replace(now).is_some_and(|last| now - last > LONGEST_GAP) {
            self.note_trouble(now);
        }
        let is_api_steady = self.last_trouble.is_none_or(|time| now - time >= RECOVERY);
        let (mut earlier, mut steps) = (std::mem::take(&mut self.sightings), Vec::new());
        for &(lease, is_reached) in peers {
            let (state, before) =
                ((lease.spec.renew_time.clone(), lease.suspicion()), earlier.remove(&lease.name_any()));
            let changed = before.as_ref().filter(|before| before.state == state).map_or(now, |before| before.changed);
            let reached = before.filter(|_| !is_reached).map_or(now, |before| before.reached);
            let (age, is_lost) = (now - changed, now - reached >= UNREACHED);
            let step = match state.1.as_ref().map(|suspicion| suspicion.confirmed) {
                Some(_) if is_reached && age >= BEFORE_CLEARING => Some(Step::Clear),
                None if is_lost && age >= QUIET => Some(Step::Suspect),
                Some(false) if is_lost && age >= TIME_TO_ANSWER && is_api_steady => Some(Step::Confirm),
                _ => None,
            };
            steps.extend(step.map(|step| (lease, step)));
            self.sightings.insert(lease.name_any(), Observation { state, changed, reached });
        }
        steps
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use k8s_openapi::jiff::Timestamp;
    use serde_json::json;
    use vpc_api::lease::{LeaseSpec, SUSPICION};

    use super::{Step::*, *};

    /// A scenario. Each field is the range of seconds during which its condition holds.
    #[derive(Default)]
    struct Case {
        reached: Range<u64>,
        answers: Range<u64>,
        api_is_down: Range<u64>,
        frozen: Range<u64>,
    }

    /// Returns the writes of the first `seconds`, each with its time.
    fn writes(seconds: u64, case: Case) -> Vec<(u64, Step)> {
        let (start, mut detector, mut written) = (Instant::now(), Detector::default(), Vec::new());
        let mut lease = RelayLease::new("relay-a", LeaseSpec::default());
        for second in (0..seconds).filter(|second| !case.frozen.contains(second)) {
            let now = start + Duration::from_secs(second);
            if case.api_is_down.contains(&second) {
                detector.note_trouble(now);
                continue;
            }
            let step = detector.steps(&[(&lease, case.reached.contains(&second))], now).first().map(|(_, step)| *step);
            let Some(step) = step else { continue };
            written.push((second, step));
            let suspicion = json!({"by": "b", "renewTime": lease.spec.renew_time, "confirmed": step == Confirm});
            lease
                .annotations_mut()
                .insert(SUSPICION.into(), if step == Clear { "".into() } else { suspicion.to_string() });
            if case.answers.contains(&second) {
                lease.spec.renew_time = Some(MicroTime(Timestamp::from_second(second as i64).unwrap()));
            }
            assert!(detector.steps(&[(&lease, case.reached.contains(&second))], now).is_empty());
        }
        written
    }

    #[test]
    fn a_relay_is_dead_only_when_it_is_neither_reached_nor_answers() {
        assert_eq!(writes(60, Case::default()), [(3, Suspect), (7, Confirm)]);
        assert_eq!(writes(60, Case { reached: 0..60, ..Case::default() }), []);
        let answered = writes(60, Case { answers: 0..7, ..Case::default() });
        assert_eq!(answered, [(3, Suspect), (6, Suspect), (9, Suspect), (13, Confirm)]);
        assert_eq!(writes(60, Case { reached: 20..60, ..Case::default() }), [(3, Suspect), (7, Confirm), (20, Clear)]);
    }

    #[test]
    fn after_an_outage_or_a_freeze_the_holder_gets_time_to_recover() {
        assert_eq!(writes(60, Case { api_is_down: 4..30, ..Case::default() }), [(3, Suspect), (38, Confirm)]);
        assert_eq!(writes(60, Case { frozen: 4..30, ..Case::default() }), [(3, Suspect), (38, Confirm)]);
    }
}
